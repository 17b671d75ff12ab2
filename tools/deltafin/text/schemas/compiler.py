"""Compiles a request's schemas in a child process, so that a crash, a loop or a memory leak cannot hurt the caller."""

import hashlib
import json
import pickle
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from deltafin import bounded, memory
from deltafin.errors import InputError
from deltafin.text.conversation import Schema
from deltafin.text.schemas.lark import Grammar, translate
from deltafin.text.schemas.terminals import Unenforceable

MOST_SECONDS = 10  # by the clock, for all the schemas of a request
USUAL_BYTES = 96 << 20  # tried first, so that ordinary schemas take little from the caches
MOST_BYTES = 512 << 20
MOST_AT_ONCE = 2
MOST_KEPT_BYTES = 16 << 20
FAILURE_KEPT_S = 30  # long enough for equal requests that wait; later ones retry, in case the machine was only busy
# llguidance recurses over a grammar, and running out of stack kills the process. This is less than any thread of the
# server has, so what compiles here is safe there.
STACK_BYTES = 4 << 20


class Compiler:
    """Shared between threads. It remembers results, since an agent sends the same tools with every request."""

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, bytes] = OrderedDict()  # pickled grammars, by the digest of their job
        self._failures: dict[tuple[bytes, ...], tuple[str, float]] = {}  # by request: the reason, and its expiry
        self._lock = threading.Lock()
        self._places = threading.Semaphore(MOST_AT_ONCE)

    def compile(self, schemas: Sequence[tuple[Schema, bool]]) -> list[Grammar]:
        """Each schema's flag says that it is for a call's arguments. Raises InputError if they outgrow the limits."""
        jobs = [json.dumps([schema.document, is_call]) for schema, is_call in schemas]
        keys = [hashlib.sha256(job.encode()).digest() for job in jobs]
        results, request = self._recall(keys), tuple(keys)
        if results.keys() < {*keys}:
            with self._places:
                results |= self._recall(keys)  # an equal request may have been ahead of this one
                new = {key: place for place, key in enumerate(keys) if key not in results}
                reason, expiry = self._failures.get(request, ("", 0.0))
                if new and time.monotonic() > expiry:
                    done, reason = _run([jobs[place] for place in new.values()])
                    results |= zip(new, done, strict=False)
                    self._keep(results, request, reason if len(done) < len(new) else None)
            if missing := [schema for (schema, _), key in zip(schemas, keys, strict=True) if key not in results]:
                raise unsupported(missing[0], reason)
        return [pickle.loads(results[key]) for key in keys]

    def _recall(self, keys: list[bytes]) -> dict[bytes, bytes]:
        with self._lock:
            results = {key: self._kept.pop(key) for key in dict.fromkeys(keys) if key in self._kept}
            self._kept.update(results)
        return results

    def _keep(self, results: dict[bytes, bytes], request: tuple[bytes, ...], failure: str | None) -> None:
        with self._lock:
            self._failures = {key: old for key, old in self._failures.items() if old[1] > time.monotonic()}
            if failure:
                self._failures[request] = failure, time.monotonic() + FAILURE_KEPT_S
            self._kept.update(results)
            size = sum(map(len, self._kept.values()))
            while size > MOST_KEPT_BYTES:
                size -= len(self._kept.popitem(last=False)[1])


def unsupported(schema: Schema, reason: str, can_be_skipped: bool = False) -> InputError:
    other_fix = ', or set `"strict": false` to enforce the rest' if can_be_skipped else ""
    message = f"`{schema.field}` cannot be enforced ({reason}); simplify that schema{other_fix}."
    return InputError(message, schema.field, "unsupported_schema")


def _run(jobs: list[str]) -> tuple[list[bytes], str]:
    """The results of the first jobs, and the reason if that is not all of them."""
    done, cause, left_s = list[bytes](), "", float(MOST_SECONDS)
    most = min(MOST_BYTES, max(USUAL_BYTES, memory.most_bytes() // 2))
    for nbytes in sorted({min(USUAL_BYTES, most), most}):
        with memory.reserve(nbytes, "Compiling the schemas", child=True):
            children, began = bounded.Children(1), time.monotonic()
            try:
                with children.one(left_s) as child:
                    for job in jobs[len(done) :]:
                        done.append(child.call(_translated_on_a_small_stack, job, most_bytes=nbytes))
                return done, ""
            except bounded.Ended as ended:
                cause, left_s = ended.cause, left_s - (time.monotonic() - began)
            finally:
                children.rest()  # or it would outlive its reservation
        if cause == "stopped":
            raise InputError("Compiling the schemas was interrupted; send the request again.", code=memory.BUSY)
        if cause in ("clock", "cpu"):
            return done, f"the request's schemas take over {MOST_SECONDS} s to compile"
    if cause == "crash":
        return done, "it is too complex to compile"
    share = ", its share of K3_RAM_GB" if most < MOST_BYTES else ""
    return done, f"compiling it takes over {most >> 20} MiB of memory{share}"


def _translated_on_a_small_stack(job: str) -> bytes:
    """In the child."""
    sys.setrecursionlimit(5000)
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_translated, job).result()


def _translated(job: str) -> bytes:
    try:
        grammar = translate(*json.loads(job))
    except Unenforceable as error:
        grammar = Grammar(problem=str(error))
    except RecursionError:
        grammar = Grammar(problem="its references nest too deeply")
    return pickle.dumps(grammar)
