"""Zeros and random data under both loads, with what NVML read."""

from collections.abc import Mapping, Sequence

import streamlit as st

from perfcore.analysis.rows import Row
from perfcore.experiments.power import METERED
from perfcore.ui.charts.bars import bar_chart
from perfcore.ui.frame.view import View


def show(view: View, also: Sequence[Row], colours: Mapping[str, str]) -> None:
    timed = sorted((row for row in (*view.focus, *also) if row.prediction), key=lambda r: r.load)
    rows = {f"{row.variant}, {row.load}": row for row in timed}
    if not rows:
        return
    view.chart(bar_chart(list(rows.values()), list(rows), colours))
    if not any(row.time_s for row in rows.values()):
        st.caption("Clock, power and energy are read from NVML while the card is measured.")
        return
    records = [
        {"case": name, "rate_flops_per_s": row.time_s and row.cost.flops / row.time_s}
        | {reading.name: reading.measured(row) for reading in METERED}
        | {"throttled_by": ", ".join(row.measurement.throttle or ()) or None}
        for name, row in rows.items()
        if row.measurement
    ]
    view.table("Clock, power and energy", records)
    st.caption(
        "NVML's sensors lag by 100 ms and more, so they are read under sustained load only. "
        "Energy is the whole card's, for one call. What the card does not report is left out."
    )
