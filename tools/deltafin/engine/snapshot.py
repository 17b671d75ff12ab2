"""A sequence's state at one moment, which a later request can continue from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from deltafin.model.state import KdaState, LayerState, tensors_of


@dataclass(frozen=True)
class Place:
    """How far a snapshot has come: `start` tokens through every layer, and the rest of `length` through `done`."""

    length: int
    start: int
    done: int = 0

    @property
    def finished(self) -> bool:
        return self.start == self.length

    def serves(self, first_wanted: int) -> bool:
        """Whether logits can still be had from that position on. A finished snapshot has those of its last token."""
        return self.start <= first_wanted + self.finished

    def worth(self, layers: int) -> float:
        """The work that it holds, in tokens."""
        return self.start + (self.length - self.start) * self.done / (layers + 1)


@dataclass(frozen=True, eq=False)
class Unfinished:
    """The rest of a pass that stopped between two layers."""

    hidden: Tensor
    blocks: Tensor
    marks: Mapping[int, tuple[LayerState, ...]]  # the finished layers of each snapshot that the pass was taking


@dataclass(frozen=True, eq=False)
class Snapshot:
    tokens: tuple[int, ...]
    place: Place
    layers: tuple[LayerState, ...]
    logits: np.ndarray | None = None  # of the last token, when finished
    unfinished: Unfinished | None = None

    def tensors(self) -> Iterator[Tensor]:
        for state in self.layers:
            yield from tensors_of(state)
        if self.unfinished is not None:
            yield from (self.unfinished.hidden, self.unfinished.blocks)
            for states in self.unfinished.marks.values():
                for state in states:
                    if isinstance(state, KdaState):  # a mark's latents are the start of the pass's own
                        yield from tensors_of(state)
