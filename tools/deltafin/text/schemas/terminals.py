"""Grammars for strings, numbers and keys. Each is tried on a small vocabulary before any reply depends on it."""

import functools
import json
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deltafin.text.schemas.keywords import FORMAT_PATTERNS, FORMATS, NUMBER_KEYWORDS

if TYPE_CHECKING:  # an extra, so it is imported only once a reply is constrained
    from llguidance import LLMatcher, LLTokenizer

MOST_LISTED = 20_000  # multiples in a range
LARGEST_BOUND = 10**18  # llguidance fails on those that only say "a 64-bit integer" or "a double"
TRIAL_FUEL = 1_000_000  # llguidance's measure of the work for one mask

# One spelling for each character, so that excluding a key's text excludes the key.
KEY_CHARACTER = r'/[^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]|7f)/'
# zod's pattern for an e-mail address starts with these look-aheads: no dot first, and no two in a row.
_ZOD_DOTS, _SINGLE_DOTS = r"^(?!\.)(?!.*\.\.)", r"^([^.]+\.)*[^.]*$"

Keyword = tuple[str, Any]


class Unenforceable(Exception):
    """The argument is the reason, as a clause."""


@dataclass
class Vocabulary:
    """With the names that llguidance's wrapper reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id = None

    def __call__(self, text: str) -> list[int]:
        return self.encode(text)

    def trie(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(self), slices=[])


def matcher(tokens: "LLTokenizer", grammar: str, fuel: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        max_items_in_row=20_000, step_max_items=1_000_000, step_lexer_fuel=fuel, verbose_errors=False
    )
    # Forcing is off so that the model, not llguidance, splits fixed text into tokens.
    return LLMatcher(tokens, '%llguidance {"no_forcing": true}\n' + grammar, log_level=0, limits=limits)


def reason(error: str) -> str:
    lines = error.splitlines()
    line = next((line for line in lines if line.startswith("error: ")), lines[0])
    return re.sub(r"^(error|at .*?): (failed to compile JSON schema: )?", "", line)[:200]


def literal(text: str) -> str:
    """Lark's strings are JSON's."""
    return json.dumps(text, ensure_ascii=False)


def spelling(value: Any) -> str:
    """As JSON. llguidance takes DEL only as an escape, and UTF-8 has no lone surrogates."""
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return text.encode(errors="backslashreplace").decode()


def key_literal(key: str) -> str:
    """A key's text between its quotes."""
    return literal(spelling(key)[1:-1])


def repeat(least: int, most: float) -> str:
    return f"{{{least},{'' if most == math.inf else most}}}"


def listed(values: Iterable[Any]) -> str:
    """A terminal for any of some strings, numbers, booleans or null."""
    texts = []
    for value in values:
        texts.append(spelling(value))
        if isinstance(value, float) and value.is_integer():
            texts.append(str(int(value)))
    return " | ".join(map(literal, dict.fromkeys(texts)))


def multiples(keywords: list[Keyword], integer: bool) -> str | None:
    """A terminal for the multiples of a whole number within a range, if they are few. "" if there are none.

    llguidance must search for one to know that a prefix can go on, and gives up where they are rare.
    """
    given = {name: [value for key, value in keywords if key == name] for name in NUMBER_KEYWORDS}
    lows = [*map(math.ceil, given["minimum"]), *(math.floor(bound) + 1 for bound in given["exclusiveMinimum"])]
    highs = [*map(math.floor, given["maximum"]), *(math.ceil(bound) - 1 for bound in given["exclusiveMaximum"])]
    if not (lows and highs and given["multipleOf"]) or any(step % 1 for step in given["multipleOf"]):
        return None
    step, low, high = math.lcm(*map(int, given["multipleOf"])), max(lows), min(highs)
    if (high - low) // step > MOST_LISTED:
        return None
    numbers = listed(range(low + -low % step, high + 1, step))
    return numbers if integer or not numbers else rf"({numbers}) /\.0+/?"


def scalar(kind: str, keywords: list[Keyword]) -> str:
    """A rule for a "string", "number" or "integer" to which all the keywords apply."""
    parts = [{"type": kind}, *({name: value} for keyword in keywords for name, value in _enforced(*keyword))]
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps({"allOf": parts, "x-guidance": options})


def _enforced(name: str, value: Any) -> Iterator[Keyword]:
    if name == "pattern" and value.startswith(_ZOD_DOTS):
        yield from ((name, _SINGLE_DOTS), (name, "^" + value.removeprefix(_ZOD_DOTS)))
    elif name == "format":
        if value in FORMAT_PATTERNS:
            yield "pattern", f"^{FORMAT_PATTERNS[value]}$"
        elif value in FORMATS:
            yield name, value
        if value == "hostname":
            yield "maxLength", 253
    elif name in ("minLength", "maxLength"):
        yield name, min(int(value), 2**31 - 1)
    elif name in ("maximum", "exclusiveMaximum") and value > LARGEST_BOUND:
        return
    elif name not in ("minimum", "exclusiveMinimum") or value >= -LARGEST_BOUND:
        yield name, value


def searching(pattern: str) -> str:
    """A terminal for the texts in which a pattern is found."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            branches.append("")
        else:
            branches[-1] += re.sub(r"\\.|[/\n\r]", _escaped, piece)
    anchored = []
    for branch in branches:
        start, body, end = re.findall(r"(?s)\A(\^?)((?:\\.|.)*?)(\$?)\Z", branch)[0]
        anchored.append(f"{'' if start else '(?s:.*)'}(?:{body}){'' if end else '(?s:.*)'}")
    return f"/{'|'.join(anchored)}/"


def _escaped(match: re.Match[str]) -> str:
    return match[0] if len(match[0]) == 2 else f"\\x{ord(match[0]):02x}"


def has_text(terminal: str) -> bool:
    return is_possible(f'start: TEXT\nTEXT: "<" ({terminal}) ">"')


@functools.cache
def is_possible(grammar: str, walks: int = 0) -> bool:
    """Whether any text fits. Raises Unenforceable if llguidance fails on it, at once or along some random replies."""
    start = matcher(_trial_trie(), grammar, TRIAL_FUEL)
    start.compute_bitmask()
    if error := start.get_error():
        if "Unsatisfiable" in error or error.startswith("NoExtension"):
            return False
        raise Unenforceable(reason(error))
    chance = random.Random(0)
    for _ in range(walks):
        walker = start.deep_copy()
        for _ in range(12):
            allowed = [token for token, bias in enumerate(walker.compute_logit_bias()[:-1]) if bias]
            if walker.is_error():
                raise Unenforceable(reason(walker.get_error()))
            if not allowed:
                break
            walker.consume_token(chance.choice(allowed))
    return True


@functools.cache
def _trial_trie() -> "LLTokenizer":
    """Every byte, and the runs of up to three digits that K3 has, since those decide what a number's mask costs."""
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [b"%0*d" % (width, number) for width in (2, 3) for number in range(10**width)]
    return Vocabulary([*tokens, b"\xffend"], [len(tokens)], len(tokens), lambda text: list(text.encode())).trie()
