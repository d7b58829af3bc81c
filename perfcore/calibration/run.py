"""Calibrating a card: measure the probes, fit the constants, and keep them if they are sound."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from perfcore.analysis import mixes
from perfcore.analysis.rows import Row
from perfcore.calibration import probes
from perfcore.costmodel.card import Ceilings
from perfcore.errors import InputError, PerfcoreError
from perfcore.experiments.ceilings import from_measurements
from perfcore.hardware import local, telemetry
from perfcore.probe_run import ProbeRun
from perfcore.results import calibrations, cards
from perfcore.results.calibrations import Calibration
from perfcore.sources import LiveSource


class Run(ProbeRun):
    """One calibration. With a `failure`, nothing was stored."""

    viewer = "calibration"

    def __init__(self, source: LiveSource) -> None:
        if not source.device.is_gpu:
            cause = "" if local.gpus() else f" ({local.why_no_gpu()})"
            raise InputError(
                f"only a GPU can be calibrated{cause}; a CPU is predicted from its ceilings"
            )
        self._phase = "ceilings"
        self.calibration: Calibration | None = None
        super().__init__(source)

    @property
    def progress(self) -> tuple[float, str]:
        job = self._job
        if job is None or not job.running:
            return float(self._phase == "fitting"), self._phase
        share = job.done / job.total if self._phase == "probes" else 0.0
        return share, f"{self._phase} {job.done}/{job.total}: {job.stage}"

    def _ceilings(self, peaks: Sequence[Row]) -> Ceilings:
        """A dtype whose matmul failed starts from its predicted rate, and is named as a flaw."""
        usual, guessed = self._source.card().flops_per_s, {}
        for row in peaks:
            if row.measurable and not row.time_s:
                if row.variant not in usual:
                    raise PerfcoreError(f"its {row.variant} ceiling gave no time: {row.reason}")
                guessed[row.variant] = usual[row.variant]
        results = (row.measurement for row in peaks if row.measurement)
        found = from_measurements(results, self._source.device, "measured")
        assert found, "the bandwidth was measured"
        return replace(found, peak_flops_per_s={**guessed, **found.peak_flops_per_s})

    def _calibrate(self) -> Calibration:
        source, device = self._source, self._source.device
        peaks = source.predict([source.ceilings_point()], to_measure=True)
        self._time(peaks)
        card = cards.with_ceilings(device, source.sheet, self._ceilings(peaks))
        rows = source.predict(mixes.probe_points(device), to_measure=True)
        rows = [row for row in rows if probes.is_quick(row, card)]
        rows += source.predict([probes.sustained_point(device)], to_measure=True)
        self._phase = "probes"
        self._time(rows)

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
            self._elapsed_s,
            flaws,
            {name: float(f"{value:.4g}") for name, value in card.constants.items()},
            {name: round(spread, 3) for name, spread in card.spreads.items()},
            timed,
            card.fit.architecture,
        )

    def _work(self) -> None:
        calibration = self._calibrate()
        if self._stop_reason:
            raise PerfcoreError(self._stop_reason)
        calibrations.save(calibration)
        self.calibration = calibration


latest, start = Run.latest, Run.start
