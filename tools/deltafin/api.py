"""The Python API: load a model, stream a completion or a chat, score a text. docs/python.md is its manual."""

import contextlib
import math
import operator
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from deltafin.engine.engine import Engine
from deltafin.engine.reply import Reply
from deltafin.engine.request import Request, Sampling
from deltafin.errors import DeltafinError, InputError
from deltafin.install.source import open_weights
from deltafin.settings import Settings, parse_path
from deltafin.text.chat import render_chat, with_k3_effort
from deltafin.text.tokenizer import Tokenizer


def load(
    folder: str | os.PathLike[str] | None = None, *, demo: bool = False, trust_remote_code: bool = False
) -> "Model":
    """The install under DELTAFIN_ROOT, a Hugging Face download in `folder`, or the toy. Reads the K3_* variables."""
    if demo and folder is not None:
        raise InputError("Give a folder or demo=True, not both.", "folder")
    settings = Settings.from_env()
    weights = open_weights(settings, None if folder is None else parse_path(os.fspath(folder)), demo)
    try:
        tokenizer = Tokenizer.load(weights.folder)
    except BaseException:
        weights.close()
        raise
    return Model(Engine(weights, settings, trust_remote_code), tokenizer)


@dataclass(frozen=True)
class Chunk:
    """New text. One of the two is usually empty."""

    reasoning: str
    content: str


@dataclass(frozen=True)
class Scores:
    ids: list[int]
    logprobs: list[float]  # natural logarithms, of ids[1:]: nothing predicts the first token

    @property
    def mean_nll(self) -> float:
        return -math.fsum(self.logprobs) / len(self.logprobs)

    @property
    def perplexity(self) -> float:
        return math.exp(self.mean_nll)


class Stream:
    """A reply that is computed as it is iterated. Its properties hold what has come so far."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._exits = contextlib.ExitStack()
        self._deltas = iter(self._exits.enter_context(reply))

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        try:
            delta = next(delta for delta in self._deltas if delta.reasoning or delta.content)
        except BaseException:  # the end of the reply, too
            self.close()
            raise
        return Chunk(delta.reasoning, delta.content)

    def wait(self) -> Self:
        """Compute the rest."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Give up on the rest. The same request later carries on from here."""
        self._deltas = iter(())
        self._exits.close()

    @property
    def ids(self) -> list[int]:
        return list(self._reply.ids)

    @property
    def reasoning(self) -> str:
        return self._reply.reasoning

    @property
    def content(self) -> str:
        return self._reply.content

    @property
    def finish_reason(self) -> str | None:
        return self._reply.finish_reason

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI message, with any `tool_calls`: append it to the messages for the next turn."""
        return self._reply.message()


class Model:
    """Made by `load`, for use on that thread. It computes one thing at a time: a new call closes the last stream."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._thread = threading.get_ident()
        self._stream: Stream | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._claim()
            self._closed = True
            self._engine.close()

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_new: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Stream:
        """Continue a text or token ids. Spellings such as <|sep|> in the text are control tokens."""
        ids = self._ids(prompt, "prompt", special=True)
        request = Request(ids, _limit(max_new), _sampling(temperature, top_p, seed), self._tokenizer.stop_ids)
        return self._start(request, None, stop)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        max_new: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Stream:
        """Answer OpenAI messages, or one user's message given as a string. All their text stays text."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {"messages": _listed(messages), "tools": _listed(tools), "reasoning_effort": reasoning_effort}
        prompt = render_chat(self._tokenizer, with_k3_effort(body))
        sampling = _sampling(temperature, top_p, seed)
        request = Request(prompt.ids, _limit(max_new), sampling, self._tokenizer.stop_ids, prompt.branch_points)
        return self._start(request, prompt.thinking, stop)

    def score(self, text: str | Sequence[int]) -> Scores:
        """The log-probability of each token of a plain text, or of token ids, given those before it."""
        request = Request(self._ids(text, "text", special=False), max_new=0, top_logprobs=0, score_prompt=True)
        if len(request.prompt_ids) < 2:
            raise InputError("Nothing predicts a text's first token; give at least two to score.", "text")
        self._engine.check(request)
        self._claim()
        with self._engine.generate(request) as generation:
            list(generation)
        return Scores(list(request.prompt_ids), [score.logprob for score in generation.prompt_scores])

    def _start(self, request: Request, thinking: bool | None, stop: str | Sequence[str]) -> Stream:
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise InputError("stop must be a string or a list of strings.", "stop")
        self._engine.check(request)
        self._claim()
        self._stream = Stream(Reply(self._engine, self._tokenizer, request, thinking, stops))
        return self._stream

    def _claim(self) -> None:
        if self._closed:
            raise DeltafinError("This model is closed; call deltafin.load() again.")
        if threading.get_ident() != self._thread:  # two threads on Apple's GPU end the process
            raise DeltafinError("This model was loaded on another thread; load, use and close it on one thread.")
        if self._stream:
            self._stream.close()

    def _ids(self, prompt: str | Sequence[int], field: str, special: bool) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, special)
        if not isinstance(prompt, bytes | bytearray):
            with contextlib.suppress(TypeError):
                return [operator.index(token_id) for token_id in prompt]
        raise InputError(f"{field} must be a string or a list of token ids.", field)


def _listed(items: Any) -> Any:
    return list(items) if isinstance(items, tuple) else items


def _limit(max_new: int | None) -> int | None:
    if max_new is not None and not (isinstance(max_new, int) and max_new >= 0):
        raise InputError("max_new must be a whole number, 0 or more, or None.", "max_new")
    return max_new


def _sampling(temperature: float, top_p: float, seed: int | None) -> Sampling:
    if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
        raise InputError("temperature must be a number, 0 or more.", "temperature")
    if not (isinstance(top_p, int | float) and 0 < top_p <= 1):
        raise InputError("top_p must be above 0 and at most 1.", "top_p")
    if not isinstance(seed, int | None):
        raise InputError("seed must be a whole number or None.", "seed")
    return Sampling(temperature, top_p, seed)
