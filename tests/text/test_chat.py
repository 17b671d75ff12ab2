"""The chat prompt's rules that the reference vectors leave open, on the mini vocabulary."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.errors import InputError
from deltafin.text.markup import split_arguments
from textkit import JSON_VALUES, TRICKY_TEXT, mini_tokenizer, render_request

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def render(*messages, generation_prompt=True, **fields):
    return render_request(mini_tokenizer(), {"messages": list(messages), **fields}, generation_prompt)


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}]}


def whole_request(text):
    return {
        "messages": [
            {"role": "system", "content": text, "name": "n" + text},
            {"role": "user", "content": [{"type": "text", "text": text}]},
            calling({text: text}) | {"content": text, "reasoning_content": text},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": text}}],
        "tool_choice": "required",
        "reasoning_effort": "low",
        "thinking": {"type": "enabled"},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"title": text}}},
    }


@given(TRICKY_TEXT)
def test_typed_markup_stays_text_in_every_field(text):
    def control_ids(request):
        return [i for i in render_request(mini_tokenizer(), request).ids if i >= mini_tokenizer().first_special]

    assert control_ids(whole_request(text)) == control_ids(whole_request("plain"))


def test_each_segment_is_encoded_alone():
    letters = render({"role": "user", "content": [{"text": letter} for letter in " the the"]}).ids
    joined = render({"role": "user", "content": " the the"}).ids
    assert mini_tokenizer().decode(letters) == mini_tokenizer().decode(joined)
    assert len(letters) > len(joined)


def test_developer_is_system():
    assert render(SYSTEM | {"role": "developer"}, USER) == render(SYSTEM, USER)


def test_branch_points_end_the_preamble_and_the_messages():
    prompt = render(SYSTEM, USER, tools=TOOLS, tool_choice="required", response_format={"type": "json_object"})
    prefixes = [render(*m, tools=TOOLS, generation_prompt=False).ids for m in ([SYSTEM], [SYSTEM, USER])]
    assert [prompt.ids[:point] for point in prompt.branch_points] == prefixes


def test_a_prompt_without_a_preamble_has_one_branch_point():
    off = {"type": "disabled"}
    prompt = render(USER, thinking=off)
    assert prompt.branch_points == (len(render(USER, thinking=off, generation_prompt=False).ids),)
    assert not prompt.thinking


@pytest.mark.parametrize("reasoning", ["Greet.", None])
def test_the_next_turn_shares_the_last_branch_point(reasoning):
    first = render(SYSTEM, USER, tool_choice="none")
    second = render(SYSTEM, USER, {"role": "assistant", "content": "Hey", "reasoning_content": reasoning}, USER)
    assert second.ids[: first.branch_points[-1]] == first.ids[: first.branch_points[-1]]


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ({}, {"reasoning_effort": "max"}),
        ({"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ({"reasoning_effort": "medium"}, {"reasoning_effort": "high"}),
        ({"reasoning_effort": "xhigh"}, {"reasoning_effort": "max"}),
        ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, {"reasoning_effort": "low"}),
    ],
)
def test_openai_efforts_are_mapped(asked, meant):
    assert render(USER, **asked) == render(USER, **meant)


def test_arguments_in_a_string_are_kept_as_written():
    long_number = "9" * 5000
    source = ' { "a" : 1.50 , "a":"line\nbreak","b":' + long_number + "} trailing"
    assert split_arguments(source) == [
        ("a", "number", "1.50"),
        ("a", "string", "line\nbreak"),
        ("b", "number", long_number),
    ]
    assert split_arguments("{ }") == []


@pytest.mark.parametrize("source", [" ", "3", '{"a": NaN}', '{"a": 1,}', '{"a":' + "[" * 100_000], ids=lambda s: s[:9])
def test_any_other_arguments_string_is_passed_whole(source):
    assert f'<|open|>json type="object"<|sep|>{source}<|close|>json' in mini_tokenizer().decode(
        render(calling(source)).ids
    )


@given(st.dictionaries(TRICKY_TEXT, JSON_VALUES, max_size=4))
def test_arguments_as_an_object_and_as_its_json_give_one_prompt(arguments):
    assert render(calling(arguments)) == render(calling(json.dumps(arguments, ensure_ascii=False)))


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": [USER, "Hi"]}, "messages"),
        ({"messages": [USER | {"content": 5}]}, "messages[0].content"),
        ({"messages": [USER | {"name": 5}]}, "messages[0].name"),
        ({"messages": [USER | {"content": [{"type": "image_url", "text": "x"}]}]}, "messages[0].content[0]"),
        ({"messages": [calling(5)]}, "messages[0].tool_calls[0].function.arguments"),
        ({"tools": {"name": "f"}}, "tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"thinking": False}, "thinking"),
        ({"thinking": {"type": "off"}}, "thinking.type"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ],
)
def test_a_wrong_field_is_named(fields, field):
    with pytest.raises(InputError) as refusal:
        render_request(mini_tokenizer(), {"messages": [USER]} | fields)
    assert refusal.value.field == field
    assert str(refusal.value).startswith(f"`{field}`")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=300)
@given(st.data(), JSON_VALUES)
def test_any_value_anywhere_is_rendered_or_refused_by_name(data, value):
    request = whole_request("x")
    node, key = data.draw(st.sampled_from(list(places(request))))
    node[key] = value
    before = copy.deepcopy(request)
    try:
        assert render_request(mini_tokenizer(), request).ids[-1] == mini_tokenizer().sep
    except InputError as error:
        assert error.field.startswith(tuple(request))
    assert request == before
