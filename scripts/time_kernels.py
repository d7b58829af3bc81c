"""Time random kernels on this card, for the fit: `python scripts/time_kernels.py FILE [SECONDS]`.

Keep FILE as timings/GPU-NAME.json.gz, where scripts/fit_kernels.py finds it. Its name seeds the
draw, so give each file another.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from random import Random

from perfcore import files, sources
from perfcore.analysis import accuracy, mixes
from perfcore.experiments import registry
from perfcore.hardware import local
from perfcore.results.types import Measurement, Params, Point

_ACCURACY_CASES = 1500
_ROUNDS = 40
_WIDTHS = (128, 512, 1024, 2048, 3072, 4096, 8192, 16384, 32768)


def _rarer_cases(rng: Random) -> Iterator[tuple[str, Params, tuple[str, ...]]]:
    """One of each kind of kernel that `perfcore accuracy` seldom or never draws."""
    for mix in (mixes.llm, mixes.aligned, mixes.ragged):
        yield "matmul", mix(rng), ("triton",)
    yield "matmul", mixes.products(rng, "fp32", "nt"), ("torch", "triton")
    yield "matmul", mixes.products(rng, "fp32", "nt") | {"m": 1}, ("torch",)
    for op in ("softmax", "rmsnorm"):
        rows = {"op": op, "width": rng.choice(_WIDTHS)}
        yield "fusion", mixes.pointwise(rng) | rows, ("eager", "builtin", "triton")
    layer = mixes.llm(rng)
    sizes = {"tokens": 2 ** rng.randint(0, 8), "n": layer["n"], "k": layer["k"]}
    yield "linear", sizes, ("int8", "int4")


def main() -> None:
    path, limit_s = Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else None
    files.check_destination(path)
    device, rng = local.find(), Random(path.name)
    source = sources.live(device)
    points = [each.point for each in accuracy.draw(device, rng.randrange(10**9), _ACCURACY_CASES)]
    points += [
        Point(name, registry.find(name).resolve(given, device), variants)
        for _ in range(_ROUNDS)
        for name, given, variants in _rarer_cases(rng)
    ]
    rng.shuffle(points)  # so that a run which is cut short has some of each kind
    job = source.probe("timings", source.predict(points, to_measure=True))
    if not job.finished.wait(limit_s):
        source.queue.cancel("timings")
    rows = [
        {"experiment": m.experiment, "variant": m.variant, "params": m.params}
        | {"time_s": float(f"{m.time_s:.4g}")}
        for m in list(job.results)
        if isinstance(m, Measurement) and m.time_s and not (m.throttle or m.contended)
    ]
    document = {"device": asdict(device), "versions": dict(source.versions), "rows": rows}
    files.write(path, json.dumps(document, separators=(",", ":")))
    print(f"kept {len(rows):,} timings in {path}", job.error or "")
    sources.shut_down()


if __name__ == "__main__":
    main()
