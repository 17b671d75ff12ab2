"""Calls in a child process, within limits on time and memory, for work whose cost a client's input decides.

A crash, a loop or a leak there cannot hurt the caller. A child that has kept its limits is used for the next call too,
since starting Python takes longer than most calls. The caller reserves the memory that it allows a call.
"""

import contextlib
import math
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from deltafin import host, memory
from deltafin.processes import ChildProcess, start_function

WATCH_S = 0.01
IDLE_S = 10.0
# Resident memory is watched. Linux also limits what is mapped, in case the watching thread is held up, and that is more
# by the stacks of threads and whatever else is never touched.
UNTOUCHED_BYTES = 192 << 20
_ONE_THREAD = ("env", "OPENBLAS_NUM_THREADS=1")  # or importing numpy maps buffers for every core

Result = TypeVar("Result")
Cause = Literal["clock", "cpu", "memory", "crash", "stopped"]
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_CAUSE_BY_SIGNAL: dict[int, Cause] = {signal.SIGXCPU: "cpu", **dict.fromkeys(_CRASHES, "crash")}

stopping = threading.Event()  # set when this process is to end: every call then ends at once


class Ended(Exception):
    """A call gave no result. "stopped" is not its fault: we are ending, or the child was killed or never began."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class _Idle(NamedTuple):
    running: ChildProcess
    held: memory.Reservation
    timer: threading.Timer


class Child:
    """For one thread. Its process starts with the first call, and again after a call that has `Ended`."""

    def __init__(self, running: ChildProcess | None, most_seconds: float) -> None:
        self.running, self._deadline = running, time.monotonic() + most_seconds

    def call(
        self,
        function: Callable[..., Result],
        *arguments: object,
        most_bytes: int,
        most_cpu_s: float | None = None,
        untouched_bytes: int = UNTOUCHED_BYTES,
    ) -> Result:
        """Returns or raises what the function does. All must be picklable. `most_bytes` includes the child's Python."""
        self._check_time()
        try:
            running = self.running or start_function(_serve, prefix=_ONE_THREAD)
        except OSError:  # too many processes or open files
            raise Ended("stopped") from None
        self.running = None  # until it has answered within its limits
        left_s = max(WATCH_S, self._deadline - time.monotonic())
        try:
            running.channel.settimeout(left_s)
            _send(running.channel, (most_bytes + untouched_bytes, most_cpu_s or left_s), (function, arguments))
            self._watch(running, most_bytes)
            running.channel.settimeout(left_s)
            with running.channel.makefile("rb") as file:
                result, error = pickle.load(file)
            if isinstance(error, MemoryError):
                raise Ended("memory")
            self.running = running
        except TimeoutError:
            raise Ended("clock") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Ended(_CAUSE_BY_SIGNAL.get(-running.exit_status(), "stopped")) from None
        finally:
            if self.running is None:
                running.close()
        if error is not None:
            raise error
        return result

    def _check_time(self) -> None:
        if stopping.is_set():
            raise Ended("stopped")
        if time.monotonic() > self._deadline:
            raise Ended("clock")

    def _watch(self, running: ChildProcess, most_bytes: int) -> None:
        """Returns once the child has begun to answer, or has died."""
        running.channel.settimeout(WATCH_S)
        while True:
            with contextlib.suppress(TimeoutError):
                running.channel.recv(1, socket.MSG_PEEK)
                return
            self._check_time()
            if host.child_bytes(running.process) > most_bytes:
                raise Ended("memory")


class Children:
    """Shared between threads. One idle child is kept for IDLE_S."""

    def __init__(self, most_at_once: int) -> None:
        self._slots = threading.Semaphore(most_at_once)
        self._lock = threading.Lock()
        self._idle: _Idle | None = None

    @contextlib.contextmanager
    def one(self, most_seconds: float) -> Iterator[Child]:
        """Waits for a free slot. From then on, all the calls of the block have `most_seconds` by the clock."""
        with self._slots:
            running = self._exchange(None)
            if running and running.process.poll() is not None:
                running.close()
                running = None
            child = Child(running, most_seconds)
            try:
                yield child
            finally:
                if child.running:
                    self.rest(child.running)

    def rest(self, running: ChildProcess | None = None) -> None:
        """End the idle child. `running` takes its place, if K3_RAM_GB has room for it."""
        idle = None
        if running:
            try:
                nbytes = host.child_bytes(running.process) if memory.account.cap_bytes else 0
                held = memory.reserve(nbytes, "", wait_s=0, child=True)
                idle = _Idle(running, held, threading.Timer(IDLE_S, self.rest))
                idle.timer.daemon = True
            except memory.NoMemory:
                running.close()
        if other := self._exchange(idle):
            other.close()

    def _exchange(self, idle: _Idle | None) -> ChildProcess | None:
        with self._lock:
            old, self._idle = self._idle, idle
            if idle:
                idle.timer.start()
        if old is None:
            return None
        old.timer.cancel()
        old.held.release()
        return old.running


def _send(channel: socket.socket, *values: object) -> None:
    with channel.makefile("wb") as file:
        for value in values:
            pickle.dump(value, file)  # which writes large bytes without copying them


def _serve(channel: socket.socket) -> None:
    """The child. It ends when its parent does, or during a call by the limit on processor time."""
    for stream in (1, 2):  # what libraries print of a bad input would reach the user as noise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    file = channel.makefile("rb")
    while file.peek(1):
        most_bytes, most_cpu_s = pickle.load(file)
        host.limit_this_process(most_bytes, math.ceil(time.process_time() + most_cpu_s))
        _send(channel, _outcome(*pickle.load(file)))
        host.release_free_memory()


def _outcome(function: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error
