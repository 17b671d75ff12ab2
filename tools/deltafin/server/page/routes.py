"""The routes that the page's scripts call. They are the page's own, and no API: they change whenever it does.

`sync` sends a tab only what it does not have. A turn's stamp changes whenever its view would, and is known without
reading its text. So asking what is new costs little, however long the conversation is.
"""

import contextlib
import hashlib
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response

from deltafin.errors import InputError
from deltafin.pictures.reader import MOST_BYTES, MOST_PICTURES, base64_bytes
from deltafin.protocol.body import Fields, parse_body, to_json
from deltafin.protocol.errors import ApiError
from deltafin.protocol.responses_output import OPEN, KeptAnswer
from deltafin.server.bodies import with_body
from deltafin.server.page import PREFIX, STATIC_PREFIX, markdown
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import Question, Tree, Turn, TurnSettings
from deltafin.server.replies import json_response

TOY_QUESTIONS = (
    "What are the three largest moons of Saturn?",
    "What is the capital of France?",
    "Say hello in Japanese.",
    "Repeat this passage: The fishing boats turned for home, and the harbour slowly grew quiet.",
)
TOY_PICTURE_QUESTION = "What colour is this?"
LISTED = 100  # conversations, unless the tab asks for more
TURNS_AT_ONCE = 20  # so that the end of a long conversation shows before the rest is rendered
MAX_TITLE_CHARACTERS = 200
MAX_NAME_CHARACTERS = 100  # of a file; the rest is dropped
_MISSING = "missing"  # the status of an answer that was deleted through the API
_FOR_NOW = "?"  # ends the stamp of a turn with formulas that could not be typeset just then
_NEWSWORTHY = ("completed", "incomplete", "failed")
_ID = re.compile(r"[0-9a-f]{16}")
_EFFORTS = ("none", "low", "high", "max")
# These keep a browser from running or fetching anything but the page's own files.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types answer"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link's host would be looked up without a click
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PRIVATE = _HEADERS | {"cache-control": "no-store"}


def add_page_routes(app: FastAPI, chat: Chat) -> None:
    for file in (Path(__file__).parent / "static").iterdir():
        if file.suffix in _MEDIA_TYPES:
            app.get("/" if file.name == "index.html" else STATIC_PREFIX + file.name)(_static(file))
    conversations = chat.conversations
    routes: dict[str, Callable[..., Any]] = {
        "POST sync": lambda body: _sync(chat, body),
        "POST estimate": lambda body: chat.estimate(_question(chat, body)),
        "POST search": lambda body: chat.search.find(body.text("query") or ""),
        "POST turns": lambda body: _ask(chat, body),
        "POST turns/{id}/stop": lambda body, turn: chat.stop(turn),
        "POST turns/{id}/continue": lambda body, turn: chat.resume(turn),
        "POST turns/{id}/show": lambda body, turn: chat.show(turn),
        "POST files": lambda body: _add_file(chat, body),
        "GET files/{id}": lambda body, file: _file(conversations.file(file).preview, "image/jpeg"),
        "GET files/{id}/about": lambda body, file: _about_document(chat, file),
        "DELETE files/{id}": lambda body, file: conversations.discard_files([file]),
        "POST conversations/{id}/title": lambda body, key: conversations.rename(key, _title(body)),
        "GET conversations/{id}/export.md": lambda body, key: _file(chat.markdown_export(key), "text/markdown"),
        "GET conversations/{id}/export.json": lambda body, key: _export_json(chat, key),
        "DELETE conversations/{id}": lambda body, key: chat.delete(key),
    }
    for route, handle in routes.items():
        method, path = route.split()
        app.add_api_route(PREFIX + path, _in_the_pool(handle), methods=[method])


def _static(file: Path) -> Callable[[Request], Awaitable[Response]]:
    """The file is read at start-up, so that an update of the checkout cannot mix new scripts with this server."""
    data = file.read_bytes()
    headers = _HEADERS | {"etag": f'"{_tag(data)}"', "cache-control": "no-cache"}

    async def route(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(None, 304, headers)
        return Response(data, 200, headers, _MEDIA_TYPES[file.suffix])

    return route


def _in_the_pool(handle: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
    """`handle` takes the body and the path's id, and returns a Response, a document or nothing."""

    async def route(request: Request) -> Response:
        result = await with_body(request, lambda raw: handle(parse_body(raw or b"{}"), *request.path_params.values()))
        return result if isinstance(result, Response) else json_response(result or {}, 200, _PRIVATE)

    return route


def _sync(chat: Chat, body: Fields) -> dict[str, Any]:
    """Everything that a tab shows. The list is left out if it still has the tab's `list_tag`.

    `gone` has those that no longer exist, of the open conversation and the ones that the tab names as `known`.
    """
    conversations, open_id, known = chat.conversations, body.text("open"), body.get("known") or []
    if not isinstance(known, list) or not all(isinstance(each, str) for each in known):
        body.refuse("known", "a list of conversations' ids")
    with conversations.database.read():
        gone = conversations.missing([*known, open_id] if open_id else known)
        listed = body.integer("listed", 1, 2**31) or LISTED
        listing, has_more = _listing(chat, listed, None if open_id in gone else open_id)
        entry = next((entry for entry in listing if entry["id"] == open_id), None)
        thread = entry and _thread(chat, entry["id"], body.child("have").values, body.text("around"))
    for turn in thread["turns"] if thread else ():
        turn["html"], is_final = markdown.render(turn["content"])  # it may wait for a child, so no lock is held
        turn["stamp"] += "" if is_final else _FOR_NOW
    if entry and entry["unread"] and body.flag("watching"):
        with contextlib.suppress(ApiError):  # on a full disk, the answer can still be read
            conversations.mark_read(entry["id"])
            entry["unread"] = False
    tag = _tag(to_json(listing))
    changed = listing if tag != body.text("list_tag") else None
    news = {"list_tag": tag, "conversations": changed, "has_more": has_more, "gone": gone}
    return {"model": _model(chat), "thread": thread, **news}


def _model(chat: Chat) -> dict[str, Any]:
    dispatcher, name, setup = chat.kept.dispatcher, "Loading", ""
    if loaded := dispatcher.loaded:
        chosen, source = loaded.engine.setup, "" if chat.toy else f"{loaded.weights.label} · "
        name = f"Kimi {loaded.config.release.upper()}"
        setup = f"{source}{chosen.device} · {chosen.spine} spine · context of {loaded.engine.max_context:,} tokens"
        setup += f" · lossy: {', '.join(chosen.lossy)}" if chosen.lossy else ""
    return {
        "ready": loaded is not None,
        "stage": dispatcher.stage,
        "name": "The toy model, not Kimi K3" if chat.toy else name,
        "setup": setup,
        "toy": chat.toy,
        "questions": TOY_QUESTIONS if chat.toy else (),
        "picture_question": TOY_PICTURE_QUESTION if chat.toy else None,
        "most_file_bytes": MOST_BYTES,
        "effort": chat.effort,
        "greedy": chat.greedy,
        "temperature": chat.temperature,
        "token_s": loaded.engine.cost.seconds() if loaded and loaded.engine.cost.is_known else None,
        "in_memory": chat.conversations.database.path is None,
    }


def _listing(chat: Chat, most: int, open_id: str | None) -> tuple[list[dict[str, Any]], bool]:
    """The newest conversations and the open one, and whether there are older ones."""
    newest = chat.conversations.listing(most + 1)
    summaries = newest[:most]
    if open_id and all(summary.id != open_id for summary in summaries):
        summaries.append(chat.conversations.get(open_id))
    statuses, entries = chat.store.statuses(summary.answer for summary in summaries), []
    for key, title, _, answer, unread, updated_at in summaries:
        status = statuses.get(answer, _MISSING)
        is_news = unread and status in _NEWSWORTHY
        entries.append({"id": key, "title": title, "updated_at": updated_at, "status": status, "unread": is_news})
    return entries, len(newest) > most


def _thread(chat: Chat, conversation: str, have: dict[str, Any], around: str | None) -> dict[str, Any]:
    """`have` has the stamp of each turn that the tab holds. It gets those nearest to `around`, or to the end.
    Call it within one read of the conversations, since its queries must agree."""
    summary, tree = chat.conversations.get(conversation), chat.conversations.tree(conversation)
    branch, store = tree.branch(summary.last), chat.store
    with store.database.read():
        statuses = store.statuses(turn.answer for turn in branch)
        tokens = store.row(summary.answer)["tokens"] if summary.answer in statuses else 0
    stamps = {
        turn.id: f"{statuses.get(turn.answer)} {len(tree.children[turn.parent])} {len(tree.children[turn.id])}"
        for turn in branch
    }
    stamps[summary.last] += f" {tokens}"
    changed = [place for place, turn in enumerate(branch) if have.get(turn.id) != stamps[turn.id]]
    # Formulas that could not be typeset are tried again one turn at a time, and only when nothing else has changed.
    retries = {place for place in changed if have.get(branch[place].id) == stamps[branch[place].id] + _FOR_NOW}
    changed = [place for place in changed if place not in retries] or sorted(retries)[-1:]
    middle = list(stamps).index(around if around in stamps else summary.last)
    nearest = [branch[at] for at in sorted(sorted(changed, key=lambda at: abs(at - middle))[:TURNS_AT_ONCE])]
    progress = chat.kept.background.progress(summary.answer) if statuses.get(summary.answer) in OPEN else None
    return {
        "id": summary.id,
        "title": summary.title,
        "order": list(stamps),
        "turns": [_turn(chat, tree, turn) | {"stamp": stamps[turn.id]} for turn in nearest],
        "more": len(changed) > TURNS_AT_ONCE,
        "settings": chat.conversations.settings(conversation)._asdict(),
        "progress": {**(progress or {}), "seconds": time.time() - summary.updated_at},  # a phone's clock may differ
    }


def _turn(chat: Chat, tree: Tree, turn: Turn) -> dict[str, Any]:
    answer, loaded = chat.answer(turn) or KeptAnswer("", "", "", 0, 0, 0, status=_MISSING), chat.kept.dispatcher.loaded
    fills_the_context = loaded and answer.prompt_tokens + answer.tokens > loaded.engine.max_context
    has_more = answer.status in ("cancelled", "failed") or (answer.status == "incomplete" and not fills_the_context)
    versions = tree.children[turn.parent]
    number, padded = versions.index(turn.id) + 1, [None, *versions, None]
    return {
        "id": turn.id,
        "parent": turn.parent,
        "text": chat.conversations.question(turn).text,
        "files": [attachment._asdict() for attachment in chat.conversations.attachments(turn)],
        "versions": {
            "number": number,
            "count": len(versions),
            "earlier": padded[number - 1],
            "later": padded[number + 1],
        },
        "status": answer.status,
        "can_continue": has_more and not tree.children[turn.id],
        "error": answer.error,
        "reasoning": answer.reasoning,
        "content": answer.content,
        "tokens": answer.tokens,
        "cached_tokens": answer.cached_tokens,
        "seconds": answer.ended_at and answer.ended_at - answer.created_at,
    }


def _ask(chat: Chat, body: Fields) -> dict[str, Any]:
    turn_id = _id(body, "id") or body.refuse("id", "the new turn's id")
    return {"conversation": chat.ask(turn_id, _question(chat, body), body.flag("at_end")).conversation}


def _add_file(chat: Chat, body: Fields) -> None:
    file_id = _id(body, "id") or body.refuse("id", "the new file's id")
    words = "".join(char if char.isprintable() else " " for char in (body.text("name") or "")[:MAX_NAME_CHARACTERS])
    name = " ".join(words.split()) or "The file"
    chat.add_file(file_id, name, base64_bytes(body.text("file") or "", name, "file"))


def _about_document(chat: Chat, file_id: str) -> dict[str, Any]:
    """Empty for a picture, whose preview can be shown before the model has loaded."""
    return {} if chat.conversations.file(file_id).preview else chat.attachment(file_id)._asdict()


def _export_json(chat: Chat, conversation: str) -> Response:
    room = chat.room_for_files((), conversation, chat.conversations.get(conversation).last)
    room.tie(response := _file(chat.json_export(conversation), "application/json"))
    return response


def _file(data: bytes, media_type: str) -> Response:
    return Response(data, 200, _PRIVATE, media_type)


def _tag(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _title(body: Fields) -> str:
    title = body.text("title") or ""
    if not title.strip() or len(title) > MAX_TITLE_CHARACTERS:
        body.refuse("title", f"some text of up to {MAX_TITLE_CHARACTERS} characters")
    return title


def _question(chat: Chat, body: Fields) -> Question:
    text, chosen = body.text("text") or "", body.child("settings")
    files = body.get("files") or []
    if not isinstance(files, list) or not all(isinstance(each, str) and _ID.fullmatch(each) for each in files):
        body.refuse("files", "a list of files' ids")
    if len(files) > MOST_PICTURES:
        raise InputError(f"The message has more than {MOST_PICTURES} files; leave some out.", "files")
    if not text.strip() and not files:
        body.refuse("text", "a message that is not blank")
    temperature = None if chosen.get("temperature") is None else chosen.number("temperature", 0, 2, default=0)
    settings = TurnSettings(chosen.text("system") or "", chosen.choice("effort", _EFFORTS) or chat.effort, temperature)
    return Question(_id(body, "conversation"), _id(body, "parent"), text, settings, tuple(files))


def _id(body: Fields, name: str) -> str | None:
    value = body.text(name)
    if value is not None and not _ID.fullmatch(value):
        body.refuse(name, "16 hexadecimal digits")
    return value
