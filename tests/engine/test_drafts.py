"""Speculation is lossless."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.engine.request import Request, Sampling
from deltafin.engine.speculation import NgramDrafter
from deltafin_bench.generation import Tokens
from engines import (
    Recorder,
    ScriptedDrafter,
    assert_equals_cold_run,
    bare_pass,
    cold_run,
    generate,
    open_engine,
    prompt,
    run_together,
)
from support import LAYER_CLASSES, slow

pytestmark = pytest.mark.usefixtures("one_engine_for_cold_runs")


def state_bytes(snapshot):
    return b"".join(tensor.numpy().tobytes() for tensor in snapshot.tensors()) + snapshot.logits.tobytes()


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("widths", [(2, 8), slow(range(3, 8))], ids=str)
def test_rejected_draft_leaves_no_trace_at_any_width_or_position(modeling, widths):
    text, start = prompt("len17"), 5
    with open_engine(modeling=modeling) as engine:
        plain = [bare_pass(engine.model, text[:start]).state(0)]
        for end in range(start + 1, start + 9):
            plain.append(bare_pass(engine.model, text[:end], plain[-1]).state(0))
        for width in widths:
            for right in range(width):
                draft = [token ^ (n >= right) for n, token in enumerate(text[start + 1 : start + width])]
                checked = bare_pass(engine.model, text[: start + 1], plain[0], draft)
                state = checked.state(right)
                assert state.prompt == plain[1 + right].prompt and state_bytes(state) == state_bytes(plain[1 + right])
                assert checked.logits[: right + 1].tobytes() == b"".join(s.logits.data for s in plain[1 : 2 + right])


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_a_reply_is_the_same_with_drafts_that_are_sometimes_wrong(modeling):
    with open_engine(modeling=modeling, draft_tokens=4) as engine:
        reply = cold_run(modeling, tuple(prompt()), 14)[0]
        engine.drafters.text = ScriptedDrafter(prompt() + reply, wrong={22, 23, 28})
        result = generate(engine, prompt(), 14)
    assert_equals_cold_run(result, prompt(), modeling)
    stats = result[2].stats
    assert 0 < stats.accepted < stats.drafted and stats.passes + stats.accepted == 14


class EvenIds:
    key = "even"

    def __init__(self):
        self.seen = []

    def allowed(self):
        return np.arange(832) % 2 == len(self.seen) % 2

    def advance(self, token_id):
        self.seen.append(token_id)


def test_sampling_penalties_scores_and_constraints_hold_inside_a_draft():
    def reply(engine):
        sampling = Sampling(0.9, 0.95, seed=7, frequency_penalty=0.5)
        generation = Tokens(engine, Request(prompt(), 12, sampling, constraint=EvenIds(), top_logprobs=3))
        return list(generation), generation.stats

    with open_engine(spec=False, draft_tokens=3) as engine:
        plain, stats = reply(engine)
        assert stats.drafted == 0 and [token.id % 2 for token in plain] == [0, 1] * 6
        engine.drafters.text = ScriptedDrafter(prompt() + [token.id for token in plain], wrong={26})
        drafted, stats = reply(engine)
    assert drafted == plain and stats.accepted > 5


@pytest.mark.parametrize("ending", ["stop token", "caller", "length"])
def test_a_reply_can_end_inside_a_draft_and_be_continued(ending):
    reply = cold_run("builtin", tuple(prompt()), 14)[0]
    count = next(n for n in (3, 4, 7, 8) if reply[n - 1] not in reply[: n - 1])
    with open_engine(draft_tokens=3) as engine:
        engine.drafters.text = ScriptedDrafter(prompt() + reply)
        stop_ids = frozenset([reply[count - 1]] if ending == "stop token" else [])
        request = Request(prompt(), count if ending == "length" else None, stop_ids=stop_ids)
        (heard,) = run_together(engine, Recorder(request, limit=count if ending == "caller" else None))
        ids = [token.id for token in heard.tokens]
        assert ids == reply[:count] and heard.sequence.stats.accepted > 0
        follow_up = prompt() + ids + [1, 2, 3]
        result = generate(engine, follow_up, 2)
    assert result[2].stats.reused_tokens == len(prompt()) + count - 1
    assert_equals_cold_run(result, follow_up)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 7))
def test_the_draft_follows_the_latest_longest_suffix_match(tokens, limit):
    matches = [
        (n, end) for end in range(1, len(tokens)) for n in range(1, end + 1) if tokens[end - n : end] == tokens[-n:]
    ]
    expected = (tokens[max(matches)[1] :] * limit)[:limit] if matches else []
    assert list(NgramDrafter().propose(tokens, limit).tokens) == expected
