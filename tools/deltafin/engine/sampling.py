"""From logits to a token.

The random draw for a position depends on the seed and the position alone. So a draft, a restart or a different pass
length cannot change a seeded reply.
"""

import hashlib
from collections import Counter

import numpy as np

from deltafin.engine.request import Constraint, Sampling, Score
from deltafin.errors import DeadEnd


class Sampler:
    """For one reply."""

    def __init__(self, sampling: Sampling, seed: int, constraint: Constraint | None) -> None:
        self._sampling = sampling
        self._seed = seed
        self._constraint = constraint
        self._counts: Counter[int] = Counter()

    def choose(self, logits: np.ndarray, position: int) -> int:
        scores = self._adjusted(logits)
        if self._sampling.temperature == 0:
            return int(scores.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to minus infinity
            weights = np.exp((scores - scores.max()) / self._sampling.temperature)
        if self._sampling.top_p < 1:
            likeliest_first = np.argsort(-weights, kind="stable")
            running = np.cumsum(weights[likeliest_first])
            weights[likeliest_first[np.searchsorted(running, self._sampling.top_p * running[-1]) + 1 :]] = 0
        running = np.cumsum(weights)
        return int(np.searchsorted(running, (1 - draw(self._seed, position)) * running[-1]))

    def advance(self, token_id: int) -> None:
        """That token is part of the reply."""
        self._counts[token_id] += 1
        if self._constraint is not None:
            self._constraint.advance(token_id)

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, scores = self._sampling, logits.astype(np.float64)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.array(list(self._counts.values()))
            scores[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if self._constraint is not None and (allowed := self._constraint.allowed()) is not None:
            if not allowed.any():
                raise DeadEnd("No token can continue this reply within its format; loosen the schema.")
            scores[~allowed] = -np.inf
        return scores


def draw(seed: int, position: int) -> float:
    """Uniform in [0, 1), and the same in every release of every library."""
    digest = hashlib.sha256(f"{seed}:{position}".encode()).digest()
    return (int.from_bytes(digest[:8], "little") >> 11) / 2**53


def score(logits: np.ndarray, token_id: int, top: int) -> Score:
    shifted = logits.astype(np.float64) - float(logits.max())
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = min(top, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -top)[-top]) if top else np.empty(0, int)
    best = candidates[np.argsort(-logits[candidates], kind="stable")][:top]
    return Score(float(logprobs[token_id]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))
