"""The drafter inside the engine: its guesses are really accepted, and no bit of any answer changes."""

import json

import numpy as np
import pytest

from deltafin.checkpoint.config import ModelConfig
from deltafin.engine.request import Request, Sampling
from deltafin.install.drafter import open_drafter_folder
from drafterkit import CASES, MINI_DRAFTER, drafter_goldens, golden_taps
from engines import Recorder, assert_equals_cold_run, generate, open_engine, prompt, run_together
from support import LAYER_CLASSES, MINI, OP_TOLERANCE, run_script, slow

SAMPLED = Sampling(0.3, 0.95, seed=3)


def drafting_engine(**changes):
    """On a model as small as the mini the drafter never pays, so the width is fixed."""
    return open_engine(**{"drafter": MINI_DRAFTER, "draft_tokens": 7, "state_gb": 0} | changes)


def requests():
    return [
        Request(prompt(), 8, keep_logits=True),
        Request(prompt(), 8, SAMPLED, keep_logits=True),
        Request(prompt("len5"), 4, Sampling(1.0, 0.95, seed=1, frequency_penalty=0.5), keep_logits=True),
    ]


def bits(recorder):
    ids, logits = recorder.result
    return ids, logits.tobytes()


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_the_engines_own_taps_meet_the_goldens(modeling):
    bf16 = open_drafter_folder(MINI_DRAFTER, ModelConfig.load(MINI))
    with drafting_engine(modeling=modeling, drafter_weights=bf16) as engine:
        drafter, asked = engine.drafters.model, []
        propose = drafter.propose
        drafter.propose = lambda asks: asked.extend(asks) or propose(asks)
        generate(engine, prompt(), 3)
        (waiting,), forward = asked[0].session.waiting, drafter.forward(asked[:1])
    assert waiting.start == 0 and np.abs(waiting.values - golden_taps("prefix17")).max() < OP_TOLERANCE
    assert forward.tokens[0].tolist() == CASES["prefix17"]["tokens"]
    assert np.abs(forward.logits[0] - drafter_goldens()["prefix17.logits"]).max() < 1e-2


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_a_greedy_reply_accepts_four_guesses_and_then_all_seven(modeling):
    with drafting_engine(modeling=modeling) as engine:
        engine.drafters.text = None
        result = generate(engine, prompt(), 14)
    assert_equals_cold_run(result, prompt(), modeling)
    stats = result[2].stats
    assert (stats.passes, stats.drafted, stats.accepted) == (3, 14, 11)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with open_engine(root=tmp_path_factory.mktemp("root"), spec=False, state_gb=0) as engine:
        return [bits(run_together(engine, request)[0]) for request in requests()]


@pytest.mark.parametrize(
    ("together", "changes"),
    [slow(False, {}), (True, {"draft_tokens": 2, "pin_layers": 0, "pass_tokens": 9}), (True, {"draft_tokens": None})],
    ids=str,
)
def test_no_bit_changes_greedy_or_sampled_alone_or_in_a_batch(plain, together, changes):
    with drafting_engine(**changes) as engine:
        engine.drafters.text, recorders = None, [Recorder(request) for request in requests()]
        for group in [recorders] if together else [[recorder] for recorder in recorders]:
            run_together(engine, *group)
        assert engine.drafters.model is not None
    assert list(map(bits, recorders)) == plain
    if changes.get("draft_tokens", 7):
        assert all(recorder.sequence.stats.accepted for recorder in recorders[:2])


def test_the_sequences_of_a_pass_share_one_run_of_the_drafter():
    with drafting_engine(draft_tokens=1) as engine:
        propose, runs = engine.drafters.model.propose, []
        engine.drafters.model.propose = lambda asks: runs.append(len(asks)) or propose(asks)
        run_together(engine, *(Request([n, n + 1, n + 2], 4) for n in range(3)))
    assert runs == [3, 3]


def test_the_settings_choose_the_drafts_and_never_the_text():
    def run(**env):
        arguments = "--model", MINI, "--prompt", "one two one two one", "--max-new", 5, "--json"
        env |= {"K3_DRAFTER": MINI_DRAFTER, "K3_STATE_GB": 0, "K3_MODELING": "builtin"}
        result = run_script("kimi_run.py", *arguments, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), "Drafter:" in result.stderr

    (fixed, opened), (none, opened_anyway) = run(K3_DRAFT_TOKENS=2), run(K3_DRAFT_TOKENS=2, K3_SPEC=0)
    assert opened and not opened_anyway and fixed["text"] == none["text"]
    assert none["stats"]["drafted"] == 0 and 3 <= fixed["stats"]["drafted"] <= 2 * (fixed["stats"]["passes"] - 1)
