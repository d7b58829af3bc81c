"""A torch operator with its real arguments and results, as a call that the ATen table counts."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from perfcore.costmodel.aten import elementwise
from perfcore.costmodel.aten.call import Argument, Call, Tensor, Work, aten
from perfcore.costmodel.steps.operations import known_work
from perfcore.modules.tensors import tensors_in

_ALLOCATIONS = aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_LAUNCH_NOTHING = aten("_unsafe_view lift_fresh_copy unsafe_split unsafe_split_with_sizes")
NMS = "torchvision::nms"


class Traits(NamedTuple):
    allocates_only: bool
    is_view: bool
    is_random: bool
    is_composite: bool
    reads_data: bool  # its result, or the shape of that, may depend on its inputs' values
    written: tuple[int, ...]  # the positions of the arguments that it changes


def _has_kernel(func: Any, key: str) -> bool:
    name, dispatcher = func.name(), torch._C
    return dispatcher._dispatch_has_kernel(
        name
    ) and dispatcher._dispatch_has_kernel_for_dispatch_key(name, key)


@cache
def traits(func: Any) -> Traits:
    schema, tags = func._schema, {*func.tags}
    return Traits(
        schema.name in _ALLOCATIONS,
        func.is_view or torch.Tag.inplace_view in tags or schema.name in _LAUNCH_NOTHING,
        torch.Tag.nondeterministic_seeded in tags,
        _has_kernel(func, "CompositeImplicitAutograd")
        and not any(_has_kernel(func, key) for key in ("CPU", "Meta")),
        bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
        or schema.name == NMS,
        (*(i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write),),
    )


@cache
def _defaults(func: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in func._schema.arguments if not each.is_out]


def call_of(
    func: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: Any,
    describe: Callable[[torch.Tensor], Tensor],
) -> Call:
    def argument(value: Any) -> Argument:
        if isinstance(value, torch.Tensor):  # a kernel takes a host's scalar as it takes a number
            is_number = value.is_cpu and not value.ndim and torch.Tag.pointwise in func.tags
            return None if is_number else describe(value)
        return [*map(describe, tensors)] if (tensors := tensors_in(value)) else str(value)

    given = (*args, *(kwargs.get(name, default) for name, default in _defaults(func)[len(args) :]))
    return Call(func._schema.name, (*map(argument, given),), (*map(describe, tensors_in(result)),))


def work_of(call: Call, func: Any, args: Any, kwargs: Any, result: Any) -> Work | None:
    """torch knows some operators that the table does not, custom ones among them."""
    if (work := known_work(call)) or not call.results:
        return work
    work = elementwise.per_element(call)
    if formula := flop_registry.get(func.overloadpacket):
        flops, unit = formula(*args, **kwargs, out_val=result), call.inputs()[0].dtype
        return Work("matmul", flops, work.traffic_bytes, unit, work.output)
    return work if torch.Tag.pointwise in func.tags else None


def allows_tf32(work: Work | None) -> bool:
    if work is None or not work.on_tensor_cores or work.unit != "fp32":
        return False
    backends: Any = torch.backends
    switches = {"convolution": backends.cudnn.conv, "recurrent": backends.cudnn.rnn}
    return bool(switches.get(work.family, backends.cuda.matmul).fp32_precision == "tf32")
