"""Which formula counts which operator."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from perfcore.costmodel.aten import convolutions, elementwise, products
from perfcore.costmodel.aten.call import Call, NoModelError, Work

_COMPILED = ("triton_poi_", "triton_per_", "triton_red_")
_FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(products.MATMULS, products.matmul),
    **dict.fromkeys(products.ATTENTIONS, products.attention),
    convolutions.BACKWARD: convolutions.backward,
    **dict.fromkeys(elementwise.POINTWISE, elementwise.pointwise),
    **dict.fromkeys(elementwise.ONE_PASS, elementwise.one_pass),
    **dict.fromkeys(elementwise.FILLS, elementwise.fill),
    **dict.fromkeys(elementwise.REDUCTIONS, elementwise.reduction),
    "aten::copy_": elementwise.copy,
}
NEED_NEIGHBOURS = (*convolutions.FORWARD, *convolutions.EARLY_BACKWARD)


@dataclass(frozen=True)
class Surroundings:
    """What stands in for arguments that are not recorded."""

    caller: Call | None = None
    later: Iterable[Call] = ()
    element_bytes: int | None = None


def work_of(call: Call, around: Surroundings) -> Work:
    if formula := _FORMULAS.get(call.name):
        return formula(call)
    if call.name in convolutions.FORWARD:
        return convolutions.forward(call, around.later)
    if call.name in convolutions.EARLY_BACKWARD:
        return convolutions.early_backward(around.caller)
    if call.name in ("aten::cat", "aten::_cat"):
        return elementwise.concatenation(call, around.element_bytes)
    if call.name.startswith(_COMPILED):
        return elementwise.compiled(call)
    if [] in call.arguments:
        raise NoModelError("the shapes of a list of tensors are not recorded")
    raise NoModelError("there is no formula for it")
