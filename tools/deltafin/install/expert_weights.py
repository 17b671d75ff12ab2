"""An install's experts as the loaders see them. If it streams, those that are not on disk are fetched."""

import contextlib
import threading
from functools import cached_property

from tqdm import tqdm

from deltafin.checkpoint.fingerprint import Fingerprint, ShardPrint, sample_file
from deltafin.checkpoint.weights import Span, StoredTensor, Weights
from deltafin.console import progress
from deltafin.errors import DeltafinError
from deltafin.install import experts, records
from deltafin.install.cache import ExpertCache
from deltafin.install.remote import Remote
from deltafin.install.store import TEXT_FILES, AdoptedInstall, Install, rerun_setup
from deltafin.settings import command_line
from deltafin.spines import SpineKind

OUTAGE_S = 30.0  # how long a generation waits for the network


class InstalledExperts(Weights):
    """All that a worker needs. A worker fetches nothing, since another machine may hold what it lacks."""

    _streams = False

    def __init__(self, install: Install) -> None:
        self._install = install
        _require_usable(install)
        self.config = install.config
        self.folder = install.settings.meta_dir
        self.repair = install.repair
        self.label = str(install.manifest.folder or f"the install in {install.settings.root}")
        self.spine = SpineKind.BF16
        self.identity = records.digest([install.manifest.checkpoint, install.manifest.repairs])
        self._cache = ExpertCache(install)
        self._cache.trim()
        self._meter = _Meter()
        self._remote_lock = threading.Lock()
        self._remote: Remote | None = None

    def tensors(self, unit: int) -> list[StoredTensor]:
        raise DeltafinError(f"Only the experts of {self.label} were opened, and not its spine.")

    def locate_expert(self, layer: int, expert: int) -> Span | None:
        if isinstance(self._install, AdoptedInstall):
            return self._install.locate_expert(layer, expert)
        file = self._install.experts.find(layer, expert)
        if file and file.kind == experts.CACHED:
            self._cache.touch(layer, file)
        return file and self._install.experts.span(file)

    def fetch_expert(self, layer: int, expert: int, into: memoryview, cancel: threading.Event) -> None:
        if isinstance(self._install, AdoptedInstall):
            self._install.check_folder()
            return super().fetch_expert(layer, expert, into, cancel)
        if self._read_if_arrived(layer, expert, into):
            return None
        manifest = self._install.manifest
        if not manifest.streams and expert not in manifest.share.experts(self.config, layer):
            raise DeltafinError(
                f"Expert {expert} of layer {layer} is not in share {manifest.share}, which {self.label} holds; "
                f"{get_other_shares()}."
            )
        if not self._streams:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} has gone from {self.label}; if its share has changed, restart "
                f"Deltafin there, and otherwise {rerun_setup()}."
            )
        with self._cache.fetching():
            self._download(layer, expert, into, cancel)

    def held_experts(self, layer: int) -> frozenset[int]:
        if isinstance(self._install, AdoptedInstall):
            return frozenset(range(self.config.experts_in(layer)))
        return frozenset(self._install.experts.listing(layer))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        folder, shards = self._install.manifest.folder, sorted(self._install.manifest.shards.items())
        prints = (
            ShardPrint(s.size, sample_file(folder / name) if folder else s.sample, s.sha256) for name, s in shards
        )
        return Fingerprint.of(self.folder, prints)

    def close(self) -> None:
        self._meter.close()
        if self._remote is not None:
            self._remote.close()
            self._cache.trim()

    def _download(self, layer: int, expert: int, data: memoryview, cancel: threading.Event) -> None:
        install = self._install
        install.drives.check()
        shard = install.shard_of_layer[layer]
        with self._remote_lock:
            remote = self._remote = self._remote or Remote(install.settings, install.manifest, OUTAGE_S)
        self._meter.start(layer, len(data))
        try:
            remote.read(shard.name, shard.experts[layer][expert], data, cancel, self._meter.advance)
        except DeltafinError as error:
            raise DeltafinError(
                f"Expert {expert} of layer {layer} is not on disk and cannot be fetched: {error}"
            ) from None
        finally:
            self._meter.stop()
        self._cache.add(layer, expert, data)

    def _read_if_arrived(self, layer: int, expert: int, into: memoryview) -> bool:
        """Look on disk once more, since another process may have fetched, renamed or moved the expert."""
        store = self._install.experts
        if file := store.listing(layer).get(expert):
            with contextlib.suppress(OSError):
                data = file.path.read_bytes()
                if len(data) == store.expert_bytes and self._install.crc32c(data) == file.crc32c:
                    into[:] = data
                    return True
        return False


def get_other_shares() -> str:
    stream = f"{command_line('setup')} --stream"
    return f"name the machines with the others in K3_WORKERS, or run `{stream}` to have them downloaded when needed"


def _require_usable(install: Install) -> None:
    if isinstance(install, AdoptedInstall):
        install.check_folder()
    for name in TEXT_FILES:
        install.require_intact(name)
    for name, record in install.manifest.shards.items():
        if record.failed:
            raise DeltafinError(f"The stored {name} does not match the source's sha256; {rerun_setup()} to repair it.")


class _Meter:
    """One bar for all the fetches that overlap. It leaves the screen when the last has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: tqdm | None = None
        self._running = 0

    def start(self, layer: int, nbytes: int) -> None:
        with self._lock:
            if self._bar is None:
                self._bar = progress("", 0, leave=False, delay=0.5)
            self._bar.total = (self._bar.total or 0) + nbytes
            self._bar.set_description(f"Fetching experts of layer {layer}", refresh=False)
            self._running += 1

    def advance(self, nbytes: int) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.update(nbytes)

    def stop(self) -> None:
        with self._lock:
            self._running -= 1
        self.close(only_if_idle=True)

    def close(self, only_if_idle: bool = False) -> None:
        with self._lock:
            if self._bar is not None and not (only_if_idle and self._running):
                self._bar.close()
                self._bar = None
