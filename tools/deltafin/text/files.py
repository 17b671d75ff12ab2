"""Text files as people save them: any Unicode encoding, any line ending."""

import codecs
import os
import re
import sys

from deltafin.errors import DeltafinError

MAX_TEXT_BYTES = 256 << 20

_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def display_name(path: str | os.PathLike[str]) -> str:
    return "Standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text ("-" is stdin) with LF line ends, without a BOM, the last line's end or blank lines after it."""
    name = display_name(path)
    try:
        is_stdin = os.fspath(path) == "-"
        with open(sys.stdin.fileno() if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            data = bytearray()
            while len(data) <= MAX_TEXT_BYTES and (chunk := file.read1(1 << 20)):
                data += chunk
    except OSError as error:
        raise DeltafinError(f"Cannot read {name} ({error.strerror}); check the path.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise DeltafinError(f"{name} is over {MAX_TEXT_BYTES >> 20} MiB; give a shorter text.")
    text = re.sub(r"\r\r?\n|\r", "\n", _decode(data, name).lstrip("\ufeff"))
    last_line_end = text.find("\n", len(text.rstrip()))
    return text if last_line_end < 0 else text[:last_line_end]


def _decode(data: bytearray, name: str) -> str:
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise DeltafinError(f"{name} is not {encoding.upper()} text (see line {line}); save it as UTF-8.") from None
    if "\0" in text:
        raise DeltafinError(f"{name} is not text (it has NUL characters); save it as plain UTF-8 text.")
    return text


def _encoding(data: bytearray) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark: the zero halves of its ASCII characters all fall on one side.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(len(data[:4096]) // 8, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
