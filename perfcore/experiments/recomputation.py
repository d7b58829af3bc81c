"""Recomputing in the backward pass: three sigmoids, and checkpointed layers."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.counts.fusion import elementwise_call
from perfcore.costmodel.counts.mlp import checkpointed_mlp_cost
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.readings import Reading
from perfcore.experiments.results import NOTABLE_RATIO, Results, effect
from perfcore.experiments.spec import (
    STORAGE_DTYPE,
    Case,
    Experiment,
    Param,
    Takeaway,
    Variant,
    needs_triton,
)
from perfcore.experiments.sweeps import doublings

# The tensors that each kernel reads or writes, and the most that are alive at once.
_PASSES = {"eager": (2, 2, 2, 3, 3, 3), "stored": (4, 4), "recomputed": (2, 3)}
_LIVE = {"eager": 5, "stored": 4, "recomputed": 2}
_USEFUL_FLOPS = 6  # three sigmoids and their three gradients, counted as one each


def _sigmoids_cost(case: Case) -> Cost:
    count, dtype = case.params["elements"], case.params["dtype"]
    steps = tuple(elementwise_call("sigmoids", count, n, dtype) for n in _PASSES[case.variant])
    tensor_bytes = count * DTYPE_BYTES[dtype]
    live_bytes = _LIVE[case.variant] * tensor_bytes
    return Cost(_USEFUL_FLOPS * count, "fp32", steps, 2 * tensor_bytes, live_bytes)


def _sigmoids_takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("stored", "recomputed")):
        return [results.ranking()]
    origin, (stored_s, recomputed_s) = results.figures(pair)
    stored, recomputed = (sum(_PASSES[row.variant]) for row in pair)
    said = (
        "Recomputing runs {ratio} as fast as storing, with {recomputed} passes over memory against "
        "{stored}."
    )
    cause = "Arithmetic is cheaper than the traffic that it saves."
    if stored_s < NOTABLE_RATIO * recomputed_s:
        cause = "At this size and dtype, launches or the exponentials cost as much as that saves."
    figures = {"ratio": stored_s / recomputed_s, "stored": stored, "recomputed": recomputed}
    return [effect(pair[1], "recomputation", origin, said, **figures).with_detail(cause)]


SIGMOIDS = Experiment(
    name="sigmoids",
    summary="Three stacked sigmoids, forward and backward, stored or recomputed",
    params=(
        Param("elements", "Elements", 2**26, "Length of the input", 2**32, cpu_default=2**22),
        replace(STORAGE_DTYPE, default="fp32"),
    ),
    variants=(
        Variant("eager", "PyTorch's autograd: six kernels"),
        Variant("stored", "Two Triton kernels, which keep the inner results"),
        Variant("recomputed", "Two Triton kernels, which work them out again from x"),
    ),
    cost=_sigmoids_cost,
    formula=lambda case: [
        f"bytes = ({' + '.join(map(str, _PASSES[case.variant]))}) passes · "
        f"{case.params['elements']:,} · {DTYPE_BYTES[case.params['dtype']]} B"
    ],
    workload="layers:Sigmoids",
    unsupported=lambda case: None if case.variant == "eager" else needs_triton(case.device),
    page="Fusion",
    label="Recomputation",
    question="Can computing something twice beat storing it?",
    axes={"elements": (doublings(2**14, 2**28, 4), doublings(2**12, 2**24, 4))},
    takeaway=_sigmoids_takeaway,
    note=lambda row: f"{sum(_PASSES[row.variant])} passes, {units.size(row.cost.traffic_bytes)}",
)


def segment_layers(case: Case) -> int:
    """How many layers are recomputed together; 0 if none are."""
    return min(case.params["segment"], case.params["layers"]) if case.variant != "stored" else 0


def _checkpointing_cost(case: Case) -> Cost:
    batch, width, layers, dtype = (case.params[n] for n in ("batch", "width", "layers", "dtype"))
    return checkpointed_mlp_cost(batch, width, layers, dtype, segment_layers(case))


def _checkpointing_formula(case: Case) -> list[str]:
    batch, width = case.params["batch"], case.params["width"]
    state = units.size(batch * width * DTYPE_BYTES[case.params["dtype"]])
    kept = f"one for each segment of {segment_layers(case)} layers, and two for each layer of one"
    return [
        f"an activation = {batch:,} · {width:,} elements = {state}",
        f"activations kept = {kept if segment_layers(case) else 'two for each layer'}",
        "useful FLOPs leave the repeated forward pass out",
    ]


def _checkpointing_takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("stored", "checkpointed")):
        return []
    timed, (stored_s, again_s) = results.figures(pair)
    weighed, (stored_bytes, again_bytes) = results.figures(pair, _MEMORY)
    time = "Checkpointing takes {ratio} as long, for a second forward pass."
    memory = "Its peak memory is {own_bytes}, against {stored_bytes} with every activation stored."
    return [
        effect(pair[1], "recomputation", timed, time, ratio=again_s / stored_s),
        effect(pair[1], "peak", weighed, memory, own_bytes=again_bytes, stored_bytes=stored_bytes),
    ]


_MEMORY = Reading(
    "memory_bytes",
    "Peak memory beyond the inputs",
    "MB",
    units.size,
    of_case=lambda case: _checkpointing_cost(case).memory_bytes,
    taken=lambda row: row.peak_memory_bytes,
    noun="peak memory",
    scale=1e-6,
)

CHECKPOINTING = Experiment(
    name="checkpointing",
    summary="Activation checkpointing of an MLP: its time and its memory",
    params=(
        Param("layers", "Layers", 16, "Linear layers, each followed by GeLU", 128),
        Param("segment", "Segment", 4, "Layers that are recomputed together", 128),
        Param("batch", "Batch", 16384, "Rows of the input", 2**20, cpu_default=1024),
        Param("width", "Width", 1024, "Features of every layer", 2**15, cpu_default=128),
        STORAGE_DTYPE,
    ),
    variants=(
        Variant("stored", "Autograd keeps every activation"),
        Variant("checkpointed", "torch.utils.checkpoint around each segment"),
    ),
    cost=_checkpointing_cost,
    formula=_checkpointing_formula,
    workload="layers:Checkpointing",
    readings=(_MEMORY,),
    page="Fusion",
    label="Checkpointing",
    question="How much memory does a second forward pass buy?",
    axes={
        "layers": (doublings(2, 64), doublings(2, 32)),
        "segment": (doublings(1, 16),) * 2,
        "batch": ((), ()),
    },
    takeaway=_checkpointing_takeaway,
)
