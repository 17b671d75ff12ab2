"""A flipped bit gives an error and never other text; --verify names it, and setup fetches only that again."""

import errno
import os
from pathlib import Path

import pytest

import installing
import support
from deltafin.errors import DeltafinError
from deltafin.install.adopt import adopt
from deltafin.install.maintenance import remove, verify
from deltafin.settings import SpineKind
from installing import NO_FLOOR, expert_files, flip_bit, given_install, install, on_tiny, settings, setup_script


@on_tiny
def test_a_damaged_expert_is_named_until_setup_fetches_it_alone(hub, root):
    given_install()
    assert setup_script("--verify").returncode == 0
    victim = expert_files(root)[30]
    flip_bit(victim)
    result = setup_script("--verify")
    assert result.returncode == 1 and len(result.stdout.splitlines()) == 1 and str(victim) in result.stdout
    assert victim.stem in verify(settings()).problems[0]
    hub.forget()
    assert setup_script(*NO_FLOOR).returncode == 0
    assert hub.sent == [victim.stat().st_size]
    assert verify(settings()).problems == [] and len(expert_files(root)) == 36


@on_tiny
@pytest.mark.parametrize("place", ["block", "padding", "table"])
def test_a_damaged_spine_file_is_named_and_only_its_bad_blocks_are_fetched(place, hub):
    tensors = given_install("stream").tensors(SpineKind.BF16, 3)
    victim = tensors[3]
    table = victim.path.stat().st_size - 40
    flip_bit(victim.path, {"block": victim.offset, "padding": tensors[0].nbytes, "table": table}[place])
    (problem,) = verify(settings()).problems
    assert str(victim.path) in problem
    hub.forget()
    install(None)
    assert sum(hub.sent) == {"block": victim.nbytes, "padding": 0, "table": sum(t.nbytes for t in tensors)}[place]
    assert verify(settings()).problems == []


@on_tiny
@pytest.mark.parametrize("name", ["tiktoken.model", "layout.json", "shards/model-00002-of-000007.safetensors.rest"])
def test_damaged_metadata_is_named_and_mended(name, hub, root):
    given_install()
    flip_bit(root / "k3-meta" / name)
    assert name in verify(settings()).problems[0]
    hub.forget()
    install(None)
    assert sum(hub.sent) < 30_000 and verify(settings()).problems == []


def test_a_damaged_manifest_or_config_is_named(root):
    given_install("stream")
    for name in ("config.json", "manifest.json"):
        flip_bit(root / "k3-meta" / name)
        with pytest.raises(DeltafinError, match=f"{name} is damaged"):
            verify(settings())


@on_tiny
def test_a_damaged_int8_file_is_converted_again_with_no_download(hub):
    stored = given_install("stream", spines=["int8"])
    victim = stored.tensors(SpineKind.INT8, 2)[3]
    good = victim.path.read_bytes()
    flip_bit(victim.path, victim.offset)
    assert str(victim.path) in verify(settings()).problems[0]
    hub.forget()
    install(None)
    assert victim.path.read_bytes() == good and hub.seen == []


@on_tiny
def test_missing_experts_fail_a_full_install_only(root):
    given_install("stream")
    assert verify(settings()).problems == []
    given_install()
    expert_files(root)[3].unlink()
    assert "layer 1: 3" in verify(settings()).problems[0]


@pytest.mark.parametrize("part", ["spine", "experts"])
def test_a_flipped_bit_stops_a_generation(part, root):
    matrix = given_install().tensors(SpineKind.BF16, 4)[3]
    if part == "spine":
        flip_bit(matrix.path, matrix.offset)
    for path in expert_files(root)[:24] if part == "experts" else []:
        flip_bit(path)
    with pytest.raises(DeltafinError, match="is damaged .*--verify"):
        installing.forced_logits()


@on_tiny
def test_damage_met_while_finishing_a_shard_is_mended_on_the_way(root):
    matrix = given_install("stream", layers=[1, 3]).tensors(SpineKind.BF16, 2)[3]
    with installing.weights() as opened:
        installing.fetch_expert(opened, 2, 7)
    flip_bit(next(root.glob("k3-experts/*/*.cached")))
    flip_bit(matrix.path, matrix.offset)
    install()
    installing.assert_holds_checkpoint()
    assert len(expert_files(root)) == 36


@on_tiny
def test_all_is_well_only_when_every_shard_matched_the_source(tmp_path):
    given_install()
    assert verify(settings()).summary().startswith("All is well")
    remove(settings(), "experts:1-2")
    findings = verify(settings())
    assert 0 < findings.bytes_unmatched < findings.bytes_read and "All is well" not in findings.summary()
    assert findings.summary().endswith("could not be checked against the source, because 2 shards are not all here.")
    adopt(settings(DELTAFIN_ROOT=tmp_path / "other"), support.MINI)
    summary = verify(settings(DELTAFIN_ROOT=tmp_path / "other")).summary()
    assert summary.endswith(
        "3.6 MB could not be checked against the source, because 10 shards have no published sha256."
    )


@on_tiny
@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_root_that_cannot_be_written_is_verified_and_its_damage_named(root, monkeypatch, code):
    """Permissions do not bind the superuser, who may be running this, so the two calls that write are refused here."""
    given_install()
    real_open = os.open

    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    def open_for_reading(path, flags, *arguments, **options):
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and str(path).startswith(str(root))
        return (refuse if writes else real_open)(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", open_for_reading)
    monkeypatch.setattr(Path, "replace", refuse)
    assert verify(settings()).summary().startswith("All is well")
    flip_bit(victim := expert_files(root)[5])
    findings = verify(settings())
    assert findings.read_only and [str(victim) in problem for problem in findings.problems] == [True]


@on_tiny
def test_verify_works_on_a_read_only_mount(small_drive, monkeypatch):
    monkeypatch.setenv("DELTAFIN_ROOT", str(small_drive("32m") / "k3"))
    given_install()
    small_drive("32m,ro")
    result = setup_script("--verify")
    assert result.returncode == 0 and result.stdout.startswith("All is well"), result.stderr
