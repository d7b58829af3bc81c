"""The page of any experiment, from its declaration alone."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import streamlit as st

from perfcore import units
from perfcore.analysis.explain import explanation
from perfcore.analysis.rows import Row
from perfcore.errors import PerfcoreError
from perfcore.experiments import registry
from perfcore.experiments.results import Results
from perfcore.experiments.spec import Case, Experiment, Param, no_terms
from perfcore.experiments.sweeps import Sweep, declared_sweep
from perfcore.findings import listed, words
from perfcore.plugins.outline import NO_UNIT, knows_bytes, limit_of, origin_lines
from perfcore.results.types import Point
from perfcore.ui import counters, why
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.roofline import variant_roofline
from perfcore.ui.charts.style import BROWN, GOLD, PALETTE, TEAL, Axis, variant_colours
from perfcore.ui.charts.sweep import BANDWIDTH, MEMORY, RATE, TIME, Metric, metric_of, sweep_chart
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.messages import as_text, literal
from perfcore.ui.frame.tabs import Tabs
from perfcore.ui.frame.view import View, bytes_moved

_CHARTS = {"bars": None, "time": TIME, "rate": RATE, "bandwidth": BANDWIDTH, "memory": MEMORY}
_CHARTS["tpot"] = replace(TIME, title="Time per output token (TPOT)")
_LONGEST_KERNEL_NAME = 200


class Picture(NamedTuple):
    """What an experiment draws besides its declared charts, in a section of this title."""

    title: str  # empty for the main chart, which then stands in place of the first declared one
    draw: Callable[[View], None]


def variant_colours_of(view: View) -> dict[str, str]:
    """A variant keeps its colour whichever others are chosen."""
    experiment = view.focus[0].experiment
    usual = experiment.choose_variants()
    if len(set(variant_colours(usual).values())) == len(usual):  # names that every page shares
        return variant_colours([variant.name for variant in experiment.variants])
    names = dict.fromkeys([*usual, *(variant.name for variant in experiment.variants)])
    return dict(zip(names, cycle((*PALETTE, TEAL, GOLD, BROWN))))


def also_rows(view: View) -> list[Row]:
    row, variants = view.focus[0], tuple(row.variant for row in view.focus)
    selected = Point(row.experiment.name, row.case.params, variants, row.load)
    return view.source.rows(row.experiment.also(selected))


def _swept_name(page: ExperimentPage) -> str | None:
    """Where no axes are declared, every number is one."""
    experiment = page.experiment
    numbers = [each.name for each in experiment.params if each.is_number and each.low < each.high]
    labels = {name: experiment.param(name).label for name in experiment.axes or numbers}
    if len(labels) < 2:
        return next(iter(labels), None)
    about = "The parameter along the charts. The others stay as they are set."
    choice = Param(experiment.axis_setting, "Sweep", next(iter(labels)), about, choices=(*labels,))
    return page.controls.named_choice(replace(choice, choice_labels=labels))


def _figure(row: Row, time_s: float) -> str:
    """Where a time is only a means to a bandwidth or a latency, that is the headline."""
    for reading in row.experiment.readings:
        if reading.of_time:
            taken = reading.measured(row) if time_s == row.time_s else None
            if value := taken or reading.of_time(row, time_s):
                return reading.shown(value)
    return units.duration(time_s)


def _note(row: Row) -> str:
    time_s = row.time_s or row.predicted_s or 0
    lines = [row.experiment.note(row)] if row.experiment.note else []
    for reading in row.experiment.readings:
        value = reading.measured(row) if row.time_s else reading.predicted(row)
        if reading.of_time:
            if _figure(row, time_s) != units.duration(time_s):  # one rank has no bandwidth
                lines.append(f"{units.duration(time_s)} a call")
        elif value is not None:
            lines.append(f"{reading.noun} {reading.shown(value)}".strip())
        elif expected := reading.predicted(row):  # a CPU reports no peak memory
            lines.append(f"predicted {reading.noun} {reading.shown(expected)}")
    if not lines and row.experiment.on_roofline:
        lines = [bytes_moved(row)] if knows_bytes(row) else []
        noun = "kernel" if row.case.device.is_gpu else "operator"
        if row.launches is not None:
            lines.append(f"{units.count(row.launches, noun)} in the profile")
        elif row.experiment.profile and row.experiment.page:
            lines.append(f"{units.count(row.cost.launches, noun)} expected")
        if row.time_s and row.cost.flops and row.cost.unit != NO_UNIT and not row.experiment.charts:
            rate = units.rate(row.cost.flops / row.time_s)
            lines.append(f"{units.work(row.cost.flops)} at {rate}")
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


def _kernel_records(row: Row) -> list[dict[str, Any]]:
    if not row.profile:
        return []
    on_gpu = row.case.device.is_gpu
    times_s = {
        average["name"]: average["self_gpu_s" if on_gpu else "cpu_s"]
        for average in row.profile.key_averages or []
        if average["on_gpu"] == on_gpu
    }
    noun = "kernel" if on_gpu else "operator"
    return [
        {"variant": row.variant, noun: units.clipped(name, _LONGEST_KERNEL_NAME)}
        | {"calls": calls, "profiled_s": times_s.get(name)}
        for name, calls in Counter(row.profile.kernels).items()
    ]


def _show_kernels(view: View, title: str) -> None:
    if records := [record for row in view.focus for record in _kernel_records(row)]:
        view.table(title, records, titled=False)
    else:
        st.caption("What each variant runs appears here once it has been profiled.")


def _metrics(view: View) -> list[Metric | None]:
    """The main chart first, and None for bars. A figure of its own leads, if it is predicted."""
    experiment = view.focus[0].experiment
    if not view.swept:
        return [None]
    if experiment.charts:
        return [_CHARTS[name] for name in experiment.charts]
    for reading in experiment.readings:
        if any(map(reading.predicted, view.swept)):
            return [metric_of(reading), TIME]
    rows = [row for row in view.swept if row.status != "unsupported"]
    if not (experiment.on_roofline and all(map(knows_bytes, rows))):
        return [TIME]
    computing = any((plain := row.plain) and plain.limit == "compute" for row in rows)
    return [TIME, RATE if computing else BANDWIDTH]


def sweep_axis(experiment: Experiment, sweep: Sweep) -> Axis:
    param, (low, high) = experiment.param(sweep.names[0]), sweep.span
    axis = Axis(param.label, log=low > 0 and high >= 16 * low, base=2)
    if axis.log and (param.in_bytes or high > 10**6):
        return replace(axis, base=10, unit="B" * param.in_bytes)
    return axis


def _show_charts(view: View, metrics: Sequence[Metric | None]) -> None:
    colours, sweep = variant_colours_of(view), view.sweep
    for metric, column in zip(metrics, st.columns(len(metrics)), strict=True):
        with column:
            if metric and sweep:
                axis = sweep_axis(view.focus[0].experiment, sweep)
                chart = sweep_chart(view.swept, sweep, axis, metric, colours=colours)
                view.chart(chart, view.swept)
            else:
                view.chart(bar_chart(view.focus, colours=colours), view.focus)


def show_roofline(view: View) -> None:
    if chart := variant_roofline(view.source, view.swept, view.focus, variant_colours_of(view)):
        view.chart(chart)
    else:
        st.caption("A roofline needs FLOPs, bytes and this device's ceilings.")


def _show_why(view: View) -> None:
    if view.focus[0].experiment.page:  # any other has said this in its takeaway
        view.limits()
    why.show(view)


def _draw(view: View, pictures: Sequence[Picture]) -> None:
    experiment, metrics = view.focus[0].experiment, _metrics(view)
    view.headline(_figure, _note)
    if main := next((picture for picture in pictures if not picture.title), None):
        main.draw(view)
    else:
        _show_charts(view, [metrics.pop(0)])
    axis = view.sweep.names[0] if view.sweep else ""
    results = Results(view.focus, view.swept, also_rows(view), axis, view.measured)
    takeaway = words(*experiment.takeaway(results))
    # A variant that does not fit is explained at once, and so is each where nothing else is said.
    brief = bool(takeaway and experiment.page)
    explained = [row for row in view.focus if row.status == "out_of_memory" or not brief]
    view.page.takeaway(takeaway, *explanation(explained, limit_of, bold=True))
    view.reasons()
    _show_counts(view.focus)

    advises = experiment.advises and (experiment.terms is no_terms or experiment.python_terms)
    view.section("Why, and what to change" if advises else "Why", _show_why, view)
    if metrics:
        titles = [metric.title for metric in metrics if metric]
        view.section(listed([titles[0], *map(str.lower, titles[1:])]), _show_charts, view, metrics)
    for picture in (picture for picture in pictures if picture.title):
        view.section(picture.title, picture.draw, view)
    if experiment.on_roofline:
        view.section("Roofline", show_roofline, view)
    if experiment.profile:
        title = "Profiled kernels" if view.source.device.is_gpu else "Profiled operators"
        view.section(title, _show_kernels, view, title)
    view.section("Counters", counters.show, view, variant_colours_of(view))
    view.formulas()
    view.results(folded=True)


def show(page: ExperimentPage, pictures: Sequence[Picture] = ()) -> None:
    """Everything after the heading."""
    experiment, controls, device = page.experiment, page.controls, page.source.device
    controls.declared()
    name = _swept_name(page)
    page.timing_controls()
    if experiment.switch and page.on_gpu and not controls.flag(experiment.switch[0]):
        for usual, other in experiment.switch[1].items():
            page.swap_variant(usual, other)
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
    also = experiment.also(page.point(params))
    page.show(sweep or params, lambda view: _draw(view, pictures), also)


def show_page(
    title: str,
    pictures: Mapping[str, Sequence[Picture]] | None = None,
    more_tabs: Mapping[str, tuple[str, Callable[[str, Tabs], None]]] | None = None,
) -> None:
    """A tab for each experiment that names this page, and `more_tabs`, which draw themselves."""
    experiments, more_tabs = registry.pages()[title], more_tabs or {}
    labels = {each.name: each.label or each.name for each in experiments}
    tabs = Tabs("experiment", labels | {name: label for name, (label, _) in more_tabs.items()})
    if tabs.chosen in more_tabs:
        more_tabs[tabs.chosen][1](title, tabs)
        return
    chosen = registry.find(tabs.chosen)
    page = ExperimentPage(chosen, title, chosen.question, tabs=tabs, needs_gpu=chosen.needs_gpu)
    show(page, (pictures or {}).get(chosen.name, ()))
