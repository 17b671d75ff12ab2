"""The process's account of what requests hold in memory, so that K3_RAM_GB covers them too.

Any thread reserves before it allocates, and for its child processes too. An engine's plan keeps a small share for
that, and lends more from its caches. A reservation may wait, so the HTTP thread's event loop makes none.
"""

import contextlib
import gc
import math
import threading
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol, Self

from deltafin import host
from deltafin.console import memory_size
from deltafin.errors import InputError

NEVER, BUSY = "request_too_large", "memory_busy"  # the codes of NoMemory
WAIT_S = 20.0  # an engine lends between two layers, and a long pass of K3 spends about 10 s in one
RETRY_S = 0.05
COLLECT_AFTER_S = 1.0
SMALL_BYTES = 1 << 20
SMALL_ROOM_BYTES = 8 << 20  # only small reservations may use it, so large ones never hold them up
MOST_CACHED_BYTES = 64 << 20  # of prepared pictures, which may keep an eighth of the memory
MOST_WAITING = 16  # each takes one of the server's 40 threads
LEAST_BEFORE_START_BYTES = 256 << 20  # an engine needs more, and refuses a smaller cap with the figure that would do


class NoMemory(InputError):
    """With the code NEVER if it cannot fit in this budget, and BUSY if it can once others have ended."""

    @classmethod
    def busy(cls, what: str, field: str | None = None) -> "NoMemory":
        problem = f"{what} needs memory that other requests are using"
        return cls(f"{problem}; try again once some have ended, or raise K3_RAM_GB.", field, BUSY)


class Lender(Protocol):
    """An engine's budget."""

    allowed_bytes: int  # for requests, in its present plan
    most_bytes: int  # for requests, if its caches were empty and it had no work

    def lend(self) -> None:
        """Make room for `Account.wanted_bytes` now, if the engine is not busy. A busy one looks after each layer."""

    def context_bytes(self, tokens: int) -> int:
        """What a sequence of this length takes from `most_bytes`."""


class Account:
    def __init__(self) -> None:
        self.cap_bytes = 0  # K3_RAM_GB if it is set, for as long as there is no engine
        self.lenders: list[weakref.ref[Lender]] = []  # the newest one counts
        self.held_bytes = 0
        self.lasting_bytes = 0  # the part of `held_bytes` that outlives its request
        self.wanted_bytes = SMALL_ROOM_BYTES  # that room, plus all that is held or waited for
        self.lock = threading.RLock()  # a collection may release a reservation on a thread that holds it
        self._unswept_bytes = 0  # released, but perhaps still in a cycle of references or with the allocator
        self._waiting = 0

    @property
    def lender(self) -> Lender | None:
        return next(filter(None, (reference() for reference in self.lenders[::-1])), None)

    def most_bytes(self) -> int:
        if lender := self.lender:
            return lender.most_bytes
        spare = self.cap_bytes - host.resident_bytes() if self.cap_bytes else host.available_memory_bytes()
        return max(spare, LEAST_BEFORE_START_BYTES)

    def take(self, nbytes: int, spared_bytes: int, wait_s: float) -> bool:
        """Hold `nbytes` more, once that leaves `spared_bytes` free. False if that has not happened within `wait_s`."""
        with self.lock:
            self.wanted_bytes += nbytes
            self._waiting += 1
            deadline = time.monotonic() + (wait_s if self._waiting <= MOST_WAITING else 0)
        taken, collect_at = False, min(deadline, time.monotonic() + COLLECT_AFTER_S)
        try:
            while not (taken := self._try(nbytes, spared_bytes)):
                self.sweep()
                if lender := self.lender:
                    lender.lend()
                if taken := self._try(nbytes, spared_bytes):
                    break
                if time.monotonic() >= collect_at:  # what is tied to garbage is released only by a collection
                    collect_at = math.inf
                    self.sweep(force=True)
                elif time.monotonic() >= deadline:
                    break
                else:
                    time.sleep(RETRY_S)
        finally:
            with self.lock:
                self._waiting -= 1
                self.wanted_bytes -= 0 if taken else nbytes
        return taken

    def give(self, nbytes: int, is_freed: bool) -> None:
        with self.lock:
            self.held_bytes -= nbytes
            self.wanted_bytes -= nbytes
            self._unswept_bytes += 0 if is_freed else nbytes

    def sweep(self, force: bool = False) -> None:
        """Hand what was released back to the system. It takes a tenth of a second, so it waits until it is needed."""
        with self.lock:
            if force or self._unswept_bytes >= SMALL_BYTES:
                gc.collect()
                host.release_free_memory()
                self._unswept_bytes = 0

    def _try(self, nbytes: int, spared_bytes: int) -> bool:
        with self.lock:
            allowed = lender.allowed_bytes if (lender := self.lender) else self.most_bytes()
            unswept = self._unswept_bytes if self._unswept_bytes >= SMALL_BYTES else 0
            if fits := self.held_bytes + unswept + nbytes + spared_bytes <= allowed:
                self.held_bytes += nbytes
            return fits


account = Account()
_of_request: ContextVar["weakref.WeakSet[Reservation] | None"] = ContextVar("reservations", default=None)


@contextlib.contextmanager
def one_request() -> Iterator[None]:
    """What is reserved in this context must fit together, or it would wait for itself."""
    token = _of_request.set(weakref.WeakSet())
    try:
        yield
    finally:
        _of_request.reset(token)


class Reservation:
    """One thread may release it while another makes it grow. One that is dropped releases itself."""

    def __init__(self, what: str, field: str | None = None, lasting: bool = False, child: bool = False) -> None:
        self.nbytes, self.child = 0, child
        self._what, self._field, self._lasting = what, field, lasting
        if not (lasting or child) and (others := _of_request.get()) is not None:
            others.add(self)

    def resize(self, nbytes: int, wait_s: float = WAIT_S, urgent: bool = False) -> None:
        """Growing raises NoMemory. An `urgent` one is for work that is under way, and counts as small."""
        more = nbytes - self.nbytes
        if more > 0:
            if self._lasting:
                _require(account.lasting_bytes + more, account.most_bytes() // 4, self._what, self._field)
            else:
                require(nbytes, self._what, self._field, replacing=self)
            if not account.take(more, 0 if urgent or nbytes <= SMALL_BYTES else SMALL_ROOM_BYTES, wait_s):
                raise NoMemory.busy(self._what, self._field)
        elif more < 0:
            account.give(-more, is_freed=self.child)
        with account.lock:
            self.nbytes += more
            account.lasting_bytes += more if self._lasting else 0

    def release(self) -> None:
        self.resize(0)

    def tie(self, owner: object) -> None:
        """Hold it until `owner` is freed."""
        weakref.finalize(owner, self.release)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        if self.nbytes:
            self.release()


def reserve(
    nbytes: int,
    what: str,
    field: str | None = None,
    *,
    wait_s: float = WAIT_S,
    lasting: bool = False,
    child: bool = False,
) -> Reservation:
    """Raises NoMemory for `field`, with a sentence that starts with `what`.

    Those that are `lasting`, and do not end with a request, get at most a quarter of the memory between them.
    One for a `child` process leaves no garbage in this one.
    """
    reservation = Reservation(what, field, lasting, child)
    reservation.resize(nbytes, wait_s)
    return reservation


def most_bytes() -> int:
    """The most that a new reservation can get, once every other request has ended."""
    return max(0, _request_bytes() - _own_bytes())


def _request_bytes() -> int:
    """What one request may have: all but the lasting reservations, the small ones' room and the pictures' cache."""
    most = account.most_bytes() - account.lasting_bytes - SMALL_ROOM_BYTES
    return most - min(MOST_CACHED_BYTES, most // 8)


def _own_bytes(excluding: Reservation | None = None) -> int:
    return sum(other.nbytes for other in _of_request.get() or () if other is not excluding)


def require(
    nbytes: int, what: str, field: str | None = None, context: int = 0, replacing: Reservation | None = None
) -> None:
    """Refuse what can never fit, beside the rest of its request or a sequence of `context` tokens. Reserves nothing."""
    if nbytes > SMALL_BYTES:
        context_bytes = lender.context_bytes(context) if context and (lender := account.lender) else 0
        _require(nbytes, max(0, _request_bytes() - max(_own_bytes(excluding=replacing), context_bytes)), what, field)


def _require(nbytes: int, most: int, what: str, field: str | None) -> None:
    if nbytes > most:
        problem = f"{what} needs {memory_size(nbytes)} of memory, and the budget has {memory_size(most)} for it"
        raise NoMemory(f"{problem}; make it smaller, or raise K3_RAM_GB.", field, NEVER)
