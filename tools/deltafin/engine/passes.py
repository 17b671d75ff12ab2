"""A pass: some tokens through every layer. It can stop after any layer, and go on later or in another process."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from deltafin.engine.snapshot import Place, Snapshot, Unfinished
from deltafin.errors import DeltafinError
from deltafin.model.model import Model, RouteObserver
from deltafin.model.state import LayerCall, LayerState, begin_call, sealed


class NonFinite(DeltafinError):
    """The logits are no numbers, so the state behind them is worthless too."""


class Pass:
    """Takes `tokens[start:]` through the model, followed by a draft that leaves no trace unless it is accepted.

    `layers` is the sequence's state, which is replaced layer by layer. `marks` are the lengths, inside the pass,
    at which to take a snapshot as well.
    """

    def __init__(
        self,
        model: Model,
        layers: list[LayerState],
        tokens: tuple[int, ...],
        start: int,
        draft: Sequence[int] = (),
        marks: Collection[int] = (),
    ) -> None:
        self.tokens, self.start, self.done = tokens, start, 0
        self.width = len(tokens) - start + len(draft)
        self._model = model
        self._layers = layers
        self.draft = tuple(draft)
        self._marks: dict[int, list[LayerState]] = {mark: [] for mark in sorted(marks) if start < mark < len(tokens)}
        self._draft_calls: list[LayerCall] = []
        self._stream: tuple[torch.Tensor, torch.Tensor] | None = None  # hidden and blocks

    @classmethod
    def resume(cls, model: Model, layers: list[LayerState], snapshot: Snapshot) -> "Pass":
        assert snapshot.unfinished is not None
        resumed = cls(model, layers, snapshot.tokens, snapshot.place.start)
        resumed.done = snapshot.place.done
        resumed._marks = {mark: list(states) for mark, states in snapshot.unfinished.marks.items()}
        resumed._stream = (snapshot.unfinished.hidden, snapshot.unfinished.blocks)
        return resumed

    @property
    def snapshots_taken(self) -> int:
        return len(self._marks)

    @torch.inference_mode()
    def step(self, observe: RouteObserver) -> None:
        """Run the next layer. If this raises, the pass is as it was."""
        model, layer, kept = self._model, self.done, len(self.tokens) - self.start
        if self._stream is None:
            self._stream = model.embed(self.tokens[self.start :] + self.draft)
        cuts = [*(mark - self.start for mark in self._marks), kept]
        call = begin_call(self._layers[layer], cuts, model.backend, model.memory)
        stream = model.run_layer(layer, call, *self._stream, kept, observe)
        *at_marks, at_end = (call.state_after(cut) for cut in cuts)
        for states, state in zip(self._marks.values(), at_marks, strict=True):
            states[layer:] = [sealed(state)]
        if self.draft:
            self._draft_calls[layer:] = [call]
        self._layers[layer], self._stream, self.done = at_end, stream, layer + 1

    @torch.inference_mode()
    def finish(self, first_wanted: int) -> tuple[np.ndarray, list[Snapshot]]:
        """After the last layer: the logits from that position on, or at least from the last certain token on, and
        the snapshots at the marks."""
        assert self._stream is not None
        first = min(max(first_wanted, self.start), len(self.tokens) - 1) - self.start
        rows = [*(mark - 1 - self.start for mark in self._marks), *range(first, self.width)]
        hidden, blocks = (x if rows == list(range(self.width)) else x[rows] for x in self._stream)
        logits = self._model.logits(hidden, blocks)
        check_finite(logits[: len(logits) - len(self.draft)])
        snapshots = [
            Snapshot(self.tokens[:mark], Place(mark, mark), tuple(states), logits[row].copy())
            for row, (mark, states) in enumerate(self._marks.items())
        ]
        self._stream, self._marks = None, {}
        return logits[len(snapshots) :], snapshots

    @torch.inference_mode()
    def accept(self, count: int) -> tuple[int, ...]:
        """Take the draft's first `count` tokens into the state. Returns the sequence's tokens."""
        while count and self._draft_calls:  # one at a time, so that the old state goes as the new one comes
            call = self._draft_calls.pop()
            self._layers[len(self._draft_calls)] = call.state_after(len(self.tokens) - self.start + count)
        return self.tokens + self.draft[:count]

    def snapshot(self) -> Snapshot:
        """The pass as it stands, without its draft. At least one layer must be done."""
        assert self._stream is not None
        hidden, blocks = (x[: len(self.tokens) - self.start] for x in self._stream)
        unfinished = Unfinished(hidden, blocks, {mark: tuple(s[: self.done]) for mark, s in self._marks.items()})
        place = Place(len(self.tokens), self.start, self.done)
        return Snapshot(self.tokens, place, tuple(map(sealed, self._layers)), unfinished=unfinished)


def check_finite(logits: np.ndarray) -> None:
    if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
        raise NonFinite(
            "The model gave non-finite logits, so some of its weights are damaged; verify them or download them again."
        )
