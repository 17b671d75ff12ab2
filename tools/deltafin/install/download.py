"""The bulk download: the spine first, then the experts, hashing each shard as its experts arrive.

The experts of all shards go through one pipeline, so no connection waits for another at the end of a shard.
"""

import contextlib
import functools
import hashlib
import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.weights import Block, Span, StoredTensor
from deltafin.console import progress, warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.files import WriteBatch
from deltafin.install import experts, filesystem, records, spine
from deltafin.install.metadata import Metadata
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order
from deltafin.install.remote import Remote
from deltafin.install.shards import Part
from deltafin.install.store import Install
from deltafin.install.verify import seal, set_aside
from deltafin.spines import SpineKind

_REPAIR_ROUNDS = 2
_EARLY_CHECKS = 3  # a repair hashes the shard again after each of its first finds, to stop as soon as it can


@dataclass(frozen=True)
class _Damage:
    """A stored part that does not read back as it was written."""

    path: Path
    error: DeltafinError


@dataclass(frozen=True)
class _ShardPlan:
    shard: ShardMap
    parts: list[Part]  # to fetch or read, in order
    can_check: bool  # the source gives a sha256, and the shard will be complete
    is_whole: bool  # `parts` are all of the shard's, so their hash is that sha256


class Download:
    """`keep_free` is the number of bytes to leave free on every drive."""

    def __init__(self, install: Install, remote: Remote, keep_free: int) -> None:
        self._install = install
        self._crc32c = install.crc32c  # builds the C library, or fails, before any weight is fetched
        self._bf16 = install.spines[SpineKind.BF16]
        self._remote = remote
        self._keep_free = keep_free
        self._batch = WriteBatch()
        self._bar = tqdm(disable=True)

    def run(self, layers: Collection[int], total_bytes: int) -> None:
        """Complete the spine and the share's experts of `layers`, and fetch again whatever was set aside as damaged."""
        install = self._install
        for layer in layers:  # first, so that a generation cannot evict an expert that the plan counted on
            self._keep_cached(layer)
        with progress("Spine", total_bytes, disable=not total_bytes, smoothing=0.02) as self._bar, self._batch:
            self._fetch_missing_units()
            shards = install.shards
            while shards:  # again only for an expert that a generation cached meanwhile, and that is gone or damaged
                self._fetch_shards([self._plan_shard(shard, layers) for shard in shards])
                lacking = {layer for layer in layers if not self._keep_cached(layer)}
                shards = [shard for shard in shards if lacking.intersection(shard.experts)]
        self._remote.discard_whole_shards()

    def _keep_cached(self, layer: int) -> bool:
        """Make the share's cached experts in the layer permanent, and say whether it is then complete there."""
        store, own = self._install.experts, self._own(layer)
        for file in store.listing(layer).values():
            if file.kind == experts.CACHED and file.expert in own:
                store.relabel(layer, file, experts.KEPT)
        return own <= {file.expert for file in store.listing(layer).values() if file.kind == experts.KEPT}

    def _own(self, layer: int) -> frozenset[int]:
        return self._install.manifest.share.experts(self._install.config, layer)

    def _fetch_missing_units(self) -> None:
        self._fetch_units(self._install.units_to_fetch(self._install.manifest.worker))

    def _fetch_units(self, units: list[int], distrusted: tuple[str, int] | None = None) -> None:
        """Write the units' files, taking from an older copy every block that is still good.

        `distrusted` gives the shard and the offset of a block that is to be fetched even so.
        """
        install = self._install
        plans = {unit: self._plan_unit(unit) for unit in units}
        jobs = [
            (block.span, old.block(index) if old else None)
            for plan in plans.values()
            for source, old in plan
            for index, block in enumerate(source.blocks)
        ]

        def get(job: tuple[Span, Block | None], slot: Slot) -> memoryview:
            source, old = job
            if old is not None and (source.path.name, source.offset) != distrusted:
                with contextlib.suppress(DeltafinError):
                    return install.read_released(old, slot)
            return self._fetch(source.path.name, source.offset, source.length, slot)

        spilled: list[Path] = []
        try:
            with in_order(get, jobs, CONNECTIONS, lambda job, data: self._spill_block(data, spilled)) as blocks:
                for unit, plan in plans.items():
                    self._write_unit(unit, [source for source, _ in plan], blocks)
        finally:
            for path in spilled:
                path.unlink(missing_ok=True)

    def _write_unit(self, unit: int, sources: list[StoredTensor], blocks: Iterator[memoryview]) -> None:
        install = self._install
        install.drives.check()
        needed = spine.file_bytes(install.config, unit, SpineKind.BF16)
        filesystem.require_room(self._bf16.folders[0], needed, self._keep_free)
        with self._bf16.write(unit, self._crc32c) as writer:
            for source in sources:
                writer.add(source, blocks)

    def _spill_block(self, data: memoryview, spilled: list[Path]) -> Callable[[Slot], memoryview]:
        """Keep a spine block that came early in a file of its own, until its unit's file has been written up to it."""
        install, folder = self._install, self._bf16.folders[0]
        install.drives.check()
        folder.mkdir(exist_ok=True)
        filesystem.require_room(folder, len(data), self._keep_free)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".block.", suffix=".tmp", delete=False) as file:
            spilled.append(Path(file.name))
            filesystem.write_uncached(file.fileno(), data)
        span = Span(Path(file.name), 0, len(data), self._crc32c(data))

        def read_back(slot: Slot) -> memoryview:
            block = slot.read(install.reader, span)
            span.path.unlink()
            return block

        return read_back

    def _plan_unit(self, unit: int) -> list[tuple[StoredTensor, StoredTensor | None]]:
        sources = self._install.source_tensors(unit)
        stores = self._bf16, self._install.spines[SpineKind.PACKED]
        old = next(filter(None, (store.open(unit, suffix) for store in stores for suffix in ("", spine.DAMAGED))), None)
        if old is None:
            return [(source, None) for source in sources]
        return [(replace(s, block_rows=o.block_rows), o) for s, o in zip(sources, old.tensors, strict=True)]

    def _plan_shard(self, shard: ShardMap, layers: Collection[int]) -> _ShardPlan:
        install, record = self._install, self._install.manifest.shards[shard.name]
        damaged = {(n, f.expert) for n in shard.experts for f in install.experts.files(n) if f.kind == experts.DAMAGED}
        parts = install.parts(shard)
        missing = [part for part in parts if part.span is None]
        asked = damaged | {(layer, expert) for layer in shard.experts if layer in layers for expert in self._own(layer)}
        wanted = [part for part in missing if part.expert and (part.expert in asked or record.failed)]
        can_check = record.sha256 is not None and len(wanted) == len(missing)
        # A shard that was sealed before is not read again if the fetched parts restore the same seal.
        is_whole = can_check and record.seal is None
        return _ShardPlan(shard, parts if is_whole else wanted, can_check, is_whole)

    def _fetch_shards(self, plans: list[_ShardPlan]) -> None:
        with self._obtaining([(plan.shard, part) for plan in plans for part in plan.parts]) as results:
            for number, plan in enumerate(plans, 1):
                self._bar.set_description(f"Shard {number}/{len(plans)}", refresh=False)
                outcome = _sha256(itertools.islice(results, len(plan.parts)))
                self._batch.commit()
                if isinstance(outcome, list):
                    self._mend(outcome)
                if plan.can_check:
                    self._check_shard(plan.shard, outcome if plan.is_whole and isinstance(outcome, str) else None)
                for layer in plan.shard.experts:
                    self._install.experts.drop_spares(layer)
                self._remote.whole_path(plan.shard.name).unlink(missing_ok=True)

    def _check_shard(self, shard: ShardMap, sha256: str | None) -> None:
        """Seal a complete shard, after repairing it if need be. `sha256` is its hash, if that is known already."""
        install, record = self._install, self._install.manifest.shards[shard.name]
        if seal(install.parts(shard)) == record.seal:
            return
        matches = self._matches(shard) if sha256 is None else sha256 == record.sha256
        if not matches:
            self._repair(shard)
        record.seal, record.failed = seal(install.parts(shard)), False
        install.manifest.save(install.settings)

    def _matches(self, shard: ShardMap) -> bool:
        """Complete the shard, and say whether it has the source's sha256. Damage found on the way is mended."""
        install, mended = self._install, set()
        while True:
            with self._obtaining([(shard, part) for part in install.parts(shard)]) as results:
                outcome = _sha256(results)
            self._batch.commit()
            if isinstance(outcome, str):
                return outcome == install.manifest.shards[shard.name].sha256
            for damage in outcome:
                if damage.path in mended:
                    raise damage.error
                mended.add(damage.path)
            self._mend(outcome)

    def _mend(self, found: list[_Damage]) -> None:
        """Set the files aside. Spine files are fetched again here, and experts when they are next found missing."""
        self._install.drives.check()
        for damage in found:
            warn(f"{damage.path} is damaged, and is fetched again.")
            set_aside(self._install, damage.path)
        self._fetch_missing_units()

    def _obtaining(self, jobs: list[tuple[ShardMap, Part]]) -> AbstractContextManager[Iterator[memoryview | _Damage]]:
        """Each part's bytes, in order. A part is on disk once it has been obtained, so spilling it writes nothing."""

        def obtain(job: tuple[ShardMap, Part], slot: Slot) -> memoryview | _Damage:
            return self._obtain(*job, slot)

        def read_back(job: tuple[ShardMap, Part], slot: Slot) -> memoryview | _Damage:
            expert = job[1].expert
            if expert and self._install.experts.find(*expert) is None:
                self._batch.commit()
                self._install.experts.listing(expert[0])  # refreshes what `find` looks in
            return obtain(job, slot)

        return in_order(obtain, jobs, CONNECTIONS, lambda job, _: functools.partial(read_back, job))

    def _obtain(self, shard: ShardMap, part: Part, slot: Slot) -> memoryview | _Damage:
        """The part's bytes. A missing expert is fetched and stored."""
        store, span = self._install.experts, part.span
        if span is None and part.expert and (file := store.find(*part.expert)):  # it has arrived since the plan
            if file.kind == experts.CACHED:
                store.relabel(part.expert[0], file, experts.KEPT)
            span = self._install.locate_expert(*part.expert)
        if span is not None:
            try:
                return self._install.read_part(replace(part, span=span), slot)
            except DeltafinError as error:
                if part.expert is None or span.path.exists():
                    return _Damage(span.path, error)
        if part.expert is None:
            raise DeltafinError(f"A spine file went missing during the download; {self._install.repair}.")
        self._install.drives.check()
        filesystem.require_room(store.home(*part.expert), part.length, self._keep_free)
        data = self._fetch(shard.name, part.offset, part.length, slot)
        self._store_expert(*part.expert, data, self._crc32c(data))
        return data

    def _store_expert(self, layer: int, expert: int, data: memoryview, crc32c: int) -> None:
        store = self._install.experts
        store.write(self._batch, layer, store.new_file(layer, expert, crc32c, experts.KEPT), data)

    def _fetch(self, shard: str, offset: int, length: int, slot: Slot) -> memoryview:
        data = slot.take(length)
        self._remote.read(shard, offset, data, slot.cancel, self._bar.update)
        if slot.cancel.is_set():
            raise Cancelled
        return data

    def _repair(self, shard: ShardMap) -> None:
        """Fetch the parts again and compare them, since only the whole shard has a hash to say what is wrong."""
        manifest = self._install.manifest
        warn(f"{shard.name} does not match its sha256; looking for the part that arrived wrong.")
        manifest.shards[shard.name].failed, manifest.shards[shard.name].seal = True, None
        manifest.repairs += 1
        manifest.save(self._install.settings)
        for _ in range(_REPAIR_ROUNDS):
            self._remote.whole_path(shard.name).unlink(missing_ok=True)
            found = 0
            for found, _part in enumerate(self._replace_differing(shard), 1):
                if found <= _EARLY_CHECKS and self._matches(shard):
                    return
            if found > _EARLY_CHECKS and self._matches(shard):
                return
            if not found:
                break
        raise DeltafinError(
            f"{self._remote.address} keeps sending a {shard.name} that does not match its own sha256; "
            "point K3_HF_HOST at another source of the same revision and run this again."
        )

    def _replace_differing(self, shard: ShardMap) -> Iterator[None]:
        """Yield after each part that was stored otherwise than the source now sends it."""
        install = self._install
        before = records.digest(install.manifest.files)
        Metadata(install.settings, install.manifest, self._remote).fetch_rests(install.config, [shard.name])
        if records.digest(install.manifest.files) != before:
            yield
        parts = [part for part in install.parts(shard) if part.expert or part.unit is not None]
        with in_order(lambda p, slot: self._fetch(shard.name, p.offset, p.length, slot), parts, CONNECTIONS) as fresh:
            for part, data in zip(parts, fresh, strict=True):
                crc = self._crc32c(data)
                if part.span is None or crc == part.crc32c:
                    continue
                if part.expert:
                    part.span.path.unlink(missing_ok=True)
                    self._store_expert(*part.expert, data, crc)
                    self._batch.commit()
                elif part.unit is not None:
                    self._fetch_units([part.unit], distrusted=(shard.name, part.offset))
                yield


def _sha256(parts: Iterator[memoryview | _Damage]) -> str | list[_Damage]:
    """Take every part, and return their hash or, if any could not be read, one entry for each damaged file."""
    digest, damaged = hashlib.sha256(), {}
    for part in parts:
        if isinstance(part, _Damage):
            damaged[part.path] = part
        elif not damaged:
            digest.update(part)
    return list(damaged.values()) or digest.hexdigest()
