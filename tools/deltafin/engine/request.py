"""What a caller asks of the engine, and what comes back. Importing this does not import torch.

Every way in makes these, so this is the one place where a request is checked.
"""

import contextlib
import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import Weights
from deltafin.errors import InputError

if TYPE_CHECKING:
    from deltafin.pictures.picture import Picture
    from deltafin.text.tokenizer import Tokenizer


ID = np.dtype("<i4")
PICTURE_TAG = np.array([-1], ID).tobytes()  # no token has this id
RECORD_BYTES = len(PICTURE_TAG) + hashlib.sha256().digest_size


class PictureSpan(NamedTuple):
    """The positions that a picture's features fill. It has no pixels, so a saved state keeps none in memory."""

    start: int
    stop: int  # of the whole picture, even in a prefix that ends inside it
    key: bytes  # a SHA-256, equal for two pictures exactly if their features are

    @property
    def tokens(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Prompt:
    """What the model is fed, and the keys under which work on it is saved.

    Two pictures of one size have the same ids, so prompts are compared by `data` or `key`, never by `ids`.
    """

    ids: tuple[int, ...]
    pictures: tuple[PictureSpan, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def prefix(self, length: int) -> "Prompt":
        return Prompt(self.ids[:length], self.pictures_in(0, length))

    def extended(self, ids: Iterable[int]) -> "Prompt":
        return Prompt((*self.ids, *ids), self.pictures)

    def pictures_in(self, start: int, stop: int) -> tuple[PictureSpan, ...]:
        """Those that fill any of these positions."""
        return tuple(span for span in self.pictures if max(start, span.start) < min(stop, span.stop))

    def pictures_held(self, start: int, stop: int) -> tuple[PictureSpan, ...]:
        """Those whose features are in memory while these positions are fed: they are made by then, and still needed."""
        made = {span.key for span in self.pictures if span.start < stop}
        return tuple(span for span in self.pictures_in(start, len(self)) if span.key in made)

    @cached_property
    def data(self) -> bytes:
        """As it is stored: the ids, with a tag and the picture's key ahead of each picture's first.

        So one prompt starts with another exactly if its `data` does.
        """
        ids, parts, done = np.array(self.ids, ID), [], 0
        for span in self.pictures:
            parts += [ids[done : span.start].tobytes(), PICTURE_TAG, span.key]
            done = span.start
        return b"".join([*parts, ids[done:].tobytes()])

    def data_of(self, length: int) -> bytes:
        """The `data` of a prefix."""
        return self.data[: length * ID.itemsize + len(self.pictures_in(0, length)) * RECORD_BYTES]

    def key(self, length: int | None = None) -> str:
        """Equal for two prompts exactly if their first `length` positions give the model the same input."""
        return hashlib.sha256(self.data if length is None else self.data_of(length)).hexdigest()[:32]

    def shared_length(self, data: bytes) -> int:
        """How many positions this prompt starts with that `data`, another's, starts with too."""
        count = min(len(self.data), len(data)) // ID.itemsize
        differences = np.flatnonzero(np.frombuffer(self.data, ID, count) != np.frombuffer(data, ID, count))
        shared = int(differences[0]) if len(differences) else count
        for span in self.pictures:  # the records take no positions
            if shared > span.start:
                shared = max(span.start, shared - RECORD_BYTES // ID.itemsize)
        return shared


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None  # any integer
    presence_penalty: float = 0.0  # both penalties count generated tokens only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0  # a share of the likeliest token's probability

    def __post_init__(self) -> None:
        _require_number(self, "temperature", float, 0, math.inf, "a number, 0 or more, such as 0.7")
        _require_number(self, "top_p", float, 0, 1, "a number from 0 to 1, such as 0.95")
        _require_number(self, "top_k", int, 0, math.inf, "a whole number, 0 or more, such as 40")
        _require_number(self, "min_p", float, 0, 1, "a number from 0 to 1, such as 0.05")
        if self.seed is not None:
            _require_number(self, "seed", int, -math.inf, math.inf, "a whole number")


class Constraint(Protocol):
    """Limits which token may come next. It only moves forward, over tokens that were really chosen."""

    key: str  # equal for constraints that allow the same replies

    def allowed(self) -> np.ndarray | None:
        """bool [vocabulary], or None if any token may come."""

    def advance(self, token_id: int) -> None: ...

    def fresh(self) -> "Constraint":
        """The same constraint for another reply."""


@dataclass(frozen=True)
class ThinkingBudget:
    """For a reply that starts in its reasoning. Once it is spent, the engine writes the markup that closes that."""

    tokenizer: "Tokenizer"
    tokens: int


def thinking_budget(tokenizer: "Tokenizer", think_tokens: int | None, thinking: bool | None) -> ThinkingBudget | None:
    """`thinking` is the chat prompt's. None if there is no limit, or no reasoning to limit."""
    if think_tokens is None:
        return None
    if not isinstance(think_tokens, numbers.Integral) or think_tokens < 0:
        raise InputError("think_tokens must be a whole number, 0 or more.", "think_tokens")
    return ThinkingBudget(tokenizer, int(think_tokens)) if thinking else None


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    max_new: int | None = None  # None: until a stop token or the end of the context. 0 only scores the prompt.
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    branch_points: Sequence[int] = ()  # lengths of prefixes that later prompts are likely to share
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None: no scores; n: each token's own, and the n likeliest at its position
    score_prompt: bool = False  # score the prompt's tokens too
    keep_logits: bool = False  # attach its logits to each new token
    prompt_logits: bool = False  # hand the prompt's logits to the listener, in place of scores
    first_scored: int = 0  # the first position whose logits are used for either; what lies before is only context
    thinking_budget: ThinkingBudget | None = None
    kept_reply: "Sequence[int | Token] | None" = None  # its tokens so far, if the caller keeps them and not a journal
    pictures: "Sequence[tuple[int, Picture]]" = ()  # in order, each with the position of its first placeholder
    trace: bool | None = None  # whether its routes are recorded; None: as the engine's settings say
    in_batch: bool = False  # in a server: nobody watches its tokens arrive
    gives_way: bool = False  # it is in no pass while any other request is there
    tower: str = ""  # the identity of the weights that turn its pictures into features; see `with_tower`
    tower_arithmetic: str = ""  # the version of the arithmetic that does so

    def __post_init__(self) -> None:
        for name in ("max_new", "top_logprobs"):
            if getattr(self, name) is not None:
                _require_number(self, name, int, 0, math.inf, "a whole number, 0 or more")

    @cached_property
    def prompt(self) -> Prompt:
        ids = self.prompt_ids  # a tuple is shared, since the samples of one long prompt can be many
        spans = []
        for start, picture in self.pictures:
            key = hashlib.sha256(repr((self.tower, self.tower_arithmetic, picture.digest)).encode()).digest()
            spans.append(PictureSpan(start, start + picture.tokens, key))
        return Prompt(ids if isinstance(ids, tuple) else tuple(map(int, ids)), tuple(spans))

    @property
    def scores(self) -> bool:
        return self.score_prompt or self.prompt_logits

    def with_tower(self, weights: Weights) -> "Request":
        """The request as its work is saved: the keys of its pictures cover the vision tower too."""
        if not self.pictures:
            return self
        from deltafin.model.vision import TOWER_ARITHMETIC  # it imports torch

        return replace(self, tower=weights.vision().identity, tower_arithmetic=TOWER_ARITHMETIC)

    def check(self, config: ModelConfig, max_context: int | None = None) -> None:
        """Refuse what this model cannot serve. `max_context` is an engine's, once there is one."""
        length, max_context = len(self.prompt), max_context or config.max_positions
        if length == 0:
            raise InputError("The prompt is empty; give at least one token.", "prompt")
        check_ids(self.prompt.ids, config.vocab_size, "prompt")
        check_ids(self.sampling.logit_bias, config.vocab_size, "logit_bias")
        bounds = [0, *(bound for span in self.prompt.pictures for bound in (span.start, span.stop)), length]
        if bounds != sorted(bounds):
            raise InputError("The pictures overlap or run past the prompt; give each its own placeholders.", "prompt")
        if length > max_context:
            fix = "shorten it" if max_context == config.max_positions else "shorten it, or raise K3_RAM_GB"
            message = f"The prompt has {length} tokens, but the context holds {max_context}; {fix}."
            raise InputError(message, "prompt", "context_length_exceeded")


def check_ids(ids: Iterable[int], vocab_size: int, name: str) -> None:
    if (bad := next((n for n in ids if not 0 <= n < vocab_size), None)) is not None:
        raise InputError(f"Token id {bad!s:.20} in `{name}` is out of range; use ids from 0 to {vocab_size - 1}.", name)


def _require_number(owner: object, name: str, kind: type, least: float, most: float, wanted: str) -> None:
    """Check a field of a frozen dataclass, and make it a plain int or float: numpy's numbers are welcome."""
    value = getattr(owner, name)
    with contextlib.suppress(OverflowError):
        plain = kind(value) if isinstance(value, numbers.Integral if kind is int else numbers.Real) else math.nan
        if least <= plain <= most and plain != math.inf:
            return object.__setattr__(owner, name, plain)
    raise InputError(f"{name} must be {wanted}.", name)


@dataclass(frozen=True)
class Score:
    """Log-probabilities under the model itself, before temperature, penalties, bias or a constraint."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()  # (token id, logprob), likeliest first


@dataclass(frozen=True)
class Token:
    id: int
    score: Score | None = None
    logits: np.ndarray | None = None  # fp32 [vocabulary]


@dataclass
class Stats:
    """A pass that was shared counts in full, with all that it read, for each sequence in it."""

    passes: int = 0
    reused_tokens: int = 0  # prompt tokens that came from saved state
    expert_reads: int = 0
    drafted: int = 0
    accepted: int = 0
    bytes_read: int = 0
    prefill_s: float = 0.0  # until the first new token
    decode_s: float = 0.0
    peak_rss_bytes: int = 0


@dataclass(frozen=True)
class Progress:
    """Where a generation is, after each layer."""

    phase: str  # "prefill" or "decode"; or "picture" while the vision tower runs, before the pass that needs it
    layer: int  # layers finished in this pass; or the percent of the picture that is done, and then `layers` is 100
    layers: int
    pass_tokens: int
    prompt_done: int  # prompt tokens before this pass, reused ones included
    prompt_tokens: int
    new_tokens: int
    seconds_per_token: float | None  # over the decode so far
    picture: int = 0  # in that phase, which of the prompt's `pictures` it is, from 1
    pictures: int = 0
    waiting_for: str | None = None  # a machine of the pool that the pass cannot go on without


@dataclass(frozen=True)
class Setup:
    """What start-up chose."""

    device: str
    modeling: str  # "moonshot" or "builtin"
    spine: str
    kernel: str
    lossy: tuple[str, ...] = ()  # the choices that give up accuracy, in words

    def summary(self) -> dict[str, object]:
        """For JSON. It has `lossy` only if something is."""
        return {name: value for name, value in vars(self).items() if value}
