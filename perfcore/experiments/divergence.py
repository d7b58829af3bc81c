"""The same branches, taken within each warp or by whole warps."""

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.terms import Term, launch_term
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings
from perfcore.kernels._thread_shapes import PATHS, WARP

_PROBE = {"branches": 1, "steps": 3072, "threads": 3 * 2**19}


def together(case: Case) -> int:
    """How many neighbouring threads share a path."""
    return 1 if case.variant == "within_warp" else WARP


def _paths(case: Case) -> int:
    """That one warp runs in turn."""
    return min(int(case.params["branches"]), WARP // together(case))


def _cost(case: Case) -> Cost:
    threads = case.params["threads"]
    step = KernelCall("branch", 2 * threads * case.params["steps"], 8 * threads)
    return Cost(step.flops, "fp32", (step,), 4 * threads, 4 * threads)


def _terms(case: Case, card: Card) -> list[Term]:
    warps = ceil_div(case.params["threads"], WARP * case.device.sm_count)
    issued = warps * _paths(case) * case.params["steps"]
    each_s = WARP / (fp32_lanes(case.device.capability) * card.clock_hz)
    moved_bytes = _cost(case).traffic_bytes
    return [
        launch_term(card),
        Term("an SM's instructions", "compute", issued, "instruction", each_s, _PROBE),
        Term("DRAM bandwidth", "memory", moved_bytes, "byte", 1 / card.read_bytes_per_s),
    ]


def _takeaway(results: Results) -> Takeaway:
    pair = results.pair("within_warp", "across_warps")
    if not pair or (paths := _paths(pair[0].case)) == 1:
        return [results.ranking()]
    origin, (within_s, across_s) = results.figures(pair)
    said = (
        "The same arithmetic takes {ratio} as long when the branches split each warp. A warp "
        "issues one instruction at a time, so it runs its {paths} paths in turn, with the other "
        "threads masked off."
    )
    return [effect(pair[0], "divergence", origin, said, ratio=within_s / across_s, paths=paths)]


DIVERGENCE = Experiment(
    name="divergence",
    summary="Branches that split a warp, against the same branches across warps",
    params=(
        Param("branches", "Branches", 8, "Equally long paths that threads take", PATHS),
        Param("steps", "Steps", 2048, "Multiply-adds along each path", 2**16, low=32),
        Param("threads", "Threads", 2**20, "Each handles one element", 2**28, low=2**10),
    ),
    variants=(
        Variant("within_warp", "A thread's path is its index, modulo the branches"),
        Variant("across_warps", "A thread's path is its warp's index, modulo the branches"),
    ),
    cost=_cost,
    formula=lambda case: [
        f"FLOPs = 2 · {case.params['threads']:,} threads · {case.params['steps']:,} steps",
        f"instructions = an SM's warps · {_paths(case)} paths in each · steps",
    ],
    workload="threads:Divergence",
    unsupported=needs_gpu,
    terms=_terms,
    page="Execution",
    label="Divergence",
    question="What does an if cost when a warp's threads disagree?",
    axes={"branches": (doublings(1, PATHS), ()), "steps": ((), ())},
    takeaway=_takeaway,
    note=lambda row: f"{units.count(_paths(row.case), 'path')} in each warp",
    needs_gpu=True,
    stops={"branches": doublings(1, PATHS)},
)
