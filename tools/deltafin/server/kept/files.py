"""`/v1/files`, for the SDKs of OpenAI and Anthropic. An upload comes through memory, and no temporary file."""

import contextlib
import logging
import mimetypes
import re
import time
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import Send

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.protocol.body import Document
from deltafin.protocol.errors import ApiError
from deltafin.server.bodies import with_body
from deltafin.server.kept.routes import limit_of, listing, query_of
from deltafin.server.kept.service import ResponseService
from deltafin.server.replies import json_response

if TYPE_CHECKING:
    from python_multipart.multipart import Field, File

MOST_LISTED = 10_000  # as at OpenAI
MOST_PARTS = 16
MAX_NAME_CHARACTERS = 255
_PURPOSES = ("batch", "user_data", "vision", "assistants", "evals", "fine-tune")
# A browser must not run an uploaded page, which would have the chat page's origin.
_AS_A_DOWNLOAD = {"content-disposition": "attachment", "x-content-type-options": "nosniff", "cache-control": "no-store"}


class FileRoutes:
    def __init__(self, kept: ResponseService) -> None:
        self._kept, self._files = kept, kept.files

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/files")(self.create)
        app.get("/v1/files")(self.newest)
        app.get("/v1/files/{file_id}")(self.retrieve)
        app.get("/v1/files/{file_id}/content")(self.content)
        app.delete("/v1/files/{file_id}")(self.delete)

    async def create(self, request: Request) -> Response:
        return await with_body(request, lambda raw: self._create(raw, request))

    def newest(self, request: Request) -> Response:
        given, limit = request.query_params, limit_of(request, MOST_LISTED, MOST_LISTED)
        if "ids" in given or "ids[]" in given:
            raise InputError("`ids` is not supported; ask for each file by its id.", "ids")
        oldest_first = query_of(request).choice("order", ["asc", "desc"]) == "asc"
        files = self._files.listed(
            limit + 1, given.get("after") or given.get("page"), given.get("purpose"), oldest_first
        )
        next_page = files[limit - 1]["id"] if len(files) > limit else None  # Anthropic's cursor
        return listing([_shown(file, request) for file in files[:limit]], next_page is not None, next_page=next_page)

    def retrieve(self, file_id: str, request: Request) -> Response:
        return json_response(_shown(self._files.get(file_id), request))

    def content(self, file_id: str) -> Response:
        self._files.row(file_id)  # while a 404 can still be sent
        return _Download(self._files.content(file_id), 200, _AS_A_DOWNLOAD, "application/octet-stream")

    def delete(self, file_id: str) -> Response:
        self._kept.delete_file(file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True, "type": "file_deleted"})

    def _create(self, raw: bytes, request: Request) -> Response:
        name, data, fields = _read_form(raw, request.headers.get("content-type", ""))
        if (purpose := fields.get("purpose", "user_data")) not in _PURPOSES:
            raise InputError(f"`purpose` must be one of {', '.join(_PURPOSES)}.", "purpose")
        if any(field.startswith("expires") for field in fields):
            warn_once("an upload's expiry is ignored: a file stays until it is deleted.")
        database = self._kept.store.database
        room = database.reserve(len(data))
        with database.write():
            self._kept.store.require_room(len(data))
            file_id = self._files.add(name, purpose, data)
        database.settle(room)
        return self.retrieve(file_id, request)


class _Download(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        """If the file is deleted meanwhile, the connection breaks, so that no client takes a part for the whole."""
        with contextlib.suppress(ApiError):
            await super().stream_response(send)


def _read_form(raw: bytes, content_type: str) -> tuple[str, bytes, dict[str, str]]:
    """The file's name, its bytes, and the other fields."""
    from python_multipart import create_form_parser

    files: list[File] = []
    fields: list[tuple[str, str]] = []

    def on_field(field: "Field") -> None:
        if len(fields) == MOST_PARTS:
            raise ValueError
        fields.append((_text(field.field_name), _text(field.value)))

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
    name = re.split(r"[/\\]", _text(file.file_name))[-1][-MAX_NAME_CHARACTERS:]
    return name or "upload", file.file_object.read(), dict(fields)


def _text(data: bytes | None) -> str:
    return (data or b"")[-4096:].decode(errors="replace")


def _shown(file: Document, request: Request) -> Document:
    if "anthropic-version" not in request.headers:
        return file
    return {name: file[name] for name in ("id", "filename", "expires_at")} | {
        "type": "file",
        "size_bytes": file["bytes"],
        "mime_type": mimetypes.guess_type(file["filename"])[0] or "application/octet-stream",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(file["created_at"])),
        "downloadable": True,
    }
