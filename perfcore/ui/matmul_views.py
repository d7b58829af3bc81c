"""The Matmul page's own pictures: alignment bands, wave boundaries, and tiles laid onto SMs."""

import streamlit as st

from perfcore import units
from perfcore.costmodel.counts.matmul import Tiling, wave_boundaries
from perfcore.experiments.matmul import row_alignment, tiling
from perfcore.experiments.spec import Case
from perfcore.experiments.sweeps import Sweep
from perfcore.hardware.device import Device
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREY, ORANGE
from perfcore.ui.charts.sweep import Bands
from perfcore.ui.frame.view import View

_MOST_BOUNDARIES = 60
_MOST_WAVES = 10
_STATES = {"full tile": BLUE, "partial tile": ORANGE, "idle": f"{GREY}44"}
_BANDS = {16: "N, K divide by 16", 8: "by 8", 4: "by 4", 2: "by 2", 1: "odd"}

ALIGNMENT = Bands([*_BANDS.values()], lambda row: _BANDS[min(row_alignment(row.case.params), 16)])


def boundaries(sweep: Sweep, variant: str, device: Device) -> list[int]:
    """Sizes at which the selected point's tile needs one more wave; none if too dense to draw."""
    if not device.is_gpu or sweep.names == ("k",):
        return []
    tile = tiling(Case(sweep.focus, variant, device))
    first, last = (
        Tiling(params["m"], params["n"], tile.tile_m, tile.tile_n, tile.sm_count)
        for params in map(sweep.at, sweep.span)
    )
    if last.waves - first.waves > _MOST_BOUNDARIES:
        return []
    return [m if "m" in sweep.names else n for m, n in wave_boundaries(first, last)]


def show_tiles(view: View, variant: str, device: Device) -> None:
    tiles = tiling(Case(view.focus[0].case.params, variant, device))
    skipped = max(0, tiles.waves - _MOST_WAVES)
    cells = []
    for wave, sm, filled in tiles.slots(skipped):
        state = "full tile" if filled == 1 else "partial tile" if filled else "idle"
        tip = f"wave {wave + 1}, SM {sm}: {units.percent(filled)} filled"
        cells.append(plots.cell(state, sm, wave + 1, tip=tip))
    origin = f"Computed for the {tiles.sm_count} SMs of {device.name}"
    key = f"The first {skipped:,} waves are not drawn." if skipped else "One row is one wave."
    height = 175 + 22 * (tiles.waves - skipped)
    axes = "SM", "Wave"
    view.chart(plots.grid("Tiles on SMs", key, axes, _STATES, cells, height, origin=origin))
    whose = (
        "a common one: cuBLAS picks its own per size" if variant == "torch" else "our kernel's tile"
    )
    st.markdown(
        f"A {tiles.m}×{tiles.n} result is **{units.count(tiles.tiles, 'tile')}** of "
        f"{tiles.tile_m}×{tiles.tile_n} ({whose}). On {tiles.sm_count} SMs that is "
        f"**{units.count(tiles.waves, 'wave')}**, the last with {tiles.last_wave_tiles} SMs busy, "
        f"so {units.percent(tiles.utilisation)} of SM time goes into real elements."
    )
