"""A report as the tables and the JSON document that are exported."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from perfcore.findings import words
from perfcore.results.export import provenance_of
from perfcore.traces.model import Record
from perfcore.traces.report import Report


def provenance(report: Report, **settings: Any) -> dict[str, Any]:
    own = {"file": report.file, "rank": report.rank, "roofline_gpu": report.gpu}
    given = {name: value for name, value in (own | settings).items() if value not in (None, "")}
    device = {"name": report.device or "not named in the trace"}
    return provenance_of("trace", device, report.versions, given) | {"gpu": report.gpu}


def matching(records: Iterable[Record], search: str) -> list[Record]:
    """The rows whose text holds every word, in any letter case."""
    words = search.casefold().split()
    if not words:
        return list(records)
    texts = ((" ".join(v for v in r.values() if isinstance(v, str)).casefold(), r) for r in records)
    return [record for text, record in texts if all(word in text for word in words)]


def as_json(report: Report) -> dict[str, Any]:
    roofline, tables = (
        report.roofline,
        ("ops", "ops_by_shape", "kernels", "annotations", "layers", "slower"),
    )
    return {
        "file": report.file,
        "rank": report.rank,
        **asdict(report.summary),
        **asdict(report.projection),
        "verdict": words(report.verdict) or None,
        "notices": report.notices,
        "findings": [finding.record() for finding in report.findings],
        **{name: getattr(report, name) for name in ("ranks", "steps", "gaps")},
        "roofline": {"note": report.roofline_note or None, **vars(roofline)},
        **{name: getattr(report, name) for name in tables},
    }
