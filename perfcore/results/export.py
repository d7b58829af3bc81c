"""Tables as CSV, JSON and Markdown, each with where its numbers came from."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

FORMAT_VERSION = 1

Records = Sequence[Mapping[str, Any]]
Provenance = Mapping[str, Any]


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(map(_text, value))
    return "" if value is None else str(value)


def provenance_text(provenance: Provenance) -> dict[str, str]:
    """What a reader of a flat export needs to know, as text."""
    return {
        "source": provenance["source"],
        "device": provenance["device"]["name"],
        "versions": _text({"perfcore": provenance["perfcore_version"], **provenance["versions"]}),
        **({"predictions": basis["label"]} if (basis := provenance.get("calibration")) else {}),
        "settings": _text(provenance["settings"]),
        "created_at": provenance["created_at"],
    }


def _columns(records: Records) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _csv_cell(value: object) -> object:
    if isinstance(value, int | float):
        return value
    text = _text(value)  # a spreadsheet would run text that starts like a formula
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_csv(records: Records, provenance: Provenance) -> str:
    """The provenance is repeated in columns, so the file stays a plain table."""
    full = [{**record, **provenance_text(provenance)} for record in records]
    out = io.StringIO()
    writer = csv.DictWriter(out, _columns(full) or list(provenance_text(provenance)))
    writer.writerow({name: _csv_cell(name) for name in writer.fieldnames})
    writer.writerows({name: _csv_cell(value) for name, value in row.items()} for row in full)
    return out.getvalue()


def to_json(records: Records, provenance: Provenance) -> str:
    document = {"format_version": FORMAT_VERSION, **provenance, "rows": list(records)}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _markdown_cell(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(_text(value).split())
    # An underscore inside a word is plain text, so column names stay readable.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def to_markdown(records: Records, provenance: Provenance) -> str:
    columns = _columns(records)
    cells = [[_markdown_cell(record.get(name)) for name in columns] for record in records]
    header = [_markdown_cell(name) for name in columns]
    table = tabulate(cells, header, tablefmt="github", disable_numparse=True)
    notes = [f"- {k}: {_markdown_cell(v)}" for k, v in provenance_text(provenance).items()]
    return "\n".join([table, "", *notes, ""])
