"""The page of any experiment, from its declaration alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.errors import PerfcoreError
from perfcore.experiments.rows import Row
from perfcore.experiments.spec import Experiment, Param
from perfcore.experiments.sweeps import Sweep, declared_sweep
from perfcore.plugins.outline import NO_UNIT, knows_bytes, origin_lines
from perfcore.ui import why
from perfcore.ui.bar_chart import bar_chart
from perfcore.ui.charts import BROWN, GOLD, PALETTE, TEAL, Axis
from perfcore.ui.experiment_controls import as_text
from perfcore.ui.page import Page
from perfcore.ui.shell import literal
from perfcore.ui.sweep_chart import BANDWIDTH, RATE, TIME, sweep_chart
from perfcore.ui.variant_roofline import variant_roofline
from perfcore.ui.view import View, bytes_moved

_COLOURS = (*PALETTE, TEAL, GOLD, BROWN)
_LONGEST_KERNEL_NAME = 200


def _colours(experiment: Experiment) -> dict[str, str]:
    names = experiment.choose_variants()
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(names)}


def _swept_name(page: Page) -> str | None:
    labels = {p.name: p.label for p in page.experiment.params if p.is_number and p.low < p.high}
    if len(labels) < 2:
        return next(iter(labels), None)
    about = "The parameter along the charts. The others stay as they are set."
    choice = Param("sweep", "Sweep", next(iter(labels)), about, choices=(*labels,))
    return page.controls.choice(choice, labels, menu=len("".join(labels.values())) > 24)


def _note(row: Row) -> str:
    lines = [bytes_moved(row)] if knows_bytes(row) else []
    if row.time_s and row.cost.flops and row.cost.unit != NO_UNIT:
        lines.append(f"{units.work(row.cost.flops)} at {units.rate(row.cost.flops / row.time_s)}")
    return "  \n".join(lines)


def _show_counts(rows: Sequence[Row]) -> None:
    """Where a plugin's figures came from, and how its results were checked."""
    lines = [f"**{what}**: {as_text(origin)}." for what, origin in origin_lines(rows)]
    checked = {row.variant: row.measurement for row in rows if row.measurement and row.time_s}
    errors = [f"{n} {m.check_error:.1g}" for n, m in checked.items() if m.check_error is not None]
    if errors:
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


def _show_sweep(view: View, sweep: Sweep, colours: Mapping[str, str]) -> None:
    param = view.focus[0].experiment.param(sweep.names[0])
    low, high = sweep.span
    axis = Axis(param.label, log=low > 0 and high >= 16 * low, base=2)
    computing = any(row.prediction and row.prediction.limit == "compute" for row in view.swept)
    metrics = [TIME]
    if all(knows_bytes(row) for row in view.swept if row.status != "unsupported"):
        metrics.append(RATE if computing else BANDWIDTH)
    for metric, column in zip(metrics, st.columns(len(metrics)), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, axis, metric, colours=colours))


def _draw(view: View, sweep: Sweep | None, colours: Mapping[str, str]) -> None:
    view.headline(note=_note)
    if sweep:
        _show_sweep(view, sweep, colours)
    else:
        view.chart(bar_chart(view.focus))
    view.explanation()
    _show_counts(view.focus)
    view.formulas()
    why.show(view)
    if roofline := variant_roofline(view.source, view.swept, view.focus, colours):
        view.chart(roofline)
    _show_kernels(view)
    view.results()


def show(page: Page) -> None:
    """Everything after the heading: `show(Page(EXPERIMENT, title, question))` is a whole page."""
    experiment, controls = page.experiment, page.controls
    controls.declared()
    name = _swept_name(page)
    page.timing_controls()
    params = controls.params()
    sweep = declared_sweep(experiment, params, name, page.source.device) if name else None
    try:  # a plugin's costs come from its code, whose faults the sidebar cannot mend
        with st.spinner("Counting FLOPs and bytes"):
            along = map(sweep.at, sweep.positions()) if sweep else ()
            page.source.predict([page.point(each) for each in (params, *along)])
    except PerfcoreError as error:
        st.error(literal(str(error)))
        return
    colours = _colours(experiment)
    page.show(sweep or params, lambda view: _draw(view, sweep, colours))
