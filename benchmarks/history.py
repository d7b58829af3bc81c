"""How the store and run files scale: `python benchmarks/history.py`. It uses a temporary store."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from perfcore import sources, units
from perfcore.results import history, run_files
from perfcore.results.compare import Comparison
from perfcore.results.store import Store

RUNS, ROWS_PER_RUN = 500, 100
_T = TypeVar("_T")


def timed(what: str, work: Callable[[], _T]) -> _T:
    started_s = time.perf_counter()
    result = work()
    print(f"{what}: {units.duration(time.perf_counter() - started_s)}")
    return result


def main(path: Path) -> None:
    card, store = sources.RecordedSource("h100-sxm"), Store(path)
    like = next(iter(card.measurements("matmul").values()))
    for run in range(RUNS):
        sizes = range(run * ROWS_PER_RUN, (run + 1) * ROWS_PER_RUN)
        results = [replace(like, params=like.params | {"m": m}) for m in sizes]
        store.add(card.device, card.versions, "revision", results)
        history.rename(store, str(run + 1), f"run {run}")
    print(f"{RUNS * ROWS_PER_RUN:,} rows in {RUNS} runs: {units.size(path.stat().st_size)}")
    timed("open and check", lambda: Store(path))
    timed("list", lambda: history.in_store(store))
    contents = timed("load them all", lambda: history.load(store, "all-1"))
    timed("compare", lambda: Comparison(contents, contents))
    data = contents.exported("json").encode()
    timed(f"read their {units.size(len(data))} run file", lambda: run_files.parse(data, "run"))
    with path.open("r+b") as file:
        file.write(bytes(100))
    timed("salvage", lambda: Store(path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "results.sqlite"))
