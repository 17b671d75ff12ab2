"""The metadata of an install: the config, the tokenizer, Moonshot's code and the shards' headers."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import partial

from deltafin.checkpoint import downloads, header
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.header import ShardMap
from deltafin.console import progress, say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, parse_json_object
from deltafin.hub.client import Unavailable
from deltafin.install import filesystem
from deltafin.install.component import Component, Holdings, Need, SetupJob, Verification
from deltafin.install.manifest import Manifest, ShardRecord, digest, file_digest, write_record
from deltafin.install.pipeline import Slot, in_order
from deltafin.install.remote import MAX_FILE_BYTES, WHOLE_FOLDER, Remote
from deltafin.install.store import CODE_FILES, LAYOUT_NAME, SMALL_FILES, Install, rest_name
from deltafin.settings import Settings

_MAX_REST_BYTES = 4 << 30  # unused tensors that share a shard with used ones; K3 has none
_HEADER_CONNECTIONS = 6


def fetch_config(remote: Remote, sha256: str | None = None) -> tuple[ModelConfig, bytes]:
    """The source's config and its text. Nothing is stored."""
    with _recognising_gguf(remote):
        text = remote.fetch_small("config.json", sha256)
    origin = remote.address.url("config.json")
    return ModelConfig.parse(parse_json_object(text, origin, "check K3_HF_HOST and K3_HF_PATH"), origin), text


def install_config(settings: Settings, manifest: Manifest, remote: Remote) -> ModelConfig:
    """The first step of a download, since every component needs the config. It pins the source of a new install."""
    if manifest.checkpoint is None:
        before = manifest.host, manifest.path, manifest.revision
        with _recognising_gguf(remote):
            remote.pin()
        if before != (manifest.host, manifest.path, manifest.revision):  # a new source: start afresh
            for name in SMALL_FILES:
                (settings.meta_dir / name).unlink(missing_ok=True)
            manifest.files, manifest.shards = {}, {}
            remote.discard_whole_shards()
    path, sha256 = settings.meta_dir / "config.json", manifest.files.get("config.json")
    if sha256 is None or file_digest(path) != sha256:
        _, text = fetch_config(remote, sha256)
        with atomic_write(path) as file:
            file.write(text)
        manifest.files["config.json"] = hashlib.sha256(text).hexdigest()
        manifest.save(settings)
    return ModelConfig.load(settings.meta_dir)


def write_layout(install: Install, shards: list[ShardMap]) -> None:
    write_record(install.meta_dir / LAYOUT_NAME, {"shards": [shard.to_json() for shard in shards]})
    install.record_file(LAYOUT_NAME)


@contextlib.contextmanager
def _recognising_gguf(remote: Remote) -> Iterator[None]:
    """If the source lacks one of K3's files because it is a GGUF repository, say that instead."""
    try:
        yield
    except Unavailable as refusal:
        if refusal.status == 404:
            downloads.refuse_gguf_address(str(remote.address))
        raise


class MetadataComponent(Component):
    """It is fetched before the plan is made, since the tag in the names of the weights' files comes from it."""

    title = "Metadata"

    def tidy(self) -> None:
        for name in ("", "shards", WHOLE_FOLDER):
            filesystem.remove_leftovers(self.install.meta_dir / name)

    def plan(self, job: SetupJob) -> Need:
        """Whole shards, from a server that ignores ranges, are deleted once taken apart, so their space comes back."""
        returned = filesystem.bytes_under(self.install.meta_dir / WHOLE_FOLDER)
        return Need(disk=Counter({self.install.drives.root: -returned}))

    def fetch(self, job: SetupJob) -> None:
        install, manifest, remote = self.install, self.install.manifest, job.remote
        is_new = manifest.checkpoint is None
        with _recognising_gguf(remote):
            self._fetch_small_files(remote, is_new)
        names = header.text_shards(install.meta_dir / header.INDEX_NAME) if is_new else list(manifest.shards)
        maps = self.fetch_rests(remote, [name for name in names if not install.is_intact(rest_name(name))])
        if is_new or not install.is_intact(LAYOUT_NAME):
            every = [maps.get(name) or self._stored_map(name) for name in names]
            header.check_complete(install.config, every, remote.address)
            write_layout(install, every)
            install.save()
        if is_new:
            contents = {name: [each.size, each.sha256 or each.sample] for name, each in manifest.shards.items()}
            manifest.checkpoint = digest([manifest.files["config.json"], contents])
            install.save()
            if not all(each.sha256 for each in manifest.shards.values()):
                warn(f"{remote.address.host} gives no sha256, so downloads cannot be checked against it.")

    def verify(self, verification: Verification) -> None:
        for name in self.install.manifest.files:
            if not self.install.is_intact(name):
                verification.report(self.install.meta_dir / name)

    def status(self, holdings: Holdings) -> None:
        manifest = self.install.manifest
        holdings.rows["source"] = str(manifest.folder or f"{manifest.host}{manifest.path}")
        holdings.rows["revision"] = manifest.revision or "not given by the source"
        holdings.rows["metadata"] = size(filesystem.bytes_under(self.install.meta_dir))

    def fetch_rests(self, remote: Remote, names: list[str]) -> dict[str, ShardMap]:
        """Store each shard's header, and its other bytes that no loader reads."""
        (self.install.meta_dir / "shards").mkdir(exist_ok=True)
        maps = {}
        with progress("Shard headers", len(names), "shard", delay=1.0, leave=False) as bar:
            for batch in (names[:1], names[1:]):  # one alone first, to learn cheaply how the server treats ranges
                with in_order(partial(self._fetch_rest, remote), batch, _HEADER_CONNECTIONS) as done:
                    for shard, record in done:
                        maps[shard.name] = shard
                        self.install.manifest.shards.setdefault(shard.name, record)
                        self.install.record_file(rest_name(shard.name))
                        self.install.save()
                        bar.update()
        return maps

    def _fetch_small_files(self, remote: Remote, is_new: bool) -> None:
        install = self.install
        unused = CODE_FILES if install.config.indexer else ()  # Moonshot has published no layer with an indexer
        absent = []
        for name in (header.INDEX_NAME, *SMALL_FILES):
            sha256 = install.manifest.files.get(name)
            if install.is_intact(name) or not (sha256 or (is_new and name not in unused)):
                continue
            is_index = name == header.INDEX_NAME
            try:
                data = remote.fetch_small(name, sha256, header.MAX_INDEX_BYTES if is_index else MAX_FILE_BYTES)
            except Unavailable as refusal:
                # Take 404 as absent, and from a plain server (one with no revisions) any refusal, as some say 403.
                if sha256 or is_index or (refusal.status != 404 and install.manifest.revision):
                    raise
                absent.append(name)
                continue
            with atomic_write(install.meta_dir / name) as file:
                file.write(data)
            install.record_file(name)
            install.save()
        if set(absent) & set(CODE_FILES):
            say("This source has no copy of Moonshot's code, so the built-in layer will run.")
        if "tiktoken.model" in absent:
            warn("this source has no tiktoken.model, so prompts can only be given as token ids.")

    def _fetch_rest(self, remote: Remote, name: str, slot: Slot) -> tuple[ShardMap, ShardRecord]:
        install = self.install
        record = install.manifest.shards.get(name) or remote.describe_shard(name, slot.cancel)
        parse = partial(header.map_shard, install.config, name, file_size=record.size)
        start, shard = remote.fetch_header(name, record.size, parse, slot)
        unused = install.rest_of(shard)[1:]
        if sum(span.length for span in unused) > _MAX_REST_BYTES:
            raise DeltafinError(f"{name} is mostly tensors that K3 does not have; use a checkpoint in K3's format.")
        with atomic_write(install.meta_dir / rest_name(name)) as file:
            file.write(start)
            file.writelines(remote.fetch(span, slot) for span in unused)
        return shard, record

    def _stored_map(self, name: str) -> ShardMap:
        nbytes = self.install.manifest.shards[name].size
        with open(self.install.meta_dir / rest_name(name), "rb") as file:
            length = header.header_length(file.read(header.LENGTH_BYTES), nbytes, name)
            return header.map_shard(self.install.config, name, file.read(length), nbytes)
