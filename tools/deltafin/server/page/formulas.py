"""LaTeX as MathML Core that says all that was written, and can neither run nor fetch anything.

math-core converts it, and refuses what it does not know. Its output is not trusted: it is parsed, held against an
allow-list and against the source, and written again. Styles become `data-style`, which `prose.js` applies, since the
page's Content-Security-Policy forbids the attribute.

It runs in a child process, because it recurses without a limit and takes exponential time over unclosed brackets.
"""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from html import escape
from typing import NamedTuple
from xml.etree import ElementTree

from math_core import LatexToMathML

from deltafin import bounded, memory

MOST_CHARACTERS = 8000  # of one formula
MOST_OF_AN_ANSWER, MOST_SECONDS = 100_000, 5.0  # characters and time for all its formulas
_CALL_CHARACTERS = 40  # what each formula counts as, besides its own
_MOST_DEPTH = 120  # of elements
_CHILD_BYTES = 48 << 20
_MOST_CACHED_CHARACTERS = 2_000_000
# A definition could change what any command means, and a bare % would hide the rest of its line.
_REFUSED = re.compile(r"\\(?:[egx]?def|(?:future)?let|global|[a-z]*command|newenv[a-z]*|Declare[A-Za-z]*)|%")
_TOKEN = re.compile(r"\\[A-Za-z]+|\\.|.", re.S)

_ELEMENTS = re.compile(
    "m(?:ath|row|i|n|o|text|space|frac|sqrt|root|sub|sup|subsup|under|over|underover|multiscripts|prescripts|table|tr"
    "|td|padded|phantom|enclose|style)|b|i|em|s|u|code|span"
)
_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|form|fence|separator|stretchy|symmetric|largeop|movablelimits|accent"
    "|accentunder|[lr]space|m(?:in|ax)size|width|height|depth|linethickness|notation|class"
)
_VALUE = re.compile(r"[\w .%-]*", re.ASCII)
# No brackets, so no url(). The negative margin is that of \!, and a larger one could hide what stands before it.
_STYLE = re.compile(
    r"(?:text-align|justify-items|width|font-size|font-variant-caps|math-shift|(?:padding|border)(?:-[a-z]+)?)"
    r":[\w .%-]+|margin-left: ?-0\.[0-2]\d*em|color:#[0-9a-fA-F]{6}",
    re.ASCII,
)

_GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
# The library would number the rows of some, and every formula's from 1. It does not know the others.
_ENVIRONMENTS = {
    "aligned": r"(?:fl)?align\*?|split|(?:alignat\*?|alignedat)(?:\}\{\d+)?",
    "gathered": r"gather\*?|multline\*?|equation\*?|displaymath",
    "matrix": "smallmatrix",
}
_COMMANDS = {
    "text": "mbox|textnormal",
    "dots": "dots[bcimo]",
    "boldsymbol": "pmb",
    "mathbb": "mathbbm",
    "square": "qed",
}
_REWRITES = [
    *((rf"\\(begin|end)\{{(?:{names})\}}", rf"\\\1{{{name}}}") for name, names in _ENVIRONMENTS.items()),
    (rf"\\substack\s*{_GROUP}", r"{\\begin{subarray}{c}\1\\end{subarray}}"),
    (r"\\tag\*\s*\{([^{}]*)\}", r"\\qquad\\text{\1}"),
    (r"\\tag\s*\{([^{}]*)\}", r"\\qquad\\text{(\1)}"),
    (r"\\\\\[-?[\d.]+ ?(?:pt|e[mx]|[mc]m)\]", r"\\\\"),  # the extra space under a row would be printed
    (r"\\\\\s*(?=\\end\{|\Z)", " "),
    *((rf"\\(?:{names})(?![A-Za-z])", rf"\\{name} ") for name, names in _COMMANDS.items()),
    (r"\\(?:[lL]arge|LARGE|[hH]uge|small)(?![A-Za-z])", " "),
    (r"\\begin\{eqnarray\*?\}", r"\\begin{darray}{rcl}"),
    (r"\\end\{eqnarray\*?\}", r"\\end{darray}"),
]
# XML lacks these entities, and Chromium puts the combining arrow of \vec beside its letter.
_REPLACEMENTS = {"&ApplyFunction;": "\u2061", "&InvisibleTimes;": "\u2062", ">\u20d7</mo>": ' class="vector">→</mo>'}
# Commands, and those arguments that are not meant to be shown.
_MARKUP = re.compile(
    r"\\begin\{(?:sub|d)?array\}\s*\{[^{}]*\}|\\(?:begin|end|(?:text)?color|[hm]space\*?)\s*\{[^{}]*\}|\\[A-Za-z]+|\\."
)
_TWO_WORDS = re.compile(r"(?<![A-Za-z])(?=([A-Za-z]{4,} [A-Za-z]{2,}|[A-Za-z]{2,} [A-Za-z]{4,}))")


class Formula(NamedTuple):
    latex: str
    display: bool


class Typesetter:
    """For any thread. It remembers its results, since an answer is rendered again with each token."""

    def __init__(self) -> None:
        self._children, self._cached_characters = bounded.Children(1), 0
        self._cache: dict[Formula, str] = {}

    def typeset(self, formulas: Iterable[Formula]) -> tuple[list[str], bool]:
        """What `convert` gives for an answer's first formulas, and False if a later try may get further."""
        done, child, left = list[str](), None, MOST_OF_AN_ANSWER
        with contextlib.suppress(bounded.Ended, memory.NoMemory), contextlib.ExitStack() as stack:
            for formula in formulas:
                if (left := left - len(formula.latex) - _CALL_CHARACTERS) < 0:
                    break
                if (math := self._cache.get(formula)) is None:
                    if child is None:
                        child = stack.enter_context(self._children.one(MOST_SECONDS))
                        stack.enter_context(memory.reserve(_CHILD_BYTES, "Typesetting", wait_s=0, child=True))
                    math = self._convert(child, formula)
                done.append(math)
            return done, True
        return done, False

    def _convert(self, child: bounded.Child, formula: Formula) -> str:
        try:
            math = child.call(convert, *formula, most_bytes=_CHILD_BYTES, most_cpu_s=0.5)
        except bounded.Ended as ended:
            if ended.cause in ("clock", "stopped"):  # which need not be this formula's fault
                raise
            math = ""
        if self._cached_characters > _MOST_CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0
        self._cache[formula] = math
        self._cached_characters += len(formula.latex) + len(math) + _CALL_CHARACTERS
        return math


def convert(latex: str, display: bool) -> str:
    """Empty if it cannot be typeset, or not without a change. Nothing here limits its time or memory."""
    if len(latex) > MOST_CHARACTERS or any(map(_REFUSED.fullmatch, _TOKEN.findall(latex))):
        return ""
    latex, rows = _rewritten(latex), "aligned" if "&" in latex else "gathered"
    math = _checked(latex, display)
    if not math and ("\\\\" in latex or "&" in latex):  # rows with no environment around them
        return _checked(rf"\begin{{{rows}}}{latex}\end{{{rows}}}", display)
    return math


def _checked(latex: str, display: bool) -> str:
    try:
        library = LatexToMathML(allow_unreliable_rendering=True)  # that is, a wide tilde that some fonts do not stretch
        markup = library.convert_with_local_state(latex, displaystyle=display)
        for written, wanted in _REPLACEMENTS.items():
            markup = markup.replace(written, wanted)
        math = ElementTree.fromstring(markup)
        return _written(math, 0) if _says_the_same(latex, math) else ""
    except BaseException:  # a panic of the library is no Exception
        return ""


def _rewritten(latex: str) -> str:
    """What models often write, in the terms that the library has for it."""
    for pattern, replacement in _REWRITES:
        latex = re.sub(pattern, replacement, latex)
    return re.sub(rf"\\text{_GROUP}", lambda text: re.sub(r"(?<!\\)\$([^$]+)\$", r"}{\1}\\text{", text[0]), latex)


def _says_the_same(latex: str, math: ElementTree.Element) -> bool:
    """Whether every letter, digit, row and cell is there to be seen, and no sentence has lost its blanks."""
    written, shown = _plain(_MARKUP.sub("|", latex)), _plain("".join(math.itertext()))
    hidden = "".join(_plain("".join(phantom.itertext())) for phantom in math.iter("mphantom"))
    tokens, count = Counter(_TOKEN.findall(latex)), Counter(element.tag for element in math.iter())
    return (
        Counter(filter(str.isalnum, written + hidden)) <= Counter(shown)
        and count["mtr"] - count["mtable"] == tokens["\\\\"]
        and count["mtd"] - count["mtr"] >= tokens["&"]
        and all(words in shown for words in _TWO_WORDS.findall(written))
    )


def _plain(text: str) -> str:
    """A bold or a blackboard letter becomes the one that was typed."""
    return unicodedata.normalize("NFKD", text)


def _written(element: ElementTree.Element, depth: int) -> str:
    """Raises ValueError for anything that is not on the allow-list."""
    attributes = dict(element.attrib)
    styles = [style.strip() for style in attributes.pop("style", "").split(";") if style.strip()]
    if not (
        depth <= _MOST_DEPTH
        and _ELEMENTS.fullmatch(element.tag)
        and all(_ATTRIBUTES.fullmatch(name) and _VALUE.fullmatch(value) for name, value in attributes.items())
        and all(map(_STYLE.fullmatch, styles))
    ):
        raise ValueError(element.tag)
    if styles:  # a colour is mixed with the text's, so that white and black show on either background
        attributes["data-style"] = re.sub(r"#\w+", r"color-mix(in oklab, \g<0> 50%, var(--text))", ";".join(styles))
    opening = "".join([element.tag, *(f' {name}="{value}"' for name, value in attributes.items())])
    children = "".join(_written(child, depth + 1) + escape(child.tail or "") for child in element)
    if element.tag == "mtd" and element.find(".//mtext") is not None:
        children += "<mi></mi>"  # or the whole of `&= \text{so}` counts as one operator, and loses its spacing
    return f"<{opening}>{escape(element.text or '')}{children}</{element.tag}>"
