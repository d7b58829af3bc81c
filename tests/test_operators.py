"""The kernels that the ATen table gives each operator, and their fit."""

import math
import runpy
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

import pytest

from perfcore import sources
from perfcore.calibration.fitting import log_error
from perfcore.costmodel.aten import table
from perfcore.costmodel.aten.call import Call, NoModelError, Tensor
from perfcore.costmodel.aten.table import work_of
from perfcore.costmodel.kernels import Elementwise, Gemm
from perfcore.costmodel.predict import gap_s, predict

SCRIPTS = Path(__file__).parents[1] / "scripts"
H100, H200, A100 = (sources.predicted(g).card() for g in ("h100-sxm", "h200-sxm", "a100-sxm-80gb"))
TIMED_ON = {"h100-sxm": H100, "h200-sxm": H200}


def tensor(*sizes, last=False, dtype="bf16"):
    return Tensor(sizes, dtype).in_layout(last)


def kernels(call):
    work = work_of(call)
    return work.kernel_calls("main", work.unit)


def kinds(call):
    return [getattr(each.kernel, "kind", type(each.kernel)) for each in kernels(call)]


def time_s(call, card=H100):
    return predict(kernels(call), card).kernel_time_s


def convolution(channels=64, taps=3, *, last=False, groups=1, bias=False, wanted=None):
    x, y = tensor(32, channels, 56, 56, last=last), tensor(32, 64, 56, 56, last=last)
    weight = tensor(64, channels // groups, taps, taps, last=last)
    settings = "[1, 1]", str([taps // 2] * 2), "[1, 1]", "False", "[0, 0]", str(groups)
    if wanted:
        return Call("aten::convolution_backward", (y, x, weight, None, *settings, str(wanted)), ())
    return Call("aten::convolution", (x, weight, tensor(64) if bias else None, *settings), (y,))


def batch_norm(x, training=True):
    weight = tensor(x.sizes[1], dtype="fp32")
    return Call("aten::native_batch_norm", (x, *[weight] * 4, str(training)), (x,))


TO_NHWC, TO_NCHW = "convolution: to NHWC", "convolution: to NCHW"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (convolution(last=True), ["convolution: forward"]),
        (convolution(), ["convolution: forward", TO_NHWC, TO_NHWC, TO_NCHW]),
        (convolution(last=True, bias=True), ["convolution: forward", "strided: narrow"]),
        (convolution(taps=1), [Gemm]),
        (convolution(groups=64, bias=True), ["depthwise: forward NCHW"]),
        (convolution(taps=33, groups=2), ["rare convolution: scalar GEMM"] * 6),
        (convolution(3), ["rare convolution: direct NCHW"]),
        (
            convolution(last=True, wanted=[True, True, True]),
            [
                "convolution: input gradient",
                "convolution: weight gradient",
                "reduction: sum of columns",
                "reduction: merge",
            ],
        ),
        (batch_norm(tensor(8, 64, 28, 28), False), ["batch norm: NCHW scale"]),
        (batch_norm(tensor(8, 64, 28, 28, dtype="fp32")), ["batch norm: cuDNN NCHW training"]),
    ],
)
def test_a_call_expands_to_the_kernels_that_cuda_runs(call, expected):
    assert kinds(call) == expected
    assert sum(each.flops for each in kernels(call)) == work_of(call).flops


def test_a_convolution_is_a_matmul_over_taps_and_its_transposes_are_workspace():
    (main,) = kernels(convolution(32, last=True))
    assert main.kernel[1:] == (32 * 56 * 56, 64, 32, 9, 1, False)
    assert main.flops == 2 * 32 * 56 * 56 * 64 * 32 * 9
    assert work_of(convolution(32)).workspace_bytes == 2 * (32 * 56 * 56 * 96 + 64 * 32 * 9)
    assert work_of(convolution(32, last=True)).workspace_bytes == 0


def test_a_traced_convolution_costs_what_a_followed_one_does():
    followed = convolution()
    traced = Call(
        "aten::cudnn_convolution", (*followed.arguments[:2], "[1, 1]", "[1, 1]", "[1, 1]")
    )
    assert kernels(traced) == kernels(followed)


def test_a_transposed_convolution_is_the_input_gradient_of_its_inverse():
    small, large = tensor(8, 64, 16, 16, last=True), tensor(8, 32, 32, 32, last=True)
    weight, settings = tensor(64, 32, 4, 4, last=True), ("[2, 2]", "[1, 1]", "[1, 1]")
    up = Call("aten::convolution", (small, weight, None, *settings, "True"), (large,))
    arguments = (
        small,
        large,
        weight,
        None,
        *settings,
        "False",
        "[0, 0]",
        "1",
        "[True, False, False]",
    )
    assert kernels(up) == kernels(Call("aten::convolution_backward", arguments))


def test_only_a_followed_call_stands_for_the_copies_that_it_makes():
    x = tensor(8, 64, 28, 28, last=True)
    traced = Call("aten::native_group_norm", (x, None, None, "8", "64", "784", "32"))
    assert kinds(replace(traced, results=(x,))) == [*kinds(traced), "strided: transposed far"]


MATRIX = tensor(4096, 1024)


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        (MATRIX, "copy"),
        (Tensor((), "fp64"), "copy"),  # a Python number
        (tensor(1024), "strided: narrow"),
        (tensor(4096, 1024, dtype="fp32"), "strided: mixed dtypes"),
        (Tensor((4096, 1024), "bf16", (1, 4096)), "strided: transposed far"),
    ],
)
def test_wide_loads_need_one_layout_and_one_dtype(other, kind):
    assert kinds(Call("aten::add", (MATRIX, other))) == [kind]


def test_a_weights_gradient_is_aligned_whatever_the_number_of_tokens():
    odd, even = (
        time_s(
            Call(
                "aten::mm",
                (Tensor((1280, n), "bf16", (1, 1280)), Tensor((n, 1152), "bf16", (1152, 1))),
            )
        )
        for n in (26083, 26112)
    )
    assert odd == pytest.approx(even, rel=0.01)


def test_few_channels_starve_batch_norm_only_in_nchw():
    def slowdown(last):
        few, many = (tensor(4096 // c, c, 112, 112, last=last) for c in (32, 512))
        return time_s(batch_norm(few)) / time_s(batch_norm(many))

    assert slowdown(False) > 2.5 and slowdown(True) < slowdown(False)


def test_a_window_larger_than_the_image_costs_what_the_image_does():
    x, y = tensor(8, 1280, 7, 7), tensor(8, 1280, 1, 1)
    whole, beyond = (Call("aten::avg_pool2d", (x, side, side, "0"), (y,)) for side in ("7", "2560"))
    assert kernels(beyond) == kernels(whole)


def test_experts_share_the_tokens_of_a_grouped_matmul():
    call = Call("aten::_grouped_mm", (tensor(4096, 512), tensor(8, 512, 256)), (tensor(4096, 256),))
    assert kernels(call)[0].kernel == Gemm(512, 256, 512, "bf16", "nn", 8)
    assert work_of(call).flops == 2 * 4096 * 512 * 256


def test_the_gradient_of_a_resize_waits_for_adds_to_one_address():
    def backward(side):
        arguments = tensor(8, 256, 64, 64, dtype="fp32"), "[64, 64]", str([8, 256, side, side])
        return time_s(Call("aten::upsample_bilinear2d_backward", arguments))

    assert backward(1) > 10 * backward(8) > 20 * backward(32)


def test_a_scan_of_very_many_short_rows_gives_each_a_block():
    def blocks(rows):
        (scan,) = kernels(Call("aten::cumsum", (tensor(rows, 16), "-1")))
        return scan.kernel.elements // scan.kernel.width

    assert (blocks(2**13), blocks(2**14)) == (2**13 // 32, 2**14)


def test_dilation_takes_a_depthwise_filter_off_the_fast_kernel_in_nhwc_alone():
    def slowdown(last):
        plain = convolution(groups=64, last=last)
        arguments = (*plain.arguments[:5], "[2, 2]", *plain.arguments[6:])
        return time_s(replace(plain, arguments=arguments)) / time_s(plain)

    assert slowdown(False) == 1 and slowdown(True) > 8


def test_adam_reads_four_lists_and_writes_three():
    weights = [tensor(2**20, dtype="fp32")] * 50
    work = work_of(Call("aten::_fused_adamw_", (*[weights] * 4, [], [Tensor((), "fp32")] * 50), ()))
    assert work.traffic_bytes == 7 * 4 * 50 * 2**20
    assert len(work.kernel_calls("step", "fp32")) == 3  # 800 blocks, 320 to a launch


def test_attention_grows_with_its_keys_and_with_a_bias_or_dropout():
    def attention(keys=1024, bias=None, dropout="0."):
        q, k = tensor(8, 16, 1024, 64), tensor(8, 16, keys, 64)
        arguments = q, k, k, bias, "True", dropout, "False"
        return time_s(Call("aten::_scaled_dot_product_cudnn_attention", arguments))

    assert attention(4096) / attention(2048) == pytest.approx(2, rel=0.1)
    assert attention(dropout="0.1") > 1.2 * attention()
    assert attention(bias=tensor(8, 1, 1024, 1024)) > 1.2 * attention()


def test_times_follow_the_cards_constants():
    relu, dense = Call("aten::relu", (tensor(2**28),)), convolution(1024, last=True)
    bandwidth = H200.constants["dram_bytes_per_s"] / H100.constants["dram_bytes_per_s"]
    assert time_s(relu) / time_s(relu, H200) == pytest.approx(bandwidth, rel=0.02)
    depthwise = convolution(taps=5, groups=64)  # its instructions are the limit
    assert time_s(depthwise, H200) == pytest.approx(time_s(depthwise), rel=0.05)
    assert time_s(depthwise, A100) > 1.5 * time_s(depthwise)
    assert time_s(dense, A100) > 1.5 * time_s(dense)


def test_kernel_time_leaves_out_the_gaps_and_the_waits_for_python():
    four = kernels(convolution())
    alone, waiting = predict(four, H100), predict(four, H100, python_s=1.0)
    assert alone.time_s - alone.kernel_time_s == pytest.approx(4 * gap_s(H100))
    assert waiting.kernel_time_s == pytest.approx(alone.kernel_time_s)


def test_any_arguments_give_a_fitted_time_or_a_reason():
    rng = Random(0)

    def argument(like):
        sizes = tuple(rng.choice((0, 1, 1, 2, 3, 7, 64, 640)) for _ in range(rng.randint(0, 5)))
        other = Tensor(
            sizes, rng.choice(("bf16", "fp32", "int64")), (*rng.choices((0, 1, 64), k=len(sizes)),)
        )
        words = None, "0", "1", "-1", "True", "False", "[2, 2]", "[0, 3, 9]", "[True, True, True]"
        return rng.choice((like, like, like, other, other, [like, other], *rng.sample(words, 3)))

    names = [*table._FORMULAS, "aten::_foreach_add_", "aten::_fused_sgd_", "triton_red_fused"]
    for name in names * 25:
        sizes = rng.choices((1, 3, 8, 64), k=rng.randint(2, 5))
        like = tensor(*sizes, last=rng.random() < 0.5, dtype=rng.choice(("bf16", "fp32")))
        arguments = tuple(argument(like) for _ in range(rng.randint(0, 12)))
        call = Call(name, arguments, rng.choice((None, (like,))), element_bytes=2)
        try:
            own = kernels(call)
        except NoModelError:
            continue
        if prediction := predict(own, H100):
            assert 0 < prediction.time_s < math.inf, call
        for each in own:
            if isinstance(each.kernel, Elementwise):
                assert each.kernel.kind in H100.fit.elementwise, call


@pytest.fixture(scope="module")
def script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SCRIPTS)
        return runpy.run_path(str(SCRIPTS / "fit_operators.py"))


@pytest.fixture(scope="module")
def timed(script):
    return [each for _, each in script["timings"](TIMED_ON, every=7) if each.experiment]


def test_the_ranges_hold_about_nine_of_the_kept_timings_in_ten(timed):
    predictions = [(predict(each.cost.kernels, TIMED_ON[each.gpu]), each.time_s) for each in timed]
    assert 0.87 < fmean(p.low_s <= time_s <= p.high_s for p, time_s in predictions) < 0.97


@pytest.mark.parametrize(
    ("family", "most"),
    {
        "convolution": 0.2,
        "batch norm": 0.15,
        "layer norm": 0.1,
        "sorting": 0.15,
        "scan": 0.2,
    }.items(),
)
def test_long_kernels_are_priced_as_they_were_timed(timed, family, most):
    own = [each for each in timed if each.experiment == family and each.time_s > 20e-6]
    assert fmean(min(abs(log_error(t.cost, t.time_s, TIMED_ON[t.gpu])), 1) for t in own) < most


def test_the_script_makes_a_family_again_from_round_values(script, timed):
    own = [each for each in timed if each.experiment == "group norm"]
    held = {key: value for key, value in script["values_of"](H100.fit).items() if ":" not in key[1]}
    values = script["fit_family"](TIMED_ON, own, held)
    (again,) = script["with_values"]({"": H100}, values).values()
    errors = [fmean(abs(log_error(t.cost, t.time_s, card)) for t in own) for card in (again, H100)]
    assert errors[0] == pytest.approx(errors[1], abs=0.03)


def test_random_cases_are_recorded_with_their_shapes(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import operator_cases
    import time_operators

    monkeypatch.setattr(operator_cases.Draw, "most_elements", 2e4)
    monkeypatch.setattr(time_operators, "_FLUSHED_BYTES", 8)
    trace = time_operators.profiled("abc", ["layer_norm"], "cpu")
    assert "aten::native_layer_norm" in trace.names and trace.shapes
