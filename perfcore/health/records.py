"""A report as JSON, in seconds, bytes and FLOPs."""

from dataclasses import asdict
from typing import Any

from perfcore import __version__
from perfcore.health.report import DeviceReport, Report
from perfcore.health.timings import Timing
from perfcore.results.export import versioned_json


def _timing_record(timing: Timing) -> dict[str, Any]:
    return asdict(timing.measurement) | {
        "flops_per_s": timing.rate_per_s if timing.unit == "flops" else None,
        "bytes_per_s": timing.rate_per_s if timing.unit == "bytes" else None,
        "datasheet_share": timing.datasheet_share,
        "recorded_s": timing.recorded_s,
        "recorded_share": timing.recorded_share,
    }


def _device_record(judged: DeviceReport) -> dict[str, Any]:
    found = asdict(judged.evidence)
    del found["bursts"]
    return {
        "verdict": judged.verdict.status,
        "reasons": judged.verdict.reasons,
        "gpu": judged.card.sheet.key if judged.card.sheet else None,
        "states_under_load": [each["state"] for each in found.pop("rounds")],
        **found,
        "checks": [check.record() | {"essential": check.essential} for check in judged.checks],
        "peer_shares": judged.peer_shares,
        "rows": [_timing_record(timing) for timing in judged.card.timings],
    }


def to_json(report: Report) -> str:
    document = {
        "perfcore_version": __version__,
        "source": report.source,
        "verdict": report.verdict.status,
        "reasons": report.verdict.reasons,
        "unfinished": report.unfinished,
        "slow_ranks": [each.evidence.rank for each in report.slow],
        "lost_ranks": [{"rank": n, "reason": why} for n, why in report.lost_ranks.items()],
        "devices": [_device_record(each) for each in report.devices],
    }
    return versioned_json(document)
