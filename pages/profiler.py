"""Profiler: the operators and kernels behind a call or in a trace, and when each ran."""

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.experiments.profiler import PROFILER
from perfcore.experiments.sweeps import doublings
from perfcore.ui import why
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View
from perfcore.ui.trace import built_in, own, uploads

WORKLOADS = {
    "add": "Add",
    "matmul": "Matmul",
    "mlp_forward": "MLP, forward",
    "mlp_backward": "MLP, forward and backward",
    "gelu": "GeLU, built in",
    "gelu_eager": "GeLU, written out",
    "attention": "Attention, flash",
    "attention_naive": "Attention, naive",
}

if uploads.wants_own_trace():
    own.show()
    st.stop()

page = Page(PROFILER, "Profiler", "Which operators and kernels run, and who waits for whom?")
controls = page.controls
controls.choice("op", WORKLOADS)
controls.number("size", doublings(64, 8192 if page.on_gpu else 2048))
controls.storage_dtype()


def launches(row: Row) -> str:
    noun = ("launch", "launches") if page.on_gpu else ("operator", "operators")
    return f"{units.count(row.launches, *noun)} a call" if row.launches else ""


def draw(view: View) -> None:
    profile = view.focus[0].profile
    view.headline(note=launches)
    if profile and profile.trace:
        built_in.show_timeline(view, profile)
        st.markdown(built_in.takeaway(profile).text)
    else:
        view.chart(bar_chart(view.focus))
    view.explanation()
    view.formulas()
    why.show(view)
    if profile and profile.trace:
        built_in.show_tables(view, profile)
    else:
        view.results()


page.show(controls.params(), draw)
