"""Stacked horizontal bars of time."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import altair as alt
import pandas as pd

from perfcore import units
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import Axis, Chart, Spec

Parts = Mapping[str, str]  # each part's colour, in stacking order
Bar = tuple[str, Sequence[float]]  # its label, and a time for each part

_LONGEST_LABEL = 64
# Many bars reach below the screen.
_LEGEND: Spec = charts.LEGEND.to_dict() | {"orient": "top"}


@lru_cache(maxsize=32)
def _spec(parts: tuple[str, ...], colours: tuple[str, ...], bars: int, axis: str) -> Spec:
    # Labels can repeat, so each row is keyed by its position, which the axis then cuts off.
    y = alt.Y("row:N", title=None).axis(labelExpr="slice(datum.value, 4)", labelLimit=400)
    layer = (
        alt.Chart()
        .mark_bar(height={"band": 0.8})
        .encode(
            Axis(axis, unit="s").encode(alt.X, "time_s"),
            y,
            charts.colour_by("part", parts, colours).legend(**_LEGEND),
            order="order:Q",
            tooltip=["label:N", "part:N", "time:N"],
        )
    )
    return charts.to_spec([layer], height=165 + 22 * bars)


def bar_chart(title: str, key: str, parts: Parts, bars: Sequence[Bar], axis: str = "Time") -> Chart:
    records = [
        {"row": f"{row:04}{units.clipped(label, _LONGEST_LABEL)}", "label": label}
        | {"part": part, "order": order, "time_s": time_s, "time": units.duration(time_s)}
        for row, (label, times_s) in enumerate(bars)
        for order, (part, time_s) in enumerate(zip(parts, times_s, strict=True))
    ]
    spec = _spec(tuple(parts), tuple(parts.values()), len(bars), axis)
    return Chart(title, key, spec, pd.DataFrame(records))
