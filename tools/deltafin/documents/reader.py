"""Reads a document's bytes as pictures are read: in a bounded child, with a sentence for each refusal.

Only UTF-8 is decoded in this process. Documents have children of their own, so a slow one holds up no picture.
"""

import importlib
from dataclasses import replace

from deltafin import bounded, memory
from deltafin.checkpoint.vision import Preprocessor
from deltafin.documents import formats
from deltafin.documents.document import MOST_TEXT_BYTES, TEXT_LIMIT, Document, Page
from deltafin.errors import DeltafinError, InputError
from deltafin.pictures.picture import Refused, moonshot_size, size_within
from deltafin.pictures.reader import MOST_AT_ONCE, NOT_NOW, InputFile, Recent

_READABLE = "Deltafin reads text, PDF and .docx, so save it as one of those."
# Each has `survey` and `read`. It is imported only for a file of its kind, since its package may be missing.
_MODULES = {formats.PDF: "deltafin.documents.pdf", formats.WORD: "deltafin.documents.word"}
_TEXT_COPIES = 12  # while it is decoded and tidied, at up to four bytes a character
_CHARDET_BYTES = 64 << 20
_PAGES_AT_ONCE = 8  # in one call, so that a long scan keeps the limit on time and lets other documents in between
_PIXEL_BYTES = 6
_children = bounded.Children(MOST_AT_ONCE)


def read_document(data: bytes, name: str, field: str | None = None, recent: Recent | None = None) -> Document:
    """Raises InputError for `field`, with a sentence that starts with `name`. Its scans are not drawn yet."""
    file = InputFile(data, name, field)
    with file.reading():
        kind = formats.kind_of(data)
        if kind == formats.ENCRYPTED:
            raise Refused(f"is {kind}; save a copy without its password.")
        if kind not in (None, formats.PDF, formats.WORD):
            raise Refused(f"is {kind}; {_READABLE}")
        if kind is None and len(data) > MOST_TEXT_BYTES:
            raise Refused(f"is no PDF or .docx, and is over the limit of {TEXT_LIMIT} for text; give a part of it.")
        if kind is None:
            with memory.reserve(_TEXT_COPIES * len(data), name, field):
                if (text := formats.utf8_text(data)) is not None:
                    document = _of_text(text)
                    return file.hold(document, document.text_bytes)
        return (recent or Recent()).recall(file.digest, lambda: _read_in_child(file, kind))


def with_scans_drawn(
    document: Document, data: bytes, name: str, field: str, preprocessor: Preprocessor, most_tokens: int, recent: Recent
) -> Document:
    """`data` is its file. Each scan is drawn at the size that the tower gets, so it is resampled only once."""
    from deltafin.documents import pdf

    file = InputFile(data, name, field)

    def draw() -> Document:
        pages, scans = list(document.pages), list(document.scans.items())
        for start in range(0, len(scans), _PAGES_AT_ONCE):
            some = dict(scans[start : start + _PAGES_AT_ONCE])
            sizes = {index: moonshot_size(scan.size, preprocessor) for index, scan in some.items()}
            if most_tokens:
                sizes = {index: size_within(size, most_tokens, preprocessor) for index, size in sizes.items()}
            # PDFium leaves out an image for which it gets no memory, so the largest is allowed for.
            pixels = sum(size.pixels for size in sizes.values()) + max(scan.image_pixels for scan in some.values())
            with file.in_child(_children) as call:
                drawn = call(pdf.draw, data, sizes, preprocessor, more_bytes=pdf.BASE_BYTES + _PIXEL_BYTES * pixels)
            for index, picture in drawn.items():
                pages[index] = pages[index]._replace(picture=file.hold(picture, picture.nbytes))
        return file.hold(replace(document, pages=tuple(pages)), document.text_bytes)

    with file.reading():
        return recent.recall((file.digest, preprocessor, most_tokens), draw)


def _read_in_child(file: InputFile, kind: str | None) -> Document:
    with file.in_child(_children) as call:
        if kind is None:
            document = call(_read_text, file.data, more_bytes=_CHARDET_BYTES + _TEXT_COPIES * len(file.data))
        else:
            module = importlib.import_module(_MODULES[kind])
            needed = call(module.survey, file.data, more_bytes=len(file.data))
            document = call(module.read, file.data, more_bytes=needed)
        return file.hold(document, document.text_bytes)


def _read_text(data: bytes) -> Document:
    try:
        return _of_text(*formats.decode(data))
    except Refused:
        if formats.may_be_text(data):
            raise
        raise Refused(f"is a binary file of an unknown kind; {_READABLE}") from None
    except DeltafinError as error:  # a package is missing
        raise InputError(str(error), code=NOT_NOW) from None


def _of_text(text: str, remarks: tuple[str, ...] = ()) -> Document:
    if not text.strip():
        raise Refused("is empty; check that it is the right file.")
    return Document("text", (Page(text),), remarks)
