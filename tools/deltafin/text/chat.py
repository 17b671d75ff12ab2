"""An OpenAI chat request as K3's prompt.

A prompt is control ids and text segments, and each segment is encoded alone in plain mode. So markup that a user
types stays text, and BPE never merges across an edge. The notes are the exact texts that the model was trained on.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from deltafin.errors import InputError
from deltafin.text import markup

if TYPE_CHECKING:
    from deltafin.text.tokenizer import Tokenizer

K3_EFFORTS = ("low", "high", "max")
# What a user may ask for, K3's values and OpenAI's, and what K3 is told. "none" also turns thinking off.
EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TYPE_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    branch_points: tuple[int, ...]  # where the preamble ends, and where the messages do: later prompts share these
    thinking: bool  # whether the reply starts inside `think`


def with_k3_effort(request: Mapping[str, Any]) -> dict[str, Any]:
    """The request with any of `EFFORTS` put in K3's terms. A `thinking` field that it has already is kept."""
    effort = request.get("reasoning_effort")
    if effort is None:
        return dict(request)
    mapped = {**request, "reasoning_effort": EFFORTS[_one_of(effort, tuple(EFFORTS), "reasoning_effort")]}
    if effort == "none" and request.get("thinking") is None:
        mapped["thinking"] = {"type": "disabled"}
    return mapped


def render_chat(tokenizer: "Tokenizer", request: Mapping[str, Any], add_generation_prompt: bool = True) -> ChatPrompt:
    """`request` is the body as the client sent it. Raises InputError, naming the field at fault."""
    messages = _messages(request)
    thinking = _thinking(request)
    writer = _Writer(tokenizer)
    if tools := _tools(request.get("tools"), "tools"):
        writer.note("tool-declare", _TOOLS.format(tools))
    if thinking:
        effort = request.get("reasoning_effort")
        effort = "max" if effort is None else _one_of(effort, K3_EFFORTS, "reasoning_effort")
        writer.note("thinking-effort", _EFFORT.format(effort))

    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    _write_messages(writer, leading, thinking)
    preamble_end = len(writer.ids)
    _write_messages(writer, messages[len(leading) :], thinking)
    branch_points = tuple(sorted({preamble_end, len(writer.ids)} - {0}))

    _write_tool_choice(writer, request.get("tool_choice"))
    _write_response_format(writer, request.get("response_format"))
    if add_generation_prompt:
        writer.open("message", role="assistant")
        writer.open("think" if thinking else "response")
    return ChatPrompt(writer.ids, branch_points, thinking)


class _Message(NamedTuple):
    role: str
    body: dict[str, Any]
    field: str  # such as messages[2]

    def string(self, key: str) -> str:
        return _optional(self.body.get(key), str, f"{self.field}.{key}")


class _Call(NamedTuple):
    id: str
    name: str
    arguments: list[markup.Argument] | str  # a string is one that holds no JSON object


class _Writer:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.tokenizer = tokenizer
        self.ids: list[int] = []

    def text(self, *segments: str) -> None:
        for segment in segments:
            self.ids += self.tokenizer.encode(segment, special=False)

    def open(self, tag: str, **attributes: str) -> None:
        self.ids.append(self.tokenizer.open)
        self.text(tag)
        for key, value in attributes.items():
            self.text(f" {key}", '="', markup.escape(value), '"')
        self.ids.append(self.tokenizer.sep)

    @contextlib.contextmanager
    def inside(self, tag: str, **attributes: str) -> Iterator[None]:
        self.open(tag, **attributes)
        yield
        self.ids.append(self.tokenizer.close)
        self.text(tag)
        self.ids.append(self.tokenizer.sep)
        if tag == "message":
            self.ids.append(self.tokenizer.end)

    def element(self, tag: str, *segments: str, **attributes: str) -> None:
        with self.inside(tag, **attributes):
            self.text(*segments)

    def note(self, kind: str, text: str) -> None:
        self.element("message", text, role="system", type=kind)


def _write_messages(writer: _Writer, messages: list[_Message], thinking: bool) -> None:
    calls: list[_Call] = []  # of the last assistant message
    results = 0  # tool messages since then
    for is_tool, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_tool:
            for message, name in _name_results(list(run), calls, results):
                results += 1
                writer.element("message", *_content(message), role="tool", tool=name, index=str(results))
            continue
        for message in run:
            if message.role == "assistant":
                calls, results = _calls(message), 0
                _write_assistant(writer, message, calls, thinking)
            elif message.role == "system" and (tools := _tools(message.body.get("tools"), f"{message.field}.tools")):
                writer.note("tool-declare", _MORE_TOOLS.format(tools))
            else:
                writer.element("message", *_content(message), **_speaker(message))


def _write_assistant(writer: _Writer, message: _Message, calls: list[_Call], thinking: bool) -> None:
    with writer.inside("message", **_speaker(message)):
        if thinking:
            writer.element("think", message.string("reasoning_content") or message.string("reasoning"))
        writer.element("response", *_content(message))
        if calls:
            with writer.inside("tools"):
                for index, call in enumerate(calls, 1):
                    _write_call(writer, call, index)


def _write_call(writer: _Writer, call: _Call, index: int) -> None:
    with writer.inside("call", tool=call.name, index=str(index)):
        if isinstance(call.arguments, str):
            writer.element("json", call.arguments, type="object")
        else:
            for argument in call.arguments:
                writer.element("argument", argument.text, key=argument.key, type=argument.type)


def _write_tool_choice(writer: _Writer, choice: Any) -> None:
    if choice is None or isinstance(choice, dict):  # K3 has no note for a named function
        return
    if _one_of(choice, ("auto", *_TOOL_CHOICES), "tool_choice") != "auto":
        writer.note("tool-choice", _TOOL_CHOICES[choice])


def _write_response_format(writer: _Writer, response_format: Any) -> None:
    if not _optional(response_format, dict, "response_format"):
        return
    kind = _one_of(response_format.get("type"), ("text", "json_object", "json_schema"), "response_format.type")
    if kind == "json_object":
        writer.note("response-format", _FORMAT.format(kind))
    elif kind == "json_schema":
        field = "response_format.json_schema"
        wrapper = _required(response_format.get("json_schema"), dict, field)
        schema = _compact_json(_required(wrapper.get("schema"), dict, f"{field}.schema"), f"{field}.schema")
        writer.note("response-format", _FORMAT.format(kind) + _SCHEMA.format(schema))


def _name_results(run: list[_Message], calls: list[_Call], earlier: int) -> list[tuple[_Message, str]]:
    """Consecutive tool messages in the order to write them, each with its tool's name. Ids never reach the prompt."""
    places = {call.id: place for place, call in reversed(list(enumerate(calls))) if call.id}
    if all(message.string("tool_call_id") in places for message in run):
        placed = sorted(((places[message.string("tool_call_id")], message) for message in run), key=lambda p: p[0])
        return [(message, calls[place].name) for place, message in placed]
    named = []
    for place, message in enumerate(run, earlier):
        name = message.string("tool") or message.string("name") or (calls[place].name if place < len(calls) else "")
        if not name:
            raise InputError(
                f"{message.field} is a tool result that answers no call; put it after the assistant message "
                "whose tool_calls has its tool_call_id.",
                f"{message.field}.tool_call_id",
            )
        named.append((message, name))
    return named


def _messages(request: Mapping[str, Any]) -> list[_Message]:
    messages = []
    for field, body in _objects(_required(request.get("messages"), list, "messages"), "messages"):
        role = _one_of(body.get("role"), _ROLES, f"{field}.role")
        messages.append(_Message("system" if role == "developer" else role, body, field))
    if not messages:
        raise InputError("messages is empty; give at least one message.", "messages")
    return messages


def _thinking(request: Mapping[str, Any]) -> bool:
    thinking = _optional(request.get("thinking"), dict, "thinking")
    return _one_of(thinking.get("type", "enabled"), ("enabled", "disabled"), "thinking.type") == "enabled"


def _speaker(message: _Message) -> dict[str, str]:
    name = message.string("name")
    return {"role": message.role, "name": name} if name else {"role": message.role}


def _content(message: _Message) -> list[str]:
    content, field = message.body.get("content"), f"{message.field}.content"
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list):
        raise InputError(f"{field} must be a string, a list of text parts or null.", field)
    segments = []
    for part_field, part in _objects(content, field):
        if part.get("type") in ("image", "image_url"):
            raise InputError(f"{part_field} is an image, and Deltafin reads only text; leave it out.", part_field)
        segments.append(_required(part.get("text"), str, f"{part_field}.text"))
    return segments


def _calls(message: _Message) -> list[_Call]:
    calls = []
    for field, call in _objects(message.body.get("tool_calls"), f"{message.field}.tool_calls"):
        function = _required(call.get("function", call), dict, f"{field}.function")
        name = _required(function.get("name"), str, f"{field}.function.name")
        arguments = _arguments(function.get("arguments"), f"{field}.function.arguments")
        calls.append(_Call(_optional(call.get("id"), str, f"{field}.id"), name, arguments))
    return calls


def _arguments(arguments: Any, field: str) -> list[markup.Argument] | str:
    if arguments is None or arguments == "":
        return []
    if isinstance(arguments, str):
        members = markup.split_arguments(arguments)
        return arguments if members is None else members
    if not isinstance(arguments, dict):
        raise InputError(f"{field} must be an object, or a string that holds one.", field)
    with _as_json(field):
        return [markup.argument_from_value(str(key), value) for key, value in arguments.items()]


def _tools(tools: Any, field: str) -> str:
    return _compact_json(tools, field) if _objects(tools, field) else ""


def _compact_json(value: Any, field: str) -> str:
    with _as_json(field):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


@contextlib.contextmanager
def _as_json(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{field} must be plain JSON data that is not nested too deeply.", field) from None


def _objects(value: Any, field: str) -> list[tuple[str, dict[str, Any]]]:
    """A list of objects, or null for none, each with its own field's name."""
    items = enumerate(_optional(value, list, field))
    return [(f"{field}[{index}]", _required(item, dict, f"{field}[{index}]")) for index, item in items]


def _required(value: Any, kind: type, field: str) -> Any:
    if not isinstance(value, kind):
        raise InputError(f"{field} must be {_TYPE_NAMES[kind]}.", field)
    return value


def _optional(value: Any, kind: type, field: str) -> Any:
    return kind() if value is None else _required(value, kind, field)


def _one_of(value: Any, choices: tuple[str, ...], field: str) -> str:
    if value not in choices:
        raise InputError(f"{field} must be one of {', '.join(choices)}.", field)
    return value
