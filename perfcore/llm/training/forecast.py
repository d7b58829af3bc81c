"""One setup's memory and time on a card, and the setups worth comparing with it."""

from dataclasses import dataclass, replace
from functools import cached_property

from perfcore.costmodel.card import Card
from perfcore.llm.model import Model
from perfcore.llm.training.memory import Memory, Moment, Timeline, timeline
from perfcore.llm.training.setup import Setup, Style
from perfcore.llm.training.timing import StepTime, step_time

_MOST_DOUBLINGS = 14  # of the GPUs


@dataclass(frozen=True)
class Forecast:
    model: Model
    style: Style
    setup: Setup
    card: Card
    link_bytes_per_s: float  # what one GPU can send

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
        return step_time(self.model, self.style, self.setup, self.card, self.link_bytes_per_s)

    @property
    def tokens_per_s(self) -> float:
        """Of all the GPUs together."""
        return self.setup.tokens_per_step / self.step.time_s

    def under(self, setup: Setup) -> "Forecast":
        return replace(self, setup=setup)

    def fewest_gpus(self) -> int | None:
        """The least power of two that fits one sequence each, with every saving but precision."""
        lean = replace(
            self.setup, batch=1, attention="fused", checkpointing=True, sharding="weights"
        )

        def fits(gpus: int) -> bool:
            return self.under(replace(lean, gpus=gpus)).fits

        counts = [2**power for power in range(_MOST_DOUBLINGS + 1)]
        return next(filter(fits, counts), None) if fits(1) or fits(counts[-1]) else None
