"""Collectives on a ring of n ranks, whose tensor is cut into n chunks.

In each hop, every rank sends one chunk to the next. A reduce-scatter and an all-gather each take
n − 1 hops, and an all-reduce is one and then the other.
"""

from dataclasses import dataclass
from typing import NamedTuple

_LAPS = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2}
COLLECTIVES = (*_LAPS,)
ASSUMED_HOP_S = 1e-6


@dataclass(frozen=True)
class Exchange:
    """What one rank sends."""

    collectives: int = 0
    hops: int = 0
    sent_bytes: float = 0

    def __add__(self, other: "Exchange") -> "Exchange":
        return Exchange(
            self.collectives + other.collectives,
            self.hops + other.hops,
            self.sent_bytes + other.sent_bytes,
        )


@dataclass(frozen=True)
class Link:
    bandwidth_bytes_per_s: float  # from one rank to the next, one way
    latency_s: float = ASSUMED_HOP_S  # per hop

    def time_s(self, exchange: Exchange) -> float:
        return exchange.hops * self.latency_s + exchange.sent_bytes / self.bandwidth_bytes_per_s


def ring(collective: str, tensor_bytes: float, ranks: int, count: int = 1) -> Exchange:
    """`count` collectives, each on a tensor that has `tensor_bytes` when it is whole."""
    if ranks == 1:
        return Exchange()
    hops = count * _LAPS[collective] * (ranks - 1)
    return Exchange(count, hops, hops * tensor_bytes / ranks)


class RingState(NamedTuple):
    # For each rank and chunk, how many ranks' shares have been added into it. 0 is not held.
    shares: tuple[tuple[int, ...], ...]
    received: tuple[int, ...] = ()  # the chunk that each rank has just been sent
    adding: bool = False


def ring_states(collective: str, ranks: int) -> list[RingState]:
    """The start, and the state after each hop. Rank r is left with the sum of chunk r."""
    gathering = collective == "all_gather"
    held = [[ranks * (r == c) if gathering else 1 for c in range(ranks)] for r in range(ranks)]
    states = [RingState((*map(tuple, held),))]
    laps = {"all_gather": [False], "reduce_scatter": [True], "all_reduce": [True, False]}
    for adding in laps[collective]:
        for hop in range(ranks - 1):
            before = states[-1].shares
            received = [(rank - 1 - hop - adding) % ranks for rank in range(ranks)]
            for rank, chunk in enumerate(received):
                held[rank][chunk] = before[rank - 1][chunk] + adding * before[rank][chunk]
            states.append(RingState((*map(tuple, held),), (*received,), adding))
    return states
