"""Random checkpoints and drafters of any size, for tests and benchmarks. Their text is nonsense.

Every matrix keeps the variance of its input, so activations stay near 1 at any depth and the router's choice
varies with the token. The same document and seed give the same files.
"""

import base64
import itertools
import math
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deltafin.checkpoint import vision
from deltafin.checkpoint.config import MXFP4_GROUP, ModelConfig
from deltafin.checkpoint.drafter import CONFIG_NAME, EMBEDDING_NAME, WEIGHTS_NAME, DrafterConfig, drafter_specs
from deltafin.checkpoint.layout import IQ_BLOCK, Format
from deltafin.checkpoint.releases import SPECIAL_TOKENS
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin_bench import writer
from deltafin_bench.writer import Entry, numpy_dtype

PIECE_VALUES = 1 << 18  # small enough to stay in the CPU's cache on its way to the file
POOL_VALUES = 4 * PIECE_VALUES
CODE_RMS = 2.93  # of the 16 MXFP4 codes
_MEDIA_PAD = 21  # its place among the special tokens
_SPECIAL_NAMES = {
    **dict(enumerate(["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"])),
    **dict(enumerate(["<|media_begin|>", "<|media_content|>", "<|media_end|>"], start=_MEDIA_PAD - 3)),
    _MEDIA_PAD: "<|media_pad|>",
    254: "[UNK]",
    255: "[PAD]",
}
_K3_TOWER: dict[str, Any] = {
    "patch_size": 14,
    "vt_hidden_size": 1024,
    "vt_intermediate_size": 4096,
    "vt_num_hidden_layers": 27,
    "vt_num_attention_heads": 12,
    "qkv_hidden_size": 1536,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
    "projector_ln_eps": 1e-5,
}
_K3_PREPROCESSOR = {
    "in_patch_limit": 65536,
    "patch_size": 14,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "merge_kernel_size": 2,
    "patch_limit_on_one_side": 512,
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
    "transparent_bg_fill_stage": "after_resize",
}
TINY_TOWER: dict[str, Any] = {  # overrides for a tower of about 150 kB
    "vt_hidden_size": 32,
    "vt_intermediate_size": 48,
    "vt_num_hidden_layers": 2,
    "vt_num_attention_heads": 2,
    "qkv_hidden_size": 48,
    "init_pos_emb_height": 4,
    "init_pos_emb_width": 6,
}
TINY_SIZES: dict[str, Any] = {  # overrides for a model under 1 MB that has every kind of layer
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "attn_res_block_size": 3,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "linear_attn_config": {"num_heads": 2, "head_dim": 32},
    "num_experts": 12,
    "num_experts_per_token": 2,
    "routed_expert_hidden_size": 32,
    "moe_intermediate_size": 32,
}
TINY_DRAFTER: dict[str, Any] = {
    "num_hidden_layers": 2,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "markov_rank": 16,
}


def with_tower(document: dict[str, Any], **overrides: Any) -> dict[str, Any]:
    """That config.json with K3's vision tower, except for the given keys of `vision_config`."""
    text, tower = document["text_config"], _K3_TOWER | overrides
    implied = {"mm_hidden_size": tower["vt_hidden_size"], "text_hidden_size": text["hidden_size"]}
    return document | {
        "media_placeholder_token_id": text["vocab_size"] - SPECIAL_TOKENS + _MEDIA_PAD,
        "vision_config": vision.STATED | implied | tower,
    }


def k3_preprocessor(**overrides: Any) -> dict[str, Any]:
    """A preprocessor_config.json with K3's settings, except for the given keys of `media_proc_cfg`."""
    return {"media_proc_cfg": _K3_PREPROCESSOR | overrides}


def write_checkpoint(
    folder: Path, document: dict[str, Any], seed: int = 0, preprocessor: dict[str, Any] | None = None
) -> None:
    """Write a whole model folder, tokenizer included, that `--model` can run. With a `preprocessor` it has a tower."""
    write_tokenizer(folder, ModelConfig.parse(document).vocab_size)
    writer.write_model(folder, document, RandomValues(seed), preprocessor)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """The 256 bytes, then ever longer runs of letters, then the special tokens in the places that K3 gives them."""
    first_special = vocab_size - SPECIAL_TOKENS
    if first_special < 256:
        raise DeltafinError(
            f"A vocabulary of {vocab_size} has no room for the bytes and special tokens; use 512 or more."
        )
    letters = string.ascii_lowercase.encode()
    runs = (bytes(run) for length in itertools.count(2) for run in itertools.product(letters, repeat=length))
    tokens = itertools.islice(itertools.chain((bytes([byte]) for byte in range(256)), runs), first_special)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / "tiktoken.model", durable=False) as file:
        file.writelines(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    added = {str(first_special + place): {"content": name} for place, name in _SPECIAL_NAMES.items()}
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")}
    writer.write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added, **roles})
    writer.write_json(folder / "generation_config.json", {"eos_token_id": first_special + 2})


def write_drafter(folder: Path, document: dict[str, Any], seed: int = 0, embedding: bool = True) -> None:
    """Write a folder that K3_DRAFTER can name. Like the release, it has an `embedding` that nothing reads."""
    config = DrafterConfig.parse(document)
    shapes = {spec.name: spec.shape for spec in drafter_specs(config)}
    if embedding:
        shapes[EMBEDDING_NAME] = (config.vocab_size, config.hidden_size)
    folder.mkdir(parents=True, exist_ok=True)
    entries = [writer.Entry(name, "BF16", shapes[name]) for name in sorted(shapes)]
    writer.write_shard(folder / WEIGHTS_NAME, entries, RandomValues(seed))
    writer.write_json(folder / CONFIG_NAME, document)


class RandomValues:
    """Values for any entry, in pieces.

    Drawing normal numbers is ten times slower than a disk. So a piece of a large tensor is a random stretch of
    a pool of such numbers, with its signs flipped by another stretch of random bits: no two rows come out alike.
    """

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._bits = self._random.integers(0, 1 << 16, POOL_VALUES, dtype=np.uint16)
        self._signs = self._bits & np.uint16(0x8000)
        self._pools: dict[float, np.ndarray] = {}

    def __call__(self, entry: Entry) -> Iterator[np.ndarray]:
        for start in range(0, entry.size, PIECE_VALUES):
            yield self._piece(entry, min(PIECE_VALUES, entry.size - start))

    def _piece(self, entry: Entry, count: int) -> np.ndarray:
        if entry.name.endswith("weight_packed"):
            return self._bytes(count)
        if entry.name.endswith("weight_scale"):
            exponent = -math.log2(CODE_RMS * math.sqrt(entry.shape[1] * MXFP4_GROUP))
            return (self._bytes(count) & 1) + np.uint8(127 + math.floor(exponent))
        mean, deviation = _distribution(entry)
        if entry.size <= PIECE_VALUES or entry.dtype != "BF16" or mean:
            return self._random.standard_normal(count, np.float32) * deviation + mean
        return (self._stretch(self._pool(deviation), count) ^ self._stretch(self._signs, count)).view(
            numpy_dtype("BF16")
        )

    def _bytes(self, count: int) -> np.ndarray:
        return self._stretch(self._bits.view(np.uint8), count) ^ self._stretch(self._bits.view(np.uint8), count)

    def _pool(self, deviation: float) -> np.ndarray:
        if deviation not in self._pools:
            values = self._random.standard_normal(POOL_VALUES, np.float32) * deviation
            self._pools[deviation] = values.astype(numpy_dtype("BF16")).view(np.uint16)
        return self._pools[deviation]

    def _stretch(self, pool: np.ndarray, count: int) -> np.ndarray:
        start = self._random.integers(len(pool) - count)
        return pool[start : start + count]


def _distribution(entry: Entry) -> tuple[float, float]:
    """The mean and the standard deviation of a float tensor."""
    for ending, distribution in (
        ("norm.weight", (1.0, 0.1)),
        ("norm0.weight", (1.0, 0.1)),
        ("norm1.weight", (1.0, 0.1)),
        ("patch_embed.proj.weight", (0.0, math.prod(entry.shape[1:]) ** -0.5)),
        ("norm.bias", (0.0, 0.1)),
        ("embed_tokens.weight", (0.0, 1.0)),
        ("A_log", (0.3, 0.3)),
        ("dt_bias", (-3.0, 1.0)),  # some channels forget within a token and some remember for hundreds
        ("e_score_correction_bias", (0.0, 0.01)),
    ):
        if entry.name.endswith(ending):
            return distribution
    return 0.0, entry.shape[-1] ** -0.5


def random_rows(stored_as: Format, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """uint8 [rows, row_bytes] in a 2-bit format, for weights of about 0.02."""
    blocks = rng.integers(0, 256, (rows, columns // IQ_BLOCK, stored_as.row_bytes(IQ_BLOCK)), np.uint8)
    typical = 4e-4 if stored_as is Format.IQ2_XS else 1.3e-4
    blocks[..., :2] = (typical * rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)
