"""How long predicting 1,000 matmul shapes takes: `python benchmarks/predicting.py`."""

import statistics
import time
from random import Random

from perfcore import sources
from perfcore.analysis import mixes
from perfcore.experiments.matmul import MATMUL
from perfcore.hardware.catalogue import DEFAULT_GPU
from perfcore.results.types import Point


def main() -> None:
    source, times_s = sources.predicted(DEFAULT_GPU), []
    for seed in range(9):
        rng = Random(seed)
        shapes = [mixes.products(rng, "bf16", "nt") for _ in range(1000)]
        started = time.perf_counter()
        points = [Point("matmul", MATMUL.resolve(s, source.device), ("torch",)) for s in shapes]
        predicted = [row.predicted_s for row in source.predict(points)]
        times_s.append(time.perf_counter() - started)
        assert all(predicted)
    print(f"1,000 shapes: {statistics.median(times_s) * 1e3:.0f} ms at the median of nine draws")


if __name__ == "__main__":
    main()
