"""An install over several drives, which may move or vanish."""

import os
import shutil
import subprocess
from dataclasses import replace

import pytest

import installing
import support
from deltafin.errors import DeltafinError
from deltafin.install.component import SetupOptions
from deltafin.install.maintenance import read_status, verify
from deltafin.install.setup import set_up
from deltafin.install.source import open_weights
from deltafin.install.spine import convert
from installing import expert_files, given_install, install, on_tiny, settings
from support import slow


@pytest.fixture
def drives(tmp_path):
    return [tmp_path / name for name in ("one", "two 2", "fast")]


def spread(*folders):
    return os.pathsep.join(map(str, folders))


def given_spread_install(**variables):
    """A copy of the full install, which setup then moves to the drives that the variables name."""
    given_install(**{name: value for name, value in variables.items() if name == "DELTAFIN_ROOT"})
    install(None, **variables)


@pytest.mark.slow
def test_every_layer_is_on_every_drive_and_the_install_remembers_them(root, drives):
    one, two, fast = drives
    install(K3_EXPERT_DIRS=spread(one, two), K3_SPINE_DIR=fast)
    convert(settings())
    for drive in (one, two):
        assert [len(list(layer.iterdir())) for layer in drive.glob("k3-experts/*")] == [12] * 8
    assert len(list(fast.glob("k3-resident*/*.spine"))) == 22 and [p.name for p in root.glob("k3-*")] == ["k3-meta"]
    installing.assert_golden(K3_SPINE="bf16")


@on_tiny
def test_new_drives_take_their_share_with_no_download(hub, root, drives, small_drive):
    given_install()
    hub.forget()
    other = small_drive("8m")
    install(None, K3_EXPERT_DIRS=spread(root, other), K3_SPINE_DIR=other)
    assert len(expert_files(root)) == len(expert_files(other)) == 18 and not list(root.glob("k3-resident/*.spine"))
    assert hub.seen == []
    installing.assert_holds_checkpoint()


@on_tiny
def test_a_drive_that_setup_has_not_taken_in_is_reported_and_not_used(drives, capsys):
    given_install()
    installing.assert_holds_checkpoint(K3_EXPERT_DIRS=drives[0])
    assert "holds none of this install" in capsys.readouterr().err and not drives[0].exists()


@on_tiny
@pytest.mark.parametrize("leaves_mount_point", [slow(False), True])
def test_a_vanished_volume_is_named_and_nothing_is_downloaded_in_its_place(leaves_mount_point, hub, drives):
    one, two, elsewhere = drives
    variables = {"K3_EXPERT_DIRS": spread(one, two)}
    given_spread_install(**variables)
    hub.forget()
    with installing.weights() as running:
        two.rename(elsewhere)
        if leaves_mount_point:
            two.mkdir()
        attempts = [
            lambda: installing.fetch_expert(running, 1, 1),
            installing.weights,
            lambda: install(**variables),
            lambda: verify(settings()),
        ]
        for attempt in attempts:
            with pytest.raises(DeltafinError, match=f"volume with {two} is not there"):
                attempt()
    installing.assert_holds_checkpoint(K3_EXPERT_DIRS=spread(one, elsewhere))
    install(None, K3_EXPERT_DIRS=spread(one, elsewhere))
    installing.assert_holds_checkpoint()
    assert hub.seen == [] and expert_files(two) == []


@on_tiny
def test_a_root_that_vanishes_during_a_download_is_not_made_again(hub, root, drives):
    given_install("stream")
    hub.fault = installing.every(8, lambda request: root.rename(drives[0]) and None, most=1)
    with pytest.raises(DeltafinError, match=f"volume with {root} is not there"):
        install()
    assert not root.exists()
    install(None, DELTAFIN_ROOT=drives[0])
    installing.assert_holds_checkpoint(DELTAFIN_ROOT=drives[0])


def test_an_empty_mount_point_is_not_taken_for_a_new_root(hub, small_drive, tmp_path):
    drive = small_drive("8m")
    own = replace(settings(DELTAFIN_ROOT=drive / "k3"), user_cache_dir=tmp_path / "cache")
    set_up(own, SetupOptions(meta_only=True))
    subprocess.run(["umount", drive], check=True)
    for attempt in (open_weights, lambda own: set_up(own, SetupOptions(keep_free=0))):
        with pytest.raises(DeltafinError, match=f"volume {drive} is not there"):
            attempt(own)
    assert list(drive.iterdir()) == []


def test_a_link_to_an_unplugged_drive_is_named(root, drives):
    root.symlink_to(drives[0])
    support.assert_refused(installing.setup_script("--stream"), "is not there", root)


@on_tiny
def test_drives_that_moved_along_with_the_root_are_found(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    given_spread_install(DELTAFIN_ROOT=old / "root", K3_EXPERT_DIRS=spread(old / "root", old / "experts"))
    shutil.move(old, new)
    installing.assert_holds_checkpoint(DELTAFIN_ROOT=new / "root")


@on_tiny
def test_a_spine_folder_that_is_the_root_under_another_name_keeps_its_files(drives, root):
    root.mkdir()
    drives[0].symlink_to(root)
    install(K3_SPINE_DIR=drives[0])
    installing.assert_holds_checkpoint()


@on_tiny
def test_two_names_for_one_folder_lose_nothing(drives):
    one, two, _ = drives
    one.mkdir()
    two.symlink_to(one)
    for _ in range(2):
        install(K3_EXPERT_DIRS=spread(one, two), K3_SPINE_DIR=one)
    install(None, K3_SPINE_DIR=two)
    assert len(expert_files(one)) == read_status(settings()).experts.total
    installing.assert_holds_checkpoint()


@on_tiny
def test_a_drive_that_vanishes_in_the_middle_of_a_move_is_named(drives, monkeypatch):
    old, new, away = drives
    given_spread_install(K3_EXPERT_DIRS=old)

    def interrupted(*paths):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("deltafin.install.drives._move", interrupted)
        install(K3_EXPERT_DIRS=new)
    old.rename(away)
    with pytest.raises(DeltafinError, match="still being moved"):
        install(None)
    assert not expert_files(new)
    away.rename(old)
    install(None)
    installing.assert_holds_checkpoint()
