"""What OpenAI's chat completions and raw completions share: `choices`, their chunks, usage and errors.

Each makes the pieces of a stream. A whole reply is those pieces joined, so the two cannot disagree.
"""

import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from deltafin.server.body import Fields
from deltafin.server.errors import ApiError
from deltafin.server.events import Document, Encoder, Event, Finished, Started, Usage, Wrote
from deltafin.server.parsing import ParsedRequest

Piece = dict[str, Any]  # one entry of a chunk's `choices`, less its index and finish_reason

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def openai_error(error: ApiError) -> Document:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def read_max_tokens(body: Fields, default: int | None = None) -> int | None:
    limits = (body.integer("max_completion_tokens", 0), body.integer("max_tokens", 0), default)
    return next((limit for limit in limits if limit is not None), None)


def read_include_usage(body: Fields) -> bool:
    options = body.child("stream_options")
    options.skip("include_obfuscation")
    return options.flag("include_usage")


class ChoicesEncoder(Encoder):
    whole_object: str
    chunk_object: str

    def __init__(self, parsed: ParsedRequest, include_usage: bool) -> None:
        self._parsed, self._include_usage = parsed, include_usage
        self._created = int(time.time())
        self._pieces: list[list[Piece]] = [[] for _ in parsed.requests]
        self._reasons: dict[int, str] = {}  # of the choices that have finished
        self._usage: Document | None = None

    def take(self, event: Event) -> list[Document]:
        if isinstance(event, Finished):
            return self._finish(event)
        piece = self._opening(event) if isinstance(event, Started) else self._piece(event)
        if piece and not self._parsed.stream:
            self._pieces[event.choice].append(piece)
        return [self._chunk(event.choice, piece)] if piece else []

    def whole(self) -> Document:
        choices = [
            {"index": index, **self._join(index, pieces), "finish_reason": self._reasons[index]}
            for index, pieces in enumerate(self._pieces)
        ]
        return self._document(self.whole_object, choices) | {"usage": self._usage}

    def keep_alive(self) -> list[Document]:
        index = next(index for index in range(len(self._pieces)) if index not in self._reasons)
        return [self._chunk(index, self._empty_piece(index))]

    def failure(self, error: ApiError) -> list[Document]:
        return [openai_error(error)]

    def closing(self, documents: Iterable[Document]) -> bytes:
        return self.frame(documents) + b"data: [DONE]\n\n"

    def _finish(self, event: Finished) -> list[Document]:
        self._reasons[event.choice], self._usage = self._finish_reason(event.reason), _usage(event.usage)
        chunks = [self._chunk(event.choice, self._empty_piece(event.choice), self._reasons[event.choice])]
        if event.last and self._include_usage:
            chunks.append(self._document(self.chunk_object, []) | {"usage": self._usage})
        return chunks

    def _chunk(self, index: int, piece: Piece, finish_reason: str | None = None) -> Document:
        chunk = self._document(self.chunk_object, [{"index": index, **piece, "finish_reason": finish_reason}])
        return chunk | {"usage": None} if self._include_usage else chunk

    def _document(self, kind: str, choices: list[Document]) -> Document:
        parsed = self._parsed
        return {"id": parsed.id, "object": kind, "created": self._created, "model": parsed.model, "choices": choices}

    def _join_logprobs(self, index: int, pieces: list[Piece], lists: Document) -> Document | None:
        for piece in pieces:
            for key, values in (piece["logprobs"] or {}).items():
                if values:
                    lists[key] += values
        return None if self._parsed.requests[index].top_logprobs is None else lists

    def _finish_reason(self, reason: str) -> str:
        return reason

    @abstractmethod
    def _opening(self, event: Started) -> Piece | None: ...

    @abstractmethod
    def _piece(self, event: Wrote) -> Piece | None: ...

    @abstractmethod
    def _empty_piece(self, index: int) -> Piece: ...

    @abstractmethod
    def _join(self, index: int, pieces: list[Piece]) -> Document: ...


def _usage(usage: Usage) -> Document:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.new,
        "total_tokens": usage.prompt + usage.new,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
