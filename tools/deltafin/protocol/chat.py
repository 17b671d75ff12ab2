"""`/v1/chat/completions`. The commands and the Python API give their messages in this form too."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.protocol import dialect, options
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.completions import ChoicesEncoder, chat_logprob, read_include_usage
from deltafin.protocol.errors import openai_error
from deltafin.protocol.events import Finished, Started, Wrote
from deltafin.protocol.parsing import ParsedRequest, RequestParser
from deltafin.text.conversation import Conversation, Message, Text, Tool, ToolCall, ToolChoice

_ROLES = dialect.ROLES | {"tool": "tool", "function": "tool"}
# What clients keep in a message, and a prompt has no use for.
_LABELS = ("annotations", "reasoning_details", "provider_specific_fields", "parsed", "partial", "prefix")


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    body.skip("store", "prediction")
    top, logprobs = body.integer("top_logprobs", 0, options.MAX_TOP_LOGPROBS), body.flag("logprobs")
    if top and not logprobs:
        raise InputError("`top_logprobs` needs `logprobs`; set that to true.", "top_logprobs")
    request = options.request(parser, body, (top or 0) if logprobs else None)
    conversation = read_conversation(body)
    if not body.flag("add_generation_prompt", default=True) and not conversation.continues:
        body.refuse("add_generation_prompt", "true, unless `continue_final_message` is")
    parsed = options.with_samples(parser.chat(request, conversation, "messages", options.stop(body)), body)
    encoder = partial(_ChatEncoder, parser=parser, include_usage=read_include_usage(body), legacy=_is_legacy(body))
    return replace(parsed, make_encoder=encoder)


def read_chat(request: Mapping[str, Any]) -> Conversation:
    """For a body that was made in Python."""
    return read_conversation(Fields(dict(request)))


def read_conversation(body: Fields) -> Conversation:
    """Raises InputError, naming the field at fault."""
    entries = dialect.read_entries(body)
    messages = [*options.verbosity(body), *(message for entry in entries for message in _messages(entry))]
    if _is_legacy(body):
        tools, choice = [dialect.read_tool(entry) for entry in body.children("functions")], _legacy_choice(body)
    else:
        tools, choice = _tools(body), dialect.read_tool_choice(body, _chosen_tools)
        if body.get("functions"):  # some clients declare their tools in both forms
            warn_once("`functions` is left out, because the request has `tools`.")
    continues = True in (entries[-1].get("partial"), entries[-1].get("prefix"), body.get("continue_final_message"))
    if continues and messages[-1].role != "assistant":
        problem = f"`{entries[-1].field}` is not the assistant's, so it cannot be continued"
        raise InputError(f"{problem}; leave out `continue_final_message`, `partial` and `prefix`.", entries[-1].field)
    json_format = dialect.read_format(body.child("response_format"), "json_schema")
    return Conversation(messages, tools, options.thinking(body), choice, json_format, continues)


def _is_legacy(body: Fields) -> bool:
    """Whether it has `functions` in place of `tools`. Its reply is then held to one `function_call`."""
    return bool(body.values.get("functions")) and not body.values.get("tools")


def _messages(entry: Fields) -> list[Message]:
    """One, and a second for a system message that gives K3 more tools midway."""
    role = _ROLES[entry.required_choice("role", _ROLES)]
    if role == "assistant":
        message = _assistant(entry)
    else:
        parts = dialect.read_images(entry) + dialect.read_parts(entry, from_tool=role == "tool")
        message = Message(role, entry.field, parts, entry.text("name") or "")
    if role == "tool":
        names = [entry.text("tool"), message.name, entry.text("tool_name")]
        message = replace(message, name=next(filter(None, names), ""), call_id=entry.text("tool_call_id") or "")
    tools = _tools(entry) if role == "system" else []
    entry.skip(*_LABELS)
    dialect.check_content(entry, may_be_empty=role == "assistant" and bool(message.calls or "content" in entry.values))
    for path in entry.unread():
        warn_once(f"a message's {path.removeprefix(f'{entry.field}.')!r:.80} is left out of the prompt.")
    if not tools:
        return [message]
    more = Message(role, entry.field, tools=tools)
    return [message, more] if message.has_content else [more]


def _assistant(entry: Fields) -> Message:
    thoughts, parts = [], dialect.read_images(entry)
    for block in dialect.read_blocks(entry):
        if (kind := block.get("type")) in ("reasoning", "thinking"):
            thoughts.append(block.text("text") or block.text(kind) or "")
        else:
            parts.append(dialect.read_part(block))
    if (refusal := entry.text("refusal")) and not parts:
        parts = [Text(refusal)]
    others = [entry.get("thinking"), entry.get("reasoning_text")]  # Ollama's, and Copilot's
    texts = [entry.text("reasoning_content"), entry.text("reasoning"), "".join(thoughts), *others]
    reasoning = next((text for text in texts if text and isinstance(text, str)), "")
    calls = [_call(call) for call in entry.children("tool_calls")]
    if not calls and entry.get("function_call"):
        calls = [_call(Fields(entry.document("function_call") or {}, entry.path("function_call")))]
    return Message("assistant", entry.field, parts, entry.text("name") or "", reasoning, calls)


def _call(entry: Fields) -> ToolCall:
    if entry.get("type") == "custom":
        arguments = dialect.read_free_text(custom := entry.child("custom"))
        return ToolCall(entry.text("id") or "", dialect.read_name(custom), arguments)
    function = _function_in(entry)
    return ToolCall(entry.text("id") or "", function.required_text("name"), dialect.read_arguments(function))


def _function_in(entry: Fields) -> Fields:
    """Some clients leave out the level of `function`."""
    return entry if entry.get("function") is None and "name" in entry.values else entry.child("function")


def _tools(parent: Fields) -> list[Tool]:
    """The model is shown each entry exactly as it came, as in Moonshot's encoder."""
    entries = parent.children("tools")
    for entry in entries:
        entry.choice("type", ["function"])
    return [replace(dialect.read_tool(_function_in(entry)), declaration=entry.values) for entry in entries]


def _chosen_tools(choice: Fields, parallel: bool) -> ToolChoice:
    if choice.choice("type", ["function", "allowed_tools"]) != "allowed_tools":
        return ToolChoice("named", [dialect.read_name(_function_in(choice))])
    allowed = choice if choice.get("allowed_tools") is None else choice.child("allowed_tools")
    names = [dialect.read_name(_function_in(entry)) for entry in allowed.children("tools")]
    return ToolChoice(allowed.choice("mode", ["auto", "required"]) or "auto", names, parallel)


def _legacy_choice(body: Fields) -> ToolChoice:
    if isinstance(body.get("function_call"), dict):
        return ToolChoice("named", [dialect.read_name(body.child("function_call"))], field="function_call")
    return ToolChoice(body.choice("function_call", ["auto", "none"]) or "auto", parallel=False, field="function_call")


class _ChatEncoder(ChoicesEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    no_logprobs: Document = {"content": [], "refusal": None}

    def __init__(self, parsed: ParsedRequest, parser: RequestParser, include_usage: bool, legacy: bool) -> None:
        super().__init__(parsed, parser, include_usage)
        self._legacy = legacy
        self._has_sent_role = [False] * len(parsed.requests)
        self._calls_made = [0] * len(parsed.requests)

    def _first_piece(self, event: Started) -> Document | None:
        return None if self._has_sent_role[event.choice] else self._empty_piece(event.choice)

    def _next_piece(self, event: Wrote) -> Document | None:
        delta, first = event.delta, self._calls_made[event.choice]
        self._calls_made[event.choice] += len(delta.calls)
        news = {key: text for key, text in (("reasoning_content", delta.reasoning), ("content", delta.content)) if text}
        calls = self._calls([{"index": index, **call.entry()} for index, call in enumerate(delta.calls, first)])
        score = chat_logprob(self._tokenizer, delta.token)
        logprobs = {"content": [score], "refusal": None} if score else None
        return _piece(logprobs, **news, **calls) if logprobs or news or calls else None

    def _empty_piece(self, index: int) -> Document:
        """Clients take the role from a choice's first chunk, which may be a keep-alive."""
        if self._has_sent_role[index]:
            return _piece()
        self._has_sent_role[index] = True
        return _piece(role="assistant", content="")

    def _whole_choice(self, event: Finished) -> tuple[Document, str]:
        reply, calls = event.reply, self._calls([call.entry() for call in event.reply.tool_calls])
        content = None if calls and not reply.content else reply.content
        message = {"role": "assistant", "refusal": None, "content": content, "reasoning_content": reply.reasoning}
        reason = "function_call" if self._legacy and event.reason == "tool_calls" else event.reason
        return {"message": message | calls}, reason

    def _calls(self, entries: list[Document]) -> Document:
        if not entries:
            return {}
        return {"function_call": entries[0]["function"]} if self._legacy else {"tool_calls": entries}


def _piece(logprobs: Document | None = None, **delta: Any) -> Document:
    """`reasoning_content` is always there, because OpenAI's SDK raises on reading an extra field that is absent."""
    return {"delta": {"content": None, "reasoning_content": None, **delta}, "logprobs": logprobs}


DIALECT = dialect.Dialect("/v1/chat/completions", "chatcmpl-", parse, openai_error)
