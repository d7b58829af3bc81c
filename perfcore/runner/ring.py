"""Ranks that run a collective together, each in a child process.

If one dies, the others are ended too. If they fall silent, they are ended after a stated time.
"""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, NamedTuple

from perfcore.errors import PerfcoreError
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.processes import time_limits
from perfcore.processes.child import Child, Report
from perfcore.results.types import Measurement, Point
from perfcore.runner.faults import unmeasured
from perfcore.runner.lock import device_lock

_RANK = "perfcore.runner.ring_rank"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_JOINING_S = 120.0  # ranks import torch at different speeds, and NCCL takes seconds to start
_LAST_WORDS_S = 2.0  # after one rank's fault, for the others' to arrive


class RingError(PerfcoreError):
    """A rank died or hung, and the ring has been ended."""


class _Rank(NamedTuple):
    device: Device
    child: Child
    thread: ThreadPoolExecutor  # a child dies with the thread that started it


class Ring:
    """This machine's ranks, by number, out of `size`. They meet at the URL `meeting`."""

    def __init__(
        self,
        devices: Mapping[int, Device],
        size: int,
        meeting: str,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.size, self._silence_s, self._why_ended = size, time_limits.rank_s(), ""
        self._ranks = {
            number: _Rank(device, Child(_RANK, environment), ThreadPoolExecutor(1))
            for number, device in devices.items()
        }
        self._each("join", lambda number: (meeting, number, size, _JOINING_S), _JOINING_S)

    @property
    def running(self) -> bool:
        return all(rank.child.running for rank in self._ranks.values())

    def _each(
        self, function: str, arguments: Callable[[int], Sequence[Any]], limit_s: float
    ) -> Any:
        """The first rank's answer, once all have given theirs."""
        calls = {
            thread.submit(
                child.call, function, device, *arguments(number), silence_s=limit_s
            ): number
            for number, (device, child, thread) in self._ranks.items()
        }
        try:
            wait(calls, return_when=FIRST_EXCEPTION)
            done, _ = wait(calls, _LAST_WORDS_S)
        except KeyboardInterrupt:
            self.close()
            raise
        if not (
            faults := {calls[call]: str(call.exception()) for call in done if call.exception()}
        ):
            return next(iter(calls)).result()
        # A rank's death also breaks its neighbours' connections. The death is the cause.
        dead = [n for n, rank in self._ranks.items() if n in faults and "killed" in faults[n]]
        self.close()
        if self._why_ended:
            raise RingError(self._why_ended)
        if "hung" in faults[number := min(dead or faults)]:
            raise RingError(f"the ranks were silent for {limit_s:.0f} s, so one of them hangs")
        raise RingError(f"rank {number} of {self.size} failed: {faults[number]}")

    def measure(self, point: Point, variant: str) -> Measurement:
        if self._why_ended:
            raise RingError(self._why_ended)
        result: Measurement = self._each("measure", lambda _: (point, variant), self._silence_s)
        return result

    def end(self, reason: str = "") -> None:
        """Make a running call raise. Safe in a signal handler."""
        self._why_ended = self._why_ended or reason
        for rank in self._ranks.values():
            rank.child.kill()

    def close(self) -> None:
        self.end()
        for rank in self._ranks.values():
            rank.thread.shutdown()
            rank.child.stop()


class LocalRing:
    """A ring on loopback, which is kept from one point to the next: it takes seconds to start."""

    def __init__(self) -> None:
        self._ring: Ring | None = None

    def _started(self, devices: Sequence[Device], report: Report) -> Ring:
        if self._ring and (self._ring.size != len(devices) or not self._ring.running):
            self.close()
        if self._ring is None:
            report("starting the ranks")
            # A file without a name, so that nothing is left behind however this process ends.
            self._store = tempfile.TemporaryFile()  # noqa: SIM115 (the ring needs it throughout)
            meeting = f"file:///proc/{os.getpid()}/fd/{self._store.fileno()}"
            self._ring = Ring(dict(enumerate(devices)), len(devices), meeting, _LOOPBACK)
        return self._ring

    def measure(self, point: Point, device: Device, report: Report) -> list[Measurement]:
        """The caller holds `device`'s lock. A fault costs the point's remaining variants."""
        ranks, results = point.params["ranks"], []
        devices = local.gpus()[:ranks] if device.is_gpu and ranks > 1 else [device] * ranks
        with ExitStack() as locks:
            for other in (each for each in devices if each != device):
                locks.enter_context(device_lock(other.uuid, lambda: report("waiting for a GPU")))
            try:
                for variant in point.variants:
                    ring = self._started(devices, report)
                    report("timing")
                    results.append(ring.measure(point, variant))
            except RingError as error:
                self._ring = None
                status = "out_of_memory" if "OutOfMemoryError" in str(error) else "failed"
                left = point.variants[len(results) :]
                results += [unmeasured(point, name, status, str(error)) for name in left]
        return results

    def close(self) -> None:
        if self._ring:
            self._ring.close()
        self._ring = None
