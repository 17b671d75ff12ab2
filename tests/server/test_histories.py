"""Nothing that a client gives is dropped or misread in silence, and no history is refused for good."""

import json
import math
import re

import pytest

from deltafin.console import warn_once
from deltafin.engine.request import Request, Sampling
from deltafin.errors import InputError
from deltafin.protocol.body import Fields
from deltafin.protocol.chat import read_chat
from deltafin.protocol.messages import read_conversation
from deltafin.text.conversation import Image
from dialectkit import parsed, prompt_text, turn_ids, written
from engines import open_engine
from responseskit import RESPONSES, events_in
from serving import CHAT, COMPLETIONS, MESSAGES, assert_error, user

HI = {CHAT: {"messages": user("Hi")}, MESSAGES: {"messages": user("Hi")}, RESPONSES: {"input": user("Hi")}}
ALL = HI | {COMPLETIONS: {"prompt": "Hi"}}
HEADER = "x-anthropic-billing-header: cc_version=2.1.0.a1; cc_entrypoint=cli; cch=1a2b3;"
each_chat_api = pytest.mark.parametrize("path", HI)


@pytest.fixture
def log(capsys):
    warn_once.cache_clear()
    return lambda: capsys.readouterr().err


def text_of(path, *messages, **fields):
    return prompt_text(path, {"input" if path == RESPONSES else "messages": list(messages), **fields})


def request(path, **fields):
    return parsed(path, ALL[path] | fields).requests[0]


def text(words):
    return {"type": "text", "text": words}


def calls(path, **names):
    """A turn that calls a tool under each id."""
    if path == RESPONSES:
        return [{"type": "function_call", "call_id": i, "name": n, "arguments": {"n": i}} for i, n in names.items()]
    if path == CHAT:
        made = [{"id": i, "function": {"name": n, "arguments": {"n": i}}} for i, n in names.items()]
        return [{"role": "assistant", "tool_calls": made}]
    blocks = [{"type": "tool_use", "id": i, "name": n, "input": {"n": i}} for i, n in names.items()]
    return [{"role": "assistant", "content": blocks}]


def results(path, ids):
    if path == RESPONSES:
        return [{"type": "function_call_output", "call_id": i, "output": i} for i in ids]
    if path == CHAT:
        return [{"role": "tool", "tool_call_id": i, "content": i} for i in ids]
    return user([{"type": "tool_result", "tool_use_id": i, "content": i} for i in ids])


@each_chat_api
@pytest.mark.parametrize(
    ("turns", "credited"),
    [
        ([{"a": "clock", "b": "disk"}, "a", {"c": "mail"}, "b"], "clock 1 a, disk 2 b"),
        ([{"a": "clock", "b": "disk"}, "a", {"c": "mail"}, "cb"], "clock 1 a, disk 2 b, mail 1 c"),
        ([{"a": "disk", "b": "disk"}, "b"], "disk 2 b"),
        ([{"a": "disk", "b": "disk"}, "b", None, "a"], "disk 2 b, disk 1 a"),
        ([{"a": "clock", "b": "disk", "c": "mail"}, "cx"], "mail 1 c, clock 2 x"),
        ([{"a": "clock"}, "a", {"a": "disk"}, "a"], "clock 1 a, disk 1 a"),
        ([{"a": "clock", "b": "disk"}, "xy"], "clock 1 x, disk 2 y"),
        ([{"a": "clock"}, "xa", None], "unknown 1 x, clock 2 a"),
        (
            [{"a": "disk"}, None, {"b": "disk"}, "ab"],
            'disk 1 [This answers an earlier call, whose arguments were {"n": "a"}]\na, disk 1 b',
        ),
    ],
)
def test_a_result_is_credited_to_the_call_whose_id_it_has(path, turns, credited):
    messages = user("Hi")
    for turn in turns:
        messages += calls(path, **turn) if isinstance(turn, dict) else results(path, turn) if turn else user("Go on.")
    found = re.findall(r'role="tool" tool="(\w+)" index="(\d)"<\|sep\|>([^<]*)', text_of(path, *messages))
    assert ", ".join(map(" ".join, found)) == credited


def test_each_text_block_of_the_messages_api_starts_a_line():
    def prompt(content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        turns = [*user(content), {"role": "assistant", "content": content}, {"role": "system", "content": content}]
        body = {"system": content, "messages": [*turns, *calls(MESSAGES, a="f"), *user([result])]}
        return parsed(MESSAGES, body).requests[0].prompt_ids

    lines = prompt("Add 12\n34 apples")
    assert (
        prompt([text("Add 12"), text(""), text("34 apples")]) == lines == prompt([text("Add 12\n"), text("34 apples")])
    )
    cited = {"role": "assistant", "content": [text("It is "), text("blue") | {"citations": [{}]}, text(".")]}
    assert "It is blue." in text_of(MESSAGES, *user("Hi"), cited, *user("So?"))


@each_chat_api
@pytest.mark.parametrize(
    ("part", "what"),
    [
        ({"type": "input_file", "file_id": "a"}, "a file"),
        ({"type": "document", "source": {"type": "url", "url": "a.pdf"}}, "a file"),
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "an image"),
        ({"type": "input_audio", "input_audio": {}}, "a part of the type 'input_audio'"),
    ],
)
def test_an_unreadable_part_is_refused_until_a_message_follows_it(path, part, what, log):
    with pytest.raises(InputError, match=rf"\[0\].content\[0\]` is {what}"):
        text_of(path, *user([part]))
    assert f"[Here stood {what}, which this model cannot read.]" in text_of(path, *user([part]), *user("Go on."))
    assert f"{what} in an earlier message is replaced by a note" in log()


def test_a_file_beside_a_tools_result_does_not_stop_the_agent():
    (message,) = results(MESSAGES, "a")
    message["content"].append({"type": "document", "source": {"type": "base64", "data": "e1xydGYx"}})  # an RTF
    assert "[The tool returned a file" in text_of(MESSAGES, *calls(MESSAGES, a="read"), message)


def test_codexs_own_items_are_read_or_left_out(log):
    parts = [{"type": "input_text", "text": "Task: "}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    found = {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "rain"}]}
    items = [
        {"type": "compaction", "encrypted_content": "gAAAAAb"},
        {"type": "tool_search_call", "call_id": "a", "execution": "client", "arguments": {"query": "rain"}},
        {"type": "tool_search_output", "call_id": "a", "tools": [found]},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts},
        {"type": "agent_message", "author": "/root", "content": [parts[1] | {"encrypted_content": "gAAAAAb"}]},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
        {"type": "of_next_year"},
    ]
    prompt, warnings = text_of(RESPONSES, *items), log()
    assert 'role="user" name="/root"<|sep|>Task: Count.<' in prompt and "gAAAAA" not in prompt
    assert "[Here stood a summary of earlier turns" in prompt and "thinking_effort=low" in prompt
    assert "'tool_search_call' is left out" in warnings and "'of_next_year' is left out" in warnings
    reply = turn_ids({"tool_calls": [{"function": {"name": "rain"}}]})
    assert json.loads(written(RESPONSES, {"input": items}, reply))["output"][-1]["namespace"] == "sky"


@pytest.mark.parametrize("item", [{"type": "mesage", "role": "user", "content": "Hi"}, {"type": "compaction_trigger"}])
def test_a_question_of_an_unknown_type_is_refused_by_that_type(item):
    with pytest.raises(InputError, match=item["type"]):
        text_of(RESPONSES, *user("Hi"), item)
    assert text_of(RESPONSES, item, *user("Hi")) == text_of(RESPONSES, *user("Hi"))


def test_anthropics_system_messages_are_obeyed():
    def system(*blocks, **fields):
        return {"role": "system", "content": list(blocks), **fields}

    def callable_tools(*changes):
        body = {"tools": [{"name": "f"}], "tool_choice": {"type": "any"}, "messages": [*user("Hi"), *changes]}
        return [tool.name for tool in read_conversation(Fields(body)).rules().tools]

    low = {"role": "system", "output_config": {"effort": "low"}}
    high = {"output_config": {"effort": "high"}}
    assert text_of(MESSAGES, low, *user("Hi"), **high) == text_of(CHAT, *user("Hi"), reasoning_effort="low")
    added = system({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "g"}}})
    removed, back = (
        system({"type": kind, "tool": {"type": "tool_reference", "name": "f"}})
        for kind in ("tool_removal", "tool_addition")
    )
    assert callable_tools(added) == callable_tools(added, removed, back) == ["f", "g"]
    assert callable_tools(added, removed) == ["g"] and "New Tools" in text_of(MESSAGES, *user("Hi"), added)
    g_removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "g"}}
    h_added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "h"}}}
    assert callable_tools(system(*added["content"], g_removed, h_added)) == ["f", "h"]
    brief = system(text("Rhyme."), clear_at="next_user_message")
    assert "Rhyme." in text_of(MESSAGES, *user("Hi"), brief) and "Rhyme." not in text_of(MESSAGES, brief, *user("Hi"))


def test_an_assistants_foreign_blocks_do_not_end_the_session(log):
    blocks = [
        {"type": "compaction", "content": "So far."},
        {"type": "thinking", "thinking": "", "signature": "deltafin-1:%"},
        {"type": "of_next_year"},
    ]
    turn = {"role": "assistant", "content": blocks}
    assert text_of(MESSAGES, turn, *user("Hi")) == text_of(MESSAGES, turn | {"content": "So far."}, *user("Hi"))
    assert log().count("is left out") == 2


@each_chat_api
@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_a_key_in_place_of_the_content_is_refused_by_name(path, role):
    with pytest.raises(InputError, match="has `contents` and no `content`") as refusal:
        text_of(path, {"role": role, "contents": "Hi"}, *user("Hi"))
    assert refusal.value.field.endswith("[0].contents")


def test_all_that_a_chat_message_holds_is_read():
    (message,) = read_chat({"messages": [{"role": "user", "images": ["YQ==", "data:image/png;base64,Yg=="]}]}).messages
    assert message.parts == [Image(b"a", "messages[0].images[0]"), Image(b"b", "messages[0].images[1]")]
    custom = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": "a diff"}}
    turn = {"role": "assistant", "content": None, "thinking": "Hm.", "refusal": "No.", "tool_calls": [custom]}
    more = {"role": "system", "content": "Use it.", "tools": [{"name": "f"}]}
    prompt = text_of(CHAT, turn, more)
    assert all(words in prompt for words in ("think<|sep|>Hm.", "response<|sep|>No.", "a diff", "Use it.", '"f"'))


@each_chat_api
@pytest.mark.parametrize("joint", ["", "\n", "\n\n", None])
def test_the_attribution_line_is_dropped_however_a_gateway_joins_it(path, joint):
    def prompt(content):
        return text_of(path, {"role": "system", "content": content}, *user("Hi"))

    given = [text(HEADER), text("Be brief.\nRhyme.")] if joint is None else f"{HEADER}{joint}Be brief.\nRhyme."
    assert prompt(given) == prompt("Be brief.\nRhyme.") and prompt(HEADER) == text_of(path, *user("Hi"))
    assert HEADER in text_of(path, *user(HEADER))


@pytest.mark.parametrize("path", ALL)
def test_each_spelling_of_a_limit_holds_in_every_dialect(path, log):
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"):
        assert [request(path, **{name: limit}).max_new for limit in (7, -1)] == [7, None]
    sampling = request(path, top_k=5, min_p=0.1).sampling
    assert (sampling.top_k, sampling.min_p, request(path, top_k=-1), log()) == (5, 0.1, request(path), "")


@each_chat_api
def test_each_spelling_for_thinking_holds_in_every_dialect(path, log):
    assert request(path, thinking_budget_tokens=7).thinking_budget.tokens == 7
    for neutral in ({"thinking_budget_tokens": -1}, {"reasoning": True}, {"reasoning": {"effort": "auto"}}):
        assert request(path, **neutral) == request(path)
    for off in ({"thinking": {"type": "between_tools"}}, {"think": False}, {"reasoning": False}):
        assert request(path, **off) == request(path, reasoning_effort="none") != request(path)
    assert log() == ""


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *[(path, "repetition_penalty", 1.1) for path in ALL],
        (CHAT, "system", "Rhyme."),
        (CHAT, "guided_json", {"type": "object"}),
        (CHAT, "options", {"num_predict": 5}),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "add_generation_prompt", False),
        (CHAT, "enable_thinking", "false"),
        (COMPLETIONS, "response_format", {"type": "json_object"}),
        (RESPONSES, "stop", ["\n"]),
        (RESPONSES, "n", 2),
        (MESSAGES, "thread", {"type": "continue", "previous_message_id": "a"}),
        (MESSAGES, "mcp_servers", [{"name": "a"}]),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_unless_it_is_obeyed(path, field, value):
    with pytest.raises(InputError, match=f"`{field}"):
        request(path, **{field: value})
    assert request(path, repetition_penalty=1.0, mirostat=0, n=1, modalities=["text"], stop=[]) == request(path)


def test_tools_that_are_declared_in_both_forms_are_not_refused():
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert request(CHAT, tools=tools, functions=[{"name": "f"}]).prompt_ids == request(CHAT, tools=tools).prompt_ids


def test_what_describes_the_wanted_answer_reaches_the_model():
    wanted = {"type": "json_schema", "json_schema": {"description": "Rhyme.", "schema": {"type": "object"}}}
    assert read_chat(HI[CHAT] | {"response_format": wanted}).format.schema.document["description"] == "Rhyme."
    short = text_of(CHAT, *user("Hi"), verbosity="low")
    assert "short" in short and short == text_of(RESPONSES, *user("Hi"), text={"verbosity": "low"})
    assert "Oslo" in text_of(MESSAGES, *user("Hi"), tools=[{"name": "f", "input_examples": [{"city": "Oslo"}]}])


def test_top_k_and_min_p_choose_among_the_likeliest_tokens(mini):
    def choices(**fields):
        reply = mini.ask(COMPLETIONS, prompt="Hi", max_tokens=1, n=24, seed=0, temperature=2, logprobs=3, **fields)
        scores = [choice["logprobs"] for choice in reply["choices"]]
        return {each["token_logprobs"][0] for each in scores}, sorted(scores[0]["top_logprobs"][0].values())[::-1]

    chosen, best = choices(top_k=2)
    assert chosen == set(best[:2]) and len(choices()[0]) > 3
    between_second_and_third = math.exp(((best[1] + best[2]) / 2 - best[0]) / 2)
    assert choices(min_p=between_second_and_third)[0] == chosen


def test_a_reply_with_other_samplers_does_not_carry_on_this_ones_journal():
    with open_engine() as engine:
        samplings = [Sampling(1.0, seed=1, **more) for more in ({}, {"top_k": 1}, {"min_p": 0.5})]
        journals = [engine.journals.open(Request([1, 2], 3, sampling)) for sampling in samplings]
    assert len({journal.name.partition("-")[0] for journal in journals}) == 3


def test_a_stream_beyond_the_context_fails_as_codex_expects_and_the_models_say_its_length(mini):
    context = mini.health()["max_context"]
    (card,) = mini.client.models.list().data
    assert card.context_length == card.max_model_len == card.max_input_tokens == context
    body = {"input": "\0" * context, "store": False}
    assert_error(mini.post(RESPONSES, body), 400, param="input")
    events = list(events_in(mini.post(RESPONSES, body | {"stream": True}).text.splitlines()))
    assert [event["type"] for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
