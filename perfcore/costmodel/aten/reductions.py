"""Reductions, softmax and losses."""

from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, launch, looped
from perfcore.costmodel.aten.elementwise import (
    filled,
    iterated,
    made_contiguous,
    one_pass,
    per_element,
)
from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import KernelCall

# By the kind of kernel that each is timed as: comparisons and Welford's update cost more than sums.
_KINDS = {
    name: kind
    for kind, names in {
        "sum": "sum nansum count_nonzero mean all _is_all_true any prod norm linalg_vector_norm",
        "max": "aminmax amax amin max min argmax argmin",
        "variance": "var std var_mean std_mean",
    }.items()
    for name in aten(names)
}
_RESIDENT_BLOCKS = 2112  # that PyTorch spreads a sum of columns over, on 132 SMs
_ONE_BLOCK = 2**14  # elements, up to which blocks need not merge their parts
_SHARED_BYTES = 48 * 1024  # a softmax reads a longer row from L2 or DRAM again
_BLOCK_COLUMNS, _BLOCK_ROWS = 128, 64


def reduced(x: Tensor, axes: Collection[int], kind: str = "sum") -> list[KernelCall]:
    """Threads run along the innermost dimension, whether it is summed or kept."""
    rows = prod(size for axis, size in enumerate(x.sizes) if axis in axes)
    outputs = x.elements // max(rows, 1)
    traffic_bytes = x.stored_bytes + outputs * x.element_bytes
    if x.elements <= _ONE_BLOCK:
        return [launch("reduction: small", x.elements, traffic_bytes, blocks=1)]
    name = f"reduction: {kind} of"
    is_summed = [
        axis in axes
        for _, axis in sorted((stride, axis) for axis, stride in enumerate(x.all_strides))
        if x.sizes[axis] > 1
    ]
    if not is_summed or is_summed[0]:
        # Wide loads need the summed dimensions to lie together.
        apart = kind == "sum" and is_summed != sorted(is_summed, reverse=True)
        name += " scattered rows" if apart else " rows"
        return [launch(name, x.elements, traffic_bytes, steps=32 * outputs)]
    # Blocks that share a column leave their parts for the last of them to add, one by one.
    strips = max(-(-outputs // _BLOCK_COLUMNS), 1)
    parts = min(_RESIDENT_BLOCKS // strips, rows // _BLOCK_ROWS)
    if parts <= 1 or rows < 1024:
        return [
            launch(
                f"{name} short columns",
                x.elements,
                traffic_bytes,
                blocks=strips,
                steps=32 * outputs,
            )
        ]
    merge = launch("reduction: merge" + " variances" * (kind == "variance"), parts, 0, blocks=1)
    return [launch(f"{name} columns", x.elements, traffic_bytes), merge]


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
    if (inner := prod(x.sizes[axis % len(x.sizes) + 1 :])) > 1:  # a thread walks down a column
        sharing = 1 << (1024 // inner).bit_length() - 1 if inner <= 64 <= width else 1
        blocks, turns = rows // inner * ceil_div(inner, 1024), ceil_div(width, sharing)
        kernel = looped(f"{name} columns", blocks, turns, moved_bytes, x.elements)
    elif width <= (1024 if backward else 2048) and width * x.element_bytes <= (
        4096 if backward else 8192
    ):
        lanes = 1 << (width - 1).bit_length()
        kernel = launch(f"{name} by warps", rows * lanes, moved_bytes, steps=32 * rows)
    else:
        is_long = width * x.element_bytes > _SHARED_BYTES
        size = ("long fp32" if x.element_bytes > 2 else "long") if is_long else "short"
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
    if "2d" in call.name:  # an image has a block for each 128 turns of its threads
        turns = ceil_div(prod(labels.sizes[1:]), 1024)
        blocks = max(turns // 128, 1)
        kind, total = kind.replace("labels", "pixels"), blocks * prod(labels.sizes[:1])
        swaps = 1024 * total * (x.element_bytes < 4)  # 16-bit sums meet by compare and swap
        picking = looped(kind, total, turns / blocks, work.traffic_bytes, swaps)
    else:  # 32 to 1024 threads, each of which waits for its loads in turn
        threads = 32 if backward else min(max(labels.elements // 16, 32), 1024)
        picking = looped(kind, 1, ceil_div(labels.elements, threads), work.traffic_bytes)
    if backward and call.followed:
        return per_element(call).run_as(picking, filled(x))
    return work.run_as(picking)


def pointwise_loss(call: Call) -> Work:
    """Each element's loss, and then their mean."""
    if "backward" in call.name:
        inputs, x = call.tensors(range(3)), call.tensor(1)
        work = one_pass("pointwise", inputs, x.resized(x.sizes))
        spread = iterated("", inputs, x.resized(x.sizes))
        return work.run_as(spread, *[filled(x)] * call.followed)
    inputs, x = call.tensors(range(2)), call.tensor(0)
    work = one_pass("pointwise", inputs, x.resized(x.sizes)).run_as(iterated("", inputs, x))
    is_reduced = call.results and not call.results[0].sizes
    return work.with_helpers(*reduced(x, range(len(x.sizes)))) if is_reduced else work


_LOSSES = "mse_loss smooth_l1_loss huber_loss binary_cross_entropy"
FORMULAS: dict[str, Callable[[Call], Work]] = {
    **dict.fromkeys(_KINDS, reduction),
    **dict.fromkeys(aten("_softmax _log_softmax _safe_softmax"), softmax),
    **dict.fromkeys(aten("_softmax_backward_data _log_softmax_backward_data"), softmax),
    **dict.fromkeys(aten("nll_loss_forward nll_loss2d_forward"), nll_loss),
    **dict.fromkeys(aten("nll_loss_backward nll_loss2d_backward"), nll_loss),
    **{name + end: pointwise_loss for name in aten(_LOSSES) for end in ("", "_backward")},
}
