"""A table of parameters, one point a line."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from perfcore import files, tabular
from perfcore.errors import InputError, quoted
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.spec import Param
from perfcore.results.types import Params

_MAX_BYTES = 5_000_000


def _plain_number(param: Param, cell: str) -> str:
    """4,096 and 4 096 as 4096, and 4096,0 as 4096.0. 4.000 could be either, so it stays."""
    if isinstance(param, Fractional):
        return cell.replace(",", ".")
    if re.fullmatch(r"[1-9]\d{0,2}([,. '_]\d{3})+(\.00?)?", cell) and not re.fullmatch(
        r"\d+\.000", cell
    ):
        return re.sub(r"[,. '_](?=\d{3})", "", cell)
    return cell.replace(",", ".")


def _points(
    text: str, known: Sequence[Param], most_points: int, ignore_extra: bool
) -> dict[int, Params]:
    params = {param.name: param for param in known}
    header, rows, _ = tabular.read([unicodedata.normalize("NFKC", text)], params)  # plain spaces
    if not header:
        raise InputError(f"it has no header line that names any of {', '.join(params)}")
    if (extra := [name for name in header if name and name not in params]) and not ignore_extra:
        raise InputError(
            f"the column {quoted(extra[0])} is not one of {', '.join(params)}; "
            "rename it or pass --ignore-extra-columns"
        )
    columns = [params[name] for name in header if name in params]
    points: dict[int, Params] = {}
    for row in (row for row in rows if not row.commented):
        if row.width > len(header):
            raise InputError(f"line {row.line}: {row.width} values under {len(header)} columns")
        if len(points) == most_points:
            raise InputError(f"it has more than the limit of {most_points:,} points")
        points[row.line] = {
            param.name: _plain_number(param, cell) if param.is_number else cell
            for param in columns
            for cell in [row.cells.get(param.name, "")]
        }
    if not points:
        raise InputError("it has a header and no points")
    return points


def read_points_file(
    path: Path, params: Sequence[Param], most_points: int, ignore_extra: bool
) -> dict[str, Params]:
    """Each line's values as text, keyed by a prefix that locates the line in a message."""
    with files.opened(path) as file:
        text = "".join(files.pieces(file, _MAX_BYTES))
        points = _points(text, params, most_points, ignore_extra)
    return {f"{path}, line {number}: ": point for number, point in points.items()}
