"""An answer's Markdown as HTML that loses none of its words, and can neither run nor fetch anything.

Raw HTML and entities stay text, a picture becomes a link, and a link leads only to an absolute web or mail address.
Where CommonMark would drop or change what a model wrote, its rule is replaced or left out. Nothing gets a `style`
attribute, which the page's Content-Security-Policy forbids; `prose.js` applies `data-style`.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, Literal, NamedTuple

import pygments
from markdown_it import MarkdownIt, rules_block, rules_inline
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from deltafin.server.page.formulas import Formula, Typesetter

MOST_HIGHLIGHTED = 30_000  # characters in one block: a lexer's patterns hold the model's thread up while they run
MOST_NESTING = 60  # a list takes two levels
_SHORT_CELL = 12  # characters that stay on one line
_LINK = re.compile(r"https?://[^/\s]|mailto:", re.IGNORECASE)
_PLACEHOLDER = re.compile("\0([0-9]+)\0")
# A backslash before a mark that would act there. Those of lists and quotations act only at a line's start.
_ESCAPE = re.compile(r"\\[*_$|#\[\]`~]|(?<![^\n])\\[-+>]|(?:(?<=^\d)|(?<=^\d\d)|(?<=^\d{3})|(?<=^\d{4}))\\[.)]", re.M)
_PAGE_HEADINGS = 2  # the conversation's title and each turn's label stand above an answer's own headings
_typesetter = Typesetter()


class Rendered(NamedTuple):
    html: str
    is_final: bool  # False if some formulas show as their source only because time or memory was short


class _Part(NamedTuple):
    """A piece of an answer that must not be read as Markdown."""

    start: int
    end: int
    kind: Literal["text", "address", "inline", "display"]
    latex: str = ""  # of a formula, unless it has not been closed


def render(text: str) -> Rendered:
    answer = _Answer(re.sub(r"\r\n?", "\n", text).replace("\0", "\ufffd"))
    return Rendered(_parser().render(answer.markdown, {"answer": answer}), answer.is_final)


class _Answer:
    """While the Markdown is parsed, each verbatim part of the text is a number between two NULs."""

    def __init__(self, text: str) -> None:
        self._text, self._parts = text, list(_verbatim_parts(text))
        closed = [part for part in self._parts if part.latex]
        typeset, self.is_final = _typesetter.typeset(Formula(part.latex, part.kind == "display") for part in closed)
        self._math = dict(zip(closed, typeset, strict=False))
        self.links = 0  # that are open
        pieces, end = [], 0
        for number, part in enumerate(self._parts):
            pieces += [text[end : part.start], f"\0{number}\0"]
            end = part.end
        self.markdown = "".join(pieces) + text[end:]

    def source(self, content: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._source(self._parts[int(found[1])]), content)

    def html(self, content: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._html(self._parts[int(found[1])]), escape(content))

    def _source(self, part: _Part) -> str:
        return self._text[part.start : part.end]

    def _html(self, part: _Part) -> str:
        source = self._source(part)
        if part.kind == "address" and not self.links:
            return f"{_anchor(source)}{escape(source)}</a>"
        if part.kind in ("address", "text"):
            return escape(source)
        if math := self._math.get(part):
            return f'<span class="math {part.kind}">{math}</span>'
        return f'<span class="latex {part.kind}">{escape(source)}</span>'


class _SafeMarkdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return _LINK.match(url) is not None and "%00" not in url

    def normalizeLinkText(self, link: str) -> str:
        return link


class _Renderer(RendererHTML):
    """Each public method renders the tokens of that type."""

    def text(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return env["answer"].html(tokens[index].content)

    def code_inline(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return f"<code>{escape(env['answer'].source(tokens[index].content))}</code>"

    def link_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        env["answer"].links += 1
        attributes = tokens[index].attrs
        return _anchor(str(attributes["href"]), env["answer"].source(attributes.get("title", "")))

    def link_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        env["answer"].links -= 1
        return "</a>"

    def image(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        answer, picture = env["answer"], tokens[index]
        address, title = str(picture.attrs["src"]), answer.source(picture.attrs.get("title", ""))
        label = f"Picture: {answer.source(picture.content) or address}"
        if answer.links:
            return escape(f"{label} ({f'{address} {title}'.strip()})")
        return f"{_anchor(address, title)}{escape(label)}</a>"

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        source, token = env["answer"].source, tokens[idx]
        return _code_block(source(token.content), source(token.info.strip()))

    code_block = fence

    def bullet_list_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return '<ul class="plus">' if tokens[index].markup == "+" else "<ul>"

    def list_item_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        """Each keeps the number that it was given, and has room for it."""
        number = tokens[index].info
        room = f' data-style="margin-inline-start:{len(number) - 1.5}ch"' if len(number) > 2 else ""
        return f'<li value="{number}"{room}>' if number else "<li>"

    def heading_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return f"<{_lowered(tokens[index].tag)}>"

    def heading_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return f"</{_lowered(tokens[index].tag)}>\n"

    def table_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return '<div class="table" tabindex="0"><table>'

    def table_close(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        return "</table></div>\n"

    def td_open(self, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
        cell, is_long = tokens[index], len(env["answer"].source(tokens[index + 1].content)) > _SHORT_CELL
        alignment = str(cell.attrs.get("style", "")).removeprefix("text-align:")
        classes = f"{alignment} long".strip() if is_long else alignment
        return f'<{cell.tag} class="{classes}">' if classes else f"<{cell.tag}>"

    th_open = td_open


@functools.cache
def _parser() -> MarkdownIt:
    parser = _SafeMarkdown("js-default", {"breaks": True, "maxNesting": MOST_NESTING + 4}, renderer_cls=_Renderer)
    # The first would replace the placeholders' NULs. The others hide `[3]: address`, a line of `=`, and `&amp;`.
    parser.disable(["normalize", "reference", "lheading", "entity"])
    parser.block.ruler.at("table", _table, {"alt": ["paragraph"]})
    parser.block.ruler.before("table", "too_deep", _too_deep)
    parser.inline.ruler.at("escape", _escape)
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.parse("*a*")  # the first use compiles its rules, which is not safe on two threads at once
    return parser


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Deeper lists and quotations stay text. At its own limit the parser drops the rest of the answer."""
    return state.level >= MOST_NESTING and rules_block.paragraph(state, start, end, silent)


def _table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """What a row has beyond the header's columns stays in its last cell."""
    first = len(state.tokens)
    if not rules_block.table(state, start, end, silent):
        return False
    tokens, row = state.tokens[first:], 0
    for index, token in enumerate(tokens):
        if token.type == "tr_open":
            row = index
        elif token.type == "tr_close" and (lines := tokens[row].map):
            line = state.src[state.bMarks[lines[0]] : state.eMarks[lines[0]]][state.tShift[lines[0]] :]
            cells = re.split(r"(?<!\\)\|", re.sub(r"\A\||(?<!\\)\|\Z", "", line.strip()))
            if len(cells) > (columns := (index - row) // 3):  # a cell is three tokens
                tokens[index - 2].content = "|".join(cells[columns - 1 :]).strip()
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """The backslashes of paths and regular expressions stay."""
    if state.src.startswith("\\\\", state.pos, state.posMax):  # the second escapes nothing
        state.pending += "" if silent else "\\\\"
        state.pos += 2
        return True
    return bool(_ESCAPE.match(state.src, state.pos)) and rules_inline.escape(state, silent)


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Asterisks in `2*3*4`, `x^*` and `(*)` stay, and so does `__init__`.

    Punctuation beside a mark does not matter. CommonMark then wants a blank on its other side, which Japanese lacks.
    """
    start = state.pos
    if not rules_inline.emphasis.tokenize(state, silent):
        return False
    marks = state.src[start : state.pos]
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    is_single, follows_a_term = len(marks) == 1, before in ")]" or before.isascii() and before.isalnum()
    for delimiter in state.delimiters[-len(marks) :]:
        if marks[0] == "_":
            delimiter.open, delimiter.close = delimiter.open and is_single, delimiter.close and is_single
        elif is_single:
            delimiter.open = not (after.isspace() or after in ").,;/" or before.isalnum() or before in ")]^")
            delimiter.close = not (before.isspace() or before in "(^/" or after.isalnum() or after == "(")
        else:
            delimiter.open = not (after.isspace() or after in ")/" or follows_a_term or before == "^")
            delimiter.close = not (before.isspace() or before in "(^" or (follows_a_term and after.isdigit()))
    return True


def _anchor(address: str, title: str = "") -> str:
    """The parser does not ask about an empty address, which would lead to the page itself."""
    link = f' href="{escape(address)}" target="_blank" rel="noopener noreferrer"' if _LINK.match(address) else ""
    return f'<a{link} title="{escape(title)}">' if title else f"<a{link}>"


def _lowered(heading: str) -> str:
    return f"h{min(6, int(heading[1]) + _PAGE_HEADINGS)}"


@functools.lru_cache(maxsize=64)  # an answer is rendered again with each token, and its finished blocks stay the same
def _code_block(code: str, info: str) -> str:
    language = next(iter(info.split()), "")[:30]
    head = f'<div class="code-head"><span>{escape(info)}</span></div>'
    return f'<div class="code">{head}<pre tabindex="0"><code>{_highlighted(code, language)}</code></pre></div>\n'


def _highlighted(code: str, language: str) -> str:
    """Plain, if the language is unknown or its lexer would change a character: people copy this text and run it."""
    if not language or len(code) > MOST_HIGHLIGHTED:
        return escape(code)
    try:
        tokens = list(get_lexer_by_name(language, stripnl=False, ensurenl=False).get_tokens(code))
    except Exception:  # there is no such lexer, or it has a fault; the answer must show in any case
        return escape(code)
    if "".join(text for _, text in tokens) != code:
        return escape(code)
    html = pygments.format(tokens, HtmlFormatter(nowrap=True, classprefix="t-"))
    return html if code.endswith("\n") else html.removesuffix("\n")


# Finding the verbatim parts comes before the Markdown is parsed, since a formula's lines look like lists, headings and
# table cells. It takes time in proportion to the text: each search for a closing mark ends at the next opening one, or
# is not repeated.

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


def _verbatim_parts(text: str) -> Iterator[_Part]:
    position = 0
    while found := _PARTS.search(text, position):
        start, position = found.span()
        if found["code"]:  # or a table would split it into cells
            for bar in re.finditer(r"(?<!\\)\|", found[0]):
                yield _Part(start + bar.start(), start + bar.end(), "text")
        elif found["text"]:
            yield _Part(position - 1, position, "text")
        elif found["address"]:
            position = start + len(found[0].rstrip(".,:;!?*_~"))
            yield _Part(start, position, "address")
        elif found["formula"] and (part := _formula(text, start, position)):
            position = part.end
            yield part


def _formula(text: str, start: int, inside: int) -> _Part | None:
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
            return _Part(start, stop, kind)
        return _Part(start, inside, "text")
    if opening == "$" and not _is_between_dollars(text[max(0, start - 2) : start], latex, text[end : end + 3]):
        return None
    if opening in ("$$", "\\[") and not is_block and not _SIGN.search(latex):
        is_citation = opening == "\\[" and re.fullmatch(r"[\w,-]*", latex) and not (line and _LINE_END.match(text, end))
        if is_citation or _PROSE.search(latex.strip() if line else latex) or not re.search(r"\w", latex):
            return None
    return _Part(start, end, kind, latex)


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
