"""From a conversation or a prompt's ids to requests for the engine, or a refusal. It costs the model no work."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from deltafin import memory
from deltafin.checkpoint.config import ModelConfig
from deltafin.console import warn_once
from deltafin.engine.request import Constraint, Request, thinking_budget
from deltafin.errors import InputError
from deltafin.pictures.reader import Recent
from deltafin.protocol.body import Document, Fields, file_parts
from deltafin.protocol.events import Encoder
from deltafin.text.chat import render_chat
from deltafin.text.constraint import Constraints
from deltafin.text.conversation import Conversation, File, Message, ReplyRules
from deltafin.text.media import ChatPrompt, DocumentSummary, ImageProcessor
from deltafin.text.parts import FILE_TYPES, file_part, holder_of, to_data_url
from deltafin.text.tokenizer import Tokenizer

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
UPLOAD_COPIES = 6  # in memory at once, of an upload that a request names: as many as if the body held it


def model_id(release: str = "k3") -> str:
    """The name in replies. A request may give any name."""
    return f"deltafin-kimi-{release}"


@dataclass(frozen=True)
class ParsedRequest:
    """What every way in submits to the model."""

    requests: Sequence[Request]  # one for each choice: all the samples of a prompt, then those of the next
    thinking: bool | None = None  # whether a reply starts in its reasoning; None: a raw completion
    stop: Sequence[str] = ()
    samples: int = 1
    had_images: bool = False  # as in ChatPrompt
    default_effort: str | None = None  # none, low or high; set only if K3_EFFORT changed the prompt
    rules: ReplyRules = ReplyRules()  # a server rebuilds a command's constraint from this and `begun`
    begun: Sequence[int] = ()  # as in ChatPrompt
    # The rest says how its dialect writes the answer.
    id: str = ""
    model: str = model_id()
    stream: bool = False
    make_encoder: Callable[["ParsedRequest"], Encoder] | None = None
    body: Document = field(default_factory=dict)  # only for the Responses API, which repeats it in the answer

    @property
    def prompt_tokens(self) -> int:
        return len(self.requests[0].prompt)

    def with_options(self, **options: Any) -> "ParsedRequest":
        """Replace these fields of each `Request`, for what a body cannot say."""
        return replace(self, requests=[replace(request, **options) for request in self.requests])

    def with_samples(self, samples: int) -> "ParsedRequest":
        """With `samples` choices for each of its prompts."""
        requests = [_sample(request, number) for request in self.requests for number in range(samples)]
        return replace(self, requests=requests, samples=samples)

    def encoder(self) -> Encoder:
        assert self.make_encoder is not None, "only a request that a dialect has read has one"
        return self.make_encoder(self)


@dataclass(frozen=True)
class Limits:
    """What a server imposes on every request."""

    greedy: bool = False
    max_new: int | None = None
    think_tokens: int | None = None

    def most_new(self, asked: int | None) -> int | None:
        return _least(asked, self.max_new)


class Upload(NamedTuple):
    """A file that a server keeps."""

    name: str
    nbytes: int
    read: Callable[[], bytes]


class RequestParser:
    """For one model, and any thread. A model with no tokenizer takes only token ids, and needs its `stop_ids`."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer | None,
        images: ImageProcessor | None = None,
        limits: Limits | None = None,
        stop_ids: frozenset[int] = frozenset(),
        default_effort: str | None = None,
    ) -> None:
        self.default_effort = default_effort
        self.config, self.images, self.model = config, images, model_id(config.release)
        self.check: Callable[[Request], None] = lambda request: request.check(config)  # an engine's replaces it
        self.uploads: Callable[[str], Upload | None] | None = None  # a server's, by `file_id`
        self._recent = images.recent if images else Recent()
        self._tokenizer, self.limits = tokenizer, limits or Limits()
        self.stop_ids = tokenizer.stop_ids if tokenizer else stop_ids
        self._constraints = Constraints(tokenizer, config.vocab_size) if tokenizer else None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError("This model has no tokenizer; give the prompt as token ids.", "prompt")
        return self._tokenizer

    def with_images(self, images: ImageProcessor | None) -> "RequestParser":
        other = copy.copy(self)
        other.images = images
        return other

    def with_default_effort(self, effort: str | None) -> "RequestParser":
        other = copy.copy(self)
        other.default_effort = effort
        return other

    def fill_uploads(self, body: Fields) -> Fields:
        """Put each upload that the body names into its part. A kept answer then outlives the upload's deletion."""
        for part in file_parts(body.values) if self.uploads else ():
            file_id = (holder := holder_of(part)).get("file_id")
            if self.uploads and isinstance(file_id, str) and (upload := self.uploads(file_id)):
                memory.reserve(UPLOAD_COPIES * upload.nbytes, "An upload that the request names").tie(body)
                del holder["file_id"]
                if part["type"] in FILE_TYPES:
                    holder |= file_part(holder.get("filename") or upload.name, upload.read())["file"]
                else:
                    part["image_url"] = to_data_url(upload.read())
        return body

    def measure(self, name: str, data: bytes) -> DocumentSummary:
        """A document as a message would take it. Raises InputError if it would be refused."""
        return self._render(Conversation([Message("user", "", [File(name, data, "document")])])).documents[0]

    def chat(self, request: Request, conversation: Conversation, field: str, stop: Sequence[str] = ()) -> ParsedRequest:
        """The conversation's next reply. `field` is the one to blame for a prompt that is too long."""
        rules = conversation.rules()
        prompt = self._render(conversation)
        request = self.with_prompt(replace(request, pictures=prompt.pictures), prompt.ids, field)
        constraint = self.constraint(rules, prompt.thinking, prompt.begun)
        think_tokens = _least(conversation.thinking.most_tokens, self.limits.think_tokens)
        budget = thinking_budget(self.tokenizer, think_tokens, prompt.thinking)
        request = replace(request, branch_points=prompt.branch_points, constraint=constraint, thinking_budget=budget)
        if stop and rules.fixes_the_ending:
            warn_once("stop strings are ignored with a JSON format or a forced call, which they could break.")
            stop = ()
        told = conversation.thinking.told(self.default_effort)
        default_effort = None if told == conversation.thinking.told() else told or "none"
        return ParsedRequest(
            [request], prompt.thinking, stop, 1, prompt.had_images, default_effort, rules, prompt.begun
        )

    def constraint(self, rules: ReplyRules, thinking: bool, begun: Sequence[int]) -> Constraint | None:
        assert self._constraints is not None
        return self._constraints.for_reply(rules, thinking, begun)

    def tokens(self, conversation: Conversation, add_generation_prompt: bool = True) -> list[int]:
        """What the model would be fed, even if it is beyond the context."""
        conversation.rules()
        return self._render(conversation, add_generation_prompt).ids

    def _render(self, conversation: Conversation, opens_reply: bool = True) -> ChatPrompt:
        return render_chat(self.tokenizer, conversation, opens_reply, self.images, self.default_effort, self._recent)

    def with_prompt(self, request: Request, ids: Sequence[int], field: str) -> Request:
        request = replace(request, prompt_ids=tuple(ids))
        try:
            self.check(request)
        except InputError as error:
            raise InputError(str(error), field if error.field == "prompt" else error.field, error.code) from None
        return request


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _sample(request: Request, number: int) -> Request:
    """Sample 0 is the reply that `n` = 1 gives, and each further one has the next seed."""
    if number == 0:
        return request
    seed = None if request.sampling.seed is None else request.sampling.seed + number
    constraint = request.constraint and request.constraint.fresh()
    return replace(request, sampling=replace(request.sampling, seed=seed), constraint=constraint)
