"""A result's waterfall, and its kernel's tile as assumed and as run."""

import re
from typing import NamedTuple

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.kernels import Gemm
from perfcore.costmodel.terms import Priced
from perfcore.costmodel.timing.gemm import Plan, assumed_plan
from perfcore.costmodel.waterfall import CAUSES, is_padding, modelled_causes_s

# cuBLAS is column-major, so these two families name the tile's N first.
_N_FIRST = re.compile(r"nvjet_\w*?(\d+)x(\d+)_\d+x\d+|cutlass\w*?gemm_\w*?(\d+)x(\d+)_")
_M_FIRST = re.compile(r"tilesize(\d+)x(\d+)x")
# The waterfall's keys are a stored format. In words they have the field's names.
_NAMES = {
    "launch": "launch overhead",
    "kernel limits": "kernel inefficiency",
    "tile padding": "tile quantization",
    "partial wave": "wave quantization",
}


class RealKernel(NamedTuple):
    name: str
    grid: tuple[int, ...]
    tile: tuple[int, int] | None  # where its name gives it
    splits_k: bool


def waterfall_s(row: Row) -> dict[str, float]:
    """The roofline and each cause, or else the experiment's own terms.

    They add up to the measured time, or else to the predicted.
    """
    if row.prediction is None or row.status != "ok":
        return {}
    if row.by_terms:
        causes = {each.term.name: each.time_s for each in row.priced if each.time_s}
    elif row.modelled:
        causes = modelled_causes_s(row.cost, row.card, python_s=row.python_s, sustained=row.capped)
    else:
        launch_s = row.prediction.launch_s
        causes = {"attainable ceiling": row.prediction.time_s - launch_s, "launch": launch_s}
    if row.roofline_s and not row.by_terms:
        causes["attainable ceiling"] -= row.roofline_s
        causes = {"roofline": row.roofline_s} | causes
    if row.measurement and row.time_s:
        left_s = row.time_s - row.prediction.time_s
        if (
            row.modelled
            and row.measurement.throttle
            and row.load == "burst"
            and not row.capped
            and row.cost.unit != "fp32"
        ):
            # NVML says that it happened, not by how much: at most as much as under sustained load.
            most_s = row.prediction.compute_s * (1 / row.card.constants["sustained_share"] - 1)
            causes["throttling"] = min(max(left_s, 0.0), most_s)
            left_s -= causes["throttling"]
        causes["unexplained"] = left_s
    return causes


def unit_cost(priced: Priced) -> str:
    term, each_s, origin = priced
    if term.unit == "byte":
        return f"{units.size(term.amount)} at {units.bandwidth(1 / each_s)} ({origin})"
    return f"{units.count(round(term.amount), term.unit)} · {units.duration(each_s)} ({origin})"


def cause_name(cause: str) -> str:
    return _NAMES.get(cause, cause)


def meaning(row: Row, cause: str) -> str:
    own = {each.term.name: unit_cost(each) for each in row.priced if each.time_s}
    return own.get(cause) or CAUSES.get(cause, "The bound from the datasheet")


def gemm_of(row: Row) -> Gemm | None:
    """The row's matmul, where it is one matmul and at most some padding copies."""
    kernel = row.cost.kernels[0].kernel
    alone = all(map(is_padding, row.cost.kernels[1:]))
    return kernel if isinstance(kernel, Gemm) and alone else None


def assumed_tile(row: Row) -> Plan | None:
    gemm = gemm_of(row)
    return assumed_plan(gemm, row.card) if gemm and row.modelled and row.prediction else None


def parse_tile(kernel: str) -> tuple[int, int] | None:
    if match := _M_FIRST.search(kernel):
        return int(match[1]), int(match[2])
    if match := _N_FIRST.search(kernel):
        n, m = (int(size) for size in match.groups() if size)
        return m, n
    return None


def real_kernel(row: Row) -> RealKernel | None:
    """The kernel that did the multiplying, once the row has been profiled."""
    gemm = gemm_of(row)
    if not (gemm and row.profile and row.profile.ok and row.profile.grids):
        return None
    launched = [
        pair for pair in zip(row.profile.kernels, row.profile.grids, strict=False) if pair[1]
    ]
    named = [pair for pair in launched if parse_tile(pair[0]) or "matmul" in pair[0]]
    if not launched:
        return None
    name, grid = (named or launched)[0]
    parts = grid[1 if gemm.plan else -1]
    splits_k = "splitK" in " ".join(row.profile.kernels) or (gemm.batch == 1 and parts > 1)
    return RealKernel(name, (*grid,), gemm.tile or parse_tile(name), splits_k)
