"""The correctness check that comes before every timing."""

import math
from typing import Any

import torch

from perfcore.dtypes import DTYPES
from perfcore.workloads.base import Comparison, Tensors, Workload, WrongResultError

# Largest ‖actual − expected‖ / ‖expected‖: a few times each format's rounding error.
_TOLERANCE = {name: dtype.tolerance for name, dtype in DTYPES.items()} | {"fp64": 1e-12}


def _relative_error(comparison: Comparison) -> float:
    expected = comparison.expected.detach().double()
    scale = max(expected.norm().item(), comparison.typical * math.sqrt(expected.numel()))
    return float((comparison.actual.detach().double() - expected).norm().item() / scale)


def check(workload: Workload, inputs: Tensors, output: Any) -> float | None:
    """The relative error of the compared parts. Raises if it is too large or NaN is anywhere."""
    for tensor in output if isinstance(output, tuple) else (output,):
        # The extremes show a NaN or an infinity anywhere, without a mask as large as the output.
        if not all(math.isfinite(extreme.item()) for extreme in torch.aminmax(tensor.detach())):
            raise WrongResultError("the output holds NaN or infinity")
    errors = [_relative_error(comparison) for comparison in workload.compare(inputs, output)]
    tolerance = _TOLERANCE[workload.dtype_name] * workload.tolerance_factor
    for error in errors:
        if not error <= tolerance:
            raise WrongResultError(
                f"relative error {error:.2g} against the reference; {tolerance:.2g} is allowed"
            )
    return max(errors, default=None)
