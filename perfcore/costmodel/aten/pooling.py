"""Pooling and upsampling. A thread makes an element, and spends most of its time on indices."""

from collections.abc import Callable
from math import prod

from perfcore.costmodel.aten.call import Call, NoModelError, Tensor, Work, aten, launch
from perfcore.costmodel.aten.elementwise import filled, one_pass, per_element

_IMAGE = range(3, 6)
_INDEX_BYTES = 8  # of each maximum's position
_BLOCK_THREADS = 1024


def _axes(call: Call) -> int:
    return 3 if "3d" in call.name else 1 if "1d" in call.name else 2


def _setting(call: Call, index: int, default: list[int]) -> list[int]:
    """One number for each axis."""
    numbers = (call.numbers(index) * 3)[: _axes(call)] or default
    if not numbers:
        raise NoModelError("its window or its output's size is not recorded")
    return numbers


def _resized(call: Call, x: Tensor, sizes: list[int]) -> Tensor:
    if min(sizes) < 0:
        raise NoModelError("its shapes are not as expected")
    return call.results[0] if call.results else x.resized((*x.sizes[: -len(sizes)], *sizes))


def _work(
    call: Call, name: str, read: Tensor, made: Tensor, steps: float, more_bytes: int = 0
) -> Work:
    backward = "backward" in call.name
    work = one_pass("pointwise", [read], made)
    kind = f"pooling: {name}{' backward' * backward} {'NHWC' if read.is_channels_last else 'NCHW'}"
    elements, blocks, pixels = made.elements, 0, prod(made.sizes[2:])
    # These threads loop over the batch, so that small images leave most SMs idle.
    if kind == "pooling: linear NCHW":
        blocks, steps = -(-pixels // _BLOCK_THREADS), elements
        elements = blocks * _BLOCK_THREADS * prod(made.sizes[:2])
    elif kind == "pooling: nearest backward NCHW":
        blocks = -(-pixels * made.sizes[1] // _BLOCK_THREADS)
        elements = blocks * _BLOCK_THREADS * made.sizes[0]
    kernel = launch(kind, elements, work.traffic_bytes + more_bytes, steps=steps, blocks=blocks)
    zeroed = backward and call.followed and name in ("max", "adaptive", "linear")
    return work.run_as(kernel, *[filled(made)] * zeroed)


def windowed(call: Call) -> Work:
    backward, name = int("backward" in call.name), "max" if "max" in call.name else "average"
    x, window = call.tensor(backward, _IMAGE), _setting(call, 1 + backward, [])
    stride = [max(step, 1) for step in _setting(call, 2 + backward, window)]
    padding = _setting(call, 3 + backward, [0] * len(window))
    sides = x.sizes[-len(window) :]
    window = [min(w, side + 2 * p) for w, side, p in zip(window, sides, padding, strict=True)]
    if backward:  # each element looks for the windows that it lay in
        y, windows = (
            call.tensor(0),
            prod(max(w / s, 1) for w, s in zip(window, stride, strict=True)),
        )
        read, made, steps = y, x, x.elements * windows
    else:
        settings = zip(sides, window, stride, padding, strict=False)
        y = _resized(call, x, [(size + 2 * p - w) // s + 1 for size, w, s, p in settings])
        read, made, steps = x, y, y.elements * prod(window)
    return _work(call, name, read, made, steps, _INDEX_BYTES * y.elements * (name == "max"))


def adaptive(call: Call) -> Work:
    read = call.tensor(0, _IMAGE)
    if "backward" in call.name:
        return _work(call, "adaptive", read, call.tensor(1), read.elements)
    return _work(call, "adaptive", read, _resized(call, read, _setting(call, 1, [])), read.elements)


def upsampled(call: Call) -> Work:
    read, name = call.tensor(0, _IMAGE), "nearest" if "nearest" in call.name else "linear"
    if "backward" in call.name:
        made = _resized(call, read, call.numbers(2)[2:] or [-1])
        return _work(call, name, read, made, read.elements)
    return _work(call, name, read, _resized(call, read, _setting(call, 1, [])), 0)


def grid_sampled(call: Call) -> Work:
    """As bilinear upsampling in NHWC, whose threads also each look up an element's neighbours."""
    backward, work = "backward" in call.name, per_element(call)
    sampled = call.tensor(0) if backward else call.outputs()[0]
    kind = f"pooling: linear{' backward' * backward} NHWC"
    kernel = launch(kind, sampled.elements, work.traffic_bytes)
    return work.run_as(kernel, *[filled(call.tensor(1))] * backward)


_FORWARD: dict[str, Callable[[Call], Work]] = {
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d": windowed,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": adaptive,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d": upsampled,
    "grid_sampler_2d grid_sampler_3d": grid_sampled,
}
FORMULAS = {
    name + end: formula
    for names, formula in _FORWARD.items()
    for name in aten(names)
    for end in ("", "_backward")
}
