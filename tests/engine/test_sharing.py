"""Sequences share passes, and each has the bits that it has alone."""

import contextlib
import functools
import gc
import json
import shutil
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.checkpoint import layout
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.cache import policy as save_policy
from deltafin.engine.request import Request, Sampling
from deltafin.engine.speculation import Draft
from deltafin.errors import Cancelled, DeltafinError
from engines import Recorder, all_logits, assert_equals_cold_run, cold_run, generate, open_engine, prompt, run_together
from support import LAYER_CLASSES, MINI

pytestmark = pytest.mark.usefixtures("one_engine_for_cold_runs")

LONG = prompt("len70")
# Prompts that share nothing, a long start, or everything.
PROMPTS = [prompt("len5"), prompt(), LONG[:24] + [1, 2], LONG[:24] + [3], LONG[:41]]
SAMPLINGS = [Sampling(), Sampling(1.2, seed=5, frequency_penalty=0.5)]
MOST_NEW = 7


@functools.cache
def alone(modeling):
    """For each prompt and sampling: the reply, its logits and the prompt's logits, with nobody else and no draft."""
    runs = {}
    with open_engine(modeling=modeling, spec=False, state_gb=0) as engine:
        for number, ids in enumerate(PROMPTS):
            engine.saves.states.trim(0)
            prompt_logits = all_logits(engine, ids)
            for way, sampling in enumerate(SAMPLINGS):
                runs[number, way] = (*generate(engine, ids, MOST_NEW, sampling=sampling)[:2], prompt_logits)
    return runs


class KnowingDrafter:
    """Proposes the reply that fits the text so far, wrongly at some positions."""

    def __init__(self, modeling, wrong):
        self.texts = [PROMPTS[number] + reply for (number, _), (reply, *_) in alone(modeling).items()]
        self.wrong = wrong

    def propose(self, tokens, limit):
        text = next(text for text in self.texts if text[: len(tokens)] == list(tokens))
        return Draft([n ^ (at % 5 in self.wrong) for at, n in enumerate(text)][len(tokens) :][:limit], confidence=0.9)


class Client(Recorder):
    """It leaves at its `patience`-th report of progress."""

    def __init__(self, plan, patience):
        self.plan, self.patience = plan, patience
        number, way, max_new, branch = plan
        if max_new:
            super().__init__(Request(PROMPTS[number], max_new, SAMPLINGS[way], branch_points=branch, keep_logits=True))
        else:
            super().__init__(Request(PROMPTS[number], 0, prompt_logits=True))

    def on_progress(self, progress):
        super().on_progress(progress)
        if len(self.progress) == self.patience:
            self.sequence.cancel()

    def assert_has_the_bits_that_it_has_alone(self, modeling):
        number, way, max_new, _ = self.plan
        reply, logits, prompt_logits = alone(modeling)[number, way]
        assert isinstance(self.sequence.error, Cancelled | None)
        got, expected = (
            ([t.logits for t in self.tokens], logits[:max_new]) if max_new else (self.prompt_logits, prompt_logits)
        )
        got = b"".join(rows.tobytes() for rows in got)
        assert got == expected.tobytes()[: len(got) if self.sequence.error else None]
        assert [token.id for token in self.tokens] == reply[: len(self.tokens)]


PLANS = st.tuples(
    st.integers(0, 4), st.integers(0, 1), st.integers(0, MOST_NEW), st.sets(st.integers(1, 30), max_size=2)
)
ARRIVALS = st.lists(st.tuples(st.integers(0, 3), PLANS, st.none() | st.integers(1, 35)), min_size=2, max_size=6)
LIMITS = st.tuples(st.sampled_from([2, 3, 8]), st.sampled_from([None, 9, 30]), st.sets(st.integers(0, 4), max_size=2))


@pytest.fixture(autouse=True)
def displace_at_once(monkeypatch):
    monkeypatch.setattr("deltafin.engine.scheduler.LEAST_STAY", 0)


def check_any_schedule(modeling, root, arrivals, limits, restart):
    """Clients arrive between passes and leave between layers. Those come back later, perhaps after a restart."""
    shutil.rmtree(root, ignore_errors=True)
    parallel, pass_tokens, wrong = limits

    def start():
        engine = open_engine(modeling=modeling, pass_tokens=pass_tokens, trace=False)
        engine.scheduler.parallel, engine.drafters.text = parallel, KnowingDrafter(modeling, wrong)
        return engine

    clients, engine = [Client(plan, patience) for _, plan, patience in arrivals], start()
    for (steps, _, _), client in zip(arrivals, clients, strict=True):
        engine.submit(client.sequence)
        if steps == 3:  # it may displace a running one
            engine.scheduler.move_to_front(client.sequence)
        for _ in range(steps):
            engine.step()
    run_together(engine)
    if restart:
        engine.close()
        engine = start()
    with engine:
        again = run_together(engine, *(Client(client.plan, None) for client in clients if client.sequence.error))
    assert not any(client.sequence.error for client in again)
    for client in clients + again:
        client.assert_has_the_bits_that_it_has_alone(modeling)


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@settings(max_examples=3)
@given(arrivals=ARRIVALS, limits=LIMITS, restart=st.booleans())
def test_each_sequence_has_the_bits_that_it_has_alone(modeling, root, arrivals, limits, restart):
    check_any_schedule(modeling, root, arrivals, limits, restart)


@pytest.mark.slow
@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@settings(max_examples=60)
@given(arrivals=ARRIVALS, limits=LIMITS, restart=st.booleans())
def test_each_sequence_has_its_bits_in_many_more_schedules(modeling, root, arrivals, limits, restart):
    check_any_schedule(modeling, root, arrivals, limits, restart)


def test_a_shared_pass_reads_the_spine_once_and_each_expert_once(root):
    with open_engine(pin_layers=0, cache_experts=False, preload=False, spec=False, trace=True) as engine:
        decoding = Recorder(Request(prompt("len5"), 2))
        engine.submit(decoding.sequence)
        engine.step()
        (root / "k3-meta" / "router_trace.jsonl").unlink()
        before = engine.bytes_read
        run_together(engine, Request(prompt(), 1), Request(LONG, 1))
        assert engine.passes == 2
        read, spine_bytes, expert_bytes = (
            engine.bytes_read - before,
            engine.plan.streamed_bytes,
            engine.weights.mean_expert_bytes,
        )
    lines = list(map(json.loads, (root / "k3-meta" / "router_trace.jsonl").read_text().splitlines()))
    assert len({line["run"] for line in lines}) == 3
    experts = {(line["layer"], expert) for line in lines for expert in line["ids"]}
    assert read == spine_bytes + len(experts) * expert_bytes + 832 * 64 * 2  # and one block of the embedding


@pytest.mark.parametrize("parallel", [8, 2])
def test_a_shared_prefix_is_computed_once(parallel):
    prompts = [LONG[:50] + [n, n] for n in range(4)] + [LONG[:50] + [0, 0]]
    with open_engine(state_gb=0) as engine:
        engine.scheduler.parallel = parallel
        heard = run_together(engine, *(Request(ids, 2, keep_logits=True) for ids in prompts))
    assert [one.sequence.stats.reused_tokens for one in heard] == [0, 50, 50, 50, 52]
    for one, ids in zip(heard, prompts, strict=True):
        assert_equals_cold_run(one.result, ids)


def test_those_that_wait_for_a_prefix_go_on_if_its_owner_leaves():
    with open_engine(state_gb=0) as engine:
        owner = Client((4, 0, 2, ()), patience=3)
        *_, waiting = run_together(engine, owner, Client((2, 0, 2, ()), None))
    assert isinstance(owner.sequence.error, Cancelled) and waiting.sequence.finish_reason == "length"
    waiting.assert_has_the_bits_that_it_has_alone("builtin")


def test_interrupted_passes_join_a_later_one_at_their_own_layers():
    with open_engine(state_gb=0) as engine:
        run_together(engine, Client((1, 0, 1, ()), patience=4), Client((4, 0, 1, ()), patience=7))
        again = run_together(engine, *(Client((number, 0, 1, ()), None) for number in (1, 4, 0)))
        assert engine.passes == 1
    assert [client.progress[0].layer for client in again] == [3, 6, 0]
    for client in again:
        client.assert_has_the_bits_that_it_has_alone("builtin")


def test_scoring_keeps_no_state_and_still_resumes(root):
    with open_engine() as engine:
        run_together(engine, Client((4, 0, 0, ()), patience=6))
    (saved,) = root.glob("k3-state/*")
    with open_engine() as engine:
        assert_equals_cold_run(generate(engine, PROMPTS[4], 1, branch_points=()), PROMPTS[4])  # which cannot use it
        (client,) = run_together(engine, Client((4, 0, 0, ()), None))
    assert saved.suffix == ".pass" and client.progress[0].layer == 5 and not saved.exists()
    client.assert_has_the_bits_that_it_has_alone("builtin")


class DeadEnd:
    key = "dead end"

    def allowed(self):
        return np.zeros(832, bool)


class Clumsy(Recorder):
    def on_progress(self, progress):
        assert progress.layer < 4, "a fault of the caller's"


def test_one_that_fails_takes_no_other_with_it(tmp_path, root, monkeypatch):
    monkeypatch.setattr(save_policy, "LEAST_CHECKPOINT_INTERVAL_S", 0)
    model = shutil.copytree(MINI, tmp_path / "model")
    weights, reply = FolderWeights(model), cold_run("builtin", tuple(prompt()), 4)[0]
    poisoned = next(n for n in range(832) if n not in prompt() + reply + [7, 8])
    (embedding,) = weights.tensors(layout.embedding_unit(weights.config))
    with open(embedding.path, "r+b") as file:
        file.seek(embedding.offset + poisoned * embedding.row_bytes)
        file.write(b"\xc0\x7f")  # a bf16 NaN
    with open_engine(model, spec=False) as engine:
        requests = Request([poisoned] * 3, 4), Request([7], 4, constraint=DeadEnd()), Clumsy(Request([8, 8], 4))
        *failed, sound = run_together(engine, *requests, Request(prompt(), 4, keep_logits=True))
    for one, words in zip(failed, ("non-finite", "No token can continue", "of the caller's"), strict=True):
        assert words in str(one.sequence.error)
    assert_equals_cold_run(sound.result, prompt())
    assert not list(root.glob("k3-state/3-*"))


def test_a_failed_read_ends_the_pass_and_every_sequence_carries_on_later(tmp_path):
    model = shutil.copytree(MINI, tmp_path / "model")
    shard = model / "model-00005-of-000012.safetensors"
    with open_engine(model, pin_layers=0, preload=False, cache_experts=False) as engine:
        shard.rename(tmp_path / "away")
        clients = [Client((number, 1, 3, ()), None) for number in (0, 1)]
        with pytest.raises(DeltafinError, match=shard.name):
            run_together(engine, *clients)
        assert all(shard.name in str(client.sequence.error) for client in clients)
        (tmp_path / "away").rename(shard)
        for client in run_together(engine, *(Client(client.plan, None) for client in clients)):
            client.assert_has_the_bits_that_it_has_alone("builtin")
            assert client.progress[0].layer == 4


def test_a_finished_choice_is_kept_until_the_whole_answer_is():
    def choices(patience):
        late = Client((1, 0, MOST_NEW, ()), patience)
        return Recorder(Request([1, 2, 3], 2, Sampling(2.0))), late

    with open_engine(spec=False) as engine:
        replies = []
        for patience in (45, None, None):
            short, late = choices(patience)
            engine.submit(short.sequence, late.sequence)
            run_together(engine)
            replies.append((short.sequence.journal.seed, short.sequence.stats.passes))
    (first, _), (retried, passes), (fresh, _) = replies
    assert first == retried != fresh and passes == 0


def test_with_room_for_two_snapshots_in_a_pass_the_prefix_that_most_share_gets_one():
    prompts = [LONG[:60], *(LONG[:shared] + [1] for shared in (56, 40, 20, 20))]
    with open_engine(state_gb=0) as engine:
        engine.budget.planner.most_snapshots = 2
        heard = run_together(engine, *(Request(ids, 1) for ids in prompts))
    assert [one.sequence.stats.reused_tokens for one in heard] == [0, 40, 40, 20, 21]


@pytest.mark.parametrize("restart", [False, True])
def test_resumed_passes_take_no_more_snapshots_than_there_is_room_for(restart):
    plans = [(number, 0, 1, (3, 9)) for number in (1, 4)]
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(open_engine())
        run_together(engine, *(Client(plan, patience=4) for plan in plans))
        if restart:
            engine.close()
            engine = stack.enter_context(open_engine())
        engine.budget.planner.most_snapshots = 3
        for client in run_together(engine, *(Client(plan, None) for plan in plans)):
            client.assert_has_the_bits_that_it_has_alone("builtin")
        assert [generate(engine, PROMPTS[number][:12], 1)[2].stats.reused_tokens for number in (1, 4)] == [9, 3]


def test_a_failure_keeps_no_tensor_of_its_pass_alive(monkeypatch):
    seen = []

    def failing(x, *others):
        seen.append(weakref.ref(x))
        raise OSError("the drive has gone")

    with open_engine(state_gb=0) as engine:
        monkeypatch.setattr(engine.model.backend, "expert", failing)
        heard = Recorder(Request(prompt(), 1))
        gc.disable()
        try:
            with contextlib.suppress(OSError):
                run_together(engine, heard)
            assert isinstance(heard.sequence.error, OSError) and seen[0]() is None
        finally:
            gc.enable()


def test_every_request_gets_its_ending_even_if_the_device_is_too_broken_to_clean_up(monkeypatch):
    def broken(*arguments):
        raise RuntimeError("the device is lost")

    class Breaking(Recorder):
        def on_progress(self, progress):
            for name in ("confirm", "finish_reading") if progress.layer == 2 else ():
                monkeypatch.setattr(engine.model.backend, name, broken)

    with open_engine(pin_layers=0) as engine:
        heard = [Breaking(Request([1, 2], 2)), Recorder(Request([3, 4], 2))]
        with pytest.raises(RuntimeError, match="lost"):
            run_together(engine, *heard)
        assert all(one.sequence.ended for one in heard) and not engine.scheduler.line()
        monkeypatch.undo()
        assert_equals_cold_run(generate(engine, prompt(), 2), prompt())


def test_ctrl_c_between_two_outcomes_loses_neither_sequences_pass():
    class Interrupted(Recorder):
        def on_token(self, token):
            raise KeyboardInterrupt

    with open_engine(state_gb=0) as engine:
        with pytest.raises(KeyboardInterrupt):
            run_together(engine, Interrupted(Request(prompt("len5"), 2)), Request(prompt(), 2))
        again = run_together(engine, Request(prompt("len5"), 2), Request(prompt(), 2))
    assert [one.sequence.stats.reused_tokens for one in again] == [5, 17]


def test_an_unseeded_sample_that_led_nowhere_is_drawn_anew():
    class TwoTokens:
        key, count = "two", 0

        def allowed(self):
            return np.full(832, self.count < 2)

        def advance(self, token_id):
            self.count += 1

    with open_engine() as engine:
        tries = [run_together(engine, Request([1], 5, Sampling(1.0), constraint=TwoTokens()))[0] for _ in range(2)]
    assert [len(one.tokens) for one in tries] == [2, 2]
    assert tries[0].sequence.journal.seed != tries[1].sequence.journal.seed
