"""A lesson's charts, for its page and for the lab report."""

from dataclasses import replace

from perfcore.lessons.lesson import Guess
from perfcore.lessons.outcome import Outcome
from perfcore.ui.charts import plots
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.charts.style import BLUE, GOLD, GREY, Axis, Chart
from perfcore.ui.charts.sweep import MEMORY, sweep_chart
from perfcore.ui.experiment_view import sweep_axis

_AXES = {"time": Axis("Time", unit="s"), "ratio": Axis("Factor"), "share": Axis("", labels="~%")}
_WIDE_RATIO = 30  # between the largest value and the smallest, from which the axis is logarithmic


def _guess_chart(outcome: Outcome, guess: float) -> Chart:
    number = outcome.lesson.number
    assert number
    roofline, predicted, measured = outcome.answers
    marks: list[plots.Mark] = []
    values: list[float] = []
    for name, value, series, kind in (
        ("your guess", guess, "guess", "ring"),
        (roofline.origin, roofline.value, "roofline", "tick"),
        (predicted.origin, predicted.value, "answer", "ring"),
        (measured.origin, measured.value, "answer", "measured"),
    ):
        ends = [] if value is None else value if isinstance(value, list) else [value]
        shown = outcome.shown(value)
        marks += [plots.point(series, x, name, f"{name}: {shown}", kind, size=110) for x in ends]
        if ends[1:]:
            marks.append(plots.point(series, ends[0], name, kind="spread", x2=ends[1]))
        values += ends
    marks.append(plots.limit("guess", guess))
    axis = _AXES.get(number.unit) or Axis(f"{outcome.fill(number.noun)}s".capitalize())
    if max(values) > _WIDE_RATIO * min(values):
        axis = replace(axis, log=True, labels="~p" if number.unit == "share" else ",~g")
    colours = {"guess": GOLD, "roofline": GREY, "answer": BLUE}
    return plots.bars("Your guess and the answer", "", axis, colours, marks, 34, legend=False)


def _evidence(outcome: Outcome) -> Chart:
    if sweep := outcome.sweep:
        axis = sweep_axis(outcome.lesson.declaration, sweep)
        return sweep_chart(outcome.swept, sweep, axis, MEMORY, height=330)
    named = [
        pair
        for pair in zip(outcome.rows, outcome.labels, strict=True)
        if pair[0].status != "unsupported"
    ]
    chart = bar_chart([row for row, _ in named], [name for _, name in named])
    return replace(chart, title="The time of each call")


def charts(outcome: Outcome, guess: Guess) -> list[Chart]:
    if isinstance(guess, str):
        return [_evidence(outcome)]
    return [_guess_chart(outcome, guess), _evidence(outcome)]
