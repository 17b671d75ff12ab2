"""Telling whether two machines have the same checkpoint, when each may hold another part of it, in another form."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from deltafin.files import read_json_object

SAMPLE_BYTES = 1024  # part of the stored format, so it must not change


class ShardPrint(NamedTuple):
    size: int
    sample: str | None
    sha256: str | None  # as published


class Fingerprint(NamedTuple):
    """Compare two with `matches`, since only one of them may know the published hashes."""

    sampled: str  # covers the config, and each shard's size and sample
    published: str | None = None  # covers every byte of the shards

    @classmethod
    def of(cls, folder: Path, shards: Iterable[ShardPrint]) -> "Fingerprint":
        """`folder` holds config.json, and `shards` are in the order of their names."""
        config, shards = read_json_object(folder / "config.json", "download that file again"), list(shards)
        hashes = [shard.sha256 for shard in shards]
        sampled = _digest([config, [(shard.size, shard.sample) for shard in shards]])
        return cls(sampled, _digest(hashes) if all(hashes) else None)

    def matches(self, other: "Fingerprint") -> bool:
        is_unknown = None in (self.published, other.published)
        return self.sampled == other.sampled and (is_unknown or self.published == other.published)


def sample_run(size: int) -> tuple[int, int]:
    """The offset and length of a file's sample. In a shard with experts, the middle lies among them."""
    return size // 2, min(SAMPLE_BYTES, size - size // 2)


def sample_file(path: Path) -> str:
    with open(path, "rb") as file:
        offset, length = sample_run(os.fstat(file.fileno()).st_size)
        return hashlib.sha256(os.pread(file.fileno(), length, offset)).hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
