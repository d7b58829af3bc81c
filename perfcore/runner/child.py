"""The main loop of a child process: `python -m perfcore.runner.child FD PARENT_PID MODULE`.

It calls `MODULE.function(report, *arguments)` for each request on the socket.
"""

import ctypes
import importlib
import os
import signal
import sys
from multiprocessing.connection import Connection

from perfcore.errors import PerfcoreError, first_line

_PR_SET_PDEATHSIG = 1


def _die_with_parent(parent_pid: int) -> None:
    """A busy child would otherwise outlive a killed server, and keep the GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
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
            connection.send(("done", call(lambda s: connection.send(("stage", s)), *arguments)))
    except EOFError:
        return
    except PerfcoreError as error:
        connection.send(("refused", str(error)))
    except Exception as error:  # the process may be unusable now, so it is not used again
        connection.send(("failed", first_line(error)))


if __name__ == "__main__":
    main()
