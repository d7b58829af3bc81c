"""Export menus. A file is built only when its button is clicked."""

import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from perfcore.processes.child import Child
from perfcore.results import export
from perfcore.results.export import Provenance, Records

_TABLE_FORMATS = {
    "csv": ("CSV", "text/csv", export.to_csv),
    "json": ("JSON", "application/json", export.to_json),
    "md": ("Markdown", "text/markdown", export.to_markdown),
}
_CHART_FORMATS = {"png": "image/png", "svg": "image/svg+xml", "html": "text/html"}

# Rendering holds the GIL for over a second, which would stall every viewer.
_renderer = Child("perfcore.ui.frame.images")
_renderer_thread = ThreadPoolExecutor(max_workers=1)  # long-lived, as `Child` needs


def render_chart(
    extension: str, spec: Mapping[str, Any], data: pd.DataFrame, provenance: Provenance
) -> bytes:
    whole = {
        **spec,
        "data": {"values": json.loads(data.to_json(orient="records", double_precision=15))},
    }
    rendering = _renderer_thread.submit(_renderer.call, "render", extension, whole, provenance)
    return bytes(rendering.result())


def _button(label: str, title: str, extension: str, mime: str, build: Callable[[], Any]) -> None:
    name = f"{re.sub(r'[^a-z0-9]+', '-', title.lower()).strip('-')}.{extension}"
    st.download_button(label, build, name, mime, key=name, on_click="ignore", width="stretch")


def _menu(key: str) -> Any:
    return st.popover("Export", type="tertiary", icon=":material/download:", key=key)


def table_menu(
    title: str,
    records: Callable[[], Records],
    provenance: Callable[[], Provenance],
    as_shown: Callable[[], Records],
    complete: Mapping[str, Callable[[], Records]],
) -> None:
    """JSON has the `records`, in base units. CSV and Markdown have them `as_shown`.

    `complete` names files that hold more than the table does.
    """

    def offer(label: str, name: str, extension: str, rows: Callable[[], Records]) -> None:
        kind, mime, write = _TABLE_FORMATS[extension]
        _button(label + kind, name, extension, mime, lambda: write(rows(), provenance()))

    with _menu(f"table-export {title}"):
        for extension in _TABLE_FORMATS:
            offer("", title, extension, records if extension == "json" else as_shown)
        for name, rows in complete.items():
            for extension in ("json", "csv"):
                offer(f"{name}, ", f"{title} {name}", extension, rows)


def chart_menu(
    title: str, spec: Mapping[str, Any], data: pd.DataFrame, provenance: Callable[[], Provenance]
) -> None:
    def build(extension: str) -> bytes:
        return render_chart(extension, spec, data, provenance())

    with _menu(f"chart-export {title}"):
        for extension, mime in _CHART_FORMATS.items():
            _button(extension.upper(), title, extension, mime, partial(build, extension))
