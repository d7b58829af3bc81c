"""Matmul: rate against size, with alignment bands and wave boundaries."""

from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.experiments.matmul import MATMUL, TILE_VARIANTS, fewer_sms_preset
from perfcore.experiments.sms import SMS, why_no_partition
from perfcore.experiments.spec import Case, Param
from perfcore.experiments.sweeps import doublings, matmul_presets, matmul_sweep
from perfcore.hardware import catalogue
from perfcore.kernels.tiles import why_no_tile
from perfcore.sources import predicted
from perfcore.ui import counters, why
from perfcore.ui.charts.style import Axis
from perfcore.ui.charts.sweep import RATE, sweep_chart
from perfcore.ui.experiment_view import show_roofline
from perfcore.ui.frame.experiment_page import ExperimentPage
from perfcore.ui.frame.messages import one_line_errors
from perfcore.ui.frame.view import View
from perfcore.ui.matmul import ladder, tiles

AXES = {"square": "Square", "m": "M", "n": "N", "k": "K"}
TILES = {"torch": "cuBLAS's, as predicted", "triton": "Our Triton kernel's own choice"}
TILES |= {name: f"Triton, always {m}×{n}" for name, (m, n) in TILE_VARIANTS.items()}
TILES["triton_pointers"] = "Triton, as without TMA"
TILES["cuda"] = "Our CUDA C++ kernel's own choice"
TILE_HELP = "For the wave boundaries and the picture. A fixed tile is also what Triton runs."
ALIGNED = Param("aligned", "Skip misaligned sizes", False, "Adds none between the sweep's steps")
LIVE_STEP = 256  # few enough sizes for a card to measure them all within eight seconds

page = ExperimentPage(MATMUL, "Matmul", "Why is one size fast and its neighbour slow?")
controls = page.controls
presets = matmul_presets(page.on_gpu)
if page.on_gpu and page.source.kind == "live":
    presets["All sizes"]["step"] = LIVE_STEP
if page.on_gpu:
    presets["Fewer SMs"] = fewer_sms_preset(page.source.device)
usual, largest = presets["All sizes"], MATMUL.param("m").high

controls.presets(presets)
axis = controls.choice(Param("axis", "Sweep", "square", "The size to vary", choices=(*AXES,)), AXES)
start, stop, step = controls.numbers(
    Param("start", "From", usual["start"], "", largest),
    Param("stop", "To", usual["stop"], "", largest),
    Param("step", "Step", usual["step"], "", largest),
)
aligned = controls.flag(ALIGNED)
stops = range(start, stop + 1, max(step, (stop - start) // 400))
sizes = {}
if axis == "square":
    size = controls.number(Param("size", "Size", usual["size"], "M, N and K", largest), stops)
    sizes = dict.fromkeys("mnk", size)
else:
    for name in "mnk":
        controls.number(MATMUL.param(name), stops if name == axis else doublings(1, 32768))
dtype = controls.choice(MATMUL.param("dtype"))
controls.choice(MATMUL.param("layout"))
tiled = controls.choice(Param("tile", "Tile", "torch", TILE_HELP, choices=(*TILES,)), TILES)
if page.on_gpu:
    controls.sms()
page.timing_controls()
if page.on_gpu and tiled in TILE_VARIANTS and (why_not := why_no_tile(TILE_VARIANTS[tiled], dtype)):
    st.info(f"Our Triton kernel keeps its own tile here: {why_not}.")
    tiled = "triton"
if tiled.startswith("triton"):
    page.swap_variant("triton", tiled)

cards = {"this": "This GPU"} if page.on_gpu else {}
cards |= {key: sheet.label for key, sheet in catalogue.catalogue().items()}
usual_card = "this" if page.on_gpu else "a100-sxm-40gb"
onto = Param("card", "Lay tiles onto", usual_card, "For the picture", choices=(*cards,))
card = controls.choice(onto, cards)
with one_line_errors():
    sweep = matmul_sweep(controls.params(**sizes), axis, start, stop, step)
if aligned:
    sweep = replace(sweep, extras=())
if reason := why_no_partition(Case(sweep.focus, tiled, page.source.device)):
    page.predict_instead(reason)


def draw(view: View) -> None:
    view.headline(
        lambda row, time_s: units.rate(row.cost.flops / time_s),
        lambda row: f"{units.duration(row.time_s or row.predicted_s)} a call",
    )
    fewer = f", on {sweep.focus[SMS.name]} SMs" if SMS.name in sweep.focus else ""
    x_axis = Axis(("M = N = K" if axis == "square" else AXES[axis]) + fewer)
    waves = tiles.boundaries(sweep, tiles.tiles_of(view.source, sweep.focus, tiled))
    chart = sweep_chart(view.swept, sweep, x_axis, RATE, bands=tiles.ALIGNMENT, boundaries=waves)
    view.chart(chart)
    view.explanation()
    view.section("Why, and what to change", why.show, view)
    if page.on_gpu:
        view.section("From the untiled kernel to the best", ladder.show, view)
    pictured = view.source if card == "this" else predicted(card)
    laid = {name: v for name, v in sweep.focus.items() if name != SMS.name or card == "this"}
    view.section("Tiles on SMs", tiles.show, view, pictured, laid, tiled)
    view.section("Roofline", show_roofline, view)
    view.section("Counters", counters.show, view)
    view.results(folded=True)
    view.formulas()


page.show(sweep, draw)
