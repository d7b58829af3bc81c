"""Fitting a card's constants to measured times."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import kernel_timing, predict

_Key = TypeVar("_Key")

_NOISE = 0.04  # log errors beyond this count less, so that one odd choice of kernel moves nothing
_PULL = 0.3  # a constant that few probes depend on stays near where the ceilings put it
_FEWEST_FOR_A_SPREAD = 20
_MEASURED_DIRECTLY = ("eager_launch_s", "sustained_share")


class Sample(NamedTuple):
    cost: Cost
    time_s: float


def log_errors(samples: Sequence[Sample], card: Card) -> list[float]:
    predictions = ((predict(sample.cost.kernels, card), sample.time_s) for sample in samples)
    return [math.log(each.time_s / time_s) if each else 0.0 for each, time_s in predictions]


def family_of(cost: Cost, card: Card) -> str:
    """That of its longest kernel."""
    timings = [kernel_timing(call, card) for call in cost.kernels]
    return max(timings, key=lambda timing: timing.launch_s + timing.work_s).family


def minimise(
    errors: Callable[[dict[_Key, float]], list[float]],
    start: Mapping[_Key, float],
    pull: float,
    limits: Callable[[_Key], tuple[float, float]] = lambda key: (1e-300, 1e300),
) -> dict[_Key, float]:
    """The positive values with the least errors. `pull` keeps unconstrained ones near `start`."""
    from scipy.optimize import least_squares  # it takes half a second to import

    # The unknowns are 1 + log(value / start): the solver sizes its first step by them.
    def at(logs: Sequence[float]) -> dict[_Key, float]:
        return {
            key: value * math.exp(log - 1)
            for (key, value), log in zip(start.items(), logs, strict=True)
        }

    def residuals(logs: Sequence[float]) -> list[float]:
        return [*errors(at(logs)), *(pull * (log - 1) for log in logs)]

    if not start:
        return {}
    bounds = [
        [1 + math.log(limits(key)[end]) - math.log(value) for key, value in start.items()]
        for end in (0, 1)
    ]
    first = [min(max(1.0, low + 0.02), high - 0.02) for low, high in zip(*bounds, strict=True)]
    found = least_squares(
        residuals, first, bounds=bounds, loss="soft_l1", f_scale=_NOISE, ftol=1e-4, max_nfev=40
    )
    return at(found.x)


def fit_card(start: Card, samples: Sequence[Sample]) -> Card:
    """The card that best explains `samples`. Its ranges widen where it explains them less well."""

    card_with = start.with_constants
    free = {name: v for name, v in start.constants.items() if name not in _MEASURED_DIRECTLY}
    card = card_with(minimise(lambda values: log_errors(samples, card_with(values)), free, _PULL))
    errors = defaultdict(list)
    for sample, error in zip(samples, log_errors(samples, card), strict=True):
        errors[family_of(sample.cost, card)].append(abs(error))
    seen = {
        family: math.exp(statistics.quantiles(sizes, n=10)[-1])
        for family, sizes in errors.items()
        if len(sizes) >= _FEWEST_FOR_A_SPREAD
    }
    spreads = {name: max(usual, seen.get(name, 1)) for name, usual in start.spreads.items()}
    return replace(card, spreads=spreads)
