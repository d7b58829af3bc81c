"""The results that an experiment's takeaway is computed from."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from perfcore.costmodel.terms import unprobed
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import Reading
from perfcore.findings import Finding, listed

NOTABLE_RATIO = 1.1  # a smaller ratio between two times is not called an effect
ASSUMED = "predicted from assumed costs"


class Figures(NamedTuple):
    origin: str  # measured, recorded, predicted or ASSUMED
    values: list[float]

    @property
    def predicted(self) -> bool:
        return self.origin.startswith("predicted")


def effect(row: Result, cause: str, origin: str, detail: str, /, **figures: Any) -> Finding:
    """A takeaway about the row's variant."""
    return Finding(row.variant, cause, origin=origin).with_detail(detail, **figures)


class Results:
    """Those of a page that have a prediction: at the selected point, on the sweep, and `also`."""

    def __init__(
        self,
        focus: Sequence[Result],
        swept: Iterable[Result] = (),
        also: Iterable[Result] = (),
        axis: str = "",
        measured: str = "measured",  # or "recorded"
    ) -> None:
        # The selected cases that the device can run, given memory enough.
        self.cases = {r.variant: r.case for r in focus if r.status in ("ok", "out_of_memory")}
        focus, swept, self.also = (
            [row for row in rows if row.status == "ok" and row.predicted_s]
            for rows in (focus, swept, also)
        )
        self.focus = {row.variant: row for row in focus}
        self.swept = sorted(swept, key=lambda row: row.case.params[axis])
        self.axis, self.measured = axis, measured

    def figures(self, rows: Sequence[Result], reading: Reading | None = None) -> Figures:
        """Times or readings: all measured or else all predicted, so that no ratio mixes the two."""
        taken = [reading.measured(row) if reading else row.time_s for row in rows]
        if None not in taken:
            return Figures(self.measured, [value or 0.0 for value in taken])
        expected = (reading.predicted(row) if reading else row.predicted_s for row in rows)
        from_time = reading is None or reading.of_case is None
        assumed = from_time and any(unprobed(row.priced) for row in rows)
        return Figures(ASSUMED if assumed else "predicted", [value or 0.0 for value in expected])

    def pair(self, first: str, second: str) -> list[Result]:
        """Both variants at the selected point, or nothing."""
        both = {first, second} <= self.focus.keys()
        return [self.focus[first], self.focus[second]] if both else []

    def along(self, variant: str) -> list[Result]:
        return [row for row in self.swept if row.variant == variant]

    def rivals(self) -> list[Result]:
        """At the selected point. One that is not measured does not make the rest predictions."""
        timed = [row for row in self.focus.values() if row.time_s]
        return timed if len(timed) > 1 else list(self.focus.values())

    def ranking(self) -> Finding | None:
        """The fastest variant at the selected point against the slowest."""
        if len(rows := self.rivals()) < 2:
            return None
        origin, times_s = self.figures(rows)
        fastest_s, slowest_s = min(times_s), max(times_s)
        fastest, slowest = (rows[times_s.index(time_s)] for time_s in (fastest_s, slowest_s))
        said = "{subject} takes {fastest_s}, {ratio} as fast as {slowest} at {slowest_s}."
        if slowest_s < NOTABLE_RATIO * fastest_s:
            said = "The variants" if len(rows) == len(self.focus) else "{names}"
            said += " differ little: they take from {fastest_s} to {slowest_s}."
        figures = {"fastest_s": fastest_s, "slowest_s": slowest_s, "ratio": slowest_s / fastest_s}
        names = {"slowest": slowest.variant, "names": listed([row.variant for row in rows])}
        return effect(fastest, "fastest", origin, said, **names, **figures)
