"""A batch's input file as rows, each with the body of one request. A bad row is kept, with its fault, to be named."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.server.dialects import chat, completions, messages, responses
from deltafin.text.files import MAX_TEXT_BYTES, display_name, read_text

CHAT, COMPLETIONS = chat.DIALECT.path, completions.DIALECT.path
RESPONSES, MESSAGES = responses.DIALECT.path, messages.DIALECT.path
_URLS = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_REQUEST_KEYS = {"body", "messages", "prompt"}
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no text file holds
_HEADER_WITHIN = 20  # lines, since a title and notes may stand above it
_TEXT_COLUMNS = ("system", "reasoning_effort", "image")
_NUMBER_COLUMNS = ("max_tokens", "temperature", "top_p", "seed")
_ALIASES = {"id": "custom_id", "max_new": "max_tokens", "system_prompt": "system"}


@dataclass
class Row:
    line: int
    body: dict[str, Any] = field(default_factory=dict)
    custom_id: str | None = None
    url: str | None = None  # None: the body and the command's options decide
    fault: str | None = None


def read_rows(path: str) -> list[Row]:
    """The name's ending says what kind of file it is. With any other name, its first line does."""
    name, text, suffix = display_name(path), read_text(path), Path(path).suffix.lower()
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = _json(lines[0][1]) if lines else None
    if suffix in _JSON_SUFFIXES or (
        suffix not in _TABLE_SUFFIXES and isinstance(first, dict) and first.keys() & _REQUEST_KEYS
    ):
        rows = list(_json_rows(text))
    elif header := _find_header(lines[: _HEADER_WITHIN if suffix in _TABLE_SUFFIXES else 1]):
        rows = list(_table_rows(text, *header))
    elif suffix in _TABLE_SUFFIXES and lines:
        raise DeltafinError(f"{name} has no column named `prompt`; put that word above the prompts.")
    else:
        rows = [Row(number, {"prompt": line}) for number, line in lines]
    if not rows:
        raise DeltafinError(f"{name} holds no prompt; put one on each line.")
    return rows


def _json_rows(text: str) -> Iterator[Row]:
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
            yield _json_row(line, value)


def _json_row(line: int, value: Any) -> Row:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict) or not value.keys() & _REQUEST_KEYS:
        return Row(line, fault='It is no request; give it "messages", "prompt" or "body".')
    custom_id, url = value.get("custom_id"), value.get("url")
    body = value["body"] if "body" in value else {key: value[key] for key in value.keys() - {"custom_id", "url"}}
    if not isinstance(body, dict):
        return Row(line, fault="`body` must be an object.")
    if url is not None and url not in _URLS:
        return Row(line, fault=f"`url` must be one of {', '.join(_URLS)}.")
    if type(custom_id) not in (str, int, type(None)):
        return Row(line, fault="`custom_id` must be a string.")
    return Row(line, body, None if custom_id is None else str(custom_id), url)


def _find_header(lines: list[tuple[int, str]]) -> tuple[int, str] | None:
    """The number of the first line that names a `prompt` column, and its delimiter."""
    for number, line in lines:
        for delimiter in _NO_DELIMITER + _DELIMITERS:  # a lone column's commas and semicolons are text
            if "prompt" in (_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)):
                return number, delimiter
    return None


def _table_rows(text: str, header_line: int, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_TEXT_BYTES)
    rest = io.StringIO(text.split("\n", header_line - 1)[-1])
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=delimiter != _NO_DELIMITER, strict=True)
    names, line = None, header_line
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield Row(
                line, fault="A quotation mark does not pair up; put the cell in quotes, and double those inside it."
            )
        else:
            if names is None:
                names = [_column_name(cell) for cell in cells]
                if names.count("prompt") > 1:
                    yield Row(line, fault="Two columns are named `prompt`; rename one.")
            elif any(cell.strip() for cell in cells) and list(map(_column_name, cells)) != names:
                yield _table_row(line, names, cells)
        line = header_line + reader.line_num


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
    return (
        float(text.replace(",", "."))
        if re.fullmatch(r"[0-9]{0,3}[.,]?[0-9]{1,20}([eE][+-]?[0-9]{1,2})?", text)
        else None
    )


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
