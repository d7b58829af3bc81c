"""The KV cache page for a chosen model: its cache by context and batch, against the card."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.report import DTYPE, serving_memory
from perfcore.llm.inference.memory import Memory
from perfcore.llm.model_memory import Cache
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, Axis, Chart
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan, fit_verdict

_BATCH = Param("batch", "Batch", 1, "Sequences held at once", 2**20)
_DTYPE = Param(
    "cache_dtype", "Cache type", DTYPE, "Of keys and values", choices=("fp8", "bf16", "fp32")
)
_UNCAPPED = "if windows kept all"
_COLOURS = {"KV cache": BLUE, _UNCAPPED: ORANGE, "recurrent state": GREEN}


@dataclass(frozen=True)
class _Held:
    cache: Cache
    context: int
    batch: int
    dtype: str
    free_bytes: int  # beside the weights
    limit: int  # of the context
    memory: Memory

    @property
    def largest_batch(self) -> int:
        return self.memory.largest_batch(self.context)

    @property
    def longest_context(self) -> int:
        return self.memory.largest_context(self.batch, self.limit)

    def sizes(self, context: int, batch: int) -> dict[str, int]:
        kept = self.cache.kv_bytes(context, batch, self.dtype)
        whole = self.cache.kv_bytes(context, batch, self.dtype, capped=False)
        windowed = any(layer.window for layer in self.cache.layers)
        sizes = (kept, whole * windowed, self.cache.state_bytes * batch)
        return {name: size for name, size in zip(_COLOURS, sizes, strict=True) if size}


def _chart(held: _Held, axis: str, values: Iterable[int], full_at: int) -> Chart:
    at = {"context": held.context, "batch": held.batch}
    rows = [plots.selected(at[axis])]
    for value in sorted({*values, at[axis]}):
        for name, size_bytes in held.sizes(**at | {axis: value}).items():
            tip = f"{name} at {axis} {value:,}: {units.size(size_bytes)}"
            kind = "dotted" if name == _UNCAPPED else "line"
            rows.append(plots.point(name, value, float(size_bytes), tip, kind))
    if held.free_bytes > 0:
        label = f"{units.size(held.free_bytes)} free beside the weights"
        rows.append(plots.level(held.free_bytes, label))
    if full_at:
        tip = f"The card is full at {axis} {full_at:,}"
        rows.append(plots.cross(full_at, held.free_bytes, tip))
    other = "batch" if axis == "context" else "context"
    full = "together they fill the card" if held.cache.state_bytes else "the card is full"
    key = f"At {other} {at[other]:,}." + (f" ×: {full}." if full_at else "")
    axes = Axis(axis.capitalize(), log=True, base=2), Axis("Memory", log=True, unit="B")
    colours = {name: _COLOURS[name] for name in held.sizes(1, 1)}
    return plots.curves(f"Cache against {axis}", key, axes, colours, rows, height=350)


def _cards(held: _Held) -> list[Card]:
    kv_bytes = held.cache.kv_bytes(held.context, held.batch, held.dtype)
    lines = [f"{units.size(held.cache.kv_bytes(1, 1, held.dtype))} a token"]
    whole = held.cache.kv_bytes(held.context, held.batch, held.dtype, capped=False)
    if whole > kv_bytes:
        lines = [f"windows capped; {units.size(whole)} if not"]
    cards = [Card("**KV cache**, computed", units.size(kv_bytes), [f"{kv_bytes:,} B", *lines])]
    if state_bytes := held.cache.state_bytes * held.batch:
        lines = [f"{state_bytes:,} B", "the same at any context"]
        cards.append(Card("**Recurrent state**, apart", units.size(state_bytes), lines))
    stop = "the model's own limit" if held.longest_context == held.limit else ""
    return [
        *cards,
        Card(
            "**Largest batch**, at most",
            f"{held.largest_batch:,}",
            [f"at context {held.context:,}"],
        ),
        Card(
            "**Longest context**, at most",
            f"{held.longest_context:,}",
            [f"at batch {held.batch:,}", stop],
        ),
    ]


def _verdict(held: _Held, weight_bytes: int) -> str:
    weights = f"The {DTYPE} weights take {units.size(weight_bytes)}"
    if held.free_bytes <= 0:
        return f"**{weights}, more than this card holds**, so no cache fits on one."
    needed_bytes = held.cache.total_bytes(held.context, held.batch, held.dtype)
    return (
        f"{weights} and leave {units.size(held.free_bytes)} beside the runtime and "
        f"activations. This batch {fit_verdict(needed_bytes, held.free_bytes)} that."
    )


def _layers(held: _Held) -> list[dict[str, Any]]:
    return [
        {
            "layers": count,
            "keeps": f"the last {layer.window:,} tokens" if layer.window else "every token",
            "values_per_token": layer.elements_per_token,
            "cache_bytes": count * Cache((layer,)).kv_bytes(held.context, held.batch, held.dtype),
        }
        for layer, count in Counter(held.cache.layers).items()
    ]


def _formulas(held: _Held) -> list[str]:
    terms = [
        f"{count} layers · {layer.elements_per_token:,} values · "
        + (f"min({held.context:,}, {layer.window:,})" if layer.window else f"{held.context:,}")
        + " tokens"
        for layer, count in Counter(held.cache.layers).items()
    ]
    kv_bytes = held.cache.kv_bytes(held.context, held.batch, held.dtype)
    return [
        "values = 2 · KV heads · head size, or a latent vector and one rotary key",
        f"cache = batch {held.batch:,} · {DTYPE_BYTES[held.dtype]} B · ({' + '.join(terms) or 0})"
        f" = {kv_bytes:,} B",
        f"largest batch = {max(0, held.free_bytes):,} B free / "
        f"{held.cache.total_bytes(held.context, 1, held.dtype):,} B a sequence"
        f" = {held.largest_batch:,}",
    ]


def show(plan: Plan) -> None:
    assert plan.loaded is not None, "pick a model first"
    loaded, controls = plan.loaded, plan.controls
    limit = loaded.max_context or MAX_CONTEXT
    stops = doublings(min(16, limit), loaded.max_context or 2**20)
    length = Param("context", "Context", min(8192, limit), "Tokens in each sequence", MAX_CONTEXT)
    context, batch = controls.number(length, stops), controls.number(_BATCH, doublings(1, 1024))
    dtype = controls.choice(_DTYPE)
    plan.ready()
    if loaded.cache is None or not loaded.cache.total_bytes(1):
        st.info("No cache size is known for this model, so there is nothing to draw.")
        return
    if context > limit:
        st.warning(f"The context is beyond the model's {limit:,} positions.")
    weight_bytes = loaded.parameters * DTYPE_BYTES[DTYPE]
    memory = serving_memory(loaded, plan.device.memory_bytes, dtype)
    free_bytes = memory.cache_room_bytes(batch, context)
    held = _Held(loaded.cache, context, batch, dtype, free_bytes, limit, memory)
    show_cards(_cards(held))
    longest, largest = held.longest_context, held.largest_batch
    windows = {layer.window for layer in held.cache.layers if layer.window and layer.window < limit}
    left, right = st.columns(2)
    with left:
        contexts = {*stops, *windows, loaded.max_context or stops[-1]}
        plan.chart(_chart(held, "context", contexts, longest if longest < limit else 0))
    with right:
        plan.chart(_chart(held, "batch", doublings(1, 2 * max(largest, batch, 32)), largest))
    st.markdown(_verdict(held, weight_bytes))
    plan.formulas(_formulas(held))
    if held.cache.layers:
        plan.table("Layers with a cache", _layers(held))
