"""A chat completion's body as a conversation. The commands and the Python API take their messages in this form too.

Beside OpenAI's fields it reads those of Moonshot, OpenRouter and vLLM that change the answer.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.server.body import Fields
from deltafin.server.dialects.dialect import (
    read_arguments,
    read_entries,
    read_function,
    read_name,
    read_part,
    read_parts,
    read_schema,
    read_tool_choice,
)
from deltafin.text.conversation import EFFORTS, Call, Conversation, Function, JsonFormat, Message, ToolChoice, k3_effort

T = TypeVar("T")

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
# Other servers' spellings of one setting, each as a path into the body. The first that is given wins.
_SWITCHES = (
    "reasoning.enabled",
    "chat_template_kwargs.thinking",
    "chat_template_kwargs.enable_thinking",
    "enable_thinking",
)
_EFFORTS = (
    "thinking.effort",
    "reasoning.effort",
    "chat_template_kwargs.thinking_effort",
    "chat_template_kwargs.reasoning_effort",
)
_BUDGETS = (
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "chat_template_kwargs.thinking_budget",
    "thinking_token_budget",
    "thinking_budget",
    "think_tokens",
)


def read_chat(request: Mapping[str, Any]) -> Conversation:
    """For a body that was made in Python."""
    return read_conversation(Fields(dict(request)))


def read_conversation(body: Fields) -> Conversation:
    """Raises InputError, naming the field at fault."""
    entries = read_entries(body)
    messages = [_message(entry) for entry in entries]
    if uses_legacy_functions(body):
        functions, choice = [read_function(entry) for entry in body.children("functions")], _legacy_choice(body)
    else:
        functions, choice = _functions(body), read_tool_choice(body, _chosen_tools)
    asked = [entries[-1].get("partial"), entries[-1].get("prefix"), body.get("continue_final_message")]
    continues = True in asked and messages[-1].role == "assistant" and not messages[-1].calls
    if continues:
        body.skip("add_generation_prompt")  # vLLM wants it false here
    elif True in asked:
        warn_once("only a last message of the assistant's, with no calls, can be continued; a new turn is written.")
    budget = _first_given(body, _BUDGETS, lambda parent, name: parent.integer(name, 0))
    return Conversation(messages, functions, _effort(body), budget, choice, _format(body), continues)


def uses_legacy_functions(body: Fields) -> bool:
    return bool(body.values.get("functions")) and not body.values.get("tools")


def _message(entry: Fields) -> Message:
    role = _ROLES[entry.required_choice("role", _ROLES)]
    if role == "assistant":
        return _assistant(entry)
    if role == "system" and (functions := _functions(entry)):  # K3 can be given more tools midway
        return Message(role, entry.field, functions=functions)
    message = Message(
        role, entry.field, read_parts(entry, "content", from_tool=role == "tool"), entry.text("name") or ""
    )
    if role == "tool":
        return replace(message, name=entry.text("tool") or message.name, call_id=entry.text("tool_call_id") or "")
    return message


def _assistant(entry: Fields) -> Message:
    thoughts, parts = [], []
    if isinstance(entry.get("content"), list):
        for part in entry.children("content"):
            if (kind := part.get("type")) in ("reasoning", "thinking"):
                thoughts.append(part.text("text") or part.text(kind) or "")
            else:
                parts.append(read_part(part))
    else:
        parts = read_parts(entry, "content")
    reasoning = entry.text("reasoning_content") or entry.text("reasoning") or "".join(thoughts)
    calls = [_call(call) for call in entry.children("tool_calls")]
    if not calls and entry.get("function_call"):
        calls = [_call(entry.child("function_call"))]
    return Message("assistant", entry.field, parts, entry.text("name") or "", reasoning, calls)


def _call(entry: Fields) -> Call:
    function = _function_in(entry)
    return Call(entry.text("id") or "", function.required_text("name"), read_arguments(function, "arguments"))


def _function_in(entry: Fields) -> Fields:
    """Some clients leave out the level of `function`."""
    return entry if entry.get("function") is None and "name" in entry.values else entry.child("function")


def _functions(parent: Fields) -> list[Function]:
    """The model is shown each entry exactly as it came, as in Moonshot's encoder."""
    entries = parent.children("tools")
    for entry in entries:
        entry.choice("type", ["function"])
    return [replace(read_function(_function_in(entry)), declaration=entry.values) for entry in entries]


def _chosen_tools(choice: Fields, parallel: bool) -> ToolChoice:
    if choice.choice("type", ["function", "allowed_tools"]) != "allowed_tools":
        return ToolChoice("named", [read_name(_function_in(choice))])
    allowed = choice if choice.get("allowed_tools") is None else choice.child("allowed_tools")
    names = [read_name(_function_in(entry)) for entry in allowed.children("tools")]
    return ToolChoice(allowed.choice("mode", ["auto", "required"]) or "auto", names, parallel)


def _legacy_choice(body: Fields) -> ToolChoice:
    if isinstance(body.get("function_call"), dict):
        return ToolChoice("named", [read_name(body.child("function_call"))], field="function_call")
    return ToolChoice(body.choice("function_call", ["auto", "none"]) or "auto", parallel=False, field="function_call")


def _format(body: Fields) -> JsonFormat | None:
    wanted = body.child("response_format")
    kind = wanted.required_choice("type", ["text", "json_object", "json_schema"]) if wanted.values else "text"
    if kind != "json_schema":
        return JsonFormat(wanted.field) if kind == "json_object" else None
    wrapper = wanted.child("json_schema")
    wrapper.skip("name")
    return JsonFormat(wanted.field, read_schema(wrapper, "schema", required=True), wrapper.flag("strict", default=True))


def _effort(body: Fields) -> str | None:
    kind, switch = body.child("thinking").choice("type", _THINKING_TYPES), _first_given(body, _SWITCHES, Fields.switch)
    plain = body.choice("reasoning_effort", EFFORTS)
    asked = _first_given(body, _EFFORTS, lambda parent, name: parent.choice(name, EFFORTS)) or plain
    return k3_effort(asked, _THINKING_TYPES[kind] if kind else switch)


def _first_given(body: Fields, paths: tuple[str, ...], read: Callable[[Fields, str], T | None]) -> T | None:
    """These fields are not OpenAI's and have no one standard, so a value that we cannot read is no reason to refuse."""
    values = []
    for path in paths:
        parent, _, name = path.rpartition(".")
        try:
            values.append(read(body.child(parent) if parent else body, name))
        except InputError as error:
            warn_once(f"{error} It is ignored.")
    return next((value for value in values if value is not None), None)
