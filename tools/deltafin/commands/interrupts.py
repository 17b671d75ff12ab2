"""Ctrl-C, SIGTERM and a closed terminal: each lets a command save its work before it ends."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

from deltafin import host

_ECHO_S = 0.2  # wrappers such as `timeout` deliver one signal twice


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """SIGTERM and a closed terminal unwind the stack as Ctrl-C does, so that everything is closed in order."""

    def leave(number: int, frame: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a closing terminal sends it twice
        sys.exit(128 + number)

    for number in set(host.stop_signals()) - {signal.SIGINT}:
        signal.signal(number, leave)
    try:
        yield
    finally:  # the end of a terminal's input may come before either
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


class Interrupts:
    """From `listen` to the end of the block, a signal sets `cancel`. If `impatient`, a second Ctrl-C exits at once."""

    def __init__(self, impatient: bool) -> None:
        self.cancel = threading.Event()
        self.received: int | None = None
        self._impatient = impatient
        self._first_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        """Call it once the model has loaded. Until then there is nothing to keep, and Ctrl-C raises as usual."""
        self._previous = {number: signal.signal(number, self._handle) for number in host.stop_signals()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def exit_status(self) -> int:
        return 0 if self.received is None else 128 + self.received

    def _handle(self, number: int, frame: object) -> None:
        if self.received is None:
            self.received, self._first_at = number, time.monotonic()
            self.cancel.set()
        elif number != signal.SIGINT:
            self.received = number
        elif self._impatient and time.monotonic() - self._first_at > _ECHO_S:
            os._exit(128 + number)
