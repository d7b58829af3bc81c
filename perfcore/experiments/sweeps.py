"""The series that pages draw: one axis varied, everything else held."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from perfcore.errors import InputError
from perfcore.experiments.spec import Experiment, Param
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

_MAX_MATMUL_SIZES = 400
_MISALIGNMENTS = (1, 2, 4, 8)


def doublings(first: int, last: int, factor: int = 2) -> list[int]:
    values = [first]
    while values[-1] * factor <= last:
        values.append(values[-1] * factor)
    return values


@dataclass(frozen=True)
class Sweep:
    focus: Params  # the point that the controls select
    names: tuple[str, ...]  # the parameters that move together along the axis
    values: tuple[int, ...]  # measured, and joined by the predicted line
    extras: tuple[int, ...] = ()  # measured only

    def at(self, value: int) -> Params:
        return self.focus | dict.fromkeys(self.names, value)

    def position(self, params: Params) -> int:
        return int(params[self.names[0]])

    @property
    def span(self) -> tuple[int, int]:
        everything = (*self.values, *self.extras, self.position(self.focus))
        return min(everything), max(everything)

    def positions(self, others: Iterable[Params] = ()) -> list[int]:
        """The sweep's own positions, and those of `others` that lie on it."""
        low, high = self.span
        found = {*self.values, *self.extras, self.position(self.focus)}
        for params in others:
            value = self.position(params)
            if value not in found and low <= value <= high and params == self.at(value):
                found.add(value)
        return sorted(found)


def powers_around(param: Param, default: int, below: int, above: int) -> list[int]:
    """Powers of two from `default` / `below` to `default` × `above`, and the default itself.

    What the limits cut off one end is added to the other. A narrow range is given whole.
    """
    if param.high - param.low <= 8:
        return list(range(param.low, param.high + 1))
    first, last = max(default // below, param.low, 1), min(max(default, 1) * above, param.high)
    first, last = min(first, last // (below * above)), max(last, first * below * above // 4)
    powers = [n for n in doublings(1, min(last, param.high)) if n >= max(first, param.low)]
    return sorted({default, *powers, *((param.low, param.high) if len(powers) < 3 else ())})


def declared_sweep(experiment: Experiment, focus: Params, name: str, device: Device) -> Sweep:
    """Over the declared values, or else around the default: a slider leaves the axis in place."""
    if declared := experiment.axes.get(name, ((), ()))[0 if device.is_gpu else 1]:
        return Sweep(focus, (name,), (*declared,))

    def is_valid(value: int) -> bool:
        try:
            experiment.validate(focus | {name: value})
        except InputError:
            return False
        return True

    param = experiment.param(name)
    values = powers_around(param, param.default_for(focus, device), 64, 4)
    return Sweep(focus, (name,), (*filter(is_valid, values),))


def opening_points(
    experiment: Experiment, device: Device, axis: str = "", /, **given: object
) -> list[Point]:
    """What its page measures: the selected point, `also` and the sweep."""
    variants = experiment.opening_variants(device)
    selected = replace(experiment.point(device, **given), variants=variants)
    focus, points = selected.params, [selected, *experiment.also(selected)]
    if axis := axis or next(iter(experiment.axes), ""):
        sweep = declared_sweep(experiment, focus, axis, device)
        along = (sweep.at(value) for value in sweep.positions())
        points += [replace(selected, params=params) for params in along if params != focus]
    return points


def matmul_sweep(focus: Params, axis: str, start: int, stop: int, step: int) -> Sweep:
    """Evenly spaced sizes along `axis` (m, n, k or square), with misaligned ones in between."""
    if stop < start:
        raise InputError(f"the sweep stops ({stop}) before it starts ({start})")
    sizes = range(start, stop + 1, step)
    if len(sizes) > _MAX_MATMUL_SIZES:
        raise InputError(
            f"the sweep has {len(sizes):,} sizes and the limit is {_MAX_MATMUL_SIZES}; "
            "take a larger step"
        )
    offsets = [offset for offset in _MISALIGNMENTS if offset < step]
    extras = [size + offsets[i % len(offsets)] for i, size in enumerate(sizes[:-1:2]) if offsets]
    return Sweep(
        focus, ("m", "n", "k") if axis == "square" else (axis,), tuple(sizes), tuple(extras)
    )


def matmul_presets(on_gpu: bool) -> dict[str, Params]:
    """Settings for the Matmul page. The first is its default."""
    cliffs = {"size": 2080, "start": 1024, "stop": 3072, "step": 32, "tile": "triton_128x256"}
    if on_gpu:
        overview, tokens = {"size": 4096, "start": 256, "stop": 6656, "step": 128}, 8192
    else:
        overview, tokens = {"size": 512, "start": 64, "stop": 1024, "step": 64}, 16
    return {
        "All sizes": {"axis": "square", **overview},
        "1792 to 1793": {"axis": "square", "size": 1793, "start": 1784, "stop": 1800, "step": 1},
        "Vocabulary 50257": {"axis": "n", "m": tokens, "n": 50257, "k": 768}
        | {"start": 50240, "stop": 50320, "step": 8},
    } | ({"Wave cliffs": {"axis": "square", **cliffs}} if on_gpu else {})
