"""Sends a failure, in the shape of the API that the request's path belongs to."""

import asyncio
import contextlib

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltafin.server.body import to_json
from deltafin.server.dialects import dialect_at
from deltafin.server.errors import ApiError

_DRAIN_S = 5.0


def error_response(error: ApiError, scope: Scope) -> Response:
    document = dialect_at(scope["path"]).error(error)
    return Response(to_json(document), error.status, error.headers, "application/json")


async def refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
    """Answer a request that may still be arriving.

    Closing a socket with unread data resets it, and a client that is still writing would never see the answer.
    """
    response = error_response(error, scope)
    await send({"type": "http.response.start", "status": error.status, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_S):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
