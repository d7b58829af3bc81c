"""Alignment, wave boundaries, and tiles laid onto SMs, all for the tile that is predicted with."""

from dataclasses import replace
from typing import NamedTuple

import streamlit as st

from perfcore import units
from perfcore.analysis.causes import assumed_tile
from perfcore.costmodel.counts.matmul import Tiling, ceil_div, wave_boundaries
from perfcore.experiments.matmul import MATMUL, PLAN_VARIANTS, plan_of, row_alignment, tiling
from perfcore.experiments.sweeps import Sweep
from perfcore.findings import Finding
from perfcore.kernels.plans import why_no_plan
from perfcore.results.types import Params, Point
from perfcore.sources import Source
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREY, ORANGE
from perfcore.ui.charts.sweep import Bands
from perfcore.ui.frame.view import View

_MOST_BOUNDARIES = 60
_MOST_WAVES = 10
_STATES = {"full tile": BLUE, "partial tile": ORANGE, "idle": f"{GREY}44"}
_BANDS = {n: f"N, K divide by {n}" for n in (16, 8, 4, 2)} | {1: "N or K odd"}

ALIGNMENT = Bands([*_BANDS.values()], lambda row: _BANDS[min(row_alignment(row.case.params), 16)])


class Tiles(NamedTuple):
    variant: str
    tiling: Tiling
    split: int = 1  # SMs that share each tile's K

    @property
    def shape(self) -> str:
        return f"{self.tiling.tile_m}×{self.tiling.tile_n}"

    @property
    def waves(self) -> int:
        return ceil_div(self.tiling.tiles * self.split, self.tiling.sm_count)


def why_no_tiles(source: Source, params: Params, variant: str) -> str | None:
    reason = variant in PLAN_VARIANTS and why_no_plan(params["dtype"], source.device.capability)
    return f"Our CUDA C++ kernel has no tile here: {reason}." if reason else None


def tiles_of(source: Source, params: Params, variant: str) -> Tiles | None:
    """Our kernel's tiles are known. cuBLAS's are the cost model's, where it has a prediction."""
    if not source.device.is_gpu or why_no_tiles(source, params, variant):
        return None
    (row,) = source.predict([Point(MATMUL.name, params, (variant,))])
    if variant != "torch":
        own = plan_of(row.case)
        return Tiles(variant, tiling(row.case), own.split if own else 1)
    if (plan := assumed_tile(row)) is None:
        return None
    sizes = params["m"], params["n"], plan.tile_m, plan.tile_n
    return Tiles(variant, Tiling(*sizes, row.card.sm_count), plan.split)


def boundaries(sweep: Sweep, tiles: Tiles | None) -> dict[int, str]:
    """Sizes at which the selected point's tile needs one more wave; none if too dense to draw."""
    if tiles is None or tiles.split > 1 or sweep.names == ("k",):
        return {}
    first, last = (replace(tiles.tiling, m=at["m"], n=at["n"]) for at in map(sweep.at, sweep.span))
    if last.waves - first.waves > _MOST_BOUNDARIES:
        return {}
    sizes = (m if "m" in sweep.names else n for m, n in wave_boundaries(first, last))
    return dict.fromkeys(sizes, f"a new wave of {tiles.shape} tiles")


def finding(tiles: Tiles) -> Finding:
    laid, slots = tiles.tiling, tiles.waves * tiles.tiling.sm_count
    whose = "the cost model assumes for cuBLAS" if tiles.variant == "torch" else "our kernel uses"
    return Finding(tiles.variant, "waves").with_detail(
        "The {result} result is **{tiles:tile}** of {shape}, the shape that {whose} at this size"
        + (", each split {split} ways along K" if tiles.split > 1 else "")
        + ". On {sms} SMs that is **{waves:wave}**, the last with {busy:SM} busy, so "
        "{useful_share} of SM time goes into real elements.",
        result=f"{laid.m}×{laid.n}",
        tiles=laid.tiles,
        shape=tiles.shape,
        whose=whose,
        split=tiles.split,
        sms=laid.sm_count,
        waves=tiles.waves,
        busy=laid.tiles * tiles.split - (slots - laid.sm_count),
        useful_share=laid.m * laid.n * tiles.split / (slots * laid.tile_m * laid.tile_n),
    )


def show(view: View, source: Source, params: Params, variant: str) -> None:
    if (tiles := tiles_of(source, params, variant)) is None:
        unknown = "cuBLAS's tile is known only where the cost model predicts this product."
        st.caption(why_no_tiles(source, params, variant) or unknown)
        return
    sms, skipped = tiles.tiling.sm_count, max(0, tiles.tiling.waves - _MOST_WAVES)
    fills = [fill for *_, fill in tiles.tiling.slots(skipped) if fill for _ in range(tiles.split)]
    cells = []
    for slot, fill in enumerate(fills + [0] * (-len(fills) % sms)):
        wave, sm = skipped + slot // sms + 1, slot % sms
        state = "full tile" if fill == 1 else "partial tile" if fill else "idle"
        tip = f"wave {wave}, SM {sm}: {units.percent(fill)} filled"
        cells.append(plots.cell(state, sm, wave, tip=tip))
    which = "the" if sms == source.device.sm_count else "only"
    origin = f"Computed for {which} {sms} SMs of {source.device.name}"
    key = f"The first {skipped:,} waves are not drawn." if skipped else "One row is one wave."
    axes, height = ("SM", "Wave"), 175 + 22 * (tiles.waves - skipped)
    view.chart(plots.grid("Tiles on SMs", key, axes, _STATES, cells, height, origin=origin))
    st.markdown(finding(tiles).text)
