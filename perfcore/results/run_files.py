"""Reading a run file, in any format that `perfcore run --out` or an export writes.

Nothing here knows the experiments, so a plugin's run reads like any other.
"""

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from perfcore import files
from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.results import run_json, run_tables
from perfcore.results.export import FORMAT_VERSION
from perfcore.results.run_tables import Declared
from perfcore.results.runs import COLUMNS, MAX_BYTES, MAX_ROWS, PARAM_PREFIX, Contents, Run, case_of
from perfcore.results.types import Measurement, Profile

_TIMES_S = (1e-12, 1e6)
_MOST_PARAMS = 50
_MOST_NAMES = 500
_MOST_BRACKETS = 100  # in a row's details, which bounds their depth
_LONGEST_VALUE = 100_000  # a parameter can be a model's whole config
_FIELDS = Measurement.__dataclass_fields__
_SURVEY_AFTER_ROWS = 2000
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")  # of a log

_Rows = Iterator[tuple[str, Any]]  # each with its place in the file
_Opener = Callable[[], BinaryIO]


@lru_cache(maxsize=4096)  # rows repeat their words, and then share them
def _word(text: str) -> str:
    return printable(text, 2000)


def _params(row: dict[str, Any]) -> dict[str, Any]:
    if (params := row.get("params")) is None:
        params = {k.removeprefix(PARAM_PREFIX): v for k, v in row.items() if k not in COLUMNS}
    if not isinstance(params, dict) or len(params) > _MOST_PARAMS:
        raise InputError(f"params must be an object of at most {_MOST_PARAMS} values")
    return {
        _word(name): value
        if isinstance(value, int | float) and abs(value) < 1e18
        else printable(value, _LONGEST_VALUE)
        for name, value in params.items()
        if value is not None
    }


def _measurement(row: dict[str, Any]) -> Measurement:
    given: dict[str, Any] = {"experiment": "", "load": ""}  # the rest of the file may give these
    given |= {k: v for k, v in row.items() if k in _FIELDS and v is not None}
    for name in ("status", "load", "timing"):
        if isinstance(given.get(name), str):
            given[name] = given[name].lower().replace(" ", "_")
    given = {k: _word(v[:4000]) if isinstance(v, str) else v for k, v in given.items()}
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


def _check_kind(about: dict[str, Any]) -> None:
    if isinstance(version := about.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"it has format {version}, from a newer version; upgrade perfcore")
    if about.get("experiment") == "bench":
        raise InputError("it is from `perfcore bench`, which holds ratios and not runs")
    if str(about.get("source")).lower() == "predicted":
        raise InputError("it holds predictions, not measurements")


def _check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"it has more than the limit of {MAX_ROWS:,} rows")


def _surveyed(
    rows: _Rows, open_file: _Opener, counts: Callable[[Iterator[str]], Iterator[int]]
) -> _Rows:
    """Counting rows is far quicker than reading them, so a long file is counted early on."""
    yield from islice(rows, _SURVEY_AFTER_ROWS)
    if following := next(rows, None):
        with open_file() as file:
            for count in accumulate(counts(files.pieces(file, MAX_BYTES))):
                _check_row_count(count)
        yield following
        yield from rows


def _results(rows: _Rows, about: dict[str, Any]) -> list[tuple[Measurement, Profile | None]]:
    """Each row is checked as it is read, so a file that is no run is refused at its first."""
    results = []
    for count, (where, row) in enumerate(rows, 1):
        _check_kind(about)
        _check_row_count(count)
        if not isinstance(row, dict):
            raise InputError("its rows are not all objects")
        if count == 1 and row and "time_s" not in row and "params" not in row:
            raise InputError(run_tables.why_not_a_run(row))
        try:
            found = _measurement(row)
            if found.time_s or not found.ok:  # a row that was only predicted has neither
                results.append(
                    (found, None if row.get("kernels") is None else _profile(row, found))
                )
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    _check_kind(about)
    return results


def _started_at(measurements: list[Measurement], about: dict[str, Any]) -> str:
    """When the first row was measured, which can be long before the file was written."""
    times = []
    for text in {each.measured_at for each in measurements}:
        with suppress(ValueError, OverflowError):  # a spreadsheet may have respelled it
            time = datetime.fromisoformat(text or "")
            times.append(time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC))
    if not times:
        return printable(about.get("created_at") or "")
    return min(times).isoformat(timespec="seconds")


def _contents(file: BinaryIO, open_again: _Opener, file_name: str, declared: Declared) -> Contents:
    can_survey = file.seekable()  # a pipe can be read only once
    pieces, about = files.pieces(file, MAX_BYTES), dict[str, Any]()
    pieces = (unicodedata.normalize("NFC", _COLOURS.sub("", piece)) for piece in pieces)
    if not (head := "".join(islice(pieces, 2))).strip():
        raise InputError("it is empty")
    if (start := run_json.start(head)) is None:
        rows = run_tables.rows(chain([head], pieces), about)
    else:
        rows = run_json.rows(head, start, pieces, about)
    if can_survey:
        rows = _surveyed(rows, open_again, (run_tables if start is None else run_json).least_rows)
    if not (results := _results(rows, about)):
        raise InputError("it has no measured rows")

    # A row that was refused before it was measured does not say under what load.
    load = next((found.load for found, _ in results if found.load), "burst")
    experiment = printable(about.get("experiment") or "")
    measurements, profiles = [], {}
    for found, profile in results:
        if not (found.experiment and found.load):
            found = replace(
                found, experiment=found.experiment or experiment, load=found.load or load
            )
        if not found.experiment:
            raise InputError("it does not name the experiment of every row")
        measurements.append(found)
        if profile:
            profile = replace(profile, experiment=found.experiment)
            profiles[case_of(profile)] = profile
    if len({n for m in measurements for n in (m.experiment, m.variant, *m.params)}) > _MOST_NAMES:
        raise InputError(f"it names over {_MOST_NAMES} experiments, variants and parameters")
    if start is None:
        run_tables.drop_remarks(measurements, about["header"], declared)

    times_s = [each.time_s for each in measurements if each.time_s]
    rounded = len(times_s) > 2 and all(float(f"{time_s:.2g}") == time_s for time_s in times_s)
    run = Run(
        file_name,
        printable(about.get("name") or file_name),
        "file",
        _device(about.get("device")),
        _texts(about.get("versions")),
        printable(about.get("perfcore_version") or ""),
        _started_at(measurements, about),
        dict(Counter(each.experiment for each in measurements)),
        origin=file_name,
    )
    note = f"The times in {file_name} have two digits at most; a spreadsheet may have rounded them."
    return Contents(run, measurements, profiles, [note] * rounded, from_table=start is None)


def _read(open_file: _Opener, name: object, declared: Declared | None) -> Contents:
    try:
        with open_file() as file:
            return _contents(file, open_file, printable(name), declared or {})
    except OSError as error:
        raise InputError(f"cannot read {printable(name)}: {error.strerror}") from None
    except (InputError, RecursionError) as error:
        cause = error if isinstance(error, InputError) else "it is nested too deeply"
        raise InputError(f"cannot read {printable(name)} as a run: {cause}") from None


def parse(data: bytes, file_name: str, declared: Declared | None = None) -> Contents:
    """`declared` tells a table's parameters from the columns that a person added."""
    return _read(lambda: io.BytesIO(data), file_name, declared)


def read(path: Path, declared: Declared | None = None) -> Contents:
    return _read(lambda: path.open("rb"), path, declared)
