"""What neither git nor --remove may take away, and what --remove state must."""

import contextlib
import os
import shutil
import subprocess

import pytest
from filelock import FileLock

import installing
import support
from deltafin.checkpoint.folder import FolderWeights
from deltafin.errors import DeltafinError
from deltafin.files import make_folder
from deltafin.install import filesystem
from deltafin.install.drafter import DrafterComponent
from deltafin.install.maintenance import read_status, remove
from deltafin.install.source import find_drafter, open_experts
from deltafin.install.spine import convert
from drafterkit import MINI_DRAFTER
from installing import given_install, install, settings, setup_script
from serving import COMPLETIONS, Server
from visionkit import copy_mini_vision


def git(folder, *words):
    """It sees no repository but the test's own, and no configuration."""
    environment = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(folder.parents[1])}
    return subprocess.run(["git", "-C", folder, *words], env=environment, capture_output=True, text=True)


def files(root):
    return {path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts}


@pytest.fixture
def checkout(root):
    if not shutil.which("git"):
        pytest.skip("needs git")
    root.mkdir()
    shutil.copy(support.REPO / ".gitignore", root)
    assert git(root, "init").returncode == git(root, "add", ".gitignore").returncode == 0
    return root


def assert_git_takes_nothing(checkout):
    before = files(checkout)
    (checkout / "build").mkdir()
    (checkout / "build" / "litter").touch()
    assert git(checkout, "clean", "-fdx").returncode == 0
    assert files(checkout) == before
    assert git(checkout, "status", "--porcelain").stdout == "A  .gitignore\n"


@pytest.mark.slow
def test_git_clean_spares_a_new_install(checkout, hub, tmp_path):
    hub.serve_drafter(MINI_DRAFTER)
    install("stream", layers=[1], drafter=True)
    convert(settings())
    make_folder(checkout / "k3-answers", private=True)
    (checkout / "k3-answers" / "answers.sqlite").touch()
    assert git(checkout / "k3-answers", "clean", "-fdx").returncode != 0
    assert_git_takes_nothing(checkout)
    assert len(list(checkout.glob("k3-*"))) == 6 and read_status(settings()).default_spine == "int8"


@pytest.mark.parametrize("use", [lambda: setup_script("--status"), lambda: installing.weights()], ids=["script", "api"])
def test_an_earlier_install_is_spared_from_its_next_use_on(checkout, use):
    given_install("stream")
    for name in ("k3-state", "k3-answers"):
        (checkout / name).mkdir()
        (checkout / name / "mine").touch()
    for marker in checkout.glob("k3-*/.git"):
        shutil.rmtree(marker)
    use()
    assert_git_takes_nothing(checkout)
    assert remove(settings(), "state") == 0 and os.listdir(checkout / "k3-state") == [".git"]


def test_outside_a_checkout_no_repository_is_made(root):
    given_install("stream")
    assert not list(root.rglob(".git"))


def assert_in_use(*parts):
    for part in parts:
        with pytest.raises(DeltafinError, match="is in use by a running"):
            remove(settings(), part)


def test_what_a_model_reads_cannot_be_removed_or_moved_but_the_rest_can(root, tmp_path):
    given_install(spines=["packed", "int8"], drafter=MINI_DRAFTER)
    with installing.weights(K3_SPINE="bf16", HF_HUB_OFFLINE=1) as opened:
        assert find_drafter(settings(), opened)
        before = files(root)
        assert_in_use("bf16", "experts", "experts:1", "drafter")
        with pytest.raises(DeltafinError, match="k3-resident.* is in use|k3-drafter is in use"):
            install(None, K3_SPINE_DIR=tmp_path / "fast")
        assert files(root) >= before and remove(settings(), "int8") > 0
    with installing.weights():
        assert_in_use("packed")
        assert remove(settings(), "bf16") > 0 and remove(settings(), "drafter") > 0
    assert remove(settings(), "experts") > 0


def test_a_worker_keeps_its_experts_and_a_streaming_model_fetches_them_again():
    given_install("stream", layers=[1])
    with contextlib.closing(open_experts(settings())):
        assert_in_use("experts")
    with installing.weights() as opened:
        expert = installing.read_span(opened.locate_expert(1, 0))
        assert remove(settings(), "experts") > 0 and installing.fetch_expert(opened, 1, 0) == expert


@pytest.mark.slow
def test_the_vision_weights_are_in_use_from_the_first_picture_on(tmp_path):
    given_install("stream", source=copy_mini_vision(tmp_path / "source"))
    with installing.weights() as opened:
        opened.vision()
        assert_in_use("vision")
    with installing.weights():
        assert remove(settings(), "vision") > 0


def test_a_model_does_not_start_on_a_spine_that_is_being_removed(root):
    given_install("stream")
    with filesystem.exclude_users([root / "k3-resident"]), pytest.raises(DeltafinError, match="is being removed"):
        installing.weights()


def test_removing_the_drafter_breaks_no_running_conversion(root, monkeypatch):
    write, tried = DrafterComponent._write, []

    def write_after_a_removal(*arguments):
        tried.append(assert_in_use("drafter"))
        write(*arguments)

    monkeypatch.setattr(DrafterComponent, "_write", write_after_a_removal)
    assert find_drafter(settings(K3_DRAFTER=MINI_DRAFTER), FolderWeights(support.MINI)) and tried
    (root / "k3-drafter" / ".folder-0.spine.killed.tmp").touch()
    assert remove(settings(), "drafter") > 0 and os.listdir(root / "k3-drafter") == []


@pytest.mark.slow
def test_a_server_goes_on_when_its_spine_was_to_be_removed(tmp_path):
    given_install(spines=["packed"])
    with Server(tmp_path, env={"K3_SPINE": "bf16", "K3_PIN_LAYERS": "0"}).ready() as server:
        support.assert_refused(setup_script("--remove", "bf16"), "k3-resident is in use", "stop that")
        server.ask(COMPLETIONS, prompt=[1, 2, 3], max_tokens=2)
    assert "Freed" in setup_script("--remove", "bf16").stdout  # a killed server leaves no lock


def test_removing_the_state_leaves_nothing_that_gives_a_text_away(root):
    going = ["k3-state/a.state", "k3-state/.uses.json", "k3-meta/chat/history", "k3-meta/chat/last.json"]
    going += ["k3-meta/router_trace.jsonl", "k3-meta/router_trace.png", "k3-meta/.router_trace.jsonl.x.tmp"]
    going += ["k3-meta/perplexity/0a/0.logits"]
    staying = ["k3-answers/answers.sqlite", "k3-meta/pass-costs.json", "k3-meta/router_trace.jsonl.mine"]
    for name in going + staying:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("4821")
    with FileLock(root / "k3-meta" / "perplexity" / "0a" / "lock"):  # as while it scores
        assert_in_use("state")
    assert "Freed" in setup_script("--remove", "state").stdout
    assert files(root) == {root / name for name in staying}
