"""The page's own files, and the headers that keep a browser from running or fetching anything else."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from deltafin.server.page import STATIC_PREFIX

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types answer"
)
HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link's host would be looked up without a click
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class StaticFile:
    """Read at start-up, so that an update of the checkout cannot mix new scripts with the running server."""

    def __init__(self, file: Path) -> None:
        self.url_path = "/" if file.name == "index.html" else STATIC_PREFIX + file.name
        self._data, self._media_type = file.read_bytes(), _MEDIA_TYPES[file.suffix]
        self._tag = f'"{hashlib.sha256(self._data).hexdigest()[:16]}"'

    async def serve(self, request: Request) -> Response:
        headers = HEADERS | {"etag": self._tag, "cache-control": "no-cache"}
        if request.headers.get("if-none-match") == self._tag:
            return Response(None, 304, headers)
        return Response(self._data, 200, headers, self._media_type)


def static_files() -> list[StaticFile]:
    return [StaticFile(file) for file in (Path(__file__).parent / "static").iterdir() if file.suffix in _MEDIA_TYPES]
