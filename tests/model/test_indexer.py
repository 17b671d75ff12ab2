"""K3.1's sparse attention. Moonshot published no reference for it, so the oracles are K3's goldens and a plain loop."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpus
from checkpoints import write_tiny
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.releases import k3_config
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.model import sparse
from deltafin.settings import Settings
from deltafin.storage.sizes import Sizes
from engines import (
    SMALL_INDEXER,
    ScriptedDrafter,
    add_indexer,
    all_logits,
    generate,
    interrupt,
    open_engine,
    prompt,
    run_together,
)
from plain_model import PlainModel
from serving import CHAT, MODEL, Server, user
from support import LOGIT_TOLERANCE, MINI, golden_tensors, slow

IDS = np.random.default_rng(0).integers(0, 512, 30).tolist()


@pytest.fixture(scope="module")
def k31(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("k31") / "model", num_hidden_layers=5, dsa_config=SMALL_INDEXER)


def test_k3s_goldens_hold_as_long_as_every_position_is_kept(tmp_path):
    with open_engine(add_indexer(shutil.copytree(MINI, tmp_path / "model"), topk=60)) as engine:
        errors = np.abs(all_logits(engine, prompt("len70")) - golden_tensors()["len70.logits"][:70]).max(1)
    assert errors[:60].max() < LOGIT_TOLERANCE < errors[60:].min()


@pytest.mark.parametrize("changes", [{}, slow({"index_topk": 1}), {"dsa_layers": [5]}], ids=str)
def test_a_small_selection_matches_a_plain_loop(tmp_path, changes):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=5, dsa_config=SMALL_INDEXER | changes)
    with open_engine(folder) as engine:
        assert np.abs(all_logits(engine, IDS) - PlainModel(folder).logits(IDS)).max() < 1e-4


def test_no_schedule_changes_a_bit(k31, monkeypatch):
    with open_engine(k31, spec=False, state_gb=0) as engine:
        reply, logits, _ = generate(engine, IDS, 6)
        whole = all_logits(engine, IDS)
    for settings in ({"pass_tokens": 1, "kernel": "scalar"}, {"pass_tokens": 4, "pin_layers": 0}):
        with open_engine(k31, **settings) as engine:
            assert all_logits(engine, IDS).tobytes() == whole.tobytes()
    monkeypatch.setattr(sparse, "SCORES_AT_ONCE", 100)
    with open_engine(k31) as engine:
        interrupt(engine, Request(IDS, 6, branch_points=(9,)), lambda progress: progress.layer == 4)
    with open_engine(k31) as engine:
        engine.drafters.text = ScriptedDrafter(IDS + reply, wrong={34})
        resumed, _ = run_together(engine, Request(IDS, 6, keep_logits=True), Request(IDS[::-1], 3))
        assert resumed.progress[0].layer == 4 and resumed.sequence.stats.accepted
        assert resumed.result[1].tobytes() == logits.tobytes()
    with open_engine(k31) as engine:
        _, branched, generation = generate(engine, IDS[:20], 1)
    assert generation.stats.reused_tokens == 9 and branched.tobytes() == whole[19].tobytes()


def test_a_gpu_attends_to_what_the_cpu_selects(k31):
    with (
        gpus.opened("foreign-metal") as metal,
        Engine(FolderWeights(k31), Settings.from_env(), backend=metal) as engine,
    ):
        assert np.abs(all_logits(engine, IDS[:10]) - PlainModel(k31).logits(IDS[:10])).max() < 1e-4


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=20), st.data())
def test_the_best_positions_are_selected_and_a_tie_goes_to_the_earlier(scores, data):
    count = data.draw(st.integers(1, len(scores)))
    expected = sorted(sorted(range(len(scores)), key=lambda position: -scores[position])[:count])
    assert sparse.select(np.array(scores, np.float32), count).tolist() == expected


def test_the_plan_counts_the_keys():
    assert Sizes(ModelConfig.parse(k3_config(dsa_config={})), "int8").latent_token == 55_296 + 12_288


def test_it_runs_on_the_built_in_layer_and_says_why(k31, capsys):
    with open_engine(k31, modeling="auto") as engine:
        assert engine.setup.modeling == "builtin" and "no layer code for Kimi K3.1" in capsys.readouterr().err
    with pytest.raises(DeltafinError, match="K3_MODELING=moonshot"):
        open_engine(k31, modeling="moonshot")


def test_the_server_names_it_and_still_takes_the_old_name(tmp_path):
    with Server(tmp_path, "--model", add_indexer(shutil.copytree(MINI, tmp_path / "model"), topk=60)) as server:
        reply = server.ready().ask(CHAT, model=MODEL, messages=user("Hi"), max_tokens=1)
        assert reply["model"] == server.client.models.list().data[0].id == server.health()["model"] == f"{MODEL}.1"
