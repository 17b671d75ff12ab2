"""Text files as people save them: any Unicode encoding, any line ending."""

import codecs
import os
import re
import sys
from pathlib import Path

from deltafin.errors import DeltafinError

MAX_TEXT_BYTES = 256 << 20

_SAMPLE_BYTES = 4096
_CONTROLS = frozenset(range(0x20)) - frozenset(b"\a\b\t\n\v\f\r\x1b")  # those that not even a terminal's log has
_MARKS = (  # UTF-32 before UTF-16, since its little-endian mark starts with that one's
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def display_name(path: str | os.PathLike[str]) -> str:
    return "Standard input" if os.fspath(path) == "-" else os.fspath(path)


def folder_of(path: str | os.PathLike[str]) -> Path:
    """Where the relative paths that a file names start from. For a pipe that is the working directory."""
    file = Path(os.path.expanduser(path))
    is_pipe = os.fspath(path) in ("-", "/dev/stdin") or not file.is_file()
    return Path() if is_pipe else file.parent


def read_text(path: str | os.PathLike[str], most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The file's text ("-" is stdin) with LF line ends, without a BOM, the last line's end or blank lines after it."""
    name = display_name(path)
    try:
        is_stdin = os.fspath(path) == "-"
        with open(sys.stdin.fileno() if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            data = bytearray()
            while len(data) <= most_bytes and (chunk := file.read1(1 << 20)):
                data += chunk
    except OSError as error:
        raise DeltafinError(f"Cannot read {name} ({error.strerror}); check the path.") from None
    if len(data) > most_bytes:
        raise DeltafinError(f"{name} is over {most_bytes >> 20} MiB; give a shorter text.")
    text = re.sub(r"\r\r?\n|\r", "\n", _decode(data, name).lstrip("\ufeff"))
    last_line_end = text.find("\n", len(text.rstrip()))
    return text if last_line_end < 0 else text[:last_line_end]


def _decode(data: bytearray, name: str) -> str:
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    encoding = marked or _wide_encoding(bytes(data[:_SAMPLE_BYTES]), len(data)) or "utf-8"
    doubt = "" if marked or len(data) % 2 else ", and may be UTF-16 without a byte order mark"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        cause = f"is not {encoding.upper()} text (see line {line}){doubt if encoding == 'utf-8' else ''}"
        raise DeltafinError(f"{name} {cause}; save it as UTF-8.") from None
    start = text[:_SAMPLE_BYTES]
    if "\0" in text or sum(ord(character) in _CONTROLS for character in start) > len(start) / 4:
        raise DeltafinError(f"{name} is not text (it has control characters){doubt}; save it as plain UTF-8 text.")
    return text


def _wide_encoding(sample: bytes, total_bytes: int) -> str | None:
    """UTF-16 or UTF-32 without a mark, known by the high bytes of its characters, which no UTF-8 text has so often."""
    if not sample or total_bytes % 2:
        return None
    if total_bytes % 4 == 0:
        for encoding, top, plane in (("utf-32-le", 3, 2), ("utf-32-be", 0, 1)):
            if not any(sample[top::4]) and max(sample[plane::4]) <= 2:
                return encoding
    little, big = _high_bytes(sample[1::2]), _high_bytes(sample[0::2])
    if little == big or max(little, big) <= len(sample) / 2 / 3:
        return None
    return "utf-16-le" if little > big else "utf-16-be"


def _high_bytes(side: bytes) -> int:
    """How many of these bytes would be the high byte of ASCII, or of one other alphabet, in UTF-16.

    For Greek, Cyrillic, Hebrew, Arabic or Thai that byte is a control character. For the Indian scripts it is a tab
    or a line end, and for kana the digit 0, so those count only if a zero byte shows that the file is not UTF-8.
    """
    alphabets = [*range(1, 0x20), 0x30] if 0 in side else _CONTROLS
    return side.count(0) + max(side.count(byte) for byte in alphabets)
