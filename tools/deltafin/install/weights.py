"""An install as the engine sees it. If it streams, the experts that are not on disk are fetched when needed."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from deltafin import host
from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.weights import Span, StoredTensor, VisionWeights, Weights, hash_checkpoint
from deltafin.console import no_progress, progress, say, size, warn_once
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.expert_files import CACHED, LOW_DISK_BYTES, ExpertCache
from deltafin.install.manifest import Manifest, digest, optional_record, rerun_setup, write_record
from deltafin.install.pipeline import Slot, read_through
from deltafin.install.plan import download_time
from deltafin.install.remote import OUTAGE_S, Remote, gguf_remote
from deltafin.install.shares import WHOLE
from deltafin.install.spine import older_int4_advice, older_int4_units
from deltafin.install.spine_file import checksum_digest
from deltafin.install.store import TEXT_FILES, Install, Part, cut, rest_name
from deltafin.install.two_bit import stop_command
from deltafin.install.vision import VisionComponent
from deltafin.settings import AUTO_ORDER, SpineKind, command_line, config_command, convert_command

_ADVISED_MARKER = ".better-int4-suggested"


class InstalledExperts(Weights):
    """All that a worker needs. A worker fetches nothing, since another machine may hold what it lacks."""

    def __init__(self, install: Install, streams: bool = False) -> None:
        self._install, self._streams = install, streams
        filesystem.hold_folders(self, [install.layers_lock])
        if (Manifest.load(install.settings) or install.manifest).two_bit != install.manifest.two_bit:
            raise DeltafinError("Setup has just changed which layers have 2-bit experts; start again.")
        install.check_folder()
        for name in TEXT_FILES:
            install.require_intact(name)
        for name, record in install.manifest.shards.items():
            if record.failed:
                raise DeltafinError(
                    f"The stored {name} does not match the source's sha256; {rerun_setup()} to repair it."
                )
        self.config = install.config
        self.folder = install.meta_dir
        self.repair = install.repair
        self.label = str(install.manifest.folder or f"the install in {install.settings.root}")
        self.spine = SpineKind.BF16
        # Empty for exact experts, so that their identity stays the one under which users have saved their work.
        self._two_bit = [f"{layer} {each.tag}" for layer, each in sorted(install.manifest.two_bit.items())]
        self.identity = digest([install.manifest.checkpoint, install.manifest.repairs, *self._two_bit])
        self._stream = _ExpertStream(install)
        if not streams or install.settings.hf_offline:  # otherwise a removed expert is simply fetched again
            filesystem.hold_folders(self, install.drives.expert_folders())

    def tensors(self, unit: int) -> list[StoredTensor]:
        raise DeltafinError(f"Only the experts of {self.label} were opened, and not its spine.")

    def expert_format(self, layer: int) -> ExpertFormat:
        return self._install.experts.format(layer)

    def locate_expert(self, layer: int, expert: int) -> Span | None:
        if self._install.experts.is_in_place(layer):
            return self._install.locate_expert(layer, expert)
        file = self._install.experts.find(layer, expert)
        if file and file.kind == CACHED:
            self._stream.cache.touch(file)
        return file and file.span

    def fetch_expert(self, layer: int, expert: int, into: memoryview, cancel: threading.Event) -> None:
        manifest = self._install.manifest
        if self._install.experts.is_in_place(layer):
            self._install.check_folder()
            return super().fetch_expert(layer, expert, into, cancel)
        if self._read_if_arrived(layer, expert, into):
            return None
        if not manifest.streams and expert not in self._install.own_experts(layer):
            raise DeltafinError(
                f"Expert {expert} of layer {layer} is not in share {manifest.share}, which {self.label} holds; "
                f"{_other_shares_advice()}."
            )
        if not self._streams:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} has gone from {self.label}; if its share has changed, restart "
                f"Deltafin there, and otherwise {rerun_setup()}."
            )
        self._stream.download(layer, expert, into, cancel)

    def held_experts(self, layer: int) -> frozenset[int]:
        return self._install.experts.held(layer)

    @cached_property
    def checkpoint_hash(self) -> str:
        return hash_checkpoint(self.folder, _shard_hashes(self._install))

    def close(self) -> None:
        filesystem.release_folders(self)
        self._stream.close()

    def _read_if_arrived(self, layer: int, expert: int, into: memoryview) -> bool:
        """Look on disk once more, since another process may have fetched, renamed or moved the expert."""
        if file := self._install.experts.listing(layer).get(expert):
            with contextlib.suppress(OSError):
                data = file.path.read_bytes()
                if len(data) == file.nbytes and self._install.crc32c(data) == file.crc32c:
                    into[:] = data
                    return True
        return False


class InstalledWeights(InstalledExperts):
    """The experts, the spine that is to run, and the vision weights."""

    def __init__(self, install: Install) -> None:
        manifest, settings = install.manifest, install.settings
        super().__init__(install, manifest.streams)
        self.may_download = manifest.may_download(settings)
        self._notices: list[str] = []
        self.spine, self._units = self._choose_spine()
        self.spine_is_older = self.spine is SpineKind.INT4 and bool(older_int4_units(install))
        digests = [checksum_digest(tensors) for tensors in self._units]
        self.identity = digest([manifest.checkpoint, manifest.repairs, self.spine.values, digests, *self._two_bit])
        if manifest.two_bit_wanted != manifest.two_bit:
            self._notices.append(
                f"A change of the 2-bit layers is unfinished; to finish it, stop this and {rerun_setup()}. "
                f"To keep the layers as they are now, run `{stop_command(manifest)}` instead."
            )
        if not manifest.streams and not settings.workers and self._missing_at_start.total():
            raise DeltafinError(
                f"The install in {settings.root} holds only share {manifest.share} of the experts; "
                f"{_other_shares_advice()}."
            )
        filesystem.hold_folders(self, install.spines[self.spine].folders)

    def tensors(self, unit: int) -> list[StoredTensor]:
        return self._units[unit]

    def notices(self) -> list[str]:
        missing, total = self._missing_at_start.total(), self.config.total_experts
        notices = self._notices + (_on_older_int4(self._install) if self.spine_is_older else [])
        if not missing or self._install.settings.workers:  # the pool says who holds what
            return notices
        cost, finish = self._install.experts.bytes_of(self._missing_at_start), command_line("fetch")
        if self._install.manifest.share != WHOLE:
            finish = f"{command_line('setup')} --share {WHOLE}"
        return [
            *notices,
            f"Streaming: {total - missing:,} of {total:,} experts ({100 * (total - missing) // total}%) are local, and "
            f"the others are downloaded when needed. Finishing the install takes {size(cost)}, {download_time(cost)}: "
            f"run `{finish}`.",
        ]

    def download_notice(self, tokens: int) -> str | None:
        """The estimate takes routing as uniform. Real tokens share more experts than that, so it errs high."""
        if not self._missing_at_start.total() or not self._install.manifest.streams:
            return None
        nbytes, per_token = 0.0, self.config.routed_to(self._install.settings.experts).experts_per_token
        for layer in self.config.moe_layers:
            touched = 1 - (1 - per_token / self.config.experts_in(layer)) ** tokens
            nbytes += touched * self._missing_in(layer) * self.expert_format(layer).nbytes
        if not nbytes:
            return None
        prompt = f"{tokens:,} token{'' if tokens == 1 else 's'}"
        return f"Reading {prompt} of prompt will download up to {size(nbytes)} of experts, {download_time(nbytes)}."

    def _open_vision(self) -> VisionWeights:
        vision = VisionComponent(self._install).open(self.label)
        filesystem.hold_folders(self, self._install.vision_files.folders)
        return vision

    @cached_property
    def _missing_at_start(self) -> Counter[int]:
        return Counter({layer: self._missing_in(layer) for layer in self.config.moe_layers})

    def _missing_in(self, layer: int) -> int:
        return self.config.experts_in(layer) - len(self.held_experts(layer))

    def _choose_spine(self) -> tuple[SpineKind, list[list[StoredTensor]]]:
        install, named = self._install, self._install.settings.named_spine
        candidates: tuple[SpineKind, ...] = AUTO_ORDER if named is None else (named,)
        if named is SpineKind.BF16:
            candidates += (SpineKind.PACKED,)  # it gives the same bits
        for kind in candidates:
            units = [install.tensors(kind, unit) or [] for unit in install.units]
            if all(units):
                self._notices += _reasons(install, kind, candidates[: candidates.index(kind)])
                self._notices += _unused_spines(install, kind)
                return kind, units
        if named not in (None, SpineKind.BF16) and all(map(install.exact_tensors, install.units)):
            state = "unfinished" if install.has_files(kind) else "not there"
            raise DeltafinError(f"K3_SPINE={kind}, but the {kind} spine is {state}; run `{convert_command(kind)}`.")
        if install.manifest.worker:
            raise DeltafinError(
                f"The install in {install.settings.root} is a worker's, and has no spine; run "
                f"`{command_line('worker')}` here, or add the spine with `{command_line('setup')} --no-worker`."
            )
        path = install.spines[install.exact_spine].path(install.missing_units(install.exact_spine)[0])
        raise DeltafinError(f"The spine is incomplete ({path} is missing or damaged); {rerun_setup()}.")


def _reasons(install: Install, chosen: SpineKind, passed_over: tuple[SpineKind, ...]) -> list[str]:
    """Notices that say why that spine runs. There are none if the user named it, or it is the only one."""
    if SpineKind.BF16 in passed_over:
        return [
            "Using the packed spine, which gives the same bits, since the bf16 one is not all there; "
            f"`{convert_command(SpineKind.BF16)}` makes it again."
        ]
    if unfinished := [kind for kind in passed_over if install.has_files(kind)]:
        return [
            f"Using the {chosen} spine, since the {kind} one is unfinished; `{convert_command(kind)}` finishes it."
            for kind in unfinished
        ]
    if chosen.is_lossy and install.settings.named_spine is None:
        exact = config_command("K3_SPINE", install.exact_spine)
        return [f"Using the {chosen} spine, since it is complete; `{exact}` runs the released weights."]
    return []


def _unused_spines(install: Install, chosen: SpineKind) -> list[str]:
    """Notices of converted spines that lie unused, unless the spine was chosen for this run alone."""
    if install.settings.is_from_environment("K3_SPINE"):
        return []
    others = [kind for kind in SpineKind if kind not in (chosen, SpineKind.BF16)]
    return [
        f"The {kind} spine{' (lossy)' if kind.is_lossy else ''} is there too, but not in use; "
        f"`{config_command('K3_SPINE', kind)}` selects it."
        for kind in others
        if all(map(install.spines[kind].has_file, install.units))
    ]


def _on_older_int4(install: Install) -> list[str]:
    """The advice is given once for an install, and a replacement that was stopped is named at every start."""
    if len(older_int4_units(install)) < len(install.units):
        return [f"The older int4 spine is only partly replaced; `{convert_command(SpineKind.INT4)}` finishes that."]
    if (marker := install.meta_dir / _ADVISED_MARKER).exists():
        return []
    with contextlib.suppress(OSError):
        marker.touch()
    return [f"This int4 spine is an older one, with 4 bits throughout. {older_int4_advice()}"]


def _other_shares_advice() -> str:
    stream = f"{command_line('setup')} --stream"
    return f"name the machines with the others in K3_WORKERS, or run `{stream}` to have them downloaded when needed"


class _ExpertStream:
    """Downloads experts for a generation, and caches them.

    Downloads that overlap, as a layer's do, share one progress bar and one commit, which come with the last to end.
    """

    def __init__(self, install: Install) -> None:
        self.cache = ExpertCache(install.experts, install.settings.cache_gb)
        self.cache.trim()
        self._install = install
        self._lock = threading.Lock()
        self._remotes: dict[bool, Remote] = {}  # by whether it is the source of the 2-bit experts
        self._connections = contextlib.ExitStack()
        self._bar = no_progress()
        self._running = 0

    def download(self, layer: int, expert: int, into: memoryview, cancel: threading.Event) -> None:
        install, is_two_bit = self._install, layer in self._install.experts.two_bit
        install.drives.check()
        source = install.expert_source(layer, expert)
        with self._lock:
            if is_two_bit not in self._remotes:
                connect = gguf_remote if is_two_bit else Remote
                remote = connect(install.settings, install.manifest, outage_s=OUTAGE_S)
                self._remotes[is_two_bit] = self._connections.enter_context(remote)
            if not self._running:
                self._bar = progress("", 0, leave=False, delay=0.5)
            self._bar.total = (self._bar.total or 0) + len(into)
            self._bar.set_description(f"Fetching experts of layer {layer}", refresh=False)
            self._running += 1
        try:
            self._remotes[is_two_bit].read(source, into, cancel, self._bar.update)
        except DeltafinError as error:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} is not on disk and cannot be fetched: {error}"
            ) from None
        else:
            self.cache.add(layer, expert, into, install.crc32c(into))
        finally:
            with self._lock:
                self._running -= 1
                if is_last := not self._running:
                    self._bar.close()
            if is_last:
                self.cache.commit()

    def close(self) -> None:
        self._bar.close()
        self._connections.close()
        if self._remotes:
            self.cache.trim()


def _shard_hashes(install: Install) -> dict[str, str]:
    """The sha256 of each shard by its name, and an entry for each 2-bit layer that covers its files and places."""
    settings, manifest = install.settings, install.manifest
    hashes = {name: record.sha256 or "" for name, record in manifest.shards.items()}
    if not all(hashes.values()):
        parts = {shard.name: install.parts(shard) for shard in install.shards if not hashes[shard.name]}
        hashes |= _computed_hashes(install, Remote(settings, manifest, outage_s=OUTAGE_S), parts)
    if unknown := {t.file: t.size for each in manifest.two_bit.values() for t in each.tensors if not t.sha256}:
        parts = {name: [Part(span, None) for span in cut(Path(name), 0, nbytes)] for name, nbytes in unknown.items()}
        computed = _computed_hashes(install, gguf_remote(settings, manifest, OUTAGE_S), parts)
    for layer, each in manifest.two_bit.items():
        hashes[f"2-bit layer {layer}"] = digest([[t.offset, t.sha256 or computed[t.file]] for t in each.tensors])
    return hashes


def _computed_hashes(install: Install, remote: Remote, files: dict[str, list[Part]]) -> dict[str, str]:
    """The sha256 of files whose source published none, from the stored parts and the source's copy of the others.

    Each is noted with the checksum of every part, and holds for as long as the stored parts have those.
    """
    hashes, notes, checkpoint = {}, {}, install.manifest.checkpoint
    for name, parts in files.items():
        stem = name
        if name not in install.manifest.shards:  # `checkpoint` does not cover a GGUF file, so its sample identifies it
            stem = f"{Path(name).name}.{remote.manifest.shards[name].sample:.12}"
        notes[name] = install.meta_dir / "shards" / f"{stem}.hash"
        note = optional_record(notes[name])
        is_current = note and note["checkpoint"] == checkpoint
        if is_current and all(part.crc32c in (None, note["parts"].get(str(part.source.offset))) for part in parts):
            hashes[name] = note["sha256"]
    unread = [part for name, parts in files.items() if name not in hashes for part in parts]
    if not unread:
        return hashes
    if absent := sum(part.source.length for part in unread if not part.stored):
        say(
            f"{remote.address.host} gives no sha256, which a pool needs, so the {size(absent)} that this "
            "machine lacks are read from there once, and not kept."
        )
    remote.whole_keep_free, total = LOW_DISK_BYTES, sum(part.source.length for part in unread)
    with remote, host.keep_awake(), progress("Hashing the weights for the pool, once", total, delay=1.0) as bar:
        for name in sorted(files.keys() - hashes.keys()):
            install.require_intact(rest_name(name))
            hashes[name], checksums = _hash_parts(install, remote, files[name], bar.update)
            try:
                write_record(notes[name], {"checkpoint": checkpoint, "sha256": hashes[name], "parts": checksums})
                remote.discard_whole(name)
            except OSError as error:
                warn_once(f"cannot write in {notes[name].parent} ({error.strerror}), so the next run will hash again.")
    return hashes


def _hash_parts(
    install: Install, remote: Remote, parts: list[Part], on_bytes: Callable[[int], object]
) -> tuple[str, dict[int, int]]:
    """Their sha256, and the checksum of each by its offset."""
    checksums = {}

    def read(part: Part, slot: Slot) -> memoryview:
        try:
            data = install.read(part.stored, slot) if part.stored else remote.fetch(part.source, slot)
        except DeltafinError as error:
            if part.stored:
                raise
            need = f"A pool needs the sha256 of {part.source.path}, which only its source can give"
            raise DeltafinError(f"{need}: {error}") from None
        checksums[part.source.offset] = install.crc32c(data)
        return data

    return read_through(read, parts, on_bytes), checksums
