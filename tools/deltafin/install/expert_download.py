"""Downloading experts, and the check of each shard against the source's sha256 as its experts arrive.

The experts of all shards go through one pipeline, so no connection waits for another at the end of a shard.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from deltafin.checkpoint.header import ShardMap
from deltafin.console import warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.files import WriteBatch, ignore
from deltafin.install.component import SetupJob
from deltafin.install.expert_files import CACHED, KEPT, SET_ASIDE
from deltafin.install.metadata import MetadataComponent
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order
from deltafin.install.remote import Remote
from deltafin.install.spine import SpineComponent
from deltafin.install.store import Install, Part, parts_digest

_EARLY_CHECKS = 3  # a repair hashes the shard again after each of its first finds, to stop as soon as it can


@dataclass(frozen=True)
class _Damage:
    """A stored part that does not read back as it was written."""

    path: Path
    error: DeltafinError


_Bytes = memoryview | _Damage


@dataclass(frozen=True)
class _ShardPlan:
    shard: ShardMap
    parts: list[Part]  # to fetch or read, in order
    can_check: bool  # the source gives a sha256, and the shard will be complete
    is_whole: bool  # `parts` are all of the shard's, so their hash is that sha256


class Download:
    """It completes the share's experts of `layers`. `gguf` is the source of the 2-bit ones."""

    def __init__(self, install: Install, job: SetupJob, gguf: Remote, layers: Collection[int]) -> None:
        self.install = install
        self._job = job
        self._gguf = gguf
        self._layers = [layer for layer in layers if not install.experts.is_in_place(layer)]
        self._batch = WriteBatch()

    def run(self, shards: list[ShardMap]) -> None:
        """Go through the layers of those shards. Whatever was set aside there as damaged is fetched again too."""
        for layer in self._layers:  # first, so that a generation cannot evict an expert that the plan counted on
            self._keep_cached(layer)
        with self._batch:
            while shards:  # again only for an expert that a generation cached meanwhile, and that is gone or damaged
                if not self.install.manifest.folder:
                    self._fetch_shards([self._plan_shard(shard) for shard in shards])
                self._fetch_two_bit([n for shard in shards for n in shard.experts if n in self.install.experts.two_bit])
                lacking = {layer for layer in self._layers if not self._keep_cached(layer)}
                shards = [shard for shard in shards if lacking.intersection(shard.experts)]

    def _wanted(self, layer: int) -> set[int]:
        """Whether or not they are on disk."""
        damaged = {file.expert for file in self.install.experts.files(layer) if file.kind == SET_ASIDE}
        return damaged.union(self.install.own_experts(layer) if layer in self._layers else ())

    def _fetch_two_bit(self, layers: list[int]) -> None:
        """Only whole GGUF files have a sha256, and the rest of them is not fetched, so nothing is hashed here."""
        install, store = self.install, self.install.experts

        def obtain(expert: tuple[int, int], slot: Slot) -> None:
            install.drives.check()
            self._job.require_room(store.home(*expert), len(data := slot.take(store.format(expert[0]).nbytes)))
            self._gguf.read_runs(install.source_runs(*expert), data, slot.cancel, self._job.bar.update)
            if slot.cancel.is_set():
                raise Cancelled
            self._store_expert(*expert, data)

        missing = [(n, expert) for n in layers for expert in sorted(self._wanted(n) - install.held_experts(n))]
        with in_order(obtain, missing, CONNECTIONS, lambda *_: ignore) as results:
            for (layer, _), _ in zip(missing, results, strict=True):
                self._job.bar.set_description(f"2-bit layer {layer}", refresh=False)
        self._batch.commit()
        for layer in layers:
            store.drop_spares(layer)

    def _keep_cached(self, layer: int) -> bool:
        """Make the share's cached experts in the layer permanent, and say whether it is then complete there."""
        store, own = self.install.experts, self.install.own_experts(layer)
        for file in store.listing(layer).values():
            if file.kind == CACHED and file.expert in own:
                store.relabel(layer, file, KEPT)
        return own <= {file.expert for file in store.listing(layer).values() if file.kind == KEPT}

    def _plan_shard(self, shard: ShardMap) -> _ShardPlan:
        install, record = self.install, self.install.manifest.shards[shard.name]
        asked = {layer: self._wanted(layer) for layer in shard.experts if layer not in install.experts.two_bit}
        parts = install.parts(shard)
        missing = [part for part in parts if part.span is None]
        wanted = [
            p
            for p in missing
            if p.expert and p.expert[0] in asked and (p.expert[1] in asked[p.expert[0]] or record.failed)
        ]
        can_check = record.sha256 is not None and len(wanted) == len(missing)
        # A shard that matched before is not read again if the fetched parts restore its parts_digest.
        is_whole = can_check and record.parts_digest is None
        return _ShardPlan(shard, parts if is_whole else wanted, can_check, is_whole)

    def _fetch_shards(self, plans: list[_ShardPlan]) -> None:
        with self._obtaining([(plan.shard, part) for plan in plans for part in plan.parts]) as results:
            for number, plan in enumerate(plans, 1):
                self._job.bar.set_description(f"Shard {number}/{len(plans)}", refresh=False)
                outcome = _sha256(itertools.islice(results, len(plan.parts)))
                self._batch.commit()
                if isinstance(outcome, list):
                    self._mend(outcome)
                if plan.can_check:
                    self._check_shard(plan.shard, outcome if plan.is_whole and isinstance(outcome, str) else None)
                for layer in plan.shard.experts:
                    self.install.experts.drop_spares(layer)
                self._job.remote.whole_path(plan.shard.name).unlink(missing_ok=True)

    def _check_shard(self, shard: ShardMap, sha256: str | None) -> None:
        """Record that a complete shard matches, repairing it if need be. `sha256` is its hash, if known."""
        install, record = self.install, self.install.manifest.shards[shard.name]
        if parts_digest(install.parts(shard)) == record.parts_digest:
            return
        matches = self._matches(shard) if sha256 is None else sha256 == record.sha256
        if not matches:
            self._repair(shard)
        record.parts_digest, record.failed = parts_digest(install.parts(shard)), False
        install.save()

    def _matches(self, shard: ShardMap) -> bool:
        """Complete the shard, and say whether it has the source's sha256. Damage found on the way is mended."""
        install, mended = self.install, set()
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
        self.install.drives.check()
        for damage in found:
            warn(f"{damage.path} is damaged, and is fetched again.")
            self.install.drives.set_aside(damage.path)
        SpineComponent(self.install).fetch(self._job)

    def _obtaining(self, items: list[tuple[ShardMap, Part]]) -> AbstractContextManager[Iterator[_Bytes]]:
        """Each part's bytes, in order. A part is on disk once it has been obtained, so spilling it writes nothing."""

        def read_back(item: tuple[ShardMap, Part], slot: Slot) -> _Bytes:
            expert = item[1].expert
            if expert and self.install.experts.find(*expert) is None:
                self._batch.commit()
                self.install.experts.listing(expert[0])  # refreshes what `find` looks in
            return self._obtain(item, slot)

        return in_order(self._obtain, items, CONNECTIONS, lambda item, _: partial(read_back, item))

    def _obtain(self, item: tuple[ShardMap, Part], slot: Slot) -> _Bytes:
        """The part's bytes. A missing expert is fetched and stored."""
        shard, part = item
        store, span = self.install.experts, part.span
        if span is None and part.expert and (file := store.find(*part.expert)):  # it has arrived since the plan
            if file.kind == CACHED:
                store.relabel(part.expert[0], file, KEPT)
            span = self.install.locate_expert(*part.expert)
        if span is not None:
            try:
                return self.install.read_part(replace(part, span=span), slot)
            except DeltafinError as error:
                if part.expert is None or span.path.exists():
                    return _Damage(span.path, error)
        if part.expert is None:
            raise DeltafinError(f"A spine file went missing during the download; {self.install.repair}.")
        self.install.drives.check()
        self._job.require_room(store.home(*part.expert), part.length)
        self._store_expert(*part.expert, data := self._job.fetch(shard.name, part.offset, part.length, slot))
        return data

    def _store_expert(self, layer: int, expert: int, data: memoryview) -> None:
        store = self.install.experts
        store.write(self._batch, layer, store.new_file(layer, expert, self.install.crc32c(data), KEPT), data)

    def _repair(self, shard: ShardMap) -> None:
        """Fetch the parts again and compare them, since only the whole shard has a hash to say what is wrong."""
        record, remote = self.install.manifest.shards[shard.name], self._job.remote
        warn(f"{shard.name} does not match its sha256; looking for the part that arrived wrong.")
        record.failed, record.parts_digest = True, None
        self.install.manifest.repairs += 1
        self.install.save()
        remote.whole_path(shard.name).unlink(missing_ok=True)
        for _ in remote.attempts(shard.name):
            found = 0
            for found, _part in enumerate(self._replace_differing(shard), 1):
                if found <= _EARLY_CHECKS and self._matches(shard):
                    return
            if found > _EARLY_CHECKS and self._matches(shard):
                return
            if not found:
                raise remote.keeps_sending_wrong(shard.name)

    def _replace_differing(self, shard: ShardMap) -> Iterator[None]:
        """Yield after each part that was stored otherwise than the source now sends it."""
        install, job, before = self.install, self._job, dict(self.install.manifest.files)
        MetadataComponent(install).fetch_rests(job.remote, [shard.name])
        if install.manifest.files != before:
            yield
        parts = [part for part in install.parts(shard) if part.expert or part.unit is not None]
        with in_order(lambda p, slot: job.fetch(shard.name, p.offset, p.length, slot), parts, CONNECTIONS) as fresh:
            for part, data in zip(parts, fresh, strict=True):
                if part.span is None or install.crc32c(data) == part.crc32c:
                    continue
                if part.expert:
                    part.span.path.unlink(missing_ok=True)
                    self._store_expert(*part.expert, data)
                    self._batch.commit()
                elif part.unit is not None:
                    SpineComponent(install).fetch_units(job, [part.unit], distrusted=(shard.name, part.offset))
                yield


def _sha256(parts: Iterator[_Bytes]) -> str | list[_Damage]:
    """Take every part, and return their hash or, if any could not be read, one entry for each damaged file."""
    sha256, damaged = hashlib.sha256(), {}
    for part in parts:
        if isinstance(part, _Damage):
            damaged[part.path] = part
        elif not damaged:
            sha256.update(part)
    return list(damaged.values()) or sha256.hexdigest()
