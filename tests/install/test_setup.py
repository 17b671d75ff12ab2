"""setup_k3.py and fetch_experts_all.py: modes, plans, status, removing, and an install that moves."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import installing
import support
from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.releases import RELEASES, k3_config
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import SetupOptions
from deltafin.install.drives import Drives
from deltafin.install.maintenance import read_status, remove
from deltafin.install.manifest import Manifest
from deltafin.install.plan import make_plan
from deltafin.install.setup import preview, set_up
from deltafin.install.shares import parse_layers
from deltafin.settings import SpineKind
from installing import NO_FLOOR, expert_files, given_install, install, on_tiny, settings, setup_script


def test_a_full_install_resolves_each_shard_once_and_is_found_from_a_new_terminal_with_no_network(hub, tmp_path):
    root = tmp_path / "my drive" / "it's k3"
    result = setup_script(*NO_FLOOR, DELTAFIN_ROOT=root)
    assert result.returncode == 0, result.stderr
    resolves = [seen for seen in hub.seen if seen.server == "hub" and seen.name.endswith(".safetensors")]
    assert sorted(seen.name for seen in resolves) == sorted(hub.sha256)[:10]  # once each, and never the vision shards
    assert not any(seen.range for seen in resolves)
    assert len(hub.connections) < 30 < 400 < len(hub.seen)
    hub.forget()
    assert "full, complete" in setup_script(DELTAFIN_ROOT="", HF_HUB_OFFLINE=1).stdout
    installing.assert_golden(DELTAFIN_ROOT=root)
    assert hub.seen == []


def test_setup_does_not_import_torch():
    code = "import sys, deltafin.install.setup, deltafin.install.maintenance; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=support.TOOLS).returncode == 0


def test_an_expert_is_stored_as_its_raw_span_and_spine_tensors_are_aligned(root):
    stored = given_install()
    assert expert_files(root)[0].read_bytes() == installing.read_span(FolderWeights(support.MINI).locate_expert(1, 0))
    offsets = [tensor.offset for tensor in stored.tensors(SpineKind.BF16, 1)]
    assert offsets == sorted(offsets) and not any(offset % 16384 for offset in offsets)


def test_dry_run_writes_nothing_and_meta_only_fetches_no_weights(hub, root):
    result = setup_script("--dry-run", "--full", *NO_FLOOR)
    assert all(word in result.stdout for word in ("Mode: full", "Download: 3.5 MB", "Time:", "Disk at"))
    assert not root.exists() and {seen.name for seen in hub.seen} == {"config.json", "preprocessor_config.json"}
    assert setup_script("--meta-only").returncode == 0
    assert [path.name for path in root.iterdir() if not path.name.startswith(".")] == ["k3-meta"]
    assert sum(hub.sent) < 0.15 * installing.model_bytes()


def test_moonshots_code_is_downloaded_and_never_run(hub, root, tmp_path):
    source = shutil.copytree(support.MINI, tmp_path / "source")
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    for name in ("modeling_kimi_linear.py", "configuration_kimi_k3.py"):
        (source / name).write_text(code)
    hub.serve(source)
    set_up(settings(), SetupOptions(meta_only=True))
    assert (root / "k3-meta" / "modeling_kimi_linear.py").read_text() == code
    assert not (tmp_path / "ran").exists()


def test_sizes_of_the_real_model():
    k3, drives = ModelConfig.parse(k3_config()), Drives.wanted(settings(), Manifest())
    full, streaming = (make_plan(settings(), k3, drives, None, layers, 0) for layers in (k3.moe_layers, ()))
    assert full.download_bytes - streaming.download_bytes == 1_446_456_066_048
    assert 0 < streaming.needs[0].download - (108_811_877_376 + 2 * 2_348_810_240) < 30e6
    int8_bytes = full.needs[0].allowance
    assert 0.5 < int8_bytes / streaming.download_bytes < 0.54
    assert streaming.needs[0].allowance - int8_bytes == 2 * 25_829_572_608  # a cache for two tokens' experts


def test_no_flag_streams_when_full_does_not_fit_and_says_exactly_what_to_free(monkeypatch):
    def choose(free):
        monkeypatch.setattr(filesystem, "free_bytes", lambda path: free)
        return preview(settings(K3_CACHE_GB=0), SetupOptions(keep_free=1_000_000))

    short = choose(10_000_000)
    lacking = int(re.search(r"does not fit; for that, free .* \(([\d,]+) bytes", short.notes[0])[1].replace(",", ""))
    assert short.mode == choose(10_000_000 + lacking - 1).mode == "stream"
    assert choose(10_000_000 + lacking).mode == "full"


def test_what_cannot_fit_is_never_started(root):
    support.assert_refused(setup_script("--full", "--min-free-gb", "1e9"), "free", "--min-free-gb")
    assert not (root / "k3-resident").exists()


@on_tiny
def test_a_rerun_keeps_the_mode_and_a_plan_counts_only_what_is_missing(hub, root):
    given_install("stream")
    hub.forget()
    assert set_up(settings(), SetupOptions(keep_free=10**18)).manifest.mode == "stream"
    assert hub.seen == []
    install(None, layers=[1, 2])
    assert preview(settings(), SetupOptions("full")).download_bytes == 12 * expert_files(root)[0].stat().st_size


def test_the_spine_comes_first_so_an_interrupted_full_install_streams(hub, root):
    first_expert = FolderWeights(support.MINI).locate_expert(1, 0)

    def refuse_experts(request):
        if request.name == first_expert.path.name and request.covers(first_expert.offset):
            return installing.answer(404)(request)

    given_install()
    shutil.rmtree(next(root.glob("k3-experts/layer-01*")))
    next(root.glob("k3-resident/head*")).unlink()  # of a later shard than that expert
    hub.style, hub.fault = "mirror", refuse_experts
    with pytest.raises(DeltafinError, match="404"):
        install()
    hub.fault = None
    assert not read_status(settings()).experts.complete
    installing.assert_golden()


@on_tiny
def test_fetch_keeps_what_is_cached_and_takes_layers(hub, root):
    given_install("stream")
    with installing.weights() as opened:
        installing.fetch_expert(opened, 2, 5)
    hub.forget()
    assert "Download:" in support.run_script("fetch_experts_all.py", "--dry-run").stdout and hub.seen == []
    assert support.run_script("fetch_experts_all.py", "--layers", "2-2,3", *NO_FLOOR).returncode == 0
    assert len(hub.ranges()) == 2 * 12 - 1 and {path.suffix for path in expert_files(root)} == {".bin"}
    assert "full, complete" in support.run_script("fetch_experts_all.py", *NO_FLOOR).stdout
    assert len(hub.ranges()) == 3 * 12 - 1
    installing.assert_holds_checkpoint()


@pytest.mark.parametrize(
    ("command", "word"),
    [
        ("fetch_experts_all.py --layers 4-2", "1-4,9"),
        ("fetch_experts_all.py", "No model is installed"),
        ("convert_spine_int8.py", "No model is installed"),
        ("setup_k3.py --verify", "No model is installed"),
        ("setup_k3.py --remove int8 --remove state", "--remove is given twice"),
        ("setup_k3.py --remove everything", "spine or state"),
        ("setup_k3.py --remove int8 --dry-run", "--dry-run"),
        ("setup_k3.py --min-free-gb lots", "gigabytes"),
        ("setup_k3.py --full --stream", "not allowed"),
        ("setup_k3.py --share 0/3", "from 1 to 3"),
        ("setup_k3.py --share half", "1,2/4"),
        ("setup_k3.py --worker --stream", "--stream"),
        ("setup_k3.py --worker --drafter", "on the head"),
        ("setup_k3.py --share 1/2 --from somewhere", "--share"),
        ("setup_k3.py --drafter --status", "installing only"),
        ("setup_k3.py --from no-such-folder", "not a folder"),
    ],
)
def test_bad_input_gets_one_sentence_and_writes_nothing(command, word, root):
    support.assert_refused(support.run_script(*command.split()), word)
    assert not root.exists()


def test_layers_without_experts_are_refused():
    with pytest.raises(DeltafinError, match="from 1 to 8"):
        install(None, layers=[0, 1])


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9)), min_size=1, max_size=5))
def test_layer_lists_mean_their_union(runs):
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in runs)
    assert parse_layers(text) == {layer for first, more in runs for layer in range(first, first + more + 1)}


def test_offline_with_something_to_download_says_so(hub):
    with pytest.raises(DeltafinError, match="HF_HUB_OFFLINE"):
        install(HF_HUB_OFFLINE=1)
    assert hub.seen == []


def test_remove_leaves_a_working_install(hub, root):
    given_install(spines=["int8"])
    (root / "k3-state").mkdir()
    (root / "k3-state" / "saved").write_bytes(b"x" * 5000)
    assert "5.0 kB" in setup_script("--status").stdout
    for part in ("experts:2-3", "int8", "state"):
        assert "Freed" in setup_script("--remove", part).stdout
    status = read_status(settings())
    assert (status.experts.count, status.spines[SpineKind.INT8].count, status.mode) == (6 * 24, 0, "stream")
    assert list((root / "k3-state").iterdir()) == []
    installing.assert_golden()
    remove(settings(), "experts")
    install(None)
    assert expert_files(root) == []


def test_files_deleted_or_cut_by_hand_count_as_missing(hub, root):
    given_install()
    files = expert_files(root)
    files[0].unlink()
    files[1].write_bytes(b"short")
    shutil.rmtree(files[-1].parent)
    next(root.glob("k3-resident/head*")).unlink()
    (root / "k3-meta" / "tiktoken.model").unlink()
    (root / "k3-meta" / "layout.json").unlink()
    assert not read_status(settings()).complete
    with pytest.raises(DeltafinError, match="tiktoken.model is missing; run .*setup"):
        installing.weights()
    hub.forget()
    install(None)
    assert len(hub.ranges()) == 2 + 24 + 4
    installing.assert_holds_checkpoint()


def test_weights_survive_the_loss_of_the_metadata(hub, root):
    given_install()
    shutil.rmtree(root / "k3-meta")
    hub.forget()
    install(None)
    assert sum(hub.sent) < 0.15 * installing.model_bytes()
    installing.assert_holds_checkpoint()


def test_a_moved_install_with_finder_litter_works_and_keeps_its_identity(hub, root, tmp_path):
    given_install()
    with installing.weights() as opened:
        identity = opened.identity
    moved = shutil.copytree(root, tmp_path / "new place")
    shutil.rmtree(root)
    for path in list(moved.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        (path.parent / ".DS_Store").touch()
    hub.forget()
    assert setup_script("--verify", DELTAFIN_ROOT=moved).returncode == 0
    install(None, DELTAFIN_ROOT=moved)
    with installing.weights(DELTAFIN_ROOT=moved) as opened:
        assert opened.identity == identity
    installing.assert_golden(DELTAFIN_ROOT=moved)
    assert hub.seen == [] and not root.exists()


@pytest.mark.parametrize("part", ["drafter", "vision", "int8"])
def test_removing_passes_over_the_files_that_macos_deletes_by_itself(part, root, monkeypatch):
    """On exFAT each file has a companion `._NAME`, which goes when the file does."""
    stored, unlink = given_install("stream"), Path.unlink
    files = {"drafter": stored.drafter_files, "vision": stored.vision_files, "int8": stored.spines[SpineKind.INT8]}[
        part
    ]
    (path := files.path(0)).parent.mkdir()
    path.write_bytes(b"weights")
    path.with_name(f"._{path.name}").write_bytes(b"attributes")

    def unlink_both(each, missing_ok=False):
        unlink(each, missing_ok)
        unlink(each.with_name(f"._{each.name}"), missing_ok=True)

    monkeypatch.setattr(Path, "unlink", unlink_both)
    assert remove(settings(), part) == len(b"weights") and list(path.parent.iterdir()) == []


@on_tiny
def test_a_newer_format_is_refused_and_a_newer_pin_downloads_nothing(hub, root, monkeypatch):
    given_install()
    monkeypatch.setitem(RELEASES, "k3", replace(RELEASES["k3"], revision="later"))
    install(None)
    assert hub.seen == []
    path = root / "k3-meta" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4}))
    support.assert_refused(setup_script(), "newer Deltafin")


MOUNTS = """/dev/disk3s1s1 on / (apfs, sealed, local, read-only, journaled)
/dev/disk5s1 on /Volumes/My T7 (exfat, local, nodev, nosuid, noowners)
/dev/sdb1 on /media/me/T7 type exfat (rw,nosuid)
"""


@pytest.mark.parametrize(
    ("path", "kind"), [("/Volumes/My T7/k3", "exfat"), ("/media/me/T7", "exfat"), ("/media/me/T77", "apfs")]
)
def test_filesystem_is_found_from_either_systems_mount_table(path, kind):
    assert filesystem.filesystem_type(Path(path), MOUNTS) == kind


def test_exfat_gets_a_warning(root, monkeypatch, capsys):
    monkeypatch.setattr(host, "mount_table", lambda: f"/dev/sdb1 on {root.resolve()} type exfat (rw)")
    set_up(settings(), SetupOptions(meta_only=True))
    assert "exFAT" in capsys.readouterr().err
