"""A conversation as a Markdown document, for people to read. The JSON form is the one that can be loaded again."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from deltafin.text.picture_parts import PICTURE_TYPES

_SPEAKERS = {"user": "You", "assistant": "Assistant", "system": "System", "developer": "System", "tool": "Tool result"}
_FENCE = re.compile(r"^( {0,3})(`{3,}(?=[^`\n]*$)|~{3,})(.*)$", re.MULTILINE)


def as_markdown(messages: Iterable[Mapping[str, Any]], title: str | None = None) -> str:
    """`messages` are OpenAI's. What people and the model wrote is usually Markdown already, so it stays as it is."""
    blocks = [f"# {_plain(title)}"] if title and title.strip() else []
    for message in messages:
        blocks += filter(None, _blocks(message))
    return "".join(f"{block}\n\n" for block in blocks).removesuffix("\n")


def _blocks(message: Mapping[str, Any]) -> Iterator[str]:
    role, content = message["role"], message.get("content") or ""
    parts = [{"text": content}] if isinstance(content, str) else content
    thoughts = [part.get("text") or "" for part in parts if part.get("type") == "reasoning"]
    text = "".join(_text_of(part) for part in parts if part.get("type") != "reasoning")
    yield f"## {_SPEAKERS.get(role) or _plain(role)}"
    if reasoning := (message.get("reasoning_content") or message.get("reasoning") or "".join(thoughts)).strip():
        yield "\n".join(f"> {line}".rstrip() for line in ["**Reasoning**", "", *reasoning.splitlines()])
    yield _fenced(text) if role == "tool" else _with_fences_closed(text.strip("\n"))
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments") or "{}"
        yield f"Calls **{_plain(function['name'])}**:"
        yield _fenced(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False), "json")


def _text_of(part: Mapping[str, Any]) -> str:
    return "\n\n[a picture]\n\n" if part.get("type") in PICTURE_TYPES else part.get("text") or ""


def _plain(text: str) -> str:
    """On one line, with nothing that would be read as markup."""
    return re.sub(r"[\\`*_\[\]<>#&~]", r"\\\g<0>", " ".join(text.split()))


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _with_fences_closed(text: str) -> str:
    """A reply that was stopped inside a code block would otherwise swallow the rest of the document."""
    closing = ""
    for indent, fence, rest in _FENCE.findall(text):
        if not closing:
            closing = indent + fence
        elif fence.startswith(closing.lstrip()) and not rest.strip():
            closing = ""
    return f"{text}\n{closing}" if closing else text
