"""Which formula counts which operator."""

from collections.abc import Callable

from perfcore.costmodel.aten import convolutions, copies, elementwise, products
from perfcore.costmodel.aten.call import Call, Work, aten, no_formula

_INDUCTOR_KERNELS = ("triton_poi_", "triton_per_", "triton_red_")
_FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(products.MATMULS, products.matmul),
    **dict.fromkeys(products.VECTOR_PRODUCTS, products.vector_product),
    **dict.fromkeys(products.ATTENTIONS, products.attention),
    **dict.fromkeys(convolutions.FORWARD, convolutions.forward),
    **dict.fromkeys(convolutions.EARLY_BACKWARD, convolutions.early_backward),
    "aten::convolution": convolutions.any_backend,
    convolutions.BACKWARD: convolutions.backward,
    **dict.fromkeys(elementwise.POINTWISE, elementwise.pointwise),
    **dict.fromkeys(elementwise.ONE_PASS, elementwise.one_pass),
    **dict.fromkeys(elementwise.REDUCTIONS, elementwise.reduction),
    **dict.fromkeys(copies.FILLS, copies.fill),
    **dict.fromkeys(copies.FACTORIES, copies.factory),
    **dict.fromkeys(copies.COPIES, copies.copy),
    **dict.fromkeys(copies.GATHERS, copies.gather),
    **dict.fromkeys(copies.SCATTERS, copies.scatter),
    **dict.fromkeys(aten("cat _cat"), copies.concatenation),
    "aten::copy_": copies.copy_into,
}
NEED_NEIGHBOURS = (*convolutions.FORWARD, *convolutions.EARLY_BACKWARD)


def work_of(call: Call) -> Work:
    """Raises `NoModelError` where there is no formula, or the call lacks what its formula needs."""
    if formula := _FORMULAS.get(call.name):
        return formula(call)
    if call.name.startswith(_INDUCTOR_KERNELS):
        return elementwise.compiled(call)
    if elementwise.ALSO_PER_ELEMENT.match(call.name):
        return elementwise.per_element(call)
    raise no_formula(call)
