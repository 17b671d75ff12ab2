"""A JSON Schema as a graph of values, each with the shapes that it may take.

A value is known by the set of subschemas that apply to it, and is worked out once. So references cost nothing, however
they nest or loop. What cannot be enforced is left out and noted, which only ever allows more.
"""

import functools
import itertools
import math
import urllib.parse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from deltafin.text.schemas import terminals
from deltafin.text.schemas.keywords import FORMATS, SCALAR_KEYWORDS, TYPES, enforced_part, same, type_of
from deltafin.text.schemas.terminals import KEY_CHARACTER, Keyword, Unenforceable

MOST_WAYS = 2000  # for one value, after `anyOf`s have been multiplied out
MOST_VALUES = 20_000

Node = dict[str, Any]  # the enforced part of one subschema
Way = dict[int, Node]  # nodes that all apply, by their ids


@dataclass(eq=False)
class Value:
    shapes: "list[Shape]" = field(default_factory=list)
    size: float = math.inf  # the fewest JSON values that one can consist of; infinite if none fits

    @property
    def possible(self) -> bool:
        return self.size < math.inf


@dataclass
class Scalar:
    kind: str
    grammar: str  # a terminal, or a `%json` rule
    size = 1


@dataclass
class Array:
    prefix: list[Value]
    rest: Value
    least: int
    most: float
    kind = "array"

    @property
    def size(self) -> float:
        more = self.least - len(self.prefix)
        inside = sum(item.size for item in self.prefix[: self.least]) + (more * self.rest.size if more > 0 else 0)
        return 1 + inside if self.least <= self.most else math.inf


@dataclass
class Object:
    named: dict[str, Value]
    required: list[str]
    others: list[tuple[str, Value]]  # a terminal for the text of further keys, and their value
    least: int  # these two count the members that are not required
    most: float
    kind = "object"

    @property
    def size(self) -> float:
        optional = sum(value.possible for value in self.named.values()) - len(self.required)
        room = self.most if any(value.possible for _, value in self.others) else min(self.most, optional)
        return 1 + self.least + sum(self.named[key].size for key in self.required) if self.least <= room else math.inf


Shape = Scalar | Array | Object


class ShapeGraph:
    """`root` is the document's value. `skipped` says what is not enforced."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.skipped: list[str] = []
        self._document = document
        self._ways: dict[int, tuple[Any, list[Way] | None]] = {}  # by a subschema's id, which holding it keeps unique
        self._values: dict[frozenset[frozenset[int]], Value] = {}
        self._unread: list[tuple[Value, list[Way]]] = []
        self._exclusive: list[tuple[list[Way], list[list[Way]]]] = []  # each `oneOf`: its context and its options
        self.root = self._value([document])
        self._read()
        if not self.skipped:
            self._check_exclusive()

    def _skip(self, reason: str) -> None:
        if reason not in self.skipped:
            self.skipped.append(reason)

    def _value(self, schemas: Iterable[Any]) -> Value:
        """The one to which all these subschemas apply. It has no shapes until the next `_read`."""
        return self._value_of(self._ways_of_all(schemas))

    def _value_of(self, ways: list[Way]) -> Value:
        key = frozenset(map(frozenset, ways))
        if key not in self._values:
            if len(self._values) == MOST_VALUES:
                raise Unenforceable(f"it describes over {MOST_VALUES} different values")
            self._values[key] = Value()
            self._unread.append((self._values[key], ways))
        return self._values[key]

    def _read(self) -> None:
        """Find the shapes of every new value. References may loop, so then lower the sizes until none changes."""
        while self._unread:
            value, ways = self._unread.pop()
            value.shapes = [shape for way in ways for shape in self._shapes(list(way.values()))]
        shrinking = True
        while shrinking:
            shrinking = False
            for value in reversed(self._values.values()):
                size = min((shape.size for shape in value.shapes), default=math.inf)
                shrinking, value.size = shrinking or size < value.size, size

    def _check_exclusive(self) -> None:
        """`oneOf` is read as `anyOf`, which is the same only if no value fits two of its options."""
        pairs = [(context, *pair) for context, ways in self._exclusive for pair in itertools.combinations(ways, 2)]
        try:
            overlaps = [self._value_of(functools.reduce(_both, pair)) for pair in pairs]
            self._read()
        except Unenforceable:
            return self._skip("a `oneOf` has too many options to tell apart")
        if any(value.possible for value in overlaps):
            self._skip("the options of a `oneOf` overlap, where `anyOf` would do")

    # Combinations

    def _ways_of_all(self, schemas: Iterable[Any]) -> list[Way]:
        return functools.reduce(_both, map(self._ways_of, schemas), [{}])

    def _ways_of(self, schema: Any) -> list[Way]:
        """The alternatives that a subschema offers, with no combining keyword left in them."""
        if id(schema) not in self._ways:
            self._ways[id(schema)] = schema, None
            self._ways[id(schema)] = schema, self._expand(schema)
        if (ways := self._ways[id(schema)][1]) is None:
            self._skip("a `$ref` leads only back to itself")
        return [{}] if ways is None else ways

    def _expand(self, schema: Any) -> list[Way]:
        node = enforced_part(schema, self._skip)
        combining = {name: node.pop(name) for name in ("$ref", "allOf", "anyOf", "oneOf") if name in node}
        ways: list[Way] = [{id(node): node} if node else {}]
        if any(isinstance(value, dict | list) for value in node.get("enum", ())):
            ways = _both(ways, [way for value in node.pop("enum") for way in self._ways_of(_only(value))])
        if "$ref" in combining:
            ways = _both(ways, self._ways_of(self._target(combining["$ref"])))
        for part in combining.get("allOf", ()):
            ways = _both(ways, self._ways_of(part))
        for name in ("anyOf", "oneOf"):
            if name in combining:
                options = [self._ways_of(option) for option in combining[name]]
                if name == "oneOf" and "discriminator" not in schema and not _are_constants(options):
                    self._exclusive.append((ways, options))
                ways = _both(ways, [way for option in options for way in option])
        return ways

    def _target(self, reference: str) -> Any:
        address, _, fragment = urllib.parse.unquote(reference).partition("#")
        if address and address != self._document.get("$id"):
            self._skip(f"$ref {reference!r:.80} is outside the schema, and nothing is fetched")
            return True
        anchor, *steps = fragment.split("/")
        try:
            target: Any = self._anchors[anchor] if anchor else self._document
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            self._skip(f"$ref {reference!r:.80} points at nothing")
            return True
        return target

    @functools.cached_property
    def _anchors(self) -> dict[str, Any]:
        names = ((node.get("$anchor") or node.get("$id"), node) for node in _objects(self._document))
        return {name.removeprefix("#"): node for name, node in names if isinstance(name, str)}

    # Shapes

    def _shapes(self, nodes: list[Node]) -> Iterator[Shape]:
        types = set(TYPES)
        for listed in _given(nodes, "type"):
            types &= {*listed, "integer"} if "number" in listed else set(listed)
        enums = _given(nodes, "enum")
        for kind in ("string", "number" if "number" in types else "integer", "boolean", "null"):
            if kind in types and (grammar := self._scalar(kind, nodes, enums)):
                yield Scalar(kind.replace("integer", "number"), grammar)
        if "array" in types and not enums:
            yield self._array(nodes)
        if "object" in types and not enums:
            yield self._object(nodes)

    def _scalar(self, kind: str, nodes: list[Node], enums: list[list[Any]]) -> str | None:
        numeric = kind in ("number", "integer")
        names = SCALAR_KEYWORDS.get("number" if numeric else kind, ())
        keywords = [(name, value) for name in names for value in _given(nodes, name)]
        if enums or not names:
            first, *others = enums or [[True, False, None]]
            values = [v for v in first if all(any(same(v, listed) for listed in enum) for enum in others)]
            values = [v for v in values if type_of(v) == kind or (numeric and type_of(v) == "number" and v % 1 == 0)]
            if not (values and keywords):
                return terminals.listed(values)
            keywords.insert(0, ("enum", values))
        elif numeric and (multiples := terminals.multiples(keywords, kind == "integer")) is not None:
            return multiples
        enforced: list[Keyword] = []  # each is tried with those before it, so that only a bad one is skipped
        for keyword in keywords:
            try:
                trial = "start: " + terminals.scalar(kind, [*enforced, keyword])
                if not terminals.is_possible(trial, walks=4 if keyword[0] in ("pattern", "multipleOf") else 0):
                    return None
                enforced.append(keyword)
            except Unenforceable as error:
                self._skip(f"`{keyword[0]}` {keyword[1]!r:.60}: {error}")
        return terminals.scalar(kind, enforced)

    def _array(self, nodes: list[Node]) -> Array:
        def item(place: int) -> Value:
            return self._value(
                node["prefixItems"][place] if place < len(node.get("prefixItems", ())) else node.get("items", True)
                for node in nodes
            )

        length = max(map(len, _given(nodes, "prefixItems")), default=0)
        return Array([*map(item, range(length))], item(length), *_bounds(nodes, "minItems", "maxItems"))

    def _object(self, nodes: list[Node]) -> Object:
        required = list(dict.fromkeys(itertools.chain(*_given(nodes, "required"))))
        names = list(dict.fromkeys(itertools.chain(*_given(nodes, "properties"), required)))
        texts, listed = self._key_texts(nodes)
        names += [name for name in listed or () if name not in names]
        patterns = {pattern: self._search(pattern) for given in _given(nodes, "patternProperties") for pattern in given}
        usable = {pattern: terminal for pattern, terminal in patterns.items() if terminal}

        def value(name: str | None, matched: list[str]) -> Value:
            schemas = []
            for node in nodes:
                own = [schema for pattern, schema in node.get("patternProperties", {}).items() if pattern in matched]
                own += [node["properties"][name]] if name in node.get("properties", ()) else []
                is_known = all(pattern in usable for pattern in node.get("patternProperties", ()))
                schemas += own or [node.get("additionalProperties", True) if is_known else True]
            return self._value(schemas)

        def is_in(terminal: str, name: str) -> bool:
            return terminals.has_text(f"{terminals.key_literal(name)} & {terminal}")

        named = {
            name: value(name, [pattern for pattern, terminal in usable.items() if is_in(terminal, name)])
            if (listed is None or name in listed) and all(is_in(terminal, name) for terminal in texts)
            else self._value([False])
            for name in names
        }
        not_named = [f"~({' | '.join(map(terminals.key_literal, names))})"] if names else []
        classes = _key_classes(" & ".join([f"{KEY_CHARACTER}*", *texts, *not_named]), usable) if listed is None else []
        others = [(terminal, value(None, matched)) for terminal, matched in classes]
        least, most = _bounds(nodes, "minProperties", "maxProperties")
        return Object(named, required, others, max(0, least - len(required)), most - len(required))

    def _key_texts(self, nodes: list[Node]) -> tuple[list[str], list[str] | None]:
        """What `propertyNames` demands: terminals that each key must fit, and the only keys, if they are listed."""
        ways = self._ways_of_all(_given(nodes, "propertyNames"))
        if len(ways) != 1:
            self._skip("`propertyNames` with alternatives is not supported")
            return [], None
        rules = list(ways[0].values())
        if set(_given(rules, "format")) & set(FORMATS):
            self._skip("a `format` under `propertyNames` is not supported")
        texts = [terminal for pattern in _given(rules, "pattern") if (terminal := self._search(pattern))]
        if (bounds := _bounds(rules, "minLength", "maxLength")) != (0, math.inf):
            texts.append(KEY_CHARACTER + terminals.repeat(*bounds))
        enums = _given(rules, "enum") + [[] for listed in _given(rules, "type") if "string" not in listed]
        if not enums:
            return texts, None
        return texts, [key for key in enums[0] if isinstance(key, str) and all(key in enum for enum in enums)]

    def _search(self, pattern: str) -> str | None:
        try:
            terminals.has_text(terminal := terminals.searching(pattern))
        except Unenforceable as error:
            self._skip(f"the pattern {pattern!r:.60}: {error}")
            return None
        return terminal


def _both(first: list[Way], second: list[Way]) -> list[Way]:
    if len(first) * len(second) > MOST_WAYS:
        raise Unenforceable(f"one value has over {MOST_WAYS} alternatives")
    return list({frozenset(way): way for way in (one | other for one in first for other in second)}.values())


def _key_classes(keys: str, patterns: dict[str, str]) -> list[tuple[str, list[str]]]:
    """The keys, split by the patterns that they match."""
    classes: list[tuple[str, list[str]]] = [(keys, [])]
    for pattern, terminal in patterns.items():
        split = []
        for texts, matched in classes:
            if terminals.has_text(f"{texts} & {terminal}"):
                split += [(f"{texts} & {terminal}", [*matched, pattern]), (f"{texts} & ~{terminal}", matched)]
            else:
                split.append((texts, matched))
        classes = split
    return [(texts, matched) for texts, matched in classes if terminals.has_text(texts)]


def _only(value: Any) -> dict[str, Any]:
    """The schema that one value alone fits."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [*map(_only, value)], "minItems": len(value), "items": False}
    if isinstance(value, dict):
        properties = {key: _only(member) for key, member in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return {"const": value}


def _are_constants(options: list[list[Way]]) -> bool:
    """Whether the options are distinct constants. Such a list can be long, and needs no pairwise check for overlap."""
    enums = [_given(list(way.values()), "enum") for option in options for way in option]
    constants = [value for own in enums if own for value in own[0]]
    return all(enums) and len(set(constants)) == len(constants)


def _given(nodes: list[Node], keyword: str) -> list[Any]:
    return [node[keyword] for node in nodes if keyword in node]


def _bounds(nodes: list[Node], least: str, most: str) -> tuple[int, float]:
    """The tightest lower and upper limits. An upper one of a billion is dropped, since no reply can reach it."""
    limits = [int(limit) for limit in _given(nodes, most) if limit < 10**9]
    return int(min(max(_given(nodes, least), default=0), 10**9)), min(limits, default=math.inf)


def _objects(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects(child)
