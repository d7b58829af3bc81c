"""The SQLite store. It keeps measurements only; predictions are computed on read."""

import json
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from perfcore import __version__, files, units
from perfcore.errors import warn
from perfcore.hardware.device import Device
from perfcore.results import schema
from perfcore.results.database import Database, LockedStoreError, NewerStoreError, StoreError
from perfcore.results.schema import Result
from perfcore.results.types import Measurement, Profile, ResultKey, now

RUN_GAP_S = 1800  # a pause this long ends a run

_ROWS_AT_ONCE = 2000
# Run ids are never used twice, so this is how many runs any process has deleted.
_DELETED = "SELECT (SELECT seq FROM sqlite_sequence WHERE name = 'runs') - count(*) FROM runs"


class Scope(NamedTuple):
    """Results are only ever reused within one of these."""

    experiment: str
    revision: str
    device_uuid: str
    versions: str


class _Setup(NamedTuple):
    """What the results of one run have in common."""

    device: Device
    versions: str


class _Unsaved(NamedTuple):
    setup: _Setup
    revision: str
    result: Measurement | Profile


def versions_key(versions: Mapping[str, str]) -> str:
    return json.dumps(versions, sort_keys=True)


def default_path() -> Path:
    return files.home() / "results.sqlite"


def insert_run(db: sqlite3.Connection, *columns: str) -> int:
    return int(db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?)", columns).lastrowid or 0)


def insert_result(
    db: sqlite3.Connection, run_id: int, revision: str, result: Measurement | Profile
) -> None:
    db.execute(
        f"INSERT INTO {schema.TABLES[type(result)]} VALUES (NULL, ?, ?, ?, ?)",
        (run_id, result.experiment, revision, json.dumps(vars(result))),
    )


def _merged(
    known: dict[ResultKey, Any], newer: Iterable[Any], most: int | None
) -> dict[ResultKey, Any]:
    """The newest result of each case, except that a failure never hides a success."""
    latest = dict(known)  # other threads may be reading the old one
    for result in newer:
        key = result.key
        if result.ok or not (key in latest and latest[key].ok):
            latest.pop(key, None)  # so that it goes last
            latest[key] = result
            if most and len(latest) > most:
                del latest[next(iter(latest))]
    return latest


class Store(Database):
    """Results that cannot be written stay in memory, where reads find them, until they can be.

    A `lazy` store does not open its file yet, and so cannot fail to.
    """

    def __init__(self, path: Path, *, lazy: bool = False) -> None:
        super().__init__(path)
        self.most_cases: int | None = None  # of a scope that reads give, the newest ones
        self._unsaved: list[_Unsaved] = []
        self._reported = ""
        self._forget()
        if not lazy:
            self.transact(lambda db: None)

    def _forget(self) -> None:
        self._seen: dict[tuple[type, Scope], tuple[int, dict[ResultKey, Any]]] = {}
        self._deleted = 0
        self._open_runs: dict[_Setup, tuple[int, float]] = {}  # id and time of last write

    def add(
        self,
        device: Device,
        versions: Mapping[str, str],
        revision: str,
        results: Sequence[Measurement | Profile],
    ) -> None:
        setup = _Setup(device, versions_key(versions))
        json.dumps(list(map(vars, results)))  # what is not JSON must not hold up later writes
        with self._lock:
            self._unsaved += [_Unsaved(setup, revision, result) for result in results]
            try:
                self._save()
            except LockedStoreError as error:  # unlike a full disk, a lock usually goes by itself
                self._report(error)

    def _report(self, error: StoreError) -> None:
        """Once for each fault."""
        locked = isinstance(error, LockedStoreError)
        if self._reported != (fault := "locked" if locked else str(error)):
            self._reported = fault
            what = "going on without the store" if locked else "stored results are not used"
            warn(f"{what}: {error}")

    def _run_for(self, db: sqlite3.Connection, setup: _Setup) -> int:
        """The run that this process is adding to, until it pauses or is named or deleted."""
        run_id, written_s = self._open_runs.get(setup, (0, 0.0))
        exists = db.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone()
        if exists and time.time() - written_s < RUN_GAP_S and run_id not in schema.labels(db):
            return run_id
        device, versions = setup
        described = json.dumps(asdict(device))
        return insert_run(db, now(), __version__, device.uuid, described, versions)

    def _save(self) -> None:
        def write(db: sqlite3.Connection) -> dict[_Setup, int]:
            runs = {setup: self._run_for(db, setup) for setup in {u.setup for u in self._unsaved}}
            for setup, revision, result in self._unsaved:
                insert_result(db, runs[setup], revision, result)
            return runs

        runs = self.transact(write, write=True) if self._unsaved else {}
        self._unsaved.clear()
        self._open_runs |= {setup: (run_id, time.time()) for setup, run_id in runs.items()}

    def problem(self) -> StoreError | None:
        """Why the store cannot be used now, if it cannot. Writes what is waiting, if it can."""
        with self._lock:
            try:
                self.transact(lambda db: None)
                self._save()
            except StoreError as error:
                return error
        return None

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def close(self) -> None:
        with self._lock:
            with suppress(StoreError):
                self._save()
            if self._unsaved:
                lost = units.count(len(self._unsaved), "result")
                warn(f"{lost} did not reach the store")
            super().close()

    def _stored(self, db: sqlite3.Connection, kind: type[Result], scope: Scope) -> None:
        if (deleted := db.execute(_DELETED).fetchone()[0] or 0) != self._deleted:
            self._seen, self._deleted = {}, deleted
        last_id, latest = self._seen.get((kind, scope), (0, {}))
        cursor = db.execute(
            f"SELECT r.id, data FROM {schema.TABLES[kind]} AS r JOIN runs ON runs.id = run_id "
            "WHERE experiment = ? AND revision = ? AND device_uuid = ? AND versions = ? "
            "AND r.id > ? ORDER BY r.id",
            (*scope, last_id),
        )
        while fresh := cursor.fetchmany(_ROWS_AT_ONCE):
            results = (schema.result(kind, data) for _, data in fresh)
            latest = _merged(latest, results, self.most_cases)
            self._seen[kind, scope] = (fresh[-1][0], latest)

    def _latest(self, kind: type[Result], scope: Scope) -> dict[ResultKey, Result]:
        """A store that cannot be read gives what is in memory, so that predictions still work."""
        with self._lock:
            try:
                self.transact(lambda db: self._stored(db, kind, scope))
            except StoreError as error:
                if isinstance(error, NewerStoreError):
                    self._forget()
                self._report(error)
            latest = self._seen.get((kind, scope), (0, {}))[1]
            waiting = [
                result
                for (device, versions), revision, result in self._unsaved
                if isinstance(result, kind)
                and Scope(result.experiment, revision, device.uuid, versions) == scope
            ]
            return _merged(latest, waiting, None) if waiting else latest

    def measurements(self, scope: Scope) -> Mapping[ResultKey, Measurement]:
        return self._latest(Measurement, scope)

    def profiles(self, scope: Scope) -> Mapping[ResultKey, Profile]:
        return self._latest(Profile, scope)
