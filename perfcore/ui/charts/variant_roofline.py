"""One experiment's variants on the roofline, along its sweep."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore.analysis.rows import Row
from perfcore.costmodel.roofline import ridge_flops_per_byte
from perfcore.sources import Source
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.roofline import l2_roof, roofs
from perfcore.ui.charts.style import DASH, GREY, Axis, Chart, Spec, marks

_ABOVE = 1.1
_MARGIN = 4  # how far the roofs reach past the points and the ridge


@lru_cache(maxsize=32)
def _spec(variants: tuple[str, ...], colours: tuple[str, ...]) -> Spec:
    x = Axis("Arithmetic intensity (FLOP per byte)", log=True).encode(alt.X, "x")
    y = Axis("FLOP/s", log=True, unit="").encode(alt.Y, "y")
    colour, tooltip = charts.colour_by("variant", variants, colours), charts.ROW_TOOLTIP
    size = alt.Size("size:Q", scale=None)
    return charts.to_spec(
        [
            marks("datasheet").mark_line(color=GREY, strokeDash=DASH, strokeWidth=1.5).encode(x, y),
            marks("attained").mark_line(color=GREY, strokeWidth=1.5).encode(x, y),
            marks("cache").mark_line(color=GREY, strokeDash=[2, 3]).encode(x, y),
            marks("predicted").mark_point(opacity=1).encode(x, y, colour, size, tooltip=tooltip),
            marks("measured").mark_circle(opacity=0.8).encode(x, y, colour, size, tooltip=tooltip),
        ],
        height=390,
    )


def variant_roofline(
    source: Source, swept: Sequence[Row], focus: Sequence[Row], colours: Mapping[str, str]
) -> Chart | None:
    """Measurements along the sweep, and the selected point's prediction until it has one."""
    unit, ceilings, sheet = focus[0].cost.unit, source.ceilings(), source.sheet
    records: list[dict[str, Any]] = [
        charts.row_tooltip(row, " ".join(f"{k}={v}" for k, v in row.case.params.items()))
        | {"kind": "measured" if row.time_s else "predicted", "size": size}
        | {"x": row.cost.intensity_flops_per_byte, "y": row.cost.flops / time_s}
        for rows, size in (([row for row in swept if row.time_s], 25), (focus, 140))
        for row in rows
        if row.cost.flops and row.prediction and (time_s := row.time_s or row.predicted_s)
    ]
    if not records:
        return None
    variants = tuple(name for name in colours if any(r["variant"] == name for r in records))
    kinds, reach = {record["kind"] for record in records}, [record["x"] for record in records]
    keys = ["Points: measured, large if selected."] if "measured" in kinds else []
    keys += ["Rings: predicted."] if "predicted" in kinds else []
    attained = ceilings if ceilings and ceilings.origin != "datasheet" else None
    tops = [
        (kind, key, peak, top.bandwidth_bytes_per_s)
        for kind, key, top in (
            ("attained", "Solid: ceilings.", attained),
            ("datasheet", "Dashed: datasheet.", sheet),
        )
        if top and (peak := top.peak_flops_per_s.get(unit))
    ]
    reach += [ridge_flops_per_byte(peak, bandwidth) for *_, peak, bandwidth in tops]
    for kind, key, peak, bandwidth in tops:
        span = min(reach) / _MARGIN, max(reach) * _MARGIN
        records += roofs(kind, {unit: peak}, bandwidth, unit, span)
        keys.append(key)
    if tops and (cached := l2_roof(source, tops[0][2], span)):
        records += cached
        keys.append(cached[0]["label"])
    if tops and any(
        r["kind"] == "measured" and r["y"] > _ABOVE * r["x"] * tops[-1][3] for r in records
    ):
        keys.append("Above the slope, a cache serves the bytes.")
    spec = _spec(variants, tuple(colours[name] for name in variants))
    return Chart(
        f"Roofline, with the {unit} arithmetic peak", " ".join(keys), spec, pd.DataFrame(records)
    )
