"""The experts on disk: a file for each, holding its raw span of the shard, in a folder for each layer.

A file's name gives its expert, its CRC32C and whether it may be evicted. So one rename records all there is to know,
one listing finds a layer's experts, and several processes can share the folders with no lock.
"""

import contextlib
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import Span
from deltafin.files import WriteBatch
from deltafin.install import filesystem
from deltafin.install.drives import Drives

KEPT, CACHED, DAMAGED = "bin", "cached", "damaged"
_NAME = re.compile(rf"([0-9]{{1,5}})\.([0-9a-f]{{8}})\.({KEPT}|{CACHED}|{DAMAGED})")
_LISTING_LIFE_S = 1.0  # after this, a miss lists the folder again, since another process may have added to it


class ExpertFile(NamedTuple):
    folder: Path
    expert: int
    crc32c: int
    kind: str

    @property
    def path(self) -> Path:
        return self.folder / f"{self.expert:03d}.{self.crc32c:08x}.{self.kind}"


class ExpertStore:
    """`tag` keeps other checkpoints' files apart. Every method may be called from any thread."""

    def __init__(self, config: ModelConfig, tag: str, drives: Drives) -> None:
        self.expert_bytes = layout.expert_bytes(config)
        self._config = config
        self._tag = tag
        self._drives = drives
        self._listings: dict[int, tuple[float, dict[int, ExpertFile]]] = {}

    def folder_name(self, layer: int) -> str:
        return f"layer-{layer:02d}.{self._tag}.noindex"  # Spotlight skips a folder whose name ends so

    def folders(self, layer: int) -> list[Path]:
        return [parent / self.folder_name(layer) for parent in self._drives.expert_folders()]

    def home(self, layer: int, expert: int) -> Path:
        return self._drives.expert_home(expert) / self.folder_name(layer)

    def files(self, layer: int) -> list[ExpertFile]:
        """All that is on disk now, damaged files and second copies included."""
        return [
            ExpertFile(folder, int(name[1]), int(name[2], 16), name[3])
            for folder in self.folders(layer)
            for name in map(_NAME.fullmatch, filesystem.names_in(folder))
            if name and int(name[1]) < self._config.experts_in(layer)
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

    def span(self, file: ExpertFile) -> Span:
        return Span(file.path, 0, self.expert_bytes, file.crc32c)

    def write(
        self,
        batch: WriteBatch,
        layer: int,
        file: ExpertFile,
        data: memoryview,
        on_done: Callable[[bool], object] = bool,
    ) -> None:
        """`file` is from `new_file`. It appears when the batch is committed, and `on_done` is told whether it did."""

        def done(is_stored: bool) -> None:
            if is_stored:
                self._remember(layer, file)
            on_done(is_stored)

        with batch.write(file.path, done) as output:
            filesystem.write_uncached(output.fileno(), data)

    def new_file(self, layer: int, expert: int, crc32c: int, kind: str) -> ExpertFile:
        """Where such a file belongs, with its folder made."""
        self._drives.check()
        home = self.home(layer, expert)
        home.parent.mkdir(exist_ok=True)  # without parents=True, which could recreate an unplugged drive's path
        home.mkdir(exist_ok=True)
        return ExpertFile(home, expert, crc32c, kind)

    def relabel(self, layer: int, file: ExpertFile, kind: str) -> None:
        """Rename the file to another kind. If another process has just evicted it, it stays missing."""
        self._forget(layer, file)
        with contextlib.suppress(FileNotFoundError):
            file.path.replace(file._replace(kind=kind).path)
            if kind != DAMAGED:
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
                if file.kind != DAMAGED and file.path.stat().st_size != self.expert_bytes:
                    self.relabel(layer, file, DAMAGED)
        self.drop_spares(layer)

    def drop_spares(self, layer: int) -> None:
        usable = self.listing(layer)
        for file in self.files(layer):
            best = usable.get(file.expert, file)
            if file.kind != best.kind or (file != best and not _is_same_file(file.path, best.path)):
                self.delete(layer, file)

    def _remember(self, layer: int, file: ExpertFile) -> None:
        if layer in self._listings:
            self._listings[layer][1][file.expert] = file

    def _forget(self, layer: int, file: ExpertFile) -> None:
        if layer in self._listings and self._listings[layer][1].get(file.expert) == file:
            self._listings[layer][1].pop(file.expert, None)


def _is_same_file(one: Path, other: Path) -> bool:
    """Two of the install's folders may be one, through a link. True on an error too, so that nothing is deleted."""
    try:
        return one.samefile(other)
    except OSError:
        return True
