import functools
import json
import os
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from checkpoints import tiny_config
from deltafin.checkpoint.config import Indexer, ModelConfig
from deltafin.errors import DeltafinError


def config_with(key, value):
    document = tiny_config(dsa_config={})
    *parents, last = key.split(".")
    functools.reduce(lambda part, name: part.setdefault(name, {}), parents, document["text_config"])[last] = value
    return document


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "silu"),
        ("mla_use_nope", False),
        ("mla_use_output_gate", False),
        ("latent_moe_use_norm", False),
        ("moe_router_activation_func", "softmax"),
        ("moe_renormalize", False),
        ("moe_layer_freq", 2),
        ("num_expert_group", 4),
        ("tie_word_embeddings", True),
        ("num_key_value_heads", 1),
        ("q_lora_rank", None),
        ("attn_res_block_size", None),
        ("routed_expert_hidden_size", None),
        ("num_shared_experts", 0),
        ("moe_intermediate_size", 48),
        ("num_experts_per_token", 13),
        ("num_hidden_layers", 10**9),
        ("hidden_size", "64"),
        ("hidden_size", True),
        ("rms_norm_eps", float("nan")),
        ("quantization_config.format", "pack-quantized"),
        ("linear_attn_config.use_full_rank_gate", False),
        ("linear_attn_config.gate_lower_bound", None),
        ("linear_attn_config.gate_lower_bound", 5.0),
        ("linear_attn_config.kda_layers", [0, 1, 2]),
        ("linear_attn_config.kda_layers", [1, 2, 3, 4]),
        ("topk_method", "greedy"),
        ("attention_bias", True),
        ("pruned_heads", {"3": [0]}),
        ("rope_scaling.rope_type", "yarn"),
        ("quantization_config.kv_cache_scheme", {"num_bits": 8}),
        ("quantization_config.transform_config", {"config_groups": {}}),
        ("quantization_config.config_groups.group_0.input_activations", {"num_bits": 8}),
        ("quantization_config.config_groups.group_0.weights.symmetric", False),
        ("dsa_config", None),
        ("dsa_config", [4]),
        ("dsa_config.index_rope_dim", 64),
        ("dsa_config.index_k_norm_type", "rmsnorm"),
        ("dsa_config.index_topk_freq", 4),
        ("dsa_config.index_topk", 0),
        ("dsa_config.dsa_layers", [3]),
        ("dsa_config.dsa_layers", [0]),
        ("num_experts_per_layer", [12, 12, 12]),
        ("num_experts_per_layer", [0, 12, 1, 12]),
        ("num_experts_per_layer", 12),
    ],
)
def test_an_unsupported_config_is_refused_by_name(key, value):
    with pytest.raises(DeltafinError) as refusal:
        ModelConfig.parse(config_with(key, value))
    assert f"{key} = {value!r}" in str(refusal.value)


def test_an_absent_key_means_what_it_does_to_moonshots_code():
    document = tiny_config()
    del document["text_config"]["rms_norm_eps"]
    assert ModelConfig.parse(document).norm_eps == 1e-6
    del document["text_config"]["mla_use_nope"]
    with pytest.raises(DeltafinError, match="mla_use_nope"):
        ModelConfig.parse(document)


def test_a_model_cut_to_its_first_layers_may_keep_the_whole_layer_lists():
    config = ModelConfig.parse(config_with("num_hidden_layers", 2))
    assert (config.layers, config.mla_layers, config.indexer.layers) == (2, set(), set())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=1), encoding, newline="\r\n")
    assert ModelConfig.load(tmp_path) == ModelConfig.parse(tiny_config())


def test_k31_has_an_indexer_whose_layers_count_from_zero():
    k3, k31 = ModelConfig.parse(tiny_config()), ModelConfig.parse(tiny_config(dsa_config={"index_topk": 5}))
    assert (k3.release, k3.indexer) == ("k3", None)
    assert (k31.release, k31.indexer) == ("k3.1", Indexer(layers=frozenset({3}), topk=5, heads=32, dim=128))


def test_each_layer_may_have_its_own_number_of_experts():
    config = ModelConfig.parse(tiny_config(num_experts_per_layer=[0, 3, 11, 2]))
    assert ([config.experts_in(n) for n in range(4)], config.total_experts, config.experts) == ([0, 3, 11, 2], 16, 11)
    assert ModelConfig.parse(tiny_config()).expert_counts == (0, 12, 12, 12)


@given(
    path=st.sampled_from(
        [
            "",
            "text_config",
            "text_config.linear_attn_config",
            "text_config.dsa_config",
            "text_config.quantization_config",
            "text_config.quantization_config.config_groups.group_0.weights",
            "text_config.rope_parameters",
        ]
    ),
    key=st.sampled_from(["sliding_window", "use_qk_l2norm", "logit_softcapping", "index_topk_pattern", "factor"]),
    value=st.sampled_from([0, 4096, True, False, "FSFS", [], {"on": 1}]),
)
def test_an_unknown_key_is_refused_at_any_depth_unless_it_is_null(path, key, value):
    document = tiny_config(dsa_config={})
    known = ModelConfig.parse(document)
    part = functools.reduce(lambda part, name: part.setdefault(name, {}), filter(None, path.split(".")), document)
    part[key] = None
    assert ModelConfig.parse(document) == known
    part[key] = value
    with pytest.raises(DeltafinError, match=f"{key}' = .*, which Deltafin does not know"):
        ModelConfig.parse(document)


def test_the_keys_that_newer_tools_add_on_saving_change_nothing():
    document = json.loads((support.MINI / "config.json").read_text())
    text = document["text_config"]
    text |= {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}, "torch_dtype": "bfloat16"}
    text["quantization_config"] |= {"sparsity_config": {}, "transform_config": {}, "version": "0.21.0"}
    document |= {"quantization_config": text["quantization_config"], "unsloth_fixed": True, "_commit_hash": "c5d1"}
    assert ModelConfig.parse(document) == ModelConfig.load(support.MINI)


@pytest.mark.slow
@support.needs_moonshot
@pytest.mark.parametrize("use_diff", [True, False])
def test_a_config_that_transformers_saved_again_reads_the_same(use_diff):
    module = runpy.run_path(os.path.join(os.environ["K3_CODE_DIR"], "configuration_kimi_k3.py"))
    saved = module["KimiK3Config"].from_pretrained(support.MINI).to_json_string(use_diff)
    assert ModelConfig.parse(json.loads(saved)) == ModelConfig.load(support.MINI)
