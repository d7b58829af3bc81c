"""What `perfcore train` and `perfcore infer` share: a model, a card and a grid of settings."""

import argparse
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from perfcore import sources, units
from perfcore.cli import output
from perfcore.cli.model import find_model
from perfcore.cli.points import grid, located
from perfcore.errors import InputError, quoted, warn
from perfcore.escapes import printable, without_controls
from perfcore.experiments.spec import Param
from perfcore.hardware import catalogue
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.stand_in import with_layers
from perfcore.results import export
from perfcore.results.types import Params

MAX_PLANS = 2_000

_MODEL, _GPU = (Param(name, name, "", "", high=4096) for name in ("model", "gpu"))


class PlanPoint(NamedTuple):
    where: str  # for `points.located`
    loaded: LoadedModel
    source: sources.Source
    given: Params  # checked, and without defaults
    measured: dict[str, str]  # the line's cells in the columns of results


def _names_model(cell: str, model: str) -> bool:
    path = Path(model.lower())
    return cell.lower() in (model.lower(), path.name, path.stem, path.parent.name)


def plan_points(
    command: str,
    params: Sequence[Param],
    arguments: argparse.Namespace,
    results: Sequence[str] = (),
) -> list[PlanPoint]:
    """A points file may also have the columns model, gpu and `results`. Where the command line
    names a model or a card too, only the file's lines for those are kept."""
    if arguments.model and "=" in arguments.model and not Path(arguments.model).exists():
        arguments.model, arguments.values = None, [arguments.model, *arguments.values]
    extra = [_MODEL, _GPU, *(Param(name, name, "", "", high=100) for name in results)]
    by_name, load = {param.name: param for param in params}, cache(find_model)
    points, skipped = [], set()
    for where, line in grid(command, params, arguments, MAX_PLANS, extra):
        with located(where):
            model, gpu = line.pop("model", ""), line.pop("gpu", "")
            gpu = gpu and catalogue.key_for(gpu)
            if not (model or arguments.model):
                raise InputError(f"name a model, as in `perfcore {command} llama-3.1-8b`")
            other_model = model and arguments.model and not _names_model(model, arguments.model)
            if other_model or (gpu and arguments.gpu not in (None, gpu)):
                skipped.add(where)
                continue
            measured = {name: line.pop(name) for name in results if name in line}
            given = {name: by_name[name].parse(v) for name, v in line.items() if v != ""}
            source = sources.to_predict(gpu or arguments.gpu)
            loaded = with_layers(load(arguments.model or model))
            points.append(PlanPoint(where, loaded, source, given, measured))
    wanted = " on ".join(quoted(name) for name in (arguments.model, arguments.gpu) if name)
    if not points:
        raise InputError(f"{arguments.points} has no line for {wanted}")
    if skipped:
        warn(f"left out {len(skipped):,} lines of {arguments.points} that are not for {wanted}")
    return points


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return units.UNKNOWN if value is None else printable(str(value), 60)


def report(
    title: str,
    params: Sequence[Mapping[str, Any]],
    columns: Mapping[str, Sequence[str]],
    notes: Sequence[str],
) -> str:
    """The settings that all rows share on one line, and a table of the others and `columns`."""
    varying = [name for name in params[0] if any(row[name] != params[0][name] for row in params)]
    fixed = [f"{n}={v}" for n, v in params[0].items() if n not in varying and v is not None]
    table = {name: [_shown(row[name]) for row in params] for name in varying}
    parts = [
        f"{title}\n{' '.join(fixed)}".strip(),
        tabulate({**table, **columns}, "keys", disable_numparse=True),
        "\n".join(dict.fromkeys(filter(None, notes))),
    ]
    return without_controls("\n\n".join(filter(None, parts)))


def of_several(cards: str) -> dict[str, Any]:
    """Replaces one card's provenance, where the rows name their own cards."""
    return {"gpu": None, "device": {"name": cards}, "ceilings": None, "calibration": None}


def card_names(points: Sequence[PlanPoint]) -> str:
    return ", ".join(dict.fromkeys(point.source.device.name for point in points))


def provenance(
    command: str,
    arguments: argparse.Namespace,
    points: Sequence[PlanPoint],
    kind: str = "predicted",
) -> dict[str, Any]:
    file = arguments.points and arguments.points.name
    settings = {"model": arguments.model, "values": arguments.values, "points": file}
    source, names = points[0].source, card_names(points)
    about = source.provenance(command, settings) | {"source": kind}
    return about if names == source.device.name else about | of_several(names)


def flat(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of JSON as a table's line: its `params` become columns."""
    return {**row["params"], **{name: value for name, value in row.items() if name != "params"}}


def deliver(
    arguments: argparse.Namespace, rows: export.Records, about: export.Provenance, text: str
) -> None:
    as_table = [flat(row) for row in rows]
    output.deliver(arguments, as_table, about, lambda: export.to_json(rows, about), lambda: text)
