"""Refresh the shipped recording of the local GPU: `python scripts/record.py [FOLDER]`.

It lists the points that the pages open on, and has `perfcore run` measure them.
"""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from perfcore.experiments import sweeps
from perfcore.experiments.kv_cache import sharing_schemes
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.results.recorded import FOLDER
from perfcore.results.types import Params


def _along(sweep: sweeps.Sweep) -> Iterator[Params]:
    return map(sweep.at, sweep.positions())


def _points(name: str, device: Device) -> Iterator[Params]:
    def at(**given: object) -> Params:
        return EXPERIMENTS[name].resolve(given, device)

    if name == "ceilings":
        yield at()
    elif name == "matmul":
        for preset in sweeps.matmul_presets(on_gpu=True).values():
            focus = at(**{size: preset.get(size) or preset["size"] for size in "mnk"})
            span = (preset[key] for key in ("axis", "start", "stop", "step"))
            yield from _along(sweeps.matmul_sweep(focus, *span))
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
    else:
        yield from (at(op=op) for op in EXPERIMENTS[name].param("op").choices)
        yield at(op="matmul", size=128)


def main() -> None:
    device = local.find("cuda:0")
    sheet = catalogue.identify(device)
    if sheet is None:
        sys.exit(f"{device.name} is not in the catalogue")
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else FOLDER) / sheet.key
    folder.mkdir(parents=True, exist_ok=True)
    for name, experiment in EXPERIMENTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            points = Path(scratch, f"{name}.csv")
            with points.open("w", newline="") as file:
                writer = csv.writer(file)
                writer.writerow(param.name for param in experiment.params)
                writer.writerows(dict.fromkeys(tuple(p.values()) for p in _points(name, device)))
            options = ["--points", str(points), "--out", str(folder / f"{name}.json.gz")]
            subprocess.run([sys.executable, "-m", "perfcore", "run", name, *options], check=True)


if __name__ == "__main__":
    main()
