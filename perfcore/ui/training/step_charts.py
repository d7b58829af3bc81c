"""A step's charts: its peak memory by batch, its time by operator, and its memory as it runs."""

from functools import cache
from typing import Any

import altair as alt
import pandas as pd

from perfcore import units
from perfcore.experiments.sweeps import doublings
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.memory import Memory, Moment
from perfcore.ui.charts import style as charts
from perfcore.ui.charts.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    Axis,
    Chart,
    Spec,
    marks,
)

PARTS = ("weights", "gradients", "optimizer", "autocast copies", "activations", "logits")
_PART_COLOURS = (BLUE, "#e377c2", PURPLE, "#c9a227", ORANGE, GREEN)
_PHASES = {"forward": BLUE, "recompute": ORANGE, "backward": GREEN, "update": PURPLE}
_HEIGHT = 370
_MOST_BARS = 8
_MOST_MOMENTS = 400


def place(forecast: Forecast, moment: Moment) -> str:
    """Such as "the backward pass of layer 3"."""
    ends = {0: "the embedding", len(forecast.model.layers) + 1: "the loss"}
    return f"the {moment.phase} pass of {ends.get(moment.segment, f'layer {moment.segment}')}"


def _stack(memory: Memory, x: float, at: str) -> list[dict[str, Any]]:
    label = f"{at}: {units.size(memory.total_bytes)}"
    return [
        {"kind": "part", "x": x, "y": float(size_bytes), "part": part, "order": order}
        | {"size": units.size(size_bytes), "total": label}
        for order, (part, size_bytes) in enumerate(zip(PARTS, memory, strict=True))
    ]


def _capacity(forecast: Forecast) -> dict[str, Any]:
    return {"kind": "limit", "y": forecast.capacity_bytes}


def _capacity_key(forecast: Forecast) -> str:
    return f"Red: the card's usable {units.size(forecast.capacity_bytes)}."


@cache
def _memory_spec(by_batch: bool) -> Spec:
    y = Axis("Memory on one GPU", unit="B").encode(alt.Y, "y")
    legend = alt.Legend(orient="bottom", columns=3 if by_batch else 6, offset=6, symbolOpacity=1)
    parts = marks("part").encode(
        y,
        charts.colour_by("part", PARTS, _PART_COLOURS).legend(legend),
        alt.Order("order:Q"),
        tooltip=["part:N", "size:N", "total:N"],
    )
    if by_batch:
        x = alt.X("x:O", title="Batch on one GPU", axis=alt.Axis(labelAngle=0))
        faded = alt.Opacity("opacity:Q", scale=None, legend=None)
        layers = [parts.mark_bar().encode(x, faded)]
    else:
        ends = "datum.value == 0 ? 'start' : datum.value == 0.5 ? 'loss' : 'end'"
        axis = alt.Axis(values=[0, 0.5, 1], labelExpr=ends)
        x = alt.X("x:Q", title="Forward through the layers, then backward", axis=axis)
        layers = [parts.mark_area(interpolate="step").encode(x)]
    limit = marks("limit").mark_rule(color=RED, strokeWidth=2).encode(y)
    return charts.to_spec([*layers, limit], _HEIGHT)


def memory_chart(forecast: Forecast) -> Chart:
    """Up to the first batch that does not fit."""
    chosen, largest = forecast.setup.batch, forecast.largest_batch
    powers = doublings(1, max(2 * largest, chosen, 4))[-_MOST_BARS:]
    records = [_capacity(forecast)]
    for batch in sorted({*powers, chosen, max(largest, 1)}):
        stack = _stack(forecast.timeline.peak(batch).memory(batch), batch, f"batch {batch:,}")
        records += [part | {"opacity": 1 if batch == chosen else 0.5} for part in stack]
    key = f"Solid: your batch. {_capacity_key(forecast)}"
    return Chart("Peak memory", key, _memory_spec(True), pd.DataFrame(records))


def timeline_chart(forecast: Forecast) -> Chart:
    batch = forecast.setup.batch
    highest: dict[tuple[str, int], Moment] = {}
    layers_per_mark = 1 + 2 * len(forecast.model.layers) // _MOST_MOMENTS
    for moment in forecast.timeline.moments:
        slot = (moment.phase, moment.segment // layers_per_mark)
        highest[slot] = max(highest.get(slot, moment), moment, key=lambda m: m.total_bytes(batch))
    records = [_capacity(forecast)]
    for index, moment in enumerate(highest.values()):
        records += _stack(moment.memory(batch), index / (len(highest) - 1), place(forecast, moment))
    key = f"The most held within each layer. {_capacity_key(forecast)}"
    return Chart("Memory through the step", key, _memory_spec(False), pd.DataFrame(records))


@cache
def _time_spec(phases: tuple[str, ...]) -> Spec:
    bars = alt.Chart().encode(
        Axis("Time in one step", unit="s").encode(alt.X, "time_s"),
        alt.Y("operator:N", title=None, sort=None, axis=alt.Axis(labelLimit=160)),
        charts.colour_by("phase", phases, [_PHASES[phase] for phase in phases]),
        alt.Order("order:Q"),
        tooltip=["operator:N", "phase:N", "time:N", "limit:N"],
    )
    total = alt.Chart().mark_text(color=GREY, align="left", dx=4)
    labels = total.encode(alt.X("total_s:Q"), alt.Y("operator:N", sort=None), text="share:N")
    room = alt.Chart().transform_calculate(end="1.1 * datum.total_s").mark_rule(opacity=0)
    layers = [bars.mark_bar(), labels.transform_filter("datum.share"), room.encode(x="end:Q")]
    return charts.to_spec(layers, _HEIGHT)


def time_chart(forecast: Forecast) -> Chart:
    step = forecast.step
    records = []
    for operator, total_s in step.operators_s.items():
        share = units.percent(total_s / step.kernels_s)
        for order, phase in enumerate(_PHASES):
            if prediction := step.times.get((operator, phase)):
                records.append(
                    {"operator": operator, "phase": phase, "order": order, "share": share}
                    | {"time_s": prediction.time_s, "total_s": total_s, "limit": prediction.limit}
                    | {"time": units.duration(prediction.time_s)}
                )
                share = ""
    phases = tuple(name for name in _PHASES if any(r["phase"] == name for r in records))
    key = "Kernels only, summed over all layers."
    return Chart("Time by operator", key, _time_spec(phases), pd.DataFrame(records))
