"""The web application: its guards, the routes that keep nothing, and the reply to any failure."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from deltafin import host
from deltafin.answers.store import ROW
from deltafin.engine.request import check_ids
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures.reader import NOT_NOW
from deltafin.protocol import CHAT, COMPLETIONS, DIALECTS, MESSAGES, dialect_at, messages
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.chat import read_conversation
from deltafin.protocol.completions import read_ids, read_prompts
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.server.bodies import post_to_model
from deltafin.server.dispatcher import Dispatcher, shutting_down
from deltafin.server.guards import Access, Guard
from deltafin.server.kept.routes import add_batch_routes, add_file_routes, add_response_routes
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.chat import Chat
from deltafin.server.page.routes import add_page_routes
from deltafin.server.relay import add_relay_routes
from deltafin.server.replies import KeepAliveResponse, error_response, json_response

_CONTEXT_NAMES = ("context_length", "max_model_len", "max_input_tokens")


def build_app(kept: ResponseService, chat: Chat, access: Access) -> FastAPI:
    middleware = [
        Middleware(Guard, check=access.check_site),
        Middleware(CORSMiddleware, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]),
        Middleware(Guard, check=access.check_request),
    ]
    app, dispatcher = FastAPI(openapi_url=None, redirect_slashes=False, middleware=middleware), kept.dispatcher

    def answer(path: str, body: Fields) -> Response:
        return KeepAliveResponse(dispatcher, kept.read(dialect_at(path), body))

    async def report(request: Request, error: Exception) -> Response:
        was_stopped = isinstance(error, InputError) and error.code == NOT_NOW and dispatcher.stopping.is_set()
        return error_response(shutting_down() if was_stopped else _api_error(request, error), request.scope)

    for path in (CHAT, COMPLETIONS, MESSAGES):
        post_to_model(app, dispatcher, path)(partial(answer, path))
    _add_model_routes(app, dispatcher)
    add_response_routes(app, kept)
    add_file_routes(app, kept)
    add_batch_routes(app, kept)
    add_relay_routes(app, dispatcher)
    add_page_routes(app, chat)
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect, ImportError, Exception):
        app.add_exception_handler(kind, report)
    return app


def _add_model_routes(app: FastAPI, dispatcher: Dispatcher) -> None:
    """The routes that ask about the model, and need no pass."""

    @post_to_model(app, dispatcher, "/v1/messages/count_tokens")
    def count_tokens(body: Fields) -> Document:
        parser = dispatcher.model.parser
        return messages.count_tokens(parser, parser.fill_uploads(body))

    @post_to_model(app, dispatcher, "/tokenize")
    def tokenize(body: Fields) -> Document:
        """What the model would be fed, even if it is beyond the context."""
        parser = dispatcher.model.parser
        if parser.fill_uploads(body).get("prompt") is None:
            ids = parser.tokens(read_conversation(body), body.flag("add_generation_prompt", default=True))
        elif body.get("messages") is not None:
            raise InputError("Both `prompt` and `messages` are given; send one of them.", "prompt")
        else:
            ids, *others = read_prompts(body, parser)
            if others:
                body.refuse("prompt", "one prompt")
            check_ids(ids, parser.config.vocab_size, "prompt")
        return {"tokens": list(ids), "count": len(ids)}

    @post_to_model(app, dispatcher, "/detokenize")
    def detokenize(body: Fields) -> Document:
        ids = read_ids(body, "tokens", body.get("tokens"), "a list of token ids")
        check_ids(ids, dispatcher.model.config.vocab_size, "tokens")
        return {"prompt": dispatcher.model.parser.tokenizer.decode(ids)}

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


def _model_card(dispatcher: Dispatcher) -> Document:
    """Clients know the context's length by several names. It is known once the model has loaded."""
    card = {"id": dispatcher.model_name, "object": "model", "created": int(dispatcher.started_at)}
    length = dispatcher.loaded.engine.max_context if dispatcher.loaded else None
    return card | {"owned_by": "deltafin"} | dict.fromkeys(_CONTEXT_NAMES, length)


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
