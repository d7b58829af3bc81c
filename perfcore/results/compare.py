"""Two runs, case by case, with each difference judged against its noise."""

import copy
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perfcore.results.export import provenance_of
from perfcore.results.runs import Case, Contents, case_of, params_text
from perfcore.results.types import Measurement, Params, optional_params
from perfcore.tabular import column_name

# Samples taken within a second say nothing of what drifts between runs, so noise is never taken
# to be less than this. docs/method/timing.md gives the reasons.
LEAST_NOISE = {"graph": 0.02, "throttled": 0.05, "eager": 0.10, "host": 0.25}
DEFAULT_THRESHOLD = 0.05

JUDGED = ("slower", "faster", "within_noise")
VERDICTS = ("broken", *JUDGED, "fixed", "contended", "only_in_a", "only_in_b", "untimed")


@dataclass(frozen=True, slots=True)
class Side:
    """One case in one run."""

    shown: Measurement  # the newest of those that count
    time_s: float | None = None
    spread: float = 0.0  # how far off its own samples and repeats say that it may be, as a share
    least_noise: float = 0.0
    repeats: int = 0
    throttled: bool = False
    kernels: Sequence[str] | None = None

    @property
    def flaws(self) -> list[str]:
        shown = self.shown
        failure = ": ".join(filter(None, (shown.status.replace("_", " "), shown.reason)))
        flaws = {failure: not shown.ok, "contended": shown.contended, "throttled": self.throttled}
        return [flaw for flaw, present in flaws.items() if present]


def _least_noise(measurement: Measurement) -> float:
    least = LEAST_NOISE.get(measurement.timing or "", LEAST_NOISE["graph"])
    hot = measurement.throttle or measurement.load == "sustained"
    return max(least, LEAST_NOISE["throttled"]) if hot else least


def _sample_spread(m: Measurement) -> float:
    """The quartiles' distance at nine samples, about three standard errors of their median."""
    if not (m.time_s and m.time_low_s and m.time_high_s):
        return 0.0
    return abs(m.time_high_s - m.time_low_s) / m.time_s * 3 / math.sqrt(m.samples or 9)


def _side(repeats: Sequence[Measurement], run: Contents) -> Side:
    """A failure or a contended timing counts only where there is nothing better.

    A wrong result is never excused by a right one.
    """
    wrong = [m for m in repeats if m.status == "wrong_result"]
    timed = [m for m in repeats if m.ok and m.time_s]
    if wrong or not timed:
        return Side((wrong or repeats)[-1])
    timed = [m for m in timed if not m.contended] or timed
    times_s = [m.time_s for m in timed if m.time_s]
    time_s, spread = statistics.median(times_s), statistics.median(map(_sample_spread, timed))
    if len(times_s) > 1:
        low_s, _, high_s = statistics.quantiles(times_s, n=4, method="inclusive")
        spread = max(spread, (high_s - low_s) / time_s)
    least, throttled = max(map(_least_noise, timed)), any(m.throttle for m in timed)
    profile = run.profile(timed[-1])
    kernels = profile.kernels if profile else None
    return Side(timed[-1], time_s, spread, least, len(timed), throttled, kernels)


def _parameters(run: Contents) -> set[tuple[str, str]]:
    """Those that every case must have, each with its experiment."""
    spelled = {(each.experiment, name) for each in run.measurements for name in each.params}
    named = {(experiment.lower(), column_name(name)) for experiment, name in spelled}
    return {
        (experiment, name) for experiment, name in named if name not in optional_params(experiment)
    }


def _added_columns(a: Contents, b: Contents) -> set[tuple[str, str]]:
    """What only a table has as a parameter was added to it by hand, such as a column of notes.

    A column that was only renamed is not such a one: the other run then has one of its own.
    """
    added = set()
    for table, other in ((a, b), (b, a)):
        if table.from_table:
            own, others = _parameters(table), _parameters(other)
            shared = {name for name, _ in others} - {name for name, _ in others - own}
            added |= {(name, column) for name, column in own - others if name in shared}
    return added


def _without(measurement: Measurement, ignored: set[tuple[str, str]]) -> Measurement:
    name = measurement.experiment.lower()
    params = {k: v for k, v in measurement.params.items() if (name, column_name(k)) not in ignored}
    return replace(measurement, params=params)


def _sides(
    run: Contents, experiments: Collection[str] | None, ignored: set[tuple[str, str]]
) -> dict[Case, Side]:
    repeats = defaultdict(list)
    for each in run.measurements:
        if experiments is None or each.experiment.lower() in experiments:
            kept = _without(each, ignored) if ignored else each
            repeats[case_of(kept)].append(kept)
    return {case: _side(found, run) for case, found in repeats.items()}


@dataclass(frozen=True, slots=True)
class Pair:
    case: Case
    a: Side | None
    b: Side | None
    verdict: str
    change: float | None = None  # B's time over A's, less one
    noise: float | None = None  # the slower may take this share longer by chance

    @property
    def sides(self) -> dict[str, Side]:
        return {name: side for name, side in (("A", self.a), ("B", self.b)) if side}

    @property
    def params(self) -> dict[str, Any]:
        side = self.a or self.b
        assert side
        return side.shown.params

    @property
    def where(self) -> str:
        return self.settings_text(self.params)

    def settings_text(self, params: Params) -> str:
        return (params_text(params) + " sustained" * (self.case.load == "sustained")).strip()

    @property
    def note(self) -> str:
        which = defaultdict(list)
        for name, side in self.sides.items():
            for flaw in side.flaws:
                which[flaw].append(name)
        notes = [f"{' and '.join(names)} {flaw}" for flaw, names in which.items()]
        if self.a and self.b and self.change is not None:
            if self.a.shown.timing != self.b.shown.timing:
                notes.append(f"{self.a.shown.timing} against {self.b.shown.timing} timing")
            if self.a.kernels and self.b.kernels and self.a.kernels != self.b.kernels:
                notes.append("other kernels ran")
        return "; ".join(notes)

    @property
    def change_noise(self) -> float | None:
        """As a change in this pair's direction: 1.25 times as fast is 20% less time."""
        faster = self.noise is not None and (self.change or 0) < 0
        return self.noise / (1 + self.noise) if self.noise and faster else self.noise

    def record(self) -> dict[str, Any]:
        def both(name: str, value: Any) -> dict[str, Any]:
            sides = (("a", self.a), ("b", self.b))
            return {f"{letter}_{name}": side and value(side) for letter, side in sides}

        return {
            "experiment": self.case.experiment,
            "variant": self.case.variant,
            "params": self.params,
            "load": self.case.load,
            "verdict": self.verdict,
            "change": self.change,
            "noise": self.noise,
            "change_noise": self.change_noise,
            **both("time_s", lambda side: side.time_s),
            **both("status", lambda side: side.shown.status),
            **both("repeats", lambda side: side.repeats),
            **both("peak_memory_bytes", lambda side: side.shown.peak_memory_bytes),
            "note": self.note or None,
        }


def _pair(case: Case, a: Side | None, b: Side | None, least_noise: float | None) -> Pair:
    if a is None or b is None:
        return Pair(case, a, b, "only_in_a" if a else "only_in_b")
    if not (a.time_s and b.time_s):
        return Pair(case, a, b, "broken" if a.time_s else "fixed" if b.time_s else "untimed")
    ratio = b.time_s / a.time_s
    if a.shown.contended or b.shown.contended:
        return Pair(case, a, b, "contended", ratio - 1)
    least = max(a.least_noise, b.least_noise) if least_noise is None else least_noise
    noise = max(least, math.hypot(a.spread, b.spread))
    verdict = "slower" if ratio > 1 + noise else "faster" if 1 / ratio > 1 + noise else None
    return Pair(case, a, b, verdict or "within_noise", ratio - 1, noise)


def mean_change(pairs: Sequence[Pair]) -> float | None:
    """Geometric, over the cases that could be judged."""
    ratios = [1 + (pair.change or 0) for pair in pairs if pair.verdict in JUDGED]
    return statistics.geometric_mean(max(r, 1e-18) for r in ratios) - 1 if ratios else None


class Comparison:
    """B against the baseline A. `least_noise` replaces the usual allowances."""

    def __init__(
        self,
        a: Contents,
        b: Contents,
        threshold: float = DEFAULT_THRESHOLD,
        least_noise: float | None = None,
        experiments: Collection[str] | None = None,
    ) -> None:
        self.a, self.b, self.threshold, self.least_noise = a, b, threshold, least_noise
        self.ignored = _added_columns(a, b)
        before, after = (_sides(run, experiments, self.ignored) for run in (a, b))
        self.pairs = [_pair(c, before.get(c), after.get(c), least_noise) for c in before | after]
        self.counts = Counter(pair.verdict for pair in self.pairs)
        self.judged = sum(self.counts[verdict] for verdict in JUDGED)

    def at_threshold(self, threshold: float) -> "Comparison":
        """The verdicts do not depend on it, so they are shared."""
        other = copy.copy(self)
        other.threshold = threshold
        vars(other).pop("regressions", None)
        return other

    def is_regression(self, pair: Pair) -> bool:
        slower = pair.verdict == "slower" and round(pair.change or 0, 12) > self.threshold
        return slower or pair.verdict == "broken"

    @cached_property
    def regressions(self) -> list[Pair]:
        """The worst first."""
        return sorted(filter(self.is_regression, self.pairs), key=lambda p: -(p.change or math.inf))

    @cached_property
    def by_experiment(self) -> dict[str, list[Pair]]:
        groups = defaultdict(list)
        for pair in self.pairs:
            groups[pair.case.experiment].append(pair)
        return dict(groups)

    def outcome(self, *, strict: bool = False) -> str:
        """If `strict`, every case of A must have been judged."""
        if self.regressions:
            return "regressed"
        gaps = strict and (self.counts["only_in_a"] or self.counts["contended"])
        return "inconclusive" if gaps or not self.judged else "passed"

    def records(self, pairs: Sequence[Pair] | None = None) -> list[dict[str, Any]]:
        chosen = self.pairs if pairs is None else pairs
        return [pair.record() | {"regression": self.is_regression(pair)} for pair in chosen]

    def provenance(self) -> dict[str, Any]:
        a, b = self.a.run, self.b.run
        settings: dict[str, Any] = {"a": a.title, "b": b.title, "threshold": self.threshold}
        if self.least_noise is not None:
            settings["noise"] = self.least_noise
        versions = {f"a.{name}": version for name, version in a.versions.items()}
        versions |= {f"b.{name}": version for name, version in b.versions.items()}
        device = {"name": f"{b.device_name} against {a.device_name}"}
        about = provenance_of(f"{b.kind} against {a.kind}", device, versions, settings)
        return about | {"a": a.record(), "b": b.record()}
