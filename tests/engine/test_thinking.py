"""A budget for thinking closes the reasoning after so many tokens, and changes nothing else."""

import dataclasses
import json

import pytest

import deltafin
from deltafin.engine.decoding import ThinkingMeter
from deltafin.engine.request import Request, Sampling, thinking_budget
from deltafin.text.constraint import Constraints
from deltafin.text.conversation import ReplyRules, Schema
from deltafin.text.tokenizer import Tokenizer
from deltafin_bench.generation import Tokens
from engines import ScriptedDrafter, generate, interrupt, open_engine, prompt
from runkit import SATURN, json_here
from support import MINI, slow

TOKENIZER = Tokenizer.load(MINI)
CLOSING = TOKENIZER.encode("<|close|>think<|sep|><|open|>response<|sep|>", special=True)
NO_MARKUP = dict.fromkeys([TOKENIZER.open, TOKENIZER.close, *TOKENIZER.stop_ids], -100.0)


def budget(tokens):
    return thinking_budget(TOKENIZER, tokens, True)


@pytest.mark.parametrize("tokens, temperature", [(0, 0), slow(3, 0), (3, 1.5)])
def test_the_reply_goes_on_as_if_the_model_had_closed_its_reasoning(tokens, temperature):
    fields = {"sampling": Sampling(temperature, seed=1, logit_bias=NO_MARKUP), "top_logprobs": 1}
    length = tokens + len(CLOSING) + 3
    with open_engine(spec=False, state_gb=0) as engine:
        start = generate(engine, prompt(), tokens, **fields)[0] + CLOSING
        rest, rest_logits, _ = generate(engine, prompt() + start, 3, **fields)
    drafters = None, ScriptedDrafter(prompt() + start + rest), ScriptedDrafter(prompt() + start[:tokens] * 9)
    with open_engine(state_gb=0) as engine:
        for drafter in drafters:
            engine.drafters.text = drafter
            engine.saves.states.trim(0)
            ids, logits, generation = generate(engine, prompt(), length, thinking_budget=budget(tokens), **fields)
            assert ids == start + rest and logits[-3:].tobytes() == rest_logits.tobytes()
            if drafter is None:  # a pass holds eight positions, and this vocabulary spells the tags in many pieces
                assert generation.stats.drafted == 0
                assert generation.stats.passes <= tokens + 3 + len(CLOSING) // 8 + (tokens == 0)


def test_a_reply_stopped_inside_the_markup_carries_on_and_another_budget_does_not_replay_it(capsys):
    request = Request(prompt(), 20, Sampling(logit_bias=NO_MARKUP), top_logprobs=0, thinking_budget=budget(3))
    with open_engine(spec=False, pass_tokens=2) as engine:
        whole = list(Tokens(engine, request))
        assert 3 < len(interrupt(engine, request, lambda progress: progress.new_tokens > 3)) < 3 + len(CLOSING)
    with open_engine() as engine:
        for other in (None, budget(9)):
            ids = [token.id for token in Tokens(engine, dataclasses.replace(request, thinking_budget=other))]
            assert TOKENIZER.close not in ids[:9]
        assert "unfinished reply" not in capsys.readouterr().err
        assert list(Tokens(engine, request)) == whole
        assert "unfinished reply" in capsys.readouterr().err


def test_a_format_holds_after_the_budget():
    rules = ReplyRules(Schema({"enum": ["yes", "no"]}, "schema"))
    with open_engine() as engine:
        constraint = Constraints(TOKENIZER, engine.config.vocab_size).for_reply(rules, thinking=True)
        fields = {"constraint": constraint, "thinking_budget": budget(2), "stop_ids": TOKENIZER.stop_ids}
        ids = generate(engine, prompt(), 60, **fields)[0]
    assert ids[2 : 2 + len(CLOSING)] == CLOSING and ids[-1] == TOKENIZER.end
    assert json.loads(TOKENIZER.decode(ids[2 + len(CLOSING) :]).partition("<|close|>")[0]) in ("yes", "no")


@pytest.mark.parametrize(
    "written, forced",
    [
        ("a<|close|>think<|sep|><|open|>response<|sep|>a long answer", False),
        ("a<|open|>response<|sep|>a long answer", False),
        ("a<|open|>unknown<|sep|>", True),
        ("a<|close|>think<|sep|>an answer<|open|>think<|sep|>", True),
    ],
)
def test_the_models_own_markup_is_never_cut_and_is_no_way_round_the_budget(written, forced):
    meter = ThinkingMeter(budget(2))
    for token_id in TOKENIZER.encode(written, special=True):
        assert not meter.forced
        meter.advance(token_id)
    assert list(meter.forced) == (CLOSING if forced else [])


@pytest.mark.parametrize(("ending", "forced"), [("", CLOSING), ("<|close|>think<|sep|>an answer", [])])
def test_a_reply_that_was_kept_under_a_larger_budget_gets_the_whole_markup_or_none(ending, forced):
    for length in range(3, 20):
        meter = ThinkingMeter(budget(2))
        for token_id in [97] * length + TOKENIZER.encode(ending, special=True):
            meter.advance(token_id)
        assert list(meter.forced) == forced


def test_the_command_and_the_python_api_take_a_budget():
    short = json_here("--demo", "--think-tokens", 2, "--prompt", SATURN, "--max-new", 30)
    with deltafin.load(demo=True) as model:
        free, roomy, cut = (model.chat(SATURN, think_tokens=n, max_new=30).wait() for n in (None, 1000, 2))
        with pytest.raises(deltafin.InputError, match="think_tokens"):
            model.chat(SATURN, think_tokens=-1)
        assert model.chat(SATURN, think_tokens=0, reasoning_effort="none", max_new=4).wait().reasoning == ""
    assert roomy.ids == free.ids and cut.ids == short["ids"] and cut.ids[:2] == free.ids[:2]
    assert cut.content and free.reasoning.startswith(cut.reasoning) and len(cut.reasoning) < len(free.reasoning)
