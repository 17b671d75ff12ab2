"""The engine that every command, the server and the Python API share: it steps, and each step serves all who fit."""

import contextlib
import hashlib
import threading
import time
import traceback
from collections import abc
from collections.abc import Callable, Iterator

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import Weights
from deltafin.console import memory_size, say
from deltafin.engine import decoding
from deltafin.engine.draft import Drafter, NgramDrafter, Pacer, PassCosts
from deltafin.engine.generation import OnProgress, PromptLogits, Tokens
from deltafin.engine.journal import Journals
from deltafin.engine.lossy import lossy_choices, routing_identity
from deltafin.engine.pace import Pace
from deltafin.engine.passes import Outcome, Pass
from deltafin.engine.request import Progress, Request, Setup
from deltafin.engine.sampling import Sampler
from deltafin.engine.save_policy import SavePolicy
from deltafin.engine.saved import SavedStates
from deltafin.engine.scheduler import Scheduler
from deltafin.engine.sequence import Segment, Sequence
from deltafin.engine.state_folder import StateFolder
from deltafin.engine.thinking import ThinkingMeter
from deltafin.engine.trace import Trace
from deltafin.errors import Cancelled, DeltafinError
from deltafin.kernels import native
from deltafin.kernels.backend import Backend
from deltafin.kernels.select import open_backend
from deltafin.model.binding import choose_layer_class
from deltafin.model.model import Model
from deltafin.model.trial import Trial
from deltafin.settings import GB, Settings
from deltafin.storage.budget import Budget, Claim, choose_planner
from deltafin.storage.drive import Drive
from deltafin.storage.meter import Meter
from deltafin.storage.plan import MemoryPlan

ARITHMETIC_VERSION = 1  # raise it with any change outside the kernels that alters a bit of the logits


class Engine:
    """Create, step and close it on one thread, the model's. `check` and `submit` are for any. It owns `weights`.

    `backend` stands in for the one that the settings would choose, and stays the caller's to close.
    """

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        trust_remote_code: bool = False,
        backend: Backend | None = None,
        cache_experts: bool = True,
    ) -> None:
        self.weights, self.config, self.settings = weights, weights.config, settings
        self.drafter: Drafter | None = NgramDrafter() if settings.spec else None
        self.pace = Pace()
        self.passes = 0
        self.profile: dict[str, float] = {}  # the last pass's seconds by phase
        self._pass_costs = PassCosts()
        self._pass: Pass | None = None
        self._stepping = threading.RLock()  # a Python program may read two streams from two threads
        self._awake = contextlib.ExitStack()
        self._idle = True
        with contextlib.ExitStack() as resources:
            resources.callback(weights.close)
            self._open(resources, trust_remote_code, backend, cache_experts)
            self._resources = resources.pop_all()
        self._announce()

    @property
    def plan(self) -> MemoryPlan:
        return self.budget.plan

    @property
    def bytes_read(self) -> int:
        return self.drive.reader.bytes_read

    def check(self, request: Request) -> None:
        request.check(self.config, self.max_context)

    def submit(self, *sequences: Sequence) -> None:
        """Their requests must have passed `check`. Sequences that are submitted together are one answer: no journal
        of theirs is deleted until all have finished."""
        group = list(sequences)
        for sequence in group:
            sequence.group = group
        self.scheduler.add(group)

    def generate(
        self, request: Request, cancel: threading.Event | None = None, on_progress: OnProgress | None = None
    ) -> Tokens:
        """Submit a request, and step as its tokens are asked for. Once `cancel` is set, that raises Cancelled."""
        return Tokens(self, request, cancel, on_progress)

    def forced_logits(
        self,
        ids: abc.Sequence[int],
        first: int = 0,
        cancel: threading.Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Iterator[np.ndarray]:
        """The logits at each position from `first` on, as [rows, vocabulary] for each pass."""
        with PromptLogits(self, Request(ids, 0, prompt_logits=True, first_scored=first), cancel, on_progress) as passes:
            yield from passes

    def step(self) -> None:
        """Let sequences join and leave, and run one pass for those that are running.

        An error in the pass itself, a failed read say, ends all of them with their work saved, and is then raised.
        """
        with self._stepping:
            try:
                if not self._admit():
                    self._run_pass()
            except BaseException as error:
                self._fail_running(error)
                if not isinstance(error, Cancelled):
                    raise

    def end_stopped(self) -> None:
        """End the sequences that were cancelled or have failed, without waiting for the next step."""
        with self._stepping:
            for sequence in self.scheduler.line():
                if sequence.must_stop:
                    self._end(sequence)
            self.journals.close_delivered()

    def close(self) -> None:
        """Interrupts every sequence, and returns once the saved state is on disk."""
        with self._stepping, self._resources:
            for sequence in self.scheduler.line():
                self._end(sequence)
            self.journals.close_delivered(closing=True)
        for name in ("model", "budget", "saves", "drive"):  # frees the memory even while a caller holds the engine
            vars(self).pop(name, None)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The loop

    def _admit(self) -> bool:
        """Decide who runs, and give each its state. Returns True if someone should hear of that before a long pass."""
        self.end_stopped()
        news, candidates = False, self.scheduler.candidates()
        for sequence in candidates:
            if sequence.began_at is None:
                self._guarded(self._begin, sequence)
                news |= sequence.ended or bool(sequence.reply)
        if news:
            return True
        self.saves.locate([s for s in candidates if not s.resident], self.scheduler.fits_one_pass)
        were_running = self.scheduler.running
        least = self.scheduler.admit(candidates, self.budget.withheld_bytes)
        running = self.scheduler.running
        for sequence in were_running:
            if sequence not in running:
                self.saves.put_aside(sequence)
        for sequence in candidates:  # even one that must wait for a place asks for its prefix to be kept
            if not sequence.resident and not self.scheduler.waits_for_prefix(sequence) and sequence in running:
                self.budget.fit(least)
                replied = len(sequence.reply)
                self._guarded(self._restore, sequence)
                news |= not sequence.resident or len(sequence.reply) > replied
        return news or not running

    def _run_pass(self) -> None:
        in_decode = [sequence for sequence in self.scheduler.running if sequence.resident and sequence.decoding]
        for sequence in in_decode:
            decoding.propose_draft(sequence, self.settings.pass_tokens, len(in_decode))
        segments, demand = self.scheduler.next_pass(self.budget.withheld_bytes)
        self.model.meter.restart()
        self.budget.fit(demand)
        self.saves.make_room(segments, self.scheduler.running)
        self._pass = batch = Pass(self.model, segments)
        began, first_layer, reads = time.perf_counter(), batch.layer, (self.bytes_read, self.model.experts.reads)
        self.pace.begin_pass(segments, self.config.layers)
        self._report(batch)
        while not batch.at_head:
            for sequence in self.scheduler.running:
                if sequence.must_stop:
                    self._end(sequence)
            if not batch.segments:
                raise Cancelled
            batch.run_layer(self.trace.record if self.settings.tracing else None)
            self.budget.after_layer()
            self.saves.after_layer(batch)
            self.pace.after_layer()
            self._report(batch)
        outcomes, self._pass = batch.finish(), None
        try:
            self._count(segments, time.perf_counter() - began if first_layer == 0 else None, *reads)
            for outcome in outcomes:
                self._guarded(self._advance, outcome.segment.sequence, outcome)
        finally:  # after Ctrl-C, those whose turn did not come still keep the pass's work
            for outcome in outcomes:
                self.saves.after_pass(outcome.segment.sequence, outcome.snapshots, outcome.state(0))

    def _begin(self, sequence: Sequence) -> None:
        if self._idle:
            self._idle = False
            self._awake.enter_context(host.keep_awake())
        request = sequence.request
        room = self.max_context - len(request.prompt) + 1  # the last token is never fed
        sequence.most_new = room if request.max_new is None else min(room, request.max_new)
        sequence.journal, sequence.began_at = self.journals.open(request), time.perf_counter()
        sequence.sampler = Sampler(request.sampling, sequence.journal.seed, request.constraint)
        sequence.pacer = None if self.drafter is None else Pacer(self.drafter, self._pass_costs)
        sequence.thinking = ThinkingMeter(request.thinking_budget) if request.thinking_budget else None
        decoding.replay(sequence)

    def _restore(self, sequence: Sequence) -> None:
        if (state := self.saves.restore(sequence, self.scheduler.running)) is None:
            return
        place = state.place
        if sequence.stats.passes == 0:
            sequence.stats.reused_tokens = min(place.start, len(sequence.request.prompt))
        if place.done and place.length - place.start > 1:  # not in the middle of a reply's text
            say(f"Resuming an interrupted pass after layer {place.done} of {self.config.layers}.")
        if (missing := sequence.length - place.start) and (notice := self.weights.download_notice(missing)):
            say(notice)
        if state.logits is not None and place.length > sequence.first_wanted:
            decoding.advance(sequence, place.length - 1, state.logits[None])

    def _advance(self, sequence: Sequence, outcome: Outcome) -> None:
        accepted = 0
        try:
            for logits in (snapshot.logits for snapshot in outcome.snapshots if snapshot.logits is not None):
                decoding.check_finite(logits)
            accepted = decoding.advance(sequence, outcome.first, outcome.logits, outcome.segment.draft)
        except decoding.NonFinite:
            self.saves.forget(sequence)
            raise
        finally:  # whatever else went wrong, the pass's work is sound
            if sequence.resident:
                self.saves.after_pass(sequence, outcome.snapshots, outcome.state(accepted))

    def _guarded(self, work: Callable[..., None], sequence: Sequence, *more: object) -> None:
        """Work for one sequence alone, so that its failure is nobody else's."""
        try:
            work(sequence, *more)
        except Exception as error:
            sequence.error = _detached(error)
        if sequence.error is not None or sequence.finish_reason is not None:
            self._end(sequence)

    def _fail_running(self, error: BaseException) -> None:
        """Every request must get its ending, even if the device is too broken for its work to be saved."""
        batch, self._pass = self._pass, None
        in_pass = [segment.sequence for segment in batch.segments] if batch else []
        affected = self.scheduler.running or self.scheduler.candidates()  # so that no failure can repeat for ever
        _detached(error)
        with contextlib.suppress(Exception):
            self.model.abandon_reads()
        for sequence in in_pass if isinstance(error, Cancelled) else affected:
            sequence.error = sequence.error or (error if isinstance(error, Exception) else Cancelled())
            with contextlib.suppress(Exception):
                if batch and sequence in in_pass:
                    sequence.state = batch.snapshot(sequence)
            with contextlib.suppress(Exception):
                self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if self._pass is not None and any(segment.sequence is sequence for segment in self._pass.segments):
            self._pass.leave(sequence)
        if sequence.finish_reason is None:
            sequence.error = sequence.error or Cancelled()
        self.scheduler.remove(sequence)
        sequence.ended = True
        try:
            self.saves.leave(sequence)
            self.pace.after_reply(sequence)
            _time(sequence)
        finally:
            try:
                sequence.listener.on_end(sequence)
            except Exception as error:
                sequence.error = _detached(error)
            if all(other.ended for other in reversed(sequence.group)):
                self.journals.close(sequence.group)
            if not self.scheduler.candidates():
                self._idle = True
                self._awake.close()

    def _pass_is_abandoned(self) -> bool:
        return self._pass is not None and all(segment.sequence.must_stop for segment in self._pass.segments)

    # Reporting

    def _report(self, batch: Pass) -> None:
        for segment in batch.segments:
            sequence = segment.sequence
            sequence.progress = _progress(segment, batch.layers_done(sequence), self.config.layers)
            try:
                sequence.listener.on_progress(sequence.progress)
            except Exception as error:
                sequence.error = _detached(error)

    def _count(self, segments: list[Segment], seconds: float | None, bytes_before: int, reads_before: int) -> None:
        """Every sequence counts the whole of a pass that it shared."""
        self.passes += 1
        for sequence in (segment.sequence for segment in segments):
            sequence.stats.passes += 1
            sequence.stats.bytes_read += self.bytes_read - bytes_before
            sequence.stats.expert_reads += self.model.experts.reads - reads_before
        rows = sum(segment.width for segment in segments)
        if seconds is not None and all(segment.sequence.decoding for segment in segments):
            self._pass_costs.record(rows, seconds)
        self.profile = self.model.meter.read()
        if self.settings.profile:
            phases = ", ".join(f"{phase} {spent * 1e3:.1f}" for phase, spent in self.profile.items())
            say(f"pass {self.passes} ({rows} tokens) {sum(self.profile.values()) * 1e3:.1f} ms: {phases}")

    # Start-up

    def _open(
        self, resources: contextlib.ExitStack, trust_remote_code: bool, backend: Backend | None, cache_experts: bool
    ) -> None:
        weights, settings = self.weights, self.settings
        host.raise_open_file_limit()
        self._layer_class = layer_class = choose_layer_class(weights, settings, trust_remote_code)
        library = native.load(settings)
        if backend is None:
            backend = resources.enter_context(contextlib.closing(open_backend(settings, Trial())))
        self.setup = Setup(backend.name, layer_class.name, weights.spine.value, backend.kernel)

        claim = resources.enter_context(contextlib.closing(Claim(settings.user_cache_dir / "engines")))
        planner = choose_planner(weights, settings, backend, claim, cache_experts)
        meter = Meter(backend.synchronize if settings.profile else None)
        self.drive = resources.enter_context(
            contextlib.closing(Drive(weights, library, meter, self._pass_is_abandoned))
        )
        self.model = Model(self.drive, backend, layer_class, settings)
        resources.callback(self.model.abandon_reads)
        self.budget = Budget(planner, claim, self.model.spine, self.model.experts, backend)
        self.scheduler = Scheduler(planner, settings.pass_tokens)
        self.max_context = planner.max_context

        folder = resources.enter_context(
            contextlib.closing(StateFolder(settings.state_dir, int(settings.state_gb * GB)))
        )
        computation = weights.spine.values, layer_class.identity, backend.name, settings.approx
        model_identity = _digest(weights.identity, *computation, *routing_identity(weights, settings))
        state_identity = _digest(model_identity, backend.arithmetic, ARITHMETIC_VERSION)
        self.journals = Journals(model_identity, folder)
        states = SavedStates(self.model, state_identity, folder, library.crc32c)
        self.saves = resources.enter_context(contextlib.closing(SavePolicy(states, planner, self.model)))
        self.trace = resources.enter_context(contextlib.closing(Trace(settings.trace_path)))

    def _announce(self) -> None:
        config, plan = self.config, self.plan
        pinned = sum(unit < config.layers for unit in plan.pinned_units + plan.host_units)
        say(f"Model:   {self.weights.label} ({config.layers} layers, {self.weights.spine} spine)")
        if lossy := lossy_choices(self.weights, self.settings):
            say(f"Lossy:   {', '.join(lossy)}")
        say(f"Layers:  {self._layer_class.description}")
        say(f"Device:  {self.model.backend.description}")
        say(
            f"Memory:  budget {memory_size(plan.budget_bytes)}: {memory_size(plan.working_bytes)} working, "
            f"{memory_size(plan.state_bytes)} state, {pinned} of {config.layers} layers pinned "
            f"({memory_size(plan.pinned_bytes)}), expert cache {memory_size(plan.cache_bytes)}"
        )
        say(f"Limits:  longest context {plan.max_context:,} tokens, longest pass {plan.pass_tokens:,}")
        for line in self.weights.notices():
            say(line)


def _progress(segment: Segment, layer: int, layers: int) -> Progress:
    sequence, rate = segment.sequence, None
    if sequence.decode_began is not None and len(sequence.reply) > sequence.decode_began[1]:
        rate = (time.perf_counter() - sequence.decode_began[0]) / (len(sequence.reply) - sequence.decode_began[1])
    phase, prompt = "decode" if sequence.decoding else "prefill", len(sequence.request.prompt)
    return Progress(phase, layer, layers, segment.width, min(segment.start, prompt), prompt, len(sequence.reply), rate)


def _detached(error: BaseException) -> BaseException:
    """Without its traceback, whose frames would keep a whole pass in memory. A bug keeps that as text."""
    if isinstance(error, Exception) and not isinstance(error, DeltafinError | OSError | Cancelled):
        error.add_note("".join(traceback.format_exception(error)))
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def _time(sequence: Sequence) -> None:
    stats, now = sequence.stats, time.perf_counter()
    first_token = sequence.decode_began[0] if sequence.decode_began else now
    stats.prefill_s, stats.decode_s = first_token - (sequence.began_at or now), now - first_token
    stats.peak_rss_bytes = host.peak_resident_bytes()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
