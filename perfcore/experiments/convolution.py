"""A 2D convolution and its two gradients, in both layouts."""

from math import prod

from perfcore import units
from perfcore.costmodel.aten.call import Call
from perfcore.costmodel.kernels import Cost, Elementwise, Gemm
from perfcore.errors import InputError
from perfcore.experiments import images
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import STORAGE_DTYPE, Case, Experiment, Param, Takeaway
from perfcore.experiments.sweeps import doublings
from perfcore.results.types import Params

_DIRECTIONS = {
    "forward": "Forward",
    "input_gradient": "Input gradient",
    "weight_gradient": "Weight gradient",
}
_GROUPINGS = {"dense": "Dense", "grouped": "Grouped", "depthwise": "Depthwise"}
_GROUP_CHANNELS = 8  # as in RegNet's smaller models


def groups_of(params: Params) -> int:
    channels: int = params["channels"]
    return {"dense": 1, "grouped": channels // _GROUP_CHANNELS}.get(params["grouping"], channels)


def sizes_of(case: Case) -> tuple[tuple[int, ...], ...]:
    """The input's, the weight's and the output's."""
    params, x = case.params, images.image_sizes(case)
    taps, filters = params["filter_size"], params["channels"] * params["expansion"]
    side = (params["side"] + taps // 2 * 2 - taps) // params["stride"] + 1
    weight = filters, params["channels"] // groups_of(params), taps, taps
    return x, weight, (params["batch"], filters, side, side)


def settings_of(params: Params) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    """ATen's stride, padding, dilation, transposed, output padding and groups."""
    padding = params["filter_size"] // 2
    return [params["stride"]] * 2, [padding] * 2, [1, 1], False, [0, 0], groups_of(params)


def unit_of(case: Case) -> str:
    """Unlike a matmul, an fp32 convolution runs as tf32 unless PyTorch is told otherwise."""
    dtype: str = case.params["dtype"]
    return "tf32" if dtype == "fp32" and not case.device.lacks("tf32") else dtype


def _cost(case: Case) -> Cost:
    x, weight, y = (images.laid_out(case, sizes) for sizes in sizes_of(case))
    settings, direction = map(str, settings_of(case.params)), case.params["direction"]
    if direction == "forward":
        call = Call("aten::convolution", (x, weight, None, *settings), (y,))
        return images.cost_of(case, [call], unit_of(case), (x, weight))
    of_input = direction == "input_gradient"
    arguments = y, x, weight, None, *settings, str([of_input, not of_input, False])
    call = Call("aten::convolution_backward", arguments, (x if of_input else weight,))
    return images.cost_of(case, [call], unit_of(case), (x, weight, y))


def _validate(params: Params) -> None:
    if params["grouping"] == "grouped" and params["channels"] % _GROUP_CHANNELS:
        raise InputError(f"grouped channels must be a multiple of {_GROUP_CHANNELS}")


def _unsupported(case: Case) -> str | None:
    too_large = max(map(prod, sizes_of(case))) > images.MOST_ELEMENTS
    return "cuDNN takes tensors of under 2³¹ elements" if too_large else None


def _layout_copies(cost: Cost) -> tuple[int, float]:
    """How many transposes cuDNN adds, and their share of the bytes."""
    copies = [call for call in cost.kernels if call.name.endswith(("to NHWC", "to NCHW"))]
    return len(copies), sum(call.traffic_bytes for call in copies) / cost.traffic_bytes


def _formula(case: Case) -> list[str]:
    (_, weight, y), cost = sizes_of(case), _cost(case)
    copies, _ = _layout_copies(cost)
    more = f", and {units.count(copies, 'transpose')}" if copies else ""
    return [
        f"FLOPs = 2 · outputs · a filter's weights = 2 · {prod(y):,} · {prod(weight[1:]):,}",
        f"bytes = input + weight + output{more} = {units.size(cost.traffic_bytes)}",
    ]


def _takeaway(results: Results) -> Takeaway:
    ranking = results.ranking()
    if not (pair := results.pair("nchw", "channels_last")) or not pair[0].case.device.is_gpu:
        return [ranking]
    cost = pair[0].cost
    (copies, share), kernel = _layout_copies(cost), cost.kernels[0].kernel
    cause, said = "direct", "With so few channels, NCHW runs on CUDA cores and transposes nothing."
    if copies:
        cause = "transposes"
        said = (
            "Tensor cores need the channels innermost, so in NCHW cuDNN adds {copies:transpose}, "
            "which move {moved_share} of the bytes."
        )
    elif isinstance(kernel, Gemm):
        cause, said = "matmul", "A 1 × 1 filter is a plain matmul, which needs no transposes."
    elif isinstance(kernel, Elementwise) and "depthwise" in kernel.kind:
        cause = "depthwise"
        said = (
            "A depthwise filter gives tensor cores nothing to sum. NCHW runs PyTorch's own kernel, "
            "and channels_last runs cuDNN's."
        )
    return [ranking, effect(pair[0], cause, "predicted", said, copies=copies, moved_share=share)]


CONVOLUTION = Experiment(
    name="convolution",
    summary="A 2D convolution or one of its gradients, in NCHW and channels_last",
    params=(
        *images.SIZES,
        Param("expansion", "Expansion", 1, "Output channels for each input channel", 64),
        Param("filter_size", "Filter size", 3, "Height and width of a filter", 32),
        Param("stride", "Stride", 1, "Pixels from one window to the next", 32),
        Param(
            "grouping",
            "Grouping",
            "dense",
            f"Whether a filter sees every channel, a group of {_GROUP_CHANNELS}, or only one",
            choices=(*_GROUPINGS,),
            choice_labels=_GROUPINGS,
        ),
        Param(
            "direction",
            "Pass",
            "forward",
            "Training runs all three, and each has the same FLOPs",
            choices=(*_DIRECTIONS,),
            choice_labels=_DIRECTIONS,
        ),
        STORAGE_DTYPE,
    ),
    variants=images.LAYOUTS,
    cost=_cost,
    formula=_formula,
    workload="images:Convolution",
    unsupported=_unsupported,
    validate=_validate,
    page=images.PAGE,
    label="Convolution",
    question="What does a convolution pay for PyTorch's default layout?",
    axes=images.AXES,
    charts=("time", "rate"),
    stops={"expansion": doublings(1, 8), "filter_size": (1, 3, 5, 7), "stride": (1, 2, 4)},
    takeaway=_takeaway,
)
