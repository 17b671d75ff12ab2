"""A request's options, which every dialect reads alike: limits, sampling, thinking and stop strings.

Clients spell an option as their usual server does, so every spelling works in every dialect. A field that would change
the answer is obeyed or refused, never ignored.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from deltafin.engine.request import Request, Sampling
from deltafin.errors import InputError
from deltafin.protocol.body import Fields
from deltafin.protocol.parsing import MAX_STOP_CHARACTERS, MAX_STOPS, ParsedRequest, RequestParser
from deltafin.text.conversation import EFFORTS, Message, Text, Thinking

T = TypeVar("T")

MAX_TOP_LOGPROBS = 20
MAX_SAMPLES = 128
MAX_CHOICES = 2048
# The spellings of one setting, each as a path into the body. The first that is given wins.
_MAX_TOKENS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict")
_SWITCHES = (
    "reasoning.enabled",
    "chat_template_kwargs.thinking",
    "chat_template_kwargs.enable_thinking",
    "enable_thinking",
)
_EFFORTS = (
    "output_config.effort",
    "thinking.effort",
    "reasoning.effort",
    "chat_template_kwargs.thinking_effort",
    "chat_template_kwargs.reasoning_effort",
    "reasoning_effort",
)
_BUDGETS = (
    "thinking.budget_tokens",
    "reasoning.max_tokens",
    "chat_template_kwargs.thinking_budget",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "thinking_budget",
    "reasoning_budget_tokens",
    "reasoning_budget",
    "think_tokens",
)
# Anthropic's `between_tools` asks for no thinking ahead of the reply, which is the only kind that K3 has.
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
_VERBOSITY = {"low": "Keep your answers short.", "medium": "", "high": "Give thorough, detailed answers."}

# What changes an answer, and is refused wherever a dialect has not read it. Zero, false and an empty value change
# nothing, and nor does the value that stands beside a name.
_LACKING_SAMPLERS: dict[str, object] = {
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p", "tfs_z", "tfs"), 1),
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range")),
    **dict.fromkeys(("no_repeat_ngram_size", "use_beam_search", "bad_words", "allowed_token_ids")),
    "top_n_sigma": -1,
}
_LACKING: dict[str, object] = {
    **dict.fromkeys(("messages", "input", "prompt", "system", "instructions", "images", "documents", "suffix", "echo")),
    **dict.fromkeys(("previous_response_id", "thread.previous_message_id", "compaction", "chat_template", "lora")),
    **dict.fromkeys(("tools", "functions", "mcp_servers", "web_search_options", "audio", "options", "extra_body")),
    **dict.fromkeys(
        ("format", "json_schema", "grammar", "structured_outputs", "output_format", "output_config.format")
    ),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "regex", "ebnf")),
    **dict.fromkeys(("stop", "stop_sequences", "stop_token_ids", "include_stop_str_in_output", "ignore_eos")),
    **dict.fromkeys(("min_tokens", "truncate_prompt_tokens", "logprobs", "top_logprobs", "prompt_logprobs")),
    **dict.fromkeys(("response_format", "text.format"), {"type": "text"}),
    "modalities": ["text"],
    "n": 1,
}


def refuse_lacking(body: Fields, api: str) -> None:
    """Call it once the dialect has read all that it can."""
    unread = set(body.unread())
    for path, neutral in (_LACKING_SAMPLERS | _LACKING).items():
        parent, _, name = path.rpartition(".")
        holder = body.values.get(parent) if parent else body.values
        if unread & {path, parent} and isinstance(holder, dict) and holder.get(name) and holder[name] != neutral:
            raise InputError(f"`{path}` would change the answer, but {api} does not support it; leave it out.", path)


def request(parser: RequestParser, body: Fields, top_logprobs: int | None, max_new: int | None = None) -> Request:
    """All of it but the prompt. `max_new` holds if the body names no limit."""
    max_new = parser.limits.most_new(_limit(body, _MAX_TOKENS, max_new))
    body.text("model")  # any name will do, so this only checks its type
    if parser.limits.greedy:  # start-up says that these are ignored
        body.skip(*(each.name for each in dataclasses.fields(Sampling)), *_LACKING_SAMPLERS)
    sampling = Sampling() if parser.limits.greedy else _sampling(body)
    return Request((), max_new, sampling, parser.stop_ids, top_logprobs=top_logprobs)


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


def with_samples(parsed: ParsedRequest, body: Fields) -> ParsedRequest:
    """With the body's `n` choices for each of its prompts."""
    samples = body.integer("n", 1, min(MAX_SAMPLES, MAX_CHOICES // len(parsed.requests))) or 1
    if body.integer("best_of") not in (None, 1, samples):
        body.refuse("best_of", "equal to `n`, because this server returns every reply that it writes")
    return parsed.with_samples(samples)


def stop(body: Fields, name: str = "stop") -> list[str]:
    given = "" if body.get(name) is None else body.get(name)
    texts = given if isinstance(given, list) else [given]
    if len(texts) > MAX_STOPS or not all(isinstance(text, str) and len(text) <= MAX_STOP_CHARACTERS for text in texts):
        body.refuse(name, f"a string or a list of up to {MAX_STOPS}, each of up to {MAX_STOP_CHARACTERS} characters")
    return [text for text in texts if text]


def thinking(body: Fields, later_effort: str | None = None) -> Thinking:
    """`later_effort` is one that a message of the conversation has set since."""
    kind, switch = body.child("thinking").choice("type", _THINKING_TYPES), _first(body, _SWITCHES, Fields.switch)
    effort = _first(body, _EFFORTS, _effort)
    for name in ("reasoning", "think"):  # a bare switch; Ollama's may be an effort too
        if isinstance(value := body.get(name), bool):
            switch = value if switch is None else switch
        elif name == "think":
            effort = effort or _effort(body, name)
    return Thinking(later_effort or effort, _THINKING_TYPES[kind] if kind else switch, _limit(body, _BUDGETS))


def verbosity(parent: Fields) -> list[Message]:
    """OpenAI's `verbosity`, as a system message."""
    text = _VERBOSITY[parent.choice("verbosity", _VERBOSITY) or "medium"]
    return [Message("system", parent.path("verbosity"), [Text(text)])] if text else []


def _effort(parent: Fields, name: str) -> str | None:
    return None if parent.get(name) in ("auto", "default") else parent.choice(name, EFFORTS)


def _limit(body: Fields, paths: Iterable[str], default: int | None = None) -> int | None:
    """None is no limit, which llama.cpp spells -1."""
    limit = _first(body, paths, lambda parent, name: parent.integer(name, -1))
    limit = default if limit is None else limit
    return None if limit == -1 else limit


def _first(body: Fields, paths: Iterable[str], read: Callable[[Fields, str], T | None]) -> T | None:
    """Every spelling is read, so that each is checked and none is reported as unread."""
    values = []
    for path in paths:
        parent, _, name = path.rpartition(".")
        if not (parent == "reasoning" and isinstance(body.get(parent), bool)):
            values.append(read(body.child(parent) if parent else body, name))
    return next((value for value in values if value is not None), None)
