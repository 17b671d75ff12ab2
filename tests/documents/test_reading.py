"""What a PDF, a .docx or a text file becomes, and how each bad one is refused."""

import gzip
import struct
import sys

import pytest

from deltafin import bounded, memory
from deltafin.documents import document, pdf, reader, word
from deltafin.documents.reader import read_document
from deltafin.errors import DeltafinError, InputError
from deltafin.pictures import reader as pictures
from deltafin.pictures.picture import Refused
from deltafin.text.files import text_of
from documentkit import BLANK, DRAWING, PHOTO, docx, encrypted_pdf, paragraph, run, stream, words, zipped
from documentkit import pdf as pdf_of
from support import slow

OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)


def refusal(data, **options):
    with pytest.raises(InputError) as caught:
        read_document(data, "my file", "field", **options)
    assert caught.value.field == "field" and str(caught.value).startswith("my file ")
    return str(caught.value)


def test_each_page_of_a_pdf_is_text_a_scan_or_said_to_be_blank():
    long = words("word " * 9) + b"".join(b" BT /F 4 Tf 5 %d Td (%b) Tj ET" % (y, b"more " * 9) for y in (70, 60, 50))
    read = read_document(pdf_of(words("One"), DRAWING, BLANK, PHOTO + b" " + words("4"), PHOTO + b" " + long), "a.pdf")
    assert [page.text for page in read.pages[:4]] == ["One", "", "", "4"] and read.pages[4].text.count("\n") == 3
    assert list(read.scans) == [1, 3] and read.scans[3].image_pixels == 600 * 600
    assert read.remarks == ("has nothing on page 3.", "has pictures on page 5, which the model does not see.")


def test_a_power_of_ten_is_no_other_number_and_a_symbol_without_a_name_is_told_of():
    power = b"BT /F 10 Tf 5 80 Td (2026 and 10) Tj 3 Ts (-12) Tj ET"
    slanted = b"BT /F 10 Tf 0.7 0.7 -0.7 0.7 20 20 Tm (2026) Tj ET"
    read = pdf.read(pdf_of(power, slanted, words("Sum \\020 x")))
    assert [page.text for page in read.pages] == ["2026 and 10^-12", "2026", "Sum \ufffd x"]
    assert read.remarks == ("has symbols on page 3 that its fonts do not name, so the model lacks them.",)


def test_what_people_filled_in_or_wrote_on_a_pdf_is_read():
    field = b"<< /Type /Annot /Subtype /Widget /FT /Tx /T (answer) /V (Titan) /Rect [0 0 50 10] >>"
    comment = b"<< /Type /Annot /Subtype /Text /Contents (Check this) /Rect [0 0 9 9] >>"
    entries = {"page": b"/Annots [4 0 R 5 0 R]", "catalog": b"/AcroForm << /Fields [4 0 R] >>"}
    (page,) = pdf.read(pdf_of(words("Moon?"), more=[field, comment], **entries)).pages
    assert page.text == "Moon?\n[field answer: Titan]\n[comment: Check this]"


def test_nothing_in_a_docx_is_silently_lost():
    def note(kind, text, more=""):
        return f'<w:{kind} w:id="2" {more}>{paragraph(text)}</w:{kind}>'

    box = f"<w:txbxContent>{paragraph('Boxed')}</w:txbxContent>"
    cells = "".join(f"<w:tc>{paragraph(text)}</w:tc>" for text in ("Moon", "Titan"))
    wide = f'<w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr>{paragraph("Both")}{paragraph("cells")}</w:tc>'
    references = "".join(f'<w:{kind}Reference w:id="2"/>' for kind in ("footnote", "endnote", "comment"))
    fraction = "<m:f><m:num><m:r><m:t>a</m:t></m:r></m:num><m:den><m:r><m:t>b</m:t></m:r></m:den></m:f>"
    body = [
        paragraph("Title", '<w:pStyle w:val="H"/><w:tabs><w:tab w:val="left"/></w:tabs>'),
        paragraph(f"{run('Claim')}<w:r>{references}</w:r>"),
        paragraph(f"<w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins>{run('new')}</w:ins>"),
        paragraph(f"<mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></mc:AlternateContent>"),
        f"<w:tbl><w:tr>{cells}</w:tr><w:tr>{wide}</w:tr></w:tbl>",
        f"<w:sdt><w:sdtContent>{paragraph('Filled')}</w:sdtContent></w:sdt>",
        paragraph(run("10") + run("6", '<w:vertAlign w:val="superscript"/>') + run("gone", "<w:strike/>") + fraction),
        paragraph(f'<w:hyperlink r:id="site">{run("here")}</w:hyperlink><w:r><w:tab/><a:blip/></w:r>'),
    ]  # fmt: skip
    parts = {
        "styles": '<w:style w:styleId="H"><w:name w:val="heading 2"/></w:style>',
        "header": paragraph("Draft"),
        "footer": paragraph("Private"),
        "footnotes": note("footnote", "Below"),
        "endnotes": note("endnote", "After"),
        "comments": note("comment", "Really?", 'w:author="Ann"'),
    }
    read = read_document(docx("".join(body), **parts), "a.docx")
    assert list(filter(None, read.pages[0].text.split("\n"))) == [
        "[header: Draft]",
        "## Title",
        "Claim[footnote: Below][endnote: After][comment by Ann: Really?]",
        "[deleted: old][inserted: new]",
        "[text box: Boxed]",
        "| Moon | Titan |",
        "| Both cells | |",
        "Filled",
        "10^(6)[struck out: gone](a)/(b)",
        "here <https://example.invalid/>\t[a picture that is not shown]",
        "[footer: Private]",
    ]
    assert read.remarks == ("has pictures in it, which the model does not see.",)


def test_a_docx_has_the_numbers_that_word_shows():
    def level(n, form, text):
        values = f'<w:start w:val="1"/><w:numFmt w:val="{form}"/><w:lvlText w:val="{text}"/>'
        return f'<w:lvl w:ilvl="{n}">{values}</w:lvl>'

    levels = level(0, "upperRoman", "%1.") + level(1, "lowerLetter", "%1(%2)") + level(2, "bullet", "o")
    design, again = (
        '<w:abstractNumId w:val="7"/>',
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride>',
    )
    numbering = f'<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>'
    numbering += f'<w:num w:numId="1">{design}</w:num><w:num w:numId="2">{design}{again}</w:num>'
    items = [(1, 0), (1, 1), (1, 2), (1, 1), (1, 0), (1, 1), (2, 0), (2, 0), (0, 0)]
    looks = (f'<w:numPr><w:ilvl w:val="{n}"/><w:numId w:val="{key}"/></w:numPr>' for key, n in items)
    (page,) = word.read(docx("".join(paragraph("x", look) for look in looks), numbering=numbering)).pages
    assert page.text == "I. x\nI(a) x\n    - x\nI(b) x\nII. x\nII(a) x\nIX. x\nX. x\nx"


def test_a_docx_cannot_have_another_file_read(tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    prolog = f'<!DOCTYPE d [<!ENTITY e SYSTEM "{(tmp_path / "secret").as_uri()}">]>'
    assert word.read(docx(paragraph("Key: &e;"), prolog)).pages[0].text == "Key:"


@pytest.mark.parametrize("encoding", ["utf-8-sig", slow("utf-16"), "cp932"])
def test_a_text_file_gives_the_same_text_however_it_was_saved(encoding):
    text = "日本の首都はどこですか？\n説明してください。"
    read = read_document(f"{text}\n\n".replace("\n", "\r\n").encode(encoding), "a.txt")
    assert read.pages[0].text == text and bool(read.remarks) == (encoding != "utf-8-sig")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (encrypted_pdf(), "is an encrypted PDF"),
        (pdf_of(words("One"), words("Two"))[:-250], "is a damaged PDF"),
        (b"%PDF-1.7\n" + bytes(99), "is a damaged PDF"),
        (docx(paragraph("Hi"))[:-30], "is a damaged Word document"),
        (docx("<w:p>"), "is a damaged Word document"),
        (docx(paragraph("<a:blip/>")), "is a Word document with no text"),
        (OLE + "EncryptedPackage".encode("utf-16-le"), "is an encrypted Office document"),
        (OLE, "is an old Office file"),
        (zipped({"xl/workbook.xml": ""}), "is an Excel workbook"),
        (zipped({"a.txt": ""}), "is a ZIP archive"),
        (gzip.compress(b"Hi"), "is a compressed archive"),
        (b"{\\rtf1 Hi}", "is an RTF document"),
        (b"\0\0\0\x18ftypmp42" + bytes(40), "is a video"),
        (b"\x7fELF\x02\x01\x01" + bytes(57), "is a binary file of an unknown kind"),
        (b" \n", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_its_name_and_kind(data, words):
    assert words in refusal(data)


@pytest.mark.parametrize(
    ("data", "kind"), [(pdf_of(words("Hi")), "a PDF"), (docx(paragraph("Hi")), "a Word")], ids="ab"
)
def test_a_document_in_place_of_a_text_file_is_called_what_it_is(data, kind):
    with pytest.raises(DeltafinError, match=f"^Standard input is {kind} document, .* with --file.$"):
        text_of(data, "Standard input")


def test_a_text_that_only_mentions_a_format_is_text():
    for text in ('if data.startswith(b"%PDF-1.4\\n"):', "ID3 tags", "P1 and P2", "<svg/>", "<html>"):
        assert read_document(text.encode(), "a").pages[0].text == text


def test_each_limit_is_kept_before_the_work_that_it_bounds(monkeypatch):
    with pytest.raises(Refused, match="3,001 pages, over the limit of 3,000"):
        pdf.survey(pdf_of(*[BLANK] * 3001))
    data = bytearray(docx(paragraph("Hi")))
    struct.pack_into("<I", data, data.rindex(b"PK\x01\x02") + 24, 2 * 10**9)  # the last member's size
    assert "unpacks to 2.0 GB, over the limit of 500.0 MB" in refusal(bytes(data))
    assert "over the limit of 16 MiB for text" in refusal(b"a" * (document.MOST_TEXT_BYTES + 1))
    monkeypatch.setattr(document, "MOST_TEXT_BYTES", 5)
    for read, data in ((pdf.read, pdf_of(words("One"), words("Two"))), (word.read, docx(paragraph("One two")))):
        with pytest.raises(Refused, match="MiB of text"):
            read(data)
    monkeypatch.setattr(pictures, "MOST_BYTES", 100)
    assert "over the limit of 100 B" in refusal(pdf_of(BLANK))


def test_a_file_is_read_once_within_reserved_memory_and_so_is_its_refusal(monkeypatch):
    call, held, recent = bounded.Child.call, [], pictures.Recent()

    def watched(child, *arguments, **limits):
        held.append(memory.account.held_bytes >= limits["most_bytes"])
        return call(child, *arguments, **limits)

    monkeypatch.setattr(bounded.Child, "call", watched)
    first, second = (read_document(pdf_of(words("Hi")), name, recent=recent) for name in "ab")
    assert first is second and refusal(encrypted_pdf(), recent=recent) == refusal(encrypted_pdf(), recent=recent)
    assert held == [True] * 3


def test_a_missing_package_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    monkeypatch.delitem(sys.modules, "deltafin.documents.pdf")
    with pytest.raises(InputError, match="needs pypdfium2, which is not installed; run: .*python-docx") as caught:
        read_document(pdf_of(BLANK), "a.pdf")
    assert caught.value.code == pictures.NOT_NOW


@pytest.mark.slow
def test_a_bomb_ends_in_its_child_and_the_next_file_is_read(monkeypatch):
    lying = bytearray(docx(" " * (450 << 20)))
    struct.pack_into("<I", lying, lying.rindex(b"PK\x01\x02") + 24, 1000)
    assert "too much memory" in refusal(bytes(lying))
    assert "too much memory" in refusal(pdf_of(b" " * (450 << 20)))
    # Each form draws the next one ten times.
    box = b"/Subtype /Form /BBox [0 0 9 9] /Resources << /XObject << /Form %d 0 R >> >>"
    forms = [stream(b"/Form Do " * 10, box % (5 + depth)) for depth in range(9)] + [stream(DRAWING, box % 3)]
    monkeypatch.setattr(pictures, "MOST_CPU_S", 1)
    assert "to decode" in refusal(pdf_of(b"/Form Do", more=forms))
    assert read_document(pdf_of(words("Hi")), "a.pdf").pages[0].text == "Hi"
    reader._children.rest()
