"""One matmul in every number format: its speed against its error."""

import math
from collections.abc import Sequence

from perfcore import units
from perfcore.analysis.rows import Row, why_unsupported
from perfcore.costmodel.counts.formats import FORMATS, integer_error, product_error
from perfcore.costmodel.roofline import DTYPE_BYTES, Cost
from perfcore.experiments.linear import BITS, LINEAR
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.readings import Reading, detail
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.topic import Seen, Topic
from perfcore.kernels.groups import GROUP

_RESULT_FORMATS = {"tf32": "fp32", "fp8": "bf16", "int8": "bf16", "int4": "bf16"}


def borrowed(case: Case) -> tuple[Experiment, Case]:
    """The experiment and case that run this format."""
    m, n, k = (case.params[name] for name in "mnk")
    if case.variant in BITS:
        return LINEAR, case._replace(params={"tokens": m, "n": n, "k": k, "dtype": "bf16"})
    params = {"m": m, "n": n, "k": k, "dtype": case.variant, "layout": "nt"}
    return MATMUL, Case(params, "torch", case.device)


def _cost(case: Case) -> Cost:
    experiment, other = borrowed(case)
    return experiment.cost(other)


def _input_errors(case: Case) -> tuple[float, float]:
    variant = case.variant
    if variant == "tf32" and 1 in (case.params["m"], case.params["n"]):
        variant = "fp32"  # cuBLAS multiplies a vector without tensor cores
    if variant in BITS:
        return FORMATS["bf16"].rounding_error, integer_error(BITS[variant], GROUP)
    error = FORMATS[variant.replace("fp8", "fp8_e4m3")].rounding_error
    return (0.0, 0.0) if variant == "fp32" else (error, error)  # the data are made in fp32


def _error(case: Case) -> float:
    result = FORMATS[_RESULT_FORMATS.get(case.variant, case.variant)]
    return product_error(_input_errors(case), case.params["k"], result)


def _formula(case: Case) -> list[str]:
    experiment, other = borrowed(case)
    x_error, w_error = _input_errors(case)
    return [
        *experiment.formula(other),
        f"error = √({x_error:.2g}² of x + {w_error:.2g}² of w + the sum's² + the result's²) "
        f"= {_error(case):.2g}",
    ]


def _weights_only(rows: Sequence[Row], times_s: Sequence[float]) -> str:
    by_name = {row.variant: time_s for row, time_s in zip(rows, times_s, strict=True)}
    slower = [name for name in BITS if by_name.get(name, 0) > by_name.get("bf16", math.inf)]
    if not slower:
        return ""
    return (
        f" Weights in {' and '.join(slower)} lose to bf16 here: they are widened before each "
        "product, which pays only with few tokens, where reading them is the limit."
    )


def _takeaway(seen: Seen) -> str:
    if len(rows := list(seen.focus.values())) < 2:
        return ""
    lead, times_s = seen.figures(rows)
    errors = seen.figures(rows, ERROR).values
    best, exact = times_s.index(min(times_s)), errors.index(min(errors))
    if best == exact:
        return (
            f"{lead}: {rows[best].variant} is both the fastest and the most exact here. Narrower "
            "formats gain only where the device has units for them, and enough work."
        )
    speedup = units.times(times_s[exact] / times_s[best])
    return (
        f"{lead}: {rows[best].variant} is the fastest, {speedup} "
        f"as fast as {rows[exact].variant}, with an error of {errors[best]:.1e} against "
        f"{errors[exact]:.1e}.{_weights_only(rows, times_s)}"
    )


ERROR = Reading(
    "result_deviation",
    "Error of the result",
    "Relative to fp64",
    lambda error: f"off by {error:.1e}",
    of_case=_error,
    taken=detail("result_deviation"),
    log_format="~e",
)

PRECISION = Topic(
    Experiment(
        name="precision",
        summary="A matmul's speed against its numerical error, in each format",
        params=(
            Param("m", "Tokens", 4096, "Rows of the input", 2**16, cpu_default=256),
            Param("n", "N", 4096, "Output features", 2**16, cpu_default=256),
            Param("k", "K", 4096, "The dimension that is summed over", 2**16, cpu_default=256),
        ),
        variants=(
            *(Variant(name, f"Both operands in {name}, through torch") for name in DTYPE_BYTES),
            *(Variant(name, f"bf16 inputs and {name} weights, in our kernel") for name in BITS),
        ),
        cost=_cost,
        formula=_formula,
        code=("workloads/numbers.py", *MATMUL.code, *LINEAR.code),
        unsupported=lambda case: why_unsupported(*borrowed(case)),
        readings=(ERROR,),
        advises=False,
    ),
    "Speed and error",
    "What does each number format gain, and what does it lose?",
    {
        "m": (doublings(1, 16384, 4), doublings(1, 256, 4)),
        "k": (doublings(64, 16384, 4), doublings(16, 1024, 4)),
    },
    _takeaway,
)
