"""From a sequence's logits to its scores and tokens, and to the draft for its next pass."""

import time
from collections import abc

import numpy as np

from deltafin.console import say
from deltafin.engine import sampling
from deltafin.engine.draft import Drafter, ModelDrafter
from deltafin.engine.pacer import Pacer, Turn
from deltafin.engine.request import Token
from deltafin.engine.sequence import Sequence
from deltafin.errors import DeltafinError
from deltafin.storage.plan import MAX_DRAFT_PASS


class NonFinite(DeltafinError):
    """The logits are no numbers, so the state behind them is worthless too."""


def check_finite(logits: np.ndarray) -> None:
    if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
        raise NonFinite(
            "The model gave non-finite logits, so some of its weights are damaged; verify them or download them again."
        )


def replay(sequence: Sequence) -> None:
    """Take over the scores and tokens that an earlier try left in the journal."""
    request, journal = sequence.request, sequence.journal
    if request.keep_logits:  # logits are not kept, so their tokens are computed again
        journal.forget_tokens()
    if request.prompt_logits or request.score_prompt:
        _owe_logits_from(sequence, request.first_scored + len(journal.prompt_scores))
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


def propose_drafts(
    sequences: abc.Sequence[Sequence],
    pacer: Pacer,
    drafter: Drafter | None,
    model_drafter: ModelDrafter | None,
    pass_tokens: int | None,
) -> None:
    """For all that decode in the next pass. Forced tokens are a draft that cannot be wrong."""
    guessing: dict[Sequence, Turn] = {}
    for sequence in sequences:
        still_wanted = sequence.most_new - len(sequence.reply)
        limit = min(still_wanted, pass_tokens or still_wanted, MAX_DRAFT_PASS) - 1
        sequence.draft = sequence.forced[:limit]
        if limit > 0 and not sequence.forced and (drafter or model_drafter):
            guessing[sequence] = Turn(sequence.guesses, sequence.text.ids, limit, sequence.session)
    choices = pacer.choose(list(guessing.values()), len(sequences), drafter, model_drafter)
    for sequence, choice in zip(guessing, choices, strict=True):
        sequence.draft, sequence.session = choice


def _score_prompt(sequence: Sequence, logits: np.ndarray) -> None:
    request, first = sequence.request, sequence.first_wanted
    if request.prompt_logits:
        sequence.listener.on_prompt_logits(logits)
    else:
        pairs, top = zip(logits, request.prompt.ids[first + 1 :], strict=False), request.top_logprobs or 0
        sequence.journal.add_prompt_scores([sampling.score(row, token_id, top) for row, token_id in pairs])
    _owe_logits_from(sequence, first + len(logits))


def _owe_logits_from(sequence: Sequence, position: int) -> None:
    request = sequence.request
    end = len(request.prompt) if request.prompt_logits else len(request.prompt) - 1  # the last logits score no token
    sequence.next_scored = position if position < end else None


def _choose(sequence: Sequence, logits: np.ndarray) -> Token:
    check_finite(logits)
    token_id = sequence.forced[0] if sequence.forced else sequence.sampler.choose(logits, sequence.length)
    top = sequence.request.top_logprobs
    score = None if top is None else sampling.score(logits, token_id, top)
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
