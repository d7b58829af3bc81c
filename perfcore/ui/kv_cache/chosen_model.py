"""The KV cache page for a chosen model: its cache by context and batch, against the card."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.report import DTYPE, serving_memory
from perfcore.llm.inference.memory import Memory
from perfcore.llm.model_memory import Cache
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, Axis, Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan

_BATCH = Param("batch", "Batch", 1, "Sequences held at once", 2**20)
_DTYPE = Param(
    "cache_dtype", "Cache type", DTYPE, "Of keys and values", choices=("fp8", "bf16", "fp32")
)
_UNCAPPED = "if windows kept all"
_COLOURS = {"KV cache": BLUE, _UNCAPPED: ORANGE, "recurrent state": GREEN}

Record = dict[str, Any]


def _record(memory: Memory, context: int, batch: int) -> Record:
    held, cache, dtype = memory.footprint(batch, context), memory.cache, memory.cache_dtype
    return {
        "context": context,
        "batch": batch,
        "kv_cache_bytes": held.cache_bytes,
        "uncapped_bytes": cache.kv_bytes(context, batch, dtype, capped=False),
        "state_bytes": held.state_bytes or None,
        "weight_bytes": held.weight_bytes,
        "room_for_the_cache_bytes": memory.cache_room_bytes(batch, context),
        "peak_memory_bytes": held.total_bytes,
        "card_bytes": memory.capacity_bytes,
    }


def _chart(memory: Memory, record: Record, axis: str, values: Iterable[int], full_at: int) -> Chart:
    cache, dtype = memory.cache, memory.cache_dtype
    windowed = any(layer.window for layer in cache.layers)

    def sizes(value: int) -> dict[str, int]:
        context, batch = (value if name == axis else record[name] for name in ("context", "batch"))
        kept, whole = (cache.kv_bytes(context, batch, dtype, capped=c) for c in (True, False))
        each = zip(_COLOURS, (kept, whole * windowed, cache.state_bytes * batch), strict=True)
        return {name: size for name, size in each if size}

    marks = [plots.selected(record[axis])]
    along = {x: sizes(x) for x in sorted({*values, record[axis], full_at or record[axis]})}
    for name in sizes(1):
        points = ((x, float(each[name])) for x, each in along.items())
        marks += plots.line(name, points, "dotted" if name == _UNCAPPED else "line")
    if room_bytes := record["room_for_the_cache_bytes"]:
        marks.append(plots.level(room_bytes, f"{units.size(room_bytes)} of room"))
    other = "batch" if axis == "context" else "context"
    key = f"At {other} {record[other]:,}."
    if full_at:
        tip = f"The card is full at {axis} {full_at:,}"
        marks.append(plots.cross(full_at, next(iter(sizes(full_at).values())), tip))
        key += f" ×: {'together they fill' if cache.state_bytes else 'it fills'} the room."
    axes = Axis(axis.capitalize(), log=True, base=2), Axis("Memory", log=True, unit="B")
    colours = {name: _COLOURS[name] for name in sizes(1)}
    return plots.curves(f"Cache against {axis}", key, axes, colours, marks, height=380)


def _headline(record: Record) -> Iterator[Metric]:
    capped = record["uncapped_bytes"] > record["kv_cache_bytes"]
    line = "windows capped; {uncapped_bytes} if not" if capped else "{per_token_bytes} a token"
    yield Metric("**KV cache**", "{kv_cache_bytes}", ["{kv_cache_bytes:,} B", line])
    if record["state_bytes"]:
        yield Metric(
            "**Recurrent state**", "{state_bytes}", ["{state_bytes:,} B", "at any context"]
        )


def _finding(record: Record) -> Finding:
    if record["weight_bytes"] > record["card_bytes"]:
        cause = "weights do not fit"
        detail = "**The weights take {weight_bytes}, more than the card's {card_bytes}.**"
    else:
        cause = "fits" if record["peak_memory_bytes"] <= record["card_bytes"] else "does not fit"
        detail = (
            f"**This batch {cause}**: its peak memory is {{peak_memory_bytes}} on a card of "
            "{card_bytes}. The weights take {weight_bytes}, and with the runtime and "
            "activations they leave {room_for_the_cache_bytes} of room."
        )
    return Finding("This batch", cause, detail=detail, figures=record)


def _formulas(memory: Memory, record: Record) -> list[str]:
    context, batch = record["context"], record["batch"]
    terms = [
        f"{count} layers · {layer.elements_per_token:,} values · "
        + (f"min({context:,}, {layer.window:,})" if layer.window else f"{context:,}")
        + " tokens"
        for layer, count in Counter(memory.cache.layers).items()
    ]
    held = memory.footprint(batch, context)
    return [
        f"a token = {memory.cache.kv_bytes(1, 1, memory.cache_dtype):,} B over all layers",
        "values = 2 · KV heads · head size, or a latent vector and one rotary key",
        f"cache = batch {batch:,} · {DTYPE_BYTES[memory.cache_dtype]} B · "
        f"({' + '.join(terms) or 0}) = {held.cache_bytes:,} B",
        f"peak memory = weights + cache + state + {units.size(held.activation_bytes)} of "
        f"activations + {units.size(held.runtime_bytes)} of runtime"
        f" = {units.size(held.total_bytes)}",
    ]


def show(plan: Plan) -> None:
    assert plan.loaded is not None, "pick a model first"
    loaded, controls, page = plan.loaded, plan.controls, plan.page
    limit, last = plan.context_limit(MAX_CONTEXT), plan.context_limit(2**20)
    stops = doublings(min(16, limit), last)
    length = Param("context", "Context", min(8192, limit), "Tokens in each sequence", MAX_CONTEXT)
    context, batch = controls.number(length, stops), controls.number(_BATCH, doublings(1, 1024))
    dtype = controls.choice(_DTYPE)
    plan.ready(context=context)
    if loaded.cache is None or not loaded.cache.total_bytes(1):
        st.info("No cache size is known for this model, so there is nothing to draw.")
        return
    memory = serving_memory(loaded, plan.card.device.memory_bytes, dtype)
    room = plan.room(memory, batch, context)
    record, (largest, longest) = _record(memory, context, batch) | room, room.values()
    layers = Counter(loaded.cache.layers)
    contexts = {*stops, last, *(one.window for one in layers if one.window and one.window < limit)}
    batches = doublings(1, 2 * max(largest, batch, 32))
    per_token = {"per_token_bytes": loaded.cache.kv_bytes(1, 1, dtype)}
    plan.headline(
        record | per_token, *_headline(record), *plan.room_metrics(memory, batch, context)
    )
    page.chart(_chart(memory, record, "context", contexts, longest if longest < limit else 0))
    page.takeaway(_finding(record).text)
    page.section(
        "Cache against batch", lambda: page.chart(_chart(memory, record, "batch", batches, largest))
    )
    plan.table("Memory of one card", [record])
    if layers:
        records = [
            {
                "layers": count,
                "keeps": f"the last {layer.window:,} tokens" if layer.window else "every token",
                "values_per_token": layer.elements_per_token,
                "cache_bytes": count * Cache((layer,)).kv_bytes(context, batch, dtype),
            }
            for layer, count in layers.items()
        ]
        plan.table("Layers with a cache", records)
    page.formulas(_formulas(memory, record))
