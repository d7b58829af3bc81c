"""The SQLite store. It keeps measurements only; predictions are computed on read."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import platformdirs

from perfcore import __version__
from perfcore.errors import PerfcoreError
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Profile, ResultKey

SCHEMA_VERSION = 1

_RESULT_TABLE = """
CREATE TABLE IF NOT EXISTS {name} (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    run_id INTEGER NOT NULL REFERENCES runs (id),
    experiment TEXT NOT NULL,
    revision TEXT NOT NULL,
    data TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS {name}_by_experiment ON {name} (experiment, revision);
"""
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started_at TEXT NOT NULL,
    perfcore_version TEXT NOT NULL,
    device_uuid TEXT NOT NULL,
    device TEXT NOT NULL,
    versions TEXT NOT NULL
);
{_RESULT_TABLE.format(name="measurements")}
{_RESULT_TABLE.format(name="profiles")}
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_TABLES = {Measurement: "measurements", Profile: "profiles"}
_Result = TypeVar("_Result", Measurement, Profile)


class Scope(NamedTuple):
    """Results are only ever reused within one of these."""

    experiment: str
    revision: str
    device_uuid: str
    versions: str


def versions_key(versions: Mapping[str, str]) -> str:
    return json.dumps(versions, sort_keys=True)


def default_path() -> Path:
    home = os.environ.get("PERFCORE_HOME") or platformdirs.user_data_dir("perfcore")
    return Path(home).expanduser() / "results.sqlite"


class Store:
    """Safe to share between threads, and its file between processes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._seen: dict[tuple[type, Scope], tuple[int, dict[ResultKey, Any]]] = {}
        with self._access("open"):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise PerfcoreError(
                    f"the store {path} has schema {version} and this version reads up to "
                    f"{SCHEMA_VERSION}; upgrade perfcore or set PERFCORE_HOME to another folder"
                )
            if version == 0:
                self._db.executescript(_SCHEMA)

    @contextmanager
    def _access(self, verb: str) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            raise PerfcoreError(
                f"cannot {verb} the store {self.path}: {error}; PERFCORE_HOME moves it"
            ) from error

    def start_run(self, device: Device, versions: Mapping[str, str]) -> int:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        values = (now, __version__, device.uuid, json.dumps(asdict(device)), versions_key(versions))
        with self._access("write to"), self._db:
            cursor = self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", values)
        return int(cursor.lastrowid or 0)

    def add(self, run_id: int, revision: str, results: Sequence[Measurement | Profile]) -> None:
        with self._access("write to"), self._db:
            for result in results:
                self._db.execute(
                    f"INSERT INTO {_TABLES[type(result)]} VALUES (NULL, ?, ?, ?, ?)",
                    (run_id, result.experiment, revision, json.dumps(asdict(result))),
                )

    def _latest(self, kind: type[_Result], scope: Scope) -> dict[ResultKey, _Result]:
        """The newest result of each case, except that a failure never hides a success."""
        with self._access("read"):
            last_id, latest = self._seen.get((kind, scope), (0, {}))
            fresh = self._db.execute(
                f"SELECT r.id, data FROM {_TABLES[kind]} AS r JOIN runs ON runs.id = run_id "
                "WHERE experiment = ? AND revision = ? AND device_uuid = ? AND versions = ? "
                "AND r.id > ? ORDER BY r.id",
                (*scope, last_id),
            ).fetchall()
            if fresh:
                latest = dict(latest)  # other threads may be reading the old one
                for _, data in fresh:
                    result = kind(**json.loads(data))
                    if result.ok or not (result.key in latest and latest[result.key].ok):
                        latest[result.key] = result
                self._seen[kind, scope] = (fresh[-1][0], latest)
            return latest

    def measurements(self, scope: Scope) -> Mapping[ResultKey, Measurement]:
        return self._latest(Measurement, scope)

    def profiles(self, scope: Scope) -> Mapping[ResultKey, Profile]:
        return self._latest(Profile, scope)
