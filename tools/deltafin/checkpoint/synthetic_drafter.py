"""Random drafters of any size, for tests and benchmarks. Their guesses are nonsense."""

import copy
from pathlib import Path
from typing import Any

from deltafin.checkpoint import writer
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import (
    ARCHITECTURE,
    CONFIG_NAME,
    EMBEDDING_NAME,
    WEIGHTS_NAME,
    DrafterConfig,
    drafter_specs,
)
from deltafin.checkpoint.synthetic import RandomValues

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


def dspark_config(model: ModelConfig | None = None, **overrides: Any) -> dict[str, Any]:
    """A config.json with the published drafter's sizes, except for those that must fit `model` and the given keys."""
    sizes = dict(_DSPARK_SIZES)
    if model is not None:
        taps = {tap * model.layers // sizes["target_num_hidden_layers"] for tap in sizes["target_layer_ids"]}
        sizes |= {"vocab_size": model.vocab_size, "hidden_size": model.hidden_size}
        sizes |= {"target_num_hidden_layers": model.layers, "target_layer_ids": sorted(taps)}
    sizes |= overrides
    implied = {"mask_token_id": sizes["vocab_size"] - 3, "rope_parameters": _DSPARK_ROPE}
    return copy.deepcopy(ARCHITECTURE | implied | sizes)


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
