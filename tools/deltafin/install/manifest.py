"""`k3-meta/manifest.json`: which checkpoint is installed, from where, and on which drives.

It does not list the weights: what is present is whatever lies on disk under its final name. Like the install's other
JSON files it is a record, which carries the format's version and its own checksum. Readers ignore keys that they do
not know.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import Span
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object
from deltafin.install.shares import WHOLE, Share
from deltafin.settings import Settings, command_line

MANIFEST_NAME = "manifest.json"
FULL, STREAM, FOLDER = "full", "stream", "folder"
VERSION = 1  # of the install in docs/formats.md, except for the manifests below
SHARED_VERSION = 2  # of a share or a worker, which a release that knows only version 1 would fill up
TWO_BIT_VERSION = 3  # of one with 2-bit layers, whose exact experts an earlier release would download


class NewerInstall(DeltafinError):
    """A later release wrote the file. It must not be treated as damaged and replaced."""


@dataclass
class ShardRecord:
    size: int
    sha256: str | None  # as the source gives it
    etag: str | None = None
    sample: str | None = None  # the sha256 of a few bytes, to recognise the shard on a server that gives no hash
    parts_digest: str | None = None  # of its parts' checksums when they last matched `sha256`; stored as "seal"
    failed: bool = False  # the parts did not match `sha256`, and the repair has not finished


@dataclass(frozen=True)
class GgufTensor:
    """One matrix of all of a layer's experts. The last four fields describe its file, as a `ShardRecord` does."""

    file: str
    offset: int
    format: str
    size: int
    sha256: str | None = None
    etag: str | None = None
    sample: str | None = None


@dataclass(frozen=True)
class TwoBitLayer:
    tensors: tuple[GgufTensor, ...]  # in the order of `ExpertFormat.matrices`
    folder: Path | None = None  # where their files are read in place; None if the experts are downloaded

    @property
    def tag(self) -> str:
        """Names these weights, wherever their files lie."""
        return digest([[t.format, t.offset, t.size, t.sha256 or t.sample] for t in self.tensors])[:12]

    def format(self, config: ModelConfig) -> layout.ExpertFormat:
        return layout.expert_format(config, *(layout.Format(tensor.format) for tensor in self.tensors))

    def spans(self, config: ModelConfig, expert: int) -> list[Span]:
        """The expert's matrices in those files. With no `folder`, each path is a file's name at the source."""
        lengths = (matrix.end - matrix.offset for matrix in self.format(config).matrices)
        folder = self.folder or Path()
        return [Span(folder / t.file, t.offset + expert * n, n) for t, n in zip(self.tensors, lengths, strict=True)]


@dataclass
class Manifest:
    mode: str | None = None  # None until weights are asked for
    share: Share = WHOLE  # the experts that a full install holds
    worker: bool = False  # it needs no spine
    checkpoint: str | None = None  # a digest that names these weights; None until the metadata is complete
    revision: str | None = None
    host: str | None = None
    path: str | None = None
    pinned_path: str | None = None  # `path` with the commit in place of a branch
    folder: Path | None = None  # an adopted download
    spine_dir: Path | None = None
    expert_dirs: list[Path] = field(default_factory=list)
    former_dirs: list[Path] = field(default_factory=list)  # these may still hold files that are due to move
    repairs: int = 0  # how often stored weights turned out to differ from the source's
    bf16_removed: bool = False  # the bf16 spine was removed on purpose, and the packed one replaces it
    files: dict[str, str] = field(default_factory=dict)  # path under k3-meta -> sha256
    shards: dict[str, ShardRecord] = field(default_factory=dict)
    two_bit: dict[int, TwoBitLayer] = field(default_factory=dict)  # the layers that run with 2-bit experts
    two_bit_next: dict[int, TwoBitLayer] | None = None  # what that is to become, while a change is unfinished
    two_bit_source: dict[str, Any] = field(default_factory=dict)  # the host, paths and revision of their download

    @classmethod
    def load(cls, settings: Settings) -> "Manifest | None":
        path = settings.meta_dir / MANIFEST_NAME
        if not path.exists():
            return None
        fix = (
            f"delete it and {rerun_setup()} as you did at first, with your latest --two-bit layers if you have any, "
            "which keeps the weights"
        )
        record = read_record(path, fix, TWO_BIT_VERSION)

        def place(text: str) -> Path:
            return _after_move(Path(text), Path(record["root"]), settings.root)

        def layer(each: dict[str, Any]) -> TwoBitLayer:
            tensors = tuple(GgufTensor(**known(GgufTensor, tensor)) for tensor in each["tensors"])
            return TwoBitLayer(tensors, each["folder"] and place(each["folder"]))

        values = known(cls, record)
        for key in filter(record.get, ("two_bit", "two_bit_next")):
            values[key] = {int(number): layer(each) for number, each in record[key].items()}
        values |= {key: record[key] and place(record[key]) for key in ("folder", "spine_dir")}
        values |= {key: [place(text) for text in record[key]] for key in ("expert_dirs", "former_dirs")}
        values["shards"] = {
            name: ShardRecord(**known(ShardRecord, each), parts_digest=each.get("seal"))
            for name, each in record["shards"].items()
        }
        values["share"] = Share.parse(record.get("share", str(WHOLE)))
        return cls(**values)

    @property
    def tag(self) -> str:
        """In the names of the weights' files, to keep other checkpoints' files apart."""
        return (self.checkpoint or "")[:12]

    @property
    def two_bit_wanted(self) -> dict[int, TwoBitLayer]:
        return self.two_bit if self.two_bit_next is None else self.two_bit_next

    @property
    def has_two_bit(self) -> bool:
        """Whether a layer has 2-bit experts, or is changing to or from them."""
        return bool(self.two_bit) or self.two_bit_next is not None

    @property
    def is_partial(self) -> bool:
        """Whether it is meant to run only together with other machines."""
        return self.share != WHOLE or self.worker

    @property
    def streams(self) -> bool:
        """Whether a token may use any expert that is not on disk, and not only those of the share."""
        return self.mode == STREAM or self.share == WHOLE

    def may_download(self, settings: Settings) -> bool:
        """Whether an engine would fetch the experts that no machine has."""
        return self.streams and not (settings.hf_offline or self.folder)

    def save(self, settings: Settings) -> None:
        record: dict[str, Any] = asdict(self) | {"root": settings.root, "share": str(self.share)}
        for shard in record["shards"].values():
            shard["seal"] = shard.pop("parts_digest")
        version = TWO_BIT_VERSION
        if not self.has_two_bit:
            del record["two_bit"], record["two_bit_next"], record["two_bit_source"]
            version = SHARED_VERSION if self.is_partial else VERSION
        write_record(settings.meta_dir / MANIFEST_NAME, record, version)


def _after_move(path: Path, old_root: Path, root: Path) -> Path:
    """Where a recorded path is now, given that it may have moved or been remounted along with the root."""
    moved = Path(os.path.normpath(root / os.path.relpath(path, old_root)))
    return moved if path.is_relative_to(old_root) or (moved.exists() and not path.exists()) else path


def rerun_setup() -> str:
    return f"run `{command_line('setup')}`"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_digest(path: Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def refuse_newer(record: dict[str, Any], path: Path, newest: int = VERSION) -> None:
    version = record.get("version")
    if type(version) is int and version > newest:
        raise NewerInstall(
            f"{path} has format version {version}, from a newer Deltafin than this one; update Deltafin to use it."
        )


def known(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    """The keys that are fields of the dataclass, since a later release may add some without raising the version."""
    return {spec.name: record[spec.name] for spec in fields(kind) if spec.name in record}


def write_record(path: Path, content: dict[str, Any], version: int = VERSION) -> None:
    # The checksum is of the record as it will be read, with its keys and paths as strings.
    record = json.loads(json.dumps({"version": version, **content}, default=os.fspath))
    with atomic_write(path) as file:
        file.write(json.dumps(record | {"checksum": digest(record)}).encode() + b"\n")


def read_record(path: Path, fix: str, newest: int = VERSION) -> dict[str, Any]:
    record = read_json_object(path, fix, 256 << 20)
    refuse_newer(record, path, newest)
    if record.pop("checksum", None) != digest(record):
        raise DeltafinError(f"{path} is damaged (its checksum is wrong); {fix}.")
    del record["version"]
    return record


def optional_record(path: Path) -> dict[str, Any]:
    """A record that can be made again. It is empty if the file is missing or damaged."""
    try:
        return read_record(path, "")
    except NewerInstall:
        raise
    except DeltafinError:
        return {}
