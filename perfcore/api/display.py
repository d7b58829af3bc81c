"""What every result of the API can do: give tables, JSON and charts, and draw itself."""

import base64
import html
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from perfcore import files, units
from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.results.export import Provenance, Records
from perfcore.ui.charts.style import Chart

_T = TypeVar("_T")

_FORMATS = ("png", "svg", "html")
_SHOWN_ROWS = 12
_LONGEST_CELL = 80


def _pick(offered: Mapping[str, _T], name: str | None, what: str) -> _T:
    """Without a name, the first."""
    if not offered:
        raise InputError(f"this result has no {what}")
    if name is not None and name not in offered:
        raise InputError(f"there is no {what} {quoted(name)}; choose {', '.join(offered)}")
    return offered[name or next(iter(offered))]


class Figure:
    """One of the app's charts. It draws itself in a notebook, with no network and no script."""

    def __init__(self, chart: Chart, origin: str, provenance: Provenance) -> None:
        self._chart, self._origin, self._provenance = chart, origin, provenance

    def to_dict(self) -> dict[str, Any]:
        """A Vega-Lite specification, with its data."""
        values = json.loads(self._chart.data.to_json(orient="records", double_precision=15))
        return self._chart.titled(self._origin) | {"data": {"values": values}}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .png, .svg or .html file."""
        path = Path(path)
        if (extension := path.suffix.lower()[1:]) not in _FORMATS:
            raise InputError(f"a chart is saved as .png, .svg or .html, got {quoted(path.name)}")
        files.write(path, self._rendered(extension))

    def _rendered(self, extension: str) -> bytes:
        from perfcore.ui.frame import images  # only drawing needs the renderer

        return images.render(lambda stage: None, extension, self.to_dict(), self._provenance)

    def __repr__(self) -> str:
        return f"<Figure: {printable(self._chart.title)}>"

    def _repr_html_(self) -> str:
        encoded = base64.b64encode(self._rendered("svg")).decode()
        about = html.escape(self._chart.title)
        return f'<img alt="{about}" src="data:image/svg+xml;base64,{encoded}">'


class Result(ABC):
    """The methods that all results share. Times are in seconds and sizes in bytes."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """What the result says, in a few sentences. The wording may change between releases."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What the matching command prints with `--json`."""

    def to_frame(self, table: str | None = None) -> pd.DataFrame:
        """One of the `tables`, by default the first."""
        return pd.DataFrame(list(_pick(self._tables(), table, "table")()))

    def chart(self, name: str | None = None) -> Figure:
        """One of the `charts`, by default the first."""
        return Figure(_pick(self._charts(), name, "chart")(), self._origin(), self._provenance())

    @property
    def tables(self) -> tuple[str, ...]:
        """The names that `to_frame` takes."""
        return tuple(self._tables())

    @property
    def charts(self) -> tuple[str, ...]:
        """The names that `chart` takes."""
        return tuple(self._charts())

    @abstractmethod
    def _tables(self) -> Mapping[str, Callable[[], Records]]: ...

    @abstractmethod
    def _charts(self) -> Mapping[str, Callable[[], Chart]]: ...

    @abstractmethod
    def _origin(self) -> str:
        """Where the numbers come from, such as "Predicted for NVIDIA H100"."""

    @abstractmethod
    def _provenance(self) -> Provenance: ...

    @abstractmethod
    def _preview(self) -> Records:
        """The rows and columns that a notebook shows under the chart."""

    def __repr__(self) -> str:
        lines = [self._origin(), *self.summary.splitlines()]
        return "\n".join(printable(line, None) for line in lines)

    def _repr_html_(self) -> str:
        paragraphs = (f"<p>{html.escape(line)}</p>" for line in self.summary.splitlines())
        parts = [f"<b>{html.escape(self._origin())}</b>", *paragraphs]
        if self.charts:
            parts.append(self.chart()._repr_html_())
        if records := self._preview():
            parts.append(_table_html(records))
        # Jupyter would otherwise typeset whatever stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table_html(records: Records) -> str:
    shown = records[:_SHOWN_ROWS]
    names = [name for name in shown[0] if any(row[name] is not None for row in shown)]
    cells = [
        [units.clipped(units.by_name(n, row[n]), _LONGEST_CELL) for n in names] for row in shown
    ]
    table = pd.DataFrame(cells, columns=[*map(units.title, names)]).to_html(index=False, border=0)
    more = (
        f"<p>The first {len(shown)} of {len(records):,} rows. <code>to_frame()</code> has all.</p>"
    )
    return table + more * (len(shown) < len(records))
