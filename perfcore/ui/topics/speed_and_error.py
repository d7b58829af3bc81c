"""Each number format as one point: its speed against its error."""

from perfcore.experiments.precision import ERROR
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis, row_tooltip
from perfcore.ui.experiment_view import variant_colours_of
from perfcore.ui.frame.view import View


def show(view: View) -> None:
    marks = []
    for row in view.focus:
        for kind, time_s, error, size in (
            ("ring", row.predicted_s, ERROR.predicted(row), 150),
            ("measured", row.time_s, ERROR.measured(row), 90),
        ):
            if time_s and error:
                place = row.variant, error, row.cost.flops / time_s / 1e12
                tip = row_tooltip(row, f"rounding error {ERROR.shown(error)}")
                marks.append(plots.point(*place, tip, kind, size=size))
                marks.append(plots.point(*place, opacity=0.4))  # joins the two
                if kind == "ring":
                    marks.append(plots.label(*place[1:], row.variant, row.variant))
    key = "Points: measured. " * any(mark["kind"] == "measured" for mark in marks)
    key += "Rings: predicted. Up and to the left is better."
    axes = Axis("Rounding error, relative to fp64", log=True, labels="~e"), Axis("TFLOP/s")
    title, colours = "Speed against rounding", variant_colours_of(view)
    view.chart(plots.curves(title, key, axes, colours, marks, 340, legend=False))
