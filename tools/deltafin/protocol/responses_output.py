"""An answer as the Responses API shows it: a response object, and the numbered events that build one.

Both follow from the request and the answer's pieces alone. So a stream that is made again, in another process too, has
the same events with the same numbers, and a whole reply cannot disagree with it.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from deltafin.protocol.body import Document, to_json
from deltafin.protocol.dialect import encode_reasoning
from deltafin.protocol.responses_tools import Toolbox
from deltafin.text.conversation import ToolCall

OPEN = ("queued", "in_progress")  # the other statuses are completed, incomplete, cancelled and failed
REASONING_PREFIX = "deltafin:"  # of `encrypted_content`, which is all that some clients send back
_ECHOED: Document = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "store": True,
    "temperature": 0.0,
    "tool_choice": "auto",
    "top_logprobs": 0,
    "top_p": 1.0,
}


class KeptPiece(NamedTuple):
    """What one token added. A finished answer may end with one that has no token, for text that was held back."""

    token: int | None
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    logprob: dict[str, Any] | None = None  # the token's entry in OpenAI's list

    def dump(self) -> str:
        return to_json([self.token, self.reasoning, self.content, [*map(astuple, self.calls)], self.logprob]).decode()

    @classmethod
    def load(cls, dumps: Iterable[str]) -> "list[KeptPiece]":
        """All at once, since a client may ask for a long answer every second."""
        return [
            cls(token, reasoning, content, tuple(ToolCall(*call) for call in calls) if calls else (), logprob)
            for token, reasoning, content, calls, logprob in json.loads(f"[{','.join(dumps)}]")
        ]

    @classmethod
    def join(cls, pieces: "Sequence[KeptPiece]") -> "KeptPiece":
        reasoning, content = "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces)
        return cls(None, reasoning, content, tuple(call for piece in pieces for call in piece.calls))


@dataclass(frozen=True)
class KeptAnswer:
    id: str
    model: str
    fingerprint: str  # of the model that it was asked of; no other may continue it
    seed: int  # used if the request samples and names none, so that it is the same sample after a restart
    created_at: int
    prompt_tokens: int
    number: int = 0  # in the order of arrival, and never used twice
    status: str = "queued"
    ended_at: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    tokens: int = 0
    capped_tokens: int = 0  # what it had when it last went on past the server's cap, which counts from there
    image_tokens: int | None = None  # the settings that its pictures were read with; None if its prompt has none
    image_upright: bool | None = None
    error: str | None = None
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.status in OPEN


class ResponseWriter:
    """`request` is a body that has been checked. Events are numbered as they are returned, and returned once."""

    def __init__(self, request: Document, answer: KeptAnswer) -> None:
        self.next_number = 0
        self._first = answer
        self.echo = _echo(request)
        self._toolbox = Toolbox.of(request)
        self._encodes_reasoning = "reasoning.encrypted_content" in (request.get("include") or ())
        self._done: list[Document] = []
        self._open: str | None = None  # the kind of the item that is growing, with its texts and their scores
        self._texts: list[str] = []
        self._scores: list[Document] = []
        self._has_answered = False
        self._held_scores: list[Document] = []  # of tokens that only start a character; they go out with its text

    def opening(self) -> list[Document]:
        """The events that begin a stream, or none once it has begun."""
        if self.next_number:
            return []
        statuses = OPEN if self.echo["background"] else ("in_progress",)
        created = self._event("created", response=self._head(statuses[0]))
        return [created, *(self._event(status, response=self._head(status)) for status in statuses)]

    def feed(self, pieces: Iterable[KeptPiece]) -> list[Document]:
        return [event for piece in pieces for event in self._feed(piece)]

    def closing(self, answer: KeptAnswer) -> list[Document]:
        """An item that was broken off gets no `done`, or Codex would put it in the prompt of its next try."""
        events: list[Document] = []
        if answer.status == "completed" and not self._has_answered:  # a turn that says nothing is still a turn
            events += [*self._close("completed"), *self._begin("message")]
        if answer.status in ("completed", "incomplete"):
            events += self._close(answer.status)
        kind = "incomplete" if answer.status == "cancelled" else answer.status  # the API has no event for that
        return [*events, self._event(kind, response=self.response(answer))]

    def keep_alive(self, status: str = "in_progress", number: int | None = None) -> Document:
        """It goes out often, so it leaves out the request's long parts. With a `number`, it takes no new one.

        The output must be whole: OpenAI's JavaScript SDK puts this in place of the response that it has built.
        """
        response = self._head(status)
        response |= {"output": self._output("in_progress"), "tools": [], "instructions": None, "text": {}}
        if number is None:
            return self._event("in_progress", response=response)
        return {"type": "response.in_progress", "sequence_number": number, "response": response}

    def whole(self, answer: KeptAnswer, pieces: Iterable[KeptPiece]) -> Document:
        """The response so far, from all of its pieces."""
        for kind, group in itertools.groupby(pieces, _plain_kind):  # joined, since nobody reads the events
            run = list(group)
            self.feed([KeptPiece.join(run)] if kind else run)
        return self.response(answer) if answer.is_open else self.closing(answer)[-1]["response"]

    def response(self, answer: KeptAnswer) -> Document:
        return self._head(answer.status) | {
            "completed_at": answer.ended_at if answer.status == "completed" else None,
            "error": answer.error and {"code": "server_error", "message": answer.error},
            "incomplete_details": {"reason": "max_output_tokens"} if answer.status == "incomplete" else None,
            "output": self._output("in_progress" if answer.is_open else "incomplete"),
            **({} if answer.is_open else {"usage": _usage(answer)}),
        }

    def _output(self, unfinished_status: str) -> list[Document]:
        return [*self._done, self._item(unfinished_status)] if self._open else list(self._done)

    def _head(self, status: str) -> Document:
        first = self._first
        head = {"id": first.id, "object": "response", "created_at": first.created_at, "model": first.model}
        return head | {"status": status, "error": None, "incomplete_details": None, "output": [], **self.echo}

    def _event(self, kind: str, **fields: Any) -> Document:
        self.next_number += 1
        return {"type": f"response.{kind}", "sequence_number": self.next_number - 1, **fields}

    def _feed(self, piece: KeptPiece) -> Iterator[Document]:
        scores = [*self._held_scores, piece.logprob] if piece.logprob else self._held_scores
        silent = not (piece.reasoning or piece.content)
        self._held_scores = scores if silent and scores and scores[-1]["token"].startswith("bytes:") else []
        self._has_answered |= bool(piece.content or piece.calls)
        if piece.reasoning:
            yield from self._write("reasoning", piece.reasoning, [])
        if piece.content:
            yield from self._write("message", piece.content, scores)
        for call in piece.calls:
            yield from self._call(call)

    def _write(self, kind: str, text: str, scores: list[Document]) -> Iterator[Document]:
        if self._open != kind:
            yield from self._close("completed")
            yield from self._begin(kind)
        self._texts.append(text)
        self._scores += scores
        yield self._text_event("delta", scores, delta=text)

    def _begin(self, kind: str) -> Iterator[Document]:
        self._open, self._texts, self._scores = kind, [], []
        yield self._item_event("added", self._item("in_progress") | {"content": []})
        yield self._event("content_part.added", **self._place(), part=self._item("in_progress")["content"][0])

    def _close(self, status: str) -> Iterator[Document]:
        if self._open is None:
            return
        item = self._item(status)
        (part,) = item["content"]
        if self._open == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(REASONING_PREFIX, part["text"])
        yield self._text_event("done", self._scores, text=part["text"])
        yield self._event("content_part.done", **self._place(), part=part)
        yield self._item_event("done", item)
        self._done.append(item)
        self._open = None

    def _call(self, call: ToolCall) -> Iterator[Document]:
        yield from self._close("completed")
        item = self._toolbox.call_item(call) | {"id": self._item_id(), "status": "completed"}
        place = {"item_id": item["id"], "output_index": len(self._done)}
        key, kind = ("input", "custom_tool_call_input") if "input" in item else ("arguments", "function_call_arguments")
        yield self._item_event("added", item | {key: "", "status": "in_progress"})
        yield self._event(f"{kind}.delta", **place, delta=item[key])
        yield self._event(f"{kind}.done", **place, name=item["name"], **{key: item[key]})
        yield self._item_event("done", item)
        self._done.append(item)

    def _item_event(self, step: str, item: Document) -> Document:
        return self._event(f"output_item.{step}", output_index=len(self._done), item=item)

    def _text_event(self, step: str, scores: list[Document], **text: str) -> Document:
        if self._open == "reasoning":
            return self._event(f"reasoning_text.{step}", **self._place(), **text)
        return self._event(f"output_text.{step}", **self._place(), **text, logprobs=scores)

    def _item(self, status: str) -> Document:
        """The open one, as far as it has come."""
        item, text = {"id": self._item_id(), "type": self._open, "status": status}, "".join(self._texts)
        if self._open == "reasoning":
            return {**item, "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._scores)}
        return {**item, "role": "assistant", "content": [part]}

    def _place(self) -> Document:
        return {"item_id": self._item_id(), "output_index": len(self._done), "content_index": 0}

    def _item_id(self) -> str:
        """Of the open item, or else of the call that comes next."""
        prefix = {"reasoning": "rs", "message": "msg", None: "fc"}[self._open]
        return f"{prefix}_{self._first.id.removeprefix('resp_')}_{len(self._done)}"


def listed_input(items: Iterable[Document]) -> list[Document]:
    """Input items in their long form. Each id is its place, since those that a client gives may repeat."""
    listed = []
    for place, given in enumerate(items):
        item = given | {"id": f"item_{place}", "type": given.get("type") or "message", "status": "completed"}
        if item["type"] == "message" and isinstance(text := item.get("content"), str):
            said = {"type": "output_text", "annotations": [], "logprobs": []}
            item["content"] = [(said if item["role"] == "assistant" else {"type": "input_text"}) | {"text": text}]
        listed.append(item)
    return listed


def owner_of(item_id: str) -> str:
    """The id of the response that has this item in its output."""
    return "resp_" + item_id.partition("_")[2].rpartition("_")[0]


def _plain_kind(piece: KeptPiece) -> str | None:
    """For a piece that only adds to one text."""
    if piece.logprob or piece.calls or bool(piece.reasoning) == bool(piece.content):
        return None
    return "reasoning" if piece.reasoning else "message"


def _echo(request: Document) -> Document:
    echo = {name: default if request.get(name) is None else request[name] for name, default in _ECHOED.items()}
    blank = {"parameters": None, "strict": False}
    tools = [blank | tool if tool.get("type") == "function" else tool for tool in request.get("tools") or ()]
    text = {"format": (request.get("text") or {}).get("format") or {"type": "text"}}
    asked = request.get("reasoning")  # which may be a bare switch
    reasoning = {"effort": asked.get("effort") if isinstance(asked, dict) else None, "summary": None}
    return echo | {"tools": tools, "text": text, "reasoning": reasoning, "truncation": "disabled"}


def _usage(answer: KeptAnswer) -> Document:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": answer.tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.tokens,
    }
