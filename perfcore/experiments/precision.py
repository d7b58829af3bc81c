"""One matmul in every number format: its speed against its error."""

import math

from perfcore.costmodel.counts.formats import FORMATS, integer_error, product_error
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.experiments.linear import BITS, LINEAR
from perfcore.experiments.matmul import MATMUL
from perfcore.experiments.readings import Reading, detail
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.kernels.groups import GROUP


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
    error = FORMATS[DTYPES[variant].format].rounding_error
    return (0.0, 0.0) if variant == "fp32" else (error, error)  # the data are made in fp32


def _error(case: Case) -> float:
    result = FORMATS["bf16" if case.variant in BITS else DTYPES[case.variant].result]
    return product_error(_input_errors(case), case.params["k"], result)


def _formula(case: Case) -> list[str]:
    experiment, other = borrowed(case)
    x_error, w_error = _input_errors(case)
    return [
        *experiment.formula(other),
        f"rounding error = √({x_error:.2g}² of x + {w_error:.2g}² of w + the sum's² + the "
        f"result's²) = {_error(case):.2g}",
    ]


def _takeaway(results: Results) -> Takeaway:
    if len(rows := results.rivals()) < 2:
        return []
    origin, times_s = results.figures(rows)
    error_origin, errors = results.figures(rows, ERROR)
    best, exact = times_s.index(min(times_s)), errors.index(min(errors))
    if best == exact:
        said = (
            "{subject} is both the fastest and the most exact here. Narrower formats gain only "
            "where the device has units for them, and enough work."
        )
        return [effect(rows[best], "fastest", origin, said)]
    said = "{subject} is the fastest, {ratio} as fast as {exact}."
    figures = {"exact": rows[exact].variant, "ratio": times_s[exact] / times_s[best]}
    loss = "Its rounding error is {error:.1e}, against {least:.1e}."
    found = [
        effect(rows[best], "fastest", origin, said, **figures),
        effect(rows[best], "rounding", error_origin, loss, error=errors[best], least=errors[exact]),
    ]
    by_name = {row.variant: time_s for row, time_s in zip(rows, times_s, strict=True)}
    if slower := [name for name in BITS if by_name.get(name, 0) > by_name.get("bf16", math.inf)]:
        said = (
            "Weights in {formats} lose to bf16 here: they are widened before each product, which "
            "pays only with few tokens, where reading them is the limit."
        )
        found.append(effect(results.focus[slower[0]], "widening", origin, said, formats=slower))
    return found


ERROR = Reading(
    "result_deviation",
    "Rounding error",
    "Relative to fp64",
    lambda error: f"{error:.1e}",
    of_case=_error,
    taken=detail("result_deviation"),
    log_format="~e",
    noun="rounding error",
)

PRECISION = Experiment(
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
    workload="numbers:precision",
    unsupported=lambda case: Experiment.why_unsupported(*borrowed(case)),
    readings=(ERROR,),
    advises=False,
    page="Precision",
    label="Speed and rounding",
    question="What does each number format gain, and what does it lose?",
    axes={
        "m": (doublings(1, 16384, 4), doublings(1, 256, 4)),
        "k": (doublings(64, 16384, 4), doublings(16, 1024, 4)),
    },
    takeaway=_takeaway,
)
