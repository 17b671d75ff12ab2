"""Who waits, who runs and who joins the next pass. It deals in numbers alone.

Sequences stand in one line. Those at its front that fit in memory run, and the rest wait. So one rule both admits a
newcomer and, when contexts have grown, sends the youngest back to wait.

In a server, a *long* pass takes turns with *short* ones, which serve the replies and the short prompts. It is paused
between two layers for them, and they use its working memory meanwhile.

Sequences that *give way* are paused for as long as any other is in the line. They keep their states if there is room.
"""

import math
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from deltafin.engine.sequence import LEAST_SHARED, Segment, Sequence, SnapshotRank
from deltafin.storage.plan import LATENT_STEP, MAX_DRAFT_PASS, USEFUL_PASS, Demand, Planner

MOST_PARALLEL = 64  # wider passes gain little: they already touch a third of the experts
LEAST_STAY = 32  # passes, before a running sequence may be displaced: moving a state costs a write and a read
SHORT_PASS = 256  # prompt tokens in a pass that somebody's next token waits for


@dataclass
class Turns:
    """Gives short passes as much time as a long pass takes, and no more. Any thread may read it."""

    long_pass: Collection[Sequence] = ()  # those in it, while it runs or is paused
    kept_out: Collection[Sequence] = ()  # those who were considered and must wait. They take up no place.
    is_paused: bool = False
    credit_s: float = 0.0  # short passes may begin while this is positive

    def count(self, seconds: float) -> None:
        """Call after each layer. Credit that went unused is not saved up."""
        if not self.long_pass:
            self.credit_s = 0.0
        elif self.is_paused:
            self.credit_s -= seconds
        else:
            self.credit_s = min(self.credit_s, 0.0) + seconds


class Scheduler:
    """`add`, `line`, `ahead`, `wait` and `is_waiting` are for any thread, and the rest for the model's.

    Only an `interactive` scheduler has long passes that take turns.
    """

    def __init__(self, planner: Planner) -> None:
        self.parallel = MOST_PARALLEL
        self.interactive = False
        self.running: list[Sequence] = []
        self.turns = Turns()
        self._served: set[Sequence] = set()  # those in the latest pass, or in the long one that it has paused
        self._room_may_grow = False  # since the last admission: somebody has left, or memory was lent or withheld
        self._planner = planner
        self._pass_tokens = planner.settings.pass_tokens or planner.max_context  # the most prompt tokens in a pass
        self._line: list[Sequence] = []
        self._joined_after: dict[Sequence, int] = {}  # for each that runs, its passes until then
        self._changed = threading.Condition()

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._changed:
            self._line += sequences
            self._changed.notify_all()

    def remove(self, sequence: Sequence) -> None:
        with self._changed:
            self._line.remove(sequence)
        self.running = [other for other in self.running if other is not sequence]
        self.turns.long_pass = [other for other in self.turns.long_pass if other is not sequence]
        self.turns.kept_out = {other for other in self.turns.kept_out if other is not sequence}
        self._served.discard(sequence)
        self._room_may_grow = True

    def move_to_front(self, sequence: Sequence) -> None:
        """A caller is blocked on this one, and those ahead of it may never end. It displaces the last of those that
        run, once that has had its turn."""
        with self._changed:
            if sequence not in self.running and sequence in self._line:
                last = self.running[-1] if self.running else None
                had_its_turn = last is None or last.stats.passes - self._joined_after[last] >= LEAST_STAY
                self._line.remove(sequence)
                self._line.insert(0 if had_its_turn else len(self.running), sequence)

    def line(self) -> list[Sequence]:
        with self._changed:
            return list(self._line)

    def ahead(self) -> list[Sequence]:
        """Those that a newcomer finds before it."""
        return [sequence for sequence in self.line() if not (sequence.cancelled or sequence.request.gives_way)]

    def wait(self, timeout_s: float) -> bool:
        """Until there is work."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: self._line, timeout_s))

    def candidates(self) -> list[Sequence]:
        """The front of the line, as far as there are places. Those that are kept out take up none."""
        with self._changed:
            front, kept_out = _foremost(self._line)[: self.parallel + MOST_PARALLEL], self.turns.kept_out
        placed = [index for index, sequence in enumerate(front) if sequence not in kept_out]
        return front[: placed[self.parallel - 1] + 1] if len(placed) >= self.parallel else front

    def ready(self) -> list[Sequence]:
        """Those that may be in the next pass."""
        return _foremost(self._holders())

    def is_waiting(self, sequence: Sequence) -> bool:
        """Whether nothing is being computed for it: it lacks a place, memory, another's prefix or rows in a pass."""
        is_in_every_turn = sequence.decoding and not sequence.request.gives_way
        return not (sequence.resident and (is_in_every_turn or sequence in self._served))

    def fits_one_pass(self, sequence: Sequence) -> bool:
        """Whether it can be scored whole, in a pass that keeps no state."""
        length, tower_bytes = sequence.length, sequence.tower_bytes
        features = sum(span.tokens for span in sequence.request.prompt.pictures)

        def demand_of(rows: int) -> Demand:
            return Demand((), rows, logit_tokens=rows, stateless=1, feature_tokens=features, tower_bytes=tower_bytes)

        return self._planner.longest(min(length, self._usual_rows), demand_of) == length

    def _holders(self) -> list[Sequence]:
        """Those whose states are in memory."""
        return [sequence for sequence in self.running if sequence.resident]

    @property
    def _usual_rows(self) -> int:
        """The most prompt tokens in a pass that is never paused."""
        return min(self._pass_tokens, SHORT_PASS) if self.interactive else self._pass_tokens

    # Who runs

    def admit(self, candidates: list[Sequence]) -> Demand:
        """Choose `running`. Each candidate's `position` says where it would go on. Returns the least that they need.

        A paused pass keeps its memory. In a server, short work may go ahead of a sequence that has to wait. That
        one then gets the next place that comes free, and any memory that those behind it hold.
        """
        has_others = any(not sequence.request.gives_way for sequence in candidates)
        giving_way = [s for s in self._holders() if has_others and s.request.gives_way]
        paused = (s for s in self.turns.long_pass if s.resident and not s.position.finished)
        self.turns.long_pass = [s for s in paused if s not in giving_way]
        least = {s: _next_rows(s, 0) for s in self.turns.long_pass}
        someone_waits, free_places = False, self.parallel - sum(s.resident for s in candidates)
        for sequence in (s for s in candidates if s not in self.turns.long_pass):
            if someone_waits and not (self.interactive and (sequence.resident or is_short(sequence))):
                continue
            segments = least | {sequence: _next_rows(sequence, MAX_DRAFT_PASS)}
            has_place = sequence.resident or free_places > 0
            if has_place and (not least or self._has_room(sequence, segments)):
                least = segments
                free_places -= 0 if sequence.resident else 1
            else:
                someone_waits = True
        self.running = self._with_those_giving_way(list(least), giving_way)
        self.turns.kept_out = {s for s in candidates if s not in least} if self.interactive else ()
        self._room_may_grow = bool(self._planner.withheld_bytes or self._planner.lent_bytes)
        self._joined_after = {s: self._joined_after.get(s, s.stats.passes) for s in self.running}
        return self._demand_of_all(least, growth=0, holders=self.running)

    def _with_those_giving_way(self, running: list[Sequence], giving_way: list[Sequence]) -> list[Sequence]:
        """They keep their states only as far as that shortens none of the others' passes."""
        widest = {sequence: _next_rows(sequence, self._pass_tokens) for sequence in running}
        for sequence in giving_way:
            if self._planner.room(_demand([*running, sequence], widest, growth=0)) >= self._planner.spared_bytes:
                running = [*running, sequence]
        return running

    def _has_room(self, last: Sequence, least: dict[Sequence, Segment]) -> bool:
        """A newcomer must fit with room to spare, or it would soon be sent back. One with a long prompt also waits
        until the prompts ahead of it fit in one pass, since meanwhile its state would only shorten their passes."""
        if last.resident:
            return self._planner.room(self._demand_of_all(least, growth=0)) >= 0
        if self.turns.long_pass and not is_short(last):
            return False
        is_long = last.position.finished and last.tokens_left > USEFUL_PASS
        segments = {s: _next_rows(s, s.length) for s in least} if is_long else least
        segments = segments | {last: _next_rows(last, USEFUL_PASS)}
        return self._planner.room(self._demand_of_all(segments, growth=LATENT_STEP)) >= self._planner.withheld_bytes

    def _demand_of_all(
        self, segments: dict[Sequence, Segment], growth: int, holders: Collection[Sequence] = ()
    ) -> Demand:
        """For one pass of them all. If some are in a paused pass, for the worse of its turn and the others'."""
        holders = holders or segments
        if not self.turns.long_pass:
            return _demand(holders, segments, growth)
        others = {s: segment for s, segment in segments.items() if s not in self.turns.long_pass}
        return min(self._resumed(holders, growth)[1], _demand(holders, others, growth), key=self._planner.room)

    def _resumed(self, holders: Iterable[Sequence], growth: int | None = None) -> tuple[list[Segment], Demand]:
        """The rest of the paused pass. It may have been planned to fill the memory, so the states of those who came
        later take the room of the saved states, as far as its own snapshots leave any."""
        segments = {s: _next_rows(s, 0) for s in self.turns.long_pass}
        demand, planner = _demand(holders, segments, growth), self._planner
        spare_bytes = planner.saved_bytes - _snapshots_in(segments.values()) * planner.sizes.recurrent_state
        return list(segments.values()), replace(demand, borrowed_bytes=min(spare_bytes, max(0, -planner.room(demand))))

    def waits_for_prefix(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute the start of this one. It is then asked for a snapshot."""
        text, best, leader = sequence.text, sequence.position.end, None
        for other in _foremost(self.running):
            if other.resident and not other.decoding and not other.position.stateless:
                shared = text.shared_length(other.request.prompt.data)
                if not sequence.can_take_scores_of(other):
                    shared = min(shared, sequence.first_wanted + 1)
                    if self.interactive and is_short(sequence) and not is_short(other):
                        continue  # a short pass of its own ends sooner
                worthwhile = shared == len(text) or shared - sequence.position.end >= LEAST_SHARED
                if worthwhile and shared > max(best, other.position.computed_tokens) and shared >= other.position.end:
                    best, leader = shared, other
        if leader is not None:
            # Guesses just before the branch would make its snapshot look worthless, and the first to be evicted.
            wanted = leader.snapshot_at.items()
            leader.snapshot_at = {n: rank for n, rank in wanted if n > best or rank is not SnapshotRank.BEFORE_CHOICE}
            leader.snapshot_at[best] = SnapshotRank.BRANCH
        return leader is not None

    # Who joins the next pass

    def should_pause(self) -> bool:
        """After a layer: whether the running pass must give way, or is a long one and others are due a turn.

        A newcomer always is, since only its saved state shows how much of its prompt is left. One that was found to
        lack memory or a prefix is not, until that may have changed: a pause costs the pass its working memory.
        """
        turns = self.turns
        if any(sequence.request.gives_way for sequence in self._served) and self.ahead():
            return True
        if not turns.long_pass or turns.is_paused or turns.credit_s <= 0:
            return False
        return any(
            s.began_at is None or s.must_stop or (is_short(s) and (s.resident or self._room_may_grow))
            for s in self.candidates()
            if s not in turns.long_pass
        )

    def next_long_pass(self) -> tuple[list[Segment], Demand] | None:
        """A new one, or the rest of the paused one. None if there is none, or if it is the turn of `next_pass`."""
        turns = self.turns
        if turns.long_pass:
            self._served = set(turns.long_pass)
            turns.is_paused = turns.credit_s > 0 and bool(self._short_work())
            return None if turns.is_paused else self._resumed(self._holders())
        if not self.interactive or not (sequences := _long_work(self.ready())):
            return None
        segments, demand = self._fill(sequences, self._pass_tokens)
        if demand.tokens <= SHORT_PASS:
            return None
        turns.long_pass, turns.is_paused = [segment.sequence for segment in segments], False
        self._served = set(turns.long_pass)
        return segments, demand

    def next_pass(self) -> tuple[list[Segment], Demand]:
        """One that runs to its end."""
        sequences = self._short_work() if self.turns.long_pass else self.ready()
        segments, demand = self._fill(sequences, self._usual_rows)
        self._served = {*self.turns.long_pass, *(segment.sequence for segment in segments)}
        return segments, demand

    def _short_work(self) -> list[Sequence]:
        return [s for s in self.ready() if is_short(s) and s not in self.turns.long_pass]

    def _fill(self, sequences: list[Sequence], most_rows: int) -> tuple[list[Segment], Demand]:
        """Decode rows first. Then half of the pass for the oldest prompt, so that none starves. Then passes that were
        begun, drafts, and as much prefill as fits, the shortest first."""
        planner, holders = self._planner, self._holders()
        segments = {s: _next_rows(s, 1) for s in sequences if s.decoding}
        prefills = [sequence for sequence in sequences if not sequence.decoding]

        def demand_with(segment: Segment) -> Demand:
            return _demand(holders, segments | {segment.sequence: segment})

        def longest(sequence: Sequence, limit: int) -> int:
            return planner.longest(limit, lambda rows: demand_with(_next_rows(sequence, rows)), planner.withheld_bytes)

        def rows_for(sequence: Sequence) -> int:
            return most_rows - sum(segments[s].width for s in prefills if s in segments and s is not sequence)

        def add_if_it_fits(segment: Segment) -> None:
            if planner.room(demand_with(segment)) >= 0:
                segments[segment.sequence] = segment

        for oldest in prefills[:1]:  # `admit` has made room for its least
            half = longest(oldest, min(2 * oldest.tokens_left, most_rows)) // 2 if len(prefills) > 1 else 0
            segments[oldest] = _next_rows(oldest, max(half, min(most_rows, MAX_DRAFT_PASS)))
        for sequence in [s for s in prefills[1:] if not s.position.finished]:  # their rows are fixed
            if (segment := _next_rows(sequence, 0)).width <= rows_for(sequence):
                add_if_it_fits(segment)
        for sequence in [s for s in sequences if s.decoding and s.draft and s.position.finished]:
            add_if_it_fits(segments[sequence]._replace(draft=sequence.draft))
        for sequence in sorted((s for s in prefills if s.position.finished), key=lambda s: s.tokens_left):
            left = sequence.tokens_left
            count = longest(sequence, min(left, rows_for(sequence)))
            if (count := max(count, segments[sequence].width if sequence in segments else 0)) == 0:
                continue
            if len(prefills) == 1:  # passes of equal length, as few as possible
                count = math.ceil(left / math.ceil(left / count))
            segments[sequence] = _next_rows(sequence, count)
        sitting_out = [_next_rows(sequence, 0) for sequence in holders if sequence not in segments]
        return self._with_snapshots(list(segments.values()), sitting_out), _demand(holders, segments)

    def _with_snapshots(self, segments: list[Segment], sitting_out: list[Segment]) -> list[Segment]:
        """Each takes a state's worth of memory until the pass ends, so the most wanted get the room there is.

        Of two branches the earlier is shared by more prompts. Of two other points the later saves more.
        """
        room = self._planner.most_snapshots - _snapshots_in(segments + sitting_out)
        wanted = sorted(
            (rank, index, length if rank is SnapshotRank.BRANCH else -length)
            for index, segment in enumerate(segments)
            if segment.sequence.position.finished
            for length, rank in segment.sequence.snapshot_at.items()
            if segment.start < length < segment.stop
        )
        for _, index, signed in wanted[: max(0, room)]:
            lengths = sorted((*segments[index].snapshot_at, abs(signed)))
            segments[index] = segments[index]._replace(snapshot_at=tuple(lengths))
        return segments


def is_short(sequence: Sequence) -> bool:
    return sequence.tokens_left <= SHORT_PASS


def _foremost(sequences: list[Sequence]) -> list[Sequence]:
    """Without those that give way, unless all do."""
    return [sequence for sequence in sequences if not sequence.request.gives_way] or sequences


def _long_work(ready: list[Sequence]) -> list[Sequence]:
    """Short prompts stay out of a long prompt's pass, and so are answered sooner, unless all are texts to score.
    Many short ones make a long pass too, if nobody is waiting for a next token."""
    if not (long := [sequence for sequence in ready if not is_short(sequence)]):
        is_awaited = any(s.decoding and not s.request.in_batch for s in ready)
        return [] if is_awaited else [s for s in ready if not s.decoding]
    all_score = all(sequence.request.scores for sequence in long)
    return [s for s in ready if s in long or (all_score and s.request.scores and not s.decoding)]


def _snapshots_in(segments: Iterable[Segment]) -> int:
    return sum(len(segment.snapshot_at) for segment in segments)


def _next_rows(sequence: Sequence, most: int) -> Segment:
    """Up to `most` of its tokens. A pass that it has begun goes on as it was."""
    position, state = sequence.position, sequence.state_between_passes
    if position.finished:
        return Segment(sequence, position.computed_tokens, min(sequence.length, position.computed_tokens + most))
    return Segment(sequence, position.computed_tokens, position.end, snapshot_at=tuple(state.inner) if state else ())


def _demand(sequences: Iterable[Sequence], segments: Mapping[Sequence, Segment], growth: int | None = None) -> Demand:
    """For a pass of `segments`, while all of `sequences` hold their states.

    With `growth`, each context counts as the sequence's whole length and so much more, however far the pass goes,
    unless it is in the middle of a pass.
    """
    contexts, stateless, paused, features, tower_bytes = [], 0, 0, dict[bytes, int](), 0
    for sequence in sequences:
        segment, position = segments.get(sequence), sequence.position
        is_under_way = sequence.resident and position.layers_done > 0
        if is_under_way and segment is None:
            paused += position.rows
        if sequence.request.pictures:
            features |= {span.key: span.tokens for span in sequence.pictures_held(segment.stop if segment else None)}
            if segment and sequence.request.prompt.pictures_in(position.embedded_tokens, segment.stop):
                tower_bytes = max(tower_bytes, sequence.tower_bytes)
        if position.stateless:
            stateless += 1
        elif growth is not None and not is_under_way:
            contexts.append(sequence.length + growth)
        else:
            contexts.append(position.end if segment is None else segment.end)
    return Demand(
        tuple(contexts),
        tokens=sum(segment.width for segment in segments.values()),
        draft_tokens=sum(segment.width + 1 for segment in segments.values() if segment.draft),
        logit_tokens=sum(segment.end - segment.first_logits for segment in segments.values()),
        stateless=stateless,
        feature_tokens=sum(features.values()),
        tower_bytes=tower_bytes,
        paused_tokens=paused,
    )
