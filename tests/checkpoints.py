"""A tiny generated checkpoint, and ways to alter one."""

import json
from pathlib import Path

from deltafin.checkpoint import synthetic


def tiny_config(**overrides):
    return synthetic.k3_config(**synthetic.TINY_SIZES | overrides)


def write_tiny(folder, seed=0, **overrides):
    synthetic.write_checkpoint(folder, tiny_config(**overrides), seed)
    return folder


def shard(folder: Path, number):
    return next(folder.glob(f"model-{number:05d}-*"))


def split_shard(path):
    """A shard's header as a dictionary, and its data."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_shard(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
