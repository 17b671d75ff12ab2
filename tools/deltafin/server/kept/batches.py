"""`/v1/batches`. Creating one makes a kept answer of each row, and `background` does the rest."""

import json
import time
from dataclasses import replace
from pathlib import PurePosixPath

from fastapi import FastAPI, Request, Response

from deltafin import memory
from deltafin.answers.batches import RUNNING, listed_errors
from deltafin.batch.tasks import MOST_NAMED, URLS, Defaults, Row, Say, request_of, rows_in
from deltafin.errors import DeltafinError, InputError
from deltafin.protocol import COMPLETIONS
from deltafin.protocol.body import VALUE_BYTES, Document, Fields, parse_body
from deltafin.protocol.responses_output import KeptAnswer
from deltafin.server.bodies import with_body
from deltafin.server.kept.routes import limit_of, listing
from deltafin.server.kept.service import ResponseService
from deltafin.server.replies import json_response
from deltafin.text.files import text_of

MOST_ROWS = 50_000  # as at OpenAI
ROW_BYTES = 1 << 10  # beside its text: in memory while the file is read, and in the database
_NAME = "The batch's file"

Faults = list[tuple[int | None, str]]


class BatchRoutes:
    def __init__(self, kept: ResponseService) -> None:
        self._kept, self._batches, self._files = kept, kept.batches, kept.files

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/batches")(self.create)
        app.get("/v1/batches")(self.newest)
        app.get("/v1/batches/{batch_id}")(self.retrieve)
        app.delete("/v1/batches/{batch_id}")(self.delete)
        app.post("/v1/batches/{batch_id}/cancel")(self.cancel)
        app.post("/v1/batches/{batch_id}/resume")(self.resume)

    async def create(self, request: Request) -> Response:
        return await with_body(request, lambda raw: self._create(parse_body(raw)))

    def newest(self, request: Request) -> Response:
        limit = limit_of(request)
        batches = self._batches.listed(limit + 1, request.query_params.get("after"))
        return listing([*map(self._with_holdup, batches[:limit])], has_more=len(batches) > limit)

    def retrieve(self, batch_id: str) -> Response:
        return json_response(self._with_holdup(self._batches.get(batch_id)))

    def cancel(self, batch_id: str) -> Response:
        self._batches.end(batch_id, "cancelled")
        self._kept.background.wake()
        return self.retrieve(batch_id)

    def resume(self, batch_id: str) -> Response:
        if self._batches.reopen(batch_id):
            self._kept.background.resumed(batch_id)
        return self.retrieve(batch_id)

    def delete(self, batch_id: str) -> Response:
        self._kept.delete_batch(batch_id)
        return json_response({"id": batch_id, "object": "batch", "deleted": True})

    def _with_holdup(self, batch: Document) -> Document:
        problem = self._kept.background.holdup(batch["id"]) if batch["status"] == RUNNING else None
        return batch | {"errors": listed_errors([(None, problem)], "waiting")} if problem else batch

    def _create(self, body: Fields) -> Response:
        """Once this returns, the batch survives a kill."""
        model, database = self._kept.dispatcher.model, self._kept.store.database
        endpoint, file = body.required_choice("endpoint", URLS), self._input_file(body)
        fields = {"endpoint": endpoint, "model": model.parser.model, "metadata": body.document("metadata")}
        fields["completion_window"] = body.text("completion_window") or "24h"
        tokens, upright = model.images.image_settings
        like = KeptAnswer("", model.parser.model, model.identity.batch_key, 0, int(time.time()), 0)
        like = replace(like, image_tokens=tokens, image_upright=upright)
        self._kept.store.require_room()
        with memory.reserve(2 * file["bytes"], "Reading the batch's file", "input_file_id") as held:
            notices, parts = list[str](), self._files.content(file["id"])
            requests, faults = _read(b"".join(parts), file["filename"], endpoint, held, notices.append)
            coming_bytes = sum(ROW_BYTES + len(text) for _, _, text in requests)
            room = database.reserve(coming_bytes)
            with database.write():
                self._kept.store.require_room(coming_bytes)
                batch_id = self._batches.add(file["id"], fields | {"notices": notices[:MOST_NAMED]}, like.fingerprint)
                for request in requests:
                    self._batches.add_row(batch_id, like, model.parser.default_effort, *request)
                if faults:
                    self._batches.end(batch_id, "failed", listed_errors(faults, "invalid_request"))
            database.settle(room)
        response = self.retrieve(batch_id)
        self._kept.background.wake()
        return response

    def _input_file(self, body: Fields) -> Document:
        """The purpose matters, or each line of a document would become a prompt."""
        file_id = body.required_text("input_file_id")
        if not self._files.has(file_id) or (file := self._files.get(file_id))["purpose"] != "batch":
            problem = "`input_file_id` names no file that was uploaded with the purpose `batch`"
            raise InputError(f"{problem}; upload one to /v1/files.", "input_file_id")
        return file


def _read(
    data: bytes, name: str, endpoint: str, held: memory.Reservation, say: Say
) -> tuple[list[tuple[str, str, str]], Faults]:
    """Each row's custom_id, URL and body as JSON. If there are faults, there are no rows."""
    copies = 6 if data.isascii() else 18  # its bytes, its text, its lines, their values and their JSON again
    values = data.count(b",") + 3 * (data.count(b"[") + data.count(b"{"))
    held.resize(copies * len(data) + VALUE_BYTES * values + ROW_BYTES * max(map(data.count, (b"\n", b"\r"))))
    requests, faults = list[tuple[str, str, str]](), Faults()
    try:
        for row in rows_in(text_of(data, _NAME, say), _NAME, PurePosixPath(name).suffix.lower(), say):
            if len(requests) == MOST_ROWS:
                raise DeltafinError(f"{_NAME} has more rows than the limit of {MOST_ROWS:,}; split it.")
            try:
                requests.append(_request(row, endpoint))
            except InputError as error:
                faults.append((row.line, str(error)))
            if len(faults) == MOST_NAMED:
                break
    except DeltafinError as error:
        faults.append((None, str(error)))
    return [] if faults else requests, faults


def _request(row: Row, endpoint: str) -> tuple[str, str, str]:
    """A bare prompt is a user's message, unless the batch is one of raw completions."""
    if row.url is None and "prompt" not in row.body:
        row.url = endpoint
    url, body = request_of(row, Defaults(endpoint != COMPLETIONS, [], {}))
    try:
        return row.name, url, json.dumps(body)
    except RecursionError:
        raise InputError("It is nested too deeply; flatten it.") from None
