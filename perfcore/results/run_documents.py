"""A run file's bytes as a document with `rows`, whatever its compression, encoding and format."""

import gzip
import io
import json
import re
import unicodedata
import zlib
from typing import Any

from perfcore.errors import InputError
from perfcore.results import run_tables, schema
from perfcore.results.export import FORMAT_VERSION

MAX_BYTES = 50_000_000
_NOT_RUNS = {
    b"PK\x03\x04": "a workbook or an archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"SQLite format 3": "a store; export its runs with `perfcore runs export`",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file itself",
}


def _text(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b") and len(data) <= MAX_BYTES:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise InputError("its gzip stream is damaged or cut short") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_BYTES // 10**6} MB")
    for signature, what in _NOT_RUNS.items():
        if data.startswith(signature):
            raise InputError(f"it is {what}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if not (text := text.rstrip("\x1a\0 \t\r\n")):
        raise InputError("it is empty")
    return unicodedata.normalize("NFC", re.sub(r"\x1b\[[0-9;]*m", "", text))  # a log's colours


def document(data: bytes) -> dict[str, Any]:
    text = _text(data)
    if start := re.search(r'^\s{0,9}\{\s*"format_version"', text[:100_000], re.MULTILINE):
        before = text[: start.start()]  # such as progress lines, or a Markdown fence
        text = "\n" * before.count("\n") + text[start.start() :].removesuffix("```")
    if not re.match(r"\s*[{\[]\s*[\"'{}\[\]/]", text):
        return run_tables.document(text)
    try:
        document = schema.DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"its JSON is broken at line {error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise InputError("its JSON is nested too deeply or holds too long a number") from None
    if not isinstance(document, dict):
        raise InputError("its JSON is a list, and a run file is an object with `rows`")
    if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"it has format {version}, from a newer version; upgrade perfcore")
    if document.get("experiment") == "bench":
        raise InputError("it is from `perfcore bench`, which holds ratios and not runs")
    if not isinstance(document.get("rows"), list):
        raise InputError("its JSON has no `rows`, so it is not a run file")
    return document
