"""A chart as PNG, SVG or self-contained HTML, offline. Runs in a child process."""

import html
import json
import textwrap
from collections.abc import Callable
from typing import Any

import vl_convert

from perfcore.results.export import Provenance, provenance_text

_WIDTH = 860
_CHARACTERS_PER_LINE = 150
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
        # A setting can be a viewer's text, and a control character aborts vl-convert.
        "".join(char if char.isprintable() else " " for char in notes["settings"]),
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


def render(
    report: Callable[[str], None], extension: str, spec: dict[str, Any], provenance: Provenance
) -> bytes:
    spec = _annotated(spec, provenance)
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
