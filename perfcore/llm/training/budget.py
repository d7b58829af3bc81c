"""A whole run on the back of an envelope: its FLOPs, days and cost, and the state that fits."""

from dataclasses import dataclass

_FLOPS_PER_PARAMETER = 6  # per token: a multiply-add forward, and two backward
BILLION = 1e9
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
    stored_parameters: float  # idle experts included
    memory_bytes: float  # of one GPU
    bytes_per_parameter: int  # of weights, gradients and optimizer state

    @property
    def flops(self) -> float:
        return _FLOPS_PER_PARAMETER * self.parameters * self.tokens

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

    @property
    def largest_model(self) -> float:
        """The parameters whose sharded state fills the cards, with no room for activations."""
        return self.gpus * self.memory_bytes / self.bytes_per_parameter

    def record(self) -> dict[str, float]:
        return {
            "gpus": self.gpus,
            "days": self.days,
            "gpu_hours": self.gpu_hours,
            "cost_dollars": self.cost,
            "largest_model_parameters": self.largest_model,
            "state_bytes": self.stored_parameters * self.bytes_per_parameter,
            "all_memory_bytes": self.gpus * self.memory_bytes,
        }
