"""Users' text, made to stay text in a terminal, a spreadsheet and Markdown, and read back."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from tabulate import tabulate

from perfcore import units

# Where a formula could start: in a locale with decimal commas, a semicolon begins a new cell.
_BEFORE_FORMULA = r"""(?=[\s'"]{0,99}+[-=+@])"""
_FORMULA_START = re.compile(rf"(^|;){_BEFORE_FORMULA}", re.MULTILINE)
_FORMULA_GUARD = re.compile(rf"(^|;)'{_BEFORE_FORMULA}", re.MULTILINE)
# An underscore inside a word is plain text, so column names stay readable.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def printable(text: object, longest: int | None = 200) -> str:
    """On one line, without the control characters that a terminal would obey."""
    line = str(text)
    line = " ".join(line[: longest and 100 * longest].split())
    line = units.clipped(line, longest) if longest else line
    return without_controls(line)


def without_controls(text: str) -> str:
    """Lines and spaces stay as they are."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else "\ufffd" for c in text)


def terminal_table(rows: Iterable[Mapping[str, Any]]) -> str:
    """Each row's keys are the headings."""
    cells = [
        {name: "" if cell is None else printable(cell, None) for name, cell in row.items()}
        for row in rows
    ]
    return tabulate(cells, "keys", disable_numparse=True)


@lru_cache(maxsize=1024)  # most cells repeat the row above
def to_csv(text: str) -> str:
    """A whole cell. Spreadsheets take what follows an apostrophe as text."""
    lines = (printable(line, None) for line in text.splitlines())
    cell = _FORMULA_START.sub(r"\1'", "\n".join(lines))
    return '"{}"'.format(cell.replace('"', '""')) if re.search('[",;\n]', cell) else cell


def from_csv(cell: str) -> str:
    """Of a cell that a CSV reader has already unquoted."""
    return _FORMULA_GUARD.sub(r"\1", cell) if "'" in cell else cell


@lru_cache(maxsize=1024)
def to_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text, None))


def from_markdown(cell: str) -> str:
    return re.sub(r"\\(.)", r"\1", cell) if "\\" in cell else cell
