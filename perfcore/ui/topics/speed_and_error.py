"""Each number format as one point: its speed against its error."""

from collections.abc import Mapping
from functools import lru_cache

import altair as alt
import pandas as pd

from perfcore.experiments.precision import ERROR
from perfcore.experiments.topic import Seen
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import Axis, Chart, Spec, marks
from perfcore.ui.frame.view import View


@lru_cache(maxsize=16)
def _spec(variants: tuple[str, ...], colours: tuple[str, ...]) -> Spec:
    x = Axis("Error relative to fp64", log=True, labels="~e").encode(alt.X, "x")
    y = Axis("TFLOP/s").encode(alt.Y, "y")
    colour = charts.colour_by("variant", variants, colours).legend(None)
    tooltip = charts.ROW_TOOLTIP
    return charts.to_spec(
        [
            alt.Chart().mark_line(opacity=0.4).encode(x, y, colour),
            marks("predicted")
            .mark_point(size=150, opacity=1)
            .encode(x, y, colour, tooltip=tooltip),
            marks("measured").mark_circle(size=90, opacity=1).encode(x, y, colour, tooltip=tooltip),
            marks("predicted")
            .mark_text(dx=12, align="left", fontSize=13)
            .encode(x, y, colour, text="variant:N"),
        ],
        height=340,
    )


def show(view: View, seen: Seen, colours: Mapping[str, str]) -> None:
    records = [
        charts.row_tooltip(row, ERROR.shown(error))
        | {"kind": kind, "x": error, "y": row.cost.flops / time_s / 1e12}
        for row in seen.focus.values()
        for kind, time_s, error in (
            ("predicted", row.predicted_s, ERROR.predicted(row)),
            ("measured", row.time_s, ERROR.measured(row)),
        )
        if time_s and error
    ]
    if records:
        taken = any(record["kind"] == "measured" for record in records)
        key = "Points: measured. " * taken + "Rings: predicted. Up and to the left is better."
        spec = _spec((*seen.focus,), tuple(colours[name] for name in seen.focus))
        view.chart(Chart("Speed against error", key, spec, pd.DataFrame(records)))
