"""A JSON run file, a row at a time, so that no more than one row's text is held."""

import json
import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from perfcore.errors import InputError
from perfcore.results import schema

# Of one row, which can hold a profiler's trace, or of one of the document's other members.
_MOST_CHARS = 15_000_000
_MOST_VALUES = 1_500_000
_MOST_MEMBERS = 100
_ABOUT = {"format_version", "experiment", "name", "source", "device", "created_at"}
_ABOUT |= {"perfcore_version", "versions"}
_MARK = re.compile(r"\S")


def start(head: str) -> int | None:
    """Where the JSON begins, past progress lines or a Markdown fence. None for a table."""
    if found := re.search(r'^\s{0,9}\{\s*"format_version"', head[:100_000], re.MULTILINE):
        return found.start()
    return 0 if re.match(r"\s*+[{\[]\s*+[\"'{}\[\]/]", head) else None


def least_rows(pieces: Iterator[str]) -> Iterator[int]:
    """For each piece, without parsing it. A row has one status, and nothing else has any."""
    return (piece.count('"status":') for piece in pieces)


class _Scanner:
    def __init__(self, text: str, position: int, pieces: Iterator[str]) -> None:
        self._text, self._position, self._pieces = text, position, pieces
        self._lines_before = 0

    def _read_more(self) -> bool:
        """As much again as is held, so that a long value is not parsed many times."""
        self._lines_before += self._text.count("\n", 0, self._position)
        held = self._text[self._position :]
        more = list(islice(self._pieces, 1 + len(held) // 2**20))
        self._text, self._position = "".join([held, *more]), 0
        values = sum(map(self._text.count, ",[{")) if len(held) > 2**20 else 0
        if len(held) > _MOST_CHARS or values > _MOST_VALUES:
            raise InputError(f"the value at line {self._lines_before + 1} is too large for a run")
        return bool(more)

    def _broken(self, position: int, cause: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        return InputError(f"its JSON is broken at line {line}: {cause}")

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while not (mark := _MARK.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._position = mark.start()
        return mark[0]

    def take(self, *expected: str) -> str:
        if (mark := self.peek()) not in expected:
            raise self._broken(self._position, f"expected {' or '.join(map(repr, expected))}")
        self._position += len(mark)
        return mark

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._position = schema.DECODER.raw_decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                broken = self._broken(error.pos, error.msg)
                cut = error.pos >= len(self._text) - 8 or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise broken from None
            except ValueError:
                raise InputError("its JSON holds too long a number") from None

    def items(self, opener: str, closer: str) -> Iterator[int]:
        """Stops before each item of a list or an object, for the caller to read it."""
        self.take(opener)
        if self.peek() == closer:
            self.take(closer)
            return
        for number in count(1):
            yield number
            if self.take(",", closer) == closer:
                return


def rows(
    head: str, position: int, pieces: Iterator[str], about: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Each row with its place. The document's other members go into `about` as they are met."""
    scanner, has_rows = _Scanner(head, position, pieces), False
    if scanner.peek() == "[":
        raise InputError("its JSON is a list, and a run file is an object with `rows`")
    for _ in islice(scanner.items("{", "}"), _MOST_MEMBERS):
        if scanner.peek() != '"':
            scanner.take('"')
        name = scanner.value()
        scanner.take(":")
        if name == "traceEvents":
            break
        if name == "rows" and scanner.peek() == "[":
            has_rows = True
            yield from ((f"row {number}", scanner.value()) for number in scanner.items("[", "]"))
        elif name in _ABOUT:
            about[name] = scanner.value()
        else:
            scanner.value()
    if not has_rows:
        raise InputError("its JSON has no `rows`, so it is not a run file")
    if scanner.peek() not in ("", "`"):  # the end of a Markdown fence
        raise InputError("more follows the end of its JSON")
