"""The bulk download: the spine first, then each shard's experts, hashing the shard as they arrive."""

import contextlib
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.weights import Span, StoredTensor
from deltafin.console import progress, warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.install import experts, filesystem, records, spine
from deltafin.install.metadata import Metadata
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order
from deltafin.install.remote import Remote
from deltafin.install.shards import Part
from deltafin.install.store import Install
from deltafin.install.verify import seal, set_aside

_REPAIR_ROUNDS = 2
_EARLY_CHECKS = 3  # a repair hashes the shard again after each of its first finds, to stop as soon as it can


class _LocalDamage(Exception):
    def __init__(self, path: Path, error: Exception) -> None:
        self.path = path
        self.error = error


class Download:
    """`keep_free` is the number of bytes to leave free on every drive."""

    def __init__(self, install: Install, remote: Remote, keep_free: int) -> None:
        self._install = install
        self._crc32c = install.crc32c  # builds the C library, or fails, before any weight is fetched
        self._remote = remote
        self._keep_free = keep_free
        self._bar = tqdm(disable=True)

    def run(self, layers: Collection[int], total_bytes: int) -> None:
        """Complete the spine and the experts of `layers`, and fetch again whatever was set aside as damaged."""
        install = self._install
        for layer in layers:  # at once, so that nothing the plan counted on is evicted meanwhile
            self._keep_cached(layer)
        with progress("Spine", total_bytes, disable=not total_bytes, smoothing=0.02) as self._bar:
            self._fetch_units([unit for unit in install.units if install.bf16.open(unit) is None])
            for number, shard in enumerate(install.shards, 1):
                self._bar.set_description(f"Shard {number}/{len(install.shards)}", refresh=False)
                self._finish_shard(shard, layers)
                while not all(self._keep_cached(layer) for layer in shard.experts if layer in layers):
                    self._finish_shard(shard, layers)  # a generation cached an expert, and has evicted it again
                self._remote.whole_path(shard.name).unlink(missing_ok=True)
        self._remote.discard_whole_shards()

    def _keep_cached(self, layer: int) -> bool:
        """Make the layer's cached experts permanent, and say whether it is then complete."""
        store = self._install.experts
        for file in store.listing(layer).values():
            if file.kind == experts.CACHED:
                store.relabel(layer, file, experts.KEPT)
        kept = sum(file.kind == experts.KEPT for file in store.listing(layer).values())
        return kept == self._install.config.experts_in(layer)

    def _fetch_units(self, units: list[int], distrusted: Span | None = None) -> None:
        """Write the units' files, taking from an older copy every block that is still good."""
        install = self._install
        plans = {unit: self._plan_unit(unit) for unit in units}
        jobs = (
            (block.span, old.block(index).span if old else None)
            for plan in plans.values()
            for source, old in plan
            for index, block in enumerate(source.blocks)
        )

        def get(job: tuple[Span, Span | None], slot: Slot) -> memoryview:
            source, old = job
            if old is not None and old != distrusted:
                with contextlib.suppress(DeltafinError):
                    return slot.read(install.reader, old)
            return self._fetch(source.path.name, source.offset, source.length, slot)

        with in_order(get, jobs, CONNECTIONS) as blocks:
            for unit, plan in plans.items():
                install.drives.check()
                needed = spine.file_bytes(install.config, unit, "bf16")
                filesystem.require_room(install.bf16.folders[0], needed, self._keep_free)
                with install.bf16.write(unit, self._crc32c) as writer:
                    for source, _ in plan:
                        writer.add(source, blocks)

    def _plan_unit(self, unit: int) -> list[tuple[StoredTensor, StoredTensor | None]]:
        sources = self._install.source_tensors(unit)
        old = self._install.bf16.open(unit) or self._install.bf16.open(unit, spine.DAMAGED)
        if old is None:
            return [(source, None) for source in sources]
        return [(replace(s, block_rows=o.block_rows), o) for s, o in zip(sources, old.tensors, strict=True)]

    def _finish_shard(self, shard: ShardMap, layers: Collection[int]) -> None:
        install, record = self._install, self._install.manifest.shards[shard.name]
        damaged = {(n, f.expert) for n in shard.experts for f in install.experts.files(n) if f.kind == experts.DAMAGED}
        parts = install.parts(shard)
        missing = [part for part in parts if part.span is None]
        wanted = [p for p in missing if p.expert and (p.expert[0] in layers or p.expert in damaged or record.failed)]
        can_check = record.sha256 is not None and len(wanted) == len(missing)
        if wanted and (record.seal or not can_check):  # an old seal may spare reading the whole shard again
            self._hash_parts(shard, wanted)
            parts = install.parts(shard)
        if can_check and seal(parts) != record.seal:
            if not self._matches(shard):
                self._repair(shard)
            record.seal, record.failed = seal(install.parts(shard)), False
            install.manifest.save(install.settings)
        for layer in shard.experts:
            install.experts.drop_spares(layer)

    def _matches(self, shard: ShardMap) -> bool:
        """Complete the shard, and say whether it has the source's sha256. Damage found on the way is mended."""
        install, mended = self._install, set()
        while True:
            try:
                return self._hash_parts(shard, install.parts(shard)) == install.manifest.shards[shard.name].sha256
            except _LocalDamage as damage:
                install.drives.check()
                if damage.path in mended:
                    raise damage.error from None
                warn(f"{damage.path} is damaged, and is fetched again.")
                mended.add(damage.path)
                set_aside(install, damage.path)
                self._fetch_units([unit for unit in install.units if install.bf16.open(unit) is None])

    def _hash_parts(self, shard: ShardMap, parts: list[Part]) -> str:
        digest = hashlib.sha256()
        with in_order(lambda part, slot: self._obtain(shard, part, slot), parts, CONNECTIONS) as results:
            for data in results:
                digest.update(data)
        return digest.hexdigest()

    def _obtain(self, shard: ShardMap, part: Part, slot: Slot) -> memoryview:
        """The part's bytes. A missing expert is fetched and stored."""
        store, span = self._install.experts, part.span
        if span is None and part.expert and (file := store.find(*part.expert)):  # a generation has just cached it
            store.relabel(part.expert[0], file, experts.KEPT)
            span = self._install.locate_expert(*part.expert)
        if span is not None:
            try:
                return slot.read(self._install.reader, span)
            except DeltafinError as error:
                if part.expert is None or span.path.exists():
                    raise _LocalDamage(span.path, error) from None
        if part.expert is None:
            raise DeltafinError(f"A spine file went missing during the download; {self._install.repair}.")
        self._install.drives.check()
        filesystem.require_room(store.home(*part.expert), part.length, self._keep_free)
        data = self._fetch(shard.name, part.offset, part.length, slot)
        store.write(*part.expert, data, self._crc32c(data), experts.KEPT)
        return data

    def _fetch(self, shard: str, offset: int, length: int, slot: Slot) -> memoryview:
        data = slot.take(length)
        self._remote.read(shard, offset, data, slot.cancel, self._bar.update)
        if slot.cancel.is_set():
            raise Cancelled
        return data

    def _repair(self, shard: ShardMap) -> None:
        """Only the whole shard has a hash, so the wrong part is found by fetching parts again and comparing."""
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
                if part.span is None or crc == part.span.crc32c:
                    continue
                if part.expert:
                    part.span.path.unlink(missing_ok=True)
                    install.experts.write(*part.expert, data, crc, experts.KEPT)
                elif part.unit is not None:
                    self._fetch_units([part.unit], distrusted=part.span)
                yield
