"""Each finding on a trace that has the fault, and on its healthy twin."""

import pytest
from pytest import approx
from trace_helpers import (
    FP32,
    H100,
    POINTWISE,
    back_to_back,
    document,
    event,
    kernel,
    launch,
    report_of,
    shapes,
)

from perfcore.analysis import links
from perfcore.results import recorded


def found(*contents):
    return {finding.kind: finding for finding in report_of(*contents).findings}


def matmul(m, n, k, name="k", **options):
    return back_to_back(("aten::mm", shapes([m, k], [k, n], **options), name, 6700))


def test_a_misaligned_vocabulary():
    finding = found(matmul(8192, 50257, 768))["misaligned_matmul"]
    (case,) = finding.evidence
    assert "pad N from 50257 to 50264" in case.detail
    padded_s = report_of(matmul(8192, 50264, 768)).projection.predicted_kernel_time_s
    assert (finding.gain_s, finding.change) == (approx(6700e-6 - padded_s, rel=0.01), "padding")
    command = "perfcore run matmul m=8192 n=50257 k=768 dtype=bf16 layout=nt"
    assert links.command(case.experiment) == command
    settings = links.page_settings(case.experiment)
    assert settings["axis"] == "n" and settings["start"] < 50257 < settings["stop"]


def test_only_the_length_of_rows_in_memory_misaligns_a_matmul():
    assert found(matmul(8192, 50304, 768)) == found(matmul(8191, 50304, 768)) == {}
    gradient = found(matmul(8191, 768, 4096, strides=[[1, 8191], [768, 1]]))
    assert "pad M from 8191" in gradient["misaligned_matmul"].evidence[0].detail
    assert found(matmul(8192, 768, 4095, "nvjet_tst_256x128")) == {}


def test_a_kernels_name_is_evidence_without_shapes():
    slow = back_to_back(("aten::mm", None, "cutlass_75_tensorop_s1688gemm_bf16_tn_align1", 100))
    assert found(slow)["misaligned_matmul"].gain_s == approx(50e-6)


def test_fp32_off_the_tensor_cores():
    plain = matmul(4096, 4096, 4096, "sm80_xmma_gemm_f32f32_f32f32_f32_ffma", dtype=FP32)
    assert "tf32" in found(plain)["fp32"].advice
    volta = H100 | {"name": "Tesla V100-SXM2-32GB", "numSms": 80, "computeMajor": 7}
    assert "fp16 autocast" in found(document(plain, volta))["fp32"].advice
    assert found(document(plain, volta | {"computeMajor": 6})) == {}
    assert found(matmul(4096, 4096, 4096, "sm90_xmma_gemm_f32f32_tf32f32", dtype=FP32)) == {}


def test_a_pointwise_chain_saves_its_intermediates():
    def chain(*sizes):
        calls = zip(("aten::tanh", "aten::exp", "aten::neg"), sizes, strict=True)
        return back_to_back(*((name, shapes([n]), POINTWISE, 100) for name, n in calls))

    finding = found(chain(4096, 4096, 4096))["unfused_chain"]
    assert finding.gain_s == approx(200e-6)  # six passes become two
    assert finding.evidence[0].experiment["params"] == {"elements": 4096, "dtype": "bf16"}
    assert found(chain(4096, 2048, 4096)) == {}


@pytest.mark.parametrize("gpu", recorded.recorded_gpus())
def test_recorded_profiles_show_their_known_faults(gpu):
    profiles = {p.params["op"]: p for p in recorded.load(gpu, "profiler").profiles.values()}
    kinds = {op: found(profile.trace.encode()) for op, profile in profiles.items()}
    assert [op for op in kinds if "materialised_attention" in kinds[op]] == ["attention_naive"]
    assert "unfused_chain" in kinds["gelu_eager"] and "unfused_chain" not in kinds["gelu"]
    params = kinds["attention_naive"]["materialised_attention"].evidence[0].experiment["params"]
    assert params["seq"] == profiles["attention_naive"].params["size"]


def test_a_launch_bound_stretch():
    slow_host = [e for n in range(50) for e in launch("aten::add", 20 * n, 20 * n + 4, 2)]
    assert found(slow_host)["launch_bound"].gain_s == approx(49 * (16.5e-6 - 9.05e-6), rel=0.02)
    assert found(back_to_back(*[("aten::add", None, "k", 2)] * 50)) == {}


def test_a_sync_costs_the_idle_time_after_it_and_a_last_one_costs_nothing():
    wait = [
        event("cpu_op", "aten::item", 10, 1000),
        event("cpu_op", "aten::_local_scalar_dense", 11, 998),
        event("cuda_runtime", "cudaStreamSynchronize", 12, 995),
    ]
    before = launch("a", 0, 5, 1000) + wait
    (case,) = found(before + launch("b", 1200, 1205, 1000))["host_sync"].evidence
    assert (case.what, case.gain_s) == ("aten::item", approx(200e-6 - 9.05e-6))
    assert found(before) == {}


def test_a_pageable_copy_costs_what_no_kernel_hides():
    def copy(kind):
        name = f"Memcpy HtoD ({kind} -> Device)"
        return [kernel(0, 1000, name, 8, "gpu_memcpy", bytes=6 * 10**6), kernel(600, 900)]

    (case,) = found(copy("Pageable"))["pageable_copy"].evidence
    assert (case.detail, case.gain_s) == ("6 MB at 6 GB/s", approx(600e-6))
    assert found(copy("Pinned")) == {}


def rank(number, compute_us, clock_us=0):
    events = []
    for step, busy_us in enumerate(compute_us):
        start = clock_us + 1000 * step
        events += [kernel(start, busy_us), kernel(start + busy_us, 1000 - busy_us, "ncclKernel")]
    return document(events, distributedInfo={"rank": number, "world_size": 3})


def test_the_straggler_is_the_rank_whose_collectives_are_shortest():
    ranks = rank(2, [900] * 4, clock_us=777), rank(0, [600] * 4), rank(1, [500] * 4)
    (case,) = found(*ranks)["straggler"].evidence
    assert (case.what, case.gain_s) == ("rank 2", approx(4 * 300e-6))
    assert [row["trace"] for row in report_of(*ranks).ranks] == ["rank 0", "rank 1", "rank 2"]


def test_ranks_that_take_turns_or_repeat_have_no_straggler():
    assert found(rank(0, [900, 500]), rank(1, [500, 900])) == {}
    repeated = report_of(rank(0, [900] * 2), rank(0, [500] * 2))
    assert not repeated.findings and any("same rank" in notice for notice in repeated.notices)


def test_a_job_on_cpus_has_a_straggler_but_no_gpu_times():
    def rank(number, arrives_us):
        work = event("cpu_op", "aten::mm", 0, arrives_us)
        wait = event("user_annotation", "gloo:all_reduce", arrives_us, 1000 - arrives_us)
        return document([work, wait], distributedInfo={"rank": number})

    report = report_of(rank(0, 100), rank("1", 900))
    (found,) = report.findings
    assert (found.evidence[0].what, found.gain_s) == ("rank 1", approx(800e-6))
    assert [row["compute_s"] for row in report.ranks] == [None, None]


def test_scores_are_found_through_many_operators_and_only_their_passes_count():
    q, scores = [8, 512, 64], [2, 4, 512, 512]
    events = back_to_back(
        ("aten::bmm", shapes(q, [8, 64, 512]), "k", 10),
        *[("aten::mul", shapes(scores), POINTWISE, 10)] * 7,
        ("aten::_softmax", shapes(scores, "-1"), "k", 10),
        ("aten::copy_", shapes(q, q), POINTWISE, 10),
        ("aten::bmm", shapes([8, 512, 512], q), "k", 10),
    )
    assert found(events)["materialised_attention"].gain_s == approx(80e-6)


def test_half_precision_in_a_kernel_named_sgemm_is_not_fp32():
    assert "fp32" not in found(matmul(512, 512, 512, "sgemm"))
    assert "fp32" not in found([kernel(0, 900, "implicit_convolve_sgemm<__half, __half>")])


def test_a_misaligned_m_opens_with_rows_of_that_length():
    finding = found(matmul(50257, 768, 8192, strides=[[1, 50257], [768, 1]]))["misaligned_matmul"]
    assert "m=768 n=50257 k=8192 dtype=bf16 layout=nn" in links.command(
        finding.evidence[0].experiment
    )


def test_another_cards_roofline_does_not_change_the_findings():
    content = document(matmul(8192, 50257, 768), H100 | {"name": "Unlisted"})
    gains_s = {report_of(content, gpu=gpu).findings[0].gain_s for gpu in (None, "h100-sxm")}
    assert gains_s == {3350e-6}
