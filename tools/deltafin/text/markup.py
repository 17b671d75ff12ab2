"""The spelling that a prompt and a reply share: tags, their attributes, and the arguments of a tool call."""

import json
import re
from typing import Any, NamedTuple, NoReturn

from deltafin.errors import InputError
from deltafin.text.tokenizer import Tokenizer

_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}  # by first character
_NEXT_TOKEN = re.compile(r"[^ \t\r\n,:]")  # in JSON that is known to be well formed


class Argument(NamedTuple):
    key: str
    type: str  # string, number, boolean, null, object or array
    text: str  # a string's bare characters, or any other value's JSON


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def header(tokenizer: Tokenizer, tag: str, **attributes: str) -> list[int]:
    """The ids that follow OPEN or CLOSE, up to and including SEP. Each segment is encoded alone."""
    segments = [part for key, value in attributes.items() for part in (f" {key}", '="', escape(value), '"')]
    return [*tokenizer.encode_each(tag, *segments), tokenizer.sep]


def opening(tokenizer: Tokenizer, tag: str, **attributes: str) -> list[int]:
    return [tokenizer.open, *header(tokenizer, tag, **attributes)]


def closing(tokenizer: Tokenizer, tag: str) -> list[int]:
    return [tokenizer.close, *header(tokenizer, tag)]


def parse_header(text: str) -> tuple[str, dict[str, str]]:
    """`call tool="f" index="1"` as its tag and its attributes."""
    attributes = re.findall(r' ([^\s="]+)="([^"]*)"', text)
    tag = text.split(maxsplit=1)[0] if text.strip() else ""
    return tag, {key: unescape(value) for key, value in attributes}


def dump_json(value: Any, field: str, **options: Any) -> str:
    """`json.dumps` for a request's value, which a caller in Python may have made of anything."""
    try:
        return json.dumps(value, **options)
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"`{field}` must be plain JSON data that is not nested too deeply.", field) from None


def split_arguments(source: str) -> list[Argument] | None:
    """The members of the JSON object that `source` starts with, each value as written. None if there is none."""
    source, decoder = source.lstrip(" \t\r\n"), _decoder(strict=False)
    try:
        if not isinstance(decoder.raw_decode(source)[0], dict):
            return None
    except (ValueError, RecursionError):
        return None
    tokens, end = [], 1  # keys and values by turns, each with its text
    while (found := _NEXT_TOKEN.search(source, end)) and found[0] != "}":
        value, end = decoder.raw_decode(source, found.start())
        tokens.append((value, source[found.start() : end]))
    return [
        Argument(key, _TYPES.get(text[0], "number"), value if isinstance(value, str) else text)
        for (key, _), (value, text) in zip(tokens[::2], tokens[1::2], strict=True)
    ]


def join_arguments(arguments: list[Argument]) -> str:
    """Always valid JSON: a value that is not what its type claims becomes a string."""
    members = []
    for key, kind, text in arguments:
        value = text if kind != "string" and _is_json(text) else json.dumps(text, ensure_ascii=False)
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
    return "{" + ", ".join(members) + "}"


def _decoder(strict: bool) -> json.JSONDecoder:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    # Only a number's text is used, and int() refuses a very long one.
    return json.JSONDecoder(strict=strict, parse_constant=refuse, parse_int=float)


def _is_json(text: str) -> bool:
    try:
        _decoder(strict=True).decode(text)
    except (ValueError, RecursionError):
        return False
    return True
