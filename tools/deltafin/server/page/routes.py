"""The routes that the page's scripts call. They are the page's own, and no API: they change whenever it does."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response

from deltafin.errors import InputError
from deltafin.pictures import sources
from deltafin.server.body import Fields, parse_body, to_json
from deltafin.server.errors import ApiError
from deltafin.server.guards import with_body
from deltafin.server.page import PREFIX, exports, views, waits
from deltafin.server.page.about import TOY_PICTURE_QUESTION, TOY_QUESTIONS
from deltafin.server.page.conversations import Attachment, Question, TurnSettings
from deltafin.server.page.files import HEADERS, static_files

if TYPE_CHECKING:
    from deltafin.server.app import Service

MAX_TITLE_CHARACTERS = 200
MAX_NAME_CHARACTERS = 100  # of a picture; the rest is dropped
_ID = re.compile(r"[0-9a-f]{16}")
_EFFORTS = ("none", "low", "high", "max")
_PRIVATE = HEADERS | {"cache-control": "no-store"}


def add_page_routes(app: FastAPI, service: "Service") -> None:
    for file in static_files():
        app.get(file.url_path)(file.serve)
    page, chat = _Page(service), service.chat
    routes: list[tuple[str, str, Callable[..., Any]]] = [
        ("POST", "sync", page.sync),
        ("POST", "estimate", page.estimate),
        ("POST", "turns", page.ask),
        ("POST", "turns/{turn}/stop", lambda body, turn: chat.stop(turn)),
        ("POST", "turns/{turn}/continue", lambda body, turn: chat.resume(turn)),
        ("POST", "turns/{turn}/show", lambda body, turn: chat.show(turn)),
        ("POST", "pictures", page.add_picture),
        ("GET", "pictures/{picture}", page.preview),
        ("DELETE", "pictures/{picture}", lambda body, picture: chat.album.discard([picture])),
        ("POST", "conversations/{conversation}/title", page.rename),
        ("GET", "conversations/{conversation}/export.md", page.export_markdown),
        ("GET", "conversations/{conversation}/export.json", page.export_json),
        ("DELETE", "conversations/{conversation}", lambda body, conversation: chat.delete(conversation)),
    ]
    for method, path, handle in routes:
        app.add_api_route(PREFIX + path, _in_the_pool(handle), methods=[method])


def _in_the_pool(handle: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
    """`handle` takes the body and the path's parameters, and returns a Response, a document or nothing."""

    def respond(raw: bytes, parameters: dict[str, str]) -> Response:
        result = handle(parse_body(raw or b"{}"), **parameters)
        if isinstance(result, Response):
            return result
        return Response(to_json(result or {}), 200, _PRIVATE, "application/json")

    async def route(request: Request) -> Response:
        return await with_body(request, lambda raw: respond(raw, request.path_params))

    return route


class _Page:
    def __init__(self, service: "Service") -> None:
        self._service, self._chat = service, service.chat

    def sync(self, body: Fields) -> dict[str, Any]:
        """Everything that a tab shows. The list is left out if it still has the tab's `list_tag`."""
        conversations, open_id = self._chat.conversations, body.text("open")
        with conversations.database.read():
            listing = views.listing(self._chat)
            entry = next((entry for entry in listing if entry["id"] == open_id), None)
            thread = entry and views.thread(self._chat, entry["id"], body.child("have").values)
        if entry and entry["unread"] and body.flag("watching"):
            with contextlib.suppress(ApiError):  # on a full disk, the answer can still be read
                conversations.mark_read(entry["id"])
                entry["unread"] = False
        tag = views.tag(listing)
        changed = listing if tag != body.text("list_tag") else None
        return {"model": self._model(), "list_tag": tag, "conversations": changed, "thread": thread}

    def estimate(self, body: Fields) -> dict[str, Any]:
        worker, question = self._service.require_loaded().worker, _question(body)
        return waits.estimate(self._chat, worker, question, self._attachments(question))

    def ask(self, body: Fields) -> dict[str, Any]:
        turn_id = _id(body, "id") or body.refuse("id", "the new turn's id")
        question = _question(body)
        return {"conversation": self._chat.ask(turn_id, question, self._attachments(question)).conversation}

    def add_picture(self, body: Fields) -> None:
        """It needs no model, so a picture is safe while that loads."""
        picture_id = _id(body, "id") or body.refuse("id", "the new picture's id")
        words = "".join(char if char.isprintable() else " " for char in (body.text("name") or "")[:MAX_NAME_CHARACTERS])
        name, loaded = " ".join(words.split()) or "The picture", self._service.loaded
        if loaded and loaded.parser.sight and (problem := loaded.parser.sight.problem):
            raise InputError(problem, "image")
        self._chat.album.add(picture_id, name, sources.base64_bytes(body.text("image") or "", name, "image"))

    def preview(self, body: Fields, picture: str) -> Response:
        return Response(self._chat.album.preview(picture), 200, _PRIVATE, "image/jpeg")

    def rename(self, body: Fields, conversation: str) -> None:
        title = body.text("title") or ""
        if not title.strip() or len(title) > MAX_TITLE_CHARACTERS:
            body.refuse("title", f"some text of up to {MAX_TITLE_CHARACTERS} characters")
        self._chat.conversations.rename(conversation, title)

    def export_markdown(self, body: Fields, conversation: str) -> Response:
        return Response(exports.markdown_export(self._chat, conversation), 200, _PRIVATE, "text/markdown")

    def export_json(self, body: Fields, conversation: str) -> Response:
        return Response(exports.json_export(self._chat, conversation), 200, _PRIVATE, "application/json")

    def _attachments(self, question: Question) -> list[Attachment]:
        return [self._chat.attach(picture, self._service.require_loaded().parser) for picture in question.pictures]

    def _model(self) -> dict[str, Any]:
        about, loaded = self._chat.about, self._service.loaded
        speeds = loaded and waits.speeds(self._chat, loaded.worker.speeds())
        return {
            "ready": loaded is not None,
            "stage": self._service.stage,
            "name": about.name,
            "setup": about.setup,
            "toy": about.toy,
            "questions": TOY_QUESTIONS if about.toy else (),
            "picture_question": TOY_PICTURE_QUESTION if about.toy else None,
            "most_picture_bytes": sources.MOST_BYTES,
            "greedy": about.greedy,
            "temperature": about.temperature,
            "token_s": speeds and speeds.token_s,
            "in_memory": self._chat.conversations.database.path is None,
        }


def _question(body: Fields) -> Question:
    text, chosen = body.text("text") or "", body.child("settings")
    pictures = body.get("pictures") or []
    if not isinstance(pictures, list) or not all(isinstance(each, str) and _ID.fullmatch(each) for each in pictures):
        body.refuse("pictures", "a list of pictures' ids")
    sources.check_count(len(pictures), "pictures")
    if not text.strip() and not pictures:
        body.refuse("text", "a message that is not blank")
    temperature = None if chosen.get("temperature") is None else chosen.number("temperature", 0, 2, default=0)
    settings = TurnSettings(chosen.text("system") or "", chosen.choice("effort", _EFFORTS) or "low", temperature)
    return Question(_id(body, "conversation"), _id(body, "parent"), text, settings, tuple(pictures))


def _id(body: Fields, name: str) -> str | None:
    value = body.text(name)
    if value is not None and not _ID.fullmatch(value):
        body.refuse(name, "16 hexadecimal digits")
    return value
