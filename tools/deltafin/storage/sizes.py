"""The memory that each part of a model and of its drafter takes. A config is enough to work it out."""

import math
from collections.abc import Sequence

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import BLOCK, DrafterConfig, drafter_specs
from deltafin.checkpoint.layout import BLOCK_BYTES, ExpertFormat, Format, Role
from deltafin.checkpoint.weights import Weights, planned_tensors
from deltafin.settings import SpineKind
from deltafin.storage.drive import window_bytes

RING_SLOTS = 4  # the drafter's
MOST_WAITING_ROWS = 32  # taps that a session gathers before it projects them, which reads 0.3% of a token's bytes
MARKOV_MATRIX = "markov_head.markov_w2.weight"  # always in memory, since a draft uses it once for each guess


def slot_bytes(expert: ExpertFormat) -> int:
    """The buffer for such an expert. In GGUF files, each of its matrices is a run of its own."""
    return window_bytes(expert.nbytes, len(expert.matrices) if expert.is_two_bit else 1)


class ExpertSizes:
    """`formats` has one for each layer with experts. A cache is split evenly between those, so its means count."""

    def __init__(self, config: ModelConfig, formats: Sequence[ExpertFormat] = ()) -> None:
        formats = formats or [layout.released_expert_format(config)]
        on_card = [card_bytes(each.nbytes) for each in formats if not each.is_two_bit]  # the others run on the CPU
        self.loading = max(map(slot_bytes, formats))  # such a buffer serves every layer
        self.cached = math.ceil(sum(map(slot_bytes, formats)) / len(formats))
        self.on_card = max(on_card, default=1)
        self.most_on_card = config.total_experts * len(on_card) // len(formats)


class Sizes:
    """Without `weights`, packed tensors are estimated, and the experts have those formats or else the released one."""

    def __init__(
        self,
        config: ModelConfig,
        spine: SpineKind,
        weights: Weights | None = None,
        expert_formats: tuple[ExpertFormat, ...] = (),
    ) -> None:
        c = config
        units = [
            weights.tensors(u) if weights else planned_tensors(c, u, spine) for u in range(layout.head_unit(c) + 1)
        ]
        matrices = [[t for t in unit if t.spec.role is not Role.VECTOR] for unit in units]
        self.matrices = [[t.nbytes for t in unit] for unit in matrices]
        self.units = [sum(unit) for unit in self.matrices]
        self.vectors = 4 * sum(math.prod(t.spec.shape) for unit in units for t in unit if t.spec.role is Role.VECTOR)
        self.ring_slot = window_bytes(max(t.longest_block for unit in matrices for t in unit))
        self.layer_blocks = max(sum(t.block_count for t in unit) for unit in matrices[:-1])
        self.experts = ExpertSizes(c, weights.expert_formats if weights else expert_formats)
        self.expert_slot = self.experts.loading
        self.card_units = [sum(card_bytes(t.nbytes) for t in unit) for unit in matrices]

        kda_layers, kda_width = c.layers - len(c.mla_layers), c.kda_heads * c.kda_dim
        self.kda_layer = 4 * kda_width * (c.kda_dim + 3 * (c.conv_width - 1))
        self.recurrent_state = kda_layers * self.kda_layer + 4 * c.vocab_size
        self.latent_row = 4 * c.cached_width
        self.latent_token = len(c.mla_layers) * self.latent_row
        self.draft_token = kda_layers * 4 * 8 * kda_width  # the KDA inputs, kept for replaying what is accepted
        self.logit_token = 4 * c.vocab_size
        self.feature_token = 4 * c.hidden_size
        self.attention_scratch = 2 * c.mla_heads * self.latent_row  # for each token, up to a limit

        blocks = 4 * c.hidden_size * math.ceil(c.layers / c.res_block_size)
        self.residual_token = blocks + 4 * c.hidden_size
        self.token = self.residual_token + max(layer_token_bytes(c), blocks + 4 * c.hidden_size)  # or the next stream


def layer_token_bytes(c: ModelConfig) -> int:
    """What a layer needs for each token beside the AttnRes blocks: its fp32 activations at their widest, and the gaps
    between them. They are counted on Moonshot's layer, which needs more than ours."""
    hidden, queries, values = c.hidden_size, c.mla_heads * (c.nope_dim + c.rope_dim), c.mla_heads * c.value_dim
    index = c.indexer.heads * c.indexer.dim if c.indexer else 0
    widest_step = max(
        3 * hidden,  # a norm
        5 * c.kda_heads * c.kda_dim,
        queries + max(queries + 2 * values, 3 * values) + index + 2 * c.q_rank + 4 * c.cached_width,
        hidden + (2 * c.dense_width if c.dense_layers else 0),
        hidden + 4 * c.experts,
        2 * hidden + max(2 * c.shared_width + c.expert_latent, (c.experts_per_token + 2) * c.expert_latent),
    )
    return 4 * (3 * hidden + widest_step)  # with the layer's input, a sub-layer's, and a gap


def card_bytes(nbytes: int) -> int:
    """What a buffer takes on an NVIDIA card: torch rounds one of 10 MiB or more up to a multiple of 2 MiB."""
    return nbytes if nbytes < 10 << 20 else math.ceil(nbytes / (2 << 20)) * (2 << 20)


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
