"""Convolutions, counted as the direct algorithm does them."""

from math import prod
from typing import NamedTuple

from perfcore.costmodel.aten.call import Call, NoModelError, Sizes, Tensor, Work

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
}
BACKWARD = "aten::convolution_backward"
# Before torch 1.11 each gradient had its own operator, and their caller held all three shapes.
EARLY_BACKWARD = (
    "aten::cudnn_convolution_backward_input",
    "aten::cudnn_convolution_backward_weight",
)


def _work(
    x: Tensor, weight: Tensor, y: Tensor, transposed: bool, passes: int, assumed: str
) -> Work:
    """Every pass, forward or for one gradient, touches the three tensors or their gradients."""
    small, large = (x, y) if transposed else (y, x)
    taps = prod(weight.sizes[2:])
    # A stride above the filter's size skips part of the input.
    touched = min(large.elements, prod(large.sizes[:2]) * prod(small.sizes[2:]) * taps)
    traffic = y.elements + passes * weight.elements
    traffic += passes * (x.elements if transposed else touched)
    flops = 2 * passes * small.elements * weight.sizes[1] * taps
    return Work("convolution", flops, traffic * x.element_bytes, x.dtype, y, assumed)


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
    return _work(x, weight, Tensor(sizes, x.dtype), transposed, 1, assumed)


def any_backend(call: Call) -> Work:
    """The operator that a user's code calls, before a library is chosen for it."""
    y, transposed = call.outputs()[0], any(call.numbers(6))
    return _work(call.tensor(0, _IMAGE), call.tensor(1, _IMAGE), y, transposed, 1, "")


def backward(call: Call) -> Work:
    y, x, weight = (call.tensor(index, _IMAGE) for index in range(3))
    wanted, flag = call.numbers(10)[:2], call.numbers(7)
    transposed = bool(flag[0]) if flag else weight.sizes[0] != y.sizes[1]
    if wanted:
        return _work(x, weight, y, transposed, sum(map(bool, wanted)), "")
    if x.sizes[1] <= 3:
        return _work(x, weight, y, transposed, 1, "an image needs no gradient")
    return _work(x, weight, y, transposed, 2, "both gradients are wanted")


def early_backward(call: Call) -> Work:
    if (caller := call.caller) is None or caller.name != "aten::cudnn_convolution_backward":
        raise NoModelError("its shapes are not recorded")
    x, y, weight = (caller.tensor(index, _IMAGE) for index in range(3))
    return _work(x, weight, y, False, 1, "")
