"""Users' files: read as text within a limit, and written whole or not at all."""

import codecs
import errno
import gzip
import io
import itertools
import json
import os
import secrets
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
from charset_normalizer import from_bytes

from perfcore import units
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.escapes import printable

GZIP = b"\x1f\x8b"
_CHUNK_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; unpack it first",
    b"\xfd7zXZ": "packed with xz; unpack it first",
    b"BZh9": "packed with bzip2; unpack it first",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"),
        "a pickle, such as a memory snapshot; open that at pytorch.org/memory_viz",
    ),
    b"GGUF\x03": "a GGUF file of weights; give the model's config.json",
    b"SQLite format": "a database, such as perfcore's own store or an Nsight Systems export; "
    "open that in Nsight Systems, or record with torch.profiler",
    b"NVIDIA Tegra Profiler": "an Nsight Systems report; open it there, or record with "
    "torch.profiler",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself",
}


def home() -> Path:
    """The folder of the user's results, calibrations and cards."""
    folder = os.environ.get("PERFCORE_HOME") or platformdirs.user_data_dir("perfcore")
    try:
        return Path(folder).expanduser()
    except RuntimeError:
        shown = quoted(folder)
        raise InputError(f"PERFCORE_HOME is {shown}, and no such user has a home") from None


def other_format(start: bytes) -> str | None:
    """What a file that begins so is, if it is one that users give us by mistake."""
    if start[257:263] in (b"ustar\0", b"ustar "):
        return "a tar archive; unpack it first"
    return next((what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic)), None)


def decode(data: bytes) -> str:
    """The text, with Unix line ends, and without NULs or DOS's end-of-file mark."""
    # Tables and JSON do not look like prose, so the library's scoring of prose is all but off.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=100,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    assert match is not None  # any bytes are Latin-1
    text = str(match).replace("\0", "").rstrip("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_utf8(first: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """For a file that is too large to hold. What may be UTF-8 already is untouched."""
    encoding, chunks = json.detect_encoding(first), itertools.chain([first], rest)
    if encoding == "utf-8":
        return chunks
    return (text.encode() for text in codecs.iterdecode(chunks, encoding, "replace"))


def _chunks(file: BinaryIO, most_bytes: int) -> Iterator[bytes]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    source = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(GZIP) else buffered
    total_bytes = 0
    try:
        while chunk := source.read(_CHUNK_BYTES):
            if not total_bytes and (what := other_format(chunk)):
                raise InputError(f"it is {what}")
            if (total_bytes := total_bytes + len(chunk)) > most_bytes:
                raise InputError(f"it is larger than the limit of {units.size(most_bytes)}")
            yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError("its gzip stream is damaged or cut short") from None


def pieces(file: BinaryIO, most_bytes: int) -> Iterator[str]:
    """The text of a file, gzipped or not, about 1 MiB at a time.

    A refusal completes "cannot read FILE: ...".
    """
    chunks, held = _chunks(file, most_bytes), b""
    for chunk in as_utf8(next(chunks, b""), chunks):
        data = held + chunk
        end = max(data.rfind(b"\n"), data.rfind(b",")) + 1 or len(data)  # not inside a character
        held = data[end:]
        yield decode(data[:end])
    yield decode(held)


def text_of(data: bytes, most_bytes: int) -> str:
    return "".join(pieces(io.BytesIO(data), most_bytes))


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Whatever is wrong with the file or its content becomes one line that names it."""
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {printable(path, None)}: {cause}") from None


def read_text(path: Path, most_bytes: int) -> str:
    with opened(path) as file:
        return "".join(pieces(file, most_bytes))


def check_destination(path: Path) -> None:
    """Refuse before measuring what could not be saved afterwards."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, data: bytes, old: os.stat_result | None) -> None:
    scratch = path.with_name(f".perfcore-{secrets.token_hex(6)}.part")
    try:
        with scratch.open("xb") as file:
            if old:
                with suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                with suppress(OSError):  # some file systems have no modes
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _overwrite(path: Path, data: bytes) -> None:
    """Room is claimed first, so that a full disk leaves the old content."""
    with path.open("r+b") as file:
        old_bytes = file.seek(0, io.SEEK_END)
        try:
            os.posix_fallocate(file.fileno(), 0, max(len(data), 1))
        except OSError:
            file.truncate(old_bytes)
            raise
        file.seek(0)
        file.write(data)
        file.truncate()


def write(path: Path, content: str | bytes) -> None:
    """Whole or not at all, through a symlink, and keeping the mode. A `.gz` name gzips text."""
    data = content if isinstance(content, bytes) else content.encode(errors="replace")
    if isinstance(content, str) and path.suffix.lower() == ".gz":
        data = gzip.compress(data, mtime=0)
    check_destination(path)
    try:
        old = path.stat() if path.exists() else None
        if str(path).startswith(_DESCRIPTORS) or (old and not stat.S_ISREG(old.st_mode)):
            path.write_bytes(data)  # a pipe or a device has nothing to keep
            return
        try:
            _replace(Path(os.path.realpath(path)), data, old)
        except OSError as error:
            # The file is in a folder that is not ours, or is itself mounted into a container.
            if not (old and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)):
                raise
            _overwrite(path, data)
    except OSError as error:
        raise PerfcoreError(f"cannot write {path}: {error.strerror}") from error
