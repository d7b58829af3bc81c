"""Fit `Costs` of kernels/plans.py to timings/plans, and print them: `python scripts/fit_plans.py`.

A first fit sees every other shape, and is scored on the rest: by its errors, and by how the plan
that it chooses among those timed compares with the fastest and with cuBLAS.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import NamedTuple

from perfcore import files
from perfcore.calibration.fitting import minimise
from perfcore.costmodel.kernels import Gemm
from perfcore.costmodel.timing.gemm import planned_rates
from perfcore.kernels.plans import Costs, Plan, Rates, Shape, assumed_rates, cycles
from perfcore.results import calibrations

FOLDER = Path(__file__).parents[1] / "timings" / "plans"
_PULL = 0.1  # towards today's costs, which only decides what the timings leave open


class Timed(NamedTuple):
    shape: Shape
    rates: Rates
    cublas_cycles: float
    plans: dict[Plan, float]  # with their cycles


def timings() -> Iterator[Timed]:
    for path in sorted(FOLDER.glob("*.json*")):
        card = calibrations.named(path.name.rpartition("-")[0]).card
        for row in json.loads(files.read_text(path, 10**8)):
            shape = m, n, k = tuple(row["shape"])
            rates = planned_rates(Gemm(m, n, k, "bf16"), card)
            plans = {Plan(*plan): time_s * card.clock_hz for plan, time_s in row["plans"]}
            yield Timed(shape, rates, row["cublas_s"] * card.clock_hz, plans)


def log_error(each: Timed, plan: Plan, costs: Costs) -> float:
    return math.log(sum(cycles(plan, each.shape, each.rates, costs)) / each.plans[plan])


def fitted(shapes: Sequence[Timed]) -> Costs:
    pairs, start = [(each, plan) for each in shapes for plan in each.plans], Costs()._asdict()

    def errors(values: Mapping[str, float], _: Sequence[int]) -> list[float]:
        costs = Costs(**values)
        return [log_error(*pair, costs) for pair in pairs]

    found = minimise(errors, start, dict.fromkeys(start, range(len(pairs))), _PULL, tolerance=1e-3)
    return Costs(**{name: float(f"{value:.3g}") for name, value in found.items()})


def chosen(each: Timed, costs: Costs) -> Plan:
    given = each.shape, assumed_rates(each.shape, each.rates.sm_count), costs
    return min(each.plans, key=lambda plan: sum(cycles(plan, *given)))


def main() -> None:
    shapes = [*timings()]
    unseen = {each.shape for each in shapes[1::2]}
    costs = fitted([each for each in shapes if each.shape not in unseen])
    choices = [(each, chosen(each, costs)) for each in shapes[1::2]]
    errors = [abs(math.expm1(log_error(*choice, costs))) for choice in choices]
    print(f"{len(errors)} unseen shapes: {fmean(errors):.1%} off, and {max(errors):.1%} at most")
    for peer, ratios in {
        "the fastest plan": [min(each.plans.values()) / each.plans[plan] for each, plan in choices],
        "cuBLAS": [each.cublas_cycles / each.plans[plan] for each, plan in choices],
    }.items():
        print(f"speed over {peer}: {geometric_mean(ratios):.3f}, and {min(ratios):.2f} at least")
    print(fitted(shapes))


if __name__ == "__main__":
    main()
