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
from perfcore.health.evidence import Evidence, all_reasons, from_recording
from perfcore.results.types import Measurement

_BY_BANDWIDTH = ("fusion", "decode")  # these experiments are limited by memory
_SETTLED_ROUNDS = 3
_FAR_BELOW_LIMIT = 0.6  # of the power limit


@dataclass(frozen=True)
class Timing:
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
        unit = "bytes" if experiment in _BY_BANDWIDTH else "flops"
        return group, f"{experiment}, {variant}", unit
    if measurement.load == "sustained":
        return "sustained", f"{variant} matmul, sustained", "flops"
    return {
        "copy": ("bandwidth", "memory, read plus write", "bytes"),
        "launch": ("launch", "smallest kernel", None),
        "eager_launch": ("launch", "smallest kernel, from Python", None),
    }.get(variant, ("compute", f"{variant} matmul", "flops"))


def _measurements(evidence: Evidence) -> list[Measurement]:
    return [*evidence.bursts, *(each.measurement for each in evidence.rounds)]


class Comparison:
    """One device's evidence, with what it can be held against."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.sheet = catalogue.identify(evidence.device)
        self.reference = from_recording(self.sheet.key) if self.sheet else None

    def _timing(self, measured: Measurement) -> Timing:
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
        return Timing(group, name, measured, unit, amount, stated, next(same, None))

    @cached_property
    def timings(self) -> list[Timing]:
        return [self._timing(each) for each in _measurements(self.evidence)]

    def of(self, *groups: str) -> list[Timing]:
        return [timing for timing in self.timings if timing.group in groups]

    def clean(self, *groups: str) -> list[Timing]:
        """Those that were timed with the device to themselves."""
        return [
            timing
            for timing in self.of(*groups)
            if timing.time_s and not timing.measurement.contended
        ]

    def headline(self, group: str) -> Timing | None:
        """The one timing that stands for bandwidth, compute or sustained load."""
        timings = self.clean(group)
        if group == "sustained":
            return middle(timings[-_SETTLED_ROUNDS:])
        if group == "compute":
            usual = registry.find("matmul").resolve({}, self.evidence.device)["dtype"]
            timings = [timing for timing in timings if timing.measurement.variant == usual]
        return next(iter(timings), None)

    @cached_property
    def throttle(self) -> list[str] | None:
        bursts = (each.throttle for each in self.evidence.bursts)
        return all_reasons([*bursts, *(each.throttle for each in self.evidence.rounds)])

    @cached_property
    def power_cap(self) -> str:
        """The one answer behind every sentence about the power cap.

        The card ran at its "default" or at a "lowered" limit, was flagged "early" while drawing far
        less, or has "not_reached" it. Without readings under load it is "unknown".
        """
        drawn = [each.power_share for each in self.evidence.rounds if each.power_share]
        if "power cap" not in (self.throttle or ()):
            read_under_load = any(each.throttle is not None for each in self.evidence.rounds)
            return "not_reached" if read_under_load else "unknown"
        if max(drawn, default=1) < _FAR_BELOW_LIMIT:
            return "early"
        condition = self.evidence.condition
        return "lowered" if condition and condition.power_limit_lowered else "default"

    @property
    def version_changes(self) -> list[str]:
        """How the libraries differ from the recording's."""
        theirs = self.reference.versions if self.reference else {}
        return [
            f"{name} {ours} here and {theirs[name]} there"
            for name, ours in self.evidence.versions.items()
            if name != "driver" and theirs.get(name, ours).split("+")[0] != ours.split("+")[0]
        ]


def middle(timings: Sequence[Timing]) -> Timing | None:
    """The timing with the median time."""
    time_s = statistics.median_high(timing.time_s or 0 for timing in timings) if timings else None
    return next((timing for timing in timings if timing.time_s == time_s), None)
