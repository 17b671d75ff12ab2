"""The reference vectors: ids from Moonshot's own tokenizer and chat encoder."""

import functools
import hashlib
import json

import pytest

import support
from deltafin.errors import InputError
from deltafin.text.tokenizer import Tokenizer
from textkit import mini_tokenizer, parse, render_request


def vectors(name, without=None):
    lines = (support.VECTORS / f"{name}.jsonl").read_text(encoding="utf-8").rstrip("\n").split("\n")
    cases = [case for case in map(json.loads, lines) if case["name"] != without]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["name"])


@functools.cache
def real_tokenizer():
    return Tokenizer.load(support.REAL)


def render(tokenizer, case):
    """The case's ids, or None once it has been refused as it should be."""
    if case.get("error") or case.get("image_sizes"):
        with pytest.raises(InputError) as refusal:
            render_request(tokenizer, case["request"])
        assert refusal.value.field.startswith("messages[")
        return None
    return render_request(tokenizer, case["request"], case.get("add_generation_prompt", True)).ids


def expected_reply(case):
    calls = [(call["name"], call["arguments"]) for call in case["tool_calls"]]
    return case["reasoning_content"], case["content"], calls


@support.needs_real
@vectors("tokenizer")
def test_text_has_moonshots_ids(case):
    tokenizer = real_tokenizer()
    if "repeat" in case:
        ids = tokenizer.encode("".join(piece * times for piece, times in case["repeat"]), special=False)
        assert len(ids) == case["count"]
        assert hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest() == case["sha256"]
    else:
        assert tokenizer.encode(case["text"], special=False) == case["ids"]
        assert tokenizer.encode(case["text"], special=True) == case.get("ids_special", case["ids"])


@support.needs_real
@vectors("chat", without="error_effort_medium")  # which a request may say, for K3's `high`
def test_chat_prompt_has_moonshots_ids(case):
    if (ids := render(real_tokenizer(), case)) is not None:
        assert ids == case["ids"]


@vectors("chat", without="error_effort_medium")  # which a request may say, for K3's `high`
def test_chat_prompt_has_moonshots_text_in_any_vocabulary(case):
    tokenizer = mini_tokenizer()
    if (ids := render(tokenizer, case)) is not None:
        assert tokenizer.decode(ids) == case["text"]
        control = [i - tokenizer.first_special for i in ids if i >= tokenizer.first_special]
        assert control == [i - 163584 for i in case["ids"] if i >= 163584]


@support.needs_real
@vectors("replies")
@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_reply_is_read_the_same_in_any_chunks(case, chunk):
    assert parse(real_tokenizer(), case["ids"], case["thinking"], chunk) == expected_reply(case)


@support.needs_real
@vectors("replies")
def test_regular_reply_renders_back_to_its_ids(case):
    calls = [{"function": call} for call in case["tool_calls"]]
    reply = {"role": "assistant", "content": case["content"], "reasoning_content": case["reasoning_content"]}
    request = {"messages": [{"role": "user", "content": "Hi"}]}
    request["thinking"] = {"type": "enabled" if case["thinking"] else "disabled"}
    prompt = render_request(real_tokenizer(), request).ids
    request["messages"].append(reply | {"tool_calls": calls})
    whole = render_request(real_tokenizer(), request, add_generation_prompt=False).ids
    assert (whole == prompt + case["ids"]) == case["round_trip"]


@vectors("replies", without="markers_as_text")  # whose text does not say which markers are control ids
def test_reply_is_read_the_same_in_any_vocabulary(case):
    ids = mini_tokenizer().encode(case["text"], special=True)
    assert parse(mini_tokenizer(), ids, case["thinking"]) == expected_reply(case)
