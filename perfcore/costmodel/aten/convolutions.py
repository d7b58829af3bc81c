"""Convolutions' calls. Their FLOPs are counted as the direct algorithm does them."""

from collections.abc import Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from perfcore.costmodel.aten.call import Call, NoModelError, Sizes, Tensor, Work
from perfcore.costmodel.aten.convolution_kernels import Convolution, Direction
from perfcore.costmodel.aten.elementwise import iterated
from perfcore.costmodel.aten.reductions import reduced
from perfcore.costmodel.kernels import Elementwise

_IMAGE = range(3, 6)


class _Signature(NamedTuple):
    padding: int
    stride: int
    dilation: int
    output_padding: int | None = None  # only a transposed convolution has it


FORWARD = {
    "aten::cudnn_convolution": _Signature(2, 3, 4),
    "aten::cudnn_convolution_transpose": _Signature(2, 4, 5, 3),
    "aten::miopen_convolution": _Signature(3, 4, 5),
    "aten::miopen_depthwise_convolution": _Signature(3, 4, 5),
    "aten::_conv_depthwise2d": _Signature(5, 4, 6),
    "aten::conv_depthwise3d": _Signature(5, 4, 6),
}
BACKWARD = "aten::convolution_backward"
# Before torch 1.11 each gradient had its own operator, and their caller held all three shapes.
EARLY_BACKWARD = (
    "aten::cudnn_convolution_backward_input",
    "aten::cudnn_convolution_backward_weight",
)


_FORWARD: tuple[Direction, ...] = ("forward",)
_GRADIENTS: tuple[Direction, ...] = ("input gradient", "weight gradient")


def _is_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Either tensor decides it. With one channel, only the strides of that dimension tell."""
    return any(
        len(t.sizes) > 3 and t.all_strides[1] == 1 and prod(t.sizes[2:]) > 1 for t in (x, weight)
    )


def _work(
    call: Call,
    x: Tensor,
    weight: Tensor,
    y: Tensor,
    transposed: bool,
    directions: Sequence[Direction],
    assumed: str = "",
) -> Work:
    """Every pass, forward or for one gradient, touches the three tensors or their gradients."""
    passes = len(directions)
    small, large = (x, y) if transposed else (y, x)
    taps = prod(weight.sizes[2:])
    # A stride above the filter's size skips part of the input.
    touched = min(large.elements, prod(large.sizes[:2]) * prod(small.sizes[2:]) * taps)
    traffic = y.elements + passes * weight.elements
    traffic += passes * (x.elements if transposed else touched)
    flops = 2 * passes * small.elements * weight.sizes[1] * taps
    work = Work("convolution", flops, traffic * x.element_bytes, x.dtype, y, assumed)
    if not flops or large.sizes[1] < weight.sizes[1] or len(x.sizes) != len(y.sizes):
        return work
    last = _is_channels_last(x, weight)
    at = FORWARD[call.name].dilation if call.name in FORWARD else 5 + (call.name == BACKWARD)
    dilated = call.name not in EARLY_BACKWARD and max(call.numbers(at), default=1) > 1
    sizes = large.sizes, weight.sizes, small.sizes
    shape = Convolution(*sizes, x.dtype, x.element_bytes, last, dilated)
    if transposed:  # it is the input gradient of the convolution that undoes it
        swapped: dict[Direction, Direction] = {"forward": "input gradient"}
        swapped["input gradient"] = "forward"
        directions = [swapped.get(direction, direction) for direction in directions]
    plans = [shape.plan(direction) for direction in directions]
    work = work.run_as(*(kernel for plan in plans for kernel in plan.kernels))
    copies = [
        iterated("", [tensor], wanted)
        for tensor in ((x, weight, y) if call.name == BACKWARD else (x, weight))
        if call.followed and tensor.steps != (wanted := tensor.in_layout(last)).steps
    ]
    workspace_bytes = max(plan.workspace_bytes for plan in plans)
    workspace_bytes += sum(round(copy.traffic_bytes / 2) for copy in copies)
    return work.with_helpers(*copies, workspace_bytes=workspace_bytes)


def _output_sizes(call: Call, x: Tensor, weight: Tensor) -> Sizes | None:
    signature, axes = FORWARD[call.name], len(x.sizes) - 2
    padding, stride, dilation, extra = ((call.numbers(i) * axes)[:axes] for i in signature)
    if not (padding and stride and dilation and all(stride)):
        return None
    settings = zip(x.sizes[2:], weight.sizes[2:], padding, stride, dilation, strict=False)
    if signature.output_padding is None:
        sizes = [(size + 2 * p - d * (taps - 1) - 1) // s + 1 for size, taps, p, s, d in settings]
        return x.sizes[0], weight.sizes[0], *sizes
    sizes = [(size - 1) * s - 2 * p + d * (taps - 1) + 1 for size, taps, p, s, d in settings]
    groups = (call.numbers(signature.dilation + 1) or [1])[0]
    return x.sizes[0], weight.sizes[1] * groups, *map(sum, zip(sizes, extra, strict=False))


def forward(call: Call) -> Work:
    """Older traces record no strides or padding, but the next operator's input is this output."""
    x, weight = call.tensor(0, _IMAGE), call.tensor(1, _IMAGE)
    transposed = FORWARD[call.name].output_padding is not None
    sizes, assumed = _output_sizes(call, x, weight), ""
    if sizes is None:
        start = (x.sizes[0], weight.sizes[int(transposed)])
        inputs = (tensor.sizes for other in call.later for tensor in other.tensors([0]))
        sizes = next((s for s in inputs if s[:2] == start and len(s) == len(x.sizes)), None)
        assumed = "the next operator's input is its output"
    if sizes is None or min(sizes) < 0:
        raise NoModelError("its stride and padding are not recorded")
    return _work(call, x, weight, Tensor(sizes, x.dtype), transposed, _FORWARD, assumed)


def any_backend(call: Call) -> Work:
    """The operator that a user's code calls, before a library is chosen for it."""
    y, transposed = call.outputs()[0], any(call.numbers(6))
    x, weight = call.tensor(0, _IMAGE), call.tensor(1, _IMAGE)
    work = _work(call, x, weight, y, transposed, _FORWARD)
    is_native = isinstance(work.kernel, Elementwise) and "NCHW" in work.kernel.kind
    if not call.tensors([2]) or is_native:
        return work
    bias = y.resized((y.sizes[1], *[1] * (len(y.sizes) - 2)))  # cuDNN leaves it to another kernel
    return work.with_helpers(iterated("", [y, bias], y))


def backward(call: Call) -> Work:
    y, x, weight = (call.tensor(index, _IMAGE) for index in range(3))
    wanted, flag = call.numbers(10), call.numbers(7)
    transposed = bool(flag[0]) if flag else weight.sizes[0] != y.sizes[1]
    directions, assumed = list(compress(_GRADIENTS, wanted)), ""
    if not wanted and x.sizes[1] <= 3:
        directions, assumed = ["weight gradient"], "an image needs no gradient"
    elif not wanted:
        directions, assumed = list(_GRADIENTS), "both gradients are wanted"
    work = _work(call, x, weight, y, transposed, directions, assumed)
    if call.followed and any(wanted[2:]):
        return work.with_helpers(*reduced(y, {0, *range(2, len(y.sizes))}))
    return work


def early_backward(call: Call) -> Work:
    if (caller := call.caller) is None or caller.name != "aten::cudnn_convolution_backward":
        raise NoModelError("its shapes are not recorded")
    x, y, weight = (caller.tensor(index, _IMAGE) for index in range(3))
    return _work(call, x, weight, y, False, [_GRADIENTS[call.name.endswith("weight")]])
