"""What a comparison found, for the page and the shell alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from perfcore import units
from perfcore.findings import Finding
from perfcore.results.compare import Comparison, Pair, mean_change
from perfcore.results.runs import Contents, case_of

_VERDICTS = {"only_in_a": "only in A", "only_in_b": "only in B", "untimed": "timed in neither"}
_CAVEATS = {
    "hidden": "Noise could hide a regression in {cases:case}, slower by more than {percent:g}% "
    "but not by more than the noise.",
    "contended": "Another process was computing on the GPU in {cases:case}, left unjudged.",
    "all on the host": "On a busy machine a CPU's times can differ this much by chance; repeat B.",
    "some on the host": "The host's own time counts in {cases:,} of the slower cases, so a slower "
    "or busier CPU could explain those.",
    "throttled": "A card was throttled in {cases:case}.",
    "failing": "B fails in {cases:case} that A has no time for.",
}


def verdict_text(verdict: str) -> str:
    return _VERDICTS.get(verdict, verdict.replace("_", " "))


def change_text(change: float | None) -> str:
    if change is None:
        return units.UNKNOWN
    return f"{change:+.1%}" if abs(change) < 1 else f"{change:+,.0%}"


def cells(pair: Pair) -> dict[str, str]:
    """A case in the shell's table, and in a tooltip."""
    noise = pair.change_noise
    return {
        "at": pair.where,
        "A": units.duration(pair.a.time_s if pair.a else None),
        "B": units.duration(pair.b.time_s if pair.b else None),
        "change": change_text(pair.change),
        "noise": change_text(noise).removeprefix("+"),  # rounded as the change is
        "verdict": verdict_text(pair.verdict),
    }


def _finding(cause: str, detail: str, **figures: Any) -> Finding:
    return Finding("B", cause).with_detail(detail, **figures)


def _aspects(run: Contents, experiment: str) -> dict[str, set[str]]:
    """The values that the run's cases of one experiment take, by what they are values of."""
    found = defaultdict(set)
    for case in (c for c in map(case_of, run.measurements) if c.experiment == experiment):
        found["variants"].add(case.variant)
        found["loads"].add(case.load)
        found["parameters"].add(" ".join(sorted(name for name, _ in case.params)))
        for name, value in sorted(case.params):
            found[f"values of {name}"].add(value)
    return found


def _nothing_shared(comparison: Comparison) -> Finding:
    in_a, in_b = (
        {pair.case.experiment for pair in comparison.pairs if side in pair.sides} for side in "AB"
    )
    what = "their experiments"
    if shared := in_a & in_b:
        a, b = _aspects(comparison.a, name := min(shared)), _aspects(comparison.b, name)
        if not (key := next((key for key in a if not a[key] & b[key]), None)):
            detail = "A and B have no case in common: they were measured at different settings."
            return _finding("nothing shared", detail)
        what, in_a, in_b = f"in {name}, the {key}", a[key], b[key]
    texts = (units.clipped(", ".join(sorted(side)), 80) or "none" for side in (in_a, in_b))
    detail = "A and B have no case in common: {what} differ (A: {a}; B: {b})."
    return _finding("nothing shared", detail, what=what, **dict(zip("ab", texts, strict=True)))


def headline(comparison: Comparison, *, strict: bool = False) -> Finding:
    counts, percent = comparison.counts, 100 * comparison.threshold
    if regressions := len(comparison.regressions):
        slower, broken = regressions - counts["broken"], counts["broken"]
        parts = ["{slower:case} slower by more than {percent:g}% and the noise"] * bool(slower)
        parts += ["{broken:case} that only A could run"] * bool(broken)
        detail = f"B has {', and '.join(parts)}."
        return _finding("regressed", detail, slower=slower, broken=broken, percent=percent)
    if not any(pair.a and pair.b for pair in comparison.pairs):
        return _nothing_shared(comparison)
    if not comparison.judged:
        detail = "No case was timed undisturbed in both runs, so nothing can be judged."
        return _finding("nothing judged", detail)
    if comparison.outcome(strict=strict) == "inconclusive":
        detail = "Nothing regressed, but {cases:case} of A could not be judged."
        return _finding("gaps", detail, cases=counts["only_in_a"] + counts["contended"])
    detail = "Of {cases:case} judged, none is slower in B by more than {percent:g}% and its noise."
    return _finding("passed", detail, cases=comparison.judged, percent=percent)


def _differences(comparison: Comparison) -> Iterator[str]:
    a, b = comparison.a.run, comparison.b.run
    if a.device_name != b.device_name:
        yield "the device"
    elif len({a.device.get("uuid"), b.device.get("uuid")} - {None}) > 1:
        yield "the card, though not its model"
    before = {"perfcore": a.perfcore_version, **a.versions}
    after = {"perfcore": b.perfcore_version, **b.versions}
    for name, version in before.items():
        if version and after.get(name) and version != after[name]:
            yield f"{name} {version} to {after[name]}"


def _affected_cases(comparison: Comparison) -> dict[str, int]:
    """By the cause of each of `_CAVEATS`."""
    pairs, threshold = comparison.pairs, comparison.threshold
    slower = [pair.b.shown for pair in comparison.regressions if pair.b and pair.change]
    hosted = sum(each.timing != "graph" for each in slower)
    lone = Counter(p.b.shown.status for p in pairs if p.b and p.verdict in ("only_in_b", "untimed"))
    return {
        "hidden": sum(p.verdict == "within_noise" and (p.change or 0) > threshold for p in pairs),
        "contended": comparison.counts["contended"],
        "all on the host" if hosted == len(slower) else "some on the host": hosted,
        "throttled": sum(
            any(side.throttled for side in p.sides.values()) for p in pairs if p.noise
        ),
        "failing": lone["failed"] + lone["wrong_result"],
    }


def notes(comparison: Comparison) -> Iterator[Finding]:
    for note in (*comparison.a.notes, *comparison.b.notes):
        yield _finding("file", "{note}", note=note)
    if columns := sorted({column for _, column in comparison.ignored}):
        detail = "Cases were matched without {columns}, which only one run's table has."
        yield _finding("added columns", detail, columns=columns)
    if differences := "; ".join(_differences(comparison)):
        yield _finding("setup", "Changed from A to B: {differences}.", differences=differences)
    for cause, cases in _affected_cases(comparison).items():
        if cases:
            yield _finding(cause, _CAVEATS[cause], cases=cases, percent=100 * comparison.threshold)
    in_a, in_b = comparison.counts["only_in_a"], comparison.counts["only_in_b"]
    if comparison.judged and (in_a or in_b):
        detail = "Not compared: {in_a:case} only in A, and {in_b:,} only in B."
        yield _finding("not compared", detail, in_a=in_a, in_b=in_b)


def experiment_records(comparison: Comparison) -> list[dict[str, object]]:
    """One line for each experiment."""
    return [
        {
            "experiment": name,
            "mean_change": mean_change(pairs),
            **{key: counts[key] for key in ("faster", "within_noise", "slower", "broken")},
            "not_judged": sum(pair.noise is None for pair in pairs) - counts["broken"],
        }
        for name, pairs in comparison.by_experiment.items()
        for counts in [Counter(pair.verdict for pair in pairs)]
    ]
