import contextlib
import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines import open_engine
from support import MINI

NUMBERS = st.lists(st.integers(0, 23), unique=True, max_size=12)


@pytest.fixture
def engine():
    with open_engine() as engine:
        yield engine


@functools.cache
def shard(path):
    assert path.parent == MINI
    return path.read_bytes()


def serve(engine, layer, recent, tentative=()):
    """Returns how many had to be read, having checked that each came once and with its own bytes."""
    experts, came = engine.runtime.model.experts, []
    before = experts.reads
    experts.request(layer, recent, tentative)
    for number, expert in experts.arrivals():
        span = engine.weights.locate_expert(layer, number)
        parts = (part.numpy().tobytes() for m in (expert.gate, expert.down, expert.up) for part in (m.data, m.scales))
        assert b"".join(parts) == shard(span.path)[span.offset : span.offset + span.length]
        came.append(number)
    assert sorted(came) == sorted([*recent, *tentative])
    return experts.reads - before


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 60), NUMBERS, NUMBERS, st.booleans()), max_size=8))
def test_the_right_bytes_arrive_whatever_was_guessed_cached_resized_or_abandoned(engine, steps):
    experts = engine.runtime.model.experts
    for layer, cache_slots, guesses, needed, abandon in steps:
        experts.resize(3, cache_slots)
        experts.prefetch(layer, guesses)
        if abandon:
            experts.request(layer, needed, [])
            with contextlib.suppress(StopIteration):
                next(experts.arrivals())
            experts.reset()
        else:
            serve(engine, layer, needed[:5], needed[5:])


def test_each_layer_keeps_its_most_recent_experts_and_a_draft_flushes_none(engine):
    engine.runtime.model.experts.resize(3, 8 * 4)
    assert serve(engine, 1, [1, 2, 3, 4, 5, 6]) == 6
    assert serve(engine, 2, list(range(10, 20))) == 10
    assert serve(engine, 1, [4, 3], [20, 21, 22, 23]) == 4
    assert serve(engine, 1, [9]) == 1
    assert serve(engine, 1, [9, 4, 3, 1]) == 0
    assert serve(engine, 1, [2]) == 1
