"""`k3-state/`: a private folder with a size cap, written by a thread of its own so that no token waits for it."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

from deltafin.console import size, warn
from deltafin.files import atomic_write

SUFFIXES = (".state", ".reply")
ABANDONED_S = 3600  # a temporary file this old was left by a crash


class StateFolder:
    """With a cap of zero it reads and writes nothing. A failed write costs a warning, never the run."""

    def __init__(self, path: Path, cap_bytes: int) -> None:
        self.path = path
        self.enabled = cap_bytes > 0
        self._cap_bytes = cap_bytes
        self._writer = ThreadPoolExecutor(1, "deltafin-save")
        self._warned: set[str] = set()
        self._deletions: dict[str, Future[None]] = {}

    def names(self) -> list[str]:
        """Without those that are waiting to be deleted."""
        self._deletions = {name: deletion for name, deletion in self._deletions.items() if not deletion.done()}
        try:
            listed = os.listdir(self.path) if self.enabled else []
        except OSError:
            return []
        return [name for name in listed if not name.startswith(".") and name not in self._deletions]

    def write(
        self, name: str, nbytes: int, fill: Callable[[IO[bytes]], object], replaces: Collection[str] = ()
    ) -> Future[None]:
        """`replaces` names files that are deleted once this one is whole."""
        return self._later(lambda: self._write(name, nbytes, fill, replaces))

    def append(self, name: str, data: bytes) -> None:
        def work() -> None:
            # Not created here: a file that was evicted or removed must not come back without its start.
            with contextlib.suppress(FileNotFoundError), open(self.path / name, "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(data)

        self._later(work)

    def touch(self, name: str) -> None:
        """Mark a file as just used."""
        self._later(lambda: os.utime(self.path / name) if (self.path / name).exists() else None)

    def delete(self, name: str) -> None:
        self._deletions[name] = self._later(lambda: (self.path / name).unlink(missing_ok=True))

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def close(self) -> None:
        """Returns when everything is written."""
        self._writer.shutdown()

    def _later(self, work: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                if self.enabled:
                    work()
            except OSError as error:
                self.warn_once("write", f"cannot save state in {self.path} ({error.strerror}); going on without.")

        return self._writer.submit(guarded)

    def _write(self, name: str, nbytes: int, fill: Callable[[IO[bytes]], object], replaces: Collection[str]) -> None:
        if nbytes > self._cap_bytes:
            return self.warn_once("cap", f"a state of {size(nbytes)} is larger than K3_STATE_GB, so it is not saved.")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._make_room(nbytes, keep=name, last_to_go=replaces)
        if shutil.disk_usage(self.path).free < nbytes:
            return self.warn_once("full", f"no room for a saved state in {self.path}; going on without.")
        with atomic_write(self.path / name, private=True) as file:
            fill(file)
        for replaced in replaces:
            (self.path / replaced).unlink(missing_ok=True)

    def _make_room(self, nbytes: int, keep: str, last_to_go: Collection[str]) -> None:
        """Evict the least recently used. Unfinished replies are tiny and cost the most to make, so they go last,
        after even the files that would be all that is left of this work if the write failed."""
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                stat = entry.stat()
                if entry.name.startswith(".") and entry.name.endswith(".tmp"):
                    if time.time() - stat.st_mtime > ABANDONED_S:
                        os.unlink(entry.path)
                elif entry.name.endswith(SUFFIXES) and entry.name != keep and entry.is_file():
                    rank = (entry.name.endswith(".reply"), entry.name in last_to_go, stat.st_mtime_ns)
                    files.append((rank, entry.name, stat.st_size))
        excess = nbytes + sum(file_bytes for _, _, file_bytes in files) - self._cap_bytes
        for _, name, file_bytes in sorted(files):
            if excess <= 0:
                break
            (self.path / name).unlink(missing_ok=True)
            excess -= file_bytes
