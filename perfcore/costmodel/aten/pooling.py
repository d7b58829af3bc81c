"""Pooling. A thread makes an element, and spends most of its time on indices."""

from collections.abc import Callable
from math import prod

from perfcore.costmodel.aten.call import (
    Call,
    NoModelError,
    Tensor,
    Work,
    launch,
    looped,
    with_gradients,
)
from perfcore.costmodel.aten.elementwise import filled, one_pass
from perfcore.costmodel.counts.matmul import ceil_div, round_up

_IMAGE = range(3, 6)
_INDEX_BYTES = 8  # of each maximum's position
_BLOCK_THREADS = 256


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
    spread = 1.0
    if len(made.sizes) == 5 and name != "adaptive" and not read.is_channels_last:
        spread = round_up(made.sizes[-1], 32) / max(made.sizes[-1], 1)  # a warp takes one row
    moved_bytes = work.traffic_bytes + more_bytes
    kernel = launch(kind, made.elements * spread, moved_bytes, steps=steps * spread)
    zeroed = backward and call.followed and name != "average"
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
    """A thread makes an element. In NCHW a block takes a plane, however few elements that gives."""
    read, is_max = call.tensor(0, _IMAGE), "max" in call.name
    if "backward" in call.name and is_max:
        work = one_pass("pointwise", [read], x := call.tensor(1))
        adding = launch("indexing: atomic fp32", read.elements, read.elements * 2 * _INDEX_BYTES)
        return work.run_as(adding, *[filled(x)] * call.followed)
    if "backward" in call.name:
        return _work(call, "adaptive", read, call.tensor(1), read.elements)
    made = _resized(call, read, sides := _setting(call, 1, []))
    work = _work(call, "adaptive", read, made, read.elements)
    if (read.is_channels_last and not is_max) or not made.elements:
        return work
    turns = read.elements / made.elements * ceil_div(prod(sides), _BLOCK_THREADS)
    planes = prod(made.sizes[: -len(sides)])
    kind = f"pooling: adaptive {'max' if is_max else 'NCHW'}"
    return work.run_as(looped(kind, planes, turns, work.traffic_bytes, made.elements))


_FORWARD: dict[str, Callable[[Call], Work]] = {
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d": windowed,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": adaptive,
}
FORMULAS = with_gradients(_FORWARD)
