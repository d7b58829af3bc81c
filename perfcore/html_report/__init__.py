"""What HTML reports share: one file with no script and nothing to fetch, and its style."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from perfcore import __version__, units


def macros(path: Path, **names: Any) -> Any:
    """Those of a template, which may import `base.html`. They escape every value."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([path.parent, Path(__file__).parent]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(units=units, version=__version__, **names)
    return environment.get_template(path.name).module


@cache
def style() -> str:
    """For a part of a report that stands in a page, inside an element of the class `report`."""
    return str(macros(Path(__file__).with_name("base.html")).style())
