"""A model's step as marks of the shared charts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from perfcore import units
from perfcore.costmodel.steps.operations import MEMORY_KINDS
from perfcore.findings import faster
from perfcore.modules.names import operator_name
from perfcore.modules.results import Advice, ModelRow, Part
from perfcore.ui.charts import plots
from perfcore.ui.charts.roofline import Roof, roofline, share_size
from perfcore.ui.charts.style import (
    BLUE,
    GOLD,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    WIDE_PALETTE,
    Axis,
    Chart,
)
from perfcore.ui.your_model.layer_groups import OUTSIDE, WHOLE, label, layer_groups, summed


class Quantity(NamedTuple):
    label: str
    field: str  # of a `Part`
    what: str  # as a sentence names it
    unit: str
    shown: Callable[[float], str]

    def of(self, part: Part) -> float:
        return float(getattr(part, self.field))


QUANTITIES = {
    "time": Quantity("Time", "predicted_s", "kernel time", "s", units.duration),
    "flops": Quantity("FLOPs", "flops", "FLOPs", "", units.work),
    "bytes": Quantity("Bytes", "traffic_bytes", "bytes moved", "B", units.size),
    "activations": Quantity(
        "Activations", "activation_bytes", "activations at the peak", "B", units.size
    ),
}
TIME = QUANTITIES["time"]
UNCHANGED = "as it is"

_PHASES = {"forward": BLUE, "backward": ORANGE, "optimizer": PURPLE}
_MEMORY = dict(zip(MEMORY_KINDS, (BLUE, PURPLE, GOLD, GREEN, ORANGE), strict=True))
_VERDICTS = {UNCHANGED: GREY, "faster": GREEN, "no gain": GOLD, "slower": RED}
_VERDICTS |= {"saves memory": BLUE, "does not fit": PURPLE}
_MEASURED = "measured"
_MOST_BARS = 11
_LONGEST_LABEL = 52
_MOST_MOMENTS = 250
_LEAST_SHARE = 0.002  # of the kernel time; smaller points would only stretch the roofline's axes
_NEAR_CAPACITY = 0.33  # below this share of the card, its capacity would flatten the chart


def _heaviest(parts: Sequence[Part], quantity: Quantity) -> list[Part]:
    """In their order, with the lightest gathered in a last one."""
    parts = [part for part in parts if quantity.of(part) or (quantity is TIME and part.time_s)]
    if len(parts) <= _MOST_BARS:
        return parts

    def weight(index: int) -> float:
        measured_s = parts[index].time_s if quantity is TIME else None
        return max(quantity.of(parts[index]), measured_s or 0)

    ranked = sorted(range(len(parts)), key=weight, reverse=True)
    rest = [parts[index] for index in ranked[_MOST_BARS - 1 :]]
    kept = [parts[index] for index in sorted(ranked[: _MOST_BARS - 1])]
    return [*kept, summed(f"{len(rest)} others", "", rest)]


def _short(text: str) -> str:
    """The end of a path says more than its start."""
    return units.clipped(text[::-1], _LONGEST_LABEL)[::-1]


def _tip(part: Part, name: str) -> dict[str, str]:
    tip = {"name": name} | {q.what: q.shown(q.of(part)) for q in QUANTITIES.values()}
    return tip | ({_MEASURED: units.duration(part.time_s)} if part.time_s else {})


def _part_bars(
    what: str,
    named: Sequence[tuple[str, Part]],
    quantity: Quantity,
    optimizer_s: Mapping[str, float],
) -> Chart:
    total, marks, rows = sum(quantity.of(part) for _, part in named), [], set()
    is_measured = quantity is TIME and any(part.time_s for _, part in named)
    look = {"opacity": 0.45} if is_measured else {}
    for name, part in named:
        row, tip, end = _short(name), _tip(part, name), 0.0
        while row in rows:
            row += "\N{ZERO WIDTH SPACE}"
        rows.add(row)
        sizes = [quantity.of(part)]
        if quantity is TIME:
            later_s = [part.predicted_backward_s, optimizer_s.get(part.name, 0.0)]
            sizes = [part.predicted_s - sum(later_s), *later_s]
        for phase, size in zip(_PHASES, sizes, strict=False):
            if size > 1e-9 * total:
                marks.append(plots.span(phase, row, end, end + size, tip, **look))
                end += size
        text = f"{quantity.shown(end)}, {units.percent(end / (total or 1))}"
        if is_measured and part.time_s:
            marks.append(plots.point(_MEASURED, part.time_s, row, tip, "measured", size=90))
            end, text = max(end, part.time_s), f"{units.duration(part.time_s)} measured"
        marks.append(plots.label(end, row, text))
    has_phases = len({mark["series"] for mark in marks} & {*_PHASES}) > 1
    key = "Bars: predicted. Points: the profile." if is_measured else ""
    key += " A * sums numbered layers of one class." * any("*" in name for name, _ in named)
    title = f"{quantity.what[0].upper()}{quantity.what[1:]}, by {what}"
    axis, colours = Axis("", unit=quantity.unit), _PHASES | {_MEASURED: GREEN}
    return plots.bars(title, key.strip(), axis, colours, marks, 19, legend=has_phases)


def _optimizer_s(row: ModelRow) -> dict[str, float]:
    times_s: dict[str, float] = defaultdict(float)
    for each in row.operations:
        if each.operation.phase == "optimizer":
            times_s[operator_name(each.operation.name)] += each.kernel_time_s
    return dict(times_s)


def layer_chart(row: ModelRow, quantity: Quantity = TIME) -> Chart:
    groups = _heaviest(layer_groups(row.layers, quantity.field), quantity)
    optimizer_s = dict.fromkeys((OUTSIDE, WHOLE), sum(_optimizer_s(row).values()))
    return _part_bars("layer", [(label(each), each) for each in groups], quantity, optimizer_s)


def operator_chart(row: ModelRow, quantity: Quantity = TIME) -> Chart:
    ranked = row.operators if quantity is TIME else sorted(row.operators, key=quantity.of)[::-1]
    named = [(each.name, each) for each in _heaviest(ranked, quantity)]
    return _part_bars("operator", named, quantity, _optimizer_s(row))


def roof(row: ModelRow) -> Roof:
    """The datasheet's for the step's data type, or else what the device attains."""
    top = row.card.sheet or row.card.ceilings
    assert top, "a step is priced only on a card with ceilings"
    used = {k.unit for each in row.operations for k in each.kernels if k.flops}
    dtypes = [row.setup.compute_dtype, *sorted(used)]
    peaks = {d: top.peak_flops_per_s[d] for d in dtypes if d in top.peak_flops_per_s}
    name = "dense datasheet" if row.card.sheet else "measured ceilings"
    return Roof(name, peaks, top.bandwidth_bytes_per_s)


def roofline_chart(row: ModelRow) -> Chart:
    operators, marks = row.operators, []
    total_s = sum(part.time_s or part.predicted_s for part in operators)
    for part in operators:
        time_s = part.time_s or part.predicted_s
        if part.flops and part.traffic_bytes and time_s > _LEAST_SHARE * total_s:
            x, y = part.flops / part.traffic_bytes, part.flops / time_s
            kind, size = "measured" if part.time_s else "ring", share_size(time_s / total_s)
            marks.append(plots.point(part.type, x, y, _tip(part, part.name), kind, size=size))
            if part is operators[0]:
                marks.append(plots.label(x, y, _short(part.name), part.type, "below"))
    families = dict.fromkeys(mark["series"] for mark in marks)
    colours = {name: WIDE_PALETTE[(1 + i) % len(WIDE_PALETTE)] for i, name in enumerate(families)}
    looks = {"ring": "Rings: predicted.", "measured": "Points: the profile."}
    key = " ".join(text for kind, text in looks.items() if any(m["kind"] == kind for m in marks))
    key += " Sized by time. Copies have no FLOPs to draw."
    return roofline("Operators on the roofline", key, [roof(row)], colours, marks, 380)


def total_bytes(moment: Mapping[str, float]) -> float:
    return sum(moment[f"{kind}_bytes"] for kind in MEMORY_KINDS)


def memory_chart(row: ModelRow) -> Chart:
    moments, marks, start_s = row.memory, [], 0.0
    stride = 1 + len(moments) // _MOST_MOMENTS
    for first in range(0, len(moments), stride):
        some = moments[first : first + stride]
        highest = max(some, key=total_bytes)
        parts = {kind: float(highest[f"{kind}_bytes"]) for kind in MEMORY_KINDS}
        at = (
            f"{units.size(total_bytes(highest))}, {highest['phase']}, {highest['layer'] or OUTSIDE}"
        )
        tips = {kind: f"{kind}: {units.size(size)} of {at}" for kind, size in parts.items()}
        for at_s in (start_s, start_s := some[-1]["at_s"]):
            marks += plots.column(at_s, parts, tips, "area")
    held = {mark["series"] for mark in marks if mark["y"] != mark["y2"]}
    marks = [mark for mark in marks if mark["series"] in held]
    if measured_bytes := row.peak_memory_bytes:
        marks.append(plots.level(measured_bytes, f"measured peak, {units.size(measured_bytes)}"))
    capacity_bytes = row.card.device.capacity_bytes
    if row.predicted_memory_bytes > _NEAR_CAPACITY * capacity_bytes:
        marks.append(plots.capacity(capacity_bytes, f"{units.size(capacity_bytes)} usable"))
    across = Axis("Kernel time since the step began", unit="s", span=(0, start_s))
    key = "Areas: predicted." if measured_bytes else ""
    axes = across, Axis("Allocated", unit="B")
    return plots.curves("Memory through the step", key, axes, _MEMORY, marks, 360)


def title(advice: Advice) -> str:
    return " + ".join(advice.changes)


def _outcome(advice: Advice) -> str:
    """Measured where it was tried, and otherwise predicted."""
    after, speedup = advice.after, advice.speedup if advice.time_s else advice.predicted_speedup
    if after.status != "ok":
        return after.status.replace("_", " ") + " when tried"
    if not advice.time_s and advice.verdict in ("no gain", "does not fit"):
        return advice.verdict
    peak_bytes = after.peak_memory_bytes if advice.time_s else after.predicted_memory_bytes
    said = [faster(speedup)] if speedup else []
    if advice.verdict == "saves memory" and peak_bytes:
        said.append(f"in {units.size(peak_bytes)}")
    return ", ".join(said)


def advice_chart(row: ModelRow) -> Chart:
    bars = [(UNCHANGED, UNCHANGED, row.predicted_s, row.time_s, "")]
    bars += [(title(a), a.verdict, a.predicted_s, a.time_s, _outcome(a)) for a in row.advice]
    is_measured = any(time_s for _, _, _, time_s, _ in bars)
    marks = []
    for name, verdict, predicted_s, time_s, outcome in bars:
        tip = {"change": name, "predicted": units.duration(predicted_s)}
        tip[_MEASURED] = units.duration(time_s)
        marks.append(plots.span(verdict, name, 0, predicted_s, tip, opacity=1 - is_measured / 2))
        if time_s:
            marks.append(plots.point(verdict, time_s, name, tip, "measured", size=90))
        kind = " measured" if time_s else " predicted" * is_measured
        text = ", ".join(filter(None, (units.duration(time_s or predicted_s) + kind, outcome)))
        marks.append(plots.label(max(predicted_s, time_s or 0), name, text))
    key = "Bars and colours: predicted. Points: measured. " * is_measured
    if any("larger_batch" in each.changes for each in row.advice):
        key += "A larger batch is timed for as many samples as before."
    axis = Axis("", unit="s")
    return plots.bars("Step time with each change", key.strip(), axis, _VERDICTS, marks, 24)
