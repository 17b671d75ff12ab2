"""The sha256 of each shard of an install, by which the machines of a pool compare their weights.

Where the source published none, it is computed once, from the parts that are stored and the source's copy of the
others. It is remembered with the checksum of every part, and holds for as long as the stored parts have those.
"""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path

from deltafin import host
from deltafin.console import progress, say, size, warn_once
from deltafin.errors import DeltafinError
from deltafin.install.component import PIECE_BYTES
from deltafin.install.expert_files import LOW_DISK_BYTES
from deltafin.install.manifest import digest, read_record, write_record
from deltafin.install.pipeline import DISK_READERS, Slot, in_order
from deltafin.install.remote import Remote
from deltafin.install.store import Install, Part, cut, rest_name
from deltafin.install.two_bit import open_remote

OUTAGE_S = 30.0  # how long this waits for the network


def shard_hashes(install: Install) -> dict[str, str]:
    """By each shard's name. A 2-bit layer has an entry too, which covers its files and its place in them."""
    settings, manifest = install.settings, install.manifest
    hashes = {name: record.sha256 or "" for name, record in manifest.shards.items()}
    if not all(hashes.values()):
        parts = {shard.name: install.parts(shard) for shard in install.shards if not hashes[shard.name]}
        hashes |= _compute(install, Remote(settings, manifest, outage_s=OUTAGE_S), parts)
    if unknown := {t.file: t.size for each in manifest.two_bit.values() for t in each.tensors if not t.sha256}:
        parts = {name: [Part(*run, None) for run in cut(0, nbytes, PIECE_BYTES)] for name, nbytes in unknown.items()}
        computed = _compute(install, open_remote(settings, manifest, OUTAGE_S), parts)
    for layer, each in manifest.two_bit.items():
        hashes[f"2-bit layer {layer}"] = digest([[t.offset, t.sha256 or computed[t.file]] for t in each.tensors])
    return hashes


def _compute(install: Install, remote: Remote, parts: dict[str, list[Part]]) -> dict[str, str]:
    hashes = {name: _noted(install, remote, name, each) for name, each in parts.items()}
    if unread := {name: each for name, each in parts.items() if not hashes[name]}:
        every = [part for each in unread.values() for part in each]
        with contextlib.closing(remote):
            remote.whole_keep_free = LOW_DISK_BYTES
            if absent := sum(part.length for part in every if part.span is None):
                say(
                    f"{remote.address.host} gives no sha256, which a pool needs, so the {size(absent)} that this "
                    "machine lacks are read from there once, and not kept."
                )
            total = sum(part.length for part in every)
            with host.keep_awake(), progress("Hashing the weights for the pool, once", total, delay=1.0) as bar:
                hashes |= {name: _read(install, remote, name, each, bar.update) for name, each in unread.items()}
    return hashes


def _read(install: Install, remote: Remote, name: str, parts: list[Part], on_bytes: Callable[[int], object]) -> str:
    def read(part: Part, slot: Slot) -> memoryview:
        if part.span is not None:
            return install.read_part(part, slot)
        try:
            return remote.fetch(name, part.offset, part.length, slot)
        except DeltafinError as error:
            raise DeltafinError(f"A pool needs the sha256 of {name}, which only its source can give: {error}") from None

    install.require_intact(rest_name(name))
    whole, checksums = hashlib.sha256(), {}
    with in_order(read, parts, DISK_READERS) as results:
        for part, data in zip(parts, results, strict=True):
            whole.update(data)
            checksums[part.offset] = install.crc32c(data)
            on_bytes(len(data))
    note, sha256 = _note(install, remote, name), whole.hexdigest()
    try:
        write_record(note, {"checkpoint": install.manifest.checkpoint, "sha256": sha256, "parts": checksums})
        remote.whole_path(name).unlink(missing_ok=True)  # from a server that ignores ranges
    except OSError as error:
        warn_once(f"cannot write in {note.parent} ({error.strerror}), so the next run will hash again.")
    return sha256


def _noted(install: Install, remote: Remote, name: str, parts: list[Part]) -> str:
    """Empty unless there is a note that every stored part agrees with."""
    try:
        note = read_record(_note(install, remote, name), "")
    except DeltafinError:
        return ""
    agrees = all(part.crc32c in (None, note["parts"].get(str(part.offset))) for part in parts)
    return note["sha256"] if agrees and note["checkpoint"] == install.manifest.checkpoint else ""


def _note(install: Install, remote: Remote, name: str) -> Path:
    """A GGUF file is no part of the manifest's `checkpoint`, so its sample tells it from a later one of that name."""
    stem = name if name in install.manifest.shards else f"{Path(name).name}.{remote.manifest.shards[name].sample:.12}"
    return install.settings.meta_dir / "shards" / f"{stem}.hash"
