"""The time of a training step: every kernel, then the optimizer and the links."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.collectives import Exchange, ring
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Cost, Elementwise, Gemm, KernelCall
from perfcore.costmodel.predict import MODEL_PYTHON_RATIO, Prediction, predict
from perfcore.costmodel.timing.collectives import Link
from perfcore.llm.model import Model, forward_flops, parameters, weight_flops_per_token
from perfcore.llm.training.adapters import trainable_parameters
from perfcore.llm.training.memory import optimizer_bytes, weight_bytes
from perfcore.llm.training.passes import Kernel, Segment, segments
from perfcore.llm.training.setup import Setup, Style

PASSES = 3  # forward, then a gradient for each of a product's two operands
GEMMS, ELEMENTWISE = "GEMMs and attention", "elementwise"

# Python's work beyond its kernels, in launches of a bare operator (7.4 µs on an H100's host). For
# each saved tensor, a checkpoint's hooks took 20 µs forward and 35 to 60 µs backward on a CPU: see
# `benchmarks/finetuning.py --hooks`.
_HOOKS_FORWARD, _HOOKS_BACKWARD = 2.7, 6.7
_8_BIT_UPDATE = 10  # assumed, for each tensor: its state and config, a custom operator and a wait
_HOST_SPREAD = 1.5  # hosts differ by this much


class Group(NamedTuple):
    """Kernels whose time is reported together."""

    operator: str
    phase: str  # forward, recompute, backward or update
    kind: str  # GEMMS, ELEMENTWISE or "optimizer"


class Stretch(NamedTuple):
    """One segment's forward or backward pass, or the update."""

    host_s: float
    gpu: Prediction


def model_flops(model: Model, style: Style, setup: Setup) -> int:
    """The useful work of a step on one GPU. Attention is causal, and recomputation does not count.

    A frozen weight has no gradient, which spares one of its three products.
    """
    flops = PASSES * forward_flops(model, setup.seq)
    if setup.lora_rank:
        adapters = trainable_parameters(model, style, setup, used=True)
        flops += setup.seq * (2 * PASSES * adapters - weight_flops_per_token(model))
    return flops * setup.batch * setup.accumulation


def _update_calls(model: Model, style: Style, setup: Setup) -> list[KernelCall]:
    """AdamW reads the gradient, and reads and writes everything else.

    bitsandbytes launches a kernel for each tensor. It searches a code book for both moments of
    every weight, which takes longer than the bytes do.
    """
    count, shards = trainable_parameters(model, style, setup), setup.shards("optimizer")
    own_bytes = count * setup.trained.weight_bytes
    moved_bytes = (3 * own_bytes + 2 * optimizer_bytes(model, style, setup)) / shards
    kernels, stream = 1, Elementwise("copy", count)
    if setup.optimizer != "adamw":
        kernels = max(1, sum(len(segment.trained) for segment in segments(model, style, setup)))
        stream = Elementwise("mask", ceil_div(2 * count, kernels * shards))
    calls = [KernelCall("optimizer", 0, moved_bytes / kernels, "fp32", kernels, stream)]
    if passes := setup.accumulation - 1:
        summed_bytes, stream = 3 * own_bytes / setup.shards("gradients"), Elementwise("copy", count)
        calls.append(KernelCall("optimizer", 0, summed_bytes, "fp32", passes, stream))
    return calls


def _fsdp_calls(model: Model, style: Style, setup: Setup) -> list[KernelCall]:
    """FSDP2 copies the weights out of both gathers' buffers, and gradients into the scatter's."""
    if setup.shards("weights") == 1:
        return []
    layers, (gradient_bytes, gathered_bytes) = len(model.layers), _sent_bytes(model, style, setup)
    moved_bytes = 2 * (2 * gathered_bytes + gradient_bytes) / (3 * layers)
    stream, calls = Elementwise("copy", round(moved_bytes / 4)), 3 * layers * setup.accumulation
    return [KernelCall("FSDP copies", 0, moved_bytes, "fp32", calls, stream)]


def _call(kernel: Kernel, count: int, setup: Setup) -> KernelCall:
    """On the whole micro-batch. A fused loss's chunks are taken to be equal."""
    scale: float = setup.batch if kernel.shape.growing or kernel.sequence_bytes else 1
    if kernel.chunked:
        chunks = ceil_div(setup.batch * setup.seq, setup.loss_rows)
        count, scale = count * chunks, setup.batch * setup.seq / (chunks * setup.loss_rows)
    unit, shape = "fp32" if kernel.fp32 or not kernel.flops else setup.half_dtype, kernel.shape
    priced = shape.at(scale)
    return KernelCall(
        kernel.operator,
        kernel.flops * scale,
        kernel.fixed_bytes + kernel.sequence_bytes * scale,
        unit,
        count,
        priced._replace(dtype=unit) if isinstance(priced, Gemm) else priced,
    )


def operator_steps(model: Model, style: Style, setup: Setup) -> dict[Group, list[KernelCall]]:
    """The kernels of one step on one GPU."""
    steps: dict[Group, list[KernelCall]] = {}
    for segment, repeats in Counter(segments(model, style, setup)).items():
        for kernel, count in segment.kernels.items():
            group = Group(kernel.operator, kernel.phase, GEMMS if kernel.flops else ELEMENTWISE)
            call = _call(kernel, count * repeats * setup.accumulation, setup)
            steps.setdefault(group, []).append(call)
    if copies := _fsdp_calls(model, style, setup):
        steps[Group(copies[0].name, "update", ELEMENTWISE)] = copies
    return steps | {Group("optimizer", "update", "optimizer"): _update_calls(model, style, setup)}


def _sent_bytes(model: Model, style: Style, setup: Setup) -> tuple[int, int]:
    """All gradients, and the weights that are gathered: those updated or, with FSDP, all."""
    if not setup.lora_rank:
        return (parameters(model) * setup.running.weight_bytes,) * 2
    own_bytes = trainable_parameters(model, style, setup) * setup.trained.weight_bytes
    is_sharded = setup.shards("weights") > 1
    return own_bytes, weight_bytes(model, style, setup.of_one_layer()) if is_sharded else own_bytes


def exchange(model: Model, style: Style, setup: Setup) -> Exchange:
    """What each GPU sends round the ring in a step, one layer at a time.

    An all-reduce is a scatter and a gather. Sharded gradients are scattered in every pass, and
    sharded weights are gathered in each direction of every pass.
    """
    scatters = setup.accumulation if setup.shards("gradients") > 1 else 1
    gathers = 2 * setup.accumulation if setup.shards("weights") > 1 else 1
    if setup.sharding == "optimizer":
        gathers += 1  # the whole all-reduce, and then the updated weights
    layers, (gradient_bytes, gathered_bytes) = len(model.layers), _sent_bytes(model, style, setup)
    scattered = ring("reduce_scatter", gradient_bytes / layers, setup.gpus, scatters * layers)
    return scattered + ring("all_gather", gathered_bytes / layers, setup.gpus, gathers * layers)


def _priced(calls: Iterable[KernelCall], card: Card) -> Prediction:
    prediction = predict(calls, card, sustained=True)
    assert prediction is not None, "the card must have a rate for each dtype of the setup"
    return prediction


def _stretch(segment: Segment, forward: bool, setup: Setup, card: Card) -> Stretch:
    kernels = segment.kernels.items()
    calls = [_call(k, count, setup) for k, count in kernels if (k.phase == "forward") == forward]
    host_s = sum(call.count for call in calls) * card.python_s(MODEL_PYTHON_RATIO)
    hooks = segment.hooked * (_HOOKS_FORWARD if forward else _HOOKS_BACKWARD)
    host_s += hooks * card.python_s()
    return Stretch(host_s, _priced(calls, card))


def _ends_s(stretches: Iterable[tuple[float, float]]) -> float:
    """From an idle GPU: the host runs ahead where it can, and the GPU waits where it cannot."""
    host_at_s = gpu_at_s = 0.0
    for host_s, gpu_s in stretches:
        host_at_s += host_s
        gpu_at_s = max(gpu_at_s + gpu_s, host_at_s)
    return gpu_at_s


@dataclass(frozen=True)
class StepTime:
    """transformers waits for the GPU as each forward pass begins, to look for packed sequences.

    So a pass that Python holds up cannot make up for it under the update, or under another pass.
    """

    model: Model
    style: Style
    setup: Setup
    card: Card
    link: Link | None = None

    @cached_property
    def _pass(self) -> Sequence[Stretch]:
        first, *traced = segments(self.model, self.style, self.setup)
        there, back = (
            {each: _stretch(each, forward, self.setup, self.card) for each in {first, *traced}}
            for forward in (True, False)
        )
        # The embedding is launched before that wait, while the update still runs.
        forward = [there[first]._replace(host_s=0.0), *(there[each] for each in traced)]
        return [*forward, *(back[each] for each in reversed([first, *traced]))]

    @cached_property
    def _update(self) -> Stretch:
        """Its host's time is only that which no kernel hides: bitsandbytes waits for each one."""
        step = (self.model, self.style, self.setup)
        calls = _update_calls(*step)
        waits = calls[0].count * (self.setup.optimizer != "adamw")
        gpu = _priced([*calls, *_fsdp_calls(*step)], self.card)
        return Stretch(waits * _8_BIT_UPDATE * self.card.python_s(), gpu)

    def _alone_s(self, figure: str, host_ratio: float = 1.0) -> float:
        one_s = _ends_s((host_ratio * s, getattr(gpu, figure)) for s, gpu in self._pass)
        update_s: float = host_ratio * self._update.host_s + getattr(self._update.gpu, figure)
        return self.setup.accumulation * one_s + update_s

    @cached_property
    def alone_s(self) -> float:
        """Without the links."""
        return self._alone_s("time_s")

    @cached_property
    def kernels_s(self) -> float:
        one_s = sum(stretch.gpu.time_s for stretch in self._pass)
        return self.setup.accumulation * one_s + self._update.gpu.time_s

    @property
    def host_s(self) -> float:
        """For Python to issue every kernel."""
        return self.setup.accumulation * sum(s.host_s for s in self._pass) + self._update.host_s

    @property
    def idle_s(self) -> float:
        """The GPU waits this long for Python."""
        return max(self.alone_s - self.kernels_s, 0.0)

    @cached_property
    def link_s(self) -> float:
        """For every transfer between GPUs."""
        return self.link.time_s(exchange(self.model, self.style, self.setup)) if self.link else 0.0

    @property
    def exposed_s(self) -> float:
        """One layer's transfers, before the first kernel or after the last, so never hidden."""
        return self.link_s / len(self.model.layers)

    @property
    def time_s(self) -> float:
        return max(self.alone_s + self.exposed_s, self.link_s)

    @property
    def range_s(self) -> tuple[float, float]:
        """With every kernel at one end of its own range, and a fast or a slow host."""
        ends_s = self._alone_s("low_s", 1 / _HOST_SPREAD), self._alone_s("high_s", _HOST_SPREAD)
        low_s, high_s = (max(end_s + self.exposed_s, self.link_s) for end_s in ends_s)
        return low_s, high_s

    @cached_property
    def useful_flops(self) -> int:
        return model_flops(self.model, self.style, self.setup)

    @cached_property
    def costs(self) -> Mapping[Group, Cost]:
        unit, groups = self.setup.matmul_dtype, operator_steps(self.model, self.style, self.setup)
        return {
            group: Cost(sum(call.flops * call.count for call in calls), unit, (*calls,), 0, 0)
            for group, calls in groups.items()
        }

    @cached_property
    def times(self) -> Mapping[Group, Prediction]:
        return {group: _priced(cost.kernels, self.card) for group, cost in self.costs.items()}

    def operator_s(self, name: str) -> float:
        """One of `operators_s`, without pricing the others."""
        own = (cost.kernels for group, cost in self.costs.items() if group.operator == name)
        return sum(_priced(calls, self.card).time_s for calls in own)

    @property
    def launches(self) -> int:
        return sum(cost.launches for cost in self.costs.values())

    def _totals_s(self, field: str) -> dict[str, float]:
        """Slowest first."""
        totals: defaultdict[str, float] = defaultdict(float)
        for group, prediction in self.times.items():
            totals[getattr(group, field)] += prediction.time_s
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    @property
    def operators_s(self) -> dict[str, float]:
        return self._totals_s("operator")

    @property
    def kinds_s(self) -> dict[str, float]:
        return self._totals_s("kind")

    def mfu(self, peak_flops_per_s: float) -> float:
        return self.useful_flops / self.time_s / peak_flops_per_s
