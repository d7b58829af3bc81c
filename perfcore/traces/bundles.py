"""The traces in a file, a folder or an archive. An archive is read where it lies."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from perfcore import units
from perfcore.errors import InputError, first_line, quoted
from perfcore.traces import files
from perfcore.traces.model import Trace
from perfcore.traces.reader import Progress, read, read_path
from perfcore.traces.unpack import MAX_UNPACKED_BYTES, NotATraceError

# zipfile raises RuntimeError for a password, and for a compression that it lacks.
_ARCHIVE_FAULTS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
)
_MOST_NOTICES = 5


class _Member(NamedTuple):
    name: str  # its path inside the folder or archive
    read: Callable[[Progress], Trace]


def _packed(open_file: Callable[[], Any], name: str, size_bytes: int, progress: Progress) -> Trace:
    with open_file() as file:
        return read(file, name, progress, size_bytes=size_bytes)


def _members(label: str, entries: Iterable[tuple[str, int, Callable[[], Any]]]) -> list[_Member]:
    """The sizes are checked as they are listed, since listing a tar file unpacks it."""
    members, total_bytes = [], 0
    for count, (name, size_bytes, open_file) in enumerate(entries, 1):
        files.check_entries(count, label)
        if (total_bytes := total_bytes + size_bytes) > MAX_UNPACKED_BYTES:
            limit = units.size(MAX_UNPACKED_BYTES)
            raise InputError(f"{label} unpacks to more than the limit of {limit}; pick some ranks")
        if files.may_be_a_trace(name := name.removeprefix("./")):
            members.append(_Member(name, partial(_packed, open_file, name, size_bytes)))
    return members


@contextmanager
def _archive(path: Path, label: str) -> Iterator[list[_Member] | None]:
    """None where the file is no archive."""
    try:
        if path.is_file() and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as zipped:
                infos = zipped.infolist()
                yield _members(
                    label, ((i.filename, i.file_size, partial(zipped.open, i)) for i in infos)
                )
        elif path.is_file() and tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                named = ((i.name if i.isfile() else "", i) for i in tar)  # no link is followed
                yield _members(label, ((n, i.size, partial(tar.extractfile, i)) for n, i in named))
        else:
            yield None
    except _ARCHIVE_FAULTS as error:
        raise InputError(f"cannot read {label}: {first_line(error)}") from None


def _traces_among(members: list[_Member], label: str, progress: Progress) -> list[Trace]:
    """Those nearest the top: deeper folders beside a run's own files hold other runs."""
    traces, left_out = [], []

    def depth(member: _Member) -> int:
        return member.name.count("/")

    def advance(number: int, count: int, share: float) -> None:
        progress((number + share) / count)

    for _, found in groupby(sorted(members, key=depth), key=depth):
        files.check_count(len(level := list(found)))
        for number, member in enumerate(level):
            try:
                traces.append(member.read(partial(advance, number, len(level))))
            except NotATraceError as error:
                left_out.append(str(error))
        if traces:
            notices = [f"Left out: {why}." for why in left_out[:_MOST_NOTICES]]
            for trace in traces:
                trace.notices.extend(notices)
            return traces
    raise InputError(left_out[0] if left_out else f"{label} has no .json or .json.gz file")


def read_all(path: Path, label: str = "", progress: Progress = lambda share: None) -> list[Trace]:
    """Among several files, one that is no trace is left out with a notice."""
    shown = quoted(label or path.name, 120)
    if path.is_dir():
        names = {str(file.relative_to(path)): file for file in files.expand([path])}
        members = [_Member(name, partial(read_path, file, name)) for name, file in names.items()]
        return _traces_among(members, shown, progress)
    with _archive(path, shown) as packed:
        if packed is not None:
            return _traces_among(packed, shown, progress)
    return [read_path(path, label, progress)]
