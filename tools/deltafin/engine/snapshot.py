"""A sequence's state at one moment, which it or a later request can continue from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from deltafin.engine.place import Place
from deltafin.engine.prompt import Prompt
from deltafin.model.state import KdaState, LayerState, sealed, tensors_of


@dataclass(frozen=True, eq=False)
class Unfinished:
    """The rest of a pass that stopped between two layers."""

    hidden: Tensor
    blocks: Tensor
    snapshots: Mapping[int, tuple[LayerState, ...]]  # by length: the finished layers of each that the pass was taking


@dataclass(frozen=True, eq=False)
class Snapshot:
    prompt: Prompt  # of `place.length` tokens
    place: Place
    layers: tuple[LayerState, ...]
    logits: np.ndarray | None = None  # of the last token, when finished
    unfinished: Unfinished | None = None

    def sealed(self) -> "Snapshot":
        """The same, safe to share with other sequences."""
        return replace(self, layers=tuple(map(sealed, self.layers)))

    def tensors(self) -> Iterator[Tensor]:
        for state in () if self.place.stateless else self.layers:
            yield from tensors_of(state)
        if self.unfinished is not None:
            yield from (self.unfinished.hidden, self.unfinished.blocks)
            for states in self.unfinished.snapshots.values():
                for state in states:
                    if isinstance(state, KdaState):  # a snapshot's latents are the start of the pass's own
                        yield from tensors_of(state)
