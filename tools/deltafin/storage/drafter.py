"""The memory that the model drafter takes, from its config alone."""

import math

from deltafin.checkpoint.drafter import BLOCK, DrafterConfig, drafter_specs
from deltafin.checkpoint.layout import BLOCK_BYTES, Format, Role
from deltafin.spines import SpineKind
from deltafin.storage.reader import window_bytes

RING_SLOTS = 4
MOST_WAITING_ROWS = 32  # of a session's taps: projecting them reads 0.3% of a token's bytes, so it can wait
MARKOV_MATRIX = "markov_head.markov_w2.weight"  # always in memory, since a draft uses it once for each guess


class DrafterSizes:
    def __init__(self, config: DrafterConfig) -> None:
        c, specs = config, drafter_specs(config)
        matrices = {
            spec.name: spec.shape[0] * spec.format_in(SpineKind.INT8).row_bytes(spec.shape[1])
            for spec in specs
            if spec.role is Role.MATRIX
        }
        head = c.vocab_size * Format.BF16.row_bytes(c.hidden_size)  # K3's, which may pass through the same ring
        whole = matrices["layers.0.self_attn.kv_b_proj.weight"]  # one block, however large
        ring = RING_SLOTS * window_bytes(max(whole, min(BLOCK_BYTES, max(head, *matrices.values()))))
        vectors = 4 * sum(math.prod(spec.shape) for spec in specs if spec.role is Role.VECTOR)
        self.fixed_bytes = ring + vectors + matrices.pop(MARKOV_MATRIX)
        self.pinned_bytes = sum(matrices.values())  # what each draft reads instead, if it is streamed
        self.token_bytes = 4 * c.layers * c.latent_width  # for each position of a session
        self.scratch_token_bytes = 4 * c.latent_width  # for each position of the longest, while a layer attends
        self.tap_bytes = 4 * c.tap_width  # for each row of a pass

        attention = 2 * c.heads * (c.nope_dim + c.rope_dim + c.value_dim)
        guess = 4 * (c.vocab_size + 4 * c.hidden_size + max(4 * c.mlp_width, attention))
        waiting = 2 * (MOST_WAITING_ROWS + BLOCK + 1) * self.tap_bytes  # and their copy, beside other sequences'
        self.sequence_bytes = BLOCK * guess + 4 * c.vocab_size + waiting
