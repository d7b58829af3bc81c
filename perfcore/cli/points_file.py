"""A CSV of parameters, read however a person or a spreadsheet saved it."""

import codecs
import csv
import io
import re
import unicodedata
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Experiment
from perfcore.results.types import Params

_MAX_BYTES = 5_000_000
_SEPARATORS = ",;\t| "
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$|#+$)")  # not a spreadsheet's #N/A, #DIV/0! or ####
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

_Lines = list[tuple[int, list[str]]]  # line number and cells


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MAX_BYTES // 10**6} MB")
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or an archive; save it as CSV")
    encoding = next((name for bom, name in _BOMS.items() if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return unicodedata.normalize("NFKC", text).rstrip("\x1a")  # plain spaces; DOS's end of file


def _split(text: str, separator: str) -> _Lines:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error:
        return []
    return [(n, cells) for n, cells in lines if any(cells) and not _COMMENT.match(cells[0])]


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def _from_header_on(text: str, names: set[str]) -> _Lines:
    """The header is the line that names the most parameters, under any separator."""
    best: _Lines = []
    most = 0
    for separator in _SEPARATORS:
        lines = _split(text, separator)
        for index, (_, cells) in enumerate(lines[:50]):
            named = sum(_column_name(cell) in names for cell in cells)
            # Split at spaces, a title such as "m n k sweep" would pass for a header.
            if named > most and (separator != " " or named == sum(map(bool, cells))):
                best, most = lines[index:], named
    return best


def _plain_number(cell: str) -> str:
    """4,096 and 4 096 as 4096, and 4096,0 as 4096.0. 4.000 could be either, so it stays."""
    if re.fullmatch(r"[1-9]\d{0,2}([,. '_]\d{3})+(\.00?)?", cell) and not re.fullmatch(
        r"\d+\.000", cell
    ):
        return re.sub(r"[,. '_](?=\d{3})", "", cell)
    return cell.replace(",", ".")


def read_points_file(path: Path, experiment: Experiment, ignore_extra: bool) -> dict[str, Params]:
    """Each line's values as text, keyed by a prefix that locates the line in a message."""
    params = {param.name: param for param in experiment.params}
    lines = _from_header_on(_read_text(path), set(params))
    if not lines:
        raise InputError(f"{path} has no header line that names any of {', '.join(params)}")
    header = [_column_name(cell) for cell in lines[0][1]]
    for name in filter(None, header):
        if name in params and header.count(name) > 1:
            raise InputError(f"{path} has two columns named {name}")
        if name not in params and not ignore_extra:
            raise InputError(
                f"{path}: the column {quoted(name)} is not one of {', '.join(params)}; "
                "rename it or pass --ignore-extra-columns"
            )
    points = {}
    for number, cells in lines[1:]:
        where = f"{path}, line {number}: "
        if [_column_name(cell) for cell in cells] == header:  # files joined end to end
            continue
        if len(cells) > len(header) and any(cells[len(header) :]):
            raise InputError(f"{where}{len(cells)} values under {len(header)} columns")
        values = dict(zip(header, cells + [""] * len(header), strict=False))
        points[where] = {
            name: _plain_number(cell) if params[name].is_number else cell
            for name, cell in values.items()
            if name in params
        }
    if not points:
        raise InputError(f"{path} has a header and no points")
    return points
