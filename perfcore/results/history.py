"""The runs that a user can choose from: those in the store, and the shipped recordings."""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from json import dumps
from pathlib import PurePath

from perfcore import units
from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.hardware import catalogue
from perfcore.results import recorded, run_files, schema
from perfcore.results.runs import Contents, Run, case_of
from perfcore.results.store import Store, insert_result, insert_run
from perfcore.results.types import Measurement, Profile

LONGEST_NAME = 80
# In place of a device's UUID and a revision, so that no version takes them for live results.
_IMPORTED = "imported"
_RESERVED = re.compile(r"#?\d+|all-\d+|latest|recorded-.*", re.IGNORECASE)


@cache
def recording(gpu: str) -> Contents:
    parts = [run_files.read(path) for path in recorded.files(gpu)]
    measurements = [each for part in parts for each in part.measurements]
    run = replace(
        min((part.run for part in parts), key=lambda run: run.started_at),
        id=gpu,
        name=catalogue.by_key(gpu).label,
        kind="recorded",
        counts=dict(Counter(each.experiment for each in measurements)),
        origin="",
    )
    return Contents(run, measurements, {k: v for part in parts for k, v in part.profiles.items()})


def recordings() -> list[Run]:
    return [recording(gpu).run for gpu in recorded.recorded_gpus()]


def _stored(db: sqlite3.Connection) -> list[Run]:
    counts: dict[int, dict[str, int]] = defaultdict(dict)
    query = "SELECT run_id, experiment, count(*) FROM measurements GROUP BY 1, 2 ORDER BY min(id)"
    for run_id, experiment, count in db.execute(query):
        counts[run_id][experiment] = count
    runs, labels = [], schema.labels(db)
    for run_id, at, version, uuid, *about in db.execute("SELECT * FROM runs ORDER BY id DESC"):
        name, origin = labels.get(run_id, ("", ""))
        kind = "imported" if uuid == _IMPORTED else "stored"
        device, versions = map(schema.mapping, about)
        run = Run(str(run_id), name, kind, device, versions, version, at, counts[run_id], origin)
        runs.append(run)
    return runs


def _setup(run: Run) -> tuple[object, ...]:
    versions = sorted(run.versions.items())
    return run.kind, run.device.get("uuid"), run.perfcore_version, str(versions)


def _combined(members: Sequence[Run]) -> Run:
    oldest = members[-1]
    counts = sum((Counter(run.counts) for run in reversed(members)), Counter[str]())
    origin = units.count(len(members), "run")
    run = replace(oldest, id=f"all-{oldest.id}", name="", kind="combined")
    return replace(run, counts=dict(counts), origin=origin)


def in_store(store: Store) -> list[Run]:
    """Newest first. Then, for each device and set of versions, all of its runs as one."""
    runs, setups = store.transact(_stored), defaultdict(list)
    for run in runs:
        if run.kind == "stored":
            setups[_setup(run)].append(run)
    return runs + [_combined(members) for members in setups.values() if len(members) > 1]


def _members(runs: Sequence[Run], wanted: str) -> list[Run]:
    """The stored runs that an id, a name or `latest` stands for."""
    word = printable(wanted).casefold()
    found = [run for run in runs if word in (run.id, f"#{run.id}", run.name.casefold() or None)]
    if word == "latest":
        found = [run for run in runs if run.kind == "stored"][:1]
    if word.startswith("all-") and not found:
        seeds = [_setup(r) for r in runs if word == f"all-{r.id}" and r.kind == "stored"]
        found = [run for run in runs if _setup(run) in seeds]
    if not found:
        raise InputError(f"there is no run {quoted(wanted)}; `perfcore runs` lists them")
    return found


def _is_combined(wanted: str) -> bool:
    return bool(re.fullmatch(r"all-\d+", wanted.strip().lower()))


def _recorded_gpu(wanted: str) -> str | None:
    gpu = wanted.strip().lower().removeprefix("recorded-")
    return gpu if gpu in recorded.recorded_gpus() else None


def _newest(db: sqlite3.Connection, kind: type[schema.Result], runs: Sequence[Run]) -> list[str]:
    """Of each experiment, only what its newest code gave."""
    ids = ",".join(run.id for run in runs)
    query = f"SELECT experiment, revision, data FROM {schema.TABLES[kind]} WHERE run_id IN ({ids})"
    rows = db.execute(f"{query} ORDER BY id").fetchall()
    newest = {experiment: revision for experiment, revision, _ in rows}
    return [data for name, revision, data in rows if newest[name] == revision]


def _contents(run: Run, measured: list[str], profiled: list[str]) -> Contents:
    measurements = [schema.result(Measurement, data) for data in measured]
    profiles = {
        case_of(profile): replace(profile, trace=None, key_averages=None)
        for profile in (schema.result(Profile, data) for data in profiled)
        if profile.ok and profile.counters is None
    }
    older = units.count(run.size - len(measurements), "measurement")
    notes = [f"{run.title} also has {older} of older code, left out."]
    return Contents(run, measurements, profiles, notes * (run.size > len(measurements)))


def load(store: Store, wanted: str) -> Contents:
    def fetch(db: sqlite3.Connection) -> tuple[Run, list[str], list[str]]:
        members = _members(_stored(db), wanted)
        run = _combined(members) if _is_combined(wanted) else members[0]
        return run, _newest(db, Measurement, members), _newest(db, Profile, members)

    if gpu := _recorded_gpu(wanted):
        return recording(gpu)
    try:
        return _contents(*store.transact(fetch))  # slow, so not while others wait for the store
    except schema.DamagedError:
        return store.transact(lambda db: _contents(*fetch(db)))  # which salvages it


def _changeable(runs: Sequence[Run], wanted: str) -> list[Run]:
    if _recorded_gpu(wanted):
        raise InputError(f"{wanted} is a recording, which ships with perfcore and cannot change")
    return _members(runs, wanted)


def _why_not(name: str, others: Sequence[Run]) -> str | None:
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        return f"a run's name needs 1 to {LONGEST_NAME} printable characters"
    if _RESERVED.fullmatch(name) or _recorded_gpu(name):
        return f"the name {quoted(name)} would be taken for the id of a run or a recording"
    if taken := [run for run in others if run.name.casefold() == name.casefold()]:
        return f"run {taken[0].id} is already named {quoted(name)}"
    return None


def _label(db: sqlite3.Connection, run: Run, name: str, runs: Sequence[Run]) -> Run:
    name = " ".join(name.split())
    if complaint := _why_not(name, [other for other in runs if other.id != run.id]):
        raise InputError(complaint)
    db.execute(schema.LABELS)
    db.execute("REPLACE INTO labels VALUES (?, ?, ?)", (run.id, name, run.origin))
    return replace(run, name=name)


def rename(store: Store, wanted: str, name: str) -> Run:
    """It also ends the run: later measurements start another."""

    def write(db: sqlite3.Connection) -> Run:
        if _is_combined(wanted):
            raise InputError(f"{wanted} combines runs; to name it, export it and import the file")
        runs = _stored(db)
        return _label(db, _changeable(runs, wanted)[0], name, runs)

    return store.transact(write, write=True)


def deletable(store: Store, wanted: Sequence[str]) -> list[Run]:
    """The runs that these ids and names stand for, to be confirmed and then deleted."""
    runs = store.transact(_stored)
    return list({run.id: run for each in wanted for run in _changeable(runs, each)}.values())


def delete(store: Store, runs: Sequence[Run]) -> None:
    def write(db: sqlite3.Connection) -> None:
        ids = ",".join(str(int(run.id)) for run in runs)
        for table in schema.TABLES.values():
            db.execute(f"DELETE FROM {table} WHERE run_id IN ({ids})")
        for table in ["labels"] * bool(schema.labels(db)) + ["runs"]:
            db.execute(f"DELETE FROM {table} WHERE id IN ({ids})")

    store.transact(write, write=True)


def import_run(store: Store, contents: Contents, name: str | None = None) -> Run:
    """Without a `name` it keeps its own or its file's, numbered if that is taken."""
    given, file_name = contents.run, PurePath(contents.run.origin).name
    own = given.name if given.name != given.origin else file_name
    own = re.sub(r"(\.(json|csv|md|gz))+$", "", own, flags=re.IGNORECASE)[: LONGEST_NAME - 10]

    def write(db: sqlite3.Connection) -> Run:
        runs = _stored(db)
        about = (_IMPORTED, dumps(given.device), dumps(given.versions))
        run_id = insert_run(db, given.started_at, given.perfcore_version, *about)
        for measurement in contents.measurements:
            insert_result(db, run_id, _IMPORTED, measurement)
        for profile in contents.profiles.values():
            insert_result(db, run_id, _IMPORTED, profile)
        run = replace(given, id=str(run_id), kind="imported", origin=file_name)
        choices = (own.strip(), f"{own} ({run_id})".strip(), f"imported {run_id}")
        free = next((choice for choice in choices if not _why_not(choice, runs)), own)
        return _label(db, run, free if name is None else name, runs)

    return store.transact(write, write=True)
