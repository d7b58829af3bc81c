"""A trace's events, a batch at a time.

Each chunk is cut at its last event boundary and decoded in one strict call. Only if that fails is
it taken event by event, and only the events that fail again are repaired.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from perfcore.traces import schema
from perfcore.traces.repair import BOUNDARY, BeyondRepairError, Parser, UnfinishedError, skip
from perfcore.traces.schema import Event
from perfcore.traces.unpack import NotATraceError

_MOST_HELD_BYTES = 2**24  # of the header, the footer or one event
_TAIL_BYTES = 2**14
_STRICT_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ArithmeticError)
_BARE_LIST = re.compile(rb"\s*+\[(?=\s*+\{)")
_NAMED_LIST = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_LIST_END = re.compile(rb'\]\s*+(?:\}|,\s*+"|,?\s*+\Z)')
_GAP = re.compile(rb"[\s,]*+")
_EVENT_KEY = re.compile(rb'"ph"\s*+:')


def _last_boundary(text: bytes) -> int:
    """Just past the last event that is followed by another, or 0."""
    for start in (max(0, len(text) - _TAIL_BYTES), 0):
        if ends := [match.start() + 1 for match in BOUNDARY.finditer(text, start)]:
            return ends[-1]
    return 0


class EventStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._outside = b""  # the text before and after the list of events
        self._ended = False
        self.bare = False
        self.faults: Counter[str] = Counter()  # events by what was wrong with them
        self.cut_short = False
        self.events_after_end = False

    def metadata(self, key: str) -> Any:
        """A top-level value, once the batches are read. None if it is absent or broken."""
        if match := re.search(rb'"%b"\s*:' % key.encode(), self._outside):
            with suppress(BeyondRepairError):
                return Parser(self._outside, match.end()).value(b"}")
        return None

    def _open_list(self) -> bytes:
        text = b""
        for chunk in self._chunks:
            searched, text = max(0, len(text) - _TAIL_BYTES), text + chunk
            if match := _BARE_LIST.match(text) or _NAMED_LIST.search(text, searched):
                self._outside, self.bare = text[: match.end()], match.re is _BARE_LIST
                return text[match.end() :]
            if len(text) > _MOST_HELD_BYTES:
                break
        raise NotATraceError('it has no "traceEvents" list')

    def _close_list(self, footer: bytes) -> None:
        for chunk in self._chunks:  # to the end, where gzip keeps its checksum
            if len(footer) < _MOST_HELD_BYTES:
                footer += chunk
        self._outside += footer
        self.events_after_end = bool(_EVENT_KEY.search(footer))

    def _repair(self, text: bytes, position: int) -> tuple[Event, int]:
        parser = Parser(text, position)
        if text[position : position + 1] != b"{":
            raise BeyondRepairError
        event, mistyped = schema.to_event(parser.value())
        self.faults.update(parser.faults | ({"number"} if mistyped else set()))
        return event, parser.position

    def _one_by_one(self, text: bytes, *, last: bool) -> tuple[list[Event], int]:
        """The events in `text`, and where reading stopped."""
        events: list[Event] = []
        position = 0
        while (position := skip(_GAP, text, position)) < len(text):
            if _LIST_END.match(text, position):
                self._ended = True
                break
            boundary = BOUNDARY.search(text, position)
            end = boundary.start() + 1 if boundary else len(text)
            try:
                events.append(schema.decode_event(text[position:end]))
            except _STRICT_ERRORS:
                try:
                    event, end = self._repair(text, position)
                    events.append(event)
                except BeyondRepairError as error:
                    unfinished = isinstance(error, UnfinishedError)
                    if unfinished and not last and len(text) - position < _MOST_HELD_BYTES:
                        break  # that boundary lay inside the event
                    if boundary or not (last and (unfinished or b"]" not in text[position:])):
                        self.faults["unreadable"] += 1
            position = end
        return events, position

    def _decode(self, text: bytes, *, last: bool) -> tuple[list[Event], int]:
        try:
            return schema.decode_events(b"[%b]" % text[skip(_GAP, text, 0) :]), len(text)
        except _STRICT_ERRORS:
            return self._one_by_one(text, last=last)

    def batches(self) -> Iterator[list[Event]]:
        text, last = self._open_list(), False
        while not (last or self._ended):
            chunk = next(self._chunks, None)
            text, last = text + (chunk or b""), chunk is None
            end = len(text) if last else _last_boundary(text)
            if not end and len(text) > _MOST_HELD_BYTES:
                end = len(text)
            events, position = self._decode(text[:end], last=last)
            text = text[position:]
            yield events
        self._close_list(text)
        self.cut_short = not self._ended or self._outside.count(b"{") > self._outside.count(b"}")
