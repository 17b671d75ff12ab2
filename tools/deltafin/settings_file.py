"""Settings as people write them: each kind of value, and the file of `NAME=value` lines.

A value's parser raises ValueError with what it wanted. The file looks like a shell's, but nothing in it is run. It is
read as people save it, and edited without disturbing their comments. A message names a line and never quotes it, since
a line may hold a secret.
"""

import codecs
import contextlib
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from deltafin.console import warn_once
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, make_folder

VERSION = 1
MOST_BYTES = 1 << 16
_HEADER = f"# Deltafin settings, version {VERSION}. One NAME=value on each line; `deltafin config` lists the names."
_ASSIGNMENT = re.compile(r"(\s*(?:export\s+)?)([A-Za-z_][\w-]*)\s*=(.*)", re.ASCII)
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’"}  # TextEdit types the curly ones


def parse_switch(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError("1 or 0")


def one_of(*names: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return text.lower()

    return parse


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?[0-9]{1,10}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(text)

    return parse


def parse_gigabytes(text: str) -> float:
    """`48`, `48GB`, `48 GiB`, `0.5g`, `512MB` or `2TB`, as a number of gigabytes."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)\s*(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not match or not math.isfinite(float(match[1])):
        raise ValueError("a number of gigabytes, such as 48 or 7.5")
    return float(match[1]) * {"m": 1e-3, "t": 1e3}.get(match[2], 1.0)


def parse_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def parse_paths(text: str) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(parse_path(part.strip()) for part in text.split(os.pathsep) if part.strip()))


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str, least_port: int = 1) -> Address:
    """`studio.local:7100`, `192.168.1.20:7100` or `[fd00::2]:7100`."""
    match = re.fullmatch(r"(?:\[([0-9a-z:.%]+)\]|([0-9a-z_.-]+)):([0-9]{1,5})", text.strip(), re.IGNORECASE | re.ASCII)
    if not match or not least_port <= int(match[3]) <= 65535:
        raise ValueError("HOST:PORT, such as 192.168.1.20:7100")
    return Address(match[1] or match[2], int(match[3]))


def parse_addresses(text: str) -> tuple[Address, ...]:
    try:
        return tuple(dict.fromkeys(parse_address(part) for part in text.split(",") if part.strip()))
    except ValueError as wanted:
        raise ValueError(f"{wanted}, with commas between several") from None


def parse_url(text: str) -> str:
    """ntfy shows a topic as `ntfy.sh/TOPIC`, which stands for HTTPS."""
    url = f"https://{text}" if re.match(r"[\w-]+(\.[\w-]+)+(:[0-9]+)?/", text) else text
    if not re.fullmatch(r"(?i:https?)://[^\s/?#]+\S*", url):
        raise ValueError("a URL, such as https://ntfy.sh/YOUR-TOPIC")
    return url


class Source(NamedTuple):
    """A setting as it was written, and where."""

    text: str
    file: Path | None = None  # None: the environment
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else "the environment"


def read(path: Path, on_problem: Callable[[str], None]) -> dict[str, Source]:
    """The file's values by name, or none if there is no file. The last line for a name counts, as in a shell."""
    try:
        lines, _ = _lines(path)
    except DeltafinError as error:
        on_problem(str(error))
        return {}
    found = {}
    for number, line in enumerate(lines, 1):
        if (match := _ASSIGNMENT.fullmatch(line)) and (parts := _split(match[3])):
            found[match[2].upper()] = Source(parts[0], path, number)
        elif match:
            on_problem(f'{path}, line {number}: the quotes do not enclose the value; write it as NAME="value".')
        elif line.strip() and not line.lstrip().startswith("#"):
            on_problem(f"{path}, line {number} is not a setting; write it as NAME=value, or start it with #.")
    return found


def has(path: Path, name: str) -> bool:
    """Whether a line sets `name`, rightly or not. A file that cannot be read has none."""
    with contextlib.suppress(DeltafinError):
        lines, _ = _lines(path)
        return _with_value(lines, name, None) != lines
    return False


def edit(path: Path, changes: Mapping[str, str | None], private: bool) -> None:
    """Give each name its value, or with None remove it."""
    from filelock import FileLock

    if not changes:
        return
    if path.is_symlink() and not private:  # whoever shares the drive could have it point to a private file
        raise DeltafinError(f"{path} is a link, which is never written through; edit it by hand.")
    make_folder(path.parent, private)
    with FileLock(path.with_name(".lock")):
        before, ending = _lines(path)
        lines = before or [_HEADER]
        for name, value in changes.items():
            lines = _with_value(lines, name, value)
        if lines != before:
            was_private = bool(before) and not path.stat().st_mode & 0o077
            with atomic_write(path.resolve(), private or was_private) as file:
                file.write("".join(line + ending for line in lines).encode(errors="surrogateescape"))


def keep_private(path: Path) -> None:
    """An editor may have saved it as a new file, which anyone can read."""
    with contextlib.suppress(OSError):
        if path.stat().st_mode & 0o077:
            warn_once(f"{path} holds a secret and was open to other users, so its mode is being set to 600.")
            path.chmod(0o600)


def _lines(path: Path) -> tuple[list[str], str]:
    """The lines, and the ending that they have. Bytes that are not UTF-8 survive, as they do in the environment."""
    if not os.path.isfile(path):
        return [], "\n"
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); check its permissions.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
    if len(data) > MOST_BYTES or "\0" in text or text.startswith("{\\rtf"):
        raise DeltafinError(f"{path} is not plain text of at most 64 KiB; save it as that, or delete it.")
    if (version := re.search(r"# Deltafin settings, version ([0-9]{1,9})", text)) and int(version[1]) > VERSION:
        raise DeltafinError(
            f"{path} has format version {version[1]}, from a newer Deltafin than this one; update Deltafin to use it."
        )
    lines = re.split(r"\r\n|\r|\n", text.replace("\N{NO-BREAK SPACE}", " "))
    return lines if lines[-1] else lines[:-1], "\r\n" if "\r\n" in text else "\n"


def _split(rest: str) -> tuple[str, str] | None:
    """What follows the `=`, as the value and the comment after it. None if the quotes do not match."""
    if closing := _QUOTES.get(rest.lstrip()[:1]):
        match = re.fullmatch(rf"\s*.(.*?){closing}(\s+#.*|\s*)", rest)
        return (match[1], match[2].rstrip()) if match else None
    value = re.split(r"\s#", rest, maxsplit=1)[0].rstrip()
    return re.sub(r"\\([ '&()])", r"\1", value.lstrip()), rest[len(value) :].rstrip()  # as in a dragged folder's path


def _with_value(lines: list[str], name: str, value: str | None) -> list[str]:
    """The first line for `name` takes the value. Others go, and leave their comments."""
    kept = []
    for line in lines:
        match = _ASSIGNMENT.fullmatch(line)
        if not match or match[2].upper() != name:
            kept.append(line)
            continue
        comment = (_split(match[3]) or ("", ""))[1]
        if value is not None:
            kept.append(f"{match[1]}{name}={_quote(name, value)}{comment}")
        elif comment:
            kept.append(comment.lstrip())
        value = None
    return kept if value is None else [*kept, f"{name}={_quote(name, value)}"]


def _quote(name: str, value: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    for quoted in (f"'{value}'", f'"{value}"'):
        if not re.search(r"[\r\n\0\N{NO-BREAK SPACE}]", value) and _split(f"{quoted} #") == (value, " #"):
            return quoted
    raise DeltafinError(f"That value cannot be written on one line of a settings file; set {name} in the environment.")
