"""A long pass: reused memory changes no bit and keeps to the plan, and experts are read during attention."""

import numpy as np
import pytest

from deltafin.checkpoint.releases import k3_config
from deltafin.engine.request import Request
from deltafin.kernels import cpu
from deltafin.kernels.cpu import Arena
from deltafin.model import model
from deltafin.storage.drive import Drive, Priority
from deltafin_bench.generation import Tokens
from deltafin_bench.synthetic import write_checkpoint
from engines import all_logits, assert_equals_cold_run, generate, open_engine, prompt
from support import LAYER_CLASSES

# K3's widths, each a twenty-eighth or the nearest that a format allows, and a new AttnRes block in every other layer.
SCALED_K3 = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 6,
    "attn_res_block_size": 2,
    "intermediate_size": 1207,
    "num_attention_heads": 11,
    "q_lora_rank": 55,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 40,
    "qk_rope_head_dim": 20,
    "v_head_dim": 40,
    "linear_attn_config": {"num_heads": 11, "head_dim": 40},
    "num_experts": 32,
    "routed_expert_hidden_size": 128,
    "moe_intermediate_size": 96,
}


@pytest.fixture(scope="module")
def scaled_k3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaled") / "model"
    write_checkpoint(folder, k3_config(**SCALED_K3))
    return folder


@pytest.fixture
def small_thresholds(monkeypatch):
    """A few dozen tokens of a small model then take the way of thousands of K3's."""
    monkeypatch.setattr(cpu, "SHARED_FLOATS", 1000)
    monkeypatch.setattr(cpu, "LEAST_ARENA_BYTES", 1)


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_reused_memory_changes_no_bit_of_prompts_that_share_a_pass_or_continue_a_snapshot(modeling, request):
    ids, other = prompt("len70"), prompt("len17")
    with open_engine(modeling=modeling, state_gb=0) as engine:
        expected = [all_logits(engine, text)[-1].tobytes() for text in (ids, other, ids[:33] + other)]
    request.getfixturevalue("small_thresholds")
    with open_engine(modeling=modeling, state_gb=0) as engine:
        replies = [Tokens(engine, Request(text, 1, keep_logits=True, branch_points=[33])) for text in (ids, other)]
        found = [next(reply).logits.tobytes() for reply in replies]
        _, logits, branch = generate(engine, ids[:33] + other, 1)
        assert (engine.passes, branch.stats.reused_tokens) == (2, 33)
    assert [*found, logits.tobytes()] == expected


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("lengths", [[520], pytest.param([400, 120], marks=pytest.mark.slow)])
def test_at_k3s_proportions_every_large_result_fits_the_planned_arena(modeling, lengths, scaled_k3, monkeypatch):
    fitted, take = [], Arena.take

    def record(self, shape):
        tensor = take(self, shape)
        fitted.append(tensor is not None and self.touched_bytes <= self.nbytes)
        return tensor

    monkeypatch.setattr(Arena, "take", record)
    monkeypatch.setattr(cpu, "SHARED_FLOATS", 1 << 14)
    monkeypatch.setattr(cpu, "LEAST_ARENA_BYTES", 1)
    texts = [np.random.default_rng(n).integers(256, size=n).tolist() for n in lengths]
    with open_engine(scaled_k3, modeling=modeling, state_gb=0) as engine:
        for reply in [Tokens(engine, Request(text, 1, branch_points=[100])) for text in texts]:
            next(reply)
        assert engine.passes == 1
    assert len(fitted) > 100 and all(fitted)


def test_a_long_pass_asks_for_experts_before_the_router_has_chosen_and_reads_none_twice(monkeypatch):
    reads, submit = [], Drive.read

    def record(drive, span, slots, priority):
        reads.append((span, priority))
        return submit(drive, span, slots, priority)

    monkeypatch.setattr(Drive, "read", record)
    monkeypatch.setattr(model, "LONG_PASS", 70)
    with open_engine(cache_experts=False, state_gb=0) as engine:
        result = generate(engine, prompt("len70"), 1)
        layers, slots = len(engine.config.moe_layers), engine.plan.loading_slots
    experts = [(span, priority) for span, priority in reads if priority is not Priority.SPINE]
    assert sum(priority is Priority.PREFETCH for _, priority in experts) >= layers * slots // 2
    assert len({span for span, _ in experts}) == len(experts)
    assert_equals_cold_run(result, prompt("len70"))
