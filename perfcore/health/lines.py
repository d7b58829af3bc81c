"""Each timing beside the datasheet and the same point on a recorded card."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from perfcore import units
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import catalogue
from perfcore.health import plan
from perfcore.health.evidence import Evidence, from_recording
from perfcore.results.types import Measurement

_BY_BANDWIDTH = ("fusion", "decode")  # these experiments are limited by memory
_SETTLED_ROUNDS = 3


@dataclass(frozen=True)
class Line:
    group: str  # bandwidth, compute, launch, library, ours or sustained
    name: str
    measurement: Measurement
    unit: str | None  # what its rates count per second: "bytes" or "flops"; None for a launch
    amount: float  # of those, in one call
    datasheet_per_s: float | None
    recorded_s: float | None

    @property
    def time_s(self) -> float | None:
        return self.measurement.time_s

    @property
    def rate_per_s(self) -> float | None:
        return self.amount / self.time_s if self.time_s and self.unit else None

    @property
    def datasheet_share(self) -> float | None:
        rate, stated = self.rate_per_s, self.datasheet_per_s
        return rate / stated if rate and stated else None

    @property
    def recorded_share(self) -> float | None:
        """Its speed over the recorded card's."""
        return self.recorded_s / self.time_s if self.recorded_s and self.time_s else None

    def rate_text(self, per_s: float | None) -> str:
        return units.bandwidth(per_s) if self.unit == "bytes" else units.rate(per_s)

    def speed(self, time_s: float | None) -> str:
        """A time of this point, as its rate where it has one."""
        if self.unit is None:
            return units.duration(time_s)
        return self.rate_text(time_s and self.amount / time_s)


def _kind(measurement: Measurement) -> tuple[str, str, str | None]:
    """Its group, name and unit."""
    experiment, variant = measurement.experiment, measurement.variant
    if experiment != "ceilings":
        group = "ours" if variant in plan.OUR_VARIANTS else "library"
        return (
            group,
            f"{experiment}, {variant}",
            "bytes" if experiment in _BY_BANDWIDTH else "flops",
        )
    if measurement.load == "sustained":
        return "sustained", f"{variant} matmul, sustained", "flops"
    return {
        "copy": ("bandwidth", "memory, read plus write", "bytes"),
        "launch": ("launch", "smallest kernel", None),
        "eager_launch": ("launch", "smallest kernel, from Python", None),
    }.get(variant, ("compute", f"{variant} matmul", "flops"))


def _measurements(evidence: Evidence) -> list[Measurement]:
    return [*evidence.bursts, *(each.measurement for each in evidence.rounds)]


class Compared:
    """One device's evidence, with what it can be held against."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.sheet = catalogue.identify(evidence.device)
        self.reference = from_recording(self.sheet.key) if self.sheet else None

    def _line(self, measured: Measurement) -> Line:
        group, name, unit = _kind(measured)
        case = Case(measured.params, measured.variant, self.evidence.device)
        cost = registry.find(measured.experiment).cost(case)
        stated = None
        if self.sheet and unit:
            peak = self.sheet.peak_flops_per_s.get(cost.unit)
            stated = self.sheet.bandwidth_bytes_per_s if unit == "bytes" else peak
        same = (
            other.time_s
            for other in (_measurements(self.reference) if self.reference else ())
            if (other.experiment, other.key) == (measured.experiment, measured.key)
        )
        amount = cost.traffic_bytes if unit == "bytes" else cost.flops
        return Line(group, name, measured, unit, amount, stated, next(same, None))

    @cached_property
    def lines(self) -> list[Line]:
        return [self._line(each) for each in _measurements(self.evidence)]

    def of(self, *groups: str) -> list[Line]:
        return [line for line in self.lines if line.group in groups]

    def clean(self, *groups: str) -> list[Line]:
        """Those that were timed with the device to themselves."""
        return [line for line in self.of(*groups) if line.time_s and not line.measurement.contended]

    def headline(self, group: str) -> Line | None:
        """The one timing that stands for bandwidth, compute or sustained load."""
        lines = self.clean(group)
        if group == "sustained":
            return middle(lines[-_SETTLED_ROUNDS:])
        if group == "compute":
            usual = registry.find("matmul").resolve({}, self.evidence.device)["dtype"]
            lines = [line for line in lines if line.measurement.variant == usual]
        return next(iter(lines), None)

    @property
    def version_changes(self) -> list[str]:
        """How the libraries differ from the recording's."""
        theirs = self.reference.versions if self.reference else {}
        return [
            f"{name} {ours} here and {theirs[name]} there"
            for name, ours in self.evidence.versions.items()
            if name != "driver" and theirs.get(name, ours).split("+")[0] != ours.split("+")[0]
        ]


def middle(lines: Sequence[Line]) -> Line | None:
    """The line with the median time."""
    time_s = statistics.median_high(line.time_s or 0 for line in lines) if lines else None
    return next((line for line in lines if line.time_s == time_s), None)
