"""A whole run on the back of an envelope: its FLOPs, days and cost, and the state that fits."""

from dataclasses import dataclass

FLOPS_PER_PARAMETER = 6  # per token: a multiply-add forward, and two backward
HOUR_S = 3600
DAY_S = 24 * HOUR_S


@dataclass(frozen=True)
class Run:
    parameters: float  # that each token passes through
    tokens: float
    gpus: int
    peak_flops_per_s: float  # of one GPU
    mfu: float  # the share of that peak spent on the FLOPs below
    price_per_gpu_hour: float

    @property
    def flops(self) -> float:
        return FLOPS_PER_PARAMETER * self.parameters * self.tokens

    @property
    def time_s(self) -> float:
        return self.flops / (self.gpus * self.peak_flops_per_s * self.mfu)

    @property
    def days(self) -> float:
        return self.time_s / DAY_S

    @property
    def gpu_hours(self) -> float:
        return self.gpus * self.time_s / HOUR_S

    @property
    def cost(self) -> float:
        return self.gpu_hours * self.price_per_gpu_hour


def largest_model(gpus: int, memory_bytes: float, bytes_per_parameter: float) -> float:
    """The parameters whose fully sharded state fills the cards, with no room for activations."""
    return gpus * memory_bytes / bytes_per_parameter
