"""The loaded drafter, over K3's embedding and head. Like the model, it holds no sequence."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.drafter import BLOCK
from deltafin.checkpoint.layout import Role
from deltafin.checkpoint.weights import DrafterWeights, StoredTensor
from deltafin.drafter.matrices import Matrices
from deltafin.drafter.network import LATENT_MATRIX, Network
from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.model.model import Model
from deltafin.storage.drafter import MARKOV_MATRIX, MOST_WAITING_ROWS, DrafterSizes
from deltafin.storage.drive import Drive
from deltafin.storage.reader import Reader, window_bytes
from deltafin.storage.vectors import Table, read_vector


class Forward(NamedTuple):
    """All that one run gives. Each array is [sequences, BLOCK, ...]."""

    hidden: np.ndarray
    logits: np.ndarray  # with the Markov term of the guess before
    tokens: np.ndarray
    confidences: np.ndarray
    sessions: list[Session]


class DSpark:
    """Use it on the model's thread, between passes."""

    def __init__(self, weights: DrafterWeights, model: Model, drive: Drive) -> None:
        self.weights = weights
        self.config = config = weights.config
        self.taps, self.identity, self.description = config.taps, weights.identity, weights.label
        self.sizes = DrafterSizes(config)
        self.reader = reader = Reader(drive.library.crc32c, weights.repair)
        self._model = model
        tensors = weights.tensors
        self._own = [t for name, t in tensors.items() if t.spec.role is Role.MATRIX and name != MARKOV_MATRIX]
        self._context_matrix, self._markov_matrix = tensors["context_proj.weight"], tensors[MARKOV_MATRIX]
        self._markov_rows = Table(tensors["markov_head.markov_w1.weight"], reader, drive.library)
        self._head = model.spine.matrices[layout.head_unit(model.config)]["lm_head.weight"]

        vectors = _read_vectors(reader, [t for t in tensors.values() if t.spec.role is Role.VECTOR])
        self._confidence = vectors.pop("confidence_head.proj.weight")[0], vectors.pop("confidence_head.proj.bias")
        norms = model.confirmed(lambda: {name: self._to_device(values) for name, values in vectors.items()})
        readers = dict.fromkeys([*self._own, self._markov_matrix], reader) | {self._head: drive.reader}
        self.matrices = Matrices(readers, model.backend)
        self.network = Network(config, tensors, norms, self.matrices, model.backend)
        self.pin(False)

    def pin(self, pinned: bool) -> None:
        """Keep its matrices in memory from the next draft on, or free them now and stream them."""
        self.matrices.pin([*self._own, self._markov_matrix] if pinned else [self._markov_matrix])

    def settle(self, sessions: Sequence[Session]) -> list[Session]:
        """After a pass. A few taps wait for the next draft, which projects them on its way; many are projected now."""
        if all(session.waiting_rows <= MOST_WAITING_ROWS for session in sessions):
            return list(sessions)
        return self._model.confirmed(functools.partial(self._project, sessions))

    def propose(self, asks: Sequence[Ask]) -> list[Proposal]:
        """BLOCK guesses for each, with one read of the weights for all."""
        result = self.forward(asks)
        return list(map(Proposal, result.tokens.tolist(), result.confidences.tolist(), result.sessions))

    def forward(self, asks: Sequence[Ask]) -> Forward:
        return self._model.confirmed(functools.partial(self._forward, asks))

    def close(self) -> None:
        self.matrices.close()

    @torch.inference_mode()
    def _project(self, sessions: Sequence[Session]) -> list[Session]:
        latent_matrices = (t for t in self._own if t.spec.key.startswith(LATENT_MATRIX))
        with self.matrices.reading([self._context_matrix, *latent_matrices]):
            return self.network.project(sessions)

    @torch.inference_mode()
    def _forward(self, asks: Sequence[Ask]) -> Forward:
        model, anchors, starts = self._model, [ask.ids[-1] for ask in asks], [len(ask.ids) - 1 for ask in asks]
        sessions = [ask.session.prefix(start) for ask, start in zip(asks, starts, strict=True)]
        has_taps, head_is_held = any(session.waiting for session in sessions), model.spine.holds(self._head)
        used = [tensor for tensor in self._own if has_taps or tensor is not self._context_matrix]
        with self.matrices.reading([*used, *([] if head_is_held else [self._head]), self._markov_matrix]):
            blocks, _ = model.embed([n for anchor in anchors for n in (anchor, *[self.config.mask_id] * (BLOCK - 1))])
            hidden, sessions = self.network.run(sessions, starts, blocks)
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
            logits[:, row] += self._model.backend.to_host(bigrams).numpy()
            tokens[:, row] = logits[:, row].argmax(axis=1)
            scores[:, row] = (np.concatenate([hidden[:, row], before], axis=1) * weight).sum(axis=1) + bias
        return tokens, (1 + np.tanh(np.nan_to_num(scores, nan=-math.inf) / 2)) / 2  # the sigmoid, with no overflow

    def _to_device(self, values: np.ndarray) -> Tensor:
        return self._model.backend.to_device(torch.from_numpy(values))


def _read_vectors(reader: Reader, tensors: list[StoredTensor]) -> dict[str, np.ndarray]:
    buffer = host.aligned_buffer(window_bytes(max(tensor.nbytes for tensor in tensors)))
    return {tensor.spec.name: read_vector(reader, tensor, buffer) for tensor in tensors}
