"""A plugin's outline and counts as a declaration like any other."""

from collections.abc import Callable
from functools import partial

from perfcore import units
from perfcore.experiments.spec import Case, Experiment, needs_triton
from perfcore.findings import Finding
from perfcore.plugins.outline import NO_UNIT, CountedCost, Outline

_Cost = Callable[[Case], CountedCost]
_WORTH_FUSING = 1.2  # traffic over the inputs plus the outputs
_LISTED_OPERATORS = 12


def _unsupported(cost_of: _Cost, reference: str, case: Case) -> str | None:
    cost, device = cost_of(case), case.device
    if cost.needs == "gpu" and not device.is_gpu:
        return "it is declared gpu_only, and needs an NVIDIA GPU"
    if reason := cost.refusal or (cost.needs == "triton" and needs_triton(device)):
        return reason
    # The check copies the inputs, and runs the reference on another copy of twice the width.
    wide_bytes = 2 * cost_of(case._replace(variant=reference)).footprint_bytes
    checking_bytes = cost.footprint_bytes + cost.input_bytes + wide_bytes
    if not device.is_gpu and cost.footprint_bytes <= device.capacity_bytes < checking_bytes:
        return (
            f"checking it against the reference would need {units.size(checking_bytes)}, and "
            f"{units.size(device.capacity_bytes)} can be used"
        )
    return None


def _diagnose(cost_of: _Cost, case: Case, limit: str, gap: float | None) -> Finding | None:
    cost = cost_of(case)
    if not cost.by_operator:
        said = "The prediction is for one ideal kernel: the model cannot see inside {subject}."
        return case.finding(limit, said)
    if limit == "memory" and cost.traffic_bytes > _WORTH_FUSING * cost.least_bytes > 0:
        return case.finding(
            limit,
            "Its {launches:operator} move {traffic_bytes}; one fused kernel would move "
            "{least_bytes}.",
            launches=cost.launches,
            traffic_bytes=cost.traffic_bytes,
            least_bytes=cost.least_bytes,
        )
    return None


def _formula(cost_of: _Cost, case: Case) -> list[str]:
    cost = cost_of(case)
    lines = [f"FLOPs: {cost.flops_origin.text}", f"bytes: {cost.traffic_origin.text}"]
    if cost.by_operator and cost.unit != NO_UNIT:
        lines += [
            f"  {step.name}: {units.work(step.flops)}, {units.size(step.traffic_bytes)}"
            for step in cost.kernels[:_LISTED_OPERATORS]
        ]
        if (more := len(cost.kernels) - _LISTED_OPERATORS) > 0:
            lines.append(f"  and {more:,} more")
    return lines


def as_experiment(
    name: str, outline: Outline, cost: Callable[[str, Case], CountedCost]
) -> Experiment:
    cost_of = partial(cost, outline.name)
    return Experiment(
        name=name,
        summary=outline.summary,
        params=outline.params,
        variants=outline.variants,
        cost=cost_of,
        formula=partial(_formula, cost_of),
        code=("workloads/plugin.py",),
        unsupported=partial(_unsupported, cost_of, outline.variants[0].name),
        diagnose=partial(_diagnose, cost_of),
        profile="launches",
    )
