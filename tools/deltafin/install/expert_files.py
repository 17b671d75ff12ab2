"""The experts on disk: a file for each, holding its matrices as the source has them, in a folder for each layer.

A file's name gives its expert, its CRC32C and whether it may be evicted. So one rename records all there is to know,
one listing finds a layer's experts, and several processes can share the folders with no lock.
"""

import contextlib
import math
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.weights import Span
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.files import WriteBatch, ignore
from deltafin.install import filesystem
from deltafin.install.drives import Drives
from deltafin.install.manifest import GgufTensor, Manifest, TwoBitLayer, read_record
from deltafin.settings import GB, Settings, command_line

KEPT, CACHED, SET_ASIDE = "bin", "cached", "damaged"
_NAME = re.compile(rf"([0-9]{{1,5}})\.([0-9a-f]{{8}})\.({KEPT}|{CACHED}|{SET_ASIDE})")
_LISTING_LIFE_S = 1.0  # after this, a miss lists the folder again, since another process may have added to it
LOW_DISK_BYTES = 5 * GB
_SCAN_LIFE_S = 30.0  # how long a scan is trusted, since another process may be filling the same cache


class ExpertFile(NamedTuple):
    folder: Path
    expert: int
    crc32c: int
    kind: str  # KEPT, CACHED (which may be evicted) or SET_ASIDE

    @property
    def path(self) -> Path:
        return self.folder / f"{self.expert:03d}.{self.crc32c:08x}.{self.kind}"


def gguf_sums_path(settings: Settings, name: str, sample: str | None) -> Path:
    """The sample tells the file from another of that name, whose checksums may still be in use."""
    return settings.meta_dir / "shards" / f"{name}.{(sample or '')[:12]}.sums"


class ExpertStore:
    """The experts if just the layers in `two_bit` have 2-bit ones. Every method may be called from any thread."""

    def __init__(
        self,
        settings: Settings,
        config: ModelConfig,
        manifest: Manifest,
        drives: Drives,
        two_bit: Mapping[int, TwoBitLayer],
    ) -> None:
        self.released = layout.released_expert_format(config)
        self._formats = {layer: each.format(config) for layer, each in two_bit.items()}
        self._tags = {layer: ".in-place" if each.folder else f".{each.tag}" for layer, each in two_bit.items()}
        self._tag, self._adopted = manifest.tag, manifest.folder  # the tag keeps other checkpoints' files apart
        self.config = config
        self.two_bit = two_bit
        self._settings = settings
        self._gguf_sums: dict[Path, dict[str, Any]] = {}
        self.drives = drives
        self._listings: dict[int, tuple[float, dict[int, ExpertFile]]] = {}

    def format(self, layer: int) -> ExpertFormat:
        return self._formats.get(layer, self.released)

    def is_in_place(self, layer: int) -> bool:
        """Whether the layer is read from files of the user's. Then it has none here."""
        return (self.two_bit[layer].folder if layer in self.two_bit else self._adopted) is not None

    def stem(self, layer: int) -> str:
        """The start of the name of the layer's folder, whichever experts it holds."""
        return f"layer-{layer:02d}.{self._tag}"

    def bytes_of(self, counts: Mapping[int, int]) -> int:
        """The size of so many experts of each layer."""
        return sum(count * self.format(layer).nbytes for layer, count in counts.items())

    def folder_name(self, layer: int) -> str:
        return f"{self.stem(layer)}{self._tags.get(layer, '')}.noindex"  # Spotlight skips a folder named *.noindex

    def folders(self, layer: int) -> list[Path]:
        return [parent / self.folder_name(layer) for parent in self.drives.expert_folders()]

    def home(self, layer: int, expert: int) -> Path:
        return self.drives.expert_home(expert) / self.folder_name(layer)

    def files(self, layer: int) -> list[ExpertFile]:
        """All that is on disk now, damaged files and second copies included."""
        return [
            ExpertFile(folder, int(name[1]), int(name[2], 16), name[3])
            for folder in self.folders(layer)
            for name in map(_NAME.fullmatch, filesystem.names_in(folder))
            if name and int(name[1]) < self.config.experts_in(layer)
        ]

    def listing(self, layer: int) -> dict[int, ExpertFile]:
        """The usable file of each expert that has one now."""
        files = self.files(layer)
        usable = {file.expert: file for kind in (CACHED, KEPT) for file in files if file.kind == kind}
        self._listings[layer] = time.monotonic(), dict(usable)
        return usable

    def find(self, layer: int, expert: int) -> ExpertFile | None:
        """The expert's file, from a remembered listing. That is quick, but the file may have gone since."""
        listed_at, usable = self._listings.get(layer, (-math.inf, {}))
        if expert not in usable and time.monotonic() - listed_at > _LISTING_LIFE_S:
            usable = self.listing(layer)
        return usable.get(expert)

    def span(self, layer: int, file: ExpertFile) -> Span:
        return Span(file.path, 0, self.format(layer).nbytes, file.crc32c)

    def locate(self, layer: int, expert: int) -> Span | None:
        """In a file of its own, or in the user's GGUF files."""
        if (two_bit := self.two_bit.get(layer)) and two_bit.folder:
            pairs = zip(two_bit.spans(self.config, expert), map(self._checksums, two_bit.tensors), strict=True)
            return Span.joining([replace(span, crc32c=checksums[expert]) for span, checksums in pairs])
        file = self.find(layer, expert)
        return self.span(layer, file) if file else None

    def check_gguf_files(self) -> None:
        sizes = {each.folder / t.file: t.size for each in self.two_bit.values() if each.folder for t in each.tensors}
        for path, nbytes in sizes.items():
            if not path.is_file() or path.stat().st_size != nbytes:
                raise DeltafinError(
                    f"{path}, with 2-bit experts, {'has changed its size' if path.exists() else 'is not there'}; "
                    "reconnect its drive, download it again, or give its new place to "
                    f"`{command_line('setup')} --two-bit-from`."
                )

    def new_file(self, layer: int, expert: int, crc32c: int, kind: str) -> ExpertFile:
        """Where such a file belongs, with its folder made."""
        self.drives.make_folder(home := self.home(layer, expert))
        return ExpertFile(home, expert, crc32c, kind)

    def write(
        self,
        batch: WriteBatch,
        layer: int,
        file: ExpertFile,
        data: memoryview,
        on_done: Callable[[bool], None] = ignore,
    ) -> None:
        """`file` is from `new_file`. It appears when the batch is committed, and `on_done` is told whether it did."""

        def done(is_stored: bool) -> None:
            if is_stored:
                self._remember(layer, file)
            on_done(is_stored)

        with batch.write(file.path, done) as output:
            host.write_uncached(output.fileno(), data)

    def relabel(self, layer: int, file: ExpertFile, kind: str) -> None:
        """Rename the file to another kind. If another process has just evicted it, it stays missing."""
        self._forget(layer, file)
        with contextlib.suppress(FileNotFoundError):
            file.path.replace(file._replace(kind=kind).path)
            if kind != SET_ASIDE:
                self._remember(layer, file._replace(kind=kind))

    def delete(self, layer: int, file: ExpertFile) -> None:
        self._forget(layer, file)
        file.path.unlink(missing_ok=True)

    def tidy(self, layer: int) -> None:
        """Drop leftovers and second copies, and set aside files of the wrong size."""
        for folder in self.folders(layer):
            filesystem.remove_leftovers(folder)
        for file in self.files(layer):
            with contextlib.suppress(FileNotFoundError):
                if file.kind != SET_ASIDE and file.path.stat().st_size != self.format(layer).nbytes:
                    self.relabel(layer, file, SET_ASIDE)
        self.drop_spares(layer)

    def drop_spares(self, layer: int) -> None:
        usable = self.listing(layer)
        for file in self.files(layer):
            best = usable.get(file.expert, file)
            if file.kind != best.kind or (file != best and not _is_same_file(file.path, best.path)):
                self.delete(layer, file)

    def _checksums(self, tensor: GgufTensor) -> list[int]:
        path = gguf_sums_path(self._settings, tensor.file, tensor.sample)
        if path not in self._gguf_sums:
            self._gguf_sums[path] = read_record(path, f"run `{command_line('setup')}`")
        if self._gguf_sums[path]["sha256"] != tensor.sha256:
            raise DeltafinError(f"{path} is for another file than the one in use; run `{command_line('setup')}`.")
        return self._gguf_sums[path]["sums"][str(tensor.offset)]

    def _remember(self, layer: int, file: ExpertFile) -> None:
        if layer in self._listings:
            self._listings[layer][1][file.expert] = file

    def _forget(self, layer: int, file: ExpertFile) -> None:
        if layer in self._listings and self._listings[layer][1].get(file.expert) == file:
            self._listings[layer][1].pop(file.expert, None)


class ExpertCache:
    """Keeps the experts that a generation fetched, within K3_CACHE_GB and the space on the drive.

    A file's modification time is its last use, so the order of eviction outlives the process and is shared between
    several. Every method may be called from any thread, and none fails for want of room.
    """

    def __init__(self, store: ExpertStore, cache_gb: float | None) -> None:
        self._store = store
        self._capacity = math.inf if cache_gb is None else int(cache_gb * GB)  # in bytes
        self._lock = threading.Lock()
        self._by_age: OrderedDict[tuple[int, ExpertFile], None] = OrderedDict()
        self._held = 0  # the bytes of those
        self._scanned_at = -math.inf
        self._batch = WriteBatch()
        self._fetching = 0
        self._writing = 0  # the bytes of the experts that have room reserved, and no file under its final name yet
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

    def add(self, layer: int, expert: int, data: memoryview, crc32c: int) -> None:
        if self._capacity < len(data):
            return
        with self._tolerating_failure():
            file = self._store.new_file(layer, expert, crc32c, CACHED)
            if file.folder not in self._tidied:
                self._tidied.add(file.folder)
                filesystem.remove_leftovers(file.folder, filesystem.ABANDONED_S)
            if self._reserve(file.folder, self._bytes(layer)):
                self._store.write(self._batch, layer, file, data, partial(self._written, layer, file))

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
            folders = ", ".join(map(str, self._store.drives.expert_dirs))
            self._warn_once(f"cannot cache experts in {folders} ({error.strerror})")

    def _written(self, layer: int, file: ExpertFile, is_stored: bool) -> None:
        with self._lock:
            self._writing -= self._bytes(layer)
            if is_stored and (layer, file) not in self._by_age:
                self._by_age[layer, file] = None
                self._held += self._bytes(layer)

    def _bytes(self, layer: int) -> int:
        return self._store.format(layer).nbytes

    def _reserve(self, home: Path, nbytes: int) -> bool:
        with self._lock:
            if self._capacity < math.inf:
                self._scan_if_stale()
                self._evict_down_to(self._capacity - self._writing - nbytes)
                if self._held + self._writing + nbytes > self._capacity:
                    return False
            # Evict at most two for each new expert. Where snapshots hold on to deleted files, evicting frees
            # nothing, and going on until there is room would empty the cache.
            for _ in range(2):
                if self._is_low(home, nbytes):
                    self._scan_if_stale()
                    self._evict_from(home.parent)
            if self._is_low(home, nbytes):
                self._warn_once(f"the drive of {home.parent} has under {LOW_DISK_BYTES // GB} GB free")
                return False
            self._writing += nbytes
            return True

    def _is_low(self, home: Path, nbytes: int) -> bool:
        return filesystem.free_bytes(home) < LOW_DISK_BYTES + nbytes

    def _evict_down_to(self, nbytes: float) -> None:
        while self._by_age and self._held > nbytes:
            self._evict(*next(iter(self._by_age)))

    def _evict_from(self, experts_folder: Path) -> None:
        if oldest := next((key for key in self._by_age if key[1].folder.parent == experts_folder), None):
            self._evict(*oldest)

    def _evict(self, layer: int, file: ExpertFile) -> None:
        del self._by_age[layer, file]
        self._held -= self._bytes(layer)
        self._store.delete(layer, file)

    def _scan_if_stale(self) -> None:
        if time.monotonic() - self._scanned_at > _SCAN_LIFE_S:
            self._scan()

    def _scan(self) -> None:
        used_at = {}
        for layer in self._store.config.moe_layers:
            for file in self._store.files(layer):
                with contextlib.suppress(FileNotFoundError):
                    if file.kind == CACHED:
                        used_at[layer, file] = file.path.stat().st_mtime_ns
        self._by_age = OrderedDict.fromkeys(sorted(used_at, key=used_at.__getitem__))
        self._held = sum(self._bytes(layer) for layer, _ in used_at)
        self._scanned_at = time.monotonic()

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{cause}, so experts that find no room are used once and fetched again when needed.")


def _is_same_file(one: Path, other: Path) -> bool:
    """Two of the install's folders may be one, through a link. True on an error too, so that nothing is deleted."""
    try:
        return one.samefile(other)
    except OSError:
        return True
