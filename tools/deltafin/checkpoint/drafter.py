"""The DSpark drafter's checkpoint: the pinned release, its config and its tensors.

Other drafters share this one's names and not its arithmetic, and a wrong drafter raises no error: it only guesses
badly. So whatever is not known here is refused.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin.checkpoint.config import Keys, ModelConfig
from deltafin.checkpoint.layout import Role, TensorSpec
from deltafin.checkpoint.releases import DSPARK_ARCHITECTURE, RELEASES, Release
from deltafin.errors import DeltafinError
from deltafin.files import read_json_object

DRAFTER_RELEASE = Release("DSpark", "Inferact/Kimi-K3-DSpark", "cf6b8244620e7ea4b0651d214f28e89eac75bed6")
CONFIG_NAME, WEIGHTS_NAME = "config.json", "model.safetensors"
SHA256 = {
    CONFIG_NAME: "5a3c2f4f91c965ed93b14de5f12a4e9c17fd98d8c99916ed2deb26ce8702f970",
    WEIGHTS_NAME: "f9972a636d92a11994cdcfc88fd4c5b5d50d6eb2a89af016031593b8c65c2053",
}
EMBEDDING_NAME = "embed_tokens.weight"  # a copy of K3's, which is never read
BLOCK = 7  # guesses in a draft; it was trained so, and the config does not say it
# Tokens from a pass with 1 to 7 guesses, K3's own included, as SemiAnalysis's InferenceX measured them on code.
PUBLISHED_TOKENS = (1.84, 2.45, 2.87, 3.22, 3.44, 3.54, 3.78)
_FIX = f"use {DRAFTER_RELEASE.repository}, or set K3_DRAFTER=off"


@dataclass(frozen=True)
class Yarn:
    """Rotary positions, with the slow frequencies slowed further by `factor`. It applies at every length."""

    theta: float
    factor: float
    original_positions: int
    beta_fast: float
    beta_slow: float

    def frequencies(self, dim: int) -> list[float]:
        """The radians by which each pair of `dim` channels turns for each position."""

        def pair_that_turns(times: float) -> float:
            return dim * math.log(self.original_positions / (2 * math.pi * times)) / (2 * math.log(self.theta))

        low = max(0, math.floor(pair_that_turns(self.beta_fast)))
        high = min(dim - 1, math.ceil(pair_that_turns(self.beta_slow)))
        slowed = (min(1, max(0, (pair - low) / max(high - low, 1e-3))) for pair in range(dim // 2))
        return [
            self.theta ** (-2 * pair / dim) * (1 - share + share / self.factor) for pair, share in enumerate(slowed)
        ]


@dataclass(frozen=True)
class DrafterConfig:
    vocab_size: int
    hidden_size: int
    layers: int
    mlp_width: int
    norm_eps: float  # of every norm, unlike in K3
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    rope: Yarn
    markov_rank: int
    mask_id: int
    taps: tuple[int, ...]  # K3's layers, counted from 0, whose outputs it reads
    target_layers: int

    @property
    def latent_width(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def tap_width(self) -> int:
        """One position's taps, side by side."""
        return len(self.taps) * self.hidden_size

    @property
    def softmax_scale(self) -> float:
        return (1 + 0.1 * math.log(self.rope.factor)) ** 2 / math.sqrt(self.nope_dim + self.rope_dim)

    @classmethod
    def load(cls, folder: Path) -> "DrafterConfig":
        return cls.parse(read_json_object(folder / CONFIG_NAME, _FIX), str(folder / CONFIG_NAME))

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str = "The drafter's config.json") -> "DrafterConfig":
        keys = Keys(document, origin, "Deltafin's drafter", _FIX)
        keys.require_values(DSPARK_ARCHITECTURE)
        vocab_size, target_layers = keys.count("vocab_size", most=1 << 24), keys.count("target_num_hidden_layers")
        taps = keys.counts("target_layer_ids")
        in_order = bool(taps) and taps == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < target_layers
        keys.require("target_layer_ids", in_order, f"ascending layers from 0 to {target_layers - 1}")
        config = cls(
            vocab_size=vocab_size,
            hidden_size=keys.count("hidden_size"),
            layers=keys.count("num_hidden_layers", most=64),
            mlp_width=keys.count("intermediate_size"),
            norm_eps=keys.number("rms_norm_eps"),
            heads=keys.count("num_attention_heads", most=1024),
            q_rank=keys.count("q_lora_rank"),
            kv_rank=keys.count("kv_lora_rank"),
            nope_dim=keys.count("qk_nope_head_dim"),
            rope_dim=keys.count("qk_rope_head_dim", most=1024),
            value_dim=keys.count("v_head_dim"),
            rope=_yarn(keys.section("rope_parameters")),
            markov_rank=keys.count("markov_rank"),
            mask_id=keys.count("mask_token_id", least=0, most=vocab_size - 1),
            taps=tuple(taps),
            target_layers=target_layers,
        )
        keys.require("qk_rope_head_dim", config.rope_dim % 2 == 0, "an even number")
        implied = {
            "num_key_value_heads": config.heads,
            "num_target_layers": len(taps),
            "target_hidden_size": config.hidden_size,
            "draft_vocab_size": vocab_size,
            "rope_theta": config.rope.theta,
            "tie_word_embeddings": False,
            "hidden_act": "silu",
        }
        keys.require_values(implied, may_be_absent=True)
        keys.ignore("max_position_embeddings")  # past it the guesses only get worse, so the engine drafts less
        keys.refuse_unknown()
        return config

    def check_fits(self, model: ModelConfig, origin: object) -> None:
        if model.release != "k3":
            raise DeltafinError(f"There is no drafter for {RELEASES[model.release].title} yet; set K3_DRAFTER=off.")
        for what, own, needed in (
            ("width", self.hidden_size, model.hidden_size),
            ("vocabulary", self.vocab_size, model.vocab_size),
            ("number of layers to tap", self.target_layers, model.layers),
        ):
            if own != needed:
                raise DeltafinError(
                    f"The drafter in {origin} was made for a model whose {what} is {own:,}, but this model's is "
                    f"{needed:,}; use the drafter that belongs to it, or set K3_DRAFTER=off."
                )


def _yarn(keys: Keys) -> Yarn:
    keys.require_values({"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0})
    theta, factor, fast, slow = map(keys.number, ("rope_theta", "factor", "beta_fast", "beta_slow"))
    for key, value in (("rope_theta", theta), ("factor", factor)):
        keys.require(key, value > 1, "a number above 1")
    for key, value in (("beta_fast", fast), ("beta_slow", slow)):
        keys.require(key, value >= 1e-3, "a number of turns")
    return Yarn(theta, factor, keys.count("original_max_position_embeddings", most=1 << 30), fast, slow)


def drafter_specs(c: DrafterConfig) -> list[TensorSpec]:
    """In the order in which a draft uses them. It has no embedding and no head: it uses K3's."""
    hidden = c.hidden_size
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.kv_a_proj_with_mqa": (c.latent_width, hidden),
        "self_attn.kv_a_layernorm": (c.kv_rank,),
        "self_attn.q_a_proj": (c.q_rank, hidden),
        "self_attn.q_a_layernorm": (c.q_rank,),
        "self_attn.q_b_proj": (c.heads * (c.nope_dim + c.rope_dim), c.q_rank),
        "self_attn.kv_b_proj": (c.heads * (c.nope_dim + c.value_dim), c.kv_rank),
        "self_attn.o_proj": (hidden, c.heads * c.value_dim),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (c.mlp_width, hidden),
        "mlp.up_proj": (c.mlp_width, hidden),
        "mlp.down_proj": (hidden, c.mlp_width),
    }
    return [
        _spec("", "context_proj", (hidden, c.tap_width)),
        _spec("", "context_norm", (hidden,)),
        *(_spec(f"layers.{n}.", module, shape) for n in range(c.layers) for module, shape in layer.items()),
        _spec("", "final_norm", (hidden,)),
        TensorSpec("", "markov_head.markov_w1.weight", (c.vocab_size, c.markov_rank), Role.EMBEDDING),
        _spec("", "markov_head.markov_w2", (c.vocab_size, c.markov_rank)),
        TensorSpec("", "confidence_head.proj.weight", (1, hidden + c.markov_rank)),
        TensorSpec("", "confidence_head.proj.bias", (1,)),
    ]


def _spec(prefix: str, module: str, shape: tuple[int, ...]) -> TensorSpec:
    return TensorSpec(prefix, f"{module}.weight", shape, Role.MATRIX if len(shape) == 2 else Role.VECTOR)


def check_names(config: DrafterConfig, names: Collection[str], origin: object) -> None:
    """Refuse a file whose tensors are not those that the config implies."""
    wanted = {spec.name for spec in drafter_specs(config)}
    for name in sorted(wanted.symmetric_difference(names) - {EMBEDDING_NAME, "__metadata__"}):
        finding = f"lacks the tensor {name}" if name in wanted else f"has a tensor {name!a:.100} that DSpark has not"
        raise DeltafinError(f"{origin} {finding}, so it is another kind of drafter; {_FIX}.")
