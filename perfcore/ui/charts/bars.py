"""Variants side by side at one point."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import altair as alt
import pandas as pd

from perfcore.analysis.rows import Row
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import GREY, Axis, Chart, Spec


@lru_cache(maxsize=32)
def _spec(variants: tuple[str, ...], colours: tuple[str, ...]) -> Spec:
    axis = Axis("Time per call", unit="s")
    base = alt.Chart().encode(
        alt.Y("variant:N", title=None, sort=list(variants)), tooltip=charts.ROW_TOOLTIP
    )
    own = charts.colour_by("variant", variants, colours)
    coloured = base.encode((own if colours else charts.variant_colour(variants)).legend(None))

    def x(field: str) -> alt.X:
        encoded: alt.X = axis.encode(alt.X, field)
        return encoded

    return charts.to_spec(
        [
            coloured.mark_bar(opacity=0.25, height=22).encode(x("predicted_s")),
            coloured.mark_tick(thickness=2, size=22, opacity=1).encode(x("predicted_s")),
            base.mark_tick(color=GREY, thickness=2, size=34, opacity=1).encode(x("roofline_s")),
            coloured.mark_rule(strokeWidth=2).encode(x("low_s"), x2="high_s:Q"),
            coloured.mark_point(size=110, filled=True, opacity=1).encode(x("time_s")),
        ],
        height=130 + 40 * len(variants),
    )


def bar_chart(
    rows: Sequence[Row], names: Sequence[str] = (), colours: Mapping[str, str] | None = None
) -> Chart:
    """`names` take the place of the variants', for rows that all have a time."""
    rows = [row for row in rows if row.status != "unsupported"]
    names = names or [row.variant for row in rows]
    records = [
        charts.row_tooltip(row, "the selected point")
        | {
            "variant": name,
            "roofline_s": row.roofline_s,
            "predicted_s": row.predicted_s,
            "time_s": row.time_s,
            "low_s": row.measurement and row.measurement.time_low_s,
            "high_s": row.measurement and row.measurement.time_high_s,
        }
        for name, row in zip(names, rows, strict=True)
    ]
    key = "Points: measured. Bars: predicted."
    key += " Grey: roofline." if any(row.roofline_s for row in rows) else ""
    spec = _spec((*names,), tuple(colours[row.variant] for row in rows) if colours else ())
    return Chart("Time at this size", key, spec, pd.DataFrame(records))
