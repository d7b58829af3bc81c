"""A chart as PNG, SVG or self-contained HTML, offline. Runs in a child process."""

import html
import json
import re
import textwrap
from collections.abc import Callable
from typing import Any

import vl_convert

from perfcore.results.export import Provenance, provenance_text

_WIDTH = 860
_CHARACTERS_PER_LINE = 150
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_EXPOSE_EMBED = "window.vegaEmbed = vegaEmbed;"
_PAGE = """<!doctype html>
<meta charset="utf-8">
<title>{title}</title>
<script>{bundle}</script>
<div id="chart"></div>
<script>vegaEmbed("#chart", {spec}, {{renderer: "svg", actions: false}});</script>
"""


def _annotated(spec: dict[str, Any], provenance: Provenance) -> dict[str, Any]:
    notes = provenance_text(provenance)
    lines = [
        *spec["title"]["subtitle"],
        f"{notes['versions']}; exported {notes['created_at']}",
        notes["settings"],
    ]
    subtitle = [part for line in lines for part in textwrap.wrap(line, _CHARACTERS_PER_LINE)]
    return spec | {
        "title": spec["title"] | {"subtitle": subtitle},
        "usermeta": provenance,
        "width": _WIDTH,
        "autosize": "pad",
        "background": "white",
        "padding": 16,
    }


def _drawable(value: Any) -> Any:
    """Any text can be a viewer's, and a character that XML forbids aborts vl-convert."""
    if isinstance(value, dict):
        return {key: _drawable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_drawable(item) for item in value]
    return _NOT_IN_XML.sub("\ufffd", value) if isinstance(value, str) else value


def render(
    report: Callable[[str], None], extension: str, spec: dict[str, Any], provenance: Provenance
) -> bytes:
    spec = _drawable(_annotated(spec, provenance))
    if extension == "png":
        return vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[])
    if extension == "svg":
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
    # The ready-made HTML exports let a "</script>" in the data end the script and start another.
    return _PAGE.format(
        title=html.escape(spec["title"]["text"]),
        bundle=vl_convert.javascript_bundle(_EXPOSE_EMBED),
        spec=json.dumps(spec).replace("<", "\\u003c"),
    ).encode()
