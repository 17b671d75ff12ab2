"""The bytes of a picture's file, from a path, base64 or a data: URL, within the limits. Nothing here fetches a URL."""

import base64
import re
from pathlib import Path

from deltafin import console
from deltafin.errors import InputError

MOST_BYTES = 100_000_000  # of one file; a 200-megapixel phone's JPEG has up to about 80 MB
MOST_PICTURES = 500  # in one prompt
HEAD_BYTES = 64  # what `format_of` needs

_SIGNATURES = {
    "PNG": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "WEBP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "GIF": re.compile(rb"GIF8[79]a"),
    # AVIF has the same container, and may also open with the general brand mif1; its list of brands tells it apart.
    "HEIF": re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(....)+?he[iv][cxms])", re.DOTALL),
}
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


def format_of(head: bytes) -> str | None:
    """Pillow's name for the format of a file that starts so, if it is one that Deltafin reads."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head[:HEAD_BYTES])), None)


def check_count(pictures: int, field: str | None = None) -> None:
    if pictures > MOST_PICTURES:
        raise InputError(f"The prompt has more than {MOST_PICTURES} pictures; leave some out.", field)


def check_bytes(nbytes: int, name: str, field: str | None = None) -> None:
    if nbytes > MOST_BYTES:
        limit = console.size(MOST_BYTES)
        raise InputError(f"{name} is over the limit of {limit} for a picture; save a smaller copy of it.", field)


def file_bytes(path: Path) -> bytes:
    """A file that the user named, which may be a pipe. A client's string must never get here."""
    try:
        with open(path, "rb") as file:
            check_bytes(path.stat().st_size, str(path))
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read the picture {path} ({cause}); check its path.") from None
    check_bytes(len(data), str(path))
    return data


def base64_bytes(text: str, name: str, field: str | None = None) -> bytes:
    """Either alphabet is read, with or without padding and line breaks."""
    if text.isascii():
        digits = text.translate(_URL_SAFE)
        check_bytes(len(digits) * 3 // 4, name, field)
        try:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            pass
    raise InputError(f"{name} is not valid base64; send the whole file, encoded once.", field)


def data_url_bytes(url: str, name: str, field: str | None = None) -> bytes:
    if not (prefix := _DATA_URL.match(url)):
        raise InputError(
            f"{name} is not a base64 data: URL, and Deltafin fetches no address and opens no path for a request; "
            "send the file itself as data:image/png;base64,...",
            field,
        )
    return base64_bytes(url[prefix.end() :], name, field)
