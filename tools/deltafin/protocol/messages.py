"""`/v1/messages`, Anthropic's API.

The blocks of a whole reply are built by the steps that make a stream's events, so the two cannot disagree.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from deltafin.protocol import dialect, options
from deltafin.protocol.body import Document, Fields, to_json
from deltafin.protocol.errors import ApiError, anthropic_error
from deltafin.protocol.events import Delta, Encoder, Event, Finished, Started, Usage
from deltafin.protocol.parsing import ParsedRequest, RequestParser
from deltafin.text.conversation import (
    EFFORTS,
    Conversation,
    File,
    JsonFormat,
    Message,
    Part,
    Text,
    Tool,
    ToolCall,
    ToolChoice,
    without_attribution,
)

# Clients return a thinking block only if it has a signature. Ours holds the reasoning that the block does not show.
_SIGNATURE = "deltafin-1:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": "named"}
_TOOL_CHANGES = {"tool_addition": "is available now", "tool_removal": "is no longer available"}
_DELTAS = {  # for each kind of block, its deltas' type and the key of their text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    body.skip("inference_geo", "speed")
    request = options.request(parser, body, top_logprobs=None)
    conversation = read_conversation(body)
    parsed = parser.chat(request, conversation, "messages", options.stop(body, "stop_sequences"))
    after_thinking = None if conversation.choice.mode in ("required", "named") else "text"
    first = "thinking" if parsed.thinking else after_thinking
    hide = body.child("thinking").text("display") == "omitted"
    return replace(parsed, make_encoder=partial(_MessageEncoder, first_kind=first, hide_reasoning=hide))


def count_tokens(parser: RequestParser, body: Fields) -> Document:
    return {"input_tokens": len(parser.tokens(read_conversation(body)))}


def read_conversation(body: Fields) -> Conversation:
    """Raises InputError, naming the field at fault."""
    entries = dialect.read_entries(body)
    last_question = max((place for place, entry in enumerate(entries) if entry.get("role") == "user"), default=0)
    system = _in_lines(without_attribution(dialect.read_parts(body, "system")))
    messages, effort = [Message("system", "system", system)] if system else [], None
    available: dict[str, bool] = {}  # for the tools that a system message has added or removed
    for place, entry in enumerate(entries):
        if entry.required_choice("role", ["user", "assistant", "system"]) == "system":
            effort = entry.child("output_config").choice("effort", EFFORTS) or effort
            is_cleared = entry.get("clear_at") == "next_user_message" and place < last_question
            messages += _system(entry, is_cleared, available)
        else:
            messages += [_assistant(entry)] if entry.get("role") == "assistant" else _user(entry)
        dialect.check_content(entry)
    tools, choice = list(_tools(body.children("tools"))), _tool_choice(body.child("tool_choice"))
    if not all(available.values()) and choice.names is None:
        declared = [*tools, *(tool for message in messages for tool in message.tools)]
        choice = replace(choice, names=[tool.name for tool in declared if available.get(tool.name, True)])
    json_format = _format(body.child("output_config").child("format")) or _format(body.child("output_format"))
    continues = entries[-1].get("role") == "assistant"
    return Conversation(messages, tools, options.thinking(body, effort), choice, json_format, continues)


def _in_lines(parts: Iterable[Part]) -> list[Part]:
    """K3 puts nothing between two texts, but this API's clients count on each block starting a line."""
    joined: list[Part] = []
    filled = (part for part in parts if part != Text(""))
    for is_text, run in itertools.groupby(filled, lambda part: isinstance(part, Text)):
        if is_text:
            *lines, last = (part.text for part in run if isinstance(part, Text))
            joined.append(Text("".join(line.removesuffix("\n") + "\n" for line in lines) + last))
        else:
            joined += run
    return joined


def _system(entry: Fields, is_cleared: bool, available: dict[str, bool]) -> list[Message]:
    """A system message among the others. It may add or remove tools, which it records in `available`."""
    parts, tools = dialect.read_images(entry), list[Tool]()
    for block in dialect.read_blocks(entry):
        if (kind := block.text("type") or "text") not in _TOOL_CHANGES:
            parts += [] if is_cleared else without_attribution(_parts(block))
        elif (tool := block.child("tool")).get("type") == "tool_definition":
            tools += (defined := list(_tools([tool.child("definition")])))
            available |= {each.name: True for each in defined}
        elif tool.get("type") == "tool_reference":  # it has been declared from the start
            name = dialect.read_name(tool)
            available[name] = kind == "tool_addition"
            parts.append(Text(f"The tool {name} {_TOOL_CHANGES[kind]}."))
        else:
            dialect.leave_out_tool(tool.get("type"))
    text, more = Message("system", entry.field, _in_lines(parts)), Message("system", entry.field, tools=tools)
    return [message for message in (text, more) if message.has_content or message.tools]


def _user(entry: Fields) -> list[Message]:
    """Claude Code may put the file that a tool read beside its result, so there it counts as the tool's."""
    blocks = dialect.read_blocks(entry)
    results = [_result(block) for block in blocks if block.get("type") == "tool_result"]
    others = (part for block in blocks if block.get("type") != "tool_result" for part in _parts(block, bool(results)))
    parts = _in_lines([*dialect.read_images(entry), *others])
    return [*results, Message("user", entry.field, parts)] if parts or not results else results


def _assistant(entry: Fields) -> Message:
    reasoning, parts, calls, blocks = "", dialect.read_images(entry), [], dialect.read_blocks(entry)
    for block in blocks:
        kind = block.text("type") or "text"
        if kind == "thinking":
            reasoning += block.text("thinking") or dialect.decode_reasoning(_SIGNATURE, block.text("signature") or "")
        elif kind == "tool_use":
            call_id = block.text("id") or ""
            calls.append(ToolCall(call_id, dialect.read_name(block), dialect.read_arguments(block, "input")))
        elif kind in ("text", "image", "document", "compaction") or block.get("text"):
            parts += _parts(block)
        else:
            dialect.leave_out(block)
    is_cited = any(block.get("citations") for block in blocks)  # then one sentence is cut into several blocks
    return Message("assistant", entry.field, parts if is_cited else _in_lines(parts), reasoning=reasoning, calls=calls)


def _result(block: Fields) -> Message:
    """K3's markup has no mark for a tool that failed, so the text says it."""
    mark = [Text("Error: ")] if block.flag("is_error") else []
    parts, call_id = [*mark, *_in_lines(_content(block, from_tool=True))], block.text("tool_use_id") or ""
    dialect.check_content(block, may_be_empty=True)
    return Message("tool", block.field, parts, call_id=call_id)


def _content(parent: Fields, from_tool: bool) -> list[Part]:
    return [part for block in dialect.read_blocks(parent) for part in _parts(block, from_tool)]


def _parts(block: Fields, from_tool: bool = False) -> list[Part]:
    kind = block.get("type")
    if kind == "tool_reference":  # every tool is declared from the start
        return [Text(block.required_text("tool_name"))]
    if kind == "compaction":  # a summary of the turns before it
        return _texts(block, "content")
    if kind == "search_result":
        return [*_texts(block, "title", "source"), *_content(block, from_tool)]
    if kind == "document" and (source := block.child("source")).get("type") == "content":
        parts = _in_lines(_content(source, from_tool))
        if len(pieces := [part for part in parts if not isinstance(part, File)]) < len(parts):
            source.refuse("content", "a list of texts and pictures")
        return [File(block.text("title") or "", b"", block.field, context=block.text("context") or "", parts=pieces)]
    return [dialect.read_part(block, from_tool)]


def _texts(block: Fields, *names: str) -> list[Part]:
    return [Text(text) for name in names if (text := block.text(name))]


def _tools(entries: Iterable[Fields]) -> Iterator[Tool]:
    for entry in entries:
        if entry.text("type") not in (None, "custom"):
            dialect.leave_out_tool(entry.get("type"))
            continue
        if examples := entry.children("input_examples"):
            shown = json.dumps([example.values for example in examples], ensure_ascii=False)
            about = f"{entry.text('description') or ''}\n\nExamples of its input: {shown}".lstrip()
            entry = Fields(entry.values | {"description": about}, entry.field)
        yield dialect.read_tool(entry, "input_schema")


def _tool_choice(choice: Fields) -> ToolChoice:
    mode = _CHOICES[choice.required_choice("type", _CHOICES)] if choice.values else "auto"
    names = [dialect.read_name(choice)] if mode == "named" else None
    return ToolChoice(mode, names, parallel=not choice.flag("disable_parallel_tool_use"))


def _format(wanted: Fields) -> JsonFormat | None:
    if not wanted.values:
        return None
    wanted.required_choice("type", ["json_schema"])
    return JsonFormat(wanted.field, dialect.read_schema(wanted, "schema", required=True))


class _MessageEncoder(Encoder):
    def __init__(self, parsed: ParsedRequest, first_kind: str | None, hide_reasoning: bool) -> None:
        self._first_kind = first_kind  # of the block that a keep-alive may open; None if a call must come first
        self._parsed, self._hide_reasoning = parsed, hide_reasoning
        self._usage = Usage(prompt=parsed.prompt_tokens)
        self._ending: Document = {"stop_reason": None, "stop_sequence": None}
        self._begun = False
        self._blocks: list[Document] = []  # the last is still open, until the reply ends
        self._pieces: list[str] = []  # of the open block's text

    def take(self, event: Event) -> list[Document]:
        if isinstance(event, Started):
            self._usage = Usage(self._usage.prompt, event.cached_tokens)
            return self._begin()
        return self._finish(event) if isinstance(event, Finished) else self._write(event.delta)

    def whole(self) -> Document:
        head = {"id": self._parsed.id, "type": "message", "role": "assistant", "model": self._parsed.model}
        return {**head, "content": list(self._blocks), **self._ending, "usage": _usage(self._usage)}

    def keep_alive(self) -> list[Document]:
        """Claude Code gives up after ten minutes of pings alone, so the open block also gets an empty delta."""
        events = self._begin()
        if not self._blocks and self._first_kind:
            events += self._open(_empty_block(self._first_kind))
        return [*events, {"type": "ping"}, *([self._delta("")] if self._blocks else [])]

    def failure(self, error: ApiError) -> list[Document]:
        return [anthropic_error(error)]

    def _begin(self) -> list[Document]:
        begun, self._begun = self._begun, True
        return [] if begun else [{"type": "message_start", "message": self.whole()}]

    def _write(self, delta: Delta) -> list[Document]:
        events = self._add("thinking", delta.reasoning) + self._add("text", delta.content)
        for call in delta.calls:
            events += self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = arguments = _input(call)
            events.append(self._delta(to_json(arguments).decode()))
        return events

    def _add(self, kind: str, text: str) -> list[Document]:
        if not text:
            return []
        events = [] if self._blocks and self._blocks[-1]["type"] == kind else self._open(_empty_block(kind))
        self._pieces.append(text)
        return events if kind == "thinking" and self._hide_reasoning else [*events, self._delta(text)]

    def _open(self, block: Document) -> list[Document]:
        events = self._close()
        self._blocks.append(dict(block))
        return [*events, self._event("start", content_block=block)]

    def _close(self) -> list[Document]:
        if not self._blocks:
            return []
        block, text, events = self._blocks[-1], "".join(self._pieces), []
        self._pieces = []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            shown, hidden = ("", text) if self._hide_reasoning else (text, "")
            block |= {"thinking": shown, "signature": dialect.encode_reasoning(_SIGNATURE, hidden)}
            events.append(self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]}))
        return [*events, self._event("stop")]

    def _delta(self, text: str) -> Document:
        kind, key = _DELTAS[self._blocks[-1]["type"]]
        return self._event("delta", delta={"type": kind, key: text})

    def _finish(self, event: Finished) -> list[Document]:
        self._usage = event.usage
        self._ending = {"stop_reason": self._stop_reason(event), "stop_sequence": event.stop_string}
        ending = {"type": "message_delta", "delta": self._ending, "usage": _usage(event.usage)}
        return [*self._close(), ending, {"type": "message_stop"}]

    def _stop_reason(self, event: Finished) -> str:
        if event.stop_string is not None:
            return "stop_sequence"
        if event.reason == "length":
            at_limit = event.usage.new == self._parsed.requests[0].max_new
            return "max_tokens" if at_limit else "model_context_window_exceeded"
        return "tool_use" if event.reason == "tool_calls" else "end_turn"

    def _event(self, step: str, **fields: Any) -> Document:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}


def _empty_block(kind: str) -> Document:
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})


def _input(call: ToolCall) -> Document:
    """This API has only objects. Anything else that the model wrote is handed on as text, for the tool to refuse."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(call.arguments, strict=False), dict):
            to_json(value)  # 1e999 is JSON, and no float
            return value
    return {"INVALID_JSON": call.arguments}


def _usage(usage: Usage) -> Document:
    """Here `input_tokens` leaves out those that were reused."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.new,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


DIALECT = dialect.Dialect("/v1/messages", "msg_", parse, anthropic_error)
