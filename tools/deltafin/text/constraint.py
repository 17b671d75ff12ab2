"""Holds a chat reply to `response_format` and `tool_choice`, and leaves its reasoning free.

The reply's markup is walked here, with the very ids that a prompt would spell it in, so the next turn can reuse this
one's state. Values are left to llguidance. Each step is a generator that yields the allowed tokens and is sent the
one that was chosen.
"""

import copy
import hashlib
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from deltafin.text import markup
from deltafin.text.grammar import Compiler, Grammar, Matcher, Members, Vocabulary
from deltafin.text.rules import ReplyRules

T = TypeVar("T")
Steps = Generator[np.ndarray, int, T]


class ReplyConstraint:
    def __init__(self, vocabulary: Vocabulary, rules: ReplyRules, thinking: bool) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self._rules = rules
        self._early_stops = () if rules.fixes_the_ending else tuple(self._tokenizer.stop_ids)
        compiler = Compiler(vocabulary)
        self._answer = compiler.value(rules.answer) if rules.answer else None
        self._tools: dict[str, Grammar | None] = {}  # None: any arguments
        for tool in rules.tools if rules.choice != "none" else ():
            enforced = tool.strict or rules.choice == "required"
            self._tools[tool.name] = compiler.parameters(tool.parameters, tool.strict) if enforced else None
        self.key = hashlib.sha256(ascii((rules, thinking)).encode()).hexdigest()
        self._thinking = thinking
        self._start()

    def fresh(self) -> "ReplyConstraint":
        other = copy.copy(self)
        other._start()
        return other

    def _start(self) -> None:
        self._steps = self._reply(self._thinking)
        self._allowed: np.ndarray | None = None
        self._last: int | None = None

    def allowed(self) -> np.ndarray:
        if self._allowed is None:
            self._allowed = next(self._steps) if self._last is None else self._steps.send(self._last)
        return self._allowed

    def advance(self, token_id: int) -> None:
        self.allowed()
        self._allowed, self._last = None, token_id

    def _reply(self, thinking: bool) -> Steps[None]:
        tokenizer = self._tokenizer
        if thinking:
            if (yield from self._text(tokenizer.close, tokenizer.open, *self._early_stops)) == tokenizer.close:
                yield from self._exactly([*self._header("think"), tokenizer.open])
            yield from self._exactly(self._header("response"))
        must_call = yield from self._content()
        yield from self._exactly(self._header("response"))
        ways = {"tools": self._opener("tools")} if self._tools else {}
        if not must_call:
            ways["message"] = self._closer("message")
        if (yield from self._one_of(ways)) == "tools":
            yield from self._calls()
            yield from self._exactly(self._closer("message"))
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
        matcher = Matcher(self._vocabulary, self._answer.text)
        first = yield matcher.allowed() | self._mask([close] if self._tools else [])  # calls may stand for the answer
        if first != close:
            matcher.advance(first)
            yield from self._value(matcher)
        return first == close

    def _calls(self) -> Steps[None]:
        for index in itertools.count(1):
            ways: dict[str | None, list[int]] = {None: self._closer("tools")} if index > 1 else {}
            if index == 1 or self._rules.parallel:
                ways |= {name: self._opener("call", tool=name, index=str(index)) for name in self._tools}
            name = yield from self._one_of(ways)
            if name is None:
                return
            grammar = self._tools[name]
            if grammar is None:
                yield from self._any_arguments()
            elif members := Compiler(self._vocabulary).members(grammar):  # only now: an agent has many tools
                yield from self._arguments(members)
            else:
                yield from self._exactly(self._opener("json", type="object"))
                yield from self._value(Matcher(self._vocabulary, grammar.text))
                yield from self._exactly(self._header("json") + self._closer("call"))

    def _arguments(self, members: Members) -> Steps[None]:
        """In any order, each at most once, and the required ones before the call may close."""
        left = dict(members.grammars)
        while True:
            ways: dict[tuple[str, str] | None, list[int]] = {
                (key, kind): self._opener("argument", key=key, type=kind) for key in left for kind in left[key]
            }
            if members.required.isdisjoint(left):
                ways[None] = self._closer("call")
            chosen = yield from self._one_of(ways)
            if chosen is None:
                return
            key, kind = chosen
            yield from self._value(Matcher(self._vocabulary, left.pop(key)[kind], bare_string=kind == "string"))
            yield from self._exactly(self._header("argument"))

    def _any_arguments(self) -> Steps[None]:
        tokenizer = self._tokenizer
        ways = {True: [tokenizer.open, *self._encode("argument", " key")], False: self._closer("call")}
        while (yield from self._one_of(ways)):
            yield from self._text(tokenizer.sep)
            yield from self._text(tokenizer.close)
            yield from self._exactly(self._header("argument"))

    def _value(self, matcher: Matcher) -> Steps[None]:
        while (token_id := (yield matcher.allowed())) != self._tokenizer.close:
            matcher.advance(token_id)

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
        mask = np.zeros(self._vocabulary.size, bool)
        mask[list(ids)] = True
        return mask

    def _opener(self, tag: str, **attributes: str) -> list[int]:
        return [self._tokenizer.open, *self._header(tag, **attributes)]

    def _closer(self, tag: str) -> list[int]:
        return [self._tokenizer.close, *self._header(tag)]

    def _header(self, tag: str, **attributes: str) -> list[int]:
        """What follows OPEN or CLOSE."""
        segments = [part for key, value in attributes.items() for part in (f" {key}", '="', markup.escape(value), '"')]
        return [*self._encode(tag, *segments), self._tokenizer.sep]

    def _encode(self, *segments: str) -> list[int]:
        return [token_id for segment in segments for token_id in self._tokenizer.encode(segment, special=False)]
