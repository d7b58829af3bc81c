"""One drawing of a report: its charts and tables, each naming the trace that it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from perfcore import units
from perfcore.analysis import links
from perfcore.hardware import catalogue, local
from perfcore.traces import document
from perfcore.traces.model import Record
from perfcore.traces.report import Report
from perfcore.ui.frame.layout import Origin, Page

TAB = "trace.tab"

_LONG_TRACE_S = 0.02
_TEXT_WIDTHS = {"name": 260, "kernel": 330, "shapes": 290, "what": 300, "detail": 300}
_COLUMNS = {name: st.column_config.TextColumn(width=width) for name, width in _TEXT_WIDTHS.items()}
_COLUMNS["experiment"] = st.column_config.LinkColumn(display_text="Open")


def zoom(start_s: float, end_s: float, margin_share: float = 0.0) -> None:
    """A callback that opens the timeline there."""
    margin_s = (end_s - start_s) * margin_share
    st.session_state.update(
        {"trace.window": (start_s - margin_s, end_s + margin_s), TAB: "Timeline"}
    )


def search_box(place: str) -> str:
    """Unless a widget persists, it comes back to a tab looking empty but keeps its old value."""
    key = f"trace.search.{place}"
    return st.text_input(
        "Search",
        key=key,
        placeholder="Search",
        type="search",
        label_visibility="collapsed",
        persist_state="page",
    )


class TraceView:
    def __init__(self, page: Page, report: Report, **settings: Any) -> None:
        self.page, self.report = page, report
        self._provenance = partial(document.provenance, report, **settings)
        label = f"From the trace {units.clipped(report.heading, 110)}"
        page.cite(Origin("trace", label, self._provenance), badge="From a trace")

    def url(self, experiment: Mapping[str, Any] | None) -> str | None:
        """Live on this machine's GPU. Without one, a large shape can only be predicted."""
        if not (experiment and (settings := links.page_settings(experiment))):
            return None
        if not local.gpus():
            settings["source"] = f"predicted-{self.report.gpu or catalogue.DEFAULT_GPU}"
        return f"{experiment['name']}?{urlencode({k: str(v).lower() for k, v in settings.items()})}"

    def table(
        self,
        title: str,
        records: Sequence[Record],
        columns: Mapping[str, Any] | None = None,
        *,
        search: str = "",
        **options: Any,
    ) -> None:
        """`options` are those of `Page.table`."""
        if not (found := document.matching(records, search)):
            st.info("No row matches the search.")
            return
        if "experiment" in found[0]:  # the link comes early, where it needs no scrolling
            options["complete"] = {"With each experiment's settings": lambda: records}
            first = [*found[0]][:3]
            found = [
                dict.fromkeys([*first, "experiment"])
                | r
                | {"experiment": self.url(r["experiment"])}
                for r in found
            ]
        formats = {**_COLUMNS, **(columns or {})}
        is_long = self.report.end_s > _LONG_TRACE_S and not any("calls" in k for k in found[0])
        unit = "ms" if is_long else "µs"  # a single kernel needs µs
        origin = replace(self.page.origin, record=partial(self._provenance, search=search))
        self.page.table(title, found, formats, origin=origin, time_unit=unit, **options)


def operator_records(report: Report) -> list[Record]:
    """Each operator's share is of the self time on the GPU or, without GPU work, on the CPU."""
    column = "self_gpu_s" if report.kernels else "self_cpu_s"
    unused = () if report.kernels else ("self_gpu_s", "gpu_s")
    total_s = sum(op[column] for op in report.ops)
    return [
        {"name": op["name"], "share": op[column] / total_s if total_s else None}
        | {name: value for name, value in op.items() if name not in unused}
        for op in report.ops
    ]
