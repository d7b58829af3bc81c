"""What the timer needs from an experiment's torch side."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from perfcore.dtypes import DTYPES
from perfcore.experiments.spec import Case, Experiment

Tensors = tuple[torch.Tensor, ...]
Call = Callable[[], Any]

TORCH_DTYPES: dict[str, torch.dtype] = {"fp64": torch.float64} | {
    name: getattr(torch, dtype.torch_name) for name, dtype in DTYPES.items()
}


class UnsupportedError(Exception):
    """The library refuses this case, for a reason that the declaration could not foresee."""


class WrongResultError(Exception):
    """The variant ran and its result is not the reference's."""


class Comparison(NamedTuple):
    actual: torch.Tensor
    expected: torch.Tensor
    typical: float  # the usual size of an element, so that a chance near-zero is not "100% off"


class Workload(ABC):
    """One variant at one point."""

    tolerance_factor = 1.0  # above 1 where rounding errors pass through several operators
    rotates = True  # through copies of its inputs, so that L2 is cold
    is_checked = True  # False where it is only profiled, which may spare it some set-up
    burst_s = 0.0  # how long its eager calls must run back to back, if longer than usual

    def __init__(self, case: Case) -> None:
        self.case, self.params, self.variant = case, case.params, case.variant
        self.device = torch.device(case.device.address)
        self.dtype_name: str = case.params.get("dtype", "fp32")
        self.dtype = TORCH_DTYPES[self.dtype_name]
        self.reference_dtype = torch.float64 if self.dtype.itemsize >= 4 else torch.float32

    def random(self, *shape: int) -> torch.Tensor:
        """Normal values. Zeros draw less power, and so run faster than real data."""
        drawn_as = torch.float16 if self.dtype_name == "fp8" else self.dtype
        return torch.randn(shape, dtype=drawn_as, device=self.device).to(self.dtype)

    def spread(self, size: int, most: int) -> torch.Tensor:
        """Up to `most` indices spread evenly over `size`, the first and last included."""
        count = min(size, most)
        return torch.arange(count, device=self.device) * (size - 1) // max(count - 1, 1)

    @abstractmethod
    def inputs(self) -> Tensors:
        """A fresh set of inputs."""

    @abstractmethod
    def bind(self, inputs: Tensors) -> Call:
        """The call to time. Set-up happens here, untimed."""

    @abstractmethod
    def compare(self, inputs: Tensors, output: Any) -> list[Comparison]:
        """Parts of the output beside the same parts computed in higher precision."""

    def details(self) -> dict[str, Any]:
        """Findings besides time and memory, kept with the measurement."""
        return {}

    def profiled(self) -> AbstractContextManager[None]:
        """What its calls run inside while they are profiled."""
        return nullcontext()


def maker_of(experiment: Experiment) -> Callable[[Case], Workload]:
    maker: Callable[[Case], Workload] = resolve_name(f"{__package__}.{experiment.workload}")
    return maker
