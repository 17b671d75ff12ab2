"""`/v1/completions`: raw text or token ids, continued or scored. Chat completions share its `choices` and usage."""

import codecs
import copy
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from deltafin.engine.request import Score, Token
from deltafin.errors import InputError
from deltafin.protocol import options
from deltafin.protocol.body import Document, Fields
from deltafin.protocol.dialect import Dialect
from deltafin.protocol.errors import ApiError, openai_error
from deltafin.protocol.events import Encoder, Event, Finished, Started, Usage, Wrote
from deltafin.protocol.parsing import ParsedRequest, RequestParser
from deltafin.text.tokenizer import Tokenizer

DEFAULT_TOKENS = 256  # raw text has no natural end
_LEAST = -9999.0  # how OpenAI writes "impossible", since JSON has no infinity


def parse(parser: RequestParser, body: Fields) -> ParsedRequest:
    if body.text("suffix"):
        raise InputError("`suffix` is not supported, because K3 does not fill in text; leave it out.", "suffix")
    echo, top = body.flag("echo"), body.integer("logprobs", 0, options.MAX_TOP_LOGPROBS)
    request = replace(options.request(parser, body, top, DEFAULT_TOKENS), score_prompt=echo and top is not None)
    prompts = [parser.with_prompt(request, ids, "prompt") for ids in read_prompts(body, parser)]
    encoder = partial(_CompletionEncoder, parser=parser, include_usage=read_include_usage(body), echo=echo)
    return options.with_samples(ParsedRequest(prompts, stop=options.stop(body), make_encoder=encoder), body)


def read_prompts(body: Fields, parser: RequestParser) -> list[list[int]]:
    given, wanted = body.get("prompt"), "a string, a list of token ids, or a list of either"
    several = isinstance(given, list) and given and isinstance(given[0], (str, list))
    if several and len(given) > options.MAX_CHOICES:
        body.refuse("prompt", f"at most {options.MAX_CHOICES} prompts")
    return [
        parser.tokenizer.encode(each, special=True) if isinstance(each, str) else read_ids(body, "prompt", each, wanted)
        for each in (given if several else [given])
    ]


def read_ids(body: Fields, name: str, ids: Any, wanted: str) -> list[int]:
    if not isinstance(ids, list) or not all(type(item) is int for item in ids):
        body.refuse(name, wanted)
    return ids


def read_include_usage(body: Fields) -> bool:
    stream_options = body.child("stream_options")
    stream_options.skip("include_obfuscation")
    return stream_options.flag("include_usage")


class ChoicesEncoder(Encoder):
    """A *piece* is an entry of a chunk's `choices`, less its index and its finish_reason."""

    whole_object: str
    chunk_object: str
    no_logprobs: Document  # the `logprobs` of a choice with no token

    def __init__(self, parsed: ParsedRequest, parser: RequestParser, include_usage: bool) -> None:
        self._parsed, self._tokenizer, self._include_usage = parsed, parser.tokenizer, include_usage
        self._created, self._usage = int(time.time()), Usage()
        self._logprobs = [copy.deepcopy(self.no_logprobs) for _ in parsed.requests]  # joined, for a whole reply
        self._finished: dict[int, Document] = {}  # as a whole reply has them

    @abstractmethod
    def _first_piece(self, event: Started) -> Document | None: ...

    @abstractmethod
    def _next_piece(self, event: Wrote) -> Document | None: ...

    @abstractmethod
    def _empty_piece(self, index: int) -> Document: ...

    @abstractmethod
    def _whole_choice(self, event: Finished) -> tuple[Document, str]:
        """Its text or message, and its finish_reason."""

    def take(self, event: Event) -> list[Document]:
        if isinstance(event, Finished):
            return self._finish(event)
        piece = self._first_piece(event) if isinstance(event, Started) else self._next_piece(event)
        if piece is None:
            return []
        if piece["logprobs"] and not self._parsed.stream:
            for key, values in piece["logprobs"].items():
                if values:
                    self._logprobs[event.choice][key] += values
        return [self._chunk(event.choice, piece)]

    def whole(self) -> Document:
        choices = [self._finished[index] for index in sorted(self._finished)]
        return self._document(self.whole_object, choices) | {"usage": _usage(self._usage)}

    def keep_alive(self) -> list[Document]:
        index = next(index for index in range(len(self._parsed.requests)) if index not in self._finished)
        return [self._chunk(index, self._empty_piece(index))]

    def failure(self, error: ApiError) -> list[Document]:
        return [openai_error(error)]

    def closing(self, documents: Iterable[Document]) -> bytes:
        return self.frame(documents) + b"data: [DONE]\n\n"

    def _finish(self, event: Finished) -> list[Document]:
        index, self._usage = event.choice, event.usage
        said, reason = self._whole_choice(event)
        logprobs = None if self._parsed.requests[index].top_logprobs is None else self._logprobs[index]
        self._finished[index] = {"index": index, **said, "logprobs": logprobs, "finish_reason": reason}
        chunks = [self._chunk(index, self._empty_piece(index), reason)]
        if event.last and self._include_usage:
            chunks.append(self._document(self.chunk_object, []) | {"usage": _usage(event.usage)})
        return chunks

    def _chunk(self, index: int, piece: Document, finish_reason: str | None = None) -> Document:
        chunk = self._document(self.chunk_object, [{"index": index, **piece, "finish_reason": finish_reason}])
        return chunk | {"usage": None} if self._include_usage else chunk

    def _document(self, kind: str, choices: list[Document]) -> Document:
        parsed = self._parsed
        return {"id": parsed.id, "object": kind, "created": self._created, "model": parsed.model, "choices": choices}


class _CompletionEncoder(ChoicesEncoder):
    whole_object = chunk_object = "text_completion"
    no_logprobs: Document = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def __init__(self, parsed: ParsedRequest, parser: RequestParser, include_usage: bool, echo: bool) -> None:
        super().__init__(parsed, parser, include_usage)
        self._echo = echo
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in parsed.requests]
        self._offsets = [0] * len(parsed.requests)  # of each choice's next token. The prompt counts, echoed or not.

    def _first_piece(self, event: Started) -> Document | None:
        ids = self._parsed.requests[event.choice].prompt.ids
        known: Sequence[Score | None] = event.prompt_scores or [None] * (len(ids) - 1)
        logprobs = self._scores(event.choice, (Token(*pair) for pair in zip(ids, [None, *known], strict=True)))
        return {"text": self._tokenizer.decode(ids), "logprobs": logprobs} if self._echo else None

    def _next_piece(self, event: Wrote) -> Document | None:
        text, tokens = event.delta.content, [event.delta.token] if event.delta.token else []
        has_news = text or any(token.score for token in tokens)
        return {"text": text, "logprobs": self._scores(event.choice, tokens)} if has_news else None

    def _empty_piece(self, index: int) -> Document:
        return {"text": "", "logprobs": None}

    def _whole_choice(self, event: Finished) -> tuple[Document, str]:
        prompt = self._tokenizer.decode(self._parsed.requests[event.choice].prompt.ids) if self._echo else ""
        return {"text": prompt + event.reply.content}, event.reason

    def _scores(self, index: int, tokens: Iterable[Token]) -> Document | None:
        """As at OpenAI, a token is listed among its `top_logprobs` even when it is not one of the likeliest."""
        if self._parsed.requests[index].top_logprobs is None:
            return None
        lists: Document = {key: [] for key in self.no_logprobs}
        for token in tokens:
            piece, score = self._tokenizer.token_bytes(token.id), token.score
            candidates = [*score.top, (token.id, score.logprob)] if score else []
            top = {_label(self._tokenizer.token_bytes(other)): max(logprob, _LEAST) for other, logprob in candidates}
            lists["tokens"].append(_label(piece))
            lists["token_logprobs"].append(max(score.logprob, _LEAST) if score else None)
            lists["top_logprobs"].append(top or None)
            lists["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].decode(piece))
        return lists


def chat_logprob(tokenizer: Tokenizer, token: Token | None) -> Document | None:
    """A token's scores as chat completions and the Responses API list them, if it has any."""
    if token is None or token.score is None:
        return None

    def entry(token_id: int, logprob: float) -> Document:
        piece = tokenizer.token_bytes(token_id)
        return {"token": _label(piece), "logprob": max(logprob, _LEAST), "bytes": list(piece)}

    return entry(token.id, token.score.logprob) | {"top_logprobs": [entry(*candidate) for candidate in token.score.top]}


def _label(piece: bytes) -> str:
    """A token that is part of a character gets a name of its own, so that two of them never share a key."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _usage(usage: Usage) -> Document:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.new,
        "total_tokens": usage.prompt + usage.new,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


DIALECT = Dialect("/v1/completions", "cmpl-", parse, openai_error)
