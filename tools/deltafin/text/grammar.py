"""JSON Schemas as llguidance matchers over K3's vocabulary. A schema is checked before any token depends on it."""

import json
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from deltafin import console
from deltafin.errors import DeadEnd, InputError
from deltafin.text.rules import Schema
from deltafin.text.tokenizer import Tokenizer

# llguidance recurses over references and over properties, and running out of stack would kill the process.
MAX_REFERENCE_DEPTH = 2000
MAX_MEMBERS = 5000
MAX_PATTERNS = 100  # under patternProperties, where each is compared with every other
MAX_COMPILE_S = 10.0
_VALUE_TYPES = ("string", "number", "boolean", "null", "object", "array")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", "$id", "x-guidance"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"} | _ANNOTATIONS
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f\x7f]')


@dataclass(frozen=True)
class Grammar:
    """A schema that is known to compile."""

    schema: Schema
    lenient: bool  # keywords that llguidance lacks are left out
    text: str


@dataclass(frozen=True)
class Members:
    """An object, as a call's arguments: a grammar for each key and each type that its value may have."""

    grammars: dict[str, dict[str, str]]
    required: frozenset[str]


class Vocabulary:
    """One for each model, shared between threads. Its tries are built when a request first needs them."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size  # the rows of the model's head
        self._tries: dict[bool, LLTokenizer] = {}
        self._lock = threading.Lock()

    def trie(self, bare_string: bool) -> LLTokenizer:
        with self._lock:
            if bare_string not in self._tries:
                self._tries[bare_string] = LLTokenizer(TokenizerWrapper(_Spelling(self, bare_string)), slices=[])
            return self._tries[bare_string]


class _Spelling:
    """The vocabulary as llguidance is told it.

    CLOSE ends every value. For JSON text it therefore stands as the end-of-text token. A string argument is written
    bare, so there each token is spelled as JSON would escape it, and CLOSE as the quote: string keywords then hold.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, bare_string: bool) -> None:
        tokenizer = vocabulary.tokenizer
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(i) for i in range(tokenizer.first_special)]
        if bare_string:
            self.tokens = [_NEEDS_ESCAPE.sub(_escape, token) for token in self.tokens]
        self.special_token_ids = list(range(tokenizer.first_special, vocabulary.size))
        self.tokens += [b"\xff%d" % i for i in self.special_token_ids]  # no UTF-8 text has that byte
        self.eos_token_id = tokenizer.end if bare_string else tokenizer.close
        if bare_string:
            self.tokens[tokenizer.close] = b'"'
            self.special_token_ids.remove(tokenizer.close)

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, special=False)


def _escape(match: re.Match[bytes]) -> bytes:
    return json.dumps(match[0].decode())[1:-1].encode()


class Matcher:
    """Follows one value, up to and including the CLOSE after it."""

    def __init__(self, vocabulary: Vocabulary, grammar: str, bare_string: bool = False) -> None:
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(vocabulary.trie(bare_string), grammar, log_level=0, limits=limits)
        if bare_string:
            self.advance(vocabulary.tokenizer.close)  # the opening quote

    def problem(self) -> str | None:
        """Why no value can come, if that is so."""
        self._matcher.compute_bitmask()
        lines = self._matcher.get_error().splitlines()
        if not lines:
            return None
        reason = next((line for line in lines if line.startswith("error: ")), lines[0])
        return re.sub(r"^(error|at .*?): (failed to compile JSON schema: )?", "", reason)[:200]

    def allowed(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if self._matcher.is_error():
            raise DeadEnd(f"The reply cannot be held to its schema ({self.problem()}); simplify the schema.")
        return mask

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)


class Compiler:
    """Turns schemas into grammars within one budget of time, on the thread that made it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._problems: dict[str, str | None] = {}
        self._deadline = time.thread_time() + MAX_COMPILE_S

    def value(self, schema: Schema, lenient: bool = False) -> Grammar:
        """Raises InputError for a schema that cannot be enforced."""
        _check_shape(schema)
        text = _grammar(schema.document, lenient)
        if problem := self._problem(text, schema.field):
            raise _unsupported(schema.field, problem)
        return Grammar(schema, lenient, text)

    def parameters(self, schema: Schema, strict: bool) -> Grammar:
        schema = Schema({**schema.document, "type": "object"}, schema.field)
        try:
            return self.value(schema)
        except InputError:
            if strict:
                raise
        grammar = self.value(schema, lenient=True)
        console.warn(f"{schema.field} has keywords that cannot be enforced; enforcing the rest")
        return grammar

    def members(self, whole: Grammar) -> Members | None:
        """None if the object cannot be checked key by key."""
        document = whole.schema.document
        properties, required = document.get("properties", {}), document.get("required", [])
        others = document.get("additionalProperties")
        if not document.keys() <= _PLAIN_OBJECT or (not properties and others not in (None, False)):
            return None
        members = properties | {key: {} if others is None else others for key in required if key not in properties}
        try:
            grammars = {key: self._by_type(member, whole) for key, member in members.items()}
        except InputError:  # out of time
            return None
        return Members(grammars, frozenset(required)) if all(grammars[key] for key in required) else None

    def _by_type(self, member: Any, whole: Grammar) -> dict[str, str]:
        """The markup states a value's type before the value, so each type needs a grammar of its own."""
        context = {}
        if isinstance(member, dict):
            member = {key: value for key, value in member.items() if key not in _ANNOTATIONS}
        stated = member.get("type") if isinstance(member, dict) else None
        if any("$ref" in node for node, _ in _objects(member)):
            member, context = _rebased(member), {"$defs": {"root": _rebased(_unlabelled(whole.schema.document))}}
        kinds = [stated.replace("integer", "number")] if isinstance(stated, str) else _VALUE_TYPES
        texts = {kind: _grammar({"allOf": [member, {"type": kind}], **context}, whole.lenient) for kind in kinds}
        return {kind: text for kind, text in texts.items() if not self._problem(text, whole.schema.field)}

    def _problem(self, grammar: str, field: str) -> str | None:
        if grammar not in self._problems:
            if time.thread_time() > self._deadline:
                raise _unsupported(field, f"the request's schemas take over {MAX_COMPILE_S:.0f} s to compile")
            self._problems[grammar] = Matcher(self._vocabulary, grammar).problem()
        return self._problems[grammar]


def _grammar(document: dict[str, Any], lenient: bool) -> str:
    # At most one space between items: a token costs seconds, and a model can be caught in endless whitespace.
    # Forcing is off so that the model, not llguidance, splits fixed text into tokens.
    options = {"whitespace_pattern": " ", "json_allow_general_unicode_escapes": True, "lenient": lenient}
    document = {**_unlabelled(document), "x-guidance": options}
    return '%llguidance {"no_forcing": true}\nstart: %json ' + json.dumps(document)


def _unlabelled(document: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in document.items() if key not in ("$schema", "$id")}


def _objects(node: Any, depth: int = 1) -> Iterator[tuple[dict[str, Any], int]]:
    if isinstance(node, dict):
        yield node, depth
    if isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _objects(child, depth + 1)


def _check_shape(schema: Schema) -> None:
    depths: dict[str, int] = {}  # by the target of a reference; a chain of them enters each once at most
    members = patterns = widest = 0
    for node, depth in _objects(schema.document):
        sizes = {keyword: len(value) for keyword, value in node.items() if isinstance(value, (dict, list))}
        members += max(sizes.get("properties", 0), sizes.get("required", 0))
        patterns += sizes.get("patternProperties", 0)
        widest = max(widest, len(node))  # an object under `const` has properties too
        if isinstance(target := node.get("$ref"), str):
            if not target.startswith("#"):
                raise _unsupported(schema.field, f"$ref {target!r:.80} is outside the schema, and nothing is fetched")
            depths[target] = max(depth, depths.get(target, 0))
    for count, most, noun in ((max(members, widest), MAX_MEMBERS, "properties"), (patterns, MAX_PATTERNS, "patterns")):
        if count > most:
            raise _unsupported(schema.field, f"it has {count} {noun}, over the limit of {most}")
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:
        raise _unsupported(schema.field, f"its references could nest over {MAX_REFERENCE_DEPTH} levels deep")


def _rebased(node: Any) -> Any:
    """The same schema, for a document that has the old root under `$defs/root`."""
    if isinstance(node, list):
        return [_rebased(child) for child in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebased(child) for key, child in node.items()}
    if isinstance(node.get("$ref"), str):
        moved["$ref"] = re.sub(r"^#(?=/|$)", "#/$defs/root", node["$ref"])
    return moved


def _unsupported(field: str, reason: str) -> InputError:
    return InputError(f"`{field}` cannot be enforced ({reason}); simplify that schema.", field, "unsupported_schema")
