"""A conversation on disk: a JSON list of OpenAI messages, as any client would send them."""

import json
import os
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.text.files import display_name, read_text

Messages = list[dict[str, Any]]

_EXAMPLE = '[{"role": "user", "content": "Hello!"}]'


def read_messages(path: str | os.PathLike[str]) -> Messages:
    """Checks the outline only; `render_chat` checks each message."""
    name = display_name(path)
    try:
        messages = json.loads(read_text(path), strict=False)  # people type line breaks inside strings
    except json.JSONDecodeError as error:
        problem = f"{_cause(error)} at line {error.lineno}, column {error.colno}"
        raise DeltafinError(f"{name} is not JSON ({problem}); it should look like {_EXAMPLE}.") from None
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list) or not all(isinstance(item, dict) and "role" in item for item in messages):
        raise DeltafinError(f"{name} is not a list of messages with roles; it should look like {_EXAMPLE}.")
    for index, message in enumerate(messages):
        if not message.keys() & {"content", "tool_calls", "tools"}:  # a misspelt key would send an empty message
            raise DeltafinError(f'{name}: messages[{index}] has no "content"; the file should look like {_EXAMPLE}.')
    return messages


def write_messages(path: Path, messages: Messages) -> None:
    text = json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
    try:
        with atomic_write(Path(os.path.realpath(path)), private=True) as file:
            file.write(text.encode(errors="backslashreplace"))  # a lone surrogate becomes JSON's own escape
    except OSError as error:
        raise DeltafinError(f"Cannot write {path} ({error.strerror}); choose another place.") from None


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
