"""A model on one card or several, and the time of a pass through it."""

from dataclasses import dataclass, replace
from functools import cached_property

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.collectives import Exchange, ring
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.predict import Prediction, predict
from perfcore.costmodel.timing.collectives import Link
from perfcore.errors import InputError
from perfcore.llm.blocks import Experts
from perfcore.llm.inference.forward import ForwardPass
from perfcore.llm.inference.memory import Memory, memory_of
from perfcore.llm.inference.precision import Checkpoint, Precision, precision_on
from perfcore.llm.inference.sharding import shard
from perfcore.llm.inference.steps import Kernels
from perfcore.llm.model import Model


@dataclass(frozen=True)
class PassTime:
    """One card's part of a pass. The cards work in step, so its time is the whole's."""

    forward: ForwardPass
    cost: Cost
    kernels: Prediction
    exchange: Exchange
    link_s: float
    roofline_s: float | None

    @property
    def time_s(self) -> float:
        return self.kernels.time_s + self.link_s

    @property
    def tokens_per_s(self) -> float:
        return self.forward.tokens / self.time_s

    @property
    def parts_s(self) -> dict[str, float]:
        return self.kernels.parts_s | {"link": self.link_s}

    @property
    def limit(self) -> str:
        return max(self.parts_s, key=self.parts_s.__getitem__)


@dataclass(frozen=True)
class Deployment:
    model: Model
    card: Card
    link: Link
    weights: str = "bf16"
    cache: str = "bf16"
    ranks: int = 1
    expert_ranks: int = 1
    checkpoint: Checkpoint | None = None  # its layout holds while `weights` is its format

    @cached_property
    def precision(self) -> Precision:
        units = self.card.sheet.peak_flops_per_s if self.card.sheet else self.card.flops_per_s
        precision = precision_on(units, self.weights, self.cache)
        if self.checkpoint and self.checkpoint.weights == self.weights:
            return replace(precision, checkpoint=self.checkpoint)
        if self.weights == "fp4" and self.experts:
            return replace(
                precision, plain_roles=("logits", "mixer")
            )  # as such models are published
        return precision

    @cached_property
    def kernels(self) -> Kernels:
        sm_count = self.card.sm_count if self.card.modelled else 0
        part, capability = (
            shard(self.model, self.ranks, self.expert_ranks),
            self.card.device.capability,
        )
        return Kernels(part, self.precision, sm_count, "engine", capability, self.expert_ranks)

    @cached_property
    def memory(self) -> Memory:
        return memory_of(self.kernels, self.model.vocabulary, self.card.device.memory_bytes)

    def predict(self, *steps: KernelCall) -> Prediction:
        """A card that serves never rests, so it runs at its power cap."""
        prediction = predict(steps, self.card, sustained=True)
        if prediction is None:
            missing = sorted({step.unit for step in steps} - set(self.card.flops_per_s))
            raise InputError(f"{self.card.device.name} has no ceiling for {', '.join(missing)}")
        return prediction

    @cached_property
    def experts(self) -> Experts | None:
        return next((n.mlp for n in self.model.layers if isinstance(n.mlp, Experts)), None)

    @property
    def token_bytes(self) -> int:
        """Of the residual stream."""
        return self.model.width * self.precision.element_bytes

    @property
    def has_nvlink(self) -> bool:
        return bool(self.card.sheet and self.card.sheet.has_nvlink)

    def reductions(self, tokens: int) -> Exchange:
        """After the embedding and after each block. They also sum the experts of other cards."""
        state_bytes = tokens * self.token_bytes
        return ring("all_reduce", state_bytes, self.ranks, 1 + self.kernels.blocks.total())

    def gathering(self, scored_tokens: int) -> Exchange:
        logit_bytes = scored_tokens * self.model.vocabulary * self.precision.element_bytes
        return ring("all_gather", logit_bytes, self.ranks)

    def exchange(self, forward: ForwardPass) -> Exchange:
        return self.reductions(forward.tokens) + self.gathering(forward.scored_tokens)

    def time(self, forward: ForwardPass) -> PassTime:
        """Collectives wait for the kernels before them, and nothing overlaps them."""
        steps, exchange = self.kernels.steps(forward), self.exchange(forward)
        flops = sum(step.flops * step.count for step in steps)
        cost = Cost(flops, self.precision.dtype, steps, 0, 0)  # `memory` has what is held
        bus_bytes_per_s = self.link.bus_bytes_per_s("all_reduce", self.ranks)
        sending_s = exchange.sent_bytes / max(self.link.rated_bytes_per_s, bus_bytes_per_s)
        link_s = self.link.time_s(exchange)
        bound_s = None
        if sheet := self.card.sheet:
            peaks = sheet.peak_flops_per_s
            computing_s = sum(step.count * step.flops / peaks[step.unit] for step in cost.kernels)
            bound_s = max(computing_s, cost.traffic_bytes / sheet.bandwidth_bytes_per_s, sending_s)
        return PassTime(forward, cost, self.predict(*cost.kernels), exchange, link_s, bound_s)
