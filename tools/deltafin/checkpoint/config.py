"""`config.json`, checked once: every size that the engine uses comes from here.

A key that Deltafin does not know may change the arithmetic, and a run that ignored it would silently be another
model. So every key must be read, or be listed here as harmless, or be null.
"""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.files import read_json_object

MXFP4_GROUP = 32
MLA_NORM_EPS = 1e-6  # Moonshot's code builds the two MLA norms without the config's rms_norm_eps
MOST_EXPERTS = 16384
REFETCH = "download that file again"
NVFP4_BUILD = "an NVFP4 build, which is for NVIDIA's engines"
_MODEL_TYPES = ("kimi_k3", "kimi_k31", "kimi_linear", None)  # the third is K3's text model, saved by itself

# Where a config could describe another architecture, the values that K3 has. The first must be present, since
# Moonshot's code has other defaults for them.
STATED = {"hidden_act": "situ", "mla_use_nope": True, "mla_use_output_gate": True, "latent_moe_use_norm": True}
_DEFAULTS = {
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "moe_layer_freq": 1,
    "num_expert_group": 1,
    "topk_method": "noaux_tc",
    "attention_bias": False,
    "is_causal": True,
}
_DEFAULTS_AT_BOTH_LEVELS = {
    "tie_word_embeddings": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
}
_INDEXER_DEFAULTS = {
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_topk_freq": 1,
    "indexer_use_fp8": False,
}
MXFP4_FORMAT = "mxfp4-pack-quantized"
_MXFP4_WEIGHTS = {
    "type": "float",
    "num_bits": 4,
    "strategy": "group",
    "group_size": MXFP4_GROUP,
    "symmetric": True,
    "dynamic": False,
}
# What transformers writes into every config: the defaults of its own generate(), labels and bookkeeping.
_TRANSFORMERS = """
    architectures auto_map bad_words_ids begin_suppress_tokens chunk_size_feed_forward custom_pipelines
    diversity_penalty do_sample dtype early_stopping encoder_no_repeat_ngram_size exponential_decay_length_penalty
    finetuning_task gradient_checkpointing id2label initializer_range is_decoder keys_to_ignore_at_inference label2id
    length_penalty max_length min_length model_type name_or_path no_repeat_ngram_size num_beam_groups num_beams
    num_labels num_return_sequences output_attentions output_hidden_states output_router_logits output_scores prefix
    problem_type remove_invalid_values repetition_penalty return_dict return_dict_in_generate suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p torch_dtype
    torchscript typical_p use_bfloat16 use_cache
"""
_HARMLESS = frozenset(
    [
        *_TRANSFORMERS.split(),
        "vision_config",  # checkpoint/vision.py reads it when there is a picture
        "image_placeholder",  # in a message it is plain text
        *("ignore_index", "attention_dropout", "router_aux_loss_coef"),  # only training uses these
        *("head_dim", "rope_theta"),  # Moonshot's config class adds these, and its layer reads neither
        *("topk_group", "use_grouped_topk"),  # there is one group of experts
        "num_nextn_predict_layers",  # such layers come after the last one, and only draft
        "index_skip_topk_offset",  # every layer selects for itself
        # How the weights were quantized. The headers show which tensors were, and each of them is checked.
        *("ignore", "targets", "observer", "observer_kwargs", "quantization_status", "global_compression_ratio"),
        *("scale_dtype", "zp_dtype", "version"),
    ]
)
_NOTE = re.compile(r"_.*|unsloth_.*|.*_version|.*_token_id")


@dataclass(eq=False)
class Keys:
    """One JSON object of the config. A wrong value is refused by its dotted name, and the message ends with `fix`."""

    values: dict[str, Any]
    origin: str
    reader: str = "Deltafin"
    fix: str = "use an undamaged checkpoint in Kimi K3's format"
    prefix: str = ""

    def __post_init__(self) -> None:
        self._read: set[str] = set()
        self._sections: list[Keys] = []

    def get(self, key: str, absent: Any = None) -> Any:
        self._read.add(key)
        return self.values.get(key, absent)

    def ignore(self, *keys: str) -> None:
        """These are known, and change nothing."""
        self._read.update(keys)

    def section(self, key: str) -> "Keys":
        """The object under `key`, which is empty if the key is absent or null."""
        values = self.get(key)
        self.require(key, values is None or isinstance(values, dict), "a JSON object")
        self._sections.append(replace(self, values=values or {}, prefix=f"{self.prefix}{key}."))
        return self._sections[-1]

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DeltafinError(
                f"{self.origin} has {self.prefix}{key} = {self.get(key)!r:.60}, but {self.reader} needs {wanted}; "
                f"{self.fix}."
            )

    def require_values(self, wanted: dict[str, Any], may_be_absent: bool = False) -> None:
        for key, value in wanted.items():
            self.require(key, self.get(key, value if may_be_absent else None) == value, repr(value))

    def count(self, key: str, least: int = 1, most: int = 1 << 20, absent: int | None = None) -> int:
        value = self.get(key, absent)
        self.require(key, type(value) is int and least <= value <= most, f"a whole number from {least} to {most}")
        return value

    def counts(self, key: str) -> list[int]:
        value = self.get(key)
        self.require(key, isinstance(value, list) and all(type(n) is int for n in value), "a list of whole numbers")
        return value

    def number(self, key: str, sign: int = 1, absent: float | None = None) -> float:
        value = self.get(key, absent)
        holds = type(value) in (int, float) and 0 < value * sign < 1e30  # which a NaN fails too
        self.require(key, holds, f"a {'positive' if sign > 0 else 'negative'} number")
        return float(value)

    def refuse_unknown(self) -> None:
        """Call this last, when every key that Deltafin knows has been read."""
        for key, value in self.values.items():
            if not (key in self._read or key in _HARMLESS or _NOTE.fullmatch(key) or value is None):
                raise DeltafinError(
                    f"{self.origin} has {self.prefix + key!a:.100} = {value!r:.60}, which Deltafin does not know and "
                    "which may change what the model computes; update Deltafin or, if you know that the key is only a "
                    "note, delete it."
                )
        for section in self._sections:
            section.refuse_unknown()


@dataclass(frozen=True)
class Indexer:
    """K3.1's sparse attention: in these MLA layers, a position attends only to the `topk` of highest index score."""

    layers: frozenset[int]  # counted from 0, unlike in config.json
    topk: int
    heads: int
    dim: int


@dataclass(frozen=True)
class ModelConfig:
    release: str  # "k3" or "k3.1"; a pruned or edited checkpoint has that of the model it was made from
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
    indexer: Indexer | None

    kda_heads: int
    kda_dim: int
    conv_width: int
    gate_lower_bound: float

    dense_layers: int  # the first layers, which have no experts
    dense_width: int
    expert_counts: tuple[int, ...]  # for each layer; a pruned checkpoint's may differ, and a dense layer's is 0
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

    @property
    def cached_width(self) -> int:
        """The values that an MLA layer keeps for each position: its latent, and any index key."""
        return self.kv_rank + self.rope_dim + (self.indexer.dim if self.indexer else 0)

    @property
    def experts(self) -> int:
        """The most that any layer has."""
        return max(self.experts_per_token, *self.expert_counts)

    @property
    def total_experts(self) -> int:
        return sum(self.expert_counts)

    def is_indexed(self, layer: int) -> bool:
        return self.indexer is not None and layer in self.indexer.layers

    def experts_in(self, layer: int) -> int:
        return self.expert_counts[layer]

    def routed_to(self, experts: int | None) -> "ModelConfig":
        """The same model if each token took only its best `experts`, as K3_EXPERTS asks. None changes nothing."""
        if experts is None:
            return self
        if experts > self.experts_per_token:
            raise DeltafinError(
                f"K3_EXPERTS={experts}, but this model routes each token to only {self.experts_per_token} experts; "
                "set it to that or less, or unset it."
            )
        text_config = self.text_config | {"num_experts_per_token": experts}
        return replace(self, experts_per_token=experts, text_config=text_config)

    @classmethod
    def load(cls, folder: Path) -> "ModelConfig":
        return cls.parse(read_json_object(folder / "config.json", REFETCH), str(folder / "config.json"))

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str = "config.json") -> "ModelConfig":
        _refuse_foreign(document, origin)
        outer = Keys(document, origin)
        keys = outer.section("text_config") if "text_config" in document else outer
        _require_k3_architecture(outer, keys)
        kda = keys.section("linear_attn_config")
        kda.require_values({"use_full_rank_gate": True})
        layers = keys.count("num_hidden_layers", most=1024)
        mla_layers = _read_mla_layers(kda, layers)
        mla_heads = keys.count("num_attention_heads")
        keys.require("num_key_value_heads", keys.get("num_key_value_heads") in (None, mla_heads), str(mla_heads))
        indexer = _read_indexer(keys, layers, mla_layers)
        if document.get("model_type") == "kimi_k31":
            keys.require("dsa_config", indexer is not None, "the indexer's sizes there for Kimi K3.1")
        dense_layers = keys.count("first_k_dense_replace", least=0, most=layers, absent=0)
        per_token = keys.count("num_experts_per_token", most=keys.count("num_experts", most=MOST_EXPERTS))
        for key in ("routed_expert_hidden_size", "moe_intermediate_size"):
            keys.require(key, keys.count(key) % MXFP4_GROUP == 0, f"a multiple of {MXFP4_GROUP}")
        config = cls(
            release="k3.1" if indexer else "k3",
            vocab_size=keys.count("vocab_size", most=1 << 22),
            hidden_size=keys.count("hidden_size"),
            layers=layers,
            max_positions=keys.count("max_position_embeddings", most=1 << 30, absent=4096),
            norm_eps=keys.number("rms_norm_eps", absent=1e-6),
            res_block_size=keys.count("attn_res_block_size"),
            mla_layers=mla_layers,
            mla_heads=mla_heads,
            q_rank=keys.count("q_lora_rank"),
            kv_rank=keys.count("kv_lora_rank"),
            nope_dim=keys.count("qk_nope_head_dim"),
            rope_dim=keys.count("qk_rope_head_dim"),
            value_dim=keys.count("v_head_dim"),
            indexer=indexer,
            kda_heads=kda.count("num_heads"),
            kda_dim=kda.count("head_dim", most=1024),
            conv_width=kda.count("short_conv_kernel_size", least=2, most=64),
            gate_lower_bound=kda.number("gate_lower_bound", sign=-1),
            dense_layers=dense_layers,
            dense_width=keys.count("intermediate_size"),
            expert_counts=_read_expert_counts(keys, range(dense_layers, layers), per_token),
            experts_per_token=per_token,
            expert_latent=keys.count("routed_expert_hidden_size"),
            expert_width=keys.count("moe_intermediate_size"),
            shared_width=keys.count("moe_intermediate_size") * keys.count("num_shared_experts"),
            routed_scale=keys.number("routed_scaling_factor", absent=1.0),
            situ_beta=keys.number("activation_situ_beta"),
            situ_linear_beta=keys.number("activation_situ_linear_beta"),
            text_config=keys.values,
        )
        outer.refuse_unknown()
        return config


def foreign_checkpoint(what_it_is: str) -> DeltafinError:
    """The error for a download that is not in Kimi K3's released format."""
    return DeltafinError(
        f"{what_it_is}; Deltafin needs Kimi K3 or K3.1 in Moonshot's own format (safetensors with MXFP4 experts), "
        "such as moonshotai/Kimi-K3."
    )


def _refuse_foreign(document: dict[str, Any], origin: object) -> None:
    text = document.get("text_config")
    for part in (document, text if isinstance(text, dict) else {}):
        if kind := _other_quantization(part):
            raise foreign_checkpoint(f"{origin} belongs to {kind}")
    model_type = document.get("model_type")
    if model_type == "kimi_linear" and "attn_res_block_size" not in document:
        raise foreign_checkpoint(f"{origin} belongs to Kimi Linear, an earlier model with other layers")
    if model_type not in _MODEL_TYPES:
        raise foreign_checkpoint(f"{origin} belongs to a model of type {model_type!a:.60}")


def _other_quantization(part: dict[str, Any]) -> str | None:
    described = part.get("quantization_config")
    described = described if isinstance(described, dict) else {}
    method, stored_as = described.get("quant_method"), described.get("format")
    if isinstance(part.get("quantization"), dict) or (method is None and {"bits", "group_size"} <= set(described)):
        return "an MLX build, which is for mlx-lm"
    labels = [method, stored_as, described.get("quant_algo"), described.get("quantized_layers")]
    if "nvfp4" in repr(labels).lower():
        return NVFP4_BUILD
    if method not in (None, "compressed-tensors"):
        return f"a build that was quantized with {method!a:.40}"
    return None


def _require_k3_architecture(outer: Keys, text: Keys) -> None:
    text.require_values(STATED)
    text.require_values(_DEFAULTS, may_be_absent=True)
    for key in ("rope_scaling", "rope_parameters"):  # K3 rotates nothing, but a scaled rope also scales the scores
        text.section(key).require_values({"rope_type": "default"}, may_be_absent=True)
    for keys in dict.fromkeys([text, outer]):
        keys.require_values(_DEFAULTS_AT_BOTH_LEVELS, may_be_absent=True)
        if keys is text or keys.get("quantization_config") is not None:  # saving again copies it to the outer level
            _require_mxfp4(keys.section("quantization_config"))


def _require_mxfp4(quantization: Keys) -> None:
    quantization.require_values({"format": MXFP4_FORMAT})
    plain = {"quant_method": "compressed-tensors", "kv_cache_scheme": None}
    quantization.require_values(plain, may_be_absent=True)
    for key in ("sparsity_config", "transform_config"):  # newer tools write these, empty
        quantization.require(key, not quantization.get(key), "none")
    groups = quantization.section("config_groups")
    for name in groups.values:
        group = groups.section(name)
        group.require("format", group.get("format") in (None, MXFP4_FORMAT), repr(MXFP4_FORMAT))
        group.require_values({"input_activations": None, "output_activations": None})
        group.section("weights").require_values(_MXFP4_WEIGHTS, may_be_absent=True)


def _read_mla_layers(kda: Keys, layers: int) -> frozenset[int]:
    """A model that was cut to its first layers may still list the others, here and in the lists below."""
    mla = [n for n in kda.counts("full_attn_layers") if n <= layers]
    named = sorted([n for n in kda.counts("kda_layers") if n <= layers] + mla)
    wanted = f"layers 1 to {layers} once, here or in full_attn_layers"
    kda.require("kda_layers", named == list(range(1, layers + 1)), wanted)
    return frozenset(n - 1 for n in mla)


def _read_indexer(text: Keys, layers: int, mla_layers: frozenset[int]) -> Indexer | None:
    if text.get("dsa_config") is None:
        return None
    dsa = text.section("dsa_config")
    dsa.require_values(_INDEXER_DEFAULTS, may_be_absent=True)
    indexed = frozenset(n - 1 for n in dsa.counts("dsa_layers") if n <= layers)
    dsa.require("dsa_layers", indexed <= mla_layers, "only layers that are in full_attn_layers")
    return Indexer(
        layers=indexed,
        topk=dsa.count("index_topk", most=1 << 30),
        heads=dsa.count("index_num_heads", most=1024),
        dim=dsa.count("index_head_dim", most=1024),
    )


def _read_expert_counts(text: Keys, moe_layers: range, per_token: int) -> tuple[int, ...]:
    key, layers = "num_experts_per_layer", moe_layers.stop
    counts = [text.get("num_experts")] * layers if text.get(key) is None else text.counts(key)
    holds = len(counts) >= layers and all(per_token <= counts[layer] <= MOST_EXPERTS for layer in moe_layers)
    text.require(key, holds, f"a number for each of the {layers} layers, and at least {per_token} where it has experts")
    return tuple(counts[layer] if layer in moe_layers else 0 for layer in range(layers))
