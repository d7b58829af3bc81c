"""The convolution and normalisation experiments."""

import pytest
import torch
from helpers import point, predicted
from topic_helpers import takeaway

from perfcore import sources
from perfcore.errors import InputError
from perfcore.hardware import local
from perfcore.measure.point import measure

SMALL = {"batch": 3, "channels": 16, "side": 9}
CASES = [
    *(
        ("convolution", {"grouping": grouping, "direction": direction} | more)
        for direction in ("forward", "input_gradient", "weight_gradient")
        for grouping, more in (
            ("dense", {"filter_size": 4, "stride": 2}),
            ("grouped", {"expansion": 2}),
            ("depthwise", {"dtype": "bf16"}),
        )
    ),
    *(
        ("normalisation", {"norm": norm} | more)
        for norm in ("batch", "group", "layer")
        for more in ({"direction": "forward"}, {"dtype": "bf16"})
    ),
]


def measured(device, experiment, **given):
    results = measure(point(experiment, device, **given), device, lambda stage: None)
    assert [(result.status, result.reason) for result in results] == [("ok", None)] * 2
    return results


@pytest.mark.parametrize(("experiment", "given"), CASES)
def test_both_layouts_pass_their_checks(experiment, given):
    assert all(result.time_s > 0 for result in measured(local.cpu(), experiment, **SMALL | given))


@pytest.mark.gpu
@pytest.mark.parametrize(("experiment", "given"), [*CASES, ("convolution", {"dtype": "fp32"})])
def test_both_layouts_pass_their_checks_on_a_gpu(experiment, given):
    with torch.cuda.stream(torch.cuda.Stream()):  # the default one cannot be captured
        assert all(result.time_s > 0 for result in measured(local.find(), experiment, **given))


def test_a_convolutions_counts():
    nchw, last = (predicted("convolution", v, "h100-sxm") for v in ("nchw", "channels_last"))
    tensors_bytes = 2 * (2 * 64 * 128 * 56 * 56 + 128 * 128 * 9)
    assert nchw.cost.flops == last.cost.flops == 2 * 64 * 56 * 56 * 128 * 128 * 9
    assert (last.cost.traffic_bytes, nchw.cost.traffic_bytes) == (tensors_bytes, 3 * tensors_bytes)
    assert nchw.cost.memory_bytes - last.cost.memory_bytes == tensors_bytes
    assert predicted("convolution", "nchw", "h100-sxm", dtype="fp32").cost.unit == "tf32"


@pytest.mark.parametrize(
    ("experiment", "given", "faster", "cause"),
    [
        ("convolution", {}, "channels_last", "transposes"),
        ("convolution", {"grouping": "depthwise"}, "channels_last", "depthwise"),
        ("normalisation", {}, "channels_last", "occupancy"),
        ("normalisation", {"norm": "group"}, "nchw", "copies"),
        ("normalisation", {"norm": "layer"}, "channels_last", "copies"),
    ],
)
def test_the_takeaway_names_the_faster_layout_and_why(experiment, given, faster, cause):
    ranking, why = takeaway(sources.predicted("h100-sxm"), experiment, **given)
    assert (ranking.subject, why.cause) == (faster, cause)


def test_impossible_settings_say_why():
    with pytest.raises(InputError):
        point("convolution", local.cpu(), grouping="grouped", channels=12)
    assert predicted("normalisation", "nchw", "h100-sxm", batch=1, side=1).status == "unsupported"
