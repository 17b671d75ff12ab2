"""Pictures in messages as JSON has them, and the local files that a user's own messages may name.

The dialects read only pictures whose bytes are in the request. A command or the Python API puts them there first, with
`with_files_read`. The server never calls that, so no client can make it open a path.
"""

import base64
import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

from deltafin.errors import InputError
from deltafin.pictures.sources import file_bytes, format_of

PICTURE_TYPES = ("image", "image_url", "input_image")
_HOLDERS = ("messages", "input", "content", "output")  # the keys that lead to parts, in any API
_DEEPEST = 4  # lists: messages, their blocks, those of a tool's result, and those of a document in it
_SCHEME = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)


def to_data_url(data: bytes) -> str:
    media_type = f"image/{kind.lower()}" if (kind := format_of(data)) else "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def picture_part(data: bytes) -> dict[str, Any]:
    """For the content of a chat completion's message."""
    return {"type": "image_url", "image_url": {"url": to_data_url(data)}}


def is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:64].lstrip().lower().startswith("data:")


def url_of(part: dict[str, Any]) -> Any:
    """What a picture's part has for its URL, in OpenAI's two forms, Anthropic's or Moonshot's."""
    given = next((part[key] for key in ("image_url", "source", "image", "url") if part.get(key) is not None), None)
    return given.get("url") if isinstance(given, dict) else given


def is_low_detail(part: dict[str, Any]) -> bool:
    inner = part.get("image_url")
    return "low" in (part.get("detail"), isinstance(inner, dict) and inner.get("detail"))


def local_path(text: str, folder: Path) -> Path | None:
    """For a path or a file: URL of this machine. None for any other URL."""
    if local := re.match(r"file://(localhost)?(?=/)", text, re.IGNORECASE):
        return Path(os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(text[local.end() :]))))
    return None if _SCHEME.match(text) or not text else folder / os.path.expanduser(text)


def with_files_read(value: Any, folder: Path | None, field: str = "") -> Any:
    """A copy of a request, or of a part of one, with a data: URL for each picture that is given as a file.

    A relative path starts from `folder`. With None, only a path object or bytes count, and a string is left as it is.
    """
    if isinstance(value, list):
        return [with_files_read(item, folder, f"{field}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict) or field.count("[") > _DEEPEST:
        return value
    if value.get("type") in PICTURE_TYPES:
        return _with_file_read(value, folder, field)
    keys = [key for key in _HOLDERS if isinstance(value.get(key), list)]
    return value | {key: with_files_read(value[key], folder, f"{field}.{key}".lstrip(".")) for key in keys}


def _with_file_read(part: dict[str, Any], folder: Path | None, field: str) -> dict[str, Any]:
    given = url_of(part)
    try:
        if isinstance(given, str) and folder is not None:
            given = local_path(given, folder)
        if not isinstance(given, os.PathLike | bytes):
            return part
        read = picture_part(given if isinstance(given, bytes) else file_bytes(Path(os.path.expanduser(given))))
    except InputError as error:
        raise InputError(f"`{field}`: {error}", field) from None
    except ValueError:  # a NUL, or half of a surrogate pair
        raise InputError(f"`{field}` has a character that no path can; correct the path.", field) from None
    if is_low_detail(part):
        read["image_url"]["detail"] = "low"
    return read
