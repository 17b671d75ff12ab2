"""The int4 spine of 3b5f2b4, which has 4 bits throughout: it is told apart, mended as it is, and can be replaced."""

import itertools
import shutil

import pytest

import installing
from deltafin.doctor.location import find_location
from deltafin.engine.identity import ModelIdentity
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.maintenance import read_status, verify
from deltafin.install.spine import SpineComponent, convert
from deltafin.install.store import open_install
from deltafin.settings import SpineKind
from releases.kit import ENV, restore, run

INT4, COMMAND = SpineKind.INT4, "convert_spine_int8.py --to int4"


@pytest.fixture(autouse=True)
def older(root, monkeypatch):
    for name, value in (ENV | {"K3_SPINE": "int4"}).items():
        monkeypatch.setenv(name, value)
    restore(root, "full")


def files(root):
    return {path.name: path.read_bytes() for path in root.glob("k3-resident-int4/*.spine")}


def made_afresh(root, tmp_path):
    shutil.copytree(root, other := tmp_path / "other", ignore=shutil.ignore_patterns("k3-resident-int*"))
    convert(installing.settings(DELTAFIN_ROOT=other), INT4)
    return files(other)


def described():
    """Its identity, and what start-up, --status and the doctor say of it."""
    settings = installing.settings()
    with installing.weights() as weights:
        identity, notices = ModelIdentity.of(weights, settings), " ".join(weights.notices())
    (status,) = (line for line in read_status(settings).lines() if line.startswith("int4"))
    return identity, notices, status, find_location(settings)[1]


def test_start_up_says_once_how_to_make_the_better_one_and_that_works(root, tmp_path):
    first, second = (
        run("kimi_run.py", "--prompt", "Hi", "--max-new", 1, env={"K3_SPINE": "int4"}).stderr for _ in range(2)
    )
    assert first.count(COMMAND) == 1 and COMMAND not in second and "Lossy:   the older int4 spine\n" in second
    old, _, status, check = described()
    assert "6 of them older" in status and COMMAND in status and check.status == "warning" and COMMAND in check.detail

    assert "The int4 spine is complete" in run(*COMMAND.split()).stdout
    new, notices, status, check = described()
    assert new.lossy == ("the int4 spine",) and new.model_key != old.model_key
    assert "older" not in notices + status + check.detail.replace(str(root), "") and check.status == "ok"
    assert files(root) == made_afresh(root, tmp_path) and convert(installing.settings(), INT4).bytes_read == 0


def test_a_replacement_that_is_killed_leaves_a_spine_that_runs_under_its_own_identity(root, tmp_path):
    keys = [described()[0].model_key]
    for _ in installing.killed_runs(itertools.count(3), *COMMAND.split()):
        identity, notices, *_ = described()
        assert identity.lossy == ("the older int4 spine",) and "partly replaced" in notices and COMMAND in notices
        keys.append(identity.model_key)
    assert len(keys) > 1 and keys[1] not in (keys[0], described()[0].model_key)
    assert files(root) == made_afresh(root, tmp_path) and not list(root.glob("k3-resident-int4/.*.tmp"))


def test_a_conversion_that_the_release_left_half_done_ends_in_the_new_spine(root, tmp_path):
    for path in root.glob("k3-resident-int4/*.spine"):
        if not path.name.startswith(("layer-00", "layer-01")):
            path.unlink()
    with pytest.raises(DeltafinError, match=f"unfinished.*{COMMAND}"):
        installing.weights()
    convert(installing.settings(), INT4)
    assert files(root) == made_afresh(root, tmp_path)


def test_a_damaged_file_is_mended_to_the_bytes_that_it_had(root):
    before, victim = files(root), open_install(installing.settings()).tensors(INT4, 2)[3]
    victim.path.unlink()  # it is a link to the one that other tests read
    victim.path.write_bytes(before[victim.path.name])
    installing.flip_bit(victim.path, victim.offset)
    assert len(verify(installing.settings()).problems) == 1
    SpineComponent(open_install(installing.settings())).mend_conversions()
    assert files(root) == before


def test_it_is_not_replaced_under_a_running_model_or_with_nothing_to_make_the_new_one_from(root):
    before = files(root)
    with installing.weights(), pytest.raises(DeltafinError, match="in use"):
        convert(installing.settings(), INT4)
    for name in ("k3-resident", "k3-resident-packed"):
        shutil.rmtree(root / name)
    with pytest.raises(DeltafinError, match="The released spine is incomplete"):
        convert(installing.settings(), INT4)
    assert files(root) == before


def test_replacing_it_needs_no_room_for_a_second_spine(root, monkeypatch):
    room = sum(map(len, files(root).values())) * 3 // 4
    monkeypatch.setattr(filesystem, "free_bytes", lambda path: room)
    assert convert(installing.settings(), INT4).bytes_read
    shutil.rmtree(root / "k3-resident-int4")
    with pytest.raises(DeltafinError, match="The int4 spine needs"):
        convert(installing.settings(), INT4)
