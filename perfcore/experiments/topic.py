"""What a page needs of an experiment besides its declaration: axes, and the effect in words."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from perfcore.analysis.rows import Row
from perfcore.costmodel.terms import unprobed
from perfcore.experiments.readings import Reading
from perfcore.experiments.spec import Experiment
from perfcore.experiments.sweeps import Sweep, declared_sweep
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

VISIBLE = 1.1  # a smaller ratio between two times is not called an effect


class Figures(NamedTuple):
    lead: str  # Measured, Recorded or Predicted
    values: list[float]

    @property
    def taken(self) -> bool:
        return not self.lead.startswith("Predicted")


@dataclass(frozen=True)
class Seen:
    """A page's rows that have a time."""

    focus: Mapping[str, Row]  # by variant, at the selected point
    swept: Sequence[Row]
    others: Sequence[Row]  # at the topic's `also` points
    axis: str
    measured: str  # or "recorded"

    @classmethod
    def of(
        cls,
        focus: Sequence[Row],
        swept: Sequence[Row],
        others: Sequence[Row],
        axis: str,
        measured: str = "measured",
    ) -> Self:
        focus, swept, others = (
            [row for row in rows if row.status == "ok" and row.prediction]
            for rows in (focus, swept, others)
        )
        swept = sorted(swept, key=lambda row: row.case.params[axis])
        return cls({row.variant: row for row in focus}, swept, others, axis, measured)

    def figures(self, rows: Sequence[Row], reading: Reading | None = None) -> Figures:
        """Times or readings: all measured or else all predicted, so that no ratio mixes the two."""
        taken = [reading.measured(row) if reading else row.time_s for row in rows]
        if None not in taken:
            return Figures(self.measured.capitalize(), [value or 0.0 for value in taken])
        expected = (reading.predicted(row) if reading else row.predicted_s for row in rows)
        from_time = reading is None or reading.of_case is None
        assumed = from_time and any(unprobed(row.priced) for row in rows)
        lead = "Predicted from assumed costs" if assumed else "Predicted"
        return Figures(lead, [value or 0.0 for value in expected])

    def pair(self, first: str, second: str) -> list[Row]:
        """Both variants at the selected point, or nothing."""
        both = {first, second} <= self.focus.keys()
        return [self.focus[first], self.focus[second]] if both else []

    def along(self, variant: str) -> list[Row]:
        return [row for row in self.swept if row.variant == variant]


@dataclass(frozen=True)
class Topic:
    experiment: Experiment
    label: str
    question: str
    # The axes on offer, the usual one first, each with its values on a GPU and on a CPU.
    axes: Mapping[str, tuple[Sequence[int], Sequence[int]]]
    takeaway: Callable[[Seen], str] = lambda seen: ""
    note: Callable[[Row], str] | None = None  # under a variant's headline figure
    also: Callable[[Point], Sequence[Point]] = lambda selected: ()
    needs_gpu: bool = False
    # Values that its slider stops at, where powers of two around the default do not suit.
    stops: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def sweep(self, focus: Params, axis: str, device: Device) -> Sweep:
        if values := self.axes[axis][0 if device.is_gpu else 1]:
            return Sweep(focus, (axis,), (*values,))
        return declared_sweep(self.experiment, focus, axis, device)

    def opening_points(self, device: Device, axis: str = "", **given: object) -> list[Point]:
        """What its page measures: the selected point, `also` and the sweep."""
        experiment = self.experiment
        focus = experiment.resolve(given, device)
        selected = Point(experiment.name, focus, experiment.choose_variants())
        sweep = self.sweep(focus, axis or next(iter(self.axes)), device)
        along = (replace(selected, params=sweep.at(value)) for value in sweep.positions())
        return [selected, *self.also(selected), *(each for each in along if each != selected)]


def plain_topic(experiment: Experiment) -> Topic:
    """For any experiment: each of its numbers is an axis."""
    names = [
        param.name for param in experiment.params if param.is_number and param.low < param.high
    ]
    return Topic(experiment, experiment.name, experiment.summary, dict.fromkeys(names, ((), ())))


def joined(*sentences: str) -> str:
    """Sentences that begin with a lead and a colon, without saying a lead twice in a row."""
    parts, last = [], ""
    for sentence in filter(None, sentences):
        lead, _, rest = sentence.partition(": ")
        parts.append(rest[0].upper() + rest[1:] if lead == last else sentence)
        last = lead
    return " ".join(parts)


def moved(point: Point, **changes: object) -> Point:
    return replace(point, params=point.params | changes)
