"""What one GPU holds at the peak of a training step, and the largest batch that it has room for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from perfcore.llm.model import Model, parameters
from perfcore.llm.training.passes import Segment, segments
from perfcore.llm.training.setup import Setup, Style


class Memory(NamedTuple):
    """Bytes on one GPU. Activations and logits include their own gradients."""

    weights: int
    gradients: int
    optimizer: int
    copies: int = 0
    activations: int = 0
    logits: int = 0

    @property
    def total_bytes(self) -> int:
        return sum(self)

    @property
    def state_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer


class Moment(NamedTuple):
    phase: str  # "forward" or "backward"
    segment: int  # 0 is the embedding, then the layers, and the loss is last
    fixed_bytes: int
    sequence_bytes: int
    parts: tuple[int, ...]  # of `Memory`, for one sequence

    def total_bytes(self, batch: int) -> int:
        return self.fixed_bytes + batch * self.sequence_bytes

    def memory(self, batch: int) -> Memory:
        one = Memory(*self.parts)
        return one._replace(activations=batch * one.activations, logits=batch * one.logits)


@dataclass(frozen=True)
class Timeline:
    """Every moment of a step that could be its peak, in order. Each is linear in the batch."""

    resident: Memory  # held throughout
    moments: tuple[Moment, ...]

    def peak(self, batch: int) -> Moment:
        return max(self.moments, key=lambda moment: moment.total_bytes(batch))

    def largest_batch(self, capacity_bytes: int) -> int:
        if self.peak(1).total_bytes(1) > capacity_bytes:
            return 0
        growing = (moment for moment in self.moments if moment.sequence_bytes)
        return min((capacity_bytes - m.fixed_bytes) // m.sequence_bytes for m in growing)


def _sums_in_place(setup: Setup) -> bool:
    """Whether a pass adds its gradients to ones that already exist, and so does not keep them."""
    return setup.accumulation > 1 or setup.shards("gradients") > 1


def _resident(model: Model, setup: Setup, traced: tuple[Segment, ...]) -> Memory:
    count, stored = parameters(model), setup.stored
    weight_bytes = count * stored.weight_bytes
    gradient_bytes = weight_bytes // setup.shards("gradients") if _sums_in_place(setup) else 0
    if setup.gpus > 1 and setup.shards("gradients") == 1:
        gradient_bytes += weight_bytes  # DistributedDataParallel's buckets
    if setup.shards("weights") > 1:
        # Gathered: the tables at both ends, the running layer and the next. Their gradients are
        # as large as they are.
        first, *layers, last = (segment.gradient_bytes for segment in traced)
        weight_bytes = weight_bytes // setup.gpus + first + last + sum(sorted(layers)[-2:])
    optimizer_bytes = count * stored.optimizer_bytes // setup.shards("optimizer")
    return Memory(weight_bytes, gradient_bytes, optimizer_bytes)


def timeline(model: Model, style: Style, setup: Setup) -> Timeline:
    """A step after the first, which is when the optimizer's state exists."""
    traced = segments(model, style, setup)
    resident = _resident(model, setup, traced)
    gradients, copies, activations, cached = resident.gradients, 0, 0, 0

    def at(phase: str, index: int) -> Iterator[Moment]:
        forward = phase == "forward"
        for live in traced[index].forward if forward else traced[index].backward:
            parts = (
                resident.weights,
                gradients + live.gradients,
                resident.optimizer,
                copies + live.copies + (cached if forward else 0),
                activations + live.activations,
                live.logits,
            )

            yield Moment(phase, index, sum(parts[:4]), parts[4] + parts[5], parts)

    moments: list[Moment] = []
    for index, segment in enumerate(traced):
        moments += at("forward", index)
        copies += segment.saved.copies
        activations += segment.saved.activations
        cached += segment.cached_bytes
    for index, segment in reversed(list(enumerate(traced))):
        copies -= segment.saved.copies
        activations -= segment.saved.activations
        moments += at("backward", index)
        if not _sums_in_place(setup) or (model.tied and segment is traced[-1]):
            gradients += segment.gradient_bytes
    return Timeline(resident, tuple(moments))
