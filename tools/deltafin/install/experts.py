"""The experts of an install. Each layer has the released ones or 2-bit ones, downloaded or read in place.

A layer is changed from one to another in three steps: its new experts are stored beside the old, the manifest is
switched to them, and the old are deleted. So it is always whole, and only one layer at a time needs room twice.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar

from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.two_bit import RELEASE
from deltafin.console import ranges, say, size
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, two_bit
from deltafin.install.component import NO_SHA256, Component, Holdings, Need, Portion, SetupJob, Verification
from deltafin.install.expert_download import Download
from deltafin.install.expert_files import CACHED, KEPT, SET_ASIDE, ExpertStore
from deltafin.install.manifest import FOLDER, FULL, STREAM, rerun_setup
from deltafin.install.shares import WHOLE, Share, choose_layers
from deltafin.install.spine import SpineComponent
from deltafin.install.store import DOWNLOAD, Install, parts_digest, rest_name, span_of
from deltafin.settings import GB, command_line

WORKING_CACHE_TOKENS = 2  # a streaming install should have room for the experts of this many tokens


class ExpertsComponent(Component):
    title = "Experts"
    removable: ClassVar = {"experts": (DOWNLOAD,), "other-experts": (DOWNLOAD,)}

    def tidy(self) -> None:
        for store, layer in self.install.stored_layers():
            store.tidy(layer)
        self._delete_replaced()

    def plan(self, job: SetupJob) -> Need:
        """Go through the layers in the order of `fetch`, to find the peak that each drive holds on the way."""
        install, config, old = self.install, self.install.config, self.install.experts
        later = install.with_layers(job.target_manifest.two_bit_wanted) if job.changes_layers else install
        later.check_folder()
        store, folders, need = later.experts, install.drives.expert_dirs, Need()
        changes, grown, freed = self._changes(store, job), Counter[Path](), 0

        def on_disk(experts: Collection[int], nbytes: int) -> dict[Path, int]:
            counts = Counter(folders[expert % len(folders)] for expert in experts)
            return {folder: count * filesystem.on_disk(nbytes, folder) for folder, count in counts.items()}

        def download(layer: int, is_held: bool) -> int:
            """Count the layer's download into `need`, and return the bytes that are left to stream."""
            files, nbytes = store.files(layer), store.format(layer).nbytes
            usable = {file.expert for file in files if file.kind != SET_ASIDE}
            missing = job.target_manifest.share.experts(config, layer) - usable
            fetched = ({file.expert for file in files} - usable) | (missing if is_held else set())
            need.download += len(fetched) * nbytes
            grown.update(on_disk(fetched, nbytes))
            need.disk |= grown
            return len(missing - fetched) * nbytes

        for layer, downloads_first in changes.items():
            if downloads_first:
                download(layer, is_held=True)
            grown.subtract(on_disk(replaced := old.listing(layer), old.format(layer).nbytes))
            freed += old.bytes_of({layer: len(replaced)})
        others = [layer for layer in config.moe_layers if not (changes.get(layer) or store.is_in_place(layer))]
        left_bytes = sum(download(layer, layer in job.layers) for layer in others)
        cap = math.inf if install.settings.cache_gb is None else install.settings.cache_gb * GB
        working = store.bytes_of(dict.fromkeys(config.moe_layers, WORKING_CACHE_TOKENS * config.experts_per_token))
        cache = int(min(left_bytes, working, cap) / len(folders))
        need.later.update({folder: cache + grown[folder] - need.disk[folder] for folder in folders})
        if store.two_bit:
            need.notes.append(f"2-bit experts, which are lossy: {_described(store)}")
        if freed:
            need.name = f"the change of {_layers(changes)}"
            need.notes.append(f"Deleted: {size(freed)} of old experts, each layer's once its new ones are whole.")
        spare = self._spare_folders(store) if job.changes_layers else {}
        if spare_bytes := sum(file.stat().st_size for folder in spare for file in folder.glob("*")):
            need.notes.append(
                f"Deleted: {size(spare_bytes)} that an earlier setup stored for {_layers({*spare.values()})}."
            )
        if exact := {*old.two_bit, *spare.values()} - store.two_bit.keys():
            need.notes.append(f"Back to exact experts: {_layers(exact)}, since --two-bit takes the whole new list.")
        need.deleted = freed + spare_bytes
        return need

    def fetch(self, job: SetupJob) -> None:
        """Checking a shard can repair blocks of the spine, so the converted spines are mended only after it."""
        install, manifest = self.install, self.install.manifest
        wanted = two_bit.record_sums(install, manifest.two_bit_wanted if job.changes_layers else manifest.two_bit)
        if job.changes_layers:
            manifest.two_bit_next = wanted
            self._change_layers(job)
        Download(install, job, job.layers).run(install.shards)
        manifest.two_bit_source = job.gguf.note_source()
        job.remote.discard_whole_shards()
        if not manifest.folder:
            job.remote.note_source()
        install.save()
        SpineComponent(install).mend_conversions()

    def verify(self, verification: Verification) -> None:
        """This reads whole shards for their sha256, and so also reads the released spine."""
        install, store = self.install, self.install.experts
        for layer in install.config.moe_layers:
            files, usable = store.files(layer), store.listing(layer)
            for file in files:
                if file.expert not in usable:
                    verification.report(file.path, f"(expert {file.expert} of layer {layer}) was found damaged before")
            for file in usable.values():
                if file.has_wrong_size:
                    verification.report_damage(file.path, "has the wrong size")
            lacking = sorted(install.own_experts(layer) - {file.expert for file in files})
            if lacking and install.manifest.mode in (FULL, FOLDER) and not store.is_in_place(layer):
                named = ", ".join(map(str, lacking[:8])) + (f" and {len(lacking) - 8} more" if lacking[8:] else "")
                verification.report(store.home(layer, lacking[0]), f"lacks experts of layer {layer}: {named}")
        for shard in install.shards:
            self._verify_shard(shard, verification)
        for layer in store.two_bit:
            self._verify_two_bit(layer, verification)

    def status(self, holdings: Holdings) -> None:
        """What is missing counts as it will be once a change of layers is finished."""
        install, share, layers = self.install, self.install.manifest.share, self.install.config.moe_layers
        store, later, rows = install.experts, install.next_experts, holdings.rows
        changing = [layer for layer in layers if store.two_bit.get(layer) != later.two_bit.get(layer)]
        held = {layer: store.held(layer) for layer in layers}
        held_later = held | {layer: later.held(layer) for layer in changing}

        def portion(of: Share) -> Portion:
            wanted = {layer: of.experts(install.config, layer) for layer in layers}
            have = Counter({layer: len(wanted[layer] & held[layer]) for layer in layers})
            lack = Counter({layer: len(wanted[layer] - held_later[layer]) for layer in layers})
            total = sum(map(len, wanted.values()))
            return Portion(have.total(), total, store.bytes_of(have), later.bytes_of(lack))

        every = holdings.experts = portion(WHOLE)
        own = holdings.own_experts = portion(share)
        rows["experts"] = f"{size(every.bytes)}, {every.count:,} of {every.total:,}"
        if cached := sum(file.nbytes for n in layers for file in store.listing(n).values() if file.kind == CACHED):
            rows["experts"] += f", of which {size(cached)} is cache"
        if store.two_bit:
            revision = install.manifest.two_bit_source.get("revision")
            rows["2-bit"] = _described(store) + (f" at {revision}" if revision else "")
        if changing:
            rows["changing"] = f"{_layers(changing)}, to or from 2-bit experts: {command_line('setup')}"
            rows["or stop it"] = two_bit.stop_command(install.manifest)
        if share != WHOLE:
            rows["share"] = f"{share}, {own.count:,} of its {own.total:,} experts"
        outside = {n: len(held[n] - install.own_experts(n)) for n in layers if not store.is_in_place(n)}
        if others := store.bytes_of(outside):
            rows["outside it"] = f"{size(others)}, to free with: {command_line('setup')} --remove other-experts"

    def remove(self, part: str, layers: Collection[int] | None) -> int:
        """The "other-experts" are those outside the share, which an earlier share or a generation has left."""
        install, manifest, keeps_own = self.install, self.install.manifest, part == "other-experts"
        if manifest.has_two_bit:
            self._refuse_adopted("The exact experts are", f"{rerun_setup()} with --two-bit none to free the 2-bit ones")
        self._refuse_adopted("The experts are")
        if keeps_own and manifest.share == WHOLE:
            raise DeltafinError(
                f"This install's share is all the experts; {rerun_setup()} with a smaller --share first."
            )
        chosen, freed = choose_layers(install.config, layers), 0
        stored = [(store, n) for store, n in install.stored_layers() if n in chosen and not store.is_in_place(n)]
        if not stored:
            raise DeltafinError(
                "Those experts are in your GGUF files, which Deltafin never writes to; to do without those, "
                f"{rerun_setup()} with --two-bit none."
            )
        # Make it streaming, or the next setup would fetch them all again. A share streams only when asked to.
        if manifest.mode == FULL and not manifest.is_partial:
            manifest.mode = STREAM
        with filesystem.exclude_users(install.drives.expert_folders()), install.freeing_space():
            self._delete_replaced()
            for store, layer in stored:
                for folder in store.folders(layer):
                    filesystem.remove_leftovers(folder)
                for file in store.files(layer):
                    if not (keeps_own and file.expert in install.own_experts(layer)):
                        store.delete(file)
                        freed += file.nbytes
        if not keeps_own:
            when = "when a token needs them, or " if manifest.mode == STREAM else ""
            say(f"They are downloaded again {when}by `{command_line('fetch')}`.")
        return freed

    def _verify_shard(self, shard: ShardMap, verification: Verification) -> None:
        install, record = self.install, self.install.manifest.shards[shard.name]
        parts = install.parts(shard)
        stored = [part.stored for part in parts if part.stored]
        sha256 = record.sha256 if len(stored) == len(parts) else None
        matches = verification.read(stored, sha256)
        if sha256 is None:
            cause = "shards are not all here" if record.sha256 else NO_SHA256
            verification.count_unmatched(cause, sum(span_of(each).length for each in stored))
        elif matches is not None and (install.manifest.folder or install.is_intact(rest_name(shard.name))):
            record.failed, record.parts_digest = not matches, parts_digest(parts) if matches else None
            verification.shards_matched += matches
            with contextlib.suppress(OSError):  # a read-only drive can still be verified
                install.save()
        if record.failed:
            verification.problems.append(f"{shard.name} does not match the source's sha256.")

    def _verify_two_bit(self, layer: int, verification: Verification) -> None:
        store = self.install.experts
        try:
            spans = [store.locate(layer, expert) for expert in sorted(store.held(layer))]
        except DeltafinError as error:  # the checksums of a file that is read in place are lost
            if str(error) not in verification.problems:
                verification.problems.append(str(error))
            return
        if runs := [run for span in spans if span for run in span.runs or [span]]:
            verification.read(runs)
            cause = "layers have 2-bit experts, which have no sha256 of their own"
            verification.count_unmatched(cause, sum(run.length for run in runs))

    def _changes(self, new: ExpertStore, job: SetupJob) -> dict[int, bool]:
        """The layers that differ in `new`, each with whether it is downloaded before its switch, to stay on disk.

        Those that need no download come first, and then those that free the most room.
        """
        old, changes = self.install.experts, {}
        for layer in self.install.config.moe_layers:
            if old.two_bit.get(layer) != new.two_bit.get(layer):
                is_kept = any(file.kind == KEPT for file in old.files(layer))
                is_held = is_kept or (old.is_in_place(layer) and layer in job.layers)
                changes[layer] = is_held and not new.is_in_place(layer)

        def growth(layer: int) -> int:
            return new.format(layer).nbytes - (0 if old.is_in_place(layer) else old.format(layer).nbytes)

        return dict(sorted(changes.items(), key=lambda change: (change[1], growth(change[0]))))

    def _change_layers(self, job: SetupJob) -> None:
        install, manifest = self.install, self.install.manifest
        self._delete_replaced()
        if failed := [shard for shard in install.shards if manifest.shards[shard.name].failed]:
            # A repair is checked by the whole shard's sha256, so it comes first, while the exact experts are there.
            Download(install.with_layers({}), job, ()).run(failed)
        later = install.with_layers(manifest.two_bit_wanted)
        changes = self._changes(later.experts, job)
        self._switch([layer for layer, downloads in changes.items() if not downloads])
        for layer in filter(changes.get, changes):
            Download(later, job, [layer]).run([install.shard_of_layer[layer]])
            self._switch([layer])
        self._delete_replaced()
        manifest.two_bit_next = None
        install.save()

    def _switch(self, layers: list[int]) -> None:
        install, manifest, wanted = self.install, self.install.manifest, self.install.manifest.two_bit_wanted
        if not layers:
            return
        with excluding_models(install):
            stay = {layer: each for layer, each in manifest.two_bit.items() if layer not in layers}
            manifest.two_bit = stay | {layer: wanted[layer] for layer in layers if layer in wanted}
            install.save()
        install.experts = install.with_layers(manifest.two_bit).experts
        self._delete_replaced()

    def _delete_replaced(self) -> None:
        """During a change, delete the folders of experts that a layer neither has nor is to have.

        At other times they stay: if the manifest was lost and made again, they may be what the user still wants.
        """
        if self.install.manifest.two_bit_next is not None:
            for folder in self._spare_folders(self.install.next_experts):
                filesystem.delete(folder)

    def _spare_folders(self, new: ExpertStore) -> dict[Path, int]:
        """The folders of experts that a layer has neither now nor in `new`, with that layer."""
        old = self.install.experts
        layers = {old.stem(layer): layer for layer in self.install.config.moe_layers}
        used = {store.folder_name(layer) for store in (old, new) for layer in layers.values()}
        return {
            parent / name: layers[stem]
            for parent in self.install.drives.expert_folders()
            for name in filesystem.names_in(parent)
            if name not in used and (stem := ".".join(name.split(".")[:2])) in layers and stem != name
        }


def excluding_models(install: Install) -> contextlib.ExitStack:
    """A running model has its layers' experts in its identity and its caches, so they must not change under it."""
    try:
        return filesystem.exclude_users([install.layers_lock])
    except DeltafinError:
        raise DeltafinError(
            f"The model in {install.settings.root} is in use by a running server, worker or other command, so its "
            "layers cannot change; stop that, and run this again, which keeps what is done."
        ) from None


def _layers(layers: Collection[int]) -> str:
    return f"{'layers' if len(layers) > 1 else 'layer'} {ranges(layers)}"


def _described(store: ExpertStore) -> str:
    """Its 2-bit layers, and where they come from."""
    places = dict.fromkeys(each.folder for each in store.two_bit.values())
    origins = (f"read in place from {folder}" if folder else f"from {RELEASE.repository}" for folder in places)
    return f"{_layers(store.two_bit)}, {' and '.join(origins)}"
