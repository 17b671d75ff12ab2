"""Chat requests as clients really send them: no field that changes the answer or its cost is dropped in silence."""

import json

import pytest
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from deltafin.console import warn_once
from deltafin.errors import InputError
from dialectkit import parsed, prompt_text, turn_ids, written
from serving import CHAT, MODEL, NO_THINKING, assert_error, user
from textkit import mini_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, TIME = {"name": "get_weather", "parameters": CITY}, {"name": "get_time"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, TIME)]
LOW = {"reasoning_effort": "low"}


def request(*messages, **fields):
    return parsed(CHAT, {"messages": [*user("Hi"), *messages], **fields}).requests[0]


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(name, call_id="a"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}


def allows(constraint, ids):
    for token_id in ids:
        if not constraint.allowed()[token_id]:
            return False
        constraint.advance(token_id)
    return True


@pytest.fixture
def log(capsys):
    warn_once.cache_clear()
    return lambda: capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ({"thinking": {"type": "enabled", "effort": "low"}, "reasoning_effort": "high"}, LOW),
        ({"reasoning": {"effort": "minimal"}}, LOW),
        ({"chat_template_kwargs": {"thinking_effort": "low"}}, LOW),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, LOW),
        ({"reasoning": {"effort": "none"}}, NO_THINKING),
        ({"reasoning": {"enabled": False}}, NO_THINKING),
        ({"chat_template_kwargs": {"thinking": False}}, NO_THINKING),
        ({"chat_template_kwargs": {"enable_thinking": False}}, NO_THINKING),
        ({"enable_thinking": False, "reasoning_effort": "high"}, NO_THINKING),
        ({"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"thinking": False}}, {}),
    ],
)
def test_other_servers_fields_for_thinking_are_obeyed(asked, meant, log):
    assert request(**asked).prompt_ids == request(**meant).prompt_ids
    assert log() == ""


@pytest.mark.parametrize(
    "asked", [{"reasoning": {"max_tokens": 7}}, {"thinking": {"budget_tokens": 7}}, {"thinking_token_budget": 7}]
)
def test_a_budget_for_thinking_is_obeyed(asked):
    assert request(**asked).thinking_budget.tokens == 7 and request().thinking_budget is None


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"keep_alive": 5, "cache_prompt": True}, '"cache_prompt", "keep_alive"'),
        ({"chat_template_kwargs": {"style": "terse"}}, "chat_template_kwargs.style"),
        ({"response_format": {"type": "text", "description": "Rhyme."}}, "response_format.description"),
    ],
)
def test_a_field_that_has_no_effect_is_named_in_the_log_once(fields, named, log):
    assert request(**fields) == request(**fields) == request(user="me", metadata={"a": "b"}, store=False)
    assert log().count(named) == 1


@pytest.mark.parametrize(
    "asked", [{"partial": True}, {"prefix": True}, {"continue_final_message": True, "add_generation_prompt": False}]
)
def test_a_last_message_is_continued_where_it_ends(asked, log):
    def continued(**message):
        turn, fields = (assistant(**message, **asked), {}) if len(asked) == 1 else (assistant(**message), asked)
        return parsed(CHAT, {"messages": [*user("Hi"), turn], **fields})

    whole = request(assistant("Well, hello.", reasoning_content="Greet them."), *user("Go on.")).prompt_ids
    in_answer, in_reasoning = continued(content="Well,", reasoning_content="Greet them."), continued(reasoning="Greet")
    for reply, ending in ((in_answer, "response<|sep|>Well,"), (in_reasoning, "think<|sep|>Greet")):
        ids = reply.requests[0].prompt_ids
        assert ids == whole[: len(ids)] and mini_tokenizer().decode(ids).endswith(ending)
    assert (in_answer.thinking, in_reasoning.thinking, log()) == (False, True, "")


def test_a_continued_answer_keeps_to_its_format(demo):
    schema = {"properties": {"n": {"enum": [7, 8]}}, "required": ["n"], "additionalProperties": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "n": 2}
    reply = demo.ask(CHAT, messages=[*user("Hello!"), assistant('{"n":', partial=True)], **fields)
    assert [json.loads('{"n":' + choice["message"]["content"])["n"] in (7, 8) for choice in reply["choices"]] == [1, 1]
    refusal = demo.post(CHAT, {"messages": [*user("Hello!"), assistant("Sure", partial=True)], **fields})
    assert_error(refusal, 400, "continued", param="messages")


@pytest.mark.parametrize("turn", [assistant(tool_calls=[call("get_time")]), *user("Hi")])
def test_only_an_assistants_message_without_calls_is_continued(turn):
    with pytest.raises(InputError, match=r"`messages\[1\]`.*cannot be continued"):
        request(turn, continue_final_message=True)


def test_legacy_functions_are_called_and_answered(demo):
    def chat(messages, **fields):
        return demo.client.chat.completions.create(model=MODEL, messages=messages, functions=[WEATHER], **fields)

    messages = user("What is the weather in Paris?")
    first = chat(messages).choices[0]
    assert (first.finish_reason, first.message.tool_calls) == ("function_call", None)
    assert json.loads(first.message.function_call.arguments) == {"city": "Paris"}
    second = chat([*messages, first.message, {"role": "function", "name": "get_weather", "content": "18°C, sunny"}])
    assert "18°C, sunny" in second.choices[0].message.content


def test_a_legacy_choice_is_a_choice_of_tools():
    legacy = request(functions=[WEATHER, TIME], function_call={"name": "get_time"})
    assert legacy.prompt_ids == request(tools=TOOLS).prompt_ids
    assert allows(legacy.constraint.fresh(), turn_ids({"tool_calls": [call("get_time")]}))
    assert not allows(legacy.constraint, turn_ids({"content": "No."}))


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_can_be_called_though_all_are_declared(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    asked = request(tools=TOOLS, tool_choice=choice)
    assert asked.prompt_ids == request(tools=TOOLS, tool_choice=mode).prompt_ids
    weather = {"function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    turns = ({"tool_calls": [call("get_time")]}, {"tool_calls": [weather]}, {"content": "No."})
    assert [allows(asked.constraint.fresh(), turn_ids(turn)) for turn in turns] == [True, False, mode == "auto"]


@pytest.mark.parametrize("part", [{"type": "reasoning", "text": "Hm."}, {"type": "thinking", "thinking": "Hm."}])
def test_a_part_of_reasoning_is_reasoning(part):
    assert request(assistant([part, {"type": "text", "text": "Hey"}])) == request(assistant("Hey", reasoning="Hm."))


def test_calls_with_one_id_are_paired_with_their_results_in_order():
    results = [{"role": "tool", "tool_call_id": name, "content": str(n)} for n, name in enumerate("baa")]
    turn = assistant(tool_calls=[call("first"), call("second"), call("third", "b")])
    text = prompt_text(CHAT, {"messages": [*user("Hi"), turn, *results]})
    for index, (name, result) in enumerate([("first", 1), ("second", 2), ("third", 0)], 1):
        assert f'role="tool" tool="{name}" index="{index}"<|sep|>{result}<' in text


def test_one_turn_sent_as_several_messages_is_one_turn():
    calls = [call("get_time"), call("get_time", "b")]
    pieces = [assistant(reasoning="Hm."), assistant("Wait."), *(assistant(tool_calls=[each]) for each in calls)]
    assert request(*pieces) == request(assistant("Wait.", reasoning="Hm.", tool_calls=calls))


def test_a_multipart_post_to_a_route_that_we_lack_gets_404(mini):
    response = mini.post("/v1/audio/transcriptions", b"--x--", **{"content-type": "multipart/form-data; boundary=x"})
    assert_error(response, 404, "/v1/audio/transcriptions")


def replies(fields):
    """One with everything in it: whole, and as a stream's chunks."""
    ids = turn_ids({"reasoning_content": "Let me see.", "content": "Wait.", "tool_calls": [call("get_time")]})
    body = {"messages": user("Hi"), "stream_options": {"include_usage": True}, **fields}
    events = written(CHAT, body | {"stream": True}, ids).strip().split("\n\n")[:-1]
    return json.loads(written(CHAT, body, ids)), [json.loads(event.removeprefix("data: ")) for event in events]


@pytest.mark.parametrize("fields", [{"tools": TOOLS}, {"functions": [TIME]}, {"logprobs": True}], ids=min)
def test_a_reply_has_the_sdks_types_and_counts_its_reasoning(fields):
    whole, chunks = replies(fields)
    usage = ChatCompletion.model_validate(whole, strict=True).usage
    assert [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks][-1].usage == usage
    assert usage.completion_tokens_details.reasoning_tokens == len(
        mini_tokenizer().encode("Let me see.", special=False)
    )


def test_scores_and_errors_have_the_sdks_types(mini):
    reply = mini.ask(CHAT, messages=user("Hi"), max_tokens=2, logprobs=True, top_logprobs=2)
    scores = ChatCompletion.model_validate(reply, strict=True).choices[0].logprobs.content
    assert [len(score.top_logprobs) for score in scores] == [2, 2]
    assert ErrorObject.model_validate(mini.post(CHAT, {}).json()["error"], strict=True).param == "messages"
