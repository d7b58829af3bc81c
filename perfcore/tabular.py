"""A CSV or Markdown table, read however a person or a spreadsheet saved it, a line at a time."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from perfcore import escapes
from perfcore.errors import InputError

_MARKDOWN = "markdown"
_MARKDOWN_RULE = re.compile(r" *\|[ :]*---")
_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARS = 2_000_000
_MOST_COLUMNS = 1000
_MOST_LINES = 1_100_000  # a spreadsheet can save every one of its 1,048,576 rows
_LONGEST_ROW = 1_000_000
_TOO_LONG = f"has over {_LONGEST_ROW:,} characters"
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$|#+$)")  # not a spreadsheet's #N/A, #DIV/0! or ####

_Line = tuple[int, str]  # its number and text


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column, as far as the line goes
    width: int  # how many cells it has, without empty ones past the last column
    commented: bool  # it begins with a #


class Table(NamedTuple):
    header: list[str]  # empty if no line names a known column
    rows: Iterator[Row]
    notes: dict[str, str]  # the `- name: value` list under a Markdown table, once it is read


@lru_cache(maxsize=1024)
def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def numbered_lines(pieces: Iterable[str]) -> Iterator[_Line]:
    """Only those that hold more than separators."""
    number, held = 0, ""
    for piece in pieces:
        *lines, held = (held + piece).split("\n")
        if number + len(lines) > _MOST_LINES:
            raise InputError(f"it has more than the limit of {_MOST_LINES:,} lines")
        yield from (each for each in enumerate(lines, number + 1) if each[1].strip(",;\t| "))
        number += len(lines)
        if len(held) > _LONGEST_ROW:
            raise InputError(f"line {number + 1} {_TOO_LONG}")
    yield number + 1, held


def _csv_cells(lines: Iterable[_Line], separator: str) -> Iterator[tuple[int, list[str]]]:
    number = length = 0

    def texts() -> Iterator[str]:
        nonlocal number, length
        for number, text in lines:
            if (length := length + len(text)) > _LONGEST_ROW:  # quotes can join many lines
                raise InputError(f"line {number} {_TOO_LONG}")
            yield text + "\n"

    try:
        for cells in csv.reader(texts(), delimiter=separator, skipinitialspace=True):
            length = 0
            yield number, cells
    except csv.Error as error:
        raise InputError(f"line {number}: {error}") from None


def _markdown_cells(
    lines: Iterable[_Line], notes: dict[str, str]
) -> Iterator[tuple[int, list[str]]]:
    for number, line in lines:
        if line.lstrip().startswith("|") and line.strip("|:- "):
            yield number, re.findall(r"\|((?:[^|\\]++|\\.)*+)", line.strip().removesuffix("|"))
        elif note := re.match(r"[-*] (\w+): (.*)", line):
            notes[note[1]] = escapes.from_markdown(note[2].strip())


def _split(
    lines: Iterable[_Line], separator: str, notes: dict[str, str]
) -> Iterator[tuple[int, list[str]]]:
    markdown = separator == _MARKDOWN
    unescaped = escapes.from_markdown if markdown else escapes.from_csv
    for number, cells in (
        _markdown_cells(lines, notes) if markdown else _csv_cells(lines, separator)
    ):
        kept = [cell and unescaped(cell.strip()) for cell in cells[:_MOST_COLUMNS]]
        if any(cells[_MOST_COLUMNS:]):
            raise InputError(f"line {number} has more than {_MOST_COLUMNS:,} columns")
        if any(kept):
            yield number, kept


def _start(lines: Iterator[_Line]) -> list[_Line]:
    """Enough of the first lines to hold the header."""
    start, length = [], 0
    for line in islice(lines, 100 * _HEADER_WITHIN_LINES):
        start.append(line)
        if (length := length + len(line[1])) > _HEADER_WITHIN_CHARS:
            break
    return start


def _find_header(start: list[_Line], known: Collection[str]) -> tuple[int, str, list[str]]:
    """The line that names the most known columns, under any separator."""
    most, best = 0, (0, ",", list[str]())
    is_markdown = any(_MARKDOWN_RULE.match(text) for _, text in start)
    for separator in [_MARKDOWN] if is_markdown else _SEPARATORS:
        lines = (each for each in _split(start, separator, {}) if not _COMMENT.match(each[1][0]))
        with suppress(InputError):  # under the wrong separator, a line can be anything
            for number, cells in islice(lines, _HEADER_WITHIN_LINES):
                names = [column_name(cell) for cell in cells]
                named = sum(name in known for name in names)
                # Split at spaces, a title such as "m n k sweep" would pass for a header.
                if named > most and (separator != " " or named == sum(map(bool, names))):
                    most, best = named, (number, separator, names)
    return best


def _rows(lines: Iterator[tuple[int, list[str]]], header: list[str]) -> Iterator[Row]:
    for number, cells in lines:
        width = len(cells) if any(cells[len(header) :]) else min(len(cells), len(header))
        # Files that were joined end to end repeat their header.
        if not all(column_name(cell) == name for cell, name in zip(cells, header, strict=False)):
            named = dict(zip(header, cells, strict=False))
            yield Row(number, named, width, bool(_COMMENT.match(cells[0])))


def read(pieces: Iterable[str], known: Collection[str]) -> Table:
    """Title rows, blank rows, the separator and the letter case of the header do not matter."""
    lines, notes = numbered_lines(pieces), dict[str, str]()
    start = _start(lines)
    number, separator, header = _find_header(start, known)
    while header and not header[-1]:
        header.pop()
    if twice := [name for name, count in Counter(header).items() if count > 1 and name in known]:
        raise InputError(f"it has two columns named {twice[0]}")
    body = chain((line for line in start if line[0] > number), lines)
    return Table(header, _rows(_split(body, separator, notes), header), notes)
