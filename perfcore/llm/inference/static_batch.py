"""A fixed batch on a deployment: its TTFT, TPOT and memory, and the changes worth comparing."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from perfcore import units
from perfcore.llm.inference import forward
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.llm.inference.memory import Footprint
from perfcore.llm.inference.precision import WEIGHT_FORMATS
from perfcore.llm.inference.sharding import possible_ranks


@dataclass(frozen=True)
class StaticBatch:
    """`batch` prompts of `context` tokens are prefilled together, and then decoded in step."""

    deployment: Deployment
    batch: int
    context: int

    @cached_property
    def prefill(self) -> PassTime:
        """Its time is the TTFT."""
        return self.deployment.time(forward.prefill(self.batch, self.context))

    @cached_property
    def decode(self) -> PassTime:
        """Its time is the TPOT."""
        return self.deployment.time(forward.decode(self.batch, self.context))

    def phase(self, name: str) -> PassTime:
        return self.decode if name == "decode" else self.prefill

    @cached_property
    def footprint(self) -> Footprint:
        return self.deployment.memory.footprint(self.batch, self.context)

    @property
    def fits(self) -> bool:
        return self.footprint.total_bytes <= self.deployment.memory.capacity_bytes

    def on(self, **changed: Any) -> "StaticBatch":
        """The same batch on a deployment with those fields changed."""
        return replace(self, deployment=replace(self.deployment, **changed))

    def split(self, ranks: int) -> "StaticBatch":
        return self.on(ranks=ranks, expert_ranks=math.gcd(ranks, self.deployment.expert_ranks))

    @cached_property
    def alternatives(self) -> dict[str, "StaticBatch"]:
        """By the one change to the deployment that makes each, the mildest of a kind first."""
        now = self.deployment
        found = {} if now.cache == "fp8" else {"an fp8 cache": self.on(cache="fp8")}
        for name, stored in WEIGHT_FORMATS.items():
            narrower = stored.bits < WEIGHT_FORMATS[now.weights].bits
            native = name != now.weights and now.precision.multiplies(name)
            if native or (narrower and name != "fp4"):
                found[f"{name} weights"] = self.on(weights=name)
        splits = {ranks: self.split(ranks) for ranks in possible_ranks(now.model)}
        fewer = [ranks for ranks in splits if ranks < now.ranks][-1:]
        more = next(([n] for n, other in splits.items() if n > now.ranks and other.fits), [])
        return found | {units.count(ranks, "card"): splits[ranks] for ranks in fewer + more}

    def record(self) -> dict[str, Any]:
        return {
            "fits": "yes" if self.fits else "no",
            "ttft_s": self.prefill.time_s,
            "tpot_s": self.decode.time_s,
            "tokens_per_s": self.decode.tokens_per_s,
            "decode_limit": self.decode.limit,
            "peak_memory_bytes": self.footprint.total_bytes,
            "ttft_roofline_s": self.prefill.roofline_s,
            "tpot_roofline_s": self.decode.roofline_s,
        }
