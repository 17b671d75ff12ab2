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
from deltafin.install.drives import EXPERTS_FOLDER, Drives
from deltafin.install.manifest import GgufTensor, Manifest, TwoBitLayer, read_record, rerun_setup
from deltafin.settings import GB, Settings, command_line

KEPT, CACHED, SET_ASIDE = "bin", "cached", "damaged"
_NAME = re.compile(rf"([0-9]{{1,5}})\.([0-9a-f]{{8}})\.({KEPT}|{CACHED}|{SET_ASIDE})")
_LISTING_LIFE_S = 1.0  # after this, a miss lists the folder again, since another process may have added to it
LOW_DISK_BYTES = 5 * GB
_SCAN_LIFE_S = 30.0  # how long a scan is trusted, since another process may be filling the same cache


class ExpertFile(NamedTuple):
    folder: Path
    layer: int
    expert: int
    nbytes: int  # that it should have
    crc32c: int
    kind: str  # KEPT, CACHED (which may be evicted) or SET_ASIDE

    @property
    def path(self) -> Path:
        return self.folder / f"{self.expert:03d}.{self.crc32c:08x}.{self.kind}"

    @property
    def span(self) -> Span:
        return Span(self.path, 0, self.nbytes, self.crc32c)

    @property
    def has_wrong_size(self) -> bool:
        with contextlib.suppress(FileNotFoundError):  # a generation may have evicted it
            return self.path.stat().st_size != self.nbytes
        return False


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
        self.config = config
        self.drives = drives
        self.two_bit = two_bit
        self.released = layout.released_expert_format(config)
        self._settings = settings
        self._tag, self._adopted = manifest.tag, manifest.folder  # the tag keeps other checkpoints' files apart
        self._formats = {layer: each.format(config) for layer, each in two_bit.items()}
        self._tags = {layer: ".in-place" if each.folder else f".{each.tag}" for layer, each in two_bit.items()}
        self._gguf_sums: dict[Path, dict[str, Any]] = {}
        self._listings: dict[int, tuple[float, dict[int, ExpertFile]]] = {}  # each with the time when it was made

    def format(self, layer: int) -> ExpertFormat:
        return self._formats.get(layer, self.released)

    def is_in_place(self, layer: int) -> bool:
        """Whether the layer is read from files of the user's. Then it has none here."""
        return (self.two_bit[layer].folder if layer in self.two_bit else self._adopted) is not None

    def bytes_of(self, counts: Mapping[int, int]) -> int:
        """The size of so many experts of each layer."""
        return sum(count * self.format(layer).nbytes for layer, count in counts.items())

    def stem(self, layer: int) -> str:
        """The start of the name of the layer's folder, whichever experts it holds."""
        return f"layer-{layer:02d}.{self._tag}"

    def folder_name(self, layer: int) -> str:
        return f"{self.stem(layer)}{self._tags.get(layer, '')}.noindex"  # Spotlight skips a folder named *.noindex

    def folders(self, layer: int) -> list[Path]:
        return [parent / self.folder_name(layer) for parent in self.drives.expert_folders()]

    def home(self, layer: int, expert: int) -> Path:
        folders = self.drives.expert_dirs
        return folders[expert % len(folders)] / EXPERTS_FOLDER / self.folder_name(layer)

    def files(self, layer: int) -> list[ExpertFile]:
        """All that is on disk now, damaged files and second copies included."""
        nbytes = self.format(layer).nbytes
        return [
            ExpertFile(folder, layer, int(name[1]), nbytes, int(name[2], 16), name[3])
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

    def held(self, layer: int) -> frozenset[int]:
        return frozenset(range(self.config.experts_in(layer)) if self.is_in_place(layer) else self.listing(layer))

    def find(self, layer: int, expert: int) -> ExpertFile | None:
        """The expert's file, from a remembered listing. That is quick, but the file may have gone since."""
        listed_at, usable = self._listings.get(layer, (-math.inf, {}))
        if expert not in usable and time.monotonic() - listed_at > _LISTING_LIFE_S:
            usable = self.listing(layer)
        return usable.get(expert)

    def locate(self, layer: int, expert: int) -> Span | None:
        """In a file of its own, or in the user's GGUF files."""
        if (two_bit := self.two_bit.get(layer)) and two_bit.folder:
            pairs = zip(two_bit.spans(self.config, expert), map(self._checksums, two_bit.tensors), strict=True)
            return Span.joining([replace(span, crc32c=checksums[expert]) for span, checksums in pairs])
        file = self.find(layer, expert)
        return file.span if file else None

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
        return ExpertFile(home, layer, expert, self.format(layer).nbytes, crc32c, kind)

    def write(
        self, batch: WriteBatch, file: ExpertFile, data: memoryview, on_done: Callable[[bool], None] = ignore
    ) -> None:
        """`file` is from `new_file`. It appears when the batch is committed, and `on_done` is told whether it did."""

        def done(is_stored: bool) -> None:
            if is_stored:
                self._listed(file.layer)[file.expert] = file
            on_done(is_stored)

        with batch.write(file.path, done) as output:
            host.write_uncached(output.fileno(), data)

    def relabel(self, file: ExpertFile, kind: str) -> None:
        """Rename the file to another kind. If another process has just evicted it, it stays missing."""
        self._forget(file)
        with contextlib.suppress(FileNotFoundError):
            file.path.replace((renamed := file._replace(kind=kind)).path)
            if kind != SET_ASIDE:
                self._listed(file.layer)[file.expert] = renamed

    def delete(self, file: ExpertFile) -> None:
        self._forget(file)
        file.path.unlink(missing_ok=True)

    def tidy(self, layer: int) -> None:
        """Drop leftovers and second copies, and set aside files of the wrong size."""
        for folder in self.folders(layer):
            filesystem.remove_leftovers(folder)
        for file in self.files(layer):
            if file.kind != SET_ASIDE and file.has_wrong_size:
                self.relabel(file, SET_ASIDE)
        self.drop_spares(layer)

    def drop_spares(self, layer: int) -> None:
        """Delete the other files of each expert that has a usable one."""
        usable = self.listing(layer)
        for file in self.files(layer):
            best = usable.get(file.expert, file)
            if file.kind != best.kind or (file != best and not _is_same_file(file.path, best.path)):
                self.delete(file)

    def _checksums(self, tensor: GgufTensor) -> list[int]:
        path = gguf_sums_path(self._settings, tensor.file, tensor.sample)
        if path not in self._gguf_sums:
            self._gguf_sums[path] = read_record(path, rerun_setup())
        if self._gguf_sums[path]["sha256"] != tensor.sha256:
            raise DeltafinError(f"{path} is for another file than the one in use; {rerun_setup()}.")
        return self._gguf_sums[path]["sums"][str(tensor.offset)]

    def _listed(self, layer: int) -> dict[int, ExpertFile]:
        return self._listings[layer][1] if layer in self._listings else {}

    def _forget(self, file: ExpertFile) -> None:
        if (listed := self._listed(file.layer)).get(file.expert) == file:
            listed.pop(file.expert, None)


class ExpertCache:
    """Keeps the experts that a generation fetched, within K3_CACHE_GB and the space on the drive.

    A file's modification time is its last use, so the order of eviction outlives the process and is shared between
    several. Every method may be called from any thread, and none fails for want of room.
    """

    def __init__(self, store: ExpertStore, cache_gb: float | None) -> None:
        self._store = store
        self._capacity = math.inf if cache_gb is None else int(cache_gb * GB)  # in bytes
        self._lock = threading.Lock()
        self._by_age: OrderedDict[ExpertFile, None] = OrderedDict()
        self._held = 0  # the bytes of those
        self._scanned_at = -math.inf
        self._batch = WriteBatch()
        self._writing = 0  # the bytes of the experts that have room reserved, and no file under its final name yet
        self._tidied: set[Path] = set()
        self._has_warned = False

    def touch(self, file: ExpertFile) -> None:
        with contextlib.suppress(OSError):
            os.utime(file.path, ns=(time.time_ns(),) * 2)
        with self._lock, contextlib.suppress(KeyError):
            self._by_age.move_to_end(file)

    def add(self, layer: int, expert: int, data: memoryview, crc32c: int) -> None:
        """Its file appears at the next `commit`, if not before."""
        if self._capacity < len(data):
            return
        with self._tolerating_failure():
            file = self._store.new_file(layer, expert, crc32c, CACHED)
            if file.folder not in self._tidied:
                self._tidied.add(file.folder)
                filesystem.remove_leftovers(file.folder, filesystem.ABANDONED_S)
            if self._reserve(file):
                self._store.write(self._batch, file, data, partial(self._written, file))

    def commit(self) -> None:
        with self._tolerating_failure():
            self._batch.commit()

    def trim(self) -> None:
        """Evict down to the cap, which may be lower than in the run that filled the cache."""
        if self._capacity < math.inf:
            with self._lock, contextlib.suppress(OSError):
                self._scan(unless_within_s=0)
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

    def _reserve(self, file: ExpertFile) -> bool:
        drive = file.folder.parent

        def is_low() -> bool:
            return filesystem.free_bytes(file.folder) < LOW_DISK_BYTES + file.nbytes

        with self._lock:
            if self._capacity < math.inf:
                self._scan()
                self._evict_down_to(self._capacity - self._writing - file.nbytes)
                if self._held + self._writing + file.nbytes > self._capacity:
                    return False
            # Evict at most two for each new expert. Where snapshots hold on to deleted files, evicting frees
            # nothing, and going on until there is room would empty the cache.
            for _ in range(2):
                if is_low():
                    self._scan()
                    if oldest := next((each for each in self._by_age if each.folder.parent == drive), None):
                        self._evict(oldest)
            if is_low():
                self._warn_once(f"the drive of {drive} has under {LOW_DISK_BYTES // GB} GB free")
                return False
            self._writing += file.nbytes
            return True

    def _written(self, file: ExpertFile, is_stored: bool) -> None:
        with self._lock:
            self._writing -= file.nbytes
            if is_stored and file not in self._by_age:
                self._by_age[file] = None
                self._held += file.nbytes

    def _evict_down_to(self, nbytes: float) -> None:
        while self._by_age and self._held > nbytes:
            self._evict(next(iter(self._by_age)))

    def _evict(self, file: ExpertFile) -> None:
        del self._by_age[file]
        self._held -= file.nbytes
        self._store.delete(file)

    def _scan(self, unless_within_s: float = _SCAN_LIFE_S) -> None:
        if time.monotonic() - self._scanned_at < unless_within_s:
            return
        used_at = {}
        for layer in self._store.config.moe_layers:
            for file in self._store.files(layer):
                with contextlib.suppress(FileNotFoundError):
                    if file.kind == CACHED:
                        used_at[file] = file.path.stat().st_mtime_ns
        self._by_age = OrderedDict.fromkeys(sorted(used_at, key=used_at.__getitem__))
        self._held = sum(file.nbytes for file in used_at)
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
