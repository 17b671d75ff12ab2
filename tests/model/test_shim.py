"""The fla shim on plain tensors, against fla's own kernels."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from deltafin.checkpoint.config import ModelConfig
from deltafin.model import fla_shim
from deltafin.model.moonshot import MoonshotLayers
from engines import prompt
from plain_model import load_tensors
from support import LOGIT_TOLERANCE, MINI, OP_TOLERANCE, golden_prompts, golden_tensors, needs_moonshot

AS_MOONSHOT_CALLS_IT = {
    "output_final_state": True,
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "lower_bound": -5.0,
    "transpose_state_layout": True,
}


def golden(name):
    return torch.from_numpy(golden_tensors()[f"op.{name}"].copy())


def assert_close(found, name):
    assert (found - golden(name)).abs().max() < OP_TOLERANCE


@pytest.mark.parametrize(
    "case, tokens", [("chunk", 70), ("chunk_resumed", 70), ("recurrent", 70), ("recurrent_step", 1)]
)
def test_kda_matches_fla(case, tokens):
    inputs = {name: golden(f"kda.{name}")[:, :tokens] for name in ("q", "k", "v", "g", "beta")}
    initial = None if case == "chunk" else golden("kda.initial_state")
    gate = {"A_log": golden("kda.A_log"), "dt_bias": golden("kda.dt_bias")}
    out, state = fla_shim.kda(**inputs, **gate, initial_state=initial, **AS_MOONSHOT_CALLS_IT)
    assert_close(out, f"kda.{case}.out")
    assert_close(state, f"kda.{case}.state")
    assert initial is None or torch.equal(initial, golden("kda.initial_state"))


def test_convolution_matches_fla():
    convolution, cache = fla_shim.ShortConvolution(len(golden("conv.weight")), 4), None
    convolution.weight.data = golden("conv.weight")
    for case in ("prefill", "step", "many", "few"):
        out, cache = convolution(x=golden(f"conv.{case}.x"), cache=cache, output_final_state=True)
        assert_close(out, f"conv.{case}.out")
        assert torch.equal(cache, golden(f"conv.{case}.cache"))


def test_gated_norm_matches_fla():
    norm = fla_shim.FusedRMSNormGated(len(golden("norm.weight")), eps=1e-5)
    norm.weight.data = golden("norm.weight")
    assert_close(norm(golden("norm.x"), golden("norm.g")), "norm.out")


def test_the_shim_is_importable_as_fla_only_within_the_block():
    with fla_shim.importable_as_fla():
        from fla.ops.utils.index import prepare_cu_seqlens_from_mask
    assert prepare_cu_seqlens_from_mask(torch.tensor([[0, 1, 1], [1, 1, 1]])).tolist() == [0, 2, 5]
    assert "fla" not in sys.modules


@needs_moonshot
def test_the_stock_model_meets_the_goldens_on_the_shim_alone():
    module, config = MoonshotLayers(Path(os.environ["K3_CODE_DIR"])).execute(), ModelConfig.load(MINI)
    model = module.KimiLinearForCausalLM(module.KimiLinearConfig(**config.text_config)).eval()
    model.config._attn_implementation = "eager"
    tensors = load_tensors(MINI)
    model.load_state_dict({k: v[: config.kda_heads] if k.endswith("A_log") else v for k, v in tensors.items()})
    with torch.no_grad():
        first = model(torch.tensor([prompt("len17")]), use_cache=True)
        second = model(torch.tensor([golden_prompts()["len17"]["greedy"][:1]]), past_key_values=first.past_key_values)
    logits = torch.cat([first.logits[0], second.logits[0]]).numpy()
    assert np.abs(logits - golden_tensors()["len17.logits"][:18]).max() < LOGIT_TOLERANCE
