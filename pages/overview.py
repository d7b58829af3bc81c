"""Overview: this device, its ceilings, and every result on one roofline."""

from dataclasses import replace

import streamlit as st

from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import DTYPE, Param
from perfcore.experiments.sweeps import doublings
from perfcore.ui import calibrating, questions
from perfcore.ui.charts.roofline import roofline_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View
from perfcore.ui.overview import device

INTENSITY = Param(
    "intensity",
    "Intensity",
    64,
    "FLOPs per byte of memory traffic: about 2 for GeLU, N/3 for a square bf16 matmul",
    high=2**20,
    cpu_default=2,
)

page = Page(CEILINGS, "Overview", "How fast can this device be, and how close has anything come?")
source, controls = page.source, page.controls
available = tuple(dtype for dtype in DTYPE.choices if not source.device.lacks(dtype))
dtype = controls.choice(replace(DTYPE, choices=available, help="The roof to read"))
intensity = controls.number(INTENSITY, doublings(1, 4096))
questions.show()
calibrating.show(source)


def draw(view: View) -> None:
    rows = [
        row
        for name, experiment in EXPERIMENTS.items()
        if experiment.on_roofline
        for row in source.measured_rows(name)
        if row.time_s and "launch" not in row.variant
    ]
    device.show_headline(source, dtype)
    chart, card = st.columns([5, 2])
    with chart:
        view.chart(roofline_chart(source, rows, dtype, intensity))
    with card:
        state = device.show_device(source)
    device.show_limit(source.card().ceilings, dtype, intensity)
    view.reasons()
    device.show_processes(view, state)
    device.show_ceilings(view)
    if rows:
        view.results(rows, "Every result so far")
    device.show_catalogue(view)


page.show(controls.params(), draw)
