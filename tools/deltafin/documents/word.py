"""A .docx as text. It runs in a child process, which bounds its time and memory.

python-docx opens the package and parses it. Its own paragraphs leave out text boxes, notes, formulas and tracked
changes, so the elements are walked here, and one that is not known gives the text inside it.
"""

import contextlib
import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from docx.opc.package import OpcPackage
from docx.oxml.parser import parse_xml

from deltafin import console
from deltafin.documents.document import MOST_UNPACKED_BYTES, MOST_XML_BYTES, Document, Page, check_text
from deltafin.pictures.picture import Refused

Element = Any  # lxml's

_BASE_BYTES = 32 << 20
_XML_COPIES = 12  # once it is parsed
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-", "sym": "[symbol]"}
_AROUND = {
    **dict.fromkeys(("ins", "moveTo"), "[inserted: {}]"),
    **dict.fromkeys(("del", "moveFrom"), "[deleted: {}]"),
    **dict.fromkeys(("den", "rt"), "({})"),  # a denominator, and ruby
    "txbxContent": "[text box: {}]",
    "num": "({})/",
    "sup": "^({})",
    "sub": "_({})",
    "lim": "_({})",
    "bar": "bar({})",
    "deg": "[{}]",
    "rad": "√({})",
    "mr": "[{}]",
}
_SHIFTS = {"superscript": _AROUND["sup"], "subscript": _AROUND["sub"]}
_UNSEEN = {"blip": "picture", "imagedata": "picture", "chart": "chart", "relIds": "diagram", "altChunk": "file"}
_NOTES = ("footnote", "endnote", "comment")
_ROMAN = "m:1000 cm:900 d:500 cd:400 c:100 xc:90 l:50 xl:40 x:10 ix:9 v:5 iv:4 i:1"


def survey(data: bytes) -> int:
    """The memory that `read` is expected to take, beside the file. A header that lies meets the child's limit."""
    with _refusing(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        xml = sum(member.file_size for member in archive.infolist() if member.filename.endswith((".xml", ".rels")))
    for nbytes, most, what in ((unpacked, MOST_UNPACKED_BYTES, ""), (xml, MOST_XML_BYTES, " of XML")):
        if nbytes > most:
            sizes = f"{console.size(nbytes)}{what}, over the limit of {console.size(most)}"
            raise Refused(f"is a Word document that unpacks to {sizes}; save the part that matters.")
    return _BASE_BYTES + unpacked + _XML_COPIES * xml


def read(data: bytes) -> Document:
    with _refusing():
        (main,) = _related(OpcPackage.open(io.BytesIO(data)), "officeDocument")
        walker = _Walker(main)
        headers, footers = (
            dict.fromkeys(f"[{kind}: {text}]" for part in _related(main, kind) if (text := walker.whole(part)))
            for kind in ("header", "footer")
        )
        text = re.sub(r"\n{3,}", "\n\n", "\n".join([*headers, walker.whole(main), *footers])).strip()
    if not walker.has_text:
        raise Refused("is a Word document with no text; save it as a PDF, whose pages can go in as pictures.")
    check_text(len(text.encode()))
    unseen = " and ".join(f"{kind}s" for kind in sorted(walker.unseen))
    return Document("Word", (Page(text),), (f"has {unseen} in it, which the model does not see.",) if unseen else ())


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception:  # zipfile, zlib, lxml and python-docx raise nearly every kind
        raise Refused("is a damaged Word document; open it, and save it again.") from None


class _Walker:
    """Elements are known by their local names, which the transitional and the strict format share."""

    def __init__(self, main: Any) -> None:
        self.has_text, self.unseen = False, set[str]()
        self._notes = {
            (f"{kind}Reference", _attribute(note, "id")): (note, part)
            for kind in _NOTES
            for part in _related(main, f"{kind}s")
            for note in _root(part).iterfind("{*}" + kind)
        }
        self._styles = _by_id(main, "styles", "style", "styleId")
        self._lists = _by_id(main, "numbering", "num", "numId")
        self._designs = _by_id(main, "numbering", "abstractNum", "abstractNumId")
        self._counts: defaultdict[str, dict[int, int]] = defaultdict(dict)  # for each design, by level
        self._begun: set[tuple[str, int]] = set()  # the levels of lists

    def whole(self, part: Any) -> str:
        return self._inside(_root(part), part).strip()

    def _inside(self, element: Element, part: Any) -> str:
        return "".join(self._text(child, part) for child in element.iterchildren("{*}*"))

    def _text(self, element: Element, part: Any) -> str:
        name = element.tag.rpartition("}")[2]
        if name in ("t", "delText"):
            self.has_text = self.has_text or bool((element.text or "").strip())
            return element.text or ""
        if name in ("pPr", "rPr"):  # which have tab stops, and marks that a paragraph's end was tracked
            return ""
        if name in _CHARACTERS:
            return _CHARACTERS[name]
        if name in _UNSEEN:
            self.unseen.add(_UNSEEN[name])
            return f"[a {_UNSEEN[name]} that is not shown]"
        if name == "AlternateContent":  # the same thing for newer and for older programs
            return next(filter(None, (self._inside(form, part) for form in element.iterchildren("{*}*"))), "")
        if name == "p":
            return f"{self._label(element)}{self._inside(element, part)}\n"
        if name.endswith("Reference") and (found := self._notes.pop((name, _attribute(element, "id")), None)):
            author = _attribute(found[0], "author")
            return f"[{name.removesuffix('Reference')}{author and f' by {author}'}: {self._inside(*found).strip()}]"
        return self._with_markup(name, element, self._inside(element, part), part)

    def _with_markup(self, name: str, element: Element, text: str, part: Any) -> str:
        """The `text` inside an element, with the marks that stand for the element itself."""
        match name:
            case "r" if text.strip() and (look := element.find("{*}rPr")) is not None:
                is_struck = _value(look, "strike", "0") not in ("0", "false", "off")
                plain = "[struck out: {}]" if is_struck else "{}"
                return (plain if text.startswith("[") else _SHIFTS.get(_value(look, "vertAlign"), plain)).format(text)
            case "tc":
                spanned = min(64, int(_value(element, "tcPr/gridSpan") or 1))
                return f" {' '.join(text.split())} |" + " |" * (spanned - 1)
            case "tr":
                return f"|{text}\n"
            case "tbl":
                return f"\n{text}\n"
            case "hyperlink" if (link := part.rels.get(_attribute(element, "id"))) and link.target_ref != text:
                return f"{text} <{link.target_ref}>"
            case "docPr" if about := element.get("descr"):
                return f"[description: {about}]"
            case "acc":
                return text + _value(element, "accPr/chr", "\u0302")
            case "num" if _value(element.getparent(), "fPr/type") == "noBar":
                return f"{text} atop "
            case "nary":
                return _value(element, "naryPr/chr", "∫") + text
            case "d":
                return f"{_value(element, 'dPr/begChr', '(')}{text}{_value(element, 'dPr/endChr', ')')}"
            case "e" if (before := element.getprevious()) is not None and before.tag == element.tag:
                return f", {text}"  # in a matrix's row, or between brackets
        if name in _AROUND and text.strip():
            return _AROUND[name].format(text.strip("\n")) + ("\n" if text.endswith("\n") else "")
        return text

    def _label(self, paragraph: Element) -> str:
        """A heading's marks, and the number or bullet that Word puts ahead of a paragraph."""
        holders = [paragraph]
        style = self._styles.get(_value(paragraph, "pPr/pStyle"))
        while style is not None and len(holders) < 10:
            holders.append(style)
            style = self._styles.get(_value(style, "basedOn"))
        heading = re.fullmatch(r"(?i)heading ([1-9])", _value(holders[1], "name")) if holders[1:] else None
        number, level = (
            next(filter(None, (_value(holder, f"pPr/numPr/{key}") for holder in holders)), "0")
            for key in ("numId", "ilvl")
        )
        return (f"{'#' * int(heading[1])} " if heading else "") + self._number(number, min(8, int(level)))

    def _number(self, list_id: str, level: int) -> str:
        if (own := self._lists.get(list_id)) is None:
            return ""
        design = self._designs.get(design_id := _value(own, "abstractNumId"))
        found = [each for holder in (design, own) if holder is not None for each in holder.iterfind(".//{*}lvl")]
        levels = {int(_attribute(each, "ilvl") or 0): each for each in found}
        if level not in levels or _value(levels[level], "numFmt") == "bullet":
            return f"{'  ' * level}- "
        counts = {n: count for n, count in self._counts[design_id].items() if n <= level}
        counts[level] = counts[level] + 1 if level in counts else int(_value(levels[level], "start") or 0)
        for override in own.iterfind("{*}lvlOverride") if (list_id, level) not in self._begun else ():
            if _attribute(override, "ilvl") == str(level):
                counts[level] = int(_value(override, "startOverride") or counts[level])
        self._counts[design_id] = counts
        self._begun.add((list_id, level))

        def numeral(place: re.Match[str]) -> str:
            source = levels.get(n := int(place[1]) - 1, own)
            return _numeral(counts.setdefault(n, int(_value(source, "start") or 1)), _value(source, "numFmt"))

        label = re.sub(r"%([1-9])", numeral, _value(levels[level], "lvlText"))
        return label and f"{label} "


def _numeral(count: int, form: str) -> str:
    text = ""
    if form.endswith("Letter") and 0 < count < 4000:
        text = chr(ord("a") + (count - 1) % 26) * ((count + 25) // 26)
    elif form.endswith("Roman") and 0 < count < 4000:
        for letters, value in (pair.split(":") for pair in _ROMAN.split()):
            times, count = divmod(count, int(value))
            text += letters * times
    return (text.upper() if form.startswith("upper") else text) or str(count)


def _related(source: Any, kind: str) -> list[Any]:
    links = (link for link in source.rels.values() if link.reltype.endswith(f"/{kind}") and not link.is_external)
    return [link.target_part for link in links]


def _root(part: Any) -> Element:
    return part.element if hasattr(part, "element") else parse_xml(part.blob)


def _by_id(main: Any, kind: str, name: str, key: str) -> dict[str, Element]:
    return {_attribute(each, key): each for part in _related(main, kind) for each in _root(part).iterfind("{*}" + name)}


def _attribute(element: Element, name: str) -> str:
    return next((value for key, value in element.items() if key.endswith("}" + name)), "")


def _value(element: Element, path: str, default: str = "") -> str:
    """The `val` of the element at `path`, or `default` if there is no such element."""
    found = element.find("/".join("{*}" + name for name in path.split("/")))
    return default if found is None else _attribute(found, "val")
