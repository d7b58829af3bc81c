"""The measuring paths that only a GPU has, through the real workers."""

import json
import os
import subprocess
import sys

import pytest
from helpers import finish, measured, point

from perfcore import sources
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.hardware import local, telemetry
from perfcore.processes.child import Child, ChildDiedError
from perfcore.results.types import Point
from perfcore.traces.profiles import disagreements
from perfcore.traces.reader import read_text

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    return sources.live(local.find("cuda:0"))


def statuses(rows):
    return {name: row.reason or row.status for name, row in rows.items() if row.measurable}


def test_the_driver_describes_the_card_that_torch_sees(gpu):
    import torch

    properties, device = torch.cuda.get_device_properties(0), gpu.device
    assert device.uuid == f"GPU-{properties.uuid}"
    assert device.memory_bytes == properties.total_memory
    assert device.sm_count == properties.multi_processor_count
    assert device.l2_bytes == properties.L2_cache_size


def test_nvml_reports_on_the_card(gpu):
    state = telemetry.read(gpu.device)
    assert 0 < state.sm_clock_mhz <= state.max_sm_clock_mhz
    assert state.power_w > 0 and state.temperature_c > 0
    assert state.memory_used_bytes > 0


@pytest.mark.alone
def test_ceilings_are_plausible_against_the_datasheet(gpu):
    measured(gpu, "ceilings")
    ceilings = gpu.card().ceilings
    assert ceilings.origin == "measured"
    assert ceilings.launch_s < ceilings.eager_launch_s
    if gpu.sheet:
        assert 0.5 < ceilings.bandwidth_bytes_per_s / gpu.sheet.bandwidth_bytes_per_s < 1
        assert ceilings.peak_flops_per_s.keys() == gpu.sheet.peak_flops_per_s.keys()


@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16", "fp8"])
@pytest.mark.parametrize(("size", "layout"), [(1024, "nt"), (333, "nn")])
def test_matmul(gpu, dtype, size, layout):
    if reason := gpu.device.lacks(dtype):
        pytest.skip(reason)
    rows = measured(gpu, "matmul", m=size, n=size, k=size, dtype=dtype, layout=layout)
    assert set(statuses(rows).values()) == {"ok"}
    assert rows["triton"].measurement.timing == "graph"
    assert rows["triton"].peak_memory_bytes == rows["triton"].predicted_memory_bytes


@pytest.mark.parametrize(
    ("op", "launches"), [("gelu", 9), ("sincos", 5), ("softmax", 5), ("rmsnorm", 6)]
)
def test_fusion_launches_come_from_a_profile(gpu, op, launches):
    rows = measured(gpu, "fusion", op=op, elements=2**22)
    assert set(statuses(rows).values()) == {"ok"}
    assert [rows[name].launches for name in ("eager", "compiled", "triton")] == [launches, 1, 1]
    assert rows["cuda"].launches == (1 if op == "gelu" else None)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("kv_heads", "seq", "causal"), [(8, 1024, False), (2, 777, True)])
def test_attention_memory_is_predicted_within_two_percent(gpu, kv_heads, seq, causal, direction):
    given = {"kv_heads": kv_heads, "seq": seq, "causal": causal, "direction": direction}
    variants = ["naive", "flash", "cudnn", "triton", "cuda"]
    rows = measured(gpu, "attention", variants, batch=1, heads=8, **given)
    assert len(statuses(rows)) == (5 if gpu.device.capability == (9, 0) else 4)
    for name, status in statuses(rows).items():
        assert status == "ok"
        row = rows[name]
        assert row.predicted_memory_bytes == pytest.approx(row.peak_memory_bytes, rel=0.02)


@pytest.mark.parametrize(("dtype", "kv_heads"), [("bf16", 4), ("fp32", 16), ("fp32", 4)])
def test_sdpa_takes_the_backend_that_is_predicted(gpu, dtype, kv_heads):
    sizes = {"batch": 1, "heads": 16, "kv_heads": kv_heads, "seq": 2048, "dtype": dtype}
    (row,) = measured(gpu, "attention", ["sdpa"], **sizes).values()
    assert row.peak_memory_bytes == pytest.approx(row.predicted_memory_bytes, rel=0.1)


@pytest.mark.parametrize(("batch", "context"), [(1, 3001), (16, 200)])
def test_decode_attention(gpu, batch, context):
    rows = measured(gpu, "decode", batch=batch, context=context)
    assert list(statuses(rows).values()) == ["ok"] * 4
    for name in ("flash", "triton", "triton_paged"):
        row = rows[name]
        assert row.predicted_memory_bytes == pytest.approx(row.peak_memory_bytes, rel=0.02)


@pytest.mark.parametrize("tokens", [1, 40])
def test_quantised_weights(gpu, tokens):
    rows = measured(gpu, "linear", tokens=tokens, n=1001, k=777)
    assert list(statuses(rows).values()) == ["ok"] * 3
    errors = [rows[name].measurement.details["rounding_error"] for name in ("int8", "int4")]
    assert errors[1] / errors[0] == pytest.approx(127 / 7, rel=0.1)


def test_new_sizes_compile_nothing_and_a_new_tile_says_so(gpu):
    child = Child("perfcore.runner.worker", {})

    def compiles(experiment, variants, **given):
        stages, case = [], point(experiment, gpu.device, variants, **given)
        results = child.call("time_point", case, gpu.device, on_stage=stages.append)
        assert all(result.ok for result in results)
        return sum("compiling" in stage for stage in stages)

    def sizes(size):
        return [
            compiles("matmul", ["triton_64x128"], m=size, n=size, k=size),
            compiles("attention", ["triton", "cuda"], batch=1, seq=size, direction="backward"),
            compiles("decode", ["triton", "triton_paged"], batch=1, context=size),
            compiles("linear", ["int4"], n=size),
            compiles("fusion", ["triton", "cuda"], elements=size),
        ]

    try:
        assert all(sizes(1001))
        assert not any(count for size in (1003, 1501, 2207) for count in sizes(size))
        assert compiles("matmul", ["triton_64x64"], m=1001, n=1001, k=1001) == 1
    finally:
        child.stop()


def test_bench_sets_kernels_against_their_peers(tmp_path):
    out = tmp_path / "bench.json"
    command = [sys.executable, "-m", "perfcore", "bench", "gelu", "--out", str(out)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = json.loads(out.read_text())["rows"]
    assert [row["ours"] for row in rows] == ["triton", "triton", "cuda"]
    assert all(f"{row['speedup']:.3f}×" in printed for row in rows)


def test_running_out_of_memory_costs_that_variant_only(gpu):
    rows = measured(gpu, "attention", ["naive", "flash"], batch=1, seq=2**17, head_dim=16)
    assert not rows["naive"].fits
    assert rows["naive"].measurement.status == "out_of_memory"
    assert not rows["naive"].needs_timing
    assert rows["flash"].time_s > 0


@pytest.mark.alone
def test_what_is_predicted_to_fit_does_fit(gpu):
    # Four score-sized tensors of 64 heads, filling nine tenths of the card.
    seq = int((0.9 * gpu.device.memory_bytes / (4 * 64 * 2)) ** 0.5) // 64 * 64
    row = measured(gpu, "attention", ["naive"], seq=seq, direction="backward")["naive"]
    assert (row.fits, row.reason) == (True, None)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_decoding(gpu, dtype):
    rows = measured(gpu, "kv_cache", layers=2, context=300, dtype=dtype)
    assert statuses(rows) == dict.fromkeys(("cached", "cached_eager", "uncached"), "ok")
    assert rows["cached_eager"].measurement.timing == "eager"
    tokens = rows["cached"].measurement.details
    assert tokens["tokens_cached"] == tokens["tokens_uncached"]


@pytest.mark.parametrize("op", EXPERIMENTS["profiler"].param("op").choices)
def test_profiles_agree_with_key_averages(gpu, op):
    profile = measured(gpu, "profiler", op=op, size=512)["torch"].profile
    trace = read_text(profile.trace)
    assert len(trace.gpu)
    assert disagreements(trace, profile.key_averages) == []


@pytest.mark.alone
def test_a_result_that_shared_the_gpu_is_marked_and_not_reused(gpu):
    script = (
        "import torch\n"
        "torch.cuda.synchronize(); print(flush=True)\n"
        "for _ in range(6000): torch.cuda._sleep(20_000_000)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            shared = measured(gpu, "matmul", ["torch"], m=512)["torch"]
        finally:
            other.kill()
    alone = measured(gpu, "matmul", ["torch"], m=512)["torch"]
    assert (shared.measurement.contended, shared.needs_timing) == (True, True)
    assert (alone.measurement.contended, alone.needs_timing) == (False, False)


@pytest.mark.alone
def test_sustained_load_is_stored_apart_from_bursts_and_does_not_slow_the_next_one(gpu):
    burst = point("matmul", gpu.device, ["torch"], m=4000)
    sustained = Point(burst.experiment, burst.params, burst.variants, "sustained")
    rested_s = measured(gpu, "matmul", ["torch"], m=768)["torch"].time_s
    finish(gpu.measure("test", gpu.rows([sustained])))
    after_s = measured(gpu, "matmul", ["torch"], m=768)["torch"].time_s
    assert [row.time_s is not None for row in gpu.rows([burst, sustained])] == [False, True]
    assert after_s == pytest.approx(rested_s, rel=0.03)


@pytest.mark.parametrize(
    ("fault", "reason"), [("sync", "could not be captured"), ("assert", "device-side assert")]
)
def test_a_poisoned_worker_is_reported_and_replaced(gpu, fault, reason):
    child = Child("faulty_worker", {"PYTHONPATH": os.pathsep.join(sys.path)})
    small = point("matmul", gpu.device, ["torch"], m=64, n=64, k=64)
    try:
        with pytest.raises(ChildDiedError, match=reason):
            child.call("time_point", small, gpu.device, fault)
        (after,) = child.call("time_point", small, gpu.device, None)
    finally:
        child.stop()
    assert after.status == "ok"
