"""Fetching the vision weights, or those of their files that are missing. Text never depends on this step."""

import hashlib
import threading
from dataclasses import replace

from deltafin.checkpoint.vision import PREPROCESSOR_NAME, Preprocessor, TowerConfig
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, parse_json_object
from deltafin.hub.client import Unavailable
from deltafin.install import filesystem, pieces, records
from deltafin.install.drives import PIECES
from deltafin.install.manifest import ShardRecord
from deltafin.install.metadata import describe_shard, fetch_small
from deltafin.install.pipeline import Slot
from deltafin.install.remote import Remote
from deltafin.install.store import Install
from deltafin.install.vision import sum_shard, tower_bytes

_NEVER = threading.Event()


def peek_vision_bytes(remote: Remote, config_json: bytes) -> int:
    """For the plan of a new install, which has no index yet to say whether the tower is there."""
    try:
        tower = TowerConfig.parse(parse_json_object(config_json, "config.json", ""))
    except DeltafinError:
        return 0
    try:
        return tower_bytes(tower) if tower and remote.describe(PREPROCESSOR_NAME, _NEVER) else 0
    except Unavailable:
        return 0


def download_vision(install: Install, remote: Remote, keep_free: int) -> None:
    store = install.vision
    if store.complete_record():
        return store.tidy()
    try:
        found = store.find_tower()
    except DeltafinError as error:
        return warn(f"this install will not read pictures: {error}")
    if found is None:
        return
    (tower, names), old = found, store.record()
    remote.whole_keep_free = keep_free
    remote.confirm(min(install.manifest.shards), _NEVER)  # a server that names no commit may hold other weights by now
    try:
        preprocessor = fetch_small(remote, PREPROCESSOR_NAME, old.preprocessor if old else None)
        sources = {name: describe_shard(remote, name, _NEVER) for name in names}
    except Unavailable as refusal:
        if old or (refusal.status != 404 and install.manifest.revision):  # some plain servers say 403 for 404
            raise
        return warn(f"this install will not read pictures until its source has the vision files: {refusal}")
    try:
        origin = remote.address.url(PREPROCESSOR_NAME)
        Preprocessor.parse(parse_json_object(preprocessor, origin, "use another source"), origin).check_fits(tower)
    except DeltafinError as error:
        return warn(f"this install will not read pictures: {error}")
    shards = {}
    for name, source in sources.items():
        known = old and old.shards.get(name)
        if known and (source.size != known.size or source.sha256 not in (None, known.sha256)):
            raise remote.client.changed(name)
        path, sha256 = store.path(name), known.sha256 if known else source.sha256
        if not (path.exists() and path.stat().st_size == source.size and sha256 in (None, records.file_digest(path))):
            _download(install, remote, name, replace(source, sha256=sha256), keep_free)
        try:
            shards[name] = sum_shard(path, tower, install.crc32c, source.sha256)
        except DeltafinError:  # its header is wrong, which a source with no sha256 may have sent only this once
            path.unlink()
            raise
    with atomic_write(store.preprocessor_path) as file:
        file.write(preprocessor)
    store.save(shards)
    store.tidy()


def _download(install: Install, remote: Remote, name: str, source: ShardRecord, keep_free: int) -> None:
    path, slot = install.vision.path(name), Slot(_NEVER)
    parts = pieces.Pieces(install, remote, name, source, install.vision.path(name, PIECES))
    for _ in range(pieces.ROUNDS):
        spans, digest = parts.fetch(pieces.cut(0, source.size), "Vision weights", keep_free).values(), hashlib.sha256()
        for span in spans:
            digest.update(slot.read(install.reader, span))
        if source.sha256 in (None, digest.hexdigest()):
            filesystem.require_room(path.parent, source.size)
            with atomic_write(path) as file:
                file.writelines(slot.read(install.reader, span) for span in spans)
            return parts.discard()
        warn(f"{name} does not match its sha256, and is fetched again.")
        parts.discard()
    raise parts.keeps_arriving_wrong()
