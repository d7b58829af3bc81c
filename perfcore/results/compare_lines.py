"""The sweeps hidden in a list of compared cases: lines along which one size changes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from perfcore.results.compare import Pair
from perfcore.results.types import optional_params
from perfcore.tabular import column_name

_FEWEST_POINTS = 3
_MOST_LINES = 40
_MOST_AXES = 30


class Line(NamedTuple):
    axis: tuple[str, ...]  # parameters that change together, such as m, n and k
    fixed: str
    points: list[tuple[float, Pair]]

    @property
    def label(self) -> str:
        return f"{' = '.join(self.axis)} at {self.fixed}".removesuffix(" at ")


def _sizes(pair: Pair) -> dict[str, float]:
    return {name: value for name, value in pair.params.items() if type(value) in (int, float)}


def _axes(cases: Sequence[dict[str, float]]) -> list[tuple[str, ...]]:
    """Each size, and each set of equal sizes, that takes enough values to make a line."""
    axes: dict[tuple[str, ...], set[float]] = defaultdict(set)
    for sizes in cases:
        for name, value in sizes.items():
            axes[name,].add(value)
            axes[tuple([other for other in sizes if sizes[other] == value])].add(value)
    return [axis for axis, values in axes.items() if len(values) >= _FEWEST_POINTS][:_MOST_AXES]


def lines(pairs: Sequence[Pair]) -> list[Line]:
    """Of one variant of an experiment. Those with the most shared cases come first."""
    timed = [pair for pair in pairs if (pair.a and pair.a.time_s) or (pair.b and pair.b.time_s)]
    cases, groups = list(map(_sizes, timed)), defaultdict(list)
    for axis in _axes(cases):
        for pair, sizes in zip(timed, cases, strict=True):
            if len(values := {sizes.get(name) for name in axis}) == 1 and None not in values:
                rest = tuple([item for item in pair.params.items() if item[0] not in axis])
                groups[axis, rest, pair.case.load].append((sizes[axis[0]], pair))
    found = [
        Line(axis, points[0][1].settings_text(dict(rest)), points)
        for (axis, rest, _), points in groups.items()
        if len({x for x, _ in points}) >= _FEWEST_POINTS
    ]
    found.sort(key=lambda line: -sum(pair.change is not None for _, pair in line.points))
    return found[:_MOST_LINES]


def varying(pairs: Sequence[Pair]) -> set[str]:
    """The parameters that tell these cases apart."""
    values = defaultdict(set)
    for pair in pairs:
        unset = dict.fromkeys(optional_params(pair.case.experiment))
        for name, value in (unset | dict(pair.case.params)).items():
            values[name].add(value)
    return {name for name, seen in values.items() if len(seen) > 1}


def case_text(pair: Pair, names: set[str]) -> str:
    params = {name: value for name, value in pair.params.items() if column_name(name) in names}
    return pair.settings_text(params)
