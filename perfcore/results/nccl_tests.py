"""Timings of collectives: what nccl-tests prints, or a table of its results."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from perfcore import tabular
from perfcore.costmodel.counts.collectives import COLLECTIVES, Collective
from perfcore.errors import InputError, quoted
from perfcore.escapes import printable

MAX_BYTES = 2_000_000
_MOST_LINES = 20_000
_COLUMNS = ("collective", "ranks", "size_bytes", "time_s")  # and, if it has several cards, gpu
_TEST = re.compile(r"(?:test starting: |^[^#]*?)\b(\w+)_perf")  # or the command, in a transcript
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s.*\]\s*(.*)")
# The size, count, type, reduction, root (in newer versions) and out-of-place microseconds.
_RESULT = re.compile(r"\s*(\d+)\s+\d+\s+[a-z]\w*\s+(?:[a-z]+\s+)?(?:-1\s+)?([\d.]+(?:e\+\d+)?)\s")


class Timed(NamedTuple):
    gpu: str
    call: Collective
    time_s: float


def _in_seconds(microseconds: str) -> str:
    digits, _, exponent = microseconds.partition("e+")  # a time that is too wide has one
    return f"{digits}e{int(exponent or 0) - 6}"


def _log_rows(text: str) -> Iterator[tabular.Row]:
    cells: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if test := _TEST.search(line[:200]):
            cells["collective"] = test[1]
        elif rank := _RANK.match(line[:200]):
            cells |= {"ranks": str(int(rank[1]) + 1), "gpu": rank[2].strip()}
        elif (result := _RESULT.match(line[:200])) and int(result[1]):
            timed = cells | {"size_bytes": result[1], "time_s": _in_seconds(result[2])}
            yield tabular.Row(number, timed, len(timed), False)


def _number(row: tabular.Row, column: str) -> float:
    text = row.cells.get(column, "")
    try:
        if 1e-9 < (number := float(text.replace(",", "."))) < 1e15:
            return number
    except ValueError:
        pass
    raise InputError(f"line {row.line}: {column} must be a positive number, got {quoted(text)}")


def parse(text: str, unnamed: str = "all_reduce") -> list[Timed]:
    """Older versions of nccl-tests do not print which test ran, so it is taken to be `unnamed`."""
    if text.count("\n") > _MOST_LINES:
        raise InputError(f"it has more than the limit of {_MOST_LINES:,} lines")
    table = tabular.read([text], ("gpu", *_COLUMNS))
    rows = table.rows if set(_COLUMNS) <= set(table.header) else _log_rows(text)
    timings = []
    for row in rows:
        name = row.cells.get("collective", unnamed).lower().replace("alltoall", "all_to_all")
        if name in COLLECTIVES and not row.commented:
            call = Collective(name, _number(row, "size_bytes"), math.ceil(_number(row, "ranks")))
            gpu = printable(row.cells.get("gpu", ""))
            timings.append(Timed(gpu, call, _number(row, "time_s")))
    if not timings:
        raise InputError(
            f"it has no timing of {', '.join(COLLECTIVES)}; give the output of nccl-tests, or a "
            f"table with the columns {', '.join(_COLUMNS)}"
        )
    return timings
