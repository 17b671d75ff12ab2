"""The memory that each part of a model takes, from its config alone."""

import math
from collections.abc import Callable

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Role
from deltafin.checkpoint.weights import StoredTensor, planned_tensors
from deltafin.spines import SpineKind
from deltafin.storage.reader import window_bytes

LATENT_STEP = 256  # latents grow by at least this many positions

UnitTensors = Callable[[int], list[StoredTensor]]


class Sizes:
    """The bytes that each part of a model takes in memory. Without the `stored` tensors, packed ones are estimated."""

    def __init__(self, config: ModelConfig, spine: SpineKind, stored: UnitTensors | None = None) -> None:
        c = config
        units = [stored(u) if stored else planned_tensors(c, u, spine) for u in range(layout.head_unit(c) + 1)]
        matrices = [[t for t in unit if t.spec.role is not Role.VECTOR] for unit in units]
        self.matrices = [[t.nbytes for t in unit] for unit in matrices]
        self.units = [sum(unit) for unit in self.matrices]
        self.vectors = 4 * sum(math.prod(t.spec.shape) for unit in units for t in unit if t.spec.role is Role.VECTOR)
        self.ring_slot = window_bytes(max(t.longest_block for unit in matrices for t in unit))
        self.layer_blocks = max(sum(t.block_count for t in unit) for unit in matrices[:-1])
        self.expert_slot = window_bytes(layout.expert_bytes(c))
        self.card_units = [sum(card_bytes(t.nbytes) for t in unit) for unit in matrices]
        self.card_expert = card_bytes(layout.expert_bytes(c))

        kda_layers, kda_width = c.layers - len(c.mla_layers), c.kda_heads * c.kda_dim
        self.kda_layer = 4 * kda_width * (c.kda_dim + 3 * (c.conv_width - 1))
        self.recurrent_state = kda_layers * self.kda_layer + 4 * c.vocab_size
        self.latent_row = 4 * c.cached_width
        self.latent_token = len(c.mla_layers) * self.latent_row
        self.draft_token = kda_layers * 4 * 8 * kda_width  # the KDA inputs, kept for replaying what is accepted
        self.logit_token = 4 * c.vocab_size
        self.feature_token = 4 * c.hidden_size
        self.attention_scratch = 2 * c.mla_heads * self.latent_row  # for each token, up to a limit

        # A token's fp32 activations at their widest, counted on Moonshot's layer, which needs more than ours.
        residuals = c.hidden_size * (math.ceil(c.layers / c.res_block_size) + 1)
        widest_step = max(
            3 * residuals,
            14 * kda_width,
            3 * c.mla_heads * (c.nope_dim + c.rope_dim + c.value_dim)
            + (c.indexer.heads * c.indexer.dim if c.indexer else 0),
            5 * c.dense_width * bool(c.dense_layers),
            2 * c.experts_per_token * c.expert_latent + 5 * c.shared_width + 6 * c.experts,
        )
        self.residual_token = 4 * residuals
        self.token = 4 * (2 * residuals + 6 * c.hidden_size + widest_step)


def card_bytes(nbytes: int) -> int:
    """What a buffer takes on an NVIDIA card: torch rounds one of 10 MiB or more up to a multiple of 2 MiB."""
    return nbytes if nbytes < 10 << 20 else math.ceil(nbytes / (2 << 20)) * (2 << 20)


def latent_capacity(positions: int) -> int:
    """Rows to allocate for a context: steps of at most a sixteenth, so that copies stay rare and waste small."""
    step = max(LATENT_STEP, 1 << max(0, positions.bit_length() - 5))
    return math.ceil(positions / step) * step
