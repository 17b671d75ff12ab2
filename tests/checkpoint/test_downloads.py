"""Folders as download tools leave them, and downloads that are not K3's released format."""

import json
import os
import re
import shlex

import pytest

from checkpoints import join_shard, save_with_size_limit, shard, split_shard, tiny_config, write_lfs_pointer, write_tiny
from deltafin.checkpoint import folder
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.header import INDEX_NAME
from deltafin.errors import DeltafinError


@pytest.fixture
def model(tmp_path):
    return write_tiny(tmp_path / "my model")


def refusal(model, cache_dir=None):
    with pytest.raises(DeltafinError) as error:
        FolderWeights(model, cache_dir)
    return str(error.value)


def command_in(message):
    return shlex.split(re.search("`(.*)`", message)[1])


@pytest.mark.parametrize("ending", [".aria2", ".st", ".lftp-pget-status"])
def test_a_full_size_shard_with_a_progress_file_is_unfinished_even_if_its_header_is_cached(
    model, tmp_path, monkeypatch, ending
):
    monkeypatch.setattr(folder, "WORTH_CACHING_BYTES", 0)
    FolderWeights(model, tmp_path / "cache")
    (model / (shard(model, 3).name + ending)).touch()
    assert all("is unfinished" in refusal(model, cache_dir) for cache_dir in (None, tmp_path / "cache"))


def test_a_partial_file_matters_only_while_the_shard_is_not_there(model):
    path = shard(model, 3)
    (model / f"{path.name}.part").touch()
    FolderWeights(model)
    path.write_bytes(b"")
    assert f"unfinished, as {path.name}.part shows" in refusal(model)


@pytest.mark.parametrize("number", [1, 3])
@pytest.mark.parametrize("zeros", [(0.5, 1.0), (0.3, 0.8)])
def test_a_shard_that_is_half_zeros_is_unfinished_with_no_other_sign(model, number, zeros):
    path = shard(model, number)
    data = bytearray(path.read_bytes())
    start, stop = (int(share * len(data)) for share in zeros)
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    assert f"{path.name} is cut short or unfinished" in refusal(model)


@pytest.mark.parametrize("pattern", ["*.safetensors", INDEX_NAME, "tiktoken.model", "config.json"])
def test_git_lfs_pointers_are_named_with_the_command(model, pattern):
    for path in model.glob(pattern):
        write_lfs_pointer(path)
    assert "git-lfs pointers" in refusal(model)
    assert command_in(refusal(model))[:2] == ["cd", str(model)] and "git lfs pull" in refusal(model)


def test_every_missing_shard_is_named_with_a_command_for_the_revision_that_was_downloaded(model):
    notes = model / ".cache/huggingface/download"
    notes.mkdir(parents=True)
    (notes / "config.json.metadata").write_text(f"{'b' * 40}\n{'c' * 40}\n1790000000.0\n")
    names = [shard(model, number).name for number in (2, 3, 5)]
    for name in names:
        (model / name).unlink()
    assert f"{names[0]}, {names[1]} and {names[2]} are missing" in refusal(model)
    fetch = ["hf", "download", "moonshotai/Kimi-K3", *names, "--revision", "b" * 40, "--local-dir", str(model)]
    assert command_in(refusal(model)) == fetch


def test_many_missing_shards_of_a_cached_snapshot_are_named_by_their_numbers(tmp_path):
    model = write_tiny(tmp_path / "models--org--k3-small" / "snapshots" / ("a" * 40), num_hidden_layers=16)
    for number in (*range(2, 15), 17):
        shard(model, number).unlink()
    assert "shards 2-14 and 17 are missing" in refusal(model)
    fetch = ["hf", "download", "org/k3-small", "--revision", "a" * 40, "--cache-dir", str(tmp_path)]
    assert command_in(refusal(model)) == fetch


def test_every_short_shard_is_named(model):
    paths = [shard(model, 2), shard(model, 4)]
    for path in paths:
        os.truncate(path, 30_000)
    assert command_in(refusal(model))[3:6] == [*(path.name for path in paths), "--force-download"]


def test_shards_saved_again_with_a_size_limit_are_not_called_damaged(model):
    save_with_size_limit(model, 50_000)
    assert "over several shards, and that layout is not supported" in refusal(model)
    save_with_size_limit(model, 10**9)
    assert len(FolderWeights(model).shards) == 1
    (model / INDEX_NAME).unlink()
    shard(model, 1).rename(model / "model.safetensors")
    assert "in one file, and that layout is not supported" in refusal(model)


@pytest.mark.parametrize("given", ["", "UD-Q2_K_XL", "UD-Q2_K_XL/Kimi-K3-00001-of-00019.gguf"])
def test_a_gguf_download_is_called_that(tmp_path, given):
    (tmp_path / "UD-Q2_K_XL").mkdir()
    (tmp_path / "UD-Q2_K_XL" / "Kimi-K3-00001-of-00019.gguf").write_bytes(b"GGUF\3\0\0\0")
    (tmp_path / "config.json").write_text(json.dumps(tiny_config()))
    assert "is a GGUF build" in (sentence := refusal(tmp_path / given))
    assert f"--two-bit-from {tmp_path / given}`" in sentence


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}, "an MLX build"),
        ({"quantization_config": {"group_size": 64, "bits": 3}}, "an MLX build"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "an NVFP4 build"),
        ({"quantization_config": {"quantized_layers": {"experts": {"quant_algo": "NVFP4"}}}}, "an NVFP4 build"),
        ({"text_config": {"quantization_config": {"format": "nvfp4-pack-quantized"}}}, "an NVFP4 build"),
        ({"quantization_config": {"quant_method": "exl3"}}, "quantized with 'exl3'"),
        ({"model_type": "qwen3_moe"}, "a model of type 'qwen3_moe'"),
        ({"model_type": "kimi_linear"}, "Kimi Linear"),
    ],
)
def test_another_format_or_model_is_called_what_it_is(tmp_path, keys, kind):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config() | keys))
    assert kind in refusal(tmp_path)


def test_an_nvfp4_build_that_describes_itself_only_in_its_own_file_is_called_that(model):
    (model / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert "an NVFP4 build" in refusal(model)


def test_a_stand_in_with_every_header_and_no_weight_opens_with_a_warning(model, capsys):
    for path in model.glob("*.safetensors"):
        header, data = split_shard(path)
        join_shard(path, header, bytes(len(data)))
    assert FolderWeights(model).locate_expert(1, 0) and "all zeros" in capsys.readouterr().err
