"""Adopting a Hugging Face download where it lies. It is read once, to record checksums, and never written to."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deltafin.checkpoint import downloads
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.releases import require_release
from deltafin.checkpoint.weights import Span
from deltafin.console import progress, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, ignore
from deltafin.install import filesystem
from deltafin.install.drives import Drives
from deltafin.install.manifest import FOLDER, Manifest, ShardRecord, digest, optional_record, write_record
from deltafin.install.metadata import write_layout
from deltafin.install.spine_file import SpineStore
from deltafin.install.store import CONVERT, DOWNLOAD, SMALL_FILES, AdoptedInstall, adoption_stamp, sums_name, working_on
from deltafin.install.vision import VisionComponent, changed_since_adopted, unlike_published
from deltafin.settings import Settings


def open_folder(folder: Path, release: str | None = None) -> FolderWeights:
    source = FolderWeights(downloads.find_snapshot(folder))
    require_release(release, source.config.release, source.folder, "leave --release out, or give --from another folder")
    return source


def refuse_root_for(source: FolderWeights, settings: Settings) -> None:
    """Raise if the root cannot adopt that folder."""
    if settings.meta_dir.resolve().is_relative_to(source.folder.resolve()):
        raise DeltafinError(f"{source.folder} is never written to; set DELTAFIN_ROOT to a folder outside it.")
    if (Manifest.load(settings) or Manifest()).mode not in (None, FOLDER):
        raise DeltafinError(
            f"{settings.root} holds a downloaded install already; set DELTAFIN_ROOT to another folder for --from."
        )


def adopt(
    settings: Settings,
    folder: Path,
    release: str | None = None,
    same_weights: bool = False,
    on_begun: Callable[[], object] = ignore,
) -> AdoptedInstall:
    """Make `folder` the install. With `same_weights`, refuse a shard that differs from when it was first adopted."""
    source = open_folder(folder, release)
    refuse_root_for(source, settings)
    if settings.expert_dirs:
        warn("K3_EXPERT_DIRS is ignored, since an adopted folder is read where it lies.")
    filesystem.prepare_root(settings)
    with working_on(settings, DOWNLOAD, CONVERT):
        refuse_root_for(source, settings)  # a download may have begun while this waited for the lock
        on_begun()
        old = Manifest.load(settings) or Manifest()
        manifest = Manifest(FOLDER, folder=source.folder, spine_dir=old.spine_dir, former_dirs=old.former_dirs)
        manifest.revision = downloads.revision(source.folder)
        install = AdoptedInstall(settings, manifest, Drives.wanted(settings, manifest), source.config)
        sums = _record_shards(install, source.shards, same_weights)
        _copy_small_files(install)
        manifest.checkpoint = digest([manifest.files["config.json"], sums])
        if old.checkpoint == manifest.checkpoint:
            manifest.two_bit, manifest.two_bit_next = old.two_bit, old.two_bit_next
            manifest.two_bit_source = old.two_bit_source
        elif old.has_two_bit:
            warn("the 2-bit experts were those of other weights, so no layer has them any more.")
        install.save()
        install = AdoptedInstall(settings, manifest, install.drives.claim(settings, manifest))
        if old.mode == FOLDER and old.checkpoint and old.checkpoint != manifest.checkpoint:
            warn("these weights differ from those adopted before, so any spine made from those is deleted.")
            for store in install.spines.values():
                SpineStore(install.config, old.tag, store.folders).remove()
        install.move_into_place()
        VisionComponent(install).adopt(source, same_weights)
        return install


def _record_shards(install: AdoptedInstall, shards: list[ShardMap], same_weights: bool) -> list[str]:
    """Write each shard's checksums and the layout, and return a digest of each shard's checksums."""
    meta_dir, digests = install.meta_dir, []
    (meta_dir / "shards").mkdir(exist_ok=True)
    filesystem.remove_leftovers(meta_dir / "shards")
    with progress("Recording checksums", sum(shard.size for shard in shards)) as bar:
        for shard in shards:
            path, record_path = install.folder / shard.name, meta_dir / sums_name(shard.name)
            sha256, stamp, record = downloads.published_sha256(path), adoption_stamp(path), optional_record(record_path)
            if record.get("stamp") == stamp and record["sha256"] == sha256:
                bar.update(shard.size)
            else:
                sums = _read_sums(install, shard, sha256, bar.update)
                if same_weights and record and sums != record["sums"]:
                    raise changed_since_adopted(path)
                record = {"stamp": stamp, "sha256": sha256, "sums": sums}
                write_record(record_path, record)
            digests.append(digest(record["sums"]))
            install.manifest.shards[shard.name] = ShardRecord(shard.size, sha256, parts_digest=sha256 and digests[-1])
            install.record_file(sums_name(shard.name))
    write_layout(install, shards)
    return digests


def _read_sums(
    install: AdoptedInstall, shard: ShardMap, sha256: str | None, on_bytes: Callable[[int], object]
) -> dict[str, Any]:
    """The checksum of every part. The whole must have `sha256`, if that is known."""
    path, rest = install.folder / shard.name, install.rest_of(shard)
    tensors = [tensor for _, tensor in shard.spine_tensors(install.config)]
    spans = [block.span for tensor in tensors for block in tensor.blocks]
    spans += [Span(path, *run) for run in shard.expert_runs(install.config).values()]
    found, crcs = install.sum_file(path, spans + rest, on_bytes, hashes=sha256 is not None)
    if sha256 not in (None, found):
        raise unlike_published(path)
    return {
        "tensors": {t.spec.name: [t.block_rows, [crcs[block.span.offset] for block in t.blocks]] for t in tensors},
        "experts": {str(layer): [crcs[offset] for offset in offsets] for layer, offsets in shard.experts.items()},
        "rest": [crcs[span.offset] for span in rest],
    }


def _copy_small_files(install: AdoptedInstall) -> None:
    for name in SMALL_FILES:
        copy = install.meta_dir / name
        if not (install.folder / name).is_file():
            copy.unlink(missing_ok=True)
            continue
        with open(install.folder / name, "rb") as original, atomic_write(copy) as file:
            shutil.copyfileobj(original, file)
        install.record_file(name)
