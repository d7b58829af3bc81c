"""Attention's arithmetic intensity, naive against fused."""

import streamlit as st

from perfcore import units
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.roofline import ridge_flops_per_byte
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.spec import Case
from perfcore.experiments.sweeps import Sweep
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import ORANGE, PURPLE, Axis
from perfcore.ui.frame.view import View

_VARIANTS = {"naive": "naive", "fused": "triton"}
_COLOURS = {"naive": PURPLE, "fused": ORANGE}


def _ridge_flops_per_byte(view: View, dtype: str) -> float | None:
    rates = view.source.sheet or view.source.card().ceilings
    if rates is None or dtype not in rates.peak_flops_per_s:
        return None
    return ridge_flops_per_byte(rates.peak_flops_per_s[dtype], rates.bandwidth_bytes_per_s)


def show(view: View, sweep: Sweep, x_axis: Axis) -> None:
    def cost(name: str, seq: int) -> Cost:
        return ATTENTION.cost(Case(sweep.at(seq), _VARIANTS[name], view.source.device))

    selected = sweep.position(sweep.focus)
    marks = [plots.selected(selected)]
    for name in _VARIANTS:
        points = ((seq, cost(name, seq).intensity_flops_per_byte) for seq in sweep.positions())
        marks += plots.line(name, points)
    naive, fused = (cost(name, selected) for name in _VARIANTS)
    text = (
        f"At {units.count(selected, 'token')}, naive attention moves "
        f"{units.size(naive.traffic_bytes)} and does "
        f"**{units.number(naive.intensity_flops_per_byte)} FLOP/byte**. That levels off, because "
        f"its scores grow as fast as its work. Our fused kernel moves "
        f"{units.size(fused.traffic_bytes)} and does "
        f"**{units.number(fused.intensity_flops_per_byte)} FLOP/byte**, which grows with the "
        "sequence."
    )
    if ridge := _ridge_flops_per_byte(view, sweep.focus["dtype"]):
        marks.append(plots.level(ridge, f"compute-bound above {units.number(ridge)}"))
        text += f" Below {units.number(ridge)} FLOP/byte, this device waits for memory."
    axes = (x_axis, Axis("FLOP per byte", log=True))
    key = "Useful FLOPs over the least traffic of each algorithm."
    origin = "Computed, not measured"
    view.chart(plots.curves("Arithmetic intensity", key, axes, _COLOURS, marks, origin=origin))
    st.markdown(text)
