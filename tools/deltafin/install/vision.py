"""The vision weights of an install: their shards as the source has them, and `vision.json` with their checksums.

They stand apart from the manifest and its `checkpoint`, so adding or removing them changes no identity.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from deltafin.checkpoint import vision_files
from deltafin.checkpoint.header import REFETCH, unsupported_layout
from deltafin.checkpoint.vision import PREPROCESSOR_NAME, TowerConfig, tower_specs
from deltafin.checkpoint.weights import StoredTensor, VisionWeights, no_tower
from deltafin.console import size
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, records
from deltafin.install.drives import PIECES, VISION_FOLDER, Drives
from deltafin.install.manifest import Manifest
from deltafin.install.spine import DAMAGED, Crc
from deltafin.settings import Settings, command_line

RECORD_NAME = "vision.json"


@dataclass(frozen=True)
class VisionShard:
    size: int
    sha256: str  # of the file, when it was recorded
    is_published: bool  # the source gave that sha256 too
    tensors: dict[str, Any]  # name -> offset, rows in a block, and each block's CRC32C
    stamp: list[Any] | None = None  # in an adopted folder


@dataclass(frozen=True)
class VisionRecord:
    preprocessor: str  # that file's sha256
    shards: dict[str, VisionShard]


def tower_bytes(tower: TowerConfig) -> int:
    return sum(spec.format.row_bytes(math.prod(spec.shape)) for spec in tower_specs(tower))


def unlike_published(path: Path) -> DeltafinError:
    return DeltafinError(f"{path} does not match the sha256 it was published with; {REFETCH}.")


def sum_shard(path: Path, tower: TowerConfig, crc32c: Crc, published: str | None) -> VisionShard:
    """`published` is the sha256 that the file must have, if one is known."""
    with open(path, "rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if published not in (None, sha256):
            raise unlike_published(path)

        def checksum(offset: int, length: int) -> int:
            file.seek(offset)
            return crc32c(file.read(length))

        tensors = {
            t.spec.name: [t.offset, t.block_rows, [checksum(b.span.offset, b.span.length) for b in t.blocks]]
            for t in vision_files.tensors_in(path, tower_specs(tower))
        }
    return VisionShard(path.stat().st_size, sha256, published is not None, tensors)


class VisionStore:
    """Each method looks at the disk anew, so a running model sees what a setup beside it has added."""

    def __init__(self, settings: Settings, manifest: Manifest, drives: Drives, tag: str) -> None:
        self.folders = drives.beside_spine(VISION_FOLDER)
        self.record_path = settings.meta_dir / RECORD_NAME
        self.preprocessor_path = settings.meta_dir / PREPROCESSOR_NAME
        self._meta_dir = settings.meta_dir
        self._manifest = manifest
        self._tag = tag

    def find_tower(self) -> tuple[TowerConfig, list[str]] | None:
        """The tower and its shards, or None if the checkpoint has none. Raises if it has one that cannot be used."""
        found = vision_files.find_tower(self._manifest.folder or self._meta_dir)
        if found and not self._manifest.folder and (mixed := set(found[1]) & set(self._manifest.shards)):
            raise unsupported_layout(f"{min(mixed)} holds both the vision tower and the language model")
        return found

    def path(self, shard: str, suffix: str = "") -> Path:
        """Where the shard is, or else where it belongs."""
        if self._manifest.folder:
            return self._manifest.folder / (shard + suffix)
        paths = [folder / f"{Path(shard).stem}.{self._tag}.safetensors{suffix}" for folder in self.folders]
        return next(filter(Path.exists, paths), paths[0])

    def files(self) -> list[Path]:
        """The shards that were downloaded, wherever they lie."""
        return [path for folder in self.folders for path in folder.glob(f"[!.]*.{self._tag}.safetensors")]

    def record(self, on_damage: Callable[[], object] = bool) -> VisionRecord | None:
        if not self.record_path.exists():
            return None
        try:
            record = records.read_record(self.record_path, "")
        except records.NewerFormat:
            raise
        except DeltafinError:
            on_damage()
            return None
        if record["checkpoint"] != self._manifest.checkpoint:
            return None
        shards = {name: VisionShard(**records.known(VisionShard, each)) for name, each in record["shards"].items()}
        return VisionRecord(record["preprocessor"], shards)

    def save(self, shards: dict[str, VisionShard]) -> None:
        record = VisionRecord(records.file_digest(self.preprocessor_path) or "", shards)
        records.write_record(self.record_path, {"checkpoint": self._manifest.checkpoint, **asdict(record)})

    def has_shard(self, name: str, shard: VisionShard) -> bool:
        with contextlib.suppress(OSError):
            return self.path(name).stat().st_size == shard.size
        return False

    def has_preprocessor(self, record: VisionRecord) -> bool:
        return records.file_digest(self.preprocessor_path) == record.preprocessor

    def complete_record(self) -> VisionRecord | None:
        """The record, if all that it lists is there."""
        record = self.record()
        is_whole = record and self.has_preprocessor(record) and all(self.has_shard(*s) for s in record.shards.items())
        return record if is_whole else None

    def missing_bytes(self) -> int:
        """What setup would download or, in an adopted folder, read. Nothing, if there is no tower that can be used."""
        if record := self.record():
            total = sum(shard.size for name, shard in record.shards.items() if not self.has_shard(name, shard))
        else:
            try:
                found = self.find_tower()
            except DeltafinError:
                return 0
            total = tower_bytes(found[0]) - sum(path.stat().st_size for path in self.files()) if found else 0
        begun = self.folders[0].glob(f"*.{self._tag}.safetensors{PIECES}")
        return max(0, total - sum(map(filesystem.bytes_under, begun)))

    def open(self, label: str) -> VisionWeights:
        record, tower = self.complete_record(), TowerConfig.load(self._meta_dir)
        if record is None or tower is None:
            raise self._absent(label)
        specs, tensors = {spec.name: spec for spec in tower_specs(tower)}, []
        for name, shard in record.shards.items():
            path = self.path(name)
            for tensor, (offset, block_rows, checksums) in shard.tensors.items():
                located = StoredTensor.at(specs[tensor], path, offset)
                tensors.append(replace(located, block_rows=block_rows, checksums=checksums))
        return vision_files.vision_weights(self._meta_dir, tower, tensors, [s.sha256 for s in record.shards.values()])

    def tidy(self) -> None:
        """Drop what a finished download has no more use for."""
        filesystem.remove_leftovers(self.folders[0])
        for ending in (DAMAGED, PIECES):
            for path in list(self.folders[0].glob(f"*.{self._tag}.safetensors{ending}")):
                filesystem.delete(path)

    def remove(self) -> int:
        """Returns the number of bytes freed."""
        self.record_path.unlink(missing_ok=True)
        self.preprocessor_path.unlink(missing_ok=True)
        return sum(filesystem.delete(p) for folder in self.folders for p in folder.glob(f"*.{self._tag}.safetensors*"))

    def _absent(self, label: str) -> DeltafinError:
        if self.find_tower() is None:
            return no_tower(label)
        setup = command_line("setup")
        if self._manifest.folder:
            return DeltafinError(
                f"Pictures need the vision weights in {self._manifest.folder}, which are not adopted or have gone; "
                f"run `{setup}`, which keeps your saved states."
            )
        cost = f" ({size(nbytes)})" if (nbytes := self.missing_bytes()) else ""
        return DeltafinError(
            f"Pictures need the vision weights, which {label} lacks; "
            f"run `{setup}`, which downloads them{cost} and keeps your saved states."
        )
