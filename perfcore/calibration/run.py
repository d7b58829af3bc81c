"""Calibrating a card: measure the probes, fit the constants, and keep them if they are sound."""

import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from perfcore.analysis import mixes
from perfcore.analysis.rows import Row
from perfcore.calibration import probes
from perfcore.errors import InputError, PerfcoreError, first_line
from perfcore.experiments.ceilings import from_measurements
from perfcore.hardware import local, telemetry
from perfcore.results import calibrations, cards
from perfcore.results.calibrations import Calibration
from perfcore.runner.queue import Job, Queue
from perfcore.sources import LiveSource, attach_results

_VIEWER = "calibration"  # its own place in the queue, so that no slider replaces it


class _InterruptedError(PerfcoreError):
    def __init__(self) -> None:
        super().__init__("it was interrupted")


class Run:
    """One calibration. It goes on in a thread of its own, whether or not anyone watches."""

    def __init__(self, source: LiveSource) -> None:
        self._source, self._phase, self._cancelled = source, "starting", False
        self._job: Job | None = None
        self.finished = threading.Event()
        self.calibration: Calibration | None = None
        self.failure: str | None = None  # why nothing was stored
        threading.Thread(target=self._work, name=_VIEWER, daemon=True).start()

    @property
    def progress(self) -> tuple[float, str]:
        job = self._job
        if job is None or not job.running:
            return float(self._phase == "fitting"), self._phase
        share = job.done / job.total if self._phase == "probes" else 0.0
        return share, f"{self._phase} {job.done}/{job.total}: {job.stage}"

    def cancel(self) -> None:
        self._cancelled = True
        self._source.queue.cancel(_VIEWER)

    def _measure(self, phase: str, rows: Sequence[Row]) -> None:
        self._phase = phase
        self._job = job = self._source.probe(_VIEWER, rows)
        if self._cancelled:
            self.cancel()
        job.finished.wait()
        if job.error:
            raise PerfcoreError(job.error)
        if job.cancelled:
            raise _InterruptedError
        attach_results(rows, job)

    def _calibrate(self) -> Calibration:
        source, device, started = self._source, self._source.device, time.monotonic()
        peaks = source.predict([source.ceilings_point()], to_measure=True)
        self._measure("ceilings", peaks)
        if lost := [row for row in peaks if row.measurable and not row.time_s]:
            raise PerfcoreError(f"its {lost[0].variant} ceiling gave no time: {lost[0].reason}")
        results = (row.measurement for row in peaks if row.measurement)
        ceilings = from_measurements(results, device, "measured")
        card = cards.with_ceilings(device, source.sheet, ceilings)
        rows = source.predict(mixes.probe_points(device), to_measure=True)
        rows = [row for row in rows if probes.is_quick(row, card)]
        rows += source.predict([probes.sustained_point(device)], to_measure=True)
        self._measure("probes", rows)

        flaws, (in_use, _) = probes.flaws([*peaks, *rows]), source.calibration()
        if flaws and in_use and not in_use.flaws and source.card().kind != "uncalibrated":
            raise PerfcoreError("; ".join(flaws))  # a good one is never replaced by a flawed one

        self._phase, state = "fitting", telemetry.read(device)
        clock_mhz = state.max_sm_clock_mhz if state else None
        card = probes.fit(rows, card, clock_mhz and 1e6 * clock_mhz)
        timed = [
            {
                "experiment": row.experiment.name,
                "variant": row.variant,
                "params": row.case.params,
                "load": row.load,
                "time_s": row.time_s,
            }
            for row in (*peaks, *rows)
            if row.time_s
        ]
        return Calibration(
            device,
            dict(source.versions),
            datetime.now(UTC).isoformat(timespec="seconds"),
            round(time.monotonic() - started, 1),
            flaws,
            {name: float(f"{value:.4g}") for name, value in card.constants.items()},
            {name: round(spread, 3) for name, spread in card.spreads.items()},
            timed,
        )

    def _work(self) -> None:
        try:
            calibration = self._calibrate()
            if self._cancelled:
                raise _InterruptedError
            calibrations.save(calibration)
            self.calibration = calibration
        except Exception as error:
            self.failure = str(error) if isinstance(error, PerfcoreError) else first_line(error)
        finally:
            self.finished.set()


_runs: dict[Queue, Run] = {}
_lock = threading.Lock()


def latest(source: LiveSource) -> Run | None:
    return _runs.get(source.queue)


def start(source: LiveSource) -> Run:
    """Start a calibration, or join the one that is under way."""
    if not source.device.is_gpu:
        cause = "" if local.gpus() else f" ({local.why_no_gpu()})"
        raise InputError(
            f"only a GPU can be calibrated{cause}; a CPU is predicted from its ceilings"
        )
    with _lock:
        if (run := latest(source)) is None or run.finished.is_set():
            run = _runs[source.queue] = Run(source)
        return run
