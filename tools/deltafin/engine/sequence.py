"""One sequence on its way through the model: restored from saved state, advanced by passes, and saved again."""

import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from collections.abc import Sequence as Ids

import numpy as np

from deltafin.console import say
from deltafin.engine.passes import NonFinite, Pass
from deltafin.engine.request import Stats
from deltafin.engine.runtime import Runtime
from deltafin.engine.snapshot import Place, Snapshot
from deltafin.errors import Cancelled
from deltafin.model.state import LayerState, MlaState, sealed, tensors_of

WEAR_BYTES_PER_S = 2e6  # the most that saves during long work write on average: K3's state about every four minutes
LEAST_SAVE_INTERVAL_S = 2.0
MOST_MARKS = 2  # the memory plan has room for this many snapshots inside a pass


class Sequence:
    def __init__(
        self, runtime: Runtime, stats: Stats, cancel: threading.Event, on_layer: Callable[[Pass], None]
    ) -> None:
        self.restored = 0  # tokens that came whole from saved state
        self._runtime = runtime
        self._stats = stats
        self._cancel = cancel
        self._on_layer = on_layer
        self._layers: list[LayerState] = []
        self._tokens: tuple[int, ...] = ()
        self._logits: np.ndarray | None = None  # of the last of those tokens
        self._running: Pass | None = None
        self._checked: tuple[Pass, np.ndarray] | None = None  # a pass whose draft is still being judged
        self._accepted = 0
        # The last saves made in passing, between passes (True) and inside one (False). The first kind outlives the
        # second, because a later run with less memory may not be able to resume so long a pass.
        self._stages: dict[bool, str] = {}
        self._saved_at = time.monotonic()
        self._saved_place = Place(0, 0)

    def feed(
        self, tokens: tuple[int, ...], first_wanted: int, marks: Collection[int] = ()
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Bring a new sequence to the end of `tokens`, with a snapshot at each of `marks`.

        Yields the logits from `first_wanted` on, pass by pass, each time with the position of the first row.
        """
        self._restore(tokens, first_wanted)
        if self._logits is not None and len(self._tokens) > first_wanted:
            yield first_wanted, self._logits[None]
        if (missing := len(tokens) - len(self._tokens)) and (notice := self._runtime.weights.download_notice(missing)):
            say(notice)
        while len(self._tokens) < len(tokens):
            logits = self._run(self._running or self._next_pass(tokens, marks), first_wanted)
            if len(self._tokens) in marks:
                self._save(in_passing=False)
            elif False in self._stages and len(self._tokens) < len(tokens):
                self._save(in_passing=True)
            if len(self._tokens) > first_wanted:
                yield len(self._tokens) - len(logits), logits

    def step(self, token: int, draft: Ids[int]) -> np.ndarray:
        """One more token, with a draft of what follows. Returns the logits after it and after each drafted token."""
        self._settle()
        step = Pass(self._runtime.model, self._layers, (*self._tokens, token), len(self._tokens), draft)
        logits = self._run(step, len(self._tokens))
        self._checked, self._accepted = (step, logits), 0
        return logits

    def accept_next(self) -> None:
        """The draft's next token is the one that the model chose."""
        self._accepted += 1

    def close(self, finished: bool) -> None:
        """Save where the sequence stands. Unfinished work is saved as a stage, for the same request to replace."""
        if self._running is not None:
            self._runtime.model.abandon_reads()
        self._settle()
        self._save(in_passing=not finished)
        self._layers, self._running, self._logits = [], None, None

    def _restore(self, tokens: tuple[int, ...], first_wanted: int) -> None:
        runtime, planner = self._runtime, self._runtime.budget.planner
        runtime.budget.fit(len(tokens), 1)

        def usable(place: Place) -> bool:
            fits = place.finished or place.length - place.start <= planner.pass_tokens(place.start, spare_bytes=0)
            return fits and place.serves(first_wanted)

        def make_room() -> None:
            runtime.saved.trim(planner.saved_bytes - MOST_MARKS * planner.sizes.recurrent_state)

        found = runtime.saved.find(tokens, usable, make_room)
        if found is None:
            self._layers = runtime.model.memory.empty_states()
            return
        name, snapshot = found
        self._layers, self._saved_place = list(snapshot.layers), snapshot.place
        self._tokens, self._logits = tokens[: snapshot.place.start], snapshot.logits
        self.restored = snapshot.place.start
        if snapshot.unfinished is not None:
            self._running, self._stages[False] = Pass.resume(runtime.model, self._layers, snapshot), name
            if self._running.width > 1:  # not in the middle of a reply's text
                say(f"Resuming an interrupted pass after layer {snapshot.place.done} of {len(self._layers)}.")

    def _next_pass(self, tokens: tuple[int, ...], marks: Collection[int]) -> Pass:
        """Passes of equal length, as few as memory allows, since each reads the whole spine."""
        start, longest = len(self._tokens), self._runtime.budget.pass_tokens(len(self._tokens))
        passes = -(-(len(tokens) - start) // longest)
        stop = start + -(-(len(tokens) - start) // passes)
        inside = sorted({mark for mark in marks if start < mark < stop})
        inside = inside if len(inside) <= MOST_MARKS else [inside[0], inside[-1]]
        return Pass(self._runtime.model, self._layers, tokens[:stop], start, marks=inside)

    def _run(self, current: Pass, first_wanted: int) -> np.ndarray:
        runtime = self._runtime
        self._running = current
        runtime.model.meter.restart()
        self._make_room(current)
        observe = functools.partial(runtime.trace.record, self._stats.passes, current.start)
        self._on_layer(current)
        while current.done < runtime.model.config.layers:
            if self._cancel.is_set():
                raise Cancelled
            current.step(observe)
            runtime.budget.after_layer()
            self._save_if_due(current)
            self._on_layer(current)
        try:
            logits, snapshots = current.finish(first_wanted)
        except NonFinite:
            self.forget()
            raise
        self._running, self._tokens, self._logits = None, current.tokens, logits[-1 - len(current.draft)].copy()
        for snapshot in snapshots:
            runtime.saved.save(snapshot)
        self._count(current)
        return logits

    def forget(self) -> None:
        """The state is worthless: save nothing more, and drop what was saved of it in passing."""
        for stage in self._stages.values():
            self._runtime.saved.discard(stage)
        self._running = self._checked = self._logits = None

    def _make_room(self, current: Pass) -> None:
        planner, end = self._runtime.budget.planner, current.start + current.width
        self._runtime.budget.fit(end, current.width)
        # What this pass will not replace costs nothing more in a snapshot: latents that have room to grow.
        staying = [s.buffer for s in self._layers if isinstance(s, MlaState) and len(s.buffer) >= end]
        self._runtime.saved.trim(planner.saved_bytes - current.snapshots_taken * planner.sizes.recurrent_state, staying)
        del staying
        for layer, state in enumerate(self._layers):  # now, or a save inside the pass would hold on to the old ones
            if isinstance(state, MlaState):
                self._layers[layer] = self._runtime.model.memory.with_room(state, end)

    def _count(self, current: Pass) -> None:
        runtime = self._runtime
        self._stats.passes += 1
        runtime.profile = runtime.model.meter.read()
        if runtime.settings.profile:
            phases = ", ".join(f"{phase} {seconds * 1e3:.1f}" for phase, seconds in runtime.profile.items())
            total_ms = sum(runtime.profile.values()) * 1e3
            say(f"pass {self._stats.passes} ({current.width} tokens) {total_ms:.1f} ms: {phases}")

    def _settle(self) -> None:
        if self._checked is not None:
            (checked, logits), self._checked = self._checked, None
            self._logits = None  # until the state is whole again
            self._tokens = checked.accept(self._accepted)
            self._logits = logits[self._accepted].copy()

    def _save_if_due(self, current: Pass) -> None:
        elapsed_s = time.monotonic() - self._saved_at
        if elapsed_s < LEAST_SAVE_INTERVAL_S:
            return
        state_bytes = sum(tensor.nbytes for state in self._layers for tensor in tensors_of(state))
        if elapsed_s * WEAR_BYTES_PER_S >= state_bytes * (1 + current.snapshots_taken):
            self._save(in_passing=True)

    def _save(self, in_passing: bool) -> None:
        if self._running is not None and self._running.done:
            snapshot = self._running.snapshot()
        elif self._logits is not None:
            length = len(self._tokens)
            snapshot = Snapshot(self._tokens, Place(length, length), tuple(map(sealed, self._layers)), self._logits)
        else:
            return
        if snapshot.place != self._saved_place:
            finished = snapshot.place.finished
            outdated = [self._stages.pop(kind) for kind in (False, finished) if kind in self._stages]
            name = self._runtime.saved.save(snapshot, replaces=outdated)
            if in_passing:
                self._stages[finished] = name
            self._saved_at, self._saved_place = time.monotonic(), snapshot.place
