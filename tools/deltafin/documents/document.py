"""A document that has been read, and the limits on one. They are all beyond what K3's context holds."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

from deltafin import console
from deltafin.pictures.picture import Picture, Refused, Size

MOST_PAGES = 3000
MOST_TEXT_BYTES = 16 << 20  # of one document, and of all those in one prompt
MOST_UNPACKED_BYTES = 500_000_000  # of a .docx
MOST_XML_BYTES = 100_000_000  # of those
MOST_DOCUMENTS = 2000  # in one prompt
TEXT_LIMIT = f"{MOST_TEXT_BYTES >> 20} MiB"


class Scan(NamedTuple):
    """What it takes to draw a page whose content is not text."""

    size: Size  # in pixels, before it is shrunk to a number of tokens
    image_pixels: int  # of the largest image on it


class Page(NamedTuple):
    text: str
    scan: Scan | None = None
    picture: Picture | None = None  # once that has been drawn


@dataclass(frozen=True, eq=False)
class Document:
    kind: str  # "PDF", "Word" or "text"
    pages: tuple[Page, ...]  # only a PDF has more than one
    remarks: tuple[str, ...] = ()  # what the user should know; each is the rest of a sentence that starts with its name

    @property
    def scans(self) -> dict[int, Scan]:
        """By the index of their page."""
        return {index: page.scan for index, page in enumerate(self.pages) if page.scan}

    @property
    def text_bytes(self) -> int:
        return sum(sys.getsizeof(page.text) for page in self.pages)

    @property
    def nbytes(self) -> int:
        return self.text_bytes + sum(page.picture.nbytes for page in self.pages if page.picture)


def check_text(nbytes: int) -> None:
    if nbytes > MOST_TEXT_BYTES:
        raise Refused(f"has over {TEXT_LIMIT} of text, which no context holds; give a part of it.")


def pages_in_words(numbers: list[int]) -> str:
    """Such as "pages 2, 5-9". Only the first runs are named."""
    runs = console.ranges(numbers).split(",")
    listed = ", ".join(runs[:12]) + (" and others" if len(runs) > 12 else "")
    return f"pages {listed}" if len(numbers) > 1 else f"page {listed}"
