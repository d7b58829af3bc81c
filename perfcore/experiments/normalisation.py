"""Batch, group and layer norm over a batch of images, in both layouts."""

from dataclasses import replace
from math import gcd, prod

from perfcore import units
from perfcore.costmodel.aten.call import Call, Tensor
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES
from perfcore.experiments import images
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import STORAGE_DTYPE, Case, Experiment, Param, Takeaway
from perfcore.results.types import Params

_NORMS = {"batch": "Batch", "group": "Group", "layer": "Layer"}
_DIRECTIONS = {"forward": "Forward", "both": "Forward and backward"}
_ALL_GRADIENTS = "[True, True, True]"


def groups_of(params: Params) -> int:
    """The usual 32, or the most that divides it and the channels."""
    return gcd(params["channels"], 32)


def _calls(case: Case, x: Tensor) -> tuple[Call, Call]:
    """Forward and backward. The output's gradient is laid out as the input is."""
    (batch, channels, *image), norm = x.sizes, case.params["norm"]
    weight = Tensor((channels,), "fp32" if norm == "batch" else x.dtype)
    name = f"aten::native_{norm}_norm"
    if norm == "batch":
        forward = x, weight, weight, None, None, "True"
        return Call(name, forward, (x,)), Call(
            f"{name}_backward", (x, x, weight, weight, "True"), (x,)
        )
    if norm == "group":
        sizes = [*map(str, (batch, channels, prod(image), groups_of(case.params)))]
        backward = x, x.resized(x.sizes), None, None, weight, *sizes, _ALL_GRADIENTS
        return Call(name, (x, weight, weight, *sizes), (x,)), Call(
            f"{name}_backward", backward, (x,)
        )
    first, across, *others = x.all_strides
    rows = replace(x, sizes=(batch, *image, channels), strides=(first, *others, across))
    gradient = Call(f"{name}_backward", (rows, rows, str([channels]), _ALL_GRADIENTS), (rows,))
    return Call(name, (rows, str([channels]), weight, weight), (rows,)), gradient


def _cost(case: Case) -> Cost:
    x, both = images.laid_out(case, images.image_sizes(case)), case.params["direction"] == "both"
    return images.cost_of(case, _calls(case, x)[: 1 + both], "fp32", [x] * (1 + both))


def _unsupported(case: Case) -> str | None:
    batch, channels, side, _ = sizes = images.image_sizes(case)
    averaged = {"batch": batch * side**2, "group": channels // groups_of(case.params) * side**2}
    if averaged.get(case.params["norm"], channels) < 4:
        return "each mean and variance needs at least four values"
    too_large = prod(sizes) > images.MOST_ELEMENTS
    return "the kernels that are modelled take under 2³¹ elements" if too_large else None


def _passes(case: Case, cost: Cost) -> int:
    size_bytes = prod(images.image_sizes(case)) * DTYPE_BYTES[case.params["dtype"]]
    return round(cost.traffic_bytes / size_bytes)


def _formula(case: Case) -> list[str]:
    cost, elements = _cost(case), prod(images.image_sizes(case))
    return [
        f"bytes = {_passes(case, cost)} passes · {elements:,} · "
        f"{DTYPE_BYTES[case.params['dtype']]} B = {units.size(cost.traffic_bytes)}",
        "FLOPs = one for each element, in each direction",
    ]


def _takeaway(results: Results) -> Takeaway:
    ranking = results.ranking()
    if not (pair := results.pair("nchw", "channels_last")) or not pair[0].case.device.is_gpu:
        return [ranking]
    params, _, device = pair[0].case
    if params["norm"] == "batch":
        said = (
            "In NCHW one thread block sums each channel. That makes {blocks:block} for {sms} SMs, "
            "each of which needs several to hide DRAM's latency."
        )
        blocks = effect(
            pair[0], "occupancy", "predicted", said, blocks=params["channels"], sms=device.sm_count
        )
        return [ranking, blocks]
    suited, copied = pair if params["norm"] == "group" else pair[::-1]
    said = (
        "The kernels take only {suited}, so {subject} is copied first, and makes {passes} passes "
        "over memory against {fewest}."
    )
    passes, fewest = (_passes(row.case, row.cost) for row in (copied, suited))
    figures = {"suited": suited.variant, "passes": passes, "fewest": fewest}
    return [
        ranking,
        effect(copied, "copies", "predicted", said, **figures) if passes > fewest else None,
    ]


NORMALISATION = Experiment(
    name="normalisation",
    summary="Batch, group or layer norm over images, in NCHW and channels_last",
    params=(
        Param(
            "norm",
            "Norm",
            "batch",
            "Statistics for each channel, for 32 groups of an image's channels, or for each pixel",
            choices=(*_NORMS,),
            choice_labels=_NORMS,
        ),
        *images.SIZES,
        Param(
            "direction",
            "Pass",
            "both",
            "Both work out their statistics from the input, as in training",
            choices=(*_DIRECTIONS,),
            choice_labels=_DIRECTIONS,
        ),
        STORAGE_DTYPE,
    ),
    variants=images.LAYOUTS,
    cost=_cost,
    formula=_formula,
    workload="images:Normalisation",
    unsupported=_unsupported,
    page=images.PAGE,
    label="Normalisation",
    question="Which layout does each norm want?",
    axes=images.AXES,
    charts=("time", "bandwidth"),
    takeaway=_takeaway,
)
