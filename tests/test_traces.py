import json

import pytest

from perfcore.results import recorded
from perfcore.traces.tables import short_name, tabulate_trace


def event(category, name, ts, dur, tid=1, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


TRACE = json.dumps(
    {
        "traceEvents": [
            event("user_annotation", "step", 0, 100),
            event("cpu_op", "aten::matmul", 1, 20),
            event("cpu_op", "aten::mm", 2, 10),
            event("cuda_driver", "cuLaunchKernel", 3, 4, correlation=7),
            event("kernel", "gemm", 10, 5, tid=9, correlation=7),
            event("gpu_user_annotation", "step", 10, 50, tid=9),
            event("kernel", "stray", 30, 2, tid=9, correlation=8),
        ]
    }
)


def test_gpu_time_is_counted_once_and_never_dropped():
    tables = tabulate_trace(TRACE, [])
    operators = {row["name"]: row for row in tables.operators}
    assert operators["aten::mm"]["self_gpu_s"] == operators["aten::matmul"]["gpu_s"] == 5e-6
    assert operators["aten::matmul"]["self_gpu_s"] == 0
    assert operators["aten::mm"]["self_cpu_s"] == pytest.approx(6e-6)
    assert sum(row["self_gpu_s"] for row in tables.operators) == pytest.approx(7e-6)
    assert (tables.gpu_time_s, tables.gpu_span_s) == pytest.approx((7e-6, 22e-6))


def test_a_difference_from_key_averages_is_named():
    theirs = [
        {"name": "gemm", "on_gpu": True, "calls": 1, "self_gpu_s": 5e-6},
        {"name": "stray", "on_gpu": True, "calls": 1, "self_gpu_s": 3e-6},
    ]
    disagreements = tabulate_trace(TRACE, theirs).disagreements
    assert "stray" in disagreements and "gemm" not in disagreements


def test_short_names_keep_the_functor():
    name = (
        "void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<float>>(int)"
    )
    assert short_name(name) == "vectorized_elementwise_kernel: CUDAFunctor_add"


@pytest.mark.parametrize("gpu", recorded.recorded_gpus())
def test_recorded_gpu_traces_agree_with_their_key_averages(gpu):
    profiles = recorded.load(gpu, "profiler").profiles.values()
    assert len(profiles) >= 8
    for profile in profiles:
        tables = tabulate_trace(profile.trace, profile.key_averages)
        assert tables.kernels and tables.disagreements == []
