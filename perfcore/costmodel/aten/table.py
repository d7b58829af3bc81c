"""Which formula counts which operator."""

from collections.abc import Callable

from perfcore.costmodel.aten import (
    convolutions,
    copies,
    elementwise,
    norms,
    optimizers,
    pooling,
    products,
    recurrent,
    reductions,
    reindexing,
    sampling,
    sorting,
)
from perfcore.costmodel.aten.call import Call, Work, aten, no_formula

_INDUCTOR_KERNELS = ("triton_poi_", "triton_per_", "triton_red_")
_FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(products.MATMULS, products.matmul),
    "aten::_grouped_mm": products.grouped_matmul,
    "aten::_embedding_bag": copies.bags,
    "aten::_embedding_bag_forward_only": copies.bags,
    **dict.fromkeys(
        aten("_embedding_bag_backward _embedding_bag_dense_backward"), copies.bags_backward
    ),
    **dict.fromkeys((recurrent.FORWARD, recurrent.BACKWARD), recurrent.network),
    **dict.fromkeys(products.VECTOR_PRODUCTS, products.vector_product),
    **dict.fromkeys(products.ATTENTIONS, products.attention),
    **dict.fromkeys(convolutions.FORWARD, convolutions.forward),
    **dict.fromkeys(convolutions.EARLY_BACKWARD, convolutions.early_backward),
    "aten::convolution": convolutions.any_backend,
    convolutions.BACKWARD: convolutions.backward,
    **dict.fromkeys(elementwise.POINTWISE, elementwise.pointwise),
    **dict.fromkeys(aten("native_dropout _fused_dropout"), elementwise.dropout),
    **norms.FORMULAS,
    **reductions.FORMULAS,
    **pooling.FORMULAS,
    **sampling.FORMULAS,
    **sorting.FORMULAS,
    **reindexing.FORMULAS,
    **dict.fromkeys(aten("_fft_r2c _fft_c2r _fft_c2c"), elementwise.fourier),
    **dict.fromkeys(copies.SHIFTS, copies.shift),
    **dict.fromkeys(copies.FILLS, copies.fill),
    **dict.fromkeys(copies.FACTORIES, copies.factory),
    **dict.fromkeys(copies.COPIES, copies.copy),
    **dict.fromkeys(copies.GATHERS, copies.gather),
    **dict.fromkeys(copies.SCATTERS + copies.INDEX_PUTS, copies.scatter),
    "aten::embedding_dense_backward": copies.embedding_backward,
    **dict.fromkeys(aten("cat _cat stack"), copies.concatenation),
    "aten::copy_": copies.copy_into,
}
NEED_NEIGHBOURS = (*convolutions.FORWARD, *convolutions.EARLY_BACKWARD)


def work_of(call: Call) -> Work:
    """Raises `NoModelError` where there is no formula, or the call lacks what its formula needs."""
    if formula := _FORMULAS.get(call.name):
        return formula(call)
    if call.name.startswith(_INDUCTOR_KERNELS):
        return elementwise.compiled(call)
    if call.name.startswith(optimizers.PREFIXES):
        return optimizers.over_lists(call)
    if elementwise.ALSO_PER_ELEMENT.match(call.name):
        return elementwise.per_element(call)
    raise no_formula(call)
