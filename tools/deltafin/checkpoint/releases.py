"""The models that Moonshot has released in this format: where each is published, and its sizes.

The sizes let the doctor and the reports speak of K3 and its drafter on a machine that holds neither.
"""

import copy
from dataclasses import dataclass
from typing import Any

from deltafin.checkpoint.config import MXFP4_FORMAT, STATED, ModelConfig
from deltafin.errors import DeltafinError


@dataclass(frozen=True)
class Release:
    title: str
    repository: str
    revision: str  # what a new install takes; an existing one keeps its own

    @property
    def path(self) -> str:
        return f"/{self.repository}/resolve/{self.revision}/"


RELEASES = {  # by the names that `--release` and `ModelConfig` use
    "k3": Release("Kimi K3", "moonshotai/Kimi-K3", "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"),
    "k3.1": Release("Kimi K3.1 Pro", "moonshotai/Kimi-K3.1-Pro", "80aff651e9b2d2f5b9f70f92a0a7a77054418e16"),
}
DEFAULT_RELEASE = "k3"
SPECIAL_TOKENS = 256  # the last ids of the vocabulary
_K3_SIZES: dict[str, Any] = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 93,
    "max_position_embeddings": 1 << 20,
    "attn_res_block_size": 12,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "intermediate_size": 33792,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 3584,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 1.0,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
}
_K3_KDA = {"num_heads": 96, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_K31_INDEXER = {
    "index_topk": 2048,
    "index_num_heads": 32,
    "index_head_dim": 128,
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_topk_freq": 1,
    "index_skip_topk_offset": 1,
}
DSPARK_ARCHITECTURE = {
    "model_type": "k3_dspark",
    "architectures": ["K3DSparkModel"],
    "mla_use_nope": False,
    "mla_use_output_gate": False,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_DSPARK_SIZES: dict[str, Any] = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "target_num_hidden_layers": 93,
    "target_layer_ids": [2, 23, 47, 71, 89],
    "num_hidden_layers": 5,
    "intermediate_size": 14336,
    "rms_norm_eps": 1e-5,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "markov_rank": 256,
}
_DSPARK_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 50000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 32768,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def require_release(wanted: str | None, found: str, place: object, fix: str) -> None:
    """Refuse to go on if the user has named one release and `place` holds the other."""
    if wanted not in (None, found):
        raise DeltafinError(f"{place} holds {RELEASES[found].title}, but --release asks for {wanted}; {fix}.")


def k3_config(**overrides: Any) -> dict[str, Any]:
    """A config.json with K3's sizes, except for the given keys of `text_config`.

    `linear_attn_config` is merged key by key. Unless they are given too, the layer lists follow
    `num_hidden_layers` (MLA in every fourth layer and the last), and the special ids follow `vocab_size`.
    A `dsa_config`, even an empty one, makes it K3.1's config, and is merged into that one's in the same way.
    """
    text = _K3_SIZES | overrides
    layers = range(1, text["num_hidden_layers"] + 1)
    given_kda = overrides.get("linear_attn_config", {})
    mla = given_kda.get("full_attn_layers", [n for n in layers if n % 4 == 0 or n == layers[-1]])
    kda = {"use_full_rank_gate": True, "full_attn_layers": mla, "kda_layers": [n for n in layers if n not in mla]}
    first_special = text["vocab_size"] - SPECIAL_TOKENS
    ids = {"bos_token_id": first_special, "eos_token_id": first_special + 2, "pad_token_id": text["vocab_size"] - 1}
    implied = {
        "model_type": "kimi_linear",
        "dtype": "bfloat16",
        **STATED,
        "num_key_value_heads": text["num_attention_heads"],
        "quantization_config": {"format": MXFP4_FORMAT, "quant_method": "compressed-tensors"},
    }
    text = implied | ids | text | {"linear_attn_config": _K3_KDA | kda | given_kda}
    if "dsa_config" in overrides:
        text["dsa_config"] = {"dsa_layers": mla} | _K31_INDEXER | overrides["dsa_config"]
    model_type = "kimi_k31" if "dsa_config" in overrides else "kimi_k3"
    return {"model_type": model_type, **{key: text[key] for key in ids}, "text_config": text}


def dspark_config(model: ModelConfig | None = None, **overrides: Any) -> dict[str, Any]:
    """A config.json with the published drafter's sizes, except for those that must fit `model` and the given keys."""
    sizes = dict(_DSPARK_SIZES)
    if model is not None:
        taps = {tap * model.layers // sizes["target_num_hidden_layers"] for tap in sizes["target_layer_ids"]}
        sizes |= {"vocab_size": model.vocab_size, "hidden_size": model.hidden_size}
        sizes |= {"target_num_hidden_layers": model.layers, "target_layer_ids": sorted(taps)}
    sizes |= overrides
    implied = {"mask_token_id": sizes["vocab_size"] - 3, "rope_parameters": _DSPARK_ROPE}
    return copy.deepcopy(DSPARK_ARCHITECTURE | implied | sizes)
