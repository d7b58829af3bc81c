"""Until every page is on `layout.Page`."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd
import streamlit as st

from perfcore.results.export import Provenance, Records
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import downloads, layout
from perfcore.ui.frame.layout import Metric, Origin, Page

Card = Metric
show_cards = Page.headline


def show_chart(
    chart: Chart, origin: str, provenance: Callable[[], Provenance], **selecting: Any
) -> None:
    class Cited(Origin):
        def provenance(self) -> Provenance:
            return provenance()

    layout.show_chart(chart, Cited("", origin), **selecting)


def show_table(
    title: str,
    shown: pd.DataFrame,
    records: Callable[[], Records],
    provenance: Callable[[], Provenance],
    columns: Mapping[str, Any] | None = None,
) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader(title, anchor=False, width="content")
        downloads.table_menu(title, records, provenance)
    st.dataframe(shown, hide_index=True, column_config=dict(columns or {}), placeholder="–")


def show_formulas(text: str, label: str = "The formulas, with these numbers") -> None:
    with st.expander(label, icon=":material/function:"):
        st.text(text)
