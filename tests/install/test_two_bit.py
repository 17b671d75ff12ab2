"""2-bit experts: downloaded or read in place, changed layer by layer, refused if they are not the model's, and run."""

import contextlib
import functools
import itertools
import json
import math
import os
import pty
import re
import shlex
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import gpus
import installing
import support
import warm
from batchkit import ENDLESS_ROW, begin_raw, rows_in_engine, tokens_of_rows, when
from deltafin import host
from deltafin.checkpoint import layout, two_bit
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.releases import k3_config
from deltafin.checkpoint.weights import Span
from deltafin.engine.engine import Engine
from deltafin.engine.identity import ModelIdentity
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import SetupOptions
from deltafin.install.drives import Drives
from deltafin.install.maintenance import read_status, remove, verify
from deltafin.install.manifest import Manifest
from deltafin.install.plan import make_plan
from deltafin.install.setup import preview, set_up
from deltafin.install.source import open_experts, open_weights
from deltafin.install.store import open_install
from deltafin.install.weights import InstalledWeights
from deltafin.kernels import native
from deltafin.settings import GB, GIB, SpineKind
from deltafin.storage.drive import Reader, window_bytes
from deltafin.storage.experts import Experts
from deltafin.storage.plan import Planner
from deltafin_bench import synthetic
from engines import add_indexer, generate
from installing import NO_FLOOR, expert_files, given_install, install, read_span, settings, setup_script
from poolkit import WorkerProcess, head_settings
from serving import Server
from support import slow

pytestmark = pytest.mark.usefixtures("two_bit_source")

MODEL, GGUF = support.MINI_2BIT / "model", support.MINI_2BIT / "gguf"
CONFIG, K3 = ModelConfig.load(MODEL), ModelConfig.parse(k3_config())
PROMPTS = json.loads((support.MINI_2BIT / "golden.json").read_text())["prompts"]
LAYERS, EXPERTS = [1, 2, 3], range(6)
EXACT_BYTES = layout.released_expert_format(CONFIG).nbytes


@functools.cache
def reference():
    """The tensors, as the gguf package reads them."""
    return {t.name: t for path in sorted(GGUF.iterdir()) for t in gguf.GGUFReader(path).tensors}


def rounded(layer, expert):
    return b"".join(reference()[name].data[expert].tobytes() for name in two_bit.tensor_names(layer))


def given_two_bit(layers="all", mode="full", **options):
    given_install("stream")
    return install(mode, two_bit=layers, **options)


def assert_holds(two_bit_layers):
    """Every expert is on disk, with checksums, and in those layers it is the 2-bit one."""
    source = FolderWeights(MODEL)
    with installing.weights() as weights:
        assert weights.two_bit_layers == list(two_bit_layers)
        for layer, expert in itertools.product(LAYERS, EXPERTS):
            span = weights.locate_expert(layer, expert)
            assert all(run.crc32c is not None for run in span.runs or [span])
            exact = read_span(source.locate_expert(layer, expert))
            assert read_span(span) == (rounded(layer, expert) if layer in two_bit_layers else exact)


def assert_settled(root, two_bit_layers, files=18):
    assert_holds(two_bit_layers)
    assert len(expert_files(root)) == files and not list(root.rglob("*.tmp"))
    assert verify(settings()).problems == [] and Manifest.load(settings()).two_bit_next is None
    assert json.loads((root / "k3-meta/manifest.json").read_text())["version"] == (3 if two_bit_layers else 1)


def keys(**variables):
    """What saved states and batches are kept under, and what pools compare."""
    with installing.weights(**variables) as weights:
        return ModelIdentity.of(weights, settings()).model_key, weights.checkpoint_hash


def engine_of(backend=None, **variables):
    own = settings(**{"K3_MODELING": "builtin", "K3_STATE_GB": 0} | variables)
    return Engine(open_weights(own), own, backend=backend)


def assert_golden(engine, name="len5"):
    ids, logits, _ = generate(engine, PROMPTS[name]["ids"], 24)
    assert ids == PROMPTS[name]["greedy"]
    golden = load_file(support.MINI_2BIT / "golden.safetensors")[f"{name}.logits"]
    assert np.abs(logits - golden).max() < support.LOGIT_TOLERANCE
    return logits


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(GGUF, tmp_path / "my files" / "UD-Q2_K_XL")


def overwrite(folder, after, skip, new):
    """In the header of the file that has `after`."""
    path = next(path for path in sorted(folder.iterdir()) if after in path.read_bytes())
    data = bytearray(path.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(new)] = new
    path.write_bytes(data)


def damage(folder, name):
    """One bit of the tensor's last expert."""
    path, tensor = next(p for p in folder.iterdir() if name.encode() in p.read_bytes()), reference()[name]
    installing.flip_bit(path, tensor.data_offset + tensor.n_bytes - 5)
    return path


# Installing


def test_the_script_fetches_only_the_spine_and_the_2_bit_experts_at_one_recorded_revision(hub, root):
    result = setup_script("--two-bit", *NO_FLOOR)
    assert result.returncode == 0, result.stderr
    assert "2-bit experts, which are lossy: layers 1-3" in result.stderr
    assert re.search(f"2-bit +layers 1-3, from unsloth/Kimi-K3-GGUF at {hub.commit}", result.stdout)
    assert_settled(root, LAYERS)
    needed = installing.model_bytes(MODEL) + sum(len(rounded(n, 0)) - EXACT_BYTES for n in LAYERS) * 6
    assert needed - 5000 < sum(hub.sent) < needed + 100_000  # for the headers, and the rows that are compared
    assert sum("/main/" in seen.path and "of-00004" in seen.name for seen in hub.seen) == 1
    hub.forget()
    install(None)
    assert hub.seen == []


@pytest.mark.parametrize("stopped_at", ["config.json", slow(".gguf"), slow(".safetensors")])
def test_plain_setup_goes_on_with_a_first_one_that_stopped_before_its_plan(hub, root, stopped_at, capsys):
    hub.fault = lambda request: request.name.endswith(stopped_at) and installing.answer(403)(request)
    with pytest.raises(DeltafinError, match="403"):
        install("stream", two_bit=[1, 3])
    hub.fault = None
    assert any(
        "2-bit experts, which are lossy: layers 1,3" in line for line in preview(settings(), SetupOptions()).notes
    )
    assert preview(settings(), SetupOptions("full", shows_plan=False)).notes == []  # as --recommended asks
    assert preview(settings(), SetupOptions("full", two_bit=[])).notes == []
    manifest = install(None).manifest
    assert (manifest.mode, sorted(manifest.two_bit)) == ("stream", [1, 3]) and expert_files(root) == []
    assert "Going on with --stream and --two-bit" in capsys.readouterr().err
    assert not (root / "k3-meta/first-setup.json").exists()


def test_a_first_setup_forgets_two_bit_for_a_model_that_can_have_none(hub):
    hub.serve(installing.tiny())
    with pytest.raises(DeltafinError, match="leave out --two-bit"):
        install("stream", two_bit="all")
    manifest = install(None).manifest
    assert (manifest.mode, manifest.two_bit) == ("stream", {})


@pytest.mark.slow
def test_the_script_remembers_a_bare_two_bit_that_stopped_before_its_plan(hub, root):
    hub.fault = installing.answer(403)
    support.assert_refused(setup_script("--two-bit", *NO_FLOOR), "403")
    hub.fault = None
    assert "Going on with --two-bit" in setup_script(*NO_FLOOR).stderr
    assert_settled(root, LAYERS)


def test_plain_setup_goes_on_with_an_adoption_that_was_stopped(hub, root, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Reader, "read", interrupt)
        install(None, folder=MODEL, two_bit_from=GGUF)
    assert install(None).manifest.folder == MODEL and hub.seen == []
    assert_settled(root, LAYERS, files=0)


@pytest.mark.parametrize("modeling", support.LAYER_CLASSES)
def test_the_logits_meet_the_goldens_and_start_up_names_the_layers(modeling, capfd):
    given_two_bit()
    with engine_of(K3_MODELING=modeling) as engine:
        for name in PROMPTS:
            assert_golden(engine, name)
        assert engine.cost._bytes[1] == pytest.approx(sum(len(rounded(n, 0)) for n in LAYERS), abs=3)
    assert "Lossy:   2-bit experts in layers 1-3\n" in capfd.readouterr().err


def test_a_streaming_install_fetches_them_when_needed_within_the_cap_and_fetch_finishes_it(hub, root):
    cap = 4 * len(rounded(3, 0))
    given_two_bit(mode="stream")
    assert expert_files(root) == []
    with engine_of(K3_CACHE_GB=cap / GB) as engine:
        assert_golden(engine)
    assert cap - len(rounded(3, 0)) <= sum(path.stat().st_size for path in expert_files(root)) <= cap
    assert read_status(settings()).own_experts.missing_bytes == preview(settings(), SetupOptions("full")).download_bytes
    install("full")
    assert_settled(root, LAYERS)


@pytest.mark.slow
def test_shares_on_several_drives_hold_their_part_and_agree_on_the_weights(root, tmp_path):
    drives = tmp_path / "a", tmp_path / "b"
    given_two_bit([1, 3], share="1/2", K3_EXPERT_DIRS=":".join(map(str, drives)))
    own = [path for drive in drives for path in expert_files(drive)]
    assert len(own) == 9 and all(map(expert_files, drives)) and read_status(settings()).complete

    def worker_hash(**options):
        install(None, share="2/2", worker=True, DELTAFIN_ROOT=tmp_path / "worker", **options)
        with contextlib.closing(open_experts(settings(DELTAFIN_ROOT=tmp_path / "worker"))) as weights:
            return weights.checkpoint_hash

    given_install("stream", DELTAFIN_ROOT=tmp_path / "worker")
    with contextlib.closing(open_experts(settings())) as weights:
        head_hash = weights.checkpoint_hash
    assert worker_hash(two_bit=[1, 3], two_bit_from=GGUF) == head_hash != worker_hash(two_bit=[1])
    install(None, K3_EXPERT_DIRS=root)
    assert sorted(path.name for path in expert_files(root)) == sorted(path.name for path in own)


@pytest.mark.slow
def test_a_pool_meets_the_goldens_and_refuses_a_worker_with_other_layers(tmp_path):
    given_two_bit(share="1/2")
    elsewhere = {"DELTAFIN_ROOT": tmp_path / "w" / "root"}
    for layers in (LAYERS, [1, 2]):
        install(None, share="2/2", worker=True, two_bit=layers, **elsewhere)
        with WorkerProcess(tmp_path / "w", command=support.script_command("worker.py")) as worker:
            own = head_settings(worker)
            refusal = pytest.raises(DeltafinError, match=r"same --two-bit layers \(here 1-3\)")
            with contextlib.nullcontext() if layers == LAYERS else refusal, Engine(open_weights(own), own) as engine:
                assert_golden(engine)
            with pytest.raises(DeltafinError, match="in use by a running"):
                install(None, two_bit=[1], **elsewhere)
        support.wait_for(lambda: not filesystem.is_used([tmp_path / "w/root/k3-meta/shards"]))


@pytest.mark.slow
def test_a_mirror_with_no_hashes_gives_a_pool_the_same_one(hub, root):
    given_two_bit([2])
    expected = keys()[1]
    shutil.rmtree(root)
    hub.style = "plain"
    install(two_bit=[2])
    assert_settled(root, [2])
    assert keys()[1] == expected
    hub.forget()
    assert keys()[1] == expected and hub.seen == []


def test_damage_is_caught_by_a_read_named_by_verify_and_mended_alone(hub, root):
    given_two_bit([2, 3])
    span = open_install(settings()).locate_expert(2, 4)
    installing.flip_bit(span.path)
    with pytest.raises(DeltafinError, match="wrong checksum"):
        open_install(settings()).reader.read(span, host.aligned_buffer(1 << 20))
    (problem,) = verify(settings()).problems
    assert str(span.path) in problem
    hub.forget()
    install(None)
    assert sum(hub.sent) == span.length
    assert "2 layers have 2-bit experts, which have no sha256" in verify(settings()).summary()
    assert remove(settings(), "experts:1-2") == 6 * (EXACT_BYTES + span.length)
    install("full")
    assert_settled(root, [2, 3])


@pytest.mark.slow
def test_files_that_have_changed_at_the_source_are_never_mixed_in(hub, files):
    given_two_bit([1], "stream")
    damage(files, "blk.1.ffn_up_exps.weight")
    hub.serve_gguf(files)
    with pytest.raises(DeltafinError, match="another revision"):
        install("full")


# Changing layers


def test_layers_change_either_way_in_the_room_of_one_and_the_identity_follows(hub, root):
    given_install()
    exact, seen = keys(), {}
    for layers in ([1, 3], [2], []):
        before = sum(path.stat().st_size for path in expert_files(root))
        planned = sum(need.download for need in preview(settings(), SetupOptions(two_bit=layers)).needs)
        sizes = []
        hub.fault = lambda request, sizes=sizes: sizes.append(len(list(root.glob("k3-experts/layer-*"))))
        install(None, two_bit=layers)
        assert max(sizes) <= len(LAYERS) + 1
        assert_settled(root, layers)
        grown = sum(path.stat().st_size for path in expert_files(root)) - before
        assert max(grown, 1) <= planned <= max(grown, 0) + 6 * filesystem.on_disk(EXACT_BYTES, root) + 18 * 4096
        seen[tuple(layers)] = keys()
    assert seen[()] == exact and len({key for pair in seen.values() for key in pair}) == 6


def test_a_running_model_keeps_its_layers(hub):
    given_install()
    stale = open_install(settings())
    with installing.weights(), pytest.raises(DeltafinError, match="layers cannot change; stop that"):
        install(None, two_bit=[1])
    assert not Manifest.load(settings()).has_two_bit

    with contextlib.ExitStack() as running:

        def start_a_model(request):
            if request.name.endswith(".gguf") and Manifest.load(settings()).two_bit and not started:
                started.append(None)
                started[0] = running.enter_context(installing.weights())

        started, hub.fault = [], start_a_model
        with pytest.raises(DeltafinError, match="layers cannot change"):
            install(None, two_bit="all")
        assert started[0].two_bit_layers == [1] and "unfinished" in started[0].notices()[0]
        assert all(len(started[0].held_experts(layer)) == 6 for layer in LAYERS)
    assert any(re.match("changing +layers 2-3", line) for line in read_status(settings()).lines())
    with pytest.raises(DeltafinError, match="just changed"):
        InstalledWeights(stale)
    hub.fault = None
    install(None, two_bit=[1])  # the user thinks better of it, and layer 2's new experts go
    assert_settled(settings().root, [1])


@pytest.mark.parametrize("points", [[9], slow(range(1, 100))])
def test_a_kill_at_any_step_of_a_change_leaves_every_layer_whole_and_setup_goes_on(hub, root, tmp_path, points):
    given_two_bit([1])
    before = shutil.copytree(root, tmp_path / "before")
    for _ in installing.killed_runs(points, "setup_k3.py", "--two-bit", "2", *NO_FLOOR):
        manifest = Manifest.load(settings())
        assert_holds(sorted(manifest.two_bit))
        stored = sum(path.stat().st_size for path in expert_files(root))
        hub.forget()
        install(None)
        assert_settled(root, sorted(manifest.two_bit_wanted))
        kept = 6 * (len(rounded(1, 0)) + 2 * EXACT_BYTES)
        assert sum(hub.sent) <= 6 * (len(rounded(2, 0)) + EXACT_BYTES) - max(0, stored - kept)
        shutil.rmtree(root)
        shutil.copytree(before, root)
    assert hub.seen


@pytest.mark.slow
def test_a_layer_that_comes_back_is_checked_against_its_shards_sha256_before_it_runs(hub, root):
    given_two_bit([1])
    span = FolderWeights(MODEL).locate_expert(1, 2)
    hub.fault = installing.flip_in_transit(span.path.name, span.offset + 9)
    install(None, two_bit=[])
    assert_settled(root, [])
    assert verify(settings()).summary().startswith("All is well")


@pytest.mark.slow
def test_a_lost_manifest_costs_no_2_bit_experts(root):
    given_two_bit()
    stored = expert_files(root)
    (root / "k3-meta/manifest.json").unlink()
    install("stream")
    assert expert_files(root) == stored


def at_a_terminal(*arguments, typed="", typed_ahead=""):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(typed_ahead.encode())
        command, said = support.script_command("setup_k3.py", *arguments, *NO_FLOOR), b""
        with warm.start(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            while b"[y/N]" not in said and (more := os.read(process.stderr.fileno(), 4096)):
                said += more
            keys.write(f"{typed}\n".encode())
            rest = process.communicate(timeout=60)[1]
    return process.returncode, said.decode() + rest


@pytest.mark.slow
def test_a_terminal_is_asked_before_experts_are_deleted_and_an_old_recommended_plan_goes(root):
    given_two_bit([1])
    (stale := root / "k3-meta/recommended.json").write_text("{}")
    code, said = at_a_terminal("--two-bit", "2", typed_ahead="y\n")
    assert code == 1 and "Back to exact experts: layer 1," in said and "stay as they were" in said and stale.exists()
    assert_settled(root, [1])
    assert at_a_terminal("--two-bit", "2", typed="y")[0] == 0 and not stale.exists()
    assert_settled(root, [2])
    code, said = at_a_terminal("--two-bit-from", GGUF, "--yes")
    assert code == 0 and "[y/N]" not in said
    assert_settled(root, [2], files=12)


def interrupt(*_):
    raise InterruptedError


def begin_change(**options):
    with pytest.raises(InterruptedError):
        set_up(settings(), SetupOptions(keep_free=0, **options), on_begun=interrupt)


@pytest.mark.slow
def test_an_unfinished_change_is_left_by_a_fetch_of_some_layers_and_can_be_cancelled(root):
    given_two_bit([1, 2], "stream")
    begin_change(two_bit_from=GGUF)
    with installing.weights() as weights:
        assert "--two-bit 1-2` instead" in weights.notices()[0]
        install(None, layers=[1])
    assert len(expert_files(root)) == 6 and not any(each.folder for each in Manifest.load(settings()).two_bit.values())
    assert any(line.endswith("--two-bit 1-2") for line in read_status(settings()).lines())
    install("full", two_bit=[1, 2], confirm=interrupt)
    assert_settled(root, [1, 2])
    begin_change(two_bit=[])
    install(None, confirm=interrupt)  # it was agreed to before
    assert_settled(root, [])


@pytest.mark.slow
def test_after_a_lost_manifest_the_question_covers_the_2_bit_experts_that_it_forgot(root, capfd):
    given_two_bit([1])
    stored, asked = expert_files(root), []
    (root / "k3-meta/manifest.json").unlink()
    with pytest.raises(InterruptedError):
        install(two_bit=[2], confirm=lambda nbytes: interrupt(asked.append(nbytes)))
    assert asked == [6 * (len(rounded(1, 0)) + EXACT_BYTES)] and expert_files(root) == stored
    assert "Back to exact experts: layer 1," in capfd.readouterr().err
    install("stream")  # as a script would, with nobody to ask
    assert expert_files(root) == stored


@pytest.mark.slow
def test_a_servers_batch_waits_for_the_layers_that_it_began_with(root, tmp_path):
    def serving(name, layers):
        install(None, two_bit=layers)
        (tmp_path / name).mkdir()
        return Server(tmp_path / name, env={"DELTAFIN_ROOT": str(root), "K3_MODELING": "builtin"})

    def assert_waits(server, batch, layers):
        assert "1 waiting for another model" in server.ready().log
        assert f"`--two-bit {layers}`" in server.client.batches.retrieve(batch.id).errors.data[0].message

    given_install()
    with serving("exact", []) as server:
        exact = begin_raw(server.ready(), {"a": ENDLESS_ROW})
    with serving("lossy", [1]) as server:
        assert_waits(server, exact, "none")
        lossy = begin_raw(server, {"b": ENDLESS_ROW | {"max_tokens": 2}, "c": ENDLESS_ROW})
        when(server, lossy, lambda batch: batch.request_counts.completed)
        support.wait_for(lambda: tokens_of_rows(server))
        assert len(rows_in_engine(server)) == 1
    with serving("exact again", []) as server:
        assert_waits(server, lossy, "1")
        support.wait_for(lambda: tokens_of_rows(server))


# In place


@pytest.mark.parametrize("spine", [slow("downloaded"), "adopted"])
def test_gguf_files_are_read_in_place_with_a_checksum_on_each_read(hub, root, files, spine):
    listing = {path: path.stat().st_mtime_ns for path in files.iterdir()}
    if spine == "downloaded":
        given_install("stream")
    install(None, two_bit_from=files.parent, folder=MODEL if spine == "adopted" else None)
    assert not any(seen.name.endswith(".gguf") for seen in hub.seen) and (spine == "downloaded" or not hub.seen)
    assert {path: path.stat().st_mtime_ns for path in files.iterdir()} == listing
    assert_settled(root, LAYERS, files=0)
    assert read_status(settings()).complete
    path = damage(files, "blk.2.ffn_up_exps.weight")
    with engine_of() as engine:
        engine.model.experts.request(2, [5], [])
        with pytest.raises(DeltafinError, match=f"{path} is damaged"):
            list(engine.model.experts.ready())
    assert [str(path) in problem for problem in verify(settings()).problems] == [True]
    with pytest.raises(DeltafinError, match="sha256 that was noted"):
        install(None)
    shutil.copy(GGUF / path.name, path)
    install(None)
    with engine_of() as engine:
        assert_golden(engine)


@pytest.mark.slow
def test_files_in_place_may_move_and_are_never_removed(hub, root, files, tmp_path):
    given_two_bit([1, 2])
    downloaded = keys()
    install(None, two_bit_from=next(files.iterdir()))
    assert keys() == downloaded and len(expert_files(root)) == 6
    with pytest.raises(DeltafinError, match="never writes to"):
        remove(settings(), "experts:1-2")
    moved = files.rename(tmp_path / "moved")
    for attempt in (keys, lambda: install(None)):
        with pytest.raises(DeltafinError, match="is not there.*--two-bit-from"):
            attempt()
    install(None, two_bit_from=moved, HF_HUB_OFFLINE=1)
    assert keys() == downloaded
    install(None, two_bit="all", HF_HUB_OFFLINE=1)
    assert_settled(root, LAYERS, files=0)
    next(root.glob("k3-meta/shards/*.gguf.*.sums")).unlink()
    assert len(verify(settings()).problems) == 1
    install(None, HF_HUB_OFFLINE=1)
    shutil.rmtree(moved)
    install(None, two_bit=[])
    assert_settled(root, [])


@pytest.mark.slow
def test_an_adopted_folder_may_have_downloaded_2_bit_layers_and_gives_them_up_again(root):
    install(None, folder=MODEL)
    exact = keys()
    install(None, two_bit=[2, 3])
    expert_files(root)[0].unlink()
    assert len(verify(settings()).problems) == 1
    assert support.run_script("fetch_experts_all.py", *NO_FLOOR).returncode == 0
    assert_settled(root, [2, 3], files=12)
    install(None, two_bit=[])
    assert_settled(root, [], files=0)
    assert keys() == exact


@given(st.lists(st.tuples(st.integers(0, 100_000), st.integers(1, 40_000)), min_size=3, max_size=3))
def test_three_runs_arrive_as_one_wherever_they_start(places):
    path, crc32c = max(GGUF.iterdir()), native.load(settings()).crc32c
    runs = [Span(path, *place, crc32c(read_span(Span(path, *place)))) for place in places]
    span = Span.joining(runs)
    data = Reader(crc32c, "").read(span, host.aligned_buffer(window_bytes(span.length, 3)))
    assert data.tobytes() == read_span(span)


# Refusals


def renumber_experts(folder):
    tensor = reference()[name := "blk.3.ffn_down_exps.weight"]
    with open(next(path for path in folder.iterdir() if name.encode() in path.read_bytes()), "r+b") as file:
        file.seek(tensor.data_offset)
        file.write(np.roll(tensor.data, 1, axis=0).tobytes())


def cut_short(folder):
    with open(max(folder.iterdir()), "r+b") as file:
        file.truncate(100_000)


SPOILED = {
    "another model.*blk.3.ffn_down_exps.weight does not correlate": renumber_experts,
    "another model.*'llama-4'": lambda folder: overwrite(folder, b"general.architecture", 12, b"llama-4"),
    "another model.*indexer, as Kimi K3.1": lambda folder: overwrite(folder, b"blk.0.attn_norm", 0, b"indexer"),
    "another size.*expert_count is 896": lambda f: overwrite(f, b"kimi-k3.expert_count", 4, struct.pack("<I", 896)),
    r"another size.*\[6, 256, 512\]": lambda f: overwrite(f, b"blk.2.ffn_up_exps.weight", 4, struct.pack("<Q", 512)),
    "another type.*IQ1_S": lambda f: overwrite(f, b"blk.2.ffn_up_exps.weight", 28, struct.pack("<I", 19)),
    "cut short": cut_short,
    "no whole GGUF header": lambda folder: overwrite(folder, b"GGUF", 12, b"\xff" * 8),
}


@pytest.mark.parametrize("in_place", [False, slow(True)])
@pytest.mark.parametrize(
    "words", [words if "correlate" in words or "type" in words else slow(words) for words in SPOILED]
)
def test_wrong_files_are_refused_by_name_before_the_download(hub, root, files, words, in_place):
    given_install("stream")
    SPOILED[words](files)
    hub.serve_gguf(files)
    with pytest.raises(DeltafinError, match=words):
        install(two_bit="all", two_bit_from=files if in_place else None)
    assert sum(hub.sent) < 120_000 and expert_files(root) == []
    assert not Manifest.load(settings()).has_two_bit and Manifest.load(settings()).mode == "stream"


@pytest.mark.slow
def test_another_checkpoint_of_that_shape_is_refused_before_it_is_adopted(root, tmp_path):
    synthetic.write_checkpoint(tmp_path / "other", json.loads((MODEL / "config.json").read_text()))
    with pytest.raises(DeltafinError, match="another model"):
        install(None, folder=tmp_path / "other", two_bit_from=GGUF)
    assert not root.exists()


@pytest.mark.slow
def test_k31_is_refused_though_its_experts_correlate(root, tmp_path):
    with pytest.raises(DeltafinError, match="are Kimi K3's.*Kimi K3.1"):
        install(release="k3.1", two_bit="all")
    folder = add_indexer(shutil.copytree(MODEL, tmp_path / "k31"), 2048)
    with pytest.raises(DeltafinError, match="are Kimi K3's.*Kimi K3.1"):
        install(None, folder=folder, two_bit_from=GGUF)
    assert not root.exists()


@pytest.mark.slow
def test_a_source_without_the_files_is_named(hub, files):
    given_install("stream")
    max(files.iterdir()).unlink()
    with pytest.raises(DeltafinError, match="lack blk.3.ffn_gate_exps"):
        install(two_bit_from=files)
    install(None, two_bit=[1], two_bit_from=files)
    assert list(Manifest.load(settings()).two_bit) == [1]
    with pytest.raises(DeltafinError, match="no GGUF file"):
        install(two_bit_from=MODEL)
    install(None, two_bit=[])
    hub.gguf = {}
    with pytest.raises(DeltafinError, match=r"does not serve the 2-bit experts \(404\)"):
        install(two_bit="all")


@pytest.mark.slow
def test_the_scripts_refuse_bad_options_and_name_the_command_for_a_gguf(hub, root, files):
    support.assert_refused(setup_script("--two-bit", "0-2"), "Layer 0 has no experts")
    support.assert_refused(setup_script("--two-bit", "1..3"), "1-4,9")
    support.assert_refused(setup_script("--two-bit", "--status"), "leave them out")
    hub.fault = installing.ignore_range
    support.assert_refused(setup_script("--two-bit"), "ignores Range", "2-bit")
    hub.fault = None
    result = support.run_script("kimi_run.py", "--model", min(files.iterdir()))
    support.assert_refused(result, "GGUF")
    words = shlex.split(re.search("`(.*)`", result.stderr)[1])
    assert words[1] == "tools/setup_k3.py" and setup_script(*words[2:], *NO_FLOOR).returncode == 0
    assert_settled(root, LAYERS, files=0)


@given(st.integers(0, 1400), st.binary(min_size=1, max_size=8))
def test_a_damaged_header_is_read_or_refused_with_a_sentence(at, noise):
    data = bytearray(sorted(GGUF.iterdir())[2 * (at % 2)].read_bytes())
    data[at : at + len(noise)] = noise
    with contextlib.suppress(DeltafinError):
        found = two_bit.read_header(CONFIG, lambda start, n: bytes(data[start : start + n]), len(data), "it")
        assert all(tensor.offset + tensor.nbytes <= len(data) for tensor in found.values())


# Memory


def test_each_layer_caches_its_experts_in_buffers_of_their_own_size_with_the_same_bits():
    given_two_bit([1, 2])
    with engine_of() as engine:
        expected = generate(engine, PROMPTS["len5"]["ids"], 6)[1]
    with engine_of(K3_PREFETCH=1) as engine:
        assert np.array_equal(generate(engine, PROMPTS["len5"]["ids"], 6)[1], expected)
        experts = engine.model.experts
        experts.clear()
        experts.resize(3, 6)
        for layer, needed in itertools.product(LAYERS, ([0, 1, 2], [3, 1], [3, 1])):
            experts.prefetch(layer, [3, 4])
            experts.request(layer, needed, [])
            came = {n: b"".join(m.data.numpy().tobytes() for m in (e.gate, e.down, e.up)) for n, e in experts.ready()}
            assert layer == 3 or came == {n: rounded(layer, n) for n in needed}
        sizes = [len(entry.read.buffer) for layer in LAYERS for entry in experts._caches[layer].experts.values()]
        assert (
            sum(sizes) == pytest.approx(6 * engine.budget.planner.sizes.experts.cached, abs=6) and len(set(sizes)) > 1
        )


def test_a_card_with_its_own_memory_caches_only_the_exact_layers(monkeypatch):
    given_two_bit([1, 2])
    with engine_of() as engine:
        monkeypatch.setattr(engine.model.backend, "shares_host_memory", False)
        experts = Experts(engine.drive, engine.model.backend)
        experts.resize(3, 4)
        for layer in LAYERS:
            experts.request(layer, EXPERTS, [])
            assert len(list(experts.ready())) == 6
        assert [len(experts.cached(layer)) for layer in LAYERS] == [0, 0, 4] and experts.lent == 0


@pytest.mark.parametrize("kind", [slow("foreign-metal"), gpus.INTERPRETED, *gpus.HARDWARE])
def test_beside_a_gpu_every_length_of_pass_gives_the_same_bits(kind):
    given_two_bit([1, 3])
    with engine_of() as engine:
        on_cpu = generate(engine, PROMPTS["len5"]["ids"], 2)[1]
    runs = []
    for pass_tokens in (2, 8):
        with gpus.opened(kind) as backend, engine_of(backend, K3_PASS_TOKENS=pass_tokens) as engine:
            runs.append(generate(engine, PROMPTS["len5"]["ids"], 2)[1])
            assert bool(engine.model.experts.cached(1)) == backend.shares_host_memory
    assert np.array_equal(*runs) and np.abs(runs[0] - on_cpu).max() < support.LOGIT_TOLERANCE


# K3's real size


def k3_formats(layers):
    released = layout.released_expert_format(K3)
    return tuple(two_bit.published_format(K3, n) if n in layers else released for n in K3.moe_layers)


def test_the_cache_of_k3_holds_as_many_more_experts_as_they_are_smaller():
    def plan(layers, **more):
        return Planner(K3, SpineKind.INT8, settings(), 128 * GIB, expert_formats=k3_formats(layers), **more).plan()

    exact = plan(())
    for layers, total_gb in ((K3.moe_layers, 799.1), (range(1, 40), 1172.5)):
        assert 896 * sum(each.nbytes for each in k3_formats(layers)) / GB == pytest.approx(total_gb, abs=0.1)
        assert plan(layers).cache_slots / exact.cache_slots == pytest.approx(1446.5 / total_gb, rel=0.01)
        assert plan(layers).total_bytes <= 128 * GIB
    assert plan(K3.moe_layers, device_bytes=80 * GIB).cache_slots == 0 < plan((), device_bytes=80 * GIB).cache_slots


def write_hollow_k3(folder):
    """K3's config, and 19 GGUF files with the published tensors of its experts, which are holes."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(synthetic.with_tower(k3_config())))
    (folder / "preprocessor_config.json").write_text(json.dumps(synthetic.k3_preprocessor()))
    names = [name for layer in K3.moe_layers for name in two_bit.tensor_names(layer)]
    tensors = list(zip(names, (m for each in k3_formats(K3.moe_layers) for m in each.matrices), strict=True))
    for number in range(19):
        writer = gguf.GGUFWriter(path := folder / f"k3-{number + 1:05d}-of-00019.gguf", "kimi-k3")
        own = tensors[math.ceil(max(0, number - 1) * 276 / 18) : math.ceil(number * 276 / 18)]
        if not number:
            writer.add_token_list([f"token {n}" for n in range(2000)])
        for name, m in own:
            kind = gguf.GGMLQuantizationType[m.format.value]
            writer.add_tensor_info(name, (896, m.rows, m.columns), np.dtype("f4"), 896 * (m.end - m.offset), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        with open(path, "r+b") as file:
            file.truncate(path.stat().st_size + 32 + sum(896 * (m.end - m.offset) for _, m in own))
    return folder


def test_k3_with_an_int8_spine_fits_an_empty_1_tb_drive_with_no_further_flag(hub, tmp_path, monkeypatch):
    hub.serve(write_hollow_k3(tmp_path / "k3"))
    hub.serve_gguf(tmp_path / "k3", hashed=False)
    monkeypatch.setattr(filesystem, "free_bytes", lambda path: 983 * GB)  # what ext4 makes of one, with no reserve
    plan = preview(settings(), SetupOptions(two_bit="all"))
    (need,) = plan.needs
    assert plan.mode == "full" and not plan.shortfalls(with_allowance=True)
    assert plan.download_bytes / GB == pytest.approx(799.1 + 113.5 + 0.9, abs=0.2)
    assert (need.download + need.allowance) / GB == pytest.approx(975, abs=2)
    assert any("default of --min-free-gb shrinks from 100.0 GB to 5.0 GB" in line for line in plan.lines())

    def offline(keep_free, two_bit_layers):
        return make_plan(
            settings(), K3, Drives.wanted(settings(), Manifest()), None, K3.moe_layers, keep_free, two_bit_layers
        )

    assert offline(None, K3.moe_layers).download_bytes == pytest.approx(plan.download_bytes, abs=1 * GB)
    assert offline(100 * GB, K3.moe_layers).shortfalls(False) and offline(None, ()).keep_free == 100 * GB
    monkeypatch.setattr(filesystem, "free_bytes", lambda path: 2000 * GB)
    assert offline(None, K3.moe_layers).keep_free == 100 * GB
