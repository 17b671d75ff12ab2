"""A session against a plain dictionary from each position to its value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.drafter.session import MERGED_ROWS, Session
from drafterkit import rows_of

STEPS = st.one_of(
    st.tuples(st.just("extend"), st.integers(-5, 3), st.integers(0, 200)),
    st.tuples(st.sampled_from(["cut", "project", "save"]), st.integers(-300, 3), st.just(0)),
)


def contents(session):
    return {
        run.start + row: values.flat[0]
        for run in session.latents + session.waiting
        for row, values in enumerate(run.values)
    }


def projected(session):
    taps = np.concatenate([np.empty((0, 2), np.float32), *(run.values for run in session.waiting)])
    return session.projected(taps[:, None])


@given(st.lists(STEPS, max_size=12))
def test_every_position_keeps_its_own_row_and_no_earlier_session_changes(steps):
    session, expected, earlier = Session(), {}, []
    for number, (step, offset, rows) in enumerate(steps):
        at = max(0, session.end + offset)
        if step in ("extend", "cut"):
            new = {position: 10_000 * number + position for position in range(at, at + rows)}
            expected = {position: value for position, value in expected.items() if position < at} | new
            taps = np.repeat(np.array(list(new.values()), np.float32), 2).reshape(-1, 2)
            session = session.extended(at, taps) if step == "extend" else session.prefix(at)
        else:
            session = projected(session) if step == "project" else Session.from_arrays(session.arrays())
        earlier.append((session, expected))
        assert (rows_of(session), session.end) == (len(expected), max(expected, default=-1) + 1)
    assert all(contents(session) == expected for session, expected in earlier)


def test_a_long_reply_leaves_few_arrays_and_none_that_holds_more_than_it_counts():
    session, whole_pass = Session(), np.zeros((64, 2), np.float32)
    for position in range(3 * MERGED_ROWS):
        session = projected(session.extended(position, whole_pass[:1]))
    session = session.prefix(3 * MERGED_ROWS - 5).extended(3 * MERGED_ROWS, whole_pass[:1])
    assert len(session.buffers()) == 4 and all(values.base is None for values in session.buffers())


@pytest.mark.parametrize(
    "shapes",
    [{"keys.0": (1, 2)}, {"taps.x": (1, 2)}, {"latents.0": (1, 2)}, {"latents.0": (3, 1, 2), "taps.2": (1, 2)}],
)
def test_other_arrays_are_no_session(shapes):
    with pytest.raises(ValueError):
        Session.from_arrays({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
