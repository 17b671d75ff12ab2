"""The Responses API's tools as the flat list of functions that K3 knows, and its calls in the client's names again.

A function in a namespace keeps its own name unless that is taken. A `custom` tool, which takes free text, becomes a
function of one string.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from deltafin.console import warn_once
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.dialect import leave_out_tool, read_arguments, read_free_text, read_name, read_tool
from deltafin.text.conversation import Tool, ToolCall, ToolChoice

_CALLABLE = ("function", "custom")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Origin(NamedTuple):
    namespace: str | None
    name: str


class Toolbox:
    def __init__(self, body: Fields) -> None:
        self._flat_names: dict[_Origin, str] = {}
        self._origins: dict[str, _Origin] = {}
        self._custom: set[str] = set()
        self.tools = self.declare(body)

    @classmethod
    def of(cls, request: Document) -> "Toolbox":
        """With those that the `input` adds, for a body that has been checked."""
        toolbox = cls(body := Fields(request))
        for item in body.children("input") if isinstance(request.get("input"), list) else ():
            if item.get("type") == "additional_tools":
                toolbox.declare(item)
        return toolbox

    def declare(self, parent: Fields) -> list[Tool]:
        """The functions in `parent`'s `tools`."""
        entries = parent.children("tools")
        for entry in entries:  # these have the first claim to their names
            if _kind(entry) in _CALLABLE:
                self._name(_Origin(None, read_name(entry)))
        return [function for entry in entries for function in self._flatten(entry)]

    def read_call(self, item: Fields) -> ToolCall:
        arguments = read_free_text(item) if item.get("type") == "custom_tool_call" else read_arguments(item)
        return ToolCall(item.text("call_id") or "", self._named_by(item), arguments)

    def chosen_tools(self, choice: Fields, parallel: bool) -> ToolChoice:
        if choice.required_choice("type", [*_CALLABLE, "allowed_tools"]) != "allowed_tools":
            return ToolChoice("named", [self._named_by(choice)])
        names = [name for entry in choice.children("tools") for name in self._allowed_by(entry)]
        return ToolChoice(choice.choice("mode", ["auto", "required"]) or "auto", names, parallel)

    def call_item(self, call: ToolCall) -> Document:
        namespace, name = self._origins.get(call.name, _Origin(None, call.name))
        item = {"call_id": call.id, "name": name, **({"namespace": namespace} if namespace else {})}
        if call.name in self._custom:
            return {"type": "custom_tool_call", **item, "input": _free_text(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def _flatten(self, entry: Fields, namespace: str | None = None, note: str = "") -> Iterator[Tool]:
        kind = _kind(entry)
        if kind in _CALLABLE:
            yield self._function(entry, self._name(_Origin(namespace, read_name(entry))), note)
        elif kind == "namespace" and namespace is None:
            name, about = read_name(entry), entry.text("description")
            members = entry.children("tools")
            names = [self._name(_Origin(name, read_name(member))) for member in members if _kind(member) in _CALLABLE]
            for place, member in enumerate(members):  # only the first gets the namespace's description
                yield from self._flatten(member, name, f"{', '.join(names)}: {about}" if about and not place else "")
        else:
            leave_out_tool(kind)

    def _function(self, entry: Fields, name: str, note: str) -> Tool:
        description, values = entry.text("description"), entry.values | {"name": name}
        notes = [note] if note else []
        if _kind(entry) == "custom":
            self._custom.add(name)
            values["parameters"] = _FREE_TEXT
            if grammar := entry.child("format").text("definition"):
                warn_once(f"the model is shown the grammar of the tool {name!r:.80}, but is not held to it.")
                notes.append(f"The input must follow this grammar:\n{grammar}")
        if notes:
            values["description"] = "\n\n".join([description, *notes] if description else notes)
        return read_tool(Fields(values, entry.field))

    def _name(self, origin: _Origin) -> str:
        if origin not in self._flat_names:
            flat = origin.name
            while flat in self._origins:
                flat = f"{origin.namespace or 'functions'}__{flat}"
            self._flat_names[origin], self._origins[flat] = flat, origin
        return self._flat_names[origin]

    def _named_by(self, entry: Fields) -> str:
        origin = _Origin(entry.text("namespace") or None, read_name(entry))
        return self._flat_names.get(origin, origin.name)

    def _allowed_by(self, entry: Fields) -> list[str]:
        if _kind(entry) == "namespace":
            return [flat for origin, flat in self._flat_names.items() if origin.namespace == read_name(entry)]
        return [self._named_by(entry)] if _kind(entry) in _CALLABLE else []


def _kind(entry: Fields) -> str:
    return entry.text("type") or "function"


def _free_text(arguments: str) -> str:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if isinstance(text := json.loads(arguments)["input"], str):
            return text
    return arguments
