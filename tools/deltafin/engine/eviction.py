"""Which saved state to give up first, in memory and on disk alike."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

AGE_STEP_S = 3600.0  # an idle hour ages a state as much as another state's use does


class Candidate(NamedTuple):
    name: str
    text: bytes  # starts with another's text if that state lies on the way to this one
    tokens: int
    finished: bool  # not in the middle of a pass, so others can continue from it
    nbytes: int
    uses: int
    used_at: float


def least_valuable_first(candidates: Iterable[Candidate], now: float) -> Iterator[Candidate]:
    """A state's value is the tokens that it saves over the nearest state before it, times its uses, over its size
    and its age. So of two neighbours one goes early, and the other then counts for both."""
    left = sorted(candidates, key=lambda candidate: (candidate.text, not candidate.finished))
    while left:
        ages = {moment: rank for rank, moment in enumerate(sorted({c.used_at for c in left}, reverse=True), 1)}
        values, path = {}, list[Candidate]()
        for candidate in left:
            while path and not candidate.text.startswith(path[-1].text):
                path.pop()
            saved = candidate.tokens - (path[-1].tokens if path else 0)
            age = ages[candidate.used_at] + max(0, now - candidate.used_at) / AGE_STEP_S
            values[candidate.name] = saved * (1 + candidate.uses) / (max(1, candidate.nbytes) * age)
            if candidate.finished:
                path.append(candidate)
        victims = sorted(left, key=lambda candidate: values[candidate.name])[: 1 + len(left) // 100]
        yield from victims
        gone = {victim.name for victim in victims}
        left = [candidate for candidate in left if candidate.name not in gone]
