"""Quantised weights: a linear layer's time against the tokens that share each weight."""

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.experiments.linear import LINEAR
from perfcore.experiments.sweeps import doublings, linear_sweep
from perfcore.ui import why
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import BANDWIDTH, TIME, sweep_chart
from perfcore.ui.frame.page import Page
from perfcore.ui.frame.view import View, bytes_moved

TOKENS = Axis("Tokens", log=True, base=2)

page = Page(LINEAR, "Int8 and int4", "What do smaller weights buy, and up to how many tokens?")
controls = page.controls
controls.number("tokens", doublings(1, 4096))
controls.number("n", doublings(256, 131072))
controls.number("k", doublings(256, 65536))
controls.storage_dtype()
page.timing_controls()
sweep = linear_sweep(controls.params(), page.on_gpu)


def traffic_and_rounding(row: Row) -> str:
    rounding = row.measurement.details.get("rounding_error") if row.measurement else None
    cost = f"  \n{units.percent(rounding)} rounding error" if rounding else ""
    return bytes_moved(row) + cost


def draw(view: View) -> None:
    view.headline(note=traffic_and_rounding)
    for metric, column in zip((TIME, BANDWIDTH), st.columns(2), strict=True):
        with column:
            view.chart(sweep_chart(view.swept, sweep, TOKENS, metric))
    view.explanation()
    view.formulas()
    why.show(view)
    view.results()


page.show(sweep, draw)
