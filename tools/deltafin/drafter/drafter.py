"""DSpark's forward pass, for several sequences at once, over K3's embedding and head. It holds no sequence.

A sequence's *block* is its anchor and six mask tokens. Each layer attends to the block and to the *context*: a
projection of K3's taps at the earlier positions, which is the same for every layer. The attention has the shapes of
K3's MLA but differs from it: it rotates, it has no gate, and the block's rows all see each other. So all
seven rows always run, however few are checked.

The *anchor* is the token that K3 has chosen and not yet been fed. A *tap* is the output of one of K3's layers, counted
from 0, and not the AttnRes mix that the next layer reads: no config records that, but it is what vLLM gave the drafter
in training. The goldens in tests/data/mini-drafter/ are from TorchSpec's unmodified `K3DSparkModel`, in fp32.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.checkpoint.drafter import BLOCK
from deltafin.checkpoint.layout import Role
from deltafin.checkpoint.weights import Block, DrafterWeights, StoredTensor
from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.kernels.backend import Backend, Matrix
from deltafin.model.model import Model
from deltafin.storage.drive import Drive, Priority, Read, Reader, ReadQueue
from deltafin.storage.sizes import MARKOV_MATRIX, MOST_WAITING_ROWS, RING_SLOTS
from deltafin.storage.spine import Embedding, Matrices, read_vectors

LATENT_MATRIX = "self_attn.kv_a_proj_with_mqa"


class Forward(NamedTuple):
    """All that one run gives. Each array is [sequences, BLOCK, ...]."""

    hidden: np.ndarray
    logits: np.ndarray  # with the Markov term of the guess before
    tokens: np.ndarray
    confidences: np.ndarray
    sessions: list[Session]


class DrafterMatrices(Matrices):
    """Their ring is not the spine's, which between two passes already holds the start of the next.

    `readers` has every tensor that may be used, with the reader whose errors say how to repair its file.
    """

    def __init__(self, drive: Drive, backend: Backend, readers: Mapping[StoredTensor, Reader]) -> None:
        super().__init__(drive, backend, readers)
        self.slots.resize(RING_SLOTS)
        self._readers = readers
        self._queue = ReadQueue(RING_SLOTS, "deltafin-draft")

    @contextlib.contextmanager
    def reading(self, tensors: Iterable[StoredTensor]) -> Iterator[None]:
        """Inside, these are read ahead. They must be used in this order, and only a pinned one more than once."""
        self._set_order(tensor for tensor in tensors if not self.holds(tensor))
        try:
            self._read_ahead(0)
            yield
            self._backend.confirm()
            self.confirm_pins()
        finally:
            self.drop_unconfirmed_pins()
            self.reset()

    def close(self) -> None:
        self._queue.close(wait=True)
        self.slots.resize(0)
        self.slots.reclaim()
        self.pin(())

    def _read(self, tensor: StoredTensor, block: Block) -> Read:
        reader = self._readers[tensor]
        return self.slots.read(self._queue, Priority.SPINE, lambda read: reader.read(block.span, read.buffer))

    def _read_ahead(self, current: int) -> None:
        while self._next_index < len(self._order) and self.slots.available:
            self._start(self._next_index)


class DSpark:
    """Use it on the model's thread, between passes. A run uses each matrix once, however many sequences it has."""

    def __init__(self, weights: DrafterWeights, model: Model, drive: Drive) -> None:
        config = weights.config
        self.weights, self.config, self.taps = weights, config, config.taps
        self.reader = reader = Reader(drive.library.crc32c, weights.repair)
        self._model, self._backend = model, model.backend
        self._frequencies = np.array(config.rope.frequencies(config.rope_dim))
        tensors = weights.tensors
        self._own = [t for name, t in tensors.items() if t.spec.role is Role.MATRIX and name != MARKOV_MATRIX]
        self._context_matrix, self._markov_matrix = tensors["context_proj.weight"], tensors[MARKOV_MATRIX]
        self._markov_rows = Embedding(tensors["markov_head.markov_w1.weight"], reader, drive.library)
        self._head = model.spine.matrices[layout.head_unit(model.config)]["lm_head.weight"]

        vectors = {tensor.spec.name: values for tensor, values in read_vectors(reader, tensors.values()).items()}
        self._confidence = vectors.pop("confidence_head.proj.weight")[0], vectors.pop("confidence_head.proj.bias")
        self._norms = model.retry_on_gpu_abort(lambda: {name: self._to_device(x) for name, x in vectors.items()})
        readers = dict.fromkeys([*self._own, self._markov_matrix], reader) | {self._head: drive.reader}
        self.matrices = DrafterMatrices(drive, model.backend, readers)
        self.pin(False)

    def pin(self, pinned: bool) -> None:
        """Keep its matrices in memory from the next draft on, or free them now and stream them."""
        self.matrices.pin([*self._own, self._markov_matrix] if pinned else [self._markov_matrix])

    def settle(self, sessions: Sequence[Session]) -> list[Session]:
        """After a pass. A few taps wait for the next draft, which projects them on its way; many are projected now."""
        if all(session.waiting_rows <= MOST_WAITING_ROWS for session in sessions):
            return list(sessions)
        return self._model.retry_on_gpu_abort(self._project, sessions)

    def propose(self, asks: Sequence[Ask]) -> list[Proposal]:
        """BLOCK guesses for each, with one read of the weights for all."""
        result = self.forward(asks)
        return list(map(Proposal, result.tokens.tolist(), result.confidences.tolist(), result.sessions))

    def forward(self, asks: Sequence[Ask]) -> Forward:
        return self._model.retry_on_gpu_abort(self._forward, asks)

    def close(self) -> None:
        self.matrices.close()

    @torch.inference_mode()
    def _project(self, sessions: Sequence[Session]) -> list[Session]:
        """The sessions with their waiting taps turned into latents."""
        latent_matrices = (t for t in self._own if t.spec.key.startswith(LATENT_MATRIX))
        with self.matrices.reading([self._context_matrix, *latent_matrices]):
            context, turns = self.context(sessions), self._turns(_waiting_positions(sessions))
            layers = [self._latents(f"layers.{layer}.", context, turns) for layer in range(self.config.layers)]
            return self._with_latents(sessions, layers)

    @torch.inference_mode()
    def _forward(self, asks: Sequence[Ask]) -> Forward:
        model, anchors, starts = self._model, [ask.ids[-1] for ask in asks], [len(ask.ids) - 1 for ask in asks]
        sessions = [ask.session.prefix(start) for ask, start in zip(asks, starts, strict=True)]
        has_taps, head_is_held = any(session.waiting for session in sessions), model.spine.holds(self._head)
        used = [tensor for tensor in self._own if has_taps or tensor is not self._context_matrix]
        with self.matrices.reading([*used, *([] if head_is_held else [self._head]), self._markov_matrix]):
            blocks, _ = model.embed([n for anchor in anchors for n in (anchor, *[self.config.mask_id] * (BLOCK - 1))])
            hidden, sessions = self._run_layers(sessions, starts, blocks)
            logits = (model.spine if head_is_held else self.matrices).matmul(hidden, self._head)
            outputs = [model.backend.to_host(x).numpy().reshape(len(asks), BLOCK, -1) for x in (hidden, logits)]
            return Forward(outputs[0], outputs[1], *self._choose(anchors, *outputs), sessions)

    def _choose(self, anchors: list[int], hidden: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest token of each row, and its confidence. Both depend on the token chosen for the row before."""
        tokens, scores = np.empty(hidden.shape[:2], np.int64), np.empty(hidden.shape[:2])
        weight, bias = self._confidence
        for row in range(BLOCK):
            before = self._markov_rows.rows(tokens[:, row - 1].tolist() if row else anchors)
            bigrams = self.matrices.matmul(self._to_device(before), self._markov_matrix)
            logits[:, row] += self._backend.to_host(bigrams).numpy()
            tokens[:, row] = logits[:, row].argmax(axis=1)
            scores[:, row] = (np.concatenate([hidden[:, row], before], axis=1) * weight).sum(axis=1) + bias
        return tokens, (1 + np.tanh(np.nan_to_num(scores, nan=-math.inf) / 2)) / 2  # the sigmoid, with no overflow

    def _run_layers(
        self, sessions: Sequence[Session], starts: Sequence[int], h: Tensor
    ) -> tuple[Tensor, list[Session]]:
        """From the embedded blocks [sequences * BLOCK, hidden], which begin at `starts`, to the head's input.

        The waiting taps are projected on the way, and the sessions are returned as `_project` would.
        """
        positions = [start + row for start in starts for row in range(BLOCK)]
        context, turns = self.context(sessions), self._turns([*_waiting_positions(sessions), *positions])
        waiting, projected = len(context), []
        for layer in range(self.config.layers):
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
            return torch.empty(0, self.config.hidden_size, device=self._backend.device)
        return self._norm(self._linear(self._to_device(np.concatenate(taps)), "context_proj"), "context_norm")

    def _latents(self, prefix: str, x: Tensor, turns: Tensor) -> Tensor:
        """[rows, kv_rank + rope_dim]"""
        rank, both = self.config.kv_rank, self._linear(x, prefix + LATENT_MATRIX)
        latent = self._norm(both[:, :rank], prefix + "self_attn.kv_a_layernorm")
        return torch.cat([latent, rotate(both[:, rank:], turns)], dim=1)

    def _queries(self, prefix: str, x: Tensor, turns: Tensor) -> Tensor:
        """[rows, heads, nope_dim + rope_dim]"""
        c = self.config
        low_rank = self._norm(self._linear(x, prefix + "self_attn.q_a_proj"), prefix + "self_attn.q_a_layernorm")
        q = self._linear(low_rank, prefix + "self_attn.q_b_proj").view(len(x), c.heads, -1)
        return torch.cat([q[..., : c.nope_dim], rotate(q[..., c.nope_dim :], turns[:, None])], dim=-1)

    def _attention(self, layer: int, queries: Tensor, new: Tensor, sessions: Sequence[Session]) -> Tensor:
        """`new` has the latents of all the waiting rows, and then those of all the blocks. kv_b is never split."""
        own = new.split([session.waiting_rows for session in sessions] + [BLOCK] * len(sessions))
        parts = zip(sessions, queries.split(BLOCK), own, own[len(sessions) :], strict=False)
        rows: list[Tensor] = []
        for _, kv_b in self.matrices.blocks(self.weights.tensors[f"layers.{layer}.self_attn.kv_b_proj.weight"]):
            for session, q, waiting, block in parts:
                kept = [self._to_device(run.values[:, layer]) for run in session.latents]
                rows.extend(self._attend(q, kv_b, torch.cat([*kept, waiting, block])))
        return torch.cat(rows).flatten(1)

    def _attend(self, q: Tensor, kv_b: Matrix, latents: Tensor) -> list[Tensor]:
        """The kernel is causal, so a query sees every latent only if it is the last of its call."""
        scale = self.config.softmax_scale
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
        return self.matrices.matmul(x, self.weights.tensors[f"{module}.weight"])

    def _norm(self, x: Tensor, module: str) -> Tensor:
        return self._backend.rms_norm(x, self._norms[f"{module}.weight"], self.config.norm_eps)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return self._backend.to_device(torch.from_numpy(values))


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of neighbouring channels."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], turns[..., 0], turns[..., 1]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def _waiting_positions(sessions: Sequence[Session]) -> list[int]:
    return [position for session in sessions for run in session.waiting for position in range(run.start, run.end)]
