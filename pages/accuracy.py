"""Accuracy: the model against measurements of random cases that calibration never saw."""

import secrets
from dataclasses import replace

import streamlit as st

from perfcore.analysis import accuracy
from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.spec import Param
from perfcore.hardware import catalogue
from perfcore.results import calibrations, recorded
from perfcore.sources import RecordedSource
from perfcore.ui import calibration_offer
from perfcore.ui.accuracy import cards, scores
from perfcore.ui.frame import source_picker
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.view import View

FROM_HELP = "Another card's calibration is scaled by the two datasheets"

page = ExperimentPage(
    replace(CEILINGS, name="accuracy"), "Accuracy", "How far can the predictions be trusted?"
)
controls, device, live = (
    page.controls,
    page.source.device,
    page.source.kind == "live" and page.on_gpu,
)
calibration_offer.show(page.source, again=True)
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


def draw(view: View) -> None:
    scores.show(page, accuracy.with_families(drawn, view.requested))


if live:
    page.show_points([each.point for each in drawn], draw, by_itself=False)
elif isinstance(page.source, RecordedSource):
    scores.show(page, page.source.accuracy_rows())
else:
    st.info(
        "Only a GPU's measurements can be scored. Pick a live one under Source, or a recording:"
    )
    with st.container(horizontal=True):
        for key in recorded.recorded_gpus():
            label = catalogue.by_key(key).label
            st.button(label, on_click=source_picker.choose, args=(f"recorded-{key}",))
card = page.source.card()
cards.show(page, card)
if card.modelled:
    constants, fitted = calibrations.constant_records(card), page.source_origin("calibration")
    page.table("The model's constants", constants, origin=fitted, folded=True)
