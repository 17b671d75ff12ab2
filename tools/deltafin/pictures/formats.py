"""What can be told of a picture's file without decoding it: its format, and the parts that a viewer would skip."""

import re
from collections.abc import Iterator

from deltafin.pictures.picture import Refused

HEAD_BYTES = 64  # what `format_of` needs
READABLE = "PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP"

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    # These two have one container, and may both open with the general brand mif1; the list of brands tells them apart.
    "HEIF": rb"....ftyp(m[is]f1(....)+?)?he[iv][cxms]",
    "AVIF": rb"....ftyp(m[is]f1(....)+?)?avi[fs]",
    "TIFF": rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
}
RAW = "a camera's raw file"
_OTHERS = {
    "a web page": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html\b)",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg\b",
    "a PDF document": rb"%PDF-",
    "a PostScript file": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a JPEG XR": rb"II\xbc\x01",
    RAW: rb"II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx ",
    "a video or a sound": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....(AVI |WAVE)|OggS|ID3",
    "an ICO icon": rb"\0\0[\x01\x02]\0[^\0]\0",
    "an ICNS icon": rb"icns",
    "a Photoshop file": rb"8BPS",
    "a GIMP file": rb"gimp xcf",
    "a Netpbm file": rb"P[1-7Ff]\s",
    "a QOI file": rb"qoif",
    "a DDS texture": rb"DDS ",
    "an OpenEXR file": rb"v/1\x01",
    "a Radiance HDR file": rb"#\?(RADIANCE|RGBE)",
    "a FITS file": rb"SIMPLE  =",
    "a DICOM scan": rb".{128}DICM",
    "a Windows metafile": rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF",
    "a TGA file": rb".*TRUEVISION-XFILE\.\0\Z",
    "a PCX file": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "a ZIP archive or an office document": rb"PK\x03\x04",
}


def format_of(head: bytes) -> str | None:
    """Pillow's name for the format of a file that starts so, if it is one that Deltafin reads."""
    return first_match(_SIGNATURES, head[:HEAD_BYTES])


def unreadable(data: bytes, kind: str | None = None) -> str:
    """The rest of a sentence that starts with the name of a file in any other format."""
    if not data:
        return "is empty; save the picture as PNG or JPEG."
    kind = kind or other_kind(data)
    return f"is not a {READABLE} picture{f', but {kind}' if kind else ''}; save the picture as PNG or JPEG."


def other_kind(data: bytes) -> str | None:
    """In words, for a file that people may take for a picture."""
    return first_match(_OTHERS, data[:1024] + data[-32:])


def first_match(signatures: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name, signature in signatures.items() if re.match(signature, head, re.DOTALL)), None)


# The chunks of a PNG and the scans of a JPEG, walked to leave out what a viewer skips and Pillow stumbles over.

MOST_SCANS = 100  # encoders write about ten, and each costs a pass over the whole picture

_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # but those that have no length, or stand within a scan
_SCAN, _END = 0xDA, 0xD9
_BETWEEN_SCANS = {_SCAN, 0xC4, 0xCC, 0xDB, 0xDC, 0xDD, *range(0xE0, 0xF0), 0xFE}
_COEFFICIENTS = 64
_READ_AHEAD = bytes(8)  # libjpeg wants this much beyond a scan's last bit


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The type of each, with where it starts and ends."""
    start, kind = 8, b""
    while start < len(data) and kind != b"IEND":
        kind, end = data[start + 4 : start + 8], start + 12 + int.from_bytes(data[start : start + 4])
        yield kind, start, end
        start = end


def png_without_text(data: bytes) -> bytes:
    """Editors leave megabytes of history there, and it may inflate to any size."""
    if not any(kind in _TEXTS for kind, _, _ in png_chunks(data)):
        return data
    kept = bytearray(data[:8])
    for kind, start, end in png_chunks(data):
        if kind not in _TEXTS:
            kept += memoryview(data)[start:end]
    return bytes(kept)


def jpeg_ended(data: bytes, components: int, progressive: bool) -> tuple[bytes, bool]:
    """The file without a trailer that stands in place of its end marker, and whether it has several scans.

    A single scan is given no such marker, since libjpeg would then fill a picture that is cut short with grey.
    """
    at, scans, several, end = 2, 0, progressive, 0
    finished: set[tuple[int, int]] = set()  # the coefficients of each component that have their last bit
    while True:
        found = _MARKER.search(data, at)
        if not end and len(finished) >= components * _COEFFICIENTS:
            end = found.start() if found else len(data)
        kind = found[0][1] if found else None
        if scans and kind == _END:
            return data, several
        if not found or (scans and not (several and kind in _BETWEEN_SCANS)):
            break
        at = found.end() + (0 if kind == _END else int.from_bytes(data[found.end() : found.end() + 2]))
        if kind == _SCAN and len(header := data[found.end() + 2 : at]) >= 6:
            if (scans := scans + 1) > MOST_SCANS:
                raise Refused(f"has over {MOST_SCANS} scans, which take too long; save the picture again.")
            named, (first, last, bits) = header[1:-3:2][:components], header[-3:]
            several |= len(named) < components
            if not progressive:
                finished |= {(4 * scans + place, k) for place in range(len(named)) for k in range(_COEFFICIENTS)}
            elif bits & 15 == 0:
                finished |= {(component, k) for component in named for k in range(first, last + 1)}
    if not end or (several and not progressive and end == len(data)):  # the last colour could be missing in part
        raise EOFError("it is cut short")
    return data[:end] + (b"\xff\xd9" if several else _READ_AHEAD), several
