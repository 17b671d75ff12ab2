"""Failures, in the shape that OpenAI's clients understand."""

import asyncio
import contextlib
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltafin.errors import InputError
from deltafin.server.body import to_json

NO_RETRY = {"x-should-retry": "false"}  # or OpenAI's SDK sends the request twice more
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_DRAIN_S = 5.0


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = dict(headers or {})
        kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = to_json({"error": {"message": message, "type": kind, "param": param, "code": code}})

    @classmethod
    def of_input(cls, error: InputError) -> "ApiError":
        return cls(400, str(error), error.code, error.field)

    def response(self) -> Response:
        return Response(self.body, self.status, self.headers, "application/json")

    async def refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request that may still be arriving.

        Closing a socket with unread data resets it, and a client that is still writing would never see the answer.
        """
        await send({"type": "http.response.start", "status": self.status, "headers": self.response().raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})
