"""A step-through of a collective on a ring."""

from collections.abc import Mapping
from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.collectives import RingState, ring_states
from perfcore.experiments.topic import Seen
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, GREEN, GREY, ORANGE, Chart, Spec
from perfcore.ui.frame.view import View

_FEWEST_RANKS, _MOST_RANKS, _EXAMPLE_RANKS = 3, 8, 4
_COLOURS = {"not held": GREY, "partial sum": BLUE, "complete": GREEN}


@cache
def _spec() -> Spec:
    cells = alt.Chart().encode(
        alt.X("chunk:O", title="Chunk").axis(labelAngle=0), alt.Y("rank:O", title="Rank")
    )
    colour = charts.colour_by("state", list(_COLOURS), list(_COLOURS.values()))
    return charts.to_spec(
        [
            cells.mark_rect(**charts.CELL).encode(colour, alt.Opacity("weight:Q", scale=None)),
            cells.transform_filter("datum.received").mark_rect(
                **charts.CELL, filled=False, color=ORANGE, strokeWidth=3
            ),
            cells.mark_text(color="white", fontSize=14, fontWeight="bold").encode(text="label:N"),
        ],
        height=340,
    )


def _chart(state: RingState, summing: bool) -> Chart:
    ranks = len(state.shares)
    records = [
        {
            "rank": rank,
            "chunk": chunk,
            "state": [*_COLOURS][(shares > 0) + (shares == ranks)],
            "weight": 1.0 if shares else 0.2,
            "label": str(shares) if summing else "",
            "received": bool(state.received) and state.received[rank] == chunk,
        }
        for rank, held in enumerate(state.shares)
        for chunk, shares in enumerate(held)
    ]
    key = "Numbers: how many ranks are summed in it. " * summing + "Outlined: just received."
    return Chart("What each rank holds", key, _spec(), pd.DataFrame(records), "A worked example")


def _meaning(state: RingState, hop: int, hops: int) -> str:
    ranks = len(state.shares)
    if not hop:
        return f"The tensor is cut into {ranks} chunks. Every rank sends only to the next one."
    verb = "adds it to its own" if state.adding else "keeps it"
    return (
        f"Hop {hop} of {hops}: every rank receives one chunk from the rank before it, and {verb}. "
        f"Each has now sent {hop}/{ranks} of the tensor, with all links busy at once."
    )


def _offer_link(row: Row) -> None:
    """Carry a link that GPUs have measured to the plan that depends on it."""
    costs = {
        each.term.unit: each for each in row.priced if each.origin != "assumed" and each.each_s
    }
    if row.case.device.is_gpu and {"hop", "byte"} <= costs.keys():
        rate, hop_s = 1 / costs["byte"].each_s, costs["hop"].each_s
        settings = {"cards": row.case.params["ranks"], "link_gb_per_s": max(1, round(rate / 1e9))}
        st.page_link(
            "pages/inference.py",
            label=f"Plan inference on {units.bandwidth(rate)} and {units.duration(hop_s)} a hop",
            help="The hop includes Python's call, which a CUDA graph would save",
            query_params={k: str(v) for k, v in settings.items()}
            | {"hop_us": f"{hop_s * 1e6:.3g}"},
        )


def show(view: View, seen: Seen, colours: Mapping[str, str]) -> None:
    st.subheader("The ring, hop by hop", anchor=False)
    names, ranks = [row.variant for row in view.focus], view.focus[0].case.params["ranks"]
    ranks = ranks if _FEWEST_RANKS <= ranks <= _MOST_RANKS else _EXAMPLE_RANKS
    picture, working = st.columns([3, 2])
    with working:
        name = st.segmented_control(
            "Collective", names, default=names[-1], required=True, key=f"ring {' '.join(names)}"
        )
        states = ring_states(name, ranks)
        hop = st.slider("Hop", 0, len(states) - 1, 1, key=f"ring.hop {name} {ranks}")
        st.markdown(_meaning(states[hop], hop, len(states) - 1))
        if row := seen.focus.get("all_reduce"):
            _offer_link(row)
    with picture:
        view.chart(_chart(states[hop], name != "all_gather"))
