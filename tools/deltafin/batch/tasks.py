"""Rows become requests, with the command's options filling their gaps. Every row is checked before any is run."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from deltafin.batch.rows import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Row
from deltafin.checkpoint.config import ModelConfig
from deltafin.console import say
from deltafin.errors import DeltafinError, InputError
from deltafin.server.body import parse_body
from deltafin.server.dialects import dialect_at
from deltafin.server.parsing import ParsedRequest, RequestParser
from deltafin.text.message_files import Messages
from deltafin.text.tokenizer import Tokenizer

MOST_NAMED = 50  # bad rows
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


@dataclass(frozen=True)
class Defaults:
    chat: bool  # whether a bare prompt is a user's message
    earlier: Messages  # the turns before such a message
    fields: dict[str, Any]  # of a request's body


@dataclass(frozen=True)
class Task:
    line: int
    custom_id: str
    id: str  # stands for the request and the model, so that a result is never taken for another's
    prompt: str  # as a table shows it
    parsed: ParsedRequest


def make_tasks(rows: list[Row], file: str, defaults: Defaults, config: ModelConfig, tokenizer: Tokenizer) -> list[Task]:
    parser, tasks, faults = RequestParser(config, tokenizer), dict[str, Task](), []
    for number, row in enumerate(rows, 1):
        custom_id = row.custom_id or f"request-{number}"
        try:
            if row.fault:
                raise InputError(row.fault)
            if custom_id in tasks:
                raise InputError(f"Its custom_id is also that of line {tasks[custom_id].line}; give each row its own.")
            url, body = _request(row, defaults)
            parsed = dialect_at(url).read(parser, parse_body(json.dumps(body).encode()))
        except InputError as error:
            faults.append((row.line, str(error)))
        else:
            model = [config.release, config.layers, config.hidden_size, config.vocab_size]
            digest = hashlib.sha256(json.dumps([custom_id, url, body, model], sort_keys=True).encode()).hexdigest()
            tasks[custom_id] = Task(row.line, custom_id, f"batch_req_{digest[:24]}", _shown(url, body), parsed)
    refuse_bad_rows(file, faults)
    return list(tasks.values())


def refuse_bad_rows(file: str, faults: Iterable[tuple[int, str]]) -> None:
    """`faults` are lines and what is wrong with each."""
    faults = list(faults)
    if len(faults) == 1:
        raise DeltafinError(f"{file}, line {faults[0][0]}: {faults[0][1]}")
    for line, fault in faults[:MOST_NAMED]:
        say(f"{file}, line {line}: {fault}")
    if faults:
        lines = ", ".join(str(line) for line, _ in faults[:MOST_NAMED]) + ", ..." * (len(faults) > MOST_NAMED)
        raise DeltafinError(f"{file} has {len(faults)} bad rows (lines {lines}), so none was run; mend them.")


def _request(row: Row, defaults: Defaults) -> tuple[str, dict[str, Any]]:
    own = {key: value for key, value in row.body.items() if value is not None and key != "stream"}
    if row.url in _PLACES:
        return row.url, _filled(own, _PLACES[row.url], defaults)
    system = own.pop("system") if isinstance(own.get("system"), str) else None
    first = [] if system is None else [{"role": "system", "content": system}]
    wants_chat = defaults.chat or system is not None or "reasoning_effort" in own
    if "messages" in own and row.url != COMPLETIONS:
        if isinstance(own["messages"], list) and not _system_prompt(own["messages"]):
            own["messages"] = [*(first or _system_prompt(defaults.earlier)), *own["messages"]]
    elif row.url is None and wants_chat and isinstance(own.get("prompt"), str):
        turns = defaults.earlier[len(_system_prompt(defaults.earlier)) :] if first else defaults.earlier
        own["messages"] = [*first, *turns, {"role": "user", "content": own.pop("prompt")}]
    return row.url or (CHAT if "messages" in own else COMPLETIONS), defaults.fields | own


def _filled(body: dict[str, Any], places: dict[str, str], defaults: Defaults) -> dict[str, Any]:
    options, turns = dict(defaults.fields), body.get("input")
    if (first := _system_prompt(defaults.earlier)) and not (isinstance(turns, list) and _system_prompt(turns)):
        options["system"] = first[0].get("content")
    for name, value in options.items():
        outer, _, inner = places.get(name, name).partition(".")
        if not inner:
            body.setdefault(outer, value)
        elif isinstance(given := body.get(outer, {}), dict) and given.get(inner) is None:
            body[outer] = given | {inner: value}
    return body


def _system_prompt(messages: list[Any]) -> Messages:
    has_one = messages and isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
    return messages[:1] if has_one else []


def _shown(url: str, body: dict[str, Any]) -> str:
    prompt = body.get({COMPLETIONS: "prompt", RESPONSES: "input"}.get(url, "messages"))
    if url != COMPLETIONS and isinstance(prompt, list) and prompt:
        prompt = prompt[-1].get("content")
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
