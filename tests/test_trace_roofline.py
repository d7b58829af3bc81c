"""Operators' work against worked figures and torch's own FLOP counter."""

import pytest
import torch
from helpers import predicted
from pytest import approx
from torch.utils.flop_counter import FlopCounterMode
from trace_helpers import FP32, H100, back_to_back, by_name, document, launch, report_of, shapes

MB = 2**20
QKV = [2, 8, 1024, 64], [2, 2, 1024, 64], [2, 2, 1024, 64]


def row_of(operator, args, name="k", dur=1000, **options):
    (row,) = report_of(back_to_back((operator, args, name, dur)), **options).roofline.rows
    return row


@pytest.mark.parametrize(
    ("operator", "args", "flops", "traffic_bytes"),
    [
        ("mm", shapes([8, 4], [4, 2]), 128, 2 * (32 + 8 + 16)),
        ("addmm", shapes([2], [8, 4], [4, 2], "1", "1"), 128, 2 * (2 + 32 + 8 + 16)),
        ("baddbmm", shapes([3, 8, 2], [3, 8, 4], [3, 4, 2], "0", "1"), 384, 6 * (32 + 8 + 16)),
        ("mul", shapes([4, 1], ([8], FP32)), 32, 8 + 32 + 4 * 32),
        ("mul", shapes([8], ([], "double"), [8]), 8, 16 + 8 + 16),  # the third is `out`
        ("add_", shapes([8], [8], "1"), 8, 48),
        ("div", shapes([4, 8], "2", strides=[[1, 0], []]), 32, 8 + 64),
        ("gt", shapes([8], "0"), 8, 16 + 8),
        ("copy_", shapes(([8], FP32), [8]), 8, 32 + 16),
        ("fill_", shapes([8], "0"), 8, 16),
        ("sum", shapes([4, 8], "[-1]", "False"), 32, 64 + 8),
        ("_softmax", shapes([4, 8], "-1"), 32, 128),
        ("_softmax_backward_data", shapes([4, 8], [4, 8], "-1"), 32, 192),
        ("native_layer_norm", shapes([4, 8], "[8]", [8], [8]), 32, 128),
        ("cudnn_batch_norm_backward", shapes([2, 4, 3], [2, 4, 3], [4]), 24, 144),
    ],
)
def test_flops_and_least_traffic(operator, args, flops, traffic_bytes):
    row = row_of(f"aten::{operator}", args)
    assert (row["flops"], row["traffic_bytes"]) == (flops, traffic_bytes)


@pytest.mark.parametrize(("causal", "share"), [("False", 1), ("True", 0.5)])
def test_attention_in_both_layouts_and_directions(causal, share):
    flops = 4 * 2 * 8 * 1024**2 * 64 * share
    cudnn = row_of("aten::_cudnn_attention_forward", shapes(*QKV, *[""] * 7, causal))
    assert (cudnn["flops"], cudnn["traffic_bytes"]) == (flops, 5 * MB)
    assert cudnn["experiment"]["params"]["kv_heads"] == 2
    q, k, v = ([b, s, h, d] for b, h, s, d in QKV)
    flash = row_of("aten::_flash_attention_backward", shapes(q, q, k, v, *[""] * 7, causal))
    assert (flash["flops"], flash["traffic_bytes"]) == (2.5 * flops, 10 * MB)


def test_one_causal_query_sees_the_whole_cache_in_flash_attention():
    q, kv = [1, 1, 8, 64], [1, 4096, 8, 64]
    row = row_of("aten::_flash_attention_forward", shapes(q, kv, kv, *[""] * 5, "True"))
    assert row["flops"] == approx(4 * 8 * 4096 * 64, rel=1e-3)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 0, 1), (3, 2, 2)])
def test_convolutions_match_torchs_counter(stride, padding, dilation, transposed):
    kind = torch.nn.ConvTranspose2d if transposed else torch.nn.Conv2d
    layer = kind(4, 6, 3, stride, padding, dilation=dilation, bias=False)
    x = torch.randn(2, 4, 11, 13, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
        forward_flops = counter.get_total_flops()
        y.sum().backward()
    tensors = [list(t.shape) for t in (y, x, layer.weight)]
    p, s, d, none = (f"[{n}, {n}]" for n in (padding, stride, dilation, 0))
    settings = (p, none, s, d, "1") if transposed else (p, s, d, "1")
    name = "aten::cudnn_convolution" + "_transpose" * transposed
    assert row_of(name, shapes(*tensors[1:], *settings))["flops"] == forward_flops
    args = shapes(*tensors, "", s, p, d, str(transposed), none, "1", "[True, True, False]")
    backward_flops = counter.get_total_flops() - forward_flops
    assert row_of("aten::convolution_backward", args)["flops"] == backward_flops


def test_an_unrecorded_stride_is_taken_from_the_next_operator():
    calls = []
    for size in (8, 4):
        calls.append(("aten::cudnn_convolution", shapes([1, 4, 8, 8], [6, 4, 3, 3]), "k", 10))
        calls.append(("aten::relu", shapes([1, 6, size, size]), "k", 10))
    rows = [r for r in report_of(back_to_back(*calls)).roofline.rows if r["assumed"]]
    assert sorted(row["flops"] for row in rows) == [2 * 6 * n * 4 * 9 for n in (16, 64)]


def test_rows_rank_by_recoverable_time_and_the_rest_is_listed():
    report = report_of(
        back_to_back(
            ("aten::mm", shapes([8192, 8192], [8192, 8192]), "k", 1200),
            ("aten::relu", shapes([MB]), "k", 300),
            ("aten::copy_", shapes([MB], [MB]), "ncclKernel", 400),
            ("my::op", shapes([8]), "k", 100),
        )
    )
    relu, mm = report.roofline.rows
    assert (relu["name"], relu["limit"], mm["limit"]) == ("aten::relu", "memory", "compute")
    assert relu["recoverable_s"] == approx(300e-6 - 4 * MB / 3350e9)
    assert mm["roofline_s"] == approx(2 * 8192**3 / 989.4e12)
    assert report.roofline.covered_share == approx(0.75)
    assert by_name(report.roofline.uncovered)["my::op"]["share"] == approx(0.05)


def test_fp32_is_held_to_the_peak_that_its_kernel_uses():
    args = shapes([64, 64], [64, 64], dtype=FP32)
    assert row_of("aten::mm", args, "ampere_sgemm_128x64_nn")["dtype"] == "fp32"
    assert row_of("aten::mm", args, "sm90_xmma_gemm_f32f32_tf32f32_f32")["dtype"] == "tf32"
    assert row_of("aten::mm", args, "unheard_of", gpu="t4")["dtype"] == "fp32"


@pytest.mark.parametrize(("elements", "cause"), [(4 * MB, "L2"), (1024 * MB, "unexplained")])
def test_a_time_below_the_bound_is_explained_or_says_that_it_is_not(elements, cause):
    row = row_of("aten::relu", shapes([elements]), dur=1)
    assert (row["above_roof"], row["recoverable_s"]) == (cause, 0)


def test_an_unknown_card_borrows_no_figures_until_one_is_chosen():
    events = back_to_back(("aten::mm", shapes([64, 64], [64, 64]), "k", 10))
    unknown = document(events, H100 | {"name": "NVIDIA Z1"})
    report = report_of(unknown)
    assert report.gpu is None and "not in the catalogue" in report.roofline_note
    assert report.roofline.rows[0]["roofline_s"] is None
    assert report_of(unknown, gpu="a10").roofline.rows[0]["roofline_s"] == approx(24576 / 600e9)
    assert report_of(unknown, gpu="t4").roofline.uncovered[0]["reason"] == "T4 has no bf16 peak"


def test_without_shapes_it_says_how_to_record_them():
    report = report_of(back_to_back(("aten::mm", None, "k", 10)))
    assert "record_shapes=True" in report.roofline_note and report.roofline.covered_share == 0


def test_l2_does_not_explain_any_speed():
    assert row_of("aten::relu", shapes([8 * MB]), dur=5)["above_roof"] == "L2"
    assert row_of("aten::relu", shapes([8 * MB]), dur=1)["above_roof"] == "unexplained"


def test_a_sum_whose_kernel_is_missing_is_not_covered():
    events = launch("aten::sum", 0, 5, 1, "Memset", shapes([MB]), category="gpu_memset")
    (row,) = report_of(events).roofline.uncovered
    assert "no kernel" in row["reason"]


@pytest.mark.parametrize("gpu", ["h100-sxm", "a100-sxm-80gb"])
def test_an_operator_in_a_trace_costs_what_its_experiment_does(gpu):
    mm = row_of(
        "aten::mm", shapes([3000, 1000], [1000, 50257], strides=[[1000, 1], [1, 1000]]), gpu=gpu
    )
    theirs = predicted("matmul", "torch", gpu, m=3000, n=50257, k=1000)
    assert mm["predicted_s"] == theirs.predicted_s
    fused = row_of("aten::_cudnn_attention_forward", shapes(*QKV, *[""] * 7, "True"), gpu=gpu)
    theirs = predicted("attention", "cudnn", gpu, **fused["experiment"]["params"])
    assert fused["predicted_s"] == theirs.predicted_s


def test_attentions_bias_is_traffic():
    qkv, bias = [[4, 16, 2048, 64]] * 3, [4, 16, 2048, 2048]
    row = row_of("aten::_scaled_dot_product_efficient_attention", shapes(*qkv, bias))
    assert row["traffic_bytes"] == 603_979_776
