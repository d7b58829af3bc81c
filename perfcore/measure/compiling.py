"""Compiling our kernels side by side, so that a chart does not wait for each of them in turn.

NVRTC, Triton's passes and the programs that Triton starts all run outside the GIL. Nothing is left
running in the background, where it could disturb a timing.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import torch

from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments import matmul
from perfcore.experiments.sms import sm_count
from perfcore.experiments.spec import Case
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.kernels import _matmul_hopper, _nvrtc
from perfcore.kernels.plans import Plan, best_plan, ranked_plans
from perfcore.kernels.tiles import TMA_ALIGNMENT_BYTES, uses_tma, why_no_tile
from perfcore.results.types import Params, Point, result_key
from perfcore.workloads import factory as workloads

Compilation = tuple[Hashable, Callable[[], object]]  # what tells it from others, and its work

_FEWEST_CORES, _MOST_CORES = 4, 16
_KERNELS_PER_CORE = 2  # of one variant: NVRTC compiles two in less time than Triton takes for one
_SMALL = 256
_compiled: set[Hashable] = set()


def _small_call(name: str, variant: str, params: Params, device: Device) -> Compilation:
    """A case that takes no time or memory, and has the same kernels as a large one."""
    workload = workloads.build(name, Case(params, variant, device))
    return (name, result_key(variant, params)), lambda: workload.bind(workload.inputs())()


def _planned(case: Case, plan: Plan) -> Compilation:
    dtype, layout, n = (case.params[name] for name in ("dtype", "layout", "n"))
    name = _matmul_hopper.kernel_name(dtype, plan, layout == "nt", n % 8 != 0)
    return name, partial(_nvrtc.compiled, _matmul_hopper.FILE, name, case.device.capability)


def _matmul(case: Case) -> Iterator[Compilation]:
    """The case's own kernel, and then those that nearby shapes choose."""
    m, n, k, dtype, layout = (case.params[name] for name in ("m", "n", "k", "dtype", "layout"))
    if rule := matmul.PLAN_VARIANTS.get(case.variant):
        given = rule, (m, n, k), layout == "nt", sm_count(case)
        yield _planned(case, best_plan(*given))
        yield from (_planned(case, plan) for plan in ranked_plans(*given))
    elif case.variant in ("triton", *matmul.TILE_VARIANTS) and uses_tma(
        dtype, case.device.capability
    ):
        tiling, multiple = matmul.tiling(case), TMA_ALIGNMENT_BYTES // DTYPE_BYTES[dtype]
        small = {"m": _SMALL, "n": _SMALL + bool(n % multiple), "k": _SMALL + bool(k % multiple)}
        tiles = matmul.TILE_VARIANTS
        for variant in sorted(tiles, key=lambda v: tiles[v] != (tiling.tile_m, tiling.tile_n)):
            if case.variant in ("triton", variant) and not why_no_tile(tiles[variant], dtype):
                yield _small_call("matmul", variant, {**case.params, **small}, case.device)


def _attention(case: Case) -> Iterator[Compilation]:
    if case.variant.startswith(("triton", "cuda")) and case.params["direction"] == "forward":
        small = {"batch": 1, "heads": 2, "kv_heads": 1}
        small["seq"] = _SMALL + bool(case.params["seq"] % 16)
        yield _small_call("attention", case.variant, {**case.params, **small}, case.device)


_COMPILATIONS = {"matmul": _matmul, "attention": _attention}


def wanted(point: Point, device: Device, cores: int) -> dict[Hashable, Callable[[], object]]:
    """Of each variant whose own kernel is new: that one, and the likeliest to be needed next."""
    found: dict[Hashable, Callable[[], object]] = {}
    for variant in point.variants if point.experiment in _COMPILATIONS else ():
        likely = _COMPILATIONS[point.experiment](Case(point.params, variant, device))
        if (own := next(likely, None)) and own[0] not in _compiled:
            new = {key: work for key, work in (own, *likely) if key not in _compiled}
            found |= islice(new.items(), _KERNELS_PER_CORE * cores)
    return found


def compile_ahead(point: Point, device: Device, report: Callable[[str], None]) -> None:
    """An error is not raised here, since its variant meets it again in its own turn."""
    cores = min(int(host.cores().amount), _MOST_CORES)
    if not device.is_gpu or cores < _FEWEST_CORES:
        return
    works = wanted(point, device, cores)
    _compiled.update(works)
    if len(works) > 1:
        report(f"compiling {len(works)} kernels")
        with suppress(ImportError):  # it swaps itself as it loads, which no other thread may see
            import cuda.core  # noqa: F401
        with ThreadPoolExecutor(cores) as pool:
            for work in works.values():
                pool.submit(work)
        torch.cuda.synchronize()
