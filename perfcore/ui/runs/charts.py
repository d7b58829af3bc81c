"""Two runs on one chart. Names from a run's file go in the data, never in an expression."""

import math
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore import units
from perfcore.results.compare import Comparison, Pair
from perfcore.results.compare_lines import Line, case_text, varying
from perfcore.results.compare_words import change_text, verdict_text
from perfcore.results.runs import params_text
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import GREY, Axis, Chart, Spec, marks

_MOST_CASES = 25
_MOST_MARKS = 4000
_MOST_EXPERIMENTS = 30
_VERDICTS = {
    "faster": charts.BLUE,
    "within noise": GREY,
    "slower": charts.RED,
    "contended": charts.GOLD,
}
_VERDICT = charts.colour_by("verdict", list(_VERDICTS), list(_VERDICTS.values()))
_RUN = charts.colour_by("run", ["A", "B"], [charts.PURPLE, charts.GREEN])
_TOOLTIP = [f"{name}:N" for name in ("variant", "at", "A", "B", "change", "noise", "verdict")]
_RUNS = alt.Scale(domain=["A", "B"], range=["circle", "triangle-up"])
_SHAPE = alt.Shape("run:N", scale=_RUNS, title=None, legend=charts.LEGEND)
_ROWS = alt.Axis(labelLimit=260, labelOverlap=False, ticks=False, domain=False, grid=True)
_ROW = alt.Y("row:N", title=None, sort=alt.EncodingSortField("order", op="min"), axis=_ROWS)


def _ticks(ratios: Sequence[float]) -> tuple[float, ...]:
    """Round ratios on both sides of 1, closer together where the changes are small."""
    span = max(1, *ratios) / min(1, *ratios)
    if span > 3:
        return tuple(step * 10.0**power for power in range(-6, 7) for step in (1, 2, 5))
    step = 0.1 if span > 1.4 else 0.05 if span > 1.15 else 0.01
    return tuple(round(1 + step * count, 2) for count in range(-20, 21) if step * count > -1)


def _ratio(channel: Any, field: str, ticks: tuple[float, ...]) -> Any:
    """On a log scale, so that twice as fast is as far from 1 as twice as slow."""
    scale = alt.Scale(type="log", nice=False, padding=12)
    text = "format(datum.value, '~f') + '×'"
    labels = alt.Axis(values=ticks, labelExpr=text, labelOverlap=True, labelFlush=False)
    return channel(f"{field}:Q", title="B's time over A's", scale=scale, axis=labels)


def _mark(kind: str, pair: Pair, **more: Any) -> dict[str, Any]:
    times = {name: units.duration(side.time_s) for name, side in pair.sides.items()}
    return {
        "kind": kind,
        "variant": pair.case.variant,
        "at": params_text(pair.params),
        **dict.fromkeys("AB", units.UNKNOWN) | times,
        "change": change_text(pair.change),
        "noise": units.percent(pair.shown_noise),
        "verdict": verdict_text(pair.verdict),
        "ratio": None if pair.change is None else max(1 + pair.change, 1e-15),
        **more,
    }


def _thinned(items: Sequence[Any], most: int) -> Sequence[Any]:
    return items[:: math.ceil(len(items) / most) or 1]


def _largest_first(pairs: Sequence[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: -abs(math.log(max(1 + (pair.change or 0), 1e-15))))


@cache
def _overview_spec(ticks: tuple[float, ...]) -> Spec:
    x = _ratio(alt.X, "ratio", ticks)
    jitter = alt.YOffset("jitter:Q", scale=alt.Scale(domain=[-0.25, 1.25]))
    dots = marks("case").mark_circle(size=26, opacity=0.65)
    same = marks("same").mark_rule(color=GREY).encode(x)
    return charts.to_spec([same, dots.encode(x, _ROW, _VERDICT, jitter, tooltip=_TOOLTIP)], 0)


def overview(comparison: Comparison) -> Chart:
    names = list(comparison.by_experiment)
    order = {name: index for index, name in enumerate(names)}
    timed = _largest_first([pair for pair in comparison.pairs if pair.change is not None])
    shown = timed[: _MOST_MARKS // 2] + list(_thinned(timed[_MOST_MARKS // 2 :], _MOST_MARKS // 2))
    drawn = set(list(dict.fromkeys(pair.case.experiment for pair in shown))[:_MOST_EXPERIMENTS])
    rows = [
        _mark("case", pair, row=name, order=order[name], jitter=(index * 0.618 + 0.5) % 1)
        for index, pair in enumerate(shown)
        if (name := pair.case.experiment) in drawn
    ]
    key = "A point for each case. Left of the line, B is faster"
    if len(rows) < len(timed):
        key += f"; {len(rows):,} of {len(timed):,} are drawn, with the largest changes"
    spec = _overview_spec(_ticks([row["ratio"] for row in rows])) | {
        "height": 150 + 24 * len(drawn)
    }
    return Chart("Every case", key, spec, pd.DataFrame([*rows, {"kind": "same", "ratio": 1}]))


@lru_cache(maxsize=64)
def _line_specs(across: Axis, ticks: tuple[float, ...]) -> tuple[Spec, Spec]:
    x = across.encode(alt.X, "x", zero=False)
    y, ratio = Axis("time", log=True, unit="s").encode(alt.Y, "y"), _ratio(alt.Y, "ratio", ticks)
    times = [
        alt.Chart().mark_line(strokeWidth=1, opacity=0.6).encode(x, y, _RUN),
        alt.Chart().mark_point(size=36).encode(x, y, _RUN, _SHAPE, tooltip=_TOOLTIP),
    ]
    cases = marks("case")
    noise = cases.mark_rule(color=GREY, opacity=0.3, strokeWidth=5)
    changes = [
        noise.encode(x, _ratio(alt.Y, "low", ticks), y2="high:Q"),
        marks("same").mark_rule(color=GREY).encode(ratio),
        cases.mark_circle(size=45, opacity=0.9).encode(x, ratio, _VERDICT, tooltip=_TOOLTIP),
    ]
    return charts.to_spec(times, 380), charts.to_spec(changes, 310)


def along(line: Line) -> list[Chart]:
    """Both runs' times, and their ratio if they share a case."""
    points = _thinned(line.points, _MOST_MARKS // 2)
    times = [
        _mark("time", pair, x=x, y=side.time_s, run=name)
        for x, pair in points
        for name, side in pair.sides.items()
        if side.time_s
    ]
    changes = [
        _mark("case", pair, x=x, low=1 / (1 + (pair.noise or 0)), high=1 + (pair.noise or 0))
        for x, pair in points
        if pair.change is not None
    ]
    xs = sorted({x for x, _ in points})
    is_geometric = xs[0] > 0 and xs[(len(xs) - 1) // 2] <= xs[-1] / 4
    # Vega-Lite copies an axis's title into an expression.
    title = units.clipped(re.sub(r"[^\w =.-]", " ", " = ".join(line.axis)), 70)
    across = Axis(title, is_geometric, "") if xs[-1] > 1e6 else Axis(title, is_geometric, base=2)
    drawn = [mark[name] for mark in changes for name in ("ratio", "low", "high")]
    specs = _line_specs(across, _ticks([1, *drawn]))
    case = points[0][1].case
    what = units.clipped(f"{case.experiment}, {case.variant}", 70)
    overlay = Chart(f"Times of {what}", line.fixed, specs[0], pd.DataFrame(times))
    data = pd.DataFrame([*changes, {"kind": "same", "ratio": 1}])
    ratios = Chart(
        f"Change in {what}", "Grey bars are the noise. Below 1×, B is faster", specs[1], data
    )
    return [overlay, ratios] if changes else [overlay]


@cache
def _cases_spec() -> Spec:
    x = Axis("time", log=True, unit="s").encode(alt.X, "x")
    points = alt.Chart().mark_point(size=70, opacity=1)
    return charts.to_spec([points.encode(x, _ROW, _RUN, _SHAPE, tooltip=_TOOLTIP)], 0)


def by_case(pairs: Sequence[Pair]) -> list[Chart]:
    timed = [pair for pair in pairs if any(side.time_s for side in pair.sides.values())]
    shown = _largest_first(timed)[:_MOST_CASES]
    names = varying(shown)
    rows = [
        _mark("time", pair, x=side.time_s, run=name, order=order, row=label)
        for order, pair in enumerate(shown)
        for label in [f"{pair.case.variant} {case_text(pair, names)}"]
        for name, side in pair.sides.items()
        if side.time_s
    ]
    key = f"The largest change first; {len(shown)} of {units.count(len(timed), 'case')}"
    spec = _cases_spec() | {"height": 150 + 22 * len(shown)}
    titles = [f"Times of {units.clipped(pair.case.experiment, 70)}" for pair in shown[:1]]
    return [Chart(title, key, spec, pd.DataFrame(rows)) for title in titles]
