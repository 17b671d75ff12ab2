"""K3.1 and pruned checkpoints, from the download to the logits."""

import numpy as np
import pytest

from checkpoints import write_tiny
from deltafin.checkpoint.layout import Format
from deltafin.install.adopt import adopt
from deltafin.install.convert import convert
from deltafin.install.status import read_status
from deltafin.install.verify import verify
from installing import assert_holds_checkpoint, expert_files, install, settings, weights
from support import LAYER_CLASSES

INDEXER = {"index_topk": 4, "index_num_heads": 3, "index_head_dim": 16}


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_layers_with_their_own_numbers_of_experts_stream_and_give_the_plain_models_logits(hub, tmp_path, modeling):
    from deltafin.engine.engine import Engine
    from plain_model import PlainModel

    hub.serve(folder := write_tiny(tmp_path / "pruned", num_experts_per_layer=[0, 5, 12, 2]))
    install("stream")
    ids = np.random.default_rng(0).integers(0, 512, 23).tolist()
    with weights() as opened:
        assert "0 of 19 experts" in opened.notices()[0]
        with Engine(opened, settings(K3_MODELING=modeling, K3_THREADS=1)) as engine:
            logits = np.concatenate([rows.copy() for rows in engine.forced_logits(ids)])
            assert engine.runtime.model.experts.holds_all(3)
    assert np.abs(logits - PlainModel(folder).logits(ids)).max() < 1e-4


@pytest.mark.parametrize("adopted", [False, True])
def test_a_pruned_k31_installs_converts_and_verifies(hub, root, tmp_path, adopted):
    hub.serve(folder := write_tiny(tmp_path / "k31", dsa_config=INDEXER, num_experts_per_layer=[0, 5, 12, 2]))
    adopt(settings(), folder) if adopted else install()
    convert(settings())
    status = read_status(settings())
    assert (status.complete, status.experts.total, len(expert_files(root))) == (True, 19, 0 if adopted else 19)
    assert verify(settings()).problems == []
    assert_holds_checkpoint(folder)
    with weights(K3_SPINE="int8") as opened:
        attention = [(t.spec.key.removeprefix("self_attn."), t.format) for t in opened.tensors(3)][8:14]
    indexer = ["wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias"]
    assert attention == [*((f"indexer.{key}", Format.BF16) for key in indexer), ("kv_b_proj.weight", Format.INT8)]
