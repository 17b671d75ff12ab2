import json
import os

import pytest

from checkpoints import join_shard, shard, split_shard, tiny_config, write_tiny
from deltafin.checkpoint import folder, layout
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.header import INDEX_NAME
from deltafin.errors import DeltafinError

LAYER = layout.layer_prefix(1)


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path / "model")


@pytest.fixture
def headers_read(monkeypatch):
    """The shards whose headers get parsed, with the cache on even for a tiny model."""
    paths, read_map = [], folder.read_map
    monkeypatch.setattr(folder, "WORTH_CACHING_BYTES", 0)
    monkeypatch.setattr(folder, "read_map", lambda config, path: paths.append(path) or read_map(config, path))
    return paths


def refusal(model):
    with pytest.raises(DeltafinError) as error:
        FolderWeights(model)
    return str(error.value)


def read(span):
    return span.path.read_bytes()[span.offset : span.offset + span.length]


def test_spans_hold_the_bytes_of_their_tensors(model):
    weights = FolderWeights(model)
    header, data = split_shard(shard(model, 2))
    content = {name: data[slice(*entry["data_offsets"])] for name, entry in header.items()}
    for tensor in weights.tensors(1):
        assert b"".join(read(block.span) for block in tensor.blocks) == content[tensor.spec.name][: tensor.nbytes]
    for expert in range(12):
        names = [f"{layout.expert_prefix(1, expert)}w{n}.weight_{part}" for n in "123" for part in ("packed", "scale")]
        assert read(weights.locate_expert(1, expert)) == b"".join(content[name] for name in names)


@pytest.mark.parametrize(
    ("key", "dtype"),
    [
        ("self_attn.q_proj.weight", "F16"),
        ("self_attn.q_proj.weight", "F32"),
        ("input_layernorm.weight", "F8_E4M3"),
        ("block_sparse_moe.experts.7.w2.weight_scale", "F8_E8M0"),
    ],
)
def test_an_unsupported_dtype_is_refused_by_name(model, key, dtype):
    header, data = split_shard(shard(model, 2))
    header[LAYER + key]["dtype"] = dtype
    join_shard(shard(model, 2), header, data)
    assert f"{LAYER}{key} in {shard(model, 2).name} has dtype '{dtype}'" in refusal(model)


def test_a_config_from_another_checkpoint_is_refused(model):
    (model / "config.json").write_text(json.dumps(tiny_config(q_lora_rank=64)))
    assert "q_a_proj.weight" in refusal(model) and "config.json implies [64, 64]" in refusal(model)


def test_a_missing_tensor_is_named(model):
    header, data = split_shard(shard(model, 2))
    header["something.else"] = header.pop(f"{LAYER}self_attn.dt_bias")
    join_shard(shard(model, 2), header, data)
    assert f"no tensor {LAYER}self_attn.dt_bias" in refusal(model)


def test_an_expert_in_pieces_is_refused(model):
    header, data = split_shard(shard(model, 2))
    first, second = (f"{layout.expert_prefix(1, expert)}w2.weight_scale" for expert in (3, 4))
    header[first], header[second] = header[second], header[first]
    join_shard(shard(model, 2), header, data)
    assert "experts.3.* in" in refusal(model)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_short_shard_is_named_with_the_fix(model, keep):
    path = shard(model, 3)
    path.write_bytes(path.read_bytes()[:keep])
    assert all(words in refusal(model) for words in (path.name, "cut short", "download"))


def test_a_missing_shard_is_named_unless_only_vision_needs_it(model):
    shard(model, 6).unlink()
    shard(model, 7).unlink()
    FolderWeights(model)
    path = shard(model, 5)
    path.unlink()
    assert f"{path.name} is missing" in refusal(model)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "a\0.safetensors", "config.json", ""])
def test_the_index_cannot_name_a_file_outside_the_folder(model, name):
    (model / INDEX_NAME).write_text(json.dumps({"weight_map": {"language_model.lm_head.weight": name}}))
    assert "no plain file name" in refusal(model)


def test_a_folder_of_links_is_the_same_model_and_is_not_written_to(model, tmp_path, headers_read):
    links = tmp_path / "links"
    links.mkdir()
    for path in model.iterdir():
        (links / path.name).symlink_to(path)
    assert FolderWeights(links, tmp_path / "cache").identity == FolderWeights(model).identity
    assert sorted(os.listdir(links)) == sorted(os.listdir(model))


def test_the_second_start_parses_no_header(model, tmp_path, headers_read):
    first = FolderWeights(model, tmp_path / "cache")
    assert len(headers_read) == 5
    second = FolderWeights(model, tmp_path / "cache")
    assert len(headers_read) == 5
    assert (second.shards, second.identity) == (first.shards, first.identity)


def test_the_cache_notices_a_replaced_shard(model, tmp_path, headers_read):
    before = FolderWeights(model, tmp_path / "cache")
    join_shard(shard(model, 2), *split_shard(shard(model, 2)))  # a longer header, so every offset moves
    after = FolderWeights(model, tmp_path / "cache")
    assert after.identity != before.identity
    assert after.shards == FolderWeights(model).shards != before.shards


def test_the_cache_hides_neither_a_short_shard_nor_an_edited_config(model, tmp_path, headers_read):
    FolderWeights(model, tmp_path / "cache")
    config = (model / "config.json").read_bytes()
    (model / "config.json").write_text(json.dumps(tiny_config(hidden_size=96)))
    with pytest.raises(DeltafinError, match="config.json implies"):
        FolderWeights(model, tmp_path / "cache")
    (model / "config.json").write_bytes(config)
    os.truncate(shard(model, 4), shard(model, 4).stat().st_size - 1)
    with pytest.raises(DeltafinError, match="cut short"):
        FolderWeights(model, tmp_path / "cache")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:65] + b[65:].replace(b"2", b"3")])
def test_a_damaged_cache_is_made_again(model, tmp_path, headers_read, damage):
    first = FolderWeights(model, tmp_path / "cache")
    (cache,) = (tmp_path / "cache").iterdir()
    whole = cache.read_bytes()
    cache.write_bytes(damage(whole))
    assert FolderWeights(model, tmp_path / "cache").shards == first.shards
    assert cache.read_bytes() == whole


def test_a_cache_of_another_version_is_not_trusted(model, tmp_path, headers_read, monkeypatch):
    FolderWeights(model, tmp_path / "cache")
    monkeypatch.setattr(folder, "MAP_VERSION", folder.MAP_VERSION + 1)
    FolderWeights(model, tmp_path / "cache")
    assert len(headers_read) == 10


def test_a_cache_that_cannot_be_written_costs_only_a_warning(model, tmp_path, headers_read, capsys):
    (tmp_path / "file").touch()
    assert FolderWeights(model, tmp_path / "file" / "cache").config.layers == 4
    assert "warning: cannot write" in capsys.readouterr().err
