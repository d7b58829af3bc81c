"""Every experiment. Pages, the command line, tests and benchmarks all start here."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any, Protocol, Self

from perfcore.errors import InputError, quoted
from perfcore.experiments import timed_code
from perfcore.experiments.spec import Experiment

# One line for each declaration in this package. Tabs of a page come in this order.
_DECLARATIONS = (
    "ceilings:CEILINGS",
    "matmul:MATMUL",
    "fusion:FUSION",
    "attention:ATTENTION",
    "kv_cache:KV_CACHE",
    "profiler:PROFILER",
    "decode:DECODE",
    "linear:LINEAR",
    "bmm:BMM",
    "train_step:TRAIN_STEP",
    "generate:GENERATE",
    "precision:PRECISION",
    "accumulation:ACCUMULATION",
    "power:POWER",
    "working_set:WORKING_SET",
    "latency:LATENCY",
    "coalescing:COALESCING",
    "tiling:TILING",
    "elementwise:ELEMENTWISE",
    "overhead:OVERHEAD",
    "divergence:DIVERGENCE",
    "recomputation:SIGMOIDS",
    "recomputation:CHECKPOINTING",
    "copies:COPIES",
    "columnar:COLUMNAR",
    "collectives:RING",
    "convolution:CONVOLUTION",
    "normalisation:NORMALISATION",
)


def declared(line: str) -> Experiment:
    experiment: Experiment = resolve_name(f"{__package__}.{line}")
    return experiment


EXPERIMENTS = {each.name: each for each in map(declared, _DECLARATIONS)}
_TIMER_CODE = ("measure/timer.py", "measure/point.py")

_plugins: Mapping[str, Experiment] = {}


class PluginVersion(Protocol):
    """One version of a user's file. The plugins package makes it."""

    snapshot: Any  # the file's text, and its `digest`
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


def pages() -> dict[str, list[Experiment]]:
    """By a page's title, the experiments that it draws from their declarations."""
    found: dict[str, list[Experiment]] = {}
    for experiment in EXPERIMENTS.values():
        if experiment.page:
            found.setdefault(experiment.page, []).append(experiment)
    return found


def find(name: str) -> Experiment:
    if isinstance(name, PluginName):
        return name.plugin.experiments[name]
    key = name.strip().lower()
    if experiment := EXPERIMENTS.get(key) or _plugins.get(key):
        return experiment
    raise InputError(f"unknown experiment {quoted(name)}; choose {', '.join(everything())}")


@cache
def _hashed(code: tuple[str, ...], users_code: str) -> str:
    digest = hashlib.sha256(users_code.encode())
    for file in (*timed_code.reached_from(code), *_TIMER_CODE):
        digest.update((timed_code.PACKAGE / file).read_bytes())
    return digest.hexdigest()[:12]


def revision(name: str) -> str:
    """A hash of the code that an experiment times, and of the timer."""
    experiment = find(name)
    own = experiment.name
    users_code = own.plugin.snapshot.digest if isinstance(own, PluginName) else ""
    return _hashed(experiment.timed_files, users_code)
