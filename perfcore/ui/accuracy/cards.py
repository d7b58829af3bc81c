"""The error card by card, and what the predictions for the chosen card rest on."""

from collections import defaultdict

import streamlit as st

from perfcore.analysis import accuracy
from perfcore.costmodel.card import BASES, Card
from perfcore.hardware import catalogue
from perfcore.results.export import Records, provenance_of
from perfcore.ui.frame.layout import Origin, Page

_CREDIT = (
    "These are errors on public timings that the fits have not seen, from NVIDIA's aiconfigurator "
    "and Georgia Tech's NeuSight. The fp8 and fp4 lines are vLLM's quantised layers."
)
_ORIGIN = Origin(
    "predicted",
    "public timings",
    lambda: provenance_of("predicted", {"name": "the cards with public timings"}, {}, {}),
)


def bases(card: Card) -> Records:
    """Each basis, with the families of kernels that rest on it and their ranges."""
    families = defaultdict(list)
    for family in sorted(card.spreads.keys() - {"unmodelled"}):
        families[card.basis_of(family)].append(family)
    return [
        {
            "rests_on": meaning,
            "narrowest_range_ratio": min(card.spreads[family] for family in families[basis]),
            "widest_range_ratio": max(card.spreads[family] for family in families[basis]),
            "kernels": ", ".join(families[basis]),
        }
        for basis, meaning in BASES.items()
        if basis in families
    ]


def show(page: Page, card: Card) -> None:
    lines = [
        {"card": catalogue.by_key(line["gpu"]).label}
        | {name: value for name, value in line.items() if name not in ("gpu", "basis")}
        for line in accuracy.public_scores()
    ]
    page.table("Error card by card", lines, origin=_ORIGIN, folded=page.source.kind != "predicted")
    if page.source.kind == "predicted":
        st.caption(_CREDIT)
    if card.modelled:
        origin = page.source_origin("calibration")
        page.table("What the predictions rest on", bases(card), origin=origin, folded=True)
