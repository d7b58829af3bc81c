"""The store on a full disk, damaged, too new, killed and shared."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from helpers import finish, point
from run_helpers import SCOPE, add, file_size_limit, timed

from perfcore.cli.main import main
from perfcore.errors import PerfcoreError
from perfcore.results import database, history, schema
from perfcore.results.salvage import set_aside_files
from perfcore.results.store import Store

PAGE_BYTES = 4096
PRELUDE = """
import os, sys
from pathlib import Path
from run_helpers import SCOPE, add, timed
from perfcore.results.store import Store
path = Path(sys.argv[1])
"""


def child(code, *arguments, under=()):
    command = [*under, sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=Path(__file__).parent, text=True, **pipes)


def sizes(store):
    return sorted(result.params["m"] for result in store.measurements(SCOPE).values())


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.fixture
def path(tmp_path):
    """A store of 200 measurements."""
    with closing(Store(tmp_path / "results.sqlite")) as store:
        add(store, *map(timed, range(200)))
    return store.path


def test_results_that_cannot_be_written_are_shown_and_saved_later(path):
    store = Store(path)
    with file_size_limit(path.stat().st_size), pytest.raises(PerfcoreError, match="size limit"):
        add(store, *map(timed, range(200, 300)))
    assert (sizes(store), sizes(Store(path))) == (list(range(300)), list(range(200)))
    assert store.problem() is None
    assert sizes(Store(path)) == list(range(300))
    assert sum(run.size for run in history.in_store(store) if run.kind == "stored") == 300


def test_a_real_full_disk(tmp_path):
    script = 'mount -t tmpfs -o size=256k none "$0" && exec "$@"'
    under = ["unshare", "-Urm", "sh", "-c", script, str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*under, "true"]).returncode:
        pytest.skip("needs to mount a tmpfs in a namespace of its own")
    code = """
from contextlib import suppress
for m in (1, 2):  # before the store exists, and after
    with suppress(OSError):
        path.with_name("filler").write_bytes(bytes(2**20))
    store = Store(path, lazy=True)
    try:
        add(store, timed(m))
    except Exception as error:
        print(error, len(store.measurements(SCOPE)))
    path.with_name("filler").unlink()
    store.close()
print(len(Store(path).measurements(SCOPE)))
"""
    *failures, kept = child(code, tmp_path / "s.sqlite", under=under).communicate()[0].splitlines()
    assert [("the disk is full" in line, line[-1]) for line in failures] == [(1, "1"), (1, "2")]
    assert kept == "2"


def test_a_job_that_meets_a_full_disk_stops_and_its_point_stays_on_the_page(pretend):
    source = pretend().source
    points = [point("matmul", source.device, ["torch"], m=m) for m in (64, 128)]
    assert source.store.problem() is None
    with file_size_limit(1):
        job = finish(source.measure("viewer", source.rows(points)))
        shown = [bool(row.time_s) for row in source.rows(points)]
    assert "cannot write to the store" in job.error and shown == [True, False]
    assert finish(source.measure("viewer", source.rows(points))).error is None
    assert [run.size for run in history.in_store(source.store)] == [2]


DAMAGE = {
    "text": (lambda path: path.write_text("not a database"), 0),
    "first page": (lambda path: overwrite(path, 0, b"x" * PAGE_BYTES), 200),
    "page": (lambda path: overwrite(path, 15 * PAGE_BYTES, b"\xff" * PAGE_BYTES), 185),
    "cut short": (lambda path: os.truncate(path, 20 * PAGE_BYTES), 90),
    "row": (lambda path: execute(path, "UPDATE measurements SET data = '{' WHERE id = 7"), 199),
    "table": (lambda path: execute(path, "DROP TABLE profiles"), 200),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_store_is_set_aside_whole_and_salvaged(path, kind, capsys):
    damage, least = DAMAGE[kind]
    damage(path)
    before, store = path.read_bytes(), Store(path)
    salvaged = sizes(store)
    (aside,) = set_aside_files(path)
    assert aside.read_bytes() == before
    assert least <= len(salvaged) == store.salvaged.saved
    assert store.salvaged.lost == (None if kind == "text" else 200 - len(salvaged))
    assert str(aside) in capsys.readouterr().err
    add(store, timed(500))
    assert sizes(Store(path)) == [*salvaged, 500]


def test_damage_found_by_a_write_costs_no_point_and_other_processes_follow(path):
    writer, reader = Store(path), Store(path)
    assert len(sizes(reader)) == 200
    for count, m in enumerate((500, 501), 1):
        path.write_bytes(b"x" * path.stat().st_size)
        add(writer, timed(m))
        assert sizes(reader) == [m] and "another process has set it aside" in reader.notice
        assert len(set_aside_files(path)) == count


def test_processes_that_find_damage_together_set_it_aside_once(path):
    DAMAGE["page"][0](path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda m: add(Store(path), timed(m)), range(500, 504)))
    assert len(set_aside_files(path)) == 1
    assert sizes(Store(path))[-4:] == [500, 501, 502, 503]


def test_a_damaged_store_stays_put_while_there_is_no_room_for_its_successor(path):
    DAMAGE["page"][0](path)
    before = path.read_bytes()
    with file_size_limit(PAGE_BYTES), pytest.raises(PerfcoreError, match="left as it is"):
        Store(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    assert len(sizes(Store(path))) >= 185


@pytest.mark.parametrize("seed", range(int(os.environ.get("PERFCORE_FUZZ_EXAMPLES", "10"))))
def test_the_next_run_works_after_any_bytes_are_scrambled(path, seed):
    chance = random.Random(seed)
    for _ in range(chance.choice((1, 5, 30))):
        end = chance.choice((PAGE_BYTES, 8 * PAGE_BYTES, path.stat().st_size))
        overwrite(path, chance.randrange(64, end), chance.randbytes(chance.choice((1, 8, 200))))
    store = Store(path)
    for run in history.in_store(store):
        assert run.description
    store.measurements(SCOPE)
    add(store, timed(500))
    assert timed(500) in Store(path).measurements(SCOPE).values()


def test_a_newer_store_is_left_untouched_and_predictions_still_work(pretend, capsys):
    source = pretend().source
    assert source.store.problem() is None
    execute(path := source.store.path, f"PRAGMA user_version = {schema.VERSION + 1}")
    before = path.read_bytes()
    for words in (["run", "matmul"], ["runs"], ["runs", "name", "1", "x"]):
        assert main(words) == 1
        assert "upgrade perfcore" in capsys.readouterr().err
    assert main(["predict", "matmul"]) == 0
    assert "stored results are not used" in capsys.readouterr().err
    assert main(["compare", "h100-sxm", "h100-sxm", "--experiments", "bmm"]) == 0
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_process_killed_in_a_write_loses_only_that_write(path):
    code = """
store = Store(path)
add(store, timed(200))
store._db.execute("PRAGMA cache_size = 1")  # so that the file itself is half written
writes = iter(range(300))
store._db.set_trace_callback(lambda _: next(writes, None) is None and os.kill(os.getpid(), 9))
add(store, *map(timed, range(1000, 2000)))
"""
    size_bytes = path.stat().st_size
    with child(code, path) as process:
        assert process.wait() == -9
    assert Path(f"{path}-journal").exists() and path.stat().st_size > size_bytes + 4 * PAGE_BYTES
    add(store := Store(path), timed(201))
    assert sizes(store) == list(range(202)) and not set_aside_files(path)


def test_processes_create_and_fill_one_store_at_once(tmp_path):
    code = """
print(flush=True), sys.stdin.read()
store = Store(path)
for m in range(int(sys.argv[2]), 90, 3):
    add(store, timed(m))
    assert timed(m).key in store.measurements(SCOPE)
"""
    path = tmp_path / "new" / "results.sqlite"
    processes = [child(code, path, first) for first in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert sizes(Store(path)) == list(range(90))
    assert [run.size for run in history.in_store(Store(path))] == [30, 30, 30, 90]


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN"])
def test_a_locked_store_is_waited_for_once_and_loses_nothing(path, lock, monkeypatch, capsys):
    monkeypatch.setattr(database, "_BUSY_S", 0.05)
    monkeypatch.setattr(database, "_STILL_BUSY_S", 0)
    store, waits_ms = Store(path), []
    with closing(sqlite3.connect(path)) as other:
        other.execute(lock).execute("SELECT * FROM runs").fetchall()
        for m in (200, 201, 202):
            add(store, timed(m))
            waits_ms += store._db.execute("PRAGMA busy_timeout").fetchone()
            assert m in sizes(store)
        assert isinstance(store.problem(), database.LockedStoreError)
    assert waits_ms == [50, 0, 0] and len(capsys.readouterr().err.splitlines()) == 1
    add(store, timed(203))
    assert sizes(Store(path)) == list(range(204)) and not set_aside_files(path)


def test_a_home_of_an_unknown_user_is_bad_input(monkeypatch, capsys):
    monkeypatch.setenv("PERFCORE_HOME", "~nosuchuser/x")
    assert main(["runs"]) == 2 and len(capsys.readouterr().err.splitlines()) == 1
