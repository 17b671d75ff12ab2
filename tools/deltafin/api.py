"""The Python API: load a model, stream completions and chats, score texts. docs/python.md is its manual."""

import contextlib
import itertools
import math
import operator
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, overload

from deltafin import notify
from deltafin.engine.request import Sampling, Score, check_ids
from deltafin.errors import Cancelled, DeltafinError, InputError
from deltafin.loaded import LoadedModel
from deltafin.protocol import CHAT, COMPLETIONS
from deltafin.protocol.answer import DeltaStream, Transcript
from deltafin.protocol.body import Fields
from deltafin.protocol.parsing import MAX_STOP_CHARACTERS, MAX_STOPS, ParsedRequest
from deltafin.settings import Settings, parse_path
from deltafin.text.attachments import attach, with_files_read
from deltafin.text.parts import file_part, is_data_url

Text = str | Sequence[int]
_SCORED_AT_ONCE = 256  # more than a pass takes, and each holds memory while it waits


def load(
    folder: str | os.PathLike[str] | None = None, *, demo: bool = False, trust_remote_code: bool = False
) -> "Model":
    """The install under DELTAFIN_ROOT, a Hugging Face download in `folder`, or the toy. It reads the settings."""
    if demo and folder is not None:
        raise InputError("Give a folder or demo=True, not both.", "folder")
    path = None if folder is None else parse_path(os.fspath(folder))
    settings = Settings.load()
    if demo or path:
        settings = settings.for_another_model(quietly=demo)
    settings.require_root()
    return Model(LoadedModel(settings, path, demo, trust_remote_code))


@dataclass(frozen=True)
class Chunk:
    """New text. One of the two is usually empty."""

    reasoning: str
    content: str


@dataclass(frozen=True)
class Scores:
    ids: list[int]
    logprobs: list[float]  # natural logarithms; without a context, of ids[1:], since nothing predicts the first

    @property
    def mean_nll(self) -> float:
        return -math.fsum(self.logprobs) / len(self.logprobs)

    @property
    def perplexity(self) -> float:
        return math.exp(self.mean_nll)


class Stream:
    """A reply. Iterating any of a model's streams computes all that are open. Its members hold the text so far."""

    def __init__(self, deltas: DeltaStream) -> None:
        self.finish_reason: str | None = None
        self._deltas, self._open = deltas, True
        self._given, self._scores = Transcript(), list[Score]()  # what has been iterated; the engine may be further
        weakref.finalize(self, deltas.sequence.cancel)

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        try:
            for delta in self._deltas if self._open else ():
                self._given.add(delta)
                if delta.token and delta.token.score:
                    self._scores.append(delta.token.score)
                if delta.reasoning or delta.content:
                    return Chunk(delta.reasoning, delta.content)
        except Cancelled:
            raise DeltafinError("This reply was interrupted along with another; ask again to carry on.") from None
        except BaseException:
            self.close()
            raise
        if self._open:
            self.finish_reason = self._deltas.reply.finish_reason
        raise StopIteration

    def wait(self) -> Self:
        """Compute the rest."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Give up on the rest. The same request later carries on from here."""
        self._open = False
        self._deltas.close()

    @property
    def ids(self) -> list[int]:
        return list(self._given.ids)

    @property
    def reasoning(self) -> str:
        return self._given.reasoning

    @property
    def content(self) -> str:
        return self._given.content

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI message, with any `tool_calls`: append it to the messages for the next turn."""
        return self._given.message()

    @property
    def logprobs(self) -> list[float]:
        """One for each of `ids`, if they were asked for."""
        return [score.logprob for score in self._scores]

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        """For each of `ids`, the likeliest token ids at its position, the likeliest first."""
        return [dict(score.top) for score in self._scores]

    @property
    def usage(self) -> dict[str, int]:
        prompt, new = self._deltas.answer.parsed.prompt_tokens, len(self.ids)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"cached_tokens": self._deltas.stats.reused_tokens}


class Model:
    """Made by `load`, for use on that thread. Its open streams share each pass over the weights."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded, self._engine = loaded, loaded.start()
        self._thread = threading.get_ident()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._require_usable()
            self._closed = True
            unfinished = [stream for stream in self._streams if not stream._deltas.sequence.ended]
            self._loaded.close()
            for stream in unfinished:
                stream.close()

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        max_new: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        logprobs: bool = False,
        top_logprobs: int | None = None,
    ) -> Stream:
        """Continue a text or token ids. Spellings such as <|sep|> in the text are control tokens."""
        body = {"prompt": self._ids(prompt, "prompt", special=True)}
        sampling, top = Sampling(temperature, top_p, seed), 0 if logprobs and top_logprobs is None else top_logprobs
        return self._start(COMPLETIONS, body, stop, max_new=max_new, sampling=sampling, top_logprobs=top)

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        images: Sequence[str | os.PathLike[str] | bytes] = (),
        files: Sequence[str | os.PathLike[str] | tuple[str, bytes]] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        think_tokens: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        max_new: int | None = None,
        stop: str | Sequence[str] = (),
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        logprobs: bool = False,
        top_logprobs: int | None = None,
    ) -> Stream:
        """Answer OpenAI messages, or one user's message given as a string. All their text stays text.

        `images` are files, or their bytes, for a message that is a string. In a list of messages, a picture's `url` is
        a data: URL, a path object or bytes. A string there is never opened, since it may be somebody else's.
        `files` are documents or folders, or names with bytes. They go with the first user's message.
        """
        body = {"messages": _messages(messages, images), "tools": _listed(tools), "reasoning_effort": reasoning_effort}
        body["response_format"] = dict(response_format) if isinstance(response_format, Mapping) else response_format
        if think_tokens is not None:  # checked here, because the dialect only warns of a bad value in this field
            body["think_tokens"] = Fields({"think_tokens": think_tokens}).integer("think_tokens", 0)
        body = with_files_read(body | {"messages": _with_documents(body["messages"], files)}, folder=None)
        sampling, top = Sampling(temperature, top_p, seed), 0 if logprobs and top_logprobs is None else top_logprobs
        return self._start(CHAT, body, stop, max_new=max_new, sampling=sampling, top_logprobs=top)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """As `score` reads a text, or with `special` as `complete` does, where <|sep|> is that control token."""
        if not isinstance(text, str):
            raise InputError("text must be a string.", "text")
        return self._ids(text, "text", special)

    def decode(self, ids: int | Iterable[int]) -> str:
        """The text of one token or of several. A part of a character is U+FFFD."""
        if isinstance(ids, str):
            raise InputError("ids must be a token id or a list of them.", "ids")
        listed = self._ids(ids if isinstance(ids, Iterable) else [ids], "ids", special=False)
        check_ids(listed, self._loaded.config.vocab_size, "ids")
        return self._loaded.parser.tokenizer.decode(listed)

    @overload
    def score(self, text: Text, *, context: Text = ()) -> Scores: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, text: Sequence[Text], *, context: Text = ()) -> list[Scores]: ...

    def score(self, text: Any, *, context: Text = ()) -> Scores | list[Scores]:
        """The log-probability of each token of a plain text, or of token ids, given `context` and those before it.

        A list of texts gives a list. They share passes, and the context's work.
        """
        is_many = isinstance(text, list | tuple) and any(isinstance(each, Iterable) for each in text)
        before, scores = self._ids(context, "context", special=False), list[Scores]()
        fields = {f"text[{index}]": each for index, each in enumerate(text)} if is_many else {"text": text}
        work = [self._scoring(before, each, field) for field, each in fields.items()]
        with notify.as_one(self._loaded.settings, "a scoring"):
            for start in range(0, len(work), _SCORED_AT_ONCE):
                with contextlib.ExitStack() as streams:
                    some = work[start : start + _SCORED_AT_ONCE]
                    begun = [(ids, streams.enter_context(self._loaded.stream(parsed))) for ids, parsed in some]
                    for ids, deltas in begun:
                        list(deltas)
                        scores.append(Scores(ids, [score.logprob for score in deltas.prompt_scores]))
        return scores if is_many else scores[0]

    def _scoring(self, before: list[int], text: Text, field: str) -> tuple[list[int], ParsedRequest]:
        if len(ids := self._ids(text, field, special=False)) < (1 if before else 2):
            raise InputError(f"There is nothing to score in {field}; give two tokens, or one and a context.", field)
        self._require_usable()
        parsed = self._loaded.parse(COMPLETIONS, {"prompt": before + ids, "max_tokens": 0, "echo": True, "logprobs": 0})
        if before:  # its state is kept, so that another continuation does not compute it again
            parsed = parsed.with_options(branch_points=[len(before)], first_scored=len(before) - 1)
        return ids, parsed

    def _start(self, path: str, body: dict[str, Any], stop: str | Sequence[str], **options: Any) -> Stream:
        """The options have wider ranges here than over HTTP, so they are set after the body has been parsed."""
        self._require_usable()
        stops = [stop] if isinstance(stop, str) else stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) for text in stops):
            raise InputError("stop must be a string or a list of strings.", "stop")
        # Give the parser only as much as HTTP allows. If it drops them, because they could break a format, so do we.
        parsed = self._loaded.parse(path, body | {"stop": [text[:MAX_STOP_CHARACTERS] for text in stops[:MAX_STOPS]]})
        parsed = replace(parsed.with_options(**options), stop=parsed.stop and stops)
        self._streams.add(stream := Stream(self._loaded.stream(parsed)))
        return stream

    def _require_usable(self) -> None:
        if self._closed:
            raise DeltafinError("This model is closed; call deltafin.load() again.")
        if threading.get_ident() != self._thread:  # two threads on Apple's GPU end the process
            raise DeltafinError("This model was loaded on another thread; load, use and close it on one thread.")

    def _ids(self, prompt: str | Iterable[int], field: str, special: bool) -> list[int]:
        if isinstance(prompt, str):
            return self._loaded.parser.tokenizer.encode(prompt, special)
        if not isinstance(prompt, bytes | bytearray):
            with contextlib.suppress(TypeError):
                return [operator.index(token_id) for token_id in prompt]
        raise InputError(f"{field} must be a string or a list of token ids.", field)


def _messages(messages: object, images: Any) -> Any:
    files = [images] if isinstance(images, str | os.PathLike | bytes) else images or []
    if not isinstance(files, Sequence) or not all(isinstance(file, str | os.PathLike | bytes) for file in files):
        raise InputError("images must be a list of paths, or of the bytes of files.", "images")
    if not isinstance(messages, str):
        if files:
            fix = "in a list of messages, give each picture as an image_url part"
            raise InputError(f"images go with one message that is a string; {fix}.", "images")
        return _listed(messages)
    urls = [Path(file) if isinstance(file, str) and not is_data_url(file) else file for file in files]
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": messages}]}]


def _with_documents(messages: Any, files: Any) -> Any:
    """They go with the first question, so that a program can pass the same `files` on every turn."""
    files = [files] if isinstance(files, str | os.PathLike) else files or []
    if not isinstance(files, Iterable):
        files = [files]
    parts = []
    for is_path, run in itertools.groupby(files, key=lambda file: isinstance(file, str | os.PathLike)):
        if is_path:
            try:
                parts += [file.part() for file in attach([Path(os.path.expanduser(path)) for path in run])]
            except InputError as error:
                raise InputError(str(error), "files") from None
            continue
        for pair in run:
            if not isinstance(pair, tuple) or list(map(type, pair)) != [str, bytes]:
                raise InputError("files must be a list of paths, or of pairs of a name and bytes.", "files")
            parts.append(file_part(*pair))
    if not parts:
        return messages
    for place, message in enumerate(messages if isinstance(messages, list) else ()):
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content") or ""
            own = content if isinstance(content, list) else [{"type": "text", "text": content}]
            return [*messages[:place], message | {"content": [*parts, *own]}, *messages[place + 1 :]]
    raise InputError("files go with a user's message, and there is none; add the question.", "files")


def _listed(items: Any) -> Any:
    return list(items) if isinstance(items, tuple) else items
