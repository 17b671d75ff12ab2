"""A pass: the rows of several sequences through every layer, so that the weights are read once for all of them.

No row's result depends on another sequence's rows. So a segment can leave after any layer, and go on later in
another pass, which it joins at that layer, or in another process.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deltafin.engine.cache.snapshot import Snapshot, Unfinished
from deltafin.engine.sequence import PrefillPosition, Segment, Sequence
from deltafin.model.binding import Stream
from deltafin.model.model import Model
from deltafin.model.state import LayerCall, LayerState, MlaState, trimmed
from deltafin.storage.plan import USEFUL_PASS

RouteObserver = Callable[[Segment, int, np.ndarray, np.ndarray], None]  # the layer, experts [rows, k], their weights


@dataclass(frozen=True, eq=False)
class _Part:
    """A segment after some layers. It is replaced and never changed, so a layer that fails leaves it as it was."""

    segment: Segment
    before: Snapshot  # where it stood when the pass began, without the layers
    layers: tuple[LayerState, ...]
    snapshots: Mapping[int, tuple[LayerState, ...]]
    taps: Mapping[int, np.ndarray]  # for the drafter, by layer: the stream after it, [rows, hidden] in RAM
    draft_calls: tuple[LayerCall, ...] = ()

    @property
    def cuts(self) -> list[int]:
        """The numbers of rows after which a state is wanted."""
        return [length - self.segment.start for length in (*self.snapshots, self.segment.stop)]

    @property
    def logit_rows(self) -> list[int]:
        """The last row of each snapshot, and then those whose logits the sequence gets."""
        segment = self.segment
        return [*(cut - 1 for cut in self.cuts[:-1]), *range(segment.first_logits - segment.start, segment.width)]

    def after(self, layer: int, call: LayerCall) -> "_Part":
        if self.before.position.stateless:
            return self
        *inside, at_end = (call.state_after(cut) for cut in self.cuts)
        snapshots = {
            n: (*states, trimmed(new)) for (n, states), new in zip(self.snapshots.items(), inside, strict=True)
        }
        layers = (*self.layers[:layer], at_end, *self.layers[layer + 1 :])
        draft_calls = (*self.draft_calls, call) if self.segment.draft else ()
        return _Part(self.segment, self.before, layers, snapshots, self.taps, draft_calls)


class Outcome:
    """What a pass gave one segment. `logits` start at position `first`, and end with those after a draft's tokens."""

    def __init__(self, model: Model, part: _Part, logits: np.ndarray, tapped: tuple[int, ...]) -> None:
        self._model = model
        self.segment = segment = part.segment
        self.first, self.logits = segment.first_logits, logits[len(part.snapshots) :]
        self._text = text = segment.sequence.text.prefix(segment.stop)
        self.snapshots = [
            Snapshot(text.prefix(length), PrefillPosition(length, length), states, logits[row].copy())
            for row, (length, states) in enumerate(part.snapshots.items())
        ]
        self._stateless = part.before.position.stateless
        self._layers, self._draft_calls = list(part.layers), list(part.draft_calls)
        self._taps = [part.taps[layer] for layer in tapped] if part.taps.keys() >= set(tapped) else []

    def taps(self, start: int, stop: int) -> np.ndarray | None:
        """[rows, taps * hidden] at those positions. None if the pass was resumed without those of its first layers."""
        rows = slice(start - self.segment.start, stop - self.segment.start)
        return np.concatenate([taps[rows] for taps in self._taps], axis=1) if self._taps else None

    @torch.inference_mode()
    def state(self, accepted: int) -> Snapshot | None:
        """After the certain tokens and so many of the draft. The rest of the draft leaves no trace. Call it once."""
        if self._stateless:
            return None
        segment, length = self.segment, self.segment.stop + accepted
        while accepted and self._draft_calls:  # one at a time, so that the old state goes as the new one comes
            replay: Callable[[int], LayerState] = self._draft_calls.pop().state_after
            self._layers[len(self._draft_calls)] = self._model.retry_on_gpu_abort(replay, length - segment.start)
        text, logits = self._text.extended(segment.draft[:accepted]), self.logits[length - 1 - self.first].copy()
        return Snapshot(text, PrefillPosition(length, length), tuple(self._layers), logits)


class Pass:
    """It takes each segment's state from its sequence and replaces it layer by layer, so none is held twice.

    `features` has those of every picture that the segments feed, by its key. After each of the `tapped` layers,
    the rows of the sequences that have a drafter's session are kept.
    """

    def __init__(
        self,
        model: Model,
        segments: Iterable[Segment],
        features: Mapping[bytes, Tensor] = {},
        tapped: tuple[int, ...] = (),
    ) -> None:
        self._model = model
        self._features = features
        self._tapped = tapped
        self._joining = [self._take(segment) for segment in segments]
        self._parts: list[_Part] = []  # those whose rows are in the stream, in its order
        self._stream: Stream | None = None
        self._certain_rows: list[int] = []
        self.layers = model.config.layers
        self.layer = min(part.before.position.layers_done for part in self._joining)  # the next to run
        model.memory.expect(len(self._joining))

    @property
    def segments(self) -> list[Segment]:
        return [part.segment for part in self._parts + self._joining]

    @property
    def at_head(self) -> bool:
        return self.layer == self.layers

    def layers_done(self, sequence: Sequence) -> int:
        return max(self.layer, sequence.position.layers_done)

    def run_layer(self, observe: RouteObserver | None) -> None:
        """Take every row through the next layer. If this raises, the pass is as it was."""
        model, layer = self._model, self.layer
        with torch.inference_mode():
            self._join()
            if self._stream is None:  # all that are left join at a later layer
                self.layer += 1
                return
            for attempt in model.attempts():
                with attempt:
                    calls = [model.memory.begin_call(part.layers[layer], part.cuts) for part in self._parts]
                    shared = list(zip(calls, self._rows(), strict=True))
                    stream, routes = model.run_layer(layer, shared, self._stream, self._certain_rows)
                    parts = [part.after(layer, call) for part, call in zip(self._parts, calls, strict=True)]
                    if layer in self._tapped:
                        parts = self._with_taps(parts, model.backend.to_host(stream[0]).numpy())
            if observe is not None and routes is not None:
                shares = model.backend.to_host(routes.shares).numpy()
                for part, own in zip(parts, self._rows(), strict=True):
                    observe(part.segment, layer, routes.chosen[own], shares[own])
        self._parts, self._stream, self.layer = parts, stream, layer + 1

    @torch.inference_mode()
    def finish(self) -> list[Outcome]:
        """After the last layer. Every segment then leaves the pass."""
        self._join()
        assert self._stream is not None
        wanted = [part.logit_rows for part in self._parts]
        rows = [own.start + row for own, local in zip(self._rows(), wanted, strict=True) for row in local]
        everything = self._model.retry_on_gpu_abort(self._model.logits, self._stream, rows)
        logits = np.split(everything, list(itertools.accumulate(map(len, wanted)))[:-1])
        outcomes = [
            Outcome(self._model, part, own, self._tapped) for part, own in zip(self._parts, logits, strict=True)
        ]
        self._parts, self._stream = [], None
        return outcomes

    @torch.inference_mode()
    def snapshot(self, sequence: Sequence, lasting: bool = False) -> Snapshot:
        """Its segment as it stands, without the draft. Unless it is `lasting`, it keeps everybody's rows alive."""
        part = next(part for part in self._parts + self._joining if part.segment.sequence is sequence)
        segment, before = part.segment, part.before
        if part in self._joining or self.layer == 0:
            return replace(before, layers=part.layers)
        assert self._stream is not None
        own = self._rows()[self._parts.index(part)]
        hidden, blocks = (x[own][: segment.stop - segment.start] for x in self._stream)
        if lasting and len(self._parts) > 1:
            hidden, blocks = self._copied([(hidden, blocks)])
        position = PrefillPosition(segment.stop, segment.start, self.layer, before.position.stateless)
        text = sequence.text.prefix(segment.stop)
        taps = {layer: rows[: len(hidden)] for layer, rows in part.taps.items()}
        return Snapshot(text, position, part.layers, unfinished=Unfinished(hidden, blocks, part.snapshots, taps))

    @torch.inference_mode()
    def leave(self, sequence: Sequence) -> None:
        """Give the sequence its state back, and go on without its rows."""
        sequence.state_between_passes = self.snapshot(sequence, lasting=True)
        self._joining = [part for part in self._joining if part.segment.sequence is not sequence]
        staying = [
            (p, rows) for p, rows in zip(self._parts, self._rows(), strict=True) if p.segment.sequence is not sequence
        ]
        if self._stream is not None and len(staying) < len(self._parts):
            hidden, blocks = self._stream
            self._hold([part for part, _ in staying], [(hidden[rows], blocks[rows]) for _, rows in staying])

    def _with_taps(self, parts: list[_Part], hidden: np.ndarray) -> list[_Part]:
        """Keep this layer's output for the sequences that the model drafter drafts for."""
        return [
            replace(part, taps={**part.taps, self.layer: hidden[own].copy()})
            if part.segment.sequence.session is not None
            else part
            for part, own in zip(parts, self._rows(), strict=True)
        ]

    def _take(self, segment: Segment) -> _Part:
        state = segment.sequence.take_state()
        assert state is not None
        end = segment.start + segment.width
        layers, before = list(state.layers), replace(state, layers=())
        snapshots = state.unfinished.snapshots if state.unfinished else dict.fromkeys(segment.snapshot_at, ())
        taps = state.unfinished.taps if state.unfinished else {}
        del state
        for index, layer in enumerate(layers):  # now, or a save inside the pass would hold on to the old buffers
            if isinstance(layer, MlaState) and len(layer.buffer) < end and not before.position.stateless:
                layers[index] = self._model.retry_on_gpu_abort(self._model.memory.with_room, layer, end)
        return _Part(segment, before, tuple(layers), snapshots, taps)

    def _join(self) -> None:
        """Add the rows of the segments that begin, or were interrupted, at this layer."""
        due = [part for part in self._joining if part.before.position.layers_done == self.layer]
        if not due:
            return
        streams = [] if self._stream is None else [self._stream]
        if self.layer == 0:
            streams.append(self._embed([part.segment for part in due]))
        else:
            streams += [(rest.hidden, rest.blocks) for part in due if (rest := part.before.unfinished)]
        joined = [replace(part, before=replace(part.before, unfinished=None)) for part in due]
        self._hold(self._parts + joined, streams)
        self._joining = [part for part in self._joining if part not in due]

    def _embed(self, segments: list[Segment]) -> Stream:
        ids, features = list[int](), {}
        for sequence, start, stop, draft, _ in segments:
            text = sequence.text
            for span in text.pictures_in(start, stop):
                first = max(start, span.start)
                features[len(ids) + first - start] = self._features[span.key][first - span.start : stop - span.start]
            ids += text.ids[start:stop] + draft
        return self._model.embed(ids, features)

    def _hold(self, parts: list[_Part], streams: list[Stream]) -> None:
        stream = streams[0] if len(streams) == 1 else None
        if len(streams) > 1:
            stream = self._copied(streams)
        self._parts, self._stream = parts, stream
        # Each sequence's last token first, then each one's last but one, and so on.
        drafts = (len(part.segment.draft) for part in parts)
        certain = (reversed(range(own.start, own.stop - n)) for own, n in zip(self._rows(), drafts, strict=True))
        self._certain_rows = [row for rows in itertools.zip_longest(*certain) for row in rows if row is not None]

    def _copied(self, streams: list[Stream]) -> Stream:
        if sum(len(hidden) for hidden, _ in streams) > USEFUL_PASS:  # the layers' working memory makes room for it
            self._model.backend.release_cached()
        return self._model.retry_on_gpu_abort(_concatenated, streams)

    def _rows(self) -> list[slice]:
        bounds = itertools.accumulate((part.segment.width for part in self._parts), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _concatenated(streams: list[Stream]) -> Stream:
    """Always a copy."""
    return torch.cat([hidden for hidden, _ in streams]), torch.cat([blocks for _, blocks in streams])
