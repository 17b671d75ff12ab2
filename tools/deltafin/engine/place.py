"""How far a sequence has come."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """`start` tokens have been through every layer, and the rest of `length` through `done` layers.

    A `stateless` pass scores a whole text that nobody will continue, so it keeps no layer's state.
    """

    length: int = 0
    start: int = 0
    done: int = 0
    stateless: bool = False

    @property
    def finished(self) -> bool:
        return self.start == self.length

    @property
    def embedded(self) -> int:
        """The tokens whose embeddings, or features, are needed no more."""
        return self.length if self.done else self.start

    def serves(self, first_wanted: int) -> bool:
        """Whether logits can still be had from that position on. A finished snapshot has those of its last token."""
        return self.start <= first_wanted + self.finished

    def worth(self, layers: int) -> float:
        """The work that it holds, in tokens."""
        return self.start + (self.length - self.start) * self.done / (layers + 1)
