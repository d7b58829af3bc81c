"""A small MLP, launched from Python, compiled, or replayed as a CUDA graph."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.mlp import mlp_cost
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.terms import Term
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.cases import Result
from perfcore.experiments.results import NOTABLE_RATIO, Results, effect
from perfcore.experiments.spec import STORAGE_DTYPE, Case, Experiment, Param, Takeaway, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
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
    repeated = tuple(replace(step, count=steps * step.count) for step in one.kernels)
    state_bytes = batch * width * DTYPE_BYTES[dtype]
    live_bytes = min(3, 1 + layers) * state_bytes
    return Cost(steps * one.flops, dtype, repeated, one.input_bytes - state_bytes, live_bytes)


def _terms(case: Case, card: Card) -> list[Term]:
    if not (case.device.is_gpu and case.variant in _PYTHON):
        return []
    steps, layers = case.params["steps"], case.params["layers"]
    layer_s, step_s = (launches * card.eager_launch_s for launches in _PYTHON[case.variant])
    deep, shallow = _SMALL | {"steps": 3, "layers": 12}, _SMALL | {"steps": 24, "layers": 1}
    return [
        Term("Python's layers", "launch", steps * layers, "layer", layer_s, deep),
        Term("Python's steps", "launch", steps, "step", step_s, shallow),
    ]


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit != "launch":
        return None
    if case.variant == "graph":
        return case.finding(limit, "Python is gone, but each small kernel still starts and ends.")
    said = "Python issues {launches:operator}"
    said += ", and the GPU waits for each." if case.device.is_gpu else "."
    if case.variant == "compiled":
        said += " Compiling removes none of them here, and adds guards to each step."
    return case.finding(limit, said, launches=_cost(case).launches)


def _each_scaled(selected: Point) -> list[Point]:
    """Without the compiled variant, which would compile for each."""
    variants = tuple(name for name in selected.variants if name != "compiled")
    return [
        replace(selected, variants=variants, params=selected.params | {name: value})
        for name in SCALED
        if variants and (value := SCALE * selected.params[name]) <= OVERHEAD.param(name).high
    ]


def _caught_up(results: Results) -> Finding | None:
    """Where along the axis eager code comes as close to the graph as makes no difference."""
    graphs = {row.case.params[results.axis]: row for row in results.along("graph")}
    found = None
    for row in reversed(results.along("eager")):
        if graph := graphs.get(value := row.case.params[results.axis]):
            origin, (eager_s, graph_s) = results.figures([row, graph])
            where = {"axis": results.axis, "value": value}
            if eager_s > NOTABLE_RATIO * graph_s:
                said = "Launch overhead still matters at {axis} {value}."
                return found or effect(row, "behind", origin, said, **where)
            said = "From {axis} {value} on, eager code is within 10% of the graph."
            found = effect(row, "caught up", origin, said, **where)
    return found


def _takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("eager", "graph")):
        row = next(iter(results.focus.values()), None)
        said = "A CPU runs each operator as it is issued, and has no graphs to compare with."
        on_cpu = row.case.finding("no graphs", said) if row and not row.case.device.is_gpu else None
        return [results.ranking(), on_cpu]
    origin, (eager_s, graph_s) = results.figures(pair)
    said = "A CUDA graph runs the same kernels {ratio} as fast as eager code."
    return [effect(pair[1], "graph", origin, said, ratio=eager_s / graph_s), _caught_up(results)]


def _note(row: Result) -> str:
    return units.count(row.cost.launches, "kernel" if row.case.device.is_gpu else "operator")


OVERHEAD: Experiment = Experiment(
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
    workload="layers:Overhead",
    unsupported=lambda case: (
        "CUDA graphs need an NVIDIA GPU"
        if case.variant == "graph" and not case.device.is_gpu
        else None
    ),
    diagnose=_diagnose,
    terms=_terms,
    python_terms=True,
    page="Execution",
    label="Launch overhead",
    question="When is a model too small to keep the GPU busy?",
    axes={
        "width": (doublings(64, 16384), doublings(16, 1024)),
        "batch": (doublings(16, 2**18, 4), doublings(1, 4096, 4)),
        "layers": (doublings(1, 32),) * 2,
        "steps": (doublings(1, 32),) * 2,
    },
    takeaway=_takeaway,
    note=_note,
    also=_each_scaled,
)
