"""One viewer's traces, held in a child process so that reading them stalls nobody else."""

import os
from functools import cache, partial
from pathlib import Path

from perfcore.errors import InputError
from perfcore.processes import child
from perfcore.traces.bundles import read_all
from perfcore.traces.report import Report, Run
from perfcore.traces.timeline import Timeline, Window

_READING_SHARE = 0.8  # of the whole wait
_runs: list[Run] = []


def load(stage: child.Report, files: list[tuple[str, Path]]) -> tuple[list[str], list[str]]:
    """The traces' labels, and why any file was refused. Each stage begins with the share done."""
    os.nice(10)  # pages and timings come first
    traces, refusals = [], []

    def advance(number: int, share: float) -> None:
        stage(f"{_READING_SHARE * (number + share) / len(files):.3f} Reading")

    for number, (label, path) in enumerate(files):
        try:
            traces += read_all(path, label, partial(advance, number))
        except InputError as error:
            refusals.append(str(error))
    stage(f"{_READING_SHARE} Analysing")
    _runs.append(Run(traces))
    return list(_runs[0].traces), refusals


def report(stage: child.Report, label: str, gpu: str | None) -> Report:
    return _runs[0].report(label, gpu)


@cache
def _timeline(label: str) -> Timeline:
    return Timeline(_runs[0].traces[label])


def window(stage: child.Report, label: str, start_s: float, end_s: float) -> Window:
    return _timeline(label).window(start_s, end_s)
