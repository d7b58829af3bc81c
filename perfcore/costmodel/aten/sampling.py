"""Resizing, `grid_sample` and RoIAlign. They interpolate, and their gradients are atomic adds."""

from collections.abc import Callable
from math import prod

from perfcore.costmodel.aten.call import (
    Call,
    NoModelError,
    Work,
    launch,
    looped,
    with_gradients,
)
from perfcore.costmodel.aten.elementwise import filled, one_pass
from perfcore.costmodel.counts.matmul import ceil_div

_IMAGE = range(3, 6)
_LINE_FAN = 8192  # results for each source, from which all resident threads add into one cache line
_FEWEST_CHANNELS = 16  # for the one kernel that reads NHWC as such


def resized(call: Call) -> Work:
    backward, read = "backward" in call.name, call.tensor(0, _IMAGE)
    sides = call.numbers(2)[2:] if backward else call.numbers(1)
    if len(sides) != len(read.sizes) - 2 or min(sides) < 1:
        raise NoModelError("its output's size is not recorded")
    made = call.results[0] if call.results else read.resized((*read.sizes[:2], *sides))
    source, result = (made, read) if backward else (read, made)
    work, planes, pixels = one_pass("pointwise", [read], made), prod(read.sizes[:2]), prod(sides)
    layout = "NHWC" if read.is_channels_last else "NCHW"
    fan, cubic = max(result.elements / max(source.elements, 1), 1), "cubic" in call.name
    if "nearest" in call.name:
        kind, moved_bytes = (
            f"resizing: nearest{' backward' * backward} {layout}",
            work.traffic_bytes,
        )
        if backward and layout == "NCHW":  # a thread loops over the batch
            blocks = ceil_div(pixels * made.sizes[1], 1024)
            return work.run_as(looped(kind, blocks, made.sizes[0], moved_bytes, read.elements))
        return work.run_as(launch(kind, made.elements, moved_bytes, steps=read.elements * backward))
    if "bilinear" in call.name and backward:  # adds to one address wait for each other
        kind = f"resizing: bilinear backward {layout}" + " fp32" * (read.element_bytes > 2)
        steps = read.elements / (1 / fan + 1 / _LINE_FAN)
        kernel = launch(kind, read.elements, work.traffic_bytes, steps=steps)
    elif "bilinear" in call.name and layout == "NHWC" and read.sizes[1] >= _FEWEST_CHANNELS:
        kernel = launch("resizing: bilinear NHWC", made.elements, work.traffic_bytes)
    else:  # a thread loops over the batch and the channels, so small images leave most SMs idle
        kind, turns = f"resizing: {'cubic' if cubic else 'linear'} {layout}", float(planes)
        if backward:  # in 16 bits, these kernels add by compare and swap
            swaps = read.element_bytes < 4 and "trilinear" not in call.name
            kind = "resizing: looped backward" + " 16-bit" * swaps
            turns *= (4 if cubic else 2) ** len(sides) * fan**0.5
        blocks = ceil_div(prod(result.sizes[2:]), 1024)
        kernel = looped(kind, blocks, turns, work.traffic_bytes, result.elements)
    return work.run_as(kernel, *[filled(made)] * (backward and call.followed))


def grid_sampled(call: Call) -> Work:
    """A thread takes a point, and loops over the channels."""
    backward = int("backward" in call.name)
    x, grid = call.tensor(backward, _IMAGE), call.tensor(1 + backward, _IMAGE)
    sampled = x.resized((*x.sizes[:2], *grid.sizes[1:-1]))
    work = one_pass("pointwise", [x, grid, *[x, grid] * backward], sampled)
    points, share = prod(grid.sizes[:-1]), 2 ** (len(x.sizes) - 4)  # of a 2D point's four corners
    kind = "sampling: grid" + " backward" * backward
    blocks, steps = ceil_div(points, 256), sampled.elements * share
    kernel = looped(kind, blocks, x.sizes[1] * share, work.traffic_bytes, steps)
    return work.run_as(kernel, *[filled(x)] * (backward and call.followed))


def roi_align(call: Call) -> Work:
    """Each element is taken to be the mean of 2 × 2 samples, as detectors set it."""
    backward, x, boxes = "backward" in call.name, call.tensor(0, range(4, 5)), call.tensor(1)
    sizes = *boxes.sizes[:1], x.sizes[1], *call.numbers(3), *call.numbers(4)
    pooled = x if backward else x.resized(map(abs, sizes))
    work = one_pass("pointwise", [pooled, boxes], pooled)
    kernel = launch(
        "sampling: regions" + " backward" * backward, pooled.elements, work.traffic_bytes
    )
    return work.run_as(kernel, *map(filled, (call.results or ()) if backward else ()))


_FORWARD: dict[str, Callable[[Call], Work]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d": resized,
    "grid_sampler_2d grid_sampler_3d": grid_sampled,
}
FORMULAS = with_gradients(_FORWARD) | dict.fromkeys(
    ("torchvision::roi_align", "torchvision::_roi_align_backward"), roi_align
)
