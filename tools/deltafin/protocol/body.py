"""A request's JSON: parsed within limits, kept exactly as it came, and read field by field.

A null field counts as absent. Each refusal names its field.
"""

import json
import math
import numbers
import sys
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from deltafin import memory
from deltafin.errors import InputError
from deltafin.protocol.errors import TOO_LARGE
from deltafin.text.parts import FILE_TYPES, PICTURE_TYPES, base64_of, url_of
from deltafin.text.tokenizer import CHARACTER_BYTES

Document = dict[str, Any]  # a JSON object

MAX_TEXT_BYTES = 16 * 2**20  # beside its files; K3's whole context is about 4 MB of English
MAX_DEPTH = 100
MAX_BRACKETS = 500_000  # parsing millions of tiny lists would hold every other thread up
VALUE_BYTES = 80  # of a parsed number or short string; an object takes three times that
_PART_LISTS = ("messages", "system", "input", "content", "output")  # in any API
_TOO_LARGE = f"The body holds over {MAX_TEXT_BYTES // 2**20} MiB beside its pictures and documents; send a smaller one."
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep; flatten it."


def to_json(document: Any) -> bytes:
    """ASCII only: lone surrogates survive, and no client can take U+2028 for the end of an event's line."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


class _Body(dict[str, Any]):
    """Unlike a plain dict, it can have a reservation tied to it."""


def parse_body(raw: bytes) -> "Fields":
    """The memory for its values and for tokenizing its text is reserved for as long as the result's `values` live."""
    brackets, commas = raw.count(b"[") + raw.count(b"{"), raw.count(b",")
    if brackets > MAX_BRACKETS:
        raise InputError(f"The body has over {MAX_BRACKETS} opening brackets; send a smaller one.")
    if len(raw) > MAX_TEXT_BYTES and 2 * commas > MAX_TEXT_BYTES:  # each value takes far more, once parsed
        raise InputError(_TOO_LARGE, code=TOO_LARGE)
    held = memory.reserve(VALUE_BYTES * (commas + 3 * brackets), "The request's text")
    try:
        document = json.loads(raw)
    except RecursionError:
        raise InputError(f"The body {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"The body is not valid JSON ({error}); send one JSON object in UTF-8.") from None
    if not isinstance(document, dict):
        raise InputError("The body is not a JSON object; send one, with the request's fields in it.")
    for name, value in document.items():
        _check_tree(name[:80], value)
    encoded = [*map(_encoded, file_parts(document)), document.get("file")]  # the chat page's upload has `file`
    files = sum(len(text) for text in encoded if isinstance(text, str))
    if len(raw) > MAX_TEXT_BYTES and _text_length(document) - files > MAX_TEXT_BYTES:
        raise InputError(_TOO_LARGE, code=TOO_LARGE)
    held.resize(max(held.nbytes, CHARACTER_BYTES * min(len(raw) - files, MAX_TEXT_BYTES)))
    held.tie(body := _Body(document))
    return Fields(body)


def document_bytes(value: Any) -> int:
    """About the memory that parsed JSON takes."""
    if isinstance(value, dict | list):
        return 3 * VALUE_BYTES + sum(map(document_bytes, value.values() if isinstance(value, dict) else value))
    return sys.getsizeof(value)


def _text_length(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_length, [*value, *value.values()] if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def file_parts(value: Document) -> Iterator[Document]:
    """Pictures and documents, only where a message has parts. In a call's arguments or a schema, they become text."""
    source = value["source"] if isinstance(value.get("source"), dict) else {}
    for parts in filter(lambda each: isinstance(each, list), [*map(value.get, _PART_LISTS), source.get("content")]):
        for part in (each for each in parts or () if isinstance(each, dict)):
            if part.get("type") in (*PICTURE_TYPES, *FILE_TYPES):
                yield part
            yield from file_parts(part)


def _encoded(part: Document) -> Any:
    return base64_of(part) or (url_of(part) if part["type"] in PICTURE_TYPES else None)


def _check_tree(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        if any(type(item) is float and not math.isfinite(item) for item in level):
            raise InputError(f"`{name}` holds NaN or an infinity, which JSON lacks; send finite numbers.", name)
        containers = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        level = [child for container in containers for child in container]
        if not level:
            return
    raise InputError(f"`{name}` {_TOO_DEEP}", name)


def _is_number(value: Any) -> bool:
    """A body that was made in Python may hold numpy's numbers."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Fields:
    """One object of a request. It remembers what was read, so that the rest can be reported as having no effect."""

    def __init__(self, values: dict[str, Any], field: str = "") -> None:
        self.values = values
        self.field = field  # such as messages[2]; empty for the body itself
        self._read: set[str] = set()
        self._children: dict[str, Fields] = {}

    def get(self, name: str) -> Any:
        self._read.add(name)
        return self.values.get(name)

    def path(self, name: str) -> str:
        return f"{self.field}.{name}" if self.field else name

    def skip(self, *names: str) -> None:
        """These change neither the answer nor its cost."""
        self._read.update(names)

    def unread(self) -> list[str]:
        """The fields that are given and that nothing has asked for, here and in each `child`."""
        own = [self.path(name) for name, value in self.values.items() if value is not None and name not in self._read]
        return own + [path for child in self._children.values() for path in child.unread()]

    def refuse(self, name: str, wanted: str) -> NoReturn:
        """Say what kind of value came, and show no string that may be a prompt."""
        value = self.get(name)
        kinds = {str: "a string", list: "a list", dict: "an object", type(None): "missing"}
        is_shown = isinstance(value, int | float) or (isinstance(value, str) and name in ("type", "role"))
        found = json.dumps(value)[:60] if is_shown else kinds.get(type(value), "of another type")
        raise InputError(f"`{self.path(name)}` must be {wanted} (it is {found}).", self.path(name))

    def _typed(self, name: str, kind: type, wanted: str) -> Any:
        value = self.get(name)
        return value if value is None or isinstance(value, kind) else self.refuse(name, wanted)

    def switch(self, name: str) -> bool | None:
        return self._typed(name, bool, "true or false")

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.switch(name)
        return default if value is None else value

    def text(self, name: str) -> str | None:
        return self._typed(name, str, "a string")

    def required_text(self, name: str) -> str:
        text = self.text(name)
        return self.refuse(name, "a string") if text is None else text

    def required_choice(self, name: str, options: Collection[str]) -> str:
        value = self.get(name)
        if not (isinstance(value, str) and value in options):
            self.refuse(name, f"one of {', '.join(options)}")
        return value

    def choice(self, name: str, options: Collection[str]) -> str | None:
        return None if self.get(name) is None else self.required_choice(name, options)

    def integer(self, name: str, least: int | None = None, most: int | None = None) -> int | None:
        wanted = "a whole number" + ("" if least is None else f" from {least} {'up' if most is None else f'to {most}'}")
        value = self.get(name)
        if value is None:
            return None
        is_whole = _is_number(value) and value % 1 == 0  # some languages write every number with a point
        if not is_whole or (least is not None and value < least) or (most is not None and value > most):
            self.refuse(name, wanted)
        return int(value)

    def number(self, name: str, least: float, most: float, default: float) -> float:
        value = self.get(name)
        if value is None:
            return default
        if not _is_number(value) or not least <= value <= most:
            self.refuse(name, f"a number from {least} to {most}")
        return float(value)

    def document(self, name: str) -> dict[str, Any] | None:
        """An object that is taken whole, such as a schema."""
        return self._typed(name, dict, "an object")

    def child(self, name: str) -> "Fields":
        """The object under `name`; an empty one if it is absent."""
        if name not in self._children:
            self._children[name] = Fields(self.document(name) or {}, self.path(name))
        return self._children[name]

    def children(self, name: str) -> list["Fields"]:
        items = self._typed(name, list, "a list of objects") or []
        if not all(isinstance(item, dict) for item in items):
            self.refuse(name, "a list of objects only")
        return [Fields(item, f"{self.path(name)}[{index}]") for index, item in enumerate(items)]
