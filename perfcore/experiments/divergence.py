"""The same branches, taken within each warp or by whole warps."""

from perfcore import units
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.roofline import Cost, Step
from perfcore.costmodel.terms import Rates, Term, launch_term
from perfcore.experiments.spec import Case, Experiment, Param, Variant, needs_gpu
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import Seen, Topic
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
    step = Step("branch", 2 * threads * case.params["steps"], 8 * threads)
    return Cost(step.flops, "fp32", (step,), 4 * threads, 4 * threads)


def _terms(case: Case, rates: Rates) -> list[Term]:
    warps = ceil_div(case.params["threads"], WARP * case.device.sm_count)
    issued = warps * _paths(case) * case.params["steps"]
    each_s = WARP / (fp32_lanes(case.device.capability) * rates.clock_hz)
    moved_bytes = _cost(case).traffic_bytes
    return [
        launch_term(rates),
        Term("an SM's instructions", "compute", issued, "instruction", each_s, _PROBE),
        Term("DRAM bandwidth", "memory", moved_bytes, "byte", 1 / rates.dram_bytes_per_s),
    ]


def _takeaway(seen: Seen) -> str:
    pair = seen.pair("within_warp", "across_warps")
    if not pair or (paths := _paths(pair[0].case)) == 1:
        return ""
    lead, (within_s, across_s) = seen.figures(pair)
    return (
        f"{lead}: the same arithmetic takes {units.times(within_s / across_s)} as long when the "
        "branches split each warp. A warp issues one instruction at a time, so it runs its "
        f"{paths} paths in turn, with the other threads masked off."
    )


DIVERGENCE = Topic(
    Experiment(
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
        code=("workloads/threads.py", "kernels/_branching.cu", "kernels/_branching.py"),
        unsupported=needs_gpu,
        terms=_terms,
    ),
    "Divergence",
    "What does an if cost when a warp's threads disagree?",
    {"branches": (doublings(1, PATHS), ()), "steps": ((), ())},
    _takeaway,
    lambda row: f"{units.count(_paths(row.case), 'path')} in each warp",
    needs_gpu=True,
    stops={"branches": doublings(1, PATHS)},
)
