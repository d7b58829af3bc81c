"""The child that runs Nsight Compute. It holds no CUDA context, and what it starts ends with it."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from perfcore import units
from perfcore.errors import PerfcoreError
from perfcore.hardware import ncu
from perfcore.hardware.device import Device
from perfcore.processes.child import Report
from perfcore.results.types import Point, Profile

REQUEST, FAILURE = "request.pickle", "failure.txt"  # in the folder that the program is given
_PROGRAM = (sys.executable, "-P", "-m", "perfcore.runner.counted")
_LONGEST_NAME = 300


def _text(path: Path) -> str:
    return path.read_text("utf-8", errors="replace") if path.exists() else ""


def count_point(report: Report, point: Point, device: Device) -> list[Profile]:
    """The counters of a point's one variant."""
    (variant,) = point.variants
    if (program := ncu.find()) is None:
        raise PerfcoreError(ncu.MISSING)
    report(f"reading the counters of {variant}")
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch), Path(scratch, "ncu.log")
        (folder / REQUEST).write_bytes(pickle.dumps((point, device)))
        with (folder / "printed").open("wb") as printed:  # a pipe would wait for its last writer
            status = subprocess.call(
                ncu.command(program, device.capability, log, [*_PROGRAM, scratch]),
                stdout=printed,
                stderr=printed,
                env=os.environ | {"LC_ALL": "C"},  # ncu writes numbers in the locale's way
            )
        table, failure, words = map(_text, (log, folder / FAILURE, folder / "printed"))
    ncu.raise_if_refused(table + words)
    kernels = list(ncu.kernels(table, device.capability))
    for kernel in kernels:
        kernel["name"] = units.clipped(kernel["name"], _LONGEST_NAME)
    errors = ncu.errors(f"{table}\n{words}")
    if not failure and (status or errors):
        last_words = [line for line in words.splitlines()[-1:] if not line.startswith("==")]
        failure = " ".join([f"ncu exited with status {status}:", *errors[:2], *last_words])
    elif not failure and not kernels:
        failure = "it launches no kernel, and copies have no counters"
    elif not failure and len(kernels) > ncu.MOST_KERNELS:
        failure = f"it launches over {ncu.MOST_KERNELS:,} kernels, which is the limit"
    reason = units.clipped(failure.rstrip(":"), 500) or None
    case = point.experiment, variant, point.params
    return [Profile(*case, reason=reason, counters=[] if reason else kernels)]
