"""Running a health check through a device's queue. Nothing is read from the store or put in it."""

import socket
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime

from perfcore.errors import PerfcoreError, first_line
from perfcore.hardware import condition, local, modes, nvml, telemetry
from perfcore.hardware.telemetry import Telemetry
from perfcore.health import plan
from perfcore.health.evidence import Evidence, Round
from perfcore.results.types import Measurement, Point
from perfcore.runner.queue import Job, Queue
from perfcore.sources import LiveSource, attach_results

CANCELLED = "it was cancelled"

_VIEWER = "health check"  # its own place in the queue, so that no slider replaces it
_POLL_S = 0.25
_LAST_ROUND_BY_S = 110.0  # on a slow start, fewer rounds keep the whole under two minutes
_FEWEST_ROUNDS = 3


def _why_no_gpu() -> str | None:
    if unused := local.unused_gpu():
        return unused.cause
    return None if local.gpus() else local.why_no_gpu()


class Run:
    """One check, in a thread of its own. `evidence` is what it has found so far."""

    def __init__(
        self, source: LiveSource, rank: int | None = None, earlier: Evidence | None = None
    ) -> None:
        device, self._earlier = source.device, earlier
        self._source, self._started = source, time.monotonic()
        self._points = [*plan.bursts(device), *plan.soak(device)]
        self._done, self._what = 0, "starting"
        self._job: Job | None = None
        self._stop_reason: str | None = None
        self.evidence = Evidence(
            "live",
            device,
            dict(source.versions),
            datetime.now(UTC).isoformat(timespec="seconds"),
            socket.gethostname(),
            rank,
            state_before=telemetry.read(device),
            modes=modes.read(device),
            nvml_silence=nvml.why_silent(device) if device.is_gpu else None,
            why_no_gpu=None if device.is_gpu else _why_no_gpu(),
            stopped="it never finished",
        )
        self.finished = threading.Event()
        threading.Thread(target=self._work, name=_VIEWER, daemon=True).start()

    @property
    def progress(self) -> tuple[float, str]:
        total, stage = len(self._points), self._job.stage if self._job else "starting"
        return self._done / total, f"{self._done}/{total}, {self._what}: {stage}"

    @property
    def to_show(self) -> Evidence | None:
        """What it found, or an earlier check's findings while it runs and if it is cancelled."""
        if not self.finished.is_set():
            return self._earlier
        cancelled = self.evidence.stopped == CANCELLED
        return self._earlier if cancelled and self._earlier else self.evidence

    def cancel(self, reason: str = CANCELLED) -> None:
        """End now, with what has been measured."""
        self._stop_reason = self._stop_reason or reason
        self._source.queue.cancel(_VIEWER)

    def _measure(self, point: Point) -> None:
        source, sustained = self._source, point.load == "sustained"
        self._what = "sustained load" if sustained else point.experiment
        rows = source.predict([point], to_measure=True)
        self._job = job = source.probe(_VIEWER, rows)
        if self._stop_reason:
            self.cancel()
        states: list[Telemetry] = []
        while not job.finished.wait(_POLL_S):
            if sustained and (state := telemetry.read(source.device)):
                states.append(state)
        if job.error or job.cancelled:
            raise PerfcoreError(job.error or self._stop_reason or CANCELLED)
        attach_results(rows, job)
        results = [
            row.measurement
            or Measurement(
                point.experiment, row.variant, point.params, point.load, row.status, row.reason
            )
            for row in rows
        ]
        found = replace(self.evidence, crashes=[*self.evidence.crashes, *job.notices])
        if sustained:
            busiest = max(states, key=lambda state: state.power_w or 0, default=None)
            self.evidence = replace(found, rounds=[*found.rounds, Round(results[0], busiest)])
        else:
            self.evidence = replace(found, bursts=[*found.bursts, *results])

    def _work(self) -> None:
        stopped = None
        try:
            for point in self._points:
                late = time.monotonic() - self._started > _LAST_ROUND_BY_S
                if late and len(self.evidence.rounds) >= _FEWEST_ROUNDS:
                    break
                self._measure(point)
                self._done += 1
        except Exception as error:
            stopped = str(error) if isinstance(error, PerfcoreError) else first_line(error)
        try:
            self.evidence = replace(
                self.evidence,
                condition=condition.read(self._source.device),
                took_s=round(time.monotonic() - self._started, 1),
                stopped=stopped,
            )
        finally:
            self.finished.set()


_runs: dict[Queue, Run] = {}
_lock = threading.Lock()


def latest(source: LiveSource) -> Run | None:
    return _runs.get(source.queue)


def start(source: LiveSource) -> Run:
    """Start a check, or join the one that is under way."""
    with _lock:
        if (run := latest(source)) is None or run.finished.is_set():
            run = _runs[source.queue] = Run(source, earlier=run.to_show if run else None)
        return run
