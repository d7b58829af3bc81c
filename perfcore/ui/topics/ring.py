"""A step-through of a collective on a ring."""

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.collectives import RingState, ring_states
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, GREY, Chart
from perfcore.ui.frame.view import View

_MOST_RANKS, _EXAMPLE_RANKS = 32, 4
_MOST_NUMBERED_RANKS = 16
_COLOURS = {"not held": GREY, "partial sum": BLUE, "complete": GREEN}


def _chart(state: RingState, summing: bool) -> Chart:
    ranks = len(state.shares)
    summing = summing and ranks <= _MOST_NUMBERED_RANKS
    cells = [
        plots.cell(
            [*_COLOURS][(shares > 0) + (shares == ranks)],
            chunk,
            rank,
            str(shares) * summing,
            opacity=1.0 if shares else 0.2,
        )
        for rank, held in enumerate(state.shares)
        for chunk, shares in enumerate(held)
    ]
    cells += [plots.outline(chunk, rank) for rank, chunk in enumerate(state.received)]
    key = "Numbers: how many ranks are summed in it. " * summing + "Outlined: just received."
    title, height = f"What each of {ranks} ranks holds", max(340, 150 + 16 * ranks)
    axes = ("Chunk", "Rank")
    return plots.grid(title, key, axes, _COLOURS, cells, height, origin="A worked example")


def _meaning(name: str, state: RingState, hop: int, hops: int) -> str:
    ranks = len(state.shares)
    if name == "all_to_all":
        return (
            f"Hop {hop} of {hops}. Chunk c is what rank c has for this rank. Each comes straight "
            "from its sender, and NCCL runs these hops all at once."
        )
    if not hop:
        return f"The tensor is cut into {ranks} chunks. Every rank sends only to the next one."
    verb = "adds it to its own" if state.adding else "keeps it"
    return (
        f"Hop {hop} of {hops}: every rank receives one chunk from the rank before it, and {verb}. "
        f"Each has now sent {hop}/{ranks} of the tensor, with all links busy at once."
    )


def _offer_link(row: Row) -> None:
    """Carry a link that GPUs have measured to the plan that depends on it."""
    costs = {each.term.unit: each for each in row.priced if each.is_probed and each.each_s}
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


def show(view: View) -> None:
    names, chosen = [row.variant for row in view.focus], view.focus[0].case.params["ranks"]
    ranks = min(chosen, _MOST_RANKS) if chosen > 1 else _EXAMPLE_RANKS
    if ranks != chosen:
        why = "One rank makes no ring" if chosen == 1 else f"{chosen:,} ranks are too many to draw"
        st.caption(f"{why}, so this is a ring of {ranks}.")
    picture, working = st.columns([3, 2])
    with working:
        name = st.segmented_control(
            "Collective", names, default=names[-1], required=True, key=f"ring {' '.join(names)}"
        )
        states = ring_states(name, ranks)
        hop = st.slider("Hop", 0, len(states) - 1, 1, key=f"ring.hop {name} {ranks}")
        st.markdown(_meaning(name, states[hop], hop, len(states) - 1))
        if "all_reduce" in names:
            _offer_link(view.focus[names.index("all_reduce")])
    with picture:
        view.chart(_chart(states[hop], "reduce" in name))
