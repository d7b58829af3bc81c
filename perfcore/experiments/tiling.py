"""A matmul in which each thread computes one result, a row of them, or a square."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import busiest_sm_blocks, fp32_lanes, thread_intensity
from perfcore.costmodel.counts.matmul import matmul_cost
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.terms import Term, launch_term
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.cases import Result
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import (
    STORAGE_DTYPE,
    Case,
    Experiment,
    Param,
    Takeaway,
    Variant,
    needs_gpu,
)
from perfcore.kernels._thread_shapes import BLOCK_EDGE, WARP

_WARPS = BLOCK_EDGE**2 // WARP  # in a block
# Assumed until they are probed: an SM's cycles for a warp's load, and for a step of k alone.
_LOAD_CYCLES, _STEP_CYCLES = 1, 300


def thread_tile(case: Case) -> tuple[int, int]:
    edge = case.params["tile"]
    return {"untiled": (1, 1), "tiled_1d": (1, edge), "tiled_2d": (edge, edge)}[case.variant]


def _intensity(case: Case) -> float:
    element_bytes = DTYPE_BYTES[case.params["dtype"]]
    return thread_intensity(*thread_tile(case), case.params["size"], element_bytes)


def _cost(case: Case) -> Cost:
    """Whatever they are stored as, the elements are multiplied in fp32."""
    size = case.params["size"]
    cost = matmul_cost(size, size, size, case.params["dtype"])
    return replace(cost, unit="fp32", kernels=(replace(cost.kernels[0], unit="fp32", kernel=None),))


def _terms(case: Case, card: Card) -> list[Term]:
    size, (rows, cols), cycle_s = case.params["size"], thread_tile(case), 1 / card.clock_hz
    blocks = busiest_sm_blocks(size, BLOCK_EDGE * rows, BLOCK_EDGE * cols, case.device.sm_count)
    loads, products = (blocks * _WARPS * size * each for each in (rows + cols, rows * cols))
    math_s = cycle_s * WARP / fp32_lanes(case.device.capability)
    return [
        launch_term(card),
        Term("latency along k", "launch", size, "step", _STEP_CYCLES * cycle_s, {"size": 320}),
        Term("an SM's loads", "memory", loads, "load", _LOAD_CYCLES * cycle_s, {"size": 2816}),
        Term("an SM's arithmetic", "compute", products, "instruction", math_s),
    ]


def _formula(case: Case) -> list[str]:
    size, (rows, cols) = case.params["size"], thread_tile(case)
    return [
        f"FLOPs = 2 · {size}³; each thread computes {rows} × {cols} results",
        f"a thread's intensity = 2·K·{rows * cols} / ({DTYPE_BYTES[case.params['dtype']]} B · "
        f"({rows + cols}·K + {rows * cols})) = {units.number(_intensity(case))} FLOP/byte",
        "bytes = the three matrices once: caches serve the threads' repeated loads",
    ]


def _note(row: Result) -> str:
    rows, cols = thread_tile(row.case)
    return f"{rows} × {cols} results and {units.number(_intensity(row.case))} FLOP/byte a thread"


def _takeaway(results: Results) -> Takeaway:
    if not (pair := results.pair("untiled", "tiled_2d") or results.pair("untiled", "tiled_1d")):
        return []
    origin, (plain_s, tiled_s) = results.figures(pair)
    rows, cols = thread_tile(pair[1].case)
    said = "A tile of {rows} × {cols} divides the loads by {fewer}, and runs {ratio} as fast."
    if tiled_s > plain_s:
        said += " At this size, larger tiles leave too few blocks for the SMs."
    figures = {"rows": rows, "cols": cols, "fewer": 2 * rows * cols / (rows + cols)}
    return [
        effect(pair[1], "reuse", origin, said, ratio=plain_s / tiled_s, **figures).with_detail(
            "A thread then does {thread_intensity} FLOP for each byte that it loads. Caches serve "
            "the repeated loads, so the roofline, which counts DRAM's bytes, has {dram_intensity} "
            "FLOP/byte for every variant.",
            thread_intensity=_intensity(pair[1].case),
            dram_intensity=pair[1].cost.intensity_flops_per_byte,
        )
    ]


TILING = Experiment(
    name="tiling",
    summary="An untiled, a 1D-tiled and a 2D-tiled matmul, with their intensities",
    params=(
        Param("size", "Size", 2048, "Edge of the square matrices", 2**14),
        Param("tile", "Tile", 4, "Results along one side of a thread's tile", 8, low=2),
        replace(STORAGE_DTYPE, default="fp16"),
    ),
    variants=(
        Variant("untiled", "One result for each thread", setup_s=0.2),
        Variant("tiled_1d", "A row of results, which share each load of A", setup_s=0.2),
        Variant("tiled_2d", "A square, which shares the loads of A and of B", setup_s=0.2),
    ),
    cost=_cost,
    formula=_formula,
    workload="threads:Tiling",
    unsupported=needs_gpu,
    terms=_terms,
    page="Memory",
    label="Tiling",
    question="What does reusing each loaded element buy a matmul?",
    axes={"size": ((256, 512, 1024, 2048, 3072, 4096), ()), "tile": ((2, 3, 4, 6, 8), ())},
    takeaway=_takeaway,
    note=_note,
    needs_gpu=True,
)
