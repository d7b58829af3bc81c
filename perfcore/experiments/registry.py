"""Every experiment. Pages, the command line, tests and benchmarks all start here."""

import hashlib
from functools import cache
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.bmm import BMM
from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.decode import DECODE
from perfcore.experiments.fusion import FUSION
from perfcore.experiments.kv_cache import KV_CACHE
from perfcore.experiments.linear import LINEAR
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.profiler import PROFILER
from perfcore.experiments.spec import Experiment

EXPERIMENTS = {
    e.name: e
    for e in (CEILINGS, MATMUL, FUSION, ATTENTION, KV_CACHE, PROFILER, DECODE, LINEAR, BMM)
}
_SHARED_CODE = ("measure/timer.py", "measure/point.py", "workloads/base.py", "kernels/_launch.py")


def find(name: str) -> Experiment:
    try:
        return EXPERIMENTS[name.strip().lower()]
    except KeyError:
        choices = ", ".join(EXPERIMENTS)
        raise InputError(f"unknown experiment {quoted(name)}; choose {choices}") from None


@cache
def revision(name: str) -> str:
    """A hash of the code that an experiment times, and of the timer."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in (*EXPERIMENTS[name].code, *_SHARED_CODE):
        digest.update((package / path).read_bytes())
    return digest.hexdigest()[:12]
