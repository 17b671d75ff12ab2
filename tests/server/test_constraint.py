"""The constraint alone, walked by a chooser that knows nothing, and by a model that already writes what is wanted."""

import functools
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from deltafin.errors import InputError
from deltafin.server.dialects.chat_request import read_chat
from deltafin.text.grammar import MAX_REFERENCE_DEPTH
from deltafin.text.reply import ReplyParser
from deltafin.text.rules import Constraints
from deltafin.text.tokenizer import Tokenizer
from textkit import render_request

PLACE = {
    "type": "object",
    "properties": {"z": {"type": "integer", "minimum": 3, "maximum": 99}, "a": {"enum": ["東", "西"]}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
PARAMETERS = {
    "every_type": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "Any text."},
            "unit": {"enum": ['"C"', "a\\b\n", 7, None]},
            "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
            "short": {"type": "string", "minLength": 2, "maxLength": 3},
            "count": {"type": "integer", "minimum": 1, "maximum": 5},
            "flag": {"type": ["boolean", "null"]},
            'a&"b': {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
            "never": False,
        },
        "required": ["unit", "code", "short", "count"],
        "additionalProperties": False,
    },
    "references": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {
            "at": {"$ref": "#/$defs/place"},
            "to": {"anyOf": [{"$ref": "#/properties/at"}, {"type": "null"}]},
        },
        "required": ["at", "to"],
        "$defs": {"place": PLACE},
    },
    "undeclared_key": {"required": ["x"], "properties": {"y": {"const": 1}}, "additionalProperties": {"const": "k"}},
    "union": {"anyOf": [PLACE, {"properties": {"b": {"const": 1}}, "required": ["b"], "additionalProperties": False}]},
    "nothing": {},
}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


TOOLS = [tool(name, parameters) for name, parameters in PARAMETERS.items()]
walks = given(seed=st.integers(0, 2**32), thinking=st.booleans())


@functools.cache
def constraints(folder=support.MINI):
    tokenizer = Tokenizer.load(folder)
    return Constraints(tokenizer, tokenizer.vocab_size)


def constraint_for(thinking=False, folder=support.MINI, **request):
    return constraints(folder).for_reply(read_chat({"messages": [{"role": "user"}], **request}).rules(), thinking)


def walk(seed, thinking, **request):
    """A random reply that leans to whatever ends something, and so tries every way of stopping early."""
    tokenizer, rng = constraints().tokenizer, np.random.default_rng(seed)
    constraint, parser = constraint_for(thinking, **request), ReplyParser(tokenizer, thinking)
    weights = np.ones(tokenizer.vocab_size)
    weights[[*tokenizer.encode('"', False), *tokenizer.encode("]", False), *tokenizer.encode("}", False)]] = 150
    weights[[tokenizer.open, tokenizer.close, tokenizer.sep]] = 150
    weights[list(tokenizer.stop_ids)] = 10
    weights[tokenizer.encode("{", False)] = 60
    ids = []
    while not ids or ids[-1] not in tokenizer.stop_ids:
        chances = weights * constraint.allowed()
        ids.append(int(rng.choice(len(weights), p=chances / chances.sum())))
        constraint.advance(ids[-1])
    return parser.feed(ids)


def assert_follows_its_schema(call):
    jsonschema.Draft202012Validator(PARAMETERS[call.name]).validate(json.loads(call.arguments))


@walks
def test_a_reply_can_only_end_in_json_that_fits_the_schema(seed, thinking):
    reply = walk(seed, thinking, response_format=json_format(PLACE))
    jsonschema.validate(json.loads(reply.content), PLACE)
    assert "  " not in reply.content and not reply.calls


@walks
def test_json_object_gives_an_object(seed, thinking):
    assert isinstance(json.loads(walk(seed, thinking, response_format={"type": "json_object"}).content), dict)


@walks
def test_a_required_call_is_made_and_fits_its_schema(seed, thinking):
    reply = walk(seed, thinking, tools=TOOLS, tool_choice="required")
    assert reply.calls and reply.content == ""
    for call in reply.calls:
        assert_follows_its_schema(call)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_named_tool_is_called_once(name):
    for seed in range(10):
        (call,) = walk(
            seed, seed % 2 == 0, tools=TOOLS, tool_choice={"type": "function", "function": {"name": name}}
        ).calls
        assert call.name == name
        assert_follows_its_schema(call)


def test_the_number_of_calls_follows_tool_choice_and_parallel_tool_calls():
    def counts(**request):
        return {min(2, len(walk(seed, False, tools=[tool("f", {})], **request).calls)) for seed in range(40)}

    assert counts(tool_choice="none") == {0}
    assert counts(parallel_tool_calls=False) == {0, 1}
    assert counts(tool_choice="required", parallel_tool_calls=False) == {1}
    assert counts(tool_choice="required") == {1, 2}


def test_with_a_format_and_tools_a_reply_is_json_or_calls():
    replies = [walk(seed, True, tools=TOOLS, response_format=json_format(PLACE)) for seed in range(40)]
    assert {bool(reply.content) for reply in replies} == {True, False}
    for reply in replies:
        assert reply.content or reply.calls
        if reply.content:
            jsonschema.validate(json.loads(reply.content), PLACE)


def test_a_strict_tool_fits_its_schema_even_when_the_call_is_optional():
    tools = [tool("every_type", PARAMETERS["every_type"], strict=True)]
    calls = [call for seed in range(20) for call in walk(seed, False, tools=tools).calls]
    assert calls
    for call in calls:
        assert_follows_its_schema(call)


def test_a_request_with_no_demand_has_no_constraint():
    assert constraint_for(tools=TOOLS, response_format={"type": "text"}) is None


def test_the_key_tells_constraints_apart():
    keys = [
        constraint_for(thinking, response_format=json_format({"const": n})).key
        for thinking in (0, 1)
        for n in (1, 2, 1)
    ]
    assert len(set(keys)) == 4 and keys[0] == keys[2]


def call(name, arguments):
    return {
        "id": name,
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
    }


CALLS = [
    call(
        "every_type",
        {"count": 2, "text": 'é 東\n\t"\\\x01\x7f <|sep|>', "unit": '"C"', "code": "AB-1", "short": "\n東"},
    ),
    call("references", {"to": None, "at": {"z": 4, "a": "西"}}),
    call("nothing", {}),
]


@pytest.mark.parametrize("folder", [support.MINI, pytest.param(support.REAL, marks=support.needs_real)])
@pytest.mark.parametrize(
    ("demands", "message"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, {"tool_calls": CALLS}),
        ({"tools": TOOLS, "parallel_tool_calls": False}, {"content": "One moment.", "tool_calls": CALLS[:1]}),
        ({"response_format": json_format(PLACE)}, {"content": '{"z": 12, "a": "東"}'}),
    ],
)
def test_a_good_reply_is_allowed_in_the_ids_that_the_next_prompt_has(folder, demands, message):
    tokenizer, question = constraints(folder).tokenizer, [{"role": "user", "content": "Go."}]
    turn = {"role": "assistant", "reasoning_content": "Not JSON: {{ \n\n 東", **message}
    prompt = render_request(tokenizer, {"messages": question}).ids
    constraint = constraint_for(True, folder, **demands)
    for token_id in render_request(tokenizer, {"messages": [*question, turn]}, False).ids[len(prompt) :]:
        assert constraint.allowed()[token_id], tokenizer.token_bytes(token_id)
        constraint.advance(token_id)


def chain(links):
    definitions = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(links): {"type": "null"}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "string", "enum": [1]}, "Unsatisfiable"),
        ({"type": "dict"}, "dict"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"const": "\ud800"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        (chain(4000), "levels deep"),
        ({"patternProperties": {f"^a{n}$": {} for n in range(5000)}}, "5000 patterns"),
        ({"type": "object", "required": [str(n) for n in range(30000)]}, "30000 properties"),
    ],
)
def test_an_unsupported_schema_is_refused_with_the_reason(schema, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        constraint_for(response_format=json_format(schema))
    assert refusal.value.field == "response_format.json_schema.schema"


def test_the_longest_chain_of_references_allowed_compiles():
    assert walk(0, False, response_format=json_format(chain(MAX_REFERENCE_DEPTH // 3 - 1))).content == "null"


def test_a_keyword_that_cannot_be_enforced_refuses_only_a_strict_tool(capsys):
    parameters = {"properties": {"n": {"const": 3}, "s": {"type": "array", "uniqueItems": True}}, "required": ["n"]}
    assert (
        json.loads(walk(0, False, tools=[tool("f", parameters)], tool_choice="required").calls[0].arguments)["n"] == 3
    )
    assert "tools[0].function.parameters has keywords that cannot be enforced" in capsys.readouterr().err
    with pytest.raises(InputError, match="uniqueItems"):
        constraint_for(tools=[tool("f", parameters, strict=True)])
