"""`config.json`, checked once: every size that the engine uses comes from here."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.files import read_json_object

# Where Moonshot's code could build another architecture: the value that K3 has, then the one an absent key means.
_ARCHITECTURE: dict[str, tuple[Any, Any]] = {
    "hidden_act": ("situ", "silu"),
    "mla_use_nope": (True, False),
    "mla_use_output_gate": (True, False),
    "latent_moe_use_norm": (True, False),
    "moe_router_activation_func": ("sigmoid", "sigmoid"),
    "moe_renormalize": (True, True),
    "moe_layer_freq": (1, 1),
    "num_expert_group": (1, 1),
    "tie_word_embeddings": (False, False),
    "linear_attn_config.use_full_rank_gate": (True, False),
    "quantization_config.format": ("mxfp4-pack-quantized", None),
}
MXFP4_GROUP = 32
MLA_NORM_EPS = 1e-6  # Moonshot's code builds the two MLA norms without the config's rms_norm_eps


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: int
    max_positions: int
    norm_eps: float
    res_block_size: int  # layers in one AttnRes block

    mla_layers: frozenset[int]  # counted from 0, unlike in config.json
    mla_heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int

    kda_heads: int
    kda_dim: int
    conv_width: int
    gate_lower_bound: float

    dense_layers: int  # the first layers, which have no experts
    dense_width: int
    experts: int
    experts_per_token: int
    expert_latent: int
    expert_width: int
    shared_width: int
    routed_scale: float
    situ_beta: float
    situ_linear_beta: float

    text_config: dict[str, Any] = field(compare=False, repr=False)  # as written, for Moonshot's config class

    @property
    def moe_layers(self) -> range:
        return range(self.dense_layers, self.layers)

    @classmethod
    def load(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        return cls.parse(read_json_object(path, "download that file again"), str(path))

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str = "config.json") -> "ModelConfig":
        text = document.get("text_config", document)
        keys = _Keys(text if isinstance(text, dict) else {}, origin)
        for key, (wanted, absent) in _ARCHITECTURE.items():
            keys.require(key, keys.get(key, absent) == wanted, repr(wanted))
        layers = keys.count("num_hidden_layers", most=1024)
        mla_heads = keys.count("num_attention_heads")
        keys.require("num_key_value_heads", keys.get("num_key_value_heads") in (None, mla_heads), str(mla_heads))
        experts = keys.count("num_experts", most=16384)
        for key in ("routed_expert_hidden_size", "moe_intermediate_size"):
            keys.require(key, keys.count(key) % MXFP4_GROUP == 0, f"a multiple of {MXFP4_GROUP}")
        return cls(
            vocab_size=keys.count("vocab_size", most=1 << 22),
            hidden_size=keys.count("hidden_size"),
            layers=layers,
            max_positions=keys.count("max_position_embeddings", most=1 << 30, absent=4096),
            norm_eps=keys.number("rms_norm_eps", absent=1e-6),
            res_block_size=keys.count("attn_res_block_size"),
            mla_layers=keys.mla_layers(layers),
            mla_heads=mla_heads,
            q_rank=keys.count("q_lora_rank"),
            kv_rank=keys.count("kv_lora_rank"),
            nope_dim=keys.count("qk_nope_head_dim"),
            rope_dim=keys.count("qk_rope_head_dim"),
            value_dim=keys.count("v_head_dim"),
            kda_heads=keys.count("linear_attn_config.num_heads"),
            kda_dim=keys.count("linear_attn_config.head_dim", most=1024),
            conv_width=keys.count("linear_attn_config.short_conv_kernel_size", least=2, most=64),
            gate_lower_bound=keys.number("linear_attn_config.gate_lower_bound", sign=-1),
            dense_layers=keys.count("first_k_dense_replace", least=0, most=layers, absent=0),
            dense_width=keys.count("intermediate_size"),
            experts=experts,
            experts_per_token=keys.count("num_experts_per_token", most=experts),
            expert_latent=keys.count("routed_expert_hidden_size"),
            expert_width=keys.count("moe_intermediate_size"),
            shared_width=keys.count("moe_intermediate_size") * keys.count("num_shared_experts"),
            routed_scale=keys.number("routed_scaling_factor", absent=1.0),
            situ_beta=keys.number("activation_situ_beta"),
            situ_linear_beta=keys.number("activation_situ_linear_beta"),
            text_config=keys.values,
        )


@dataclass
class _Keys:
    """Reads dotted keys, and refuses a wrong one by name."""

    values: dict[str, Any]
    origin: str

    def get(self, key: str, absent: Any = None) -> Any:
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part, absent) if isinstance(value, dict) else absent
        return value

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DeltafinError(
                f"{self.origin} has {key} = {self.get(key)!r:.60}, but Deltafin needs {wanted}; "
                "use an undamaged checkpoint in Kimi K3's format."
            )

    def count(self, key: str, least: int = 1, most: int = 1 << 20, absent: int | None = None) -> int:
        value = self.get(key, absent)
        self.require(key, type(value) is int and least <= value <= most, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, sign: int = 1, absent: float | None = None) -> float:
        value = self.get(key, absent)
        holds = type(value) in (int, float) and 0 < value * sign < 1e30 and math.isfinite(value)
        self.require(key, holds, f"a {'positive' if sign > 0 else 'negative'} number")
        return float(value)

    def mla_layers(self, layers: int) -> frozenset[int]:
        kda, mla = "linear_attn_config.kda_layers", "linear_attn_config.full_attn_layers"
        for key in (kda, mla):
            value = self.get(key)
            self.require(key, isinstance(value, list) and all(type(n) is int for n in value), "a list of layers")
        named = sorted(n for n in self.get(kda) + self.get(mla) if n <= layers)
        self.require(kda, named == list(range(1, layers + 1)), f"layers 1 to {layers} once, here or in {mla}")
        return frozenset(n - 1 for n in self.get(mla) if n <= layers)
