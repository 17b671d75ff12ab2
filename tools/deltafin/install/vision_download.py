"""Fetching the vision weights, or those of their files that are missing. Text never depends on this step."""

import threading

from deltafin.checkpoint.vision import PREPROCESSOR_NAME, Preprocessor, TowerConfig
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, parse_json_object
from deltafin.hub.client import Unavailable
from deltafin.install import filesystem, pieces
from deltafin.install.drives import PIECES
from deltafin.install.manifest import ShardRecord
from deltafin.install.metadata import describe_shard, fetch_small
from deltafin.install.pipeline import Slot
from deltafin.install.remote import Remote
from deltafin.install.spine import DAMAGED
from deltafin.install.store import Install
from deltafin.install.vision import VisionShard, sum_shard, tower_bytes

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
        return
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
        preprocessor = fetch_small(remote, PREPROCESSOR_NAME, old and old.preprocessor)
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
        if known and store.has_shard(name, known):
            shards[name] = known
        else:
            shards[name] = _obtain(install, remote, name, source, tower, keep_free)
        store.path(name, DAMAGED).unlink(missing_ok=True)
    with atomic_write(store.preprocessor_path) as file:
        file.write(preprocessor)
    store.save(shards)


def _obtain(
    install: Install, remote: Remote, name: str, source: ShardRecord, tower: TowerConfig, keep_free: int
) -> VisionShard:
    """The shard may be there already, from a run that stopped before it wrote the record."""
    path, slot = install.vision.path(name), Slot(_NEVER)
    parts = pieces.Pieces(install, remote, name, source, install.vision.path(name, PIECES))
    for _ in range(pieces.ROUNDS):
        if not (path.exists() and path.stat().st_size == source.size):
            spans = parts.fetch(pieces.cut(0, source.size), "Vision weights", keep_free)
            filesystem.remove_leftovers(path.parent)
            filesystem.require_room(path.parent, source.size)
            with atomic_write(path) as file:
                file.writelines(slot.read(install.reader, span) for span in spans.values())
        parts.discard()
        try:
            shard = sum_shard(path, tower, install.crc32c, source.sha256)
        except DeltafinError:
            path.unlink()
            raise
        if shard:
            return shard
        path.unlink()
        warn(f"{name} does not match its sha256, and is fetched again.")
    raise parts.keeps_arriving_wrong()
