"""Who may talk to the server, and how much they may send.

Loopback is not private: a web page can reach it through a rebound DNS name, or with a form's `text/plain` POST.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltafin.protocol.errors import TOO_LARGE, ApiError
from deltafin.server import page
from deltafin.server.replies import error_response
from deltafin.server.token import Token

MAX_BODY_BYTES = 192 * 2**20  # the largest picture in base64, or about 40 photos of an ordinary phone
_DRAIN_S = 5.0
_LISTS = ("/v1/responses", "/v1/batches", "/v1/files")
_DOCKER_HOST = "host.docker.internal"
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")


def host_name(authority: str) -> str | None:
    """The name or address in `name[:port]`, or None if it is anything else."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else None


def is_loopback(name: str | None) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False


def is_from_owner(scope: Scope) -> bool:
    """Whether it came through the socket of `client`, which has no port, and which only the server's user can reach."""
    return scope["server"] is None or scope["server"][1] is None


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    hosts: frozenset[str] = frozenset()  # beyond loopback, Docker's name for it and the address that was dialled
    origins: frozenset[str] = frozenset()  # beyond the server's own, and pages served from loopback
    token: Token | None = None  # in place of a key, for what is private

    def check_host(self, authority: str, dialled: str) -> None:
        name = host_name(authority)
        if not (is_loopback(name) or name in (_DOCKER_HOST, dialled) or name in self.hosts):
            fix = f"start the server with --allow-host {name or 'NAME'}"
            raise ApiError(403, f"The Host {authority!r:.200} is not allowed; {fix}.", "host_not_allowed")

    def check_origin(self, origin: str, host: str, method: str, path: str) -> None:
        """`host` has passed `check_host`. Other local pages may call the API, but not read what others asked."""
        scheme, _, authority = origin.partition("://")
        name = host_name(authority) if scheme in ("http", "https") else None
        is_own = name is not None and authority.lower() == host.lower()
        if not is_own and _is_upload(method, path):  # any page could send a form, with no preflight
            message = f"The Origin {origin!r:.200} may not upload files, as no other page may; upload from a program."
            raise ApiError(403, message, "origin_not_allowed")
        is_local = (is_loopback(name) or name == _DOCKER_HOST) and not _is_private(method, path)
        if not (is_own or is_local or origin.lower() in self.origins):
            fix = f"start the server with --allow-origin {origin:.200}"
            raise ApiError(403, f"The Origin {origin!r:.200} is not allowed; {fix}.", "origin_not_allowed")

    def check_key(self, headers: Headers, method: str, path: str) -> None:
        if self.api_key is not None and not _is_public(path):
            fix = "send the server's K3_API_KEY or --api-key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            _require_secret(headers, self.api_key, f"The API key is missing or wrong; {fix}.", "invalid_api_key")
        elif self.token is not None and _is_private(method, path) and not _is_public(path):
            place = "in k3-meta/server-token under its root" if self.token.path else "in the address that it printed"
            message = f"This needs the server's token, which is {place}; send it as `Authorization: Bearer TOKEN`."
            _require_secret(headers, self.token.text, message, "invalid_token")


class SiteGuard:
    """Refuses a foreign Host or Origin. It runs before CORS, so that can allow every origin that gets through."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._access.check_host(headers.get("host", ""), "" if is_from_owner(scope) else scope["server"][0])
            for origin in headers.getlist("origin"):
                self._access.check_origin(origin, headers["host"], scope["method"], scope["path"])
        except ApiError as error:
            await _refuse(error, scope, receive, send)
        else:
            await self._app(scope, receive, send)


class RequestGuard:
    """Refuses a wrong key, and a body of a wrong size or type. It runs after CORS, so a page can read why."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_size(received_bytes)
            return message

        try:
            if not is_from_owner(scope):
                self._access.check_key(headers, scope["method"], scope["path"])
            if scope["method"] == "POST" and _is_routed(scope):  # a path that we lack gets its 404
                if _has_body(headers):  # a cancellation has none
                    wanted = "multipart/form-data" if _is_upload("POST", scope["path"]) else "application/json"
                    _check_content_type(headers.get("content-type", ""), wanted)
                _check_size(int(headers.get("content-length", 0)))
        except ApiError as error:
            return await _refuse(error, scope, receive, send)
        await self._app(scope, receive_within_limit, send)


async def _refuse(error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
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


def _is_public(path: str) -> bool:
    """Probes have no key, and the chat page must load before it can ask for one."""
    return path in ("/health", "/") or path.startswith(page.STATIC_PREFIX)


def _is_private(method: str, path: str) -> bool:
    """Whether it gives away what others have asked. The router also takes a path with a line break at its end."""
    return path.startswith(page.PREFIX) or (method == "GET" and path.rstrip() in _LISTS)


def _is_upload(method: str, path: str) -> bool:
    return (method, path.rstrip()) == ("POST", "/v1/files")


def _require_secret(headers: Headers, secret: str, message: str, code: str) -> None:
    """Either header may have it, since a client can fill the other from a variable that is meant for elsewhere."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), secret.encode()) for each in given):
        raise ApiError(401, message, code, headers={"www-authenticate": "Bearer"})


def _is_routed(scope: Scope) -> bool:
    return any(route.matches(scope)[0] == Match.FULL for route in scope["app"].routes)


def _has_body(headers: Headers) -> bool:
    return "transfer-encoding" in headers or headers.get("content-length", "0") != "0"


def _check_content_type(content_type: str, wanted: str) -> None:
    if content_type.partition(";")[0].strip().lower() != wanted:
        message = f"The Content-Type is {content_type!r:.80}; send the header `Content-Type: {wanted}`."
        raise ApiError(415, message, "unsupported_media_type")


def _check_size(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        message = f"The request's body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send a smaller one."
        raise ApiError(413, message, TOO_LARGE)
