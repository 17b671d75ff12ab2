"""What the dialects share on the way in: a prompt and a body's settings become requests for the engine, or a refusal.

Nothing here costs the model any work.
"""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deltafin.checkpoint.config import ModelConfig
from deltafin.console import warn_once
from deltafin.engine.request import Constraint, Request, Sampling
from deltafin.engine.thinking import thinking_budget
from deltafin.errors import InputError
from deltafin.server import model_id
from deltafin.server.body import Fields
from deltafin.server.events import Encoder
from deltafin.text.chat import ChatPrompt, render_chat
from deltafin.text.conversation import Conversation
from deltafin.text.rules import Constraints, ReplyRules
from deltafin.text.sight import Sight
from deltafin.text.tokenizer import Tokenizer

MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_SAMPLES = 128
MAX_CHOICES = 2048
_SAMPLING_FIELDS = ("temperature", "top_p", "seed", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class ParsedRequest:
    id: str
    requests: Sequence[Request]  # one for each choice: all the samples of a prompt, then those of the next
    thinking: bool | None  # whether a reply starts in its reasoning; None: a raw completion
    stop: Sequence[str]
    stream: bool
    make_encoder: Callable[["ParsedRequest"], Encoder]
    model: str = model_id()
    samples: int = 1
    looked: bool = False  # as in ChatPrompt; set only by the API whose answers are kept

    def encoder(self) -> Encoder:
        return self.make_encoder(self)


@dataclass(frozen=True)
class Turn:
    """A conversation's next reply, ready for the engine."""

    request: Request
    thinking: bool  # whether the reply starts in its reasoning
    stop: Sequence[str]
    looked: bool = False  # as in ChatPrompt


class RequestParser:
    """Knows the model and the server's options. Its methods may run on any thread."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        check: Callable[[Request], None] | None = None,
        greedy: bool = False,
        token_ceiling: int = 0,
        think_ceiling: int | None = None,
        sight: Sight | None = None,
    ) -> None:
        """`check` is an engine's, once there is one: only that knows what fits in memory."""
        self.model = model_id(config.release)
        self.config, self.tokenizer, self.sight = config, tokenizer, sight
        self._check = check or (lambda request: request.check(config))
        self._constraints = Constraints(tokenizer, config.vocab_size)
        self._greedy = greedy
        self._token_ceiling, self._think_ceiling = token_ceiling, think_ceiling

    def with_sight(self, sight: Sight | None) -> "RequestParser":
        other = copy.copy(self)
        other.sight = sight
        return other

    def request(self, body: Fields, max_new: int | None, top_logprobs: int | None = None) -> Request:
        """With the body's sampling fields, which have the same names in every API. The prompt comes later."""
        body.text("model")
        body.skip(*_SAMPLING_FIELDS)  # start-up says so if they are ignored
        if self._token_ceiling:
            max_new = self._token_ceiling if max_new is None else min(max_new, self._token_ceiling)
        sampling = Sampling() if self._greedy else self._sampling(body)
        return Request((), max_new, sampling, self.tokenizer.stop_ids, top_logprobs=top_logprobs)

    def turn(self, request: Request, conversation: Conversation, field: str, stop: Sequence[str] = ()) -> Turn:
        """`field` is the one to blame for a prompt that is too long."""
        rules = conversation.rules()
        prompt = render_chat(self.tokenizer, conversation, sight=self.sight)
        request = self.with_prompt(replace(request, pictures=prompt.pictures), prompt.ids, field)
        constraint = reply_constraint(self._constraints, rules, prompt)
        limits = [limit for limit in (conversation.think_tokens, self._think_ceiling) if limit is not None]
        budget = thinking_budget(self.tokenizer, min(limits, default=None), prompt.thinking)
        request = replace(request, branch_points=prompt.branch_points, constraint=constraint, thinking_budget=budget)
        if stop and rules.fixes_the_ending:
            warn_once("stop strings are ignored with a JSON format or a forced call, which they could break.")
        return Turn(request, prompt.thinking, () if rules.fixes_the_ending else stop, prompt.looked)

    def tokens(self, conversation: Conversation, add_generation_prompt: bool = True) -> list[int]:
        """What the model would be fed, even if it is beyond the context."""
        conversation.rules()
        return render_chat(self.tokenizer, conversation, add_generation_prompt, self.sight).ids

    def with_prompt(self, request: Request, ids: Sequence[int], field: str) -> Request:
        request = replace(request, prompt_ids=tuple(ids))
        try:
            self._check(request)
        except InputError as error:
            raise InputError(str(error), field if error.field == "prompt" else error.field, error.code) from None
        return request

    def _sampling(self, body: Fields) -> Sampling:
        return Sampling(
            temperature=body.number("temperature", 0, 2, default=0.0),
            top_p=body.number("top_p", 0, 1, default=1.0),
            seed=body.integer("seed"),
            presence_penalty=body.number("presence_penalty", -2, 2, default=0.0),
            frequency_penalty=body.number("frequency_penalty", -2, 2, default=0.0),
            logit_bias=self._logit_bias(body),
        )

    def _logit_bias(self, body: Fields) -> dict[int, float]:
        biases = {}
        for key, bias in (body.document("logit_bias") or {}).items():
            if not re.fullmatch(r"-?[0-9]{1,20}", key) or type(bias) not in (int, float) or not -100 <= bias <= 100:
                body.refuse("logit_bias", "a map from token ids to numbers from -100 to 100")
            biases[int(key)] = float(bias)
        return biases


def reply_constraint(constraints: Constraints, rules: ReplyRules, prompt: ChatPrompt) -> Constraint | None:
    constraint = constraints.for_reply(rules, prompt.thinking)
    if constraint is None or prompt.thinking or not prompt.begun:  # reasoning is free, wherever it stands
        return constraint
    return _Continued(constraint, prompt.begun)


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


def read_samples(body: Fields, prompts: Sequence[Request]) -> tuple[list[Request], int]:
    """A request for each choice, and `n`."""
    samples = body.integer("n", 1, min(MAX_SAMPLES, MAX_CHOICES // len(prompts))) or 1
    if body.integer("best_of") not in (None, 1, samples):
        body.refuse("best_of", "equal to `n`, because this server returns every reply that it writes")
    return [_sample(request, number) for request in prompts for number in range(samples)], samples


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
