"""One lock per device, common to every user and every copy of the program on this machine."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from perfcore.errors import PerfcoreError

_FOLDER = Path("/tmp")  # not TMPDIR, which differs between users
_CLAIM = re.compile(r"FLOCK +\S+ +WRITE +(\d+) +\w+:\w+:(\d+) ")  # a process and an inode


def _open_shared(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in /tmp, so create only what is missing.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
    except FileExistsError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    return descriptor


def _paths(uuid: str) -> tuple[Path, Path]:
    return _FOLDER / f"perfcore-{uuid}.lock", _FOLDER / f"perfcore-{uuid}.next.lock"


def processes_ahead(uuid: str) -> list[int]:
    """Who gets the device before this process, its holder first. A container sees only its own."""
    pids = []
    with suppress(OSError):
        claims = _CLAIM.findall(Path("/proc/locks").read_text())  # a holder, then its waiters
        for path in _paths(uuid):
            inode = str(path.stat().st_ino)
            pids += [int(pid) for pid, claimed in claims if claimed == inode]
    return list(takewhile(lambda pid: pid != os.getpid(), dict.fromkeys(filter(None, pids))))


@contextmanager
def _locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    try:
        descriptor = _open_shared(path)
    except OSError as error:
        raise PerfcoreError(f"cannot open the device lock {path}: {error.strerror}") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def device_lock(uuid: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Whoever waits holds a second lock, so the holder cannot release and jump the queue."""
    lock, next_lock = _paths(uuid)
    with ExitStack() as held:
        with _locked(next_lock, on_wait):
            held.enter_context(_locked(lock, on_wait))
        yield
