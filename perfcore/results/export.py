"""Tables as CSV, JSON and Markdown, each with where its numbers came from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from perfcore import __version__, escapes
from perfcore.results.types import now

FORMAT_VERSION = 1

Records = Sequence[Mapping[str, Any]]
Provenance = Mapping[str, Any]


def _text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(map(_text, value))
    return str(value)


def provenance_of(
    source: str, device: Mapping[str, Any], versions: Mapping[str, str], settings: Provenance
) -> dict[str, Any]:
    """What every export carries besides its rows."""
    return {
        "source": source,
        "device": dict(device),
        "perfcore_version": __version__,
        "versions": dict(versions),
        "settings": dict(settings),
        "created_at": now(),
    }


def provenance_text(provenance: Provenance) -> dict[str, str]:
    """What a reader of a flat export needs to know, as text."""
    return {
        "source": provenance["source"],
        "device": provenance["device"]["name"],
        "versions": _text({"perfcore": provenance["perfcore_version"], **provenance["versions"]}),
        **({"predictions": card["label"]} if (card := provenance.get("calibration")) else {}),
        "settings": _text(provenance["settings"]),
        "created_at": provenance["created_at"],
    }


def _columns(records: Records) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _csv_line(values: Iterable[object]) -> str:
    cells = (str(v) if isinstance(v, int | float) else escapes.to_csv(_text(v)) for v in values)
    return ",".join(cells) + "\r\n"


def to_csv(records: Records, provenance: Provenance) -> str:
    """The provenance is repeated in columns, so the file stays a plain table.

    A row that has such a column itself, as `source`, keeps its own value.
    """
    about = provenance_text(provenance)
    columns = _columns([*records, about])
    rows = ([record.get(name, about.get(name)) for name in columns] for record in records)
    return _csv_line(columns) + "".join(map(_csv_line, rows))


def versioned_json(document: Mapping[str, Any]) -> str:
    whole = {"format_version": FORMAT_VERSION, **document}
    return json.dumps(whole, indent=1, allow_nan=False) + "\n"


def to_json(records: Records, provenance: Provenance) -> str:
    return versioned_json({**provenance, "rows": list(records)})


def _markdown_cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else escapes.to_markdown(_text(value))


def to_markdown(records: Records, provenance: Provenance) -> str:
    columns = _columns(records)
    cells = [[_markdown_cell(record.get(name)) for name in columns] for record in records]
    header = [_markdown_cell(name) for name in columns]
    table = tabulate(cells, header, tablefmt="github", disable_numparse=True)
    notes = [f"- {k}: {_markdown_cell(v)}" for k, v in provenance_text(provenance).items()]
    return "\n".join([table, "", *notes, ""])


FLAT = {"csv": to_csv, "md": to_markdown}


def ending(path: Path) -> str:
    """What chooses a file's format: csv, md, or anything else for JSON."""
    return Path(path.name.lower().removesuffix(".gz")).suffix[1:]
