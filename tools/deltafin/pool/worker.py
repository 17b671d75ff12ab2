"""A worker's first process, which listens and greets. It hands each head that has the key to a second process.

Only that one, the service, imports torch and holds experts. If it crashes or hangs, another is started, and the
port stays open throughout.
"""

import contextlib
import functools
import math
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deltafin import pool, processes
from deltafin.console import warn, warn_once
from deltafin.errors import DeltafinError
from deltafin.packages import import_problem
from deltafin.pool.greeting import Caller, Refused, SessionKeys, listen, stretch
from deltafin.settings import Address, Settings

if TYPE_CHECKING:
    from deltafin.checkpoint.weights import Weights

MOST_CALLERS = 64  # that are in the middle of their greeting
MOST_OFFERS = 16  # of heads' connections, that the service has yet to take
# What the service says: that it has started, that it took the oldest offer, or that it cannot start and why.
READY, TAKEN, FAILED = b"r", b"t", b"f"


class Worker:
    """Returns once it is ready to serve. `open_weights` is called in the service, so it must be picklable.

    `read_rate`, in bytes a second, imitates a slower drive.
    """

    def __init__(
        self,
        address: Address,
        settings: Settings,
        open_weights: Callable[[], "Weights"],
        *,
        read_rate: float | None = None,
        cache_experts: bool = True,
    ) -> None:
        self._listener = listen(address, settings.cluster_key is not None)
        self._listener.setblocking(False)
        self.address = Address(address.host, self._listener.getsockname()[1])
        self._secret = stretch(settings.cluster_key)
        self._new_service = functools.partial(_Service, open_weights, settings, read_rate, cache_experts)
        self._callers: list[Caller] = []
        self._service: _Service | None = None
        try:
            self._service = self._new_service()
            while not self._service.is_ready:
                self._service.hear()
        except BaseException:
            self.close()
            raise

    def serve_forever(self, stop: socket.socket | None = None) -> None:
        """Until a signal raises, or the other end of `stop` closes. It sleeps while nothing happens."""
        while stop not in (readable := self._wait(stop)):
            if self._service:
                self._watch(self._service, readable)
            for caller in list(self._callers):
                if caller.connection in readable:
                    self._hear(caller)
            for caller in [caller for caller in self._callers if caller.deadline <= time.monotonic()]:
                self._dismiss(caller)
            if self._listener in readable:
                self._accept()

    def close(self) -> None:
        if self._service is not None:
            self._service.close()
            self._service = None
        for connection in (self._listener, *(caller.connection for caller in self._callers)):
            connection.close()

    def _wait(self, stop: socket.socket | None) -> list[socket.socket]:
        """Returns the sockets that have something to read, once there is one or a deadline has come."""
        watched = [each for each in (*self._callers, self._service) if each is not None]
        connections = [each.connection for each in watched] + ([self._listener, stop] if stop else [self._listener])
        left_s = min((each.deadline for each in watched), default=math.inf) - time.monotonic()
        events = select.poll()
        for connection in connections:
            events.register(connection, select.POLLIN)
        readable = dict(events.poll(None if left_s == math.inf else max(0.0, 1e3 * left_s)))
        return [connection for connection in connections if connection.fileno() in readable]

    def _accept(self) -> None:
        try:
            connection, (caller_host, *_) = self._listener.accept()
        except OSError:  # it has gone again, or descriptors have run out
            time.sleep(0.01)
            return
        if len(self._callers) >= MOST_CALLERS:  # a real head is quick, so drop a silent caller, or else the oldest
            self._dismiss(min(self._callers, key=lambda caller: (caller.keys is not None, caller.deadline)))
        try:
            self._callers.append(Caller(connection, caller_host, self._secret))
        except OSError:
            connection.close()

    def _hear(self, caller: Caller) -> None:
        try:
            keys = caller.hear()
        except (OSError, Refused) as why:
            if isinstance(why, Refused):
                warn_once(str(why))
            self._dismiss(caller)
            return
        if keys is not None:
            self._service = self._service or self._new_service()
            self._callers.remove(caller)
            self._service.offer(caller.connection, keys)

    def _dismiss(self, caller: Caller) -> None:
        self._callers.remove(caller)
        caller.connection.close()

    def _watch(self, service: "_Service", readable: list[socket.socket]) -> None:
        """Replace a service that has died or hangs. If it was never ready (its drive may be gone), wait for a head."""
        try:
            if service.connection in readable:
                service.hear()
            if service.deadline <= time.monotonic():
                raise DeltafinError("The process that runs the experts has stopped answering.")
        except DeltafinError as why:
            service.close()
            warn(f"starting again{'' if service.is_ready else ' when a head calls'}. {why}")
            self._service = self._new_service() if service.is_ready else None


class _Service:
    """The second process, as the first sees it."""

    def __init__(self, *arguments: object) -> None:
        self.is_ready = False
        self._child = processes.start_function(_run_service, *arguments)
        self.connection = self._child.channel
        self._offered: deque[socket.socket] = deque()  # kept open until taken, or macOS would lose them on the way
        self._heard_at = time.monotonic()

    @property
    def deadline(self) -> float:
        return self._heard_at + pool.GREETING_S if self.is_ready and self._offered else math.inf

    def offer(self, connection: socket.socket, keys: SessionKeys) -> None:
        if len(self._offered) >= MOST_OFFERS:
            connection.close()
            return
        if not self._offered:
            self._heard_at = time.monotonic()
        self._offered.append(connection)
        with contextlib.suppress(OSError):  # it has died, which `hear` is about to find
            socket.send_fds(self.connection, [keys.to_head + keys.to_worker], [connection.fileno()])

    def hear(self) -> None:
        """Raises DeltafinError once the process has ended."""
        try:
            word = self.connection.recv(1)
        except OSError:
            word = b""
        self._heard_at = time.monotonic()
        if word == READY:
            self.is_ready = True
        elif word == TAKEN:
            self._offered.popleft().close()
        elif word == FAILED:
            raise DeltafinError(self.connection.recv(1 << 16).decode(errors="replace"))
        else:
            status = self._child.exit_status()
            advice = "; if memory ran out, lower K3_RAM_GB" if status <= 0 else ""  # otherwise it has said why
            raise DeltafinError(f"The process that runs the experts ended {processes.how_ended(status)}{advice}.")

    def close(self) -> None:
        self._child.close()
        for connection in self._offered:
            connection.close()


def _run_service(parent: socket.socket, open_weights: Callable[[], "Weights"], *arguments: Any) -> None:
    processes.end_with_parent(parent)
    try:
        weights = open_weights()  # first, so that a missing model is reported before torch loads
        from deltafin.pool.service import Service

        service = Service(weights, *arguments)
    except (DeltafinError, OSError, ImportError) as error:
        sentence = import_problem(error) if isinstance(error, ImportError) else str(error)
        if sentence is None:
            raise
        parent.sendall(FAILED + sentence.encode(errors="replace"))
    else:
        service.run(parent)
