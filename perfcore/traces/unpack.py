"""A file's text as UTF-8 chunks, however it was packed. No more than a chunk is held at once."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from isal import isal_zlib

from perfcore import files, units
from perfcore.errors import InputError

MAX_UNPACKED_BYTES = 4 * 10**9
MAX_EVENTS = 15_000_000
CHUNK_BYTES = 2**20

# XLA's profiler names its processes after devices. Its kernels have no category, and would pass
# for CPU operators.
_XLA_PROCESS = re.compile(rb'"name"\s*:\s*"/(?:device:[A-Z]PU|host:CPU|job:\w+/)')
_GZIP_WINDOW = 31
_TRAILER_BYTES = 8
_SURVEY_AFTER_BYTES = 2**26
_PACKED_BYTES = 2**16  # a damaged stream loses what the failing read held


class NotATraceError(InputError):
    """The message completes "FILE is not a torch.profiler trace: ..."."""


class TooLargeError(InputError):
    """The message completes "FILE ..."."""


def check_event_count(count: int) -> None:
    if count > MAX_EVENTS:
        raise TooLargeError(
            f"has more than the limit of {MAX_EVENTS:,} events; profile fewer steps"
        )


def _check_size(size_bytes: int, verb: str) -> None:
    if size_bytes > MAX_UNPACKED_BYTES:
        limit = units.size(MAX_UNPACKED_BYTES)
        raise TooLargeError(f"{verb} more than the limit of {limit}; profile fewer steps")


def _gathered(parts: Iterator[bytes]) -> Iterator[bytes]:
    """Each chunk makes the reader look again at what it holds, so none may be tiny."""
    held, size_bytes = [], 0
    for part in parts:
        held.append(part)
        if (size_bytes := size_bytes + len(part)) >= CHUNK_BYTES // 2:
            yield b"".join(held)
            held, size_bytes = [], 0
    if held:
        yield b"".join(held)


class Unpacker:
    def __init__(self, file: BinaryIO, size_bytes: int | None = None) -> None:
        """An archive's member states its size: seeking in it would unpack the archive again."""
        self._file, self._may_seek = file, size_bytes is None
        self._size_bytes = file.seek(0, io.SEEK_END) if size_bytes is None else size_bytes
        file.seek(0)
        self._packed = file.read(len(files.GZIP)) == files.GZIP
        self.fault: str | None = None  # what is wrong with the gzip stream

    @property
    def share_read(self) -> float:
        return self._file.tell() / max(self._size_bytes, 1)

    def _next_packed(self) -> bytes:
        """The checksum comes alone: if it is wrong, the call that meets it returns nothing."""
        before_checksum = self._size_bytes - _TRAILER_BYTES - self._file.tell()
        size_bytes = before_checksum if before_checksum > 0 else _TRAILER_BYTES
        return self._file.read(min(_PACKED_BYTES, size_bytes))

    def _inflate(self) -> Iterator[bytes]:
        """Every member of the gzip file, as far as it is sound."""
        stream, packed, chunk = isal_zlib.decompressobj(_GZIP_WINDOW), b"", b""
        while True:
            if stream.eof:
                packed = (stream.unused_data + self._file.read(len(files.GZIP))).lstrip(b"\0")
                if not packed.startswith(files.GZIP):
                    return
                stream = isal_zlib.decompressobj(_GZIP_WINDOW)
            elif not (packed or chunk or (packed := self._next_packed())):
                self.fault = "cut short"
                return
            try:
                chunk = stream.decompress(packed, CHUNK_BYTES)
            except isal_zlib.error:  # type: ignore[misc]  # its stub has it as an instance
                self.fault = "damaged"
                return
            packed = stream.unconsumed_tail
            if chunk:
                yield chunk

    def _bytes(self) -> Iterator[bytes]:
        self._file.seek(0)
        if self._packed:
            return _gathered(self._inflate())
        return iter(lambda: self._file.read(CHUNK_BYTES), b"")

    def _survey(self) -> None:
        """Refuse now what reading would refuse in minutes. Gzip's size field wraps at 4 GiB."""
        position, total_bytes, events = self._file.tell(), 0, 0
        for chunk in self._bytes():
            _check_size(total_bytes := total_bytes + len(chunk), "unpacks to")
            check_event_count(events := events + chunk.count(b'"ph"'))
        self._file.seek(position)

    def _within_limits(self) -> Iterator[bytes]:
        _check_size(self._size_bytes, "holds")
        total_bytes = 0
        for chunk in self._bytes():
            _check_size(total_bytes := total_bytes + len(chunk), "unpacks to")
            if self._may_seek and total_bytes - len(chunk) < _SURVEY_AFTER_BYTES <= total_bytes:
                self._survey()  # not sooner, so that a usual trace is unpacked only once
            yield chunk

    def chunks(self) -> Iterator[bytes]:
        chunks = self._within_limits()
        first = next(chunks, b"")
        if not first:
            raise NotATraceError(
                f"its gzip stream is {self.fault}" if self.fault else "it is empty"
            )
        if what := files.other_format(first):
            raise NotATraceError(f"it is {what}")
        if _XLA_PROCESS.search(first, 0, _PACKED_BYTES):
            raise NotATraceError("it is from JAX or TensorFlow; open it in XProf or Perfetto")
        yield from files.as_utf8(first, chunks)
