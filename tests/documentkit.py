"""PDF and .docx files that are written on the spot, and a document's part in the words of each API."""

import base64
import io
import zipfile
import zlib

from deltafin.text.parts import file_part, input_file
from responseskit import RESPONSES
from serving import CHAT, MESSAGES

BLANK, DRAWING = b"", b"1 0 0 rg 0 0 100 50 re f"
PHOTO = b"q 100 0 0 100 0 0 cm /Photo Do Q"
NAMESPACES = {
    "w": "wordprocessingml/2006/main",
    "r": "officeDocument/2006/relationships",
    "m": "officeDocument/2006/math",
    "a": "drawingml/2006/main",
    "mc": "markup-compatibility/2006",
}
_SCHEMAS = "http://schemas.openxmlformats.org"


def words(text):
    """A page's content."""
    return b"BT /F 4 Tf 5 80 Td (%b) Tj ET" % text.encode()


def stream(content, entries=b""):
    packed = zlib.compress(content)
    return b"<< %b /Filter /FlateDecode /Length %d >>\nstream\n%b\nendstream" % (entries, len(packed), packed)


def pdf(*contents, page=b"", catalog=b"", trailer=b"", more=()):
    """A page of 100 by 100 points for each content. The objects of `more` are numbered from 4."""
    first = 4 + len(more)
    kids = b" ".join(b"%d 0 R" % (first + 2 * index) for index in range(len(contents)))
    photo = b"/Subtype /Image /Width 600 /Height 600 /ColorSpace /DeviceGray /BitsPerComponent 8"
    font = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"
    shared = b"/MediaBox [0 0 100 100] /Resources << %b /XObject << /Photo 3 0 R /Form 4 0 R >> >>" % font
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %b >>" % catalog,
        b"<< /Type /Pages /Count %d /Kids [%b] >>" % (len(contents), kids),
        stream(b"\x80" * 600 * 600, photo),
        *more,
    ]
    for content in contents:
        own = b"<< /Type /Page /Parent 2 0 R /Contents %d 0 R %b %b >>" % (len(objects) + 2, shared, page)
        objects += [own, stream(content)]
    data, table = bytearray(b"%PDF-1.7\n"), b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, each in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%b\nendobj\n" % (number, each)
    ending = b"trailer\n<< /Size %d /Root 1 0 R %b >>\nstartxref\n%d\n" % (len(objects) + 1, trailer, len(data))
    return bytes(data + table + ending + b"%%EOF\n")


def encrypted_pdf():
    lock = b"<< /Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b> >>" % (b"11" * 32, b"22" * 32)
    return pdf(words("Secret"), more=[lock], trailer=b"/Encrypt 4 0 R /ID [<00> <00>]")


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(content, look=""):
    return f"<w:p><w:pPr>{look}</w:pPr>{content if content.startswith('<') else run(content)}</w:p>"


def docx(body, prolog="", **parts):
    """Each of `parts` is named by its relationship, such as `footnotes`. The link `site` is always there."""
    declared = " ".join(f'xmlns:{prefix}="{_SCHEMAS}/{name}"' for prefix, name in NAMESPACES.items())

    def links(*rows):
        kind = f"{_SCHEMAS}/officeDocument/2006/relationships"
        each = (f'<Relationship Id="{key}" Type="{kind}/{name}" {target}/>' for key, name, target in rows)
        return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(each)}</Relationships>'

    site = ("site", "hyperlink", 'Target="https://example.invalid/" TargetMode="External"')
    types = '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    for name, kind in {"document": "document.main", **{name: name for name in parts}}.items():
        media_type = f"application/vnd.openxmlformats-officedocument.wordprocessingml.{kind}+xml"
        types += f'<Override PartName="/word/{name}.xml" ContentType="{media_type}"/>'
    roots = {name: {"header": "hdr", "footer": "ftr"}.get(name, name) for name in parts}
    return zipped(
        {
            "[Content_Types].xml": f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">{types}</Types>',
            "_rels/.rels": links(("main", "officeDocument", 'Target="word/document.xml"')),
            "word/_rels/document.xml.rels": links(site, *((name, name, f'Target="{name}.xml"') for name in parts)),
            "word/document.xml": f"{prolog}<w:document {declared}><w:body>{body}</w:body></w:document>",
            **{f"word/{name}.xml": f"<w:{root} {declared}>{parts[name]}</w:{root}>" for name, root in roots.items()},
        }
    )


def part_for(path, name, data):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    forms = {CHAT: file_part(name, data), RESPONSES: input_file(name, data)}
    return (forms | {MESSAGES: {"type": "document", "title": name, "source": source}})[path]


def asking(path, *parts):
    """A body with one message, in which a string is a text part."""
    kind = "input_text" if path == RESPONSES else "text"
    content = [{"type": kind, "text": part} if isinstance(part, str) else part for part in parts]
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": content}]}
