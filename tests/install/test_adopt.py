"""--from: a Hugging Face download, used where it lies."""

import hashlib
import shutil

import pytest

import installing
import support
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.adopt import adopt
from deltafin.install.maintenance import read_status, verify
from deltafin.install.source import open_weights
from deltafin.install.spine import convert
from installing import flip_bit, on_tiny, settings, setup_script

SHARD = "model-00003-of-000012.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(support.MINI, tmp_path / "Kimi K3")


@pytest.fixture
def hub_cache(tmp_path):
    model = tmp_path / "models--org--k3"
    snapshot = model / "snapshots" / ("a" * 40)
    for path in (snapshot, model / "blobs", model / "refs"):
        path.mkdir(parents=True)
    (model / "refs" / "main").write_text("a" * 40)
    for path in filter(lambda path: path.is_file(), support.MINI.iterdir()):
        blob = hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copy(path, model / "blobs" / blob)
        (snapshot / path.name).symlink_to(f"../../blobs/{blob}")
    return model


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_folder_is_adopted_with_no_network_no_copy_and_no_write(hub, root, folder):
    before = stamps(folder)
    assert setup_script("--from", folder, "--min-free-gb", "1e9").returncode == 0
    assert filesystem.bytes_under(root) < 100_000
    installing.assert_holds_checkpoint()
    installing.assert_golden()
    convert(settings())
    for arguments in ([], ["--verify"], ["--dry-run"]):
        assert setup_script(*arguments).returncode == 0
    assert "Nothing to fetch" in support.run_script("fetch_experts_all.py").stdout
    support.assert_refused(setup_script("--remove", "experts"), "never writes")
    assert open_weights(settings()).spine == open_weights(settings(K3_SPINE="int8"), folder).spine == "int8"
    assert stamps(folder) == before and hub.seen == []


def test_a_cache_snapshot_is_checked_against_its_blobs_names(hub_cache):
    adopt(settings(), hub_cache)
    status = read_status(settings())
    assert (status.revision, status.shards_checked) == ("a" * 40, 10)
    flip_bit(hub_cache / "snapshots" / ("a" * 40) / SHARD)
    with pytest.raises(DeltafinError, match=f"{SHARD} does not match the sha256"):
        adopt(settings(), hub_cache)


def test_later_damage_is_named_and_not_accepted_by_a_rerun(folder):
    adopt(settings(), folder)
    flip_bit(folder / SHARD)
    (problem,) = verify(settings()).problems
    assert str(folder / SHARD) in problem
    support.assert_refused(setup_script(), SHARD, "has changed")
    shutil.copy(support.MINI / SHARD, folder)
    installing.install(None)
    assert verify(settings()).problems == []


def test_a_moved_folder_is_named_and_adopted_again_with_its_identity_and_int8_spine(folder, tmp_path):
    adopt(settings(), folder)
    convert(settings())
    identity = open_weights(settings()).identity
    moved = folder.rename(tmp_path / "moved")
    for attempt in (installing.weights, lambda: installing.install(None)):
        with pytest.raises(DeltafinError, match=f"volume with {folder} is not there"):
            attempt()
    adopt(settings(), moved)
    assert open_weights(settings()).identity == identity


def test_other_weights_get_another_identity_and_lose_the_int8_spine(root, folder):
    installing.given_install("folder")
    identity = open_weights(settings()).identity
    convert(settings())
    flip_bit(folder / SHARD, -1 + (folder / SHARD).stat().st_size)
    adopt(settings(), folder)
    assert open_weights(settings()).identity != identity and not list(root.glob("k3-resident-int8/*"))


@on_tiny
def test_adopting_and_downloading_do_not_share_a_root(root):
    installing.given_install("folder")
    with pytest.raises(DeltafinError, match="another folder"):
        installing.install()
    shutil.rmtree(root)
    installing.given_install("stream")
    with pytest.raises(DeltafinError, match="downloaded install already"):
        adopt(settings(), installing.tiny())
