"""The body of a request to Anthropic's Messages API as a conversation."""

import base64
import re
from collections.abc import Iterator

from deltafin.console import warn_once
from deltafin.server.body import Fields
from deltafin.server.dialects.dialect import (
    leave_out_tool,
    read_arguments,
    read_entries,
    read_function,
    read_name,
    read_part,
    read_parts,
    read_schema,
)
from deltafin.text.conversation import (
    EFFORTS,
    Call,
    Conversation,
    Function,
    JsonFormat,
    Message,
    Part,
    Text,
    ToolChoice,
    k3_effort,
)

# Claude Code opens its system prompt with a line that differs in every request, so that no prefix could be reused.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_SIGNATURE = "deltafin-1:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": "named"}


def signature(hidden_reasoning: str) -> str:
    """Clients return a thinking block only if it has one. It holds the reasoning that the block does not show."""
    return _SIGNATURE + base64.b64encode(hidden_reasoning.encode()).decode()


def read_conversation(body: Fields) -> Conversation:
    """Raises InputError, naming the field at fault."""
    entries = read_entries(body)
    messages = [*_system(body), *(message for entry in entries for message in _messages(entry))]
    thinking, output = body.child("thinking"), body.child("output_config")
    kind = thinking.choice("type", ["enabled", "adaptive", "disabled"])
    return Conversation(
        messages,
        list(_functions(body)),
        k3_effort(output.choice("effort", EFFORTS), None if kind is None else kind != "disabled"),
        thinking.integer("budget_tokens", 0),
        _tool_choice(body.child("tool_choice")),
        _format(output.child("format")) or _format(body.child("output_format")),
        continues=entries[-1].get("role") == "assistant",
    )


def _system(body: Fields) -> list[Message]:
    given = read_parts(body, "system")
    parts = [Text(_ATTRIBUTION.sub("", part.text)) if isinstance(part, Text) else part for part in given]
    parts = [part for part in parts if part != Text("")]
    return [Message("system", "system", parts)] if parts else []


def _messages(entry: Fields) -> list[Message]:
    role = entry.required_choice("role", ["user", "assistant", "system"])
    if not isinstance(entry.get("content"), list):
        return [Message(role, entry.field, read_parts(entry, "content"))]
    blocks = entry.children("content")
    if role == "assistant":
        return [_assistant(blocks, entry.field)]
    results = [_result(block) for block in blocks if block.get("type") == "tool_result"]
    parts = [part for block in blocks if block.get("type") != "tool_result" for part in _parts(block)]
    return [*results, Message(role, entry.field, parts)] if parts or not results else results


def _assistant(blocks: list[Fields], field: str) -> Message:
    reasoning, parts, calls = "", [], []
    for block in blocks:
        kind = block.text("type") or "text"
        if kind == "thinking":
            reasoning += block.text("thinking") or _hidden_reasoning(block)
        elif kind == "tool_use":
            calls.append(Call(block.text("id") or "", read_name(block), read_arguments(block, "input")))
        elif kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            warn_once(f"a block of the type {kind!r:.80} is left out, because only its provider can read it.")
        else:
            parts.append(read_part(block))
    return Message("assistant", field, parts, reasoning=reasoning, calls=calls)


def _hidden_reasoning(block: Fields) -> str:
    given = block.text("signature") or ""
    try:
        return (
            base64.b64decode(given[len(_SIGNATURE) :], validate=True).decode() if given.startswith(_SIGNATURE) else ""
        )
    except ValueError:
        block.refuse("signature", "as this server sent it")


def _result(block: Fields) -> Message:
    """K3's markup has no mark for a tool that failed, so the text says it."""
    parts = [Text("Error: ")] * block.flag("is_error") + _content(block, from_tool=True)
    return Message("tool", block.field, parts, call_id=block.text("tool_use_id") or "")


def _content(parent: Fields, from_tool: bool) -> list[Part]:
    if not isinstance(parent.get("content"), list):
        return read_parts(parent, "content")
    return [part for block in parent.children("content") for part in _parts(block, from_tool)]


def _parts(block: Fields, from_tool: bool = False) -> list[Part]:
    kind = block.get("type")
    if kind == "tool_reference":  # every tool is declared from the start
        return [Text(block.required_text("tool_name"))]
    if kind == "search_result":
        return [*_headings(block, "title", "source"), *_content(block, from_tool)]
    if kind == "document" and (source := block.child("source")).get("type") in ("text", "content"):
        text = read_parts(source, "data") if source.get("type") == "text" else _content(source, from_tool)
        return [*_headings(block, "title", "context"), *text]
    return [read_part(block, from_tool)]


def _headings(block: Fields, *names: str) -> list[Part]:
    return [Text(f"{text}\n") for name in names if (text := block.text(name))]


def _functions(body: Fields) -> Iterator[Function]:
    for entry in body.children("tools"):
        if entry.text("type") not in (None, "custom"):
            leave_out_tool(entry.get("type"))
            continue
        if entry.get("input_examples"):
            warn_once("a tool's `input_examples` are left out; put them in its description.")
        yield read_function(entry, "input_schema")


def _tool_choice(choice: Fields) -> ToolChoice:
    mode = _CHOICES[choice.required_choice("type", _CHOICES)] if choice.values else "auto"
    names = [read_name(choice)] if mode == "named" else None
    return ToolChoice(mode, names, parallel=not choice.flag("disable_parallel_tool_use"))


def _format(wanted: Fields) -> JsonFormat | None:
    if not wanted.values:
        return None
    wanted.required_choice("type", ["json_schema"])
    return JsonFormat(wanted.field, read_schema(wanted, "schema", required=True))
