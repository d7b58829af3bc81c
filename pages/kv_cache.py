"""KV cache: the time per token with and without it, or its size in a chosen model."""

from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.dtypes import STORAGE_DTYPES
from perfcore.experiments.kv_cache import KV_CACHE, sharing_schemes
from perfcore.experiments.spec import Param, head_divisors
from perfcore.experiments.sweeps import declared_sweep, doublings
from perfcore.ui import why
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import TIME, sweep_chart
from perfcore.ui.frame.controls import OWN_CHOICE
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.view import View
from perfcore.ui.kv_cache import chosen_model, small_decoder
from perfcore.ui.model_picker import pick_model
from perfcore.ui.model_plan import Plan

AXES = {"context": "Context", "batch": "Batch"}
TPOT = replace(TIME, title="Time per output token (TPOT)")

page = ExperimentPage(
    KV_CACHE, "KV cache", "What does remembering keys and values save, and what does it fill?"
)
if loaded := pick_model(page.controls, OWN_CHOICE, "Our small decoder, timed"):
    page.predict_for_a_gpu("When does this model's cache fill the card?")
    chosen_model.show(Plan(page, loaded))
    st.stop()
controls = page.controls
axis = controls.choice(Param("axis", "Sweep", "context", "What to vary", choices=(*AXES,)), AXES)
controls.declared(
    context=doublings(16, 2**20 if page.on_gpu else 2**13),
    batch=doublings(1, 512),
    layers=doublings(1, 64),
    heads=doublings(1, 64),
    kv_heads=head_divisors,
    head_dim=doublings(16, 256),
    dtype=STORAGE_DTYPES,
)
page.timing_controls()
sweep = declared_sweep(KV_CACHE, controls.params(), axis, page.source.device)
schemes = sharing_schemes(sweep.focus)


def throughput(row: Row) -> str:
    time_s = row.time_s or row.predicted_s
    return f"{units.number(row.case.params['batch'] / time_s)} tokens/s" if time_s else ""


def draw(view: View) -> None:
    view.headline(lambda row, time_s: f"{units.duration(time_s)}/token", throughput)
    x_axis = Axis(AXES[axis], log=True, base=2)
    view.chart(sweep_chart(view.swept, sweep, x_axis, TPOT), view.swept)
    view.explanation()
    view.section("Cache size", small_decoder.show_sizes, view, sweep, schemes)
    view.section("Sharing keys and values", small_decoder.show_schemes, view, schemes)
    view.section("Why, and what to change", why.show, view)
    view.section("The same tokens, with and without the cache", small_decoder.show_tokens, view)
    view.formulas()
    view.results(folded=True)


others = [page.point(params, ["cached"]) for params in schemes.values() if params != sweep.focus]
page.show(sweep, draw, also=others)
