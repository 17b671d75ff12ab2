"""Finding the vision tower among a checkpoint's files."""

import hashlib
from pathlib import Path

from deltafin.checkpoint import downloads, header
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import TensorSpec
from deltafin.checkpoint.vision import PREFIXES, PREPROCESSOR_NAME, Preprocessor, TowerConfig, tower_specs
from deltafin.checkpoint.weights import StoredTensor, VisionWeights, no_tower
from deltafin.errors import DeltafinError


def find_tower(folder: Path) -> tuple[TowerConfig, list[str]] | None:
    """The tower and the names of its shards, by the config and the index in `folder`. None if either has no tower."""
    tower = TowerConfig.load(folder)
    if tower is None:
        return None
    shard_of = header.shards_under(folder / header.INDEX_NAME, PREFIXES)
    names = [spec.name for spec in tower_specs(tower)]
    return (tower, sorted({shard_of[name] for name in names})) if shard_of.keys() >= set(names) else None


def open_vision(folder: Path, config: ModelConfig, label: str) -> VisionWeights:
    """The tower of a Hugging Face download, read where it lies."""
    found = find_tower(folder)
    if found is None:
        raise no_tower(label)
    tower, names = found
    downloads.require_files(config, folder, [PREPROCESSOR_NAME, *names])
    try:
        tensors = [tensor for name in names for tensor in tensors_in(folder / name, tower_specs(tower))]
    except header.CutShort:
        raise downloads.incomplete(config, folder, names, "cut short or unfinished") from None
    return vision_weights(folder, tower, tensors, downloads.stamps(folder, names))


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


def tensors_in(path: Path, specs: list[TensorSpec]) -> list[StoredTensor]:
    """Those of `specs` that the safetensors file holds."""
    offsets = header.read_header(path).offsets(specs)
    return [StoredTensor.at(spec, path, offsets[spec.name]) for spec in specs if spec.name in offsets]
