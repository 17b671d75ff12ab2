"""A batch's input file as rows, and those as tasks. A row becomes a request's body, whose gaps the options fill.

Every row is checked before any is run, and all the bad ones are named.
"""

import csv
import functools
import hashlib
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from deltafin import console, memory
from deltafin.errors import DeltafinError, InputError
from deltafin.loaded import LoadedModel
from deltafin.pictures.picture import Picture
from deltafin.protocol import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from deltafin.protocol.body import parse_body
from deltafin.protocol.parsing import ParsedRequest
from deltafin.settings import DEFAULT_EFFORT, EFFORTS
from deltafin.text.attachments import with_files_read
from deltafin.text.files import MAX_TEXT_BYTES, display_name, folder_of, read_text
from deltafin.text.message_files import Messages
from deltafin.text.parts import is_data_url

URLS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_REQUEST_KEYS = {"body", "params", "messages", "prompt"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no text file holds
_HEADER_WITHIN = 20  # lines, since a title and notes may stand above it
_TEXT_COLUMNS = ("system", "reasoning_effort", "image", "document")
_NUMBER_COLUMNS = ("max_tokens", "temperature", "top_p", "seed")
_ALIASES = {"id": "custom_id", "max_new": "max_tokens", "system_prompt": "system"}
_COLUMNS = {"prompt", "custom_id", *_TEXT_COLUMNS, *_NUMBER_COLUMNS, *_ALIASES}
_QUOTED = re.compile(r' *"((?:[^"]|"")*+)" *')
MOST_NAMED = 50  # bad rows
_MOST_NOTICES = 3
_BASE64 = re.compile(r'(;base64,|"(?:file_)?data": ")[\w+/=-]{100,}')
# Where the other APIs have the command's options, if not under a chat completion's name.
_PLACES = {
    RESPONSES: {
        "system": "instructions",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "think_tokens": "reasoning.max_tokens",
    },
    MESSAGES: {"reasoning_effort": "output_config.effort", "think_tokens": "thinking.budget_tokens"},
}

Say = Callable[[str], None]


@dataclass
class Row:
    line: int
    body: dict[str, Any] = field(default_factory=dict)
    custom_id: str | None = None
    url: str | None = None  # None: the body and the command's options decide
    fault: str | None = None
    name: str = ""  # its `custom_id`, or else its number
    unnamed: dict[str, Any] | None = None  # set if its `id` names it: version 1 numbered it, and left this in its body


class _Header(NamedTuple):
    line: int
    delimiter: str
    is_sure: bool  # False if it could as well be a title or a prompt


@dataclass(frozen=True)
class Defaults:
    chat: bool  # whether a bare prompt is a user's message
    earlier: Messages  # the turns before such a message
    fields: dict[str, Any]  # of a request's body


@dataclass(frozen=True)
class RowTask:
    line: int
    custom_id: str
    id: str  # "batch_req_", a digest of the request, "_" and a digest of the model
    prompt: str  # as a table shows it
    parsed: ParsedRequest
    request_ids: tuple[str, ...]  # `id` without the model, and what version 1 called it if that differs
    other_efforts: dict[str, str]  # what `id` without the model would be under another K3_EFFORT, with that value


# From a file to rows


def read_rows(path: str) -> list[Row]:
    return list(rows_in(read_text(path), display_name(path), Path(path).suffix.lower()))


def rows_in(text: str, name: str, suffix: str, say: Say = console.say) -> Iterator[Row]:
    """The `suffix` of a file's name says what kind it is. With any other, its first line does.

    `say` is told what was guessed or left out.
    """
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    is_table = suffix in _TABLE_SUFFIXES
    if suffix in _JSON_SUFFIXES or (not is_table and _starts_with_request(text)):
        rows = _json_rows(text, functools.cache(say))  # every row may have the same to say
    elif header := _find_header(lines, is_table, name, say):
        rows = _table_rows(text, header, name, say)
    elif is_table and lines:
        raise DeltafinError(f"{name} has no column named `prompt`; put that word above the prompts.")
    else:
        rows = (Row(number, {"prompt": line}) for number, line in lines)
    named, row = dict[str, Row](), None
    for number, row in enumerate(rows, 1):
        row.name = row.custom_id or f"request-{number}"
        if not row.fault and (other := named.setdefault(row.name, row)) is not row:
            row.fault = f"Its custom_id is also that of line {other.line}; give each row its own."
        yield row
    if row is None:
        raise DeltafinError(f"{name} holds no prompt; put one on each line.")


def _starts_with_request(text: str) -> bool:
    try:
        first = json.JSONDecoder(strict=False).raw_decode(text.lstrip().removeprefix("[").lstrip())[0]
    except (ValueError, RecursionError):
        return False
    is_list = not text.lstrip().startswith("[") or isinstance(_json(text), list)
    return is_list and isinstance(first, dict) and bool(first.keys() & _REQUEST_KEYS)


def _json_rows(text: str, say: Say) -> Iterator[Row]:
    """One value after another: a line each, or spread over lines by an editor, or inside one list."""
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s,\ufeff]*")
    start, end = (text.index("[") + 1, text.rindex("]")) if isinstance(_json(text), list) else (0, len(text))
    line, counted = 1, 0
    while (start := gap.match(text, start).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply").removesuffix(" at")
            yield Row(line, fault=f'It is not JSON ({cause}); write a row as {{"prompt": "..."}}.')
            start = following if (following := text.find("\n{", start)) >= 0 else end
        else:
            yield _json_row(line, value, say)


def _json_row(line: int, value: Any, say: Say) -> Row:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict) or not value.keys() & _REQUEST_KEYS:
        return Row(line, fault='It is no request; give it "messages", "prompt" or "body".')
    holder = next((key for key in ("body", "params") if key in value), None)  # OpenAI's and Anthropic's
    body = value[holder] if holder else {key: value[key] for key in value.keys() - {"custom_id", "url"}}
    if not isinstance(body, dict):
        return Row(line, fault=f"`{holder}` must be an object.")
    if holder and (others := sorted(value.keys() - {holder, "custom_id", "id", "url", "method"})):
        say(f"{', '.join(map(json.dumps, others)):.200} beside `{holder}` is not used.")
    url = MESSAGES if holder == "params" else None
    if value.get("url") is not None:
        path = re.sub(r"^(https?://[^/]*)?/?(v1/)?|/*(\?.*)?$", "", str(value["url"]).strip())
        if (url := f"/v1/{path}") not in URLS:
            return Row(line, fault=f"`url` must be one of {', '.join(URLS)}.")
    key = "id" if value.get("custom_id") is None else "custom_id"
    if type(custom_id := value.get(key)) not in (str, int, type(None)):
        return Row(line, fault=f"`{key}` must be a string.")
    if custom_id is None or key == "custom_id":
        return Row(line, body, None if custom_id is None else str(custom_id), url)
    own = body if holder else {name: item for name, item in body.items() if name != "id"}
    return Row(line, own, str(custom_id), url, unnamed={} if holder else {"id": custom_id})


def _find_header(lines: list[tuple[int, str]], is_table: bool, file: str, say: Say) -> _Header | None:
    """The first line that names a `prompt` column. If that could be a title, a later one that could not is taken."""
    found = list(filter(None, (_header(lines, index) for index in range(min(len(lines), _HEADER_WITHIN)))))
    if not is_table and not (found and found[0].line == lines[0][0]):
        return None
    header = next((each for each in found if each.is_sure), found[0] if found else None)
    if not is_table and found[0].delimiter != _NO_DELIMITER and not found[0].is_sure:
        say(f"{file} is read as a prompt on each line; if it is a table, give it a name that ends in .csv.")
        return None
    if header and (header.line != lines[0][0] or not is_table):
        say(f"{file} is read as a table, whose prompts start below its header in line {header.line}.")
    return header


def _header(lines: list[tuple[int, str]], index: int) -> _Header | None:
    number, line = lines[index]
    for delimiter in _NO_DELIMITER + _DELIMITERS:  # a lone column's commas and semicolons are text
        names = {_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}
        if "prompt" in names:
            is_prose = delimiter != "\t" and f"{delimiter} " in line
            below = [text for _, text in lines[index + 1 : index + 2]]
            has_columns = any(delimiter in text or '"' in text for text in below) and len(names) > 1 and not is_prose
            return _Header(number, delimiter, has_columns or len(names & _COLUMNS) > 1)
    return None


def _table_rows(text: str, header: _Header, file: str, say: Say) -> Iterator[Row]:
    names = None
    for line, cells in _records(text.split("\n", header.line - 1)[-1], header):
        if cells is None:
            yield Row(line, fault="A quotation mark does not pair up; quote the cell, and double the marks inside it.")
        elif names is None:
            names = [_column_name(cell) for cell in cells]
            if twice := [name for name in names if name in _COLUMNS and names.count(name) > 1]:
                yield Row(line, fault=f"Two columns are named `{twice[0]}`; rename one.")
            if unused := [json.dumps(name, ensure_ascii=False) for name in names if name and name not in _COLUMNS]:
                say(f"These columns of {file} are not used: {', '.join(unused):.200}.")
        elif list(map(_column_name, cells)) == names:
            say(f"Line {line} of {file} repeats the header, and is skipped.")
        elif any(cell.strip() for cell in cells):
            yield _table_row(line, names, cells)


def _records(text: str, header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each with its line. A record that is not CSV was typed by hand, so its paired quotation marks are text."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    stream, line, delimiter = io.StringIO(text), header.line, header.delimiter
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=delimiter != _NO_DELIMITER, strict=True)
    while (start := stream.tell()) < len(text):
        try:
            yield line, next(reader)
        except csv.Error:
            stream.seek(start)
            typed = stream.readline().removesuffix("\n").split(delimiter)
            cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(cell)) else cell.lstrip(" ") for cell in typed]
            yield line, None if any(cell.count('"') % 2 for cell in typed) else cells
        line += text.count("\n", start, stream.tell())


def _table_row(line: int, names: list[str], cells: list[str]) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        return Row(line, fault="It has more cells than the header; put quotes around a cell that holds the separator.")
    filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}
    filled = {_ALIASES.get(name, name): cell for name, cell in filled.items() if _ALIASES.get(name) not in filled}
    if "prompt" not in filled:
        return Row(line, fault="Its prompt is empty; fill it in, or delete the row.")
    body: dict[str, Any] = {name: filled[name] for name in ("prompt", *_TEXT_COLUMNS) if name in filled}
    if "reasoning_effort" in body:
        body["reasoning_effort"] = body["reasoning_effort"].strip().lower()
    for name in filled.keys() & _NUMBER_COLUMNS:
        if (number := _number(filled[name].strip(), whole=name in ("max_tokens", "seed"))) is None:
            return Row(line, fault=f"Its {name} is {filled[name]!r:.40}; write a plain number, such as 1000 or 0.7.")
        body[name] = number
    return Row(line, body, filled.get("custom_id", "").strip() or None)


def _number(text: str, whole: bool) -> float | None:
    """A decimal comma is read as one. "1,000" and "1.000" are not taken for a count, since they may mean 1."""
    if whole:
        return int(match[1]) if (match := re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?", text)) else None
    is_number = re.fullmatch(r"[0-9]{0,3}[.,]?[0-9]{1,20}([eE][+-]?[0-9]{1,2})?", text)
    return float(text.replace(",", ".")) if is_number else None


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


# From rows to tasks


def make_tasks(rows: list[Row], file: str, defaults: Defaults, model: LoadedModel) -> list[RowTask]:
    """`file` is the one that the rows came from. They may name other files by their paths, starting from its folder."""
    tasks, faults, folder = list[RowTask](), [], folder_of(file)
    # Rows of text take no time, but a photo takes a good part of a second.
    with console.progress("Checking", len(rows), "row", delay=2, leave=False) as bar:
        for number, row in enumerate(rows, 1):
            try:
                tasks.append(_task(row, number, folder, defaults, model))
            except InputError as error:
                if error.code == memory.BUSY:  # every later row would wait in vain too
                    problem = f"The rows of {display_name(file)} above line {row.line} fill the memory"
                    raise DeltafinError(f"{problem}; split the file there, or raise K3_RAM_GB.") from None
                faults.append((row.line, str(error)))
            bar.update()
    refuse_bad_rows(file, faults)
    _report_shrinking(tasks)
    return tasks


def _task(row: Row, number: int, folder: Path, defaults: Defaults, model: LoadedModel) -> RowTask:
    url, given = request_of(row, defaults)
    body = with_files_read(given, folder)
    parsed = model.parse(url, parse_body(json.dumps(body).encode()))
    as_version_1 = [] if row.unnamed is None else [[f"request-{number}", url, body | row.unnamed]]
    ids = [_request_ids(request, model, parsed) for request in ([row.name, url, body], *as_version_1)]
    own = tuple(by_effort.pop(parsed.default_effort or DEFAULT_EFFORT) for by_effort in ids)
    others = {each: effort for by_effort in ids for effort, each in by_effort.items()}
    task_id = f"{own[0]}_{model.identity.model_key[:8]}"
    return RowTask(row.line, row.name, task_id, _shown(url, given, row), parsed, own, others)


def refuse_bad_rows(file: str, faults: list[tuple[int, str]]) -> None:
    """`faults` are lines and what is wrong with each."""
    file = display_name(file)
    if len(faults) == 1:
        raise DeltafinError(f"{file}, line {faults[0][0]}: {faults[0][1]}")
    for line, fault in faults[:MOST_NAMED]:
        console.say(f"{file}, line {line}: {fault}")
    if faults:
        lines = ", ".join(str(line) for line, _ in faults[:MOST_NAMED]) + (", ..." if faults[MOST_NAMED:] else "")
        raise DeltafinError(f"{file} has {len(faults)} bad rows (lines {lines}), so none was run; mend them.")


def _request_ids(request: list[Any], model: LoadedModel, parsed: ParsedRequest) -> dict[str, str]:
    """One for each effort that K3_EFFORT could give the row. They are stored, so their recipe must not change.

    It covers the size and the turn that each picture was given, and ends with the effort unless that is the default.
    """
    shape = [model.config.release, model.config.layers, model.config.hidden_size, model.config.vocab_size]
    views = [(picture.resized, model.settings.image_upright) for _, picture in parsed.requests[0].pictures]
    # The list's JSON is hashed once, without its closing bracket, since it may hold megabytes of pictures.
    start, ids = hashlib.sha256(json.dumps([*request, shape, *views], sort_keys=True).encode()[:-1]), {}
    for effort in {"none", *EFFORTS.values()}:
        (digest := start.copy()).update(b"]" if effort == DEFAULT_EFFORT else f', "{effort}"]'.encode())
        ids[effort] = f"batch_req_{digest.hexdigest()[:24]}"
    return ids


def _report_shrinking(tasks: Iterable[RowTask]) -> None:
    shrunk: dict[Picture, int] = {}  # each with the first line that has it
    for task in tasks:
        for _, picture in task.parsed.requests[0].pictures:
            if picture.notice(""):
                shrunk.setdefault(picture, task.line)
    for picture, line in list(shrunk.items())[:_MOST_NOTICES]:
        console.say(picture.notice(f"A picture in line {line}") or "")
    if len(shrunk) > _MOST_NOTICES:
        console.say(f"In all, {len(shrunk):,} pictures were shrunk, or had frames that were left out.")


def request_of(row: Row, defaults: Defaults) -> tuple[str, dict[str, Any]]:
    """Its URL and its body, in which no path has been opened. Raises InputError."""
    if row.fault:
        raise InputError(row.fault)
    own = {key: value for key, value in row.body.items() if value is not None and key != "stream"}
    if own.keys() & {"max_new_tokens", "n_predict"}:  # other servers' names, over which `max_tokens` would win
        defaults = replace(defaults, fields={k: v for k, v in defaults.fields.items() if k != "max_tokens"})
    if row.url in _PLACES:
        return row.url, _filled(own, _PLACES[row.url], defaults)
    system = own.pop("system", None)
    first = [] if system is None else [{"role": "system", "content": system}]
    wants_chat = defaults.chat or system is not None or own.keys() & {"reasoning_effort", "image", "document"}
    if "messages" in own and row.url != COMPLETIONS:
        if isinstance(own["messages"], list) and (first or not _system_prompt(own["messages"])):
            own["messages"] = [*(first or _system_prompt(defaults.earlier)), *own["messages"]]
    elif row.url is None and wants_chat and isinstance(own.get("prompt"), str):
        turns = defaults.earlier[len(_system_prompt(defaults.earlier)) :] if first else defaults.earlier
        if not own["prompt"].strip() and not (own.get("image") or own.get("document")):
            raise InputError("Its prompt is empty; fill it in, or delete the row.")
        content = _content(own.pop("prompt"), own.pop("image", []), own.pop("document", []))
        own["messages"] = [*first, *turns, {"role": "user", "content": content}]
    elif system and row.url != CHAT:
        raise InputError("`system` goes only with a chat, and this row is raw text; leave it out, or give `messages`.")
    if own.get("images"):
        raise InputError("`images` is not read; give the paths or data: URLs of the pictures as `image`.")
    if key := min(own.keys() & {"image", "document"}, default=None):
        raise InputError(f"`{key}` goes only with a plain `prompt`; put the file among a message's parts instead.")
    return row.url or (CHAT if "messages" in own else COMPLETIONS), defaults.fields | own


def _content(prompt: str, image: Any, document: Any) -> Any:
    """`image` and `document` are a row's: a path, or a list of them. A picture may be a data: URL too."""
    urls, paths = (given if isinstance(given, list) else [given] for given in (image, document))
    if not all(isinstance(url, str) for url in urls):
        raise InputError("`image` must be the path of a picture's file, or a list of them.")
    if not all(isinstance(path, str) and path.strip() and not is_data_url(path) for path in paths):
        raise InputError("`document` must be the path of a file or a folder, or a list of them.")
    parts: list[Any] = [{"type": "file", "file_url": [path.strip() for path in paths]}] if paths else []
    parts += [{"type": "image_url", "image_url": url.strip()} for url in urls]
    return [*parts, {"type": "text", "text": prompt}] if parts else prompt


def _filled(body: dict[str, Any], places: dict[str, str], defaults: Defaults) -> dict[str, Any]:
    """A body of the Responses or the Messages API, with the command's options wherever it lacks its own."""
    options, turns = dict(defaults.fields), body.get("input")
    if (first := _system_prompt(defaults.earlier)) and not (isinstance(turns, list) and _system_prompt(turns)):
        options["system"] = first[0].get("content")
    for name, value in options.items():
        if name in body and name != "system":  # every API reads a chat completion's name for it too
            continue
        outer, _, inner = places.get(name, name).partition(".")
        if not inner:
            body.setdefault(outer, value)
        elif isinstance(given := body.get(outer, {}), dict) and given.get(inner) is None:
            body[outer] = given | {inner: value}
    return body


def _system_prompt(messages: list[Any]) -> Messages:
    has_one = messages and isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
    return messages[:1] if has_one else []


def _shown(url: str, body: dict[str, Any], row: Row) -> str:
    """The prompt for a table's column: the last message, without the bytes of its files."""
    if row.body.keys() & {"image", "document"} and isinstance(row.body.get("prompt"), str):
        return row.body["prompt"]
    prompt = body.get({COMPLETIONS: "prompt", RESPONSES: "input"}.get(url, "messages"))
    if url != COMPLETIONS and isinstance(prompt, list) and prompt:
        prompt = prompt[-1].get("content")
    return prompt if isinstance(prompt, str) else _BASE64.sub(r"\1...", json.dumps(prompt, ensure_ascii=False))
