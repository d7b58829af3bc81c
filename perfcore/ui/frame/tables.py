"""Tables on screen, in units for reading, and their exports: the same rows, order and columns."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.analysis.rows import Row, with_same_params
from perfcore.plugins.outline import knows_bytes, knows_flops
from perfcore.results.export import Provenance, Records
from perfcore.ui.frame import downloads

# A column's suffix gives its unit. The first match wins.
_DISPLAY_UNITS = {
    "_flops_per_s": ("TFLOP/s", 1e-12),
    "_bytes_per_s": ("GB/s", 1e-9),
    "_flops_per_byte": ("FLOP/byte", 1),
    "_flops": ("GFLOP", 1e-9),
    "share": ("%", 100),
    "error": ("%", 100),
    "_hz": ("GHz", 1e-9),
    "_w": ("W", 1),
    "_j": ("J", 1),
    "_ratio": ("×", 1),
}
_UNSCROLLED_ROWS = 14
_MOST_ROWS = 2000
_SCALES = {"MB": 1e-6, "GB": 1e-9, "µs": 1e6, "ms": 1e3}


class _Column(NamedTuple):
    field: str
    heading: str
    scale: float | None  # from the base unit, where it has one

    def shown(self, record: Mapping[str, Any]) -> Any:
        value = record.get(self.field)
        if self.scale is None or not isinstance(value, int | float):
            return value
        scaled = value * self.scale
        return round(scaled, 1) if abs(scaled) >= 1e4 else float(f"{scaled:.5g}")


def _columns(records: Records, time_unit: str, size_unit: str) -> list[_Column]:
    """Those that hold nothing are left out."""
    shown_as = _DISPLAY_UNITS | {
        "_bytes": (size_unit, _SCALES[size_unit]),
        "_per_s": ("", 1),
        "_s": (time_unit, _SCALES[time_unit]),
    }
    columns = []
    for name in dict.fromkeys(name for record in records for name in record):
        if any(record.get(name) is not None for record in records):
            suffix = next((suffix for suffix in shown_as if name.endswith(suffix)), "")
            unit, scale = shown_as.get(suffix, ("", None))
            if suffix == "_per_s":
                heading = f"{units.title(name.removesuffix(suffix))}/s"
            else:
                heading = units.title(name.removesuffix(suffix) if suffix[:1] == "_" else name)
            columns.append(_Column(name, f"{heading} ({unit})" if unit else heading, scale))
    return columns


def result_records(rows: Sequence[Row]) -> list[dict[str, Any]]:
    rows = with_same_params(rows)
    mixed = len({row.experiment.name for row in rows}) > 1
    first = rows[0].case.params if rows else {}
    varying = [] if mixed else [n for n in first if any(r.case.params[n] != first[n] for r in rows)]
    loads = {row.load for row in rows}

    def per_s(amount: float | None, time_s: float | None) -> float | None:
        return amount / time_s if amount and time_s else None

    def record(row: Row) -> dict[str, Any]:
        params, measured, prediction = row.case.params, row.measurement, row.prediction
        settings = {name: params[name] for name in varying}
        flops = row.cost.flops if knows_flops(row) else None
        has_bytes = knows_bytes(row)
        moved_bytes = row.cost.traffic_bytes if has_bytes and row.experiment.on_roofline else None
        if len(loads) > 1:
            settings["load"] = row.load
        if mixed:
            words = " ".join(f"{name}={value}" for name, value in params.items())
            settings = {"experiment": row.experiment.name, "settings": words}
        return settings | {
            "variant": row.variant,
            "source": row.source,
            "status": row.status if measured or row.status != "ok" else "predicted",
            "roofline_s": row.roofline_s,
            "predicted_s": row.predicted_s,
            "measured_s": row.time_s,
            "prediction_error": row.error,
            **({} if mixed else row.readings()),
            "rate_flops_per_s": per_s(flops, row.time_s),
            "bandwidth_bytes_per_s": per_s(moved_bytes, row.time_s),
            "predicted_rate_flops_per_s": per_s(flops, row.predicted_s),
            "predicted_bandwidth_bytes_per_s": per_s(moved_bytes, row.predicted_s),
            "predicted_low_s": prediction and prediction.low_s,
            "predicted_high_s": prediction and prediction.high_s,
            "moved_bytes": moved_bytes,
            "intensity_flops_per_byte": per_s(flops, moved_bytes),
            "launches": row.launches,
            "predicted_memory_bytes": row.predicted_memory_bytes if has_bytes else None,
            "predicted_with_inputs_bytes": row.cost.footprint_bytes if has_bytes else None,
            "peak_memory_bytes": row.peak_memory_bytes,
            "timing": measured and measured.timing,
            "L2": measured and measured.cache,
            "throttled_by": (measured and ", ".join(measured.throttle or ())) or None,
            "contended": row.contended or None,
            "reason": row.reason,
        }

    return [record(row) for row in rows]


def _sort_by_selection(key: str) -> None:
    """A click on a heading sorts up, a second one down, and a third restores the order."""
    state = st.session_state
    for heading in state[key]["selection"]["columns"]:
        steps = {(heading, False): (heading, True), (heading, True): None}
        state[f"{key}.sort"] = steps.get(state.get(f"{key}.sort"), (heading, False))  # type: ignore[arg-type]
    state[key] = {"selection": {"columns": []}}


def _sorted(records: Records, field: str, descending: bool) -> Records:
    """Empty cells come last either way."""

    def is_empty(record: Mapping[str, Any]) -> bool:
        value = record.get(field)
        return value is None or (isinstance(value, float) and math.isnan(value))

    def order(record: Mapping[str, Any]) -> tuple[float, str]:
        value = record[field]
        return (value, "") if isinstance(value, int | float) else (math.inf, str(value).casefold())

    filled = sorted((r for r in records if not is_empty(r)), key=order, reverse=descending)
    return [*filled, *filter(is_empty, records)]


def _format(heading: str) -> Any:
    if heading.endswith("deviation"):
        return st.column_config.NumberColumn(format="%.1e")
    if heading.endswith((")", "/s")) or heading.startswith(("bytes", "longest", "largest")):
        return st.column_config.NumberColumn(format="%.1f" if "(%)" in heading else "localized")
    return st.column_config.Column()


def show(
    title: str,
    records: Records,
    provenance: Callable[[], Provenance],
    formats: Mapping[str, Any] | None = None,
    *,
    time_unit: str = "µs",
    size_unit: str | None = None,
    hidden: Collection[str] = (),
    complete: Mapping[str, Callable[[], Records]] | None = None,
    titled: bool = True,
) -> None:
    """`formats` are `st.column_config`s by heading. `complete` names further downloads.

    The server sorts, because the browser tells nobody how it has sorted a table.
    """
    if size_unit is None:
        sizes_bytes = (v or 0 for r in records for name, v in r.items() if name.endswith("_bytes"))
        size_unit = "GB" if max(sizes_bytes, default=0) > 1e10 else "MB"
    columns = [c for c in _columns(records, time_unit, size_unit) if c.field not in hidden]
    config = {c.heading: (formats or {}).get(c.heading) or _format(c.heading) for c in columns}
    key, rows = f"table {title}", records
    heading, descending = st.session_state.get(f"{key}.sort") or ("", False)
    if field := next((c.field for c in columns if c.heading == heading), None):
        rows = _sorted(rows, field, descending)
        own = config[heading] if isinstance(config[heading], dict) else {"label": config[heading]}
        config[heading] = own | {"label": f"{'↓' if descending else '↑'} {own['label'] or heading}"}
    rows = rows[:_MOST_ROWS]
    if complete is None and (hidden or len(rows) < len(records)):
        complete = {"All rows and columns": lambda: records}
    shown = [{c.heading: c.shown(row) for c in columns} for row in rows]
    with st.container(horizontal=True, vertical_alignment="center"):
        # Export sits on the left, as the table's own toolbar appears over its top right.
        if titled:
            st.subheader(title, anchor=False, width="content")
        downloads.table_menu(
            title,
            lambda: [{c.field: row.get(c.field) for c in columns} for row in rows],
            provenance,
            lambda: shown,
            complete or {},
        )
    st.dataframe(
        pd.DataFrame(shown),
        height="content" if len(rows) <= _UNSCROLLED_ROWS else "auto",
        hide_index=True,
        column_config=config,
        placeholder="–",
        key=key,
        on_select=partial(_sort_by_selection, key),
        selection_mode="single-column",
        alt=title,
    )
    if len(rows) < len(records):
        st.caption(f"The first {len(rows):,} of {len(records):,} rows. Export also offers all.")
