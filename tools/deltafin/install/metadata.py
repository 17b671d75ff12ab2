"""Fetching all but the weights, where it is not intact: config, tokenizer, Moonshot's code and shard headers."""

import contextlib
import hashlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from deltafin.checkpoint import foreign, header
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.downloads import LFS_POINTER_START, MAX_LFS_POINTER_BYTES
from deltafin.checkpoint.header import ShardMap
from deltafin.console import progress, say, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, parse_json_object
from deltafin.hub.client import RangesIgnored, Unavailable
from deltafin.hub.retry import GaveUp
from deltafin.install import filesystem, records, shards
from deltafin.install.manifest import Manifest, ShardRecord
from deltafin.install.pipeline import Slot, in_order
from deltafin.install.remote import WHOLE_FOLDER, Remote
from deltafin.install.store import CODE_FILES, LAYOUT_NAME, SMALL_FILES, rest_name
from deltafin.settings import Settings

_MAX_FILE_BYTES = 64 << 20
_MAX_REST_BYTES = 4 << 30  # unused tensors that share a shard with used ones; K3 has none
_HEADER_CONNECTIONS = 6
_TRIES = 3  # for bytes that arrive wrong
_NEVER = threading.Event()

Parsed = TypeVar("Parsed")


def fetch_small(remote: Remote, name: str, sha256: str | None = None, most_bytes: int = _MAX_FILE_BYTES) -> bytes:
    file = remote.client.describe(name, _NEVER) if sha256 else remote.describe(name, _NEVER)
    for _ in range(_TRIES):
        body = io.BytesIO()
        with progress(name, file.size, delay=1.0, leave=False) as bar:
            remote.client.download(name, body, most_bytes, _NEVER, bar.update)
        if body.getbuffer()[: len(LFS_POINTER_START)] == LFS_POINTER_START:
            raise DeltafinError(
                f"{remote.address} serves a git-lfs pointer in place of {name}; run `git lfs pull` in the folder that "
                "it serves or, on a Hub, write /resolve/ and not /raw/ in K3_HF_PATH."
            )
        if (sha256 or file.sha256) in (None, hashlib.sha256(body.getbuffer()).hexdigest()):
            return body.getvalue()
    if sha256:
        raise remote.client.changed(name)
    raise DeltafinError(f"{name} from {remote.address} does not match its sha256; use another source.")


def describe_shard(remote: Remote, name: str, cancel: threading.Event) -> ShardRecord:
    file = remote.describe(name, cancel)
    if file.size is None or file.size <= header.LENGTH_BYTES:
        raise DeltafinError(f"{remote.address} gives no usable size for {name}; use another source.")
    if file.size <= MAX_LFS_POINTER_BYTES:
        fetch_small(remote, name)  # refuses it if it is a git-lfs pointer
    return ShardRecord(file.size, file.sha256, file.etag, remote.sample(name, file.size, cancel))


def fetch_header(
    remote: Remote, name: str, size: int, parse: Callable[[bytes], Parsed], slot: Slot
) -> tuple[bytes, Parsed]:
    """A safetensors file's bytes before its data, and what `parse` makes of the JSON in them."""

    def fetch() -> tuple[bytes, Parsed]:
        remote.read(name, 0, data := slot.take(header.LENGTH_BYTES), slot.cancel)
        first = bytes(data)
        data = slot.take(header.header_length(first, size, name))
        remote.read(name, header.LENGTH_BYTES, data, slot.cancel)
        return first + data, parse(bytes(data))

    try:
        return fetch()
    except (GaveUp, RangesIgnored):
        raise
    except DeltafinError:  # try once more, since the header may have been damaged on its way
        return fetch()


def peek_config(remote: Remote) -> tuple[ModelConfig, bytes]:
    """Fetch the config without storing it, for a dry run. Returns its text too."""
    with _recognising_gguf(remote):
        text = fetch_small(remote, "config.json")
    return _parse_config(remote, text), text


@contextlib.contextmanager
def _recognising_gguf(remote: Remote) -> Iterator[None]:
    """If the source lacks one of K3's files because it is a GGUF repository, say that instead."""
    try:
        yield
    except Unavailable as refusal:
        if refusal.status == 404:
            foreign.refuse_gguf_address(str(remote.address))
        raise


def _parse_config(remote: Remote, data: bytes) -> ModelConfig:
    origin = remote.address.url("config.json")
    return ModelConfig.parse(parse_json_object(data, origin, "check K3_HF_HOST and K3_HF_PATH"), origin)


class Metadata:
    def __init__(self, settings: Settings, manifest: Manifest, remote: Remote) -> None:
        self._settings = settings
        self._manifest = manifest
        self._remote = remote
        self._folder = settings.meta_dir

    def fetch_config(self) -> ModelConfig:
        for folder in (self._folder, self._folder / "shards", self._folder / WHOLE_FOLDER):
            filesystem.remove_leftovers(folder)
        manifest = self._manifest
        if manifest.checkpoint is None:
            before = manifest.host, manifest.path, manifest.revision
            with _recognising_gguf(self._remote):
                self._remote.pin(_NEVER)
            if before != (manifest.host, manifest.path, manifest.revision):  # a new source: start afresh
                for name in SMALL_FILES:
                    (self._folder / name).unlink(missing_ok=True)
                manifest.files, manifest.shards = {}, {}
                self._remote.discard_whole_shards()
        if not self._is_intact("config.json"):
            data = fetch_small(self._remote, "config.json", manifest.files.get("config.json"))
            _parse_config(self._remote, data)
            self._store("config.json", data)
        return ModelConfig.load(self._folder)

    def fetch_others(self, config: ModelConfig) -> None:
        manifest, is_new = self._manifest, self._manifest.checkpoint is None
        with _recognising_gguf(self._remote):
            self._fetch_small_files(config, is_new)
        names = header.text_shards(self._folder / header.INDEX_NAME) if is_new else list(manifest.shards)
        maps = self.fetch_rests(config, [name for name in names if not self._is_intact(rest_name(name))])
        if is_new or not self._is_intact(LAYOUT_NAME):
            every = [maps.get(name) or self._stored_map(config, name) for name in names]
            header.check_complete(config, every, self._remote.address)
            records.write_record(self._folder / LAYOUT_NAME, {"shards": [shard.to_json() for shard in every]})
            self._record(LAYOUT_NAME)
        if is_new:
            contents = {name: [each.size, each.sha256 or each.sample] for name, each in manifest.shards.items()}
            manifest.checkpoint = records.digest([manifest.files["config.json"], contents])
            manifest.save(self._settings)
            if not all(each.sha256 for each in manifest.shards.values()):
                warn(f"{self._remote.address.host} gives no sha256, so downloads cannot be checked against it.")

    def fetch_rests(self, config: ModelConfig, names: list[str]) -> dict[str, ShardMap]:
        (self._folder / "shards").mkdir(exist_ok=True)
        maps = {}
        with progress("Shard headers", len(names), "shard", delay=1.0, leave=False) as bar:
            for batch in (names[:1], names[1:]):  # one alone first, to learn cheaply how the server treats ranges
                with in_order(lambda n, slot: self._fetch_rest(config, n, slot), batch, _HEADER_CONNECTIONS) as done:
                    for shard, record in done:
                        maps[shard.name] = shard
                        self._manifest.shards.setdefault(shard.name, record)
                        self._record(rest_name(shard.name))
                        bar.update()
        return maps

    def _fetch_small_files(self, config: ModelConfig, is_new: bool) -> None:
        unused = CODE_FILES if config.indexer else ()  # Moonshot has published no layer with an indexer
        absent = []
        for name in (header.INDEX_NAME, *SMALL_FILES):
            sha256 = self._manifest.files.get(name)
            if (sha256 or (is_new and name not in unused)) and not self._is_intact(name):
                most_bytes = header.MAX_INDEX_BYTES if name == header.INDEX_NAME else _MAX_FILE_BYTES
                try:
                    self._store(name, fetch_small(self._remote, name, sha256, most_bytes))
                except Unavailable as refusal:
                    # Take 404 as absent, and from a plain server (one with no revisions) any refusal, as some say 403.
                    is_lacking = refusal.status == 404 or self._manifest.revision is None
                    if sha256 or name == header.INDEX_NAME or not is_lacking:
                        raise
                    absent.append(name)
        if set(absent) & set(CODE_FILES):
            say("This source has no copy of Moonshot's code, so the built-in layer will run.")
        if "tiktoken.model" in absent:
            warn("this source has no tiktoken.model, so prompts can only be given as token ids.")

    def _fetch_rest(self, config: ModelConfig, name: str, slot: Slot) -> tuple[ShardMap, ShardRecord]:
        record = self._manifest.shards.get(name) or describe_shard(self._remote, name, slot.cancel)
        start, shard = fetch_header(
            self._remote, name, record.size, lambda text: header.map_shard(config, name, text, record.size), slot
        )
        runs = shards.rest_runs(config, shard)[1:]
        if sum(length for _, length in runs) > _MAX_REST_BYTES:
            raise DeltafinError(f"{name} is mostly tensors that K3 does not have; use a checkpoint in K3's format.")
        with atomic_write(self._folder / rest_name(name)) as file:
            file.write(start)
            file.writelines(self._fetch_runs(name, runs, slot))
        return shard, record

    def _fetch_runs(self, name: str, runs: list[tuple[int, int]], slot: Slot) -> Iterator[memoryview]:
        for offset, length in runs:
            self._remote.read(name, offset, data := slot.take(length), slot.cancel)
            yield data

    def _stored_map(self, config: ModelConfig, name: str) -> ShardMap:
        size = self._manifest.shards[name].size
        with open(self._folder / rest_name(name), "rb") as file:
            length = header.header_length(file.read(header.LENGTH_BYTES), size, name)
            return header.map_shard(config, name, file.read(length), size)

    def _is_intact(self, name: str) -> bool:
        return name in self._manifest.files and records.file_digest(self._folder / name) == self._manifest.files[name]

    def _store(self, name: str, data: bytes) -> None:
        with atomic_write(self._folder / name) as file:
            file.write(data)
        self._record(name)

    def _record(self, name: str) -> None:
        self._manifest.files[name] = hashlib.sha256((self._folder / name).read_bytes()).hexdigest()
        self._manifest.save(self._settings)
