"""K3.1's sparse attention: an indexer scores every earlier position, and a token attends only to the best of them.

Moonshot published no code for it. A token's selection and its sums depend on its own position alone, and so do its
bits.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltafin.kernels.backend import Backend, Matrix

KEY_NORM_EPS = 1e-5
SCORES_AT_ONCE = 8 << 20


class Index(NamedTuple):
    """What the indexer makes of some tokens."""

    queries: Tensor  # [tokens, heads, dim]
    weights: Tensor  # [tokens, heads]
    keys: Tensor  # [tokens, dim]
    topk: int

    def of(self, rows: slice) -> "Index":
        return Index(self.queries[rows], self.weights[rows], self.keys[rows], self.topk)


def sparse_attention(
    backend: Backend, q: Tensor, kv_b: Matrix, latents: Tensor, keys: Tensor, index: Index, scale: float
) -> Tensor:
    """As `Backend.latent_attention`, with the index key of every position. A token that can see no more than `topk`
    positions attends to all of them, exactly as in K3."""
    past = len(latents) - len(q)
    dense = min(len(q), max(0, index.topk - past))
    outputs = [backend.latent_attention(q[:dense], kv_b, latents[: past + dense].contiguous(), scale)] if dense else []
    step = max(1, SCORES_AT_ONCE // len(latents))
    for first in range(dense, len(q), step):
        part = index.of(slice(first, first + step))
        scores = backend.index_scores(part.queries, part.weights, keys[: past + first + len(part.keys)]).numpy()
        for token, row in enumerate(scores, first):
            chosen = select(row[: past + token + 1], index.topk)
            outputs.append(attend_to(backend, q[token : token + 1], kv_b, latents, chosen, scale))
    return torch.cat(outputs)


def select(scores: np.ndarray, count: int) -> np.ndarray:
    """The positions of the `count` highest scores, ascending. A tie goes to the earlier position."""
    scores = np.nan_to_num(scores, nan=np.inf)  # damaged weights should show in the logits, and not stop the pass
    cut = np.partition(scores, -count)[-count]
    chosen = scores > cut
    chosen[np.flatnonzero(scores == cut)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


def attend_to(
    backend: Backend, q: Tensor, kv_b: Matrix, latents: Tensor, positions: np.ndarray, scale: float
) -> Tensor:
    """One token's attention over those positions alone."""
    gathered = latents.index_select(0, backend.to_device(torch.from_numpy(positions)))
    return backend.latent_attention(q, kv_b, gathered, scale)
