"""A PDF's pages as text, or as pictures, with PDFium. It runs in a child process, which bounds its time and memory.

Text comes in the order in which the file draws it, which is the reading order of word processors, browsers and TeX.
"""

import contextlib
import ctypes
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from deltafin.checkpoint.vision import Preprocessor
from deltafin.documents.document import MOST_PAGES, Document, Page, Scan, check_text, pages_in_words
from deltafin.pictures.picture import Picture, Refused, Size

DOTS_PER_POINT = 200 / 72
# A scanner's stamp or a page number does not make a page one of text.
FEW_CHARACTERS = 100
SCAN_PIXELS = 250_000
FIGURE_PIXELS = 10_000  # less is a bullet or a rule

BASE_BYTES = 32 << 20
_PAGE_BYTES = 64 << 10
_NO_COMMENTS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # PDFium's marks for one
# Glyphs that a font shares, and that producers name by the wrong character: ligatures, and radicals for kanji.
_LOOKALIKES = re.compile("[\u2e80-\u2fdf\ufb00-\ufb06]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBER = re.compile(r"[0-9][-−]?[0-9][-−0-9]*")
_UNNAMED = re.compile("[\ue000-\uf8ff\ufffd]")


def survey(data: bytes) -> int:
    """The memory that `read` is expected to take, beside the file."""
    with _opened(data) as pdf:
        if len(pdf) > MOST_PAGES:
            raise Refused(f"has {len(pdf):,} pages, over the limit of {MOST_PAGES:,}; save the pages that matter.")
        if not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf) and b"%%EOF" not in data[-1024:]:
            raise Refused("is a damaged PDF (it is cut short); save or copy it again.")  # PDFium would read the rest
        return BASE_BYTES + _PAGE_BYTES * len(pdf)


def read(data: bytes) -> Document:
    pages, with_figures, nbytes = list[Page](), list[int](), 0
    with _opened(data) as pdf:
        for index in range(len(pdf)):
            with contextlib.closing(pdf[index]) as source:
                page, has_figures = _page(source)
            pages.append(page)
            if has_figures:
                with_figures.append(index + 1)
            check_text(nbytes := nbytes + len(page.text.encode()))
        attached = pdf.count_attachments()
    blank = [number for number, page in enumerate(pages, 1) if not (page.text or page.scan)]
    remarks = [f"has nothing on {pages_in_words(blank)}."] if blank else []
    if with_figures:
        remarks.append(f"has pictures on {pages_in_words(with_figures)}, which the model does not see.")
    if lost := [number for number, page in enumerate(pages, 1) if "\ufffd" in page.text]:
        remarks.append(f"has symbols on {pages_in_words(lost)} that its fonts do not name, so the model lacks them.")
    if attached:
        remarks.append("has files attached to it, which the model does not see.")
    return Document("PDF", tuple(pages), tuple(remarks))


def draw(data: bytes, sizes: dict[int, Size], preprocessor: Preprocessor) -> dict[int, Picture]:
    """The pages with these indices, each within its size."""
    pictures = {}
    with _opened(data) as pdf:
        for index, size in sizes.items():
            with contextlib.closing(pdf[index]) as page:
                scale = min(size.width / page.get_width(), size.height / page.get_height()) * (1 - 1e-9)  # it rounds up
                bitmap = page.render(scale, rev_byteorder=True)
                pictures[index] = Picture.of(bitmap.to_numpy(), Size(bitmap.width, bitmap.height), "", preprocessor)
    return pictures


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[pdfium.PdfDocument]:
    try:
        with pdfium.PdfDocument(data) as pdf:
            pdf.init_forms()  # this build of PDFium runs no script
            yield pdf
    except (pdfium.PdfiumError, ValueError, ArithmeticError) as error:
        if getattr(error, "err_code", None) in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Refused("is an encrypted PDF; save a copy without its password.") from None
        raise Refused("is a damaged PDF; save or copy it again.") from None


def _page(page: pdfium.PdfPage) -> tuple[Page, bool]:
    """The page, and whether it has figures that the model will not see."""
    text = _tidied(_text(page.get_textpage()))
    letters = len("".join(text.split()))
    if 2 * len(_UNNAMED.findall(text)) >= letters:  # its fonts do not say which characters they draw
        text = ""
    images = list(_image_pixels(page, raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject))
    is_marked = raw.FPDFPage_CountObjects(page) > 0 or raw.FPDFPage_GetAnnotCount(page) > 0
    is_scan = (letters < FEW_CHARACTERS and sum(images) >= SCAN_PIXELS) if text else is_marked
    size = Size(*(max(1, math.ceil(side * DOTS_PER_POINT)) for side in page.get_size()))
    text = "\n".join(filter(None, [text, *_annotations(page)]))
    has_figures = not is_scan and max(images, default=0) >= FIGURE_PIXELS
    return Page(text, Scan(size, max(images, default=0)) if is_scan else None), has_figures


def _text(source: pdfium.PdfTextPage) -> str:
    """A character at a time. Of PDFium's calls for all at once, one joins words and the other drops rare characters."""
    get, handle = raw.FPDFText_GetUnicode, source.raw
    text = "".join([chr(min(get(handle, index), sys.maxunicode)) for index in range(source.count_chars())])

    def origin(index: int) -> complex:
        raw.FPDFText_GetCharOrigin(handle, index, x := ctypes.c_double(), y := ctypes.c_double())
        return complex(x.value, y.value)

    def rises(first: int, second: int) -> bool:
        step = origin(second) - origin(first)
        return 0 < 0.3 * step.real < step.imag * (second - first) and not raw.FPDFText_GetCharAngle(handle, first)

    def with_exponent(number: re.Match[str]) -> str:
        """Put a ^ before raised digits, so that ten to the sixth does not read 106."""
        start, last = number.start(), number.end() - 1
        place = next((n for n in range(start, last) if rises(n, n + 1)), None) if rises(start, last) else None
        return number[0] if place is None else f"{text[start : place + 1]}^{text[place + 1 : last + 1]}"

    return _NUMBER.sub(with_exponent, text).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _tidied(text: str) -> str:
    text = _LINE_END_HYPHEN.sub("-\n", re.sub(r"\r\n?", "\n", text))
    text = _LOOKALIKES.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return _CONTROL.sub("\ufffd", text).strip()


def _image_pixels(holder: Any, count: Callable[..., int], get: Callable[..., Any]) -> Iterator[int]:
    """The pixels of each image. A page has thousands of objects, and pypdfium2's own walk wraps every one."""
    for index in range(count(holder)):
        kind = raw.FPDFPageObj_GetType(each := get(holder, index))
        if kind == raw.FPDF_PAGEOBJ_FORM:
            yield from _image_pixels(each, raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            raw.FPDFImageObj_GetImagePixelSize(each, width := ctypes.c_uint(), height := ctypes.c_uint())
            yield width.value * height.value


def _annotations(page: pdfium.PdfPage) -> Iterator[str]:
    """What people filled in or wrote on the page, which is no part of its text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(note)
        if kind == raw.FPDF_ANNOT_WIDGET and page.formenv:
            if value := _string(raw.FPDFAnnot_GetFormFieldValue, page.formenv, note):
                yield f"[field {_string(raw.FPDFAnnot_GetFormFieldName, page.formenv, note)}: {value}]"
        elif kind not in _NO_COMMENTS and (value := _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")):
            yield f"[comment: {value}]"
        raw.FPDFPage_CloseAnnot(note)


def _string(get: Callable[..., int], *arguments: object) -> str:
    buffer = ctypes.create_string_buffer(nbytes := get(*arguments, None, 0))
    get(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), nbytes)
    return _tidied(buffer.raw[:-2].decode("utf-16-le", "replace"))
