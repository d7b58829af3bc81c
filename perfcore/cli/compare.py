"""`perfcore compare`: run B against run A, with an exit status for CI."""

import argparse
from collections.abc import Sequence
from functools import partial

from perfcore import units
from perfcore.cli import output
from perfcore.cli.runs import find
from perfcore.errors import InputError, quoted
from perfcore.escapes import terminal_table
from perfcore.results import compare_findings as found
from perfcore.results import export
from perfcore.results.compare import DEFAULT_THRESHOLD, VERDICTS, Comparison, Pair, mean_change
from perfcore.results.runs import Contents

EXIT_STATUS = {"passed": 0, "regressed": 3, "inconclusive": 4}
_MOST_CASES = 15


def _cases(title: str, pairs: Sequence[Pair], most: int | None) -> str:
    lines = [
        {title: f"{pair.case.experiment} {pair.case.variant}"}
        | found.cells(pair)
        | {"note": units.clipped(pair.note, 80)}
        for pair in pairs[:most]
    ]
    if not any(line["note"] for line in lines):
        lines = [{name: cell for name, cell in line.items() if name != "note"} for line in lines]
    more = len(pairs) - len(lines)
    return terminal_table(lines) + (f"\nand {more:,} more; --all prints every case" if more else "")


def _report(comparison: Comparison, arguments: argparse.Namespace) -> str:
    runs = {"A": comparison.a.run, "B": comparison.b.run}
    parts = ["\n".join(f"{name}: {run.title}; {run.description}" for name, run in runs.items())]
    summary = [
        {units.title(name): value for name, value in record.items()}
        | {"mean change": found.change_text(mean_change(pairs))}
        for record, pairs in zip(
            found.experiment_records(comparison), comparison.by_experiment.values(), strict=True
        )
    ]
    parts.append(terminal_table(summary))
    if arguments.all or len(comparison.pairs) <= _MOST_CASES:
        parts.append(_cases("case", comparison.pairs, None))
    elif comparison.regressions:
        parts.append(_cases("regression", comparison.regressions, _MOST_CASES))
    elif slower := [pair for pair in comparison.pairs if pair.verdict == "slower"]:
        slower.sort(key=lambda pair: -(pair.change or 0))
        parts.append(_cases("under the threshold", slower, _MOST_CASES))
    parts.append("\n".join(note.text for note in found.notes(comparison)))
    outcome = comparison.outcome(strict=arguments.strict)
    parts.append(f"{outcome}: {found.headline(comparison, strict=arguments.strict).text}")
    return "\n\n".join(filter(None, parts))


def _experiments(given: str | None, *runs: Contents) -> list[str] | None:
    if given is None:
        return None
    known = list(dict.fromkeys(name.lower() for each in runs for name in each.run.counts))
    names = [name.strip().lower() for name in given.split(",")]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"neither run has {quoted(unknown[0])}; they have {', '.join(known)}")
    return names


def compare(arguments: argparse.Namespace) -> None:
    a, b = find(arguments.a), find(arguments.b)
    threshold = DEFAULT_THRESHOLD if arguments.threshold is None else arguments.threshold
    experiments = _experiments(arguments.experiments, a, b)
    comparison = Comparison(a, b, threshold, arguments.noise, experiments)
    outcome = comparison.outcome(strict=arguments.strict)
    summary = {
        "outcome": outcome,
        "message": found.headline(comparison, strict=arguments.strict).text,
        "notes": [note.text for note in found.notes(comparison)],
        "mean_change": mean_change(comparison.pairs),
        "regressions": len(comparison.regressions),
        "counts": {verdict: comparison.counts[verdict] for verdict in VERDICTS},
        "experiments": found.experiment_records(comparison),
    }
    records, provenance = comparison.records(), comparison.provenance()
    as_json = partial(export.to_json, records, provenance | summary)
    output.deliver(arguments, records, provenance, as_json, lambda: _report(comparison, arguments))
    if status := EXIT_STATUS[outcome]:
        raise SystemExit(status)
