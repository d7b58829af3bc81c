"""The Tables and Compare tabs."""

import streamlit as st

from perfcore.traces.compare import Comparison
from perfcore.traces.model import Record
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import GREEN, RED, Axis
from perfcore.ui.frame import widgets
from perfcore.ui.frame.messages import literal, show_notices
from perfcore.ui.trace.view import TraceView, operator_records, search_box

_CHANGES = 12
_DIRECTIONS = {"faster now": GREEN, "slower now": RED}
_MEANINGS = {
    "Operators": "Self time belongs to one row alone, so each self column adds up to the whole. "
    "GPU and CPU also count what the operator calls.",
    "Operators by shape": "The same, split by the recorded shapes of the inputs.",
    "Kernels": "Copies and memsets too, so that the shares add up to all GPU time.",
    "Layers": "Each module's kernels, with those of its backward pass and of the modules inside "
    "it. Self time leaves the inner ones out.",
    "Annotations": "Regions named by `record_function`. Their time is in no other table.",
}


def _searchable(view: TraceView, choices: dict[str, list[Record]], suffix: str = "") -> str:
    with st.container(horizontal=True, vertical_alignment="center"):
        title = widgets.pick("Table", [*choices], f"trace.table{suffix}", persist_state="page")
        search = search_box(f"tables{suffix}")
        full = title == "Kernels" and st.toggle(
            "Full names", key="trace.full_names", persist_state="page"
        )
    hidden: tuple[str, ...] = () if view.report.kernels else ("self_gpu_s", "gpu_s")
    if title == "Kernels":
        hidden = ("kernel",) if full else ("name",)
    columns = {"name": st.column_config.TextColumn(width=900)} if full else None
    view.table(title + suffix, choices[title], columns, search=search, hidden=hidden)
    return title


def show_tables(view: TraceView) -> None:
    report = view.report
    operators = operator_records(report), report.ops_by_shape
    every = (*operators, report.kernels, report.layers, report.annotations)
    choices = {title: records for title, records in zip(_MEANINGS, every, strict=True) if records}
    st.caption(_MEANINGS[_searchable(view, choices)])
    if not report.ops_by_shape:
        st.caption("For a table by shape, record with `record_shapes=True`.")
    if report.kernels and not report.layers:
        st.caption("For a table by layer, record with `with_stack=True`.")


def show_comparison(view: TraceView, comparison: Comparison) -> None:
    show_notices(comparison.notices)
    st.markdown(f"Against {literal(comparison.before)}: {comparison.finding.text}")
    if changed := [row for row in comparison.ops[:_CHANGES] if row["change_s"]]:
        bars = [(r["name"], {[*_DIRECTIONS][r["change_s"] > 0]: r["change_s"]}) for r in changed]
        key, axis = f"Less {comparison.before[:60]}.", Axis("Change in self time", unit="s")
        view.page.chart(
            plots.stacked_bars("Largest changes by operator", key, axis, _DIRECTIONS, bars)
        )
    view.table("Totals, before and after", comparison.totals)
    choices = {"Operators": comparison.ops, "Kernels": comparison.kernels}
    if choices := {title: records for title, records in choices.items() if records}:
        _searchable(view, choices, ", before and after")
