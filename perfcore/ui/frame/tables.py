"""Tables on screen: base units converted for reading, and numbers left sortable."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row

# A column's suffix gives its unit. The first match wins.
_DISPLAY_UNITS = {
    "_flops_per_s": ("TFLOP/s", 1e-12),
    "_bytes_per_s": ("GB/s", 1e-9),
    "share": ("%", 100),
    "error": ("%", 100),
    "_hz": ("GHz", 1e-9),
    "_w": ("W", 1),
    "_j": ("J", 1),
    "_ratio": ("×", 1),
}
_UNSCROLLED_ROWS = 14
_SCALES = {"MB": 1e-6, "GB": 1e-9, "µs": 1e6, "ms": 1e3}


def frame(
    records: Sequence[Mapping[str, Any]], time_unit: str = "µs", size_unit: str = "MB"
) -> pd.DataFrame:
    """Columns that hold nothing are left out."""
    columns = {}
    shown_as = _DISPLAY_UNITS | {
        "_bytes": (size_unit, _SCALES[size_unit]),
        "_s": (time_unit, _SCALES[time_unit]),
    }
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name) for record in records]
        if all(value is None for value in values):
            continue
        suffix = next((suffix for suffix in shown_as if name.endswith(suffix)), "")
        label = units.title(name.removesuffix(suffix) if suffix.startswith("_") else name)
        if suffix:
            unit, scale = shown_as[suffix]
            label = f"{label} ({unit})"
            values = [None if v is None else float(f"{v * scale:.5g}") for v in values]
        columns[label] = values
    return pd.DataFrame(columns)


def results_frame(rows: Sequence[Row]) -> pd.DataFrame:
    mixed = len({row.experiment.name for row in rows}) > 1
    first = rows[0].case.params if rows else {}
    varying = [] if mixed else [n for n in first if any(r.case.params[n] != first[n] for r in rows)]
    loads = {row.load for row in rows}

    def record(row: Row) -> dict[str, Any]:
        params, measured = row.case.params, row.measurement
        settings = {name: params[name] for name in varying}
        moved_bytes = row.cost.traffic_bytes if row.experiment.on_roofline else None
        if len(loads) > 1:
            settings["load"] = row.load
        if mixed:
            words = " ".join(f"{name}={value}" for name, value in params.items())
            settings = {"experiment": row.experiment.name, "settings": words}
        return settings | {
            "variant": row.variant,
            "status": row.status if measured or row.status != "ok" else "predicted",
            "roofline_s": row.roofline_s,
            "predicted_s": row.predicted_s,
            "measured_s": row.time_s,
            "error": row.error,
            **({} if mixed else row.readings()),
            "rate_flops_per_s": (row.time_s and row.cost.flops / row.time_s) or None,
            "bandwidth_bytes_per_s": row.time_s and moved_bytes and moved_bytes / row.time_s,
            "moved_bytes": moved_bytes,
            "launches": row.launches,
            "predicted_memory_bytes": row.predicted_memory_bytes,
            "peak_memory_bytes": row.peak_memory_bytes,
            "timing": measured and measured.timing,
            "L2": measured and measured.cache,
            "throttled_by": (measured and ", ".join(measured.throttle or ())) or None,
            "contended": row.contended or None,
            "reason": row.reason,
        }

    return frame([record(row) for row in rows])


def show(table: pd.DataFrame, columns: Mapping[str, Any] | None = None) -> None:
    formats = {
        name: st.column_config.NumberColumn(format="%.1f" if name.endswith("(%)") else "localized")
        for name in table.columns
        if name.endswith(")") or name.startswith(("bytes", "longest", "largest"))
    }
    tiny = st.column_config.NumberColumn(format="%.1e")
    formats |= {name: tiny for name in table.columns if name.endswith("deviation")}
    st.dataframe(
        table,
        height="content" if len(table) <= _UNSCROLLED_ROWS else "auto",
        hide_index=True,
        column_config=formats | dict(columns or {}),
        placeholder="–",
    )
