"""The timer's and the memory model's figures on the local GPU.

python benchmarks/figures.py [REFERENCE.csv]

The optional CSV has columns m, n, k, layout and us: bf16 `torch.mm` times taken independently on
the same model of card. Results go to a temporary store.
"""

import csv
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from perfcore import sources
from perfcore.analysis.rows import Row
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.hardware import local
from perfcore.results.types import Point


def _measure(
    experiment: str, variants: Sequence[str], settings: Iterable[Mapping[str, object]]
) -> list[Row]:
    source = sources.live(local.find("cuda:0"))
    resolve = EXPERIMENTS[experiment].resolve
    points = [Point(experiment, resolve(each, source.device), (*variants,)) for each in settings]
    job = source.measure("benchmark", source.rows(points), again=True)
    job.finished.wait()
    rows = [row for row in source.rows(points) if row.measurable]
    failures = [f"{row.variant} {row.case.params}: {row.reason}" for row in rows if not row.time_s]
    if job.error or failures:
        sys.exit(job.error or "\n".join(failures))
    if shared := sum(bool(row.measurement and row.measurement.contended) for row in rows):
        print(f"warning: {shared} of {len(rows)} timings shared the GPU with another process")
    return rows


def _times_s(rows: Iterable[Row]) -> list[float]:
    return [row.time_s or 0 for row in rows]


def _timer(reference: Path) -> None:
    with reference.open(newline="") as file:
        lines = list(csv.DictReader(file))
    shapes = [{name: line[name] for name in ("m", "n", "k", "layout")} for line in lines]
    times_s = _times_s(_measure("matmul", ["torch"], shapes))
    ratios = [s * 1e6 / float(line["us"]) for s, line in zip(times_s, lines, strict=True)]
    within = sum(abs(ratio - 1) <= 0.05 for ratio in ratios) / len(ratios)
    deciles = statistics.quantiles(ratios, n=10)
    print(
        f"timer against the reference: {within:.1%} of {len(ratios)} shapes within 5%; "
        f"ratio p10 {deciles[0]:.3f}, median {deciles[4]:.3f}, p90 {deciles[8]:.3f}"
    )


def _sweep() -> None:
    sizes = [dict.fromkeys("mnk", size) for size in range(256, 6593, 64)]
    first = _times_s(_measure("matmul", ["torch"], sizes))
    started = time.perf_counter()
    second = _times_s(_measure("matmul", ["torch"], sizes))
    print(f"cuBLAS sweep over 256:6592:64 on a warm worker: {time.perf_counter() - started:.1f} s")
    change = statistics.median(abs(b / a - 1) for a, b in zip(first, second, strict=True))
    print(f"its repeat differs by {change:.2%} at the median")


def _attention_memory() -> None:
    names = ("batch", "heads", "kv_heads", "seq", "head_dim", "causal")
    shapes = [(4, 16, 16, 4096, 128, 0), (1, 32, 8, 3001, 128, 1), (1, 2, 1, 1500, 64, 0)]
    shapes += [(3, 12, 12, 200, 64, 1), (2, 6, 2, 1024, 96, 0)]
    settings = [
        dict(zip(names, shape, strict=True), direction=direction)
        for shape, direction in itertools.product(shapes, ("forward", "backward"))
    ]
    rows = _measure("attention", EXPERIMENTS["attention"].choose_variants(), settings)
    worst = max(abs(row.cost.memory_bytes / (row.peak_memory_bytes or 1) - 1) for row in rows)
    print(f"attention memory: the worst of {len(rows)} predictions is off by {worst:.2%}")


def main() -> None:
    device = local.find("cuda:0")
    print(device.name, local.versions(device))
    with tempfile.TemporaryDirectory() as home:
        os.environ["PERFCORE_HOME"] = home
        try:
            if len(sys.argv) > 1:
                _timer(Path(sys.argv[1]))
            _sweep()
            _attention_memory()
        finally:
            sources.shut_down()


if __name__ == "__main__":
    main()
