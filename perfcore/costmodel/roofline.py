"""The roofline bound, and the prediction built on the same two rates."""

from collections.abc import Mapping
from dataclasses import dataclass

from perfcore.costmodel.kernels import Kernel

DTYPE_BYTES = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1}


@dataclass(frozen=True)
class Step:
    """One kernel of a variant, launched `count` times. Figures are per launch."""

    name: str
    flops: float
    traffic_bytes: float
    unit: str = "fp32"  # the dtype whose peak applies; pointwise arithmetic is always fp32
    count: int = 1
    kernel: Kernel | None = None  # for the calibrated model


@dataclass(frozen=True)
class Cost:
    """What one call of a variant has to do."""

    flops: float  # useful work, equal across variants; the steps may execute more
    unit: str
    steps: tuple[Step, ...]
    input_bytes: int  # held before the call: operands, weights, cache, saved activations
    memory_bytes: int  # the call's peak beyond its inputs, output included

    @property
    def traffic_bytes(self) -> int:
        return round(sum(step.traffic_bytes * step.count for step in self.steps))

    @property
    def executed_flops(self) -> float:
        return sum(step.flops * step.count for step in self.steps)

    @property
    def launches(self) -> int:
        return sum(step.count for step in self.steps)

    @property
    def footprint_bytes(self) -> int:
        return self.input_bytes + self.memory_bytes

    @property
    def intensity_flops_per_byte(self) -> float:
        return self.flops / self.traffic_bytes


@dataclass(frozen=True)
class Ceilings:
    """The rates that a prediction divides by."""

    bandwidth_bytes_per_s: float
    peak_flops_per_s: Mapping[str, float]
    launch_s: float  # per kernel inside a CUDA graph; per operator on a CPU
    eager_launch_s: float  # per operator called from Python
    origin: str  # "measured", "recorded" or "datasheet"


@dataclass(frozen=True)
class Prediction:
    """A time, split by what the steps wait for."""

    launch_s: float
    memory_s: float  # spent in memory-bound steps
    compute_s: float  # spent in compute-bound steps
    # The calibrated model's 90% range. Without one: launch, traffic and arithmetic all
    # overlapping, and none of them.
    low_s: float
    high_s: float

    @property
    def time_s(self) -> float:
        return self.launch_s + self.memory_s + self.compute_s

    @property
    def parts_s(self) -> dict[str, float]:
        return {"memory": self.memory_s, "compute": self.compute_s, "launch": self.launch_s}

    @property
    def limit(self) -> str:
        return max(("launch", "memory", "compute"), key=self.parts_s.__getitem__)


def roofline_s(
    flops: float, traffic_bytes: float, peak_flops_per_s: float, bandwidth_bytes_per_s: float
) -> float:
    return max(flops / peak_flops_per_s, traffic_bytes / bandwidth_bytes_per_s)


def ridge_flops_per_byte(peak_flops_per_s: float, bandwidth_bytes_per_s: float) -> float:
    """The intensity above which arithmetic, not traffic, is the limit."""
    return peak_flops_per_s / bandwidth_bytes_per_s


def attainable_flops_per_s(
    intensity_flops_per_byte: float, peak_flops_per_s: float, bandwidth_bytes_per_s: float
) -> float:
    return min(peak_flops_per_s, intensity_flops_per_byte * bandwidth_bytes_per_s)


def predict(cost: Cost, ceilings: Ceilings, *, eager: bool = False) -> Prediction | None:
    """Each step pays one launch and the slower of its traffic and its arithmetic.

    An eager call cannot finish before Python has issued its operators. None where a step needs a
    dtype that has no ceiling.
    """
    launch_s = memory_s = compute_s = low_s = high_s = 0.0
    for step in cost.steps:
        peak = ceilings.peak_flops_per_s.get(step.unit)
        if peak is None:
            return None
        starting_s = step.count * ceilings.launch_s
        moving_s = step.count * step.traffic_bytes / ceilings.bandwidth_bytes_per_s
        computing_s = step.count * step.flops / peak
        launch_s += starting_s
        if computing_s > moving_s:
            compute_s += computing_s
        else:
            memory_s += moving_s
        low_s += max(starting_s, moving_s, computing_s)
        high_s += starting_s + moving_s + computing_s
    if eager:
        host_s = cost.launches * ceilings.eager_launch_s
        launch_s = max(launch_s, host_s - memory_s - compute_s)
        low_s, high_s = max(low_s, host_s), high_s + host_s
    return Prediction(launch_s, memory_s, compute_s, low_s, high_s)
