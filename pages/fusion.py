"""Fusion: the same arithmetic as many kernels or as one, and computed once or twice."""

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.experiments.fusion import FUSION, ROW_OPS
from perfcore.experiments.sweeps import Sweep, doublings, fusion_sweep
from perfcore.ui import why
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import BANDWIDTH, TIME, sweep_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View, bytes_moved
from perfcore.ui.topics import tabs

OPS = {"gelu": "GeLU", "sincos": "sin² + cos²", "softmax": "Softmax", "rmsnorm": "RMSNorm"}
ELEMENTS = Axis("Elements", log=True, unit="")


def traffic(row: Row) -> str:
    moved = bytes_moved(row)
    noun = ("launch", "launches") if row.case.device.is_gpu else ("operator", "operators")
    if row.launches is None:
        return f"{moved}  \n{units.count(row.cost.launches, *noun)} expected"
    return f"{moved}  \n{units.count(row.launches, *noun)} in the profile"


def draw(view: View, sweep: Sweep) -> None:
    view.headline(note=traffic)
    view.chart(bar_chart(view.focus))
    view.explanation()
    view.formulas()
    why.show(view)
    for metric, column in zip((TIME, BANDWIDTH), st.columns(2), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, ELEMENTS, metric))
    view.results()


def show_chains(others: tabs.Tabs) -> None:
    page = Page(FUSION, "Fusion", "What does it cost to run one formula as many kernels?")
    controls = page.controls
    others.draw(controls)
    op = controls.choice("op", OPS, menu=True)
    controls.number("elements", doublings(2**10, 2**30 if page.on_gpu else 2**25))
    if op in ROW_OPS:
        controls.number("width", doublings(32, 32768))
    controls.storage_dtype()
    page.timing_controls()
    sweep = fusion_sweep(controls.params(), page.on_gpu)
    page.show(sweep, lambda view: draw(view, sweep))


tabs.show("Fusion", before={FUSION.name: ("One kernel or many", show_chains)})
