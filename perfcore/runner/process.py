"""A replaceable child process.

Not `multiprocessing`, whose spawn would run the Streamlit script again in the child.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from perfcore.errors import PerfcoreError

_SILENCE_LIMIT_S = 300.0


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

    The process dies with the thread that started it, so use this from a long-lived one.
    """

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._module, self._environment = module, environment or {}
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        if self.running:
            return
        self.stop()
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        arguments = [str(theirs.fileno()), str(os.getpid()), self._module]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "perfcore.runner.child", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=_with_package_path({**os.environ, **self._environment}),
                start_new_session=True,  # Ctrl-C is for the parent, which then stops the child
            )
        self._connection = Connection(ours.detach())
        try:
            self._reply(lambda stage: None)
        except ChildDiedError as error:
            raise PerfcoreError(f"the worker could not start: {error}") from error

    def call(
        self, function: str, *arguments: object, on_stage: Callable[[str], None] = lambda s: None
    ) -> Any:
        self.start()
        with suppress(OSError):  # a child that has just died is reported by `_reply`
            self._connection.send((function, arguments))
        return self._reply(on_stage)

    def _reply(self, on_stage: Callable[[str], None]) -> Any:
        while True:
            try:
                if not self._connection.poll(_SILENCE_LIMIT_S):
                    kind, value = "failed", f"the worker hung for {_SILENCE_LIMIT_S:.0f} s"
                else:
                    kind, value = self._connection.recv()
            except (EOFError, OSError):
                kind, value = "failed", self._obituary()
            if kind == "done":
                return value
            if kind != "stage":
                self.stop()
                raise (PerfcoreError if kind == "refused" else ChildDiedError)(value)
            on_stage(value)

    def _obituary(self) -> str:
        assert self._process is not None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode or 0
        if code < 0:
            return f"the worker was killed by signal {-code} ({signal.strsignal(-code)})"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"the worker exited with status {code}", *last_words])

    def kill(self) -> None:
        """End the process and any compiler that it started. Safe from any thread."""
        if (process := self._process) and process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if self._process is not None:
            self.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None
