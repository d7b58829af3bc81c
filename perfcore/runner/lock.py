"""One lock per device, common to every user and every copy of the program on this machine."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from perfcore.errors import PerfcoreError

_FOLDER = Path("/tmp")  # not TMPDIR, which differs between users


def _open_shared(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in /tmp, so create only what is missing.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
    except FileExistsError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    return descriptor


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
    with ExitStack() as held:
        with _locked(_FOLDER / f"perfcore-{uuid}.next.lock", on_wait):
            held.enter_context(_locked(_FOLDER / f"perfcore-{uuid}.lock", on_wait))
        yield
