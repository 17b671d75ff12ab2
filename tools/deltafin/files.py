"""Files that are written whole or not at all, and JSON that is read with bounds."""

import contextlib
import json
import os
import re
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from deltafin.errors import DeltafinError
from deltafin.host import sync

MAX_JSON_VALUES = 1 << 22  # a parsed value can take 50 times its text; K3's index has half a million
GIT_MARKER = ".git"
_OUR_FOLDER = re.compile(r"k3-(meta|settings|state|answers|experts|vision|drafter|resident(-\w+)?)")
_EMPTY_REPOSITORY = {  # HEAD comes last, since it shows that the rest is there
    "description": b"Deltafin made this empty repository so that `git clean` spares the folder around it.\n",
    "config": b"[core]\nrepositoryformatversion = 0\nbare = true\n",
    "HEAD": b"ref: refs/heads/main\n",
}


def ignore(*arguments: object) -> None:
    """The callback of a caller that does not need to be told."""


def make_folder(folder: Path, private: bool = False) -> None:
    """Make one of the root's `k3-*` folders, or any other that holds a user's work, so that `git clean` spares it."""
    folder.mkdir(mode=0o700 if private else 0o777, parents=True, exist_ok=True)
    spare_from_git_clean(folder)


def spare_folders_in(root: Path) -> None:
    """Make `git clean` spare the root's `k3-*` folders that exist already, which an earlier release may have made."""
    with contextlib.suppress(OSError):
        for name in filter(_OUR_FOLDER.fullmatch, os.listdir(root)):
            spare_from_git_clean(root / name)


def spare_from_git_clean(folder: Path) -> None:
    """Git never cleans away a folder with a repository of its own, so inside a checkout this gives it an empty one.

    That one is bare, so git and editors do not take the folder's files for its work either.
    """
    marker, above = folder / GIT_MARKER, Path(os.path.realpath(folder)).parents
    with contextlib.suppress(OSError):  # git cannot empty a folder that we cannot write to
        if not (marker / "HEAD").exists() and any((parent / ".git").exists() for parent in above):
            for part in (marker, marker / "objects", marker / "refs"):
                part.mkdir(exist_ok=True)
            for name, text in _EMPTY_REPOSITORY.items():
                with atomic_write(marker / name) as file:
                    file.write(text)


@contextlib.contextmanager
def atomic_write(path: Path, private: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that takes `path`'s name only when the block ends without an error."""
    with _temporary_beside(path, private) as (file, temporary):
        yield file
        file.flush()
        if durable:
            sync(file.fileno())
        file.close()
        os.replace(temporary, path)


class _Pending(NamedTuple):
    temporary: str
    path: Path
    on_done: Callable[[bool], object]


class WriteBatch:
    """Many atomic, durable writes that share one flush of the drive's cache. Safe from any thread.

    On a Mac that flush takes about 20 ms, and covers every file on the drive that was given to fsync before it. A
    file takes its name only after the flush, so a power cut can lose a batch but never leaves a named file unfinished.
    Leaving a `with` block commits what is whole, after an error too.
    """

    MOST_FILES = 64
    LONGEST_S = 5.0  # about how much work a killed process loses

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._committing = threading.Lock()
        self._committed_at = time.monotonic()

    def __enter__(self) -> "WriteBatch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.commit()

    @contextlib.contextmanager
    def write(self, path: Path, on_done: Callable[[bool], object] = ignore) -> Iterator[IO[bytes]]:
        """Yield a file that takes `path`'s name at a later commit. `on_done` is told once whether it did."""
        try:
            with _temporary_beside(path) as (file, temporary):
                yield file
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            on_done(False)
            raise
        self._pending.append(_Pending(temporary, path, on_done))
        if len(self._pending) >= self.MOST_FILES or time.monotonic() - self._committed_at > self.LONGEST_S:
            self.commit()

    def commit(self) -> None:
        """Return once every file written so far has its name."""
        with self._committing:
            self._committed_at = time.monotonic()
            batch = deque(self._pending.popleft() for _ in range(len(self._pending)))
            try:
                one_per_drive = {os.stat(each.temporary).st_dev: each.temporary for each in batch}
                for temporary in one_per_drive.values():
                    with open(temporary, "r+b") as file:
                        sync(file.fileno())
                while batch:
                    os.replace(batch[0].temporary, batch[0].path)
                    batch.popleft().on_done(True)
            finally:
                for unnamed in batch:
                    with contextlib.suppress(OSError):
                        os.unlink(unnamed.temporary)
                    unnamed.on_done(False)


@contextlib.contextmanager
def _temporary_beside(path: Path, private: bool = False) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a new hidden file and its name. It is deleted if the block ends with an error."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            if not private:
                with contextlib.suppress(OSError):  # exFAT has no modes
                    os.fchmod(descriptor, 0o644)
            yield file, temporary
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def parse_json_object(data: bytes, what: object, fix: str) -> dict[str, Any]:
    """`data` as a JSON object in any Unicode encoding, or an error that names `what` and gives `fix`."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise DeltafinError(f"{what} is damaged (it has over {MAX_JSON_VALUES:,} values); {fix}.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise DeltafinError(f"{what} is damaged (it is not a JSON object); {fix}.")
    return value


def read_json_object(path: Path, fix: str, max_bytes: int = 16 << 20) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size if size <= max_bytes else 0)
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); {fix}.") from None
    if size > max_bytes:
        raise DeltafinError(f"{path} is damaged (it is over {max_bytes >> 20} MiB); {fix}.")
    return parse_json_object(data, path, fix)


def keep_newest_lines(path: Path, most_bytes: int) -> None:
    """If a private log has outgrown `most_bytes`, cut it to the whole lines that fit in half of that."""
    if path.is_file() and path.stat().st_size > most_bytes:
        with open(path, "rb") as old, atomic_write(path, private=True, durable=False) as new:
            old.seek(-(most_bytes // 2), os.SEEK_END)
            old.readline()
            new.writelines(old)
