"""Child processes. Every one starts here, and none is a fork, which on macOS would copy all locked memory at once."""

import contextlib
import errno
import fcntl
import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import Any, NamedTuple

WATCH_S = 0.5  # between two looks of a child at its parent
_PACKAGE_PARENT = str(Path(__file__).resolve().parents[1])  # a relative entry of sys.path fails after a chdir
Process = subprocess.Popen[bytes]


class ChildProcess(NamedTuple):
    """A Python that runs a function, and our end of its socket."""

    process: Process
    channel: socket.socket

    def exit_status(self) -> int:
        """Call once its socket has closed. Waits a second for it to end, and returns 0 if it still runs."""
        with contextlib.suppress(TimeoutExpired):
            self.process.wait(1)
        return self.process.returncode or 0

    def kill(self) -> int:
        self.process.kill()
        return self.process.wait()

    def close(self) -> None:
        self.kill()
        self.channel.close()


def start(
    command: Sequence[str], *, stdin: Any = DEVNULL, stdout: Any = None, stderr: Any = None, shielded: bool = False
) -> Process:
    """Start a program. A `shielded` one ends only by itself or by `kill`.

    `Popen` uses posix_spawn, and no fork, only for a path with a folder, with no descriptor to close or pass, and with
    no stream below 3. That is why a child's socket is its stdin.
    """
    program = shutil.which(command[0])
    if program is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), command[0])
    with contextlib.ExitStack() as undo:
        while (spare := os.open(os.devnull, os.O_RDWR)) < 3:  # or a pipe would get the number of a closed stream
            os.set_inheritable(spare, True)
        undo.callback(os.close, spare)

        def above_2(stream: Any) -> Any:
            number = stream.fileno() if hasattr(stream, "fileno") else stream
            if number in (0, 1, 2):
                undo.callback(os.close, stream := fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3))
            return stream

        stdin, stdout, stderr = map(above_2, (stdin, stdout, stderr))
        if shielded:  # a child inherits the mask of the thread that starts it
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        path = os.path.abspath(program)
        return subprocess.Popen(command, executable=path, stdin=stdin, stdout=stdout, stderr=stderr, close_fds=False)


def run(command: Sequence[str], timeout_s: float | None = None) -> "subprocess.CompletedProcess[str]":
    """Run a program to its end, and keep what it prints. Raises OSError, or TimeoutExpired after killing it."""
    with start(command, stdout=PIPE, stderr=PIPE) as process:
        try:
            output, log = (data.decode(errors="replace") for data in process.communicate(timeout=timeout_s))
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, log)


def python_command(program: str, *arguments: object) -> list[str]:
    """The command that runs the source text `program` in a new Python, which finds modules where this one does."""
    path = [*map(os.path.abspath, sys.path), _PACKAGE_PARENT]
    return [sys.executable, "-P", "-c", f"import sys; sys.path[:] = {path!a}\n{program}", *map(str, arguments)]


def start_function(function: Callable[..., object], *arguments: object, prefix: Sequence[str] = ()) -> ChildProcess:
    """Call `function(its_socket, *arguments)` in a new Python.

    All must be picklable. The child ignores Ctrl-C, so kill it when done. What it prints goes to stderr.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        command = [*prefix, *python_command("from deltafin.processes import _call_function; _call_function()")]
        process = start(command, stdin=theirs, stdout=2, shielded=True)
    with contextlib.suppress(OSError):  # it has died, which the caller finds when it reads
        call = pickle.dumps((function, arguments))
        ours.sendall(len(call).to_bytes(8, "little") + call)
    return ChildProcess(process, ours)


def _call_function() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that the parent sees it when `channel` is closed
    call = bytearray(int.from_bytes(channel.recv(8, socket.MSG_WAITALL), "little"))
    if call and channel.recv_into(call, 0, socket.MSG_WAITALL) == len(call):  # else the parent has gone
        function, arguments = pickle.loads(call)
        function(channel, *arguments)


def end_with_parent(to_parent: socket.socket, stuck_s: int = 0) -> None:
    """End this process soon after its parent, whatever it is doing.

    A call that hangs with the interpreter's lock stops the watching thread too. Given `stuck_s`, the system ends a
    process in which that has lasted so long.
    """
    parent, hang_up = os.getppid(), select.poll()
    hang_up.register(to_parent, select.POLLHUP)

    def watch() -> None:
        while os.getppid() == parent and not hang_up.poll(0):
            signal.alarm(stuck_s)
            time.sleep(WATCH_S)
        os._exit(0)

    # Ignore the signals that go to a whole process group: the parent needs this process until it has saved its work.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)  # SIG_IGN would pass to `caffeinate`, which could then not be ended
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(stuck_s)
    threading.Thread(target=watch, name="deltafin-parent", daemon=True).start()


def how_ended(status: int) -> str:
    return f"by signal {-status}" if status < 0 else f"with status {status}"
