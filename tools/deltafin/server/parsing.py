"""A request's body becomes requests for the engine, or a refusal. Nothing here costs the model any work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from deltafin.checkpoint.config import ModelConfig
from deltafin.engine.request import Request, Sampling, check_ids
from deltafin.errors import InputError
from deltafin.server import model_id
from deltafin.server.body import Fields
from deltafin.server.rules import read_rules
from deltafin.text.chat import ChatPrompt, render_chat, with_k3_effort
from deltafin.text.rules import Constraints
from deltafin.text.tokenizer import Tokenizer

COMPLETION_TOKENS = 256  # raw text has no natural end
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_SAMPLES = 128
MAX_CHOICES = 2048


@dataclass(frozen=True)
class ParsedRequest:
    requests: Sequence[Request]  # one for each choice: all the samples of a prompt, then those of the next
    thinking: bool | None  # None: a raw completion
    stop: Sequence[str]
    stream: bool
    include_usage: bool
    model: str = model_id()
    echo: bool = False
    samples: int = 1


class RequestParser:
    """Its methods may run on any thread."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        max_context: int | None = None,
        greedy: bool = False,
        token_ceiling: int = 0,
    ) -> None:
        self.model = model_id(config.release)
        self._config, self._max_context = config, max_context
        self._tokenizer = tokenizer
        self._constraints = Constraints(tokenizer, config.vocab_size)
        self._greedy = greedy
        self._token_ceiling = token_ceiling

    def chat(self, body: Fields) -> ParsedRequest:
        top = body.integer("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if top and not body.flag("logprobs"):
            raise InputError("`top_logprobs` needs `logprobs`; set that to true.", "top_logprobs")
        request = self._request(body, default_tokens=None, top_logprobs=(top or 0) if body.flag("logprobs") else None)
        rules = read_rules(body)
        prompt = self._render(body, add_generation_prompt=True)
        request = self._with_prompt(request, prompt.ids, "messages")
        constraint = self._constraints.for_reply(rules, prompt.thinking)
        request = replace(request, branch_points=prompt.branch_points, constraint=constraint)
        parsed = _parsed(body, [request], prompt.thinking, self.model)
        return replace(parsed, stop=()) if rules.fixes_the_ending else parsed

    def completion(self, body: Fields) -> ParsedRequest:
        if body.text("suffix"):
            raise InputError("`suffix` is not supported, because K3 does not fill in text; leave it out.", "suffix")
        echo = body.flag("echo")
        request = self._request(body, COMPLETION_TOKENS, body.integer("logprobs", 0, MAX_TOP_LOGPROBS))
        request = replace(request, score_prompt=echo and request.top_logprobs is not None)
        requests = [self._with_prompt(request, ids, "prompt") for ids in self._prompts(body)]
        return replace(_parsed(body, requests, None, self.model), echo=echo)

    def tokens(self, body: Fields) -> Sequence[int]:
        """What the model would be fed, even if it is beyond the context."""
        if body.get("prompt") is None:
            read_rules(body)
            return self._render(body, body.flag("add_generation_prompt", default=True)).ids
        if body.get("messages") is not None:
            raise InputError("Both `prompt` and `messages` are given; send one of them.", "prompt")
        prompts = self._prompts(body)
        return self._known(prompts[0], "prompt") if len(prompts) == 1 else body.refuse("prompt", "one prompt")

    def text(self, body: Fields) -> str:
        return self._tokenizer.decode(
            self._known(self._ids(body, "tokens", body.get("tokens"), "a list of token ids"), "tokens")
        )

    def _render(self, body: Fields, add_generation_prompt: bool) -> ChatPrompt:
        return render_chat(self._tokenizer, with_k3_effort(body.values), add_generation_prompt)

    def _prompts(self, body: Fields) -> list[list[int]]:
        given = body.get("prompt")
        several = isinstance(given, list) and given and isinstance(given[0], (str, list))
        if several and len(given) > MAX_CHOICES:
            body.refuse("prompt", f"at most {MAX_CHOICES} prompts")
        return [self._prompt_ids(body, prompt) for prompt in (given if several else [given])]

    def _prompt_ids(self, body: Fields, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, special=True)
        return self._ids(body, "prompt", prompt, "a string, a list of token ids, or a list of either")

    def _ids(self, body: Fields, name: str, ids: Any, wanted: str) -> list[int]:
        if not isinstance(ids, list) or not all(type(item) is int for item in ids):
            body.refuse(name, wanted)
        return ids

    def _known(self, ids: list[int], name: str) -> list[int]:
        check_ids(ids, self._config.vocab_size, name)
        return ids

    def _with_prompt(self, request: Request, ids: Sequence[int], field: str) -> Request:
        request = replace(request, prompt_ids=tuple(ids))
        try:
            request.check(self._config, self._max_context)
        except InputError as error:
            raise InputError(str(error), field if error.field == "prompt" else error.field, error.code) from None
        return request

    def _request(self, body: Fields, default_tokens: int | None, top_logprobs: int | None) -> Request:
        """What both routes share. The prompt comes later."""
        body.text("model")
        limits = (body.integer("max_completion_tokens", 0), body.integer("max_tokens", 0), default_tokens)
        max_new = next((limit for limit in limits if limit is not None), None)
        if self._token_ceiling:
            max_new = self._token_ceiling if max_new is None else min(max_new, self._token_ceiling)
        sampling = Sampling() if self._greedy else self._sampling(body)
        return Request((), max_new, sampling, self._tokenizer.stop_ids, top_logprobs=top_logprobs)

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
        for key, bias in body.child("logit_bias").values.items():
            if not re.fullmatch(r"-?[0-9]{1,20}", key) or type(bias) not in (int, float) or not -100 <= bias <= 100:
                body.refuse("logit_bias", "a map from token ids to numbers from -100 to 100")
            biases[int(key)] = float(bias)
        return biases


def _parsed(body: Fields, prompts: Sequence[Request], thinking: bool | None, model: str) -> ParsedRequest:
    samples = body.integer("n", 1, min(MAX_SAMPLES, MAX_CHOICES // len(prompts))) or 1
    if body.integer("best_of") not in (None, 1, samples):
        body.refuse("best_of", "equal to `n`, because this server returns every reply that it writes")
    requests = [_sample(request, number) for request in prompts for number in range(samples)]
    stream, include_usage = body.flag("stream"), body.child("stream_options").flag("include_usage")
    return ParsedRequest(requests, thinking, _stop(body), stream, include_usage, model, samples=samples)


def _sample(request: Request, number: int) -> Request:
    """Sample 0 is the reply that `n` = 1 gives, and each further one has the next seed."""
    if number == 0:
        return request
    seed = None if request.sampling.seed is None else request.sampling.seed + number
    constraint = request.constraint and request.constraint.fresh()
    return replace(request, sampling=replace(request.sampling, seed=seed), constraint=constraint)


def _stop(body: Fields) -> list[str]:
    given = body.get("stop")
    texts = [] if given is None else given if isinstance(given, list) else [given]
    if len(texts) > MAX_STOPS or not all(isinstance(text, str) and len(text) <= MAX_STOP_CHARACTERS for text in texts):
        body.refuse("stop", f"a string or a list of up to {MAX_STOPS}, each of up to {MAX_STOP_CHARACTERS} characters")
    return [text for text in texts if text]
