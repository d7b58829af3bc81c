"""One warp's reads, and the sectors that they bring in."""

from collections.abc import Mapping
from functools import cache

import altair as alt
import pandas as pd

from perfcore.costmodel.counts.access import SECTOR_BYTES
from perfcore.experiments.coalescing import ELEMENT_BYTES, stride, warp_sectors
from perfcore.experiments.topic import Seen
from perfcore.kernels._thread_shapes import WARP
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, ORANGE, Chart, Spec
from perfcore.ui.frame.view import View

_WORDS = SECTOR_BYTES // ELEMENT_BYTES
_COLOURS = {"read by a thread": BLUE, "moved and unused": ORANGE}


@cache
def _spec() -> Spec:
    cells = alt.Chart().encode(
        alt.X("sector:O", title=f"Sector of {SECTOR_BYTES} B, by address").axis(labelAngle=0),
        alt.Y("word:O", title="Element in it"),
        tooltip=["thread:N", "address:Q"],
    )
    colour = charts.colour_by("state", list(_COLOURS), list(_COLOURS.values()))
    faint = alt.Opacity("weight:Q", scale=None)
    return charts.to_spec(
        [
            cells.mark_rect(**charts.CELL).encode(colour, faint),
            cells.mark_text(color="white", fontSize=11).encode(text="thread:N"),
        ],
        height=330,
    )


def show(view: View, seen: Seen, colours: Mapping[str, str]) -> None:
    if not (row := seen.focus.get("strided") or seen.focus.get("coalesced")):
        return
    threads = {thread * stride(row.case): str(thread) for thread in range(WARP)}
    records = [
        {
            "sector": sector,
            "word": word,
            "address": (element := sector * _WORDS + word) * ELEMENT_BYTES,
            "thread": threads.get(element, ""),
            "state": [*_COLOURS][element not in threads],
            "weight": 1.0 if element in threads else 0.35,
        }
        for sector in sorted({element // _WORDS for element in threads})
        for word in range(_WORDS)
    ]
    key = f"Numbers: its {WARP} threads. Each of the {warp_sectors(row.case)} columns moves whole."
    title = f"One warp's read, with a stride of {stride(row.case)}"
    view.chart(Chart(title, key, _spec(), pd.DataFrame(records), "From the addresses alone"))
