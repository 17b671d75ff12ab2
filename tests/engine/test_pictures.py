"""Work on a picture is shared with the same picture and with no other, and the tower runs no more than it must."""

import dataclasses
import os

import numpy as np
import pytest

from deltafin.engine import features
from deltafin.engine.request import Request, Sampling
from deltafin.errors import Cancelled, DeltafinError, InputError
from deltafin.model.vision import Tower
from deltafin_bench.generation import Tokens
from engines import Recorder, interrupt, open_engine, prompt, run_together, with_pictures
from support import LOGIT_TOLERANCE, slow
from visionkit import GOLDEN, copy_mini_vision, golden_tensor

TEXT = prompt("len70")
ODD, TWIN = ([*TEXT[:20], name, *TEXT[20:26]] for name in ("odd.png", "twin.png"))  # the same 36 ids
TWICE = [*TEXT[:3], "odd.png", 5, "exact.png", "dot.png", 6, "odd.png", 7]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_mini_vision(tmp_path_factory.mktemp("vision") / "model")


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    """The logits of a request's reply in an engine that has seen nothing else."""
    known, root = {}, tmp_path_factory.mktemp("root")

    def logits_of(parts):
        if tuple(parts) not in known:
            with open_engine(model, spec=False, state_gb=0, root=root) as engine:
                known[tuple(parts)] = run(engine, parts).result[1].tobytes()
        return known[tuple(parts)]

    for parts in (ODD, TWIN, TWICE):
        logits_of(parts)
    return logits_of


@pytest.fixture
def seen(monkeypatch, alone):
    """The token count of each picture that the tower has finished."""
    pictures, real = [], Tower.features

    def counted(tower, picture, progress):
        result = real(tower, picture, progress)
        pictures.append(picture.tokens)
        return result

    monkeypatch.setattr(Tower, "features", counted)
    return pictures


def asking(engine, parts, max_new=2, **fields):
    return with_pictures(engine, parts, max_new=max_new, **({"keep_logits": True} | fields))


def run(engine, parts):
    return run_together(engine, asking(engine, parts))[0]


def bits(recorder):
    return recorder.result[1].tobytes()


def test_the_logits_are_those_of_moonshots_code(model):
    with open_engine(model, image_upright=False, image_tokens=0) as engine:
        for name, golden in GOLDEN["prompts"].items():
            files, pad = iter(golden["pictures"]), engine.weights.vision().tower.placeholder_id
            parts = [next(files) if token == pad else token for token in golden["ids"]]
            request = with_pictures(engine, parts + golden["greedy"][:-1], max_new=0, prompt_logits=True)
            assert list(request.prompt_ids) == golden["widened_ids"] + golden["greedy"][:-1]
            logits = np.concatenate(run_together(engine, request)[0].prompt_logits)[golden["logits_from"] :]
            assert np.abs(logits - golden_tensor(f"{name}.logits")).max() < LOGIT_TOLERANCE, name


@pytest.mark.parametrize("restart", [slow(False), True])
def test_a_picture_shares_saved_state_with_itself_and_only_its_preamble_with_a_twin(model, alone, seen, restart):
    assert alone(ODD) != alone(TWIN)
    engine = open_engine(model, state_gb=int(restart))
    other_question = [*ODD[:21], 9, 9]
    for parts, reused, runs in ((ODD, 0, 1), (TWIN, 20, 2), (ODD, 36, 2), (other_question, 30, 2)):
        recorder = run(engine, parts)
        assert (recorder.sequence.stats.reused_tokens, len(seen)) == (reused, runs)
        assert bits(recorder) == alone(parts)
        if restart:
            engine.close()
            engine = open_engine(model)
    engine.close()


@pytest.mark.parametrize("pass_tokens", [None, 7])
def test_a_picture_is_seen_once_wherever_passes_cut_it_and_however_often_it_comes(model, alone, seen, pass_tokens):
    with open_engine(model, pass_tokens=pass_tokens) as engine:
        recorders = run_together(engine, *[asking(engine, TWICE)] * 3)
        assert engine._features.held == {}
    assert seen == [10, 12, 1]
    assert [bits(recorder) for recorder in recorders] == [alone(TWICE)] * 3


def test_twins_in_one_batch_share_only_the_text_before_them(model, alone, seen):
    with open_engine(model) as engine:
        recorders = run_together(engine, *(asking(engine, parts) for parts in (ODD, TWIN, ODD)))
    assert [recorder.sequence.stats.reused_tokens for recorder in recorders] == [0, 20, 36] and len(seen) == 2
    assert list(map(bits, recorders)) == [alone(ODD), alone(TWIN), alone(ODD)]


def test_an_interrupted_pass_is_resumed_for_the_same_picture_only(model, alone, seen):
    with open_engine(model) as engine:
        interrupt(engine, asking(engine, ODD), lambda progress: (progress.phase, progress.layer) == ("prefill", 8))
    with open_engine(model) as engine:
        twin, again = run(engine, TWIN), run(engine, ODD)
    assert (twin.progress[0].phase, again.progress[0].phase, again.progress[0].layer) == ("picture", "prefill", 8)
    assert (bits(twin), bits(again), len(seen)) == (alone(TWIN), alone(ODD), 2)


def test_a_state_that_ends_inside_a_picture_is_continued_in_another_process(model, alone):
    with open_engine(model, pass_tokens=12) as engine:
        interrupt(engine, asking(engine, ODD), lambda progress: progress.prompt_done == 24)
    with open_engine(model) as engine:
        recorder = run(engine, ODD)
    assert recorder.sequence.stats.reused_tokens == 24 and bits(recorder) == alone(ODD)


def test_a_journal_is_replayed_for_the_same_picture_only_and_outlives_the_towers_arithmetic(model, monkeypatch):
    def sampled(parts):
        return asking(engine, parts, 6, sampling=Sampling(1.5), keep_logits=False)

    with open_engine(model) as engine:
        before = interrupt(engine, sampled(ODD), lambda progress: progress.new_tokens >= 3)
    monkeypatch.setattr("deltafin.model.vision.TOWER_ARITHMETIC", "later")
    with open_engine(model) as engine:
        twin, again = (run_together(engine, sampled(parts))[0] for parts in (TWIN, ODD))
    assert (twin.progress[0].new_tokens, again.progress[0].new_tokens) == (0, len(before))
    assert again.tokens[: len(before)] == before and (again.progress[0].phase, again.progress[0].prompt_done) == (
        "picture",
        20,
    )


def test_another_tower_keeps_only_the_states_of_text(tmp_path):
    model = copy_mini_vision(tmp_path / "model")
    for reused in (0, 20):
        with open_engine(model) as engine:
            assert run(engine, ODD).sequence.stats.reused_tokens == reused
        os.utime(model / "model-00012-of-000012.safetensors", (1, 1))


def test_the_tower_shows_progress_and_stops_for_one_who_leaves_while_the_others_go_on(model, alone, seen):
    class Impatient(Recorder):
        def on_progress(self, progress):
            super().on_progress(progress)
            if progress.layer > 0:
                self.sequence.cancel()

    with open_engine(model) as engine:
        left, stayed = run_together(engine, Impatient(asking(engine, ["grey.png"])), asking(engine, TWICE))
    assert isinstance(left.sequence.error, Cancelled) and {p.phase for p in left.progress} == {"picture"}
    assert seen == [10, 12, 1] and bits(stayed) == alone(TWICE)
    shown = [
        (p.picture, p.layer) for p in stayed.progress if p.phase == "picture" and (p.pictures, p.layers) == (4, 100)
    ]
    assert shown == sorted(shown) and {(1, 0), (2, 0), (3, 0)} < set(shown)


def test_a_tower_that_fails_ends_only_the_sequence_with_the_picture(tmp_path):
    model = copy_mini_vision(tmp_path / "model")
    with open_engine(model) as engine:
        request = asking(engine, ODD)
        os.truncate(model / "model-00012-of-000012.safetensors", 8192)
        blind, text = run_together(engine, request, Request(prompt("len5"), 2))
    assert isinstance(blind.sequence.error, DeltafinError) and text.sequence.finish_reason == "length"


def test_the_caches_give_way_to_the_tower_and_one_that_cannot_fit_is_refused(model, monkeypatch):
    with open_engine(model) as engine:
        request, plans, usual = asking(engine, ODD), [], engine.plan
        spare = engine.budget.planner.room(features.Demand())
        monkeypatch.setattr(features, "tower_bytes", lambda *_: spare - (1 << 20))
        list(Tokens(engine, request, on_progress=lambda p: p.phase == "picture" and plans.append(engine.plan)))
        assert all(plan.cache_bytes < usual.cache_bytes and plan.total_bytes <= plan.budget_bytes for plan in plans)
        assert plans and engine.plan.cache_bytes == usual.cache_bytes

        monkeypatch.setattr(features, "tower_bytes", lambda *_: 2 * spare)
        with pytest.raises(InputError, match="Picture 1 .* lower K3_IMAGE_TOKENS, or raise K3_RAM_GB"):
            Tokens(engine, request)
        assert isinstance(run_together(engine, dataclasses.replace(request, max_new=1))[0].sequence.error, InputError)
