"""The routes by which `kimi_run.py`, the terminal chat and batches use this server. Only its own user reaches them."""

import io
import json
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import asdict

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from deltafin import memory
from deltafin.engine.estimate import Estimator
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled
from deltafin.protocol import relay
from deltafin.protocol.answer import Answer
from deltafin.protocol.body import Document
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import Started, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.server.bodies import COPIES, with_body
from deltafin.server.dispatcher import Dispatcher, Output
from deltafin.server.guards import is_from_owner
from deltafin.server.replies import KEEP_ALIVE_S, LiveResponse, json_response, slow_headers

_PROGRESS_EVERY_S = 0.2
_PIXEL_COPIES = 2  # of a body while it arrives: its chunks, and their sum


def add_relay_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    source = relay.source_digest()  # at start-up, since the files may be updated under a running server
    relays, for_owner = weakref.WeakValueDictionary[str, _Relay](), [Depends(_require_owner)]

    @app.get(relay.ABOUT, dependencies=for_owner)
    async def about() -> Response:
        """Commands of other versions read `source` and `status`, so those two must stay."""
        if dispatcher.loaded and not dispatcher.stopping.is_set():
            return json_response({"source": source, "status": "ready", "offer": asdict(_offer(dispatcher))})
        return json_response({"source": source, "status": "stopping" if dispatcher.stopping.is_set() else "loading"})

    @app.post(relay.ANSWER, dependencies=for_owner)
    async def answer(request: Request) -> Response:
        """The body is a line of JSON, and then the pixels of its pictures."""

        def accept(raw: bytes) -> _Relay:
            model, body = dispatcher.model, io.BytesIO(raw)
            line = body.readline()
            with memory.reserve(COPIES * len(line), "The request's text"):
                return _Relay(dispatcher, relay.read_request(json.loads(line), model.parser, model.weights, body))

        response = await with_body(request, accept, _PIXEL_COPIES)
        relays[response.parsed.id] = response
        return response

    @app.post(relay.CLOSE, dependencies=for_owner)
    async def close(request: Request) -> Response:
        body = await request.json()
        if response := relays.get(body["id"]):
            response.close(body["delivered"])
        return json_response({})

    @app.post(relay.ESTIMATE, dependencies=for_owner)
    async def estimate(request: Request) -> Response:
        return json_response(await with_body(request, lambda raw: _estimate(dispatcher, json.loads(raw))))


async def _require_owner(request: Request) -> None:
    if not is_from_owner(request.scope):
        raise HTTPException(404)


def _offer(dispatcher: Dispatcher) -> relay.Offer:
    model = dispatcher.model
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
        parallel=dispatcher.batch_places,
    )


def _estimate(dispatcher: Dispatcher, body: Document) -> Document:
    """For a command that will send its `work`, at most `window` replies at a time. This needs no pixels."""
    model = dispatcher.model
    work = [relay.read_request(document, model.parser, model.weights, io.BytesIO()) for document in body["work"]]
    requests = [request for parsed in work for request in parsed.requests]
    coming = min(body["window"], len(requests))
    places = min(dispatcher.places(coming if requests[0].in_batch else 0), len(model.engine.scheduler.line()) + coming)
    return Estimator.of_engine(model.engine, places).estimate(requests)._asdict()


class _Relay(LiveResponse[Document]):
    """Streams all that the engine tells of an answer, from which the command makes the same answer in its process.

    A finished answer keeps its stream and its journals until the command has written it out, which may yet fail.
    """

    notifies = False  # the command does

    def __init__(self, dispatcher: Dispatcher, parsed: ParsedRequest) -> None:
        super().__init__(dispatcher, parsed)
        self._engine = dispatcher.model.engine
        self._shown: dict[object, float] = {}  # when each kind of progress was last sent
        self._is_delivered = False
        self.inbox.put_nowait({"kind": "accepted", **self._totals()})

    @property
    def has_unread(self) -> bool:
        return self.answer.error is None and not self._is_delivered

    async def follow(self, scope: Scope, receive: Receive, send: Send) -> None:
        await StreamingResponse(self._stream(), headers=slow_headers(stream=True))(scope, receive, send)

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
            self.post({"kind": "progress", "progress": asdict(progress)})

    def deliver(self, output: Output) -> None:
        if isinstance(output, Started):
            sequence = self.answer.sequences[output.choice]
            replayed = 0 if sequence.decode_began else min(len(sequence.journal.tokens), sequence.most_new)
            scores = list(map(relay.write_score, output.prompt_scores or ()))
            start = {"reused": output.cached_tokens, "replayed": replayed, "seed": sequence.journal.seed}
            self.post({"kind": "started", "choice": output.choice, "prompt_scores": scores, **start})
        elif isinstance(output, Wrote) and (token := output.delta.token):
            score = relay.write_score(token.score)
            self.post({"kind": "token", "choice": output.choice, "id": token.id, "score": score})

    def on_end(self, answer: Answer) -> None:
        last = self._dispatcher.release(answer)
        self._end(answer.error, last if isinstance(last, ApiError) else None)

    def _end(self, error: BaseException | None, words: ApiError | None = None) -> None:
        choices = [{"reason": each.finish_reason, "stats": asdict(each.stats)} for each in self.answer.sequences]
        failure = error and {"type": type(error).__name__, "message": str(words), "code": words and words.code}
        self.post({"kind": "ended", "choices": choices, "error": failure, **self._totals()})

    def _totals(self) -> Document:
        return {"passes": self._engine.passes, "bytes_read": self._engine.bytes_read}

    async def _stream(self) -> AsyncIterator[str]:
        """It ends with an error, which for a finished answer is the cancellation that `close` posts."""
        event: Document = {}
        while not event.get("error"):
            event = await self.take(KEEP_ALIVE_S) or {"kind": "alive"}
            yield f"data: {json.dumps(event)}\n\n"
