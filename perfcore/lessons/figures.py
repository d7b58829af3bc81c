"""The values that a lesson's expressions and texts can name, on one card.

A run's time, kernels and peak memory exist three times: by the roofline, as predicted and as
measured. One `Figures` holds one of those, so no sentence or ratio can mix them.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import jinja2

from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.matmul import Tiling
from perfcore.costmodel.roofline import ridge_flops_per_byte, roofline_s
from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.experiments.attention import longest_sequence
from perfcore.experiments.coalescing import warp_sectors
from perfcore.experiments.kv_cache import cache_bytes, model_bytes
from perfcore.experiments.linear import weight_bytes
from perfcore.experiments.matmul import fewer_sms_preset
from perfcore.experiments.timed_code import excerpt
from perfcore.findings import filled
from perfcore.lessons.lesson import Lesson

Basis = Literal["counts", "roofline", "predicted", "measured"]  # counts: sizes and datasheet alone

EXPRESSIONS = jinja2.Environment(undefined=jinja2.StrictUndefined)
_FUNCTIONS = (Tiling, cache_bytes, excerpt, fewer_sms_preset, longest_sequence, model_bytes)
EXPRESSIONS.globals |= {f.__name__: f for f in (*_FUNCTIONS, warp_sectors, weight_bytes)}


class UnknownError(KeyError):
    """A figure needs what this card or this basis lacks, such as a measurement."""


@cache
def _compiled(expression: str) -> Any:
    return EXPRESSIONS.compile_expression(expression, undefined_to_none=False)


def bound_s(row: Row) -> float | None:
    """The roofline or, for a device without a datasheet, the same by its measured ceilings."""
    roof, cost = row.card.sheet or row.card.ceilings, row.cost
    if not (roof and (peak := roof.peak_flops_per_s.get(cost.unit))):
        return None
    return roofline_s(cost.flops, cost.traffic_bytes, peak, roof.bandwidth_bytes_per_s)


def _of_run(row: Row, basis: Basis) -> dict[str, Any]:
    cost, roof = row.cost, row.card.sheet or row.card.ceilings
    found: dict[str, Any] = {**row.case.params, "case": row.case}
    if row.status == "unsupported":
        return found
    found |= {
        "run_flops": cost.executed_flops,
        "traffic_bytes": cost.traffic_bytes,
        "input_bytes": cost.input_bytes,
        "intensity": cost.executed_flops / cost.traffic_bytes,
        "counted_kernels": cost.launches,
        "bound_s": bound_s(row),
    }
    if roof and (peak := roof.peak_flops_per_s.get(cost.unit)):
        found |= {
            "peak_flops_per_s": peak,
            "ridge": ridge_flops_per_byte(peak, roof.bandwidth_bytes_per_s),
            "compute_s": cost.executed_flops / peak,
            "memory_s": cost.traffic_bytes / roof.bandwidth_bytes_per_s,
        }
    if basis == "roofline":
        found["time_s"] = found["bound_s"]
    elif basis == "predicted":
        found |= {"time_s": row.predicted_s, "kernels": cost.launches}
        found |= {"peak_bytes": cost.memory_bytes, "fits": row.fits}
    elif basis == "measured" and row.measurement:
        found |= {"time_s": row.time_s, "kernels": row.launches}
        fits = {"ok": True, "out_of_memory": False}.get(row.status)
        found |= {"peak_bytes": row.peak_memory_bytes, "fits": fits}
    return {name: value for name, value in found.items() if value is not None}


class Figures(Mapping[str, Any]):
    """`rows` are those of the lesson's runs, and `swept` those along its axis, if it has one."""

    def __init__(
        self, lesson: Lesson, rows: Sequence[Row], swept: Sequence[Row], basis: Basis
    ) -> None:
        card, params = rows[0].card, rows[0].case.params
        device, roof, dtype = card.device, card.sheet or card.ceilings, params.get("dtype", "fp32")
        along = (_of_run(row, basis) for row in swept if row.variant == rows[0].variant)
        self._known: dict[str, Any] = {
            **params,
            **{name: _of_run(row, basis) for name, row in zip(lesson.runs, rows, strict=True)},
            "along": [run for run in along if "fits" in run],
            "on_gpu": device.is_gpu,
            "device": "card" if device.is_gpu else "CPU",
            "kernel": "kernel" if device.is_gpu else "operator",
            "roof": "datasheet" if card.sheet else "measured ceilings",
            "place": device.kind,
            "sms": device.sm_count,
            "capacity_bytes": device.capacity_bytes,
            "torch_dtype": f"torch.{DTYPES[dtype].torch_name}",
            "element_bytes": DTYPE_BYTES[dtype],
            **({"bandwidth_bytes_per_s": roof.bandwidth_bytes_per_s} if roof else {}),
        }
        for name, expression in lesson.figures.items():
            with suppress(UnknownError):
                self._known[name] = self[expression]

    def __getitem__(self, expression: str) -> Any:
        try:
            value = _compiled(expression)(self._known)
        except jinja2.UndefinedError as error:
            raise UnknownError(expression) from error
        parts = value if isinstance(value, list) else [value]
        if any(isinstance(part, jinja2.Undefined) for part in parts):
            raise UnknownError(expression)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def fill(self, text: str) -> str:
        return filled(text.strip(), self)
