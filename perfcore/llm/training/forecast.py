"""One setup's memory and time on a card, and the setups worth comparing with it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.timing.collectives import Link
from perfcore.errors import InputError
from perfcore.findings import listed
from perfcore.llm.model import Model
from perfcore.llm.training.adapters import trainable_parameters
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.linears import DEQUANTIZING
from perfcore.llm.training.memory import Memory, Moment, Timeline, timeline
from perfcore.llm.training.setup import LOSS_CHUNK, USUAL_RANK, Setup, Style
from perfcore.llm.training.timing import StepTime

_MOST_DOUBLINGS = 14  # of the GPUs
_MOST_REMEDIES = 3
_SAVINGS: dict[str, dict[str, Any]] = {
    "fused attention": {"attention": "fused"},
    "checkpointing": {"checkpointing": True},
    "a fused loss": {"fused_loss": True},
    "16-bit precision": {"precision": "half"},
    "8-bit AdamW": {"optimizer": "adamw_8bit"},
    "an nf4 base": {"base": "nf4"},
    "FSDP": {"sharding": "weights"},
}
_OF_ACTIVATIONS = ("fused attention", "checkpointing", "a fused loss")
_LORA = {"lora_rank": USUAL_RANK, "precision": "half"}


def half_dtype(card: Card) -> str:
    return "fp16" if card.device.lacks("bf16") else "bf16"


def peak_flops_per_s(card: Card, dtype: str) -> float:
    """The dense datasheet peak or, for a card without a datasheet, the measured one."""
    peaks = card.sheet.peak_flops_per_s if card.sheet else card.flops_per_s
    if dtype not in peaks:
        raise InputError(f"no {dtype} rate is known for {card.device.name}")
    return peaks[dtype]


@dataclass(frozen=True)
class Forecast:
    model: Model
    style: Style
    setup: Setup
    card: Card
    link: Link

    def __post_init__(self) -> None:
        setup = replace(self.setup, capability=self.card.device.capability)
        object.__setattr__(self, "setup", setup)

    @property
    def capacity_bytes(self) -> int:
        return self.card.device.capacity_bytes

    @cached_property
    def timeline(self) -> Timeline:
        return timeline(self.model, self.style, self.setup)

    @cached_property
    def peak(self) -> Moment:
        return self.timeline.peak(self.setup.batch)

    @property
    def memory(self) -> Memory:
        return self.peak.memory(self.setup.batch)

    @property
    def fits(self) -> bool:
        return self.memory.total_bytes <= self.capacity_bytes

    @property
    def trainable_parameters(self) -> int:
        return trainable_parameters(self.model, self.style, self.setup)

    def largest_batch_in(self, room_bytes: int) -> int:
        """Memory is linear in the batch, once that has the tokens to fill a fused loss's chunk."""
        least = ceil_div(LOSS_CHUNK, self.setup.seq) if self.setup.fused_loss else 1
        linear = self if self.setup.batch >= least else self.under(batch=least)
        if (largest := linear.timeline.largest_batch(room_bytes)) >= least:
            return largest

        def is_over(batch: int) -> bool:
            return self.under(batch=batch).memory.total_bytes > room_bytes

        return bisect_left(range(1, least), True, key=is_over)

    @cached_property
    def largest_batch(self) -> int:
        return self.largest_batch_in(self.capacity_bytes)

    @cached_property
    def step(self) -> StepTime:
        return StepTime(self.model, self.style, self.setup, self.card, self.link)

    @property
    def tokens_per_s(self) -> float:
        """Of all the GPUs together."""
        return self.setup.tokens_per_step / self.step.time_s

    @cached_property
    def ranked_tokens_per_s(self) -> float:
        """Without the casts that peft skips on a quantized layer, a gain that no GPU has shown.

        So a quantized step ranks no higher than the same one unquantized, plus its dequantization.
        """
        if self.setup.base == "bf16" or self.setup.compiled:
            return self.tokens_per_s
        plain_s = self.under(base="bf16").step.time_s + self.step.operator_s(DEQUANTIZING)
        return self.setup.tokens_per_step / max(self.step.time_s, plain_s)

    @property
    def mfu(self) -> float:
        return self.step.mfu(peak_flops_per_s(self.card, self.setup.matmul_dtype))

    def under(self, **changed: Any) -> "Forecast":
        """With those fields of the setup changed."""
        return replace(self, setup=replace(self.setup, **changed))

    def changes_to(self, other: "Forecast") -> dict[str, Any]:
        values = {field.name: getattr(other.setup, field.name) for field in fields(Setup)}
        return {name: value for name, value in values.items() if value != getattr(self.setup, name)}

    def fewest_gpus(self) -> int | None:
        """The least power of two that fits one sequence each, with the fewest activations."""
        lean = self._with_savings(_OF_ACTIVATIONS).under(batch=1, sharding="weights")

        def fits(power: int) -> bool:
            return lean.under(gpus=2**power).fits

        power = 0 if fits(0) else bisect_left(range(_MOST_DOUBLINGS + 1), True, lo=1, key=fits)
        return 2**power if power <= _MOST_DOUBLINGS else None

    def _with_savings(self, names: Sequence[str]) -> "Forecast":
        return self.under(**{field: to for name in names for field, to in _SAVINGS[name].items()})

    def _savings(self) -> list[str]:
        """Those not yet made. One GPU has nothing to shard, and nf4 is for frozen weights."""
        barred = {"FSDP": self.setup.gpus == 1, "an nf4 base": not self.setup.lora_rank}
        names = [name for name in _SAVINGS if not barred.get(name)]
        return [name for name in names if self._with_savings([name]).setup != self.setup]

    def _fewest_changes(self, savings: Sequence[str], *made: str) -> dict[str, "Forecast"]:
        """The fastest few that fit, of the savings and a smaller batch. `made` came earlier."""
        if not self._with_savings(savings).largest_batch:
            return {}
        for count in range(len(savings) + 2):
            options = {names: self._with_savings(names) for names in combinations(savings, count)}
            for names in combinations(savings, count - 1) if count else ():
                if batch := (other := self._with_savings(names)).largest_batch:
                    options[*names, f"a batch of {batch:,}"] = other.under(batch=batch)
            found = [
                (listed([*made, *names]), other)
                for names, other in options.items()
                if other.fits and not conflict(other.model, other.style, other.setup)
            ]
            if found:
                found.sort(key=lambda one: -one[1].ranked_tokens_per_s)
                return dict(found[:_MOST_REMEDIES])
        return {}

    @cached_property
    def remedies(self) -> dict[str, "Forecast"]:
        """The fewest changes that fit these GPUs, by name. Failing any, LoRA, and more GPUs."""
        if self.fits:
            return {}
        if found := self._fewest_changes(self._savings()):
            return found
        ways = []
        if not self.setup.lora_rank:
            lora = self.under(**_LORA)
            ways.append(lora._fewest_changes(lora._savings(), f"LoRA of rank {USUAL_RANK}"))
        if gpus := self.fewest_gpus():
            sharded = self.under(gpus=gpus, sharding="weights")
            savings = [name for name in self._savings() if name in _OF_ACTIVATIONS]
            ways.append(sharded._fewest_changes(savings, f"FSDP over {gpus:,} GPUs"))
        return dict(next(iter(way.items())) for way in ways if way)
