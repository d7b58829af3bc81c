"""Public traces against independently computed totals, where that data is at hand."""

import json

import pytest
from pytest import approx
from trace_helpers import SHARED, by_name

from perfcore.traces.layers import PARTS
from perfcore.traces.reader import read_path
from perfcore.traces.report import Run

if not SHARED.is_dir():
    pytest.skip("needs the reference traces", allow_module_level=True)

EXPECTED = json.loads((SHARED / "expected.json").read_text())["traces"]
LLAMA = "h100_llama1b_train.json.gz"


def report_of(name):
    run = Run([read_path(SHARED / name)])
    return run.report(run.label_of(None))


@pytest.mark.parametrize("name", EXPECTED)
def test_totals_match_and_every_table_adds_up(name):
    report, facts = report_of(name), EXPECTED[name]["facts"]
    summary = report.summary
    hidden_s = summary.communication_s - summary.exposed_communication_s
    ours_s = {
        "kernel_sum_us": summary.kernel_time_s,
        "gpu_busy_union_us": summary.gpu_busy_s,
        "gpu_span_us": summary.gpu_span_s,
        "comm_union_us": summary.communication_s,
        "comm_compute_overlap_us": hidden_s,
    }
    assert (summary.kernel_count, report.rank) == (facts["kernel_count"], facts.get("rank"))
    for key in ours_s.keys() & facts.keys():
        assert (ours_s[key] and ours_s[key] * 1e6) == approx(facts[key], abs=1e-3), key
    for table in (report.ops, report.kernels, report.roofline.rows + report.roofline.uncovered):
        assert sum(row["self_gpu_s"] for row in table) == approx(summary.gpu_time_s)
    if report.steps and report.kernels:
        busy_s = sum(step[part] for step in report.steps for part in PARTS[:-1])
        assert busy_s == approx(summary.gpu_busy_s)


def test_a_training_step_matches_key_averages_and_stays_under_its_roofline():
    report = report_of(LLAMA)
    ops = by_name(report.ops)
    for theirs in EXPECTED[LLAMA]["torch_key_averages"]:
        ours = ops[theirs["name"]]
        assert ours["calls"] == theirs["calls"]
        for time in ("self_gpu", "self_cpu"):
            assert ours[f"{time}_s"] * 1e6 == approx(theirs[f"{time}_us"], abs=1e-3)
    assert report.roofline.covered_share >= 0.85
    assert report.roofline.uncovered[0]["name"] == "aten::_fused_adamw_"
    assert {row["above_roof"] for row in report.roofline.rows} <= {None, "L2"}
