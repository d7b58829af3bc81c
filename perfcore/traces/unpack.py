"""A file's text as UTF-8 chunks, however it was packed. No more than a chunk is held at once."""

import io
from collections.abc import Iterator
from typing import BinaryIO

from isal import isal_zlib

from perfcore import files, units
from perfcore.errors import InputError

MAX_UNPACKED_BYTES = 4 * 10**9
CHUNK_BYTES = 2**20

_GZIP_WINDOW = 31
_TRAILER_BYTES = 8
_MOST_GZIP_RATIO = 1032  # deflate's best: 258 bytes for two bits
_PACKED_BYTES = 2**16  # a damaged stream loses what the failing read held


class NotATraceError(InputError):
    """The message completes "FILE is not a torch.profiler trace: ..."."""


class TooLargeError(InputError):
    """The message completes "FILE ..."."""


class Unpacker:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size_bytes = file.seek(0, io.SEEK_END)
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
        return self._inflate() if self._packed else iter(lambda: self._file.read(CHUNK_BYTES), b"")

    def _check_size(self) -> None:
        """Gzip's own size field wraps at 4 GiB and covers one member, so the bytes are counted."""
        limit = f"the limit of {units.size(MAX_UNPACKED_BYTES)}; profile fewer steps"
        if self._size_bytes > MAX_UNPACKED_BYTES:
            raise TooLargeError(f"holds {units.size(self._size_bytes)}, more than {limit}")
        if self._packed and self._size_bytes * _MOST_GZIP_RATIO > MAX_UNPACKED_BYTES:
            total_bytes = 0
            for chunk in self._bytes():
                total_bytes += len(chunk)
                if total_bytes > MAX_UNPACKED_BYTES:
                    raise TooLargeError(f"unpacks to more than {limit}")

    def chunks(self) -> Iterator[bytes]:
        self._check_size()
        chunks = self._bytes()
        first = next(chunks, b"")
        if not first:
            raise NotATraceError(
                f"its gzip stream is {self.fault}" if self.fault else "it is empty"
            )
        if what := files.other_format(first):
            raise NotATraceError(f"it is {what}")
        yield from files.as_utf8(first, chunks)
