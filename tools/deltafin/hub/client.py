"""A repository's files, whole or by range, from any number of threads and through outages.

The Hub limits how often a name may be resolved, and signs a URL for one range alone if the request had one.
So each name is resolved once, without a range, and its signed URL is used until it expires.
"""

import math
import random
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, NamedTuple, TypeVar

from deltafin.console import duration, say
from deltafin.errors import Cancelled, DeltafinError
from deltafin.hub.transport import (
    Credentials,
    HttpReply,
    Outage,
    RateLimited,
    RepoAddress,
    Retry,
    Transport,
    body,
    origin,
)

LINK_LIFE_S = 3300.0  # signed URLs last an hour
FIRST_CONTACT_S = 15.0  # how long to try a host that has never answered, which is probably mistyped
MAX_FAULTS = 8  # wrong answers in a row, as opposed to outages, before giving up
_RESOLVE_EACH_RANGE_S = 300.0  # how long to go without signed URLs, once fresh ones are refused
_MAX_RATE_LIMIT_S = 330.0  # the Hub's windows last five minutes
_MAX_PAUSE_S = 10.0
_MAX_GRACE_S = 900.0
_NOTICE_INTERVAL_S = 60.0

T = TypeVar("T")
OnBytes = Callable[[int], object]


class Unavailable(DeltafinError):
    """The source has no such file, or none for this user."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RangesIgnored(DeltafinError):
    """The source answers a range with the whole file."""


class GaveUp(DeltafinError):
    """Trying again has not helped."""


class _WholeFile(Retry):
    """One answer with the whole file in place of a range, which may be an accident."""


class RemoteFile(NamedTuple):
    """What a source says of a file. A plain web server says little."""

    size: int | None
    sha256: str | None
    commit: str | None
    etag: str | None  # changes with the content, but means nothing on another server


@dataclass
class _Link:
    url: str
    file: RemoteFile
    made_at: float  # by the wall clock, which also runs while the machine sleeps
    has_served: bool = False


@dataclass
class RetryPolicy:
    """Backs off and tries again, through an outage of up to `outage_s`, which may be infinite. Threads share one."""

    transport: Transport
    outage_s: float
    _limited_until: float = 0.0
    _noticed_at: float = -math.inf
    _working_since: float = math.inf

    def call(self, attempt: Callable[[], T], cancel: threading.Event, progress: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it returns. The count of failures starts again whenever `progress()` has grown."""
        failures, faults, reached, since = 0, 0, progress(), time.monotonic()
        pause_s = 0.0
        while not cancel.wait(max(pause_s, self._limited_until - time.monotonic())):
            try:
                result = attempt()
                self._working_since = min(self._working_since, time.monotonic())
                return result
            except Retry as failure:
                if progress() > reached:
                    failures, faults, reached, since = 0, 0, progress(), time.monotonic()
                failures += 1
                faults += not isinstance(failure, Outage | RateLimited)
                pause_s = min(_MAX_PAUSE_S, 0.025 * 2 ** min(failures, 10)) * random.uniform(0.5, 1)
                left_s = self._limit_s(failure) - (time.monotonic() - since)
                # Tolerate wrong answers for a tenth of the time that the source has worked. After hours of good
                # answers they are probably temporary, while from a new source they mean a wrong address.
                grace_s = min(_MAX_GRACE_S, (since - self._working_since) / 10)
                if (faults >= MAX_FAULTS and time.monotonic() - since >= grace_s) or left_s <= 0:
                    raise _gave_up(self.transport.host, failure) from None
                pause_s = min(pause_s, left_s)
                self._note(failure, pause_s)
        raise Cancelled

    def _limit_s(self, failure: Retry) -> float:
        if isinstance(failure, RateLimited):
            return self.outage_s + (_MAX_RATE_LIMIT_S if failure.wait_s else 0)
        return self.outage_s if self.transport.has_answered else min(self.outage_s, FIRST_CONTACT_S)

    def _note(self, failure: Retry, pause_s: float) -> None:
        now, plan = time.monotonic(), "waiting and trying again"
        if isinstance(failure, RateLimited) and failure.wait_s:
            pause_s = min(failure.wait_s, _MAX_RATE_LIMIT_S)
            self._limited_until = now + pause_s
            plan = f"waiting {duration(pause_s)} (with HF_TOKEN set, the Hub allows more)"
        if pause_s >= 1 and now - self._noticed_at > _NOTICE_INTERVAL_S:
            self._noticed_at = now
            say(f"{self.transport.host} {failure}; {plan}.")


class Client:
    def __init__(
        self, address: RepoAddress, credentials: Credentials | None = None, outage_s: float = math.inf
    ) -> None:
        self.address = address
        self._transport = Transport(address.host, credentials)
        self._retries = RetryPolicy(self._transport, outage_s)
        self._links: dict[str, _Link] = {}
        self._resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._refused_links = 0
        self._unsigned_until = 0.0
        self._has_served_range = False

    def describe(self, name: str, cancel: threading.Event) -> RemoteFile:
        return self._retries.call(lambda: self._link(name).file, cancel)

    def try_path(self, path: str, name: str, cancel: threading.Event) -> bool:
        """Use that path from now on, if it serves the file. No other thread may be using the client."""
        before = self.address, self._links
        self.address, self._links = replace(self.address, path=path), {}
        try:
            self.describe(name, cancel)
        except Unavailable:
            self.address, self._links = before
        return self.address.path == path

    def read(self, name: str, offset: int, into: memoryview, cancel: threading.Event, on_bytes: OnBytes) -> None:
        """Fill `into` with one range request. If the connection breaks, ask only for the rest."""
        done, whole_replies = 0, 0

        def attempt() -> None:
            nonlocal done, whole_replies
            first = done = min(done, len(into) - 1)
            reply = self._get(name, offset + first, offset + len(into))
            with reply.response:
                if reply.response.status_code == 200:  # the whole file, which may be 16 GB: close it unread
                    whole_replies += 1
                    if whole_replies > 1 and not self._has_served_range:
                        raise _gave_up(self.address.host, _WholeFile())
                    raise _WholeFile("ignores ranges")
                for chunk in body(reply.response, cancel):
                    if done + len(chunk) > len(into):
                        done = -1
                        break
                    into[done : done + len(chunk)] = chunk
                    done += len(chunk)
                    on_bytes(len(chunk))
            if done != len(into):  # the body ended properly at the wrong length, so none of it can be trusted
                done = first
                raise Retry("sends a body of the wrong length")

        self._retries.call(attempt, cancel, lambda: done)

    def download(self, name: str, file: IO[bytes], most_bytes: int, cancel: threading.Event, on_bytes: OnBytes) -> None:
        """Complete `file`, which holds the first `file.tell()` bytes already."""
        size = self.describe(name, cancel).size
        too_large = DeltafinError(f"{name} at {self.address} is far larger than it should be; use another source.")
        if size is not None and size > most_bytes:
            raise too_large

        def attempt() -> None:
            resuming = size is not None and 0 < file.tell() < size
            reply = self._get(name, file.tell(), size) if resuming else self._get(name)
            with reply.response:
                if reply.response.status_code == 200:
                    file.seek(0)
                    file.truncate()
                for chunk in body(reply.response, cancel):
                    if file.tell() + len(chunk) > most_bytes:
                        raise too_large
                    file.write(chunk)
                    on_bytes(len(chunk))
            if size not in (None, file.tell()):
                file.seek(0)
                raise Retry("sends a body of the wrong length")

        self._retries.call(attempt, cancel, file.tell)

    def close(self) -> None:
        self._transport.close()

    def _link(self, name: str) -> _Link:
        """Resolve the name, unless that was done lately."""
        with self._resolving[name]:
            old = self._links.get(name)
            if old and time.time() - old.made_at < LINK_LIFE_S:
                return old
            reply = self._transport.request("HEAD", self.address.url(name))
            reason = self._transport.excerpt(reply.response)
            is_signed_for_get = reply.response.status_code == 403 and origin(reply.url) != self._transport.home
            if reply.response.status_code in (405, 501) or is_signed_for_get:
                reply = self._transport.request("GET", self.address.url(name))
                reply.response.close()
                reason = ""
            if reply.response.status_code >= 400:
                if old and reply.response.status_code == 403:  # it served this file before, so try again
                    raise Retry(f"refuses {name} (403)")
                raise self._refusal(name, reply, reason)
            link = _Link(reply.url, self._file(reply), time.time())
            if old:
                self._require_same(name, old.file, link.file)
            self._links[name] = link
            return link

    def _get(self, name: str, start: int = 0, stop: int | None = None) -> HttpReply:
        """A 200, or a 206 with exactly the range that was asked for."""
        link, plain_url = self._link(name), self.address.url(name)
        url = plain_url if time.monotonic() < self._unsigned_until else link.url
        reply = self._transport.request("GET", url, None if stop is None else f"bytes={start}-{stop - 1}")
        response, headers = reply.response, reply.response.headers
        if response.status_code not in (200, 206):
            raise self._failed_get(name, link, reply, signed=url != plain_url)
        try:
            if url == plain_url and link.file.sha256:
                self._require_same(name, link.file, RemoteFile(link.file.size, self._file(reply).sha256, None, None))
            if headers.get("Content-Encoding", "identity") != "identity":
                raise Retry("compresses what it was asked to send as it is")
            if response.status_code == 206:
                found = re.fullmatch(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20}|\*)", headers.get("Content-Range", ""))
                if not found or (int(found[1]), int(found[2]) + 1) != (start, stop):
                    raise Retry("sends another range than was asked for")
                if found[3] != "*" and link.file.size not in (None, int(found[3])):
                    raise self.changed(name)
                self._has_served_range = True
        except BaseException:
            response.close()
            raise
        link.has_served, self._refused_links = True, 0
        return reply

    def _failed_get(self, name: str, link: _Link, reply: HttpReply, signed: bool) -> Exception:
        text = self._transport.excerpt(reply.response)
        if signed and link.made_at:  # count a refused URL once, however many threads were using it
            self._refused_links += not link.has_served
            if self._refused_links >= 2:
                self._unsigned_until = time.monotonic() + _RESOLVE_EACH_RANGE_S
        if signed:
            link.made_at = 0.0  # expired, so the next attempt resolves the name again
        if reply.url == self.address.url(name) and reply.response.status_code in (401, 404):
            return self._refusal(name, reply, text)
        return Retry(f"refuses {name} ({f'{reply.response.status_code} {text}'.strip()})")

    def _file(self, reply: HttpReply) -> RemoteFile:
        headers, linked = reply.response.headers, reply.linked
        size = linked.get("X-Linked-Size") or headers.get("Content-Length", "")
        etag = linked.get("X-Linked-Etag") or headers.get("ETag") or headers.get("Last-Modified", "")
        etag = etag.removeprefix("W/").strip('"')[:200]
        # Trust only the Hub's or the mirror's own ETag, since a CDN's can look like a sha256 and be another hash.
        is_hash = "X-Linked-Etag" in linked or origin(reply.url) == self._transport.home
        commit = linked.get("X-Repo-Commit", "")
        return RemoteFile(
            size=int(size) if re.fullmatch(r"[0-9]{1,18}", size) else None,
            sha256=etag if is_hash and re.fullmatch(r"[0-9a-f]{64}", etag) else None,
            commit=commit if re.fullmatch(r"[0-9a-f]{40}", commit) else None,
            etag=etag or None,
        )

    def _require_same(self, name: str, old: RemoteFile, new: RemoteFile) -> None:
        before, after = (old.sha256, new.sha256) if old.sha256 else (old.commit, new.commit)
        if old.size != new.size or (before and after and before != after):
            raise self.changed(name)

    def changed(self, name: str) -> DeltafinError:
        return DeltafinError(
            f"{name} at {self.address} is from another revision than the one being installed, and revisions never "
            "mix; point K3_HF_HOST and K3_HF_PATH at the first one, or install into another DELTAFIN_ROOT."
        )

    def _refusal(self, name: str, reply: HttpReply, text: str) -> Unavailable:
        status, code = reply.response.status_code, reply.response.headers.get("X-Error-Code", "")
        fix = "check K3_HF_HOST and K3_HF_PATH, which is a whole path such as /moonshotai/Kimi-K3/resolve/main/"
        if code == "GatedRepo":
            fix = "accept the model's terms on its page, and set HF_TOKEN"
        elif code == "RevisionNotFound":
            fix = "name a revision that it has in K3_HF_PATH"
        elif status in (401, 403):
            fix = "check K3_HF_PATH and HF_TOKEN (a mirror gets the token only when it is named by HF_ENDPOINT)"
        detail = " ".join(filter(None, [str(status), code if code.isalpha() else "", text]))
        return Unavailable(f"{self.address} does not serve {name} ({detail:.200}); {fix}.", status)


def _gave_up(host: str, failure: Retry) -> DeltafinError:
    if not isinstance(failure, _WholeFile):
        return GaveUp(f"{host} {failure}; check the network and K3_HF_HOST, then try again.")
    return RangesIgnored(
        f"{host} ignores Range requests, which streaming, a share and 2-bit experts need; "
        "use a server that honours them, or make a full install of the exact experts."
    )
