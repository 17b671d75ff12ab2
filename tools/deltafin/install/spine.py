"""The spine of an install: fetched in bf16, and converted from that to the other kinds.

A conversion reads, checks, encodes and writes each block in one stream. The source of each unit is its bf16 file or,
where that is gone, its packed one, which holds the same values.

The older int4 spine, of version 1, has 4 bits throughout. It runs and is mended as it is, until a conversion to int4
replaces its files one by one. In between it is still a whole spine, with an identity of its own.
"""

import contextlib
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from tqdm import tqdm

from deltafin import host
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Block, Span, StoredTensor, planned_tensors
from deltafin.console import progress, say, size
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import Component, Holdings, Need, Portion, Read, SetupJob, Verification
from deltafin.install.drives import DAMAGED
from deltafin.install.manifest import VERSION, rerun_setup
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order, read_through
from deltafin.install.spine_file import INT4_VERSION, checksum_digest, file_bytes
from deltafin.install.store import CONVERT, DOWNLOAD, Install, locked_install, working_on
from deltafin.settings import Settings, SpineKind, command_line, convert_command
from deltafin.storage.spine import decode_block, encode_block

BF16, PACKED, INT8, INT4 = SpineKind.BF16, SpineKind.PACKED, SpineKind.INT8, SpineKind.INT4
_MOST_BLOCKS_IN_FLIGHT = 16  # about 50 MB each


class Conversion(NamedTuple):
    bytes_read: int  # as released; 0 if the spine was complete already
    seconds: float


def convert(settings: Settings, kind: SpineKind = INT8) -> Conversion:
    jobs = [DOWNLOAD, CONVERT] if kind is BF16 else [CONVERT]  # a download writes bf16 files too
    with locked_install(settings, *jobs) as install:
        if kind is BF16 and install.manifest.bf16_removed:
            install.manifest.bf16_removed = False
            install.save()
        older = older_int4_units(install) if kind is INT4 else []
        with filesystem.exclude_users(install.spines[kind].folders if older else ()):  # a model may be reading those
            if older:
                say("The older int4 spine is to be replaced, so work that was saved with it will be computed again.")
            return SpineComponent(install).convert(kind, sorted({*install.missing_units(kind), *older}))


def older_int4_units(install: Install) -> list[int]:
    return [unit for unit, version in install.spines[INT4].versions().items() if version < INT4_VERSION]


def older_int4_advice() -> str:
    return (
        f"`{convert_command(INT4)}` replaces it with one that is a sixth larger, and keeps more bits where 4 are "
        "reported to lose much. Finish any batch that uses it first."
    )


class SpineComponent(Component):
    title = "Spine"
    removable: ClassVar = {
        **{kind: (CONVERT,) if kind.is_lossy else (DOWNLOAD, CONVERT) for kind in SpineKind},
        "spine": (DOWNLOAD, CONVERT),
    }

    def tidy(self) -> None:
        self.install.spines[BF16].tidy()

    def plan(self, job: SetupJob) -> Need:
        install, config, drive = self.install, self.install.config, self.install.drives.spine_dir
        is_worker = job.target_manifest.worker
        to_fetch = self._units_to_fetch(is_worker)
        to_unpack = [] if install.does_without_bf16 else [*filter(install.exact_tensors, install.missing_units(BF16))]
        to_convert = [unit for unit in install.units if not (is_worker or install.spines[INT8].paths(unit))]
        need = Need(self._download_bytes(to_fetch))
        need.disk[drive] = sum(filesystem.on_disk(file_bytes(config, u, BF16), drive) for u in to_fetch + to_unpack)
        need.later[drive] = sum(file_bytes(config, unit, INT8) for unit in to_convert)
        if to_unpack:
            need.notes.append(f"The bf16 spine is made again, unless you run `{command_line('setup')} --remove bf16`.")
        return need

    def fetch(self, job: SetupJob) -> None:
        self.fetch_units(job, self._units_to_fetch(self.install.manifest.worker))

    def verify(self, verification: Verification) -> None:
        install, manifest = self.install, self.install.manifest
        needs_spine = manifest.mode and not (manifest.folder or manifest.worker)
        exact = install.spines[install.exact_spine]
        for unit in install.units:
            if needs_spine and not exact.has_file(unit):
                verification.report(exact.path(unit))
            read_with_shards = {tensor.path for tensor in install.exact_tensors(unit) or []}  # by the experts' check
            for store in install.spines.values():
                for path in store.paths(unit, DAMAGED):
                    verification.report(path, "was found damaged before")
                file = store.open(unit)
                for path in [file.path] if file else store.paths(unit):
                    verification.check_file(path, file, read_blocks=path not in read_with_shards)

    def status(self, holdings: Holdings) -> None:
        """There are rows for the released spine, for those that are begun, and for int8, which setup suggests."""
        install, rows, is_worker = self.install, holdings.rows, self.install.manifest.worker
        holdings.spine_download_bytes = self._download_bytes(self._units_to_fetch(is_worker))
        spines = holdings.spines = {kind: self._portion(kind) for kind in SpineKind}
        if is_worker and not any(each.count for each in spines.values()):
            rows["spine"] = "none, since a worker needs none"
            return
        for kind, each in spines.items():
            if each.count or kind in (BF16, INT8):
                name = "spine" if kind is BF16 else f"{kind} spine"
                rows[name] = f"{size(each.bytes)}, {each.count} of {each.total} parts"
        if spines[PACKED].complete and not spines[BF16].count:
            rows["spine"] = "replaced by the packed spine"
        if spines[INT4].count and (older := len(older_int4_units(install))):
            rows["int4 spine"] += f", {older} of them older; for the better ones: {convert_command(INT4)}"

    def remove(self, part: str, layers: Collection[int] | None) -> int:
        """Refuses to delete weights that could not be made again from those that stay, except from a worker."""
        stores = [store for kind, store in self.install.spines.items() if part in (kind, "spine")]
        with filesystem.exclude_users(folder for store in stores for folder in store.folders):
            if part == "spine":
                return self._remove_every_kind()
            if part == BF16:
                return self._replace_bf16_by_packed()
            self._require_spare(SpineKind(part))
            return stores[0].remove()

    def fetch_units(self, job: SetupJob, units: list[int], distrusted: Span | None = None) -> None:
        """Write the units' bf16 files, taking from an older copy every block that is still good.

        `distrusted` is a block of a shard that is to be fetched even so.
        """
        install, store = self.install, self.install.spines[BF16]
        plans = {unit: self._sources_and_copies(unit) for unit in units}
        blocks = [
            (block.span, old.block(index) if old else None)
            for plan in plans.values()
            for source, old in plan
            for index, block in enumerate(source.blocks)
        ]

        def obtain(block: tuple[Span, Block | None], slot: Slot) -> memoryview:
            source, old = block
            if old is not None and source != distrusted:
                with contextlib.suppress(DeltafinError):
                    return install.read(old, slot)
            return job.fetch(source, slot)

        try:
            with in_order(obtain, blocks, CONNECTIONS, lambda _, data: self._spill(job, data)) as results:
                for unit, plan in plans.items():
                    install.drives.check()
                    job.require_room(store.folders[0], file_bytes(install.config, unit, BF16))
                    with store.write(unit, install.crc32c) as writer:
                        for source, _ in plan:
                            writer.add(source, results)
        finally:
            store.tidy()  # deletes the spilled blocks that were never read back

    def convert(self, kind: SpineKind, units: list[int], older: bool = False) -> Conversion:
        """The caller holds the lock for converting. With `older`, int4 is made as the older spine has it."""
        install, store, started = self.install, self.install.spines[kind], time.monotonic()
        install.check_folder()
        sources = {unit: install.exact_tensors(unit) or [] for unit in units}
        if not all(sources.values()):
            raise DeltafinError(
                f"The released spine is incomplete, so the {kind} spine cannot be made from it yet; "
                f"{rerun_setup()} first."
            )
        store.tidy()
        sizes = [file_bytes(install.config, unit, kind) for unit in units]
        replaced = sum(path.stat().st_size for unit in units if (path := store.folders[0] / store.name(unit)).exists())
        needed = sum(sizes) - max(0, replaced - max(sizes, default=0))  # a file goes only once its successor is whole
        if (lacking := needed - filesystem.free_bytes(store.folders[0])) > 0:
            raise DeltafinError(
                f"The {kind} spine needs {size(needed)} of space in {store.folders[0]}; free {size(lacking)} "
                f"({lacking:,} bytes), or set K3_SPINE_DIR to a larger drive and {rerun_setup()}."
            )
        host.exclude_from_backups(store.folders[0])
        total = sum(tensor.as_released().nbytes for tensors in sources.values() for tensor in tensors)
        blocks = [(tensor, block) for tensors in sources.values() for tensor in tensors for block in tensor.blocks]
        version = INT4_VERSION if kind is INT4 and not older else VERSION
        with (
            progress("Converting", total, disable=not total) as bar,
            encoded_blocks(install, kind, blocks, bar, install.repair, _MOST_BLOCKS_IN_FLIGHT, older) as results,
        ):
            for unit, tensors in sources.items():
                install.drives.check()
                made_from = None if kind is BF16 else checksum_digest(tensors)
                with store.write(unit, install.crc32c, made_from, version) as writer:
                    for tensor in tensors:
                        writer.add(converted(tensor, kind, older), results)
        return Conversion(total, time.monotonic() - started)

    def mend_conversions(self) -> None:
        """Convert again what was found damaged, or was made from bytes that have been repaired since.

        A bf16 unit comes back from its packed one. A packed unit that stands alone is mended by way of a bf16 one.
        """
        install, manifest = self.install, self.install.manifest
        exact = PACKED if manifest.bf16_removed else BF16
        for kind in SpineKind:
            if kind is BF16 and manifest.bf16_removed:
                continue
            store = install.spines[kind]
            units = [unit for unit in install.missing_units(kind) if kind is exact or store.has_file(unit)]
            if units := [unit for unit in units if not manifest.worker or install.exact_tensors(unit)]:
                with working_on(install.settings, CONVERT):
                    older = kind is INT4 and set(store.versions().values()) == {VERSION}
                    self.convert(kind, units, older)
        if manifest.bf16_removed and install.has_files(BF16):
            with working_on(install.settings, CONVERT):
                self._replace_bf16_by_packed()

    def _units_to_fetch(self, is_worker: bool) -> list[int]:
        """The units stored neither in bf16 nor packed. A worker fetches them only to mend a spine or a shard."""
        install = self.install
        missing = [unit for unit in install.units if install.exact_tensors(unit) is None]
        if not is_worker:
            return missing
        failed = {name for name, record in install.manifest.shards.items() if record.failed}
        return [
            unit
            for unit in missing
            if any(store.has_file(unit) for store in install.spines.values())
            or (failed and any(tensor.path.name in failed for tensor in install.source_tensors(unit)))
        ]

    def _download_bytes(self, units: list[int]) -> int:
        return sum(tensor.nbytes for unit in units for tensor in planned_tensors(self.install.config, unit, BF16))

    def _portion(self, kind: SpineKind) -> Portion:
        present = [tensors for unit in self.install.units if (tensors := self.install.tensors(kind, unit))]
        return Portion(len(present), len(self.install.units), sum(t.nbytes for tensors in present for t in tensors))

    def _sources_and_copies(self, unit: int) -> list[tuple[StoredTensor, StoredTensor | None]]:
        """Pair each tensor in the shards with its copy in an older file, if any, and cut both into the same blocks."""
        sources = self.install.source_tensors(unit)
        stores = self.install.spines[BF16], self.install.spines[PACKED]
        old = next(filter(None, (store.open(unit, suffix) for store in stores for suffix in ("", DAMAGED))), None)
        if old is None:
            return [(source, None) for source in sources]
        return [(replace(s, block_rows=o.block_rows), o) for s, o in zip(sources, old.tensors, strict=True)]

    def _spill(self, job: SetupJob, data: memoryview) -> Read:
        """Keep a block that came early in a file of its own, until its unit's file has been written up to it."""
        install, folder = self.install, self.install.spines[BF16].folders[0]
        install.drives.make_folder(folder)
        job.require_room(folder, len(data))
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".block.", suffix=".tmp", delete=False) as file:
            host.write_uncached(file.fileno(), data)
        span = Span(Path(file.name), 0, len(data), install.crc32c(data))

        def read_back(slot: Slot) -> memoryview:
            block = install.read(span, slot)
            span.path.unlink()
            return block

        return read_back

    def _require_spare(self, kind: SpineKind) -> None:
        """Raise unless a converted spine could be made again."""
        install = self.install
        if kind is PACKED:
            install.check_folder()
            if any(map(install.spines[PACKED].has_file, install.missing_units(BF16))):
                raise DeltafinError(
                    f"The packed spine is the only copy of the released weights; run `{convert_command(BF16)}` first."
                )
            self._read_what_stays(BF16, going=PACKED)
        elif not install.missing_units(kind) and not all(map(install.exact_tensors, install.units)):
            raise DeltafinError(
                f"The {kind} spine is complete and the released one is not; {rerun_setup()} first to restore that."
            )

    def _remove_every_kind(self) -> int:
        if not self.install.manifest.worker:
            raise DeltafinError(
                f"Only a worker can do without a spine; {rerun_setup()} with --worker first, "
                f"or name one spine to remove: {', '.join(SpineKind)}."
            )
        freed = sum(store.remove() for store in self.install.spines.values())
        self.install.manifest.bf16_removed = False
        self.install.save()
        return freed

    def _replace_bf16_by_packed(self) -> int:
        """Delete the bf16 files, once the packed ones have been read back as the same bytes. This needs both locks."""
        install = self.install
        self._refuse_adopted("The bf16 spine is", "it cannot be removed apart from the experts")
        if install.missing_units(PACKED):
            raise DeltafinError(
                f"Only a complete packed spine can replace the bf16 one; run `{convert_command(PACKED)}` first."
            )
        self._read_what_stays(PACKED, going=BF16)
        install.manifest.bf16_removed = True  # first, or a removal that is stopped would look like lost files
        with install.freeing_space():
            return install.spines[BF16].remove()

    def _read_what_stays(self, staying: SpineKind, going: SpineKind) -> None:
        """Raise if a unit is damaged in the spine that is about to be its only exact copy."""
        install = self.install
        units = [install.tensors(staying, unit) or [] for unit in install.units if install.spines[going].has_file(unit)]
        blocks = [block for tensors in units for tensor in tensors for block in tensor.blocks]
        total = sum(block.released_bytes for block in blocks)
        with progress(f"Checking the {staying} spine", total, disable=not blocks) as bar:
            read_through(install.read, blocks, bar.update, hashes=False)


def converted(source: StoredTensor, kind: SpineKind, older: bool = False) -> StoredTensor:
    """How the tensor is to be stored. Lossless formats keep its blocks, and with them the use of its checksums."""
    spec, stored_as = source.spec, source.spec.format_in(kind, older)
    if stored_as is Format.PACKED:
        return replace(source, format=stored_as, unpacked_checksums=source.released_checksums)
    if stored_as is spec.format:
        return source.as_released()
    return StoredTensor.at(spec, Path(), 0, stored_as)


def encoded_blocks(
    install: Install,
    kind: SpineKind,
    blocks: list[tuple[StoredTensor, Block]],
    bar: tqdm,
    fix: str,
    most: int,
    older: bool = False,
) -> AbstractContextManager[Iterator[np.ndarray]]:
    """Each block of a lossless tensor, in order, as that kind of spine stores it. `most` are in memory at once."""

    def encode(item: tuple[StoredTensor, Block], slot: Slot) -> np.ndarray:
        (tensor, block), library = item, install.library
        name, stored_as = tensor.spec.name, tensor.spec.format_in(kind, older)
        released = install.read(block, slot)
        try:
            data = encode_block(library, stored_as, released, block.rows)
        except ValueError:
            problem = f"{name} holds a weight that is not a finite number"
            raise DeltafinError(f"{problem}, so it cannot be converted; {fix}.") from None
        if stored_as is Format.PACKED and len(data) < len(released):  # check it, since it may become the only copy
            unpacked = decode_block(library, replace(block, format=Format.PACKED), data)
            if library.crc32c(unpacked) != block.released_crc32c:
                raise DeltafinError(
                    f"{name} changed while it was being packed; test this machine's memory, and try again."
                )
        bar.update(len(released))
        return data

    threads = install.settings.threads or host.default_threads()
    return in_order(encode, blocks, min(most, threads + 3))
