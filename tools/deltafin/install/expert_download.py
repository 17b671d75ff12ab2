"""Downloading experts, and the check of each shard against the source's sha256 as its experts arrive.

The experts of all shards go through one pipeline, so no connection waits for another at the end of a shard.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from deltafin.checkpoint.header import ShardMap
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.files import WriteBatch
from deltafin.install.component import SetupJob
from deltafin.install.expert_files import CACHED, KEPT, SET_ASIDE
from deltafin.install.metadata import MetadataComponent
from deltafin.install.pipeline import CONNECTIONS, Slot, already_stored, in_order
from deltafin.install.spine import SpineComponent
from deltafin.install.store import Install, Part, parts_digest, span_of

_EARLY_CHECKS = 3  # a repair hashes the shard again after each of its first finds, to stop as soon as it can


class _Damage(NamedTuple):
    """A stored part that does not read back as it was written."""

    path: Path
    error: DeltafinError


class _ShardPlan(NamedTuple):
    parts: list[Part]  # to fetch or read, in order
    can_check: bool  # the source gives a sha256, and the shard will be complete
    is_whole: bool  # `parts` are all of the shard's, so their hash is that sha256


class Download:
    """Fetches the missing experts of the install's share in `layers`, released or 2-bit."""

    def __init__(self, install: Install, job: SetupJob, layers: Collection[int]) -> None:
        self._install = install
        self._store = install.experts
        self._job = job
        self._gguf = job.gguf  # a cached property, which several threads must not make at once
        self._layers = [layer for layer in layers if not self._store.is_in_place(layer)]
        self._batch = WriteBatch()

    def run(self, shards: list[ShardMap]) -> None:
        """Go through the layers of those shards. Whatever was set aside there as damaged is fetched again too."""
        for layer in self._layers:  # first, so that a generation cannot evict an expert that the plan counted on
            self._keep_cached(layer)
        with self._batch:
            while shards:  # again only for an expert that a generation cached meanwhile, and that is gone or damaged
                if not self._install.manifest.folder:
                    self._fetch_shards(shards)
                self._fetch_two_bit([n for shard in shards for n in shard.experts if n in self._store.two_bit])
                lacking = {layer for layer in self._layers if not self._keep_cached(layer)}
                shards = [shard for shard in shards if lacking.intersection(shard.experts)]

    def _wanted(self, layer: int) -> set[int]:
        """The experts that the layer must end up with, whether or not they are on disk now."""
        damaged = {file.expert for file in self._store.files(layer) if file.kind == SET_ASIDE}
        return damaged.union(self._install.own_experts(layer) if layer in self._layers else ())

    def _keep_cached(self, layer: int) -> bool:
        """Make the share's cached experts in the layer permanent, and say whether it is then complete there."""
        store, own = self._store, self._install.own_experts(layer)
        for file in store.listing(layer).values():
            if file.kind == CACHED and file.expert in own:
                store.relabel(file, KEPT)
        return own <= {file.expert for file in store.listing(layer).values() if file.kind == KEPT}

    def _fetch_expert(self, layer: int, expert: int, slot: Slot) -> memoryview:
        install, job = self._install, self._job
        source = install.expert_source(layer, expert)
        remote = self._gguf if layer in self._store.two_bit else job.remote
        install.drives.check()
        job.require_room(self._store.home(layer, expert), source.length)
        self._write_expert(layer, expert, data := remote.fetch(source, slot, job.bar.update))
        return data

    def _write_expert(self, layer: int, expert: int, data: memoryview) -> None:
        self._store.write(self._batch, self._store.new_file(layer, expert, self._install.crc32c(data), KEPT), data)

    def _fetch_two_bit(self, layers: list[int]) -> None:
        """Only whole GGUF files have a sha256, and the rest of them is not fetched, so nothing is hashed here."""

        def fetch(expert: tuple[int, int], slot: Slot) -> int:
            self._fetch_expert(*expert, slot)
            return expert[0]

        missing = [(n, expert) for n in layers for expert in sorted(self._wanted(n) - self._store.held(n))]
        with in_order(fetch, missing, CONNECTIONS, already_stored) as results:
            for layer in results:
                self._job.bar.set_description(f"2-bit layer {layer}", refresh=False)
        self._batch.commit()
        for layer in layers:
            self._store.drop_spares(layer)

    def _plan_shard(self, shard: ShardMap) -> _ShardPlan:
        record, parts = self._install.manifest.shards[shard.name], self._install.parts(shard)
        exact = [layer for layer in shard.experts if layer not in self._store.two_bit]
        # A repair needs the whole shard, whatever the share is.
        asked = {(n, e) for n in exact for e in (range(len(shard.experts[n])) if record.failed else self._wanted(n))}
        missing = [part for part in parts if not part.stored]
        wanted = [part for part in missing if part.expert in asked]
        can_check = record.sha256 is not None and len(wanted) == len(missing)
        # A shard that matched before is not read again if the fetched parts restore its parts_digest.
        is_whole = can_check and record.parts_digest is None
        return _ShardPlan(parts if is_whole else wanted, can_check, is_whole)

    def _fetch_shards(self, shards: list[ShardMap]) -> None:
        plans = list(map(self._plan_shard, shards))
        with self._obtaining([part for plan in plans for part in plan.parts]) as results:
            for number, (shard, plan) in enumerate(zip(shards, plans, strict=True), 1):
                self._job.bar.set_description(f"Shard {number}/{len(plans)}", refresh=False)
                sha256 = self._hash_or_mend(itertools.islice(results, len(plan.parts)), set())
                if plan.can_check:
                    self._check_shard(shard, sha256 if plan.is_whole else None)
                for layer in shard.experts:
                    self._store.drop_spares(layer)
                self._job.remote.discard_whole(shard.name)

    def _obtaining(self, parts: list[Part]) -> AbstractContextManager[Iterator[memoryview | _Damage]]:
        """Each part's bytes, in order. A part is on disk once it has been obtained, so spilling it writes nothing."""

        def read_back(part: Part, slot: Slot) -> memoryview | _Damage:
            if part.expert and self._store.find(*part.expert) is None:
                self._batch.commit()
                self._store.listing(part.expert[0])  # refreshes what `find` looks in
            return self._obtain(part, slot)

        return in_order(self._obtain, parts, CONNECTIONS, lambda part, _: partial(read_back, part))

    def _obtain(self, part: Part, slot: Slot) -> memoryview | _Damage:
        """The part's bytes. A missing expert is fetched and stored."""
        stored = part.stored
        if not stored and part.expert and (file := self._store.find(*part.expert)):  # it has arrived since the plan
            if file.kind == CACHED:
                self._store.relabel(file, KEPT)
            stored = self._store.locate(*part.expert)
        if stored:
            try:
                return self._install.read(stored, slot)
            except DeltafinError as error:
                if part.expert is None or span_of(stored).path.exists():
                    return _Damage(span_of(stored).path, error)
        if part.expert is None:
            raise DeltafinError(f"A spine file went missing during the download; {self._install.repair}.")
        return self._fetch_expert(*part.expert, slot)

    def _hash_or_mend(self, parts: Iterator[memoryview | _Damage], mended: set[Path]) -> str | None:
        """Take every part, and return their sha256. If files are damaged, set those aside and return None.

        Spine files are fetched again here, and experts when they are next found missing. `mended` collects the damaged
        files, and one that is damaged a second time is an error.
        """
        sha256, damaged = hashlib.sha256(), {}
        for part in parts:
            if isinstance(part, _Damage):
                damaged[part.path] = part.error
            elif not damaged:
                sha256.update(part)
        self._batch.commit()
        if not damaged:
            return sha256.hexdigest()
        if again := damaged.keys() & mended:
            raise damaged[min(again)]
        mended.update(damaged)
        self._install.drives.check()
        for path in damaged:
            warn(f"{path} is damaged, and is fetched again.")
            self._install.drives.set_aside(path)
        SpineComponent(self._install).fetch(self._job)
        return None

    def _check_shard(self, shard: ShardMap, sha256: str | None) -> None:
        """Record that a complete shard matches, repairing it if need be. `sha256` is its hash, if known."""
        install, record = self._install, self._install.manifest.shards[shard.name]
        if parts_digest(install.parts(shard)) == record.parts_digest:
            return
        if (sha256 or self._hash(shard)) != record.sha256:
            self._repair(shard)
        record.parts_digest, record.failed = parts_digest(install.parts(shard)), False
        install.save()

    def _hash(self, shard: ShardMap) -> str:
        """Complete the shard, and return its sha256. Damage found on the way is mended."""
        mended: set[Path] = set()
        while True:
            with self._obtaining(self._install.parts(shard)) as results:
                if sha256 := self._hash_or_mend(results, mended):
                    return sha256

    def _repair(self, shard: ShardMap) -> None:
        """Fetch the parts again and compare them, since only the whole shard has a hash to say what is wrong."""
        record, remote = self._install.manifest.shards[shard.name], self._job.remote
        warn(f"{shard.name} does not match its sha256; looking for the part that arrived wrong.")
        record.failed, record.parts_digest = True, None
        self._install.manifest.repairs += 1
        self._install.save()
        remote.discard_whole(shard.name)
        for _ in remote.attempts(shard.name):
            found = 0
            for found, _part in enumerate(self._replace_differing(shard), 1):
                if found <= _EARLY_CHECKS and self._hash(shard) == record.sha256:
                    return
            if found > _EARLY_CHECKS and self._hash(shard) == record.sha256:
                return
            if not found:
                raise remote.keeps_sending_wrong(shard.name)

    def _replace_differing(self, shard: ShardMap) -> Iterator[None]:
        """Yield after each part that was stored otherwise than the source now sends it."""
        install, job, before = self._install, self._job, dict(self._install.manifest.files)
        MetadataComponent(install).fetch_rests(job.remote, [shard.name])
        if install.manifest.files != before:
            yield
        parts = [part for part in install.parts(shard) if part.expert or part.unit is not None]
        with in_order(job.fetch, [part.source for part in parts], CONNECTIONS) as fresh:
            for part, data in zip(parts, fresh, strict=True):
                if not part.stored or install.crc32c(data) == part.crc32c:
                    continue
                if part.expert:
                    span_of(part.stored).path.unlink(missing_ok=True)
                    self._write_expert(*part.expert, data)
                    self._batch.commit()
                elif part.unit is not None:
                    SpineComponent(install).fetch_units(job, [part.unit], distrusted=part.source)
                yield
