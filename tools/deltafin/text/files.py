"""Text files as people save them: in any common encoding, with any line ending."""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from deltafin import console
from deltafin.documents import formats
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.pictures.picture import Refused

MAX_TEXT_BYTES = 256 << 20
PIPE_WAIT_S = 3

_OPTIONS = {formats.PDF: "--file", formats.WORD: "--file", formats.PICTURE: "--image"}
_STDIN = ("-", "/dev/stdin", "/dev/fd/0")


def display_name(path: str | os.PathLike[str]) -> str:
    return "Standard input" if os.fspath(path) == "-" else os.fspath(path)


def folder_of(path: str | os.PathLike[str]) -> Path:
    """Where the relative paths that a file names start from. For a pipe that is the working directory."""
    file = Path(os.path.expanduser(path))
    is_pipe = os.fspath(path) in _STDIN or not file.is_file()
    return Path() if is_pipe else file.parent


@contextlib.contextmanager
def writing(path: Path, fix: str = "choose another place") -> Iterator[None]:
    """Around the writing of a file that the user named."""
    try:
        yield
    except OSError as error:
        raise DeltafinError(f"Cannot write {path} ({error.strerror}); {fix}.") from None


def replace_contents(path: Path, data: bytes) -> None:
    """Whole or not at all. The file keeps its permissions, and a link to it stays a link."""
    path = Path(os.path.realpath(path))
    open(path, "ab").close()
    mode = path.stat().st_mode
    with atomic_write(path, private=True) as file:
        file.write(data)
    with contextlib.suppress(OSError):  # exFAT has no modes
        path.chmod(mode)


def read_text(path: str | os.PathLike[str], most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text ("-" is stdin) with LF line ends, without a BOM, the last line's end or blank lines after it."""
    return text_of(_read(path, most_bytes) or b"", display_name(path))


def is_piped(named: Iterable[str]) -> bool:
    """Whether standard input is a pipe or a file, and none of those that the command reads by the paths `named`."""
    try:
        given = os.fstat(sys.stdin.fileno())
    except (AttributeError, OSError, ValueError):  # it is closed
        return False
    for path in named:
        with contextlib.suppress(OSError, ValueError):
            if path in _STDIN or os.path.samestat(given, os.stat(os.path.expanduser(path))):
                return False
    return stat.S_IFMT(given.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG)


def read_piped() -> str | None:
    """Standard input that nobody asked for by name. None if no text comes, as when a parent only holds a pipe open."""
    data = _read("-", MAX_TEXT_BYTES, gives_up=True)
    if data is None:
        console.say(
            f"Nothing came on standard input in {PIPE_WAIT_S} s, so it is not used; "
            "`--prompt-file -` waits for it, and `</dev/null` skips the wait."
        )
        return None
    return text_of(data, display_name("-")) if data.strip() else ""


def refuse_late_text() -> None:
    """After `read_piped` gave up. If its writer was only slow, a reply without that text is no success."""
    with contextlib.suppress(OSError):
        if select.select([sys.stdin], [], [], 0)[0] and os.read(sys.stdin.fileno(), 1 << 16).strip():
            raise DeltafinError(
                "Text came on standard input too late to be part of the prompt; "
                "add `--prompt-file -` to wait for it, or `</dev/null` to leave it out."
            )


def _read(path: str | os.PathLike[str], most_bytes: int, gives_up: bool = False) -> bytes | None:
    """None if it `gives_up`, and standard input has sent no text after PIPE_WAIT_S."""
    name, data, is_stdin, has_waited = display_name(path), bytearray(), os.fspath(path) == "-", False
    if is_stdin and sys.stdin is None:
        raise DeltafinError("Standard input is closed; pipe the text in, or name a file.")
    try:
        with open(sys.stdin.fileno() if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            while len(data) <= most_bytes:
                if is_stdin and not select.select([file], [], [], PIPE_WAIT_S)[0]:
                    if gives_up and not data.strip():
                        return None
                    if not (has_waited or file.isatty()):
                        console.say("Waiting for the end of standard input.")
                    select.select([file], [], [])  # a read would not wait if the parent made the pipe non-blocking
                    has_waited = True
                if not (chunk := file.read1(1 << 20)):
                    break
                data += chunk
    except OSError as error:
        raise DeltafinError(f"Cannot read {name} ({error.strerror}); check the path.") from None
    if len(data) > most_bytes:
        raise DeltafinError(f"{name} is over {most_bytes >> 20} MiB; give a shorter text.")
    return bytes(data)


def text_of(data: bytes, name: str, say: Callable[[str], None] = console.say) -> str:
    """As `read_text` gives it."""
    if kind := formats.kind_of(data):
        fix = f"to ask about it, give it with {_OPTIONS[kind]}" if kind in _OPTIONS else "save its text as UTF-8"
        raise DeltafinError(f"{name} is {kind}, and not plain text; {fix}.")
    try:
        text, remarks = formats.decode(data)
    except Refused as refusal:
        raise DeltafinError(f"{name} {refusal}") from None
    for remark in remarks:
        say(f"{name} {remark}")
    return text
