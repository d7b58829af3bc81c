"""`pytest -m gpu` on a card, in two passes, where pytest-xdist is installed.

Most GPU tests check results, and spend their time starting workers and compiling, so they run side
by side. Those marked `alone` judge a timing or fill the card's memory. They follow one at a time,
in a new process, so that nothing of the first pass is left on the card.
"""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from perfcore.hardware import local

_PROCESS_BYTES = 5 * 2**30  # of the card's memory
_FIRST_PASS = "PERFCORE_TEST_FIRST_PASS"  # its process


def run_in_two_passes(config):
    """The exit status, or None where this is an ordinary run."""
    options = config.option
    plain = getattr(options, "numprocesses", "no xdist") is None and not options.collectonly
    if not (plain and options.markexpr == "gpu" and local.gpus()):
        return None
    processes = min(len(os.sched_getaffinity(0)), local.gpus()[0].memory_bytes // _PROCESS_BYTES)
    command = [sys.executable, "-m", "pytest", *config.invocation_params.args]
    together = ["-m", "gpu and not alone", "-n", str(processes), "--dist", "worksteal"]
    first = subprocess.Popen([*command, *together])
    environment = os.environ | {_FIRST_PASS: str(first.pid)}
    second = subprocess.Popen([*command, "-m", "gpu and alone"], env=environment)
    statuses = {first.wait(), second.wait()}
    return max(statuses - {pytest.ExitCode.NO_TESTS_COLLECTED} or statuses)


def wait_for_the_first_pass():
    """The second pass imports and collects its tests meanwhile."""
    if pid := os.environ.pop(_FIRST_PASS, None):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).wait()
