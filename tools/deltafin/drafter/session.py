"""What the drafter remembers of one sequence. It is numpy on the host, whatever the device.

Like a layer's state, a session never changes: each step makes the next one, which shares most of its arrays. No row
depends on another, so a session may be cut at any length, and may lack any stretch of positions.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MERGED_ROWS = 256  # shorter runs are joined, so that a long reply leaves few arrays


class Run(NamedTuple):
    """The values [rows, ...] of consecutive positions."""

    start: int
    values: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.values)


@dataclass(frozen=True, eq=False)
class Session:
    latents: tuple[Run, ...] = ()  # [rows, layers, kv_rank + rope_dim], rotated for their positions
    waiting: tuple[Run, ...] = ()  # [rows, taps * hidden]: later positions, which become latents at the next draft

    @property
    def end(self) -> int:
        """The position after the last that it holds."""
        runs = self.waiting or self.latents
        return runs[-1].end if runs else 0

    @property
    def waiting_rows(self) -> int:
        return sum(len(run.values) for run in self.waiting)

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.buffers())

    def buffers(self) -> list[np.ndarray]:
        return [run.values for run in self.latents + self.waiting]

    def extended(self, start: int, taps: np.ndarray) -> "Session":
        """With K3's taps at the positions from `start` on, in place of any that it had for those."""
        before = self.prefix(start)
        return Session(before.latents, (*before.waiting, Run(start, _own(taps)))) if len(taps) else before

    def prefix(self, length: int) -> "Session":
        return self if self.end <= length else Session(_cut(self.latents, length), _cut(self.waiting, length))

    def projected(self, latents: np.ndarray) -> "Session":
        """With these latents, a row for each that was waiting."""
        runs, first = list(self.latents), 0
        for waiting in self.waiting:
            run = Run(waiting.start, latents[first : first + len(waiting.values)].copy())
            first += len(run.values)
            if runs and runs[-1].end == run.start and len(runs[-1].values) < MERGED_ROWS:
                run = Run(runs[-1].start, np.concatenate([runs.pop().values, run.values]))
            runs.append(run)
        return Session(tuple(runs))

    def arrays(self) -> dict[str, np.ndarray]:
        """All of it, as fp32 arrays that are named for their kind and their first position. Nothing is copied."""
        kinds = {"latents": self.latents, "taps": self.waiting}
        return {f"{kind}.{run.start}": run.values for kind, runs in kinds.items() for run in runs}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Session":
        """Raises ValueError if they are not those of a session."""
        runs: dict[str, list[Run]] = {"latents": [], "taps": []}
        for name, values in arrays.items():
            kind, _, start = name.partition(".")
            if kind not in runs or values.dtype != np.float32 or values.ndim != (3 if kind == "latents" else 2):
                raise ValueError(f"{name!r:.40} is no part of a drafter's session")
            runs[kind].append(Run(int(start), values))
        latents, waiting = (tuple(sorted(found, key=lambda run: run.start)) for found in runs.values())
        if any(before.end > after.start for before, after in itertools.pairwise(latents + waiting)):
            raise ValueError("the positions of a drafter's session overlap")
        return cls(latents, waiting)


class Ask(NamedTuple):
    """`ids` are the prompt and the reply so far. K3 has been fed all but the last, which is called the anchor."""

    session: Session
    ids: Sequence[int]


class Proposal(NamedTuple):
    """Guesses for the positions after the anchor. Each confidence holds given that the guesses before it are right."""

    tokens: Sequence[int]
    confidences: Sequence[float]
    session: Session  # the one to use from now on, with its waiting taps projected


def _cut(runs: Iterable[Run], length: int) -> tuple[Run, ...]:
    kept = (run for run in runs if run.start < length)
    return tuple(run if run.end <= length else Run(run.start, run.values[: length - run.start].copy()) for run in kept)


def _own(taps: np.ndarray) -> np.ndarray:
    """A view would keep the rows of the whole pass alive."""
    return taps if taps.base is None else taps.copy()
