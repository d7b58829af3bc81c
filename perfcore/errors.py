"""Errors whose message is written for the user."""

import sys


class PerfcoreError(Exception):
    """Something outside the program went wrong. The message is one line that names the cause."""


class InputError(PerfcoreError, ValueError):
    """The user asked for something that cannot be done as asked."""


def quoted(text: object, limit: int = 40) -> str:
    """A user's text, shortened and on one line, for use inside a message."""
    shown = str(text)
    return repr(shown if len(shown) <= limit else shown[:limit] + "…")


def first_line(error: BaseException, limit: int = 300) -> str:
    """An exception from a library as one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0] if lines else 'no message'}"[:limit]


def failure_text(error: BaseException) -> str:
    """Why something failed: our own message whole, or a library's first line."""
    return str(error) if isinstance(error, PerfcoreError) else first_line(error)


def warn(text: object) -> None:
    print(f"perfcore: {text}", file=sys.stderr, flush=True)
