"""One drawing of a report: its charts and tables, each naming the trace that it came from."""

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import streamlit as st

from perfcore.analysis import links
from perfcore.hardware import catalogue, local
from perfcore.results.export import Provenance
from perfcore.traces import document
from perfcore.traces.model import Record
from perfcore.traces.report import Report
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import blocks, tables

TAB = "trace.tab"

_MOST_ROWS = 2000
_MOST_NOTICES = 8
_LONG_TRACE_S = 0.02
_TEXT_WIDTHS = {"name": 260, "kernel": 330, "shapes": 290, "what": 300, "detail": 300}


def zoom(start_s: float, end_s: float, margin_share: float = 0.0) -> None:
    """A callback that opens the timeline there."""
    margin_s = (end_s - start_s) * margin_share
    st.session_state.update(
        {"trace.window": (start_s - margin_s, end_s + margin_s), TAB: "Timeline"}
    )


def show_notices(notices: Sequence[str]) -> None:
    """They quote names from the file, which an alert would render as Markdown."""
    if notices:
        more = [f"… and {len(notices) - _MOST_NOTICES} more"] * (len(notices) > _MOST_NOTICES)
        with st.container(key=f"notices {hash(tuple(notices))}"):
            st.text("\n".join([*notices[:_MOST_NOTICES], *more]))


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


class Sheet:
    def __init__(self, report: Report, **settings: Any) -> None:
        self.report, self._settings = report, settings

    def _provenance(self) -> Provenance:
        return document.provenance(self.report, **self._settings)

    def url(self, experiment: Mapping[str, Any] | None) -> str | None:
        """Live on this machine's GPU. Without one, a large shape can only be predicted."""
        if not (experiment and (settings := links.page_settings(experiment))):
            return None
        if not local.gpus():
            settings["source"] = f"predicted-{self.report.gpu or catalogue.DEFAULT_GPU}"
        return f"{experiment['name']}?{urlencode({k: str(v).lower() for k, v in settings.items()})}"

    def chart(self, chart: Chart, **selecting: Any) -> None:
        report = self.report
        parts = (
            f"From the trace {report.file[:60]}",
            report.rank is not None and f"rank {report.rank}",
            report.device,
        )
        origin = ", ".join(part for part in parts if isinstance(part, str))
        blocks.show_chart(chart, origin, self._provenance, **selecting)

    def table(
        self,
        title: str,
        records: Sequence[Record],
        hidden: Sequence[str] = (),
        columns: Mapping[str, Any] | None = None,
        extra: Record | None = None,
    ) -> None:
        """The export has every row and every column but the `extra` ones."""
        shown = [
            (extra or {})
            | {name: value for name, value in record.items() if name not in hidden}
            | ({"experiment": self.url(record["experiment"])} if "experiment" in record else {})
            for record in records[:_MOST_ROWS]
        ]
        settings: dict[str, Any] = {
            name: st.column_config.TextColumn(width=width) for name, width in _TEXT_WIDTHS.items()
        }
        settings["experiment"] = st.column_config.LinkColumn(display_text="Open")
        is_long = self.report.end_s > _LONG_TRACE_S and not any("calls" in k for k in shown[0])
        frame = tables.frame(shown, "ms" if is_long else "µs")  # a single kernel needs µs
        if "experiment" in frame:
            frame.insert(min(3, len(frame.columns) - 1), "experiment", frame.pop("experiment"))
        blocks.show_table(
            title, frame, lambda: records, self._provenance, settings | dict(columns or {})
        )
        if len(records) > _MOST_ROWS:
            st.caption(f"The first {_MOST_ROWS:,} of {len(records):,} rows. The export has all.")

    def searched_table(
        self,
        search: str,
        title: str,
        records: Sequence[Record],
        hidden: Sequence[str] = (),
        columns: Mapping[str, Any] | None = None,
    ) -> None:
        if found := document.matching(records, search):
            Sheet(self.report, **self._settings, search=search).table(title, found, hidden, columns)
        else:
            st.info("No row matches the search.")
