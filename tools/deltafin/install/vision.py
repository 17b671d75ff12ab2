"""The vision weights of an install: their shards as the source has them, and `vision.json` with their checksums.

They stand apart from the manifest and its `checkpoint`, so adding or removing them changes no identity. Text never
depends on them.
"""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from deltafin.checkpoint import downloads, header
from deltafin.checkpoint.folder import FolderWeights, find_tower, tower_tensors, vision_weights
from deltafin.checkpoint.header import REFETCH
from deltafin.checkpoint.vision import PREPROCESSOR_NAME, Preprocessor, TowerConfig, tower_specs
from deltafin.checkpoint.weights import StoredTensor, VisionWeights, no_tower
from deltafin.console import say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, parse_json_object
from deltafin.hub.client import Unavailable
from deltafin.install import filesystem
from deltafin.install.component import NO_SHA256, Component, Holdings, Need, SetupJob, Verification
from deltafin.install.drives import DAMAGED, PIECES
from deltafin.install.manifest import ShardRecord, file_digest, known, optional_record, rerun_setup, write_record
from deltafin.install.metadata import fetch_config
from deltafin.install.pipeline import Slot
from deltafin.install.remote import Remote
from deltafin.install.store import DOWNLOAD, PIECE_BYTES, Install, adoption_stamp, cut
from deltafin.settings import command_line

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


class VisionComponent(Component):
    title = "Vision weights"
    removable: ClassVar = {"vision": (DOWNLOAD,)}

    def __init__(self, install: Install) -> None:
        super().__init__(install)
        self._files = install.vision_files
        self._adopted = install.manifest.folder
        self._record_path = install.meta_dir / RECORD_NAME
        self._preprocessor_path = install.meta_dir / PREPROCESSOR_NAME

    def plan(self, job: SetupJob) -> Need:
        """A shard is put together from its pieces, and so needs its room twice for a moment."""
        if not self._is_wanted(job):
            return Need()
        nbytes = self._missing_bytes() if self.install.manifest.checkpoint else _source_tower_bytes(job.remote)
        return Need(nbytes, Counter({self.install.drives.spine_dir: 2 * nbytes}), name="the vision weights")

    def fetch(self, job: SetupJob) -> None:
        if not self._is_wanted(job):
            return
        if not self._complete_record():
            self._download(job)
        if self._complete_record():
            self._files.tidy()
            self._files.drop_unfinished()

    def verify(self, verification: Verification) -> None:
        """An install that never had the vision weights is intact without them."""
        if self._record_path.exists() and not optional_record(self._record_path):
            verification.report(self._record_path)
        if (record := self._record()) is None:
            if self._missing_bytes() and not self.install.manifest.worker:
                verification.notes.append(f"It has no vision weights yet; to use pictures, {rerun_setup()}.")
            return
        if file_digest(self._preprocessor_path) != record.preprocessor:
            verification.report(self._preprocessor_path)
        for name, shard in record.shards.items():
            path = self._path(name)
            if not path.exists():
                verification.report(path, "was found damaged before" if self._path(name, DAMAGED).exists() else None)
                continue
            if not (self._has_shard(name, shard) and verification.read(cut(path, 0, shard.size), shard.sha256)):
                verification.report_damage(path, "is damaged")
            verification.bar.update(shard.size)
            verification.shards_matched += shard.is_published
            if not shard.is_published:
                verification.count_unmatched(NO_SHA256, shard.size)

    def status(self, holdings: Holdings) -> None:
        if record := self._complete_record():
            holdings.vision_bytes = sum(shard.size for shard in record.shards.values())
            holdings.rows["vision"] = size(holdings.vision_bytes)
            return
        missing = holdings.vision_missing_bytes = self._missing_bytes()
        if missing and not self.install.manifest.worker:
            holdings.rows["vision"] = f"not installed; pictures need {size(missing)}: {command_line('setup')}"

    def remove(self, part: str, layers: Collection[int] | None) -> int:
        self._refuse_adopted("The vision weights are")
        with filesystem.exclude_users(self._files.folders):
            self._record_path.unlink(missing_ok=True)
            self._preprocessor_path.unlink(missing_ok=True)
            say(f"Pictures need them, and `{command_line('setup')}` downloads them again.")
            return self._files.remove()

    def open(self, label: str) -> VisionWeights:
        meta_dir = self.install.meta_dir
        record, tower = self._complete_record(), TowerConfig.load(meta_dir)
        if record is None or tower is None:
            raise self._absent(label)
        specs = {spec.name: spec for spec in tower_specs(tower)}
        tensors = [
            StoredTensor(specs[tensor], specs[tensor].format, self._path(name), *place)
            for name, shard in record.shards.items()
            for tensor, place in shard.tensors.items()
        ]
        return vision_weights(meta_dir, tower, tensors, [shard.sha256 for shard in record.shards.values()])

    def adopt(self, source: FolderWeights, same_weights: bool) -> None:
        """Record the tower of an adopted folder. If that is incomplete, or of another kind, it is adopted for text."""
        if not (found := self._usable_tower(source)):
            return
        (tower, names), old, shards = found, self._record(), {}
        for name in names:
            path, before = source.folder / name, old and old.shards.get(name)
            stamp, sha256 = adoption_stamp(path), downloads.published_sha256(path)
            if before and before.stamp == stamp and sha256 in (None, before.sha256):
                shards[name] = before
                continue
            shards[name] = replace(self._sum_shard(path, tower, sha256), stamp=stamp)
            if same_weights and before and shards[name].sha256 != before.sha256:
                raise changed_since_adopted(path)
        self._save((source.folder / PREPROCESSOR_NAME).read_bytes(), shards)

    def _is_wanted(self, job: SetupJob) -> bool:
        """A worker fetches the vision weights only to mend those that it has, and --layers leaves them out."""
        return job.options.layers is None and (not job.target_manifest.worker or self._record() is not None)

    def _download(self, job: SetupJob) -> None:
        manifest, remote = self.install.manifest, job.remote
        if not (found := self._usable_tower()):
            return
        (tower, names), old = found, self._record()
        remote.whole_keep_free = job.keep_free
        remote.confirm(min(manifest.shards))  # a server that names no commit may hold other weights by now
        try:
            preprocessor = remote.fetch_small(PREPROCESSOR_NAME, old.preprocessor if old else None)
            sources = {name: remote.describe_shard(name) for name in names}
        except Unavailable as refusal:
            if old or (refusal.status != 404 and manifest.revision):  # some plain servers say 403 for 404
                raise
            return warn(f"this install will not read pictures until its source has the vision files: {refusal}")
        try:
            origin = remote.address.url(PREPROCESSOR_NAME)
            Preprocessor.parse(parse_json_object(preprocessor, origin, "use another source"), origin).check_fits(tower)
        except DeltafinError as error:
            return warn(f"this install will not read pictures: {error}")
        shards = {}
        for name, source in sources.items():
            before = old and old.shards.get(name)
            if before and (source.size != before.size or source.sha256 not in (None, before.sha256)):
                raise remote.client.changed(name)
            path = self._download_shard(job, name, replace(source, sha256=before.sha256) if before else source)
            try:
                shards[name] = self._sum_shard(path, tower, source.sha256)
            except DeltafinError:  # its header is wrong, which a source with no sha256 may have sent only this once
                path.unlink()
                raise
        self._save(preprocessor, shards)

    def _download_shard(self, job: SetupJob, name: str, source: ShardRecord) -> Path:
        path, pieces, slot = self._path(name), cut(Path(name), 0, source.size, PIECE_BYTES), Slot()
        if not (self._has_shard(name, source) and source.sha256 in (None, file_digest(path))):
            with self._fetch_pieces(job, job.remote, source, pieces, self._path(name, PIECES)) as stored:
                filesystem.require_room(path.parent, source.size)
                with atomic_write(path) as file:
                    file.writelines(self.install.read(span, slot) for span in stored.values())
        return path

    def _sum_shard(self, path: Path, tower: TowerConfig, published: str | None) -> VisionShard:
        """`published` is the sha256 that the file must have, if one is known."""
        tensors = tower_tensors(path, tower)
        sha256, crcs = self.install.sum_file(path, [block.span for tensor in tensors for block in tensor.blocks])
        if published not in (None, sha256):
            raise unlike_published(path)
        places = {t.spec.name: [t.offset, t.block_rows, [crcs[b.span.offset] for b in t.blocks]] for t in tensors}
        return VisionShard(path.stat().st_size, sha256, published is not None, places)

    def _find_tower(self) -> tuple[TowerConfig, list[str]] | None:
        """The tower and its shards, or None if the checkpoint has none. Raises if it has one that cannot be used."""
        found = find_tower(self._adopted or self.install.meta_dir)
        if found and not self._adopted and (mixed := set(found[1]) & set(self.install.manifest.shards)):
            raise header.unsupported_layout(f"{min(mixed)} holds both the vision tower and the language model")
        return found

    def _usable_tower(self, folder: FolderWeights | None = None) -> tuple[TowerConfig, list[str]] | None:
        """As `_find_tower`, but one that cannot be used, or is not whole in `folder`, only gets a warning."""
        try:
            if (found := self._find_tower()) and folder:
                folder.vision()
            return found
        except DeltafinError as error:
            warn(f"this install will not read pictures: {error}")
            return None

    def _path(self, shard: str, suffix: str = "") -> Path:
        return self._adopted / (shard + suffix) if self._adopted else self._files.path(Path(shard).stem, suffix)

    def _has_shard(self, name: str, shard: VisionShard | ShardRecord) -> bool:
        with contextlib.suppress(OSError):
            return self._path(name).stat().st_size == shard.size
        return False

    def _record(self) -> VisionRecord | None:
        record = optional_record(self._record_path)
        if not record or record["checkpoint"] != self.install.manifest.checkpoint:
            return None
        shards = {name: VisionShard(**known(VisionShard, each)) for name, each in record["shards"].items()}
        return VisionRecord(record["preprocessor"], shards)

    def _complete_record(self) -> VisionRecord | None:
        """The record, if all that it lists is there."""
        record = self._record()
        if record is None or file_digest(self._preprocessor_path) != record.preprocessor:
            return None
        return record if all(self._has_shard(name, shard) for name, shard in record.shards.items()) else None

    def _save(self, preprocessor: bytes, shards: dict[str, VisionShard]) -> None:
        with atomic_write(self._preprocessor_path) as file:
            file.write(preprocessor)
        record = VisionRecord(hashlib.sha256(preprocessor).hexdigest(), shards)
        write_record(self._record_path, {"checkpoint": self.install.manifest.checkpoint, **asdict(record)})

    def _missing_bytes(self) -> int:
        """What setup would download or, in an adopted folder, read. Nothing, if there is no tower that can be used."""
        if record := self._record():
            total = sum(shard.size for name, shard in record.shards.items() if not self._has_shard(name, shard))
        else:
            try:
                found = self._find_tower()
            except DeltafinError:
                return 0
            total = tower_bytes(found[0]) - sum(path.stat().st_size for path in self._files.find()) if found else 0
        return max(0, total - sum(map(filesystem.bytes_under, self._files.find(PIECES))))

    def _absent(self, label: str) -> DeltafinError:
        if self._find_tower() is None:
            return no_tower(label)
        setup = command_line("setup")
        if self._adopted:
            return DeltafinError(
                f"Pictures need the vision weights in {self._adopted}, which are not adopted or have gone; "
                f"run `{setup}`, which keeps your saved states."
            )
        cost = f" ({size(nbytes)})" if (nbytes := self._missing_bytes()) else ""
        return DeltafinError(
            f"Pictures need the vision weights, which {label} lacks; "
            f"run `{setup}`, which downloads them{cost} and keeps your saved states."
        )


def _source_tower_bytes(remote: Remote) -> int:
    """For the plan of a new install, which has no index yet to say whether the tower is there."""
    _, text = fetch_config(remote)
    try:
        tower = TowerConfig.parse(parse_json_object(text, "config.json", ""))
    except DeltafinError:
        return 0
    try:
        return tower_bytes(tower) if tower and remote.describe(PREPROCESSOR_NAME) else 0
    except Unavailable:
        return 0


def unlike_published(path: Path) -> DeltafinError:
    return DeltafinError(f"{path} does not match the sha256 it was published with; {REFETCH}.")


def changed_since_adopted(path: Path) -> DeltafinError:
    return DeltafinError(
        f"{path} has changed since it was adopted; {REFETCH}, or accept it as it is with "
        f"`{command_line('setup')} --from`."
    )
