"""Running a user's code so that a hang, a print or an error names its line."""

import io
import signal
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from perfcore.errors import first_line, quoted
from perfcore.plugins.snapshot import PluginError, Snapshot, place


class _Overdue(BaseException):
    """Not an `Exception`, which the user's code might catch and carry on."""


def _innermost(snapshot: Snapshot, frames: Iterable[tuple[FrameType, int]]) -> str | None:
    own = {str(module.path) for module in snapshot.modules.values()}
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((place(path, line) for path, line in lines if path in own), None)


def raised_at(snapshot: Snapshot, error: BaseException, otherwise: str = "") -> str:
    frames = list(traceback.walk_tb(error.__traceback__))
    return _innermost(snapshot, reversed(frames)) or otherwise or snapshot.path.name


def described(snapshot: Snapshot, error: BaseException, otherwise: str = "") -> str:
    """The error on one line, after the user's last line on the way to it, if it has one."""
    if isinstance(error, PluginError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{place(error.filename, error.lineno)}: {type(error).__name__}: {error.msg}"
    cause = first_line(error).removesuffix(": no message")
    if hasattr(error, "error_message"):  # Triton's compiler quotes the kernel, and then says why
        root = error
        while root.__cause__:
            root = root.__cause__
        cause = f"{cause} {str(root).strip().splitlines()[-1].strip()[:200]}"
    return f"{raised_at(snapshot, error, otherwise)}: {cause}"


@contextmanager
def time_limit(snapshot: Snapshot, limit_s: float, doing: str) -> Iterator[None]:
    """Interrupts Python code and sleeps. The parent ends a process that is stuck elsewhere."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _Overdue

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, limit_s)
    try:
        yield
    except _Overdue as error:
        where = raised_at(snapshot, error)
        raise PluginError(f"{where}: still {doing} after {limit_s:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class Printed(io.TextIOBase):
    """Stands in for standard output, and keeps where the first thing written to it came from."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.first = ""

    def write(self, text: str) -> int:
        if text.strip() and not self.first:
            where = _innermost(self._snapshot, traceback.walk_stack(None))
            self.first = f"{where or self._snapshot.path.name} prints {quoted(text.strip(), 80)}"
        return len(text)
