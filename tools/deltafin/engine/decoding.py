"""From a sequence's logits to its scores and tokens.

The random draw for a position depends on the seed and the position alone. So a draft, a restart or a different pass
length cannot change a seeded reply.
"""

import hashlib
import itertools
import time
from collections import Counter, abc

import numpy as np

from deltafin.console import say
from deltafin.engine.request import Constraint, Sampling, Score, ThinkingBudget, Token
from deltafin.engine.sequence import Sequence
from deltafin.errors import DeadEnd, DeltafinError
from deltafin.text.reply import ReplyParser


class NonFinite(DeltafinError):
    """The logits are no numbers, so the state behind them is worthless too."""


def check_finite(logits: np.ndarray) -> None:
    if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
        raise NonFinite(
            "The model gave non-finite logits, so some of its weights are damaged; verify them or download them again."
        )


def begin(sequence: Sequence) -> None:
    """Give it a sampler, and replay the scores and tokens that an earlier try left in its journal."""
    request, journal = sequence.request, sequence.journal
    sequence.sampler = Sampler(request.sampling, journal.seed, request.constraint)
    sequence.thinking = ThinkingMeter(request.thinking_budget) if request.thinking_budget else None
    if request.keep_logits:  # logits are not kept, so their tokens are computed again
        journal.forget_tokens()
    if request.scores:
        _set_next_scored(sequence, request.first_scored + len(journal.prompt_scores))
    if sequence.most_new == 0 and request.score_prompt and sequence.next_scored is None:
        sequence.finish_reason = "length"
    if earlier := journal.tokens[: sequence.most_new]:
        say(f"Carrying on with an unfinished reply: {len(earlier)} tokens were saved.")
        sequence.stats.reused_tokens = len(request.prompt)
    for token in earlier:
        if sequence.finish_reason is None:
            _append(sequence, token)


def advance(sequence: Sequence, first: int, logits: np.ndarray, draft: abc.Sequence[int] = ()) -> int:
    """Use the logits of the positions from `first` on, a draft's included. Returns how much of the draft was right."""
    certain = len(logits) - len(draft)
    check_finite(logits[:certain])
    if sequence.next_scored is not None and first + certain > sequence.next_scored:
        _score_prompt(sequence, logits[sequence.next_scored - first : certain])
    if first + certain < sequence.length:
        return 0
    if sequence.decode_began is None:
        sequence.decode_began = (time.perf_counter(), len(sequence.reply) + 1)
    if sequence.most_new == 0:
        sequence.finish_reason = "length"
        return 0
    accepted, was_forced = 0, bool(sequence.forced)
    for row in logits[certain - 1 :]:  # the next row counts only if the draft had guessed this one's token
        _append(sequence, _choose(sequence, row))
        if sequence.finish_reason is not None or accepted == len(draft) or draft[accepted] != sequence.reply[-1]:
            break
        accepted += 1
    if was_forced:  # no guess was made, so there is nothing to count or to learn from
        sequence.guesses.withdraw()
        return accepted
    sequence.stats.drafted += len(draft)
    sequence.stats.accepted += accepted
    sequence.guesses.observe(sequence.reply[-1 - accepted :])
    return accepted


def score_table(scores: abc.Sequence[Score]) -> np.ndarray:
    """float64 [positions, 1 + 2 * top]: each one's log-probability, and then its likeliest ids with theirs."""
    return np.array([[score.logprob, *itertools.chain(*score.top)] for score in scores], np.float64)


def take_scores(sequence: Sequence, table: np.ndarray) -> None:
    """Take over those that it lacks from a `score_table` of the start of its prompt."""
    if sequence.next_scored is not None and sequence.next_scored < len(table):
        rows = table[sequence.next_scored :, : 1 + 2 * (sequence.request.top_logprobs or 0)].tolist()
        scores = [Score(row[0], tuple(zip(map(int, row[1::2]), row[2::2], strict=True))) for row in rows]
        sequence.journal.add_prompt_scores(scores)
        _set_next_scored(sequence, len(table))


def _score_prompt(sequence: Sequence, logits: np.ndarray) -> None:
    request, first = sequence.request, sequence.first_wanted
    if request.prompt_logits:
        sequence.listener.on_prompt_logits(logits)
    else:
        pairs, top = zip(logits, request.prompt.ids[first + 1 :], strict=False), request.top_logprobs or 0
        sequence.journal.add_prompt_scores([score_token(row, token_id, top) for row, token_id in pairs])
    _set_next_scored(sequence, first + len(logits))


def _set_next_scored(sequence: Sequence, position: int) -> None:
    request = sequence.request
    end = len(request.prompt) if request.prompt_logits else len(request.prompt) - 1  # the last logits score no token
    sequence.next_scored = position if position < end else None


def _choose(sequence: Sequence, logits: np.ndarray) -> Token:
    check_finite(logits)
    token_id = sequence.forced[0] if sequence.forced else sequence.sampler.choose(logits, sequence.length)
    top = sequence.request.top_logprobs
    score = None if top is None else score_token(logits, token_id, top)
    token = Token(token_id, score, logits.copy() if sequence.request.keep_logits else None)
    sequence.journal.add_token(token)
    return token


def _append(sequence: Sequence, token: Token) -> None:
    sequence.reply.append(token.id)
    if sequence.listener.on_token(token) or token.id in sequence.request.stop_ids:
        sequence.finish_reason = "stop"
    elif len(sequence.reply) >= sequence.most_new:
        sequence.finish_reason = "length"
    else:
        sequence.sampler.advance(token.id)
        if sequence.thinking is not None:
            sequence.thinking.advance(token.id)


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
        if self._sampling.top_k:
            weights[np.argsort(-scores, kind="stable")[self._sampling.top_k :]] = 0
        if self._sampling.top_p < 1:
            likeliest_first = np.argsort(-weights, kind="stable")
            running = np.cumsum(weights[likeliest_first])
            weights[likeliest_first[np.searchsorted(running, self._sampling.top_p * running[-1]) + 1 :]] = 0
        weights[weights < self._sampling.min_p] = 0  # the likeliest token's weight is 1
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


def score_token(logits: np.ndarray, token_id: int, top: int) -> Score:
    shifted = logits.astype(np.float64) - float(logits.max())
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top = min(top, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -top)[-top]) if top else np.empty(0, int)
    best = candidates[np.argsort(-logits[candidates], kind="stable")][:top]
    return Score(float(logprobs[token_id]), tuple(zip(best.tolist(), logprobs[best].tolist(), strict=True)))


class ThinkingMeter:
    """Counts one reply's reasoning against its budget. It depends on the tokens alone, so replay gives the same."""

    def __init__(self, budget: ThinkingBudget) -> None:
        tokenizer = budget.tokenizer
        think, response = (tokenizer.encode(tag, special=False) for tag in ("think", "response"))
        self._closing = (tokenizer.close, *think, tokenizer.sep, tokenizer.open, *response, tokenizer.sep)
        self._parser = ReplyParser(tokenizer, thinking=True)
        self._left = budget.tokens
        self.forced: tuple[int, ...] = () if budget.tokens else self._closing  # the tokens that must come next

    def advance(self, token_id: int) -> None:
        if self._parser.section == "think":
            self._left -= 1
        self._parser.feed([token_id])
        if self.forced[:1] == (token_id,):
            self.forced = self.forced[1:]
        else:  # a kept reply may have been written under a larger budget, so its replay can pass over what is due
            is_due = self._left <= 0 and self._parser.section == "think" and not self._parser.in_tag
            self.forced = self._closing if is_due else ()
