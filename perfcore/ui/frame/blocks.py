"""Cards, charts and tables as every page draws them, each with its export menu."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from perfcore.results.export import Provenance, Records
from perfcore.ui.charts.style import GREY, Chart
from perfcore.ui.frame import downloads, tables


class Card(NamedTuple):
    label: str
    figure: str
    lines: Sequence[str]
    help: str | None = None


def show_cards(cards: Sequence[Card]) -> None:
    for card, column in zip(cards, st.columns(max(len(cards), 3)), strict=False):
        with column.container(border=True, gap=None, height="stretch"):
            st.metric(card.label, card.figure, help=card.help)
            st.caption("  \n".join(filter(None, card.lines)))


def show_chart(
    chart: Chart, origin: str, provenance: Callable[[], Provenance], **selecting: Any
) -> None:
    """`selecting` is passed to `st.vega_lite_chart`."""
    if "y" in chart.data and chart.data["y"].isna().all():
        with st.container(border=True, height=chart.spec["height"], vertical_alignment="center"):
            st.caption(f"{chart.title}: nothing to draw yet.", text_alignment="center")
        return
    subtitle = [chart.origin or origin, chart.key]
    title = {"text": chart.title, "subtitle": subtitle, "anchor": "start", "offset": 8}
    spec = {**chart.spec, "title": {**title, "subtitleColor": GREY}}
    with st.container(gap=None, key=f"chart {chart.title}"):
        st.vega_lite_chart(chart.data, dict(spec), width="stretch", alt=chart.title, **selecting)
        downloads.chart_menu(chart.title, spec, chart.data, provenance)


def show_table(
    title: str,
    shown: pd.DataFrame,
    records: Callable[[], Records],
    provenance: Callable[[], Provenance],
    columns: Mapping[str, Any] | None = None,
) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        # Export sits beside the title, as the table's own toolbar appears over its top right.
        st.subheader(title, anchor=False, width="content")
        downloads.table_menu(title, records, provenance)
    tables.show(shown, columns)


def show_formulas(text: str, label: str = "The formulas, with these numbers") -> None:
    with st.expander(label, icon=":material/function:"):
        st.text(text)
