"""Public runs of serving engines, and the fit of the engines' overheads to them.

docs/development.md describes the file and credits its source. It is not shipped.
"""

import csv
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from perfcore import files, sources
from perfcore.llm.configs import load
from perfcore.llm.serving.overheads import ENGINES_OWN, SCHEDULERS, Overheads
from perfcore.llm.serving.plan import ServingPlan, Settings, plan_for
from perfcore.llm.serving.step_times import PredictedTimes

Floats = NDArray[np.float64]
Engines = Mapping[str, Overheads]

_MAX_BYTES = 10**7
_GROUP = ("model", "gpu", "engine", "weights", "tp", "ep")
# How hard a number is drawn to its round start, and an engine's to that of all three.
_PULL, _RATIO_PULL, _ENGINE_PULL = 0.1, 0.3, 0.4
_TTFT_WEIGHT = 0.35  # its noise is about three times TPOT's


class PublicRun(NamedTuple):
    group: tuple[str, ...]  # the values of `_GROUP`
    plan: ServingPlan
    ttft_s: float
    tpot_s: float

    @property
    def held_out(self) -> bool:
        """About a third of the deployments, each with all of its loads, which no fit is given."""
        return zlib.crc32(" ".join(self.group).encode()) % 3 == 0

    @property
    def capped(self) -> bool:
        """Its own figures show that the server ran a small part of the clients, and not for
        want of memory. The file does not give the limit that it was started with."""
        settings, decoding_s = self.plan.settings, self.plan.settings.output_tokens * self.tpot_s
        running_share = decoding_s / (self.ttft_s + decoding_s)
        clients = settings.concurrency or 0
        return running_share * clients < min(clients, self.plan.room.requests) / 3.5


def read(path: Path) -> list[PublicRun]:
    runs, preset = [], cache(load.from_preset)
    for row in csv.DictReader(files.read_text(path, _MAX_BYTES).splitlines()):
        counts = ("tp", "ep", "concurrency", "input_tokens", "output_tokens")
        given: dict[str, Any] = {name: int(row[name]) for name in counts}
        settings = Settings(row["engine"], row["weights"], **given)
        plan = plan_for(preset(row["model"]), sources.predicted(row["gpu"]).card(), settings)
        group = tuple(row[name] for name in _GROUP)
        runs.append(PublicRun(group, plan, float(row["ttft_s"]), float(row["tpot_s"])))
    return runs


def log_errors(runs: Sequence[PublicRun], engines: Engines) -> Floats:
    """(run, 2): the logarithm of predicted over measured, for TTFT and TPOT."""
    times, ratios = {}, []
    for group, plan, ttft_s, tpot_s in runs:
        if group not in times:
            engine = plan.settings.engine
            times[group] = PredictedTimes(plan.deployment, engine, engines[engine])
        outcome = plan.outcome_with(times[group])
        ratios.append(((outcome.ttft_s or np.inf) / ttft_s, outcome.tpot_s / tpot_s))
    return np.log(ratios).reshape(-1, 2)


def _engines(logs: Floats) -> dict[str, Overheads]:
    """The logs of factors on the round values: first those of all engines, then each one's own."""
    start = np.array(astuple(Overheads()))
    own = np.zeros((len(SCHEDULERS), len(start)))
    own[:, :ENGINES_OWN] = logs[len(start) :].reshape(len(SCHEDULERS), -1)
    values = start * np.exp(logs[: len(start)] + own)
    return {name: Overheads(*row) for name, row in zip(SCHEDULERS, values.tolist(), strict=True)}


def _softened(errors: Floats, scale: float) -> Floats:
    """Its square grows only linearly past `scale`, so that a few odd runs do not steer the fit."""
    bounded = errors.clip(-1, 1)
    return np.asarray(bounded / (1 + (bounded / scale) ** 2) ** 0.25)


def fit(runs: Sequence[PublicRun]) -> dict[str, Overheads]:
    ratios = np.array([each.name.endswith("ratio") for each in fields(Overheads)])
    own_pulls = np.where(ratios, _ENGINE_PULL, _ENGINE_PULL / 1.5)[:ENGINES_OWN]
    pulls = np.r_[np.where(ratios, _RATIO_PULL, _PULL), np.tile(own_pulls, len(SCHEDULERS))]

    @cache  # most of the numbers that a derivative moves are one engine's alone
    def misses(engine: str, overheads: Overheads) -> Floats:
        own = [run for run in runs if run.plan.settings.engine == engine]
        ttft, tpot = log_errors(own, {engine: overheads}).T
        return np.asarray(np.r_[_TTFT_WEIGHT * _softened(ttft, 0.15), _softened(tpot, 0.08)])

    def residuals(logs: Floats) -> Floats:
        return np.concatenate([*(misses(*each) for each in _engines(logs).items()), pulls * logs])

    return _engines(least_squares(residuals, np.zeros(len(pulls)), ftol=1e-3, max_nfev=15).x)


def left_out_errors(runs: Sequence[PublicRun], by: Callable[[PublicRun], str]) -> Floats:
    """Each run's `log_errors`, under a fit to the runs that differ from it in `by`."""
    errors, keys = np.zeros((len(runs), 2)), np.array([by(run) for run in runs])
    for key in sorted(set(keys)):
        own = [run for run in runs if by(run) == key]
        errors[keys == key] = log_errors(own, fit([run for run in runs if by(run) != key]))
    return errors


def model_of(run: PublicRun) -> str:
    return run.group[0]


def card_of(run: PublicRun) -> str:
    return run.group[1]
