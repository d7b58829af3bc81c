"""The MLP with one size scaled at a time: what its FLOPs suggest, and what happens."""

import streamlit as st

from perfcore.experiments.overhead import SCALE, SCALED
from perfcore.ui.experiment_view import also_rows
from perfcore.ui.frame.view import View


def show(view: View) -> None:
    records, focus = [], {row.variant: row for row in view.focus}
    for row in also_rows(view):
        if (base := focus.get(row.variant)) and row.predicted_s and base.predicted_s:
            name = next(n for n in SCALED if row.case.params[n] != base.case.params[n])
            timed_ratio = row.time_s and base.time_s and row.time_s / base.time_s
            records.append(
                {
                    "variant": row.variant,
                    "scaled": f"{name} to {row.case.params[name]:,}",
                    "expected_from_FLOPs_ratio": row.cost.flops / base.cost.flops,
                    "predicted_ratio": row.predicted_s / base.predicted_s,
                    f"{view.measured}_ratio": timed_ratio,
                }
            )
    if records:
        records.sort(key=lambda record: str(record["variant"]))
        view.table(f"Time with one size {SCALE}× as large", records, titled=False)
        st.caption(
            "Steps and layers add launches, so time follows them. Batch and width only fill each "
            "kernel, which costs nothing until a kernel outlasts its launch."
        )
