"""Seeded requests: Poisson arrivals, and lengths drawn evenly around their means."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Requests:
    arrival_s: Floats  # ascending
    prompt_tokens: Ints  # the shared prefix included
    output_tokens: Ints


@dataclass(frozen=True)
class Traffic:
    prompt_tokens: int  # mean, after the prefix
    output_tokens: int  # mean
    spread: float = 0.0  # lengths lie within this share of their mean
    prefix_tokens: int = 0  # the same at the start of every prompt
    seed: int = 0

    def _bounds(self, mean: int) -> tuple[int, int]:
        reach = min(mean - 1, round(mean * self.spread))
        return mean - reach, mean + reach

    @property
    def longest_tokens(self) -> int:
        own = self._bounds(self.prompt_tokens)[1] + self._bounds(self.output_tokens)[1]
        return self.prefix_tokens + own

    def _lengths(self, mean: int, count: int, generator: np.random.Generator) -> Ints:
        """Evenly spaced and shuffled, so that a short run still has the mean that was asked for."""
        low, high = self._bounds(mean)
        quantiles = (generator.permutation(count) + 0.5) / count
        return low + (quantiles * (high - low + 1)).astype(np.int64)

    def draw(self, count: int, rate_per_s: float | None = None) -> Requests:
        """Without a rate, all are waiting at the start.

        One seed gives the same requests at every rate, so comparisons share their luck.
        """
        gaps, prompts, outputs = np.random.default_rng(self.seed).spawn(3)
        arrival_s = np.zeros(count)
        if rate_per_s is not None:
            arrival_s = gaps.exponential(1 / rate_per_s, count).cumsum()
        own = self._lengths(self.prompt_tokens, count, prompts)
        output_tokens = self._lengths(self.output_tokens, count, outputs)
        return Requests(arrival_s, self.prefix_tokens + own, output_tokens)
