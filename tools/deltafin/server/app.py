"""The routes. Checking and tokenizing run in a thread pool, so that /health and the keep-alives never wait."""

import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from deltafin import host
from deltafin.engine.request import Setup
from deltafin.errors import InputError
from deltafin.server import model_id, tokenizing
from deltafin.server.answers import Answer
from deltafin.server.body import Fields, parse_body, to_json
from deltafin.server.dialects import DIALECTS, messages, responses
from deltafin.server.dialects.dialect import Dialect
from deltafin.server.errors import NO_RETRY, ApiError
from deltafin.server.guards import Access, RequestGuard, SiteGuard, with_body
from deltafin.server.keep_alive import KeepAliveResponse
from deltafin.server.kept.keeper import Keeper
from deltafin.server.kept.routes import ResponseRoutes
from deltafin.server.page.chat import Chat
from deltafin.server.page.routes import add_page_routes
from deltafin.server.parsing import RequestParser
from deltafin.server.refusals import error_response
from deltafin.server.worker import Worker
from deltafin.text.tokenizer import Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class Loaded:
    """The parts of a loaded model that other threads may use."""

    worker: Worker
    parser: RequestParser
    tokenizer: Tokenizer
    setup: Setup
    max_context: int


@dataclass
class Service:
    """Written by the model's thread, read by the routes."""

    kept: Keeper
    chat: Chat
    stage: str = "starting"
    model: str = model_id()
    stopping: threading.Event = field(default_factory=threading.Event)
    loaded: Loaded | None = None
    started_at: float = field(default_factory=time.time)

    def require_loaded(self) -> Loaded:
        if self.loaded is None:
            message = f"The model is still loading ({self.stage}); try again when /health answers 200."
            raise ApiError(503, message, "model_loading", headers={"retry-after": "5"})
        return self.loaded


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def answering(self, dialect: Dialect) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            loaded, stopping = self._service.require_loaded(), self._service.stopping

            def read(body: Fields) -> Answer:
                return Answer(dialect.read(loaded.parser, body), loaded.tokenizer, stopping)

            return KeepAliveResponse(loaded.worker, await _read(request, read))

        return answer

    async def count_tokens(self, request: Request) -> Response:
        return _json(await _read(request, partial(messages.count_tokens, self._service.require_loaded().parser)))

    async def tokenize(self, request: Request) -> Response:
        ids = await _read(request, partial(tokenizing.tokenize, self._service.require_loaded().parser))
        return _json({"tokens": list(ids), "count": len(ids)})

    async def detokenize(self, request: Request) -> Response:
        text = await _read(request, partial(tokenizing.detokenize, self._service.require_loaded().parser))
        return _json({"prompt": text})

    async def tokenizer_info(self) -> Response:
        """With this and the two routes above, lm-eval needs no tokenizer of its own."""
        tokenizer = self._service.require_loaded().tokenizer
        return _json({"eos_token": tokenizer.decode([tokenizer.eos]), "bos_token": None})

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self) -> Response:
        return _json(self._model_card())

    async def health(self) -> Response:
        service = self._service
        vitals = {"seconds": round(time.time() - service.started_at, 1), "resident_bytes": host.resident_bytes()}
        if service.loaded is None:
            return _json({"status": "loading", "progress": service.stage, **vitals}, 503)
        model = {"model": service.model, "max_context": service.loaded.max_context, **service.loaded.setup.summary()}
        status = service.loaded.worker.status()
        for entry in status["requests"]:
            if entry["id"].startswith("resp_"):  # anyone may ask for this, and a whole id opens a kept answer
                entry["id"] = entry["id"][:16]
        return _json({"status": "ok", **model, **vitals, **status})

    def _model_card(self) -> dict[str, Any]:
        service = self._service
        return {"id": service.model, "object": "model", "created": int(service.started_at), "owned_by": "deltafin"}


def build_app(service: Service, access: Access) -> FastAPI:
    middleware = [
        Middleware(SiteGuard, access=access),
        Middleware(CORSMiddleware, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]),
        Middleware(RequestGuard, access=access),
    ]
    app = FastAPI(openapi_url=None, redirect_slashes=False, middleware=middleware)
    routes = _Routes(service)
    for dialect in DIALECTS:
        if dialect is not responses.DIALECT:  # its routes also keep the answer
            app.post(dialect.path)(routes.answering(dialect))
    ResponseRoutes(service.kept, lambda: service.require_loaded().worker, service.stopping.is_set).add_to(app)
    app.post("/v1/messages/count_tokens")(routes.count_tokens)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    add_page_routes(app, service)
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


async def _read(request: Request, read: Callable[[Fields], T]) -> T:
    return await with_body(request, lambda raw: read(parse_body(raw)))


def _json(document: dict[str, Any], status: int = 200) -> Response:
    return Response(to_json(document), status, media_type="application/json")


async def _report(request: Request, error: Exception) -> Response:
    return error_response(_api_error(request, error), request.scope)


def _api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError.of_input(error)
    if isinstance(error, HTTPException):
        routes = f"POST {', '.join(dialect.path for dialect in DIALECTS)} or /tokenize, or GET /v1/models or /health"
        message = f"There is no {request.method} {request.scope['path']:.200}; use {routes}."
        return ApiError(error.status_code, message, "unknown_url", headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The request was cut short; send it again.")
    return ApiError(500, f"The server failed with {type(error).__name__}; see its log.", headers=NO_RETRY)
