"""The scheduler at K3's real sizes, with numbers in place of a model."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import DrafterConfig
from deltafin.checkpoint.releases import dspark_config, k3_config
from deltafin.engine.cost import PassCost, Waits
from deltafin.engine.request import Request
from deltafin.engine.scheduler import SHORT_PASS, Scheduler
from deltafin.engine.sequence import PrefillPosition, Sequence, SnapshotRank
from deltafin.settings import GIB, Settings
from deltafin.storage.plan import Planner
from deltafin.storage.sizes import DrafterSizes
from pacing import EXPERT_BYTES

K3 = ModelConfig.parse(k3_config())
DRAFTER = DrafterSizes(DrafterConfig.parse(dspark_config()))


class Simulation:
    """Each step is the engine's: one pass, or a long pass's turn. Time goes by as on a drive of 5 GB/s."""

    def __init__(self, gib=8, interactive=False, **parts):
        chosen = dataclasses.replace(Settings.from_env(), ram_gb=gib)
        self.planner = Planner(K3, "int8", chosen, int(gib * GIB), **parts)
        self.scheduler = Scheduler(self.planner)
        self.scheduler.interactive, self.has_pictures = interactive, False
        self.cost = PassCost(K3, self.planner.plan(), EXPERT_BYTES)
        self.cost.seed(11, 0.32, 0.35)
        self.now, self.token_times, self.layers_run = 0.0, defaultdict(list), Counter()
        self.after_layer = lambda: None

    def add(self, length, max_new=1, scoring=False):
        """With `has_pictures`, it has a picture of 1,024 in every 1,200."""
        starts = range(100, length - 1024, 1200) if self.has_pictures else ()
        pictures = [(start, SimpleNamespace(tokens=1024, digest=(length, start))) for start in starts]
        request = Request([0] * length, max_new, score_prompt=scoring, pictures=pictures)
        sequence = Sequence(request, next_scored=0 if scoring else None, tower_bytes=300 << 20)
        if scoring and self.scheduler.fits_one_pass(sequence):
            sequence.position = PrefillPosition(length, stateless=True)
        self.scheduler.add([sequence])
        return sequence

    def add_in_layer(self, layer, *request):
        """The list that it returns gets the sequence, once so many layers have run."""
        added, layers = [], itertools.count(1)
        self.after_layer = lambda: next(layers) == layer and added.append(self.add(*request))
        return added

    def step(self, draft=()):
        scheduler = self.scheduler
        scheduler.admit(candidates := scheduler.candidates())
        for sequence in candidates:
            sequence.resident, sequence.draft, sequence.began_at = sequence in scheduler.running, draft, 0
        for sequence in scheduler.line():  # one that gives way may have been put aside
            sequence.resident &= sequence in scheduler.running or not sequence.request.gives_way
        segments, self.demand = scheduler.next_long_pass() or scheduler.next_pass()
        assert segments and self.planner.room(self.demand) >= 0
        decoding = all(segment.sequence.decoding for segment in segments)
        layer_s = self.cost.seconds(self.demand.tokens, decoding) / K3.layers
        for layer in range(min(segment.sequence.position.layers_done for segment in segments) + 1, K3.layers + 1):
            self.now += layer_s
            scheduler.turns.count(layer_s)
            self.layers_run.update(segment.sequence for segment in segments)
            self.after_layer()
            if layer < K3.layers and scheduler.should_pause():
                break
        for segment in segments:
            self._leave(segment, layer)
        return segments

    def _leave(self, segment, layer):
        sequence, start, stop, _, snapshot_at = segment
        sequence.progress = segment.progress(layer, K3.layers)
        if layer < K3.layers:
            sequence.position = PrefillPosition(stop, start, layer, sequence.position.stateless)
            sequence.state_between_passes = SimpleNamespace(inner=snapshot_at)
            return
        sequence.position = PrefillPosition(stop, stop)
        if stop == sequence.length:
            sequence.reply.append(0)
            self.token_times[sequence].append(self.now)
            sequence.decode_began, sequence.next_scored = (0, 0), None
            if len(sequence.reply) >= sequence.request.max_new:
                self.scheduler.remove(sequence)

    def finish(self, draft=()):
        while self.scheduler.line():
            self.step(draft)

    def widths(self):
        return [segment.width for segment in self.step()]

    def fill_the_memory(self):
        """The longest prompt that goes in one pass, which also takes as many snapshots as it may."""
        sequence = self.add(self.planner.pass_tokens(0))
        sequence.snapshot_at = dict.fromkeys(range(100, 1000, 100), SnapshotRank.INTERVAL)
        return sequence


@given(
    st.floats(4, 40),
    st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, DRAFTER])),
    st.lists(
        st.tuples(st.sampled_from([1, 8, 300, 2500, 7000]), st.integers(1, 3), st.booleans()), min_size=1, max_size=12
    ),
)
def test_every_pass_fits_the_budget_and_everybody_is_served(gib, options, arrivals):
    interactive, has_pictures, drafter = options
    simulation = Simulation(gib + bool(drafter), interactive, drafter=drafter)
    simulation.has_pictures = has_pictures
    sequences = [simulation.add(length, 1 if scoring else new, scoring) for length, new, scoring in arrivals]
    simulation.finish(draft=(0,) * 7)
    assert all(len(sequence.reply) == sequence.request.max_new for sequence in sequences)


def test_eight_replies_or_sixteen_scorings_share_a_pass_in_8_gb():
    replies, scorings = Simulation(), Simulation()
    for _ in range(16):
        replies.add(8, max_new=2)
        scorings.add(8, scoring=True)
    assert 8 <= len(replies.widths()) < 16 and scorings.widths() == [8] * 16


@settings(max_examples=15)
@given(
    st.sampled_from([6, 8, 24]),
    st.booleans(),
    st.tuples(st.sampled_from([200, 256, 700, 3000]), st.booleans()),
    st.lists(
        st.tuples(st.sampled_from([1, 20, 130, 256, 600]), st.integers(1, 3), st.booleans()), min_size=1, max_size=4
    ),
)
@example(8, True, (700, False), [(130, 2, False)])
@example(8, True, (256, False), [(130, 1, True)])
@example(8, False, (3000, False), [(600, 1, True)])
def test_no_prompt_starves_while_others_keep_coming(gib, interactive, prompt, others):
    simulation, (length, scoring), coming = Simulation(gib, interactive), prompt, itertools.cycle(others)
    simulation.scheduler.parallel = 8
    simulation.add(5, max_new=10_000)
    simulation.step()
    sequence, began = simulation.add(length, 1, scoring), simulation.now
    while not sequence.reply:
        while len(simulation.scheduler.line()) < 8:
            length, new, scoring = next(coming)
            simulation.add(length, 1 if scoring else new, scoring)
        simulation.step()
        # It gets half of each pass at least, and a server's long passes get half of the time.
        longest = simulation.planner.pass_tokens(0)
        assert simulation.now - began < 4 * simulation.cost.prompt_seconds(sequence.length + longest)


@pytest.mark.parametrize("interactive, expected", [(True, [[600], [1, 20]]), (False, [[1, 600, 20], [1]])])
def test_a_token_waits_for_little_prefill_unless_nobody_waits_for_it(interactive, expected):
    simulation = Simulation(interactive=interactive)
    simulation.add(5, max_new=9)
    simulation.step()
    simulation.add(600)
    simulation.add(20)
    assert [simulation.widths(), simulation.widths()] == expected


@pytest.mark.parametrize("parts", [{}, {"drafter": DRAFTER}, {"device_bytes": 8 * GIB}], ids=["cpu", "drafter", "card"])
def test_in_8_gb_a_question_is_answered_inside_a_pass_that_fills_the_memory(parts):
    simulation = Simulation(interactive=True, **parts)
    long, cost, planner = simulation.fill_the_memory(), simulation.cost, simulation.planner
    alone_s, added = cost.seconds(long.length, False), simulation.add_in_layer(10, 20, 15)
    (first,) = simulation.step()
    assert first.width == long.length and len(first.snapshot_at) == planner.most_snapshots
    assert planner.room(simulation.demand) < planner.sizes.recurrent_state
    asked_at = simulation.now
    simulation.finish(draft=(0,) * 7)
    times, (ended_at,) = simulation.token_times[added[0]], simulation.token_times[long]
    assert times[0] - asked_at == pytest.approx(cost.prompt_seconds(20)) and times[-1] < ended_at
    assert times[-1] - times[1] < 2.2 * 13 * cost.seconds(8)
    assert simulation.layers_run[long] == K3.layers and ended_at < 2 * alone_s


def test_however_much_short_work_there_is_a_long_pass_takes_twice_its_time_and_one_short_pass_at_most():
    simulation = Simulation(interactive=True)
    long, cost = simulation.fill_the_memory(), simulation.cost
    simulation.after_layer = lambda: len(simulation.scheduler.line()) < 8 and simulation.add(200, max_new=3)
    while not long.reply:
        simulation.step()
    alone_s = cost.seconds(len(long.request.prompt), False)
    assert 1.7 * alone_s < simulation.now <= 2 * alone_s + cost.prompt_seconds(SHORT_PASS)


def test_a_question_goes_ahead_of_a_long_prompt_that_waits_and_one_with_no_memory_is_said_to_wait():
    simulation = Simulation(interactive=True)
    line = [simulation.fill_the_memory(), simulation.add(3000)]
    simulation.after_layer = lambda: len(line) < 4 and line.append(simulation.add(20, max_new=5))
    for _ in range(5):
        simulation.step()
    assert line[2].reply and [simulation.scheduler.is_waiting(s) for s in line] == [False, True, False, True]
    simulation.finish()
    assert sorted(line, key=simulation.token_times.get) == [line[2], line[3], line[0], line[1]]


def test_long_prompts_that_wait_take_no_place_from_a_question_and_then_get_the_next_free_one():
    simulation = Simulation(24, interactive=True)
    scheduler, cost = simulation.scheduler, simulation.cost
    scheduler.parallel, queued = 2, []
    first = simulation.add(1000, max_new=3)
    simulation.after_layer = lambda: len(queued) < 3 and queued.append(simulation.add(700))
    simulation.step()
    simulation.step()
    simulation.step()
    simulation.after_layer = lambda: None
    assert first.position.layers_done == 3
    question, second = simulation.add(20, max_new=200), simulation.add(20)
    simulation.step()
    assert Waits(cost, scheduler.turns).first_tokens(scheduler.line(), 2)[4] < 1.2 * cost.prompt_seconds(40)
    simulation.step()
    assert question.reply and not (first.reply or second.reply)
    while not queued[-1].reply:
        simulation.step()
        assert len(scheduler.running) <= 2 and (question.resident and question in scheduler.running)
    simulation.finish()
    assert sorted([second, *queued], key=simulation.token_times.get) == [*queued, second]


@pytest.mark.parametrize("gib, passes", [(8, (4, 5)), (12, (1,))])
def test_the_states_of_replies_shorten_a_prompts_passes_and_each_of_those_keeps_the_bound(gib, passes):
    simulation, rows = Simulation(gib, interactive=True), set()
    for _ in range(6):
        simulation.add(20, max_new=10_000)
    simulation.step()
    long, began, cost = simulation.add(5000), simulation.now, simulation.cost
    while not long.reply:
        rows |= {(segment.start, segment.width) for segment in simulation.step() if segment.sequence is long}
    own_s = sum(cost.seconds(width, False) for _, width in rows)
    assert len(rows) in passes and simulation.now - began <= 2 * own_s + len(rows) * cost.seconds(6)


def test_a_long_pass_is_paused_only_once_for_a_question_that_has_no_memory():
    simulation = Simulation(interactive=True)
    long, history = simulation.fill_the_memory(), 30_000
    simulation.add_in_layer(10, history + 20)
    simulation.step()
    simulation.scheduler.line()[1].position = PrefillPosition(history, history)
    simulation.step()
    assert long.reply


@pytest.mark.parametrize("max_new", [1, 20, 250])
def test_the_estimates_of_the_waits_come_true_while_passes_take_turns(max_new):
    simulation = Simulation(24, interactive=True)
    simulation.add(4000)
    simulation.add_in_layer(10, 20, max_new)
    simulation.step()
    simulation.step()
    simulation.add(40)  # it must wait while the long pass makes up for the first question
    line, now = simulation.scheduler.line(), simulation.now
    estimates = Waits(simulation.cost, simulation.scheduler.turns).first_tokens(line, 8)
    simulation.finish()
    waited = [max(0, simulation.token_times[sequence][0] - now) for sequence in line]
    assert estimates == pytest.approx(waited, rel=0.1)


def test_a_server_scores_long_and_short_texts_in_one_pass():
    simulation = Simulation(interactive=True)
    for length in (300, 20, 200):
        simulation.add(length, scoring=True)
    assert sorted(simulation.widths()) == [20, 200, 300] and not simulation.scheduler.line()


def test_long_prompts_take_turns_rather_than_shorten_each_others_passes():
    simulation = Simulation()
    for _ in range(4):
        simulation.add(17_000)
    assert [simulation.widths() for _ in range(4)] == [[4250]] * 4


def test_when_contexts_outgrow_memory_the_youngest_waits_and_comes_back():
    simulation = Simulation()
    old, young = simulation.add(10, max_new=40_003), simulation.add(10, max_new=40_003)
    simulation.step()
    for sequence in (old, young):
        sequence.reply += [0] * 40_000
        sequence.position = PrefillPosition(sequence.length - 1, sequence.length - 1)
    assert [[segment.sequence for segment in simulation.step()] for _ in range(4)] == [[old], [old], [young], [young]]


def test_the_most_wanted_snapshots_get_the_room_in_a_pass():
    simulation = Simulation()
    simulation.add(2000).snapshot_at = {
        300: SnapshotRank.PREAMBLE,
        1024: SnapshotRank.INTERVAL,
        1500: SnapshotRank.BRANCH,
        1990: SnapshotRank.MESSAGES,
    }
    assert simulation.step()[0].snapshot_at == (300, 1500)


def test_nobody_new_is_admitted_into_memory_that_was_given_back():
    simulation = Simulation()
    line = [simulation.add(8, max_new=9) for _ in range(8)]
    simulation.planner.withheld_bytes = 2 * GIB
    simulation.scheduler.admit(line)
    assert 1 < len(simulation.scheduler.running) < 6


def test_the_drafter_is_pinned_after_the_spine_and_before_any_expert_and_the_head_first_of_all():
    small, large, larger = (Simulation(gib, drafter=DRAFTER).planner.plan() for gib in (8, 64, 96))
    assert small.pinned_units[0] == K3.layers and small.streamed_bytes and not small.drafter_bytes
    assert larger.drafter_bytes == DRAFTER.pinned_bytes and not larger.streamed_bytes and larger.cache_slots
    assert all(plan.total_bytes <= plan.budget_bytes for plan in (small, large, larger))


def test_a_head_caches_no_more_experts_than_it_holds():
    alone, few, none = (Simulation(128, own_experts=count).planner.plan() for count in (None, 100, 0))
    assert (few.cache_slots, none.cache_slots) == (100, 0) and alone.cache_slots > 100
    assert none.loading_slots < alone.loading_slots


def test_beside_a_card_the_ram_has_room_for_the_taps_of_a_pass_and_their_two_copies():
    planner = Simulation(4, device_bytes=200 * GIB, drafter=DRAFTER).planner
    taps_bytes = planner.pass_tokens(0) * DRAFTER.tap_bytes
    assert GIB < 3 * taps_bytes < planner.budget_bytes - planner.least_bytes


def test_a_batchs_short_prompts_share_one_pass_beside_its_own_replies_but_not_beside_a_watched_one():
    def next_width(in_batch):
        simulation = Simulation(64, interactive=True)
        first = simulation.add(20, max_new=50)
        first.request = dataclasses.replace(first.request, in_batch=in_batch)
        simulation.step()
        for _ in range(20):
            simulation.add(100)
        return sum(simulation.widths())

    assert next_width(in_batch=True) == 2000 and next_width(in_batch=False) <= 257


def rows_that_give_way(simulation, lengths):
    rows = [simulation.add(length, max_new=5) for length in lengths]
    for row in rows:
        row.request = dataclasses.replace(row.request, in_batch=True, gives_way=True)
    return rows


@pytest.mark.parametrize("passes_before", [0, 1], ids=["in their prompts' pass", "in a pass that decodes"])
@pytest.mark.parametrize("length", [20, 3000])
def test_rows_that_give_way_stop_after_a_layer_and_a_question_takes_its_time_alone(passes_before, length):
    alone = Simulation(64, interactive=True)
    alone.add(length, max_new=3)
    alone.finish()
    simulation = Simulation(64, interactive=True)
    simulation.scheduler.parallel = 20
    rows = rows_that_give_way(simulation, [100] * 20)
    for _ in range(passes_before):
        simulation.step()
    added = simulation.add_in_layer(10, length, 3)
    simulation.step()
    asked_at, layers = simulation.now, [simulation.layers_run[row] for row in rows]
    assert layers == [passes_before * K3.layers + 10] * 20
    while added[0] in simulation.scheduler.line():
        simulation.step()
        assert set(rows) <= set(simulation.scheduler.running) and all(map(simulation.scheduler.is_waiting, rows))
    assert simulation.now - asked_at == pytest.approx(alone.now)
    simulation.finish()
    assert [simulation.layers_run[row] for row in rows] == [5 * K3.layers] * 20


@given(
    st.floats(5, 24), st.lists(st.integers(1, 4000), min_size=1, max_size=12), st.integers(1, 6000), st.integers(1, 300)
)
@settings(max_examples=8)
@example(6.5, [1], 3229, 1)  # the row's state fits, but not beside what the longest pass spares
def test_rows_that_give_way_leave_a_question_the_memory_for_its_passes_and_end_in_their_turn(
    gib, lengths, length, layer
):
    alone = Simulation(gib, interactive=True)
    alone.add(length, max_new=2)
    alone.finish()
    simulation = Simulation(gib, interactive=True)
    rows = rows_that_give_way(simulation, lengths)
    added = simulation.add_in_layer(layer, length, 2)
    while not added:
        simulation.step()
    asked_at = simulation.now
    simulation.finish()
    assert simulation.token_times[added[0]][-1] - asked_at == pytest.approx(alone.now)
    assert [len(row.reply) for row in rows] == [5] * len(rows)
