"""A conversation on disk, as OpenAI messages.

It is written as a JSON list. It is also read as one message on each line (JSONL), or as a request's body.
A picture or a document is written as a data: URL, so that the file stands alone, and is also read from a path.
Markdown is written for people to read, and cannot be loaded again.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from deltafin.console import warn
from deltafin.errors import DeltafinError, InputError
from deltafin.files import atomic_write
from deltafin.text.attachments import with_files_read
from deltafin.text.files import MAX_TEXT_BYTES, display_name, folder_of, read_text, writing
from deltafin.text.parts import FILE_TYPES, PICTURE_TYPES, holder_of

Messages = list[dict[str, Any]]

_MOST_BYTES = 4 << 30  # of a plain file, which may hold hundreds of photos
_NOT_BLANK = re.compile(r"\S")
_EXAMPLE = '[{"role": "user", "content": "Hello!"}]'
_SPEAKERS = {"user": "You", "assistant": "Assistant", "system": "System", "developer": "System", "tool": "Tool result"}
_FENCE = re.compile(r"^( {0,3})(`{3,}(?=[^`\n]*$)|~{3,})(.*)$", re.MULTILINE)


def read_messages(path: str | os.PathLike[str]) -> Messages:
    """Checks the outline only; the chat dialect checks each message."""
    name = display_name(path)
    messages = _unwrap(_read_values(path), name)
    if not _are_messages(messages):
        raise DeltafinError(f"{name} is not a list of messages with roles; it should look like {_EXAMPLE}.")
    for index, message in enumerate(messages):
        if not message.keys() & {"content", "tool_calls", "tools", "images"}:  # it would be an empty message
            others = next((f", only {json.dumps(key):.40}" for key in message if key != "role"), "")
            raise DeltafinError(f'{name}: messages[{index}] has no "content"{others}; it should look like {_EXAMPLE}.')
    try:
        return with_files_read({"messages": messages}, folder_of(path))["messages"]
    except InputError as error:
        raise DeltafinError(f"{name}: {error}") from None


def is_saved_conversation(path: Path) -> bool:
    """Whether the file has the form that `write_messages` gives, so that replacing it loses no other kind of data."""
    values = _read_values(path)
    return len(values) == 1 and _are_messages(values[0])


def write_messages(path: Path, messages: Messages) -> None:
    text = json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
    with writing(path), atomic_write(Path(os.path.realpath(path)), private=True) as file:
        file.write(text.encode(errors="backslashreplace"))  # a lone surrogate becomes JSON's own escape


def _read_values(path: str | os.PathLike[str]) -> list[Any]:
    """Every JSON value in the file, one after another."""
    text = read_text(path, _MOST_BYTES if os.path.isfile(os.path.expanduser(path)) else MAX_TEXT_BYTES)
    values: list[Any] = []
    decoder = json.JSONDecoder(strict=False)  # people type line breaks inside strings
    position = len(text) - len(text.lstrip())
    try:
        while position < len(text) or not values:
            value, end = decoder.raw_decode(text, position)
            values.append(value)
            position = following.start() if (following := _NOT_BLANK.search(text, end)) else len(text)
    except json.JSONDecodeError as error:
        problem = f"{_cause(error)} at line {error.lineno}, column {error.colno}"
        raise DeltafinError(f"{display_name(path)} is not JSON ({problem}); it should look like {_EXAMPLE}.") from None
    except (ValueError, RecursionError):  # a number or a nesting too large for Python, which no message has
        return [None]
    return values


def _unwrap(values: list[Any], name: str) -> Any:
    """The messages, from any of the three forms."""
    if not any(isinstance(value, list) or _is_request(value) for value in values):
        return values
    if len(values) > 1:
        raise DeltafinError(f"{name} holds more than one conversation; keep one, which looks like {_EXAMPLE}.")
    if isinstance(values[0], list):
        return values[0]
    if others := sorted(values[0].keys() - {"messages"}):
        warn(f"only the messages of {name} are used, and not {', '.join(map(json.dumps, others)):.200}.")
    return values[0]["messages"]


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and "messages" in value and "role" not in value


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not rest:
        return "it is empty"
    if rest.startswith("```"):
        return "a Markdown fence"
    if rest.startswith(("//", "/*", "#")):
        return "a comment"
    if (before + rest[:1]).endswith((",]", ",}")):
        return "a comma before the bracket"
    return error.msg.removesuffix(" at")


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


def _text_of(part: dict[str, Any]) -> str:
    if part.get("type") in FILE_TYPES:
        name = part.get("title") or holder_of(part).get("filename") or "without a name"
        return f"\n\n[the document {_plain(name)}]\n\n"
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
