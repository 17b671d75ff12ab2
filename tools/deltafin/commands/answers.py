"""List, follow, show, cancel and delete what the server keeps: answers, such as those of `run --background`, and the
batches and files of its API.

examples:
  (nothing)      the newest of them
  follow         print the newest answer as it is written, or wait for the newest batch; Ctrl-C leaves it running
  show ID        what there is of it so far; the start of an id will do
  cancel ID      stop its work, and keep its text
  resume ID      let a cancelled or failed one go on
  delete ID      erase it, with its saved states

The text goes to stdout; reasoning and status go to stderr. Only writing and deleting need a running server.
"""

import argparse
import contextlib
import heapq
import itertools
import json
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from deltafin import console
from deltafin.answers.batches import Batches, result_files
from deltafin.answers.store import Store
from deltafin.client import Server, ServerError, ServerGone, find_servers
from deltafin.commands.display import Display, harmless
from deltafin.commands.options import Messages, whole_number
from deltafin.errors import DeltafinError
from deltafin.install.filesystem import refuse_unmounted_root
from deltafin.protocol.chat import read_chat
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import Delta
from deltafin.protocol.responses_output import ResponseWriter, listed_input
from deltafin.settings import DEFAULT_EFFORT, Settings, command_line
from deltafin.text.conversation import File, Image, Message, Part, Text
from deltafin.text.parts import input_file, to_data_url
from deltafin.text.reply import ToolCall

Document = dict[str, Any]
FOLLOW_EVERY_S = 1.0  # for a batch
_RESPONSES, _BATCHES, _FILES = "/v1/responses", "/v1/batches", "/v1/files"
_ROUTES = {"resp_": _RESPONSES, "batch_": _BATCHES, "file-": _FILES}  # by the start of an id
_OPEN = ("queued", "in_progress")
_STATUS = {"in_progress": "running", "incomplete": "cut off", "processed": "file"}  # the others need no change
_QUESTION_WIDTH = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = ["list", "follow", "show", "cancel", "resume", "delete"]
    parser.add_argument("action", nargs="?", choices=actions, default="list", help="default: list")
    parser.add_argument("id", nargs="?", metavar="ID", help="default for follow and show: the newest")
    parser.add_argument("--limit", type=whole_number(1, 10**6), default=20, metavar="N", help="list N (default: 20)")
    parser.add_argument("--json", action="store_true", help="print the API's objects")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    action, servers = arguments.action, find_servers(settings)
    if action == "list" and arguments.id is not None:
        raise DeltafinError(f"`list` takes no id; use `{command_line('answers')} show ID`.")
    if action in ("cancel", "resume", "delete") and not arguments.id:
        raise DeltafinError(f"`{action}` needs an answer's id; `{command_line('answers')}` lists them.")
    if action == "delete" and not servers:
        raise DeltafinError(f"Deleting needs a server, which also erases the saved states; {_how_to_start()}.")
    with contextlib.nullcontext(_Served(servers[0])) if servers else _stored(settings) as kept:
        if action == "list":
            return _list(kept, arguments.limit, arguments.json)
        found = _find(kept, arguments.id)
        if action == "delete":
            return _delete(servers[0], found, arguments.json)
        if found["object"] == "file" and action != "show":
            raise DeltafinError(f"{found['id']} is a file; `show` or `delete` it.")
        is_followed = action == "follow" and found["status"] in _OPEN and bool(servers)
        if action in ("cancel", "resume"):
            found = kept.change(found["id"], action)
        elif is_followed and found["object"] == "response":
            found = _follow(servers[0], found, arguments.json)
        else:
            found = _follow_batch(servers[0], found) if is_followed else found
            if not arguments.json:
                _print(kept, found)
    if arguments.json:
        print(json.dumps(found))
    console.say(_closing_line(found))
    if found["status"] in _OPEN and not servers:
        console.say(f"No server is running on this root, so it waits for one: {_how_to_start()}.")
    if action == "follow":
        return 0 if found["status"] in ("completed", "incomplete") and not found.get("error_file_id") else 1
    return 1 if action == "show" and found["status"] == "failed" else 0


def leave_with_server(server: Server, messages: Messages, arguments: argparse.Namespace, settings: Settings) -> int:
    """Hand a chat's messages, with the options of `run`, to the server as a kept answer, and print its id."""
    conversation = read_chat({"messages": messages})
    if conversation.continues or any(m.tools or (m.name and m.role != "tool") for m in conversation.messages):
        problem = "A kept answer cannot have tools, speakers' names or a partial reply among its messages"
        raise DeltafinError(f"{problem}; take them out, or leave out --background.")
    effort = arguments.reasoning_effort or settings.effort or DEFAULT_EFFORT  # as alone, whatever the server's is
    body = {
        "input": [item for message in conversation.messages for item in _items(message)],
        "background": True,
        "reasoning": {"effort": effort, "max_tokens": arguments.think_tokens},
        "max_output_tokens": arguments.max_new,
        **{name: getattr(arguments, name) for name in ("temperature", "top_p", "seed")},
    }
    response = server.call("POST", _RESPONSES, body)
    print(json.dumps(response) if arguments.json else response["id"], flush=True)
    console.say(f"The server has the question. To read its answer: {command_line('answers')} follow {response['id']}")
    return 0


def _items(message: Message) -> Iterator[Document]:
    """A message as the Responses API's items, which give the same tokens."""
    content = [_content(part, message.role) for part in message.parts]
    if message.reasoning:
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": message.reasoning}]}
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "name": message.name, "output": content}
    elif content or not message.calls:
        yield {"type": "message", "role": message.role, "content": content}
    for call in message.calls:
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _content(part: Part, role: str) -> Document:
    if isinstance(part, Text):
        return {"type": "output_text" if role == "assistant" else "input_text", "text": part.text}
    if not isinstance(part, Image | File):
        raise DeltafinError(f"`{part.field}` is {part.what}. {part.problem}.")
    if part.fault:
        raise DeltafinError(part.fault)
    if isinstance(part, File):
        return input_file(part.name, part.data) | ({"context": part.context} if part.context else {})
    return {"type": "input_image", "image_url": to_data_url(part.data), "detail": "low" if part.low_detail else "auto"}


class _Served:
    """The answers of a running server, which may have them only in memory."""

    def __init__(self, server: Server) -> None:
        self._server = server

    def newest(self, route: str) -> Iterator[Document]:
        page = self._server.call("GET", route)
        yield from page["data"]
        while page["has_more"]:
            page = self._server.call("GET", f"{route}?limit=100&after={page['last_id']}")
            yield from page["data"]

    def last_input(self, answer_id: str) -> list[Document]:
        with contextlib.suppress(ServerError):  # it is damaged, or has just been deleted
            return self._server.call("GET", f"{_RESPONSES}/{answer_id}/input_items?limit=1")["data"]
        return []

    def content(self, file_id: str) -> Iterator[bytes]:
        return self._server.download(f"{_FILES}/{file_id}/content")

    def change(self, key: str, action: str) -> Document:
        return self._server.call("POST", f"{_route_of(key)}/{key}/{action}")


class _Stored:
    """The same from the root's database. A server that starts meanwhile shares it safely."""

    def __init__(self, settings: Settings) -> None:
        self.store = Store.of(settings)
        self._batches = Batches(self.store)

    def newest(self, route: str) -> Iterator[Document]:
        if route == _RESPONSES:
            return map(self._response, self.store.newest(-1))
        return iter((self._batches if route == _BATCHES else self._batches.files).listed(-1))

    def last_input(self, answer_id: str) -> list[Document]:
        with contextlib.suppress(ApiError):
            return listed_input(self.store.request(answer_id)["input"][-1:])
        return []

    def content(self, file_id: str) -> Iterator[bytes]:
        return self._batches.files.content(file_id)

    def change(self, key: str, action: str) -> Document:
        holder = self.store if _route_of(key) == _RESPONSES else self._batches
        if action == "cancel":
            holder.end(key, "cancelled")
        else:
            holder.reopen(key)
        return self._response(key) if holder is self.store else self._batches.get(key)

    def _response(self, answer_id: str) -> Document:
        answer, request, pieces = self.store.whole(answer_id)
        return ResponseWriter(request, answer).whole(answer, pieces)


@contextlib.contextmanager
def _stored(settings: Settings) -> Iterator[_Stored]:
    if not settings.answers_dir.exists() and not settings.meta_dir.exists():
        refuse_unmounted_root(settings)
    try:
        with contextlib.closing((kept := _Stored(settings)).store.database):
            yield kept
    except ApiError as error:
        raise DeltafinError(str(error)) from None


def _route_of(key: str) -> str:
    return next((route for start, route in _ROUTES.items() if key.startswith(start)), _RESPONSES)


def _merged(*lists: Iterator[Document]) -> Iterator[Document]:
    return heapq.merge(*lists, key=lambda each: -each["created_at"])


def _list(kept: _Served | _Stored, limit: int, as_json: bool) -> int:
    uploads = (file for file in kept.newest(_FILES) if file["purpose"] != "batch_output")  # its batch stands for that
    found = list(itertools.islice(_merged(kept.newest(_RESPONSES), kept.newest(_BATCHES), uploads), limit + 1))
    if as_json:
        kinds = {"data": "response", "batches": "batch", "files": "file"}
        lists = {name: [each for each in found[:limit] if each["object"] == kind] for name, kind in kinds.items()}
        print(json.dumps({"object": "list", **lists, "has_more": len(found) > limit}))
    else:
        for each in found[:limit]:
            asked = time.strftime("%Y-%m-%d %H:%M", time.localtime(each["created_at"]))
            about = _question(kept.last_input(each["id"])) if each["object"] == "response" else _summary(each)
            print(f"{each['id']:<37}  {asked}  {_STATUS.get(each['status'], each['status']):<9}  {about}")
    if not found:
        console.say(f"No answers are kept; `{command_line('run')} --background` leaves a question with the server.")
    if len(found) > limit:
        console.say("There are older ones; --limit N lists more.")
    if isinstance(kept, _Stored) and any(each["status"] in _OPEN for each in found):
        console.say(f"No server is running on this root, so the unfinished ones wait for one: {_how_to_start()}.")
    return 0


def _summary(found: Document) -> str:
    """Of a batch or a file."""
    if found["object"] == "file":
        return f"{console.size(found['bytes'])}, {harmless(' '.join(found['filename'].split()))}"
    counts = found["request_counts"]
    answered = f"{counts['completed']:,} of {counts['total']:,} rows answered"
    return f"{answered}, {counts['failed']:,} not" if counts["failed"] else answered


def _question(items: list[Document]) -> str:
    parts = [part for item in items for part in item.get("content") or [] if isinstance(part, dict)]
    text = " ".join(" ".join(str(part.get("text") or "[picture]") for part in parts).split())
    return harmless(text if len(text) <= _QUESTION_WIDTH else f"{text[: _QUESTION_WIDTH - 3]}...")


def _find(kept: _Served | _Stored, typed: str | None) -> Document:
    """The one whose id starts so, or with None the newest answer or batch. An answer's `resp_` may be left out."""
    start = (typed or "").strip().lower()
    start = start if typed is None or start.startswith(tuple(_ROUTES)) else f"resp_{start}"
    listed = kept.newest(_route_of(start)) if start else _merged(kept.newest(_RESPONSES), kept.newest(_BATCHES))
    matches = (each for each in listed if each["id"].startswith(start))
    found = list(itertools.islice(matches, 1 if typed is None or re.fullmatch(r"resp_\w{32}", start) else 2))
    if len(found) != 1 or start in _ROUTES:
        problem = "Several answers' ids start with" if found else "No kept answer's id starts with"
        problem = "No answers are kept" if typed is None else f"{problem} {typed!r:.80}"
        raise DeltafinError(f"{problem}; `{command_line('answers')}` lists those that there are.")
    return found[0]


def _delete(server: Server, found: Document, as_json: bool) -> int:
    deleted = server.call("DELETE", f"{_route_of(found['id'])}/{found['id']}")
    print(json.dumps(deleted) if as_json else f"{found['id']} is deleted.")
    if found["object"] == "batch":
        with contextlib.suppress(ServerError):
            server.call("GET", f"{_FILES}/{found['input_file_id']}")
            console.say(f"Its input stays; `{command_line('answers')} delete {found['input_file_id']}` erases that.")
    return 0


def _print(kept: _Served | _Stored, found: Document) -> None:
    """An answer's text, a batch's results and errors so far, or a file."""
    if found["object"] == "response":
        with contextlib.closing(Display()) as display:
            for item in found["output"]:
                _show(display, item)
        return
    for file_id in result_files(found["id"]) if found["object"] == "batch" else [found["id"]]:
        try:
            for data in kept.content(file_id):
                shown = harmless(data.decode(errors="replace")).encode() if sys.stdout.isatty() else data
                sys.stdout.buffer.write(shown)
        except (ServerError, ApiError) as error:
            if error.status != 404:  # a batch has only the files for which it has lines
                raise
    sys.stdout.buffer.flush()


def _follow_batch(server: Server, batch: Document) -> Document:
    with console.progress("Batch", batch["request_counts"]["total"], "row", leave=False) as bar:
        try:
            while batch["status"] in _OPEN:
                bar.set_postfix_str(_problems(batch), refresh=False)
                bar.update(batch["request_counts"]["completed"] + batch["request_counts"]["failed"] - bar.n)
                time.sleep(FOLLOW_EVERY_S)
                batch = server.call("GET", f"{_BATCHES}/{batch['id']}")
        except KeyboardInterrupt:
            console.say(f"The server goes on with the batch; `{command_line('answers')} follow` waits for it again.")
            raise
    return batch


def _follow(server: Server, response: Document, quietly: bool) -> Document:
    """Print the answer from its start as it comes, and return it once it has ended."""
    again = f"`{command_line('answers')} follow {response['id']}`"
    if response["error"]:
        console.say(_closing_line(response))
    waiting = console.progress("Waiting", None, "", bar_format="{desc} ({elapsed})", leave=False, miniters=0, delay=1.0)
    try:
        with contextlib.closing(Display()) as display, waiting:
            for event in server.events("GET", f"{_RESPONSES}/{response['id']}?stream=true"):
                kind = event["type"].removeprefix("response.")
                if kind == "error" and event["code"] != "shutting_down":
                    raise DeltafinError(event["message"])
                if kind in ("completed", "incomplete", "failed"):
                    return event["response"]
                if kind == "in_progress" and not waiting.disable:
                    waiting.set_description_str(_doing(server, response["id"]), refresh=False)
                    waiting.update(0)
                elif kind == "output_item.added":
                    waiting.close()
                elif kind in ("reasoning_text.delta", "output_text.delta") and not quietly:
                    _show(display, {"type": kind.partition("_")[0], "content": [{"text": event["delta"]}]})
                elif kind == "output_item.done" and "call_id" in event["item"] and not quietly:
                    _show(display, event["item"])
    except KeyboardInterrupt:
        console.say(f"The server goes on with the answer; {again} shows it again.")
        raise
    except ServerGone:
        pass
    raise DeltafinError(f"The server has stopped, and the answer goes on when it is back; then run {again}.")


def _doing(server: Server, answer_id: str) -> str:
    """What stands between the answer and its first token."""
    try:
        requests = server.call("GET", "/health")["requests"]
    except ServerError:
        return "The server is loading the model"
    entry: Document = next((each for each in requests if answer_id.startswith(each["id"])), {"state": "waiting"})
    wait = f"; first token in about {console.duration(entry['wait_seconds'])}" if entry.get("wait_seconds") else ""
    return ("Waiting for its turn" if entry["state"] == "waiting" else "Reading the prompt") + wait


def _show(display: Display, item: Document) -> None:
    """An item of a response's output, or a piece of one."""
    text, thinks = "".join(part["text"] for part in item.get("content", [])), item["type"] == "reasoning"
    arguments = item.get("arguments") or item.get("input", "")
    calls = [ToolCall(item["call_id"], item["name"], arguments)] if "call_id" in item else []
    display.show(Delta(None, text if thinks else "", "" if thinks else text, calls))


def _closing_line(found: Document) -> str:
    parts = [found["id"], _STATUS.get(found["status"]) or found["status"]]
    if found["object"] != "response":
        parts.append(_summary(found))
    if usage := found.get("usage"):
        parts.append(f"{usage['output_tokens']} new tokens")
    return f"[{'; '.join(parts)}] {_problems(found)}".rstrip()


def _problems(found: Document) -> str:
    errors = [found["error"]] if found.get("error") else (found.get("errors") or {}).get("data", [])
    lines = [f"Line {each['line']}: {each['message']}" if each.get("line") else each["message"] for each in errors]
    return harmless("\n".join([*lines, *found.get("notices", ())]))  # they may quote a row


def _how_to_start() -> str:
    return f"run `{command_line('serve')}`, or `{command_line('service')} install`"
