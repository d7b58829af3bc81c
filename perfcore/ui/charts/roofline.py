"""The log-log roofline: roofs, with kernels or results beneath them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.roofline import attainable_flops_per_s, ridge_flops_per_byte
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.working_set import L2_TERM, in_l2
from perfcore.hardware.catalogue import Datasheet
from perfcore.sources import Source
from perfcore.ui.charts import plots
from perfcore.ui.charts.plots import Mark
from perfcore.ui.charts.style import SHAPES, WIDE_PALETTE, Axis, Chart, row_tooltip

_AXES = Axis("Arithmetic intensity (FLOP per byte)", log=True), Axis("FLOP/s", log=True, unit="")
_COUNTED = "by the counters"
_MOST_POINTS = 4000
_USUAL_INTENSITIES = 0.2, 5000.0  # always in view, so that a slider leaves the axis where it is
_MARGIN = 4  # how far the roofs reach past the points and the ridges
_LABEL_SHARE = 1 / 15  # a label's height, of the plot's
_ABOVE = 1.1  # how far above the slope a point must lie for a cache to be the reason


class Roof(NamedTuple):
    name: str  # for the key, such as "dense datasheet"
    peak_flops_per_s: Mapping[str, float]  # by dtype
    bandwidth_bytes_per_s: float
    kind: str = "roofline"  # dashed; a "ceiling" is solid, and a "dotted" one is only a slope


def _peak_labels(peaks: Mapping[str, float], x: float, lowest: float) -> list[Mark]:
    """Equal peaks share a label. A label moves up where it would cover the one below it."""
    labels, y = [], 0.0
    for peak in sorted({*peaks.values()}):
        y = max(peak, y * (max(peaks.values()) / lowest) ** _LABEL_SHARE)
        labels.append(plots.label(x, y, ", ".join(name for name in peaks if peaks[name] == peak)))
    return labels


def roofline(
    title: str,
    key: str,
    roofs: Sequence[Roof],
    colours: Mapping[str, str],
    marks: Sequence[Mark],
    height: int = 390,
    *,
    dtype: str = "",
    shapes: Mapping[str, str] | None = None,
) -> Chart:
    """`marks` are at FLOP per byte and FLOP/s. With a `dtype`, the others' roofs are faint."""
    corners = [
        (roof, name, peak, ridge_flops_per_byte(peak, roof.bandwidth_bytes_per_s))
        for roof in roofs
        for name, peak in roof.peak_flops_per_s.items()
    ]
    reach = [ridge for *_, ridge in corners] + [mark["x"] for mark in marks if mark["x"]] or [1]
    first, last = min(reach) / _MARGIN, max(reach) * _MARGIN
    lines: list[Mark] = [
        {"kind": roof.kind, "group": name, "opacity": 1.0 if dtype in ("", name) else 0.3}
        | {"x": x, "y": attainable_flops_per_s(x, peak, roof.bandwidth_bytes_per_s)}
        for roof, name, peak, ridge in corners
        for x in (first, ridge, last)[: 2 if roof.kind == "dotted" else 3]
    ]
    if lines:
        lowest = min(mark["y"] for mark in (*lines, *marks) if mark.get("y"))
        lines += _peak_labels(roofs[0].peak_flops_per_s, last, lowest)
    looks = {"roofline": "Dashed", "ceiling": "Solid", "dotted": "Dotted"}
    key = " ".join([key, *(f"{looks[roof.kind]}: {roof.name}." for roof in roofs)]).strip()
    marks = [*lines, *marks]
    return plots.curves(title, key, _AXES, colours, marks, height, shapes=shapes, legend=True)


def share_size(share: float) -> float:
    """The size of a point that stands for this share of the time."""
    return 25 + 800 * share


def _roofs_of(source: Source, card: Card, dtype: str, *, every_dtype: bool) -> list[Roof]:
    """The datasheet's roofs, those attained, and the slope for data that stay in L2."""
    ceilings = card.ceilings
    tops: list[tuple[str, str, Ceilings | Datasheet | None]] = [
        ("dense datasheet", "roofline", card.sheet)
    ]
    if ceilings and ceilings.origin != "datasheet":
        tops.append((f"{ceilings.origin} ceilings", "ceiling", ceilings))
    found = []
    for name, kind, top in tops:
        if top and (every_dtype or dtype in top.peak_flops_per_s):
            peaks = top.peak_flops_per_s if every_dtype else {dtype: top.peak_flops_per_s[dtype]}
            found.append(Roof(name, peaks, top.bandwidth_bytes_per_s, kind))
    if source.device.is_gpu and found and (peak := found[-1].peak_flops_per_s.get(dtype)):
        (row,) = source.predict([in_l2(source.device)])
        for priced in row.priced:
            if priced.term.name == L2_TERM:
                name = f"L2, {priced.origin if card.sm_share == 1 else 'predicted'}"
                found.append(Roof(name, {dtype: peak}, card.sm_share / priced.each_s, "dotted"))
    return found


def _row_point(row: Row, series: str, time_s: float, **look: Any) -> Mark:
    tip = row_tooltip(row, " ".join(f"{name}={value}" for name, value in row.case.params.items()))
    x, y = row.cost.intensity_flops_per_byte, row.cost.flops / time_s
    kind = "measured" if row.time_s else "ring"
    return plots.point(series, x, y, {"experiment": row.experiment.name} | tip, kind, **look)


def _counted_point(row: Row) -> list[Mark]:
    """At its measured intensity, and joined to where our count puts it."""
    dram_bytes = read.dram_bytes if (read := row.counters) else None
    if not (dram_bytes and row.time_s and row.cost.flops):
        return []
    ours = _row_point(row, row.variant, row.time_s, size=170, shape=_COUNTED)
    x, tip = row.cost.flops / dram_bytes, ours["tip"] | {"DRAM": units.size(dram_bytes)}
    link = plots.line(row.variant, [(ours["x"], ours["y"]), (x, ours["y"])], "dotted")
    return [*link, ours | {"x": x, "tip": tip}]


def roofline_chart(
    source: Source, card: Card, rows: Sequence[Row], dtype: str, intensity: float
) -> Chart:
    """Every experiment's results."""
    marks = [
        _row_point(row, row.experiment.name, row.time_s, size=34, opacity=0.75)
        for row in rows[-_MOST_POINTS:]
        if row.time_s
    ]
    key = "Points: measured." if marks else ""
    key += f" (The last {_MOST_POINTS:,}.)" if len(rows) > _MOST_POINTS else ""
    drawn = {mark["series"] for mark in marks}
    colours, shapes = {}, {}
    for place, name in enumerate(name for name in EXPERIMENTS if name in drawn):
        turn, colour = divmod(place, len(WIDE_PALETTE))  # there are more experiments than colours
        colours[name], shapes[name] = WIDE_PALETTE[colour], SHAPES[turn]
    roofs = _roofs_of(source, card, dtype, every_dtype=True)
    marks += [plots.selected(intensity), *({"kind": "room", "x": x} for x in _USUAL_INTENSITIES)]
    title = "Roofline" if card.sm_share == 1 else f"Roofline on {card.sm_count} SMs"
    return roofline(title, key, roofs, colours, marks, 450, dtype=dtype, shapes=shapes)


def variant_roofline(
    source: Source,
    swept: Sequence[Row],
    focus: Sequence[Row],
    colours: Mapping[str, str],
    title: str = "Roofline",
) -> Chart | None:
    """Measurements along the sweep, and the selected point's prediction until it has one."""
    marks = [
        _row_point(row, row.variant, time_s, size=size)
        for rows, size in (([row for row in swept if row.time_s], 25), (focus, 140))
        for row in rows
        if row.cost.flops and row.prediction and (time_s := row.time_s or row.predicted_s)
    ]
    if not marks:
        return None
    unit = focus[0].cost.unit
    roofs = _roofs_of(source, focus[0].card, unit, every_dtype=False)
    measured = [mark for mark in marks if mark["kind"] == "measured"]
    keys = ["Points: measured, large if selected."] if measured else []
    keys += ["Rings: predicted."] if len(measured) < len(marks) else []
    if roofs and any(m["y"] > _ABOVE * m["x"] * roofs[0].bandwidth_bytes_per_s for m in measured):
        keys.append("Above the slope, a cache serves the bytes.")
    if counted := [mark for row in focus for mark in _counted_point(row)]:
        keys.append("Diamonds: at the DRAM bytes that the counters read.")
    card = focus[0].card
    title += f", with the {unit} arithmetic peak" + f" of {card.sm_count} SMs" * (card.sm_share < 1)
    shapes = {_COUNTED: "diamond"} if counted else None
    return roofline(title, " ".join(keys), roofs, colours, [*marks, *counted], shapes=shapes)
