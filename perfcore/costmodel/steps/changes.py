"""Changes to a list of calls. They need shapes and strides only, so they suit a trace's too."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import prod

from perfcore.costmodel.aten.call import Argument, Call, Tensor
from perfcore.costmodel.aten.products import MATMULS
from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.costmodel.steps.operations import Operation
from perfcore.hardware.device import Device

ALIGNMENT = 8  # elements: tensor cores load 16 bytes at a time
CUDNN_ATTENTION = "aten::_scaled_dot_product_cudnn_attention"
# Their CUDA kernels take NCHW alone, so a channels_last tensor is copied there and back.
_NCHW_ONLY = ("native_group_norm", "native_group_norm_backward")


def with_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    def changed(argument: Argument) -> Argument:
        if isinstance(argument, list):
            return [*map(change, argument)]
        return change(argument) if isinstance(argument, Tensor) else argument

    results = call.results and (*map(change, call.results),)
    return replace(call, arguments=(*map(changed, call.arguments),), results=results)


def on_device(operation: Operation, device: Device) -> Operation:
    """cuDNN's attention, as the backend that torch chooses on another card."""
    call = operation.call
    if not call.name.startswith(CUDNN_ATTENTION):
        return operation
    given, backward = call.arguments, call.name.endswith("backward")
    q, masked = call.tensor(int(backward)), isinstance(call.at(8 if backward else 3), Tensor)
    backend = sdpa_backend(device.capability, q.dtype, q.sizes[-1], masked=masked)
    if backend == "cudnn":
        return operation
    if backend == "flash":
        given = (*given[:6], *given[9:15]) if backward else (*given[:3], *given[5:7])
    elif backward:
        given = (*given[:4], given[8], *given[4:8], given[13], None, given[14])
    name = call.name.replace("cudnn", "flash" if backend == "flash" else "efficient")
    return operation.calling(replace(call, name=name, arguments=given))


def _in_order(tensor: Tensor, sizes: tuple[int, ...], innermost_first: list[int]) -> Tensor:
    strides = {
        axis: prod(sizes[a] for a in innermost_first[:at])
        for at, axis in enumerate(innermost_first)
    }
    return replace(tensor, sizes=sizes, strides=tuple(strides[axis] for axis in range(len(sizes))))


def _channels_last(tensor: Tensor) -> Tensor:
    if len(tensor.sizes) not in (4, 5) or not tensor.is_dense:
        return tensor
    return _in_order(tensor, tensor.sizes, [1, *range(len(tensor.sizes) - 1, 1, -1), 0])


def is_convolution(operation: Operation) -> bool:
    return operation.work is not None and operation.work.family == "convolution"


def channels_last(operations: Iterable[Operation]) -> list[Operation]:
    """Every tensor of a shape that a convolution reads or writes is laid out NHWC."""
    operations = list(operations)
    shapes = {
        tensor.sizes
        for each in filter(is_convolution, operations)
        for tensor in (*each.call.inputs(), each.work and each.work.output)
        if tensor
    }

    def laid_out(tensor: Tensor) -> Tensor:
        return _channels_last(tensor) if tensor.sizes in shapes else tensor

    # Instance norm is a batch norm over one image with the channels of all, and so needs NCHW.
    folded = {(1, s[0] * s[1], *s[2:]): s for s in shapes if len(s) > 3 and s[0] > 1}

    def kept_in_nchw(each: Operation) -> Tensor | None:
        if each.compiled or not (x := next(iter(each.call.tensors([0])), None)):
            return None
        if "batch_norm" in each.name and x.sizes in folded:
            return x.resized(folded[x.sizes])
        return x if each.name in _NCHW_ONLY else None

    changed = []
    for each in operations:
        if x := kept_in_nchw(each):
            there, back = (x, _channels_last(x)), (_channels_last(x), x)
            copies = [there, back] if "backward" not in each.name else [back, back]
            copies += [there, there] * (each.name == _NCHW_ONLY[1])
            changed += [each, *(each.calling(Call("aten::copy_", pair)) for pair in copies)]
        elif any(tensor.sizes in shapes for tensor in each.call.inputs()):
            changed.append(each.calling(with_tensors(each.call, laid_out)))
        else:
            changed.append(each)
    return changed


def misaligned_sizes(operation: Operation) -> set[int]:
    """The rows of a 16-bit product that do not start on a multiple of 16 bytes."""
    if (first := MATMULS.get(operation.call.name)) is None or operation.work is None:
        return set()
    matrices = [*operation.call.tensors([first, first + 1]), operation.work.output]
    steps = [
        min(each.steps) for each in matrices if each and each.steps and each.element_bytes == 2
    ]
    return {size for _, size in steps if size % ALIGNMENT and size > ALIGNMENT}


def padded(operation: Operation) -> Operation:
    """A product whose misaligned sizes are rounded up."""
    if not (odd := misaligned_sizes(operation)):
        return operation

    def pad(tensor: Tensor) -> Tensor:
        if not odd.intersection(tensor.sizes):
            return tensor
        sizes = tuple(size + -size % ALIGNMENT * (size in odd) for size in tensor.sizes)
        axes = list(reversed(range(len(sizes))))
        return _in_order(tensor, sizes, sorted(axes, key=(tensor.strides or axes).__getitem__))

    return operation.calling(with_tensors(operation.call, pad))
