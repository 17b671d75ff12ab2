"""The model drafter in the engine: its sessions and their side files, its memory, and its failure."""

import os

import numpy as np
import pytest

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import dspark_config
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.storage.sizes import DrafterSizes
from deltafin_bench.synthetic import TINY_DRAFTER, write_drafter
from drafterkit import mini_drafter_weights
from engines import (
    WatchedDrafter,
    assert_equals_cold_run,
    cold_run,
    generate,
    interrupt,
    open_engine,
    prompt,
    run_together,
)
from support import MINI

pytestmark = pytest.mark.usefixtures("one_engine_for_cold_runs")

LONG = prompt("len70")


def text():
    return LONG + cold_run("builtin", tuple(LONG), 9)[0]


def drafting(**changes):
    weights = None if "drafter" in changes else mini_drafter_weights()
    return open_engine(drafter_weights=weights, **({"draft_tokens": 3} | changes))


def assert_guesses_alike(watched, cold):
    assert watched.asked
    for ids, (rows, proposal) in watched.asked.items():
        assert rows == len(ids) - 1 and proposal.tokens == cold.asked[ids][1].tokens
        assert np.allclose(proposal.confidences, cold.asked[ids][1].confidences, atol=1e-4)


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    with drafting(state_gb=0, root=tmp_path_factory.mktemp("root"), draft_tokens=1) as engine:
        watched = WatchedDrafter(engine, text(), wrong=range(100))  # never right, so it is asked at every position
        generate(engine, LONG, 9)
    return watched


def side_files(root):
    return sorted(root.glob("k3-state/*.draft"), key=lambda path: int(path.name.split("-")[0]))


def test_a_session_has_the_accepted_rows_and_no_others(cold):
    with drafting(pass_tokens=33) as engine:
        watched = WatchedDrafter(engine, text(), wrong={73, 77})
        result = generate(engine, LONG, 9)
    assert 0 < result[2].stats.accepted < result[2].stats.drafted
    assert_equals_cold_run(result, LONG)
    assert_guesses_alike(watched, cold)


FIRST_RUNS = {
    "the prompt": lambda engine: generate(engine, LONG, 1),
    "a reply": lambda engine: interrupt(engine, Request(LONG, 9), lambda p: p.new_tokens >= 2 and p.layer == 6),
    "a branch": lambda engine: generate(engine, LONG[:50] + [1, 2], 1, branch_points=(40,)),
    "half a pass": lambda engine: interrupt(engine, Request(LONG, 1), lambda progress: progress.layer == 6),
}


@pytest.mark.parametrize(
    "saved, restart",
    [
        ("a branch", False),
        ("a reply", True),
        ("half a pass", True),
        *(pytest.param(saved, True, marks=pytest.mark.slow) for saved in ("the prompt", "a branch")),
        *(pytest.param(saved, False, marks=pytest.mark.slow) for saved in ("the prompt", "a reply", "half a pass")),
    ],
)
def test_after_a_restored_state_it_guesses_as_it_would_have(saved, restart, cold, capsys):
    engine = drafting(state_gb=int(restart))
    FIRST_RUNS[saved](engine)
    if restart:
        engine.close()
        engine = drafting()
    with engine:
        watched = WatchedDrafter(engine)
        (again,) = run_together(engine, Request(LONG, 5))
    assert again.progress[0].prompt_done or again.progress[0].layer
    assert_guesses_alike(watched, cold)
    assert "warning" not in capsys.readouterr().err


def test_one_who_waited_for_a_shared_prefix_gets_its_session_too(cold):
    with drafting() as engine:
        watched = WatchedDrafter(engine)
        _, second = run_together(engine, Request(LONG[:50] + [1], 1), Request(LONG, 4))
    assert second.sequence.stats.reused_tokens == 50
    assert_guesses_alike(watched, cold)


RARE_LOSSES = ("cut", "newer", "another state's", "never made")


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", ["gone", "flipped", "another drafter's", *(pytest.param(n, marks=pytest.mark.slow) for n in RARE_LOSSES)]
)
def test_without_its_side_file_it_goes_on_with_what_it_has_and_nothing_is_computed_again(loss, root, tmp_path, capsys):
    first = {"never made": {"drafter": "off"}, "another drafter's": {"drafter": tmp_path / "other"}}.get(loss, {})
    if loss == "another drafter's":
        write_drafter(tmp_path / "other", dspark_config(ModelConfig.load(MINI), **TINY_DRAFTER))
    with drafting(**first) as engine:
        generate(engine, LONG[:60], 1, branch_points=(20,))
    if not first:
        shorter, path = side_files(root)
        data = bytearray(path.read_bytes())
        data[{"newer": 9}.get(loss, len(data) // 2)] ^= loss in ("newer", "flipped")
        path.write_bytes({"cut": data[:-3], "another state's": shorter.read_bytes()}.get(loss, data))
        if loss == "gone":
            path.unlink()
    with drafting() as engine:
        watched = WatchedDrafter(engine)
        result = generate(engine, LONG, 3)
    assert (result[2].stats.reused_tokens, watched.first_rows) == (60, 10)
    assert_equals_cold_run(result, LONG)
    assert capsys.readouterr().err.count("the drafter goes on without its side file") == 1


def test_a_pass_that_is_resumed_without_its_first_taps_leaves_a_gap(root):
    with drafting(pass_tokens=35) as engine:
        interrupt(engine, Request(LONG, 1), lambda progress: progress.layer == 6)
    side_files(root)[0].unlink()
    with drafting() as engine:
        watched = WatchedDrafter(engine)
        assert_equals_cold_run(generate(engine, LONG, 3), LONG)
    assert watched.first_rows == 35


def test_side_files_count_towards_the_cap_and_go_with_their_states(root, capsys):
    def stored():
        return {path.name: path.stat().st_size for path in root.glob("k3-state/*.state*")}

    with drafting() as engine:
        interrupt(engine, Request(LONG, 1), lambda progress: progress.layer == 6)
    with drafting() as engine:
        generate(engine, LONG, 1)
    state, side = sorted(stored())  # the unfinished pass has gone, with its own
    assert side == f"{state}.draft" and (root / "k3-state" / side).stat().st_mode & 0o077 == 0
    cap = 2 * stored()[state] + 1.5 * stored()[side]
    with drafting(state_gb=cap / 1e9) as engine:
        generate(engine, LONG[::-1], 1)
    assert len(stored()) == 2 and state not in stored()

    os.unlink(root / "k3-state" / min(stored()))
    with open_engine() as engine:
        generate(engine, LONG, 1)
    assert list(stored()) == [state] and "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("step", ["settle", "propose"])
def test_a_drafter_that_fails_costs_only_its_drafts_and_says_so_once(step, capsys):
    def fail(_):
        raise DeltafinError("Its file is damaged.")

    with drafting() as engine:
        assert engine.plan.drafter_bytes and "Drafter: " in capsys.readouterr().err
        generate(engine, prompt(), 3)
        matrices = engine.drafters.model.matrices
        assert matrices._pinned and matrices.slots._made
        setattr(WatchedDrafter(engine), step, fail)
        for _ in range(2):
            assert_equals_cold_run(generate(engine, LONG, 3), LONG)
        assert engine.drafters.model is None and engine.plan.drafter_bytes == 0
        assert not matrices._pinned and not matrices.slots._made
    assert capsys.readouterr().err.count("going on without the drafter") == 1


@pytest.mark.parametrize(
    "too_large, said", [("pinned_bytes", ", streamed\n"), ("fixed_bytes", "no room for the drafter")]
)
def test_a_drafter_that_does_not_fit_is_streamed_or_left_out(too_large, said, monkeypatch, capsys):
    def sizes(config):
        real = DrafterSizes(config)
        setattr(real, too_large, 1 << 50)
        return real

    monkeypatch.setattr("deltafin.engine.startup.DrafterSizes", sizes)
    with drafting() as engine:
        engine.drafters.text = None
        result = generate(engine, prompt(), 3)
        assert engine.plan.drafter_bytes == 0 and bool(result[2].stats.drafted) == (too_large == "pinned_bytes")
    assert_equals_cold_run(result, prompt())
    assert said in capsys.readouterr().err
