"""Wherever macOS aborts the GPU's work, no token and no saved state shows it."""

import dataclasses
import shutil

import numpy as np
import pytest

import gpus
from checkpoints import write_tiny
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.settings import Settings
from engines import Recorder, ScriptedDrafter, generate, open_engine, run_together
from metal_emulation import EmulatedMps
from support import slow


class Leaving(Recorder):
    def on_progress(self, progress):
        if progress.layer == 1:
            self.sequence.cancel()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A dense KDA layer, and an MLA layer with experts."""
    return write_tiny(tmp_path_factory.mktemp("aborts") / "model", num_hidden_layers=2, num_experts=4)


@pytest.fixture
def mps():
    return EmulatedMps()


@pytest.fixture
def start(model, mps):
    with gpus.opened("foreign-metal", mps) as metal:
        settings = dataclasses.replace(Settings.from_env(), modeling="builtin", ram_gb=2)
        yield lambda: Engine(FolderWeights(model), settings, backend=metal)


def whole_job(start, root, reply):
    """It pins weights, shares a pass that one sequence leaves and resumes, accepts a draft, and saves its states."""
    shutil.rmtree(root, ignore_errors=True)
    with start() as engine:
        engine.drafters.text = ScriptedDrafter([1, 2, 3, *reply])
        first, _ = run_together(
            engine, Request([1, 2, 3], 3, branch_points=[2], keep_logits=True), Leaving(Request([4, 5]))
        )
        (resumed,) = run_together(engine, Request([4, 5], 1, keep_logits=True))
    files = {path.name: path.read_bytes() for path in root.glob("k3-state/*.state")}
    return first.result[0], np.concatenate([first.result[1], resumed.result[1]]).tobytes(), files


@pytest.mark.parametrize("shares", [(0.4, 1), slow(np.linspace(0, 1, 40))], ids=["twice", "often"])
def test_an_abort_anywhere_changes_no_logit_and_no_saved_byte(start, model, mps, root, shares, capsys):
    with open_engine(model, state_gb=0) as on_the_cpu:
        reply = generate(on_the_cpu, [1, 2, 3], 3)[0]
    began = mps.commands
    expected = whole_job(start, root, reply)
    assert expected[0] == reply
    assert mps.unguarded_copies == [] and len(expected[2]) == 4
    for count, after in enumerate([int(share * (mps.commands - began - 1)) for share in shares], 1):
        mps.abort(after)
        assert whole_job(start, root, reply) == expected, after
        assert mps.aborts == count and "macOS aborted" in capsys.readouterr().err


def test_aborts_that_never_end_fail_the_request_in_a_sentence_and_the_engine_lives_on(start, mps, monkeypatch):
    with start() as engine:
        backend = engine.model.backend
        with monkeypatch.context() as always, pytest.raises(DeltafinError, match="keeps aborting .* K3_DEV=cpu.$"):
            always.setattr(backend, "matmul", lambda *a, matmul=backend.matmul: mps.abort() or matmul(*a))
            generate(engine, [1, 2], 1)
        after = generate(engine, [1, 2], 2)[1]
    with start() as engine:
        engine.saves.states.matches = lambda prompt: {}  # so that it computes everything again
        assert generate(engine, [1, 2], 2)[1].tobytes() == after.tobytes()
