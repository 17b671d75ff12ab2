"""The routes that the page's scripts call. They are the page's own, and no API: they change whenever it does."""

import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response

from deltafin.errors import InputError
from deltafin.pictures.reader import MOST_PICTURES, base64_bytes
from deltafin.protocol.body import Fields, parse_body
from deltafin.protocol.errors import ApiError
from deltafin.server.bodies import with_body
from deltafin.server.page import PREFIX, STATIC_PREFIX, views
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import Question, TurnSettings, is_picture
from deltafin.server.replies import json_response

LISTED = 100  # conversations, unless the tab asks for more
MAX_TITLE_CHARACTERS = 200
MAX_NAME_CHARACTERS = 100  # of a file; the rest is dropped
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
    routes: dict[str, Callable[..., Any]] = {
        "POST sync": partial(_sync, chat),
        "POST estimate": lambda body: views.estimate(chat, _question(chat, body)),
        "POST search": lambda body: chat.search.find(body.text("query") or ""),
        "POST turns": partial(_ask, chat),
        "POST turns/{id}/stop": lambda body, turn: chat.stop(turn),
        "POST turns/{id}/continue": lambda body, turn: chat.resume(turn),
        "POST turns/{id}/show": lambda body, turn: chat.show(turn),
        "POST files": partial(_add_file, chat),
        "GET files/{id}": lambda body, file: _file(chat.album.preview(file), "image/jpeg"),
        "GET files/{id}/about": lambda body, file: chat.album.is_document(file) and chat.attach(file)._asdict(),
        "DELETE files/{id}": lambda body, file: chat.album.discard([file]),
        "POST conversations/{id}/title": partial(_rename, chat),
        "GET conversations/{id}/export.md": lambda body, key: _file(views.markdown_export(chat, key), "text/markdown"),
        "GET conversations/{id}/export.json": partial(_export_json, chat),
        "DELETE conversations/{id}": lambda body, conversation: chat.delete(conversation),
    }
    for route, handle in routes.items():
        method, path = route.split()
        app.add_api_route(PREFIX + path, _in_the_pool(handle), methods=[method])


def _static(file: Path) -> Callable[[Request], Awaitable[Response]]:
    """The file is read at start-up, so that an update of the checkout cannot mix new scripts with this server."""
    data = file.read_bytes()
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(data).hexdigest()[:16]}"', "cache-control": "no-cache"}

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
    conversations, open_id = chat.conversations, body.text("open")
    known = body.get("known") or []
    if not isinstance(known, list) or not all(isinstance(each, str) for each in known):
        body.refuse("known", "a list of conversations' ids")
    with conversations.database.read():
        gone = (asked := {*known, *filter(None, [open_id])}) - conversations.existing(asked)
        listed = body.integer("listed", 1, 2**31) or LISTED
        listing, has_more = views.listing(chat, listed, None if open_id in gone else open_id)
        entry = next((entry for entry in listing if entry["id"] == open_id), None)
        thread = entry and views.thread(chat, entry["id"], body.child("have").values, body.text("around"))
    for turn in thread["turns"] if thread else ():
        views.add_html(turn)
    if entry and entry["unread"] and body.flag("watching"):
        with contextlib.suppress(ApiError):  # on a full disk, the answer can still be read
            conversations.mark_read(entry["id"])
            entry["unread"] = False
    tag = views.tag(listing)
    changed = listing if tag != body.text("list_tag") else None
    news = {"list_tag": tag, "conversations": changed, "has_more": has_more, "gone": sorted(gone)}
    return {"model": views.model(chat), "thread": thread, **news}


def _ask(chat: Chat, body: Fields) -> dict[str, Any]:
    turn_id = _id(body, "id") or body.refuse("id", "the new turn's id")
    question = _question(chat, body)
    attachments = [chat.attach(file) for file in question.files]
    return {"conversation": chat.ask(turn_id, question, attachments, body.flag("at_end")).conversation}


def _add_file(chat: Chat, body: Fields) -> None:
    """It needs no model, so a file is safe while that loads."""
    file_id = _id(body, "id") or body.refuse("id", "the new file's id")
    words = "".join(char if char.isprintable() else " " for char in (body.text("name") or "")[:MAX_NAME_CHARACTERS])
    name, loaded = " ".join(words.split()) or "The file", chat.kept.dispatcher.loaded
    data, database = base64_bytes(body.text("file") or "", name, "file"), chat.conversations.database
    if loaded and is_picture(name, data) and (problem := loaded.images.problem):
        raise InputError(problem, "file")
    room = database.reserve(len(data))
    chat.album.add(file_id, name, data)
    database.settle(room)


def _rename(chat: Chat, body: Fields, conversation: str) -> None:
    title = body.text("title") or ""
    if not title.strip() or len(title) > MAX_TITLE_CHARACTERS:
        body.refuse("title", f"some text of up to {MAX_TITLE_CHARACTERS} characters")
    chat.conversations.rename(conversation, title)


def _export_json(chat: Chat, body: Fields, conversation: str) -> Response:
    room = chat.room_for_files((), conversation, chat.conversations.get(conversation).last)
    room.tie(response := _file(views.json_export(chat, conversation), "application/json"))
    return response


def _file(data: bytes, media_type: str) -> Response:
    return Response(data, 200, _PRIVATE, media_type)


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
