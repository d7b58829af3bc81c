"""Predicted step times, interpolated so that a simulation can ask for many thousands."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.forward import ForwardPass, decode

_KNOT_BITS = 3  # four knots to each doubling, and every whole number up to 8


class StepTimes(Protocol):
    def prefill_s(self, prompt_tokens: int) -> float: ...

    def decode_s(self, batch: int, context: float) -> float: ...


def _between_knots(exact: Callable[[int], float], at: float) -> float:
    whole = int(at)
    gap = 1 << max(0, whole.bit_length() - _KNOT_BITS)
    below = whole - whole % gap
    low = exact(below)
    return low if at == below else low + (exact(below + gap) - low) * (at - below) / gap


class PredictedTimes:
    """`reused_tokens` at the start of each prompt are already in the cache."""

    def __init__(self, deployment: Deployment, reused_tokens: int = 0) -> None:
        @cache
        def exact_prefill_s(new: int) -> float:
            return deployment.time(ForwardPass(1, new, reused_tokens + new, decoding=False)).time_s

        @cache
        def exact_s(batch: int, context: int) -> float:
            return deployment.time(decode(batch, context)).time_s

        @cache
        def by_context(batch: int) -> Callable[[int], float]:
            return cache(lambda context: _between_knots(lambda n: exact_s(n, context), batch))

        self._prefill_s = cache(
            lambda tokens: _between_knots(exact_prefill_s, tokens - reused_tokens)
        )
        self._by_context = by_context

    def prefill_s(self, prompt_tokens: int) -> float:
        return self._prefill_s(prompt_tokens)

    def decode_s(self, batch: int, context: float) -> float:
        """`context` is the mean over the batch."""
        return _between_knots(self._by_context(batch), context)
