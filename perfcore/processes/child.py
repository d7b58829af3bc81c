"""A replaceable child process.

Not `multiprocessing`, whose spawn would run the Streamlit script again in the child.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from perfcore.errors import InputError, PerfcoreError
from perfcore.hardware.environment import for_child

Report = Callable[[str], None]  # a child's functions take it first, to report their stage

_SILENCE_LIMIT_S = 300.0
_WATCH_S = 0.25
_EXIT_S = 10.0  # a process that is stuck in the driver can outlast SIGKILL


class ChildDiedError(PerfcoreError):
    """The child crashed, hung or became unusable during one request."""


def _with_package_path(environment: dict[str, str]) -> dict[str, str]:
    """Let the child find this copy of perfcore, even in a checkout that was never installed."""
    root = Path(__file__).parents[2]
    if root.name.endswith("-packages"):  # already on the path, and must stay behind the stdlib
        return environment
    search = filter(None, [str(root), environment.get("PYTHONPATH")])
    return environment | {"PYTHONPATH": os.pathsep.join(search)}


class Child:
    """Runs functions of `module` in another process, which starts on first need.

    The process dies with the thread that started it, so use this from a long-lived one. It
    inherits no variable that would change a timing or a result, unless `environment` sets it.
    """

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module, self._environment = module, environment or {}
        self._process: subprocess.Popen[bytes] | None = None
        self._watched_at_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def memory_bytes(self) -> int:
        """What the process has resident."""
        with suppress(psutil.Error):
            if process := self._process:
                return int(psutil.Process(process.pid).memory_info().rss)
        return 0

    def start(self, limit_s: float | None = None) -> None:
        if self.running:
            return
        self.stop()
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        arguments = [str(theirs.fileno()), str(os.getpid()), self._module]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "perfcore.processes.child_main", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=_with_package_path({**for_child(), **self._environment}),
                start_new_session=True,  # Ctrl-C is for the parent, which then stops the child
            )
        self._connection = Connection(ours.detach())
        try:
            self._reply(lambda stage: None, lambda: None, limit_s or _SILENCE_LIMIT_S)
        except ChildDiedError as error:
            raise PerfcoreError(f"the worker could not start: {error}") from error

    def call(
        self,
        function: str,
        *arguments: object,
        on_stage: Callable[[str], None] = lambda stage: None,
        why_stop: Callable[[], str | None] = lambda: None,
        silence_s: float | None = None,
    ) -> Any:
        """The child is ended if it is silent for `silence_s`, or once `why_stop` has a reason."""
        self.start()
        with suppress(OSError):  # a child that has just died is reported by `_reply`
            self._connection.send((function, arguments))
        return self._reply(on_stage, why_stop, silence_s or _SILENCE_LIMIT_S)

    def _receive(self, why_stop: Callable[[], str | None], silence_s: float) -> tuple[str, Any]:
        hung_at_s = time.monotonic() + silence_s
        try:
            while not self._connection.poll(_WATCH_S):
                if time.monotonic() > hung_at_s:
                    return "failed", f"the worker hung for {silence_s:.0f} s"
                if reason := why_stop():
                    return "failed", reason
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            return "failed", self._obituary()
        # A child that never pauses is watched too, though not at every stage, which is slow.
        if kind == "stage" and time.monotonic() > self._watched_at_s + _WATCH_S:
            self._watched_at_s = time.monotonic()
            if reason := why_stop():
                return "failed", reason
        return kind, value

    def _reply(
        self, on_stage: Callable[[str], None], why_stop: Callable[[], str | None], silence_s: float
    ) -> Any:
        while True:
            kind, value = self._receive(why_stop, silence_s)
            if kind == "done":
                return value
            if kind == "invalid":  # the child is sound, and stays
                raise InputError(value)
            if kind != "stage":
                self.stop()
                raise (PerfcoreError if kind == "refused" else ChildDiedError)(value)
            on_stage(value)

    def _obituary(self) -> str:
        assert self._process is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        code = self._process.returncode or 0
        if code == -signal.SIGKILL:
            return "the worker was killed by signal 9 (by a user, or for lack of host memory)"
        if code < 0:
            return f"the worker was killed by signal {-code} ({signal.strsignal(-code)})"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"the worker exited with status {code}", *last_words])

    def kill(self) -> None:
        """End the process, whose sweeper then ends all that it started. Safe from any thread."""
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        if self._process is not None:
            self.kill()
            with suppress(subprocess.TimeoutExpired, OSError):
                self._process.wait(_EXIT_S)
                # The sweeper holds the other end until it has finished.
                while self._connection.poll(_EXIT_S) and os.read(self._connection.fileno(), 2**16):
                    pass
            self._connection.close()
            self._log.close()
            self._process = None
