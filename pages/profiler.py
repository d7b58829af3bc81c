"""Profiler: the operators and kernels behind a call, and when each ran."""

from perfcore import units
from perfcore.experiments.profiler import PROFILER
from perfcore.experiments.rows import Row
from perfcore.experiments.sweeps import doublings
from perfcore.traces.tables import tabulate_trace
from perfcore.ui import trace_views
from perfcore.ui.bar_chart import bar_chart
from perfcore.ui.page import Page
from perfcore.ui.view import View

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

page = Page(PROFILER, "Profiler", "Which operators and kernels run, and who waits for whom?")
controls = page.controls
controls.choice("op", WORKLOADS)
controls.number("size", doublings(64, 8192 if page.on_gpu else 2048))
controls.storage_dtype()


def launches(row: Row) -> str:
    noun = ("launch", "launches") if page.on_gpu else ("operator", "operators")
    return f"{units.count(row.launches, *noun)} a call" if row.launches else ""


def draw(view: View) -> None:
    profile, trace = view.focus[0].profile, None
    view.headline(note=launches)
    if profile and profile.trace:
        trace = tabulate_trace(profile.trace, profile.key_averages or [])
        view.chart(trace_views.timeline_chart(trace))
        trace_views.show_summary(trace)
    else:
        view.chart(bar_chart(view.focus))
    view.explanation()
    view.formulas()
    if profile and trace:
        trace_views.show_tables(view, trace, profile)
    else:
        view.results()


page.show(controls.params(), draw)
