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

from deltafin.engine.cache.snapshot import Snapshot
from deltafin.engine.sequence import PrefillPosition, Segment, Sequence
from deltafin.engine.trace import Trace
from deltafin.model.binding import Stream
from deltafin.model.model import Model
from deltafin.model.state import LayerCall, LayerState, MlaState, trimmed
from deltafin.storage.plan import USEFUL_PASS


@dataclass(frozen=True, eq=False)
class _Part:
    """A segment after some layers. It is replaced and never changed, so a layer that fails leaves it as it was."""

    segment: Segment
    state: Snapshot  # the one that it came with, but with its layers, inner snapshots and taps as they are now
    draft_calls: tuple[LayerCall, ...] = ()  # each layer's, from which the accepted part of a draft is replayed

    @property
    def cuts(self) -> list[int]:
        """The numbers of rows after which a state is wanted."""
        return [length - self.segment.start for length in (*self.state.inner, self.segment.stop)]

    @property
    def logit_rows(self) -> list[int]:
        """The last row of each inner snapshot, and then those whose logits the sequence gets."""
        segment = self.segment
        return [*(cut - 1 for cut in self.cuts[:-1]), *range(segment.first_logits - segment.start, segment.width)]

    def after(self, layer: int, call: LayerCall) -> "_Part":
        state = self.state
        if state.position.stateless:
            return self
        *inside, at_end = (call.state_after(cut) for cut in self.cuts)
        inner = {length: (*state.inner[length], trimmed(new)) for length, new in zip(state.inner, inside, strict=True)}
        layers = (*state.layers[:layer], at_end, *state.layers[layer + 1 :])
        state = Snapshot(state.prompt, state.position, layers, inner=inner, taps=state.taps)
        return _Part(self.segment, state, (*self.draft_calls, call) if self.segment.draft else ())

    def with_tap(self, layer: int, rows: np.ndarray) -> "_Part":
        """Keep a layer's output, if the model drafter drafts for the sequence."""
        if self.segment.sequence.session is None:
            return self
        return replace(self, state=replace(self.state, taps={**self.state.taps, layer: rows.copy()}))


class Outcome:
    """What a pass gave one segment. `logits` start at position `first`, and end with those after a draft's tokens."""

    def __init__(self, model: Model, part: _Part, logits: np.ndarray, tapped: tuple[int, ...]) -> None:
        segment, state = part.segment, part.state
        self.segment, self.first, self.logits = segment, segment.first_logits, logits[len(state.inner) :]
        self._model, self._text = model, segment.sequence.text.prefix(segment.stop)
        self.snapshots = [
            Snapshot(self._text.prefix(length), PrefillPosition(length, length), layers, logits[row].copy())
            for row, (length, layers) in enumerate(state.inner.items())
        ]
        self._stateless = state.position.stateless
        self._layers, self._draft_calls = list(state.layers), list(part.draft_calls)
        self._taps = [state.taps[layer] for layer in tapped] if state.taps.keys() >= set(tapped) else []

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
        self, model: Model, segments: Iterable[Segment], features: Mapping[bytes, Tensor], tapped: tuple[int, ...]
    ) -> None:
        self._model, self._features, self._tapped = model, features, tapped
        self._joining = [self._take(segment) for segment in segments]
        self._parts: list[_Part] = []  # those whose rows are in the stream, in its order
        self._stream: Stream | None = None
        self._certain_rows: list[int] = []  # those of the stream that are no guesses
        self.layer = min(part.state.position.layers_done for part in self._joining)  # the next to run
        model.memory.expect(len(self._joining))

    @property
    def segments(self) -> list[Segment]:
        return [part.segment for part in self._parts + self._joining]

    @property
    def sequences(self) -> list[Sequence]:
        return [segment.sequence for segment in self.segments]

    @property
    def at_head(self) -> bool:
        return self.layer == self._model.config.layers

    def report_progress(self, waiting_for: str | None = None) -> None:
        for segment in self.segments:
            layers_done = max(self.layer, segment.sequence.position.layers_done)  # it may join at a later layer
            segment.sequence.report(segment.progress(layers_done, self._model.config.layers, waiting_for))

    def run_layer(self, trace: Trace | None) -> None:
        """Take every row through the next layer. If this raises, the pass is as it was."""
        model, backend, layer = self._model, self._model.backend, self.layer
        with torch.inference_mode():
            self._join()
            if self._stream is None:  # all that are left join at a later layer
                self.layer += 1
                return
            for attempt in model.attempts():
                with attempt:
                    calls = [model.memory.begin_call(part.state.layers[layer], part.cuts) for part in self._parts]
                    shared = list(zip(calls, self._rows(), strict=True))
                    stream, routes = model.run_layer(layer, shared, self._stream, self._certain_rows)
                    parts = [part.after(layer, call) for part, call in zip(self._parts, calls, strict=True)]
                    if layer in self._tapped:
                        hidden = backend.to_host(stream[0]).numpy()
                        parts = [p.with_tap(layer, hidden[own]) for p, own in zip(parts, self._rows(), strict=True)]
            if trace is not None and routes is not None and any(trace.wants(part.segment) for part in parts):
                shares = backend.to_host(routes.shares).numpy()
                for part, own in zip(parts, self._rows(), strict=True):
                    trace.record(part.segment, layer, routes.chosen[own], shares[own])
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
        outcomes = [Outcome(self._model, p, own, self._tapped) for p, own in zip(self._parts, logits, strict=True)]
        self._parts, self._stream = [], None
        return outcomes

    @torch.inference_mode()
    def snapshot(self, sequence: Sequence, lasting: bool = False) -> Snapshot:
        """Its segment as it stands, without the draft. A `lasting` one has a copy of its rows, since a view would
        keep the whole stream in memory."""
        part = next(part for part in self._parts + self._joining if part.segment.sequence is sequence)
        segment, state = part.segment, part.state
        if part in self._joining or self.layer == 0:  # nothing has been computed for it in this pass
            return state if state.stream else replace(state, inner={})
        assert self._stream is not None
        own = self._rows()[self._parts.index(part)]
        hidden, blocks = (x[own][: segment.stop - segment.start] for x in self._stream)
        stream = self._copied([(hidden, blocks)]) if lasting and len(self._parts) > 1 else (hidden, blocks)
        text = sequence.text.prefix(segment.stop)
        position = PrefillPosition(segment.stop, segment.start, self.layer, state.position.stateless)
        taps = {layer: rows[: len(hidden)] for layer, rows in state.taps.items()}
        return Snapshot(text, position, state.layers, stream=stream, inner=state.inner, taps=taps)

    @torch.inference_mode()
    def leave(self, sequence: Sequence) -> None:
        """Give the sequence its state back, and go on without its rows."""
        sequence.state_between_passes = self.snapshot(sequence, lasting=True)
        self._joining = [part for part in self._joining if part.segment.sequence is not sequence]
        rows_of = dict(zip(self._parts, self._rows(), strict=True))
        staying = [part for part in self._parts if part.segment.sequence is not sequence]
        if self._stream is not None and len(staying) < len(self._parts):
            hidden, blocks = self._stream
            self._hold(staying, [(hidden[rows_of[part]], blocks[rows_of[part]]) for part in staying])

    def _take(self, segment: Segment) -> _Part:
        state = segment.sequence.take_state()
        assert state is not None
        inner = state.inner if state.stream else dict.fromkeys(segment.snapshot_at, ())
        layers, state = list(state.layers), replace(state, layers=())  # so that an old buffer goes as a new one comes
        for index, layer in enumerate(layers):  # now, or a save inside the pass would hold on to the old buffers
            if isinstance(layer, MlaState) and len(layer.buffer) < segment.end and not state.position.stateless:
                layers[index] = self._model.retry_on_gpu_abort(self._model.memory.with_room, layer, segment.end)
        return _Part(segment, replace(state, layers=tuple(layers), inner=inner))

    def _join(self) -> None:
        """Add the rows of the segments that begin, or were interrupted, at this layer."""
        due = [part for part in self._joining if part.state.position.layers_done == self.layer]
        if not due:
            return
        streams = [] if self._stream is None else [self._stream]
        if self.layer == 0:
            streams.append(self._embed([part.segment for part in due]))
        else:
            streams += [part.state.stream for part in due if part.state.stream]
        joined = [replace(part, state=replace(part.state, stream=None)) for part in due]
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
        """Make these the parts of the pass, with their streams joined in the same order."""
        if len(streams) > 1:
            streams = [self._copied(streams)]
        self._parts, self._stream = parts, streams[0] if streams else None
        # The order in which their experts are cached: each sequence's last token, then each one's last but one, ...
        drafts = (len(part.segment.draft) for part in parts)
        certain = (reversed(range(own.start, own.stop - n)) for own, n in zip(self._rows(), drafts, strict=True))
        self._certain_rows = [row for rows in itertools.zip_longest(*certain) for row in rows if row is not None]

    def _copied(self, streams: list[Stream]) -> Stream:
        """One after another, in new memory even if there is only one."""
        hidden, blocks = zip(*streams, strict=True)
        if sum(map(len, hidden)) > USEFUL_PASS:  # the layers' working memory makes room for it
            self._model.backend.release_cached()
        return self._model.retry_on_gpu_abort(lambda: (torch.cat(hidden), torch.cat(blocks)))

    def _rows(self) -> list[slice]:
        """Each part's, in the stream."""
        bounds = itertools.accumulate((part.segment.width for part in self._parts), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(bounds)))
