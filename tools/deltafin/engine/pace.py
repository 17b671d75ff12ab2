"""How fast the engine has been going, and so how long work will take. Any thread may ask."""

import heapq
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from deltafin.engine.request import Request
from deltafin.engine.sequence import Segment, Sequence

MEMORY = 0.8  # the weight left to the past with each new pass or reply
USUAL_REPLY_TOKENS = 256  # until replies have been seen


class Speeds(NamedTuple):
    """Each is None until a layer of its kind of pass has been timed."""

    prompt_token_s: float | None
    token_s: float | None  # one decode pass


class _Rate:
    def __init__(self, total: float = 0.0, count: float = 0.0) -> None:
        self._sums = (total, count)

    @property
    def each(self) -> float | None:
        total, count = self._sums
        return total / count if count else None

    def add(self, total: float, count: float, past: float = 1.0) -> None:
        self._sums = (self._sums[0] * past + total, self._sums[1] * past + count)


class Pace:
    """It learns after each layer, so there is an estimate long before an hour's pass has ended."""

    def __init__(self) -> None:
        self._prompt_token_s = _Rate()
        self._decode_pass_s = _Rate()
        self._reply_tokens = _Rate(USUAL_REPLY_TOKENS / 4, 1 / 4)
        self._measuring = (self._decode_pass_s, 0.0)  # the running pass's rate, and what one layer adds to its count
        self._since = 0.0

    @property
    def speeds(self) -> Speeds:
        return Speeds(self._prompt_token_s.each, self._decode_pass_s.each)

    def begin_pass(self, segments: Iterable[Segment], layers: int) -> None:
        rows = sum(segment.width for segment in segments if not segment.sequence.decoding)
        self._measuring = (self._prompt_token_s, rows / layers) if rows else (self._decode_pass_s, 1 / layers)
        self._measuring[0].add(0, 0, MEMORY)
        self._since = time.perf_counter()

    def after_wait(self) -> None:
        """The time until now was spent waiting for another machine, which says nothing of the speed."""
        self._since = time.perf_counter()

    def after_layer(self) -> None:
        (rate, count), since, self._since = self._measuring, self._since, time.perf_counter()
        rate.add(self._since - since, count)

    def after_reply(self, sequence: Sequence) -> None:
        if sequence.finish_reason == "stop":
            self._reply_tokens.add(len(sequence.reply), 1, MEMORY)

    def waits(self, line: Iterable[Sequence], parallel: int) -> Iterator[float | None]:
        """For each sequence of the line, the seconds until its first token. None until a layer has been timed.

        It waits for a place, which takes decode passes, and for every prompt up to its own.
        """
        free_after, prompt_tokens = [0.0] * parallel, 0.0
        for sequence in line:
            passes = heapq.heapreplace(free_after, free_after[0] + self._tokens_to_come(sequence))
            prompt_tokens += _prompt_left(sequence)
            yield 0.0 if sequence.decoding else self._seconds(prompt_tokens, passes)

    def wait_of_next(self, line: list[Sequence], parallel: int, prompt_tokens: int) -> float | None:
        """The same for a prompt that would join the line now, with so many tokens to compute."""
        *_, wait_s = self.waits([*line, Sequence(Request((0,) * prompt_tokens))], parallel)
        return wait_s

    def next_place_s(self, line: list[Sequence], parallel: int) -> float | None:
        """The seconds until the first of those that are running ends."""
        running = line[:parallel]
        return self._seconds(sum(map(_prompt_left, running)), min(map(self._tokens_to_come, running), default=0))

    def time_left(self, sequences: Iterable[Sequence], parallel: int) -> float | None:
        """The seconds until all of them have finished."""
        left = [(_prompt_left(sequence), self._tokens_to_come(sequence)) for sequence in sequences]
        replies = [tokens for _, tokens in left]
        return self._seconds(sum(tokens for tokens, _ in left), max([sum(replies) / parallel, *replies]))

    def _tokens_to_come(self, sequence: Sequence) -> float:
        """A reply that has outlasted the usual one is expected to go on for half as long again."""
        so_far, limit = len(sequence.reply), sequence.request.max_new
        expected = max(self._reply_tokens.each or 0, 1.5 * so_far)
        return (expected if limit is None else min(expected, limit)) - so_far

    def _seconds(self, prompt_tokens: float, decode_passes: float) -> float | None:
        """While only one of the two rates is known, it stands in for the other."""
        token_s, pass_s = self.speeds
        if (either := token_s or pass_s) is None:
            return None
        return prompt_tokens * (token_s or either) + decode_passes * (pass_s or either)


def _prompt_left(sequence: Sequence) -> float:
    if sequence.decoding:
        return 0
    left, now = sequence.length - sequence.place.start, sequence.progress
    in_this_pass = now is not None and now.layer < now.layers
    return max(0, left - now.pass_tokens * now.layer / now.layers) if now and in_this_pass else left
