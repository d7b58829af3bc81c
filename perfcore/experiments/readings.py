"""Figures besides time, such as a bandwidth or a numerical error."""

from collections.abc import Callable
from dataclasses import dataclass

from perfcore import units
from perfcore.experiments.cases import Case, Result


@dataclass(frozen=True)
class Reading:
    """It has a prediction and a measurement. Either may follow from the time."""

    name: str  # in exports
    title: str
    axis: str
    shown: Callable[[float], str]
    of_time: Callable[[Result, float], float] | None = None
    of_case: Callable[[Case], float] | None = None  # its prediction, where time says nothing
    taken: Callable[[Result], float | None] | None = None  # its measurement, likewise
    log_format: str | None = None  # a d3 format for the labels, if the axis is logarithmic
    noun: str = ""  # before the figure, under a headline
    scale: float = 1.0  # from its base unit to the axis's

    def predicted(self, row: Result) -> float | None:
        if row.predicted_s is None:
            return None
        if self.of_case:
            return self.of_case(row.case)
        return self.of_time(row, row.predicted_s) if self.of_time else None

    def measured(self, row: Result) -> float | None:
        if row.measurement is None or row.time_s is None:
            return None
        if self.taken:
            return self.taken(row)
        return self.of_time(row, row.time_s) if self.of_time else None


def detail(name: str) -> Callable[[Result], float | None]:
    """For `Reading.taken`: a figure that the workload or the meter left with the measurement."""
    return lambda row: row.measurement.details.get(name) if row.measurement else None


def bandwidth_reading(name: str, title: str, size_bytes: Callable[[Result], float]) -> Reading:
    def of_time(row: Result, time_s: float) -> float:
        return size_bytes(row) / time_s

    return Reading(f"{name}_bytes_per_s", title, "GB/s", units.bandwidth, of_time, scale=1e-9)
