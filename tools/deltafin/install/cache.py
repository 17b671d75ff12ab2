"""Keeping the experts that a generation fetched, within K3_CACHE_GB and the space on the drive.

A file's modification time is its last use, so the order of eviction outlives the process and is shared between several.
"""

import contextlib
import functools
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

from deltafin.console import warn
from deltafin.files import WriteBatch
from deltafin.install import filesystem
from deltafin.install.experts import CACHED, ExpertFile
from deltafin.install.store import Install
from deltafin.settings import GB

LOW_DISK_BYTES = 5 * GB
_SCAN_LIFE_S = 30.0  # how long a scan is trusted, since another process may be filling the same cache


class ExpertCache:
    """Every method may be called from any thread. None fails for want of room."""

    def __init__(self, install: Install) -> None:
        self._install = install
        self._store = install.experts
        cache_gb = install.settings.cache_gb
        self._capacity = math.inf if cache_gb is None else int(cache_gb * GB) // self._store.expert_bytes
        self._lock = threading.Lock()
        self._by_age: OrderedDict[tuple[int, ExpertFile], None] = OrderedDict()
        self._scanned_at = -math.inf
        self._batch = WriteBatch()
        self._fetching = 0
        self._writing = 0  # experts that have room reserved, and no file under its final name yet
        self._tidied: set[Path] = set()
        self._has_warned = False

    def touch(self, layer: int, file: ExpertFile) -> None:
        with contextlib.suppress(OSError):
            os.utime(file.path, ns=(time.time_ns(),) * 2)
        with self._lock, contextlib.suppress(KeyError):
            self._by_age.move_to_end((layer, file))

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Put this around a fetch and its `add`. Fetches that overlap, as a layer's do, are committed together."""
        with self._lock:
            self._fetching += 1
        try:
            yield
        finally:
            with self._lock:
                self._fetching -= 1
                is_last = not self._fetching
            if is_last:
                with self._tolerating_failure():
                    self._batch.commit()

    def add(self, layer: int, expert: int, data: memoryview) -> None:
        if not self._capacity:
            return
        with self._tolerating_failure():
            file = self._store.new_file(layer, expert, self._install.crc32c(data), CACHED)
            if file.folder not in self._tidied:
                self._tidied.add(file.folder)
                filesystem.remove_leftovers(file.folder, filesystem.ABANDONED_S)
            if self._reserve(file.folder):
                self._store.write(self._batch, layer, file, data, functools.partial(self._written, layer, file))

    def trim(self) -> None:
        """Evict down to the cap, which may be lower than in the run that filled the cache."""
        if self._capacity < math.inf:
            with self._lock, contextlib.suppress(OSError):
                self._scan()
                self._evict_down_to(self._capacity)

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # a setup that runs beside this process has just removed the unfinished file
        except OSError as error:
            folders = ", ".join(map(str, self._install.drives.expert_dirs))
            self._warn_once(f"cannot cache experts in {folders} ({error.strerror})")

    def _written(self, layer: int, file: ExpertFile, is_stored: bool) -> None:
        with self._lock:
            self._writing -= 1
            if is_stored:
                self._by_age[layer, file] = None

    def _reserve(self, home: Path) -> bool:
        with self._lock:
            if self._capacity < math.inf:
                self._scan_if_stale()
                self._evict_down_to(self._capacity - self._writing - 1)
                if len(self._by_age) + self._writing >= self._capacity:
                    return False
            # Evict at most two for each new expert. Where snapshots hold on to deleted files, evicting frees
            # nothing, and going on until there is room would empty the cache.
            for _ in range(2):
                if self._is_low(home):
                    self._scan_if_stale()
                    self._evict_from(home.parent)
            if self._is_low(home):
                self._warn_once(f"the drive of {home.parent} has under {LOW_DISK_BYTES // GB} GB free")
                return False
            self._writing += 1
            return True

    def _is_low(self, home: Path) -> bool:
        return filesystem.free_bytes(home) < LOW_DISK_BYTES + self._store.expert_bytes

    def _evict_down_to(self, count: float) -> None:
        while self._by_age and len(self._by_age) > count:
            self._store.delete(*self._by_age.popitem(last=False)[0])

    def _evict_from(self, experts_folder: Path) -> None:
        if oldest := next((key for key in self._by_age if key[1].folder.parent == experts_folder), None):
            del self._by_age[oldest]
            self._store.delete(*oldest)

    def _scan_if_stale(self) -> None:
        if time.monotonic() - self._scanned_at > _SCAN_LIFE_S:
            self._scan()

    def _scan(self) -> None:
        used_at = {}
        for layer in self._install.config.moe_layers:
            for file in self._store.files(layer):
                with contextlib.suppress(FileNotFoundError):
                    if file.kind == CACHED:
                        used_at[layer, file] = file.path.stat().st_mtime_ns
        self._by_age = OrderedDict.fromkeys(sorted(used_at, key=used_at.__getitem__))
        self._scanned_at = time.monotonic()

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{cause}, so experts that find no room are used once and fetched again when needed.")
