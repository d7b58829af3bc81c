"""One number in every format: its bits, and what rounding does to it."""

from typing import TYPE_CHECKING

import pandas as pd
import streamlit as st

from perfcore.analysis import number_formats
from perfcore.analysis.number_formats import NUMBER
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, RED, Chart
from perfcore.ui.frame import blocks
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.shell import one_line_errors, open_page, show_heading

if TYPE_CHECKING:
    from perfcore.ui.topics.tabs import Tabs

_FIELDS = {"sign": RED, "exponent": GREEN, "fraction": BLUE}
_ORIGIN = "Exact arithmetic"
_EXAMPLES = ("0.1", "1e-8", "257", "70000", "1/3")


def _chart(records: list[dict[str, object]]) -> Chart:
    """The formats line up at the point between exponent and fraction."""
    cells = []
    for record in records:
        bits = [(field, bit) for field in _FIELDS for bit in str(record[field])]
        for place, (field, bit) in enumerate(bits, -len(str(record["exponent"]))):
            opacity = 1 if bit == "1" else 0.6
            cells.append(plots.cell(field, place, str(record["format"]), bit, opacity=opacity))
    key = "The exponent sets the range, and the fraction the resolution."
    return plots.grid("Its bits", key, (None, ""), _FIELDS, cells, 320, origin=_ORIGIN)


@one_line_errors()
def show(tabs: "Tabs") -> None:
    source = open_page()
    show_heading(st.container(key="heading"), tabs.title, _ORIGIN, "gray")
    st.caption("What becomes of a number in each format? It is the same on every device.")
    controls = Controls("formats", source.device)
    tabs.draw(controls)
    text = controls.text(NUMBER)
    controls.presets({each: {NUMBER.name: each} for each in _EXAMPLES})
    controls.finish()
    records = number_formats.records(number_formats.parse(text))

    def provenance() -> dict[str, object]:
        return source.provenance("formats", {NUMBER.name: text}) | {"source": "computed"}

    blocks.show_chart(_chart(records), _ORIGIN, provenance)
    st.markdown(number_formats.sentence(records))
    shown = pd.DataFrame(number_formats.as_text(records))
    blocks.show_table(
        "Stored value and range", shown, lambda: records, provenance, {"largest": "largest"}
    )
