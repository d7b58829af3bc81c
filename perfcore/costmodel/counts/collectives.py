"""Collectives among n ranks, whose tensor is cut into n chunks.

In each hop of a ring, every rank sends one chunk to the next. A reduce-scatter and an all-gather
each take n − 1 hops, and an all-reduce is one and then the other. An all-to-all needs no ring:
each of its n − 1 hops sends a chunk straight to another rank.
"""

from dataclasses import dataclass
from typing import NamedTuple

_LAPS = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2, "all_to_all": 1}
COLLECTIVES = (*_LAPS,)


class Collective(NamedTuple):
    name: str
    tensor_bytes: float  # when it is whole; in an all-to-all, what each rank starts with
    ranks: int

    @property
    def hops(self) -> int:
        return _LAPS[self.name] * (self.ranks - 1)

    @property
    def sent_bytes(self) -> float:
        """By each rank. Over the time, it is the bus bandwidth that nccl-tests reports."""
        return self.hops * self.tensor_bytes / self.ranks


@dataclass(frozen=True)
class Exchange:
    """The collectives of a step, each with its count."""

    calls: tuple[tuple[Collective, int], ...] = ()

    def __add__(self, other: "Exchange") -> "Exchange":
        return Exchange(self.calls + other.calls)

    @property
    def collectives(self) -> int:
        return sum(count for _, count in self.calls)

    @property
    def sent_bytes(self) -> float:
        return sum(count * call.sent_bytes for call, count in self.calls)


def ring(collective: str, tensor_bytes: float, ranks: int, count: int = 1) -> Exchange:
    return Exchange(((Collective(collective, tensor_bytes, ranks), count),) if ranks > 1 else ())


class RingState(NamedTuple):
    # For each rank and chunk, how many ranks' shares have been added into it. 0 is not held.
    shares: tuple[tuple[int, ...], ...]
    received: tuple[int, ...] = ()  # the chunk that each rank has just been sent
    adding: bool = False


def ring_states(collective: str, ranks: int) -> list[RingState]:
    """The start, and the state after each hop. Rank r is left with the sum of chunk r.

    In an all-to-all, chunk c stands for what rank c has for this rank.
    """
    gathering = collective in ("all_gather", "all_to_all")
    held = [[ranks * (r == c) if gathering else 1 for c in range(ranks)] for r in range(ranks)]
    states = [RingState((*map(tuple, held),))]
    laps = {"reduce_scatter": [True], "all_reduce": [True, False]}
    for adding in laps.get(collective, [False]):
        for hop in range(ranks - 1):
            before = states[-1].shares
            received = [(rank - 1 - hop - adding) % ranks for rank in range(ranks)]
            for rank, chunk in enumerate(received):
                held[rank][chunk] = before[rank - 1][chunk] + adding * before[rank][chunk]
            states.append(RingState((*map(tuple, held),), (*received,), adding))
    return states
