import errno
import functools
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltafin import host
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Span
from deltafin.kernels.backend import Situ
from deltafin.storage.drive import Priority, ReadQueue, Slots, window_bytes
from deltafin.storage.experts import Experts
from deltafin.storage.sizes import Sizes
from engines import assert_equals_cold_run, generate, open_engine, prompt
from support import MINI, slow, wait_for

SITU = Situ(4.0, 25.0)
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
    experts, came = engine.model.experts, []
    before = experts.reads

    experts.request(layer, recent, tentative)
    for number, expert in experts.ready():
        span = engine.weights.locate_expert(layer, number)
        parts = (part.numpy().tobytes() for m in (expert.gate, expert.down, expert.up) for part in (m.data, m.scales))
        assert b"".join(parts) == shard(span.path)[span.offset : span.offset + span.length]
        came.append(number)
    assert sorted(came) == sorted([*recent, *tentative])
    return experts.reads - before


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 60), NUMBERS, NUMBERS, st.booleans()), max_size=8))
def test_the_right_bytes_arrive_whatever_was_guessed_cached_resized_or_abandoned(engine, steps):
    experts = engine.model.experts
    for layer, cache_slots, guesses, needed, abandon in steps:
        experts.resize(3, cache_slots)
        experts.prefetch(layer, guesses)
        if abandon:
            experts.request(layer, needed, [])
            next(experts.ready(), None)
            experts.reset()
        else:
            serve(engine, layer, needed[:5], needed[5:])


def test_an_experts_format_may_differ_by_layer_and_by_matrix(engine, monkeypatch, tmp_path):
    """Layer 2 gets larger experts, whose down matrix is bf16."""
    weights, backend = engine.weights, engine.model.backend
    released = weights.expert_format(1)
    down = released.down
    plain = replace(down, format=Format.BF16)
    mixed = replace(released, down=plain, up=replace(released.up, offset=plain.end))
    span = weights.locate_expert(2, 0)
    stored = shard(span.path)[span.offset : span.offset + span.length]
    ones = b"\x80\x3f" * down.rows * down.columns
    (tmp_path / "mixed").write_bytes(stored[: down.offset] + ones + stored[down.end :])
    locate = weights.locate_expert
    monkeypatch.setattr(weights, "expert_format", lambda layer: mixed if layer == 2 else released)
    monkeypatch.setattr(
        weights, "locate_expert", lambda *at: Span(tmp_path / "mixed", 0, mixed.nbytes) if at[0] == 2 else locate(*at)
    )
    assert Sizes(weights.config, weights.spine, weights).expert_slot == window_bytes(mixed.nbytes)
    experts, x = Experts(engine.drive, backend), torch.ones(1, down.rows)
    for layer, formats in ((1, [Format.MXFP4] * 3), (2, [Format.MXFP4, Format.MXFP4, Format.BF16])):
        experts.request(layer, [0], [])
        for _, expert in experts.ready():
            assert [matrix.format for matrix in expert] == formats
            backend.expert(x, *expert, SITU, out := torch.empty_like(x))
            hidden = backend.situ(backend.matmul(x, expert.gate), backend.matmul(x, expert.up), SITU)
    assert torch.allclose(out, hidden.sum(), atol=1e-4) and out.any()  # every weight of that matrix is 1


def test_each_layer_keeps_its_most_recent_experts_and_a_draft_flushes_none(engine):
    engine.model.experts.resize(3, 8 * 4)
    assert serve(engine, 1, [1, 2, 3, 4, 5, 6]) == 6
    assert serve(engine, 2, list(range(10, 20))) == 10
    assert serve(engine, 1, [4, 3], [20, 21, 22, 23]) == 4
    assert serve(engine, 1, [9]) == 1
    assert serve(engine, 1, [9, 4, 3, 1]) == 0
    assert serve(engine, 1, [2]) == 1


@pytest.mark.parametrize("where", ["locate_expert", slow("upload"), "expert", "matmul", slow("finish_reading")])
def test_every_buffer_is_back_after_any_failure(where, monkeypatch):
    with open_engine(pin_layers=0, cache_experts=False, prefetch=True, state_gb=0) as engine:
        owner = engine.weights if where == "locate_expert" else engine.model.backend
        healthy = getattr(owner, where)
        for calls_that_work in (0, 1, 2, 5, 10, 20, 35, 55):
            calls = iter(range(10**6))

            def failing(*arguments, calls=calls, limit=calls_that_work):
                if next(calls) == limit:
                    raise OSError(errno.EIO, "Input/output error")
                return healthy(*arguments)

            monkeypatch.setattr(owner, where, failing)
            with pytest.raises(OSError, match="Input/output"):
                generate(engine, [calls_that_work] * 9, 3)
            wait_for(lambda: engine.model.experts.slots.lent == engine.model.spine.slots.lent == 0, timeout_s=10)
        monkeypatch.setattr(owner, where, healthy)
        assert_equals_cold_run(generate(engine, prompt("len5"), 2), prompt("len5"))


def test_a_guessed_expert_whose_file_has_gone_is_fetched_like_any_other(engine, monkeypatch, tmp_path):
    locate = engine.weights.locate_expert

    def fetch(layer, expert, into, cancel):
        span = locate(layer, expert)
        into[:] = shard(span.path)[span.offset : span.offset + span.length]

    monkeypatch.setattr(engine.weights, "fetch_expert", fetch)
    with monkeypatch.context() as evicted:
        evicted.setattr(engine.weights, "locate_expert", lambda *which: replace(locate(*which), path=tmp_path / "gone"))
        engine.model.experts.prefetch(1, [3, 4])
    assert serve(engine, 1, [3, 5]) == 2


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_cache_of_all_k3s_experts_leaves_mappings_for_a_thread_and_can_be_given_back(engine):
    """The buffers are real, 1.4 TB of them, and all but one stay untouched."""
    slots, queue, count = Slots(engine.model.backend, 17_563_648), ReadQueue(1, "test"), 92 * 896
    queue.put = lambda read, priority: None
    slots.resize(count)
    reads = [slots.read(queue, Priority.EXPERT, np.empty) for _ in range(count)]
    assert len(Path("/proc/self/maps").read_text().splitlines()) < host.most_mappings() // 2
    (thread := threading.Thread(target=int)).start()
    thread.join()
    reads[0].buffer[:] = 1
    slots.resize(count - 1)
    reads[0].release()
    assert not reads[0].buffer.any()  # its pages have gone, though its neighbours keep the mapping
