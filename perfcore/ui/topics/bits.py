"""One number in every format: its bits, and what rounding does to it."""

from typing import TYPE_CHECKING

import altair as alt
import pandas as pd
import streamlit as st

from perfcore.costmodel.counts.formats import FORMATS
from perfcore.experiments import number_formats
from perfcore.experiments.number_formats import NUMBER
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, GREEN, RED, Chart, Spec
from perfcore.ui.frame import blocks
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.shell import one_line_errors, open_page, show_heading

if TYPE_CHECKING:
    from perfcore.ui.topics.tabs import Tabs

_FIELDS = {"sign": RED, "exponent": GREEN, "fraction": BLUE}
_ORIGIN = "Exact arithmetic"
_EXAMPLES = ("0.1", "1e-8", "257", "70000", "1/3")


def _spec() -> Spec:
    cells = alt.Chart().encode(
        alt.X("place:O", title=None, axis=None),
        alt.Y("format:N", title=None, sort=list(FORMATS)).axis(ticks=False, domain=False),
    )
    colour = charts.colour_by("field", list(_FIELDS), list(_FIELDS.values()))
    return charts.to_spec(
        [
            cells.mark_rect(**charts.CELL).encode(colour, alt.Opacity("weight:Q", scale=None)),
            cells.mark_text(color="white", fontSize=13, fontWeight="bold").encode(text="bit:N"),
        ],
        height=320,
    )


_SPEC = _spec()


def _chart(records: list[dict[str, object]]) -> Chart:
    """The formats line up at the point between exponent and fraction."""
    cells = []
    for record in records:
        bits = [(field, bit) for field in _FIELDS for bit in str(record[field])]
        for place, (field, bit) in enumerate(bits, -len(str(record["exponent"]))):
            cell = {"place": place, "field": field, "bit": bit, "weight": 1 if bit == "1" else 0.6}
            cells.append({"format": record["format"], **cell})
    key = "The exponent sets the range, and the fraction the resolution."
    return Chart("Its bits", key, _SPEC, pd.DataFrame(cells), _ORIGIN)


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
