"""A forgiving parser for one JSON value, for the events that a strict one refuses.

The profiler writes names and numbers without escaping them. So a string ends at the first quote
that is followed by what can follow a string there, and a bare word such as `inf` is unknown.
"""

import json
import re
from decimal import Decimal
from typing import Any

# Between two events. It cannot occur inside a well-formed string.
BOUNDARY = re.compile(rb'\}\s*+,?\s*+(?=\{\s*+"[\w ]{1,40}"\s*+:)')

_MOST_DEPTH = 24
_MOST_VALUES = 50_000  # in one event
_SPACE = re.compile(rb"\s*+")
_GAP = re.compile(rb"[\s,]*+")
_KEY = re.compile(rb'"((?:[^"\\\n]|\\.){0,200}+)"\s*+:\s*+')
_SOUND_STRING = re.compile(rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"')
_NUMBER = re.compile(rb"-?[0-9]{1,40}(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,3})?")
_WORD = re.compile(rb'[^,\]}{\["]*+')
_CONSTANTS = {b"true": True, b"false": False, b"null": None}
_CLOSERS = rb'(?:,\s*+)?[\]}](?:\s*+[\]}])*+\s*+(?:,\s*+(?:["{\[]|\Z)|\{\s*+"|\Z)'
# A closing quote with what may follow it, in an object and in an array.
_STRING_END = {
    b"}": re.compile(rb'"\s*+(?:,\s*+"[^"\n]{0,200}+"\s*+:|(?=,?\s*+\})' + _CLOSERS + b")"),
    b"]": re.compile(rb'"\s*+(?:,\s*+["\[{0-9tfn-]|(?=,?\s*+\])' + _CLOSERS + b")"),
}


class BeyondRepairError(Exception):
    pass


class UnfinishedError(BeyondRepairError):
    """The text ended inside the value."""


def skip(pattern: re.Pattern[bytes], text: bytes, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


class Boundaries:
    """Finds where the event at a position ends, without searching the same text twice."""

    def __init__(self, text: bytes) -> None:
        self._text, self._searched = text, range(0)
        self._end: int | None = None

    def after(self, position: int) -> int | None:
        if position not in self._searched:
            found = BOUNDARY.search(self._text, position)
            self._end = found.start() + 1 if found else None
            self._searched = range(position, self._end or len(self._text))
        return self._end


class Parser:
    """Parses `text` from `position`, which it leaves after the value."""

    def __init__(self, text: bytes, position: int, boundaries: Boundaries | None = None) -> None:
        self._text, self.position = text, position
        self.faults: set[str] = set()  # "text", "encoding" and "number"
        self._values = 0
        self._boundaries = boundaries or Boundaries(text)

    def _fail(self) -> BeyondRepairError:
        return BeyondRepairError() if self.position < len(self._text) else UnfinishedError()

    def _decode(self, raw: bytes) -> str:
        try:
            return raw.decode()
        except UnicodeDecodeError:
            self.faults.add("encoding")
            return raw.decode(errors="replace")

    def _string(self, closer: bytes) -> str:
        text, start, ending = self._text, self.position, _STRING_END[closer]
        sound = _SOUND_STRING.match(text, start)
        if sound and ending.match(text, sound.end() - 1):
            self.position = sound.end()
            # An escaped half of a surrogate pair could not be written out again.
            return str(json.loads(self._decode(sound[0]))).encode(errors="replace").decode()
        # A broken string never takes the next event with it.
        boundary = self._boundaries.after(start)
        end = ending.search(text, start + 1, boundary or len(text))
        if end is None:
            raise BeyondRepairError if boundary else UnfinishedError
        self.faults.add("text")
        self.position = end.start() + 1
        return self._decode(text[start + 1 : end.start()])

    def _word(self) -> Any:
        start, self.position = self.position, skip(_WORD, self._text, self.position)
        word = self._text[start : self.position].strip()
        if self._text[self.position : self.position + 1] not in (b",", b"]", b"}"):
            raise self._fail()
        if _NUMBER.fullmatch(word):
            return Decimal(word.decode())
        if word not in _CONSTANTS:
            self.faults.add("number")
        return _CONSTANTS.get(word)

    def _more(self, closer: bytes) -> bool:
        """Move to the next item of a container, or past its end."""
        self.position = skip(_GAP, self._text, self.position)
        here = self._text[self.position : self.position + 1]
        if here == closer:
            self.position += 1
            return False
        if here in (b"", b"]", b"}"):
            raise self._fail()
        return True

    def _object(self, depth: int) -> dict[str, Any]:
        members = {}
        while self._more(b"}"):
            key = _KEY.match(self._text, self.position)
            if key is None:
                raise self._fail()
            self.position = key.end()
            members[self._decode(key[1])] = self.value(b"}", depth)
        return members

    def value(self, closer: bytes = b"]", depth: int = 0) -> Any:
        """`closer` ends the container that the value is in."""
        self._values += 1
        if depth > _MOST_DEPTH or self._values > _MOST_VALUES:
            raise BeyondRepairError
        self.position = skip(_SPACE, self._text, self.position)
        opener = self._text[self.position : self.position + 1]
        if opener == b'"':
            return self._string(closer)
        if opener not in (b"{", b"["):
            return self._word()
        self.position += 1
        if opener == b"{":
            return self._object(depth + 1)
        items = []
        while self._more(b"]"):
            items.append(self.value(b"]", depth + 1))
        return items
