import json

import pytest

from checkpoints import tiny_config
from deltafin.checkpoint.config import ModelConfig
from deltafin.errors import DeltafinError


def config_with(key, value):
    document = tiny_config()
    *parents, last = key.split(".")
    (document["text_config"][parents[0]] if parents else document["text_config"])[last] = value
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
    assert (config.layers, config.mla_layers) == (2, set())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=1), encoding, newline="\r\n")
    assert ModelConfig.load(tmp_path) == ModelConfig.parse(tiny_config())
