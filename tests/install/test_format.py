"""Version 1 of the stored format of an install. Users hold 1.5 TB of it: it never changes."""

import hashlib
import json
import struct
import zlib

from safetensors import safe_open

import support
from installing import given_install

TAG = "199820c08a3b"  # of the mini checkpoint
SHARD_KEYS = {"size", "sha256", "etag", "sample", "seal", "failed"}


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def test_the_manifest_checks_itself_and_names_the_checkpoint(root):
    given_install()
    record = json.loads((root / "k3-meta" / "manifest.json").read_text())
    checksum = record.pop("checksum")
    assert checksum == hashlib.sha256(json.dumps(record, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    assert (record["version"], record["mode"], record["checkpoint"][:12]) == (1, "full", TAG)
    assert all(set(shard) == SHARD_KEYS and shard["seal"] for shard in record["shards"].values())


def test_an_experts_name_holds_its_checksum(root):
    given_install()
    (path,) = root.glob(f"k3-experts/layer-03.{TAG}.noindex/007.*")
    assert path.name == f"007.{crc32c(path.read_bytes()):08x}.bin"


def test_a_spine_file_ends_in_its_table(root):
    given_install()
    data = (root / "k3-resident" / f"layer-02.{TAG}.spine").read_bytes()
    length, table_crc, magic = struct.unpack("<II8s", data[-16:])
    text = data[-16 - length : -16]
    assert (magic, table_crc, json.loads(text)["version"]) == (b"K3SPINE\n", zlib.crc32(text), 1)
    name = "language_model.model.layers.2.self_attn.dt_bias"
    with safe_open(support.MINI / "model-00003-of-000012.safetensors", "numpy") as shard:
        expected = shard.get_tensor(name).tobytes()
    entry = json.loads(text)["tensors"][name]
    assert data[entry["offset"] :].startswith(expected)
    assert (entry["format"], entry["block_rows"], entry["crc32c"]) == ("F32", 96, [crc32c(expected)])
