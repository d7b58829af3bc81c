"""Profiler: the operators and kernels behind a call or in a trace, and when each ran."""

import streamlit as st

from perfcore import units
from perfcore.analysis.explain import explanation
from perfcore.analysis.rows import Row
from perfcore.experiments.profiler import PROFILER
from perfcore.experiments.spec import STORAGE_DTYPE
from perfcore.experiments.sweeps import doublings
from perfcore.ui import counters, why
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.tabs import Tabs
from perfcore.ui.frame.view import View
from perfcore.ui.trace import built_in, own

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

tabs = Tabs("view", {"built-in": "Built in", "trace": "Your trace"})
if tabs.chosen == "trace":
    question = "Where did the time go, and how much can be won back?"
    own.show(Page("trace", "Profiler", question, tabs=tabs, has_source=False))
    st.stop()

question = "Which operators and kernels run, and who waits for whom?"
page = ExperimentPage(PROFILER, "Profiler", question, tabs=tabs)
controls = page.controls
controls.choice(PROFILER.param("op"), WORKLOADS)
controls.number(PROFILER.param("size"), doublings(64, 8192 if page.on_gpu else 2048))
controls.choice(STORAGE_DTYPE)


def launches(row: Row) -> str:
    noun = ("launch", "launches") if page.on_gpu else ("operator", "operators")
    return f"{units.count(row.launches, *noun)} a call" if row.launches else ""


def draw(view: View) -> None:
    profile = view.focus[0].profile
    view.headline(note=launches)
    if profile and profile.trace:
        built_in.show_timeline(view, profile, nested=False)
        limits = explanation(view.focus, bold=True)
        page.takeaway(" ".join([*limits, built_in.takeaway(profile).text]))
        view.reasons()
        built_in.show_tables(view, profile)
        view.section("Nested operators", built_in.show_timeline, view, profile, nested=True)
    else:
        view.chart(bar_chart(view.focus))
        view.explanation()
    view.section("Why, and what to change", why.show, view)
    view.section("Counters", counters.show, view)
    view.results(folded=True)
    view.formulas()


page.show(controls.params(), draw)
