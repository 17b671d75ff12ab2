"""The process that compiles schemas: a line of JSON in for all of them, and a line out for each as it is finished."""

import json
import resource
import sys
import threading
from typing import Any

from deltafin.text.schemas import terminals
from deltafin.text.schemas.lark import Rules
from deltafin.text.schemas.shapes import Object, Shapes
from deltafin.text.schemas.terminals import Unenforceable

MOST_GRAMMAR_BYTES = 2_000_000
LONGEST_REPLY = 2**20  # K3's context, and a value takes a token at least
# llguidance recurses over a grammar, and running out of stack kills the process. This is less than any thread of the
# server has, so what compiles here is safe there.
STACK_BYTES = 4 << 20


def main(most_bytes: int, most_seconds: int) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: most_seconds + 1}  # in case the server is killed meanwhile
    if sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = most_bytes
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    sys.setrecursionlimit(5000)
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_answer)
    thread.start()
    thread.join()


def _answer() -> None:
    for document, is_call in json.load(sys.stdin):
        try:
            result = translate(document, is_call)
        except Unenforceable as error:
            result = {"problem": str(error)}
        except RecursionError:
            result = {"problem": "its references nest too deeply"}
        print(json.dumps(result), flush=True)


def translate(document: dict[str, Any], is_call: bool) -> dict[str, Any]:
    """The fields of a `Grammar`."""
    shapes, rules = Shapes(document | {"type": "object"} if is_call else document), Rules()
    if not shapes.root.possible:
        raise Unenforceable("no value fits it")
    if shapes.root.size > LONGEST_REPLY:
        raise Unenforceable("the shortest value that fits it is longer than any reply")
    objects = [shape for shape in shapes.root.shapes if is_call and isinstance(shape, Object)]
    calls = [_members(shape, rules) for shape in objects if shape.size <= LONGEST_REPLY]
    start, text = rules.value(shapes.root), rules.text()
    if len(text) > MOST_GRAMMAR_BYTES:
        raise Unenforceable("its grammar is too large")
    if not terminals.is_possible(f"{text}start: {start}"):
        raise Unenforceable("no value fits it")
    return {"rules": text, "start": start, "calls": calls, "skipped": shapes.skipped}


def _members(shape: Object, rules: Rules) -> dict[str, Any]:
    return {
        "named": {key: rules.by_type(value) for key, value in shape.named.items()},
        "required": shape.required,
        "others": [(rules.terminal(keys), rules.by_type(value)) for keys, value in shape.others if value.possible],
        "least": shape.least,
        "most": shape.most,
    }
