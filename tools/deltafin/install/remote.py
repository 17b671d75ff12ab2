"""The source of an install's bytes, held to the revision that the manifest records."""

import contextlib
import hashlib
import io
import math
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from deltafin import host
from deltafin.checkpoint import header, two_bit
from deltafin.checkpoint.downloads import LFS_POINTER_START, MAX_LFS_POINTER_BYTES
from deltafin.checkpoint.releases import DEFAULT_RELEASE, RELEASES
from deltafin.checkpoint.weights import Span, sample_run
from deltafin.console import progress, warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.files import atomic_write, ignore
from deltafin.hub.client import Client, GaveUp, OnBytes, RangesIgnored, RemoteFile
from deltafin.hub.transport import HUB, RepoAddress, clean_path, find_credentials
from deltafin.install import filesystem
from deltafin.install.manifest import Manifest, ShardRecord, known
from deltafin.install.pipeline import NEVER, Slot
from deltafin.settings import Settings

WHOLE_FOLDER = "whole-shards"
ATTEMPTS = 3  # at fetching a file that does not match its sha256
MAX_FILE_BYTES = 64 << 20
OUTAGE_S = 30.0  # how long a running model waits for the network; setup waits for ever

Parsed = TypeVar("Parsed")


def source_address(settings: Settings, manifest: Manifest, release: str | None = None) -> RepoAddress:
    """Each part from the settings, or else as recorded, or else Moonshot's repository.

    `release` outranks the recorded path only while the metadata is unfinished, when no weights depend on that path.
    """
    variable = "K3_HF_HOST" if settings.hf_host else "HF_ENDPOINT"
    address = RepoAddress.parse(settings.hf_host or settings.hf_endpoint or manifest.host or HUB, "/", variable)
    if settings.hf_path is None and (whole := re.fullmatch(r"(\w+://[^/]+)(/.*/resolve/.+)", address.host)):
        return replace(address, host=whole[1], path=clean_path(whole[2]))
    recorded = manifest.path if manifest.checkpoint or release is None else None
    return replace(address, path=clean_path(settings.hf_path or recorded or RELEASES[release or DEFAULT_RELEASE].path))


def gguf_remote(settings: Settings, manifest: Manifest, outage_s: float = math.inf) -> "Remote":
    """The repository of the 2-bit experts, held to the revision and the files that the manifest records."""
    layers = [each for each in (*manifest.two_bit.values(), *manifest.two_bit_wanted.values()) if not each.folder]
    shards = {t.file: ShardRecord(t.size, t.sha256, t.etag, t.sample) for each in layers for t in each.tensors}
    source = Manifest(**known(Manifest, manifest.two_bit_source if layers else {}), shards=shards)
    address = source_address(settings, Manifest(host=source.host or manifest.host))
    return Remote(settings, source, replace(address, path=two_bit.RELEASE.path), outage_s)


class Remote(contextlib.AbstractContextManager):
    """It connects when first asked for something, until its `with` block ends. Any thread may call it."""

    def __init__(
        self, settings: Settings, manifest: Manifest, address: RepoAddress | None = None, outage_s: float = math.inf
    ) -> None:
        self.address = address or source_address(settings, manifest)
        self.manifest = manifest
        # If this is set, a server that ignores ranges may send whole shards, which leave so many bytes free.
        self.whole_keep_free: int | None = None
        self._whole_folder = settings.meta_dir / WHOLE_FOLDER
        self._ignores_ranges = False
        self._settings = settings
        self._outage_s = outage_s
        self._client: Client | None = None
        self._confirmed: set[str] = set()
        self._locks: dict[object, threading.RLock] = defaultdict(threading.RLock)

    @property
    def client(self) -> Client:
        with self._locks[None]:
            if self._client is None:
                if self._settings.hf_offline:
                    raise DeltafinError(
                        "Something must be downloaded, but HF_HUB_OFFLINE is set; unset it and try again."
                    )
                manifest, address = self.manifest, self.address
                if (manifest.host, manifest.path) == (address.host, address.path):
                    address = replace(address, path=manifest.pinned_path or address.path)
                self._client = Client(address, find_credentials(address, self._settings), self._outage_s)
            return self._client

    def note_source(self) -> dict[str, Any]:
        """If weights came from another source than the recorded one, record the new one. Returns what is recorded."""
        manifest, address = self.manifest, self.address
        if self._confirmed and (address.host, address.path) != (manifest.host, manifest.path):
            manifest.host, manifest.path, manifest.pinned_path = address.host, address.path, None
        return {key: getattr(manifest, key) for key in ("host", "path", "pinned_path", "revision")}

    def pin(self, name: str = "config.json") -> None:
        """Record this source, and from now on ask for the commit of that file by name if it can serve that."""
        manifest, commit = self.manifest, self.client.describe(name, NEVER).commit
        named = re.search(r"/resolve/([0-9a-f]{40})/", self.address.path)
        manifest.revision = commit or (named[1] if named else None)
        manifest.host, manifest.path, manifest.pinned_path = self.address.host, self.address.path, None
        pinned_path = re.sub(r"/resolve/[^/]+/", f"/resolve/{commit}/", self.address.path, count=1)
        if commit and pinned_path != self.address.path and self.client.try_path(pinned_path, name, NEVER):
            manifest.pinned_path = pinned_path

    def describe(self, name: str, cancel: threading.Event = NEVER) -> RemoteFile:
        """Describe a file that has no recorded hash yet, and refuse it if it comes from another commit."""
        file = self.client.describe(name, cancel)
        if file.commit and self.manifest.revision not in (None, file.commit):
            raise self.client.changed(name)
        return file

    def describe_shard(self, name: str, cancel: threading.Event = NEVER) -> ShardRecord:
        file = self.describe(name, cancel)
        if file.size is None or file.size <= header.LENGTH_BYTES:
            raise DeltafinError(f"{self.address} gives no usable size for {name}; use another source.")
        if file.size <= MAX_LFS_POINTER_BYTES:
            self.fetch_small(name)  # refuses it if it is a git-lfs pointer
        return ShardRecord(file.size, file.sha256, file.etag, self._sample(name, file.size, cancel))

    def attempts(self, name: str, error: DeltafinError | None = None) -> Iterator[None]:
        """The loop around every hashed download. Leave it once the file matches; it raises if that never happens."""
        for number in range(ATTEMPTS):
            if number:
                warn(f"{name} does not match its sha256, and is fetched again.")
            yield
            self.discard_whole(name)
        raise error or self.keeps_sending_wrong(name)

    def keeps_sending_wrong(self, name: str) -> DeltafinError:
        return DeltafinError(
            f"{self.address} keeps sending a {name} that does not match its sha256; "
            "point K3_HF_HOST at another source of the same revision and run this again."
        )

    def fetch_small(self, name: str, sha256: str | None = None, most_bytes: int = MAX_FILE_BYTES) -> bytes:
        """A whole file, in memory. `sha256` is the hash that an earlier copy had."""
        file = self.client.describe(name, NEVER) if sha256 else self.describe(name)
        for _ in self.attempts(name, self.client.changed(name) if sha256 else None):
            body = io.BytesIO()
            with progress(name, file.size, delay=1.0, leave=False) as bar:
                self.client.download(name, body, most_bytes, NEVER, bar.update)
            if body.getvalue().startswith(LFS_POINTER_START):
                raise DeltafinError(
                    f"{self.address} serves a git-lfs pointer in place of {name}; run `git lfs pull` in the folder "
                    "that it serves or, on a Hub, write /resolve/ and not /raw/ in K3_HF_PATH."
                )
            if (sha256 or file.sha256) in (None, hashlib.sha256(body.getvalue()).hexdigest()):
                break
        return body.getvalue()

    def fetch_header(self, name: str, size: int, parse: Callable[[bytes], Parsed], slot: Slot) -> tuple[bytes, Parsed]:
        """A safetensors file's bytes before its data, and what `parse` makes of the JSON in them."""

        def fetch() -> tuple[bytes, Parsed]:
            first = bytes(self.fetch(Span(Path(name), 0, header.LENGTH_BYTES), slot))
            text = bytes(self.fetch(Span(Path(name), len(first), header.header_length(first, size, name)), slot))
            return first + text, parse(text)

        try:
            return fetch()
        except (GaveUp, RangesIgnored):
            raise
        except DeltafinError:  # try once more, since the header may have been damaged on its way
            return fetch()

    def fetch(self, source: Span, slot: Slot, on_bytes: OnBytes = ignore) -> memoryview:
        """The span's bytes, in the slot's buffer."""
        self.read(source, data := slot.take(source.length), slot.cancel, on_bytes)
        if slot.cancel.is_set():
            raise Cancelled
        return data

    def read(self, source: Span, into: memoryview, cancel: threading.Event, on_bytes: OnBytes) -> None:
        for run in source.runs or [source]:
            self.confirm(str(run.path), cancel)
            self._read(str(run.path), run.offset, into[: run.length], cancel, on_bytes)
            into = into[run.length :]

    def confirm(self, shard: str, cancel: threading.Event = NEVER) -> None:
        """Refuse a source whose shard is not the one that the manifest records."""
        with self._locks[shard]:
            if shard in self.manifest.shards and shard not in self._confirmed:
                if not self._is_as_recorded(shard, cancel):
                    raise self.client.changed(shard)
                self._confirmed.add(shard)

    def discard_whole(self, shard: str) -> None:
        """Delete the copy that a server without ranges sent."""
        (self._whole_folder / shard).unlink(missing_ok=True)

    def discard_whole_shards(self) -> None:
        shutil.rmtree(self._whole_folder, ignore_errors=True)

    def __exit__(self, *exception: object) -> None:
        if self._client is not None:
            self._client.close()

    def _is_as_recorded(self, shard: str, cancel: threading.Event) -> bool:
        record, file = self.manifest.shards[shard], self.client.describe(shard, cancel)
        if file.size != record.size:
            return False
        if file.sha256 and record.sha256:
            return file.sha256 == record.sha256
        if file.commit and self.manifest.revision:
            return file.commit == self.manifest.revision
        has_same_etag = file.etag is not None and file.etag == record.etag
        return has_same_etag or self._sample(shard, record.size, cancel) == record.sample

    def _sample(self, shard: str, size: int, cancel: threading.Event) -> str:
        offset, length = sample_run(size)
        self._read(shard, offset, data := memoryview(bytearray(length)), cancel, ignore)
        return hashlib.sha256(data).hexdigest()

    def _read(self, shard: str, offset: int, into: memoryview, cancel: threading.Event, on_bytes: OnBytes) -> None:
        whole = self._whole_folder / shard
        if not self._ignores_ranges and not (self.whole_keep_free is not None and whole.exists()):
            try:
                return self.client.read(shard, offset, into, cancel, on_bytes)
            except RangesIgnored:
                if self.whole_keep_free is None:
                    raise
                warn(f"{self.address.host} ignores ranges, so shards are fetched whole, and then taken apart.")
                self._ignores_ranges = True
        with self._locks[shard]:
            if not whole.exists():
                self._fetch_whole(shard, cancel)
        with open(whole, "rb") as file:
            file.seek(offset)
            if file.readinto(into) != len(into):
                raise DeltafinError(f"{whole} is cut short; delete it and try again.")
        on_bytes(len(into))

    def _fetch_whole(self, shard: str, cancel: threading.Event) -> None:
        path, size = self._whole_folder / shard, self.client.describe(shard, cancel).size or 0
        path.parent.mkdir(exist_ok=True)
        host.exclude_from_backups(path.parent)
        filesystem.require_room(path.parent, size, self.whole_keep_free or 0)
        with atomic_write(path) as file, progress(shard, size, leave=False, delay=1.0) as bar:
            self.client.download(shard, file, size, cancel, bar.update)
