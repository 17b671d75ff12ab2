"""A Hugging Face download, read where it lies and never written to."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from deltafin import host
from deltafin.checkpoint import downloads, header, layout
from deltafin.checkpoint.config import REFETCH, ModelConfig
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.vision import PREFIXES, PREPROCESSOR_NAME, Preprocessor, TowerConfig, tower_specs
from deltafin.checkpoint.weights import Span, StoredTensor, VisionWeights, Weights, hash_checkpoint, no_tower
from deltafin.console import progress, warn, warn_once
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.settings import SpineKind

MAP_VERSION = 1
WORTH_CACHING_BYTES = 1 << 20  # a smaller index and its headers parse faster than anyone notices
SETTLED_S = 2.0  # the coarsest clock of a filesystem: a file that is younger could change again and keep its times


class FolderWeights(Weights):
    """`cache_dir` keeps the shards' maps and hashes, so that only the first run parses K3's 497,220 entries."""

    def __init__(self, folder: Path, cache_dir: Path | None = None, label: str | None = None) -> None:
        if not (folder / header.INDEX_NAME).exists():
            downloads.refuse_gguf_files(folder)
        if not folder.is_dir():
            raise DeltafinError(f"{folder} is not a folder; give the one that holds config.json and the shards.")
        downloads.refuse_nvfp4_files(folder)
        downloads.refuse_lfs_pointers(folder, ["config.json", "tokenizer_config.json", "tiktoken.model"])
        self.config = ModelConfig.load(folder)
        self.folder = folder
        self.spine = SpineKind.BF16
        self.label = label or str(folder)
        self.repair = f"check the drive, or download that file into {folder} again"
        self.shards, self.identity = _load_maps(folder, self.config, cache_dir)
        self._hashes = FileHashes(cache_dir)
        self._tensors = {t.spec.name: t for shard in self.shards for _, t in shard.spine_tensors(self.config, folder)}
        self._experts = {layer: (folder / s.name, offsets) for s in self.shards for layer, offsets in s.experts.items()}

    def tensors(self, unit: int) -> list[StoredTensor]:
        return [self._tensors[spec.name] for spec in layout.unit_specs(self.config, unit)]

    def locate_expert(self, layer: int, expert: int) -> Span:
        path, offsets = self._experts[layer]
        return Span(path, offsets[expert], self.expert_format(layer).nbytes)

    @cached_property
    def checkpoint_hash(self) -> str:
        """A download tool's note of a file's hash is not believed, since it outlives an edit."""
        return hash_checkpoint(self.folder, self._hashes.of([self.folder / shard.name for shard in self.shards]))

    def changed_since_hashed(self, layer: int | None = None) -> Path | None:
        return self._hashes.changed(None if layer is None else self._experts[layer][0])

    def _open_vision(self) -> VisionWeights:
        found = find_tower(self.folder)
        if found is None:
            raise no_tower(self.label)
        (tower, names), folder = found, self.folder
        downloads.require_files(self.config, folder, [PREPROCESSOR_NAME, *names])
        try:
            tensors = [tensor for name in names for tensor in tower_tensors(folder / name, tower)]
        except header.CutShort:
            raise downloads.incomplete(self.config, folder, names, "cut short or unfinished") from None
        return vision_weights(folder, tower, tensors, downloads.stamps(folder, names))


def find_tower(folder: Path) -> tuple[TowerConfig, list[str]] | None:
    """The tower and the names of its shards, by the config and the index in `folder`. None if either has no tower."""
    tower = TowerConfig.load(folder)
    if tower is None:
        return None
    shard_of = header.shards_under(folder / header.INDEX_NAME, PREFIXES)
    names = [spec.name for spec in tower_specs(tower)]
    return (tower, sorted({shard_of[name] for name in names})) if shard_of.keys() >= set(names) else None


def tower_tensors(shard: Path, tower: TowerConfig) -> list[StoredTensor]:
    return header.read_header(shard).tensors(tower_specs(tower), shard)


def vision_weights(folder: Path, tower: TowerConfig, tensors: list[StoredTensor], contents: object) -> VisionWeights:
    """`folder` holds the two configs, and `contents` is something that changes whenever the tensors may have."""
    preprocessor = Preprocessor.load(folder)
    preprocessor.check_fits(tower)
    by_name, specs = {tensor.spec.name: tensor for tensor in tensors}, tower_specs(tower)
    if missing := [spec.name for spec in specs if spec.name not in by_name]:
        raise DeltafinError(f"{missing[0]} is not in the shard that the index names; take both from one checkpoint.")
    configs = b"".join((folder / name).read_bytes() for name in ("config.json", PREPROCESSOR_NAME))
    identity = hashlib.sha256(configs + repr(contents).encode()).hexdigest()
    return VisionWeights(tower, preprocessor, [by_name[spec.name] for spec in specs], identity)


def _load_maps(folder: Path, config: ModelConfig, cache_dir: Path | None) -> tuple[list[ShardMap], str]:
    index = folder / header.INDEX_NAME
    if not index.exists() and (folder / "model.safetensors").exists():
        raise header.unsupported_layout(f"{folder} has all its tensors in one file")
    downloads.require_files(config, folder, [header.INDEX_NAME])
    cache = None
    if cache_dir is not None and _stat(index).st_size >= WORTH_CACHING_BYTES:
        cache = cache_dir / f"{_name_in_cache(folder)}.json"
        if cached := _read_cache(cache, folder):
            downloads.require_files(config, folder, [shard.name for shard in cached[0]])
            return cached
    names = header.text_shards(index)
    downloads.require_files(config, folder, names)
    identity = _identity(folder, names)
    shards = _read_maps(config, folder, names)
    header.check_complete(config, shards, folder)
    if cache is not None:
        record = {"version": MAP_VERSION, "identity": identity, "shards": [shard.to_json() for shard in shards]}
        body = json.dumps(record)
        _write_cache(cache, f"{hashlib.sha256(body.encode()).hexdigest()}\n{body}", "read the shard headers again")
    return shards, identity


def _read_maps(config: ModelConfig, folder: Path, names: list[str]) -> list[ShardMap]:
    shards, short = [], []
    for name in progress("Reading shard headers", len(names), "shard", iterable=names, delay=1.0, leave=False):
        try:
            shard, zeros = read_map(config, folder / name)
        except header.CutShort:
            short.append(name)
            continue
        is_unfilled = sum(zeros) > 1  # one is allowed, since an edited model may have a matrix or an expert zeroed
        if is_unfilled:
            short.append(name)
        if all(zeros) or not is_unfilled:
            shards.append(shard)
    with_experts = [shard.name for shard in shards if shard.experts]
    if len(shards) == len(names) and with_experts and set(with_experts) <= set(short):
        # An interrupted download never has every header and no weight, so this is a sparse copy made to try the size.
        warn(f"the weights in {folder} are all zeros, so its answers will mean nothing.")
    elif short:
        raise downloads.incomplete(config, folder, short, "cut short or unfinished")
    return shards


def read_map(config: ModelConfig, path: Path) -> tuple[ShardMap, list[bool]]:
    """The shard's map and, for a few of its matrices and experts, whether each ends in zeros."""
    with header.opened(path) as (descriptor, header_json, size):
        shard = header.map_shard(config, path.name, header_json, size)
        return shard, downloads.sample_zeros(config, shard, descriptor)


def _stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); {REFETCH}.") from None


def _identity(folder: Path, shard_names: list[str]) -> str:
    """A hash of the config and of each resolved file's size, inode and modification time."""
    stats = [_stat(folder / name) for name in (header.INDEX_NAME, *shard_names)]
    stamps = repr([(stat.st_size, stat.st_ino, stat.st_mtime_ns) for stat in stats])
    return hashlib.sha256((folder / "config.json").read_bytes() + stamps.encode()).hexdigest()


def _read_cache(cache: Path, folder: Path) -> tuple[list[ShardMap], str] | None:
    try:
        digest, body = cache.read_bytes().split(b"\n", 1)
        record = json.loads(body)
        if digest.decode() != hashlib.sha256(body).hexdigest() or record["version"] != MAP_VERSION:
            return None
        shards = [ShardMap.from_json(shard) for shard in record["shards"]]
        identity = _identity(folder, [shard.name for shard in shards])
    except (OSError, ValueError, DeltafinError):
        return None
    return (shards, identity) if identity == record["identity"] else None


def _name_in_cache(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]


def _write_cache(path: Path, text: str, otherwise: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(text.encode())
    except OSError as error:
        warn_once(f"cannot write in {path.parent} ({error.strerror}), so the next run will {otherwise}.")


class FileHashes:
    """The sha256 of shards. Each is read once, and remembered for as long as its file stays the same.

    `notes_dir` gets a note as soon as a file is hashed, so an interruption loses the work on one file at most.
    """

    def __init__(self, notes_dir: Path | None) -> None:
        self._notes_dir = notes_dir
        self._stats: dict[Path, os.stat_result] = {}  # from before each file was read

    def of(self, paths: Sequence[Path]) -> dict[str, str]:
        """By each file's name."""
        self._stats = {path: path.stat() for path in paths}
        hashes = {path: self._noted(path) for path in paths}
        if unread := [path for path in paths if not hashes[path]]:
            total = sum(self._stats[path].st_size for path in unread)
            with host.keep_awake(), progress("Hashing the weights, once", total, delay=1.0) as bar:
                hashes |= {path: self._read(path, bar.update) for path in unread}
        if changed := self.changed():
            raise DeltafinError(f"{changed} changed while it was hashed; start again once nothing writes to it.")
        return {path.name: sha256 for path, sha256 in hashes.items()}

    def changed(self, only: Path | None = None) -> Path | None:
        """A file that is no longer the one that was hashed. One that has gone is left to the read that needs it."""
        for path, stat in self._stats.items():
            with contextlib.suppress(OSError):
                if only in (None, path) and _stamp(path.stat()) != _stamp(stat):
                    return path
        return None

    def _read(self, path: Path, on_bytes: Callable[[int], object]) -> str:
        stat, digest, piece = self._stats[path], hashlib.sha256(), memoryview(bytearray(1 << 22))
        is_settled = abs(time.time() - stat.st_ctime) >= SETTLED_S
        try:
            with open(path, "rb", buffering=0) as file:
                while count := file.readinto(piece):
                    digest.update(piece[:count])
                    on_bytes(count)
        except OSError as error:
            raise DeltafinError(f"Cannot read {path} ({error.strerror}); check the drive and the file.") from None
        if is_settled and (note := self._note(path)):
            _write_cache(note, f"{_stamp(stat)} {digest.hexdigest()}\n", "hash again")
        return digest.hexdigest()

    def _noted(self, path: Path) -> str:
        """The noted hash. It is empty if the note is missing, cut short, or of the file as it was before a change."""
        with contextlib.suppress(OSError, ValueError):
            if note := self._note(path):
                sha256 = note.read_text().removeprefix(_stamp(self._stats[path]))
                return sha256.strip() if re.fullmatch(" [0-9a-f]{64}\n", sha256) else ""
        return ""

    def _note(self, path: Path) -> Path | None:
        return self._notes_dir and self._notes_dir / f"{_name_in_cache(path)}.sha256"


def _stamp(stat: os.stat_result) -> str:
    """What shows that a file has changed. It includes the ctime, because a tool can set the mtime back."""
    return str([stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns])
