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


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    body.skip("inference_geo", "speed")
    request = parser.request(body, body.integer("max_tokens", 0))
    turn = parser.turn(request, read_conversation(body), "messages", read_stop(body, "stop_sequences"))
    encoder = partial(_Encoder, hide_reasoning=body.child("thinking").text("display") == "omitted")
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
    def __init__(self, parsed: ParsedRequest, hide_reasoning: bool) -> None:
        self._parsed, self._hide_reasoning = parsed, hide_reasoning
        self._usage = Usage(prompt=len(parsed.requests[0].prompt))
        self._ending: Document = {"stop_reason": None, "stop_sequence": None}
        self._begun = False
        self._blocks: list[Document] = []  # those that are closed
        self._open: str | None = None  # "thinking" or "text"
        self._pieces: list[str] = []  # of the open block

    def take(self, event: Event) -> list[Document]:
        if isinstance(event, Started):
            self._usage = Usage(self._usage.prompt, event.cached_tokens)
            return self._begin()
        return self._finish(event) if isinstance(event, Finished) else self._write(event.delta)

    def whole(self) -> Document:
        head = {"id": self._parsed.id, "type": "message", "role": "assistant", "model": self._parsed.model}
        return {**head, "content": list(self._blocks), **self._ending, "usage": _usage(self._usage)}

    def keep_alive(self) -> list[Document]:
        return [*self._begin(), {"type": "ping"}]

    def failure(self, error: ApiError) -> list[Document]:
        return [anthropic_error(error)]

    def _begin(self) -> list[Document]:
        begun, self._begun = self._begun, True
        return [] if begun else [{"type": "message_start", "message": self.whole()}]

    def _write(self, delta: Delta) -> list[Document]:
        events = self._add("thinking", delta.reasoning) + self._add("text", delta.content)
        for call in delta.calls:
            events += self._close() + self._call(call)
        return events

    def _add(self, kind: str, text: str) -> list[Document]:
        if not text:
            return []
        events = []
        if kind != self._open:
            events = [*self._close(), self._event("start", content_block=_block(kind, "", ""))]
            self._open = kind
        self._pieces.append(text)
        return (
            events
            if self._hides(kind)
            else [*events, self._event("delta", delta={"type": f"{kind}_delta", kind: text})]
        )

    def _close(self) -> list[Document]:
        if self._open is None:
            return []
        kind, text, self._open, self._pieces = self._open, "".join(self._pieces), None, []
        shown, hidden = ("", text) if self._hides(kind) else (text, "")
        signed = signature(hidden)
        events = [self._event("delta", delta={"type": "signature_delta", "signature": signed})] * (kind == "thinking")
        events.append(self._event("stop"))
        self._blocks.append(_block(kind, shown, signed))
        return events

    def _call(self, call: ToolCall) -> list[Document]:
        block, arguments = {"type": "tool_use", "id": call.id, "name": call.name}, _input(call)
        events = [
            self._event("start", content_block=block | {"input": {}}),
            self._event("delta", delta={"type": "input_json_delta", "partial_json": to_json(arguments).decode()}),
            self._event("stop"),
        ]
        self._blocks.append(block | {"input": arguments})
        return events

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

    def _hides(self, kind: str) -> bool:
        return self._hide_reasoning and kind == "thinking"

    def _event(self, step: str, **fields: Any) -> Document:
        return {"type": f"content_block_{step}", "index": len(self._blocks), **fields}


def _block(kind: str, text: str, signed: str) -> Document:
    return {"type": kind, kind: text} | ({"signature": signed} if kind == "thinking" else {})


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
