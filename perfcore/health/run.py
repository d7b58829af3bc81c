"""Running a health check through a device's queue. Nothing is read from the store or put in it."""

import socket
from dataclasses import replace

from perfcore.hardware import condition, local, modes, nvml, telemetry
from perfcore.hardware.telemetry import Telemetry
from perfcore.health import plan
from perfcore.health.evidence import Evidence, Round
from perfcore.probe_run import CANCELLED, ProbeRun
from perfcore.results.types import Measurement, Point, now
from perfcore.sources import LiveSource

_LAST_ROUND_BY_S = 110.0  # on a slow start, fewer rounds keep the whole under two minutes
_FEWEST_ROUNDS = 3


def _why_no_gpu() -> str | None:
    if unused := local.unused_gpu():
        return unused.cause
    return None if local.gpus() else local.why_no_gpu()


class Run(ProbeRun):
    """One check. `evidence` is what it has found so far."""

    viewer = "health check"

    def __init__(self, source: LiveSource, rank: int | None = None) -> None:
        device, earlier = source.device, self.latest(source)
        self._earlier: Evidence | None = earlier.to_show if earlier else None
        self._points = [*plan.bursts(device), *plan.soak(device)]
        self._done, self._what = 0, "starting"
        self.evidence = Evidence(
            "live",
            device,
            dict(source.versions),
            now(),
            socket.gethostname(),
            rank,
            state_before=telemetry.read(device),
            modes=modes.read(device),
            nvml_silence=nvml.why_silent(device) if device.is_gpu else None,
            why_no_gpu=None if device.is_gpu else _why_no_gpu(),
            stopped="it never finished",
        )
        super().__init__(source)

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

    def _measure(self, point: Point) -> None:
        source, sustained = self._source, point.load == "sustained"
        self._what = "sustained load" if sustained else point.experiment
        rows = source.predict([point], to_measure=True)
        states: list[Telemetry] = []

        def read_state() -> None:
            if sustained and (state := telemetry.read(source.device)):
                states.append(state)

        job = self._time(rows, read_state)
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
        for point in self._points:
            if self._elapsed_s >= _LAST_ROUND_BY_S and len(self.evidence.rounds) >= _FEWEST_ROUNDS:
                break
            self._measure(point)
            self._done += 1

    def _conclude(self) -> None:
        state, took_s = condition.read(self._source.device), self._elapsed_s
        self.evidence = replace(self.evidence, condition=state, took_s=took_s, stopped=self.failure)


latest, start = Run.latest, Run.start
