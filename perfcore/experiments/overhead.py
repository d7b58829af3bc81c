"""A small MLP, launched from Python, compiled, or replayed as a CUDA graph."""

from dataclasses import replace

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.mlp import mlp_cost
from perfcore.costmodel.roofline import DTYPE_BYTES, Cost
from perfcore.costmodel.terms import Rates, Term
from perfcore.experiments.spec import STORAGE_DTYPE, Case, Experiment, Finding, Param, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import VISIBLE, Seen, Topic, joined, moved
from perfcore.results.types import Point

SCALED = ("steps", "layers", "batch", "width")
SCALE = 4
# Python's time for a layer and for a step, in launches of a bare operator, until it is probed.
_PYTHON = {"eager": (3.0, 0.2), "compiled": (3.0, 5.0)}
_SMALL = {"batch": 48, "width": 48}


def _cost(case: Case) -> Cost:
    steps, layers, batch, width = (case.params[name] for name in SCALED)
    dtype = case.params["dtype"]
    one = mlp_cost(batch, width, layers, dtype, backward=False)
    repeated = tuple(replace(step, count=steps * step.count) for step in one.steps)
    state_bytes = batch * width * DTYPE_BYTES[dtype]
    live_bytes = min(3, 1 + layers) * state_bytes
    return Cost(steps * one.flops, dtype, repeated, one.input_bytes - state_bytes, live_bytes)


def _terms(case: Case, rates: Rates) -> list[Term]:
    if not (case.device.is_gpu and case.variant in _PYTHON):
        return []
    steps, layers = case.params["steps"], case.params["layers"]
    layer_s, step_s = (launches * rates.eager_launch_s for launches in _PYTHON[case.variant])
    deep, shallow = _SMALL | {"steps": 3, "layers": 12}, _SMALL | {"steps": 24, "layers": 1}
    return [
        Term("Python's layers", "launch", steps * layers, "layer", layer_s, deep),
        Term("Python's steps", "launch", steps, "step", step_s, shallow),
    ]


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit != "launch":
        return None
    if case.variant == "graph":
        return Finding(limit, "Python is gone, but each small kernel still has to start and end.")
    waiting = ", and the GPU waits for each" if case.device.is_gpu else ""
    issued = f"Python issues {_cost(case).launches:,} operators{waiting}."
    if case.variant == "compiled":
        issued += " Compiling removes none of them here, and adds guards to each step."
    return Finding(limit, issued)


def _each_scaled(selected: Point) -> list[Point]:
    """Without the compiled variant, which would compile for each."""
    variants = tuple(name for name in selected.variants if name != "compiled")
    return [
        moved(replace(selected, variants=variants), **{name: value})
        for name in SCALED
        if variants
        and (value := SCALE * selected.params[name]) <= OVERHEAD.experiment.param(name).high
    ]


def _caught_up(seen: Seen) -> str:
    """Where along the axis eager code comes as close to the graph as makes no difference."""
    graphs = {row.case.params[seen.axis]: row for row in seen.along("graph")}
    said = ""
    for row in reversed(seen.along("eager")):
        if graph := graphs.get(value := row.case.params[seen.axis]):
            lead, (eager_s, graph_s) = seen.figures([row, graph])
            if eager_s > VISIBLE * graph_s:
                return said or f"{lead}: launch cost still matters at {seen.axis} {value:,}."
            said = f"{lead}: from {seen.axis} {value:,} on, eager code is within 10% of it."
    return said


def _takeaway(seen: Seen) -> str:
    if not (pair := seen.pair("eager", "graph")):
        rows = list(seen.focus.values())
        on_cpu = rows and not rows[0].case.device.is_gpu
        return (
            "A CPU runs each operator as it is issued, and has no graphs to compare with."
            if on_cpu
            else ""
        )
    lead, (eager_s, graph_s) = seen.figures(pair)
    gain = f"runs the same kernels {units.times(eager_s / graph_s)} as fast as eager code"
    return joined(f"{lead}: a CUDA graph {gain}.", _caught_up(seen))


def _note(row: Row) -> str:
    return units.count(row.cost.launches, "kernel" if row.case.device.is_gpu else "operator")


OVERHEAD: Topic = Topic(
    Experiment(
        name="overhead",
        summary="A small MLP as eager code, under torch.compile and as a CUDA graph",
        params=(
            Param("steps", "Steps", 2, "Forward passes", 256),
            Param("layers", "Layers", 4, "Linear layers, each followed by GeLU", 64),
            Param("batch", "Batch", 256, "Rows of the input", 2**20),
            Param("width", "Width", 256, "Features of every layer", 2**15),
            STORAGE_DTYPE,
        ),
        variants=(
            Variant("eager", "Python launches each kernel", timing="eager"),
            Variant("compiled", "torch.compile of one step", "eager", compiles=True, setup_s=6),
            Variant("graph", "The eager kernels, captured once and replayed"),
        ),
        cost=_cost,
        formula=lambda case: [
            "FLOPs = steps · layers · batch · (2·width² + width) = "
            + " · ".join(f"{case.params[name]:,}" for name in SCALED[:3])
            + f" · (2·{case.params['width']}² + {case.params['width']})",
            "kernels = 2 · steps · layers, whatever the batch and width",
        ],
        code=("workloads/layers.py",),
        unsupported=lambda case: (
            "CUDA graphs need an NVIDIA GPU"
            if case.variant == "graph" and not case.device.is_gpu
            else None
        ),
        diagnose=_diagnose,
        terms=_terms,
        python_terms=True,
    ),
    "Launch cost",
    "When is a model too small to keep the GPU busy?",
    {
        "width": (doublings(64, 16384), doublings(16, 1024)),
        "batch": (doublings(16, 2**18, 4), doublings(1, 4096, 4)),
        "layers": (doublings(1, 32),) * 2,
        "steps": (doublings(1, 32),) * 2,
    },
    _takeaway,
    _note,
    _each_scaled,
)
