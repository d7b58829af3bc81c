"""A step's charts: its time by operator, its peak memory by batch, and its memory as it runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from perfcore import units
from perfcore.experiments.sweeps import doublings
from perfcore.llm.training import ranking
from perfcore.llm.training.findings import place
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.memory import Memory, Moment
from perfcore.llm.training.timing import ELEMENTWISE, GEMMS
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GOLD, GREEN, ORANGE, PURPLE, Axis, Chart

PARTS = {
    "weights": BLUE,
    "gradients": "#e377c2",
    "optimizer": PURPLE,
    "weight copies": GOLD,
    "activations": ORANGE,
    "logits": GREEN,
}
_KINDS = {GEMMS: ORANGE, ELEMENTWISE: BLUE, "optimizer": PURPLE}
_METHODS = dict(zip(ranking.METHODS, (ORANGE, BLUE, GREEN, PURPLE), strict=True))
_SHORT = {"16-bit precision": "16-bit", "torch.compile": "compiled", "a fused loss": "fused loss"}
_SHORT |= {
    "checkpointing": "checkpointed",
    "8-bit AdamW": "8-bit Adam",
    ranking.METHODS[-1]: "Stored",
}
_MOST_BARS, _BARS_A_METHOD = 8, 4
_MOST_MOMENTS = 400


def time_chart(forecast: Forecast) -> Chart:
    step, marks = forecast.step, []
    for operator, total_s in step.operators_s.items():
        start_s = 0.0
        own = [(group, one) for group, one in step.times.items() if group.operator == operator]
        for group, one in sorted(own, key=lambda item: list(_KINDS).index(item[0].kind)):
            tip = f"{group.phase}: {units.duration(one.time_s)}"
            marks.append(plots.span(group.kind, operator, start_s, start_s + one.time_s, tip))
            start_s += one.time_s
        marks.append(plots.label(total_s, operator, units.percent(total_s / step.kernels_s)))
    shares = (f"{kind} {units.percent(s / step.kernels_s)}" for kind, s in step.kinds_s.items())
    key = f"Kernels only: {', '.join(shares)}."
    return plots.bars("Time by operator", key, Axis("", unit="s"), _KINDS, marks, 20)


def _column(memory: Memory, x: float, at: str, kind: str, **look: Any) -> list[plots.Mark]:
    parts = dict(zip(PARTS, map(float, memory), strict=True))
    total = units.size(memory.total_bytes)
    tips = {name: f"{name}: {units.size(size)} of {total}, {at}" for name, size in parts.items()}
    return plots.column(x, parts, tips, kind, **look)


def _memory_chart(
    forecast: Forecast, title: str, key: str, x: Axis, marks: list[plots.Mark]
) -> Chart:
    key += f" Red: the card's usable {units.size(forecast.capacity_bytes)}."
    axes = x, Axis("Memory on one GPU", unit="B")
    return plots.curves(
        title, key, axes, PARTS, [*marks, plots.capacity(forecast.capacity_bytes)], 350
    )


def memory_chart(forecast: Forecast) -> Chart:
    """Up to the first batch that does not fit."""
    chosen, largest, marks = forecast.setup.batch, forecast.largest_batch, []
    powers = doublings(1, max(2 * largest, chosen, 4))[-_MOST_BARS:]
    for batch in sorted({*powers, chosen, max(largest, 1)}):
        memory, opacity = forecast.under(batch=batch).memory, 1 if batch == chosen else 0.5
        marks += _column(memory, batch, f"at batch {batch:,}", "column", opacity=opacity)
    axis = Axis("Batch on one GPU", names=True)
    return _memory_chart(forecast, "Peak memory", "Solid: your batch.", axis, marks)


def timeline_chart(forecast: Forecast) -> Chart:
    batch, marks = forecast.setup.batch, []
    highest: dict[tuple[str, int], Moment] = {}
    layers_per_mark = 1 + 2 * len(forecast.model.layers) // _MOST_MOMENTS
    for moment in forecast.timeline.moments:
        slot = (moment.phase, moment.segment // layers_per_mark)
        highest[slot] = max(highest.get(slot, moment), moment, key=lambda m: m.total_bytes(batch))
    for index, moment in enumerate(highest.values()):
        at = f"in {place(forecast, moment)}"
        marks += _column(moment.memory(batch), index / (len(highest) - 1), at, "area")
    axis = Axis("Forward, then backward", ticks={0: "start", 0.5: "loss", 1: "end"})
    key = "The most held within each layer."
    return _memory_chart(forecast, "Memory through the step", key, axis, marks)


def ranking_chart(forecasts: Sequence[Forecast]) -> Chart:
    """The fastest few of each method that fit, in the order given."""
    marks, counts = [], Counter[str]()
    for each in (each for each in forecasts if each.fits):
        counts[name := ranking.method(each.setup)] += 1
        if counts[name] > _BARS_A_METHOD:
            continue
        parts = [name.removesuffix(" fine-tuning"), *ranking.options(each.setup)]
        row = ", ".join(_SHORT.get(part, part) for part in parts)
        row += "\N{ZERO WIDTH SPACE}" * counts[name]  # rows of one name would merge
        about = f"batch {each.setup.batch:,}, {units.size(each.memory.total_bytes)}"
        rate = each.ranked_tokens_per_s
        tip = f"{units.number(rate)} tokens/s at {about}"
        marks += [plots.span(name, row, 0, rate, tip), plots.label(rate, row, about)]
    key = f"The fastest {_BARS_A_METHOD} of each method that fit."
    colours = {name: colour for name, colour in _METHODS.items() if name in counts}
    return plots.bars("Throughput", key, Axis("Tokens/s"), colours, marks, 22)
