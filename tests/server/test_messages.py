"""Anthropic's Messages API, through Anthropic's SDK."""

import json

import anthropic
import httpx2
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.errors import InputError
from deltafin.protocol.body import Fields
from deltafin.protocol.errors import ApiError
from deltafin.protocol.messages import DIALECT
from deltafin.protocol.parsing import RequestParser
from dialectkit import ODD_VALUES, mini_parser, parsed, places, prompt_text, replaced, turn_ids, written
from serving import MESSAGES, MODEL, together, user
from support import slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "input_schema": CITY}]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def client(demo):
    with anthropic.Anthropic(base_url=demo.url, api_key="none", max_retries=0) as client:
        yield client


def create(client, messages, **fields):
    return client.messages.create(**{"model": MODEL, "max_tokens": 300, "messages": messages, **fields})


def streamed(client, messages, **fields):
    with client.messages.stream(**{"model": MODEL, "max_tokens": 300, "messages": messages, **fields}) as stream:
        return stream.get_final_message()


def kinds(reply):
    return [block.type for block in reply.content]


def tokens_in(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def events(stream):
    """A stream's events, each of which must be named for its type."""
    pairs = [event.split("\n") for event in stream.strip().split("\n\n") if not event.startswith(":")]
    documents = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {document['type']}" for document in documents]
    return documents


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_reply_has_thinking_text_and_usage(client, ask):
    reply = ask(client, user("What is the capital of France?"), system="Be brief.")
    assert kinds(reply) == ["thinking", "text"] and reply.content[0].thinking and reply.content[0].signature
    assert (reply.content[1].text, reply.stop_reason) == ("The capital of France is Paris.", "end_turn")
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
    count = client.messages.count_tokens(
        model=MODEL, messages=user("What is the capital of France?"), system="Be brief."
    )
    assert count.input_tokens == tokens_in(reply)


@pytest.mark.parametrize(
    ("ask", "display"), [slow(create, "summarized"), slow(streamed, "summarized"), (streamed, "omitted")]
)
def test_a_round_trip_with_two_calls_reuses_the_turn_that_made_them(client, ask, display):
    messages = user("What is the weather in Tokyo and Paris?")
    fields = {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    first = ask(client, messages, **fields)
    thinking, *calls = first.content
    assert bool(thinking.thinking) == (display != "omitted")
    assert first.stop_reason == "tool_use" and [call.input for call in calls] == [{"city": "Tokyo"}, {"city": "Paris"}]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ["18°C, sunny", "7°C, cloudy"], strict=True)
    ]
    second = ask(client, [*messages, {"role": "assistant", "content": first.content}, *user(results[::-1])], **fields)
    assert second.content[-1].text.index("18°C, sunny") < second.content[-1].text.index("7°C, cloudy")
    assert second.usage.cache_read_input_tokens >= tokens_in(first) + first.usage.output_tokens - 1


def test_a_choice_of_tools_is_enforced(client):
    def calls(case):
        return kinds(create(client, user(case[0]), tools=TOOLS, tool_choice=case[1])).count("tool_use")

    choices = [{"type": "none"}, {"type": "auto", "disable_parallel_tool_use": True}]
    choices.append({"type": "tool", "name": "get_weather"})
    cases = [("What is the weather in Paris and Tokyo?", choice) for choice in choices]
    *counts, forced = together(calls, [*cases, ("Hello!", {"type": "auto"}), ("Hello!", {"type": "any"})])
    assert counts == [0, 1, 1, 0] and forced >= 1


def test_json_output_fits_its_schema(client):
    schema = {"type": "object", "properties": {"n": {"enum": [7, 8]}}, "required": ["n"], "additionalProperties": False}
    reply = create(client, user("Hello!"), output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(reply.content[-1].text) in ({"n": 7}, {"n": 8})


def test_thinking_can_be_cut_short_or_turned_off(client):
    question = user("What is the capital of France?")
    short = create(client, question, thinking={"type": "enabled", "budget_tokens": 2})
    assert kinds(short) == ["thinking", "text"] and short.usage.output_tokens_details.thinking_tokens == 2
    assert kinds(create(client, question, thinking={"type": "disabled"})) == ["text"]


def test_a_reply_says_why_it_stopped(client):
    question = user("What is the capital of France?")
    stopped = streamed(client, question, stop_sequences=["never", " Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " Paris")
    assert stopped.content[-1].text == "The capital of France is"
    assert create(client, question, max_tokens=2).stop_reason == "max_tokens"
    full = written(MESSAGES, {"messages": question, "max_tokens": 99}, [5, 6], "length")
    assert json.loads(full)["stop_reason"] == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(client):
    messages = [*user("What is the capital of France?"), {"role": "assistant", "content": "The capital of France"}]
    assert create(client, messages, thinking={"type": "disabled"}).content[0].text == " is Paris."


def test_a_hosted_tool_is_left_out_with_a_line_in_the_log(client, demo):
    def count(*tools):
        return client.messages.count_tokens(model=MODEL, messages=user("Hi"), tools=[*TOOLS, *tools]).input_tokens

    assert count({"type": "web_search_20250305", "name": "web_search"}) == count()
    assert "'web_search_20250305' is left out" in demo.log


def test_claude_codes_attribution_stays_out_of_the_prompt():
    def prompt(system):
        return parsed(MESSAGES, {"messages": user("Hi"), "system": system}).requests[0].prompt_ids

    header = "x-anthropic-billing-header: cc_version=2.1.0; cc_entrypoint=cli; cch=1a2b3;"
    blocks = [{"type": "text", "text": header}, {"type": "text", "text": "Be brief.", "cache_control": {}}]
    assert prompt(blocks) == prompt(f"{header}\nBe brief.") == prompt("Be brief.") != prompt(None) == prompt(header)


def test_every_kind_of_text_block_reaches_the_prompt():
    content = [
        {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "No file"}]},
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain"}},
        {"type": "search_result", "title": "Hit", "source": "here", "content": [{"type": "text", "text": "Found"}]},
    ]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
    text = prompt_text(MESSAGES, {"messages": [*user("Hi"), call, *user(content)]})
    assert 'tool="read" index="1"<|sep|>Error: No file<' in text
    assert '"user"<|sep|><document name="Notes">\nPlain\n</document>\n\nHit\nhere\nFound<' in text


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "kind", "words"),
    [
        ("", {"messages": []}, {}, 400, "invalid_request_error", "`messages`"),
        ("/count_tokens", {"messages": user([{"type": "image"}])}, {}, 400, "invalid_request_error", "content[0]"),
        ("/batches", {}, {}, 404, "not_found_error", "/v1/messages/batches"),
        ("", {}, {"host": "other.example"}, 403, "permission_error", "--allow-host"),
        ("", {}, {"content-type": "text/plain"}, 415, "invalid_request_error", "application/json"),
    ],
)
def test_an_error_has_anthropics_shape(demo, path, body, headers, status, kind, words):
    response = demo.post(MESSAGES + path, body, **headers)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (status, kind) and words in error.message


def test_a_prompt_beyond_the_context_gets_the_words_that_clients_look_for():
    parser = RequestParser(mini_parser().config, mini_parser().tokenizer)
    parser.check = lambda request: request.check(parser.config, 10)
    with pytest.raises(InputError) as refusal:
        DIALECT.read(parser, Fields({"messages": user("Hi")}))
    assert DIALECT.error(ApiError.of_input(refusal.value))["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize("step", [5, slow(1)])
def test_at_every_cut_the_stream_is_valid_and_adds_up_to_the_whole_reply(step):
    calls = [{"function": {"name": "f", "arguments": text}} for text in ('{"a": "東", "b": [1]}', "[]", '{"a": 1e999}')]
    ids = turn_ids({"reasoning_content": "Zwei 🌧️", "content": "少々\u2028", "tool_calls": calls})
    request = {"messages": user("Go."), "max_tokens": 999}
    for cut in range(len(ids) % step, len(ids) + 1, step):
        recording = (ids[:cut], "stop" if cut == len(ids) else "length")
        whole = Message.model_validate_json(written(MESSAGES, request, *recording))
        stream = list(map(EVENT.validate_python, events(written(MESSAGES, request | {"stream": True}, *recording))))
        assert [event.type for event in (stream[0], *stream[-2:])] == ["message_start", "message_delta", "message_stop"]
        assert stream[-2].delta.stop_reason == whole.stop_reason
        indexes = [event.index for event in stream[1:-2]]
        assert indexes == sorted(indexes) and set(indexes) == set(range(len(whole.content)))
        for index, block in enumerate(whole.content):
            start, *middle, stop = (event for event in stream[1:-2] if event.index == index)
            assert (start.content_block.type, stop.type) == (block.type, "content_block_stop")
            key = "partial_json" if block.type == "tool_use" else block.type
            joined = "".join(getattr(event.delta, key, "") for event in middle)
            assert json.loads(joined) == block.input if block.type == "tool_use" else joined == getattr(block, key)
    assert (whole.content[0].thinking, whole.content[1].text) == ("Zwei 🌧️", "少々\u2028")
    inputs = [block.input for block in whole.content[2:]]
    assert inputs == [{"a": "東", "b": [1]}, {"INVALID_JSON": "[]"}, {"INVALID_JSON": '{"a": 1e999}'}]


def test_keep_alives_at_any_point_change_nothing_in_the_reply_that_the_sdk_joins():
    calls = [{"function": {"name": "f", "arguments": '{"a": [1]}'}}] * 2
    ids, body = turn_ids({"reasoning": "Hm.", "content": "Wait.", "tool_calls": calls}), {"messages": user("Go.")}
    stream = written(MESSAGES, body | {"stream": True}, ids, slowly=True)
    recorded = httpx2.MockTransport(lambda request: httpx2.Response(200, text=stream))
    with anthropic.Anthropic(
        base_url="http://127.0.0.1", api_key="none", http_client=httpx2.Client(transport=recorded)
    ) as client:
        thinking, text, *made = streamed(client, **body).content
    assert (thinking.thinking, text.text, [call.input for call in made]) == ("Hm.", "Wait.", [{"a": [1]}] * 2)


RICH = {
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        *user([{"type": "document", "source": {"type": "text", "data": "b"}}]),
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "deltafin-1:Yw=="},
                {"type": "tool_use", "id": "d", "name": "get_weather", "input": {"city": "e"}},
            ],
        },
        *user([{"type": "tool_result", "tool_use_id": "d", "is_error": True, "content": [{"text": "f"}]}]),
    ],
    "tools": [{"type": "custom", "name": "get_weather", "description": "g", "input_schema": {}, "strict": False}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    "thinking": {"type": "enabled", "budget_tokens": 5, "display": "omitted"},
    "output_config": {"effort": "low"},
    "stop_sequences": ["h"],
    "max_tokens": 1,
}


@settings(max_examples=300)
@given(place=st.sampled_from(places(RICH)), value=ODD_VALUES)
def test_any_value_in_any_place_is_read_or_refused_by_name(place, value):
    try:
        assert parsed(MESSAGES, replaced(RICH, place, value)).requests
    except InputError as error:
        assert error.field.startswith(tuple(RICH))
