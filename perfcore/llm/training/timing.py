"""The time of a training step: every kernel, then the optimizer and the links."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.collectives import Exchange, ring
from perfcore.costmodel.kernels import Cost, Elementwise, Gemm, KernelCall
from perfcore.costmodel.predict import MODEL_PYTHON_RATIO, Prediction, predict
from perfcore.costmodel.timing.collectives import Link
from perfcore.llm.model import Model, forward_flops, parameters
from perfcore.llm.training.passes import segments
from perfcore.llm.training.setup import Setup, Style

PASSES = 3  # forward, then a gradient for each of a product's two operands
GEMMS, ELEMENTWISE = "GEMMs and attention", "elementwise"


class Group(NamedTuple):
    """Kernels whose time is reported together."""

    operator: str
    phase: str  # forward, recompute, backward or update
    kind: str  # GEMMS, ELEMENTWISE or "optimizer"


def model_flops(model: Model, seq: int) -> int:
    """The useful work on one sequence. Attention is causal, and recomputation does not count."""
    return PASSES * forward_flops(model, seq)


def _update_steps(model: Model, setup: Setup) -> list[KernelCall]:
    """Fused AdamW reads the gradient, and reads and writes everything else."""
    count, stored = parameters(model), setup.stored
    moved_bytes = count * (2 * stored.state_bytes - stored.weight_bytes)
    stream = Elementwise("copy", count)
    steps = [KernelCall("optimizer", 0, moved_bytes / setup.shards("optimizer"), kernel=stream)]
    if setup.accumulation > 1:
        summed_bytes = 3 * count * stored.weight_bytes / setup.shards("gradients")
        steps.append(
            KernelCall("optimizer", 0, summed_bytes, "fp32", setup.accumulation - 1, stream)
        )
    return steps


def operator_steps(model: Model, style: Style, setup: Setup) -> dict[Group, list[KernelCall]]:
    """The kernels of one step on one GPU."""
    steps: dict[Group, list[KernelCall]] = {}
    for segment, repeats in Counter(segments(model, style, setup)).items():
        for kernel, count in segment.kernels.items():
            unit = "fp32" if kernel.fp32 or not kernel.flops else setup.half_dtype
            shape = kernel.shape.at(setup.batch)
            step = KernelCall(
                kernel.operator,
                kernel.flops * setup.batch,
                kernel.fixed_bytes + kernel.sequence_bytes * setup.batch,
                unit,
                count * repeats * setup.accumulation,
                shape._replace(dtype=unit) if isinstance(shape, Gemm) else shape,
            )
            kind = GEMMS if kernel.flops else ELEMENTWISE
            steps.setdefault(Group(kernel.operator, kernel.phase, kind), []).append(step)
    if setup.shards("weights") > 1:
        # FSDP2 copies the weights out of both gathers' buffers, and gradients into the scatter's.
        count = parameters(model) // len(model.layers)
        moved_bytes, calls = 2 * count * setup.running.weight_bytes, 3 * len(model.layers)
        stream = Elementwise("copy", count)
        copy = KernelCall("FSDP copies", 0, moved_bytes, "fp32", calls * setup.accumulation, stream)
        steps[Group(copy.name, "update", ELEMENTWISE)] = [copy]
    return steps | {Group("optimizer", "update", "optimizer"): _update_steps(model, setup)}


def exchange(model: Model, setup: Setup) -> Exchange:
    """What each GPU sends round the ring in a step, one layer at a time.

    An all-reduce is a scatter and a gather. Sharded gradients are scattered in every pass, and
    sharded weights are gathered in each direction of every pass.
    """
    scatters = setup.accumulation if setup.shards("gradients") > 1 else 1
    gathers = 2 * setup.accumulation if setup.shards("weights") > 1 else 1
    if setup.sharding == "optimizer":
        gathers += 1  # the whole all-reduce, and then the updated weights
    layers = len(model.layers)
    layer_bytes = parameters(model) * setup.running.weight_bytes / layers
    scattered = ring("reduce_scatter", layer_bytes, setup.gpus, scatters * layers)
    return scattered + ring("all_gather", layer_bytes, setup.gpus, gathers * layers)


@dataclass(frozen=True)
class StepTime:
    costs: Mapping[Group, Cost]
    times: Mapping[Group, Prediction]
    host_s: float  # for Python to issue every kernel
    link_s: float  # for every transfer between GPUs
    exposed_s: float  # one layer's, before the first kernel or after the last, so never hidden
    useful_flops: int  # on one GPU

    @property
    def kernels_s(self) -> float:
        return sum(prediction.time_s for prediction in self.times.values())

    @property
    def time_s(self) -> float:
        """Python and the links run beside the kernels, so the slowest of the three decides."""
        return max(self.kernels_s + self.exposed_s, self.host_s, self.link_s)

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


def step_time(model: Model, style: Style, setup: Setup, card: Card, link: Link) -> StepTime:
    costs, times = {}, {}
    for key, steps in operator_steps(model, style, setup).items():
        flops = sum(step.flops * step.count for step in steps)
        costs[key] = Cost(flops, setup.matmul_dtype, tuple(steps), 0, 0)
        prediction = predict(steps, card, sustained=True)
        assert prediction is not None, "the card must have a rate for each dtype of the setup"
        times[key] = prediction
    link_s = link.time_s(exchange(model, setup))
    return StepTime(
        costs,
        times,
        host_s=sum(cost.launches for cost in costs.values()) * card.python_s(MODEL_PYTHON_RATIO),
        link_s=link_s,
        exposed_s=link_s / len(model.layers),
        useful_flops=model_flops(model, setup.seq) * setup.batch * setup.accumulation,
    )
