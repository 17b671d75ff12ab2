"""An order becomes the bytes of a reply, on the model's thread.

Each route makes the pieces of a stream. A whole reply is those pieces joined, so the two cannot disagree.
"""

import itertools
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from deltafin.engine.reply import Delta, Reply
from deltafin.engine.request import Progress, Request, Token
from deltafin.server import MODEL_ID
from deltafin.server.logprobs import CompletionLogprobs, chat_logprobs
from deltafin.server.orders import Order
from deltafin.server.problems import to_json
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

Piece = dict[str, Any]  # one entry of a chunk's `choices`


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class Answer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, tokenizer: Tokenizer) -> None:
        self.order = order
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self.prompt_tokens = sum(len(request.prompt_ids) for request in order.requests)
        self.cached_tokens = 0
        self.new_tokens = 0
        self._tokenizer = tokenizer
        self._created = int(time.time())

    def write(
        self,
        engine: "Engine",
        cancel: threading.Event,
        on_progress: Callable[[Progress], None],
        send: Callable[[bytes], None],
    ) -> bytes:
        """Generate every choice and `send` a stream's chunks.

        The reply's ending is returned, not sent, so that the caller can free the slot first.
        """
        order, choices, ending = self.order, [], b""
        for index, request in enumerate(order.requests):
            if ending:
                send(ending)
            pieces = []
            with Reply(engine, self._tokenizer, request, order.thinking, order.stop, cancel, on_progress) as reply:
                for piece in self._pieces(request, reply):
                    if order.stream:
                        send(self._chunk(index, piece))
                    else:
                        pieces.append(piece)
            self.new_tokens += len(reply.ids)
            self.cached_tokens += reply.generation.stats.reused_tokens
            if order.stream:
                ending = self._chunk(index, self._empty_piece(), reply.finish_reason)
            else:
                choices.append({"index": index, **self._join(request, pieces), "finish_reason": reply.finish_reason})
        if not order.stream:
            return self._document(self.whole_object, choices, usage=self._usage())
        if order.include_usage:
            ending += event(self._document(self.chunk_object, [], usage=self._usage()))
        return ending + event(b"[DONE]")

    @abstractmethod
    def _pieces(self, request: Request, reply: Reply) -> Iterator[Piece]: ...

    @abstractmethod
    def _empty_piece(self) -> Piece: ...

    @abstractmethod
    def _join(self, request: Request, pieces: Sequence[Piece]) -> dict[str, Any]: ...

    def _chunk(self, index: int, piece: Piece, finish_reason: str | None = None) -> bytes:
        choice = {"index": index, **piece, "finish_reason": finish_reason}
        usage = {"usage": None} if self.order.include_usage else {}
        return event(self._document(self.chunk_object, [choice], **usage))

    def _document(self, kind: str, choices: list[dict[str, Any]], **more: Any) -> bytes:
        head = {"id": self.id, "object": kind, "created": self._created, "model": MODEL_ID}
        return to_json({**head, "choices": choices, **more})

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": self.prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _pieces(self, request: Request, reply: Reply) -> Iterator[Piece]:
        deltas, calls_sent = _started(iter(reply)), 0
        yield _chat_piece(role="assistant", content="")
        for delta in deltas:
            calls = [
                {"index": index, "id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for index, c in enumerate(delta.calls, calls_sent)
            ]
            calls_sent += len(calls)
            news = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": calls}
            logprobs = chat_logprobs(self._tokenizer, delta.token)
            if logprobs or any(news.values()):
                yield _chat_piece(logprobs, **{key: value for key, value in news.items() if value})

    def _empty_piece(self) -> Piece:
        return _chat_piece()

    def _join(self, request: Request, pieces: Sequence[Piece]) -> dict[str, Any]:
        deltas = [piece["delta"] for piece in pieces]
        message: dict[str, Any] = {"role": "assistant"}
        for key in ("content", "reasoning_content"):
            message[key] = "".join(delta[key] or "" for delta in deltas)
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": _join_logprobs(request, pieces, {"content": []})}


class CompletionAnswer(Answer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _pieces(self, request: Request, reply: Reply) -> Iterator[Piece]:
        scores = CompletionLogprobs(self._tokenizer)

        def piece(text: str, tokens: Sequence[Token]) -> Piece:
            return {"text": text, "logprobs": None if request.top_logprobs is None else scores.take(tokens)}

        deltas = _started(iter(reply))
        known = reply.generation.prompt_scores if request.score_prompt else [None] * (len(request.prompt_ids) - 1)
        prompt = [Token(*pair) for pair in zip(request.prompt_ids, [None, *known], strict=True)]
        echo = piece(self._tokenizer.decode(request.prompt_ids), prompt)  # offsets count the prompt, echoed or not
        if self.order.echo:
            yield echo
        for delta in deltas:
            if delta.content or (delta.token and delta.token.score):
                yield piece(delta.content, [delta.token] if delta.token else [])

    def _empty_piece(self) -> Piece:
        return {"text": "", "logprobs": None}

    def _join(self, request: Request, pieces: Sequence[Piece]) -> dict[str, Any]:
        logprobs = _join_logprobs(request, pieces, CompletionLogprobs(self._tokenizer).take([]))
        return {"text": "".join(piece["text"] for piece in pieces), "logprobs": logprobs}


def _started(deltas: Iterator[Delta]) -> Iterator[Delta]:
    """Run the prefill now: it completes the prompt's scores, and a failure in it may still get a status of its own."""
    return itertools.chain(list(itertools.islice(deltas, 1)), deltas)


def _chat_piece(logprobs: dict[str, Any] | None = None, **delta: Any) -> Piece:
    """`reasoning_content` is always there, because OpenAI's SDK raises on reading an extra field that is absent."""
    return {"delta": {"content": None, "reasoning_content": None, **delta}, "logprobs": logprobs}


def _join_logprobs(request: Request, pieces: Sequence[Piece], lists: dict[str, list[Any]]) -> dict[str, Any] | None:
    for piece in pieces:
        for key, values in (piece["logprobs"] or {}).items():
            lists[key] += values
    return None if request.top_logprobs is None else lists
