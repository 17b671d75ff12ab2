"""The routes by which `kimi_run.py`, the terminal chat and batches use this server. Only its own user reaches them."""

import asyncio
import contextlib
import json
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import asdict

from fastapi import APIRouter, Depends, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deltafin import memory
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled
from deltafin.protocol import relay
from deltafin.protocol.answer import Answer, reserve_answer
from deltafin.protocol.body import Document
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import Started, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.server.bodies import with_body
from deltafin.server.dispatcher import AcceptedRequest, Dispatcher, Output
from deltafin.server.guards import is_from_owner
from deltafin.server.replies import KEEP_ALIVE_S, json_response, slow_headers

_PROGRESS_EVERY_S = 0.2


class RelayRoutes:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._source = relay.source_digest()  # at start-up, since the files may be updated under a running server
        self._relays = weakref.WeakValueDictionary[str, _Relay]()
        self.router = APIRouter(dependencies=[Depends(_require_owner)])
        self.router.get(relay.ABOUT)(self.about)
        self.router.post(relay.ANSWER)(self.answer)
        self.router.post(relay.CLOSE)(self.close)
        self.router.post(relay.ESTIMATE)(self.estimate)

    async def about(self) -> Response:
        """Commands of other versions read `source` and `status`, so those two must stay."""
        dispatcher = self._dispatcher
        status = "stopping" if dispatcher.stopping.is_set() else "ready" if dispatcher.loaded else "loading"
        offer = asdict(self._offer()) if status == "ready" else None
        return json_response({"source": self._source, "status": status, "offer": offer})

    async def answer(self, request: Request) -> Response:
        response = await with_body(request, lambda raw: _Relay(self._dispatcher, self._read(json.loads(raw))))
        self._relays[response.parsed.id] = response
        return response

    async def close(self, request: Request) -> Response:
        body = await request.json()
        if response := self._relays.get(body["id"]):
            response.close(body["delivered"])
        return json_response({})

    async def estimate(self, request: Request) -> Response:
        def respond(raw: bytes) -> Response:
            body, model = json.loads(raw), self._dispatcher.model
            work = [self._read(document) for document in body["work"]]
            coming = min(body["window"], sum(len(parsed.requests) for parsed in work))
            places = self._dispatcher.places(coming if work[0].requests[0].in_batch else 0)
            places = min(places, len(model.engine.scheduler.line()) + coming)
            return json_response(model.estimate(work, places)._asdict())

        return await with_body(request, respond)

    def _read(self, document: Document) -> ParsedRequest:
        model = self._dispatcher.model
        return relay.read_request(document, model.parser, model.weights)

    def _offer(self) -> relay.Offer:
        model = self._dispatcher.model
        return relay.Offer(
            label=model.weights.label,
            model_key=model.identity.model_key,
            choices=model.choices,
            layer_class=str(model.engine.identity.layer_class),
            setup=model.engine.setup,
            limits=model.parser.limits,
            max_context=model.engine.max_context,
            ram_gb=model.settings.ram_gb,
            saves_state=model.settings.state_gb > 0,
            image_settings=list(model.images.image_settings),
            parallel=self._dispatcher.batch_places,
        )


async def _require_owner(request: Request) -> None:
    if not is_from_owner(request.scope):
        raise HTTPException(404)


class _Relay(AcceptedRequest, Response):
    """Streams all that the engine tells of an answer, from which the command makes the same answer in its process.

    A finished answer keeps its stream and its journals until the command has written it out, which may yet fail.
    """

    notifies = False  # the command does

    def __init__(self, dispatcher: Dispatcher, parsed: ParsedRequest) -> None:
        super().__init__(dispatcher)
        self.background, self.parsed = None, parsed
        self.held: memory.Reservation = reserve_answer(parsed, wait_s=memory.WAIT_S)
        self._engine = dispatcher.model.engine
        self._events: asyncio.Queue[Document] = asyncio.Queue()
        self._shown: dict[object, float] = {}  # when each kind of progress was last sent
        self._is_delivered = False

    @property
    def has_unread(self) -> bool:
        return self.answer.error is None and not self._is_delivered

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        with self.held:
            self._events.put_nowait({"kind": "accepted", **self._totals()})
            self._dispatcher.submit(self.parsed, self)
            try:
                await StreamingResponse(self._stream(), headers=slow_headers(stream=True))(scope, receive, send)
            finally:
                self.answer.cancel()

    def close(self, delivered: bool) -> None:
        """A running answer ends once its work is saved. A waiting one would only be noticed after the running pass."""
        self._is_delivered = delivered
        self.answer.cancel()
        if not set(self.answer.sequences) & set(self._engine.scheduler.running):
            self._end(Cancelled())

    def on_progress(self, progress: Progress) -> None:
        kind, now = (progress.phase, progress.picture, progress.waiting_for), time.monotonic()
        if now - self._shown.get(kind, -_PROGRESS_EVERY_S) >= _PROGRESS_EVERY_S:
            self._shown[kind] = now
            self._send({"kind": "progress", "progress": asdict(progress)})

    def deliver(self, output: Output) -> None:
        if isinstance(output, Started):
            sequence = self.answer.sequences[output.choice]
            replayed = 0 if sequence.decode_began else min(len(sequence.journal.tokens), sequence.most_new)
            scores = list(map(relay.write_score, output.prompt_scores or ()))
            start = {"reused": output.cached_tokens, "replayed": replayed, "seed": sequence.journal.seed}
            self._send({"kind": "started", "choice": output.choice, "prompt_scores": scores, **start})
        elif isinstance(output, Wrote) and (token := output.delta.token):
            score = relay.write_score(token.score)
            self._send({"kind": "token", "choice": output.choice, "id": token.id, "score": score})

    def on_end(self, answer: Answer) -> None:
        last = self._dispatcher.release(answer)
        self._end(answer.error, last if isinstance(last, ApiError) else None)

    def _end(self, error: BaseException | None, words: ApiError | None = None) -> None:
        choices = [{"reason": each.finish_reason, "stats": asdict(each.stats)} for each in self.answer.sequences]
        failure = error and {"type": type(error).__name__, "message": str(words), "code": words and words.code}
        self._send({"kind": "ended", "choices": choices, "error": failure, **self._totals()})

    def _totals(self) -> Document:
        return {"passes": self._engine.passes, "bytes_read": self._engine.bytes_read}

    def _send(self, event: Document) -> None:
        with contextlib.suppress(RuntimeError):  # the HTTP thread has ended
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _stream(self) -> AsyncIterator[str]:
        event: Document = {"kind": "alive"}
        while not event.get("error"):  # which `close` brings about at the latest
            try:
                async with asyncio.timeout(KEEP_ALIVE_S):
                    event = await self._events.get()
            except TimeoutError:
                event = {"kind": "alive"}
            yield f"data: {json.dumps(event)}\n\n"
