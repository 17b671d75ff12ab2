"""The scheduler at K3's real sizes, with numbers in place of a model."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.synthetic import k3_config
from deltafin.engine.pace import Pace
from deltafin.engine.place import Place
from deltafin.engine.request import Request
from deltafin.engine.scheduler import Scheduler
from deltafin.engine.sequence import Segment, Sequence, SnapshotRank
from deltafin.settings import GIB, Settings
from deltafin.storage.plan import Planner

K3 = ModelConfig.parse(k3_config())


class Simulation:
    def __init__(self, gib=8, interactive=False):
        self.planner = Planner(K3, "int8", dataclasses.replace(Settings.from_env(), ram_gb=gib), int(gib * GIB))
        self.scheduler = Scheduler(self.planner)
        self.scheduler.interactive = interactive

    def add(self, length, max_new=1, scoring=False):
        sequence = Sequence(Request([0] * length, max_new), next_scored=0 if scoring else None)
        if scoring and self.scheduler.fits_one_pass(sequence):
            sequence.place = Place(length, stateless=True)
        self.scheduler.add([sequence])
        return sequence

    def step(self, draft=()):
        candidates = self.scheduler.candidates()
        self.scheduler.admit(candidates)
        for sequence in candidates:
            sequence.resident, sequence.draft = sequence in self.scheduler.running, draft
        segments, demand = self.scheduler.next_pass()
        assert segments and self.planner.plan(demand).total_bytes <= self.planner.budget_bytes
        for sequence, _, stop, *_ in segments:
            sequence.place = Place(stop, stop)
            if stop == sequence.length:
                sequence.reply.append(0)
                sequence.decode_began, sequence.next_scored = (0, 0), None
                if len(sequence.reply) >= sequence.request.max_new:
                    self.scheduler.remove(sequence)
        return segments

    def widths(self):
        return [segment.width for segment in self.step()]


@given(
    st.floats(4, 40),
    st.booleans(),
    st.lists(
        st.tuples(st.sampled_from([1, 8, 300, 2500, 7000]), st.integers(1, 3), st.booleans()), min_size=1, max_size=12
    ),
)
def test_every_pass_fits_the_budget_and_everybody_is_served(gib, interactive, arrivals):
    simulation = Simulation(gib, interactive)
    sequences = [simulation.add(length, 1 if scoring else new, scoring) for length, new, scoring in arrivals]
    while simulation.scheduler.line():
        simulation.step(draft=(0,) * 7)
    assert all(len(sequence.reply) == sequence.request.max_new for sequence in sequences)


def test_eight_replies_or_sixteen_scorings_share_a_pass_in_8_gb():
    replies, scorings = Simulation(), Simulation()
    for _ in range(16):
        replies.add(8, max_new=2)
        scorings.add(8, scoring=True)
    assert 8 <= len(replies.widths()) < 16 and scorings.widths() == [8] * 16


@pytest.mark.parametrize("interactive, expected", [(True, [1, 20, 236]), (False, [1, 20, 600])])
def test_a_token_waits_for_little_prefill_unless_nobody_waits_for_it(interactive, expected):
    simulation = Simulation(interactive=interactive)
    simulation.add(5, max_new=9)
    simulation.step()
    simulation.add(600)
    simulation.add(20)
    assert simulation.widths() == expected


def test_long_prompts_take_turns_rather_than_shorten_each_others_passes():
    simulation = Simulation()
    for _ in range(4):
        simulation.add(7000)
    assert [simulation.widths() for _ in range(4)] == [[1750]] * 4


def test_when_contexts_outgrow_memory_the_youngest_waits_and_comes_back():
    simulation = Simulation()
    old, young = simulation.add(10, max_new=40_003), simulation.add(10, max_new=40_003)
    simulation.step()
    for sequence in (old, young):
        sequence.reply += [0] * 40_000
        sequence.place = Place(sequence.length - 1, sequence.length - 1)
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


def test_a_wait_counts_the_prompts_ahead_and_the_passes_until_a_place_is_free(monkeypatch):
    clock, simulation, pace = iter([0, 200, 0, 10]), Simulation(), Pace()
    monkeypatch.setattr("deltafin.engine.pace.time.perf_counter", lambda: next(clock))
    running = simulation.add(100, max_new=31)
    assert list(pace.waits([running], 1)) == [None]
    for segments in ([(running, 0, 100)], [(running, 100, 101)]):  # 2 s a prompt token, then 10 s a pass
        pace.begin_pass([Segment(*segment) for segment in segments], layers=1)
        pace.after_layer()
        running.place, running.reply, running.decode_began = Place(100, 100), [0], (0, 0)
    line = [running, simulation.add(50, max_new=5), simulation.add(7, max_new=5)]
    monkeypatch.undo()
    assert list(pace.waits(line, 1)) == [0, 30 * 10 + 50 * 2, 35 * 10 + 57 * 2]
    assert list(pace.waits(line, 3)) == [0, 50 * 2, 57 * 2] and pace.time_left(line, 3) == 30 * 10 + 57 * 2


def test_nobody_new_is_admitted_into_memory_that_was_given_back():
    simulation = Simulation()
    line = [simulation.add(8, max_new=9) for _ in range(8)]
    simulation.scheduler.admit(line, withheld_bytes=2 * GIB)
    assert 1 < len(simulation.scheduler.running) < 6
