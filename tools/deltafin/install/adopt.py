"""Adopting a Hugging Face download where it lies. It is read once, to record checksums, and never written to."""

import contextlib
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deltafin.checkpoint import downloads, vision_files
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.fingerprint import sample_file
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.header import REFETCH, ShardMap
from deltafin.checkpoint.layout import expert_bytes
from deltafin.checkpoint.releases import require_release
from deltafin.checkpoint.vision import PREPROCESSOR_NAME
from deltafin.checkpoint.weights import Span
from deltafin.console import progress, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.install import filesystem, locks, records, shards
from deltafin.install.drives import Drives
from deltafin.install.manifest import FOLDER, Manifest, ShardRecord
from deltafin.install.move import move_into_place
from deltafin.install.pipeline import DISK_READERS, Slot, in_order
from deltafin.install.store import LAYOUT_NAME, SMALL_FILES, AdoptedInstall, Install, sums_name
from deltafin.install.vision import sum_shard, unlike_published
from deltafin.kernels import native
from deltafin.settings import Settings, command_line
from deltafin.storage.reader import Reader


def open_folder(folder: Path, release: str | None = None) -> FolderWeights:
    source = FolderWeights(downloads.find_snapshot(folder))
    require_release(release, source.config.release, source.folder, "leave --release out, or give --from another folder")
    return source


def adopt(settings: Settings, folder: Path, release: str | None = None, same_weights: bool = False) -> Install:
    """Make `folder` the install. With `same_weights`, refuse a shard that differs from when it was first adopted."""
    source = open_folder(folder, release)
    if settings.meta_dir.resolve().is_relative_to(source.folder.resolve()):
        raise DeltafinError(f"{source.folder} is never written to; set DELTAFIN_ROOT to a folder outside it.")
    if settings.expert_dirs:
        warn("K3_EXPERT_DIRS is ignored, since an adopted folder is read where it lies.")
    filesystem.prepare_root(settings)
    with locks.working_on(settings, locks.DOWNLOAD, locks.CONVERT):
        old = Manifest.load(settings) or Manifest()
        if old.mode not in (None, FOLDER):
            raise DeltafinError(
                f"{settings.root} holds a downloaded install already; set DELTAFIN_ROOT to another folder for --from."
            )
        manifest = Manifest(FOLDER, folder=source.folder, spine_dir=old.spine_dir, former_dirs=old.former_dirs)
        manifest.revision = downloads.revision(source.folder)
        sums = _record_shards(settings, manifest, source, same_weights)
        _copy_small_files(settings, manifest, source.folder)
        manifest.checkpoint = records.digest([manifest.files["config.json"], sums])
        manifest.save(settings)
        install = AdoptedInstall(settings, manifest, Drives.wanted(settings, manifest).claim(settings, manifest))
        if old.mode == FOLDER and old.checkpoint and old.checkpoint != manifest.checkpoint:
            warn("these weights differ from those adopted before, so any spine made from those is deleted.")
            for store in install.spines.values():
                store.remove(old.checkpoint[: len(install.tag)])
        move_into_place(install)
        _adopt_vision(install, source.folder, same_weights)
        return install


def _adopt_vision(install: Install, folder: Path, same_weights: bool) -> None:
    """A folder whose tower is incomplete, or of another kind, is adopted for text."""
    store, old = install.vision, install.vision.record()
    try:
        if (found := store.find_tower()) is None:
            return
        vision_files.open_vision(folder, install.config, str(folder))
    except DeltafinError as error:
        return warn(f"this install will not read pictures: {error}")
    (tower, names), summed = found, {}
    for name in names:
        path, known = folder / name, old and old.shards.get(name)
        stamp, sha256 = _stamp(path), downloads.published_sha256(path)
        if known and known.stamp == stamp and sha256 in (None, known.sha256):
            summed[name] = known
            continue
        shard = sum_shard(path, tower, install.crc32c, sha256)
        if same_weights and known and shard.sha256 != known.sha256:
            raise _changed(path)
        summed[name] = replace(shard, stamp=stamp)
    with atomic_write(store.preprocessor_path) as file:
        file.write((folder / PREPROCESSOR_NAME).read_bytes())
    store.save(summed)


def _changed(path: Path) -> DeltafinError:
    return DeltafinError(
        f"{path} has changed since it was adopted; {REFETCH}, or accept it as it is with "
        f"`{command_line('setup')} --from`."
    )


def _record_shards(settings: Settings, manifest: Manifest, source: FolderWeights, same_weights: bool) -> list[str]:
    """Write each shard's checksums and the layout, and return a digest of each shard's checksums."""
    (settings.meta_dir / "shards").mkdir(exist_ok=True)
    filesystem.remove_leftovers(settings.meta_dir / "shards")
    digests = []
    with progress("Recording checksums", sum(shard.size for shard in source.shards)) as bar:
        for shard in source.shards:
            path, record_path = source.folder / shard.name, settings.meta_dir / sums_name(shard.name)
            sha256, stamp, record = downloads.published_sha256(path), _stamp(path), {}
            with contextlib.suppress(DeltafinError):
                record = records.read_record(record_path, "")
            if record.get("stamp") == stamp and record["sha256"] == sha256:
                bar.update(shard.size)
            else:
                sums = _read_sums(settings, source.config, shard, path, sha256, bar)
                if same_weights and record and sums != record["sums"]:
                    raise _changed(path)
                record = {"stamp": stamp, "sha256": sha256, "sums": sums}
                records.write_record(record_path, record)
            digests.append(records.digest(record["sums"]))
            manifest.shards[shard.name] = ShardRecord(shard.size, sha256, seal=digests[-1] if sha256 else None)
            manifest.files[sums_name(shard.name)] = records.file_digest(record_path) or ""
    records.write_record(settings.meta_dir / LAYOUT_NAME, {"shards": [shard.to_json() for shard in source.shards]})
    manifest.files[LAYOUT_NAME] = records.file_digest(settings.meta_dir / LAYOUT_NAME) or ""
    return digests


def _read_sums(
    settings: Settings, config: ModelConfig, shard: ShardMap, path: Path, sha256: str | None, bar: tqdm
) -> dict[str, Any]:
    """One pass through the shard, in order, for the checksum of every part and the sha256 of the whole."""
    crc32c, digest, length = native.load(settings).crc32c, hashlib.sha256(), expert_bytes(config)
    tensors = [tensor for _, tensor in shards.spine_tensors(config, shard, path.parent)]
    rest = shards.rest_runs(config, shard)
    runs = rest + [(block.span.offset, block.span.length) for tensor in tensors for block in tensor.blocks]
    runs += [(offset, length) for offsets in shard.experts.values() for offset in offsets]

    def read(run: tuple[int, int], slot: Slot) -> tuple[int, memoryview, int]:
        data = slot.read(reader, Span(path, *run))
        return run[0], data, crc32c(data)

    reader, crcs = Reader(crc32c, REFETCH), {}
    with in_order(read, sorted(runs), DISK_READERS) as results:
        for offset, data, crc in results:
            crcs[offset] = crc
            if sha256:
                digest.update(data)
            bar.update(len(data))
    if sha256 and digest.hexdigest() != sha256:
        raise unlike_published(path)
    return {
        "tensors": {t.spec.name: [t.block_rows, [crcs[block.span.offset] for block in t.blocks]] for t in tensors},
        "experts": {str(layer): [crcs[offset] for offset in offsets] for layer, offsets in shard.experts.items()},
        "rest": [crcs[offset] for offset, _ in rest],
    }


def _stamp(path: Path) -> list[Any]:
    """The size, the time and a sample. Moving a shard changes none of them, so it need not be read again."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, sample_file(path)]


def _copy_small_files(settings: Settings, manifest: Manifest, folder: Path) -> None:
    for name in SMALL_FILES:
        copy = settings.meta_dir / name
        if not (folder / name).is_file():
            copy.unlink(missing_ok=True)
            continue
        with open(folder / name, "rb") as original, atomic_write(copy) as file:
            shutil.copyfileobj(original, file)
        manifest.files[name] = records.file_digest(copy) or ""
