"""Bars of time: variants side by side at one point."""

from collections.abc import Mapping, Sequence

from perfcore.analysis.rows import Row
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis, Chart, row_tooltip, variant_colours


def bar_chart(
    rows: Sequence[Row], names: Sequence[str] = (), colours: Mapping[str, str] | None = None
) -> Chart:
    """`names` take the place of the variants', for rows that all have a time."""
    rows = [row for row in rows if row.status != "unsupported"]
    marks = []
    for name, row in zip(names or [row.variant for row in rows], rows, strict=True):
        tip = row_tooltip(row, "the selected point") | {"variant": name}
        if row.predicted_s:
            marks.append(plots.span(row.variant, name, 0, row.predicted_s, tip, opacity=0.3))
        if row.roofline_s:
            marks.append(plots.bound(name, row.roofline_s))
        if row.measurement and row.time_s:
            marks.append(plots.point(row.variant, row.time_s, name, tip, "measured", size=110))
            if (low_s := row.measurement.time_low_s) is not None:
                high_s = row.measurement.time_high_s
                marks.append(plots.point(row.variant, low_s, name, kind="spread", x2=high_s))
    key = "Points: measured. " * any(row.time_s for row in rows) + "Bars: predicted."
    key += " Grey: roofline." if any(row.roofline_s for row in rows) else ""
    colours = colours or variant_colours([row.variant for row in rows])
    axis = Axis("Time per call", unit="s")
    return plots.bars("Time at this size", key, axis, colours, marks, 40, legend=False)
