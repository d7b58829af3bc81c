"""Every experiment. Pages, the command line, tests and benchmarks all start here."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol, Self

from perfcore.errors import InputError, quoted
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.bmm import BMM
from perfcore.experiments.ceilings import CEILINGS
from perfcore.experiments.decode import DECODE
from perfcore.experiments.fusion import FUSION
from perfcore.experiments.generate import GENERATE
from perfcore.experiments.kv_cache import KV_CACHE
from perfcore.experiments.linear import LINEAR
from perfcore.experiments.listing import TOPICS
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.profiler import PROFILER
from perfcore.experiments.spec import Experiment
from perfcore.experiments.train_step import TRAIN_STEP
from perfcore.plugins.snapshot import Snapshot

# Recordings hold these. Those of a whole model are for checking a plan on one's own card.
RECORDED = (CEILINGS, MATMUL, FUSION, ATTENTION, KV_CACHE, PROFILER, DECODE, LINEAR, BMM)
EXPERIMENTS = {each.name: each for each in (*RECORDED, TRAIN_STEP, GENERATE)}
EXPERIMENTS |= {name: topic.experiment for name, topic in TOPICS.items()}
_SHARED_CODE = ("measure/timer.py", "measure/point.py", "workloads/base.py", "kernels/_launch.py")

_plugins: Mapping[str, Experiment] = {}


class PluginVersion(Protocol):
    snapshot: Snapshot
    experiments: dict[str, Experiment]


class PluginName(str):
    """The name of a user's experiment, tied to one version of their file.

    A point keeps it from the page through the queue and the worker to the store. So the code
    that runs and the revision that is stored agree, even if the file is edited on the way.
    """

    plugin: PluginVersion

    def __new__(cls, name: str, plugin: PluginVersion) -> Self:
        self = super().__new__(cls, name)
        self.plugin = plugin
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PluginName, (str(self), self.plugin)

    def __deepcopy__(self, memo: object) -> str:
        return str(self)  # a result on its way to JSON


def set_plugins(experiments: Iterable[Experiment]) -> None:
    global _plugins
    _plugins = {experiment.name: experiment for experiment in experiments}


def everything() -> dict[str, Experiment]:
    """The built-in experiments, then those of the plugins that are loaded."""
    return {**EXPERIMENTS, **_plugins}


def find(name: str) -> Experiment:
    if isinstance(name, PluginName):
        return name.plugin.experiments[name]
    key = name.strip().lower()
    if experiment := EXPERIMENTS.get(key) or _plugins.get(key):
        return experiment
    raise InputError(f"unknown experiment {quoted(name)}; choose {', '.join(everything())}")


@cache
def _hashed(code: tuple[str, ...], users_code: str) -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(users_code.encode())
    for path in (*code, *_SHARED_CODE):
        digest.update((package / path).read_bytes())
    return digest.hexdigest()[:12]


def revision(name: str) -> str:
    """A hash of the code that an experiment times, and of the timer."""
    experiment = find(name)
    own = experiment.name
    return _hashed(
        experiment.code, own.plugin.snapshot.digest if isinstance(own, PluginName) else ""
    )
