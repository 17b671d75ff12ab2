"""Reads a request's body, within the memory that the budget has for requests."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool

from deltafin import memory
from deltafin.protocol.body import Document, Fields, parse_body
from deltafin.protocol.errors import ApiError
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.replies import json_response

T = TypeVar("T")
Handler = Callable[[Fields], Document | Response]

COPIES = 6  # of a body at its peak: its bytes, its text, its parsed strings, and a picture's on their way from base64
SILENCE_S = 60.0
LONGEST_WAIT_S = 120.0  # for a turn, while the line moves
_WHAT = "The request's body"
_large: dict[memory.Reservation, int] = {}  # the bytes of each large body that has its turn; only the loop touches it


def post_to_model(app: FastAPI, dispatcher: Dispatcher, path: str) -> Callable[[Handler], None]:
    """A decorator that makes a route of a function from a JSON body to its reply, which needs the loaded model."""

    def add(handle: Handler) -> None:
        def respond(raw: bytes) -> Response:
            reply = handle(parse_body(raw))
            return reply if isinstance(reply, Response) else json_response(reply)

        @app.post(path)
        async def route(request: Request) -> Response:
            _ = dispatcher.model  # while that loads, refuse before the body is read
            return await with_body(request, respond)

    return add


async def with_body(request: Request, handle: Callable[[bytes], T], copies: int = COPIES) -> T:
    """Call `handle` in the thread pool, so that /health and the keep-alives never wait for it."""

    def run(raw: bytes) -> T:
        held.resize(copies * len(raw))
        return handle(raw)

    with memory.one_request(), memory.Reservation(_WHAT) as held:
        try:
            return await run_in_threadpool(run, await _read(request, held, copies))
        finally:
            _large.pop(held, None)


async def _read(request: Request, held: memory.Reservation, copies: int) -> bytes:
    """A body that must wait for memory does so unread. `request.body()` would keep it until the answer ends."""
    announced, received = int(request.headers.get("content-length", 0)), 0
    chunks, stream, refusal = list[bytes](), request.stream(), None
    while True:
        try:
            async with asyncio.timeout(SILENCE_S):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise ApiError(408, f"No more of the request came for {SILENCE_S:.0f} s; send it again.") from None
        if chunk is None:
            break
        received += len(chunk)
        if refusal is None:  # else read on, since a client that is still writing would never see the answer
            chunks.append(chunk)
            try:
                if copies * received > max(held.nbytes, memory.SMALL_BYTES):
                    await _make_room(held, copies * (announced or received * 5 // 4))
            except memory.NoMemory as error:
                refusal = error
                chunks.clear()
                held.release()
                _large.pop(held, None)
    if refusal is not None:
        raise refusal
    return b"".join(chunks)


async def _make_room(held: memory.Reservation, nbytes: int) -> None:
    """Several large bodies take at most half of the memory, or none might find room for its pictures and its answer."""
    memory.require(nbytes, _WHAT, replacing=held)
    began = moved_at = time.monotonic()
    ahead = set(_large)
    while (others := sum(_large.values()) - _large.get(held, 0)) and others + nbytes > memory.most_bytes() // 2:
        if ahead != _large.keys():
            ahead, moved_at = set(_large), time.monotonic()
        if time.monotonic() > min(moved_at + memory.WAIT_S, began + LONGEST_WAIT_S):
            raise memory.NoMemory.busy(_WHAT)
        await asyncio.sleep(memory.RETRY_S)
    _large[held] = nbytes
    await run_in_threadpool(held.resize, nbytes)
