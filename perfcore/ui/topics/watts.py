"""Zeros and random data under both loads, with what NVML read."""

import streamlit as st

from perfcore.analysis.rows import Row
from perfcore.experiments.power import METERED
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.experiment_view import also_rows, variant_colours_of
from perfcore.ui.frame.view import View


def _cases(view: View) -> dict[str, Row]:
    timed = (row for row in (*view.focus, *also_rows(view)) if row.prediction)
    return {f"{row.variant}, {row.load}": row for row in sorted(timed, key=lambda row: row.load)}


def show_times(view: View) -> None:
    rows = _cases(view)
    view.chart(bar_chart(list(rows.values()), list(rows), variant_colours_of(view)))


def show_readings(view: View) -> None:
    records = [
        {"case": name, "rate_flops_per_s": row.time_s and row.cost.flops / row.time_s}
        | {reading.name: reading.measured(row) for reading in METERED}
        | {"throttled_by": ", ".join(row.measurement.throttle or ()) or None}
        for name, row in _cases(view).items()
        if row.measurement
    ]
    if not records:
        st.caption("Clock, power and energy are read from NVML while the card is measured.")
        return
    view.table("Clock, power and energy", records, titled=False)
    st.caption(
        "NVML's sensors lag by 100 ms and more, so they are read under sustained load only. "
        "Energy is the whole card's, for one call. What the card does not report is left out."
    )
