"""The routes. Checking and tokenizing run in a thread pool, so that /health and the keep-alives never wait."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from deltafin import host
from deltafin.answers.batches import ROW
from deltafin.engine.request import check_ids
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures.reader import NOT_NOW
from deltafin.protocol import CHAT, COMPLETIONS, DIALECTS, MESSAGES, dialect_at, messages
from deltafin.protocol.body import Document, Fields, parse_body
from deltafin.protocol.chat import read_conversation
from deltafin.protocol.completions import read_ids, read_prompts
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.parsing import RequestParser
from deltafin.server.bodies import with_body
from deltafin.server.dispatcher import Dispatcher, shutting_down
from deltafin.server.guards import Access, RequestGuard, SiteGuard
from deltafin.server.kept.batches import BatchRoutes
from deltafin.server.kept.files import FileRoutes
from deltafin.server.kept.routes import ResponseRoutes
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.chat import Chat
from deltafin.server.page.routes import add_page_routes
from deltafin.server.relay import RelayRoutes
from deltafin.server.replies import KeepAliveResponse, error_response, json_response

Route = Callable[[Request], Awaitable[Response]]


def build_app(dispatcher: Dispatcher, kept: ResponseService, chat: Chat, access: Access) -> FastAPI:
    middleware = [
        Middleware(SiteGuard, access=access),
        Middleware(CORSMiddleware, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]),
        Middleware(RequestGuard, access=access),
    ]
    app = FastAPI(openapi_url=None, redirect_slashes=False, middleware=middleware)
    for path in (CHAT, COMPLETIONS, MESSAGES):
        app.post(path)(_answering(kept, path))
    for routes in (ResponseRoutes(kept), FileRoutes(kept), BatchRoutes(kept)):
        routes.add_to(app)
    app.include_router(RelayRoutes(dispatcher).router)
    app.post("/v1/messages/count_tokens")(_asking_the_parser(dispatcher, messages.count_tokens))
    app.post("/tokenize")(_asking_the_parser(dispatcher, _tokenize))
    app.post("/detokenize")(_asking_the_parser(dispatcher, _detokenize))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """With this and the two routes above, lm-eval needs no tokenizer of its own."""
        tokenizer = dispatcher.model.parser.tokenizer
        return json_response({"eos_token": tokenizer.decode([tokenizer.eos]), "bos_token": None})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model_card(dispatcher)]})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        return json_response(_model_card(dispatcher))

    @app.get("/health")
    async def health() -> Response:
        vitals = {"seconds": round(time.time() - dispatcher.started_at, 1), "resident_bytes": host.resident_bytes()}
        if dispatcher.loaded is None:
            return json_response({"status": "loading", "progress": dispatcher.stage, **vitals}, 503)
        engine, status = dispatcher.loaded.engine, dispatcher.status()
        for entry in status["requests"]:
            if entry["id"].startswith(("resp_", ROW)):  # anyone may ask for this, and a whole id opens a kept answer
                entry["id"] = entry["id"][:16]
        model = {"model": dispatcher.model_name, "max_context": engine.max_context, **engine.setup.summary()}
        return json_response({"status": "ok", **model, **vitals, **status})

    async def report(request: Request, error: Exception) -> Response:
        was_stopped = isinstance(error, InputError) and error.code == NOT_NOW and dispatcher.stopping.is_set()
        return error_response(shutting_down() if was_stopped else _api_error(request, error), request.scope)

    add_page_routes(app, chat)
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect, ImportError, Exception):
        app.add_exception_handler(kind, report)
    return app


def _answering(kept: ResponseService, path: str) -> Route:
    def respond(raw: bytes) -> Response:
        return KeepAliveResponse(kept.dispatcher, kept.read(dialect_at(path), parse_body(raw)))

    async def answer(request: Request) -> Response:
        _ = kept.dispatcher.model  # while that loads, refuse before the body is read
        return await with_body(request, respond)

    return answer


def _asking_the_parser(dispatcher: Dispatcher, ask: Callable[[RequestParser, Fields], Document]) -> Route:
    async def route(request: Request) -> Response:
        parser = dispatcher.model.parser
        return await with_body(request, lambda raw: json_response(ask(parser, parser.fill_uploads(parse_body(raw)))))

    return route


def _tokenize(parser: RequestParser, body: Fields) -> Document:
    """What the model would be fed, even if it is beyond the context."""
    if body.get("prompt") is None:
        ids = parser.tokens(read_conversation(body), body.flag("add_generation_prompt", default=True))
    elif body.get("messages") is not None:
        raise InputError("Both `prompt` and `messages` are given; send one of them.", "prompt")
    else:
        ids, *others = read_prompts(body, parser)
        if others:
            body.refuse("prompt", "one prompt")
        check_ids(ids, parser.config.vocab_size, "prompt")
    return {"tokens": list(ids), "count": len(ids)}


def _detokenize(parser: RequestParser, body: Fields) -> Document:
    ids = read_ids(body, "tokens", body.get("tokens"), "a list of token ids")
    check_ids(ids, parser.config.vocab_size, "tokens")
    return {"prompt": parser.tokenizer.decode(ids)}


def _model_card(dispatcher: Dispatcher) -> Document:
    """Clients know the context's length by several names. It is known once the model has loaded."""
    names = ("context_length", "max_model_len", "max_input_tokens")
    lengths = dict.fromkeys(names, dispatcher.loaded.engine.max_context if dispatcher.loaded else None)
    return {
        "id": dispatcher.model_name,
        "object": "model",
        "created": int(dispatcher.started_at),
        "owned_by": "deltafin",
        **lengths,
    }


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
    if isinstance(error, ImportError) and (problem := import_problem(error)):
        return ApiError(500, problem, headers=NO_RETRY)
    return ApiError(500, f"The server failed with {type(error).__name__}; see its log.", headers=NO_RETRY)
