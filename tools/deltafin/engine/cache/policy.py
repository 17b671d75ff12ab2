"""When a state is restored, kept and written, under one budget for the SSD's wear.

There are two kinds of save. A *snapshot* is for later requests: it is kept in memory at once, and written when the
budget allows. A *checkpoint* protects long work against a crash: it is only written, and the next one replaces it.
"""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from deltafin.drafter.session import Session
from deltafin.engine.cache.erasure import Erasure
from deltafin.engine.cache.snapshot import Snapshot, SnapshotName
from deltafin.engine.cache.store import SavedStates
from deltafin.engine.decoding import score_table
from deltafin.engine.passes import Pass
from deltafin.engine.request import Prompt
from deltafin.engine.sequence import LEAST_SHARED, PrefillPosition, Segment, Sequence, SnapshotRank
from deltafin.model.model import Model
from deltafin.model.state import MlaState
from deltafin.storage.plan import Demand, Planner

P = ParamSpec("P")
T = TypeVar("T")

SNAPSHOT_INTERVAL = 1024  # tokens, inside a long prompt
WEAR_BYTES_PER_S = 2e6  # the most that is written on average: K3's state about every four minutes
FIRST_CREDIT_BYTES = 32e6
CREDIT_LIMIT_S = 3600.0  # the budget saves up at most so many seconds' worth
LONG_SNAPSHOT = 64  # tokens, which on K3 take minutes to compute again
LEAST_CHECKPOINT_INTERVAL_S = 2.0
CHOICE_TOKENS = (1, 32, 8, 4, 2, 16, 64)  # guesses at the length of a scored text's ending, the most useful first


class Overdraft(IntEnum):
    """The debt in seconds up to which a write may still begin. The dearer the work is to do again, the more."""

    NONE = 0
    LONG_SNAPSHOT = 1800
    INTERRUPTED = 3600


class WriteBudget:
    """Each write runs up a debt of seconds, which passing time pays off. Time without debt is saved up as credit."""

    def __init__(self) -> None:
        self._paid_at = time.monotonic() - FIRST_CREDIT_BYTES / WEAR_BYTES_PER_S

    def allows(self, nbytes: int, overdraft_s: int = Overdraft.NONE) -> bool:
        """With an overdraft the size does not count, or smaller writes would hold a long context's back for ever."""
        debt_s = self._paid_at - time.monotonic()
        return debt_s <= overdraft_s if overdraft_s else -debt_s >= min(nbytes / WEAR_BYTES_PER_S, CREDIT_LIMIT_S)

    def spend(self, nbytes: int) -> None:
        self._paid_at = max(self._paid_at, time.monotonic() - CREDIT_LIMIT_S) + nbytes / WEAR_BYTES_PER_S


@dataclass
class _PendingWrite:
    """A snapshot in memory that waits for the budget. The greatest overdraft goes first, and then the most tokens."""

    overdraft_s: Overdraft = Overdraft.NONE
    tokens: int = 0  # that it holds beyond the snapshot before it
    nbytes: int = 0
    replaces: list[SnapshotName] = field(default_factory=list)


def _locked(method: "Callable[Concatenate[SavePolicy, P], T]") -> "Callable[Concatenate[SavePolicy, P], T]":
    @functools.wraps(method)
    def locked(policy: "SavePolicy", /, *arguments: P.args, **options: P.kwargs) -> T:
        with policy._lock:
            return method(policy, *arguments, **options)

    return locked


class SavePolicy:
    """`erase` and `snapshots_of` are for any thread, and the rest for the model's. Each holds one lock."""

    def __init__(self, states: SavedStates, planner: Planner, model: Model) -> None:
        self.states = states
        self._lock = threading.RLock()
        self._planner = planner
        self._model = model
        self._budget = WriteBudget()
        self._pending: dict[SnapshotName, _PendingWrite] = {}
        self._room_bytes = planner.saved_bytes  # for saved states in memory, during the running pass
        self._staying: list[Tensor] = []  # what snapshots share with the running sequences at no cost
        self._trimmed_for: object = None  # the situation in which `make_room` last trimmed them
        self._is_writing_rows = False  # a checkpoint inside a pass may be under way

    # Restoring

    @_locked
    def snapshots_of(self, prompt: Prompt) -> list[SnapshotName]:
        return self.states.matches(prompt)

    @_locked
    def locate(self, sequences: list[Sequence], fits_one_pass: Callable[[Sequence], bool]) -> None:
        """Set the position of each that has no state to that of the snapshot that holds most of its work."""
        self.states.folder.scan()
        without_state = [sequence for sequence in sequences if not sequence.resident]
        for sequence in without_state:
            usable = [name for name in self.states.matches(sequence.text) if self._usable(name, sequence)]
            sequence.found = max(usable, key=lambda name: name.position.worth(self._model.config.layers), default=None)
            sequence.position = sequence.found.position if sequence.found else PrefillPosition()
        scoring = [sequence for sequence in sequences if sequence.request.score_prompt]
        unshared = [s for s in without_state if s.only_scores and not self._will_share(s, scoring)]
        for sequence in unshared:
            if sequence.found is None and fits_one_pass(sequence):
                sequence.position = PrefillPosition(sequence.length, stateless=True)

    def _will_share(self, sequence: Sequence, scoring: list[Sequence]) -> bool:
        """Whether a text to score needs a state: it starts like another, or it is alone, so that a state crowds nobody
        out and may serve the next request."""
        if scoring == [sequence]:
            fitting = self._planner.longest(sequence.length, lambda rows: Demand((rows,), rows, logit_tokens=rows))
            return LEAST_SHARED < sequence.length == fitting
        others = (other for other in scoring if other is not sequence and not other.position.stateless)
        return any(sequence.can_take_scores_of(other) or other.can_take_scores_of(sequence) for other in others)

    @_locked
    def restore(self, sequence: Sequence, running: list[Sequence], borrowed_bytes: int) -> Snapshot | None:
        """Give it the state that `locate` found. None if that turns out to be unusable, and it must look again."""
        found, text, position = sequence.found, sequence.text, sequence.position
        under_way = _snapshots_under_way(running)
        room = max(0, self._planner.most_snapshots - under_way)
        if found is None:
            state = Snapshot(text.prefix(position.end), position, self._model.empty_states)
        elif not self._serves(found, sequence):  # its scores have left the memory since
            return None
        elif (held := self.states.held(found)) is not None:
            state = held
        else:
            in_use = (tensor for other in _states_of(running) for tensor in other.memory())
            self.states.trim(self._share_beside(under_way, borrowed_bytes), [*in_use, *_session_memory(running)])
            if (loaded := self.states.load(found, text, room)) is None:
                return None
            self.states.hold(state := loaded)
        inner = dict(itertools.islice(state.inner.items(), room))  # they need room again
        if sequence.session is not None:
            sequence.session = state.session or Session()
        sequence.state_between_passes = replace(state, inner=inner, session=None, scores=None)
        sequence.resident = True
        sequence.kept_length, sequence.saved_at = position.computed_tokens, time.monotonic()
        if not position.finished:
            _replace_checkpoints(sequence, position, found)
        # A system prompt is used by every turn that starts with it, though only a new chat restores it.
        passed, declared = self.states.matches(text), sequence.request.branch_points
        self.states.note_use(passed, used=[name for name in passed if name == found or name.position.end in declared])
        sequence.snapshot_at = self._wanted_snapshots(sequence)
        return state

    def _usable(self, name: SnapshotName, sequence: Sequence) -> bool:
        """One that lies inside a pass is usable only if the rest of that pass fits."""
        at = name.position
        if at.stateless and not (sequence.only_scores and at.end == sequence.length):
            return False
        logits = at.end - max(at.computed_tokens, sequence.first_wanted)
        demand = Demand(() if at.stateless else (at.end,), at.rows, logit_tokens=logits, stateless=int(at.stateless))
        return self._serves(name, sequence) and (at.finished or self._planner.allows_pass(demand))

    def _serves(self, name: SnapshotName, sequence: Sequence) -> bool:
        """Whether the sequence needs no logits from before that snapshot, or only scores that it carries."""
        if name.position.serves(sequence.first_wanted):
            return True
        request, held = sequence.request, self.states.held(name)
        if held is None or held.scores is None or not request.score_prompt or request.prompt_logits:
            return False
        return held.scores.shape[1] > 2 * min(request.top_logprobs or 0, self._model.config.vocab_size)

    def _wanted_snapshots(self, sequence: Sequence) -> dict[int, SnapshotRank]:
        """By the length of the prefix. Where two reasons meet at one length, the later one here counts."""
        request, prompt = sequence.request, sequence.request.prompt
        pictures = () if request.scores else prompt.pictures
        wanted = {span.start: SnapshotRank.BEFORE_PICTURE for span in pictures if span.start >= LEAST_SHARED}
        wanted |= dict.fromkeys(request.branch_points, SnapshotRank.MESSAGES)
        if not request.scores:
            wanted |= dict.fromkeys(range(SNAPSHOT_INTERVAL, len(prompt), SNAPSHOT_INTERVAL), SnapshotRank.INTERVAL)
            wanted[len(prompt)] = SnapshotRank.MESSAGES
        wanted |= {span.stop: SnapshotRank.AFTER_PICTURE for span in pictures}
        points = sorted(request.branch_points)
        wanted |= dict.fromkeys(points[:-1] or points, SnapshotRank.PREAMBLE)
        if not request.scores and (seen := self.states.longest_shared(prompt)) >= sequence.position.end + LEAST_SHARED:
            wanted[seen] = SnapshotRank.BRANCH
        return self._wanted_for_choices(sequence) | wanted if sequence.shares_scores else wanted

    def _wanted_for_choices(self, sequence: Sequence) -> dict[int, SnapshotRank]:
        """Multiple choice scores one context with several endings. Until a second text shows where the context ends,
        that is guessed. The guesses leave room for the snapshots that the next text is likelier to want."""
        length, start = len(sequence.request.prompt), sequence.position.end
        seen = self.states.longest_shared(sequence.request.prompt)
        branches = [seen] if seen > start and seen >= LEAST_SHARED else []
        is_another_choice = length - seen <= CHOICE_TOKENS[1] and seen >= LEAST_SHARED
        reserved = sum([start > 0, bool(branches), is_another_choice])  # a snapshot for each that holds
        room = max(0, self._planner.most_snapshots - reserved)
        guesses = [length - n for n in CHOICE_TOKENS if length - n > max(seen, LEAST_SHARED - 1)][:room]
        wanted = dict.fromkeys([*guesses, length], SnapshotRank.BEFORE_CHOICE)
        return wanted | dict.fromkeys(branches, SnapshotRank.BRANCH)

    # During a pass

    @_locked
    def make_room(self, segments: list[Segment], running: list[Sequence], borrowed_bytes: int) -> None:
        """Bring the snapshots in memory within their share of the budget, less what is borrowed, before a pass.

        A snapshot shares its tensors with the sequence that it came from only until a pass replaces them. So it is
        charged for all of them, except for latents that the pass will extend in place.
        """
        ends = {segment.sequence: segment.end for segment in segments}
        self._staying = [
            layer.buffer
            for sequence in running
            for layer in (sequence.state_between_passes.layers if sequence.state_between_passes else ())
            if isinstance(layer, MlaState) and len(layer.buffer) >= ends.get(sequence, 0)
        ]
        self._staying += _session_memory(running)
        snapshots = sum(len(segment.snapshot_at) for segment in segments)
        snapshots += _snapshots_under_way(sequence for sequence in running if sequence not in ends)
        self._room_bytes = self._share_beside(snapshots, borrowed_bytes)
        self._write_pending()
        situation = (self._room_bytes, self.states.additions, [tensor.data_ptr() for tensor in self._staying])
        if situation != self._trimmed_for:  # from one token to the next it seldom changes
            self.states.trim(self._room_bytes, self._staying)
            self._trimmed_for = situation

    def _share_beside(self, snapshots: int, borrowed_bytes: int) -> int:
        """The memory for saved states while passes are taking so many snapshots."""
        return self._planner.saved_bytes - borrowed_bytes - snapshots * self._planner.sizes.recurrent_state

    @_locked
    def after_layer(self, batch: Pass) -> None:
        """Decoding is saved between its passes, which are short. A prefill is saved inside them too."""
        self._write_pending()
        if self._is_writing_rows and self.states.busy:  # the pass has moved on, so the write alone holds its old rows
            in_use = (tensor for segment in batch.segments for tensor in batch.snapshot(segment.sequence).memory())
            self.states.trim(self._room_bytes, [*self._staying, *in_use])
        self._is_writing_rows = self._is_writing_rows and self.states.busy
        sizes, drafter = self._planner.sizes, self._planner.drafter
        row_bytes = sizes.residual_token + (drafter.tap_bytes if drafter else 0)
        for segment in batch.segments:
            sequence = segment.sequence
            if sequence.decoding or batch.layer <= sequence.position.layers_done:
                continue
            states = 0 if sequence.position.stateless else 1 + len(segment.snapshot_at)
            if self._checkpoint_is_due(sequence, states * sizes.recurrent_state + segment.width * row_bytes):
                self.states.trim(self._room_bytes - sizes.recurrent_state, self._staying)
                self._write_checkpoint(sequence, batch.snapshot(sequence))
                self._is_writing_rows = True
                if self._room_bytes < sizes.recurrent_state:  # its room is borrowed, so wait until it is written
                    self.states.trim(self._room_bytes, self._staying)

    @_locked
    def after_pass(self, sequence: Sequence, snapshots: list[Snapshot], state: Snapshot | None) -> None:
        """Give it its new state, which a stateless pass leaves as None, and save what is wanted or due."""
        self._staying, sequence.state_between_passes = [], state
        if state is None:
            return
        sequence.position = state.position
        for snapshot in snapshots:
            self._keep(sequence, snapshot)
        length = state.position.end
        skipped_interval = sequence.kept_length + SNAPSHOT_INTERVAL <= length < len(sequence.request.prompt)
        if length in sequence.snapshot_at or (skipped_interval and not sequence.request.scores):
            self._keep_own(sequence, state)
        elif sequence.finish_reason is None and self._checkpoint_is_due(sequence, self._planner.sizes.recurrent_state):
            self._write_checkpoint(sequence, state)

    # Leaving

    @_locked
    def put_aside(self, sequence: Sequence) -> None:
        """Take its state away, and save that for the same request to carry on from."""
        state, sequence.resident = sequence.take_state(), False
        if state is not None and (state.position.computed_tokens or state.position.layers_done):
            self._keep_own(sequence, state, Overdraft.INTERRUPTED)
        sequence.session = sequence.session and Session()

    @_locked
    def leave(self, sequence: Sequence) -> None:
        """It has ended. A scored text is seldom continued, so nothing of a finished one stays on disk."""
        if sequence.finish_reason is None:
            self.put_aside(sequence)
        elif sequence.request.scores:
            self.forget(sequence)
        elif sequence.state_between_passes is not None:
            self._keep_own(sequence, sequence.state_between_passes)
            self.states.discard(name for name in sequence.checkpoints if not name.position.finished)
        sequence.state_between_passes, sequence.session, sequence.resident = None, None, False
        self._write_pending()

    @_locked
    def forget(self, sequence: Sequence) -> None:
        """Drop its state unsaved, and delete its checkpoints."""
        self.states.discard(sequence.checkpoints)
        sequence.state_between_passes, sequence.resident, sequence.checkpoints = None, False, []

    @_locked
    def erase(self, erasure: Erasure, running: Iterable[Sequence]) -> None:
        """Delete the snapshots that give a deleted text away, and save no more of its sequences that are `running`."""
        for sequence in running:  # first, since a file that cannot be deleted raises
            sequence.is_erased = True
        self.states.erase(erasure)

    @_locked
    def close(self) -> None:
        self._write_pending(closing=True)

    # Writing

    def _keep_own(self, sequence: Sequence, state: Snapshot, overdraft_s: Overdraft = Overdraft.NONE) -> None:
        """The state that the sequence has reached, which takes the place of its checkpoints once it is written."""
        self._keep(sequence, state.trimmed(), _outdated(sequence, state.position), overdraft_s)

    def _keep(
        self,
        sequence: Sequence,
        snapshot: Snapshot,
        replaces: Iterable[SnapshotName] = (),
        overdraft_s: Overdraft = Overdraft.NONE,
    ) -> None:
        """Hold it in memory, and write it when the budget allows. Of a scored text only interrupted work is written."""
        if sequence.is_erased:
            return
        snapshot = _with_scores(_with_session(snapshot, sequence), sequence)
        name, tokens = self.states.hold(snapshot), snapshot.position.end - sequence.kept_length
        sequence.kept_length, sequence.saved_at = snapshot.position.computed_tokens, time.monotonic()
        if self.states.folder.enabled and (overdraft_s is Overdraft.INTERRUPTED or not sequence.request.scores):
            write = self._pending.setdefault(name, _PendingWrite())
            for_length = Overdraft.LONG_SNAPSHOT if tokens >= LONG_SNAPSHOT else Overdraft.NONE
            write.overdraft_s, write.tokens = max(write.overdraft_s, overdraft_s, for_length), max(write.tokens, tokens)
            write.nbytes = sum(tensor.nbytes for tensor in snapshot.memory())
            write.replaces += [checkpoint for checkpoint in replaces if checkpoint != name]
            self._write_pending()

    def _write_pending(self, closing: bool = False) -> None:
        """Interrupted work is written before the engine closes, whatever the budget."""
        for name, write in sorted(self._pending.items(), key=lambda item: (-item[1].overdraft_s, -item[1].tokens)):
            is_last_chance = closing and write.overdraft_s is Overdraft.INTERRUPTED
            if is_last_chance or self._budget.allows(write.nbytes, write.overdraft_s):
                del self._pending[name]
                if snapshot := self.states.held(name):  # unless memory ran short before the budget allowed it
                    self._budget.spend(self.states.write(snapshot, write.replaces))

    def _checkpoint_is_due(self, sequence: Sequence, nbytes: int) -> bool:
        """The plan has memory for one write at a time. The work since the last save must have earned its bytes."""
        elapsed_s = time.monotonic() - sequence.saved_at
        if elapsed_s < LEAST_CHECKPOINT_INTERVAL_S or not self.states.folder.enabled or sequence.is_erased:
            return False
        nbytes += 0 if sequence.position.stateless else sequence.position.end * self._planner.sizes.latent_token
        nbytes += sequence.session.nbytes if sequence.session else 0
        return elapsed_s * WEAR_BYTES_PER_S >= nbytes and self._budget.allows(nbytes) and not self.states.busy

    def _write_checkpoint(self, sequence: Sequence, snapshot: Snapshot) -> None:
        name, position = self.states.name_of(snapshot), snapshot.position
        is_a_snapshot = position.finished and self.states.is_written(name)  # somebody's, and so not ours to replace
        self._budget.spend(self.states.write(_with_session(snapshot, sequence), _outdated(sequence, position)))
        sequence.saved_at = time.monotonic()
        _replace_checkpoints(sequence, position, None if is_a_snapshot else name)


def _outdated(sequence: Sequence, by: PrefillPosition) -> list[SnapshotName]:
    """Of its checkpoints. One between passes outlives one inside a pass, which a smaller budget may not resume."""
    return [name for name in sequence.checkpoints if by.finished or not name.position.finished]


def _replace_checkpoints(sequence: Sequence, position: PrefillPosition, new: SnapshotName | None) -> None:
    staying = [name for name in sequence.checkpoints if name not in _outdated(sequence, position)]
    sequence.checkpoints = [new, *staying] if new else staying


def _with_session(snapshot: Snapshot, sequence: Sequence) -> Snapshot:
    return replace(snapshot, session=sequence.session and sequence.session.prefix(snapshot.position.computed_tokens))


def _with_scores(snapshot: Snapshot, sequence: Sequence) -> Snapshot:
    count = snapshot.position.end - 1
    if sequence.shares_scores and snapshot.position.finished and 0 < count <= len(sequence.journal.prompt_scores):
        return replace(snapshot, scores=score_table(sequence.journal.prompt_scores[:count]))
    return snapshot


def _states_of(sequences: Iterable[Sequence]) -> list[Snapshot]:
    return [sequence.state_between_passes for sequence in sequences if sequence.state_between_passes]


def _snapshots_under_way(sequences: Iterable[Sequence]) -> int:
    """Those that their paused or interrupted passes are taking."""
    return sum(len(state.inner) for state in _states_of(sequences))


def _session_memory(sequences: Iterable[Sequence]) -> list[Tensor]:
    """Snapshots share it with the sequences that they came from, for which the plan has counted it."""
    return [torch.from_numpy(values) for s in sequences if s.session for values in s.session.buffers()]
