"""`/v1/chat/completions`. `chat_request` reads its conversation."""

import uuid
from collections import Counter
from functools import partial
from typing import Any

from deltafin.errors import InputError
from deltafin.server.body import Fields
from deltafin.server.dialects.chat_request import read_conversation, uses_legacy_functions
from deltafin.server.dialects.choices import ChoicesEncoder, Piece, openai_error, read_include_usage, read_max_tokens
from deltafin.server.dialects.dialect import Dialect
from deltafin.server.dialects.logprobs import chat_logprobs
from deltafin.server.events import Document, Started, Wrote
from deltafin.server.parsing import MAX_TOP_LOGPROBS, ParsedRequest, RequestParser, read_samples, read_stop
from deltafin.text.reply import ToolCall
from deltafin.text.tokenizer import Tokenizer


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    body.skip("store", "prediction")
    top, logprobs = body.integer("top_logprobs", 0, MAX_TOP_LOGPROBS), body.flag("logprobs")
    if top and not logprobs:
        raise InputError("`top_logprobs` needs `logprobs`; set that to true.", "top_logprobs")
    request = parser.request(body, read_max_tokens(body), (top or 0) if logprobs else None)
    turn = parser.turn(request, read_conversation(body), "messages", read_stop(body))
    requests, samples = read_samples(body, [turn.request])
    kind = _LegacyEncoder if uses_legacy_functions(body) else _Encoder
    encoder = partial(kind, tokenizer=parser.tokenizer, include_usage=read_include_usage(body))
    answer_id, stream = f"chatcmpl-{uuid.uuid4().hex}", body.flag("stream")
    return ParsedRequest(answer_id, requests, turn.thinking, turn.stop, stream, encoder, parser.model, samples)


class _Encoder(ChoicesEncoder):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer, include_usage: bool) -> None:
        super().__init__(parsed, include_usage)
        self._tokenizer = tokenizer
        self._opened: set[int] = set()
        self._calls_made: Counter[int] = Counter()

    def _opening(self, event: Started) -> Piece | None:
        return None if event.choice in self._opened else self._empty_piece(event.choice)

    def _empty_piece(self, index: int) -> Piece:
        """Clients take the role from a choice's first chunk, which may be a keep-alive."""
        if index in self._opened:
            return _chat_piece()
        self._opened.add(index)
        return _chat_piece(role="assistant", content="")

    def _piece(self, event: Wrote) -> Piece | None:
        delta = event.delta
        news = {key: text for key, text in (("reasoning_content", delta.reasoning), ("content", delta.content)) if text}
        calls = self._calls(delta.calls, self._calls_made[event.choice]) if delta.calls else {}
        self._calls_made[event.choice] += len(delta.calls)
        logprobs = chat_logprobs(self._tokenizer, delta.token)
        return _chat_piece(logprobs, **news, **calls) if logprobs or news or calls else None

    def _calls(self, calls: list[ToolCall], first_index: int) -> Document:
        entries = [{"id": call.id, "type": "function", "function": _function(call)} for call in calls]
        return {"tool_calls": [{"index": index, **entry} for index, entry in enumerate(entries, first_index)]}

    def _join(self, index: int, pieces: list[Piece]) -> Document:
        deltas = [piece["delta"] for piece in pieces]
        message: Document = {"role": "assistant", "refusal": None}
        for key in ("content", "reasoning_content"):
            message[key] = "".join(delta[key] or "" for delta in deltas)
        if self._calls_made[index]:
            message |= self._joined_calls(deltas) | {"content": message["content"] or None}
        return {"message": message, "logprobs": self._join_logprobs(index, pieces, {"content": [], "refusal": None})}

    def _joined_calls(self, deltas: list[Document]) -> Document:
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        return {"tool_calls": [{key: call[key] for key in ("id", "type", "function")} for call in calls]}


class _LegacyEncoder(_Encoder):
    """For a request with `functions`, whose reply is held to one call."""

    def _calls(self, calls: list[ToolCall], first_index: int) -> Document:
        return {"function_call": _function(calls[0])}

    def _joined_calls(self, deltas: list[Document]) -> Document:
        return {"function_call": next(delta["function_call"] for delta in deltas if "function_call" in delta)}

    def _finish_reason(self, reason: str) -> str:
        return "function_call" if reason == "tool_calls" else reason


def _function(call: ToolCall) -> Document:
    return {"name": call.name, "arguments": call.arguments}


def _chat_piece(logprobs: Document | None = None, **delta: Any) -> Piece:
    """`reasoning_content` is always there, because OpenAI's SDK raises on reading an extra field that is absent."""
    return {"delta": {"content": None, "reasoning_content": None, **delta}, "logprobs": logprobs}


DIALECT = Dialect("/v1/chat/completions", parse, openai_error)
