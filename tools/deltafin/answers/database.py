"""One private SQLite file with a version, which the threads of a server share, and other servers too."""

import contextlib
import errno
import math
import os
import shutil
import sqlite3
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from deltafin import console, memory
from deltafin.files import make_folder
from deltafin.protocol.errors import NO_RETRY, ApiError

BUSY_S = 10.0  # how long to wait for another process's transaction
_NEARLY_FULL_BYTES = 1 << 20
_SCRUB_WAIT_S, _SCRUB_AGAIN_S = 1.0, 3.0  # while another process uses the file
_IN_MEMORY = "With K3_STATE_GB=0, keeping answers and conversations"
# Section 1.6 of SQLite's "Database File Format": a page's kind, its first free block, its cells, and where they begin.
_HEADER = struct.Struct(">BHHH")
_INTERIOR, _LEAF = (2, 5), (10, 13)


class Database:
    """With no `path` it lives in memory. Every failure is an ApiError that names the cause and the fix.

    Each transaction uses the file that is at `path` then, so a repaired disk or a folder that was moved needs no
    restart. Only a write makes the file: until then, reads find nothing, and a backup can be moved into its place.
    """

    def __init__(self, path: Path | None, migrations: Sequence[Sequence[str]]) -> None:
        self.path = path
        self._migrations = migrations
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._opened: tuple[int, int, bool] | None = None  # the `_stamp` of the connection's file, if it has one
        self._descriptor: int | None = None  # closing it would end SQLite's locks, so it lasts as the connection does
        self._closed = False
        self._scrub_at = math.inf  # the first transaction after this time scrubs the file
        self._held = memory.Reservation(_IN_MEMORY, lasting=True)

    @property
    def is_missing(self) -> bool:
        """Whether the last transaction found no file."""
        return self.path is not None and self._opened is None

    def read(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """The block sees one consistent snapshot."""
        return self._transaction(False, "BEGIN")

    def write(self, durable: bool = True) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """One transaction, which survives a kill, and a power cut if `durable`. A nested block is part of it."""
        return self._transaction(True, f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}", "BEGIN IMMEDIATE")

    def rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with self.read() as db:
            return db.execute(query, parameters).fetchall()

    def column(self, query: str, *parameters: object) -> list[Any]:
        return [value for (value,) in self.rows(query, *parameters)]

    def pairs(self, query: str, *parameters: object) -> dict[Any, Any]:
        return dict(map(tuple, self.rows(query, *parameters)))

    def find(self, table: str, row_id: str) -> sqlite3.Row | None:
        """`row_id` may be any string that a client has sent."""
        found = self.rows(f"SELECT * FROM {table} WHERE id = ?", row_id.encode(errors="replace").decode())
        return found[0] if found else None

    def insert(self, table: str, **values: object) -> None:
        names, places = ", ".join(values), ", ".join("?" * len(values))
        with self.write() as db:
            db.execute(f"INSERT INTO {table} ({names}) VALUES ({places})", [*values.values()])

    def update(self, table: str, row_id: str, **values: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in values)
        with self.write() as db:
            db.execute(f"UPDATE {table} SET {changes} WHERE id = ?", [*values.values(), row_id])

    def erase(self, table: str, row_id: str) -> None:
        with self.write() as db:
            db.execute(f"DELETE FROM {table} WHERE id = ?", (row_id,))
            self.scrub()

    def scrub(self) -> None:
        """Call it in a `write` that deletes text. Afterwards no copy stays in the file or its log, and they shrink."""
        self._scrub_at = 0.0

    def reserve(self, coming_bytes: int) -> memory.Reservation:
        """Room in K3_RAM_GB for a write, if it lives in memory. This may wait, so call it outside any transaction."""
        nbytes = 0 if self.path else _in_memory(self.used_bytes() + coming_bytes) - self._held.nbytes
        try:
            return memory.reserve(max(0, nbytes), _IN_MEMORY, lasting=True)
        except memory.NoMemory as error:
            if error.code == memory.BUSY:
                raise
            message = f"{_IN_MEMORY} takes all the memory that it may; delete some, or raise K3_RAM_GB."
            raise ApiError(507, message, "answers_full", headers=NO_RETRY) from None

    def settle(self, room: memory.Reservation) -> None:
        """After that write: go on holding as much of the room as is in use."""
        with self._lock:
            self._held.nbytes, room.nbytes = self._held.nbytes + room.nbytes, 0
            if self._held.nbytes:
                self._held.resize(min(self._held.nbytes, _in_memory(self.used_bytes())))

    def used_bytes(self) -> int:
        with self.read() as db:
            pages, free, size = (_pragma(db, name) for name in ("page_count", "freelist_count", "page_size"))
        return (pages - free) * size

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._disconnect()
            self._held.release()

    @contextlib.contextmanager
    def _transaction(self, writes: bool, *opening: str) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:
                raise ApiError(503, "The server is stopping; try again once it is back.", "shutting_down")
            if self._connection is not None and self._connection.in_transaction:
                yield self._connection
                return
            try:
                db = self._connect(writes)
            except (OSError, sqlite3.DatabaseError) as error:
                raise self._explained(error) from None
            try:
                for statement in opening:
                    db.execute(statement)
                with db:
                    yield db
            except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
                raise
            except sqlite3.DatabaseError as error:
                with contextlib.suppress(sqlite3.DatabaseError):
                    db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # so that the log's space can be used again
                raise self._explained(error) from None
            if writes and self.path and (self._opened is None or self._stamp() != self._opened):
                raise ApiError(503, f"{self.path} was moved or deleted just now; try again.", "storage_busy")
            if time.monotonic() >= self._scrub_at:
                self._scrub_at = math.inf if self._scrub(db) else time.monotonic() + _SCRUB_AGAIN_S
                self.settle(memory.Reservation(_IN_MEMORY))

    def _stamp(self) -> tuple[int, int, bool] | None:
        """Which file is at the path, and whether its log is beside it."""
        with contextlib.suppress(FileNotFoundError):
            if self.path is not None:
                return (status := self.path.stat()).st_dev, status.st_ino, os.path.exists(f"{self.path}-wal")
        return None

    def _connect(self, writes: bool) -> sqlite3.Connection:
        """To the file that is at the path now. With none there, a read gets an empty database that refuses writes."""
        stamp = self._stamp()
        if self._connection is not None and self.path and (stamp != self._opened or (writes and stamp is None)):
            if self._opened:
                console.warn(f"{self.path} was moved, deleted or replaced; going on with what is there now.")
                with contextlib.suppress(sqlite3.DatabaseError):  # so that the old file is whole without its log
                    self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._disconnect()
        if self._connection is None:
            path = self.path if writes or stamp else None
            self._connection = self._open(path)
            if path is not None:
                self._opened, self._scrub_at = self._stamp(), 0.0  # a kill may have come before the last scrub
            elif self.path is not None:
                self._connection.execute("PRAGMA query_only = ON")
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._connection = self._descriptor = self._opened = None

    def _scrub(self, db: sqlite3.Connection) -> bool:
        """Returns False if it must be tried again."""
        db.execute(f"PRAGMA busy_timeout = {_SCRUB_WAIT_S * 1000:.0f}")
        try:
            with contextlib.suppress(sqlite3.DatabaseError):
                db.executescript("PRAGMA incremental_vacuum")  # `execute` would stop after one page
            if self.path is None or self._opened is None:
                return True
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute("BEGIN IMMEDIATE")
            with db:
                if self._descriptor is None:
                    self._descriptor = os.open(self.path, os.O_RDWR)
                if self._stamp() != self._opened or (self._opened[2] and os.path.getsize(f"{self.path}-wal")):
                    return False
                roots = [root for (root,) in db.execute("SELECT rootpage FROM sqlite_master")]
                _clear_gaps(self._descriptor, roots, _pragma(db, "page_size"))
            db.execute("PRAGMA shrink_memory")  # or a cached page would bring its gap back
            return True
        except (OSError, sqlite3.DatabaseError):
            return False
        finally:
            db.execute(f"PRAGMA busy_timeout = {BUSY_S * 1000:.0f}")

    def _open(self, path: Path | None) -> sqlite3.Connection:
        if path is not None:
            make_folder(path.parent, private=True)
            with contextlib.suppress(FileExistsError):  # SQLite gives its other files the mode of this one
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        db = sqlite3.connect(path or ":memory:", BUSY_S, isolation_level=None, check_same_thread=False)
        try:
            db.row_factory = sqlite3.Row
            db.text_factory = lambda data: data.decode(errors="replace")  # damage in one row must not fail a query
            for setting in ("foreign_keys = ON", "secure_delete = ON", "fullfsync = ON", "temp_store = MEMORY"):
                db.execute(f"PRAGMA {setting}")
            if self._version(db) < len(self._migrations):
                self._migrate(db)
        except BaseException:
            db.close()
            raise
        return db

    def _version(self, db: sqlite3.Connection) -> int:
        version = _pragma(db, "user_version")
        if version > len(self._migrations):
            problem = f"{self.path} has version {version}, so a newer Deltafin wrote it"
            raise storage_error(f"{problem}; upgrade Deltafin to use it.")
        return version

    def _migrate(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        _use_a_log(db)
        db.execute("BEGIN IMMEDIATE")
        with db:
            for statements in self._migrations[self._version(db) :]:  # another server may just have done it
                for statement in statements:
                    db.execute(statement)
            db.execute(f"PRAGMA user_version = {len(self._migrations)}")

    def _explained(self, error: OSError | sqlite3.DatabaseError) -> ApiError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        cause = getattr(error, "strerror", None) or error
        if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or self._is_full():
            message = f"The disk that holds {self.path} is full; free some space there, and try again."
            return ApiError(507, message, "disk_full", headers=NO_RETRY)
        if code == sqlite3.SQLITE_BUSY:
            message = f"Another program holds a lock on {self.path}; close it, and try again."
            return ApiError(503, message, "storage_busy")
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            fix = "restore it from a backup, or move its folder away to start an empty one"
            return storage_error(f"{self.path} is damaged ({cause}); {fix}.")
        fix = "see that its disk has room and can be written to, or set K3_STATE_GB=0 to keep answers in memory"
        return storage_error(f"Cannot use {self.path} ({cause}); {fix}.")

    def _is_full(self) -> bool:
        """SQLite reports some writes to a full disk as plain I/O errors."""
        try:
            return self.path is not None and shutil.disk_usage(self.path.parent).free < _NEARLY_FULL_BYTES
        except OSError:
            return False


def storage_error(message: str) -> ApiError:
    return ApiError(500, message, "storage_error", headers=NO_RETRY)


def _in_memory(stored_bytes: int) -> int:
    """With what SQLite and the allocator add to each page."""
    return stored_bytes * 5 // 4


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _use_a_log(db: sqlite3.Connection) -> None:
    """With a write-ahead log a token costs no flush. SQLite does not wait for the lock that this change needs."""
    deadline = time.monotonic() + BUSY_S
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _clear_gaps(descriptor: int, roots: Iterable[int], page_bytes: int) -> None:
    """Clear what SQLite's `secure_delete` leaves of deleted rows, in the b-trees with these root pages.

    A row that moves to another page leaves a copy in the gap between its old page's cell pointers and cells, and that
    copy outlives the row. VACUUM would clear it, but writes the whole file again, pictures and all, and needs room for
    it. SQLite never reads the gaps. Nobody may write meanwhile, and the write-ahead log must be empty.
    """
    waiting, seen, changed = list(roots), {0, 1}, False  # page 1 has only the schema
    while waiting:
        if (number := waiting.pop()) in seen:
            continue
        seen.add(number)
        page = os.pread(descriptor, page_bytes, offset := (number - 1) * page_bytes)
        with contextlib.suppress(struct.error):  # a damaged page is left as it is
            kind, _, count, end = _HEADER.unpack_from(page)
            header_bytes = 12 if kind in _INTERIOR else 8
            cells, start = struct.unpack_from(f">{count}H", page, header_bytes), header_bytes + 2 * count
            if kind not in _INTERIOR + _LEAF or not start <= end <= min(cells, default=page_bytes):
                continue
            if kind in _INTERIOR:
                waiting += [struct.unpack_from(">I", page, at)[0] for at in (8, *cells)]
            if page[start:end].strip(b"\0"):
                os.pwrite(descriptor, bytes(end - start), offset + start)
                changed = True
    if changed:
        os.fsync(descriptor)
