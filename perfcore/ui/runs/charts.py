"""Two runs on one chart."""

import math
from collections.abc import Sequence
from typing import TypeVar

from perfcore import units
from perfcore.results.compare import Comparison, Pair
from perfcore.results.compare_findings import cells, verdict_text
from perfcore.results.compare_lines import Line, case_text, varying
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GOLD, GREEN, GREY, PURPLE, RED, Axis, Chart

_T = TypeVar("_T")

_MOST_CASES = 25
_MOST_MARKS = 4000
_MOST_EXPERIMENTS = 30
_VERDICTS = {"faster": BLUE, "within noise": GREY, "slower": RED, "contended": GOLD}
_RUNS = {"A": PURPLE, "B": GREEN}
_SHAPES = {"A": "circle", "B": "triangle-up"}
_TIME = Axis("time", log=True, unit="s")


def _ratio_axis(ratios: Sequence[float]) -> Axis:
    """On a log scale, so that twice as fast is as far from 1 as twice as slow."""
    span = max([1, *ratios]) / min([1, *ratios])
    if span > 3:
        steps = (1, 2, 5) if span > 20 else (1, 1.5, 2, 3, 5, 7)
        ticks = [step * 10.0**power for power in range(-6, 7) for step in steps]
    else:
        step = 0.1 if span > 1.4 else 0.05 if span > 1.15 else 0.01
        ticks = [round(1 + step * count, 2) for count in range(-20, 21) if step * count > -1]
    return Axis("B's time over A's", log=True, ticks={tick: f"{tick:g}×" for tick in ticks})


def _ratio(pair: Pair) -> float:
    return max(1 + (pair.change or 0), 1e-15)


def _point(pair: Pair, series: str, x: float, y: float | str, **look: float) -> plots.Mark:
    tip = {"variant": pair.case.variant, **cells(pair)}
    return plots.point(series, x, y, tip, "measured", **look)


def _times_s(pair: Pair) -> dict[str, float]:
    return {run: side.time_s for run, side in pair.sides.items() if side.time_s}


def _thinned(items: Sequence[_T]) -> list[_T]:
    return list(items[:: math.ceil(len(items) / (_MOST_MARKS // 2)) or 1])


def _largest_first(pairs: Sequence[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: -abs(math.log(_ratio(pair))))


def overview(comparison: Comparison) -> Chart:
    timed = _largest_first([pair for pair in comparison.pairs if pair.change is not None])
    shown = timed[: _MOST_MARKS // 2] + _thinned(timed[_MOST_MARKS // 2 :])
    drawn = list(dict.fromkeys(pair.case.experiment for pair in shown))[:_MOST_EXPERIMENTS]
    size = 22 if len(shown) > 200 else 55
    marks = [
        _point(pair, verdict_text(pair.verdict), _ratio(pair), name, jitter=jitter, size=size)
        for name in filter(drawn.__contains__, comparison.by_experiment)
        for index, pair in enumerate(shown)
        if pair.case.experiment == name
        for jitter in [(index * 0.618 + 0.5) % 1]
    ]
    key = "A point for each case. Left of the line, B is faster"
    if len(marks) < len(timed):
        key += f"; {len(marks):,} of {len(timed):,} are drawn, with the largest changes"
    axis = _ratio_axis([mark["x"] for mark in marks])
    row_height = 13 if len(drawn) > 13 else 180 // max(len(drawn), 2)
    return plots.bars("Every case", key, axis, _VERDICTS, [*marks, plots.limit("", 1)], row_height)


def along(line: Line) -> list[Chart]:
    """Both runs' times, and their ratio if they share a case."""
    points = _thinned(line.points)
    xs = sorted({x for x, _ in points})
    is_geometric = xs[0] > 0 and xs[(len(xs) - 1) // 2] <= xs[-1] / 4
    title = units.clipped(" = ".join(line.axis), 70)
    unit, base = ("", 10) if xs[-1] > 1e6 else (None, 2)
    across = Axis(title, is_geometric, unit, base=base, zero=False)
    case = points[0][1].case
    what = units.clipped(f"{case.experiment}, {case.variant}", 70)

    times, changes, ratios = [], [], []
    for x, pair in points:
        for run, time_s in _times_s(pair).items():
            times += [plots.point(run, x, time_s, opacity=0.5), _point(pair, run, x, time_s)]
        if pair.change is not None:
            high = 1 + (pair.noise or 0)
            changes.append(plots.noise(x, 1 / high, high))
            changes.append(_point(pair, verdict_text(pair.verdict), x, _ratio(pair)))
            ratios += [1 / high, high, _ratio(pair)]
    overlay = plots.curves(
        f"Times of {what}", line.fixed, (across, _TIME), _RUNS, times, 380, shapes=_SHAPES
    )
    if not changes:
        return [overlay]
    key, axes = "Grey bars are the noise. Below 1×, B is faster", (across, _ratio_axis(ratios))
    marks = [*changes, plots.level(1)]
    return [overlay, plots.curves(f"Change in {what}", key, axes, _VERDICTS, marks, 310)]


def by_case(pairs: Sequence[Pair]) -> list[Chart]:
    timed = list(filter(_times_s, pairs))
    if not (shown := _largest_first(timed)[:_MOST_CASES]):
        return []
    names = varying(shown)
    marks = [
        _point(pair, run, time_s, f"{pair.case.variant} {case_text(pair, names)}")
        for pair in shown
        for run, time_s in _times_s(pair).items()
    ]
    title = f"Times of {units.clipped(shown[0].case.experiment, 70)}"
    key = f"The largest change first; {len(shown)} of {units.count(len(timed), 'case')}"
    return [plots.bars(title, key, _TIME, _RUNS, marks, 22, shapes=_SHAPES)]
