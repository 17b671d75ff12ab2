"""The documents in a conversation: their parts in JSON, their form in a prompt, and what a user is told of them.

K3's markup has no element for a document, so the wrapper is plain text, in a tag that the document does not have.
"""

import base64
import hashlib
import html
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from deltafin.documents.document import Document, pages_in_words
from deltafin.documents.formats import PDF, WORD, kind_of
from deltafin.pictures.picture import Picture
from deltafin.text.conversation import File, Text

FILE_TYPES = ("file", "input_file", "document")
_MEDIA_TYPES = {PDF: "application/pdf", WORD: "application/vnd.openxmlformats-officedocument.wordprocessingml.document"}
_TAG = re.compile(r"<\s*/?\s*document", re.IGNORECASE)
_BLANK = "[This page is blank.]"
_UNSEEN = "[This page is a picture, which this model cannot read.]"


class Summary(NamedTuple):
    name: str
    kind: str  # as in `Document`
    pages: int | None  # of a PDF
    tokens: int  # all that it adds to a prompt
    picture_pages: int  # those that go in as pictures
    picture_tokens: int
    notice: str | None  # what the user should know of how the model sees it

    @classmethod
    def of(cls, file: File, document: Document, tokens: int) -> "Summary":
        drawn = {number: page.picture for number, page in enumerate(document.pages, 1) if page.picture}
        cost, remarks = sum(picture.tokens for picture in drawn.values()), list(document.remarks)
        if scans := [index + 1 for index in document.scans]:
            goes = "so it goes in as a picture" if len(scans) == 1 else "so they go in as pictures"
            fate = f"{goes}: {cost:,} tokens of prefill, and the vision tower's time"
            fate = fate if drawn else "and this model cannot see pictures"
            remarks.insert(0, f"has little or no text on {pages_in_words(scans)}, {fate}.")
        notice = " ".join(f"{file.label} {remark}" for remark in remarks) or None
        pages = len(document.pages) if document.kind == "PDF" else None
        return cls(file.name, document.kind, pages, tokens, len(drawn), cost, notice)

    def __str__(self) -> str:
        pages = f"{self.pages:,} page{'s' * (self.pages != 1)}, " if self.pages else ""
        scans = f"{self.picture_pages:,} as pictures, " if self.picture_pages else ""
        return f"{self.name} ({pages}{scans}{self.tokens:,} tokens)"


def pieces_of(document: Document) -> Iterator[Text | Picture]:
    """What stands inside the wrapper."""
    for number, page in enumerate(document.pages, 1):
        if document.kind == "PDF":
            yield Text("\n\n" * (number > 1) + f"[Page {number}]\n")
        if page.scan:
            yield page.picture or Text(_UNSEEN)
        yield Text(page.text if page.text or page.scan else _BLANK)


def wrapper(file: File, texts: Iterable[str]) -> tuple[str, str]:
    """The texts before and after a document. One that has the usual tag gets another, and so is never altered."""
    tag, text = "document", "".join(texts)
    if _TAG.search(text):
        tag += f"-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"
    given = {"name": file.name, "context": file.context}
    attributes = "".join(f' {key}="{_escaped(value)}"' for key, value in given.items() if value)
    return f"<{tag}{attributes}>\n", f"\n</{tag}>\n\n"


def _escaped(value: str) -> str:
    return html.escape(value, quote=False).replace('"', "&quot;")


def holder_of(part: dict[str, Any]) -> dict[str, Any]:
    """The object that has a part's file, in OpenAI's two forms or Anthropic's."""
    return next((part[key] for key in ("file", "source") if isinstance(part.get(key), dict)), part)


def name_of(part: dict[str, Any]) -> Any:
    return part.get("title") or holder_of(part).get("filename")


def base64_of(part: dict[str, Any]) -> Any:
    holder = holder_of(part)
    return holder.get("data" if holder.get("type") == "base64" else "file_data")


def input_file(name: str, data: bytes) -> dict[str, Any]:
    """For the content of a message of the Responses API."""
    return {"type": "input_file", **file_part(name, data)["file"]}


def file_part(name: str, data: bytes) -> dict[str, Any]:
    """For the content of a chat completion's message."""
    url = f"data:{_MEDIA_TYPES.get(kind_of(data) or '', 'text/plain')};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"filename": name, "file_data": url}}
