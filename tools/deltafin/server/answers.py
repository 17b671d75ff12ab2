"""The sequences of one request, and the reply that their tokens become, on the model's thread.

Each route makes the pieces of a stream. A whole reply is those pieces joined, so the two cannot disagree.
"""

import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from deltafin.engine.reply import Delta, Reply
from deltafin.engine.request import Progress, Request, Token
from deltafin.engine.sequence import Listener, Sequence
from deltafin.errors import Cancelled
from deltafin.server.body import to_json
from deltafin.server.logprobs import CompletionLogprobs, chat_logprobs
from deltafin.server.parsing import ParsedRequest
from deltafin.text.tokenizer import Tokenizer

Piece = dict[str, Any]  # one entry of a chunk's `choices`


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Answer:
    """Set `send` and `on_end`, and submit its `sequences`. If one of them fails, the others are cancelled."""

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer, cancel: threading.Event | None = None) -> None:
        self.parsed, self.tokenizer = parsed, tokenizer
        self._kind = _CompletionChoice if parsed.thinking is None else _ChatChoice
        self.id = f"{self._kind.id_prefix}-{uuid.uuid4().hex}"
        self.send: Callable[[bytes], None] = lambda chunk: None  # takes a stream's chunks, up to its `ending`
        self.on_end: Callable[[Answer], None] = lambda answer: None
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.error: BaseException | None = None
        self._created = int(time.time())
        self._choices = [self._kind(self, index, request, cancel) for index, request in enumerate(parsed.requests)]
        self.sequences = [choice.sequence for choice in self._choices]
        self._unfinished = len(self._choices)
        self._last_chunk = b""

    def cancel(self) -> None:
        for sequence in self.sequences:
            sequence.cancel()

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        prompts = self.sequences[:: self.parsed.samples]
        prompt_tokens = sum(len(sequence.request.prompt) for sequence in prompts)
        new_tokens = sum(len(sequence.reply) for sequence in self.sequences)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.stats.reused_tokens for sequence in prompts)},
        }

    def whole(self) -> dict[str, Any]:
        """The reply to a request that is not streamed."""
        return self._document(self._kind.whole_object, [choice.joined() for choice in self._choices], self.usage())

    def ending(self) -> bytes:
        """The bytes that are left to send. They are held back so that the caller can free the request's place first."""
        if not self.parsed.stream:
            return to_json(self.whole())
        usage = [self._document(self._kind.chunk_object, [], self.usage())] if self.parsed.include_usage else []
        return self._last_chunk + b"".join(map(event, [*map(to_json, usage), b"[DONE]"]))

    def chunk(self, index: int, piece: Piece, finish_reason: str | None = None) -> bytes:
        choice = {"index": index, **piece, "finish_reason": finish_reason}
        document = self._document(self._kind.chunk_object, [choice], None)
        if not self.parsed.include_usage:
            del document["usage"]
        return event(to_json(document))

    def choice_ended(self, last_chunk: bytes, error: BaseException | None) -> None:
        self._unfinished -= 1
        if error is not None and self.error is None:
            self.cancel()
        if error is not None and isinstance(self.error, Cancelled | None):
            self.error = error
        if not self._unfinished:
            self._last_chunk = last_chunk
            self.on_end(self)
        elif last_chunk:
            self.send(last_chunk)

    def _document(self, kind: str, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> dict[str, Any]:
        head = {"id": self.id, "object": kind, "created": self._created, "model": self.parsed.model}
        return {**head, "choices": choices, "usage": usage}


class _Choice(Listener, ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, answer: Answer, index: int, request: Request, cancel: threading.Event | None) -> None:
        self.sequence = Sequence(request, self, cancel)
        self._answer, self._index, self._tokenizer = answer, index, answer.tokenizer
        self._reply = Reply(answer.tokenizer, answer.parsed.thinking, answer.parsed.stop)
        self._pieces: list[Piece] = []
        self._opened = False

    def on_progress(self, progress: Progress) -> None:
        self._answer.on_progress(progress)

    def on_token(self, token: Token) -> bool:
        self._emit(self._reply.feed(token))
        return self._reply.stopped

    def on_end(self, sequence: Sequence) -> None:
        last_chunk, error = b"", sequence.error
        try:
            held_back = self._reply.finish(sequence.finish_reason)
            if error is None or held_back:
                self._emit(held_back)
            if error is None and self._answer.parsed.stream:
                last_chunk = self._answer.chunk(self._index, self._empty_piece(), self._reply.finish_reason)
        except Exception as failure:  # the client must hear of the end in any case
            error = failure
        self._answer.choice_ended(last_chunk, error)

    def joined(self) -> dict[str, Any]:
        return {"index": self._index, **self._join(self._pieces), "finish_reason": self._reply.finish_reason}

    def _emit(self, delta: Delta | None) -> None:
        """Nothing goes out before the prefill has ended, so that a failure in it may still get a status of its own."""
        opening, self._opened = None if self._opened else self._opening(), True
        for piece in filter(None, (opening, self._piece(delta) if delta else None)):
            if self._answer.parsed.stream:
                self._answer.send(self._answer.chunk(self._index, piece))
            else:
                self._pieces.append(piece)

    def _join_logprobs(self, pieces: list[Piece], lists: dict[str, list[Any]]) -> dict[str, Any] | None:
        for piece in pieces:
            for key, values in (piece["logprobs"] or {}).items():
                lists[key] += values
        return None if self.sequence.request.top_logprobs is None else lists

    @abstractmethod
    def _opening(self) -> Piece | None: ...

    @abstractmethod
    def _piece(self, delta: Delta) -> Piece | None: ...

    @abstractmethod
    def _empty_piece(self) -> Piece: ...

    @abstractmethod
    def _join(self, pieces: list[Piece]) -> dict[str, Any]: ...


class _ChatChoice(_Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening(self) -> Piece:
        return _chat_piece(role="assistant", content="")

    def _piece(self, delta: Delta) -> Piece | None:
        calls = [
            {"index": index, "id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for index, c in enumerate(delta.calls, len(self._reply.tool_calls) - len(delta.calls))
        ]
        parts = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": calls}
        news, logprobs = (
            {key: value for key, value in parts.items() if value},
            chat_logprobs(self._tokenizer, delta.token),
        )
        return _chat_piece(logprobs, **news) if logprobs or news else None

    def _empty_piece(self) -> Piece:
        return _chat_piece()

    def _join(self, pieces: list[Piece]) -> dict[str, Any]:
        deltas = [piece["delta"] for piece in pieces]
        message: dict[str, Any] = {"role": "assistant"}
        for key in ("content", "reasoning_content"):
            message[key] = "".join(delta[key] or "" for delta in deltas)
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": self._join_logprobs(pieces, {"content": []})}


class _CompletionChoice(_Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _opening(self) -> Piece | None:
        request, self._scores = self.sequence.request, CompletionLogprobs(self._tokenizer)
        ids = request.prompt.ids
        known = self.sequence.journal.prompt_scores if request.score_prompt else [None] * (len(ids) - 1)
        prompt = [Token(*pair) for pair in zip(ids, [None, *known], strict=True)]
        echo = self._text_piece(self._tokenizer.decode(ids), prompt)  # offsets count the prompt, echoed or not
        return echo if self._answer.parsed.echo else None

    def _piece(self, delta: Delta) -> Piece | None:
        has_news = delta.content or (delta.token and delta.token.score)
        return self._text_piece(delta.content, [delta.token] if delta.token else []) if has_news else None

    def _text_piece(self, text: str, tokens: list[Token]) -> Piece:
        wanted = self.sequence.request.top_logprobs is not None
        return {"text": text, "logprobs": self._scores.take(tokens) if wanted else None}

    def _empty_piece(self) -> Piece:
        return {"text": "", "logprobs": None}

    def _join(self, pieces: list[Piece]) -> dict[str, Any]:
        logprobs = self._join_logprobs(pieces, CompletionLogprobs(self._tokenizer).take([]))
        return {"text": "".join(piece["text"] for piece in pieces), "logprobs": logprobs}


def _chat_piece(logprobs: dict[str, Any] | None = None, **delta: Any) -> Piece:
    """`reasoning_content` is always there, because OpenAI's SDK raises on reading an extra field that is absent."""
    return {"delta": {"content": None, "reasoning_content": None, **delta}, "logprobs": logprobs}
