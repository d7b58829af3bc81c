"""What a comparison says in sentences, on the page and in the shell. All of it is plain text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from perfcore import units
from perfcore.results.compare import Comparison, mean_change
from perfcore.results.runs import Contents, case_of

_VERDICTS = {"only_in_a": "only in A", "only_in_b": "only in B", "untimed": "timed in neither"}


def verdict_text(verdict: str) -> str:
    return _VERDICTS.get(verdict, verdict.replace("_", " "))


def change_text(change: float | None) -> str:
    if change is None:
        return units.UNKNOWN
    return f"{change:+.1%}" if abs(change) < 1 else f"{change:+,.0%}"


def _threshold(comparison: Comparison) -> str:
    return f"{100 * comparison.threshold:g}%"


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


def _apart(what: str, *sides: Iterable[str]) -> str:
    in_a, in_b = (units.clipped(", ".join(sorted(side)), 80) or "none" for side in sides)
    return f"{what} differ (A: {in_a}; B: {in_b})"


def _why_nothing_is_shared(comparison: Comparison) -> str:
    in_a, in_b = (
        {pair.case.experiment for pair in comparison.pairs if side in pair.sides} for side in "AB"
    )
    if not in_a & in_b:
        return _apart("their experiments", in_a, in_b)
    name = min(in_a & in_b)
    a, b = _aspects(comparison.a, name), _aspects(comparison.b, name)
    apart = [_apart(f"in {name}, the {key}", a[key], b[key]) for key in a if not a[key] & b[key]]
    return apart[0] if apart else "they were measured at different settings"


def headline(comparison: Comparison, *, strict: bool = False) -> str:
    counts, threshold = comparison.counts, _threshold(comparison)
    if regressions := comparison.regressions:
        kinds = {
            f"slower by more than {threshold} and the noise": len(regressions) - counts["broken"],
            "that only A could run": counts["broken"],
        }
        parts = [f"{units.count(count, 'case')} {kind}" for kind, count in kinds.items() if count]
        return f"B has {', and '.join(parts)}."
    if not any(pair.a and pair.b for pair in comparison.pairs):
        why = _why_nothing_is_shared(comparison)
        return f"A and B have no case in common: {why}."
    if not comparison.judged:
        return "No case was timed undisturbed in both runs, so nothing can be judged."
    if comparison.outcome(strict=strict) == "inconclusive":
        gaps = units.count(counts["only_in_a"] + counts["contended"], "case")
        return f"Nothing regressed, but {gaps} of A could not be judged."
    return (
        f"Of {units.count(comparison.judged, 'case')} judged, none is slower in B by more than "
        f"{threshold} and its noise."
    )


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


def _on_the_host(comparison: Comparison) -> list[str]:
    slower = [pair.b.shown for pair in comparison.regressions if pair.b and pair.change]
    if not (hosted := sum(each.timing != "graph" for each in slower)):
        return []
    if hosted == len(slower):
        return ["On a busy machine a CPU's times can differ this much by chance; repeat B."]
    return [
        f"The host's own time counts in {hosted:,} of the slower cases, so a slower or busier "
        "CPU could explain those."
    ]


def notes(comparison: Comparison) -> list[str]:
    counts, pairs = comparison.counts, comparison.pairs
    found = [*comparison.a.notes, *comparison.b.notes]
    if differences := list(_differences(comparison)):
        found.append(f"Changed from A to B: {'; '.join(differences)}.")
    quiet = [pair for pair in pairs if pair.verdict == "within_noise"]
    if hidden := sum((pair.change or 0) > comparison.threshold for pair in quiet):
        found.append(
            f"Noise could hide a regression in {units.count(hidden, 'case')}, slower by more "
            f"than {_threshold(comparison)} but not by more than the noise."
        )
    if counts["contended"]:
        shared = units.count(counts["contended"], "case")
        found.append(f"Another process was computing on the GPU in {shared}, left unjudged.")
    found += _on_the_host(comparison)
    if hot := sum(any(side.throttled for side in p.sides.values()) for p in pairs if p.noise):
        found.append(f"A card was throttled in {units.count(hot, 'case')}.")
    lone = Counter(p.b.shown.status for p in pairs if p.b and p.verdict in ("only_in_b", "untimed"))
    if failing := lone["failed"] + lone["wrong_result"]:
        found.append(f"B fails in {units.count(failing, 'case')} that A has no time for.")
    if comparison.judged and (counts["only_in_a"] or counts["only_in_b"]):
        found.append(
            f"Not compared: {units.count(counts['only_in_a'], 'case')} only in A, and "
            f"{counts['only_in_b']:,} only in B."
        )
    return found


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
