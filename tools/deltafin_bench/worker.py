"""An object that lives in a fresh process, so that its memory, threads and libraries are its own."""

import contextlib
import signal
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from deltafin import processes
from deltafin.errors import DeltafinError


class Worker:
    """Holds `make(*arguments)`, which needs a `close` method. `prefix` goes before the command that starts Python."""

    def __init__(self, make: Callable[..., Any], *arguments: Any, prefix: Sequence[str] = ()) -> None:
        self._process, channel = processes.start_function(_serve, prefix=prefix)
        self._connection = Connection(channel.detach())
        try:
            self._ask(make, arguments)
        except BaseException:
            self._kill()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        return self._ask(method, arguments)

    def get(self, attribute: str) -> Any:
        return self.call("__getattribute__", attribute)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self.call("close")
        finally:
            self._kill()

    def _ask(self, what: object, arguments: Sequence[Any]) -> Any:
        try:
            self._connection.send((what, arguments))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            cause = "was killed, probably for its memory" if status == -signal.SIGKILL else f"failed (status {status})"
            raise DeltafinError(f"A measuring process {cause}; close other programs and run this again.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _serve(channel: socket.socket) -> None:
    held = None
    with Connection(channel.detach()) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            what, arguments = connection.recv()
            try:
                if held is None:
                    held, answer = what(*arguments), None
                else:
                    answer = getattr(held, what)(*arguments)
            except (DeltafinError, OSError, MemoryError) as error:
                answer = error
            connection.send(answer)
