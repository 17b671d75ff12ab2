"""Sends replies, from the HTTP thread: a document, an error, or an answer that may take hours.

An answer's status line waits a moment, so that a quick failure gets a real status. After it has gone, a stream reports
a failure in an error event. A whole reply can only break off: clients take any complete 200 for a success.
"""

import asyncio
import contextlib
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltafin import memory
from deltafin.protocol import dialect_at
from deltafin.protocol.answer import reserve_answer
from deltafin.protocol.body import Document, document_bytes, to_json
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.events import Finished, activity
from deltafin.protocol.parsing import ParsedRequest
from deltafin.server.dispatcher import AcceptedRequest, Dispatcher, Output

T = TypeVar("T")

KEEP_ALIVE_S = 0.25  # a client's timeout counts silence, so this cannot slow down later
EVENT_EVERY_S = 2.0  # some clients count only the events of their API as life, and not comments
_LONGEST_HOLD_S = 10.0
_SLICE_BYTES = 256 << 10


def json_response(document: Document, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return _JsonResponse(to_json(document), status, headers)


class _JsonResponse(Response):
    """A large one counts against the budget for as long as its client takes to read it."""

    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with memory.Reservation("The reply") as held:
            if len(self.body) > memory.SMALL_BYTES:
                await run_in_threadpool(held.resize, len(self.body))
            await self.send(send)

    async def send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_last(self.body, send)


async def _send_last(data: bytes | memoryview, send: Send) -> None:
    """In slices, so that it returns only once the client has nearly all, and the socket's buffer holds no copy."""
    for start in range(0, len(data) or 1, _SLICE_BYTES):
        end = start + _SLICE_BYTES
        await send({"type": "http.response.body", "body": data[start:end], "more_body": end < len(data)})


def error_response(error: ApiError, scope: Scope) -> Response:
    """In the shape of the API that the request's path belongs to."""
    return json_response(dialect_at(scope["path"]).error(error), error.status, error.headers)


def keep_alive_comment(progress: Mapping[str, Any] | None) -> bytes:
    """A line of a stream that clients skip, and that a person with curl can read."""
    return f": {activity(progress or {}) or 'waiting'}\n\n".encode()


class LiveResponse(AcceptedRequest, Response, Generic[T]):
    """Submits a request when it is sent, and cancels it when it ends. The model's thread posts to its inbox.

    Make it in the thread pool, since it may wait for the answer's memory.
    """

    held: memory.Reservation

    def __init__(self, dispatcher: Dispatcher, parsed: ParsedRequest) -> None:
        super().__init__(dispatcher)
        self.held = reserve_answer(parsed, document_bytes(parsed.body), memory.WAIT_S)
        self.parsed = replace(parsed, body={})  # the body may be large, so an encoder takes what it needs at once
        self.background = None  # FastAPI reads it
        self.inbox = asyncio.Queue[T]()

    @abstractmethod
    async def follow(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send what comes to the inbox, until it ends or the client leaves."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        with self.held:
            self._dispatcher.submit(self.parsed, self)
            try:
                await self.follow(scope, receive, send)
            finally:
                self.answer.cancel()

    def post(self, item: T) -> None:
        with contextlib.suppress(RuntimeError):  # the HTTP thread has ended
            self._loop.call_soon_threadsafe(self.inbox.put_nowait, item)

    async def take(self, timeout_s: float) -> T | None:
        if not self.inbox.empty():
            return self.inbox.get_nowait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                return await self.inbox.get()
        return None


class _Ending(NamedTuple):
    data: bytes  # the last of the reply


class KeepAliveResponse(LiveResponse[Output | _Ending]):
    """Carries an answer to its client in the words of its API, without ever falling silent for long."""

    def __init__(self, dispatcher: Dispatcher, parsed: ParsedRequest) -> None:
        super().__init__(dispatcher, parsed)
        self._stream, self._encoder, self._spoke_at = parsed.stream, parsed.encoder(), time.monotonic()

    def deliver(self, output: Output) -> None:
        self.post(output)

    async def follow(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            first = await self._next(KEEP_ALIVE_S if self._stream else _hold_s(Headers(scope=scope)))
            if isinstance(first, ApiError):
                await error_response(first, scope)(scope, receive, send)
            elif isinstance(first, _Ending) and not self._stream:
                await _JsonResponse(first.data).send(send)
            else:
                await self._send_slowly(first, scope, send)
        finally:
            watcher.cancel()

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.answer.cancel()
        self.inbox.put_nowait(_Ending(b""))

    async def _next(self, timeout_s: float) -> bytes | _Ending | ApiError:
        """The next bytes of the answer, or else some that only show life."""
        deadline = time.monotonic() + timeout_s
        while (left_s := deadline - time.monotonic()) > 0 and (output := await self.take(left_s)) is not None:
            if isinstance(output, _Ending | ApiError):
                return output
            documents = self._encoder.take(output)
            if isinstance(output, Finished) and output.last:
                return _Ending(self._encoder.closing(documents) if self._stream else to_json(self._encoder.whole()))
            if self._stream and documents:
                self._spoke_at = time.monotonic()
                return self._encoder.frame(documents)
        if self._stream and time.monotonic() - self._spoke_at >= EVENT_EVERY_S:
            self._spoke_at = time.monotonic()
            return self._encoder.frame(self._encoder.keep_alive())
        return keep_alive_comment(self.answer.progress()) if self._stream else b" "

    async def _send_slowly(self, output: bytes | _Ending | ApiError, scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": Headers(slow_headers(self._stream)).raw})
        while isinstance(output, bytes):
            await send({"type": "http.response.body", "body": output, "more_body": True})
            await asyncio.sleep(0)  # with outputs waiting, nothing else here lets the loop see a disconnect
            output = await self._next(KEEP_ALIVE_S)
        if isinstance(output, _Ending):
            await _send_last(output.data, send)
        elif self._stream:
            await send({"type": "http.response.body", "body": self._encoder.frame(self._encoder.failure(output))})
        else:  # returning with more promised makes uvicorn drop the connection
            await send({"type": "http.response.body", "body": error_response(output, scope).body, "more_body": True})


def slow_headers(stream: bool) -> dict[str, str]:
    return {
        "content-type": "text/event-stream; charset=utf-8" if stream else "application/json",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",  # nginx would hold the keep-alives back
        **NO_RETRY,
    }


def _hold_s(headers: Headers) -> float:
    """How long a whole reply's status line may wait. OpenAI's SDK says how patient it is."""
    try:
        timeout_s = float(headers.get("x-stainless-read-timeout", ""))
    except ValueError:
        return KEEP_ALIVE_S
    return min(timeout_s / 4, _LONGEST_HOLD_S) if timeout_s > 0 else KEEP_ALIVE_S
