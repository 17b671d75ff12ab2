"""Files that LibreOffice and Chromium wrote, and what a long or a slow one costs."""

import base64
import io
import json
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import docx as python_docx
import numpy as np
import pypdfium2
import pytest
from PIL import Image

import support
from deltafin import bounded, host
from deltafin.checkpoint.vision import Preprocessor
from deltafin.documents import reader
from deltafin.documents.reader import read_document
from deltafin.errors import InputError
from deltafin.pictures.reader import MOST_CPU_S, Recent
from deltafin.text.parts import file_part
from documentkit import PHOTO, asking, docx, paragraph, pdf, run, words
from serving import CHAT, Server, assert_error
from visionkit import GOLDEN

pytestmark = pytest.mark.slow
K3 = Preprocessor.parse(GOLDEN["real_preprocessor_config"])
PRODUCERS = ["soffice", "chromium"]
SENTENCES = [f"Sentence {number} says that the office staff finally left the harbour." for number in range(240)]
JAPANESE = "日本の首都は東京です。長野の山と西の海を見る人は、毎月一回𠮷田へ来ます。"
ROWS = [("Moon", "Radius", "Found"), ("Titan", "2,575 km", "1655"), ("土星の衛星レア", "764 km", "1672")]


def produced(producer, folder, source, form="pdf"):
    """`source` is a web page for Chromium, and a .docx for LibreOffice."""
    if not shutil.which(producer):
        pytest.skip(f"needs {producer}")
    if producer == "chromium":
        (page := folder / "in.html").write_text(f'<meta charset="utf-8">{source}')
        offline = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        options = [
            "--no-sandbox",
            *offline,
            "--no-pdf-header-footer",
            f"--print-to-pdf={folder}/out.pdf",
            page.as_uri(),
        ]
    else:
        (folder / "in").mkdir(exist_ok=True)
        (folder / "in/out.docx").write_bytes(source)
        options = ["--convert-to", form, "--outdir", folder, folder / "in/out.docx"]
    subprocess.run([producer, "--headless", *options], check=True, capture_output=True, timeout=200)
    return (folder / f"out.{form.partition(':')[0]}").read_bytes()


def paper(producer, sentences=SENTENCES):
    """Two columns, a table and Japanese."""
    prose = [" ".join(sentences[start : start + 10]) for start in range(0, len(sentences), 10)] + [JAPANESE]
    if producer == "chromium":
        power = "<p>3 × 10<sup>8</sup> m/s"
        table = "".join(f"<tr>{''.join(f'<td>{cell}' for cell in row)}" for row in ROWS)
        return f'<div style="columns: 2"><p>{"<p>".join(prose)}<table border>{table}</table></div>{power}'
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in ROWS)
    power = paragraph(run("3 × 10") + run("8", '<w:vertAlign w:val="superscript"/>') + run(" m/s"))
    grid = '<w:tblGrid><w:gridCol w:w="2000"/><w:gridCol w:w="1300"/><w:gridCol w:w="900"/></w:tblGrid>'
    table = f"<w:tbl>{grid}{''.join(f'<w:tr>{row}</w:tr>' for row in cells)}</w:tbl>"
    return docx(f'{"".join(map(paragraph, prose))}{table}{power}<w:sectPr><w:cols w:num="2"/></w:sectPr>')


def text_of(document):
    return "\n".join(page.text for page in document.pages)


def drawn(data):
    """As K3 sees its pages by default."""
    document = reader.with_scans_drawn(read_document(data, "a.pdf"), data, "a.pdf", "", K3, 1024, Recent())
    return [page.picture for page in document.pages]


def scan_of(data, dots_per_inch=200):
    """Its first page as a scanner would see it."""
    grey = np.asarray(pypdfium2.PdfDocument(data)[0].render(dots_per_inch / 72).to_pil().convert("L"))
    noisy = grey * 0.9 + np.random.default_rng(0).normal(10, 3, grey.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("producer", PRODUCERS)
def test_two_columns_a_table_and_japanese_come_in_reading_order(producer, tmp_path):
    data = produced(producer, tmp_path, paper(producer))
    page = pypdfium2.PdfDocument(data)[0]
    halves = [page.get_textpage().get_text_bounded(**{side: page.get_width() / 2}) for side in ("right", "left")]
    assert all("Sentence" in half for half in halves) and not set(re.findall(r"\d+", halves[0])) & {*halves[1].split()}
    read = read_document(data, "paper.pdf")
    assert len(read.pages) > 1 and not read.scans and not read.remarks
    assert " ".join(text_of(read).split()).startswith(" ".join(SENTENCES))
    assert JAPANESE in "".join(text_of(read).split())
    assert all(" ".join(row) in text_of(read).split("\n") for row in ROWS)
    assert re.search(r"3 × 10[\^\n]8", text_of(read)), text_of(read)[-50:]


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_scan_reaches_the_model_as_the_page_looks(producer, tmp_path):
    original = produced(producer, tmp_path, paper(producer, SENTENCES[:80]))
    (scan := scan_of(original)).save(file := io.BytesIO(), "JPEG")
    if producer == "chromium":
        picture = f'<img style="width: 100%" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
        source = "<style>@page { margin: 0 } body { margin: 0 } img { display: block; height: 100vh }</style>" + picture
    else:
        section = (made := python_docx.Document()).sections[0]
        section.left_margin = section.right_margin = section.top_margin = section.bottom_margin = 0
        made.add_picture(file, section.page_width, section.page_height)
        made.save(file := io.BytesIO())
        source = file.getvalue()
    data = produced(producer, tmp_path, source)
    (picture,) = drawn(data)
    assert 950 < picture.tokens <= 1024
    seen, meant = (
        np.asarray(each.resize((40, 50), Image.BOX), float) for each in (Image.fromarray(picture.rgb()), scan)
    )
    assert np.corrcoef(seen[..., 0].ravel(), meant.ravel())[0, 1] > 0.9


def test_what_libreoffice_saves_as_docx_is_read_whole_and_its_locked_pdf_is_named(tmp_path):
    changed = '<w:del w:id="1" w:author="Ann"><w:r><w:delText>old</w:delText></w:r></w:del>'
    changed += f'<w:ins w:id="2" w:author="Ann">{run("new")}</w:ins><w:r><w:footnoteReference w:id="2"/></w:r>'
    section = '<w:sectPr><w:headerReference w:type="default" r:id="header"/></w:sectPr>'
    note = f'<w:footnote w:id="2">{paragraph("Below")}</w:footnote>'
    source = docx(paragraph(run(JAPANESE) + changed) + section, header=paragraph("Draft"), footnotes=note)
    text = text_of(read_document(produced("soffice", tmp_path, source, "docx:MS Word 2007 XML"), "a.docx"))
    assert text == f"[header: Draft]\n{JAPANESE}[deleted: old][inserted: new][footnote: Below]"
    options = {"EncryptFile": ("boolean", "true"), "DocumentOpenPassword": ("string", "a")}
    lock = json.dumps({name: {"type": kind, "value": value} for name, (kind, value) in options.items()})
    with pytest.raises(InputError, match="^a.pdf is an encrypted PDF"):
        read_document(produced("soffice", tmp_path, source, f"pdf:writer_pdf_Export:{lock}"), "a.pdf")


@pytest.fixture
def calls(monkeypatch):
    """The name, the processor time and the memory that was allowed, of each call in a child."""
    made, call = [], bounded.Child.call

    def watched(child, function, *arguments, **limits):
        before = call(child, time.process_time, **limits)
        result = call(child, function, *arguments, **limits)
        made.append((function.__name__, call(child, time.process_time, **limits) - before, limits["most_bytes"]))
        return result

    reader._children.rest()
    monkeypatch.setattr(bounded.Child, "call", watched)
    return made


def test_300_pages_take_a_small_part_of_the_limits(tmp_path, calls):
    pages = (" ".join(SENTENCES[:50]).replace("Sentence", f"Line{number}") for number in range(300))
    data = produced("chromium", tmp_path, "".join(f'<p style="break-after: page">{text}' for text in pages))
    before, read = host.resident_bytes(), read_document(data, "book.pdf")
    print(f"{len(data):,} bytes, {len(text_of(read)):,} characters: {calls}")
    assert [page.text.split().count(f"Line{number}") for number, page in enumerate(read.pages)] == [50] * 300
    assert [name for name, _, _ in calls] == ["survey", "read"], "it needed no second try with more memory"
    assert calls[1][1] < MOST_CPU_S / 3 and calls[1][2] < 160 << 20 and host.resident_bytes() - before < 32 << 20


def test_a_long_scan_is_drawn_a_few_pages_at_a_time_within_the_memory_that_is_reserved(tmp_path, calls):
    scan = scan_of(produced("chromium", tmp_path, paper("chromium", SENTENCES[:80])), 300)
    scan.save(file := io.BytesIO(), "PDF", resolution=300, save_all=True, append_images=[scan] * 19)
    pictures = drawn(file.getvalue())
    print(f"{file.tell():,} bytes, {pictures[0].resized}, {pictures[0].nbytes:,} bytes a page: {calls}")
    assert len(pictures) == 20 and [name for name, _, _ in calls] == ["survey", "read", *["draw"] * 3]


def test_a_slow_pdf_holds_up_no_other_client(tmp_path):
    slow = pdf(b" ".join([PHOTO] * 60_000))
    program = support.hasty_command("serve", pictures__reader__MOST_CPU_S=4)
    with (
        Server(tmp_path, "--demo", env={"PYTHONPATH": str(support.TOOLS)}, program=program) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        server.ready()
        refused = pool.submit(server.post, "/tokenize", asking(CHAT, file_part("slow.pdf", slow)))
        answered = 0
        while not refused.done():
            assert server.ask("/tokenize", **asking(CHAT, file_part("a.pdf", pdf(words(f"No. {answered}")))))["count"]
            answered += 1
        assert_error(refused.result(), 400, "slow.pdf takes over", param="messages[0].content[0]")
        assert answered > 10
