"""A run file's CSV or Markdown table, as the rows that its JSON would have."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from perfcore import tabular
from perfcore.errors import InputError
from perfcore.results.runs import COLUMNS, PARAM_PREFIX
from perfcore.results.types import Measurement, optional_params

Declared = Mapping[str, Collection[str]]  # the parameters of the experiments that are installed

_NEEDED = ("variant", "status", "time_s")
_NUMBERS = ("time_s", "time_low_s", "time_high_s", "samples", "peak_memory_bytes", "check_error")
_ABOUT = ("source", "device", "versions", "created_at")
_FIELDS = frozenset(Measurement.__dataclass_fields__) - {"params", "details"}
_EMPTY = ("", "na", "n/a", "nan", "null", "none", "-", "–")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_ROWS_FOR_DECIMAL_MARK = 1000
_STATUS_CELL = re.compile(r'ok(?<![^,;\t| "]ok)[ "]*+(?:[,;\t|]|$)')


def why_not_a_run(columns: Collection[str]) -> str:
    if {"ours", "peer"} <= set(columns):
        return "it is from `perfcore bench`, which holds ratios and not runs"
    if len(COLUMNS & set(columns)) > 1:
        return (
            f"it has no column {next(name for name in _NEEDED[::-1] if name not in columns)}; if "
            'it is a table exported from a page, use "Run file" in the same menu instead'
        )
    return "it is neither a run's JSON nor a table with the columns variant, status and time_s"


def least_rows(pieces: Iterator[str]) -> Iterator[int]:
    """For each line, without parsing it: whether it has a cell `ok`, as only a row does."""
    return (bool(_STATUS_CELL.search(line.lower())) for _, line in tabular.numbered_lines(pieces))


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


@lru_cache(maxsize=4096)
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


def _data_rows(table: tabular.Table) -> Iterator[tabular.Row]:
    header = table.header
    needed = max(i for i, name in enumerate(header) if name in (*_NEEDED, "created_at"))
    first_is_notes = header[0] and header[0] not in COLUMNS  # where a # comments out nothing
    for row in table.rows:
        is_comment = row.commented and not (first_is_notes and row.width > needed)
        if is_comment or not (row.cells.get("status") or row.cells.get("variant")):
            continue
        if not needed < row.width <= len(header):
            raise InputError(f"line {row.line} has {row.width} of {len(header)} columns")
        yield row


def _about(seen: Mapping[str, str]) -> dict[str, Any]:
    versions = dict(re.findall(r"\b([\w.-]{1,40})=([^,\s]*)", seen.get("versions", "")))
    return {
        "source": seen.get("source"),
        "device": {"name": seen.get("device")},
        "perfcore_version": versions.pop("perfcore", ""),
        "versions": versions,
        "created_at": seen.get("created_at"),
    }


def rows(pieces: Iterable[str], about: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each row with its place. What the table says of the whole run goes into `about`."""
    table = tabular.read(pieces, COLUMNS | {"ours", "peer"})
    if not set(_NEEDED) <= set(table.header):
        raise InputError(why_not_a_run(table.header))
    data, seen = _data_rows(table), dict[str, str]()
    first = list(islice(data, _ROWS_FOR_DECIMAL_MARK))
    mark = "," if any("," in row.cells["time_s"] for row in first) else "."
    for line, cells, _, _ in chain(first, data):
        for name in filter(cells.get, _ABOUT):
            if seen.setdefault(name, cells[name]).lower() == cells[name].lower():
                continue
            if name in ("device", "versions"):
                raise InputError(f"its {name} column mixes runs; give each a file of its own")
            if name == "source" and cells[name].lower() != "predicted":
                seen[name] = cells[name]
        row = {
            name: _value(name, cell, mark)
            for name, cell in cells.items()
            if name in _FIELDS or (cell and name and name not in COLUMNS)
        }
        yield f"line {line}", row
    about |= _about(table.notes | seen) | {"header": table.header}


def _between(header: list[str]) -> list[str]:
    """The columns between `variant` and `status`, if they are still as we wrote them."""
    status = header.index("status")
    between = header[header.index("variant") + 1 : status]
    in_order = header[status + 1 : status + 2] == ["reason"] and not COLUMNS & set(between)
    return [name.removeprefix(PARAM_PREFIX) for name in between] if in_order else []


def drop_remarks(
    measurements: Sequence[Measurement], header: list[str], declared: Declared
) -> None:
    """Any unknown column was read as a parameter. Those that were added by hand go again.

    They would keep a case from matching the same case of another run.
    """
    groups = defaultdict(list)
    for measurement in measurements:
        groups[measurement.experiment.lower()].append(measurement.params)
    for experiment, cases in groups.items():
        filled = Counter(name for params in cases for name in params)
        kept = {name for name, count in filled.items() if count == len(cases)}
        optional = optional_params(experiment)
        if (own := declared.get(experiment)) is not None and kept | optional >= set(own):
            kept = set(own)
        elif len(groups) == 1 and (placed := _between(header)):
            kept &= set(placed)
        for params in cases:
            for name in params.keys() - kept - optional:
                del params[name]
