"""A text or JSONL file as passages: token ids, and which of them to score."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.quality import recording
from deltafin.text.files import display_name, read_text
from deltafin.text.tokenizer import Tokenizer

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Entry:
    origin: str  # the file and line, for messages
    fields: dict[str, Any]


@dataclass(frozen=True)
class Passage:
    origin: str
    ids: Sequence[int]  # ends with the last target
    targets: Sequence[int]  # ascending positions, from 1, whose token is scored given those before it
    recorded_nll: float | None = None  # an endpoint's own total for the targets' text


def read_entries(path: str) -> list[Entry]:
    """A file is JSONL if its name says so or every line is a JSON object. Otherwise it is one text."""
    name, text = display_name(path), read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise DeltafinError(f"{name} is empty; give a file with some text.")
    named_json = Path(path).suffix.lower() in JSON_SUFFIXES
    whole = _json(text) if named_json else None
    if isinstance(whole, list) and whole and all(isinstance(item, dict) for item in whole):
        return [Entry(f"{name}, item {number}", item) for number, item in enumerate(whole, 1)]
    if isinstance(whole, dict):
        return [Entry(f"{name}, line {lines[0][0]}", whole)]
    entries = []
    for number, line in lines:
        fields = _json(line)
        if not isinstance(fields, dict):
            if named_json:
                raise DeltafinError(f'{name}, line {number} is not a JSON object; write it as {{"text": "..."}}.')
            return [Entry(name, {"text": text})]
        entries.append(Entry(f"{name}, line {number}", fields))
    return entries


def make_passages(entries: list[Entry], tokenizer: Tokenizer, window: int, max_tokens: int | None) -> list[Passage]:
    """Texts are cut into windows. A recorded answer stays whole, so it may carry the count past `max_tokens`."""
    if len({"response" in entry.fields for entry in entries}) > 1:
        raise DeltafinError("The file mixes recorded answers with plain texts; put them in separate files.")
    passages, count = [], 0
    for passage in (passage for entry in entries for passage in _passages(entry, tokenizer, window)):
        if max_tokens is not None and passage.recorded_nll is None:
            targets = passage.targets[: max_tokens - count]
            passage = replace(passage, ids=passage.ids[: targets[-1] + 1], targets=targets)
        passages.append(passage)
        count += len(passage.targets)
        if max_tokens is not None and count >= max_tokens:
            break
    if not passages:
        raise DeltafinError("There is nothing to score; give a text of at least two tokens.")
    return passages


def _passages(entry: Entry, tokenizer: Tokenizer, window: int) -> Iterator[Passage]:
    if "response" in entry.fields:
        answer = recording.align(entry.fields, tokenizer, entry.origin)
        if answer.targets:
            yield Passage(entry.origin, answer.ids[: answer.targets[-1] + 1], answer.targets, answer.nll)
        return
    ids = _ids(entry, tokenizer)
    for start in range(0, len(ids) - 1, window - 1):  # windows share one token, so all but the first are scored once
        part = ids[start : start + window]
        yield Passage(entry.origin, part, range(1, len(part)))


def _ids(entry: Entry, tokenizer: Tokenizer) -> list[int]:
    text, ids = entry.fields.get("text"), entry.fields.get("ids")
    if isinstance(ids, list) and all(type(token_id) is int for token_id in ids):
        return ids
    if ids is None and isinstance(text, str):
        return tokenizer.encode(text, special=False)
    raise DeltafinError(
        f'{entry.origin} has nothing to score; give it "text" (a string) or "ids" (a list of whole numbers), '
        "or make recorded answers from it with --record."
    )


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
