"""How a command finds a server that runs on its root, and talks to it.

Beside its port, each server listens on a Unix socket in a folder that only its user may enter. So what a command sends
cannot reach another user, a proxy, or a program that took the port after a crash, and it needs no key.
"""

import contextlib
import hashlib
import http.client
import json
import os
import socket
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deltafin import console
from deltafin.errors import DeltafinError
from deltafin.settings import Settings, user_dir

Document = dict[str, Any]
Body = Mapping[str, Any] | None

SILENCE_S = 180.0  # a stream speaks four times a second, but a large body may wait two minutes for memory
_LONGEST_PATH = 100  # of a socket; macOS allows 103 bytes


class ServerGone(DeltafinError):
    """The server has stopped, or has fallen silent."""


class ServerError(DeltafinError):
    """The server's refusal, in its own sentence."""

    def __init__(self, status: int, error: Mapping[str, Any]) -> None:
        super().__init__(error.get("message") or f"The server answered with status {status}; see its log.")
        self.status, self.code = status, error.get("code")


class Server:
    """Every route is open to it, whatever the server's key. Its calls raise ServerError or ServerGone."""

    def __init__(self, path: Path) -> None:
        self.path, self.pid = path, int(path.suffix[1:])

    def __str__(self) -> str:
        return f"the server on this root (process {self.pid})"

    def call(self, method: str, route: str, body: Body = None, timeout_s: float = SILENCE_S) -> Document:
        with self._reply(method, route, body, timeout_s=timeout_s) as reply:
            return json.load(reply)

    def events(
        self, method: str, route: str, body: Body = None, attached: Sequence[bytes] = ()
    ) -> Generator[Document, None, None]:
        """The documents of a stream of server-sent events. Closing the iterator hangs up."""
        with self._reply(method, route, body, attached) as reply:
            yield from (json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {"))

    def download(self, route: str) -> Iterator[bytes]:
        with self._reply("GET", route, None) as reply:
            yield from iter(lambda: reply.read(1 << 20), b"")

    @contextlib.contextmanager
    def _reply(
        self, method: str, route: str, body: Body, attached: Sequence[bytes] = (), timeout_s: float = SILENCE_S
    ) -> Iterator[http.client.HTTPResponse]:
        """The body is sent as one line of JSON, and the `attached` bytes follow it."""
        parts = [] if body is None else [f"{json.dumps(body)}\n".encode(), *attached]
        headers = {"content-type": "application/json", "content-length": str(sum(map(len, parts)))}
        try:
            with _connected(self.path, timeout_s) as unix_socket:
                connection = http.client.HTTPConnection("localhost")
                connection.sock = unix_socket
                connection.request(method, route, parts, headers)
                with connection.getresponse() as reply:
                    if reply.status != 200:
                        raise ServerError(reply.status, json.load(reply).get("error", {}))
                    yield reply
        except (OSError, http.client.HTTPException, json.JSONDecodeError):
            raise ServerGone(f"The server (process {self.pid}) stopped answering; start it again.") from None


def find_servers(settings: Settings) -> list[Server]:
    """This user's servers on the root, the oldest first. One may still be loading its model."""
    with contextlib.suppress(OSError):
        _require_private(folder := _folder())
        live = filter(_is_live, _sockets(folder, _root_key(settings)))
        return [Server(path) for path in sorted(live, key=os.path.getmtime)]
    return []


def service_file(name: str) -> Path:
    """It is there while the "server" or the "worker" is installed as a service."""
    return user_dir("data") / "service" / f"{name}.json"


@contextlib.contextmanager
def listen_for_commands(settings: Settings) -> Iterator[list[socket.socket]]:
    """The server's end: a listening socket, or none if the user's home folder cannot hold one."""
    folder = _folder()
    path = folder / f"{_root_key(settings)}.{os.getpid()}"
    with contextlib.ExitStack() as cleanup:
        listeners = [cleanup.enter_context(socket.socket(socket.AF_UNIX))]
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _require_private(folder)
            for stale in (each for each in _sockets(folder, "*") if not _is_live(each)):
                stale.unlink(missing_ok=True)
            with _short(unready := path.with_name(f"{path.name}.new")) as name:
                listeners[0].bind(name)
            listeners[0].listen()
            unready.replace(path)  # only now, or another server could take it for a stale one
            cleanup.callback(path.unlink, missing_ok=True)
        except OSError as error:
            console.warn(f"cannot listen in {folder} ({error.strerror}), so commands will not find this server.")
            listeners = []
        yield listeners


def _folder() -> Path:
    """Not under the root, whose drive may have neither sockets nor owners, and not in a cache, which may be emptied
    under a running server. No XDG variable moves it, because a service, a shell and cron seldom have the same ones."""
    return Path(os.path.expanduser("~/.local/state/deltafin/servers"))


def _root_key(settings: Settings) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(settings.root))).hexdigest()[:16]


def _sockets(folder: Path, root_key: str) -> list[Path]:
    """Each is named for its root and its process."""
    return [path for path in folder.glob(f"{root_key}.*") if path.suffix[1:].isdecimal()]


def _require_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise PermissionError(0, "other users may enter it")


def _is_live(path: Path) -> bool:
    """A server that was killed leaves its socket behind, and that refuses every connection."""
    try:
        with _connected(path, SILENCE_S):
            return True
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)


@contextlib.contextmanager
def _connected(path: Path, timeout_s: float) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        with _short(path) as name:
            connection.connect(name)
        yield connection


@contextlib.contextmanager
def _short(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket's address: itself, or one that leads through a link to its folder."""
    if len(os.fsencode(path)) <= _LONGEST_PATH:
        yield str(path)
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
            os.symlink(path.parent, f"{temporary}/link")
            yield f"{temporary}/link/{path.name}"
