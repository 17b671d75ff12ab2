"""`/v1/responses` and the routes under it."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from deltafin.answers.store import Store
from deltafin.errors import InputError
from deltafin.protocol.body import Document, Fields, parse_body
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import server_sent
from deltafin.protocol.responses import failed_stream
from deltafin.protocol.responses_output import OPEN, ResponseWriter, listed_input
from deltafin.server.bodies import with_body
from deltafin.server.kept.service import ResponseService
from deltafin.server.replies import (
    EVENT_EVERY_S,
    KEEP_ALIVE_S,
    json_response,
    keep_alive_comment,
    slow_headers,
)

_FOLLOW_EVERY_S = 0.05


class ResponseRoutes:
    def __init__(self, kept: ResponseService) -> None:
        self._kept = kept

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/responses")(self.create)
        app.get("/v1/responses")(self.newest)
        app.post("/v1/responses/input_tokens")(self.input_tokens)
        app.get("/v1/responses/{answer_id}")(self.retrieve)
        app.get("/v1/responses/{answer_id}/input_items")(self.input_items)
        app.delete("/v1/responses/{answer_id}")(self.delete)
        app.post("/v1/responses/{answer_id}/cancel")(self.cancel)
        app.post("/v1/responses/{answer_id}/resume")(self.resume)

    async def create(self, request: Request) -> Response:
        _ = self._kept.dispatcher.model  # while that loads, refuse before the body is read
        return await with_body(request, self._create)

    async def input_tokens(self, request: Request) -> Response:
        count = await with_body(request, lambda raw: self._kept.count_tokens(parse_body(raw).values))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    def newest(self, request: Request) -> Response:
        limit, data = limit_of(request), []
        ids = self._kept.store.newest(limit + 1, request.query_params.get("after"))
        for answer_id in ids[:limit]:
            try:
                data.append(self._kept.response(answer_id))
            except ApiError as error:
                if error.status != 404:  # it has just been deleted
                    raise
        return listing(data, has_more=len(ids) > limit)

    def input_items(self, answer_id: str, request: Request) -> Response:
        with self._kept.store.room_for(answer_id):
            return self._input_items(answer_id, request)

    def _input_items(self, answer_id: str, request: Request) -> Response:
        query, limit = query_of(request), limit_of(request)
        items = listed_input(self._kept.store.request(answer_id)["input"])
        if query.choice("order", ["asc", "desc"]) != "asc":
            items.reverse()
        if (after := request.query_params.get("after")) is not None:
            ids = [item["id"] for item in items]
            items = items[ids.index(after) + 1 :] if after in ids else query.refuse("after", "the id of an input item")
        return listing(items[:limit], has_more=len(items) > limit)

    def retrieve(self, answer_id: str, request: Request) -> Response:
        query = query_of(request)
        after = query.integer("starting_after", -1)
        if not query.flag("stream"):
            return json_response(self._kept.response(answer_id))
        if after is not None and not self._kept.store.outline(answer_id).get("background"):
            # A waiting client's keep-alives took event numbers, and they are not stored.
            problem = "Only an answer in the background keeps its event numbers"
            raise InputError(f"{problem}; leave out `starting_after` to get all of this one.", "starting_after")
        return self._stream(answer_id, -1 if after is None else after)

    def delete(self, answer_id: str) -> Response:
        self._kept.delete(answer_id)
        return json_response({"id": answer_id, "object": "response", "deleted": True})

    def cancel(self, answer_id: str) -> Response:
        self._kept.stop(answer_id)
        return json_response(self._kept.response(answer_id))

    def resume(self, answer_id: str) -> Response:
        self._kept.resume(answer_id)
        return json_response(self._kept.response(answer_id))

    def _create(self, raw: bytes) -> Response:
        body = parse_body(raw)
        try:
            return self._answer(body)
        except InputError as error:
            if error.code != "context_length_exceeded" or not body.flag("stream"):
                raise
            return Response(failed_stream(self._kept.dispatcher.model_name, error), headers=slow_headers(stream=True))

    def _answer(self, body: Fields) -> Response:
        if not body.flag("background"):
            return self._kept.foreground(body.values)
        answer = self._kept.start(body.values)
        if body.flag("stream"):
            return self._stream(answer.id, -1)
        return json_response(ResponseWriter(body.values, answer).response(answer))

    def _stream(self, answer_id: str, after: int) -> Response:
        follower = _Follower(self._kept.store, answer_id, after)
        return StreamingResponse(self._follow(answer_id, follower), headers=slow_headers(stream=True))

    async def _follow(self, answer_id: str, follower: "_Follower") -> AsyncIterator[bytes]:
        event_at = bytes_at = time.monotonic()
        while not follower.ended:
            try:
                if self._kept.dispatcher.stopping.is_set():
                    raise ApiError(503, "The server is stopping; ask for the rest once it is back.", "shutting_down")
                data = await run_in_threadpool(follower.news)
            except ApiError as error:
                yield follower.failure(error)
                return
            now = time.monotonic()
            if data or (now - event_at >= EVENT_EVERY_S and not follower.ended):
                event_at = bytes_at = now
                yield data or follower.keep_alive()
            elif now - bytes_at >= KEEP_ALIVE_S:
                bytes_at = now
                yield keep_alive_comment(self._kept.background.pass_progress(answer_id))
            await asyncio.sleep(0 if follower.ended else _FOLLOW_EVERY_S)


class _Follower:
    """The events of a kept answer, past the number `after`. It reads only the store, so any server can write them."""

    def __init__(self, store: Store, answer_id: str, after: int) -> None:
        self.ended = False
        self._store, self._id, self._after = store, answer_id, after
        self._writer = ResponseWriter(store.outline(answer_id), store.get(answer_id))
        self._pieces = 0
        self._status = "queued"

    def news(self) -> bytes:
        with self._store.database.read():
            self._status, _ = self._store.status_and_tokens(self._id)
            pieces = self._store.pieces(self._id, self._pieces)
            ending = None if self._status in OPEN else self._store.get(self._id)
        events = self._writer.opening() + self._writer.feed(pieces) + (self._writer.closing(ending) if ending else [])
        self._pieces, self.ended = self._pieces + len(pieces), ending is not None
        return b"".join(server_sent(event) for event in events if event["sequence_number"] > self._after)

    def keep_alive(self) -> bytes:
        """It repeats the last number, so that the numbers do not depend on timing."""
        return server_sent(self._writer.keep_alive(self._status, self._last_number()))

    def failure(self, error: ApiError) -> bytes:
        """The stream's failure, not the answer's. OpenAI's SDK raises only for the nested form."""
        details = {"code": error.code, "message": str(error), "param": None}
        return server_sent({"type": "error", "sequence_number": self._last_number(), **details, "error": details})

    def _last_number(self) -> int:
        return max(self._writer.next_number - 1, self._after)


def query_of(request: Request) -> Fields:
    return Fields({name: _value(text) for name, text in request.query_params.items()})


def _value(text: str) -> Any:
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def limit_of(request: Request, most: int = 100, usual: int = 20) -> int:
    return query_of(request).integer("limit", 1, most) or usual


def listing(data: list[Document], has_more: bool, **more: Any) -> Response:
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return json_response({"object": "list", "data": data, **ends, "has_more": has_more, **more})
