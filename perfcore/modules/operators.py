"""A torch operator with its real arguments and results, as a call that the ATen table counts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from perfcore.costmodel.aten import elementwise
from perfcore.costmodel.aten.call import Argument, Call, NoModelError, Work, aten, stored_bytes
from perfcore.costmodel.aten.table import work_of
from perfcore.costmodel.kernels import KernelCall
from perfcore.hardware.device import Device
from perfcore.modules.tensors import described, tensors_in

ALLOCATIONS = aten("empty empty_like empty_strided new_empty new_empty_strided")
_LAUNCH_NOTHING = (*ALLOCATIONS, *aten("_unsafe_view lift_fresh_copy"))
_SORTS = aten("sort topk")  # left out beside a product, like all that is not one
# What stands in for every fused attention on meta tensors.
SDPA = "aten::_scaled_dot_product_efficient_attention"
_CUDNN_FIRST = ((9, 0), (10, 0), (10, 3))


class Counted(NamedTuple):
    call: KernelCall
    kind: str  # product, other, sort, or unknown where there is no formula


def _argument(value: Any) -> Argument:
    if isinstance(value, torch.Tensor):
        return described(value)
    return [*map(described, tensors)] if (tensors := tensors_in(value)) else str(value)


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Call:
    schema = func._schema
    rest = (each for each in schema.arguments[len(args) :] if not each.is_out)
    given = (*args, *(kwargs.get(each.name, each.default_value) for each in rest))
    return Call(schema.name, (*map(_argument, given),), (*map(described, tensors_in(result)),))


def _as_dispatched(call: Call, device: Device) -> Call:
    """SDPA takes cuDNN where torch prefers that, unless the user's code has switched it off."""
    if call.name != SDPA:
        return call
    flash = torch.backends.cuda.flash_sdp_enabled()
    if torch.backends.cuda.cudnn_sdp_enabled() and (device.capability in _CUDNN_FIRST or not flash):
        return replace(call, name="aten::_scaled_dot_product_cudnn_attention")
    q, k, v, bias, _, *rest = call.arguments
    if bias != "None" or not flash:
        return call
    return replace(
        call, name="aten::_scaled_dot_product_flash_attention", arguments=(q, k, v, *rest)
    )


def _unit(work: Work, device: Device) -> str:
    backends: Any = torch.backends
    switch = backends.cudnn.conv if work.family == "convolution" else backends.cuda.matmul
    as_tf32 = work.on_tensor_cores and switch.fp32_precision == "tf32" and not device.lacks("tf32")
    return "tf32" if work.unit == "fp32" and as_tf32 else work.unit


def counted(call: Call, device: Device, work: Work | None = None) -> Counted:
    """By the table, unless the `work` is known otherwise."""
    name = call.name.removeprefix("aten::")
    try:
        work = work or work_of(_as_dispatched(call, device))
    except NoModelError:
        traffic_bytes = stored_bytes(call.inputs()) + stored_bytes(call.results or ())
        return Counted(
            KernelCall(name, 0, traffic_bytes), "sort" if call.name in _SORTS else "unknown"
        )
    kind = "product" if work.on_tensor_cores else "other"
    return Counted(work.kernel_call(name, _unit(work, device)), kind)


def count(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, device: Device
) -> Counted | None:
    """None for what launches nothing."""
    if func.is_view or torch.Tag.inplace_view in func.tags or func._schema.name in _LAUNCH_NOTHING:
        return None
    call = _call(func, args, kwargs, result)
    found = counted(call, device)
    if found.kind != "unknown" or not call.results:
        return found
    # torch knows some operators that the table does not, custom ones among them.
    work = elementwise.per_element(call)
    if formula := flop_registry.get(func.overloadpacket):
        flops, unit = formula(*args, **kwargs, out_val=result), call.inputs()[0].dtype
        return counted(call, device, replace(work, family="matmul", flops=flops, unit=unit))
    return counted(call, device, work) if torch.Tag.pointwise in func.tags else found
