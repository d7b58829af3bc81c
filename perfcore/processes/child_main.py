"""The main loop of a child process: `python -m perfcore.processes.child_main FD PARENT_PID MODULE`.

It calls `MODULE.function(report, *arguments)` for each request on the socket.
"""

import ctypes
import importlib
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from perfcore.errors import InputError, PerfcoreError, first_line

_PR_SET_PDEATHSIG = 1
_SWEEPS = 200
_SWEEP_PAUSE_S = 0.01


def _signal_at_parents_death(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def _rest_of_session() -> list[int]:
    """Living processes. A session, unlike a process group, also holds what ninja starts."""
    session, found = os.getsid(0), []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            pid = int(path.name)
            if pid != os.getpid() and os.getsid(pid) == session:
                state = (path / "stat").read_bytes().rpartition(b") ")[2][:1]
                found += [] if state == b"Z" else [pid]
    return found


def _leave_a_sweeper() -> None:
    """Fork a process that outlives this one, however it ends, to kill its compilers."""
    watched = os.getpid()
    if os.getsid(0) != watched or os.fork():  # another's session is not ours to sweep
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _signal_at_parents_death(signal.SIGTERM)
        while os.getppid() == watched:
            signal.sigwait([signal.SIGTERM])
        for _ in range(_SWEEPS):  # one of them may fork during a sweep
            if not (pids := _rest_of_session()):
                break
            for pid in pids:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(_SWEEP_PAUSE_S)
    finally:
        os._exit(0)


def _die_with_parent(parent_pid: int) -> None:
    """A busy child would otherwise outlive a killed server, and keep the GPU."""
    if sys.platform == "linux":
        _signal_at_parents_death(signal.SIGKILL)
        _leave_a_sweeper()
    if os.getppid() != parent_pid:
        sys.exit()


def main() -> None:
    socket_fd, parent_pid, module_name = sys.argv[1:]
    _die_with_parent(int(parent_pid))
    connection = Connection(int(socket_fd))
    try:
        module = importlib.import_module(module_name)
        connection.send(("done", None))
        while True:
            function, arguments = connection.recv()
            call = getattr(module, function)
            try:
                connection.send(("done", call(lambda s: connection.send(("stage", s)), *arguments)))
            except InputError as error:
                connection.send(("invalid", str(error)))
    except EOFError:
        return
    except PerfcoreError as error:
        connection.send(("refused", str(error)))
    except Exception as error:  # the process may be unusable now, so it is not used again
        connection.send(("failed", first_line(error)))


if __name__ == "__main__":
    main()
