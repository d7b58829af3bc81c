"""The online softmax on one row of numbers, block by block, as the attention kernels run it."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class State(NamedTuple):
    """What is known after a block of keys."""

    seen: int
    maximum: float
    rescale: float  # what the earlier sum and accumulator were multiplied by
    block_sum: float  # Σ exp(score − maximum) over this block
    block_acc: float  # the same, each term times its value
    total: float
    acc: float

    @property
    def output(self) -> float:
        return self.acc / self.total


def online_softmax(scores: Sequence[float], values: Sequence[float], block: int) -> list[State]:
    """The state before any key, and after each block."""
    states = [State(0, -math.inf, 1.0, 0.0, 0.0, 0.0, 0.0)]
    for start in range(0, len(scores), block):
        last, these = states[-1], scores[start : start + block]
        maximum = max(last.maximum, *these)
        rescale = math.exp(last.maximum - maximum)
        weights = [math.exp(score - maximum) for score in these]
        added = sum(weights), sum(w * v for w, v in zip(weights, values[start:], strict=False))
        running = last.total * rescale + added[0], last.acc * rescale + added[1]
        states.append(State(start + len(these), maximum, rescale, *added, *running))
    return states


def softmax(scores: Sequence[float]) -> list[float]:
    """The ordinary way, with every score at hand."""
    weights = [math.exp(score - max(scores)) for score in scores]
    return [weight / sum(weights) for weight in weights]
