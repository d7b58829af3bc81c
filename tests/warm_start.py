"""Children that need torch, forked from a process that has it loaded, in place of a new Python.

Importing torch and dynamo takes seconds, and a fork takes milliseconds. The test process adopts
each fork, so it is a true child: it runs `child_main` in a session of its own, with its own
environment, can be killed and waited for, and dies with the thread that started it. But variables
that torch reads as it loads have no effect on it, so a test of one takes the marker `cold`.
Children of other processes, such as a server's, always start cold.
"""

import ctypes
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from functools import cache
from pathlib import Path

from perfcore.hardware.environment import for_child
from perfcore.processes import child_main

NEED_TORCH = {
    "faulty_worker",
    "perfcore.llm.configs.meta_device",
    "perfcore.measure.code.worker",
    "perfcore.plugins.counter",
    "perfcore.runner.ring_rank",
    "perfcore.runner.trials",
    "perfcore.runner.worker",
}
_PR_SET_CHILD_SUBREAPER = 36
_one_at_a_time = threading.Lock()
_this_thread = threading.local()


@cache
def _parent_of_forks():
    """A socket to it. It ends when this process does, which closes the socket."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # Inductor would otherwise build trial programs, and spend seconds on its vector headers.
    quick = {"TORCHINDUCTOR_VEC_ISA_OK": "0", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
    environment = for_child() | quick | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with theirs:
        command, apart = [sys.executable, "-P", __file__], {"start_new_session": True}
        return ours, subprocess.Popen(command, stdin=theirs, env=environment, **apart)


class _Fork:
    """What `Child` uses of `subprocess.Popen`."""

    def __init__(self, command, *, stdout, pass_fds, env, **_):
        request = json.dumps([command[-2:], env, str(Path.cwd())]).encode()
        with _one_at_a_time:
            parent, _ = _parent_of_forks()
            socket.send_fds(parent, [request], [*pass_fds, stdout.fileno()])
            self.pid, self.returncode = int(parent.recv(32)), None
        # A thread's locals end with it. Linux would tie an adopted child to the main thread.
        weakref.finalize(vars(_this_thread).setdefault("alive", threading.Event()), self.kill)

    def poll(self):
        with _one_at_a_time:
            if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout_s):
        deadline_s = time.monotonic() + timeout_s
        while self.poll() is None:
            if time.monotonic() > deadline_s:
                raise subprocess.TimeoutExpired(str(self.pid), timeout_s)
            time.sleep(0.002)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)


class Subprocess:
    """Takes the place of the `subprocess` module in `perfcore.processes.child`."""

    def __getattr__(self, name):
        return getattr(subprocess, name)

    def Popen(self, command, **options):
        return (_Fork if command[-1] in NEED_TORCH else subprocess.Popen)(command, **options)


def _become_child(request, socket_fd, log_fd):
    (parent_pid, module), environment, folder = json.loads(request)
    os.setsid()
    os.chdir(folder)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log_fd, 1), (log_fd, 2)):
        os.dup2(source, target)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    tempfile.tempdir = None
    sys.argv[1:] = [str(socket_fd), parent_pid, module]
    child_main.main()


def _serve():
    gc.disable()
    import torch._dynamo  # noqa: F401

    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=0)
    while (received := socket.recv_fds(requests, 2**17, 2))[0]:
        request, descriptors = received[:2]
        reading, writing = os.pipe()
        if not (middle := os.fork()):  # it leaves at once, so that its fork is an orphan
            middle = os.getpid()
            if pid := os.fork():
                os.write(writing, str(pid).encode())
                os._exit(0)
            while os.getppid() == middle:
                time.sleep(0.001)
            requests.detach()
            return _become_child(request, *descriptors)
        os.waitpid(middle, 0)
        requests.send(os.read(reading, 32))
        for descriptor in (reading, writing, *descriptors):
            os.close(descriptor)
    os._exit(0)


if __name__ == "__main__":
    _serve()
