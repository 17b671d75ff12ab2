"""Shapes as rules in llguidance's Lark dialect.

An object's members may come in any order. Its rule has a parameter of 64 bits: one for each key that has come, and a
count of the members that have no bit.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from deltafin.text.schemas import terminals
from deltafin.text.schemas.shapes import Array, Object, Scalar, Shape, ShapeGraph, Value
from deltafin.text.schemas.terminals import Unenforceable

MOST_GRAMMAR_BYTES = 2_000_000
LONGEST_REPLY = 2**20  # K3's context, and a value takes a token at least
# Undeclared keys that may come while a required one is missing, so that a lost model is led to the end of an object.
MOST_DETOURS = 8
KEY_BITS = 48
_COUNT = f"[{KEY_BITS}:64]"
_MOST_COUNTED = 2 ** (64 - KEY_BITS) - 1
# At most one space between items: a token costs seconds, and a model can be caught in endless whitespace.
_PUNCTUATION = r"""COMMA: /, ?/
COLON: /: ?/
BEGIN_OBJECT: /\{ ?/
END_OBJECT: / ?\}/
BEGIN_ARRAY: /\[ ?/
END_ARRAY: / ?\]/"""


class CallForm(NamedTuple):
    """One form that a call's arguments may take: an `Object`, with a rule's name for each type of each value."""

    named: dict[str, dict[str, str]]
    required: list[str]
    others: list[tuple[str, dict[str, str]]]
    least: int
    most: float

    def _has_room(self, used: Sequence[str]) -> bool:
        """Whether another optional argument may follow the keys `used`."""
        return len({*used} - {*self.required}) < self.most

    def named_after(self, used: Sequence[str]) -> dict[str, dict[str, str]]:
        keys = self.named if self._has_room(used) else self.required
        return {key: self.named[key] for key in keys if self.named[key] and key not in used}

    def others_after(self, used: Sequence[str]) -> list[tuple[str, dict[str, str]]]:
        in_time = {*used} >= {*self.required} or len({*used} - {*self.named}) < MOST_DETOURS
        return self.others if in_time and self._has_room(used) else []

    def is_complete(self, used: Sequence[str]) -> bool:
        return {*used} >= {*self.required} and len(used) - len(self.required) >= self.least


class Grammar(NamedTuple):
    """A schema that is known to compile, unless it has a `problem`."""

    rules: str = ""  # in Lark, with no `start`
    start: str = ""  # the rule for a whole value
    calls: Sequence[CallForm] = ()
    skipped: Sequence[str] = ()  # why parts of the schema are not enforced
    problem: str | None = None


def translate(document: dict[str, Any], is_call: bool) -> Grammar:
    shapes, rules = ShapeGraph(document | {"type": "object"} if is_call else document), Rules()
    if not shapes.root.possible:
        raise Unenforceable("no value fits it")
    if shapes.root.size > LONGEST_REPLY:
        raise Unenforceable("the shortest value that fits it is longer than any reply")
    objects = [shape for shape in shapes.root.shapes if is_call and isinstance(shape, Object)]
    calls = [rules.call_form(shape) for shape in objects if shape.size <= LONGEST_REPLY]
    start, text = rules.value(shapes.root), rules.text()
    if len(text) > MOST_GRAMMAR_BYTES:
        raise Unenforceable("its grammar is too large")
    if not terminals.is_possible(f"{text}start: {start}"):
        raise Unenforceable("no value fits it")
    return Grammar(text, start, calls, shapes.skipped)


class Rules:
    def __init__(self) -> None:
        self._lines = [_PUNCTUATION]
        self._names: dict[object, str] = {}
        self._unwritten: list[tuple[str, Value, str | None]] = []

    def value(self, value: Value, kind: str | None = None) -> str:
        """The name of the rule for a value that is possible, or for those of its shapes that are of one type."""
        if (value, kind) not in self._names:
            name = self._names[value, kind] = f"value{len(self._names)}"
            self._unwritten.append((name, value, kind))
        return self._names[value, kind]

    def call_form(self, shape: Object) -> CallForm:
        """The markup states an argument's type before its value, so each type needs a rule of its own."""

        def by_type(value: Value) -> dict[str, str]:
            return {each.kind: self.value(value, each.kind) for each in value.shapes if each.size < math.inf}

        named = {key: by_type(value) for key, value in shape.named.items()}
        others = [(self._named("TEXT", keys), by_type(value)) for keys, value in shape.others if value.possible]
        return CallForm(named, shape.required, others, shape.least, shape.most)

    def text(self) -> str:
        """All the rules that have been named, and those that they need."""
        while self._unwritten:
            name, value, kind = self._unwritten.pop()
            shapes = [shape for shape in value.shapes if shape.size < math.inf and kind in (None, shape.kind)]
            self._lines.append(f"{name}: {' | '.join(dict.fromkeys(map(self._shape, shapes)))}")
        return "\n".join(self._lines) + "\n"

    def _named(self, stem: str, body: str) -> str:
        """The name for a rule, or for a terminal if the `stem` is in capitals. Equal bodies share one."""
        if body not in self._names:
            self._names[body] = f"{stem}{len(self._names)}"
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, Scalar):
            return self._named("scalar" if shape.grammar[0] == "%" else "TEXT", shape.grammar)
        filled = self._array(shape) if isinstance(shape, Array) else self._object(shape)
        empty = '"[]"' if isinstance(shape, Array) else '"{}"'
        return " | ".join([empty, *filled] if shape.size == 1 else filled)

    def _array(self, shape: Array) -> list[str]:
        items = shape.prefix or [shape.rest]
        most = min([shape.most, *(place for place, item in enumerate([*items, shape.rest]) if not item.possible)])
        if most == 0:
            return []
        tail = ""
        if most > len(items):
            count = terminals.repeat(max(0, shape.least - len(items)), most - len(items))
            tail = f"(COMMA {self.value(shape.rest)}){count}"
        for place in reversed(range(1, int(min(most, len(items))))):
            tail = self._named("items", f"COMMA {self.value(items[place])} {tail}")
            tail += "?" if place >= shape.least else ""
        return [f"BEGIN_ARRAY {self.value(items[0])} {tail} END_ARRAY"]

    def _object(self, shape: Object) -> list[str]:
        def member(key: str, value: Value) -> str:
            return self._named("member", f"{key} COLON {self.value(value)}")

        named = {
            key: member(terminals.literal(terminals.spelling(key)), value)
            for key, value in shape.named.items()
            if value.possible and (shape.most > 0 or key in shape.required)
        }
        others = [
            member(self._named("TEXT", rf'"\"" ({keys}) "\""'), value)
            for keys, value in shape.others
            if value.possible and shape.most > 0
        ]
        optional = [rule for key, rule in named.items() if key not in shape.required]
        if not (named or others):
            return []
        if len(shape.required) <= KEY_BITS:
            steps = [(named[key], f"set_bit({n})", f"bit_clear({n})") for n, key in enumerate(shape.required)]
            complete = f"is_ones([0:{len(steps)}])" if steps else "true"
            return [self._members(shape, steps, complete, optional, others)]
        # Too many for a bit each: they come as declared, as the model was shown them, or as `required` lists them.
        place, ways = f"[0:{KEY_BITS}]", []
        declared = tuple(key for key in named if key in shape.required)
        for order in dict.fromkeys([declared, tuple(sorted(declared)), tuple(shape.required)]):
            steps = [(named[key], f"incr({place})", f"eq({place}, {n})") for n, key in enumerate(order)]
            ways.append(self._members(shape, steps, f"eq({place}, {len(order)})", optional, others))
        return ways

    def _members(
        self, shape: Object, required: list[tuple[str, str, str]], complete: str, optional: list[str], others: list[str]
    ) -> str:
        """A step is a member's rule, the parameter after it and its condition. Keys that get no bit may repeat."""
        name = self._names[object()] = f"object{len(self._names)}"
        is_counted, counting = shape.least or shape.most < math.inf, f"incr({_COUNT})"
        room = f"lt({_COUNT}, {shape.most})" if shape.most <= _MOST_COUNTED else "true"
        bits = range(0) if is_counted else range(len(required), KEY_BITS)  # a step can change only one thing
        steps = required + [(rule, f"set_bit({n})", f"bit_clear({n})") for n, rule in zip(bits, optional, strict=False)]
        steps += [(rule, counting if is_counted else "_", room) for rule in optional[len(bits) :]]
        in_time = f"or({complete}, lt({_COUNT}, {MOST_DETOURS + (len(optional) if is_counted else 0)}))"
        steps += [(rule, counting, f"and({room}, {in_time})") for rule in others]
        ways = [f"{rule} {name}_next::{then} %if {condition}" for rule, then, condition in steps]
        complete = f"and({complete}, ge({_COUNT}, {min(shape.least, _MOST_COUNTED)}))"
        self._lines.append(f"{name}::_ : {' | '.join(ways)}")
        self._lines.append(f"{name}_next::_ : END_OBJECT %if {complete} | COMMA {' | COMMA '.join(ways)}")
        return f"BEGIN_OBJECT {name}::0x0"
