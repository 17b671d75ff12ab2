"""The source of an install's bytes, held to the revision that the manifest records."""

import hashlib
import math
import re
import shutil
import threading
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from deltafin.checkpoint.fingerprint import sample_run
from deltafin.checkpoint.releases import DEFAULT_RELEASE, RELEASES
from deltafin.console import progress, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.hub.address import HUB, Address, clean_path
from deltafin.hub.client import Client, OnBytes, RangesIgnored, RemoteFile, Unavailable
from deltafin.hub.credentials import Credentials, find_credentials
from deltafin.install import backups, filesystem
from deltafin.install.manifest import Manifest
from deltafin.settings import Settings

WHOLE_FOLDER = "whole-shards"


def source_address(settings: Settings, manifest: Manifest, release: str | None = None) -> Address:
    """Each part from the settings, or else as recorded, or else Moonshot's repository.

    `release` outranks the recorded path only while the metadata is unfinished, when no weights depend on that path.
    """
    variable = "K3_HF_HOST" if settings.hf_host else "HF_ENDPOINT"
    address = Address.parse(settings.hf_host or settings.hf_endpoint or manifest.host or HUB, "/", variable)
    if settings.hf_path is None and (whole := re.fullmatch(r"(\w+://[^/]+)(/.*/resolve/.+)", address.host)):
        return replace(address, host=whole[1], path=clean_path(whole[2]))
    recorded = manifest.path if manifest.checkpoint or release is None else None
    return replace(address, path=clean_path(settings.hf_path or recorded or RELEASES[release or DEFAULT_RELEASE].path))


class Remote:
    """Opens no connection until it is asked for something. Every method may be called from any thread."""

    def __init__(
        self,
        settings: Settings,
        manifest: Manifest,
        outage_s: float = math.inf,
        release: str | None = None,
        address: Address | None = None,
    ) -> None:
        self.address = address or source_address(settings, manifest, release)
        self.whole_keep_free: int | None = None  # if set, whole shards may be fetched from a server without ranges
        self.ignores_ranges = False
        self._settings = settings
        self._manifest = manifest
        self._outage_s = outage_s
        self._client: Client | None = None
        self._confirmed: set[str] = set()
        self._locks: dict[object, threading.RLock] = defaultdict(threading.RLock)

    @property
    def client(self) -> Client:
        with self._locks[None]:
            if self._client is None:
                recorded = (self._manifest.host, self._manifest.path) == (self.address.host, self.address.path)
                self._client = self._connect(self._manifest.pinned_path if recorded else None)
            return self._client

    @property
    def was_used(self) -> bool:
        return bool(self._confirmed)

    def pin(self, cancel: threading.Event) -> None:
        """Record this source, and from now on ask for its commit by name if it can serve that."""
        manifest, commit = self._manifest, self.client.describe("config.json", cancel).commit
        named = re.search(r"/resolve/([0-9a-f]{40})/", self.address.path)
        manifest.revision = commit or (named[1] if named else None)
        manifest.host, manifest.path, manifest.pinned_path = self.address.host, self.address.path, None
        pinned_path = re.sub(r"/resolve/[^/]+/", f"/resolve/{commit}/", self.address.path, count=1)
        if commit and pinned_path != self.address.path:
            pinned = self._connect(pinned_path)
            try:
                pinned.describe("config.json", cancel)
            except Unavailable:
                pinned.close()
            else:
                self.client.close()
                self._client, manifest.pinned_path = pinned, pinned_path

    def describe(self, name: str, cancel: threading.Event) -> RemoteFile:
        """Describe a file that has no recorded hash yet, and refuse it if it comes from another commit."""
        file = self.client.describe(name, cancel)
        if file.commit and self._manifest.revision not in (None, file.commit):
            raise self.client.changed(name)
        return file

    def read(self, shard: str, offset: int, into: memoryview, cancel: threading.Event, on_bytes: OnBytes = int) -> None:
        self.confirm(shard, cancel)
        self._read(shard, offset, into, cancel, on_bytes)

    def confirm(self, shard: str, cancel: threading.Event) -> None:
        """Refuse a source whose shard is not the one that the manifest records."""
        with self._locks[shard]:
            if shard in self._manifest.shards and shard not in self._confirmed:
                self._confirm(shard, cancel)

    def sample(self, shard: str, size: int, cancel: threading.Event) -> str:
        offset, length = sample_run(size)
        data = memoryview(bytearray(length))
        self._read(shard, offset, data, cancel)
        return hashlib.sha256(data).hexdigest()

    def whole_path(self, shard: str) -> Path:
        return self._settings.meta_dir / WHOLE_FOLDER / shard

    def discard_whole_shards(self) -> None:
        shutil.rmtree(self._settings.meta_dir / WHOLE_FOLDER, ignore_errors=True)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _connect(self, path: str | None) -> Client:
        if self._settings.hf_offline:
            raise DeltafinError("Something must be downloaded, but HF_HUB_OFFLINE is set; unset it and try again.")
        address = replace(self.address, path=path or self.address.path)
        return Client(address, self._credentials, self._outage_s)

    @cached_property
    def _credentials(self) -> Credentials | None:
        """One for all connections, so that a refused token is reported and tried only once."""
        return find_credentials(self.address, self._settings)

    def _confirm(self, shard: str, cancel: threading.Event) -> None:
        record, file = self._manifest.shards[shard], self.client.describe(shard, cancel)
        if file.size != record.size:
            same = False
        elif file.sha256 and record.sha256:
            same = file.sha256 == record.sha256
        elif file.commit and self._manifest.revision:
            same = file.commit == self._manifest.revision
        else:
            unchanged = file.etag is not None and file.etag == record.etag
            same = unchanged or self.sample(shard, record.size, cancel) == record.sample
        if not same:
            raise self.client.changed(shard)
        self._confirmed.add(shard)

    def _read(
        self, shard: str, offset: int, into: memoryview, cancel: threading.Event, on_bytes: OnBytes = int
    ) -> None:
        whole = self.whole_path(shard)
        if not self.ignores_ranges and not (self.whole_keep_free is not None and whole.exists()):
            try:
                return self.client.read(shard, offset, into, cancel, on_bytes)
            except RangesIgnored:
                if self.whole_keep_free is None:
                    raise
                warn(f"{self.address.host} ignores ranges, so shards are fetched whole, and then taken apart.")
                self.ignores_ranges = True
        with self._locks[shard]:
            if not whole.exists():
                self._fetch_whole(shard, cancel)
        with open(whole, "rb") as file:
            file.seek(offset)
            if file.readinto(into) != len(into):
                raise DeltafinError(f"{whole} is cut short; delete it and try again.")
        on_bytes(len(into))

    def _fetch_whole(self, shard: str, cancel: threading.Event) -> None:
        path, size = self.whole_path(shard), self.client.describe(shard, cancel).size or 0
        path.parent.mkdir(exist_ok=True)
        backups.exclude([path.parent])
        filesystem.require_room(path.parent, size, self.whole_keep_free or 0)
        with atomic_write(path) as file, progress(shard, size, leave=False, delay=1.0) as bar:
            self.client.download(shard, file, size, cancel, bar.update)
