"""Refresh the shipped recording of the local GPU: `python scripts/record.py [FOLDER [NAME ...]]`.

It lists the points that the pages open on, and has `perfcore run` measure them. Experiments named
after the folder are recorded alone.
"""

import csv
import gzip
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from perfcore import sources
from perfcore.cli import commands
from perfcore.cli.main import parse
from perfcore.experiments import sweeps
from perfcore.experiments.kv_cache import sharing_schemes
from perfcore.experiments.listing import TOPICS
from perfcore.experiments.matmul import MATMUL, TILE_VARIANTS
from perfcore.experiments.registry import EXPERIMENTS, RECORDED
from perfcore.experiments.spec import chosen_names
from perfcore.experiments.topic import Topic
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.results.recorded import FOLDER
from perfcore.results.types import Params, result_key


def _along(sweep: sweeps.Sweep) -> Iterator[Params]:
    return map(sweep.at, sweep.positions())


def _preset(preset: Params, device: Device) -> sweeps.Sweep:
    focus = MATMUL.resolve({size: preset.get(size) or preset["size"] for size in "mnk"}, device)
    return sweeps.matmul_sweep(focus, *(preset[key] for key in ("axis", "start", "stop", "step")))


def _points(name: str, device: Device) -> Iterator[Params]:
    def at(**given: object) -> Params:
        return EXPERIMENTS[name].resolve(given, device)

    if name == "ceilings":
        yield at()
    elif name == "matmul":
        for preset in sweeps.matmul_presets(on_gpu=True).values():
            yield from _along(_preset(preset, device))
        others = [at(layout="nn"), *(at(dtype=dtype) for dtype in ("fp32", "tf32", "fp16", "fp8"))]
        for focus in others:
            yield from _along(sweeps.Sweep(focus, ("m", "n", "k"), tuple(range(512, 6657, 512))))
        for axis in "mnk":
            yield from _along(sweeps.Sweep(at(), (axis,), tuple(range(512, 6657, 512))))
    elif name == "fusion":
        for op in EXPERIMENTS[name].param("op").choices:
            yield from _along(sweeps.fusion_sweep(at(op=op), on_gpu=True))
    elif name == "attention":
        yield from _along(sweeps.attention_sweep(at(), on_gpu=True))
        for focus in (at(causal=True), at(kv_heads=4), at(direction="backward")):
            yield from _along(sweeps.Sweep(focus, ("seq",), tuple(sweeps.doublings(256, 16384, 4))))
    elif name == "kv_cache":
        yield from sharing_schemes(at()).values()
        for axis in ("context", "batch"):
            yield from _along(sweeps.kv_cache_sweep(at(), axis, on_gpu=True))
    elif name == "bmm":
        yield from (at(batch=batch) for batch in sweeps.doublings(1, 1024, 4))
    elif name == "decode":
        for axis in ("context", "batch"):
            yield from _along(sweeps.decode_sweep(at(), axis, on_gpu=True))
    elif name == "linear":
        yield from _along(sweeps.linear_sweep(at(), on_gpu=True))
        yield at(n=4096, k=14336)
    else:
        yield from (at(op=op) for op in EXPERIMENTS[name].param("op").choices)
        yield at(op="matmul", size=128)


def _run(name: str, points: Iterable[Params], *options: str) -> Any:
    """The document that `perfcore run` writes. In this process, all runs share their workers."""
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, f"{name}.csv"), Path(scratch, "run.json")
        with table.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(param.name for param in EXPERIMENTS[name].params)
            writer.writerows(dict.fromkeys(tuple(params.values()) for params in points))
        commands.run(parse(["run", name, "--points", str(table), "--out", str(out), *options]))
        return json.loads(out.read_text("utf-8"))


def _with_tiles(rows: list[Any], device: Device) -> list[Any]:
    """Add the fixed tiles' sweeps, and the kernels that run at each preset's selected point."""
    presets = {name: _preset(p, device) for name, p in sweeps.matmul_presets(on_gpu=True).items()}
    fixed = _run("matmul", _along(presets["Wave cliffs"]), "--variants", ",".join(TILE_VARIANTS))
    named = _run("matmul", [sweep.focus for sweep in presets.values()], "--profile")
    everything = (*rows, *fixed["rows"], *named["rows"])
    return list({result_key(row["variant"], row["params"]): row for row in everything}.values())


def _topic(topic: Topic, device: Device) -> Any:
    """Each axis, each choice but the dtype, and the probes of all those."""
    experiment, source = topic.experiment, sources.live(device)
    points = [point for axis in topic.axes for point in topic.opening_points(device, axis)]
    for param in (each for each in experiment.params if each.name != "dtype"):
        for choice in param.choices:
            points += topic.opening_points(device, **{param.name: choice})
    groups = defaultdict(list)
    for row in source.with_probes(source.predict(points, to_measure=True)):
        groups[row.load, result_key("", row.case.params)].append(row)
    runs = defaultdict(list)  # the variants of a point stay together, to be timed in turn
    for (load, _), rows in groups.items():
        variants = ",".join(dict.fromkeys(row.variant for row in rows))
        runs[("--variants", variants, *["--sustained"] * (load == "sustained"))].append(rows[0])
    documents = [
        _run(experiment.name, (row.case.params for row in rows), *options)
        for options, rows in runs.items()
    ]
    return documents[0] | {"rows": [row for each in documents for row in each["rows"]]}


def _document(name: str, device: Device) -> Any:
    if name in TOPICS:
        return _topic(TOPICS[name], device)
    document = _run(name, _points(name, device))
    if name == "matmul":
        document["rows"] = _with_tiles(document["rows"], device)
    return document


def main() -> None:
    device = local.find("cuda:0")
    sheet = catalogue.identify(device)
    if sheet is None:
        sys.exit(f"{device.name} is not in the catalogue")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else FOLDER) / sheet.key
    usual = [*(each.name for each in RECORDED), *TOPICS, "accuracy"]
    names = chosen_names(sys.argv[2:], usual, "there is no recording of")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name in names:
            path = folder / f"{name}.json.gz"
            if name == "accuracy":
                checking = parse(["accuracy", "--cases", "450", "--out", str(path)])
                checking.command(checking)
            else:
                path.write_bytes(
                    gzip.compress(json.dumps(_document(name, device)).encode(), mtime=0)
                )
    finally:
        sources.shut_down()


if __name__ == "__main__":
    main()
