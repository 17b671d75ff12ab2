"""Machines pool only if every byte of their checkpoints is the same, however each holds it."""

import contextlib
import hashlib
import os
import shutil

import pytest

import installing
import support
from deltafin.checkpoint.folder import FileHashes, FolderWeights
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.install.adopt import adopt
from deltafin.install.source import open_experts, open_weights
from engines import generate, interrupt, prompt
from poolkit import WorkerProcess, head_settings, open_head
from support import wait_for


def hash_of(root, folder=None):
    with contextlib.closing(open_experts(installing.settings(DELTAFIN_ROOT=root), folder)) as weights:
        return weights.checkpoint_hash


def copy_of(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns("golden"))


def edit_last_expert(folder):
    """One bit, far from the middle of its shard. The file keeps its size and its modification time."""
    weights = FolderWeights(folder)
    span = weights.locate_expert(1, weights.config.experts - 1)
    before = span.path.stat()
    installing.flip_bit(span.path, span.offset)
    os.utime(span.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return span.path


def test_a_head_with_a_share_refuses_a_worker_whose_folder_was_edited_after_its_download(tmp_path):
    installing.given_install(share="1/2")
    folder = copy_of(support.MINI, tmp_path)
    (notes := folder / ".cache/huggingface/download").mkdir(parents=True)
    for shard in folder.glob("*.safetensors"):
        (notes / f"{shard.name}.metadata").write_text(f"{'0' * 40}\n{hashlib.sha256(shard.read_bytes()).hexdigest()}\n")
    edit_last_expert(folder)
    with (
        WorkerProcess(tmp_path / "w", command=support.script_command("worker.py", "--model", folder)) as worker,
        contextlib.closing(open_weights(settings := head_settings(worker))) as weights,
        pytest.raises(DeltafinError, match=f"{worker.address} has other weights"),
    ):
        Engine(weights, settings)


@pytest.mark.slow
def test_a_folder_that_is_edited_under_a_running_worker_gives_no_token_and_is_refused(tmp_path, capfd):
    folder = copy_of(support.MINI, tmp_path)
    with WorkerProcess(tmp_path / "w", folder=str(folder)) as worker:
        with open_head(None, worker) as head:
            generate(head, [7], 1)
            edit_last_expert(folder)
            interrupt(head, Request(prompt(), 1), lambda progress: progress.waiting_for)
            wait_for(lambda: "has other weights" in capfd.readouterr().err)
        edit_last_expert(folder)  # back again
        with open_head(None, worker) as head:
            generate(head, [7], 1)


def test_a_folder_is_hashed_once_and_goes_on_where_it_was_interrupted(root, tmp_path, monkeypatch):
    folder, read, opened = copy_of(support.MINI, tmp_path), FileHashes._read, []
    expected = hash_of(root, folder)
    monkeypatch.setattr("deltafin.checkpoint.folder.SETTLED_S", 0.0)
    shutil.rmtree(root, ignore_errors=True)

    def read_unless_third(self, path, on_bytes):
        opened.append(path)
        if len(opened) == 3:
            raise KeyboardInterrupt
        return read(self, path, on_bytes)

    monkeypatch.setattr(FileHashes, "_read", read_unless_third)
    with pytest.raises(KeyboardInterrupt):
        hash_of(root, folder)
    assert hash_of(root, folder) == hash_of(root, folder) == expected
    assert len(opened) == len(FolderWeights(folder).shards) + 1
    del opened[4:]
    edited = edit_last_expert(folder)
    assert hash_of(root, folder) != expected and opened[4:] == [edited]


@pytest.mark.parametrize("style", [pytest.param("hub", marks=pytest.mark.slow), "plain"])
def test_the_hash_covers_every_byte_however_the_weights_are_held(hub, tmp_path, style):
    folder, hub.style = copy_of(installing.tiny(), tmp_path), style
    hub.serve(folder)
    installing.install(share="1/2", worker=True, DELTAFIN_ROOT=tmp_path / "share")
    installing.install("stream", DELTAFIN_ROOT=tmp_path / "stream")
    adopt(installing.settings(DELTAFIN_ROOT=tmp_path / "adopted"), folder)
    expected = hash_of(tmp_path / "none", folder)
    assert [hash_of(tmp_path / name) for name in ("share", "stream", "adopted")] == [expected] * 3

    hub.forget()
    assert hash_of(tmp_path / "share") == expected and hub.seen == []
    edit_last_expert(folder)  # which the first share does not hold
    hub.serve(folder)
    installing.install(share="1/2", worker=True, DELTAFIN_ROOT=tmp_path / "edited")
    assert hash_of(tmp_path / "edited") == hash_of(tmp_path / "none", folder) != expected


@pytest.mark.slow
def test_a_share_whose_source_gave_no_hash_and_cannot_be_read_says_so(hub, root, monkeypatch):
    hub.style = "plain"
    hub.serve(installing.tiny())
    installing.install(share="1/2", worker=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DeltafinError, match="A pool needs the sha256 of .* unset it"):
        hash_of(root)
