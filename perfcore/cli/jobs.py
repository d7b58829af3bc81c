"""Following a measuring job from a terminal."""

import sys
from collections.abc import Sequence

from perfcore.errors import PerfcoreError
from perfcore.experiments.rows import Row
from perfcore.results.types import Measurement, Profile
from perfcore.runner.queue import Job

VIEWER = "command line"


def wait(job: Job, what: str, quiet: bool) -> None:
    """Show progress until the job ends. Ctrl-C ends it early and keeps what has finished."""
    shown, interactive = "", sys.stderr.isatty()
    try:
        while not job.finished.wait(0.1):
            line = f"{what}: {job.done}/{job.total}" + (f", {job.stage}" if interactive else "")
            if line != shown and not quiet:
                print(
                    f"\r\033[K{line}" if interactive else line,
                    end="" if interactive else "\n",
                    file=sys.stderr,
                    flush=True,
                )
                shown = line
    except KeyboardInterrupt:
        job.cancelled = True
    if shown and interactive:
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def attach(rows: Sequence[Row], job: Job) -> None:
    """Only this run's results: an earlier success must not stand in for a failure now."""
    results = list(job.results)
    measurements = {r.key: r for r in results if isinstance(r, Measurement)}
    profiles = {r.key: r for r in results if isinstance(r, Profile)}
    for row in rows:
        row.attach(measurements, profiles)
        if row.measurable and row.measurement is None:
            row.status, row.reason = "failed", "the run stopped before this point"


def raise_if_stopped(job: Job) -> None:
    if job.error:
        raise PerfcoreError(job.error)
    if job.cancelled:
        raise KeyboardInterrupt
