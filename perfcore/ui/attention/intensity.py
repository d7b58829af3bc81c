"""Attention's arithmetic intensity, naive against fused."""

import streamlit as st

from perfcore import units
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.roofline import ridge_flops_per_byte
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.spec import Case
from perfcore.findings import filled
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import ORANGE, PURPLE, Axis
from perfcore.ui.experiment_view import sweep_axis
from perfcore.ui.frame.view import View

_VARIANTS = {"naive": "naive", "fused": "triton"}
_COLOURS = {"naive": PURPLE, "fused": ORANGE}
_MEANING = (
    "At {seq:token}, naive attention moves {naive_bytes} and does **{naive} FLOP/byte**. That "
    "levels off, because its scores grow as fast as its work. Our fused kernel moves "
    "{fused_bytes} and does **{fused} FLOP/byte**, which grows with the sequence."
)


def _ridge_flops_per_byte(view: View, dtype: str) -> float | None:
    rates = view.source.sheet or view.source.card().ceilings
    if rates is None or dtype not in rates.peak_flops_per_s:
        return None
    return ridge_flops_per_byte(rates.peak_flops_per_s[dtype], rates.bandwidth_bytes_per_s)


def show(view: View) -> None:
    sweep = view.sweep
    assert sweep, "the declaration has an axis"

    def cost(name: str, seq: int) -> Cost:
        return ATTENTION.cost(Case(sweep.at(seq), _VARIANTS[name], view.source.device))

    selected = sweep.position(sweep.focus)
    marks, figures = [plots.selected(selected)], dict[str, float](seq=selected)
    for name in _VARIANTS:
        line = {seq: cost(name, seq).intensity_flops_per_byte for seq in sweep.positions()}
        marks += plots.line(name, line.items())
        figures |= {name: line[selected], f"{name}_bytes": cost(name, selected).traffic_bytes}
    text = filled(_MEANING, figures)
    if ridge := _ridge_flops_per_byte(view, sweep.focus["dtype"]):
        marks.append(plots.level(ridge, f"compute-bound above {units.number(ridge)}"))
        text += f" Below {units.number(ridge)} FLOP/byte, this device waits for memory."
    axes = (sweep_axis(ATTENTION, sweep), Axis("FLOP per byte", log=True))
    key = "Useful FLOPs over the least traffic of each algorithm."
    origin = "Computed, not measured"
    view.chart(plots.curves("Arithmetic intensity", key, axes, _COLOURS, marks, origin=origin))
    st.markdown(text)
