"""The store's tables, and how their rows are read."""

import json
import math
import sqlite3
import sys
from typing import Any, TypeVar

from perfcore.results.types import Measurement, Profile

VERSION = 1
TABLES = {Measurement: "measurements", Profile: "profiles"}
Result = TypeVar("Result", Measurement, Profile)

_RUNS = """CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started_at TEXT NOT NULL,
    perfcore_version TEXT NOT NULL,
    device_uuid TEXT NOT NULL,
    device TEXT NOT NULL,
    versions TEXT NOT NULL
)"""
_RESULTS = """CREATE TABLE IF NOT EXISTS {0} (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id INTEGER NOT NULL REFERENCES runs (id),
    experiment TEXT NOT NULL,
    revision TEXT NOT NULL,
    data TEXT NOT NULL
)"""
_INDEX = "CREATE INDEX IF NOT EXISTS {0}_by_experiment ON {0} (experiment, revision)"
# Made on first need. Versions that do not know this table ignore it, so the schema is still 1.
LABELS = """CREATE TABLE IF NOT EXISTS labels (
    id INTEGER PRIMARY KEY REFERENCES runs (id),
    name TEXT NOT NULL,
    imported_from TEXT NOT NULL
)"""


class DamagedError(Exception):
    """The store holds something that perfcore did not write."""


def create(db: sqlite3.Connection) -> None:
    db.execute(_RUNS)
    for table in TABLES.values():
        db.execute(_RESULTS.format(table))
        db.execute(_INDEX.format(table))
    db.execute(f"PRAGMA user_version = {VERSION}")


def labels(db: sqlite3.Connection) -> dict[int, tuple[str, str]]:
    """By run: its name, and the file that it was imported from."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'labels'").fetchone():
        return {}
    rows = db.execute("SELECT id, name, imported_from FROM labels")
    return {run_id: (name, file_name) for run_id, name, file_name in rows}


def text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise DamagedError("a row is not text") from None


def _finite(number: str) -> float | None:
    return value if math.isfinite(value := float(number)) else None


# NaN and infinity read as unknown.
DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def mapping(data: str) -> dict[str, Any]:
    try:
        return dict(DECODER.decode(data))
    except (ValueError, TypeError):
        raise DamagedError("a row is not JSON") from None


def _shared(members: dict[str, Any]) -> dict[str, Any]:
    """Rows repeat their words, which would otherwise take half of their memory."""
    if isinstance(params := members.get("params"), dict):
        members["params"] = _shared(params)
    return {
        sys.intern(name): sys.intern(value) if type(value) is str and len(value) < 40 else value
        for name, value in members.items()
    }


def result(kind: type[Result], data: str) -> Result:
    """Fields that a later version added are left out."""
    names = kind.__dataclass_fields__
    try:
        found = kind(**_shared({k: v for k, v in mapping(data).items() if k in names}))
        hash(found.key)
    except (TypeError, AttributeError):
        raise DamagedError("a row is not a result") from None
    return found
