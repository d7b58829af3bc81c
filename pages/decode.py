"""Decode attention: one new token against a contiguous or a paged cache."""

import streamlit as st

from perfcore.experiments.decode import DECODE
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import decode_sweep, doublings
from perfcore.ui import why
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import BANDWIDTH, TIME, sweep_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View, bytes_moved

AXES = {"context": "Context", "batch": "Batch"}

page = Page(DECODE, "Decode", "How fast can one new token read its cache, and what do pages cost?")
controls = page.controls
axis = controls.choice(Param("axis", "Sweep", "context", "What to vary", choices=(*AXES,)), AXES)
controls.number("context", doublings(16, 2**20 if page.on_gpu else 2**14))
controls.number("batch", doublings(1, 512))
controls.heads()
controls.number("head_dim", doublings(16, 256))
controls.number("page_size", doublings(1, 256))
controls.storage_dtype()
page.timing_controls()
sweep = decode_sweep(controls.params(), axis, page.on_gpu)


def draw(view: View) -> None:
    view.headline(note=bytes_moved)
    for metric, column in zip((TIME, BANDWIDTH), st.columns(2), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, Axis(AXES[axis], log=True, base=2), metric))
    view.explanation()
    view.formulas()
    why.show(view)
    view.results()


page.show(sweep, draw)
