"""Finds the parts of an answer that must not be read as Markdown, above all its formulas.

This comes before the Markdown is parsed, since a formula's lines look like lists, headings and table cells. It takes
time in proportion to the text: each search for a closing mark ends at the next opening one, or is not repeated.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_ADDRESS = r"[!#-&*+,\-./:;=?@~]|[^\W\u3000-\U0010ffff]"
_PARTS = re.compile(
    rf"""
    (?P<fence> ^[ \t>]*+ (?:(?:[-+*]|\d{{1,9}}[.)])[ ]++)? (?P<mark>`{{3,}}+(?=[^`\n]*+$)|~{{3,}}+)
        .*+ (?s:.*?) (?:\n[ \t>]*+(?P=mark)[`~]*+[ \t]*+$|\Z) )
    | (?P<code> (?P<ticks>`++) (?:(?:[^`\n]++|(?!(?P=ticks)(?!`))`++)*+(?P=ticks))? )
    | (?P<formula> \\[(\[] | \\begin\{{[A-Za-z]+\*?\}} | \$\$?(?!\$) )
    | (?P<text> ^[ ]*+>(?=[=\d]) | ^[ >]*+(?:(?:[-+*]|\d{{1,9}}[.)])[ ]++)++>(?=[ ]?[=\d$])  # it quotes nothing
        | (?<=\])\((?=[ \n]*+(?:\)|<>)) )  # a call that is no link
    | (?P<address> (?<![A-Za-z])https?://(?=\w)
        (?:{_ADDRESS}|\((?:{_ADDRESS})*+\)|(?<=[/=\#_])[^\W\u3040-\u309f]\w*+)++ )
    | \]\((?:https?|mailto):[^\s)]*+ | <(?:https?|mailto):[^\s<>]*+> | \\. | \$++
    """,
    re.VERBOSE | re.MULTILINE,
)
_MARKS = re.compile(r"\\(?:begin|end)\{[A-Za-z]+\*?\}|\\.|\$\$?|`|~~~|\n(?:[ \t>]*+(?=\n))?")
_CLOSING = {"$": "$", "$$": "$$", "\\(": "\\)", "\\[": "\\]"}
_LINE_START = re.compile(r"(?:\A|\n)([ \t>]*)(?:(?:[-+*]|\d+[.)]) +)?\Z")
_LINE_END = re.compile(r"[ \t]*+(?:\n|\Z)")
_SIGN = re.compile(r"[\\^=<>+]|_[{\d]|\b[A-Za-z]_|\s- ")
_PROSE = re.compile(r'[a-z]{2} | [a-z]{2}|["\n\u3000-\u9fff]|\A[)\],;/]|[(\[,/:-]\Z|\A\W{2,}\Z')
_COMMAND_OR_GROUP = re.compile(r"\\[A-Za-z]{2}|[_^]\{")
_BETWEEN_UNITS = re.compile(r"\A[)\]/]|[(\[/]\Z")  # as in Cost ($) = Price ($)
_NAME_OR_NUMBER = re.compile(r"(?!(?:th|st|nd|rd|s)\b)[\w\\{]", re.ASCII)


class Part(NamedTuple):
    start: int
    end: int
    kind: Literal["text", "address", "inline", "display"]
    latex: str = ""  # of a formula, unless it has not been closed


def find(text: str) -> Iterator[Part]:
    position = 0
    while found := _PARTS.search(text, position):
        start, position = found.span()
        if found["code"]:  # or a table would split it into cells
            yield from (
                Part(start + bar.start(), start + bar.end(), "text") for bar in re.finditer(r"(?<!\\)\|", found[0])
            )
        elif found["text"]:
            yield Part(position - 1, position, "text")
        elif found["address"]:
            position = start + len(found[0].rstrip(".,:;!?*_~"))
            yield Part(start, position, "address")
        elif found["formula"] and (part := _formula(text, start, position)):
            position = part.end
            yield part


def _formula(text: str, start: int, inside: int) -> Part | None:
    opening = text[start:inside]
    is_environment, is_inline = opening not in _CLOSING, opening in ("$", "\\(")
    line = _LINE_START.search(text, max(0, start - 100), start)
    is_block = not is_inline and bool(line and (is_environment or _LINE_END.match(text, inside)))
    stop, end = _closing(text, opening, inside, is_block)
    latex = text[start : end or stop] if is_environment else text[inside:stop]
    if line and (quotes := line[1].count(">")):
        latex = re.sub(rf"\n(?:[ \t]*+>){{{quotes}}}", "\n", latex)
    kind: Literal["inline", "display"] = "inline" if is_inline else "display"
    if end is None:
        has_begun = opening[0] == "\\" or re.search(r"\\[A-Za-z]|\^|_\{" if is_inline else r"[\\^_=\n]", latex)
        if is_block or is_environment or (has_begun and stop == len(text)):
            return Part(start, stop, kind)
        return Part(start, inside, "text")
    if opening == "$" and not _is_between_dollars(text[max(0, start - 2) : start], latex, text[end : end + 3]):
        return None
    if opening in ("$$", "\\[") and not is_block and not _SIGN.search(latex):
        is_citation = opening == "\\[" and re.fullmatch(r"[\w,-]*", latex) and not (line and _LINE_END.match(text, end))
        if is_citation or _PROSE.search(latex.strip() if line else latex) or not re.search(r"\w", latex):
            return None
    return Part(start, end, kind, latex)


def _closing(text: str, opening: str, inside: int, is_block: bool) -> tuple[int, int | None]:
    """Where the LaTeX stops, and where its closing mark ends if it has one. Only a block can hold a blank line."""
    closing, depth = _CLOSING.get(opening) or opening.replace("begin", "end", 1), 0
    for mark in _MARKS.finditer(text, inside):
        if mark[0].startswith(closing):
            if depth == 0:
                return mark.start(), mark.start() + len(closing)
            depth -= 1
        elif mark[0] == opening and opening not in _CLOSING:
            depth += 1
        elif mark[0] in ("`", "~~~"):  # the line stays whole, since it may open a block of code
            line_break = text.rfind("\n", inside, mark.start())
            return mark.start() if line_break < 0 else line_break, None
        elif mark[0] == opening or (
            mark[0][0] == "\n" and not is_block and (opening == "$" or text.startswith("\n", mark.end()))
        ):
            return mark.start(), None
    return len(text), None


def _is_between_dollars(before: str, latex: str, after: str) -> bool:
    """Whether two dollar signs hold a formula, and are not those of prices or of a shell's variables."""
    is_latex = _COMMAND_OR_GROUP.search(latex)
    if not latex.strip() or (_BETWEEN_UNITS.search(latex) and not is_latex and "^" not in latex):
        return False
    if latex[0].isspace() != latex[-1].isspace() and (not is_latex or _NAME_OR_NUMBER.match(after)):
        return False
    if latex[0] in "\\^_" and not re.search(r"(?<!\^)[-(\[/,.:]\Z", latex):  # as in H$_2$O or 5 $\mu$m
        return True
    if latex[0].isspace() and (re.fullmatch(r"\d ", before) or latex[1].isdigit() and re.match(r" \d", after)):
        return False
    if re.search(r"\w\Z", before, re.ASCII) or _NAME_OR_NUMBER.match(after) or latex[0] == after[:1] == "(":
        return False
    return bool(_SIGN.search(latex)) or not (_PROSE.search(latex.strip()) or re.fullmatch(r" (?:[a-z]{2,}|\|) ", latex))
