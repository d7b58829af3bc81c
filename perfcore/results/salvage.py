"""Setting a damaged store aside, and starting a new one with the rows that can still be read."""

import itertools
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perfcore import units
from perfcore.results import schema

_LONGEST_GAP_ROWS = 20_000
_MOST_PATCHED_BYTES = 500_000_000
_PAGE_COUNT = slice(28, 32)  # in SQLite's header
_UNREADABLE = (sqlite3.DatabaseError, schema.DamagedError, UnicodeDecodeError, OverflowError)
_COMPANIONS = ("-journal", "-wal", "-shm")  # SQLite would apply them to the new store


@dataclass(frozen=True)
class Salvaged:
    """In measurements."""

    saved: int
    lost: int | None
    exact: bool  # otherwise `lost` also counts those that had been deleted

    def __str__(self) -> str:
        saved = f"{units.count(self.saved, 'measurement')} salvaged from it"
        if self.lost is None:
            return f"{saved}; the file is too damaged to tell how many were lost"
        if not self.lost:
            return f"{saved} and none lost"
        return f"{saved} and {'' if self.exact else 'up to '}{self.lost:,} lost"


def set_aside_files(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.stem}.damaged-*{path.suffix}"))


def _has(db: sqlite3.Connection, table: str) -> bool:
    with suppress(*_UNREADABLE):
        db.execute(f"SELECT id FROM {table} LIMIT 0")
        return True
    return False


def _opened(path: Path) -> sqlite3.Connection:
    """A blank store's first page stands in for a lost one, as tables start on the same pages."""

    def lenient(db: sqlite3.Connection) -> sqlite3.Connection:
        db.text_factory = schema.text
        with suppress(*_UNREADABLE):
            db.execute("PRAGMA writable_schema = ON")  # reads a file that was cut short
        return db

    db = lenient(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True))
    if _has(db, "runs") or path.stat().st_size > _MOST_PATCHED_BYTES:
        return db
    db.close()
    schema.create(db := sqlite3.connect(":memory:", isolation_level=None))
    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    data = bytearray(path.read_bytes())
    data[:page_bytes] = db.serialize()[:page_bytes]
    data[_PAGE_COUNT] = bytes(4)  # so that SQLite goes by the size
    db.deserialize(data)
    return lenient(db)


def _readable(old: sqlite3.Connection, table: str) -> Iterator[tuple[Any, ...]]:
    """Row by row, stepping over those on broken pages."""
    last_id = misses = 0
    if not _has(old, table):
        return
    while misses < _LONGEST_GAP_ROWS:
        try:
            query = f"SELECT * FROM {table} WHERE id > ? ORDER BY id LIMIT 1"
            if (row := old.execute(query, (last_id,)).fetchone()) is None:
                return
        except _UNREADABLE:
            row = None
        if row and isinstance(row[0], int) and row[0] > last_id:
            last_id, misses = row[0], 0
            yield row
        else:
            last_id, misses = last_id + 1, misses + 1


def _copy(old: sqlite3.Connection, new: sqlite3.Connection) -> int:
    """How many measurements were copied. One whose run is lost has no device, and is left."""

    def insert(table: str, row: tuple[Any, ...], *types: type) -> None:
        if tuple(map(type, row)) != types:
            raise schema.DamagedError
        new.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)

    runs = set()
    for row in _readable(old, "runs"):
        with suppress(schema.DamagedError):
            for data in row[4:]:
                schema.mapping(data)
            insert("runs", row, int, str, str, str, str, str)
            runs.add(row[0])
    for row in _readable(old, "labels"):
        with suppress(schema.DamagedError):
            if row[0] in runs:
                insert("labels", row, int, str, str)
    for kind, table in schema.TABLES.items():
        for row in _readable(old, table):
            with suppress(schema.DamagedError):
                schema.result(kind, row[-1])
                if row[1] in runs:
                    insert(table, row, int, int, str, str, str)
    return int(new.execute("SELECT count(*) FROM measurements").fetchone()[0])


def _tally(old: sqlite3.Connection, saved: int) -> Salvaged:
    """The table and its index each count the rows. Failing both, the last id bounds them."""
    totals = {
        "SELECT count(*) FROM measurements INDEXED BY measurements_by_experiment": True,
        "SELECT count(*) FROM measurements NOT INDEXED": True,
        "SELECT seq FROM sqlite_sequence WHERE name = 'measurements'": False,
    }
    found = []
    for query, exact in totals.items():
        with suppress(*_UNREADABLE):
            counts = [total for (total,) in old.execute(query) if isinstance(total, int)]
            found += [(exact, total) for total in counts if total >= saved]
    if not found:
        return Salvaged(saved, None, exact=False)
    exact, total = max(found)
    return Salvaged(saved, total - saved, exact)


def replace_damaged(path: Path) -> tuple[Path, Salvaged]:
    """Where the damaged file went, and what became of its measurements.

    Nothing moves until the new store is whole. The caller keeps other processes out.
    """
    fresh = path.with_name(f"{path.name}.new")
    fresh.unlink(missing_ok=True)
    try:
        with (
            closing(_opened(path)) as old,
            closing(sqlite3.connect(fresh, isolation_level=None)) as new,
        ):
            new.execute("PRAGMA journal_mode = MEMORY")
            new.execute("BEGIN")
            schema.create(new)
            new.execute(schema.LABELS)
            salvaged = _tally(old, _copy(old, new))
            new.execute("COMMIT")
        fresh.chmod(path.stat().st_mode)
        stem = f"{path.stem}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S}"
        names = (path.with_stem(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        for ending in (*_COMPANIONS, ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{ending}").rename(f"{aside}{ending}")
        fresh.rename(path)
    finally:
        fresh.unlink(missing_ok=True)
    return aside, salvaged
