"""What one GPU holds at the peak of a training step, and the largest batch that it has room for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from perfcore.llm.model import Model, parameters
from perfcore.llm.training.adapters import packed, trainable_parameters
from perfcore.llm.training.passes import Segment, segments
from perfcore.llm.training.setup import Setup, Style

_LEAST_8_BIT = 4096  # elements; bitsandbytes keeps a smaller tensor's moments in fp32
_8_BIT_BYTES = 2 * (1 + 4 / 256)  # two moments, with an fp32 scale for each 256 values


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
    chunk_bytes: int  # the logits of a fused loss, which are among the fixed bytes

    def total_bytes(self, batch: int) -> int:
        return self.fixed_bytes + batch * self.sequence_bytes

    def memory(self, batch: int) -> Memory:
        one = Memory(*self.parts)
        logits = batch * one.logits + self.chunk_bytes
        return one._replace(activations=batch * one.activations, logits=logits)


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


def weight_bytes(model: Model, style: Style, setup: Setup) -> int:
    """The model's own as they are stored, and any adapters."""
    count, quantized = parameters(model), packed(model, style, setup)
    plain_bytes = (count - (quantized.parameters if quantized else 0)) * setup.stored.weight_bytes
    adapters = trainable_parameters(model, style, setup) if setup.lora_rank else 0
    packed_bytes = quantized.stored_bytes if quantized else 0
    return plain_bytes + packed_bytes + adapters * setup.trained.weight_bytes


def optimizer_bytes(model: Model, style: Style, setup: Setup) -> int:
    count = trainable_parameters(model, style, setup)
    if setup.optimizer == "adamw":
        return count * setup.trained.optimizer_bytes
    sizes = (size for segment in segments(model, style, setup) for size in segment.trained)
    small = sum(size for size in sizes if size < _LEAST_8_BIT)
    return round((count - small) * _8_BIT_BYTES) + 8 * small


def _resident(model: Model, style: Style, setup: Setup, traced: tuple[Segment, ...]) -> Memory:
    held_bytes = weight_bytes(model, style, setup)
    whole_bytes = trainable_parameters(model, style, setup) * setup.trained.weight_bytes
    gradient_bytes = whole_bytes // setup.shards("gradients") if _sums_in_place(setup) else 0
    if setup.gpus > 1 and setup.shards("gradients") == 1:
        gradient_bytes += whole_bytes  # DistributedDataParallel's buckets
    if setup.shards("weights") > 1:
        # Gathered: the tables at both ends, the running layer and the next.
        first, *layers, last = (segment.weight_bytes for segment in traced)
        held_bytes = held_bytes // setup.gpus + first + last + sum(sorted(layers)[-2:])
    state_bytes = optimizer_bytes(model, style, setup) // setup.shards("optimizer")
    return Memory(held_bytes, gradient_bytes, state_bytes)


def timeline(model: Model, style: Style, setup: Setup) -> Timeline:
    """A step after the first, which is when the optimizer's state exists."""
    batch = -(-setup.loss_rows // setup.seq) or 1  # the least that has the same moments
    return _timeline(model, style, replace(setup, batch=batch))


@lru_cache(maxsize=32)
def _timeline(model: Model, style: Style, setup: Setup) -> Timeline:
    traced = segments(model, style, setup)
    resident = _resident(model, style, setup, traced)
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
            fixed_bytes = sum(parts[:4]) + live.chunk
            yield Moment(phase, index, fixed_bytes, parts[4] + parts[5], parts, live.chunk)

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
        # One compiled backward pass returns every gradient at its end.
        kept = not _sums_in_place(setup) or (setup.compiled and setup.shards("gradients") == 1)
        if kept or (model.tied and segment is traced[-1]):
            gradients += segment.gradient_bytes
    return Timeline(resident, tuple(moments))
