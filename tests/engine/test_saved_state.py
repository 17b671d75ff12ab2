"""No token is computed twice, and no restored state changes a bit."""

import os
import shutil
import subprocess
import time

import numpy as np
import pytest

import warm
from deltafin.engine import identity
from deltafin.engine.cache import policy as save_policy
from deltafin.engine.request import Request, Sampling
from deltafin_bench.generation import Tokens, forced_logits
from engines import assert_equals_cold_run, cold_run, generate, interrupt, open_engine, prompt
from support import LAYER_CLASSES, LOGIT_TOLERANCE, MINI, golden_tensors, script_command, slow, wait_for

pytestmark = pytest.mark.usefixtures("one_engine_for_cold_runs")

LONG = prompt("len70")


def states(root):
    return sorted(root.glob("k3-state/*.state"), key=lambda path: int(path.name.split("-")[0]))


def lengths(root):
    return [int(path.name.split("-")[0]) for path in states(root)]


def in_memory_or_after_restart(restart, first, second, **settings):
    """Run `first`, then `second` with only memory, or only the disk, to carry the state over."""
    with open_engine(**settings, state_gb=1 if restart else 0) as engine:
        first(engine)
        if not restart:
            return second(engine)
    with open_engine(**settings) as engine:
        return second(engine)


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("restart", [slow(False), True])  # after the restart, its later prompts find states in memory
def test_a_prompt_continues_from_its_longest_saved_prefix(modeling, restart):
    reply = cold_run(modeling, tuple(LONG), 4)[0]

    def first(engine):
        assert generate(engine, LONG, 4, branch_points=(20, 61))[2].stats.passes <= 4  # one of them the prefill

    def second(engine):
        for shared, reused in ((19, 0), (30, 20), (65, 61), (71, 70), (74, 73)):
            ids = (LONG + reply)[:shared] + [5, 6]
            result = generate(engine, ids, 2)
            assert result[2].stats.reused_tokens == reused
            assert_equals_cold_run(result, ids, modeling)
        again = generate(engine, LONG, 1)
        assert (again[2].stats.passes, again[2].stats.reused_tokens) == (0, 70)
        assert_equals_cold_run(again, LONG, modeling)

    in_memory_or_after_restart(restart, first, second, modeling=modeling)


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("restart", [False, True])
def test_an_interrupted_pass_resumes_at_the_next_layer_and_keeps_its_snapshots(modeling, restart, root):
    request, layers_run = Request(LONG, 2, branch_points=(20,), keep_logits=True), []

    def second(engine):
        tokens = list(
            Tokens(engine, request, on_progress=lambda p: p.phase == "prefill" and layers_run.append(p.layer))
        )
        assert_equals_cold_run(([t.id for t in tokens], np.stack([t.logits for t in tokens])), LONG, modeling)
        branched = generate(engine, LONG[:25], 1)
        assert branched[2].stats.reused_tokens == 20
        assert_equals_cold_run(branched, LONG[:25], modeling)

    def first(engine):
        interrupt(engine, request, lambda progress: progress.layer == 5)

    in_memory_or_after_restart(restart, first, second, modeling=modeling)
    assert layers_run == [5, 6, 7, 8, 9]
    assert lengths(root) == ([20, 25, 70, 71] if restart else [])


@pytest.mark.parametrize("restart", [slow(False), True])
def test_an_unfinished_sampled_reply_is_replayed_at_once_and_carried_on(restart):
    request, before = Request(prompt(), 12, Sampling(1.5), top_logprobs=2), []

    def first(engine):
        before.extend(interrupt(engine, request, lambda progress: progress.new_tokens >= 6 and progress.layer == 3))

    def second(engine):
        generation = Tokens(engine, request)
        assert [next(generation) for _ in before] == before and generation.stats.passes == 0
        whole = before + list(generation)
        assert generation.stats.passes <= 12 - len(before)
        assert list(Tokens(engine, Request(prompt(), 12, Sampling(1.5, seed=generation.seed), top_logprobs=2))) == whole
        assert list(Tokens(engine, request)) != whole

    in_memory_or_after_restart(restart, first, second)


def test_a_client_that_only_ever_waits_two_layers_gets_its_answer():
    request, tokens = Request(prompt(), 3, score_prompt=True, top_logprobs=1), []
    with open_engine(pass_tokens=9) as engine:
        for _ in range(40):
            layers = []
            try:
                interrupt(engine, request, lambda progress, layers=layers: layers.append(0) or len(layers) > 2)
            except pytest.fail.Exception:  # it finished before it could be cancelled
                break
        else:
            pytest.fail("the retries made no progress")
        tokens = [token.id for token in Tokens(engine, request)]
    assert tokens == cold_run("builtin", tuple(prompt()), 3)[0]


def test_reuse_stops_before_the_first_position_whose_logits_are_wanted():
    with open_engine() as engine:
        generate(engine, LONG, 1, branch_points=(20,))
        scored = generate(engine, LONG, 1, score_prompt=True)[2]
        assert (scored.stats.reused_tokens, len(scored.prompt_scores)) == (0, 69)
        whole = np.concatenate(list(forced_logits(engine, LONG)))
        for first in (18, 19, 20, 69):
            assert np.concatenate(list(forced_logits(engine, LONG, first))).tobytes() == whole[first:].tobytes()


def test_long_work_is_saved_in_passing_and_each_checkpoint_replaces_the_last(root, tmp_path, monkeypatch):
    monkeypatch.setattr(save_policy, "LEAST_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(save_policy, "WEAR_BYTES_PER_S", 1e15)

    def as_a_crash_would_leave_it(progress):
        wait_for(lambda: not engine.saves.states.busy)
        if progress.layer == 6:
            assert [path.name.split("-")[2] for path in states(root)] == ["6"]
            shutil.copytree(root, tmp_path / "crashed")

    with open_engine() as engine:
        list(Tokens(engine, Request(LONG, 1), on_progress=as_a_crash_would_leave_it))
    assert lengths(root) == [70]
    with open_engine(root=tmp_path / "crashed") as engine:
        layers = []
        tokens = list(Tokens(engine, Request(LONG, 1), on_progress=lambda progress: layers.append(progress.layer)))
    assert layers[0] == 6 and [tokens[0].id] == cold_run("builtin", tuple(LONG), 1)[0]


def test_a_run_that_cannot_resume_so_long_a_pass_goes_on_from_the_pass_before(monkeypatch):
    monkeypatch.setattr(save_policy, "LEAST_CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(save_policy, "WEAR_BYTES_PER_S", 1e15)

    def in_second_pass(progress):
        wait_for(lambda: not engine.saves.states.busy)
        return (progress.prompt_done, progress.layer) == (35, 4)

    with open_engine(pass_tokens=35) as engine:
        interrupt(engine, Request(LONG, 1), in_second_pass)
    with open_engine(pass_tokens=20) as engine:
        result = generate(engine, LONG, 1)
    assert result[2].stats.reused_tokens == 35
    assert_equals_cold_run(result, LONG)


def test_a_killed_run_keeps_its_reply(root):
    arguments = ("--model", MINI, "--prompt-ids", ",".join(map(str, prompt())), "--temperature", "0.3", "--json")
    command = script_command("kimi_run.py", *arguments)
    with warm.start(command, env=os.environ | {"K3_MODELING": "builtin"}, stdout=subprocess.DEVNULL) as process:
        while sum(path.read_bytes().count(b"\n") for path in root.glob("k3-state/*.reply")) < 6:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    with open_engine() as engine:
        generation = Tokens(engine, Request(prompt(), None, Sampling(0.3), stop_ids=frozenset({577, 578})))
        ids = [next(generation).id for _ in range(4)]
        assert generation.stats.passes == 0
        assert generate(engine, prompt(), 4, sampling=Sampling(0.3, seed=generation.seed))[0] == ids


@pytest.mark.parametrize(
    "damage", [slow("flip header"), "flip tensor", slow("cut"), slow("empty"), "newer", "another text"]
)
def test_a_damaged_or_foreign_state_is_skipped_with_a_warning(damage, root, capsys):
    with open_engine() as engine:
        generate(engine, LONG, 1, branch_points=(20,))
    shorter, path = states(root)
    data = bytearray(path.read_bytes())
    if position := {"flip header": 30, "flip tensor": len(data) // 2, "newer": 9}.get(damage):
        data[position] ^= 1
    path.write_bytes({"cut": data[:-3], "empty": b"", "another text": shorter.read_bytes()}.get(damage, data))
    (root / "k3-state" / "notes.txt").write_text("mine")
    with open_engine() as engine:
        result = generate(engine, LONG, 2)
    assert result[2].stats.reused_tokens == 20
    assert_equals_cold_run(result, LONG)
    warnings = capsys.readouterr().err
    assert path.name in warnings and "notes.txt" in warnings and (root / "k3-state" / "notes.txt").exists()
    with open_engine() as engine:
        assert generate(engine, LONG, 1)[2].stats.reused_tokens == 70


def test_a_state_belongs_to_one_set_of_weights(tmp_path):
    model = shutil.copytree(MINI, tmp_path / "model")
    for touched, reused in ((False, 0), (False, 70), (True, 0)):
        if touched:
            os.utime(model / "model-00003-of-000012.safetensors", (1, 1))
        with open_engine(model) as engine:
            assert generate(engine, LONG, 1)[2].stats.reused_tokens == reused


def test_new_arithmetic_keeps_the_tokens_and_recomputes_the_state(monkeypatch, capsys):
    request = Request(prompt(), 8, Sampling(1.5))
    with open_engine() as engine:
        before = interrupt(engine, request, lambda progress: progress.new_tokens >= 4)
    monkeypatch.setattr(identity, "ARITHMETIC_VERSION", identity.ARITHMETIC_VERSION + 1)
    with open_engine() as engine:
        starts = []
        after = list(Tokens(engine, request, on_progress=lambda progress: starts.append(progress.prompt_done)))
    assert after[: len(before)] == before and len(after) == 8 and starts[0] == 0
    assert "recomputing" in capsys.readouterr().err


def test_a_cut_journal_keeps_its_whole_lines(root):
    request = Request(prompt(), 8, Sampling(1.5))
    with open_engine(spec=False) as engine:
        before = interrupt(engine, request, lambda progress: progress.new_tokens == 4)
    (journal,) = root.glob("k3-state/*.reply")
    journal.write_bytes(journal.read_bytes()[:-5])
    with open_engine() as engine:
        assert list(Tokens(engine, request))[:4] == before
    assert not journal.exists()


def test_states_are_private_and_capped_and_one_that_was_used_again_stays(root):
    with open_engine() as engine:
        generate(engine, LONG[:10], 1)
    assert (root / "k3-state").stat().st_mode & 0o077 == states(root)[0].stat().st_mode & 0o077 == 0
    cap_gb = 2.5 * states(root)[0].stat().st_size / 1e9
    for ids in (LONG[1:12], LONG[:10], LONG[2:14]):
        time.sleep(0.02)
        with open_engine(state_gb=cap_gb) as engine:
            generate(engine, ids, 1)
    assert lengths(root) == [10, 12]


def test_a_folder_that_cannot_be_written_costs_a_warning_only(root, capsys):
    root.write_text("a file, where a folder should be")
    with open_engine(trace=True) as engine:
        assert_equals_cold_run(generate(engine, prompt(), 3), prompt())
    warnings = capsys.readouterr().err
    assert warnings.count("cannot save state") == 1 and warnings.count("without the router trace") == 1


def test_files_of_format_1_still_open(root, monkeypatch, capsys):
    """A finished snapshot, one inside a pass, and a journal. Never make them again: migrate them."""
    monkeypatch.setattr(identity, "_digest", lambda *parts: "0" * 32)  # a real identity depends on the files' inodes
    shutil.copytree(MINI.parent / "state-v1", root / "k3-state")
    layers, request = [], Request(prompt("len5"), 4, Sampling(1.5), top_logprobs=1)
    with open_engine() as engine:
        reply = list(Tokens(engine, request, on_progress=lambda progress: layers.append(progress.layer)))
        _, logits, again = generate(engine, prompt("len5"), 1)
    assert [token.id for token in reply[:3]] == [473, 558, 116] and layers == [4, 5, 6, 7, 8, 9]
    assert again.stats.passes == 0 and np.abs(logits - golden_tensors()["len5.logits"][4]).max() < LOGIT_TOLERANCE
    assert "warning" not in capsys.readouterr().err
