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
from perfcore.traces.repair import (
    BOUNDARY,
    BeyondRepairError,
    Boundaries,
    Parser,
    UnfinishedError,
    skip,
)
from perfcore.traces.schema import Event
from perfcore.traces.unpack import NotATraceError

_MOST_HELD_BYTES = 2**24  # of the header, the footer or one event
_MOST_BATCH_BYTES = 2**22  # more is held only where boundaries are lacking
# With no event among them, reading ends after this many other things, or this much text.
_MOST_JUNK, _MOST_JUNK_BYTES = 100_000, 2**25
_MOST_JUNK_AT_FIRST = 1000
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


def _is_real(event: Event | None) -> bool:
    """Only such an event is a reason to read on."""
    return bool(event and event.ph and event.ts is not None)


class EventStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._outside = b""  # the text before and after the list of events
        self._ended = False
        self.bare = False
        self.faults: Counter[str] = Counter()  # events by what was wrong with them
        self.cut_short = False
        self.events_after_end = False
        self.gave_up = False
        self._patience = _MOST_JUNK_AT_FIRST  # how many more things may fail to be events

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
            if len(footer := footer + chunk) > _MOST_HELD_BYTES:
                break
        self._outside += footer
        self.events_after_end = bool(_EVENT_KEY.search(footer))

    def _repair(self, text: bytes, position: int, boundaries: Boundaries) -> tuple[Event, int]:
        parser = Parser(text, position, boundaries)
        if text[position : position + 1] != b"{":
            raise BeyondRepairError
        event, mistyped = schema.to_event(parser.value())
        self.faults.update(parser.faults | ({"number"} if mistyped else set()))
        return event, parser.position

    def _count_junk(self, things: int, *, beside_an_event: bool) -> None:
        self._patience = _MOST_JUNK if beside_an_event else self._patience - things

    def _one_by_one(self, text: bytes, *, last: bool) -> tuple[list[Event], int]:
        """The events in `text`, and where reading stopped."""
        events: list[Event] = []
        position, boundaries = 0, Boundaries(text)
        while self._patience > 0 and (position := skip(_GAP, text, position)) < len(text):
            if _LIST_END.match(text, position):
                self._ended = True
                break
            end = (boundary := boundaries.after(position)) or len(text)
            event = None
            try:
                event = schema.decode_event(memoryview(text)[position:end])
            except _STRICT_ERRORS:
                try:
                    event, end = self._repair(text, position, boundaries)
                except BeyondRepairError as error:
                    unfinished = isinstance(error, UnfinishedError)
                    if unfinished and not last and len(text) - position < _MOST_HELD_BYTES:
                        break  # that boundary lay inside the event
                    if boundary or not (last and (unfinished or b"]" not in text[position:])):
                        self.faults["unreadable"] += 1
            events += [event] if event else []
            self._count_junk(1, beside_an_event=_is_real(event))
            position = end
        return events, position

    def _decode(self, text: bytes, *, last: bool) -> tuple[list[Event], int]:
        if len(text) < _MOST_BATCH_BYTES:
            with suppress(*_STRICT_ERRORS):
                events = schema.decode_events(b"[%b]" % text[skip(_GAP, text, 0) :])
                self._count_junk(len(events), beside_an_event=any(map(_is_real, events)))
                return events, len(text)
        return self._one_by_one(text, last=last)

    def _more(self, least_bytes: int) -> bytes:
        """At least a chunk, unless the file has ended."""
        parts = []
        for chunk in self._chunks:
            parts.append(chunk)
            if (least_bytes := least_bytes - len(chunk)) < 0:
                break
        return b"".join(parts)

    def batches(self) -> Iterator[list[Event]]:
        text, last, any_event, junk_bytes = self._open_list(), False, False, 0
        events: list[Event] | None = None
        while not (last or self._ended):
            # While one event goes on, what is held doubles, so it is not searched many times.
            more = self._more(len(text) if events == [] else 0)
            text, last = text + more, not more
            if len(text) > _MOST_BATCH_BYTES and b'"ph"' not in text and not any_event:
                self.gave_up = True
                return
            end = len(text) if last else _last_boundary(text)
            if not end and len(text) > _MOST_HELD_BYTES:
                end = len(text)
            events, position = self._decode(text[:end], last=last)
            text = text[position:]
            yield events
            any_event |= bool(events)
            junk_bytes = 0 if any(map(_is_real, events)) else junk_bytes + len(more)
            if self._patience <= 0 or junk_bytes > _MOST_JUNK_BYTES:
                self.gave_up = True
                return
        self._close_list(text)
        self.cut_short = not self._ended or self._outside.count(b"{") > self._outside.count(b"}")
