"""A result row: one case's roofline, prediction and measurement side by side."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from perfcore import units
from perfcore.analysis import term_probes
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import Prediction, predict
from perfcore.costmodel.roofline import roofline_s
from perfcore.costmodel.terms import Priced, total
from perfcore.experiments.spec import Case, Experiment, no_terms
from perfcore.results.counters import Counters, totals
from perfcore.results.types import (
    COUNTERS,
    SMS_PARAM,
    Measurement,
    Point,
    Profile,
    ResultKey,
    optional_params,
    result_key,
)

LONGEST_CALL_S = {"cuda": 10.0, "cpu": 2.0}
_OWN_FIELDS = ("experiment", "variant", "params", "status", "reason")
_MEASURED_FIELDS = [field.name for field in fields(Measurement) if field.name not in _OWN_FIELDS]


@dataclass
class Row:
    experiment: Experiment
    case: Case
    load: str
    cost: Cost
    card: Card
    measured_as: str = "live"  # or recorded: what a measurement of it is
    status: str = "ok"
    reason: str | None = None
    roofline_s: float | None = None
    prediction: Prediction | None = None
    measurement: Measurement | None = None
    profile: Profile | None = None
    counted: Profile | None = None  # by Nsight Compute
    measurable: bool = False
    priced: tuple[Priced, ...] = ()  # the experiment's own terms, where it has some

    @property
    def source(self) -> str:
        """Live or recorded only where it was really run, and otherwise predicted."""
        return self.measured_as if self.measurement else "predicted"

    @property
    def modelled(self) -> bool:
        """Whether its kernels' own timing models predict it, with a 90% range and a waterfall."""
        return self.card.modelled and not self.by_terms

    @property
    def by_terms(self) -> bool:
        """Whether its own terms make the whole prediction."""
        return bool(self.priced) and not self.experiment.python_terms

    @property
    def probes(self) -> list[Point]:
        """What must be measured to price its terms."""
        found = term_probes.probe_params(self.experiment, self.case) if self.priced else []
        return [Point(self.experiment.name, each, (self.variant,), self.load) for each in found]

    @property
    def is_probe(self) -> bool:
        return any(probe.params == self.case.params for probe in self.probes)

    @property
    def capped(self) -> bool:
        """Whether the power limit is taken to hold its matmuls back."""
        sustained = self.load == "sustained" or self.experiment.outlasts_burst
        return sustained and self.experiment.variant(self.variant).reaches_cap

    @property
    def eager(self) -> bool:
        """Whether Python's launches count."""
        return self.case.device.is_gpu and self.experiment.variant(self.variant).timing != "graph"

    @property
    def python_s(self) -> float:
        """What Python is charged for each launch."""
        if not self.eager:
            return 0.0
        if self.priced and self.modelled:
            return total(self.priced).time_s / self.cost.launches
        return self.card.python_s(self.experiment.variant(self.variant).python_ratio(self.case))

    @property
    def plain(self) -> Prediction | None:
        """What the ceilings and launch cost alone predict."""
        card = self.card.at_ceilings
        return predict(self.cost.kernels, card, python_s=card.python_s() if self.eager else 0.0)

    def timed(self) -> Prediction | None:
        """What the call would take, whether or not it fits."""
        if self.by_terms:
            return total(self.priced)
        return predict(self.cost.kernels, self.card, python_s=self.python_s, sustained=self.capped)

    @property
    def key(self) -> ResultKey:
        return result_key(self.variant, self.case.params, self.load)

    @property
    def variant(self) -> str:
        return self.case.variant

    @property
    def fits(self) -> bool:
        """Whether the case is predicted to fit in the device's memory."""
        return self.cost.footprint_bytes <= self.case.device.capacity_bytes

    @property
    def time_s(self) -> float | None:
        return self.measurement.time_s if self.measurement else None

    @property
    def contended(self) -> bool:
        return bool(self.measurement and self.measurement.contended)

    @property
    def predicted_s(self) -> float | None:
        return self.prediction.time_s if self.prediction else None

    @property
    def predicted_memory_bytes(self) -> int | None:
        return (
            None if self.status == "unsupported" and not self.prediction else self.cost.memory_bytes
        )

    @property
    def peak_memory_bytes(self) -> int | None:
        return self.measurement.peak_memory_bytes if self.measurement else None

    @property
    def error(self) -> float | None:
        """|predicted − measured| / measured."""
        if self.time_s is None or self.predicted_s is None:
            return None
        return abs(self.predicted_s - self.time_s) / self.time_s

    @property
    def launches(self) -> int | None:
        """Counted by the profiler, not taken from the model."""
        return len(self.profile.kernels) if self.profile and self.profile.ok else None

    @property
    def counted_kernels(self) -> list[dict[str, Any]]:
        return (self.counted.counters or []) if self.counted else []

    @property
    def counters(self) -> Counters | None:
        return totals(self.counted_kernels) if self.counted_kernels else None

    @property
    def needs_timing(self) -> bool:
        """Failed and contended results are never reused, nor an unexpected lack of memory."""
        known = self.measurement
        settled = known and (
            (known.status in ("ok", "unsupported") and not known.contended)
            or (known.status == "out_of_memory" and not self.fits)
        )
        return self.measurable and not settled

    @property
    def needs_profile(self) -> bool:
        return bool(self.experiment.profile and self.time_s and self.launches is None)

    def attach(
        self, measurements: Mapping[ResultKey, Measurement], profiles: Mapping[ResultKey, Profile]
    ) -> None:
        """Take this row's results from those of its experiment, where they exist."""
        self.measurement = measurements.get(self.key)
        self.profile = profiles.get(result_key(self.variant, self.case.params))
        self.counted = profiles.get(result_key(self.variant, self.case.params, COUNTERS))
        if self.measurement:
            self.status, self.reason = self.measurement.status, self.measurement.reason

    def readings(self) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        if self.experiment.kernel_time:
            kernels = self.experiment.kernel_time(self)
            for name in ("time_s", "low_s", "high_s"):
                found[f"predicted_kernel_{name}"] = getattr(kernels, name, None)
        for reading in self.experiment.readings:
            if reading.of_time or reading.of_case:
                found[f"predicted_{reading.name}"] = reading.predicted(self)
            found[reading.name] = reading.measured(self)
        return found

    def record(self) -> dict[str, Any]:
        """The row as a table's line: parameters spread into columns, nothing nested."""
        nested = ("params", "details", "kernels", "grids")
        flat = {name: value for name, value in self._fields().items() if name not in nested}
        if read := self.counters:
            flat |= {f"counted_{name}": value for name, value in read._asdict().items()}
        if self.counted:
            flat["counters_failure"] = self.counted.reason
        return {
            "experiment": self.experiment.name,
            "variant": self.variant,
            **self.case.params,
            **flat,
        }

    def to_json(self) -> dict[str, Any]:
        """The row as the command line and run files give it."""
        row = self._fields()
        if self.priced:
            row["terms"] = [
                {"name": term.name, "amount": term.amount, "unit": term.unit}
                | {"each_s": each_s, "origin": origin}
                for term, each_s, origin in self.priced
            ]
            row["is_probe"] = self.is_probe
        if self.counted:
            read = self.counters
            row["counters"] = read and read._asdict() | {"kernels": self.counted_kernels}
            row["counters_failure"] = self.counted.reason
        if self.profile and self.profile.blocks:
            row["blocks"] = self.profile.blocks
        if self.profile and self.profile.trace:
            row |= {
                "key_averages": self.profile.key_averages,
                "trace": json.loads(self.profile.trace),
            }
        return row

    def _fields(self) -> dict[str, Any]:
        prediction, profile = self.prediction, self.profile
        return {
            "variant": self.variant,
            "params": self.case.params,
            "status": self.status,
            "reason": self.reason,
            "flops": round(self.cost.flops),
            "traffic_bytes": self.cost.traffic_bytes,
            "roofline_s": self.roofline_s,
            "predicted_s": self.predicted_s,
            "predicted_low_s": prediction.low_s if prediction else None,
            "predicted_high_s": prediction.high_s if prediction else None,
            "predicted_basis": prediction.basis if prediction else None,
            "predicted_memory_bytes": self.predicted_memory_bytes,
            "error": self.error,
            **{name: getattr(self.measurement, name, None) for name in _MEASURED_FIELDS},
            "launches": self.launches,
            "kernels": profile.kernels if profile and profile.ok else None,
            "grids": profile.grids if profile and profile.ok else None,
            "profile_failure": profile.reason if profile else None,
            **self.readings(),
        }


def with_same_params(rows: Sequence[Row]) -> Sequence[Row]:
    """For a table or a chart: what one row names, such as its SMs, so do those that left it out."""
    named = {(row.experiment.name, name) for row in rows for name in row.case.params}

    def naming(row: Row) -> Row:
        experiment, own = row.experiment, row.case.params
        unset = {
            name: row.card.sm_count if name == SMS_PARAM else experiment.param(name).default
            for name in sorted(optional_params(experiment.name) - own.keys())
            if (experiment.name, name) in named
        }
        return replace(row, case=row.case._replace(params=own | unset)) if unset else row

    return [naming(row) for row in rows]


def predicted_row(
    experiment: Experiment,
    case: Case,
    load: str,
    card: Card,
    *,
    measured_as: str,
    probes: Mapping[ResultKey, Measurement],
    live: bool,
) -> Row:
    """The analytic part of a row. If `live`, also whether the case may be sent to a worker.

    `probes` are results of the experiment, from which its own terms are priced.
    """
    card = card.with_sms(experiment.sm_count(case))
    row = Row(experiment, case, load, experiment.cost(case), card, measured_as)
    cost, device, sheet = row.cost, case.device, card.sheet
    if experiment.on_roofline and sheet and (peak := sheet.peak_flops_per_s.get(cost.unit)):
        row.roofline_s = roofline_s(
            cost.flops, cost.traffic_bytes, peak, sheet.bandwidth_bytes_per_s
        )
    if reason := experiment.why_unsupported(case):
        row.status, row.reason = "unsupported", reason
        return row
    if not row.fits:
        row.status = "out_of_memory"
        row.reason = (
            f"predicted to need {units.size(cost.footprint_bytes)} with its inputs, "
            f"and {units.size(device.capacity_bytes)} can be used"
        )
        row.measurable = live and device.is_gpu  # a GPU refuses safely, which tests the prediction
        return row
    if card.ceilings and experiment.terms is not no_terms:
        origin = "measured" if measured_as == "live" else measured_as
        row.priced = term_probes.price(experiment, case, load, card, probes, origin)
    row.prediction = timed = row.timed()
    if row.modelled and timed and row.roofline_s and timed.low_s < row.roofline_s < timed.time_s:
        row.prediction = replace(timed, low_s=row.roofline_s)
    limit_s = LONGEST_CALL_S[device.kind]
    if live and (row.predicted_s or 0) > limit_s:
        row.status = "unsupported"
        row.reason = (
            f"one call would take about {units.duration(row.predicted_s)}, and the limit on this "
            f"device is {units.duration(limit_s)}"
        )
    if live and (reason := experiment.cannot_run(case)):
        row.status, row.reason = "unsupported", reason
    row.measurable = live and row.status == "ok"
    return row
