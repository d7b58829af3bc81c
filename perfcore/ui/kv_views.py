"""The KV cache page's own views: cache size against the card, and the decoded tokens."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import altair as alt
import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.experiments.kv_cache import cache_bytes, model_bytes, most_that_fits
from perfcore.experiments.sweeps import Sweep, doublings
from perfcore.results.types import Params
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import GREY, RED, Axis, Chart, Spec, marks
from perfcore.ui.frame.view import View


@cache
def _spec(x_axis: Axis, schemes: tuple[str, ...]) -> Spec:
    x, y = x_axis.encode(alt.X, "x"), Axis("KV cache", log=True, unit="B").encode(alt.Y, "y")
    colour = charts.colour_by("scheme", schemes, [RED, "#c9a227", "#17a2b8"][: len(schemes)])
    return charts.to_spec(
        [
            marks("selected").mark_rule(color=GREY, strokeWidth=7, opacity=0.25).encode(x),
            marks("size").mark_line().encode(x, y, colour),
            marks("limit").mark_rule(color=GREY).encode(y),
            marks("limit")
            .mark_text(color=GREY, align="left", dx=4, dy=-7)
            .encode(y, x=alt.value(0), text="label:N"),
            marks("full").mark_text(text="×", fontSize=20).encode(x, y, colour, tooltip="label:N"),
        ],
        height=390,
    )


def cache_chart(view: View, sweep: Sweep, x_axis: Axis, schemes: Mapping[str, Params]) -> Chart:
    axis, memory_bytes = sweep.names[0], view.source.device.capacity_bytes
    full = {
        name: most_that_fits(params, axis, view.source.device) for name, params in schemes.items()
    }
    free_bytes = memory_bytes - model_bytes(sweep.focus)
    records: list[dict[str, Any]] = [{"kind": "selected", "x": sweep.position(sweep.focus)}]
    if free_bytes > 0:
        label = f"{units.size(free_bytes)} free beside the weights"
        records.append({"kind": "limit", "y": free_bytes, "label": label})
    for name, params in schemes.items():
        for value in doublings(sweep.span[0], 2 * max(*full.values(), sweep.span[1])):
            size_bytes = cache_bytes(params, **{axis: value})
            records.append({"kind": "size", "scheme": name, "x": value, "y": size_bytes})
        if full[name]:
            label = f"{name} fills the memory at {axis} {full[name]:,}"
            records.append(
                {"kind": "full", "scheme": name, "x": full[name], "y": free_bytes, "label": label}
            )
    origin = f"Computed for {view.source.device.name}"
    spec = _spec(Axis(x_axis.title, log=True, unit=""), tuple(schemes))
    return Chart("Cache size", "×: the memory is full.", spec, pd.DataFrame(records), origin)


def show_schemes(view: View, schemes: Mapping[str, Params]) -> None:
    records = []
    for name, params in schemes.items():
        row = next((r for r in view.rows if r.case[:2] == (params, "cached")), None)
        records.append(
            {
                "scheme": name,
                "kv_heads": params["kv_heads"],
                "bytes_per_token": cache_bytes(params, context=1, batch=1),
                "cache_bytes": cache_bytes(params),
                "longest_context": most_that_fits(params, "context", view.source.device),
                "largest_batch": most_that_fits(params, "batch", view.source.device),
                "predicted_s": row and row.predicted_s,
                "measured_s": row and row.time_s,
            }
        )
    view.table("Sharing keys and values", records)


def show_tokens(view: View) -> None:
    details = next((r.measurement.details for r in view.swept if r.measurement and r.time_s), None)
    if not details:
        return
    cached, uncached = details["tokens_cached"], details["tokens_uncached"]
    same = sum(a == b for a, b in zip(cached, uncached, strict=True))
    st.markdown(
        f"Greedy decoding in fp32 with this decoder's random weights gave **the same token at "
        f"{same} of {len(cached)} steps** with and without the cache."
    )
    lines = {"with cache": cached, "without": uncached}
    st.text("\n".join(f"{k:11}" + "".join(f"{t:5}" for t in v) for k, v in lines.items()))
