"""The store's file: one transaction at a time, and what happens when the file is not as it was."""

import fcntl
import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from perfcore.errors import PerfcoreError, warn
from perfcore.results import salvage, schema

_BUSY_S = 10
_STILL_BUSY_S = 0.02  # once that wait has run out, and until the lock is gone
_CHECKED_BYTES = 100_000_000  # a larger file's damage is found when its rows are read
_NEARLY_FULL_BYTES = 65_536
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_TOOBIG)
_DAMAGE_WORDS = ("no such table", "no such column", "unsupported file format", "table ")
_FAULTS = (sqlite3.Error, OSError, schema.DamagedError, UnicodeDecodeError)
_T = TypeVar("_T")


class StoreError(PerfcoreError):
    """The store cannot be used just now."""


class LockedStoreError(StoreError):
    """Another program holds the store's lock."""


class NewerStoreError(StoreError):
    """A later version has changed the store's schema."""


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: Exception) -> bool:
    return (
        isinstance(error, schema.DamagedError | UnicodeDecodeError)  # SQLite quoting a bad schema
        or _code(error) in _DAMAGE_CODES
        or (_code(error) == sqlite3.SQLITE_ERROR and str(error).startswith(_DAMAGE_WORDS))
    )


def _inode(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


class Database:
    """Safe to share between threads, and its file between processes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notice: str | None = None  # that a damaged file was set aside
        self.salvaged: salvage.Salvaged | None = None
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._inode: tuple[int, int] | None = None
        self._checked = False
        self._locked_out: set[str] = set()  # of "read" and "write", since the last wait ran out

    def transact(self, work: Callable[[sqlite3.Connection], _T], *, write: bool = False) -> _T:
        """All of `work` or none. If it meets damage, it runs again on the salvaged store."""
        with self._lock:
            try:
                try:
                    return self._attempt(work, write)
                except _FAULTS as error:
                    if not _is_damage(error):
                        raise
                    self._set_aside(error)
                return self._attempt(work, write)
            except _FAULTS as error:
                verb = "write to" if write else "read" if self._checked else "open"
                message = f"cannot {verb} the store {self.path}: {self._cause(error)}"
                if _code(error) == sqlite3.SQLITE_BUSY:
                    self._locked_out = {"read", "write"}
                    raise LockedStoreError(message) from error
                raise StoreError(message) from error

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db, self._checked = None, False
        self._forget()

    def _forget(self) -> None:
        """Drop what was known of the file."""

    def _cause(self, error: Exception) -> str:
        full = _code(error) == sqlite3.SQLITE_FULL
        with suppress(OSError):
            full = full or shutil.disk_usage(self.path.parent).free < _NEARLY_FULL_BYTES
        if _code(error) == sqlite3.SQLITE_BUSY:
            return f"another program has kept it locked for over {_BUSY_S} s"
        if full:
            return "the disk is full; free some space, or set PERFCORE_HOME to another folder"
        if _code(error) == sqlite3.SQLITE_IOERR:
            return f"{error}, as when a quota or a file size limit is reached"
        return f"{getattr(error, 'strerror', None) or error}; PERFCORE_HOME moves it"

    @contextmanager
    def _folder_lock(self, mode: int) -> Iterator[None]:
        """Shared by transactions, so that the file is never replaced under one."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, mode)
            yield
        finally:
            os.close(descriptor)

    def _connection(self) -> sqlite3.Connection:
        if self._db and _inode(self.path) != self._inode:
            self._note_replacement()
        if self._db is None:
            self._db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            self._db.text_factory = schema.text
            self._inode = _inode(self.path)
        return self._db

    def _attempt(self, work: Callable[[sqlite3.Connection], _T], write: bool) -> _T:
        access = "write" if write else "read"
        with self._folder_lock(fcntl.LOCK_SH), self._connection() as db:
            wait_s = _STILL_BUSY_S if access in self._locked_out else _BUSY_S
            db.execute(f"PRAGMA busy_timeout = {round(1000 * wait_s)}")
            empty = self._version(db) == 0
            db.execute("BEGIN IMMEDIATE" if write or empty else "BEGIN")
            if self._version(db) == 0:
                self._forget()
                schema.create(db)
            if not self._checked and self.path.stat().st_size <= _CHECKED_BYTES:
                if db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                    raise schema.DamagedError("it fails SQLite's check")
                db.execute("SELECT versions FROM runs, measurements, profiles LIMIT 0")
            self._checked = True
            result = work(db)
        self._locked_out -= {"read", access}  # another's long read keeps out only writers
        return result

    def _version(self, db: sqlite3.Connection) -> int:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > schema.VERSION:
            raise NewerStoreError(
                f"the store {self.path} is from a newer version, and is left untouched: it has "
                f"schema {version} and this version reads up to {schema.VERSION}; upgrade "
                "perfcore or set PERFCORE_HOME to another folder"
            )
        return int(version)

    def _tell(self, notice: str) -> None:
        self.notice = notice
        warn(notice)

    def _note_replacement(self) -> None:
        self._disconnect()
        for aside in salvage.set_aside_files(self.path):
            if _inode(aside) == self._inode:
                self._tell(
                    f"the store was damaged, and another process has set it aside as {aside}; "
                    "the new store has what could still be read"
                )

    def _set_aside(self, error: Exception) -> None:
        with self._folder_lock(fcntl.LOCK_EX):
            if _inode(self.path) != self._inode:
                self._note_replacement()
                return
            self._disconnect()
            try:
                aside, self.salvaged = salvage.replace_damaged(self.path)
            except _FAULTS as failure:
                raise StoreError(
                    f"the store {self.path} is damaged, and is left as it is until it can be "
                    f"replaced: {self._cause(failure)}"
                ) from failure
        cause = str(error) if str(error).isprintable() else "its tables cannot be read"
        self._tell(
            f"the store was damaged ({cause}) and is set aside as {aside}; a new one has started, "
            f"with {self.salvaged}"
        )
