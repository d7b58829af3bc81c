"""Accuracy: the model against measurements of random cases that calibration never saw."""

import secrets
from dataclasses import replace

import streamlit as st

from perfcore.analysis import accuracy
from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.spec import Param
from perfcore.hardware import catalogue
from perfcore.results import calibrations, recorded
from perfcore.results.export import Provenance
from perfcore.sources import RecordedSource
from perfcore.ui import calibrating
from perfcore.ui.accuracy import scores
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View

FROM_HELP = "Another card's calibration is scaled by the two datasheets"

page = Page(
    replace(CEILINGS, name="accuracy"), "Accuracy", "How far can the predictions be trusted?"
)
controls, device, live = (
    page.controls,
    page.source.device,
    page.source.kind == "live" and page.on_gpu,
)
calibrating.show(page.source, again=True)
drawn = []
if live:
    cases, seed = controls.numbers(accuracy.CASES, accuracy.SEED)
    st.sidebar.button(
        "Draw new cases", on_click=lambda: controls.put("seed", secrets.randbelow(10**6))
    )
    drawn = accuracy.draw(device, seed, cases)
if page.source.sheet:
    origins = {"usual": "The best calibration at hand"}
    origins |= {key: f"The {catalogue.by_key(key).label}'s" for key in calibrations.shipped_gpus()}
    origin = controls.choice(
        Param("calibration", "Predict from", "usual", FROM_HELP, choices=(*origins,)),
        origins,
        menu=True,
    )
    if origin != "usual":
        page.predict_from(calibrations.named(origin))
controls.finish()


def provenance() -> Provenance:
    return page.source.provenance("accuracy", controls.values)


def draw(view: View) -> None:
    scores.show_scores(accuracy.with_families(drawn, view.requested), page.source, provenance)


if live:
    page.show_points([each.point for each in drawn], draw, by_itself=False)
elif isinstance(page.source, RecordedSource):
    scores.show_scores(page.source.accuracy_rows(), page.source, provenance)
else:
    st.info(
        "Only a GPU's measurements can be scored. Pick a live one under Source, or a recording:"
    )
    with st.container(horizontal=True):
        for key in recorded.recorded_gpus():
            st.button(
                catalogue.by_key(key).label,
                on_click=st.session_state.update,
                args=({"source": f"recorded-{key}"},),
            )
scores.show_constants(page.source, provenance)
