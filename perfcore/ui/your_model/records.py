"""A model's step as tables, which the page shows and exports."""

from collections.abc import Iterable
from typing import Any

from perfcore.modules.results import Advice, ModelRow, Part

Record = dict[str, Any]


def of_parts(parts: Iterable[Part], row: ModelRow, heading: str) -> list[Record]:
    """Layers or operators. `heading` is that of their names."""
    kernel_time_s = row.predicted.kernel_time_s
    return [
        {
            heading: part.name or "(model)",
            "type": part.type,
            "predicted_s": part.predicted_s,
            "measured_s": part.time_s,
            "predicted_share": part.predicted_s / kernel_time_s if kernel_time_s else None,
            "roofline_s": part.roofline_s,
            "predicted_backward_s": part.predicted_backward_s if row.setup.train else None,
            "calls": part.calls,
            "work_flops": round(part.flops),
            "moved_bytes": round(part.traffic_bytes),
            "intensity_flops_per_byte": part.flops / part.traffic_bytes
            if part.traffic_bytes
            else None,
            "activation_bytes": part.activation_bytes,
            "parameters": part.parameters,
        }
        for part in parts
    ]


def rate_flops_per_s(row: ModelRow) -> float | None:
    """Measured where the step was."""
    time_s = row.time_s or row.predicted_s
    return row.flops / time_s if time_s else None


def of_step(row: ModelRow) -> Record:
    record = {"work_flops" if name == "flops" else name: v for name, v in row.record().items()}
    return record | {
        "changes": ", ".join(row.setup.changes) or None,
        "rate_flops_per_s": rate_flops_per_s(row),
        "capacity_bytes": row.card.device.capacity_bytes,
    }


def of_advice(advice: Iterable[Advice]) -> list[Record]:
    return [
        {
            "change": each.change,
            "verdict": each.verdict,
            "predicted_s": each.predicted_s,
            "measured_s": each.time_s,
            "predicted_speedup_ratio": each.predicted_speedup,
            "measured_speedup_ratio": each.speedup,
            "predicted_memory_bytes": each.after.predicted_memory_bytes,
            "peak_memory_bytes": each.after.peak_memory_bytes,
            "output_deviation": (measured := each.after.measurement) and measured.check_error,
            "status": measured and measured.status,
            "reason": measured and measured.reason,
        }
        for each in advice
    ]
