"""What a caller asks of the engine, and what comes back. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int | None = None  # any integer
    presence_penalty: float = 0.0  # both penalties count generated tokens only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Constraint(Protocol):
    """Limits which token may come next. It only moves forward, over tokens that were really chosen."""

    key: str  # equal for constraints that allow the same replies

    def allowed(self) -> np.ndarray | None:
        """bool [vocabulary], or None if any token may come."""

    def advance(self, token_id: int) -> None: ...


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

    phase: str  # "prefill" or "decode"
    layer: int  # layers finished in this pass
    layers: int
    pass_tokens: int
    prompt_done: int  # prompt tokens before this pass, reused ones included
    prompt_tokens: int
    new_tokens: int
    seconds_per_token: float | None  # over the decode so far


@dataclass(frozen=True)
class Setup:
    """What start-up chose."""

    device: str
    modeling: str  # "moonshot" or "builtin"
    spine: str
    kernel: str
