"""What kind of file some bytes are, whatever its name says, and the text of a text file in any common encoding."""

import codecs
import contextlib
import re

from deltafin.errors import DeltafinError
from deltafin.packages import pip_command
from deltafin.pictures import formats as pictures
from deltafin.pictures.picture import Refused

PDF, WORD, PICTURE, ENCRYPTED = "a PDF document", "a Word document", "a picture", "an encrypted Office document"

_SIGNATURES = {
    PDF: rb"(\xef\xbb\xbf)?\s*%PDF-\d\.\d[ \t]*([\r\n%]|\Z)",
    "an RTF document": rb"\{\\rtf1",
    "a compressed archive": rb"\x1f\x8b\x08|\xfd7zXZ\0|7z\xbc\xaf|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd|Rar!\x1a",
    "an SQLite database": rb"SQLite format 3\0",
}
_ZIP_MEMBERS = {
    b"word/document": WORD,
    b"xl/workbook": "an Excel workbook",
    b"ppt/presentation": "a PowerPoint presentation",
    b"META-INF/manifest.xml": "an OpenDocument file",
    b"META-INF/container.xml": "an EPUB book",
    b"Index/Document.iwa": "a Pages, Numbers or Keynote file",
}
_HEAD_BYTES = 1024
_SAMPLE_CHARACTERS = 4096
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")  # those that not even a terminal's log has
_LEAST_CHARDET = (7, 8)
# ISO-2022 is valid UTF-8 too, so a terminal's log could be taken for it. Shift-JIS proper has no backslash, so it is
# read as Windows' superset, cp932.
_NEVER_GUESSED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "shift_jis_2004")


def kind_of(data: bytes) -> str | None:
    """In words, for a file that is known not to be plain text."""
    head = data[:_HEAD_BYTES]
    if head.startswith(b"PK\x03\x04"):  # its own directory comes last, after that of any archive inside it
        return _ZIP_MEMBERS[name] if (name := max(_ZIP_MEMBERS, key=data.rfind)) in data else "a ZIP archive"
    if head.startswith(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"):
        return ENCRYPTED if "EncryptedPackage".encode("utf-16-le") in data else "an old Office file (.doc, .xls, .ppt)"
    if b"%PDF-" in head and data[-32:].rstrip().endswith(b"%%EOF"):  # viewers allow something ahead of the header
        return PDF
    if pictures.format_of(head):
        return PICTURE
    known = pictures.first_match(_SIGNATURES, head)
    return known or (None if may_be_text(head) else pictures.other_kind(data))  # some of those could open a text


def may_be_text(head: bytes) -> bool:
    return b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))


def utf8_text(data: bytes) -> str | None:
    """What `decode` gives for the usual file, without the cost of guessing. None for any other."""
    with contextlib.suppress(UnicodeDecodeError, Refused):
        return _tidied(data.decode())
    return None


def decode(data: bytes) -> tuple[str, tuple[str, ...]]:
    """The text with LF line ends, without a BOM, the last line's end or blank lines after it; and any remarks."""
    try:
        import chardet  # only here, since the README's pip line does not bring it
    except ModuleNotFoundError:
        chardet = None  # type: ignore[assignment]
    if chardet is None or tuple(map(int, chardet.__version__.split(".")[:2])) < _LEAST_CHARDET:
        wanted = "chardet>={}.{}".format(*_LEAST_CHARDET)
        raise DeltafinError(f"Reading a text file needs the package {wanted}; run: {pip_command([wanted])}")
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(
        data, encoding_era=era, max_bytes=len(data) + 1, exclude_encodings=_NEVER_GUESSED, compat_names=False
    )["encoding"]
    encoding = encoding or "utf-8"  # it names none for a log with colours, say, which it takes for a binary file
    try:
        text = _tidied(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        raise Refused(f"is not text in {encoding} (see line {line}); save it as UTF-8.") from None
    is_guess = encoding not in ("ascii", "utf-8", "utf-8-sig")
    return text, (f"is read as {encoding}; if that is wrong, save it as UTF-8.",) if is_guess else ()


def _tidied(text: str) -> str:
    start = text[:_SAMPLE_CHARACTERS]
    if "\0" in text or len(_CONTROL.findall(start)) > len(start) / 4:
        raise Refused("does not look like text; if it is, save it as UTF-8.")
    text = re.sub(r"\r\r?\n|\r", "\n", text.lstrip("\ufeff"))
    last_line_end = text.find("\n", len(text.rstrip()))
    return text if last_line_end < 0 else text[:last_line_end]
