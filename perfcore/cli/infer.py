"""`perfcore infer`: a model under an engine's load, beside measured runs, or at the least cost."""

import argparse
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from perfcore import files, sources, units
from perfcore.cli import jobs, plans
from perfcore.cli.plans import PlanPoint
from perfcore.cli.points import located
from perfcore.errors import InputError, quoted
from perfcore.experiments.serving_settings import PARAMS
from perfcore.findings import words
from perfcore.hardware.catalogue import whole_cards
from perfcore.llm.serving import bench_results, findings, search
from perfcore.llm.serving.bench_results import MEASURED, BenchRun
from perfcore.llm.serving.plan import ServingPlan, Settings, plan_for

Row = dict[str, Any]

_MOST_NOTES = 8
_TIME = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?\s*(ms|s|)")
_COLUMNS = {
    "TTFT": "ttft_s",
    "measured\nTTFT": "measured_ttft_s",
    "TPOT": "tpot_s",
    "measured\nTPOT": "measured_tpot_s",
    "tokens/s": "tokens_per_s",
    "measured\ntokens/s": "measured_tokens_per_s",
    "tokens/s\nper GPU": "gpu_tokens_per_s",
    "tokens/s\nper user": "user_tokens_per_s",
    "replicas": "replicas",
    "price\nper hour": "price_per_hour",
    "price per\n1M tokens": "price_per_million_tokens",
}


class Answer(NamedTuple):
    plans: list[ServingPlan]  # one for each row
    rows: list[Row]
    title: str
    notes: list[str]
    about: dict[str, Any]  # the rest of the JSON


def _target_s(name: str, value: object) -> float:
    if value is None:
        return math.inf
    match = _TIME.fullmatch(str(value).strip().lower())
    if not match or not 0 < (number := float(match[1] + (match[2] or ""))) < math.inf:
        raise InputError(f"{name} is a time above 0, such as 500ms or 2s, got {quoted(value)}")
    return number / 1e3 if match[3] == "ms" else number


def _measured(cells: Mapping[str, str]) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    for name, cell in cells.items():
        try:
            is_missing = cell.lower() in ("", "nan", "na", "n/a")  # as a failed run is saved
            found[name] = number = None if is_missing else float(cell.replace(",", "."))
        except ValueError:
            number = -1
        if number is not None and not 1e-9 < number < 1e15:
            raise InputError(f"{name} must be a number above 0, got {quoted(cell)}")
    return found


def _bench_runs(paths: Sequence[Path]) -> list[BenchRun]:
    runs = []
    for path in paths:
        with files.opened(path) as file:
            text = "".join(files.pieces(file, bench_results.MAX_BYTES))
            runs += bench_results.parse(text, path.name)
    return runs


def _row(point: PlanPoint, run: BenchRun | None) -> tuple[ServingPlan, Row]:
    with located(point.where):
        if run and (both := sorted(point.given.keys() & run.load.keys())):
            raise InputError(f"{both[0]} comes from the benchmark's file, so leave it out")
        settings = Settings(**point.given, **(run.load if run else {}))
        plan = plan_for(point.loaded, point.source.card(), settings)
        row = findings.record(plan)
        if run:
            row |= {"run": run.name, "model_id": run.model_id, "notes": [*row["notes"], *run.notes]}
        measured = run.measured if run else _measured(point.measured)
        return plan, row | bench_results.compared(row, measured)


def _notes(found: Sequence[ServingPlan], rows: Sequence[Row]) -> list[str]:
    notes = list(dict.fromkeys(note for row in rows for note in row["notes"]))
    if notes[_MOST_NOTES:]:
        notes[_MOST_NOTES:] = [f"… and {len(notes) - _MOST_NOTES} more notes, which the JSON has."]
    if len(found) == 1 and (explained := findings.time(found[0])):
        notes.insert(0, explained.text)
    if len({row["basis"] for row in rows}) == 1 and (
        plan := next((p for p in found if p.fits), None)
    ):
        notes.append(findings.ranges(plan, each=len(found) > 1).text)
    return [*notes, words(bench_results.errors(rows))]


def _search(
    points: Sequence[PlanPoint], arguments: argparse.Namespace, progress: Callable[[float], object]
) -> tuple[search.Search, search.Targets]:
    if arguments.points or arguments.bench:
        raise InputError(
            "--ttft, --tpot and --prices start a search, which takes no --points or --bench"
        )
    targets = search.Targets(_target_s("ttft", arguments.ttft), _target_s("tpot", arguments.tpot))
    prices = search.parse_prices(", ".join(arguments.prices))
    if arguments.gpu and prices and arguments.gpu not in prices:
        raise InputError(f"--prices has none for {arguments.gpu}, which --gpu names")
    keys = [arguments.gpu] if arguments.gpu else list(prices or whole_cards())
    cards = [(sources.predicted(key).card(), prices.get(key)) for key in keys]
    givens = [point.given for point in points]
    return search.cheapest(points[0].loaded, cards, givens, targets, progress), targets


def answer(
    arguments: argparse.Namespace, progress: Callable[[float], object] = lambda share: None
) -> Answer:
    points = plans.plan_points("infer", PARAMS, arguments, [*MEASURED])
    about = plans.provenance("infer", arguments, points)
    title, notes = f"serving, predicted for {plans.card_names(points)}", []
    if arguments.ttft is not None or arguments.tpot is not None or arguments.prices:
        found, targets = _search(points, arguments, progress)
        chosen = [offer.plan for offer in found.offers]
        rows = [findings.record(offer.plan) | offer.figures() for offer in found.offers]
        limits = {name: s if s < math.inf else None for name, s in targets._asdict().items()}
        within = [f"{units.title(name)} ≤ {units.duration(s)}" for name, s in limits.items() if s]
        title = ", ".join(["serving, predicted, the cheapest first", *within])
        about |= plans.of_several("each card searched")
        notes.append(search.verdict(found).text)
        if len({plan.basis for plan in chosen}) > 1:  # otherwise one range stands for all
            notes[0] += f" {findings.ranges(chosen[0]).text}"
        about["search"] = limits | {
            "tried": found.tried,
            "fitting": found.fitting,
            "verdict": notes[0],
        }
    else:
        runs: Sequence[BenchRun | None] = _bench_runs(arguments.bench) or [None]
        if len(points) * len(runs) > plans.MAX_PLANS:
            raise InputError(f"that is more than the limit of {plans.MAX_PLANS:,} rows")
        pairs = [_row(point, run) for point in points for run in runs]
        chosen, rows = [plan for plan, _ in pairs], [row for _, row in pairs]
    return Answer(chosen, rows, title, list(filter(None, notes + _notes(chosen, rows))), about)


def report(found: Answer) -> str:
    rows = found.rows
    if not rows:
        return "\n\n".join([found.title, *found.notes])
    columns = {"run": [row["run"] for row in rows]} if "run" in rows[0] else {}
    for heading, name in _COLUMNS.items():
        if any(row.get(name) is not None for row in rows):
            columns[heading] = [units.by_name(name, row.get(name)) for row in rows]
    if not all(row["fits"] for row in rows):
        short = (row["shortfall_bytes"] for row in rows)
        columns["fits"] = [f"no, by {units.size(size)}" if size else "yes" for size in short]
    return plans.report(found.title, [row["params"] for row in rows], columns, found.notes)


def infer(arguments: argparse.Namespace) -> None:
    # argparse gives --bench every word that follows it.
    words = [str(path) for path in arguments.bench if "=" in str(path) and not path.exists()]
    arguments.bench = [path for path in arguments.bench if str(path) not in words]
    arguments.values = [*arguments.values, *words]
    try:
        found = answer(arguments, lambda share: jobs.show_progress(f"searching: {share:.0%}"))
    finally:
        jobs.show_progress("")
    plans.deliver(arguments, found.rows, found.about, report(found))
