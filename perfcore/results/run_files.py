"""Reading a run file, in any format that `perfcore run --out` or an export writes.

Nothing here knows the experiments, so a plugin's run reads like any other.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.results import run_documents
from perfcore.results.runs import COLUMNS, MAX_ROWS, PARAM_PREFIX, Contents, Run, case_of
from perfcore.results.types import Measurement, Profile

_TIMES_S = (1e-12, 1e6)
_MOST_PARAMS = 50
_MOST_NAMES = 500
_MOST_BRACKETS = 100  # in a row's details, which bounds their depth


def _params(row: dict[str, Any]) -> dict[str, Any]:
    flat = {k.removeprefix(PARAM_PREFIX): v for k, v in row.items() if k not in COLUMNS}
    params = flat if row.get("params") is None else row["params"]
    if not isinstance(params, dict) or len(params) > _MOST_PARAMS:
        raise InputError(f"params must be an object of at most {_MOST_PARAMS} values")
    return {
        printable(name): value
        if isinstance(value, int | float) and abs(value) < 1e18
        else printable(value)
        for name, value in params.items()
        if value is not None
    }


def _measurement(row: dict[str, Any], defaults: dict[str, Any]) -> Measurement:
    names = Measurement.__dataclass_fields__
    given = defaults | {k: v for k, v in row.items() if k in names and v is not None}
    given = {k: printable(v, 2000) if isinstance(v, str) else v for k, v in given.items()}
    for name in ("status", "load", "timing"):
        if isinstance(given.get(name), str):
            given[name] = given[name].lower().replace(" ", "_")
    if isinstance(given.get("throttle"), list):
        given["throttle"] = [printable(reason) for reason in given["throttle"]]
    if (details := given.get("details")) and (
        len(re.findall(r"[{\[]", json.dumps(details))) > _MOST_BRACKETS
    ):
        del given["details"]
    try:
        found = msgspec.convert(given | {"params": _params(row)}, Measurement, strict=False)
    except msgspec.ValidationError as error:
        if (name := str(error).rpartition("$.")[2].rstrip("`")) in given:
            raise InputError(f"{name} cannot be {quoted(given[name])}") from None
        raise InputError(str(error).replace("Object missing required field", "no")) from None
    for name in ("time_s", "time_low_s", "time_high_s"):
        if (time_s := getattr(found, name)) is not None and not _TIMES_S[0] < time_s < _TIMES_S[1]:
            hint = "; a spreadsheet may have rounded it" if time_s == 0 else ""
            raise InputError(f"{name} is {time_s:g}, which is no time in seconds{hint}")
    if not all(0 <= (count or 0) < 1e18 for count in (found.samples, found.peak_memory_bytes)):
        raise InputError("samples or peak_memory_bytes is out of range")
    return found


def _profile(row: dict[str, Any], of: Measurement) -> Profile:
    try:
        kernels = msgspec.convert(row["kernels"], list[str])
        grids = msgspec.convert(row.get("grids"), list[list[int]] | None)
    except msgspec.ValidationError:
        raise InputError("kernels must be a list of names, and grids lists of numbers") from None
    names = [name if name.isprintable() else printable(name) for name in kernels]
    return Profile(of.experiment, of.variant, of.params, names, grids=grids)


def _texts(value: object) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, dict) else ()
    return {printable(name): printable(item) for name, item in pairs if item is not None}


def _device(value: object) -> dict[str, Any]:
    """Numbers stay numbers, so that an export of the run has the device as it came."""
    numbers = {}
    for name, item in value.items() if isinstance(value, dict) else ():
        if all(isinstance(n, int) for n in (item if isinstance(item, list) else [item])):
            numbers[printable(name)] = item
    return _texts(value) | numbers


def _contents(document: dict[str, Any], file_name: str) -> Contents:
    rows, measurements, profiles = document["rows"], [], {}
    if len(rows) > MAX_ROWS:
        raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows")
    if not all(isinstance(row, dict) for row in rows):
        raise InputError("its rows are not all objects")
    if str(document.get("source")).lower() == "predicted":
        raise InputError("it holds predictions, not measurements")
    # A row that was refused before it was measured does not say under what load.
    defaults = {"load": next((row["load"] for row in rows if row.get("load")), "burst")}
    defaults |= {"experiment": document["experiment"]} if document.get("experiment") else {}
    lines = document.get("lines")
    for index, row in enumerate(rows):
        try:
            found = _measurement(row, defaults)
            if row.get("kernels") is not None:
                profile = _profile(row, found)
                profiles[case_of(profile)] = profile
        except InputError as error:
            where = f"line {lines[index]}" if isinstance(lines, tuple) else f"row {index + 1}"
            raise InputError(f"{where}: {error}") from None
        if found.time_s or not found.ok:  # a page's table also has rows that are yet to be timed
            measurements.append(found)
    if not measurements:
        raise InputError("it has no measured rows")
    if len({n for m in measurements for n in (m.experiment, m.variant, *m.params)}) > _MOST_NAMES:
        raise InputError(f"it names over {_MOST_NAMES} experiments, variants and parameters")
    times_s = [each.time_s for each in measurements if each.time_s]
    rounded = len(times_s) > 2 and all(float(f"{time_s:.2g}") == time_s for time_s in times_s)
    run = Run(
        file_name,
        printable(document.get("name") or file_name),
        "file",
        _device(document.get("device")),
        _texts(document.get("versions")),
        printable(document.get("perfcore_version") or ""),
        printable(document.get("created_at") or ""),
        dict(Counter(each.experiment for each in measurements)),
        origin=file_name,
    )
    note = f"The times in {file_name} have two digits at most; a spreadsheet may have rounded them."
    return Contents(run, measurements, profiles, [note] * rounded)


def parse(data: bytes, file_name: str) -> Contents:
    try:
        return _contents(run_documents.document(data), printable(file_name))
    except (InputError, RecursionError) as error:
        cause = error if isinstance(error, InputError) else "it is nested too deeply"
        raise InputError(f"cannot read {printable(file_name)} as a run: {cause}") from None


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            return parse(file.read(run_documents.MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {printable(path)}: {error.strerror}") from None
