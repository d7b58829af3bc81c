"""The Matmul page's own pictures: alignment bands, wave boundaries, and tiles laid onto SMs."""

from functools import cache

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.costmodel.counts.matmul import Tiling, wave_boundaries
from perfcore.experiments.matmul import row_alignment, tiling
from perfcore.experiments.spec import Case
from perfcore.experiments.sweeps import Sweep
from perfcore.hardware.device import Device
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import BLUE, ORANGE, Chart, Spec
from perfcore.ui.charts.sweep import Bands
from perfcore.ui.frame.view import View

_MOST_BOUNDARIES = 60
_MOST_WAVES = 10
_BAND_COLOURS = {1: "#d6455d", 2: "#f2a0c0", 4: "#f5d04c", 8: "#9bd67a", 16: "#128a66"}
_BAND_NAMES = {1: "1 (odd)", 2: "2", 4: "4", 8: "8", 16: "16 or more"}

ALIGNMENT = Bands(
    "N and K divide by",
    tuple((_BAND_NAMES[band], colour) for band, colour in _BAND_COLOURS.items()),
    lambda row: _BAND_NAMES[min(row_alignment(row.case.params), 16)],
)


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


@cache
def _tiles_spec(waves: int) -> Spec:
    states = ("full tile", "partial tile", "idle")
    cells = (
        alt.Chart()
        .mark_rect()
        .encode(
            alt.X("sm:O", title="SM")
            .axis(values=list(range(0, 256, 12)), labelAngle=0)
            .scale(paddingInner=0.15),
            alt.Y("wave:O", title="Wave").scale(paddingInner=0.15),
            charts.colour_by("state", states, (BLUE, ORANGE, "#8a909944")),
            tooltip=["wave:O", "sm:O", "state:N", alt.Tooltip("filled:Q", format=".1%")],
        )
    )
    return charts.to_spec([cells], height=175 + 22 * waves)


def show_tiles(view: View, variant: str, device: Device) -> None:
    tiles = tiling(Case(view.focus[0].case.params, variant, device))
    skipped = max(0, tiles.waves - _MOST_WAVES)
    cells = pd.DataFrame(tiles.slots(skipped), columns=["wave", "sm", "filled"])
    cells["wave"] += 1
    cells["state"] = [
        "full tile" if share == 1 else "partial tile" if share else "idle" for share in cells.filled
    ]
    origin = f"Computed for the {tiles.sm_count} SMs of {device.name}"
    key = f"The first {skipped:,} waves are not drawn." if skipped else "One row is one wave."
    view.chart(Chart("Tiles on SMs", key, _tiles_spec(tiles.waves - skipped), cells, origin))
    whose = (
        "a common one: cuBLAS picks its own per size" if variant == "torch" else "our kernel's tile"
    )
    st.markdown(
        f"A {tiles.m}×{tiles.n} result is **{units.count(tiles.tiles, 'tile')}** of "
        f"{tiles.tile_m}×{tiles.tile_n} ({whose}). On {tiles.sm_count} SMs that is "
        f"**{units.count(tiles.waves, 'wave')}**, the last with {tiles.last_wave_tiles} SMs busy, "
        f"so {units.percent(tiles.utilisation)} of SM time goes into real elements."
    )
