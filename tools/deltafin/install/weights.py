"""An install as the engine sees it. If it streams, the experts that are not on disk are fetched when needed."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from tqdm import tqdm

from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.weights import Span, StoredTensor, VisionWeights, Weights, hash_checkpoint
from deltafin.console import no_progress, progress, size
from deltafin.errors import DeltafinError
from deltafin.install import usage
from deltafin.install.expert_files import CACHED, ExpertCache
from deltafin.install.hashes import shard_hashes
from deltafin.install.manifest import Manifest, digest
from deltafin.install.plan import download_time
from deltafin.install.remote import Remote
from deltafin.install.shares import WHOLE
from deltafin.install.spine import older_int4_advice, older_int4_units
from deltafin.install.spine_file import checksum_digest
from deltafin.install.store import TEXT_FILES, Install, rerun_setup
from deltafin.install.two_bit import open_remote, stop_command
from deltafin.install.vision import VisionComponent
from deltafin.settings import AUTO_ORDER, SpineKind, command_line, config_command, convert_command

OUTAGE_S = 30.0  # how long a generation waits for the network
_ADVISED_MARKER = ".better-int4-suggested"


class InstalledExperts(Weights):
    """All that a worker needs. A worker fetches nothing, since another machine may hold what it lacks."""

    def __init__(self, install: Install, streams: bool = False) -> None:
        self._install, self._streams = install, streams
        usage.use(self, [install.layers_lock])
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
        self.folder = install.settings.meta_dir
        self.repair = install.repair
        self.label = str(install.manifest.folder or f"the install in {install.settings.root}")
        self.spine = SpineKind.BF16
        # It adds nothing to the identity of exact experts, under which users have saved their work.
        self._two_bit = [f"{layer} {each.tag}" for layer, each in sorted(install.manifest.two_bit.items())]
        self.identity = digest([install.manifest.checkpoint, install.manifest.repairs, *self._two_bit])
        self._cache = ExpertCache(install.experts, install.settings.cache_gb)
        self._cache.trim()
        self._bar = _FetchBar()
        self._remote_lock = threading.Lock()
        self._remotes: dict[bool, Remote] = {}  # by whether it is the source of the 2-bit experts
        if not streams or install.settings.hf_offline:  # otherwise a removed expert is simply fetched again
            usage.use(self, install.drives.expert_folders())

    def tensors(self, unit: int) -> list[StoredTensor]:
        raise DeltafinError(f"Only the experts of {self.label} were opened, and not its spine.")

    def expert_format(self, layer: int) -> ExpertFormat:
        return self._install.experts.format(layer)

    def locate_expert(self, layer: int, expert: int) -> Span | None:
        if self._install.experts.is_in_place(layer):
            return self._install.locate_expert(layer, expert)
        file = self._install.experts.find(layer, expert)
        if file and file.kind == CACHED:
            self._cache.touch(layer, file)
        return file and self._install.experts.span(layer, file)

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
                f"{_get_other_shares()}."
            )
        if not self._streams:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} has gone from {self.label}; if its share has changed, restart "
                f"Deltafin there, and otherwise {rerun_setup()}."
            )
        with self._cache.fetching():
            self._download(layer, expert, into, cancel)

    def held_experts(self, layer: int) -> frozenset[int]:
        return self._install.held_experts(layer)

    @cached_property
    def checkpoint_hash(self) -> str:
        return hash_checkpoint(self.folder, shard_hashes(self._install))

    def close(self) -> None:
        self._bar.close()
        usage.release(self)
        for remote in self._remotes.values():
            remote.close()
            self._cache.trim()

    def _download(self, layer: int, expert: int, data: memoryview, cancel: threading.Event) -> None:
        install, is_two_bit = self._install, layer in self._install.experts.two_bit
        install.drives.check()
        runs = install.source_runs(layer, expert)
        with self._remote_lock:
            if is_two_bit not in self._remotes:
                connect = open_remote if is_two_bit else Remote
                self._remotes[is_two_bit] = connect(install.settings, install.manifest, outage_s=OUTAGE_S)
        try:
            with self._bar.fetching(layer, len(data)) as bar:
                self._remotes[is_two_bit].read_runs(runs, data, cancel, bar.update)
        except DeltafinError as error:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} is not on disk and cannot be fetched: {error}"
            ) from None
        self._cache.add(layer, expert, data, install.crc32c(data))

    def _read_if_arrived(self, layer: int, expert: int, into: memoryview) -> bool:
        """Look on disk once more, since another process may have fetched, renamed or moved the expert."""
        if file := self._install.experts.listing(layer).get(expert):
            with contextlib.suppress(OSError):
                data = file.path.read_bytes()
                if len(data) == self.expert_format(layer).nbytes and self._install.crc32c(data) == file.crc32c:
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
        spine_digests = [checksum_digest(tensors) for tensors in self._units]
        self.identity = digest(
            [manifest.checkpoint, manifest.repairs, self.spine.values, spine_digests, *self._two_bit]
        )
        if manifest.two_bit_wanted != manifest.two_bit:
            self._notices.append(
                f"A change of the 2-bit layers is unfinished; to finish it, stop this and {rerun_setup()}. "
                f"To keep the layers as they are now, run `{stop_command(manifest)}` instead."
            )
        if not manifest.streams and not settings.workers and self._missing_at_start.total():
            raise DeltafinError(
                f"The install in {settings.root} holds only share {manifest.share} of the experts; "
                f"{_get_other_shares()}."
            )
        usage.use(self, install.spines[self.spine].folders)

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
        prompt = f"{tokens:,} token{'s' * (tokens != 1)}"
        return f"Reading {prompt} of prompt will download up to {size(nbytes)} of experts, {download_time(nbytes)}."

    def _open_vision(self) -> VisionWeights:
        vision = VisionComponent(self._install).open(self.label)
        usage.use(self, self._install.vision_files.folders)
        return vision

    @cached_property
    def _missing_at_start(self) -> Counter[int]:
        return Counter({layer: self._missing_in(layer) for layer in self.config.moe_layers})

    def _missing_in(self, layer: int) -> int:
        return self.config.experts_in(layer) - len(self.held_experts(layer))

    def _choose_spine(self) -> tuple[SpineKind, list[list[StoredTensor]]]:
        install, named = self._install, self._install.settings.named_spine
        candidates = AUTO_ORDER if named is None else (named, SpineKind.PACKED) if named is SpineKind.BF16 else (named,)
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
        f"The {kind} spine{' (lossy)' * kind.is_lossy} is there too, but not in use; "
        f"`{config_command('K3_SPINE', kind)}` selects it."
        for kind in others
        if all(map(install.spines[kind].has_file, install.units))
    ]


def _on_older_int4(install: Install) -> list[str]:
    """The advice is given once for an install, and a replacement that was stopped is named at every start."""
    if len(older_int4_units(install)) < len(install.units):
        return [f"The older int4 spine is only partly replaced; `{convert_command(SpineKind.INT4)}` finishes that."]
    if (marker := install.settings.meta_dir / _ADVISED_MARKER).exists():
        return []
    with contextlib.suppress(OSError):
        marker.touch()
    return [f"This int4 spine is an older one, with 4 bits throughout. {older_int4_advice()}"]


def _get_other_shares() -> str:
    stream = f"{command_line('setup')} --stream"
    return f"name the machines with the others in K3_WORKERS, or run `{stream}` to have them downloaded when needed"


class _FetchBar:
    """One bar for all the fetches that overlap. It leaves the screen when the last has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar = no_progress()
        self._running = 0

    @contextlib.contextmanager
    def fetching(self, layer: int, nbytes: int) -> Iterator[tqdm]:
        with self._lock:
            if not self._running:
                self._bar = progress("", 0, leave=False, delay=0.5)
            self._bar.total = (self._bar.total or 0) + nbytes
            self._bar.set_description(f"Fetching experts of layer {layer}", refresh=False)
            self._running += 1
        try:
            yield self._bar
        finally:
            with self._lock:
                self._running -= 1
                if not self._running:
                    self.close()

    def close(self) -> None:
        self._bar.close()
