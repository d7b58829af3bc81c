"""The cache memory that a run holds under contiguous and paged allocation.

Contiguous allocation reserves the longest allowed request for each. Pages are taken as tokens
arrive, and a windowed layer returns those behind its window. A shared prefix is stored once, in
whole pages, and only in layers without a window. Recurrent state is never shared.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perfcore.dtypes import DTYPE_BYTES
from perfcore.llm.inference.memory import Memory
from perfcore.llm.model import reach
from perfcore.llm.model_memory import Cache
from perfcore.llm.serving.engine import STEP_TOKENS, Run
from perfcore.llm.serving.traffic import Floats, Ints

SCHEMES = ("contiguous", "paged", "paged, shared prefix")
MOMENTS = 200
PAGE_TOKENS = 16
CACHE_SHARE = 0.9  # of the memory that the weights and activations leave, as the engines set it


class Room(NamedTuple):
    """One card's paged cache."""

    room_bytes: int
    request_bytes: int  # that a running request holds on average

    @property
    def requests(self) -> int:
        return max(1, self.room_bytes // max(1, self.request_bytes))


def room(memory: Memory, prompt: int, output: int, reserves: bool) -> Room:
    """A running request is on average halfway through its answer, unless all of it is reserved."""
    tokens = prompt + (output if reserves else output // 2) + PAGE_TOKENS // 2
    room_bytes = int(CACHE_SHARE * memory.cache_room_bytes(1, STEP_TOKENS))
    return Room(room_bytes, memory.cache.total_bytes(tokens, 1, memory.cache_dtype))


@dataclass(frozen=True)
class Holding:
    """Bytes at each moment."""

    needed_bytes: Floats  # distinct tokens and recurrent state
    repeated_bytes: Floats  # further copies of the prefix
    empty_bytes: Floats  # allocated, and holding nothing that is read
    common_bytes: float  # the part that does not grow with the number of sequences

    @property
    def total_bytes(self) -> Floats:
        return self.needed_bytes + self.repeated_bytes + self.empty_bytes

    @property
    def wasted_share(self) -> float:
        return float(1 - self.needed_bytes.sum() / self.total_bytes.sum())

    def sequences_in(self, room_bytes: int, mean_sequences: float) -> int:
        """How many sequences of this run's mean size fit."""
        each_bytes = (float(self.total_bytes.mean()) - self.common_bytes) / mean_sequences
        return max(0, int((room_bytes - self.common_bytes) / each_bytes))


def moments_s(run: Run) -> Floats:
    """Evenly through the time for which requests are still being admitted, so slots are full."""
    end_s = float(run.first_token_s[-1])
    return (np.arange(MOMENTS) + 0.5) * end_s / MOMENTS


def cached_tokens(run: Run, at_s: Floats) -> Ints:
    """(moment, slot): the tokens in the cache, or 0 for an empty slot."""
    at = at_s[:, None]
    moment, request = np.nonzero((run.start_s <= at) & (at < run.finish_s))
    steps = np.interp(at_s, run.clock_s, run.clock_steps).astype(np.int64)
    tokens = np.zeros((len(at_s), run.slots), np.int64)
    grown = np.maximum(steps[moment] - run.joined_step[request], 0)
    tokens[moment, run.slot[request]] = run.requests.prompt_tokens[request] + grown
    return tokens


def reusable_tokens(cache: Cache, prefix_tokens: int, page_tokens: int) -> int:
    """The part of a prompt that needs no prefill. That takes every layer's cache of it."""
    if cache.state_bytes or any(layer.window for layer in cache.layers):
        return 0
    return prefix_tokens - prefix_tokens % page_tokens


def holdings(
    tokens: Ints, cache: Cache, dtype: str, *, longest: int, page: int, prefix: int
) -> dict[str, Holding]:
    """By scheme. `longest`, `page` and `prefix` are in tokens."""
    sequences = (tokens > 0).sum(axis=1)
    copies = np.maximum(sequences - 1, 0)
    state = sequences * float(cache.state_bytes)
    live, reserved, paged = state.copy(), state.copy(), state.copy()
    unwindowed_bytes = 0.0  # per token
    for layer, count in Counter(cache.layers).items():
        token_bytes = float(count * layer.elements_per_token * DTYPE_BYTES[dtype])
        behind = np.maximum(tokens - (layer.window or longest), 0)
        live += token_bytes * (tokens - behind).sum(axis=1)
        reserved += token_bytes * reach(layer.window, longest) * sequences
        paged += token_bytes * page * (-(-tokens // page) - behind // page).sum(axis=1)
        unwindowed_bytes += 0 if layer.window else token_bytes
    repeated = unwindowed_bytes * prefix * copies
    common_bytes = unwindowed_bytes * (prefix - prefix % page)
    needed = live - repeated
    held = (
        Holding(needed, repeated, reserved - live, 0),
        Holding(needed, repeated, paged - live, 0),
        Holding(needed, repeated - common_bytes * copies, paged - live, common_bytes),
    )
    return dict(zip(SCHEMES, held, strict=True))
