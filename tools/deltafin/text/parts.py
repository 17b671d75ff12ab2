"""Pictures and documents as parts of a message in JSON, in the forms that OpenAI, Anthropic and Moonshot use."""

import base64
from typing import Any

from deltafin.documents.formats import PDF, WORD, kind_of
from deltafin.pictures.reader import format_of

PICTURE_TYPES = ("image", "image_url", "input_image")
FILE_TYPES = ("file", "input_file", "document")
_MEDIA_TYPES = {PDF: "application/pdf", WORD: "application/vnd.openxmlformats-officedocument.wordprocessingml.document"}


def to_data_url(data: bytes) -> str:
    """Of a picture's file."""
    media_type = f"image/{kind.lower()}" if (kind := format_of(data)) else "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def picture_part(data: bytes) -> dict[str, Any]:
    """For a chat completion."""
    return {"type": "image_url", "image_url": {"url": to_data_url(data)}}


def file_part(name: str, data: bytes) -> dict[str, Any]:
    """For a chat completion."""
    url = f"data:{_MEDIA_TYPES.get(kind_of(data) or '', 'text/plain')};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}


def input_file(name: str, data: bytes) -> dict[str, Any]:
    """For the Responses API."""
    return {"type": "input_file", **file_part(name, data)["file"]}


def is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:64].lstrip().lower().startswith("data:")


def url_of(part: dict[str, Any]) -> Any:
    """What a picture's part has for its URL."""
    given = next((part[key] for key in ("image_url", "source", "image", "url") if part.get(key) is not None), None)
    return given.get("url") if isinstance(given, dict) else given


def is_low_detail(part: dict[str, Any]) -> bool:
    inner = part.get("image_url")
    return "low" in (part.get("detail"), isinstance(inner, dict) and inner.get("detail"))


def holder_of(part: dict[str, Any]) -> dict[str, Any]:
    """The object that has a part's file or its id. That may be the part itself."""
    return next((part[key] for key in ("file", "source") if isinstance(part.get(key), dict)), part)


def base64_of(part: dict[str, Any]) -> Any:
    holder = holder_of(part)
    return holder.get("data" if holder.get("type") == "base64" else "file_data")
