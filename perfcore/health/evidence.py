"""What a health check found on one device, before any judgement."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from perfcore.hardware.condition import Condition
from perfcore.hardware.device import Device
from perfcore.hardware.modes import Modes
from perfcore.hardware.telemetry import Telemetry
from perfcore.health import plan
from perfcore.results import calibrations, recorded
from perfcore.results.types import Measurement, result_key

_AT_LIMIT = 0.97  # of the power limit


def all_reasons(answers: Iterable[Iterable[str] | None]) -> list[str] | None:
    """Every reason for throttling in NVML's answers, or None if it gave no answer."""
    given = [reasons for reasons in answers if reasons is not None]
    return sorted({reason for reasons in given for reason in reasons}) if given else None


@dataclass(frozen=True)
class Round:
    """One round of sustained load."""

    measurement: Measurement
    state: Telemetry | None = None  # the reading at its highest power

    @property
    def power_share(self) -> float | None:
        """What the card drew, over its limit."""
        state = self.state
        return (
            state.power_w / state.power_limit_w
            if state and state.power_w and state.power_limit_w
            else None
        )

    @property
    def throttle(self) -> list[str] | None:
        """The flag comes and goes, so a card that draws its limit is at its power cap too."""
        capped = ["power cap"] if (self.power_share or 0) >= _AT_LIMIT else None
        flags = (self.measurement.throttle, self.state.throttle if self.state else None, capped)
        return all_reasons(flags)


@dataclass(frozen=True)
class Evidence:
    source: str  # "live" or "recorded"
    device: Device
    versions: dict[str, str]
    created_at: str
    host: str | None = None
    rank: int | None = None
    took_s: float | None = None
    bursts: list[Measurement] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    crashes: list[str] = field(default_factory=list)  # those that no one variant answers for
    state_before: Telemetry | None = None
    condition: Condition | None = None  # read last, while the card is still busy
    modes: Modes = field(default_factory=Modes)
    nvml_silence: str | None = None  # why there are no readings
    why_no_gpu: str | None = None  # on a machine that has none, or none that can be used
    stopped: str | None = None  # why the check did not reach its end


def from_recording(gpu: str) -> Evidence | None:
    """The same points as that shipped card ran them. Its calibration holds the sustained one."""
    if (ceilings := recorded.load(gpu, "ceilings")) is None:
        return None
    bursts = [
        recording.measurements[key]
        for point in plan.bursts(ceilings.device)
        if (recording := recorded.load(gpu, point.experiment))
        for variant in point.variants
        if (key := result_key(variant, point.params, point.load)) in recording.measurements
    ]
    calibration = calibrations.shipped(gpu)
    rounds = [
        Round(Measurement(status="ok", **probe))
        for probe in (calibration.probes if calibration else ())
        if probe["load"] == "sustained"
    ]
    return Evidence(
        "recorded",
        ceilings.device,
        ceilings.versions,
        ceilings.date,
        bursts=bursts,
        rounds=rounds,
        nvml_silence="a recording holds no readings from NVML",
    )
