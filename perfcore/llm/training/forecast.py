"""One setup's memory and time on a card, and the setups worth comparing with it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

from perfcore.costmodel.card import Card
from perfcore.costmodel.timing.collectives import Link
from perfcore.errors import InputError
from perfcore.findings import listed
from perfcore.llm.model import Model
from perfcore.llm.training.memory import Memory, Moment, Timeline, timeline
from perfcore.llm.training.setup import Setup, Style
from perfcore.llm.training.timing import StepTime, step_time

_MOST_DOUBLINGS = 14  # of the GPUs
_SAVINGS: dict[str, dict[str, Any]] = {
    "fused attention": {"attention": "fused"},
    "checkpointing": {"checkpointing": True},
    "16-bit precision": {"precision": "half"},
    "FSDP": {"sharding": "weights"},
}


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

    @cached_property
    def largest_batch(self) -> int:
        return self.timeline.largest_batch(self.capacity_bytes)

    @cached_property
    def step(self) -> StepTime:
        return step_time(self.model, self.style, self.setup, self.card, self.link)

    @property
    def tokens_per_s(self) -> float:
        """Of all the GPUs together."""
        return self.setup.tokens_per_step / self.step.time_s

    @property
    def mfu(self) -> float:
        return self.step.mfu(peak_flops_per_s(self.card, self.setup.matmul_dtype))

    def under(self, **changed: Any) -> "Forecast":
        """With those fields of the setup changed."""
        return replace(self, setup=replace(self.setup, **changed))

    def fewest_gpus(self) -> int | None:
        """The least power of two that fits one sequence each, with every saving but precision."""
        lean = self.under(batch=1, attention="fused", checkpointing=True, sharding="weights")

        def fits(gpus: int) -> bool:
            return lean.under(gpus=gpus).fits

        counts = [2**power for power in range(_MOST_DOUBLINGS + 1)]
        return next(filter(fits, counts), None) if fits(1) or fits(counts[-1]) else None

    def _savings(self) -> list[str]:
        """Those not yet made. One GPU has nothing to shard."""
        names = [name for name in _SAVINGS if name != "FSDP" or self.setup.gpus > 1]
        return [name for name in names if self.under(**_SAVINGS[name]).setup != self.setup]

    def _with_savings(self, names: tuple[str, ...]) -> "Forecast":
        return self.under(**{field: to for name in names for field, to in _SAVINGS[name].items()})

    @cached_property
    def remedies(self) -> dict[str, "Forecast"]:
        """The fewest changes that fit these GPUs, by name. Failing any, more GPUs."""
        if self.fits:
            return {}
        savings = self._savings()
        for count in range(1, len(savings) + 2):
            options = {names: self._with_savings(names) for names in combinations(savings, count)}
            for names in combinations(savings, count - 1):  # the last change is a smaller batch
                if batch := (other := self._with_savings(names)).largest_batch:
                    options[*names, f"a batch of {batch:,}"] = other.under(batch=batch)
            if found := {listed(names): other for names, other in options.items() if other.fits}:
                return found
        if (gpus := self.fewest_gpus()) is None:
            return {}
        names = tuple(name for name in savings if name in ("fused attention", "checkpointing"))
        other = self._with_savings(names).under(gpus=gpus, sharding="weights")
        batch = min(self.setup.batch, other.largest_batch)
        names += (f"a batch of {batch:,}",) * (batch < self.setup.batch)
        return {listed([f"FSDP over {gpus:,} GPUs", *names]): other.under(batch=batch)}
