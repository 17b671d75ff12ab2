"""`/v1/messages`, Anthropic's API. `messages_request` reads its conversation.

The blocks of a whole reply are built by the steps that make a stream's events, so the two cannot disagree.
"""

import contextlib
import json
import uuid
from functools import partial
from typing import Any

from deltafin.engine.reply import Delta
from deltafin.server.body import Fields, to_json
from deltafin.server.dialects.dialect import Dialect
from deltafin.server.dialects.messages_request import read_conversation, signature
from deltafin.server.errors import ApiError
from deltafin.server.events import Document, Encoder, Event, Finished, Started, Usage
from deltafin.server.parsing import ParsedRequest, RequestParser, read_stop
from deltafin.text.reply import ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_DELTAS = {  # for each kind of block, its deltas' type and the key of their text
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    body.skip("inference_geo", "speed")
    request = parser.request(body, body.integer("max_tokens", 0))
    conversation = read_conversation(body)
    turn = parser.turn(request, conversation, "messages", read_stop(body, "stop_sequences"))
    first = "thinking" if turn.thinking else None if conversation.choice.mode in ("required", "named") else "text"
    encoder = partial(_Encoder, first_kind=first, hide_reasoning=body.child("thinking").text("display") == "omitted")
    answer_id, stream = f"msg_{uuid.uuid4().hex}", body.flag("stream")
    return ParsedRequest(answer_id, [turn.request], turn.thinking, turn.stop, stream, encoder, parser.model)


def count_tokens(parser: RequestParser, body: Fields) -> Document:
    return {"input_tokens": len(parser.tokens(read_conversation(body)))}


def anthropic_error(error: ApiError) -> Document:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Anthropic's errors have no code, so clients know this one by these words, and then shorten the conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


class _Encoder(Encoder):
    def __init__(self, parsed: ParsedRequest, first_kind: str | None, hide_reasoning: bool) -> None:
        self._first_kind = first_kind  # of the block that a keep-alive may open; None if a call must come first
        self._parsed, self._hide_reasoning = parsed, hide_reasoning
        self._usage = Usage(prompt=len(parsed.requests[0].prompt))
        self._ending: Document = {"stop_reason": None, "stop_sequence": None}
        self._begun = False
        self._blocks: list[Document] = []  # the last is still open, until the reply ends
        self._pieces: list[str] = []  # of the open block's text

    def take(self, event: Event) -> list[Document]:
        if isinstance(event, Started):
            self._usage = Usage(self._usage.prompt, event.cached_tokens)
            return self._begin()
        return self._finish(event) if isinstance(event, Finished) else self._write(event.delta)

    def whole(self) -> Document:
        head = {"id": self._parsed.id, "type": "message", "role": "assistant", "model": self._parsed.model}
        return {**head, "content": list(self._blocks), **self._ending, "usage": _usage(self._usage)}

    def keep_alive(self) -> list[Document]:
        """Claude Code gives up after ten minutes of pings alone, so the open block also gets an empty delta."""
        events = self._begin()
        if not self._blocks and self._first_kind:
            events += self._open(_empty_block(self._first_kind))
        return [*events, {"type": "ping"}, *([self._delta("")] if self._blocks else [])]

    def failure(self, error: ApiError) -> list[Document]:
        return [anthropic_error(error)]

    def _begin(self) -> list[Document]:
        begun, self._begun = self._begun, True
        return [] if begun else [{"type": "message_start", "message": self.whole()}]

    def _write(self, delta: Delta) -> list[Document]:
        events = self._add("thinking", delta.reasoning) + self._add("text", delta.content)
        for call in delta.calls:
            events += self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = arguments = _input(call)
            events.append(self._delta(to_json(arguments).decode()))
        return events

    def _add(self, kind: str, text: str) -> list[Document]:
        if not text:
            return []
        events = [] if self._blocks and self._blocks[-1]["type"] == kind else self._open(_empty_block(kind))
        self._pieces.append(text)
        return events if kind == "thinking" and self._hide_reasoning else [*events, self._delta(text)]

    def _open(self, block: Document) -> list[Document]:
        events = self._close()
        self._blocks.append(dict(block))
        return [*events, self._event("start", content_block=block)]

    def _close(self) -> list[Document]:
        if not self._blocks:
            return []
        block, text, self._pieces, events = self._blocks[-1], "".join(self._pieces), [], []
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            shown, hidden = ("", text) if self._hide_reasoning else (text, "")
            block |= {"thinking": shown, "signature": signature(hidden)}
            events.append(self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]}))
        return [*events, self._event("stop")]

    def _delta(self, text: str) -> Document:
        kind, key = _DELTAS[self._blocks[-1]["type"]]
        return self._event("delta", delta={"type": kind, key: text})

    def _finish(self, event: Finished) -> list[Document]:
        self._usage = event.usage
        self._ending = {"stop_reason": self._stop_reason(event), "stop_sequence": event.stop_string}
        ending = {"type": "message_delta", "delta": self._ending, "usage": _usage(event.usage)}
        return [*self._close(), ending, {"type": "message_stop"}]

    def _stop_reason(self, event: Finished) -> str:
        if event.stop_string is not None:
            return "stop_sequence"
        if event.reason == "length":
            at_limit = event.usage.new == self._parsed.requests[0].max_new
            return "max_tokens" if at_limit else "model_context_window_exceeded"
        return "tool_use" if event.reason == "tool_calls" else "end_turn"

    def _event(self, step: str, **fields: Any) -> Document:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}


def _empty_block(kind: str) -> Document:
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})


def _input(call: ToolCall) -> Document:
    """This API has only objects. Anything else that the model wrote is handed on as text, for the tool to refuse."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(call.arguments, strict=False), dict):
            to_json(value)  # 1e999 is JSON, and no float
            return value
    return {"INVALID_JSON": call.arguments}


def _usage(usage: Usage) -> Document:
    """Here `input_tokens` leaves out those that were reused."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.new,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


DIALECT = Dialect("/v1/messages", parse, anthropic_error)
