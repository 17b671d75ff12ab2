"""What a chat request demands of its reply: `response_format`, `tools`, `tool_choice` and `parallel_tool_calls`."""

import json

from deltafin.errors import InputError
from deltafin.server.body import Fields
from deltafin.text.rules import ReplyRules, Schema, Tool

MAX_SCHEMA_BYTES = 256 * 2**10
MAX_TOOLS = 1024


def read_rules(body: Fields) -> ReplyRules:
    tools = _tools(body)
    choice = body.get("tool_choice")
    parallel = body.flag("parallel_tool_calls", default=True)
    if isinstance(choice, dict):
        tools, choice, parallel = [_named_tool(body.child("tool_choice"), tools)], "required", False
    elif choice not in (None, "auto", "none", "required"):
        body.refuse("tool_choice", "auto, none, required or an object that names a function")
    if choice == "required" and not tools:
        raise InputError("`tool_choice` is required, but there is no tool to call; add `tools`.", "tool_choice")
    return ReplyRules(
        answer=_answer_schema(body.child("response_format")),
        tools=tools,
        choice=choice or "auto",
        parallel=parallel,
    )


def _tools(body: Fields) -> list[Tool]:
    declared = body.children("tools")
    for message in body.children("messages"):
        if message.get("role") in ("system", "developer"):  # K3 can be given more tools midway
            declared += message.children("tools")
    if len(declared) > MAX_TOOLS:
        raise InputError(f"There are {len(declared)} `tools`, over the limit of {MAX_TOOLS}; send fewer.", "tools")
    return list({tool.name: tool for tool in map(_tool, declared)}.values())


def _tool(entry: Fields) -> Tool:
    entry.choice("type", ["function"])
    function = entry.child("function")
    return Tool(_name(function), _schema(function, "parameters"), function.flag("strict"))


def _name(function: Fields) -> str:
    return function.text("name") or function.refuse("name", "a function's name")


def _named_tool(choice: Fields, tools: list[Tool]) -> Tool:
    choice.choice("type", ["function"])
    name = _name(choice.child("function"))
    for tool in tools:
        if tool.name == name:
            return tool
    raise InputError(f"`tool_choice` names {name!r:.80}, which is not in `tools`; declare it there.", "tool_choice")


def _answer_schema(response_format: Fields) -> Schema | None:
    if not response_format.values:
        return None
    kind = response_format.choice("type", ["text", "json_object", "json_schema"])
    if kind is None:
        response_format.refuse("type", "text, json_object or json_schema")
    if kind != "json_schema":
        return Schema({"type": "object"}, "response_format") if kind == "json_object" else None
    json_schema = response_format.child("json_schema")
    if json_schema.get("schema") is None:
        json_schema.refuse("schema", "a JSON Schema")
    return _schema(json_schema, "schema")


def _schema(parent: Fields, name: str) -> Schema:
    document, path = parent.child(name).values, parent.path(name)
    size = len(json.dumps(document, separators=(",", ":")))
    if size > MAX_SCHEMA_BYTES:
        raise InputError(f"`{path}` takes {size} bytes, over the limit of {MAX_SCHEMA_BYTES}; shorten it.", path)
    return Schema(document, path)
