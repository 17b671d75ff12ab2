"""What a dialect is, and the parts of a conversation that all of them read alike: content, tools and formats."""

import base64
import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.pictures.reader import base64_bytes, data_url_bytes, format_of
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.errors import ApiError
from deltafin.protocol.options import refuse_lacking
from deltafin.protocol.parsing import ParsedRequest, RequestParser
from deltafin.text.conversation import File, Image, JsonFormat, Part, Schema, Text, Tool, ToolChoice, Unreadable
from deltafin.text.markup import dump_json
from deltafin.text.parts import FILE_TYPES, PICTURE_TYPES, holder_of, is_data_url, is_low_detail, url_of

Encoded = TypeVar("Encoded", Image, File)

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}  # OpenAI's
MAX_SCHEMA_BYTES = 256 * 2**10
_MOST_NAMED = 20  # fields without effect, in one line of the log
_NOT_FETCHED = "Deltafin fetches no URL and opens no path for a request; send the file itself, as a base64 data: URL"
_NOT_READ = "Deltafin reads only text, pictures and documents; send its text, or leave it out"
_NOT_UPLOADED = "its `file_id` names no upload that is here; upload it to this server, or send the file itself"
_TEXTS = (None, "text", "input_text", "output_text", "refusal")
_LIKE_CONTENT = re.compile(r"(?i)con?te?n?t|text|parts|message|value|body|prompt|output|result")
# Fields that never change an answer, so the log does not name them: labels, and hints for caching and billing.
_BOOKKEEPING = (
    "user",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "cache_control",
)


@dataclass(frozen=True)
class Dialect:
    path: str
    id_prefix: str
    parse: Callable[..., ParsedRequest]  # takes the parser and the body
    error: Callable[[ApiError], Document]

    def read(self, parser: RequestParser, body: Fields, **more: Any) -> ParsedRequest:
        """Parse. Of the fields that were not read, refuse those that change an answer, and name the rest in the log."""
        parsed = self.parse(parser, parser.fill_uploads(body), **more)
        parsed = replace(parsed, id=self.id_prefix + uuid.uuid4().hex, model=parser.model, stream=body.flag("stream"))
        body.skip(*_BOOKKEEPING)
        refuse_lacking(body, self.path)
        if unread := body.unread():
            names = ", ".join(json.dumps(name[:80]) for name in sorted(unread)[:_MOST_NAMED])
            warn_once(f"{self.path} does not support {names}, so the answer is written without.")
        return parsed


def leave_out_tool(kind: object) -> None:
    """For a tool that a provider would run itself, such as a web search."""
    warn_once(f"a tool of the type {kind!r:.80} is left out, because the model can call only functions.")


def leave_out(part: Fields) -> None:
    """For an item or a block of a history that only another provider can read."""
    warn_once(f"an item or block of the type {part.get('type')!r:.80} is left out, because the model cannot read it.")


def check_content(entry: Fields, name: str = "content", may_be_empty: bool = False) -> None:
    """Refuse a message that has some other key in place of its content. Call it once the known keys have been read.

    An assistant's `may_be_empty`, and clients keep much in it, so there only a key that sounds like content counts.
    """
    entry.skip("id", "type", "status", "name", *_BOOKKEEPING)
    for path in entry.unread() if entry.get(name) is None else ():
        key = path.removeprefix(f"{entry.field}.")
        if entry.values.get(key) and (not may_be_empty or _LIKE_CONTENT.match(key)):
            raise InputError(f"`{entry.field}` has `{key:.80}` and no `{name}`; put its text in `{name}`.", path[:200])


def read_images(entry: Fields) -> list[Part]:
    """Ollama's pictures, which stand beside a message's content and come before it."""
    given = entry.get("images") or []
    if isinstance(given, list) and all(isinstance(each, dict) for each in given):  # as OpenRouter has them
        return [read_part(part) for part in entry.children("images")] if given else []
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        entry.refuse("images", "a list of pictures in base64")
    return [_decoded(Image(b"", f"{entry.path('images')}[{index}]"), text) for index, text in enumerate(given)]


def read_entries(body: Fields) -> list[Fields]:
    if entries := body.children("messages"):
        return entries
    state = "missing" if body.get("messages") is None else "empty"
    raise InputError(f"`messages` is {state}; give at least one message.", "messages")


def read_blocks(parent: Fields, name: str = "content") -> list[Fields]:
    """Content in its long form, as a list of parts. It may also be a string or null."""
    content = parent.get(name)
    if isinstance(content, list):
        return parent.children(name)
    if not isinstance(content, str | None):
        parent.refuse(name, "a string, a list of parts or null")
    return [Fields({"type": "text", "text": content}, parent.path(name))] if content else []


def read_parts(parent: Fields, name: str = "content", from_tool: bool = False) -> list[Part]:
    return [read_part(block, from_tool) for block in read_blocks(parent, name)]


def read_part(part: Fields, from_tool: bool = False) -> Part:
    """What a tool returned cannot be corrected by the client, so an unreadable part of it becomes a note."""
    kind = part.text("type")
    if kind in (*PICTURE_TYPES, *FILE_TYPES):
        if found := (_read_image(part) if kind in PICTURE_TYPES else _read_file(part, from_tool)):
            return found
        what = "an image" if kind in PICTURE_TYPES else "a file"
        problem = _NOT_UPLOADED if holder_of(part.values).get("file_id") else _NOT_FETCHED
    elif kind in _TEXTS or isinstance(part.get("text"), str):
        return Text(part.required_text("refusal" if kind == "refusal" else "text"))
    else:
        what, problem = f"a part of the type {kind!r:.80}", _NOT_READ
    unreadable = Unreadable(what, problem, part.field)
    return unreadable.as_note(from_tool=True) if from_tool else unreadable


def _read_file(part: Fields, from_tool: bool) -> File | Image | None:
    """None if the part only says where the file is. The bytes tell its kind, not its name or its media type."""
    holder = next((part.child(key) for key in ("file", "source") if part.document(key) is not None), part)
    name = part.text("title") or holder.text("filename") or ""
    file = File(name, b"", part.field, from_tool=from_tool, context=part.text("context") or "")
    if holder.get("type") == "text":
        return replace(file, data=holder.required_text("data").encode(errors="replace"))
    text = holder.text("data" if holder.get("type") == "base64" else "file_data")
    if text is None or "://" in text[:16]:
        return None
    file = _decoded(file, text)
    return Image(file.data, part.field) if format_of(file.data) else file


def _read_image(part: Fields) -> Image | None:
    """None if the part only says where the picture is."""
    if (source := part.child("source")).get("type") == "base64":  # the bytes tell the format, not `media_type`
        return _decoded(Image(b"", part.field), source.required_text("data"))
    url = url_of(part.values)
    return _decoded(Image(b"", part.field, is_low_detail(part.values)), url) if is_data_url(url) else None


def _decoded(empty: Encoded, text: str) -> Encoded:
    """With the bytes in `text`, or else with its `fault`."""
    decode = data_url_bytes if is_data_url(text) else base64_bytes
    try:
        return replace(empty, data=decode(text, empty.label, empty.field))
    except InputError as error:
        return replace(empty, fault=str(error))


def read_tool_choice(body: Fields, read_object: Callable[[Fields, bool], ToolChoice]) -> ToolChoice:
    """OpenAI's APIs differ only in the form of an object. `read_object` is also told whether calls may be parallel."""
    given, parallel = body.get("tool_choice"), body.flag("parallel_tool_calls", default=True)
    if isinstance(given, dict):
        return read_object(body.child("tool_choice"), parallel)
    if given not in (None, "auto", "none", "required"):
        body.refuse("tool_choice", "auto, none, required or an object that names a function")
    return ToolChoice(given or "auto", parallel=parallel)


def read_arguments(call: Fields, name: str = "arguments") -> str:
    """A call's arguments as JSON text. A string is kept as it is, since that is how the model wrote it."""
    arguments = call.get(name)
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    if not isinstance(arguments, dict):
        call.refuse(name, "an object, or a string that holds one")
    return dump_json(arguments, call.path(name), ensure_ascii=False)


def read_free_text(call: Fields) -> str:
    """The arguments in a call of a `custom` tool, which K3 knows as a function of one string."""
    return json.dumps({"input": call.required_text("input")}, ensure_ascii=False)


def read_tool(entry: Fields, schema_name: str = "parameters") -> Tool:
    """From an object with `name`, `description`, a schema and `strict`. It is shown as a chat request would have it."""
    keys = {"name": "name", "description": "description", "parameters": schema_name, "strict": "strict"}
    function = {key: entry.get(given) for key, given in keys.items() if entry.get(given) is not None}
    declaration = {"type": "function", "function": function}
    return Tool(read_name(entry), read_schema(entry, schema_name), entry.flag("strict"), declaration, entry.field)


def read_name(function: Fields) -> str:
    return function.text("name") or function.refuse("name", "a function's name")


def read_schema(parent: Fields, name: str, required: bool = False) -> Schema:
    document, path = parent.document(name), parent.path(name)
    if document is None and required:
        parent.refuse(name, "a JSON Schema")
    size = len(dump_json(document, path, separators=(",", ":")))
    if size > MAX_SCHEMA_BYTES:
        raise InputError(f"`{path}` takes {size} bytes, over the limit of {MAX_SCHEMA_BYTES}; shorten it.", path)
    return Schema({"additionalProperties": False} if document is None else document, path)  # a tool with no parameters


def read_format(wanted: Fields, schema_under: str | None = None) -> JsonFormat | None:
    """OpenAI's `response_format`. Chat completions hold its schema one level down, under `schema_under`."""
    kind = wanted.required_choice("type", ["text", "json_object", "json_schema"]) if wanted.values else "text"
    if kind != "json_schema":
        return JsonFormat(wanted.field) if kind == "json_object" else None
    wrapper = wanted.child(schema_under) if schema_under else wanted
    wrapper.skip("name")
    schema = read_schema(wrapper, "schema", required=True)
    if about := wrapper.text("description"):  # the model is shown only the schema
        own = schema.document.get("description")
        schema = replace(schema, document=schema.document | {"description": f"{about}\n\n{own}" if own else about})
    return JsonFormat(wanted.field, schema, wrapper.flag("strict", default=True))


def encode_reasoning(prefix: str, reasoning: str) -> str:
    """For a field that providers encrypt, and that clients send back unread. This hides nothing."""
    return prefix + base64.b64encode(reasoning.encode()).decode()


def decode_reasoning(prefix: str, encoded: str) -> str:
    """Empty for what another provider has encrypted, and for what is ours but damaged."""
    try:
        if encoded.startswith(prefix):
            return base64.b64decode(encoded.removeprefix(prefix), validate=True).decode()
    except ValueError:
        warn_once("the reasoning of an earlier turn did not come back as this server sent it, so it is left out.")
    return ""
