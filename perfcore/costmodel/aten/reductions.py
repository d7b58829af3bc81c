"""Reductions, softmax and losses."""

from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, launch
from perfcore.costmodel.aten.elementwise import (
    filled,
    iterated,
    made_contiguous,
    one_pass,
    per_element,
)
from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.kernels import KernelCall

# By the kind of kernel that each is timed as: comparisons and Welford's update cost more than sums.
_KINDS = {
    name: kind
    for kind, names in {
        "sum": "sum mean all any prod norm linalg_vector_norm",
        "max": "amax amin max min argmax argmin",
        "variance": "var std var_mean",
    }.items()
    for name in aten(names)
}
_RESIDENT_BLOCKS = 2112  # that PyTorch spreads a sum of columns over, on 132 SMs
_BLOCK_COLUMNS, _BLOCK_ROWS = 128, 64


def reduced(x: Tensor, axes: Collection[int], kind: str = "sum") -> list[KernelCall]:
    """Threads run along the innermost dimension, whether it is summed or kept."""
    rows = prod(size for axis, size in enumerate(x.sizes) if axis in axes)
    outputs = x.elements // max(rows, 1)
    traffic_bytes = x.stored_bytes + outputs * x.element_bytes
    moving = [axis for axis, size in enumerate(x.sizes) if size > 1]
    if not moving or min(moving, key=x.all_strides.__getitem__) in axes:
        return [launch(f"reduction: {kind} of rows", x.elements, traffic_bytes, steps=32 * outputs)]
    kernels = [launch(f"reduction: {kind} of columns", x.elements, traffic_bytes, steps=outputs)]
    # Blocks that share a column leave their parts for the last of them to add, one by one.
    parts = min(_RESIDENT_BLOCKS // max(-(-outputs // _BLOCK_COLUMNS), 1), rows // _BLOCK_ROWS)
    if parts > 1 and rows >= 1024:
        kernels.append(launch("reduction: merge", parts, 0, blocks=1))
    return kernels


def reduction(call: Call) -> Work:
    x = call.tensor(0)
    given = call.numbers(2 if "norm" in call.name else 1)
    axes = {axis % max(len(x.sizes), 1) for axis in given} or range(len(x.sizes))
    sizes = tuple(size for axis, size in enumerate(x.sizes) if axis not in axes)
    work = one_pass("reduction", [x], Tensor(sizes, x.dtype))
    if call.results:
        work = replace(per_element(call), family="reduction")
    return work.run_as(*reduced(x, axes, _KINDS[call.name]))


def softmax(call: Call) -> Work:
    """A warp takes a short row, padded to a power of two, and a block takes a long one."""
    backward = call.name.endswith("data")
    inputs = call.tensors(range(1 + backward)) or [call.tensor(0)]
    x, (axis, *_) = inputs[0], call.numbers(1 + backward) or [-1]
    output = call.results[0] if call.results else Tensor(x.sizes, x.dtype)
    work = one_pass("softmax", inputs, output)
    if not (x.sizes and x.elements):
        return work
    width = x.sizes[axis % len(x.sizes)]
    rows, moved_bytes = x.elements // width, work.traffic_bytes
    name = "softmax: " + ("backward" if backward else "forward")
    if width <= (1024 if backward else 2048) and width * x.element_bytes <= (
        4096 if backward else 8192
    ):
        lanes = 1 << (width - 1).bit_length()
        kernel = launch(f"{name} by warps", rows * lanes, moved_bytes, steps=32 * rows)
    else:
        size = "long" if width * x.element_bytes > 48 * 1024 else "short"
        kernel = launch(
            f"{name} {size} rows", x.elements, moved_bytes, blocks=rows, steps=1024 * rows
        )
        if call.name == "aten::_softmax" and x.element_bytes == 2:
            kernel = replace(kernel, kernel=builtin_softmax(x.elements, width))
    work = work.run_as(kernel, *made_contiguous(call, *inputs))
    if call.followed and call.name == "aten::_softmax_backward_data":
        product = iterated("", inputs, output)  # of the gradient and the output, made first
        return work.with_helpers(product, workspace_bytes=x.dense_bytes)
    return work


def nll_loss(call: Call) -> Work:
    """One block picks each row's label. Going back, the rest of the gradient is zeros."""
    backward = "backward" in call.name
    x, labels = call.tensor(int(backward)), call.tensor(1 + backward)
    work = one_pass("pointwise", [labels], x.resized(labels.sizes))
    kind = "loss: labels" + (" backward" if backward else "")
    picking = launch(
        kind, labels.elements, work.traffic_bytes, blocks=0 if "2d" in call.name else 1
    )
    if backward and call.followed:
        return per_element(call).run_as(picking, filled(x))
    return work.run_as(picking)


def pointwise_loss(call: Call) -> Work:
    """Each element's loss, and then their mean."""
    if "backward" in call.name:
        inputs, x = call.tensors(range(3)), call.tensor(1)
        work = one_pass("pointwise", inputs, x.resized(x.sizes))
        spread = launch("loss: backward", x.elements, work.traffic_bytes)
        return work.run_as(spread, *[filled(x)] * call.followed)
    inputs, x = call.tensors(range(2)), call.tensor(0)
    work = one_pass("pointwise", inputs, x.resized(x.sizes)).run_as(iterated("", inputs, x))
    is_reduced = call.results and not call.results[0].sizes
    return work.with_helpers(*reduced(x, range(len(x.sizes)))) if is_reduced else work


def scan(call: Call) -> Work:
    x = call.tensor(0)
    return one_pass("pointwise", [x], call.results[0] if call.results else x.resized(x.sizes))


_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy"
FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(_KINDS, reduction),
    **dict.fromkeys(aten("_softmax _log_softmax _safe_softmax"), softmax),
    **dict.fromkeys(aten("_softmax_backward_data _log_softmax_backward_data"), softmax),
    **dict.fromkeys(aten("nll_loss_forward nll_loss2d_forward"), nll_loss),
    **dict.fromkeys(aten("nll_loss_backward nll_loss2d_backward"), nll_loss),
    **{name + end: pointwise_loss for name in aten(_LOSSES) for end in ("", "_backward")},
    "aten::cumsum": scan,
}
