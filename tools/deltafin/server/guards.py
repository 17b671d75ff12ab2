"""Who may talk to the server, and what they may send.

Loopback is not private: a web page can reach it through a rebound DNS name, or with a form's `text/plain` POST, and so
can the machine's other users.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltafin import console
from deltafin.files import atomic_write, make_folder
from deltafin.protocol import relay
from deltafin.protocol.errors import TOO_LARGE, ApiError
from deltafin.server import page
from deltafin.server.replies import error_response

MAX_BODY_BYTES = 192 * 2**20  # the largest picture in base64, or about 40 photos of an ordinary phone
_DRAIN_S = 5.0
_LISTS = ("/v1/responses", "/v1/batches", "/v1/files")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")


class Token:
    """Keeps other users of the machine out of the conversations, on a server that has no key.

    It travels in an address's fragment, which a browser sends to nobody, and then in a header. A cookie would go to
    every port of the host. It is kept in the root, so that a browser stays let in; `path` is None if that failed.
    """

    def __init__(self, folder: Path) -> None:
        self.text, path = secrets.token_hex(24), folder / "server-token"
        self.path: Path | None = path
        try:
            make_folder(folder)
            with FileLock(f"{path}.lock"):
                if known := _read_token(path):
                    self.text = known
                else:
                    with atomic_write(path, private=True) as file:
                        file.write(f"{self.text}\n".encode())
        except OSError as error:
            console.warn(f"cannot keep the page's token in {path} ({error.strerror}), so the next start has another.")
            self.path = None

    def printable(self, url: str) -> str:
        """The page's address for stderr. A log that others may read is only told where the token is."""
        with contextlib.suppress(OSError):
            if self.path is None or sys.stderr.isatty() or _is_ours_alone(sys.stderr.fileno()):
                return f"{url}#token={self.text}"
        return f"{url} (it asks for the token in {self.path})"

    @contextlib.contextmanager
    def redirect(self, url: str, port: int) -> Iterator[str]:
        """An address that leads a browser to the page with the token, and that may show in the process list."""
        with contextlib.ExitStack() as cleanup:
            if self.path is not None:
                path = self.path.absolute().with_name(f"open-{port}.html")
                with contextlib.suppress(OSError):  # the page then asks for the token
                    with atomic_write(path, private=True, durable=False) as file:
                        file.write(f'<meta http-equiv="refresh" content="0;url={url}#token={self.text}">\n'.encode())
                    cleanup.callback(path.unlink, missing_ok=True)
                    url = path.as_uri()
            yield url


def _read_token(path: Path) -> str | None:
    """None if there is none, if it is damaged, or if somebody else could know it."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if _is_ours_alone(file.fileno()) and re.fullmatch(rb"[0-9a-f]{48}", text := file.read(64).strip()):
            return text.decode()
    return None


def _is_ours_alone(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


@dataclass(frozen=True)
class Access:
    """Its two checks raise ApiError. CORS stands between them: it can allow every origin that has passed the first,
    and lets a page read why the second refused it."""

    api_key: str | None = field(default=None, repr=False)
    hosts: frozenset[str] = frozenset()  # beyond loopback, Docker's name for it and the address that was dialled
    origins: frozenset[str] = frozenset()  # beyond the server's own, and pages served from loopback
    token: Token | None = None  # in place of a key, for what is private

    def check_site(self, scope: Scope, headers: Headers) -> None:
        """Refuse a foreign Host or Origin. Other local pages may call the API, but not read what others asked."""
        host, dialled = headers.get("host", ""), "" if is_from_owner(scope) else scope["server"][0]
        if not (_is_local(name := host_name(host)) or name == dialled or name in self.hosts):
            fix = f"start the server with --allow-host {name or 'NAME'}"
            raise ApiError(403, f"The Host {host!r:.200} is not allowed; {fix}.", "host_not_allowed")
        for origin in headers.getlist("origin"):
            scheme, _, authority = origin.partition("://")
            name = host_name(authority) if scheme in ("http", "https") else None
            if name is not None and authority.lower() == host.lower():
                continue
            if _is_upload(scope):  # any page could send a form, with no preflight
                problem = "may not upload files, as no other page may; upload from a program"
            elif origin.lower() in self.origins or (_is_local(name) and not _is_private(scope)):
                continue
            else:
                problem = f"is not allowed; start the server with --allow-origin {origin:.200}"
            raise ApiError(403, f"The Origin {origin!r:.200} {problem}.", "origin_not_allowed")

    def check_request(self, scope: Scope, headers: Headers) -> None:
        """Refuse a wrong key, and a body of a wrong type or size. A path that no route has is left to get its 404."""
        # Probes have no key, and the chat page must load before it can ask for one.
        is_public = scope["path"] in ("/health", "/") or scope["path"].startswith(page.STATIC_PREFIX)
        if not (is_public or is_from_owner(scope)):
            self._check_secret(scope, headers)
        if scope["method"] == "POST" and any(route.matches(scope)[0] == Match.FULL for route in scope["app"].routes):
            given, length = headers.get("content-type", ""), headers.get("content-length", "0")
            wanted = "multipart/form-data" if _is_upload(scope) else "application/json"
            has_body = length != "0" or "transfer-encoding" in headers  # a cancellation has none
            if has_body and given.partition(";")[0].strip().lower() != wanted:
                message = f"The Content-Type is {given!r:.80}; send the header `Content-Type: {wanted}`."
                raise ApiError(415, message, "unsupported_media_type")
            _check_size(scope, int(length))

    def _check_secret(self, scope: Scope, headers: Headers) -> None:
        """Either header may have it, since a client can fill the other from a variable that is meant for elsewhere."""
        if self.api_key is not None:
            fix = "send the server's K3_API_KEY or --api-key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            secret, message, code = self.api_key, f"The API key is missing or wrong; {fix}.", "invalid_api_key"
        elif self.token is not None and _is_private(scope):
            place = "in k3-meta/server-token under its root" if self.token.path else "in the address that it printed"
            message = f"This needs the server's token, which is {place}; send it as `Authorization: Bearer TOKEN`."
            secret, code = self.token.text, "invalid_token"
        else:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(each.strip().encode("latin-1"), secret.encode()) for each in given):
            raise ApiError(401, message, code, headers={"www-authenticate": "Bearer"})


@dataclass
class Guard:
    """The middleware for one of those checks. It also counts the body, since a chunked one states no length."""

    app: ASGIApp
    check: Callable[[Scope, Headers], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            _check_size(scope, received_bytes)
            return message

        try:
            self.check(scope, Headers(scope=scope))
        except ApiError as error:
            refusal = error_response(error, scope)
        else:
            return await self.app(scope, receive_within_limit, send)
        await send({"type": "http.response.start", "status": refusal.status_code, "headers": refusal.raw_headers})
        await send({"type": "http.response.body", "body": refusal.body, "more_body": True})
        # Closing a socket with unread data resets it, and a client that is still writing would never see the answer.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_S):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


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


def _check_size(scope: Scope, body_bytes: int) -> None:
    """Only memory limits what the owner's command relays, as it does when the command runs alone."""
    is_relayed = is_from_owner(scope) and scope["path"] in (relay.ANSWER, relay.ESTIMATE)
    if body_bytes > MAX_BODY_BYTES and not is_relayed:
        message = f"The request's body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send a smaller one."
        raise ApiError(413, message, TOO_LARGE)


def _is_local(name: str | None) -> bool:
    return is_loopback(name) or name == "host.docker.internal"


def _is_private(scope: Scope) -> bool:
    """Whether it gives away what others have asked. The router also takes a path with a line break at its end."""
    return scope["path"].startswith(page.PREFIX) or (scope["method"] == "GET" and scope["path"].rstrip() in _LISTS)


def _is_upload(scope: Scope) -> bool:
    return scope["method"] == "POST" and scope["path"].rstrip() == "/v1/files"
