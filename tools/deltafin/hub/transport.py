"""One HTTP request: the repository's address, the login or token that its host may see, proxies and redirects.

A signed URL is a credential, so no message here holds a URL's query or the text of a library's exception.
"""

import base64
import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from deltafin.console import warn
from deltafin.errors import Cancelled, DeltafinError
from deltafin.settings import Settings

HUB = "https://huggingface.co"
TIMEOUT_S = 15.0  # of silence, after which a connection counts as dead
CHUNK_BYTES = 256 << 10  # stays in the CPU's cache on its way to the buffer
_POOLED_CONNECTIONS = 32
_MAX_REDIRECTS = 10
_HEADERS = {"User-Agent": "deltafin", "Accept-Encoding": "identity"}  # with gzip, a CDN may ignore Range
_LINK_HEADERS = ("X-Repo-Commit", "X-Linked-Size", "X-Linked-Etag")
_TOKEN = re.compile(r"[!-~]+")
_RENEW = "replace it with a new one, or delete it"


class Retry(Exception):
    """A failure that may pass. The message is a clause such as "answered 503"."""


class Outage(Retry):
    """The network or the server is down, which is worth waiting out."""


class RateLimited(Retry):
    def __init__(self, wait_s: float | None) -> None:
        super().__init__("is limiting requests")
        self.wait_s = wait_s


@dataclass(frozen=True)
class RepoAddress:
    host: str  # a URL with no login and no final slash, safe to print and to record
    path: str  # with a slash at each end
    login: str | None = field(default=None, repr=False)  # "user:password", if the URL had them

    @classmethod
    def parse(cls, host: str, path: str, variable: str = "K3_HF_HOST") -> "RepoAddress":
        """`host` is a URL, or a bare host that means HTTPS. Slashes around either part are optional."""
        try:
            url = urlsplit(host if "://" in host else f"https://{host.lstrip('/')}")
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[\s?#\\]", host):  # the value is not quoted back: it may hold a password
            raise DeltafinError(
                f"{variable} is not valid; set it to a host such as mirror.example.org, "
                "or a URL such as http://127.0.0.1:8080."
            )
        login, _, location = url.netloc.rpartition("@")
        return cls(f"{url.scheme}://{location}{url.path.rstrip('/')}", clean_path(path), unquote(login) or None)

    def url(self, name: str) -> str:
        return self.host + self.path + quote(name)

    def __str__(self) -> str:
        return self.host + self.path


def clean_path(path: str) -> str:
    parts = [part for part in path.split("/") if part]
    if ".." in parts or re.search(r"[?#\\]|://", path):
        raise DeltafinError(
            "K3_HF_PATH is not valid; set it to a plain path such as /moonshotai/Kimi-K3/resolve/main/, "
            "and put the host in K3_HF_HOST."
        )
    return "".join(f"/{quote(unquote(part), safe='@:+,=')}" for part in parts) + "/"


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


@dataclass(frozen=True)
class Credentials:
    header: str = field(repr=False)  # the value of Authorization
    token_source: str | None = None  # where a token came from; None for a login


def find_credentials(address: RepoAddress, settings: Settings) -> Credentials | None:
    """For `address`'s own host. The Hub's token is for the Hub or HF_ENDPOINT, never for another mirror."""
    if address.login:
        return Credentials(f"Basic {base64.b64encode(address.login.encode()).decode()}")
    hub = RepoAddress.parse(settings.hf_endpoint or HUB, "/", "HF_ENDPOINT")
    if origin(address.host) != origin(hub.host) or settings.hf_no_token:
        return None
    if settings.hf_token is None:
        return _saved_token()
    if not _TOKEN.fullmatch(settings.hf_token):
        raise DeltafinError("The Hugging Face token holds a blank or an odd character; copy it into HF_TOKEN again.")
    return Credentials(f"Bearer {settings.hf_token}", "HF_TOKEN")


def _saved_token() -> Credentials | None:
    """The token that Hugging Face's own tools would find. It may be long forgotten, so a bad one stops nothing."""
    from huggingface_hub import constants, get_token

    path, saved = Path(constants.HF_TOKEN_PATH), None
    with contextlib.suppress(OSError, ValueError):
        saved = path.read_text().strip()
    try:
        token = get_token()
    except (OSError, ValueError):
        warn(f"the token in {path} cannot be read, so it is not used; {_RENEW}.")
        return None
    source = str(path) if token == saved else "HUGGING_FACE_HUB_TOKEN"
    if token and not _TOKEN.fullmatch(token):
        warn(f"the token in {source} holds a blank or an odd character, so it is not used; {_RENEW}.")
        return None
    return Credentials(f"Bearer {token}", source) if token else None


class HttpReply(NamedTuple):
    response: requests.Response
    url: str  # where the redirects ended
    linked: dict[str, str]  # what the Hub said of the file on the way; its CDN does not repeat that


class Transport:
    """`credentials` go to the origin of `host` and nowhere else."""

    def __init__(self, host: str, credentials: Credentials | None) -> None:
        self.host, self.home = host, origin(host)
        self.has_answered = False
        self._credentials = credentials
        self._token_is_refused = False
        self._lock = threading.Lock()
        # A bare adapter, because a Session would follow redirects, keep cookies and send logins from ~/.netrc.
        self._adapter = HTTPAdapter(pool_maxsize=_POOLED_CONNECTIONS)
        self._options: dict[object, Mapping[str, Any]] = {}

    def request(self, method: str, url: str, byte_range: str | None = None) -> HttpReply:
        """Follow redirects. A HEAD stops at one that describes the file, since its target may be signed for GET."""
        linked: dict[str, str] = {}
        for _ in range(_MAX_REDIRECTS):
            response = self._send(method, url, {"Range": byte_range} if byte_range else {})
            linked = {name: response.headers[name] for name in _LINK_HEADERS if name in response.headers} | linked
            self._raise_if_busy(response)
            if response.is_redirect:
                self.excerpt(response)
                url = _redirect_target(url, response.headers["Location"])
            if not response.is_redirect or (method == "HEAD" and "X-Linked-Size" in linked):
                self.has_answered = True
                return HttpReply(response, url, linked)
        raise Retry("redirects in a circle")

    def excerpt(self, response: requests.Response) -> str:
        """Close a reply that holds no file, and return its reason or the start of its text, with no secret in it."""
        text = ""
        with response, contextlib.suppress(Outage), _network_errors():
            text = response.raw.read(4096).decode(errors="replace")
        text = response.headers.get("X-Error-Message", text)  # the Hub's reason, which the reply to a HEAD has too
        own = self._credentials.header.partition(" ")[2] if self._credentials else ""
        for secret in (own, *re.split("[&=]", urlsplit(response.url).query)):
            text = text.replace(secret, "...") if len(secret) > 5 else text
        return " ".join(re.sub(r"<[^>]*>|\?\S+|[^ -~]", " ", text).split())[:160]

    def close(self) -> None:
        self._adapter.close()

    def _send(self, method: str, url: str, headers: dict[str, str]) -> requests.Response:
        """With the credentials if the URL may have them. The Hub refuses a stale token even where it needs none."""
        credentials = self._credentials
        if credentials and not self._token_is_refused and origin(url) == self.home:
            response = self._exchange(method, url, headers | {"Authorization": credentials.header})
            if response.status_code != 401 or credentials.token_source is None:
                return response
            reason = f"401 {self.excerpt(response)}".strip()
            with self._lock:
                if not self._token_is_refused:
                    source = credentials.token_source
                    warn(f"{self.host} refuses the token in {source} ({reason}), so it is not used; {_RENEW}.")
                self._token_is_refused = True
        return self._exchange(method, url, headers)

    def _exchange(self, method: str, url: str, headers: dict[str, str]) -> requests.Response:
        request = requests.PreparedRequest()
        request.prepare_method(method)
        request.prepare_headers(_HEADERS | headers)
        request.url = url  # as given: requoting it would break a signature
        if origin(url) not in self._options:  # proxies and certificates, from the usual variables
            self._options[origin(url)] = requests.Session().merge_environment_settings(url, {}, True, None, None)
        with _network_errors():
            return self._adapter.send(request, timeout=TIMEOUT_S, **self._options[origin(url)])

    def _raise_if_busy(self, response: requests.Response) -> None:
        status = response.status_code
        if status == 429:
            self.has_answered = True
            self.excerpt(response)
            reset = re.search(r"\bt=(\d{1,6})", response.headers.get("RateLimit", ""))
            reset = reset or re.fullmatch(r"(\d{1,6})", response.headers.get("Retry-After", ""))
            raise RateLimited(float(reset[1]) if reset else None)
        if status == 408 or (status >= 500 and status != 501):
            self.excerpt(response)
            raise Outage(f"answered {status}")


def body(response: requests.Response, cancel: threading.Event) -> Iterator[bytes]:
    with _network_errors():
        while chunk := response.raw.read(CHUNK_BYTES, decode_content=False):
            if cancel.is_set():
                raise Cancelled
            yield chunk


def _redirect_target(url: str, location: str) -> str:
    with contextlib.suppress(ValueError):
        target = urljoin(url, location)
        scheme, host, _ = origin(target)
        if scheme in ("http", "https") and host:
            return target
    raise Retry("redirects to something that is not a web address")


@contextlib.contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except (requests.exceptions.InvalidSchema, requests.exceptions.InvalidURL):
        raise DeltafinError(
            "The address or the proxy cannot be used; check K3_HF_HOST, HTTPS_PROXY and ALL_PROXY "
            "(a SOCKS proxy needs `pip install pysocks`)."
        ) from None
    except requests.exceptions.ProxyError:
        raise Outage("cannot be reached through the proxy") from None
    except requests.exceptions.SSLError:
        raise Outage("gives no valid HTTPS connection") from None
    except (requests.Timeout, urllib3.exceptions.TimeoutError):
        raise Outage("does not answer") from None
    except (OSError, urllib3.exceptions.HTTPError):
        raise Outage("cannot be reached") from None
