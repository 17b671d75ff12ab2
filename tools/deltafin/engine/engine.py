"""The engine that every command, the server and the Python API share: it steps, and each step serves all who fit."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Self

from deltafin import host, memory
from deltafin.console import say
from deltafin.engine import decoding
from deltafin.engine.passes import Outcome, Pass
from deltafin.engine.request import Request
from deltafin.engine.sequence import Segment, Sequence, detach
from deltafin.engine.startup import EngineParts
from deltafin.errors import Cancelled
from deltafin.storage.budget import release_memory

STOP_CHECK_S = 0.2  # a signal handler cannot wake a loop that waits for work


class Engine(EngineParts):
    """Create, step and close it on one thread, the model's. `check` and `submit` are for any."""

    passes = 0
    profile: Mapping[str, float] = {}  # the last pass's seconds by phase
    _pass: Pass | None = None
    _awake: contextlib.ExitStack | None = None  # keeps the machine from sleeping while there is work
    _starved_since: float | None = None  # since when requests have held memory that the first sequence needs
    _counted_until = 0.0  # the time up to which the scheduler's turns have been counted
    _read_before = 0, 0  # the bytes and the experts that had been read when the running pass was prepared

    # The loop

    def step(self) -> None:
        """Let sequences join and leave, and run one pass for those that are running, or a long pass's turn.

        An error in the pass itself, a failed read say, ends all of them with their work saved, and is then raised.
        """
        with self._stepping:
            self._counted_until = self.cost.clock()
            try:
                if self._admit() and (segments := self._prepare_pass()):
                    self._run_pass(segments)
            except BaseException as error:
                self._fail_running(error)
                if not isinstance(error, Cancelled):
                    raise

    def _run_pass(self, segments: list[Segment]) -> None:
        self.model.meter.restart()
        self._pass = batch = Pass(self.model, segments, self._features.held, self.drafters.taps)
        self.cost.begin_pass(sum(s.width for s in segments), all(s.sequence.decoding for s in segments), batch.layer)
        batch.report_progress()
        while not batch.at_head:
            self._run_layer(batch)
            self.budget.after_layer()
            self.saves.after_layer(batch)
            self.cost.after_layer()
            self._count_turn()
            batch.report_progress()
            if not batch.at_head and self.scheduler.should_pause():
                return self._pause(batch)
        outcomes, self._pass = batch.finish(), None
        try:
            self.cost.end_pass()
            self._count_pass(segments, ended=True)
            self.drafters.feed_certain(outcomes)
            while outcomes:  # each is let go at once, since it holds a state
                outcome = outcomes.pop(0)
                self._guarded(self._advance, outcome.segment.sequence, outcome)
        finally:  # after Ctrl-C, those whose turn did not come still keep the pass's work
            for outcome in outcomes:
                self.saves.after_pass(outcome.segment.sequence, outcome.snapshots, outcome.state(0))
        self._count_turn()

    # For callers

    def check(self, request: Request) -> None:
        request.check(self.config, self.max_context)
        if request.pictures:
            self._features.check(request)

    def submit(self, *sequences: Sequence) -> None:
        """Their requests must have passed `check`. Sequences that are submitted together are one answer: no journal
        of theirs is deleted until all have finished."""
        for sequence in sequences:
            sequence.group = sequences
        self.scheduler.add(sequences)

    def run_until(self, condition: Callable[[], object], urgent: Sequence | None = None) -> None:
        """The one driver of the loop: step until `condition()` holds, and wait for work while there is none.

        A pass that fails has given its sequences their `error`, so only an interruption is raised here. `urgent` is a
        sequence that the caller is blocked on, which must not wait for ever behind others.
        """
        while not condition():
            if urgent is not None:
                self.scheduler.move_to_front(urgent)
            if self.scheduler.wait(STOP_CHECK_S):
                with contextlib.suppress(Exception):
                    self.step()
            else:
                self.budget.lend()

    def end_stopped(self) -> None:
        """End the sequences that were cancelled or have failed, without waiting for the next step."""
        with self._stepping:
            for sequence in self.scheduler.line():
                if sequence.must_stop:
                    self._end(sequence)
            self.journals.close_delivered()

    def close(self) -> None:
        """Interrupts every sequence, and returns once the saved state is on disk."""
        with self._stepping, self._opened:
            for sequence in self.scheduler.line():
                self._end(sequence)
            self.journals.close_delivered(closing=True)
        for name in ("model", "budget", "saves", "drive", "drafters", "_features"):
            vars(self).pop(name, None)  # frees their memory even while a caller holds the engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The stages of a step

    def _admit(self) -> bool:
        """Decide who runs, and give each its state.

        Returns False if the pass should wait a step, so that replayed tokens or endings are delivered first.
        """
        self.end_stopped()
        must_deliver, candidates = False, self.scheduler.candidates()
        for sequence in candidates:
            if sequence.began_at is None:
                self._guarded(self._begin, sequence)
                must_deliver |= sequence.ended or bool(sequence.reply)
        if must_deliver:
            return False
        if not all(sequence.resident for sequence in candidates):
            self.saves.locate(candidates, self.scheduler.fits_one_pass)
        were_running = self.scheduler.running
        least = self.scheduler.admit(candidates)
        running = self.scheduler.running
        for sequence in were_running:
            if sequence not in running:
                self.saves.put_aside(sequence)
        if not self.budget.admit(least if running else None):
            self._wait_for_requests()
            return False
        self._starved_since = None
        for sequence in candidates:  # even one that is not running asks, with `waits_for_prefix`, for a snapshot
            if not sequence.resident and not self.scheduler.waits_for_prefix(sequence) and sequence in running:
                self.budget.fit(least)
                replied = len(sequence.reply)
                self._guarded(self._restore, sequence, least.borrowed_bytes)
                must_deliver |= not sequence.resident or len(sequence.reply) > replied
        return bool(running) and not must_deliver

    def _wait_for_requests(self) -> None:
        """Other requests hold memory that the first sequence needs. If they keep it, the youngest are sent away."""
        self._starved_since = self._starved_since or time.monotonic()
        time.sleep(memory.RETRY_S)
        if time.monotonic() - self._starved_since > memory.WAIT_S and (line := self.scheduler.line()):
            # One that gives way goes first. One whose caller keeps its reply, to be fetched later, goes last.
            youngest = max(reversed(line), key=lambda s: (s.request.gives_way, s.request.kept_reply is None))
            youngest.fail(memory.NoMemory.busy("This request"))

    def _prepare_pass(self) -> list[Segment]:
        """Choose its rows, make room for them, and turn their pictures into features."""
        self._read_before = self.bytes_read, self.model.experts.reads  # the drafter's and the tower's count too
        if (planned := self.scheduler.next_long_pass()) is None:
            self.drafters.draft([sequence for sequence in self.scheduler.ready() if sequence.decoding])
            planned = self.scheduler.next_pass()
        segments, demand = planned
        if self._features.held:
            self._features.keep_for(self.scheduler.running, segments)
        self.budget.fit(demand)
        self.saves.make_room(segments, self.scheduler.running, demand.borrowed_bytes)
        if demand.tower_bytes:
            self._features.make_missing(segments, self.end_stopped)
            self.end_stopped()
        return [segment for segment in segments if not segment.sequence.ended]

    def _run_layer(self, batch: Pass) -> None:
        """Those who must stop leave first. If a wait is broken off for one of them, the others run the layer again."""
        while True:
            for sequence in self.scheduler.running:
                if sequence.must_stop:
                    self._end(sequence)
            if not batch.segments:
                raise Cancelled
            try:
                return batch.run_layer(self.trace)
            except Cancelled:
                if not self._someone_must_stop():
                    raise
            self.model.abandon_reads()  # only now, with the exception gone, can its tensors' memory be given back
            self.end_stopped()

    def _pause(self, batch: Pass) -> None:
        """Give each sequence its segment as it stands. A later pass takes it on from that layer."""
        release_memory(self.model.backend)  # the others take their turn in its working memory
        for sequence in batch.sequences:
            sequence.state_between_passes = state = batch.snapshot(sequence, lasting=True)
            sequence.position = state.position
        self._pass = None
        self.cost.pause_pass(batch.layer)
        self._count_pass(batch.segments, ended=False)

    def _count_turn(self) -> None:
        before, self._counted_until = self._counted_until, self.cost.clock()
        self.scheduler.turns.count(self._counted_until - before)

    def _count_pass(self, segments: list[Segment], ended: bool) -> None:
        """Every sequence counts the whole of a pass that it shared."""
        self.passes += 1 if ended else 0
        bytes_before, experts_before = self._read_before
        for stats in (segment.sequence.stats for segment in segments):
            stats.passes += 1 if ended else 0
            stats.bytes_read += self.bytes_read - bytes_before
            stats.expert_reads += self.model.experts.reads - experts_before
        self.profile = self.model.meter.read()
        if self.settings.profile:
            rows = sum(segment.width for segment in segments)
            phases = ", ".join(f"{phase} {spent * 1e3:.1f}" for phase, spent in self.profile.items())
            name = f"pass {self.passes}" if ended else "paused pass"
            say(f"{name} ({rows} tokens) {sum(self.profile.values()) * 1e3:.1f} ms: {phases}")

    # One sequence's life

    def _begin(self, sequence: Sequence) -> None:
        if self._awake is None:
            self._awake = contextlib.ExitStack()
            self._awake.enter_context(host.keep_awake())
        self._features.begin(sequence)
        request = sequence.request
        room = self.max_context - len(request.prompt) + 1  # the last token is never fed
        sequence.most_new = room if request.max_new is None else min(room, request.max_new)
        sequence.journal, sequence.began_at = self.journals.open(request), time.perf_counter()
        self.drafters.begin(sequence)
        decoding.begin(sequence)

    def _restore(self, sequence: Sequence, borrowed_bytes: int) -> None:
        if (state := self.saves.restore(sequence, self.scheduler.running, borrowed_bytes)) is None:
            return
        position = state.position
        if sequence.stats.passes == 0:
            sequence.stats.reused_tokens = min(position.computed_tokens, len(sequence.request.prompt))
        if position.layers_done and position.rows > 1:  # not in the middle of a reply's text
            say(f"Resuming an interrupted pass after layer {position.layers_done} of {self.config.layers}.")
        missing = sequence.length - position.computed_tokens
        if missing and self._may_download and (notice := self.weights.download_notice(missing)):
            say(notice)
        if state.scores is not None and sequence.request.score_prompt:
            decoding.take_scores(sequence, state.scores)
        if state.logits is not None and position.end > sequence.first_wanted:
            decoding.advance(sequence, position.end - 1, state.logits[None])

    def _advance(self, sequence: Sequence, outcome: Outcome) -> None:
        accepted = 0
        try:
            for logits in (snapshot.logits for snapshot in outcome.snapshots if snapshot.logits is not None):
                decoding.check_finite(logits)
            accepted = decoding.advance(sequence, outcome.first, outcome.logits, outcome.segment.draft)
            self.drafters.feed_accepted(outcome, accepted)
        except decoding.NonFinite:
            self.saves.forget(sequence)
            raise
        finally:  # whatever else went wrong, the pass's work is sound
            if sequence.resident:
                self.saves.after_pass(sequence, outcome.snapshots, outcome.state(accepted))

    def _end(self, sequence: Sequence) -> None:
        if self._pass is not None and sequence in self._pass.sequences:
            self._pass.leave(sequence)
        if sequence.finish_reason is None:
            sequence.error = sequence.error or Cancelled()
        self.scheduler.remove(sequence)
        sequence.ended = True
        try:
            self.saves.leave(sequence)
            self.waits.after_reply(sequence)
            sequence.complete_stats()
        finally:
            try:
                sequence.listener.on_end(sequence)
            except Exception as error:
                sequence.fail(error)
            if all(other.ended for other in reversed(sequence.group)):
                self.journals.close(sequence.group)
            if not self.scheduler.candidates():
                self._fall_idle()

    def _fall_idle(self) -> None:
        awake, self._awake = self._awake, None
        self.budget.least = self._starved_since = None
        if awake is not None:
            awake.close()

    # Failing and leaving

    def _guarded(self, work: Callable[..., None], sequence: Sequence, *more: object) -> None:
        """Work for one sequence alone, so that its failure is nobody else's."""
        try:
            work(sequence, *more)
        except Exception as error:
            sequence.fail(error)
        if sequence.error is not None or sequence.finish_reason is not None:
            self._end(sequence)

    def _fail_running(self, error: BaseException) -> None:
        """Every request must get its ending, even if the device is too broken for its work to be saved."""
        batch, self._pass = self._pass, None
        in_pass = batch.sequences if batch else []
        affected = self.scheduler.running or self.scheduler.candidates()  # so that no failure can repeat for ever
        detach(error)
        with contextlib.suppress(Exception):
            self.model.abandon_reads()
        for sequence in in_pass if isinstance(error, Cancelled) else affected:
            sequence.error = sequence.error or (error if isinstance(error, Exception) else Cancelled())
            with contextlib.suppress(Exception):
                if batch and sequence in in_pass:
                    sequence.state_between_passes = batch.snapshot(sequence, lasting=True)
            with contextlib.suppress(Exception):
                self._end(sequence)

    def _on_wait(self, machine: str | None) -> None:
        """A worker may be gone for hours, so nobody who wants to leave is kept until the layer has ended."""
        if self._pass is not None:
            self.cost.after_wait()
            self._counted_until = self.cost.clock()  # waiting for a worker is nobody's turn
            self._pass.report_progress(waiting_for=machine)
            if machine is not None and self._someone_must_stop():
                raise Cancelled

    def _someone_must_stop(self) -> bool:
        return any(sequence.must_stop for sequence in self.scheduler.line())

    def _pass_is_abandoned(self) -> bool:
        return self._pass is not None and all(sequence.must_stop for sequence in self._pass.sequences)
