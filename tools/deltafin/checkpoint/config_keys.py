"""The keys of `config.json`: reading one with a check, and finding those that nothing has read.

A key that Deltafin does not know may change the arithmetic, and a run that ignored it would silently be another
model. So every key must be read, or be listed here as harmless, or be null.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from deltafin.errors import DeltafinError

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


class Keys:
    """One JSON object of the config. A wrong value is refused by its dotted name."""

    def __init__(self, values: dict[str, Any], origin: str, prefix: str = "") -> None:
        self.values = values
        self._origin = origin
        self._prefix = prefix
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
        self._sections.append(Keys(values or {}, self._origin, f"{self._prefix}{key}."))
        return self._sections[-1]

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DeltafinError(
                f"{self._origin} has {self._prefix}{key} = {self.get(key)!r:.60}, but Deltafin needs {wanted}; "
                "use an undamaged checkpoint in Kimi K3's format."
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
        holds = type(value) in (int, float) and 0 < value * sign < 1e30 and math.isfinite(value)
        self.require(key, holds, f"a {'positive' if sign > 0 else 'negative'} number")
        return float(value)

    def refuse_unknown(self) -> None:
        """Call this last, when every key that Deltafin knows has been read."""
        for name, value in self._unknown():
            raise DeltafinError(
                f"{self._origin} has {name!a:.100} = {value!r:.60}, which Deltafin does not know and which may change "
                "what the model computes; update Deltafin or, if you know that the key is only a note, delete it."
            )

    def _unknown(self) -> Iterator[tuple[str, Any]]:
        for key, value in self.values.items():
            if not (key in self._read or key in _HARMLESS or _NOTE.fullmatch(key) or value is None):
                yield self._prefix + key, value
        for section in self._sections:
            yield from section._unknown()
