"""A report as one HTML file with no script and nothing to fetch, or as a part of a page."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from perfcore import __version__, units
from perfcore.health.check import LABELS, Check
from perfcore.health.report import Report
from perfcore.health.speed_checks import NAMES

_FOLDER = Path(__file__).with_name("templates")


@cache
def _parts() -> Any:
    """The template's macros. They escape every value that they are given."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(units=units, labels=LABELS, names=NAMES, version=__version__)
    return environment.get_template("report.html").module


def style() -> str:
    return str(_parts().style())


def verdict(report: Report) -> str:
    return str(_parts().verdict(report))


def details(report: Report) -> str:
    return str(_parts().details(report))


def checks_table(checks: Sequence[Check]) -> str:
    return f'<div class="health">{_parts().checks(checks)}</div>'


def document(report: Report) -> str:
    return str(_parts().document(report))
