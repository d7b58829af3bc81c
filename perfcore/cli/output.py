"""Rows as a terminal table, as JSON, or in a file."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from perfcore import files, units
from perfcore.analysis.advice import advise
from perfcore.analysis.causes import assumed_tile, cause_name, real_kernel, unit_cost, waterfall_s
from perfcore.analysis.explain import explanation, range_text, slowest_kernel, tile_sentence
from perfcore.analysis.rows import Row, with_same_params
from perfcore.cli import code_text, counters
from perfcore.costmodel.card import BASES
from perfcore.escapes import printable, without_controls
from perfcore.findings import words
from perfcore.plugins.outline import knows_bytes, limit_of, origin_lines, with_origins
from perfcore.results import export
from perfcore.sources import Source

_MOST_EXPLAINED_ROWS = 8
_TOP_OPERATORS = 10


def _per_s(amount: float, row: Row) -> float | None:
    return amount / row.time_s if amount and row.time_s else None


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "roofline": lambda row: units.duration(row.roofline_s),
    "predicted": lambda row: units.duration(row.predicted_s),
    "measured": lambda row: units.duration(row.time_s),
    "prediction\nerror": lambda row: units.percent(row.error),
    "rate": lambda row: units.rate(_per_s(row.cost.flops, row)),
    "bandwidth": lambda row: units.bandwidth(
        _per_s(row.cost.traffic_bytes, row)
        if knows_bytes(row) and row.experiment.on_roofline
        else None
    ),
    "launches": lambda row: str(row.launches or units.UNKNOWN),
    "predicted memory": lambda row: units.size(
        row.predicted_memory_bytes if knows_bytes(row) else None
    ),
    "peak memory": lambda row: units.size(row.peak_memory_bytes),
}


def _operator_table(row: Row) -> str:
    from perfcore.traces import reader, tables  # only a profile needs NumPy

    assert row.profile and row.profile.trace
    operators = tables.operators(reader.read_text(row.profile.trace))
    lines = [
        [op["name"], op["calls"], *map(units.duration, (op["self_cpu_s"], op["self_gpu_s"]))]
        for op in operators[:_TOP_OPERATORS]
    ]
    title = f"top operators of {row.case.params['op']}"
    return tabulate(lines, [title, "calls", "self CPU", "self GPU"])


def calibration_lines(source: Source) -> str:
    card = source.card()
    return "\n".join([f"predictions use {card.label}", *card.notes])


def _why(row: Row, source: Source) -> str:
    """The row's waterfall on one line, then its tile and what to change."""
    causes_s = {cause_name(name): s for name, s in waterfall_s(row).items() if abs(s) > 1e-9}
    terms = ", ".join(f"{name} {units.duration(time_s)}" for name, time_s in causes_s.items())
    lines = [f"{row.variant}: {terms}", words(slowest_kernel(row)), tile_sentence(row)]
    lines += [f"{each.term.name}: {unit_cost(each)}" for each in row.priced if each.time_s]
    if row.modelled and row.prediction:
        spread, basis = range_text(row.prediction), BASES[row.prediction.basis]
        lines.insert(1, f"The prediction's 90% range is {spread}. It rests on {basis}.")
    return "\n  ".join(filter(None, lines + [each.text for each in advise(row, source.predict)]))


def _explained(row: Row, source: Source) -> dict[str, Any]:
    assumed, real = assumed_tile(row), real_kernel(row)
    return {
        "waterfall_s": waterfall_s(row),
        "assumed_tile": assumed and assumed._asdict(),
        "real_kernel": real and real._asdict(),
        "advice": [each.record() for each in advise(row, source.predict)],
    }


def _shown(row: Row, name: str) -> str:
    """A parameter's value, which can be a whole config."""
    return printable(row.case.params[name], 60)


def _origin(row: Row, kind: str) -> str:
    """In a run, a row is only a prediction if it was interrupted, or too large to be tried."""
    return kind if row.measurement or row.status == "unsupported" else "predicted"


def record(row: Row, kind: str, nested: bool) -> dict[str, Any]:
    """As JSON has it if `nested`, and otherwise as a table's line."""
    fields = row.to_json() if nested else row.record()
    if nested and row.counters:
        fields["counters"] |= counters.explained(row)
    return with_origins(row, fields) | {"source": _origin(row, kind)}


def _status(row: Row, kind: str) -> str:
    if _origin(row, kind) != "predicted" or row.status == "unsupported":
        return row.status
    return "predicted" if row.status == "ok" else f"{row.status} (predicted)"


def report(rows: Sequence[Row], source: Source, kind: str, explain_all: bool) -> str:
    rows = with_same_params(rows)
    first = rows[0].case.params
    varying = [name for name in first if any(r.case.params[name] != first[name] for r in rows)]
    fixed = " ".join(f"{name}={_shown(rows[0], name)}" for name in first if name not in varying)
    verb = "measured on" if kind == "live" else "predicted for"
    where = f"{verb} {source.device.name}; {calibration_lines(source)}"
    title = f"{rows[0].experiment.name} {fixed}\n{where}"

    table = {name: [_shown(row, name) for row in rows] for name in varying}
    table["variant"] = [row.variant for row in rows]
    for name, cell in _COLUMNS.items():
        if set(cells := [cell(row) for row in rows]) != {units.UNKNOWN}:
            table[name] = cells
    if set(statuses := [_status(row, kind) for row in rows]) not in ({"ok"}, {kind}):
        table["status"] = statuses
    for reading in rows[0].experiment.readings:
        for how, figure in (("predicted", reading.predicted), ("measured", reading.measured)):
            if any(values := [figure(row) for row in rows]):
                cells = [units.UNKNOWN if v is None else reading.shown(v) for v in values]
                table[f"{how}\n{reading.title.lower()}"] = cells
    notes = [f"{row.variant}: {row.reason}" for row in rows if row.reason]
    notes += [
        f"{row.variant} was not profiled: {row.profile.reason}"
        for row in rows
        if row.profile and row.profile.reason
    ]
    if any(row.measurement and row.measurement.contended for row in rows):
        notes.append("Another process was computing on the GPU, so some timings may be too slow.")
    if explained := len(rows) <= _MOST_EXPLAINED_ROWS and rows[0].experiment.name != "ceilings":
        notes += explanation([row for row in rows if row.status == "ok"], limit_of)
    notes += [f"{what}: {origin}." for what, origin in origin_lines(rows)]
    parts = [title, tabulate(table, "keys", disable_numparse=True), "\n".join(dict.fromkeys(notes))]
    if explain_all or explained:
        for row in filter(waterfall_s, rows):
            case = "".join(f"{name}={_shown(row, name)} " for name in varying)
            parts.append(case + _why(row, source))
    parts.append(counters.report(rows, [[_shown(row, name) for name in varying] for row in rows]))
    parts += [_operator_table(row) for row in rows if row.profile and row.profile.trace]
    return without_controls("\n\n".join(filter(None, parts)))


def print_json(document: Mapping[str, Any]) -> None:
    sys.stdout.write(export.versioned_json(document))


def deliver(
    arguments: argparse.Namespace,
    records: export.Records,
    provenance: export.Provenance,
    as_json: Callable[[], str],
    as_text: Callable[[], str],
) -> None:
    """Print a command's result, and write it to `--out`, whose ending chooses the format."""
    try:
        if arguments.out:
            flat = export.FLAT.get(export.ending(arguments.out))
            files.write(arguments.out, flat(records, provenance) if flat else as_json())
    finally:  # a full disk does not cost the results
        sys.stdout.write(as_json() if arguments.json else as_text() + "\n")


def emit(rows: Sequence[Row], source: Source, arguments: argparse.Namespace, kind: str) -> None:
    settings = {
        "values": arguments.values,
        "points": arguments.points and arguments.points.name,
        "variants": list(dict.fromkeys(row.variant for row in rows)),
        "load": rows[0].load,
    }
    provenance = source.provenance(rows[0].experiment.name, settings) | {"source": kind}

    codes = code_text.read_all(rows) if arguments.code else []

    def as_json() -> str:
        records = [
            record(row, kind, nested=True) | (_explained(row, source) if arguments.explain else {})
            for row in rows
        ]
        for each, row, code in zip(records, rows, codes, strict=False):
            each["code"] = code_text.record(row, code)
        return export.to_json(records, provenance)

    def as_text() -> str:
        parts = report(rows, source, kind, arguments.explain), *code_text.sections(rows, codes)
        return "\n\n".join(parts)

    flat = [record(row, kind, nested=False) for row in rows] if arguments.out else []
    deliver(arguments, flat, provenance, as_json, as_text)
