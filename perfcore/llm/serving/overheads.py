"""What a serving engine adds to the kernels' time. `scripts/fit_serving.py` writes the numbers."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

FIT = Path(__file__).with_name("engines.toml")


class Scheduler(NamedTuple):
    """An engine's default policy."""

    label: str
    mixes: bool  # a step that prefills also decodes
    reserves: bool  # a request is admitted only if its whole answer has room in the cache


SCHEDULERS = {
    "vllm": Scheduler("vLLM", mixes=True, reserves=False),
    "sglang": Scheduler("SGLang", mixes=False, reserves=False),
    "trtllm": Scheduler("TensorRT-LLM", mixes=True, reserves=True),
}


@dataclass(frozen=True)
class Overheads:
    """The defaults are round values, from which every fit starts. Ratios are to the cost model."""

    # Each engine's own.
    step_s: float = 3e-4  # scheduling and sampling that the GPU waits for, in each step
    eager_launch_s: float = 3e-5  # the host's time for each kernel, in a step that prefills
    request_s: float = 1e-2  # HTTP, tokenizing, and streaming the first token back
    all_reduce_s: float = 5e-6  # the latency of its own all-reduce over NVLink
    nccl_ratio: float = 1  # a large all-reduce, which also waits for the slowest card
    latency_ratio: float = 1  # kernels' launches and latencies, which fusion and overlap cut
    gemm_ratio: float = 1
    # The same for all three.
    sequence_s: float = 1e-5  # the host's time for each sequence in a step
    intake_s: float = 1e-2  # what requests that arrive together take in turn, before any GPU
    latent_layer_s: float = 1e-3  # more before a first token, for each layer of latent attention
    all_reduce_ratio: float = 1  # its own all-reduce's time to send
    conversion_ratio: float = 1  # inputs to fp8 or fp4, which static scales and fusion cut
    attention_ratio: float = 1  # decode attention's time beyond its bytes or its arithmetic
    expert_math_ratio: float = 0.5  # what ragged tiles add to the experts' arithmetic
    widened_ratio: float = 1  # experts whose weights are unpacked, as the card cannot multiply them
    routing_skew: float = 1  # the variance of the experts' popularity, whose mean is 1


ENGINES_OWN = 7  # how many of the first fields differ between engines


class Spread(NamedTuple):
    """The ratios that nine measurements in ten stay within, above or below."""

    ttft: float
    tpot: float


@dataclass(frozen=True)
class EngineFit:
    engines: Mapping[str, Overheads]
    timed: frozenset[tuple[str, ...]]  # each preset, card, engine and format that it was fitted to
    spreads: Mapping[str, Spread]  # by "timed" or "untimed", and `ServingPlan.kind`


@cache
def fitted() -> EngineFit:
    return msgspec.convert(tomllib.loads(FIT.read_text("utf-8")), EngineFit)
