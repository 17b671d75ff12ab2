"""The reply parser and stop strings, on irregular and random input."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.text.reply import ReplyParser, StopFilter
from textkit import JSON_VALUES, TRICKY_TEXT, mini_tokenizer, parse, render_request


def ids_of(short):
    """`<tag>` and `</tag>` as control ids, and `$` as END."""
    spellings = {"<": "<|open|>", "\0": "<|close|>", ">": "<|sep|>", "$": "<|end_of_msg|>"}
    return mini_tokenizer().encode(short.replace("</", "\0").translate(str.maketrans(spellings)), special=True)


def call_with(body):
    return f'<tools><call tool="f">{body}</call>'


@pytest.mark.parametrize(
    ("reply", "reasoning", "content", "calls"),
    [
        ("a</think>b", "a", "b", []),
        ("a<new>b</new>>c<thi<response>d", "abc", "d", []),
        ("a[PAD]b[EOS]c", "ab", "", []),
        ("<response>a</message>b<response>c" + call_with(""), "", "a", []),
        ("<response>a<think>b</think>c", "b", "ac", []),
        ("<tools>lost<call>x</call></tools>b", "", "b", []),
        ('<tools><call tool="lost"><call tool="f"></call></call>', "", "", [("f", "{}")]),
        ('<response>a<call tool="f"><argument key="k" type="string">v</call>', "", "a", [("f", '{"k": "v"}')]),
        (call_with('x<argument key="k" type="number">NaN</argument>y'), "", "", [("f", '{"k": "NaN"}')]),
        (call_with('<argument key="k">1</argument><argument>2</argument>'), "", "", [("f", '{"k": 1}')]),
    ],
)
def test_irregular_markup_loses_no_text_and_leaks_none(reply, reasoning, content, calls):
    assert parse(mini_tokenizer(), ids_of(reply)) == (reasoning, content, calls)


def test_a_value_nested_beyond_reason_becomes_a_string():
    deep = "[" * 50_000 + "]" * 50_000
    calls = parse(mini_tokenizer(), ids_of(call_with(f'<argument key="k" type="array">{deep}')), chunk=10**6)[2]
    assert json.loads(calls[0][1]) == {"k": deep}


def test_each_call_has_its_own_id():
    calls = ReplyParser(mini_tokenizer(), True).feed(ids_of(call_with("") * 3)).calls
    assert len({call.id for call in calls}) == 3


def test_a_character_is_held_back_until_it_is_whole():
    parser = ReplyParser(mini_tokenizer(), False)
    assert [parser.feed([i]).content for i in ids_of("𩸽")] == ["", "", "", "𩸽"]


def test_a_raw_completion_is_all_content_up_to_the_stop_token():
    assert parse(mini_tokenizer(), ids_of("a</think>b$"), thinking=None) == ("", "a<|close|>think<|sep|>b", [])


@given(
    TRICKY_TEXT, TRICKY_TEXT, st.lists(st.tuples(TRICKY_TEXT, st.dictionaries(TRICKY_TEXT, JSON_VALUES)), max_size=2)
)
def test_a_rendered_reply_reads_back_as_it_was(reasoning, content, calls):
    calls = [("f" + name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
    user = {"role": "user", "content": "Hi"}
    reply = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    reply["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    prompt = render_request(mini_tokenizer(), {"messages": [user]}).ids
    whole = render_request(mini_tokenizer(), {"messages": [user, reply]}, add_generation_prompt=False).ids
    assert parse(mini_tokenizer(), whole[len(prompt) :]) == (reasoning, content, calls)


TAGS = ["think", "response", "tools", 'call tool="f"', "call", 'argument key="k" type="number"', "argument", "new"]
FRAGMENTS = [f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")] + ["<", "</", ">", "1", '"', "𩸽", "[PAD]"]
FRAGMENTS += ['<call tool="f"><argument key="k" type="array">', "</call>"] * 4
SOUP = st.lists(st.sampled_from(FRAGMENTS).map(ids_of) | st.lists(st.integers(-1, 900), max_size=3), max_size=40)


@settings(max_examples=400)
@given(SOUP, st.booleans(), st.integers(2, 50), st.integers(0, 200))
def test_any_ids_read_the_same_in_any_chunks_and_give_valid_calls(soup, thinking, chunk, cut):
    ids = [token_id for fragment in soup for token_id in fragment]
    whole = reasoning, content, calls = parse(mini_tokenizer(), ids, thinking)
    assert parse(mini_tokenizer(), ids, thinking, chunk) == whole
    assert "<|" not in reasoning + content
    assert all(name and isinstance(json.loads(arguments), dict) for name, arguments in calls)
    so_far = ReplyParser(mini_tokenizer(), thinking).feed(ids[:cut])
    assert reasoning.startswith(so_far.reasoning) and content.startswith(so_far.content)


@settings(max_examples=300)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_however_it_arrives(pieces, stops):
    text, expected = "".join(pieces), None
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if stop and text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    stop_filter = StopFilter(stops)
    passed = "".join(map(stop_filter.feed, pieces)) + stop_filter.flush()
    assert (passed, bool(stop_filter.found)) == ((text, False) if expected is None else (expected, True))


def test_only_a_possible_stop_string_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.feed(piece) for piece in ("the E", "N", "ough")] == ["the ", "", "ENough"]
