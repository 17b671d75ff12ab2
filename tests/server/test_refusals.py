"""Bad input gets OpenAI's error shape and the name of the field; strangers get no further than the guards."""

import json
import socket
import urllib.error
import urllib.request

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.protocol import relay
from deltafin.protocol.body import MAX_DEPTH
from deltafin.protocol.dialect import MAX_SCHEMA_BYTES
from deltafin.server.guards import MAX_BODY_BYTES
from dialectkit import ODD_VALUES, places, replaced
from serving import CHAT, COMPLETIONS, NO_THINKING, assert_error, user
from support import slow

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {"a": {}}}}}
GOOD = {CHAT: {"messages": user("Hi"), "max_tokens": 1, **NO_THINKING}, COMPLETIONS: {"prompt": "Hi", "max_tokens": 1}}
BAD_ANYWHERE = [
    ("model", 5),
    ("max_tokens", -2),
    ("max_tokens", True),
    ("max_tokens", 1.5),
    ("max_tokens", "9"),
    ("max_completion_tokens", -2),
    ("top_k", 0.5),
    ("min_p", 2),
    ("n", 0),
    ("n", 129),
    ("n", True),
    ("temperature", -0.1),
    ("temperature", True),
    ("temperature", float("nan")),
    ("temperature", 10**400),
    ("top_p", 1.5),
    ("top_p", float("inf")),
    ("seed", "x"),
    ("presence_penalty", 3),
    ("frequency_penalty", []),
    ("logit_bias", {"832": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"a": 1}),
    ("logit_bias", {"1": 101}),
    ("logit_bias", [1]),
    ("stop", 5),
    ("stop", [None]),
    ("stream", "yes"),
    ("stream_options", True),
]
BAD_CHAT = [
    ("messages", None),
    ("messages", []),
    ("messages", "Hi"),
    ("messages", ["Hi"]),
    ("logprobs", 1),
    ("top_logprobs", 21),
    ("top_logprobs", 2),
    ("reasoning_effort", "extreme"),
    ("thinking", True),
    ("tools", {}),
    ("tool_choice", "required"),
    ("tool_choice", "any"),
    ("tool_choice", {"type": "function", "function": {"name": "undeclared"}}),
    ("parallel_tool_calls", 0),
    ("response_format", "json"),
]
BAD_COMPLETION = [
    *[("prompt", prompt) for prompt in (None, "", [], [[]], 5, [832], [-1], [True], [1.5], [1, "a"], ["a", 1])],
    ("logprobs", True),
    ("logprobs", -1),
    ("echo", 1),
    ("best_of", 2),
    ("suffix", "end"),
]


@pytest.mark.parametrize(("path", "cases"), [(CHAT, BAD_CHAT), (COMPLETIONS, BAD_COMPLETION)])
def test_a_bad_field_gets_400_and_is_named(mini, path, cases):
    for field, value in BAD_ANYWHERE + cases:
        assert_error(mini.post(path, GOOD[path] | {"stream": True, field: value}), 400, field, param=field)


def test_unknown_and_null_fields_are_ignored(mini):
    nulls = dict.fromkeys(field for field, _ in BAD_ANYWHERE + BAD_CHAT if field not in GOOD[CHAT])
    assert (
        mini.ask(CHAT, **GOOD[CHAT], **nulls, store=True, keep_alive="x")["choices"]
        == mini.ask(CHAT, **GOOD[CHAT])["choices"]
    )


def test_a_lone_surrogate_is_a_replacement_character(mini):
    assert mini.ask(COMPLETIONS, prompt="a\ud800", echo=True, max_tokens=0)["choices"][0]["text"] == "a\ufffd"


def test_no_url_in_a_request_is_fetched(mini):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        image = user([{"type": "image_url", "image_url": {"url": url}}])
        assert_error(mini.post(CHAT, {"messages": image}), 400, "image", param="messages[0].content[0]")
        response_format = {"type": "json_schema", "json_schema": {"schema": {"$ref": url}}}
        response = mini.post(CHAT, GOOD[CHAT] | {"response_format": response_format})
        assert_error(response, 400, "$ref", param="response_format.json_schema.schema")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_prompt_beyond_the_context_gets_both_sizes(mini):
    context = mini.health()["max_context"]
    response = mini.post(COMPLETIONS, {"prompt": [1] * (context + 5)})
    assert_error(response, 400, param="prompt")
    message = response.json()["error"]["message"].replace(",", "")
    assert str(context) in message and str(context + 5) in message


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\x00\x01",
        b"[" * 10**5,
        b'{"a":[' + b"[]," * 10**6 + b"1]}",
        b'{"n":' + b"1" * 10**4 + b"}",
    ],
    ids=len,
)
def test_a_body_that_is_no_json_object_of_a_sane_shape_gets_400(mini, body):
    assert_error(mini.post(CHAT, body), 400, "The body")


def test_depth_and_schema_size_have_stated_limits(mini):
    def nested(depth):
        return GOOD[COMPLETIONS] | {"metadata": json.loads("[" * depth + "]" * depth)}

    assert mini.post(COMPLETIONS, nested(MAX_DEPTH)).ok
    assert_error(mini.post(COMPLETIONS, nested(MAX_DEPTH + 1)), 400, MAX_DEPTH, param="metadata")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"title": "x" * MAX_SCHEMA_BYTES}}}]
    response = mini.post(CHAT, GOOD[CHAT] | {"tools": tools})
    assert_error(response, 400, MAX_SCHEMA_BYTES, param="tools[0].function.parameters")


def test_a_body_over_the_limit_is_refused_however_it_is_sent(mini):
    part = b" " * 2**24  # more than the sockets hold, so the client is still writing when it is refused
    assert_error(mini.post(CHAT, iter([part] * (MAX_BODY_BYTES // len(part) + 1))), 413, "192 MiB")
    headers = {"content-type": "application/json", "content-length": str(MAX_BODY_BYTES + 1)}
    with pytest.raises(urllib.error.HTTPError, match="413"):  # urllib asks for the connection to be closed
        urllib.request.urlopen(urllib.request.Request(mini.url + CHAT, part, headers))
    for path in (CHAT, relay.ANSWER):  # only the owner's socket may relay more
        with socket.create_connection(("127.0.0.1", mini.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            connection.sendall(f"{head}Content-Length: {10**12}\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 413"


RICH = {
    "messages": [
        {"role": "system", "tools": [TOOL]},
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "d"},
    ],
    "tools": [
        {"type": "function", "function": {"name": "g", "parameters": {"properties": {"a": {}}, "required": ["a"]}}}
    ],
    "tool_choice": {"type": "function", "function": {"name": "g"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "stop": ["x"],
    "logit_bias": {"1": 1},
    **NO_THINKING,
}


IN_A_SCHEMA = [place for place in places(RICH) if {"parameters", "schema"} & {*place[:-1]}]


@pytest.mark.parametrize("in_a_schema, examples", [(True, 5), (False, 80), slow(True, 15), slow(False, 200)])
def test_no_value_in_any_place_gives_a_500(mini, in_a_schema, examples):
    """Each new schema is compiled by a new process, so those get fewer examples."""

    @settings(max_examples=examples)
    @given(st.sampled_from([place for place in places(RICH) if (place in IN_A_SCHEMA) == in_a_schema]), ODD_VALUES)
    def check(place, value):
        assert_is_refused_by_name(mini, replaced(RICH, place, value))

    check()


def assert_is_refused_by_name(mini, body):
    response = mini.post(CHAT, body | {"stream": "checked last, so that nothing runs"})
    assert response.status_code == 400 and response.json()["error"]["param"], response.text


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "[::1]:8000", "host.docker.internal:8000"])
def test_loopback_and_docker_hosts_are_allowed(mini, host):
    assert requests.get(f"{mini.url}/v1/models", headers={"host": host}).ok


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "127.0.0.1@other.example", "[::1", ""])
def test_a_foreign_host_is_refused_with_the_flag_that_allows_it(mini, host):
    assert_error(requests.get(f"{mini.url}/health", headers={"host": host}), 403, "--allow-host")


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://localhost.other.example"])
def test_a_foreign_origin_is_refused_with_the_flag_that_allows_it(mini, origin):
    response = mini.post(CHAT, GOOD[CHAT], origin=origin)
    assert_error(response, 403, f"--allow-origin {origin}")
    assert "access-control-allow-origin" not in response.headers


def test_a_page_on_loopback_may_call_from_a_browser(mini):
    origin = "http://localhost:3000"
    asks = {
        "origin": origin,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for response in (requests.options(mini.url + CHAT, headers=asks), mini.post(CHAT, GOOD[CHAT], origin=origin)):
        assert response.ok and response.headers["access-control-allow-origin"] == origin


def test_only_json_is_accepted(mini):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json", None):
        assert_error(mini.post(CHAT, GOOD[CHAT], **{"content-type": kind}), 415, "application/json")
    assert mini.post(CHAT, GOOD[CHAT], **{"content-type": "Application/JSON; charset=utf-8"}).ok


def test_prompts_are_never_logged(mini):
    mini.ask(CHAT, **GOOD[CHAT] | {"messages": user("a private matter")})
    mini.post(CHAT, {"messages": "a private matter"})
    assert "tokens in" in mini.log and "private" not in mini.log
