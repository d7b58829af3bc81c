"""Fitting numbers to measured times: a card's constants here, and its kernels' in scripts/."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from perfcore.costmodel.card import Card
from perfcore.costmodel.fits import HOPPER
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import kernel_timing, predict

_Key = TypeVar("_Key")

_NOISE = 0.04  # log errors beyond this count less, so that one odd choice of kernel moves nothing
_STEP = 1e-3  # of a logarithm, for its derivative
_PULL = 0.3  # a constant that few probes depend on stays near where the ceilings put it
_FEWEST_FOR_A_SPREAD = 20
_UNPROBED_SPREAD = 0.15  # a log ratio, added where kernels that were fitted on Hopper run elsewhere
_MEASURED_DIRECTLY = ("eager_launch_s", "sustained_share")


def log_error(cost: Cost, time_s: float, card: Card) -> float:
    prediction = predict(cost.kernels, card)
    return math.log(prediction.time_s / time_s) if prediction else 0.0


def loss(errors: Iterable[float]) -> float:
    """What `minimise` minimises. It is close to the sum of the errors' sizes."""
    return sum(math.hypot(error, _NOISE) - _NOISE for error in errors)


def errors_by_family(timings: Iterable[tuple[Cost, float, Card]]) -> dict[str, list[float]]:
    """The size of each log error, under the family of the call's longest kernel."""
    errors = defaultdict(list)
    for cost, time_s, card in timings:
        kernels = [kernel_timing(call, card) for call in cost.kernels]
        longest = max(kernels, key=lambda timing: timing.launch_s + timing.work_s)
        errors[longest.family].append(abs(log_error(cost, time_s, card)))
    return errors


def minimise(
    errors: Callable[[dict[_Key, float], Sequence[int]], list[float]],
    start: Mapping[_Key, float],
    users: Mapping[_Key, Sequence[int]],
    pull: float,
    limits: Callable[[_Key], tuple[float, float]] = lambda key: (1e-300, 1e300),
    tolerance: float = 1e-4,
) -> dict[_Key, float]:
    """The positive values with the least errors. `pull` keeps unconstrained ones near `start`.

    `errors` gives those of the chosen timings, and `users` the timings that depend on each value.
    """
    import numpy as np
    from scipy.optimize import least_squares  # it takes half a second to import

    used = sorted({index for indices in users.values() for index in indices})

    # The unknowns are 1 + log(value / start): the solver sizes its first step by them.
    def at(logs: Sequence[float]) -> dict[_Key, float]:
        return {key: start[key] * math.exp(log - 1) for key, log in zip(start, logs, strict=True)}

    def residuals(logs: Sequence[float]) -> list[float]:
        return [*errors(at(logs), used), *(pull * (log - 1) for log in logs)]

    def jacobian(logs: Sequence[float]) -> Any:
        values, slopes = at(logs), np.zeros((len(used), len(start)))
        before = np.array(errors(values, used))
        for column, (key, value) in enumerate(values.items()):
            rows = np.searchsorted(used, users[key])
            after = errors(values | {key: value * math.exp(_STEP)}, users[key])
            slopes[rows, column] = (after - before[rows]) / _STEP
        return np.vstack([slopes, pull * np.eye(len(start))])

    low, high = (
        np.array([1 + math.log(limits(key)[end]) - math.log(v) for key, v in start.items()])
        for end in (0, 1)
    )
    first = np.clip(1.0, low + 0.02, high - 0.02)
    options = {"loss": "soft_l1", "f_scale": _NOISE, "ftol": tolerance, "max_nfev": 25}
    return at(least_squares(residuals, first, jacobian, (low, high), **options).x)


def fit_card(start: Card, timings: Sequence[tuple[Cost, float]]) -> Card:
    """The card that best explains `timings`. Its ranges widen where it explains them less well."""

    def errors(values: Mapping[str, float], indices: Sequence[int]) -> list[float]:
        card = start.with_constants(values)
        return [log_error(*timings[index], card) for index in indices]

    free = {name: v for name, v in start.constants.items() if name not in _MEASURED_DIRECTLY}
    users = dict.fromkeys(free, range(len(timings)))
    card = start.with_constants(minimise(errors, free, users, _PULL))
    seen = {
        family: math.exp(statistics.quantiles(sizes, n=10)[-1])
        for family, sizes in errors_by_family((*each, card) for each in timings).items()
        if len(sizes) >= _FEWEST_FOR_A_SPREAD
    }
    more = 0 if start.fit.architecture == HOPPER else _UNPROBED_SPREAD
    spreads = {
        name: max(usual, seen[name])
        if name in seen
        else math.exp(math.hypot(math.log(usual), more))
        for name, usual in start.fit.spreads.items()
    }
    return replace(card, spreads=spreads)
