"""One rank's part in checking and timing a collective. Every rank makes the same calls."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from perfcore.experiments.collectives import ELEMENT_BYTES, tensor_bytes
from perfcore.hardware.device import Device
from perfcore.measure import timer
from perfcore.measure.point import blank_measurement
from perfcore.results.types import Measurement, Point

_SAMPLE_S = {"burst": 5e-3, "sustained": 0.2}
_MOST_CALLS = {"burst": 256, "sustained": 10_000}  # in a sample
_SAMPLES, _FEWEST_SAMPLES = 9, 3
_SAMPLING_BUDGET_S = 2.0
_CHECKED = 2**12

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _pattern(index: torch.Tensor) -> torch.Tensor:
    """Small whole numbers, so that every order of adding them gives the same sum."""
    return (index % 251).float()


def _prepare(name: str, elements: int, where: str) -> tuple[Callable[[], object], bool]:
    """The call, and whether its first result was right on this rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    each = elements // ranks
    whole = _pattern(torch.arange(251, device=where)).repeat(elements // 251 + 1)[:elements] + rank
    chunk = whole[rank * each : (rank + 1) * each].clone()
    received = torch.empty_like(whole) if name == "all_to_all" else whole
    calls: dict[str, Callable[[], object]] = {
        "all_gather": lambda: _all_gather(whole, chunk),
        "reduce_scatter": lambda: _reduce_scatter(chunk, whole),
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_to_all": lambda: dist.all_to_all_single(received, whole),
    }
    calls[name]()
    result, start = (chunk, rank * each) if name == "reduce_scatter" else (received, 0)
    sample = torch.arange(_CHECKED, device=where) * (len(result) - 1) // (_CHECKED - 1)
    if name == "all_to_all":  # every sender's chunk for this rank
        own = _pattern(rank * each + sample % each)
    else:
        own = _pattern(start + sample)
    expected = ranks * (own + (ranks - 1) / 2) if "reduce" in name else own + sample // each
    return calls[name], torch.equal(result[sample], expected)


def _largest(value: float, where: str) -> float:
    """Over all ranks. It also makes them start the next step together."""
    shared = torch.tensor([value], dtype=torch.float64, device=where)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def measure(point: Point, name: str, device: Device, report: Callable[[str], None]) -> Measurement:
    """The slowest rank's time, by the host clock. Every rank returns the same figures."""
    blank, where = blank_measurement(point, name, device), device.address
    call, is_right = _prepare(name, tensor_bytes(point.params) // ELEMENT_BYTES, where)
    if _largest(not is_right, where):
        return replace(
            blank, status="wrong_result", reason="a rank's result is not the expected one"
        )

    def sample_s(calls: int) -> float:
        report("timing")  # a sign of life
        _largest(0, where)
        started_s = time.perf_counter()
        for _ in range(calls):
            call()
        if device.is_gpu:
            torch.cuda.synchronize()
        return _largest(time.perf_counter() - started_s, where) / calls

    contended = timer.is_contended(device)
    call_s = min(sample_s(1) for _ in range(2))
    calls = min(math.ceil(_SAMPLE_S[point.load] / call_s), _MOST_CALLS[point.load])
    count = max(_FEWEST_SAMPLES, min(_SAMPLES, int(_SAMPLING_BUDGET_S / (calls * call_s))))
    samples_s = [sample_s(calls) for _ in range(count)]
    low_s, median_s, high_s = statistics.quantiles(samples_s, n=4, method="inclusive")
    return replace(
        blank,
        time_s=median_s,
        time_low_s=low_s,
        time_high_s=high_s,
        samples=count,
        check_error=0.0,
        contended=bool(_largest(bool(contended), where)) if device.is_gpu else None,
        details={"backend": dist.get_backend()},
    )
