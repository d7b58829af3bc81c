"""Attention: peak memory and time against sequence length."""

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import attention_sweep, doublings
from perfcore.ui import attention_views, softmax_steps, why
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import MEMORY, TIME, sweep_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View

TMA = Param("tma", "TMA in our kernel", True, "Off, it loads as on cards before Hopper")
SEQUENCE = Axis("Sequence length", log=True, base=2)

page = Page(ATTENTION, "Attention", "What do the S × S scores cost, and when do they stop fitting?")
controls = page.controls
controls.number("seq", doublings(64, 2**17 if page.on_gpu else 2**13))
controls.number("batch", doublings(1, 64))
controls.heads()
controls.number("head_dim", doublings(16, 256))
controls.flag("causal")
controls.choice("direction")
controls.storage_dtype()
page.timing_controls()
if page.on_gpu and not controls.flag(TMA):
    page.swap_variant("triton", "triton_pointers")
sweep = attention_sweep(controls.params(), page.on_gpu)


def rate_and_memory(row: Row) -> str:
    memory = f"{units.size(row.predicted_memory_bytes)} predicted"
    if row.peak_memory_bytes:
        memory = f"{units.size(row.peak_memory_bytes)} peak, {memory}"
    return f"{units.rate(row.cost.flops / row.time_s)}  \n{memory}" if row.time_s else memory


def draw(view: View) -> None:
    view.headline(note=rate_and_memory)
    for metric, column in zip((MEMORY, TIME), st.columns(2), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, SEQUENCE, metric))
    view.explanation()
    if not page.on_gpu:
        st.caption("PyTorch reports peak memory on GPUs only, so memory here is predicted.")
    view.formulas()
    why.show(view)
    attention_views.show_intensity(view, sweep, SEQUENCE)
    softmax_steps.show(view)
    view.results()


page.show(sweep, draw)
