"""What the dialects share on the way in: a prompt and a body's settings become requests for the engine, or a refusal.

Nothing here costs the model any work.
"""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from deltafin import memory
from deltafin.checkpoint.config import ModelConfig
from deltafin.console import warn_once
from deltafin.engine.request import Constraint, Request, Sampling, thinking_budget
from deltafin.errors import InputError
from deltafin.pictures.reader import Recent
from deltafin.protocol.body import Document, Fields, file_parts
from deltafin.protocol.events import Encoder
from deltafin.protocol.foreign import LACKING_SAMPLERS
from deltafin.text.chat import ChatPrompt, render_chat
from deltafin.text.constraint import Constraints
from deltafin.text.conversation import Conversation, File, Message, ReplyRules
from deltafin.text.documents import FILE_TYPES, Summary, file_part, holder_of
from deltafin.text.images import ImageProcessor, to_data_url
from deltafin.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_SAMPLES = 128
MAX_CHOICES = 2048
UPLOAD_COPIES = 6  # of a file that a request names: as of a body that holds it
_SAMPLING_FIELDS = tuple(each.name for each in fields(Sampling))  # a body has the same names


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
    default_effort: str | None = None  # none, low or high, if K3_EFFORT has made the prompt another
    rules: ReplyRules = ReplyRules()  # from this and the next, a server makes the same constraint for a command
    begun: Sequence[int] = ()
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
        self._stop_ids = tokenizer.stop_ids if tokenizer else stop_ids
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

    def measure(self, name: str, data: bytes) -> Summary:
        """A document as a message would take it. Raises InputError if it would be refused."""
        return self._render(Conversation([Message("user", "", [File(name, data, "document")])])).documents[0]

    def request(self, body: Fields, max_new: int | None, top_logprobs: int | None = None) -> Request:
        """With the body's sampling fields, which have the same names in every API. The prompt comes later."""
        body.text("model")
        if self.limits.greedy:  # start-up says that these are ignored
            body.skip(*_SAMPLING_FIELDS, *LACKING_SAMPLERS)
        sampling = Sampling() if self.limits.greedy else _sampling(body)
        return Request((), self.limits.most_new(max_new), sampling, self._stop_ids, top_logprobs=top_logprobs)

    def chat(self, request: Request, conversation: Conversation, field: str, stop: Sequence[str] = ()) -> ParsedRequest:
        """The conversation's next reply. `field` is the one to blame for a prompt that is too long."""
        rules = conversation.rules()
        prompt = self._render(conversation)
        request = self.with_prompt(replace(request, pictures=prompt.pictures), prompt.ids, field)
        constraint = self.constraint(rules, prompt.thinking, prompt.begun)
        think_tokens = _least(conversation.think_tokens, self.limits.think_tokens)
        budget = thinking_budget(self.tokenizer, think_tokens, prompt.thinking)
        request = replace(request, branch_points=prompt.branch_points, constraint=constraint, thinking_budget=budget)
        if stop and rules.fixes_the_ending:
            warn_once("stop strings are ignored with a JSON format or a forced call, which they could break.")
            stop = ()
        told = conversation.effort.told(self.default_effort)
        default_effort = None if told == conversation.effort.told() else told or "none"
        return ParsedRequest(
            [request], prompt.thinking, stop, 1, prompt.had_images, default_effort, rules, prompt.begun
        )

    def constraint(self, rules: ReplyRules, thinking: bool, begun: Sequence[int]) -> Constraint | None:
        """`begun` is the start of the reply, if that stands in the prompt. Continued reasoning is not constrained."""
        assert self._constraints is not None
        whole = self._constraints.for_reply(rules, thinking)
        return _Continued(whole, begun) if whole and begun and not thinking else whole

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


def _sampling(body: Fields) -> Sampling:
    biases = body.document("logit_bias") or {}
    for key, bias in biases.items():
        if not re.fullmatch(r"-?[0-9]{1,20}", key) or type(bias) not in (int, float) or not -100 <= bias <= 100:
            body.refuse("logit_bias", "a map from token ids to numbers from -100 to 100")
    return Sampling(
        temperature=body.number("temperature", 0, 2, default=0.0),
        top_p=body.number("top_p", 0, 1, default=1.0),
        top_k=max(0, body.integer("top_k", -1) or 0),  # vLLM spells "no limit" -1
        min_p=body.number("min_p", 0, 1, default=0.0),
        seed=body.integer("seed"),
        presence_penalty=body.number("presence_penalty", -2, 2, default=0.0),
        frequency_penalty=body.number("frequency_penalty", -2, 2, default=0.0),
        logit_bias={int(key): float(bias) for key, bias in biases.items()},
    )


class _Continued:
    """A constraint on an answer whose first ids stand in the prompt."""

    def __init__(self, whole: Constraint, begun: Sequence[int]) -> None:
        self.key = whole.key
        self._whole, self._begun = whole, begun
        for token_id in begun:
            if (allowed := whole.allowed()) is not None and not allowed[token_id]:
                problem = "The message to be continued does not start as its JSON format or a forced call demands"
                raise InputError(f"{problem}; change it, or leave it out.", "messages")
            whole.advance(token_id)

    def allowed(self) -> np.ndarray | None:
        return self._whole.allowed()

    def advance(self, token_id: int) -> None:
        self._whole.advance(token_id)

    def fresh(self) -> "_Continued":
        return _Continued(self._whole.fresh(), self._begun)


def with_samples(parsed: ParsedRequest, body: Fields) -> ParsedRequest:
    """With the body's `n` choices for each of its prompts."""
    samples = body.integer("n", 1, min(MAX_SAMPLES, MAX_CHOICES // len(parsed.requests))) or 1
    if body.integer("best_of") not in (None, 1, samples):
        body.refuse("best_of", "equal to `n`, because this server returns every reply that it writes")
    requests = [_sample(request, number) for request in parsed.requests for number in range(samples)]
    return replace(parsed, requests=requests, samples=samples)


def _sample(request: Request, number: int) -> Request:
    """Sample 0 is the reply that `n` = 1 gives, and each further one has the next seed."""
    if number == 0:
        return request
    seed = None if request.sampling.seed is None else request.sampling.seed + number
    constraint = request.constraint and request.constraint.fresh()
    return replace(request, sampling=replace(request.sampling, seed=seed), constraint=constraint)


def read_stop(body: Fields, name: str = "stop") -> list[str]:
    given = body.get(name)
    texts = [] if given is None else given if isinstance(given, list) else [given]
    if len(texts) > MAX_STOPS or not all(isinstance(text, str) and len(text) <= MAX_STOP_CHARACTERS for text in texts):
        body.refuse(name, f"a string or a list of up to {MAX_STOPS}, each of up to {MAX_STOP_CHARACTERS} characters")
    return [text for text in texts if text]
