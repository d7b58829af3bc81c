"""Following a measuring job from a terminal."""

import argparse
import sys
import threading
from collections.abc import Callable, Sequence

from perfcore.analysis.rows import Row
from perfcore.errors import PerfcoreError, warn
from perfcore.hardware import local
from perfcore.probe_run import ProbeRun
from perfcore.results.types import Point
from perfcore.runner.queue import Job
from perfcore.sources import LiveSource, attach_results

VIEWER = "command line"


def say_if_gpu_is_unused(arguments: argparse.Namespace) -> None:
    """For a command that measures on the default device."""
    by_default = getattr(arguments, "device", "") is None and not getattr(arguments, "gpu", None)
    if by_default and (notice := local.cpu_notice()):
        warn(notice)


def show_progress(line: str) -> None:
    """On a terminal only, in place of the line before it. An empty one clears it."""
    if sys.stderr.isatty():
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)


def _follow(finished: threading.Event, describe: Callable[[bool], str], quiet: bool) -> bool:
    """Show progress until `finished`; False on Ctrl-C. A log gets `describe`'s brief form."""
    shown, interactive = "", sys.stderr.isatty()
    try:
        while not finished.wait(0.1):
            if (line := describe(not interactive)) != shown and not quiet:
                sys.stderr.write(f"\r\033[K{line}" if interactive else f"{line}\n")
                sys.stderr.flush()
                shown = line
    except KeyboardInterrupt:
        return False
    finally:
        if shown:
            show_progress("")
    return True


def wait(job: Job, what: str, quiet: bool) -> None:
    """Ctrl-C ends the job early and keeps what has finished."""

    def describe(brief: bool) -> str:
        stage = "" if brief and not job.ahead else f", {job.stage}"
        return f"{what}: {job.done}/{job.total}{stage}"

    if not _follow(job.finished, describe, quiet):
        job.cancelled = True
    for notice in job.notices:
        warn(notice)


def see_through(run: ProbeRun, what: str, quiet: bool) -> bool:
    """Wait for the run's end. Ctrl-C cancels it, and then this is False."""

    def describe(brief: bool) -> str:
        stage = run.progress[1]
        return f"{what}: {stage.partition(':')[0] if brief else stage}"

    if not (finished := _follow(run.finished, describe, quiet)):
        run.cancel()
        run.finished.wait()
    return finished


def measure(
    source: LiveSource,
    points: Sequence[Point],
    what: str,
    quiet: bool,
    profile: bool | None = False,
) -> tuple[list[Row], Job]:
    """The rows of `points`, all timed afresh, and the job, which may have stopped early."""
    planned = source.predict(points, to_measure=True)
    wait(job := source.measure(VIEWER, planned, again=True, profile=profile), what, quiet)
    rows = source.predict(points, to_measure=True)  # the job may have timed ceilings or probes
    attach_results(rows, job)
    return rows, job


def measure_ceilings(source: LiveSource, quiet: bool) -> None:
    if lacking := source.lacking_ceilings():
        job = source.measure(VIEWER, lacking)
        wait(job, "measuring this device's ceilings first", quiet)
        if job.cancelled or not job.results:  # if only the store failed, the next job will say so
            raise_if_stopped(job)


def raise_if_stopped(job: Job) -> None:
    if job.error:
        raise PerfcoreError(job.error)
    if job.cancelled:
        raise KeyboardInterrupt
