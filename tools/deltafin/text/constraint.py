"""Holds a chat reply to `response_format` and `tool_choice`, and leaves its reasoning free.

The reply's markup is forced here, in the same ids that a prompt would use for it, so the next turn can reuse this
one's state. Values are left to llguidance. Each step is a generator that yields the allowed tokens and is sent the
one that was chosen.
"""

import copy
import functools
import hashlib
import itertools
import json
import re
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from deltafin import console
from deltafin.errors import DeadEnd, DeltafinError, InputError
from deltafin.packages import pip_command
from deltafin.text import markup
from deltafin.text.conversation import ReplyRules, Schema
from deltafin.text.schemas import terminals
from deltafin.text.schemas.compiler import Compiler, unsupported
from deltafin.text.schemas.lark import Grammar
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
Steps = Generator[np.ndarray, int, T]

FUEL = 5 * terminals.TRIAL_FUEL  # a real vocabulary takes more work than the trial's
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f\x7f]')


class Constraints:
    """One for each model, shared between threads. What a constraint needs of the vocabulary is built on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.compiler = tokenizer, Compiler()
        self.vocab_size = vocab_size  # the rows of the model's head, which may be more than the tokenizer has
        self._tries: dict[bool, LLTokenizer] = {}
        self._lock = threading.Lock()

    def for_reply(self, rules: ReplyRules, thinking: bool, begun: Sequence[int] = ()) -> "ReplyConstraint | None":
        """None if any reply will do. Raises InputError for a schema that cannot be enforced.

        `begun` is the start of the reply, if that stands in the prompt. Reasoning that is continued is not checked.
        """
        if not rules.bind:
            return None
        if not find_spec("llguidance"):
            fix = f"run: {pip_command(['llguidance'])}"
            raise DeltafinError(f"A format, a strict tool or a forced call needs llguidance; {fix}")
        return ReplyConstraint(self, rules, thinking, () if thinking else begun)

    @functools.cached_property
    def without_quote(self) -> np.ndarray:
        """The mask of the tokens that may stand inside an attribute's value."""
        return np.array([b'"' not in self.tokenizer.token_bytes(token_id) for token_id in range(self.vocab_size)])

    def matcher(self, grammar: Grammar, start: str, bare_string: bool = False) -> "LLMatcher":
        """Follows one value, up to and including the CLOSE after it. `start` is any Lark that uses the grammar's rules.

        A string argument is written bare: without quotes or escapes.
        """
        with self._lock:
            if bare_string not in self._tries:
                self._tries[bare_string] = self._trie(bare_string)
        matcher = terminals.matcher(self._tries[bare_string], f"{grammar.rules}start: {start}", FUEL)
        if bare_string:
            matcher.consume_token(self.tokenizer.close)  # the opening quote
        return matcher

    def _trie(self, bare_string: bool) -> "LLTokenizer":
        """CLOSE ends every value, so in JSON text it stands as the end-of-text token. For a bare string it is spelled
        as the quote, and each token as JSON would escape it, so that the keywords for strings hold."""
        tokenizer = self.tokenizer
        special = list(range(tokenizer.first_special, self.vocab_size))
        tokens = [tokenizer.token_bytes(token_id) for token_id in range(tokenizer.first_special)]
        tokens += [b"\xff%d" % token_id for token_id in special]  # no UTF-8 text has that byte
        if bare_string:
            tokens = [_NEEDS_ESCAPE.sub(_json_escape, token) for token in tokens]
            tokens[tokenizer.close] = b'"'
            special.remove(tokenizer.close)
        end = tokenizer.end if bare_string else tokenizer.close
        return terminals.Vocabulary(tokens, special, end, tokenizer.encode_each).trie()


class ReplyConstraint:
    def __init__(self, shared: Constraints, rules: ReplyRules, thinking: bool, begun: Sequence[int]) -> None:
        self.key = hashlib.sha256(ascii((rules, thinking)).encode()).hexdigest()
        self._shared, self._tokenizer = shared, shared.tokenizer
        self._rules, self._thinking, self._begun = rules, thinking, begun
        self._header = functools.partial(markup.header, shared.tokenizer)
        self._opening = functools.partial(markup.opening, shared.tokenizer)
        self._closing = functools.partial(markup.closing, shared.tokenizer)
        self._early_stops = () if rules.fixes_the_ending else tuple(shared.tokenizer.stop_ids)
        tools = rules.tools if rules.choice != "none" else ()
        held = [tool for tool in tools if tool.strict or rules.choice == "required"]
        schemas = [(tool.parameters, True) for tool in held] + ([(rules.answer, False)] if rules.answer else [])
        grammars = shared.compiler.compile(schemas)
        self._answer: Grammar | None = None
        if rules.answer:  # one that cannot be enforced at all is always refused, since JSON was asked for
            answer = grammars.pop()
            self._answer = _enforced(answer, rules.answer, rules.strict_answer or bool(answer.problem))
        self._tools: dict[str, Grammar | None] = dict.fromkeys(tool.name for tool in tools)  # None: any arguments
        for tool, grammar in zip(held, grammars, strict=True):
            self._tools[tool.name] = _enforced(grammar, tool.parameters, tool.strict)
        self._start()

    def fresh(self) -> "ReplyConstraint":
        other = copy.copy(self)
        other._start()
        return other

    def _start(self) -> None:
        self._steps = self._reply()
        self._allowed: np.ndarray | None = None
        self._last: int | None = None
        for token_id in self._begun:
            if not self.allowed()[token_id]:
                problem = "The message to be continued does not start as its JSON format or a forced call demands"
                raise InputError(f"{problem}; change it, or leave it out.", "messages")
            self.advance(token_id)

    def allowed(self) -> np.ndarray:
        if self._allowed is None:
            self._allowed = next(self._steps) if self._last is None else self._steps.send(self._last)
        return self._allowed

    def advance(self, token_id: int) -> None:
        self.allowed()
        self._allowed, self._last = None, token_id

    def _reply(self) -> Steps[None]:
        tokenizer = self._tokenizer
        if self._thinking:
            if (yield from self._text(tokenizer.close, tokenizer.open, *self._early_stops)) == tokenizer.close:
                yield from self._exactly([*self._header("think"), tokenizer.open])
            yield from self._exactly(self._header("response"))
        must_call = yield from self._content()
        yield from self._exactly(self._header("response"))
        ways = {"tools": self._opening("tools")} if self._tools else {}
        if not must_call:
            ways["message"] = self._closing("message")
        if (yield from self._one_of(ways)) == "tools":
            yield from self._calls()
            yield from self._exactly(self._closing("message"))
        while True:
            yield self._mask([tokenizer.end])

    def _content(self) -> Steps[bool]:
        """Up to the CLOSE after it. Returns whether a call must follow."""
        close = self._tokenizer.close
        if self._rules.choice == "required":
            yield self._mask([close])
            return True
        if self._answer is None:
            yield from self._text(close, *self._early_stops)
            return False
        matcher = self._shared.matcher(self._answer, self._answer.start)
        first = yield _allowed(matcher) | self._mask([close] if self._tools else [])  # calls may stand for the answer
        if first != close:
            matcher.consume_token(first)
            yield from self._value({None: matcher})
        return first == close

    def _calls(self) -> Steps[None]:
        for index in itertools.count(1):
            ways: dict[str | None, list[int]] = {None: self._closing("tools")} if index > 1 else {}
            if index == 1 or self._rules.parallel:
                ways |= {name: self._opening("call", tool=name, index=str(index)) for name in self._tools}
            name = yield from self._one_of(ways)
            if name is None:
                return
            grammar = self._tools[name]
            yield from self._any_arguments() if grammar is None else self._arguments(grammar)

    def _arguments(self, grammar: Grammar) -> Steps[None]:
        """In any order and each at most once, as long as they fit one of the forms that the schema allows."""
        forms, used = list(grammar.calls), list[str]()
        opener = [self._tokenizer.open, *self._tokenizer.encode_each("argument", " key", '="')]
        while True:
            named = [form.named_after(used) for form in forms]
            others = {
                (place, index): matcher
                for place, form in enumerate(forms)
                for index, (keys, _) in enumerate(form.others_after(used))
                if (matcher := self._other_keys(grammar, keys, [*form.named, *used]))
            }
            ways = {True: opener} if others or any(named) else {}
            if any(form.is_complete(used) for form in forms):
                ways[False] = self._closing("call")
            if not (yield from self._one_of(ways)):
                return
            key, fitting = yield from self._key({key for keys in named for key in keys}, others)
            types = {place: keys[key] for place, keys in enumerate(named) if key in keys}
            types |= {place: forms[place].others[index][1] for place, index in fitting}
            headers = {kind: self._header("", type=kind) for rules in types.values() for kind in rules}
            kind = yield from self._one_of(headers)
            rules = {place: rules[kind] for place, rules in types.items() if kind in rules}
            matchers = {rule: self._shared.matcher(grammar, rule, kind == "string") for rule in set(rules.values())}
            fitted = yield from self._value(matchers)
            forms, used = [forms[place] for place in rules if rules[place] in fitted], [*used, key]
            yield from self._exactly(self._header("argument"))

    def _other_keys(self, grammar: Grammar, keys: str, taken: Sequence[str]) -> "LLMatcher | None":
        """For a key that fits the terminal `keys` and is not `taken`. None if no such key is left."""
        spellings = [terminals.key_literal(text) for key in taken for text in (key, markup.escape(key))]
        new = f"{keys} & ~({' | '.join(spellings)})" if taken else keys
        matcher = self._shared.matcher(grammar, f'KEY\nKEY: "\\"" ({new}) "\\""', bare_string=True)
        matcher.compute_bitmask()
        return None if matcher.is_error() else matcher

    def _key(self, named: Iterable[str], others: Mapping[T, "LLMatcher"]) -> Steps[tuple[str, list[T]]]:
        """Up to its closing quote, which the matchers know as CLOSE. Returns it, and those of `others` that it fits."""
        close, (quote,) = self._tokenizer.close, self._tokenizer.encode_each('"')
        ways = [self._tokenizer.encode_each(markup.escape(key), '"') for key in named]
        ids: list[int] = []
        while True:
            masks = {name: _allowed(matcher) for name, matcher in others.items()}
            mask = self._mask(way[len(ids)] for way in ways)
            for allowed in masks.values():
                mask |= allowed & self._shared.without_quote
            mask[quote], mask[close] = mask[quote] or mask[close], False
            if (token_id := (yield mask)) == quote:
                return markup.unescape(self._tokenizer.decode(ids)), [name for name in masks if masks[name][close]]
            ways = [way for way in ways if way[len(ids)] == token_id]
            others = _advanced(others, masks, token_id)
            ids.append(token_id)

    def _any_arguments(self) -> Steps[None]:
        tokenizer = self._tokenizer
        ways = {True: [tokenizer.open, *tokenizer.encode_each("argument", " key")], False: self._closing("call")}
        while (yield from self._one_of(ways)):
            yield from self._text(tokenizer.sep)
            yield from self._text(tokenizer.close)
            yield from self._exactly(self._header("argument"))

    def _value(self, matchers: Mapping[T, "LLMatcher"]) -> Steps[list[T]]:
        """A value that fits any of them, and its CLOSE. Returns those that it fits."""
        while True:
            masks = {name: _allowed(matcher) for name, matcher in matchers.items()}
            if (token_id := (yield functools.reduce(np.logical_or, masks.values()))) == self._tokenizer.close:
                return [name for name in masks if masks[name][token_id]]
            matchers = _advanced(matchers, masks, token_id)

    def _text(self, *enders: int) -> Steps[int]:
        """Any ordinary tokens, then one of `enders`, which is returned."""
        mask = self._mask(enders)
        mask[: self._tokenizer.first_special] = True
        while (token_id := (yield mask)) not in enders:
            pass
        return token_id

    def _one_of(self, ways: Mapping[T, Sequence[int]]) -> Steps[T]:
        """One of several id sequences, of which none starts another. Returns its key."""
        place = 0
        while True:
            token_id = yield self._mask(ids[place] for ids in ways.values())
            ways = {key: ids for key, ids in ways.items() if ids[place] == token_id}
            place += 1
            for key, ids in ways.items():
                if len(ids) == place:
                    return key

    def _exactly(self, ids: Sequence[int]) -> Steps[None]:
        return self._one_of({None: ids})

    def _mask(self, ids: Iterable[int]) -> np.ndarray:
        mask = np.zeros(self._shared.vocab_size, bool)
        mask[list(ids)] = True
        return mask


def _enforced(grammar: Grammar, schema: Schema, strict: bool) -> Grammar | None:
    """A strict schema holds whole or is refused. Any other holds as far as it can."""
    reasons = [grammar.problem] if grammar.problem else grammar.skipped
    if reasons and strict:
        raise unsupported(schema, reasons[0], can_be_skipped=not grammar.problem)
    if grammar.problem:
        console.warn(f"{schema.field} cannot be enforced ({grammar.problem}), so any arguments are allowed")
        return None
    if reasons:
        console.warn(f"{schema.field} has keywords that cannot be enforced ({reasons[0]}); enforcing the rest")
    return grammar


def _json_escape(match: re.Match[bytes]) -> bytes:
    return json.dumps(match[0].decode())[1:-1].encode()


def _allowed(matcher: "LLMatcher") -> np.ndarray:
    mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) != 0
    if matcher.is_error():
        reason = terminals.reason(matcher.get_error())
        raise DeadEnd(f"The reply cannot be held to its schema ({reason}); simplify the schema.")
    return mask


def _advanced(matchers: Mapping[T, "LLMatcher"], masks: Mapping[T, np.ndarray], token_id: int) -> dict[T, "LLMatcher"]:
    """Advance the matchers that allowed the token, and return them."""
    left = {name: matcher for name, matcher in matchers.items() if masks[name][token_id]}
    for matcher in left.values():
        matcher.consume_token(token_id)
    return left
