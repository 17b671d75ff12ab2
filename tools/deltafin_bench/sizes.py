"""How large each measurement is."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from deltafin.console import progress
from deltafin_bench.synthetic import TINY_DRAFTER, TINY_SIZES, TINY_TOWER

# An eighth of the slice's attention, of its experts' bytes and of its spine's, so that they keep their proportions. The
# dense MLP shrinks further, to make up for the latent projections, which only halve.
_NARROWING: dict[str, Any] = {
    "num_attention_heads": 12,
    "linear_attn_config": {"num_heads": 12},
    "vocab_size": 1024,
    "intermediate_size": 512,
    "num_shared_experts": 1,
    "routed_expert_hidden_size": 1792,
    "moe_intermediate_size": 768,
}


@dataclass(frozen=True)
class Sizes:
    """The models are given as their differences from Kimi K3."""

    slice: Mapping[str, Any] = field(
        default_factory=lambda: {"num_hidden_layers": 4, "num_experts": 64, "vocab_size": 4096}
    )
    narrowing: Mapping[str, Any] = field(default_factory=_NARROWING.copy)  # from the slice to the narrow slice
    full: Mapping[str, Any] = field(default_factory=dict)
    drafter: Mapping[str, Any] = field(default_factory=dict)  # from the published one
    tower: Mapping[str, Any] = field(default_factory=dict)  # from K3's
    pooled_experts: int = 896  # in each layer of the slice that several machines share
    slow_drive_bytes_per_s: float = 200e6  # of each of those machines
    distinct_layers: int = 8  # of the full model's spine; the rest reuse these
    distinct_experts: int = 512
    small_budget_gb: float = 8.0
    streaming_gb: float = 4.0  # the budget of each of five engines that stream side by side

    kernel_s: float = 25.0
    kernel_bytes: int = 512 << 20  # of each format
    download_experts: int = 96
    uneven_experts: int = 896  # in each of three layers
    most_rounds: int = 7
    peer_rounds: int = 5  # at least
    loading_tokens: int = 24  # of the prompt that pins the slice's spine
    prefill_tokens: int = 64
    approx_tokens: int = 256
    long_tokens: int = 2048
    threads_tokens: int = 1024  # on one thread and on two
    full_prompts: tuple[int, ...] = (100, 2000)
    picture_tokens: int = 1024
    resident_tokens: int = 8  # timed in each round
    streamed_tokens: int = 4
    slow_tokens: int = 3  # where a round has five engines, or one that pages
    drafted_tokens: int = 16
    full_tokens: int = 2
    wrong_passes: int = 16  # at full size
    plain_turns: tuple[int, int] = (2, 3)  # beside the replayed guesses there, and beside the wrong ones
    pooled_tokens: int = 5
    unpooled_tokens: int = 2
    contexts: tuple[int, int, int] = (400, 2000, 4000)  # short, the system prompt, long
    message_tokens: int = 24
    sparse_contexts: tuple[int, ...] = (4096, 16384, 65536)  # the first is twice what K3.1's indexer keeps
    probe_bytes: int = 400 << 20  # of one try in the search for the best way to read

    def rounds(self, description: str, allowed_s: float, least: int = 2) -> Iterator[int]:
        """`least` rounds, then more for as long as another fits, so that a slow machine finishes too."""
        started = time.monotonic()
        with progress(description, self.most_rounds, "round", leave=False) as bar:
            for done in range(self.most_rounds):
                if done >= least and (time.monotonic() - started) * (done + 1) / done > allowed_s:
                    return
                yield done
                bar.update()


TINY = Sizes(
    slice=TINY_SIZES,
    narrowing={},
    full=TINY_SIZES | {"num_hidden_layers": 9, "num_experts": 32},
    drafter=TINY_DRAFTER,
    tower=TINY_TOWER,
    pooled_experts=12,
    distinct_layers=4,
    distinct_experts=5,
    streaming_gb=0.5,
    kernel_s=0.0,
    kernel_bytes=100_000,
    download_experts=2,
    uneven_experts=2,
    most_rounds=2,
    peer_rounds=2,
    prefill_tokens=32,
    approx_tokens=32,
    long_tokens=96,
    threads_tokens=48,
    full_prompts=(10, 80),
    picture_tokens=4,
    resident_tokens=3,
    streamed_tokens=3,
    drafted_tokens=8,
    wrong_passes=6,
    contexts=(40, 80, 160),
    message_tokens=6,
    sparse_contexts=(16, 64),
    probe_bytes=1 << 20,
)
