"""A run file's CSV or Markdown table as the document that its JSON would be."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from perfcore import escapes
from perfcore.errors import InputError, quoted
from perfcore.results.runs import COLUMNS, MAX_ROWS, column_name

_NEEDED = ("variant", "status", "time_s")
_NUMBERS = ("time_s", "time_low_s", "time_high_s", "samples", "peak_memory_bytes", "check_error")
_ABOUT = ("source", "device", "versions", "created_at")
_HEADER_WITHIN_LINES = 50
_EMPTY = ("", "na", "n/a", "nan", "null", "none", "-", "–")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}

_Line = tuple[int, list[str]]  # its number and cells


def _csv_lines(text: str, separator: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        # An export puts an apostrophe before what a spreadsheet would run.
        yield reader.line_num, [escapes.from_csv(cell.strip()) for cell in cells]


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text.strip())


def _markdown_lines(text: str) -> Iterator[_Line]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith("|") and line.strip("|:- "):
            cells = re.findall(r"\|((?:[^|\\]|\\.)*+)", line.strip().removesuffix("|"))
            yield number, [_unescaped(cell) for cell in cells]


def _table(text: str) -> tuple[list[str], Iterator[_Line]]:
    """The header, under whichever separator finds one, and the lines after it."""
    closest: list[str] = []
    for lines in (_markdown_lines(text), *(_csv_lines(text, mark) for mark in ",;\t|")):
        try:
            for _, (_, cells) in zip(range(_HEADER_WITHIN_LINES), lines, strict=False):
                header = [column_name(cell) for cell in cells]
                if set(_NEEDED) <= set(header):
                    return header, lines
                closest = max(closest, header, key=lambda names: len(COLUMNS & set(names)))
        except csv.Error:
            continue
    if {"ours", "peer"} <= set(closest):
        raise InputError("it is from `perfcore bench`, which holds ratios and not runs")
    if len(COLUMNS & set(closest)) > 1:
        raise InputError(f"it has no column {next(n for n in _NEEDED if n not in closest)}")
    raise InputError("it is neither JSON nor a table with the columns variant, status and time_s")


def _number(cell: str, decimal_mark: str) -> int | float | None:
    thousands = ("." if decimal_mark == "," else ",") + " '_\u00a0\u202f\u2019"
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal_mark}]\d+)?", cell):
        cell = re.sub(f"[{thousands}]", "", cell)
    if re.fullmatch(r"[-+]?\d{1,18}", cell):
        return int(cell)
    if re.fullmatch(r"[-+]?(\d{1,30}[.,]?\d{0,40}|[.,]\d{1,40})([eE][-+]?\d{1,2})?", cell):
        value = float(cell.replace(",", "."))
        return int(value) if value.is_integer() and abs(value) < 1e18 else value
    return None


def _value(name: str, cell: str, decimal_mark: str) -> Any:
    if name in COLUMNS and cell.lower() in _EMPTY:
        return None
    if name == "throttle":
        return [reason.strip() for reason in cell.split(";")]
    if name == "contended":
        return (_TRUTH | {"1": True, "0": False}).get(cell.lower(), cell)
    if name in COLUMNS and name not in _NUMBERS:
        return cell
    if cell.lower() in ("true", "false"):
        return _TRUTH[cell.lower()]
    return cell if (number := _number(cell, decimal_mark)) is None else number


def _parameters(header: list[str], one_experiment: bool) -> list[str]:
    """They stand between `variant` and `status`, so a column of notes elsewhere is none."""
    between = header[header.index("variant") + 1 : header.index("status")]
    after = header[header.index("status") + 1 :]
    if one_experiment and between and not COLUMNS & set(between) and after[:1] == ["reason"]:
        return list(filter(None, between))
    return [name for name in header if name and name not in COLUMNS]


def _cells(text: str) -> tuple[list[str], dict[int, dict[str, str]]]:
    header, lines = _table(text)
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"it has two columns named {quoted(twice[0])}")
    needed = max(i for i, name in enumerate(header) if name in (*_NEEDED, "created_at"))
    rows: dict[int, dict[str, str]] = {}
    number = 0
    try:
        for number, cells in lines:
            row = dict(zip(header, cells, strict=False))
            is_remark = not (row.get("status") or row.get("variant")) or cells[0].startswith("#")
            if is_remark or row.get("status", "").lower() == "status":  # files joined end to end
                continue
            if len(cells) <= needed or any(cells[len(header) :]):
                raise InputError(f"line {number} has {len(cells)} of {len(header)} columns")
            if len(rows) == MAX_ROWS:
                raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows")
            rows[number] = row
    except csv.Error as error:
        raise InputError(f"after line {number}: {error}") from None
    return header, rows


def document(text: str) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", text)
    header, rows = _cells(text)
    notes = re.findall(r"^[-*] (\w+): (.*)$", text, re.MULTILINE)  # under a Markdown table
    about = {name: _unescaped(value) for name, value in notes}
    for name in _ABOUT:
        values = list(dict.fromkeys(row[name] for row in rows.values() if row.get(name)))
        if name in ("device", "versions") and len({value.lower() for value in values}) > 1:
            raise InputError(f"its {name} column mixes runs; give each a file of its own")
        about |= {name: values[0]} if values else {}
    versions = dict(re.findall(r"\b([\w.-]{1,40})=([^,\s]*)", about.get("versions", "")))
    mark = "," if any("," in row["time_s"] for row in rows.values()) else "."
    params = set(_parameters(header, len({row.get("experiment") for row in rows.values()}) == 1))
    return {
        "source": about.get("source"),
        "device": {"name": about.get("device")},
        "perfcore_version": versions.pop("perfcore", ""),
        "versions": versions,
        "created_at": about.get("created_at"),
        "rows": [
            {
                name: _value(name, cell, mark)
                for name, cell in row.items()
                if name in COLUMNS or (cell and name in params)
            }
            for row in rows.values()
        ],
        "lines": tuple(rows),  # no JSON has a tuple
    }
