"""A report as JSON, in seconds, bytes and FLOPs."""

import json
from dataclasses import asdict
from typing import Any

from perfcore import __version__
from perfcore.health.lines import Line
from perfcore.health.report import Judged, Report
from perfcore.results.export import FORMAT_VERSION


def _line_record(line: Line) -> dict[str, Any]:
    return asdict(line.measurement) | {
        "flops_per_s": line.rate_per_s if line.unit == "flops" else None,
        "bytes_per_s": line.rate_per_s if line.unit == "bytes" else None,
        "datasheet_share": line.datasheet_share,
        "recorded_s": line.recorded_s,
        "recorded_share": line.recorded_share,
    }


def _device_record(judged: Judged) -> dict[str, Any]:
    found = asdict(judged.evidence)
    del found["bursts"]
    return {
        "verdict": judged.verdict.status,
        "reasons": judged.verdict.reasons,
        "gpu": judged.card.sheet.key if judged.card.sheet else None,
        "states_under_load": [each["state"] for each in found.pop("rounds")],
        **found,
        "checks": [asdict(check) for check in judged.checks],
        "peer_shares": judged.peer_shares,
        "rows": [_line_record(line) for line in judged.card.lines],
    }


def to_json(report: Report) -> str:
    document = {
        "format_version": FORMAT_VERSION,
        "perfcore_version": __version__,
        "source": report.source,
        "verdict": report.verdict.status,
        "reasons": report.verdict.reasons,
        "unfinished": report.unfinished,
        "slow_ranks": [each.evidence.rank for each in report.slow],
        "lost_ranks": [{"rank": n, "reason": why} for n, why in report.lost_ranks.items()],
        "devices": [_device_record(each) for each in report.devices],
    }
    return json.dumps(document, indent=1, allow_nan=False) + "\n"
