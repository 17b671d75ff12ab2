"""DSpark's layers, for several sequences at once.

A sequence's *block* is its anchor and six mask tokens. Each layer attends to the block and to the *context*: a
projection of K3's taps at the earlier positions, which is the same for every layer. The attention has the shapes of
K3's MLA but none of its habits: it rotates, it has no gate, and the block's rows all see each other.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.drafter import BLOCK, DrafterConfig
from deltafin.checkpoint.weights import StoredTensor
from deltafin.drafter.matrices import Matrices
from deltafin.drafter.session import Session
from deltafin.kernels.backend import Backend, Matrix

LATENT_MATRIX = "self_attn.kv_a_proj_with_mqa"


class Network:
    """Weights go by their module's name. Each method uses a matrix once, however many sequences there are."""

    def __init__(
        self,
        config: DrafterConfig,
        tensors: Mapping[str, StoredTensor],
        vectors: Mapping[str, Tensor],
        matrices: Matrices,
        backend: Backend,
    ) -> None:
        self._config = config
        self._tensors = tensors
        self._vectors = vectors
        self._matrices = matrices
        self._backend = backend
        self._frequencies = np.array(config.rope.frequencies(config.rope_dim))

    def project(self, sessions: Sequence[Session]) -> list[Session]:
        """The sessions with their waiting taps turned into latents."""
        context, turns = self.context(sessions), self._turns(_waiting_positions(sessions))
        layers = [self._latents(f"layers.{layer}.", context, turns) for layer in range(self._config.layers)]
        return self._with_latents(sessions, layers)

    def run(self, sessions: Sequence[Session], starts: Sequence[int], h: Tensor) -> tuple[Tensor, list[Session]]:
        """From the embedded blocks [sequences * BLOCK, hidden], which begin at `starts`, to the head's input.

        The waiting taps are projected on the way, and the sessions are returned as `project` would.
        """
        positions = [start + row for start in starts for row in range(BLOCK)]
        context, turns = self.context(sessions), self._turns([*_waiting_positions(sessions), *positions])
        waiting, projected = len(context), []
        for layer in range(self._config.layers):
            prefix = f"layers.{layer}."
            x = self._norm(h, prefix + "input_layernorm")
            latents = self._latents(prefix, torch.cat([context, x]), turns)  # the context skips that norm
            projected.append(latents[:waiting])
            queries = self._queries(prefix, x, turns[waiting:])
            h = h + self._linear(self._attention(layer, queries, latents, sessions), prefix + "self_attn.o_proj")
            h = h + self._mlp(prefix, self._norm(h, prefix + "post_attention_layernorm"))
        return self._norm(h, "final_norm"), self._with_latents(sessions, projected)

    def context(self, sessions: Sequence[Session]) -> Tensor:
        """[waiting rows of all the sessions, hidden]"""
        taps = [run.values for session in sessions for run in session.waiting]
        if not taps:
            return torch.empty(0, self._config.hidden_size, device=self._backend.device)
        return self._norm(self._linear(self._to_device(np.concatenate(taps)), "context_proj"), "context_norm")

    def _latents(self, prefix: str, x: Tensor, turns: Tensor) -> Tensor:
        """[rows, kv_rank + rope_dim]"""
        rank, both = self._config.kv_rank, self._linear(x, prefix + LATENT_MATRIX)
        latent = self._norm(both[:, :rank], prefix + "self_attn.kv_a_layernorm")
        return torch.cat([latent, rotate(both[:, rank:], turns)], dim=1)

    def _queries(self, prefix: str, x: Tensor, turns: Tensor) -> Tensor:
        """[rows, heads, nope_dim + rope_dim]"""
        c = self._config
        low_rank = self._norm(self._linear(x, prefix + "self_attn.q_a_proj"), prefix + "self_attn.q_a_layernorm")
        q = self._linear(low_rank, prefix + "self_attn.q_b_proj").view(len(x), c.heads, -1)
        return torch.cat([q[..., : c.nope_dim], rotate(q[..., c.nope_dim :], turns[:, None])], dim=-1)

    def _attention(self, layer: int, queries: Tensor, new: Tensor, sessions: Sequence[Session]) -> Tensor:
        """`new` has the latents of all the waiting rows, and then those of all the blocks."""
        own = new.split([session.waiting_rows for session in sessions] + [BLOCK] * len(sessions))
        parts = zip(sessions, queries.split(BLOCK), own, own[len(sessions) :], strict=False)
        rows: list[Tensor] = []

        def attend(_: int, kv_b: Matrix) -> None:
            for session, q, waiting, block in parts:
                kept = [self._to_device(run.values[:, layer]) for run in session.latents]
                rows.extend(self._attend(q, kv_b, torch.cat([*kept, waiting, block])))

        self._matrices.for_each_block(self._tensors[f"layers.{layer}.self_attn.kv_b_proj.weight"], attend)
        return torch.cat(rows).flatten(1)

    def _attend(self, q: Tensor, kv_b: Matrix, latents: Tensor) -> list[Tensor]:
        """The kernel is causal, so a query sees every latent only if it is the last of its call."""
        scale = self._config.softmax_scale
        return [self._backend.latent_attention(row, kv_b, latents, scale) for row in q.split(1)]

    def _mlp(self, prefix: str, x: Tensor) -> Tensor:
        gate, up = self._linear(x, prefix + "mlp.gate_proj"), self._linear(x, prefix + "mlp.up_proj")
        return self._linear(self._activation(gate, up), prefix + "mlp.down_proj")

    def _activation(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._backend.sigmoid(gate).mul_(gate).mul_(up)

    def _with_latents(self, sessions: Sequence[Session], layers: list[Tensor]) -> list[Session]:
        if not len(layers[0]):
            return list(sessions)
        latents = self._backend.to_host(torch.stack(layers, dim=1)).numpy()
        bounds = itertools.pairwise(itertools.accumulate((session.waiting_rows for session in sessions), initial=0))
        return [session.projected(latents[first:end]) for session, (first, end) in zip(sessions, bounds, strict=True)]

    def _turns(self, positions: Sequence[int]) -> Tensor:
        """The cosine and sine [positions, pairs, 2]. In fp32 the angles would be coarse at long contexts."""
        angles = np.outer(positions, self._frequencies)
        return self._to_device(np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32))

    def _linear(self, x: Tensor, module: str) -> Tensor:
        return self._matrices.matmul(x, self._tensors[f"{module}.weight"])

    def _norm(self, x: Tensor, module: str) -> Tensor:
        return self._backend.rms_norm(x, self._vectors[f"{module}.weight"], self._config.norm_eps)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return self._backend.to_device(torch.from_numpy(values))


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbouring channels."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], turns[..., 0], turns[..., 1]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def _waiting_positions(sessions: Sequence[Session]) -> list[int]:
    return [position for session in sessions for run in session.waiting for position in range(run.start, run.end)]
