"""A trace through the cost model: its predicted time, its layout, and the profiler's own cost."""

import pytest
from pytest import approx
from trace_helpers import (
    H100,
    POINTWISE,
    SHARED,
    back_to_back,
    document,
    event,
    launch,
    report_of,
    shapes,
)

from perfcore.traces.document import as_json
from perfcore.traces.names import is_communication

MATMUL = ("aten::mm", shapes([4096, 4096], [4096, 4096]), "nvjet_tst", 180)
ADD = ("aten::add", shapes([2**28], [2**28], "1"), POINTWISE, 540)
NCHW, NHWC = [64 * 112 * 112, 112 * 112, 112, 1], [64 * 112 * 112, 1, 64 * 112, 64]


def gains_s(*contents):
    return {finding.kind: finding.gain_s for finding in report_of(*contents).findings}


def test_priced_kernels_are_predicted_and_the_rest_is_kept():
    priced = as_json(report_of(back_to_back(MATMUL, ADD)))
    assert priced["predicted_kernel_time_s"] == approx(720e-6, rel=0.1)
    mixed = as_json(report_of(back_to_back(MATMUL, ADD, ("custom::op", None, "k", 280))))
    assert mixed["predicted_kernel_time_s"] == approx(priced["predicted_kernel_time_s"] + 280e-6)
    assert (priced["priced_share"], mixed["priced_share"]) == (1, approx(0.72))


@pytest.mark.parametrize(
    ("call", "ratio"),
    [
        (MATMUL, 1),
        (ADD, 3.35 / 4.8),
        (("custom::op", None, "k", 500), 3.35 / 4.8),
        (("custom::op", None, "nvjet_tst", 500), 1),
        (("c10d::allreduce_", None, "ncclKernel", 500), 1),
    ],
)
def test_on_an_h200_only_memory_is_faster(call, ratio):
    own, other = (report_of(back_to_back(call), gpu=gpu).projection for gpu in (None, "h200-sxm"))
    assert other.predicted_kernel_time_s / own.predicted_kernel_time_s == approx(ratio, rel=0.05)
    assert other.projected_kernel_time_s == approx(call[-1] * 1e-6 * ratio, rel=0.05)


def test_an_unknown_card_has_no_prediction_until_one_is_chosen():
    content = document(back_to_back(MATMUL), H100 | {"name": "Unlisted"})
    assert report_of(content).projection.predicted_kernel_time_s is None
    assert report_of(content, gpu="h100-sxm").projection.priced_share == 1


def test_a_kernel_well_past_its_prediction_is_listed():
    (row,) = report_of(back_to_back((*MATMUL[:3], 900), ADD)).slower
    assert (row["name"], row["slowdown"]) == ("aten::mm", approx(5, rel=0.1))


def network(norm, strides):
    x, weight = [128, 64, 112, 112], [64, 64, 3, 3]
    settings = "[1, 1]", "[1, 1]", "[1, 1]", "1"
    convolution = shapes(x, weight, *settings, strides=[strides, [576, 9, 3, 1]])
    norms = {
        "batch": ("aten::native_batch_norm", shapes(x, "True", strides=[strides])),
        "group": ("aten::native_group_norm", shapes(x, strides=[strides])),
    }
    return back_to_back(
        ("aten::cudnn_convolution", convolution, "k", 600), (*norms[norm], "k", 900)
    )


def test_channels_last_is_advised_only_where_it_gains():
    assert 300e-6 < gains_s(network("batch", NCHW))["channels_last"] < 1000e-6
    assert gains_s(network("batch", NHWC)) == gains_s(network("group", NCHW)) == {}


@pytest.mark.skipif(not SHARED.exists(), reason="needs the reference traces")
def test_the_advice_on_two_steps_whose_outcomes_were_measured():
    resnet, vit = (
        report_of((SHARED.parent / "modules" / f"h100_{name}_train.json.gz").read_bytes())
        for name in ("resnet50", "vit_base")
    )
    best = resnet.findings[0]
    assert (best.kind, best.gain_s) == ("channels_last", approx(0.0257, rel=0.35))
    assert sum(finding.gain_s for finding in resnet.findings) == approx(0.0333, rel=0.15)
    assert vit.summary.limit == "GPU" and sum(f.gain_s for f in vit.findings) < 1.5 * 0.0068
    for report in (resnet, vit):
        assert report.projection.priced_share > 0.85
        predicted_s = report.projection.predicted_kernel_time_s
        assert predicted_s == approx(report.summary.kernel_time_s, rel=0.12)


def test_two_cures_for_one_kernel_share_its_time():
    chain = [
        ("aten::bmm", shapes([8, 512, 64], [8, 64, 512]), "k", 1),
        *[(f"aten::{n}", shapes([8, 512, 512]), POINTWISE, 100) for n in ("neg", "exp", "tanh")],
        ("aten::_softmax", shapes([8, 512, 512], "-1"), "k", 100),
        ("aten::bmm", shapes([8, 512, 512], [8, 512, 64]), "k", 1),
    ]
    assert gains_s(back_to_back(*chain)) == {"materialised_attention": approx(400e-6)}


def test_compiling_gains_what_the_other_findings_leave():
    x = [8192, 4096]
    layer = [
        ("aten::mm", shapes(x, [4096, 4096]), "nvjet_tst", 360),
        ("aten::native_layer_norm", shapes(x, "[4096]"), "norm", 60),
        ("aten::gelu", shapes(x), POINTWISE, 50),
        ("aten::mul", shapes(x, "2"), POINTWISE, 50),
        ("aten::neg", shapes(x), POINTWISE, 50),
    ]
    gains = gains_s(back_to_back(*layer * 4))
    assert gains["unfused_chain"] == approx(4 * 100e-6)
    assert sum(gains.values()) == approx(4 * 160e-6, rel=0.1)  # four passes become one
    compiled = ("triton_poi_fused_0", shapes(x, x), "triton_poi_fused_0", 50)
    assert "compile" not in gains_s(back_to_back(*layer * 4, compiled))


def test_adam_as_foreach_operators_could_be_one_pass():
    passes = {"lerp_": 3, "mul_": 2, "addcmul_": 3, "sqrt": 2, "div_": 2, "add_": 2, "addcdiv_": 4}
    update = back_to_back(*((f"aten::_foreach_{n}", None, "k", 100 * p) for n, p in passes.items()))
    step = event("user_annotation", "Optimizer.step#Adam.step", 0, 70)
    assert gains_s([step, *update]) == {"unfused_optimizer": approx((18 - 7) * 100e-6)}
    assert gains_s(update) == {}


def test_arguments_that_torch_would_refuse_leave_an_operator_unpriced():
    listed = ("triton_poi_fused_0", shapes(([[8]], "TensorList")), "k", 10)
    odd = ("aten::mm", shapes([512, 512], [512, 511], strides=[[1], [1]]), "k", 90)
    assert report_of(back_to_back(listed, odd)).projection.priced_share == approx(0.9)


def paced(every_us, args=None):
    """Kernels of 20 µs."""
    starts = (every_us * n for n in range(100))
    return [e for at in starts for e in launch("aten::add", at, at + 4, 20, args=args)]


def test_a_wait_that_only_the_profiler_causes_is_not_blamed_on_the_host():
    report = report_of(paced(29))
    assert report.summary.waiting_for_host_s == approx(99 * 9e-6)
    assert (report.summary.limit, report.findings) == ("GPU", [])
    assert report_of(paced(60)).summary.limit == "host"


def test_shapes_and_stacks_add_to_the_profilers_cost():
    frames = [event("python_function", "f", 60 * n + 10, 1) for n in range(99)]
    traces = paced(60), paced(60, shapes([8])), paced(60) + frames
    plain, shaped, stacked = (report_of(each).summary.profiler_overhead_s for each in traces)
    assert (shaped - plain, stacked - plain) == (approx(99 * 1.1e-6), approx(99 * 0.44e-6))


def test_a_sync_loses_the_lead_that_the_host_would_have_had():
    queued = back_to_back(*[("aten::add", None, "k", 100)] * 50)
    sync = event("cuda_runtime", "cudaStreamSynchronize", 600, 4900)
    summary = report_of([*queued, sync, *launch("aten::add", 5800, 5804, 10)]).summary
    assert summary.unprofiled_waiting_for_host_s == approx(304e-6 - 9.05e-6)


def test_communication_is_told_by_the_kernels_own_name():
    collectives = (
        "void vllm::cross_device_reduce_2stage<__half, 8>(vllm::RankData*)",
        "void (anonymous namespace)::two_shot_all_reduce_kernel<float, 16>(float*)",
        "void deep_ep::internode_ll::dispatch<true, 7168>(void*)",
        "mscclKernel_Sum_half_LL_false",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(AllReduceParams)",
    )
    others = (
        "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(int)",
        "void flash::flash_fwd_splitkv_combine_kernel<4>(flash::Flash_fwd_params)",
        "void softmax_kernel<Allreduce<4>>(float*)",
        "triton_poi_fused_add_all_reduce_wait_tensor_3",
        "void at::native::vectorized_gather_kernel<16, long>(char*)",
    )
    assert all(map(is_communication, collectives)) and not any(map(is_communication, others))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("triton_poi_fused_embedding_0", ["65536"]),
        ("triton_poi_fused_0", ["65536"]),
        ("triton_poi_fused_index_select_0", []),
        ("triton_red_fused_embedding_mean_0", ["64", "1024"]),
    ],
)
def test_a_compiled_lookup_is_charged_the_rows_that_it_reads(name, counts):
    arguments = shapes(([64], "long int"), [50000, 1024], [64, 1024], *counts)
    (row,) = report_of(back_to_back((name, arguments, name, 5))).roofline.rows
    assert row["traffic_bytes"] == 64 * 8 + 2 * 64 * 1024 * 2
