"""Refresh the shipped recording of the local GPU: `python scripts/record.py [FOLDER [NAME ...]]`.

It lists the points that the pages open on, and has `perfcore run` measure them. Experiments named
after the folder are recorded alone. With `--counters` first, nothing is timed: the hardware
counters of each page's selected points are added to the recording that is in the folder.
"""

import csv
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from perfcore import files, sources
from perfcore.cli import counters, experiments, jobs
from perfcore.cli.parser import parse
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import Experiment, chosen_names
from perfcore.experiments.sweeps import opening_points
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.results.recorded import FOLDER
from perfcore.results.types import Params, Point, result_key


def _run(name: str, points: Iterable[Params], *options: str) -> Any:
    """The document that `perfcore run` writes. In this process, all runs share their workers."""
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, f"{name}.csv"), Path(scratch, "run.json")
        with table.open("w", newline="") as file:
            writer = csv.DictWriter(file, [param.name for param in EXPERIMENTS[name].params])
            writer.writeheader()
            writer.writerows({tuple(params.items()): params for params in points}.values())
        experiments.run(parse(["run", name, "--points", str(table), "--out", str(out), *options]))
        return json.loads(out.read_text("utf-8"))


def planned_runs(
    experiment: Experiment, source: sources.Source
) -> dict[tuple[str, ...], list[Params]]:
    """By the options of `perfcore run`, the points of each axis, of each choice but the dtype,
    and of `also_recorded`, with their probes. Those to be profiled come last."""
    device = source.device
    points = opening_points(experiment, device)
    for axis in experiment.axes:
        points += opening_points(experiment, device, axis)
    for param in (each for each in experiment.params if each.name != "dtype"):
        for choice in param.choices:
            points += opening_points(experiment, device, **{param.name: choice})
    profiled: list[Point] = []
    for given in map(dict, experiment.also_recorded(device)):
        variants = tuple(given.pop("variants", experiment.opening_variants(device)))
        wanted = profiled if given.pop("profile", False) else points
        wanted.append(Point(experiment.name, experiment.resolve(given, device), variants))

    runs, rows = defaultdict(list), source.predict(points)
    rows = source.predict([probe for row in rows for probe in row.probes]) + rows
    # The variants of a point stay together, to be timed in turn.
    groups: dict[tuple[str, object], dict[str, Params]] = defaultdict(dict)
    for row in (row for row in rows if row.status != "unsupported"):
        groups[row.load, result_key("", row.case.params)][row.variant] = row.case.params
    for (load, _), by_variant in groups.items():
        options = ("--variants", ",".join(by_variant), *["--sustained"] * (load == "sustained"))
        runs[options].append(next(iter(by_variant.values())))
    for point in profiled:
        runs["--variants", ",".join(point.variants), "--profile"].append(point.params)
    return runs


def _document(experiment: Experiment, device: Device) -> Any:
    runs = planned_runs(experiment, sources.live(device)).items()
    documents = [_run(experiment.name, points, *options) for options, points in runs]
    rows = (row for each in documents for row in each["rows"])
    last = {result_key(row["variant"], row["params"], row["load"] or "burst"): row for row in rows}
    return documents[0] | {"rows": list(last.values())}


def counted_points(experiment: Experiment, device: Device) -> list[Point]:
    """The selected point as its page opens, at each choice but the dtype, and at each preset."""
    choices = [{p.name: c} for p in experiment.params if p.name != "dtype" for c in p.choices]
    presets = [dict(given) for given in experiment.also_recorded(device) if given.get("profile")]
    names = {param.name for param in experiment.params}
    settings = (
        {n: v for n, v in given.items() if n in names} for given in [{}, *choices, *presets]
    )
    return [experiment.point(device, **given) for given in settings]


def add_counters(document: Any, source: sources.LiveSource) -> None:
    """To those of a recording's timed rows that are selected points."""
    experiment = EXPERIMENTS[document["experiment"]]
    timed = [row for row in document["rows"] if row["time_s"]]
    keys = {result_key(row["variant"], row["params"]) for row in timed}
    rows = {
        key: row
        for row in source.predict(counted_points(experiment, source.device))
        if (key := result_key(row.variant, row.case.params)) in keys
    }
    jobs.raise_if_stopped(counters.count(source, list(rows.values()), quiet=False))
    for recorded in timed:
        if row := rows.get(result_key(recorded["variant"], recorded["params"])):
            read = row.to_json()
            recorded |= {name: read[name] for name in ("counters", "counters_failure")}


def main() -> None:
    with_counters = sys.argv[1:2] == ["--counters"]
    words = sys.argv[1 + with_counters :]
    device = local.find("cuda:0")
    sheet = catalogue.identify(device)
    if sheet is None:
        sys.exit(f"{device.name} is not in the catalogue")
    folder = Path(words[0] if words else FOLDER) / sheet.key
    usual = [*(name for name, each in EXPERIMENTS.items() if each.recorded), "accuracy"]
    names = chosen_names(words[1:], usual, "there is no recording of")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name in names:
            path = folder / f"{name}.json.gz"
            if with_counters:
                if name != "accuracy" and path.exists():
                    document = json.loads(files.read_text(path, 10**9))
                    add_counters(document, sources.live(device))
                    files.write(path, json.dumps(document))
            elif name == "accuracy":
                checking = parse(["accuracy", "--cases", "450", "--out", str(path)])
                checking.command(checking)
            else:
                files.write(path, json.dumps(_document(EXPERIMENTS[name], device)))
    finally:
        sources.shut_down()


if __name__ == "__main__":
    main()
