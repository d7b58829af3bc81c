"""A report as one HTML file with no script and nothing to fetch, or as a part of a page."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from perfcore import html_report
from perfcore.health.check import LABELS, Check
from perfcore.health.report import Report
from perfcore.health.speed_checks import NAMES


@cache
def _parts() -> Any:
    return html_report.macros(Path(__file__).with_name("report.html"), labels=LABELS, names=NAMES)


def verdict(report: Report) -> str:
    return str(_parts().verdict(report))


def details(report: Report) -> str:
    return str(_parts().details(report))


def checks_table(checks: Sequence[Check]) -> str:
    return f'<div class="report">{_parts().checks(checks)}</div>'


def document(report: Report) -> str:
    return str(_parts().document(report))
