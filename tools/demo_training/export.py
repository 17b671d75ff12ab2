"""The toy's sizes, and its files in K3's released format."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from deltafin.checkpoint import layout, synthetic, writer
from deltafin.text.tokenizer import RANKS_FILE, SPECIAL_IDS
from demo_training import mxfp4
from demo_training.model import EXPERTS, Model
from demo_training.vocabulary import ORDINARY_TOKENS


def toy_document() -> dict[str, Any]:
    """config.json. Each MLA layer follows a KDA layer, which tells it what came before each token."""
    return synthetic.k3_config(
        vocab_size=ORDINARY_TOKENS + SPECIAL_IDS,
        hidden_size=96,
        num_hidden_layers=4,
        attn_res_block_size=2,
        linear_attn_config={"num_heads": 2, "head_dim": 32, "full_attn_layers": [2, 4]},
        num_attention_heads=3,
        q_lora_rank=64,
        kv_lora_rank=80,
        qk_nope_head_dim=24,
        qk_rope_head_dim=8,
        v_head_dim=32,
        intermediate_size=128,
        num_experts=8,
        num_experts_per_token=2,
        routed_expert_hidden_size=32,
        moe_intermediate_size=32,
    )


def write_folder(folder: Path, model: Model, ranks: dict[bytes, int]) -> None:
    synthetic.write_tokenizer(folder, model.config.vocab_size)  # for the special tokens; the ranks are ours
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / RANKS_FILE).write_bytes(b"".join(lines))
    tensors = _tensors(model)
    writer.write_model(folder, toy_document(), lambda entry: tensors[entry.name])


def _tensors(model: Model) -> dict[str, np.ndarray]:
    config = model.config
    tensors: dict[str, np.ndarray] = {}
    for unit, weights in enumerate(model.units):
        tensors |= {spec.name: weights[spec.key].detach().numpy() for spec in layout.unit_specs(config, unit)}
    for layer in config.moe_layers:
        for matrix in layout.expert_matrices(config):
            for expert, weight in enumerate(model.units[layer][EXPERTS + matrix.key].split(matrix.rows)):
                packed, scales = mxfp4.pack(weight)
                stem = f"{layout.expert_prefix(layer, expert)}{matrix.key}.weight"
                tensors |= {f"{stem}_packed": packed.numpy(), f"{stem}_scale": scales.numpy()}
    return tensors
