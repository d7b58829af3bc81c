"""Speculative decoding: a small model drafts tokens, and the large one checks them in one pass.

Each drafted token is accepted with one fixed probability, up to the first that is not. The check
itself always yields one more.
"""

from dataclasses import dataclass

import numpy as np

from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.llm.inference.forward import decode

MAX_DRAFT_TOKENS = 16
ROUNDS = 20_000


def expected_tokens(acceptance: float, drafted: int) -> float:
    """Per round: 1 + a + … + a^k."""
    if acceptance == 1:
        return drafted + 1
    return (1 - acceptance ** (drafted + 1)) / (1 - acceptance)


def simulated_tokens(acceptance: float, seed: int) -> list[float]:
    """The mean tokens per round, for each draft length from 0. All share the same draws."""
    alive, tokens = np.ones(ROUNDS, bool), [1.0]
    for draws in np.random.default_rng(seed).random((MAX_DRAFT_TOKENS, ROUNDS), np.float32):
        alive &= draws < acceptance
        tokens.append(tokens[-1] + np.count_nonzero(alive) / ROUNDS)
    return tokens


@dataclass(frozen=True)
class Round:
    drafted: int
    draft_step_s: float
    check: PassTime

    @property
    def time_s(self) -> float:
        return self.drafted * self.draft_step_s + self.check.time_s


def rounds(target: Deployment, draft: Deployment, batch: int, context: int) -> list[Round]:
    """For each draft length from 0, which is plain decoding."""
    draft_step_s = draft.time(decode(batch, context)).time_s
    return [
        Round(drafted, draft_step_s, target.time(decode(batch, context, drafted)))
        for drafted in range(MAX_DRAFT_TOKENS + 1)
    ]


def speedups(by_length: list[Round], tokens: list[float]) -> list[float]:
    plain_s = by_length[0].time_s
    return [n * plain_s / one.time_s for one, n in zip(by_length, tokens, strict=True)]
