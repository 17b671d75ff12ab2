"""Which states are taken, written and evicted."""

import contextlib
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.engine import trace
from deltafin.engine.cache import folder
from deltafin.engine.cache import policy as save_policy
from deltafin.engine.cache.erasure import Erasure, StoredPrompt
from deltafin.engine.cache.folder import Candidate, least_valuable_first
from deltafin.engine.cache.snapshot import SnapshotName
from deltafin.engine.request import Prompt, Request
from deltafin.engine.sequence import PrefillPosition
from deltafin.trace.report import TraceReader
from engines import Recorder, assert_equals_cold_run, generate, interrupt, open_engine, prompt, run_together
from support import slow

LONG = prompt("len70")


def states(root):
    return sorted(int(path.name.split("-")[0]) for path in root.glob("k3-state/*.state"))


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 500, length).tolist()


def reused(engine, ids, max_new=1, **fields):
    return generate(engine, ids, max_new, **fields)[2].stats.reused_tokens


def test_a_changed_date_costs_only_the_prompts_end_and_the_next_day_nothing_before_it():
    system, question = text(0, 2200), [7, 8, 9]
    found = []
    for day in (501, 502, 503):
        with open_engine() as engine:
            found.append(reused(engine, [*system, day, *question], branch_points=(2201,)))
    assert found == [0, 2048, 2200]


def test_a_snapshot_at_a_seen_branch_has_the_bits_of_a_cold_run():
    with open_engine(state_gb=0) as engine:
        assert [reused(engine, LONG[:37] + [n] * 5) for n in (1, 2)] == [0, 0]
        result = generate(engine, LONG[:37] + [3], 2)
    assert result[2].stats.reused_tokens == 37
    assert_equals_cold_run(result, LONG[:37] + [3])


def test_the_system_prompts_state_outlasts_a_long_chat(root):
    system = text(0, 30)
    with open_engine() as engine:
        generate(engine, system, 1)
    cap_gb = 14 * next(root.glob("k3-state/*.state")).stat().st_size / 1e9
    history = system
    with open_engine(state_gb=cap_gb, spec=False) as engine:
        for turn in range(16):
            history = history + text(turn + 1, 8)
            history += generate(engine, history, 2, branch_points=(30, len(history) - 3))[0]
    assert len(states(root)) <= 14 and states(root)[-1] == len(history) - 1
    with open_engine(state_gb=cap_gb) as engine:
        assert reused(engine, system + text(99, 8)) == 30


def candidate(name, ids, uses=0, used_at=0.0):
    return Candidate(SnapshotName(PrefillPosition(len(ids), len(ids)), name, ""), bytes(ids), 1000, uses, used_at)


@pytest.mark.parametrize(
    "keep, evict",
    [
        (candidate("costly", [1] * 200), candidate("cheap", [2] * 20)),
        (candidate("used", [1] * 20, uses=3), candidate("unused", [2] * 20)),
        (candidate("recent", [1] * 20, used_at=86400), candidate("a day old", [2] * 200)),
        (candidate("the start", [1] * 100), candidate("three tokens on", [1] * 103)),
    ],
    ids=lambda one: one.name.key,
)
def test_the_state_that_saves_least_goes_first(keep, evict):
    assert list(least_valuable_first([keep, evict], now=max(keep.used_at, evict.used_at))) == [evict.name, keep.name]


@given(st.sets(st.lists(st.integers(0, 1), min_size=1, max_size=6).map(tuple), max_size=20))
def test_eviction_can_always_go_on_until_nothing_is_left(texts):
    candidates = [candidate(str(ids), ids) for ids in texts]
    assert sorted(name.key for name in least_valuable_first(candidates, 0)) == sorted(map(str, texts))


@pytest.fixture
def as_costly_as_k3(monkeypatch):
    """A state of the mini model then takes minutes' worth of the budget, as one of K3 does."""
    monkeypatch.setattr(save_policy, "WEAR_BYTES_PER_S", 200)
    monkeypatch.setattr(save_policy, "FIRST_CREDIT_BYTES", 3200)


def test_a_short_chat_writes_only_what_is_worth_its_wear_and_memory_serves_the_rest(root, as_costly_as_k3):
    with open_engine() as engine:
        reply = generate(engine, LONG + [1] * 20, 5, branch_points=(70, 85))[0]
        assert reused(engine, LONG + [1] * 20 + reply + [2]) == 94
    assert states(root) == [70]


def test_a_flood_of_requests_stays_within_the_budget_and_interrupted_work_is_still_saved(root, as_costly_as_k3):
    with open_engine() as engine:
        for seed in range(20):
            generate(engine, text(seed, 64), 1)
        interrupt(engine, Request(LONG, 1), lambda progress: progress.layer == 5)
    sizes = [path.stat().st_size for path in root.glob("k3-state/64-*.state")]
    assert 1 < len(sizes) < 20 and sum(sizes[:-2]) < save_policy.CREDIT_LIMIT_S * 200
    assert states(root)[-1] == 70


def test_the_state_of_a_very_long_context_may_overdraw_the_budget_too():
    budget, overdraft, state_bytes = save_policy.WriteBudget(), save_policy.Overdraft, 6_000_000_000
    assert not budget.allows(state_bytes) and budget.allows(state_bytes, overdraft.LONG_SNAPSHOT)
    budget.spend(state_bytes)
    assert not budget.allows(state_bytes, overdraft.LONG_SNAPSHOT) and budget.allows(state_bytes, overdraft.INTERRUPTED)


@pytest.mark.parametrize("max_new", [0, slow(1), 3])
def test_scoring_writes_no_state(root, max_new):
    with open_engine(pass_tokens=30) as engine:
        generate(engine, LONG, max_new, score_prompt=True, branch_points=(20,))
        generate(engine, prompt(), max_new, score_prompt=True)
    assert not list(root.glob("k3-state/*"))


def test_a_crowded_folder_is_not_scanned_for_each_request_and_still_keeps_to_its_cap(root, monkeypatch):
    with open_engine() as engine:
        generate(engine, LONG, 1)
    (real,) = root.glob("k3-state/*.state")
    for number in range(2000):
        (real.parent / f"9-9-0-{number:032x}-{'0' * 32}.state").write_bytes(b"x" * 10_000)
    cap_bytes, scans, scandir = sum(path.stat().st_size for path in real.parent.iterdir()), [], os.scandir
    monkeypatch.setattr(folder, "SCAN_SHARE", 1e-9)  # so that the count does not depend on this machine's speed
    for listing in (os.scandir, os.listdir):
        monkeypatch.setattr(os, listing.__name__, lambda path, real=listing: scans.append(str(path)) or real(path))
    with open_engine(state_gb=cap_bytes / 1e9) as engine:
        assert [reused(engine, LONG + [n]) for n in range(10)] == [70] * 10
    assert scans.count(str(real.parent)) == 1
    assert sum(entry.stat().st_size for entry in scandir(real.parent) if entry.name.endswith(".state")) <= cap_bytes
    assert 71 in states(root) and states(root).count(9) < 2000


@pytest.mark.parametrize("unknown", ["unknown.state", f"09-9-0-{0:032x}-{0:032x}.state"])
def test_a_state_with_an_unknown_name_is_evicted_first_and_other_files_never(root, unknown):
    (path := root / "k3-state").mkdir(parents=True)
    for name in (unknown, "notes.txt"):
        (path / name).write_bytes(bytes(10_000_000))
    with open_engine(state_gb=0.01) as engine:
        generate(engine, LONG, 1)
    assert not (path / unknown).exists() and (path / "notes.txt").exists() and states(root) == [70]


def test_the_trace_keeps_to_its_cap_and_to_whole_lines(root, monkeypatch):
    monkeypatch.setattr(trace, "MOST_BYTES", 5000)
    with open_engine(spec=False, trace=True) as engine:
        generate(engine, [1], 20)
    with open(root / "k3-meta" / "router_trace.jsonl", "rb") as file:
        reader = TraceReader(file)
        assert max(routes.position for routes in reader) == 19 and reader.damaged_lines == 0
        assert 2000 < file.tell() < 5300


@pytest.mark.parametrize("asked", [None, True])
def test_without_saved_state_nothing_of_a_text_is_written_unless_asked_for(root, asked):
    with open_engine(state_gb=0, trace=asked) as engine:
        interrupt(engine, Request(prompt()), lambda progress: progress.new_tokens > 1)
    assert {path.name for path in root.rglob("*") if path.is_file()} - {"pass-costs.json"} == (
        {"router_trace.jsonl"} if asked else set()
    )


def test_erasing_spares_a_state_of_another_text_that_another_process_is_writing(root):
    deleted, other = (Prompt(tuple(text(seed, 20))) for seed in (1, 2))
    with open_engine(spec=False) as engine:
        for each in (deleted, other):
            reused(engine, list(each.ids))
    for path in list(root.glob("k3-state/*.state")):
        path.rename(path.with_name(f".{path.name}.a_1.tmp"))

    def keys():
        return {path.name.split("-")[3] for path in root.glob("k3-state/.*.state.*.tmp")}

    assert {deleted.key(), other.key()} <= keys()
    with contextlib.closing(folder.StateFolder(root / "k3-state", 10**9)) as saved:
        saved.erase(Erasure([StoredPrompt(deleted.data, len(deleted.data))], lambda data: False))
    assert keys() & {deleted.key(), other.key()} == {other.key()}


def test_erasing_an_unknown_text_of_another_model_spares_the_loaded_ones_states(root):
    with open_engine(spec=False) as engine:
        reused(engine, text(1, 20))
    own = set(root.glob("k3-state/*.state"))
    foreign = min(own).with_name(f"{min(own).name.rsplit('-', 1)[0]}-{'0' * 32}.state")
    foreign.write_bytes(min(own).read_bytes())
    with open_engine(spec=False) as engine:
        engine.saves.erase(Erasure([StoredPrompt(is_foreign=True)], lambda data: False), ())
    assert set(root.glob("k3-state/*.state")) == own


def test_nothing_more_is_saved_of_a_deleted_text_though_its_files_could_not_be_deleted(root, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    with open_engine() as engine:
        running = Recorder(Request(prompt("len5"), 1))
        monkeypatch.setattr(folder.StateFolder, "erase", refuse)
        with pytest.raises(PermissionError):
            engine.saves.erase(Erasure([StoredPrompt()], lambda data: False), [running.sequence])
        run_together(engine, running)
    assert running.tokens and not states(root)
