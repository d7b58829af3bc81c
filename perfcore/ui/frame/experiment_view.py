"""The page of any experiment, from its declaration alone."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.errors import PerfcoreError
from perfcore.experiments.results import Results
from perfcore.experiments.spec import Case, Experiment, Param
from perfcore.experiments.sweeps import Sweep, declared_sweep
from perfcore.findings import words
from perfcore.plugins.outline import NO_UNIT, knows_bytes, origin_lines
from perfcore.results.types import Point
from perfcore.ui import why
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.roofline import variant_roofline
from perfcore.ui.charts.style import BROWN, GOLD, PALETTE, TEAL, Axis
from perfcore.ui.charts.sweep import BANDWIDTH, RATE, TIME, Metric, metric_of, sweep_chart
from perfcore.ui.frame.experiment_controls import as_text
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.shell import literal
from perfcore.ui.frame.view import View, bytes_moved

_COLOURS = (*PALETTE, TEAL, GOLD, BROWN)
_LONGEST_KERNEL_NAME = 200


class Picture(NamedTuple):
    """What an experiment draws besides its sweep, given its variants' colours."""

    draw: Callable[[View, Sequence[Row], Mapping[str, str]], None]
    first: bool = False  # it stands above the sweep


def _colours(experiment: Experiment) -> dict[str, str]:
    names = experiment.choose_variants()
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}


def _swept_name(page: Page, topic: Experiment) -> str | None:
    numbers = [each.name for each in topic.params if each.is_number and each.low < each.high]
    labels = {name: page.experiment.param(name).label for name in topic.axes or numbers}
    if len(labels) < 2:
        return next(iter(labels), None)
    about = "The parameter along the charts. The others stay as they are set."
    choice = Param("sweep", "Sweep", next(iter(labels)), about, choices=(*labels,))
    return page.controls.choice(choice, labels, menu=len("".join(labels.values())) > 24)


def _figure(row: Row, time_s: float) -> str:
    """Where a time is only a means to a bandwidth or a latency, that is the headline."""
    for reading in row.experiment.readings:
        if reading.of_time:
            taken = reading.measured(row) if time_s == row.time_s else None
            if value := taken or reading.of_time(row, time_s):
                return reading.shown(value)
    return units.duration(time_s)


def _note(topic: Experiment, row: Row) -> str:
    lines = [topic.note(row)] if topic.note else []
    for reading in row.experiment.readings:
        taken, expected = reading.measured(row), reading.predicted(row)
        if reading.of_time:
            lines.append(f"{units.duration(row.time_s or row.predicted_s)} a call")
        elif taken is not None:
            lines += [
                reading.shown(taken),
                f"predicted {reading.shown(expected)}" if expected else "",
            ]
        elif expected is not None:
            lines.append("predicted " * bool(row.time_s) + reading.shown(expected))
    if not lines:
        lines = [bytes_moved(row)] if knows_bytes(row) else []
        if row.time_s and row.cost.flops and row.cost.unit != NO_UNIT:
            lines.append(
                f"{units.work(row.cost.flops)} at {units.rate(row.cost.flops / row.time_s)}"
            )
    return "  \n".join(filter(None, lines))


def _show_counts(rows: Sequence[Row]) -> None:
    """Where a plugin's figures came from, and how its results were checked."""
    lines = [f"**{what}**: {as_text(origin)}." for what, origin in origin_lines(rows)]
    checked = {row.variant: row.measurement for row in rows if row.measurement and row.time_s}
    errors = [f"{n} {m.check_error:.1g}" for n, m in checked.items() if m.check_error is not None]
    if errors and lines:
        ways = {m.details.get("reference", "higher precision") for m in checked.values()}
        against = "the reference in " + as_text(" or ".join(sorted(ways)))
        lines.append(f"**Relative error** against {against}: {', '.join(errors)}.")
    if lines:
        st.caption("  \n".join(lines))


def _show_kernels(view: View) -> None:
    noun = "kernel" if view.source.device.is_gpu else "operator"
    records: list[dict[str, Any]] = [
        {"variant": row.variant, noun: units.clipped(name, _LONGEST_KERNEL_NAME), "calls": calls}
        for row in view.focus
        if row.profile
        for name, calls in Counter(row.profile.kernels).items()
    ]
    if records:
        view.table(f"Profiled {noun}s", records)
    elif view.measuring and view.focus[0].experiment.profile:
        st.caption(f"The {noun}s that each variant runs appear here once it has been profiled.")


def _metrics(view: View) -> list[Metric]:
    """The experiment's own figure comes first, where it has one that is predicted."""
    experiment = view.focus[0].experiment
    for reading in experiment.readings:
        if any(map(reading.predicted, view.swept)):
            return [metric_of(reading), TIME]
    rows = [row for row in view.swept if row.status != "unsupported"]
    if not (experiment.on_roofline and all(map(knows_bytes, rows))):
        return [TIME]
    computing = any((plain := row.plain) and plain.limit == "compute" for row in rows)
    return [TIME, RATE if computing else BANDWIDTH]


def _show_sweep(view: View, sweep: Sweep, colours: Mapping[str, str]) -> None:
    param, (low, high) = view.focus[0].experiment.param(sweep.names[0]), sweep.span
    axis = Axis(param.label, log=low > 0 and high >= 16 * low, base=2)
    if axis.log and param.name.endswith("_bytes"):
        axis = replace(axis, base=10, unit="B")
    elif axis.log and high > 10**6:
        axis = replace(axis, base=10, unit="")
    metrics = _metrics(view)
    for metric, column in zip(metrics, st.columns(len(metrics)), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, axis, metric, colours=colours))


def _draw(
    view: View,
    topic: Experiment,
    sweep: Sweep | None,
    also: Sequence[Point],
    picture: Picture | None,
) -> None:
    colours, axis = _colours(topic), sweep.names[0] if sweep else ""
    others = view.source.rows(also)
    results = Results(view.focus, view.swept, others, axis, view.measured)
    view.headline(_figure, lambda row: _note(topic, row))
    if picture and picture.first:
        picture.draw(view, others, colours)
    elif sweep:
        _show_sweep(view, sweep, colours)
    else:
        view.chart(bar_chart(view.focus))
    if takeaway := words(*topic.takeaway(results)):
        st.markdown(takeaway)
    view.explanation()
    _show_counts(view.focus)
    view.formulas()
    if picture and not picture.first:
        picture.draw(view, others, colours)
    elif picture and sweep:
        _show_sweep(view, sweep, colours)
    why.show(view)
    if topic.on_roofline and (
        roofline := variant_roofline(view.source, view.swept, view.focus, colours)
    ):
        view.chart(roofline)
    _show_kernels(view)
    view.results()


def show(page: Page, picture: Picture | None = None) -> None:
    """Everything after the heading: `show(Page(EXPERIMENT, title, question))` is a whole page."""
    experiment, controls, device = page.experiment, page.controls, page.source.device
    chosen = experiment
    controls.declared({k: v for k, v in chosen.stops.items() if not callable(v)})
    name = _swept_name(page, chosen)
    page.timing_controls()
    params = controls.params()
    if reason := experiment.cannot_run(Case(params, experiment.variants[0].name, device)):
        page.predict_instead(reason)
    sweep = declared_sweep(experiment, params, name, device) if name else None
    try:  # a plugin's costs come from its code, whose faults the sidebar cannot mend
        with st.spinner("Counting FLOPs and bytes"):
            along = map(sweep.at, sweep.positions()) if sweep else ()
            page.source.predict([page.point(each) for each in (params, *along)])
    except PerfcoreError as error:
        st.error(literal(str(error)))
        return
    also = chosen.also(page.point(params))
    page.show(sweep or params, lambda view: _draw(view, chosen, sweep, also, picture), also)
