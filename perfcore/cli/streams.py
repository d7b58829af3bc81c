"""Standard streams that may be full, closed, or unable to encode a user's text."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from perfcore.errors import PerfcoreError


class _Stream:
    """After its first failed write, a stream discards the rest, and the flush at exit with it.

    Only the loss of a command's result is an error. A pipe into `head` has lost nothing that was
    wanted, and a measurement goes on without its progress line.
    """

    def __init__(self, stream: TextIO, *, holds_result: bool) -> None:
        self._stream, self._holds_result = stream, holds_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_result and not isinstance(error, BrokenPipeError):
                raise PerfcoreError(f"cannot write the output: {error.strerror}") from None

    def write(self, text: str) -> int:
        with self._writing():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._writing():
            self._stream.flush()


def _stand_in(mode: str, flags: int) -> TextIO:
    """For a stream that was closed at the start. It takes the lowest free descriptor."""
    descriptor = os.open(os.devnull, flags)
    os.set_inheritable(descriptor, True)
    return cast(TextIO, os.fdopen(descriptor, mode))


@contextmanager
def checked() -> Iterator[None]:
    """Within this, output that cannot be written is a PerfcoreError."""
    sys.stdin = sys.stdin or _stand_in("r", os.O_RDONLY)
    sys.stdout = sys.stdout or _stand_in("w", os.O_RDONLY)  # writes fail, as they should
    sys.stderr = sys.stderr or _stand_in("w", os.O_WRONLY)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with (
        redirect_stdout(cast(TextIO, _Stream(sys.stdout, holds_result=True))),
        redirect_stderr(cast(TextIO, _Stream(sys.stderr, holds_result=False))),
    ):
        yield
