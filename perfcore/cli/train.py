"""`perfcore train`: a training step's memory and time, the settings that fit, or a whole run."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from perfcore import sources, units
from perfcore.analysis import checks, training
from perfcore.cli import jobs, plans
from perfcore.cli.module import source_for
from perfcore.cli.plans import PlanPoint
from perfcore.cli.points import located
from perfcore.costmodel.timing.collectives import usual_link
from perfcore.errors import InputError, quoted
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.spec import Param
from perfcore.experiments.train_step import TRAIN_STEP
from perfcore.experiments.whole_model import model_text
from perfcore.findings import words
from perfcore.llm.configs.load import from_preset, presets
from perfcore.llm.training import findings, ranking
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.forecast import Forecast
from perfcore.results.types import Params
from perfcore.runner.queue import Job

_VIEW = Param("view", "", "step", "", choices=("step", "fit", "run"))
_LINK = {
    "link_gb_per_s": Fractional("link_gb_per_s", "", 0.0, "", 100_000),
    "hop_us": Fractional("hop_us", "", 0.0, "", 1000, low=0),
}
_RUN = {name: param for name, param in training.RUN_PARAMS.items() if name != "parameters"}
PARAMS = [*(_RUN | training.STEP_PARAMS | _LINK).values(), _VIEW]
_RESULTS = ("time_s", "peak_memory_bytes", "trainable_parameters")  # a points file may keep them
_UNKNOWN = dict.fromkeys(("predicted_s", "predicted_memory_bytes", "trainable_parameters", "fits"))
_MOST_SEARCHES, _MOST_EXPLAINED, _MOST_LISTED = 50, 4, 12
_COLUMNS = {
    "place": "place",
    "trained": "trainable_parameters",
    "memory": "predicted_memory_bytes",
    "fits": "fits",
    "over by": "excess_bytes",
    "step": "predicted_s",
    "tokens/s": "tokens_per_s",
    "ranked at": "ranked_tokens_per_s",
    "measured memory": "peak_memory_bytes",
    "measured step": "time_s",
    "all layers, extrapolated": "extrapolated_s",
    "days": "days",
    "GPU-hours": "gpu_hours",
    "cost ($)": "cost_dollars",
    "state": "state_bytes",
}


@dataclass
class Planned:
    """A row, and what it was made from."""

    point: PlanPoint
    row: dict[str, Any]
    forecast: Forecast | None = None
    said: list[str] = field(default_factory=list)


def _resolved(point: PlanPoint, params: Mapping[str, Param], view: str, *also: str) -> Params:
    """The defaults are a GPU's, wherever the step is measured."""
    if other := next((n for n in point.given if n not in (*params, *also, "view")), None):
        raise InputError(f"{other} is not a setting of view={view}")
    values: Params = {}
    for name, param in params.items():
        usual = replace(param, cpu_default=None).default_for(values, point.source.device)
        values[name] = point.given.get(name, usual)
    return values


def _forecast(point: PlanPoint, view: str) -> Forecast:
    settings = _resolved(point, training.step_params(point.loaded), view, *_LINK)
    card, (gb_per_s, hop_us) = point.source.card(), map(point.given.get, _LINK)
    link = replace(
        usual_link(card.sheet),
        own_bytes_per_s=gb_per_s and gb_per_s * 1e9,
        own_hop_s=hop_us and hop_us * 1e-6,
    )
    return training.forecast_of(point.loaded, settings, card, link)


def _row(point: PlanPoint, params: Params) -> dict[str, Any]:
    return {"model": point.loaded.name, "gpu": point.source.gpu, "params": params}


def _planned(point: PlanPoint, forecast: Forecast) -> Planned:
    params = {name: getattr(forecast.setup, name) for name in training.STEP_PARAMS}
    row = _row(point, params | {n: point.given[n] for n in _LINK if n in point.given})
    if problem := conflict(forecast.model, forecast.style, forecast.setup):
        return Planned(point, row | _UNKNOWN | {"status": "unsupported", "reason": problem.line})
    notes = [*point.loaded.notices, *training.caveats((point.loaded, forecast))]
    if forecast.setup.seq > (limit := point.loaded.max_context or forecast.setup.seq):
        notes.append(f"{forecast.setup.seq:,} tokens are beyond the model's {limit:,} positions.")
    if forecast.setup.gpus > 1:
        notes.append("Several GPUs are predicted only, with transfers that overlap the kernels.")
    row |= training.record(forecast) | {"time_s": None, "peak_memory_bytes": None}
    if not forecast.setup.lora_rank:  # a stand-in's count is only near it
        row["trainable_parameters"] = point.loaded.parameters
    return Planned(point, row | {"status": "ok", "reason": None, "notes": notes}, forecast)


def _step(point: PlanPoint) -> Planned:
    planned = _planned(point, forecast := _forecast(point, "step"))
    if planned.forecast:
        planned.row["remedies"] = [
            {"change": change, "params": forecast.changes_to(other)}
            | {"predicted_s": other.step.time_s, "predicted_memory_bytes": other.memory.total_bytes}
            for change, other in forecast.remedies.items()
        ]
    return planned


def _run(point: PlanPoint) -> Planned:
    params = {n: p for n, p in training.run_params(point.source.card()).items() if n in _RUN}
    run = training.run_of(point.loaded, values := _resolved(point, params, "run"))
    fits = run.stored_parameters <= run.largest_model
    return Planned(point, _row(point, values) | run.record() | {"fits": fits, "reason": None})


def _searched(point: PlanPoint) -> tuple[Any, ...]:
    """What the settings of one ranking have in common."""
    return point.loaded.name, point.source.gpu, point.given.get("seq"), point.given.get("gpus")


def _ranking(points: Sequence[PlanPoint], progress: Callable[[int, int], object]) -> list[Planned]:
    found = []
    for point in points:
        with located(point.where):
            start = _forecast(point, "fit")
            held = {name: [v] for name, v in point.given.items() if name in training.STEP_PARAMS}
            forecasts = ranking.ranked(start, held, progress) or [start]  # which says why not
        found += [_planned(point, each) for each in forecasts]
    found.sort(key=lambda each: ranking.order(each.forecast) if each.forecast else (2, 0))
    for place, each in enumerate(found, 1):
        each.row["place"] = place if each.row["fits"] else None
        each.row["ranked_tokens_per_s"] = each.forecast and each.forecast.ranked_tokens_per_s
    verdicts = ranking.verdicts([each.forecast for each in found if each.forecast])
    found[0].said = [verdict.text for verdict in verdicts]
    return found


def _show_progress(done: int, total: int) -> None:
    jobs.show_progress(f"ranking: {done}/{total}" if done + 1 < total else "")


def _refuse_what_cannot_run(points: Sequence[PlanPoint]) -> None:
    """Before the device's ceilings are measured."""
    for point in points:
        with located(point.where):
            training.check_settings(point.loaded, _forecast(point, "step").setup)


def plan(arguments: argparse.Namespace) -> list[Planned]:
    """Among many, settings that cannot go together cost a row. Alone, they are a mistake."""
    points = plans.plan_points("train", PARAMS, arguments, _RESULTS)
    views = {point.given.get("view", "fit" if arguments.rank else "step") for point in points}
    if len(views := views | ({"fit"} if arguments.rank else set())) > 1:
        raise InputError(f"one command takes one view, got {quoted(', '.join(sorted(views)))}")
    if arguments.measure and views != {"step"}:
        raise InputError(
            "--measure runs the steps that you name, so it cannot go with another view"
        )
    if arguments.measure:
        _refuse_what_cannot_run(points)
        live = source_for(arguments)
        if any(point.source is not points[0].source for point in points):
            raise InputError(f"--measure runs on this machine's {live.gpu}, not on several cards")
        points = [point._replace(source=live) for point in points]
    found = []
    if views == {"fit"}:
        if len(points) > _MOST_SEARCHES:
            raise InputError(f"that is {len(points):,} searches, and the limit is {_MOST_SEARCHES}")
        first = list(dict.fromkeys(map(_searched, points)))
        points.sort(key=lambda point: first.index(_searched(point)))
        for _, same in groupby(points, _searched):
            found += _ranking(list(same), _show_progress)
    for point in points if views != {"fit"} else ():
        with located(point.where):
            found.append(_run(point) if views == {"run"} else _step(point))
    if all(each.row["reason"] for each in found):
        raise InputError(f"{found[0].point.where}{found[0].row['reason']}")
    return found


def measure(found: Sequence[Planned], quiet: bool) -> Job:
    """Run each step on as many layers as the device has room and time for."""
    source, wanted = found[0].point.source, []
    assert isinstance(source, sources.LiveSource)
    for each in (each for each in found if each.forecast):
        assert each.forecast is not None
        name = each.point.loaded.name
        is_preset = name in presets() and from_preset(name) == each.point.loaded
        try:
            given = training.check_settings(each.point.loaded, each.forecast.setup)
            given["model"] = name if is_preset else model_text(each.point.loaded)
            wanted.append(
                (each, checks.plan_point(TRAIN_STEP, given, source.device, source.predict))
            )
        except InputError as error:
            each.row |= {"status": "unsupported", "reason": f"it cannot be measured: {error}"}
    if not wanted:
        raise InputError(found[0].row["reason"])
    rows, job = jobs.measure(source, [point for _, point in wanted], "train", quiet)
    for (each, _), check in zip(wanted, checks.beside_whole(rows, source.predict), strict=True):
        each.row |= training.measured(check)
    return job


def _cell(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return units.by_name(name, value or None)


def _explained(each: Planned) -> list[str]:
    if (forecast := each.forecast) is None:
        return []
    memory = words(findings.fit(forecast), findings.largest_part(forecast))
    return [memory, words(findings.limit(forecast))]


def sentences(found: Sequence[Planned]) -> list[str]:
    """A ranking's verdicts, or the findings on one step, or what would fit a few."""
    said = [line for each in found for line in each.said]
    if not said and len(found) == 1:
        said = _explained(found[0])
    elif not said:
        over = [(n, e.forecast) for n, e in enumerate(found, 1) if e.forecast and not e.row["fits"]]
        said = [f"Row {n}: {findings.fit(each).text}" for n, each in over[:_MOST_EXPLAINED]]
    return [line.replace("**", "") for line in said]


def _listed(found: Sequence[Planned]) -> list[Planned]:
    """Of a ranking, the first few and the best of each method."""
    if "place" not in found[0].row:
        return list(found)
    shown = []
    for _, group in groupby(found, lambda each: _searched(each.point)):
        same = list(group)
        best = ranking.best_of_each(each.forecast for each in same if each.forecast)
        shown += [e for n, e in enumerate(same) if n < _MOST_LISTED or e.forecast in best]
    return shown


def notes(found: Sequence[Planned]) -> list[str]:
    """Every row's, with one line for all that has not been checked."""
    *_, last = ["", *training.caveats(*((e.point.loaded, e.forecast) for e in found if e.forecast))]
    own = (n for e in found for n in e.row.get("notes", ()) if not n.startswith(training.UNCHECKED))
    reasons = (f"Left out: {each.row['reason']}." for each in found if each.row["reason"])
    return [note for note in dict.fromkeys([*reasons, *own, last]) if note]


def text(found: Sequence[Planned]) -> str:
    shown = _listed(found)
    rows = [each.row for each in shown]
    columns = {
        title: [_cell(name, row.get(name)) for row in rows]
        for title, name in _COLUMNS.items()
        if any(row.get(name) or row.get(name) is False for row in rows)
    }
    rest = len(found) - len(shown)
    more = [f"--json and --out have the other {rest:,} settings."] * bool(rest)
    params = [{"model": row["model"], "gpu": row["gpu"], **row["params"]} for row in rows]
    bases = dict.fromkeys(each.point.source.card().label for each in shown if each.forecast)
    title = f"Predicted from {'; '.join(bases) or 'the MFU'}"
    title += ", and measured where a column says so" * any(row.get("layers_run") for row in rows)
    return plans.report(title, params, columns, [*sentences(found), *more, *notes(shown)])


def train(arguments: argparse.Namespace) -> None:
    found = plan(arguments)
    job = measure(found, arguments.json) if arguments.measure else None
    kind = "live" if job else "predicted"
    about = plans.provenance("train", arguments, [each.point for each in found], kind)
    plans.deliver(arguments, [each.row for each in found], about, text(found))
    if job:
        jobs.raise_if_stopped(job)
