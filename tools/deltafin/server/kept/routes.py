"""`/v1/responses`, `/v1/files` and `/v1/batches`. FastAPI runs a route that is not `async` in the thread pool."""

import asyncio
import contextlib
import logging
import mimetypes
import re
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse
from starlette.types import Send

from deltafin.answers.batches import RUNNING, listed_errors
from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import server_sent
from deltafin.protocol.responses import failed_stream
from deltafin.protocol.responses_output import OPEN, ResponseWriter, listed_input
from deltafin.server.bodies import post_to_model, with_body
from deltafin.server.dispatcher import shutting_down
from deltafin.server.kept.service import ResponseService
from deltafin.server.replies import EVENT_EVERY_S, KEEP_ALIVE_S, json_response, keep_alive_comment, slow_headers

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MOST_LISTED_FILES = 10_000  # as at OpenAI
MOST_FORM_FIELDS = 16
MAX_NAME_CHARACTERS = 255
_FOLLOW_EVERY_S = 0.05
_PURPOSES = ("batch", "user_data", "vision", "assistants", "evals", "fine-tune")
# A browser must not run an uploaded page, which would have the chat page's origin.
_AS_A_DOWNLOAD = {"content-disposition": "attachment", "x-content-type-options": "nosniff", "cache-control": "no-store"}


def add_response_routes(app: FastAPI, kept: ResponseService) -> None:
    @post_to_model(app, kept.dispatcher, "/v1/responses")
    def create(body: Fields) -> Document | Response:
        try:
            if not body.flag("background"):
                return kept.foreground(body.values)
            answer = kept.start(body.values)
        except InputError as error:
            if error.code != "context_length_exceeded" or not body.flag("stream"):
                raise
            return Response(failed_stream(kept.dispatcher.model_name, error), headers=slow_headers(stream=True))
        if body.flag("stream"):
            return _Following(kept, answer.id, after=-1)
        return ResponseWriter(body.values, answer).response(answer)

    @post_to_model(app, kept.dispatcher, "/v1/responses/input_tokens")
    def input_tokens(body: Fields) -> Document:
        return {"object": "response.input_tokens", "input_tokens": kept.count_tokens(body.values)}

    @app.get("/v1/responses")
    def newest(request: Request) -> Response:
        limit, data = _limit(request), []
        ids = kept.store.newest(limit + 1, request.query_params.get("after"))
        for answer_id in ids[:limit]:
            try:
                data.append(kept.response(answer_id))
            except ApiError as error:
                if error.status != 404:  # it has just been deleted
                    raise
        return _listing(data, has_more=len(ids) > limit)

    @app.get("/v1/responses/{answer_id}")
    def retrieve(answer_id: str, request: Request) -> Response:
        after = _query(request).integer("starting_after", -1)
        if not _query(request).flag("stream"):
            return json_response(kept.response(answer_id))
        if after is not None and not kept.store.outline(answer_id).get("background"):
            # A waiting client's keep-alives took event numbers, and they are not stored.
            problem = "Only an answer in the background keeps its event numbers"
            raise InputError(f"{problem}; leave out `starting_after` to get all of this one.", "starting_after")
        return _Following(kept, answer_id, -1 if after is None else after)

    @app.get("/v1/responses/{answer_id}/input_items")
    def input_items(answer_id: str, request: Request) -> Response:
        with kept.store.room_for(answer_id):
            limit, items = _limit(request), listed_input(kept.store.request(answer_id)["input"])
            if not _is_ascending(request):
                items.reverse()
            if (after := request.query_params.get("after")) is not None:
                if after not in (ids := [item["id"] for item in items]):
                    _query(request).refuse("after", "the id of an input item")
                items = items[ids.index(after) + 1 :]
            return _listing(items[:limit], has_more=len(items) > limit)

    @app.post("/v1/responses/{answer_id}/cancel")
    def cancel(answer_id: str) -> Response:
        kept.stop(answer_id)
        return json_response(kept.response(answer_id))

    @app.post("/v1/responses/{answer_id}/resume")
    def resume(answer_id: str) -> Response:
        kept.resume(answer_id)
        return json_response(kept.response(answer_id))

    @app.delete("/v1/responses/{answer_id}")
    def delete(answer_id: str) -> Response:
        kept.delete(answer_id)
        return json_response({"id": answer_id, "object": "response", "deleted": True})


class _Following(StreamingResponse):
    """The events of a kept answer, past the number `after`. It reads only the store, so any server can write them."""

    def __init__(self, kept: ResponseService, answer_id: str, after: int) -> None:
        self._kept, self._id, self._after = kept, answer_id, after
        self._writer = ResponseWriter(kept.store.outline(answer_id), kept.store.get(answer_id))
        self._status, self._pieces_read = "queued", 0
        super().__init__(self._stream(), headers=slow_headers(stream=True))

    async def _stream(self) -> AsyncIterator[bytes]:
        event_at = bytes_at = time.monotonic()
        while self._status in OPEN:
            try:
                if self._kept.dispatcher.stopping.is_set():
                    raise shutting_down("ask for the rest")
                data = await run_in_threadpool(self._news)
            except ApiError as error:  # the stream's, not the answer's. OpenAI's SDK raises only for the nested form.
                details = {"code": error.code, "message": str(error), "param": None}
                yield server_sent({"type": "error", "sequence_number": self._number(), **details, "error": details})
                return
            now, is_open = time.monotonic(), self._status in OPEN
            if data or (is_open and now - event_at >= EVENT_EVERY_S):
                event_at = bytes_at = now
                yield data or server_sent(self._writer.keep_alive(self._status, self._number()))
            elif now - bytes_at >= KEEP_ALIVE_S:
                bytes_at = now
                running = self._kept.background.answers([self._id])
                yield keep_alive_comment(running[0].progress() if running else None)
            await asyncio.sleep(_FOLLOW_EVERY_S if is_open else 0)

    def _news(self) -> bytes:
        store, writer = self._kept.store, self._writer
        with store.database.read():
            self._status, pieces = store.row(self._id)["status"], store.pieces(self._id, self._pieces_read)
            ended = None if self._status in OPEN else store.get(self._id)
        self._pieces_read += len(pieces)
        events = writer.opening() + writer.feed(pieces) + (writer.closing(ended) if ended else [])
        return b"".join(server_sent(event) for event in events if event["sequence_number"] > self._after)

    def _number(self) -> int:
        """A keep-alive or an error repeats the last event's, so that the numbers do not depend on timing."""
        return max(self._writer.next_number - 1, self._after)


def add_file_routes(app: FastAPI, kept: ResponseService) -> None:
    def add(raw: bytes, content_type: str) -> Document:
        name, data, fields = _read_form(raw, content_type)
        if (purpose := fields.get("purpose", "user_data")) not in _PURPOSES:
            raise InputError(f"`purpose` must be one of {', '.join(_PURPOSES)}.", "purpose")
        if any(field.startswith("expires") for field in fields):
            warn_once("an upload's expiry is ignored: a file stays until it is deleted.")
        with kept.store.adding(len(data)):
            kept.store.require_room(len(data))
            return kept.files.get(kept.files.add(name, purpose, data))

    @app.post("/v1/files")
    async def create(request: Request) -> Response:
        file = await with_body(request, lambda raw: add(raw, request.headers.get("content-type", "")))
        return json_response(_for_sdk(file, request))

    @app.get("/v1/files")
    def newest(request: Request) -> Response:
        given, limit = request.query_params, _limit(request, MOST_LISTED_FILES, MOST_LISTED_FILES)
        if "ids" in given or "ids[]" in given:
            raise InputError("`ids` is not supported; ask for each file by its id.", "ids")
        after = given.get("after") or given.get("page")
        files = kept.files.listed(limit + 1, after, given.get("purpose"), _is_ascending(request))
        next_page = files[limit - 1]["id"] if len(files) > limit else None  # Anthropic's cursor
        return _listing([_for_sdk(file, request) for file in files[:limit]], bool(next_page), next_page=next_page)

    @app.get("/v1/files/{file_id}")
    def retrieve(file_id: str, request: Request) -> Response:
        return json_response(_for_sdk(kept.files.get(file_id), request))

    @app.get("/v1/files/{file_id}/content")
    def content(file_id: str) -> Response:
        kept.files.row(file_id)  # while a 404 can still be sent
        return _Download(kept.files.content(file_id), 200, _AS_A_DOWNLOAD, "application/octet-stream")

    @app.delete("/v1/files/{file_id}")
    def delete(file_id: str) -> Response:
        kept.delete_file(file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True, "type": "file_deleted"})


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """If the file is deleted meanwhile, the connection breaks, so that no client takes a part for the whole."""
        with contextlib.suppress(ApiError):
            await super().stream_response(send)


def _read_form(raw: bytes, content_type: str) -> tuple[str, bytes, dict[str, str]]:
    """The file's name, its bytes, and the other fields. They come through memory, and no temporary file."""
    from python_multipart import create_form_parser

    files: list[File] = []
    fields: list[tuple[str, str]] = []

    def text(data: bytes | None) -> str:
        return (data or b"")[-4096:].decode(errors="replace")

    def on_field(field: "Field") -> None:
        if len(fields) == MOST_FORM_FIELDS:
            raise ValueError
        fields.append((text(field.field_name), text(field.value)))

    def on_file(file: "File") -> None:
        if files or file.field_name != b"file":
            raise ValueError
        files.append(file)

    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it would log bytes of the body
    try:
        headers = {"Content-Type": content_type.encode("latin-1")}
        form = create_form_parser(headers, on_field, on_file, config={"MAX_MEMORY_FILE_SIZE": len(raw)})
        form.write(raw)
        form.finalize()
        (file,) = files
    except ValueError:
        fix = "send one, as in `curl -F purpose=batch -F file=@requests.jsonl`"
        raise InputError(f"The body is not a form with exactly one `file`; {fix}.", "file") from None
    file.file_object.seek(0)
    name = re.split(r"[/\\]", text(file.file_name))[-1][-MAX_NAME_CHARACTERS:]
    return name or "upload", file.file_object.read(), dict(fields)


def _for_sdk(file: Document, request: Request) -> Document:
    """OpenAI's and Anthropic's use the same routes, but not the same fields."""
    if "anthropic-version" not in request.headers:
        return file
    return {name: file[name] for name in ("id", "filename", "expires_at")} | {
        "type": "file",
        "size_bytes": file["bytes"],
        "mime_type": mimetypes.guess_type(file["filename"])[0] or "application/octet-stream",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(file["created_at"])),
        "downloadable": True,
    }


def add_batch_routes(app: FastAPI, kept: ResponseService) -> None:
    def with_holdup(batch: Document) -> Document:
        problem = kept.background.holdup(batch["id"]) if batch["status"] == RUNNING else None
        return batch | {"errors": listed_errors([(None, problem)], "waiting")} if problem else batch

    @post_to_model(app, kept.dispatcher, "/v1/batches")
    def create(body: Fields) -> Response:
        response = retrieve(kept.add_batch(body))
        kept.background.wake()  # only now, so that the reply shows the batch as it was created
        return response

    @app.get("/v1/batches")
    def newest(request: Request) -> Response:
        limit = _limit(request)
        batches = kept.batches.listed(limit + 1, request.query_params.get("after"))
        return _listing([*map(with_holdup, batches[:limit])], has_more=len(batches) > limit)

    @app.get("/v1/batches/{batch_id}")
    def retrieve(batch_id: str) -> Response:
        return json_response(with_holdup(kept.batches.get(batch_id)))

    @app.post("/v1/batches/{batch_id}/cancel")
    def cancel(batch_id: str) -> Response:
        kept.batches.end(batch_id, "cancelled")
        kept.background.wake()
        return retrieve(batch_id)

    @app.post("/v1/batches/{batch_id}/resume")
    def resume(batch_id: str) -> Response:
        if kept.batches.reopen(batch_id):
            kept.background.resumed(batch_id)
        return retrieve(batch_id)

    @app.delete("/v1/batches/{batch_id}")
    def delete(batch_id: str) -> Response:
        kept.delete_batch(batch_id)
        return json_response({"id": batch_id, "object": "batch", "deleted": True})


def _query(request: Request) -> Fields:
    """Its numbers and switches are typed, so that they are read and refused as a body's are."""

    def typed(text: str) -> Any:
        is_number = re.fullmatch(r"-?[0-9]{1,18}", text)
        return int(text) if is_number else {"true": True, "false": False}.get(text.lower(), text)

    return Fields({name: typed(text) for name, text in request.query_params.items()})


def _limit(request: Request, most: int = 100, usual: int = 20) -> int:
    return _query(request).integer("limit", 1, most) or usual


def _is_ascending(request: Request) -> bool:
    return _query(request).choice("order", ["asc", "desc"]) == "asc"


def _listing(data: list[Document], has_more: bool, **more: Any) -> Response:
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return json_response({"object": "list", "data": data, **ends, "has_more": has_more, **more})
