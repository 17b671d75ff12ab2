"""The tensors that a config implies, in the order in which a token uses them.

The spine is everything but the routed experts. It comes in units: one for each layer, then the head
(the final norms and `lm_head`), then the embedding. A unit is numbered by its place in that list.
"""

import functools
import math
from dataclasses import dataclass
from enum import Enum

from deltafin.checkpoint.config import MXFP4_GROUP, Indexer, ModelConfig
from deltafin.settings import SpineKind

GROUP = 64  # columns that share a scale in the integer spines, or an exponent in the packed one
INT4_VALUES = (-64, -52, -41, -32, -24, -17, -11, -5, 0, 6, 12, 19, 26, 34, 44, 56)
ESCAPE_BYTES = 2 * GROUP  # of a group that does not pack
IQ_BLOCK = 256  # a row of a 2-bit expert is whole blocks of so many columns
BLOCK_BYTES = 24 << 20
EMBEDDING_BLOCK_BYTES = 256 << 10  # a token needs one row, but reads a whole block to check it


class Format(Enum):
    """How a row of weights is stored. The top of fused_gemv.c draws each.

    MXFP4 keeps its scales apart from its rows. A block of PACKED rows is followed by the groups that did not pack.
    IQ2_XS and IQ3_XXS are the 2-bit experts' formats, and have GGUF's names and bytes.
    """

    F32 = "F32"
    BF16 = "BF16"
    PACKED = "PACKED"
    INT8 = "INT8"
    INT6 = "INT6"
    INT4 = "INT4"
    MXFP4 = "MXFP4"
    IQ2_XS = "IQ2_XS"
    IQ3_XXS = "IQ3_XXS"

    @functools.cache
    def row_bytes(self, columns: int) -> int:
        groups = math.ceil(columns / GROUP)
        return {
            "F32": 4 * columns,
            "BF16": 2 * columns,
            "PACKED": 97 * groups + groups % 2,
            "INT8": columns + columns % 2 + 2 * groups,
            "INT6": 50 * groups,
            "INT4": 34 * groups,
            "MXFP4": columns // 2,
            "IQ2_XS": columns // IQ_BLOCK * 74,
            "IQ3_XXS": columns // IQ_BLOCK * 98,
        }[self.value]

    def scale_bytes(self, columns: int) -> int:
        """The bytes of scales that each row has outside `row_bytes`."""
        return columns // MXFP4_GROUP if self is Format.MXFP4 else 0


TWO_BIT_FORMATS = (Format.IQ2_XS, Format.IQ3_XXS)  # only the CPU multiplies these


def matrix_format(spine: SpineKind) -> Format:
    """The format of most of that spine's bytes."""
    return Format(spine.upper())


# Others report that K3 loses much with 4 bits in these. 6 are enough for all of them, and with its latent projections
# in int8 the int6 spine would no longer fit in a 64 GB Mac.
_WIDER_IN_INT4 = {
    "block_sparse_moe.routed_expert_down_proj.weight": Format.INT8,
    "block_sparse_moe.routed_expert_up_proj.weight": Format.INT8,
    "lm_head.weight": Format.INT8,
    "self_attn.o_proj.weight": Format.INT6,
}


class Role(Enum):
    VECTOR = "vector"  # small: always in memory, as fp32
    MATRIX = "matrix"  # streamed or pinned; rounded in a lossy spine, except for the indexer's
    ROUTER = "router"  # a matrix that is never rounded, because rounding it changes which experts run
    EMBEDDING = "embedding"
    VISION = "vision"  # the tower's and the projector's: no part of a spine, and always stored as released


@dataclass(frozen=True)
class TensorSpec:
    prefix: str
    key: str  # the name within its unit, which is also its path in a decoder layer
    shape: tuple[int, ...]
    role: Role = Role.VECTOR
    format: Format = Format.BF16  # as released

    @property
    def name(self) -> str:
        return self.prefix + self.key

    def format_in(self, spine: SpineKind, older: bool = False) -> Format:
        """The indexer's matrices are never rounded, like the router: that would change which positions are chosen.

        The `older` int4 spine, which users may still have, has 4 bits throughout.
        """
        if spine == SpineKind.INT4 and not older and self.key in _WIDER_IN_INT4:
            return _WIDER_IN_INT4[self.key]
        if spine == SpineKind.PACKED:
            is_changed = self.role not in (Role.VECTOR, Role.VISION)
        else:
            is_changed = self.role is Role.MATRIX and not self.key.startswith("self_attn.indexer.")
        return matrix_format(spine) if is_changed else self.format

    def block_rows(self, stored_as: Format) -> int:
        """Rows in each block, the piece that is read, checked and multiplied at once."""
        if self.role is Role.VECTOR or self.key == "self_attn.kv_b_proj.weight":  # attention needs it whole
            return self.shape[0]
        limit = EMBEDDING_BLOCK_BYTES if self.role is Role.EMBEDDING else BLOCK_BYTES
        widest = Format.BF16 if stored_as is Format.PACKED else stored_as  # a block may fail to pack
        rows = max(1, limit // widest.row_bytes(math.prod(self.shape[1:])))
        return min(self.shape[0], rows - rows % 64 if rows > 64 else rows)


def head_unit(config: ModelConfig) -> int:
    return config.layers


def embedding_unit(config: ModelConfig) -> int:
    return config.layers + 1


def units(config: ModelConfig) -> range:
    return range(config.layers + 2)


def layer_prefix(layer: int) -> str:
    return f"language_model.model.layers.{layer}."


def spine_specs(config: ModelConfig) -> list[TensorSpec]:
    return [spec for unit in units(config) for spec in unit_specs(config, unit)]


@functools.lru_cache(512)  # a start asks for each unit some twenty times
def unit_specs(config: ModelConfig, unit: int) -> tuple[TensorSpec, ...]:
    hidden, table = config.hidden_size, (config.vocab_size, config.hidden_size)
    if unit == embedding_unit(config):
        return (TensorSpec("language_model.", "model.embed_tokens.weight", table, Role.EMBEDDING),)
    if unit == head_unit(config):
        rows = [*_mix("model.output_attn_res", hidden), _vector("model.norm", hidden), _matrix("lm_head", *table)]
        return tuple(TensorSpec("language_model.", *row) for row in rows)
    rows = [
        *_mix("self_attention_res", hidden),
        _vector("input_layernorm", hidden),
        *_under("self_attn", _mla(config, unit) if unit in config.mla_layers else _kda(config)),
        *_mix("mlp_res", hidden),
        _vector("post_attention_layernorm", hidden),
        *(_moe(config, unit) if unit in config.moe_layers else _under("mlp", _mlp(hidden, config.dense_width))),
    ]
    return tuple(TensorSpec(layer_prefix(unit), *row) for row in rows)


@dataclass(frozen=True)
class ExpertMatrix:
    """One of an expert's three matrices. Offsets count from the start of the buffer that holds the expert."""

    key: str
    rows: int
    columns: int
    format: Format
    offset: int

    @property
    def scale_offset(self) -> int:
        """Where the rows end. It equals `end` in a format that keeps its scales in its rows."""
        return self.offset + self.rows * self.format.row_bytes(self.columns)

    @property
    def end(self) -> int:
        return self.scale_offset + self.rows * self.format.scale_bytes(self.columns)


@dataclass(frozen=True)
class ExpertFormat:
    """How each expert of one layer lies in memory once it is read: its three matrices, one after another."""

    gate: ExpertMatrix
    down: ExpertMatrix
    up: ExpertMatrix

    @property
    def matrices(self) -> tuple[ExpertMatrix, ExpertMatrix, ExpertMatrix]:
        return self.gate, self.down, self.up

    @property
    def nbytes(self) -> int:
        return self.up.end

    @property
    def is_two_bit(self) -> bool:
        return self.gate.format in TWO_BIT_FORMATS


def expert_format(config: ModelConfig, gate: Format, down: Format, up: Format) -> ExpertFormat:
    w1 = ExpertMatrix("w1", config.expert_width, config.expert_latent, gate, 0)
    w2 = ExpertMatrix("w2", config.expert_latent, config.expert_width, down, w1.end)
    w3 = ExpertMatrix("w3", config.expert_width, config.expert_latent, up, w2.end)
    return ExpertFormat(w1, w2, w3)


def released_expert_format(config: ModelConfig) -> ExpertFormat:
    """The format in Moonshot's shards. Wherever there are `Weights`, ask them instead."""
    return expert_format(config, Format.MXFP4, Format.MXFP4, Format.MXFP4)


def expert_prefix(layer: int, expert: int) -> str:
    return f"{layer_prefix(layer)}block_sparse_moe.experts.{expert}."


_Row = tuple[str, tuple[int, ...], Role, Format]  # a `TensorSpec` without its prefix


def _vector(module: str, *shape: int, stored_as: Format = Format.BF16) -> _Row:
    return f"{module}.weight", shape, Role.VECTOR, stored_as


def _matrix(module: str, rows: int, columns: int, role: Role = Role.MATRIX) -> _Row:
    return f"{module}.weight", (rows, columns), role, Format.BF16


def _under(parent: str, rows: list[_Row]) -> list[_Row]:
    return [(f"{parent}.{key}", shape, role, stored_as) for key, shape, role, stored_as in rows]


def _mix(stem: str, hidden: int) -> list[_Row]:
    return [_vector(f"{stem}_norm", hidden), _vector(f"{stem}_proj", 1, hidden)]


def _mlp(hidden: int, width: int) -> list[_Row]:
    return [_matrix("gate_proj", width, hidden), _matrix("up_proj", width, hidden), _matrix("down_proj", hidden, width)]


def _kda(c: ModelConfig) -> list[_Row]:
    width = c.kda_heads * c.kda_dim
    return [
        *(_matrix(f"{x}_proj", width, c.hidden_size) for x in "qkv"),
        *(_vector(f"{x}_conv1d", width, 1, c.conv_width, stored_as=Format.F32) for x in "qkv"),
        _matrix("f_a_proj", c.kda_dim, c.hidden_size),
        _matrix("f_b_proj", width, c.kda_dim),
        _matrix("b_proj", c.kda_heads, c.hidden_size),
        # One value for each head. The release pads it with zeros to kda_dim, which fla's kernels never read.
        ("A_log", (c.kda_heads,), Role.VECTOR, Format.F32),
        ("dt_bias", (width,), Role.VECTOR, Format.F32),
        _matrix("g_proj", width, c.hidden_size),
        _vector("o_norm", c.kda_dim, stored_as=Format.F32),
        _matrix("o_proj", c.hidden_size, width),
    ]


def _mla(c: ModelConfig, layer: int) -> list[_Row]:
    indexer = _indexer(c, c.indexer) if c.indexer and c.is_indexed(layer) else []
    return [
        _matrix("q_a_proj", c.q_rank, c.hidden_size),
        _vector("q_a_layernorm", c.q_rank),
        _matrix("q_b_proj", c.mla_heads * (c.nope_dim + c.rope_dim), c.q_rank),
        _matrix("kv_a_proj_with_mqa", c.kv_rank + c.rope_dim, c.hidden_size),
        _vector("kv_a_layernorm", c.kv_rank),
        *_under("indexer", indexer),
        _matrix("kv_b_proj", c.mla_heads * (c.nope_dim + c.value_dim), c.kv_rank),
        _matrix("g_proj", c.mla_heads * c.value_dim, c.hidden_size),
        _matrix("o_proj", c.hidden_size, c.mla_heads * c.value_dim),
    ]


def _indexer(c: ModelConfig, indexer: Indexer) -> list[_Row]:
    return [
        _matrix("wq_b", indexer.heads * indexer.dim, c.q_rank),
        _matrix("wk", indexer.dim, c.hidden_size),
        _matrix("weights_proj", indexer.heads, c.hidden_size),
        _vector("k_norm", indexer.dim),
        ("k_norm.bias", (indexer.dim,), Role.VECTOR, Format.BF16),
    ]


def _moe(c: ModelConfig, layer: int) -> list[_Row]:
    rows = [
        _matrix("gate", c.experts_in(layer), c.hidden_size, Role.ROUTER),
        ("gate.e_score_correction_bias", (c.experts_in(layer),), Role.VECTOR, Format.F32),
        _matrix("routed_expert_down_proj", c.expert_latent, c.hidden_size),
        *_under("shared_experts", _mlp(c.hidden_size, c.shared_width)),  # runs while the routed experts load
        _vector("routed_expert_norm", c.expert_latent),
        _matrix("routed_expert_up_proj", c.hidden_size, c.expert_latent),
    ]
    return _under("block_sparse_moe", rows)
