"""Attribution, the summary, the timeline and comparisons, on small traces with known answers."""

import numpy as np
import pytest
from pytest import approx
from trace_helpers import (
    POINTWISE,
    back_to_back,
    by_name,
    document,
    event,
    kernel,
    launch,
    report_of,
    shapes,
    trace_of,
)

from perfcore.results import recorded
from perfcore.traces import timeline
from perfcore.traces.compare import compare
from perfcore.traces.layers import PARTS
from perfcore.traces.names import short_name
from perfcore.traces.profiles import disagreements, launched
from perfcore.traces.reader import read_text

NESTED = [
    event("user_annotation", "step", 0, 100),
    event("cpu_op", "aten::matmul", 1, 20),
    event("cpu_op", "aten::mm", 2, 10),
    event("cuda_driver", "cuLaunchKernel", 3, 4, correlation=7),
    kernel(10, 5, "gemm", correlation=7, **{"External id": 999}),
    kernel(10, 50, "step", category="gpu_user_annotation"),
    kernel(30, 2, "stray", correlation=8),
]


def parts_us(row):
    return [round(row[part] * 1e6, 3) for part in PARTS]


def test_gpu_time_is_counted_once_and_never_dropped():
    report = report_of(NESTED)
    ops = by_name(report.ops)
    assert ops["aten::mm"]["self_gpu_s"] == ops["aten::matmul"]["gpu_s"] == 5e-6
    assert ops["aten::matmul"]["self_gpu_s"] == 0
    assert ops["aten::mm"]["self_cpu_s"] == 6e-6
    assert ops["(no launch in the trace)"]["self_gpu_s"] == 2e-6
    assert sum(op["self_gpu_s"] for op in report.ops) == approx(7e-6)
    assert (report.summary.gpu_busy_s, report.summary.gpu_span_s) == (7e-6, 22e-6)


def test_an_operator_inside_itself_is_not_counted_twice():
    outer = [event("cpu_op", "aten::linear", 0, 20), event("cpu_op", "aten::to", 1, 1)]
    row = by_name(report_of(outer + launch("aten::linear", 5, 30, 4)).ops)["aten::linear"]
    assert (row["calls"], row["gpu_s"], row["cpu_s"]) == (2, 4e-6, 20e-6)


def test_a_launch_belongs_to_its_own_thread():
    other = event("cpu_op", "busy elsewhere", 0, 50, tid=2)
    call = event("cuda_runtime", "cudaLaunchKernel", 5, 1, correlation=3)
    ops = by_name(report_of([other, call, kernel(9, 2, correlation=3)]).ops)
    assert ops["busy elsewhere"]["gpu_s"] == 0
    assert ops["(launched outside any operator)"]["self_gpu_s"] == 2e-6


def test_a_graph_replay_lists_its_kernels():
    replay = [event("cuda_runtime", "hipGraphLaunch", 0, 5, correlation=4)]
    replay += [kernel(10 * n, n, f"k{n}", correlation=4) for n in (1, 2)]
    report = report_of(replay)
    assert [op["name"] for op in report.ops[:2]] == ["(graph replay) k2", "(graph replay) k1"]
    assert [row["launched_by"] for row in report.kernels] == ["(graph replay)"] * 2


def test_shapes_split_an_operator_and_scalars_do_not():
    calls = [("aten::add", shapes([n], [n], alpha), "k", 2) for n, alpha in ((4, "1"), (4, "2"))]
    report = report_of(back_to_back(*calls, ("aten::add", shapes([8], [8], "1"), "k", 3)))
    rows = [(row["shapes"], row["calls"]) for row in report.ops_by_shape if row["self_gpu_s"]]
    assert rows == [("bf16[4], bf16[4]", 2), ("bf16[8], bf16[8]", 1)]


def test_each_moment_counts_once():
    work = [
        kernel(0, 10),
        kernel(5, 10),
        kernel(12, 8, "ncclDevKernel_AllReduce", tid=8),
        kernel(18, 5, "Memcpy DtoD", tid=9, category="gpu_memcpy"),
        kernel(30, 10),
    ]
    report = report_of(work)
    assert parts_us(report.ranks[0]) == [25, 5, 3, 7]
    assert (report.summary.kernel_time_s, report.summary.communication_s) == (38e-6, 8e-6)


def test_a_step_owns_the_work_that_it_launched_however_late_that_runs():
    marks = [event("user_annotation", f"ProfilerStep#{n}", 10 * n, 10) for n in range(3)]
    report = report_of(marks + launch("a", 1, 5, 100) + launch("b", 11, 110, 40))
    assert [row["step"] for row in report.steps] == ["step 0", "step 1"]
    assert [parts_us(row) for row in report.steps] == [[100, 0, 0, 5], [40, 0, 0, 5]]


def test_a_late_launch_is_the_hosts_fault_and_the_gap_says_what_it_did():
    loading = [event("user_annotation", "load", 8, 90), event("cpu_op", "aten::stack", 10, 70)]
    report = report_of(launch("a", 0, 5, 5) + loading + launch("b", 105, 110, 5))
    assert report.summary.limit == "host" and report.summary.waiting_for_host_s == 100e-6
    (gap,) = report.gaps
    assert (gap["waiting_for"], gap["annotation"]) == ("the host", "load")
    assert gap["host_activity"] == "aten::stack (70%), code between operators (27%)"


def test_a_gap_before_work_that_was_already_queued_is_not_the_hosts():
    report = report_of(launch("a", 0, 20, 500) + launch("b", 5, 530, 500))
    assert report.summary.limit == "GPU" and report.summary.waiting_for_host_s == 0
    assert report.gaps[0]["waiting_for"] == "work already queued"


def test_the_timeline_bins_what_is_too_small_and_loses_nothing():
    events = [kernel(10 * n, 5) for n in range(20_000)] + [kernel(0, 90_000, "long", tid=8)]
    view = timeline.Timeline(trace_of(events))
    whole = view.window()
    assert len(whole.marks) <= timeline.MOST_MARKS
    assert sum(mark["events"] for mark in whole.marks) == whole.events == 20_001
    assert np.median([mark["busy_share"] for mark in whole.marks]) == approx(0.5, abs=0.02)
    assert [mark["events"] for mark in whole.marks if mark["name"] == "long"] == [1]
    close = view.window(0.1, 0.100099)
    assert (close.binned, [mark["start_s"] for mark in close.marks][:2]) == (0, [0.1, 0.10001])


@pytest.mark.parametrize("has_totals", [True, False])
def test_the_memory_curve_keeps_a_brief_peak(has_totals):
    levels = [10**9 if n == 1234 else 100 for n in range(5000)]
    events = [kernel(0, 5000)]
    for n, (level, change) in enumerate(zip(levels, np.diff(levels, prepend=0), strict=True)):
        args = {"Device Type": 1, "Device Id": 0, "Bytes": int(change)}
        args |= {"Total Allocated": level, "Total Reserved": 2 * 10**9} if has_totals else {}
        events.append({"ph": "i", "name": "[memory]", "ts": n, "args": args})
    curve = timeline.Timeline(trace_of(events)).window().memory
    assert len(curve) < 1100 and curve[-1]["allocated_bytes"] == 100
    assert max(point["allocated_bytes"] for point in curve) == 10**9
    assert curve[0]["reserved_bytes"] == (2 * 10**9 if has_totals else None)


def test_a_comparison_is_per_step_and_keeps_what_only_one_side_has():
    def run(steps, *calls):
        events = []
        for step in range(steps):
            events.append(event("user_annotation", f"ProfilerStep#{step}", 100 * step, 100))
            for n, (operator, dur) in enumerate(calls):
                at = 100 * step + 30 * n
                events += launch(operator, at, at + 3, dur, f"{operator}_kernel")
        return report_of(document(events))

    change = compare(run(2, ("mm", 20), ("mul", 6)), run(3, ("mm", 20), ("fused", 2)))
    assert change.per_step and change.notices == []
    assert [(row["name"], round(row["change_s"] * 1e6)) for row in change.kernels] == [
        ("mul_kernel", -6),
        ("fused_kernel", 2),
        ("mm_kernel", 0),
    ]
    assert by_name(change.ops)["fused"]["change_share"] is None


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (POINTWISE, "vectorized_elementwise_kernel: MulFunctor"),
        ("void cutlass::Kernel<cutlass_80_gemm_align1>(Params)", "cutlass_80_gemm_align1"),
        ("_ZN5flash16flash_fwd_kernelIfEEv", "flash_fwd_kernel"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ("x" * 5000, "x" * 99 + "…"),
    ],
    ids=range(5),
)
def test_short_names_keep_what_tells_kernels_apart(name, short):
    assert short_name(name) == short


def test_a_difference_from_key_averages_is_named():
    theirs = [
        {"name": "gemm", "on_gpu": True, "calls": 1, "self_gpu_s": 5e-6},
        {"name": "stray", "on_gpu": True, "calls": 1, "self_gpu_s": 3e-6},
    ]
    differing = disagreements(trace_of(NESTED), theirs)
    assert "stray" in differing and "gemm" not in differing


@pytest.mark.parametrize("gpu", recorded.recorded_gpus())
def test_recorded_gpu_traces_agree_with_their_key_averages(gpu):
    profiles = recorded.load(gpu, "profiler").profiles.values()
    assert len(profiles) >= 8
    for profile in profiles:
        trace = read_text(profile.trace)
        assert disagreements(trace, profile.key_averages) == []
        assert launched(trace, on_gpu=True) == list(profile.kernels) * 3


def loading(load_us, marked=True):
    """One step that loads data, and then keeps the GPU busy for 1 ms."""
    step = [event("user_annotation", "ProfilerStep#1", 0, load_us + 1005)] * marked
    load = event("cpu_op", "load", 0, load_us)
    return [*step, load, *launch("aten::mm", load_us, load_us + 5, 1000)]


def test_a_wait_before_the_first_kernel_of_a_step_counts():
    slow, fast = report_of(loading(9000)), report_of(loading(0))
    assert (slow.summary.limit, fast.summary.limit) == ("host", "GPU")
    assert (slow.summary.gpu_span_s, slow.summary.wall_s) == (0.001, 0.010005)
    assert slow.gaps[0]["host_activity"].startswith("load (100%)")
    assert compare(slow, fast).totals[0]["change_s"] == approx(-0.009)
    assert report_of(loading(9000, marked=False)).verdict.figures["outside_s"] == pytest.approx(
        9e-3, rel=0.01
    )


def test_a_gap_is_the_hosts_only_until_the_launch():
    report = report_of([*launch("a", 0, 5, 10), *launch("b", 20, 10**6, 10)])
    assert report.summary.waiting_for_host_s == approx(27e-6)
    assert (report.summary.limit, report.gaps[0]["waiting_for"]) == ("gaps", "work already queued")


def test_runs_merged_into_one_file_keep_their_own_kernels():
    events = [*launch("aten::mm", 0, 5, 100), *launch("aten::add", 1000, 1005, 900)]
    for with_id in (e for e in events if e["args"]):
        with_id["args"]["correlation"] = 1
    report = report_of(events)
    assert {op["name"]: op["self_gpu_s"] for op in report.ops[:2]} == {
        "aten::add": 900e-6,
        "aten::mm": 100e-6,
    }
    assert "Several launches share the id of 2 GPU events" in report.notices[0]
