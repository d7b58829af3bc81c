"""A model's steps as terminal tables."""

from collections.abc import Mapping, Sequence

from tabulate import tabulate

from perfcore import units
from perfcore.escapes import printable, without_controls
from perfcore.modules.results import ModelRow, Part

_MOST_PARTS = 12
_MOST_DETAILED_ROWS = 2
_NOTABLE_SHARE = 0.02  # of the kernel time


def _table(lines: Sequence[Mapping[str, str]]) -> str:
    """Without the columns in which nothing is known."""
    names = [name for name in lines[0] if any(line[name] != units.UNKNOWN for line in lines)]
    return tabulate(
        [[line[name] for name in names] for line in lines], names, disable_numparse=True
    )


def _step(row: ModelRow) -> dict[str, str]:
    predicted = row.predicted
    return {name: printable(value, 40) for name, value in row.params.items()} | {
        "predicted": "at least " * row.partial + units.duration(predicted.time_s),
        "measured": units.duration(row.time_s),
        "predicted\nkernels": units.duration(predicted.kernel_time_s),
        "measured\nkernels": units.duration(row.kernel_time_s),
        "predicted\nPython": units.duration(predicted.host_s),
        "predicted\nmemory": units.size(row.predicted_memory_bytes),
        "peak\nmemory": units.size(row.peak_memory_bytes),
        "largest\nbatch": units.UNKNOWN if row.largest_batch is None else f"{row.largest_batch:,}",
    }


def _parts(title: str, parts: Sequence[Part], total_s: float) -> str:
    lines = [
        {
            title: printable(part.name or "(the whole step)", 60),
            "type": part.type,
            "calls": f"{part.calls:,}",
            "work": units.work(part.flops),
            "traffic": units.size(part.traffic_bytes),
            "roofline": units.duration(part.roofline_s),
            "predicted": units.duration(part.predicted_s),
            "share": units.percent(part.predicted_s / total_s),
            "measured": units.duration(part.time_s),
        }
        for part in parts
    ]
    return _table(lines)


def _top_layers(row: ModelRow) -> list[Part]:
    """The notable ones nearest the root, in the tree's order."""
    least_s = _NOTABLE_SHARE * row.predicted.kernel_time_s
    notable = [part for part in row.layers if part.predicted_s >= least_s]
    shown = {p.name for p in sorted(notable, key=lambda p: p.name.count("."))[: 2 * _MOST_PARTS]}
    return [part for part in notable if part.name in shown]


def _advice(row: ModelRow) -> str:
    lines = [
        {
            "change": each.change,
            "verdict": each.verdict,
            "predicted": units.duration(each.predicted_s),
            "predicted\nspeed-up": units.times(each.predicted_speedup),
            "predicted\nmemory": units.size(each.after.predicted_memory_bytes),
            "measured": units.duration(each.time_s),
            "measured\nspeed-up": units.times(each.speedup) if each.speedup else units.UNKNOWN,
            "not measured": each.after.record()["reason"] or units.UNKNOWN,
        }
        for each in row.advice
    ]
    return _table(lines)


def _details(row: ModelRow) -> list[str]:
    total_s = row.predicted.kernel_time_s
    sections = [" ".join(finding.text for finding in row.findings)]
    if total_s:
        sections += [_parts("layer", _top_layers(row), total_s)]
        sections += [_parts("operator", row.operators[:_MOST_PARTS], total_s)]
    return sections


def _notes(row: ModelRow) -> list[str]:
    notes = [f"Not priced: {each.name} ({each.calls:,}×): {each.reason}." for each in row.unpriced]
    if row.recording.is_cut_short:
        notes.append("Advice and the largest batch need a step that is followed whole.")
    if row.measurement and row.measurement.reason:
        notes.append(f"Not measured: {row.measurement.reason}.")
    if row.measurement and row.measurement.contended:
        notes.append("Another process was computing on the GPU, so the timing may be too slow.")
    if row.profile and row.profile.reason:
        notes.append(f"Not profiled: {row.profile.reason}.")
    return notes


def report(name: str, rows: Sequence[ModelRow]) -> str:
    setup, card = rows[0].setup, rows[0].card
    mode = (
        f"training in {setup.compute_dtype}" if setup.train else f"{setup.compute_dtype} inference"
    )
    changes = f" with {', '.join(setup.changes)}" if setup.changes else ""
    title = f"{name}, {mode}{changes}, on {card.device.name}; predictions use {card.label}"
    notes = dict.fromkeys(note for row in rows for note in _notes(row))
    sections = ["\n".join([title, *card.notes]), _table([*map(_step, rows)]), "\n".join(notes)]
    for row in rows:
        own = _details(row) if len(rows) <= _MOST_DETAILED_ROWS else []
        own += [_advice(row)] if row.advice else []
        if own and rows[1:]:
            sections.append(" ".join(f"{key}={value}" for key, value in row.params.items()))
        sections += own
    return without_controls("\n\n".join(filter(None, sections)))
