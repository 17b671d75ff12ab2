"""What a layer remembers of a sequence, and one call of the layer on it.

A state never changes: a call makes the next one. So a snapshot is a list of references, and a call that fails or is
cancelled halfway leaves nothing behind.
"""

import math
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.config import ModelConfig
from deltafin.kernels.backend import Backend, KdaGate, Matrix
from deltafin.model.sparse import Index, sparse_attention
from deltafin.storage.plan import latent_capacity


@dataclass(frozen=True)
class KdaState:
    matrix: Tensor  # [heads, value, key]
    history: Tensor  # [3, conv_width - 1, heads * dim]: the last inputs to the q, k and v filters


@dataclass(frozen=True)
class MlaState:
    """The first `length` rows are the latents. The rest is room, which the next call writes into."""

    buffer: Tensor  # [capacity, kv_rank + rope_dim], and in K3.1 each row ends with the position's index key
    length: int


LayerState = KdaState | MlaState


def trimmed(state: LayerState) -> LayerState:
    """The same state without room, so that whoever continues from it writes into a copy."""
    return MlaState(state.buffer[: state.length], state.length) if isinstance(state, MlaState) else state


def tensors_of(state: LayerState) -> tuple[Tensor, ...]:
    return (state.matrix, state.history) if isinstance(state, KdaState) else (state.buffer[: state.length],)


class StateMemory:
    """Makes the tensors that states consist of, and the calls that make one state from another.

    On the CPU each tensor is a mapping of its own, so the allocator's gaps cannot add up. KDA matrices, of which
    every layer needs a new one for every token, are reused once the last state that holds them has gone.
    """

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        self._config = config
        self.backend = backend
        self._spare: deque[np.ndarray] = deque()
        self.expect(sequences=1)

    def expect(self, sequences: int) -> None:
        """Keep enough spare matrices for a layer of so many sequences."""
        if self._spare.maxlen != sequences + 2:
            self._spare = deque(self._spare, sequences + 2)

    def begin_call(self, before: LayerState, cuts: Collection[int]) -> "LayerCall":
        """`cuts` are the token counts after which the state will be wanted."""
        return KdaCall(before, cuts, self) if isinstance(before, KdaState) else MlaCall(before, self)

    def empty_states(self) -> tuple[LayerState, ...]:
        c = self._config
        history = torch.zeros(3, c.conv_width - 1, c.kda_heads * c.kda_dim, device=self.backend.device)
        kda, mla = KdaState(self.matrix().zero_(), history), MlaState(self.latents(0), 0)
        return tuple(mla if layer in c.mla_layers else kda for layer in range(c.layers))

    def matrix(self) -> Tensor:
        shape = (self._config.kda_heads, self._config.kda_dim, self._config.kda_dim)
        if self.backend.device.type != "cpu":
            return torch.empty(shape, device=self.backend.device)
        memory = self._spare.pop() if self._spare else self.backend.host_buffer(4 * math.prod(shape))
        values = memory.view(np.float32)
        weakref.finalize(values, _recycle, weakref.ref(self), memory).atexit = False
        return torch.from_numpy(values).view(shape)

    def with_room(self, state: MlaState, positions: int) -> MlaState:
        if positions <= len(state.buffer):
            return state
        larger = self.latents(latent_capacity(positions))
        larger[: state.length] = state.buffer[: state.length]
        return MlaState(larger, state.length)

    def latents(self, rows: int) -> Tensor:
        width = self._config.cached_width
        if rows == 0 or self.backend.device.type != "cpu":
            return torch.empty(rows, width, device=self.backend.device)
        return torch.from_numpy(self.backend.host_buffer(4 * rows * width).view(np.float32)).view(rows, width)


def _recycle(owner: "weakref.ref[StateMemory]", memory: np.ndarray) -> None:
    if (alive := owner()) is not None:
        alive._spare.append(memory)


class KdaCall:
    """The stateful half of a KDA layer, for one sequence's rows.

    It keeps the state at each of the `cuts`, and records the inputs after the last. So the state after any later count,
    which is the accepted part of a draft, is a short replay.
    """

    def __init__(self, before: KdaState, cuts: Collection[int], memory: StateMemory) -> None:
        self._before, self._cuts = before, cuts
        self._memory, self._backend = memory, memory.backend
        self._histories = {cut: torch.empty_like(before.history) for cut in sorted(cuts)}
        self._drafted: dict[int, Tensor] = {}  # by filter: its history at the last cut, and then the draft's inputs
        self._matrices: dict[int, Tensor] = {}

    def convolve(self, which: int, x: Tensor, weight: Tensor) -> None:
        """Filter 0, 1 or 2 (q, k, v) on x [tokens, channels], in place, with weight [channels, 1, width]."""
        history, start = self._before.history[which], 0
        for cut, histories in self._histories.items():
            after = histories[which]
            self._backend.convolve(x[start:cut], weight, history, after)
            history, start = after, cut
        if start < x.shape[0]:
            self._drafted[which] = torch.cat([history, x[start:]])
            self._backend.convolve(x[start:], weight, history, torch.empty_like(history))

    def recur(self, inputs: Sequence[Tensor], gate: KdaGate) -> None:
        """`Backend.kda` on q, k, v, g and beta. The result takes the place of v."""
        has_draft = bool(self._drafted)  # then the call is kept, and must not hold other sequences' rows
        self._inputs = [x.clone() for x in inputs] if has_draft else inputs
        self._gate = gate
        matrix, start = self._before.matrix, 0
        for stop in sorted({*self._cuts, inputs[0].shape[0]}):
            out, matrix = self._advance(matrix, start, stop)
            self._backend.copy(out, inputs[2][start:stop])
            del out
            if stop in self._cuts:
                self._matrices[stop] = matrix
            start = stop
        self._inputs = self._inputs if has_draft else ()
        del self._before

    def state_after(self, tokens: int) -> KdaState:
        if tokens in self._matrices:
            return KdaState(self._matrices[tokens], self._histories[tokens])
        start = max(self._cuts)
        rows = slice(tokens - start, tokens - start + self._histories[start].shape[1])
        history = torch.stack([self._drafted[which][rows] for which in range(3)])
        return KdaState(self._advance(self._matrices[start], start, tokens)[1], history)

    def _advance(self, matrix: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
        after = self._memory.matrix()
        return self._backend.kda([x[start:stop] for x in self._inputs], self._gate, matrix, after), after


class MlaCall:
    """The stateful half of an MLA layer, for one sequence's rows."""

    def __init__(self, before: MlaState, memory: StateMemory) -> None:
        self._buffer, self._start = before.buffer, before.length
        self._memory = memory

    def attend(
        self, q: Tensor, latent: Tensor, rope: Tensor, kv_b: Matrix, scale: float, index: Index | None
    ) -> Tensor:
        """q [tokens, heads, nope + rope], latent [tokens, kv_rank], rope [tokens, rope] -> [tokens, heads, value]"""
        start, stop, width = self._start, self._start + len(q), latent.shape[1] + rope.shape[1]
        self._buffer = self._memory.with_room(MlaState(self._buffer, start), stop).buffer
        latents, keys = self._buffer[:stop, :width], self._buffer[:stop, width:]
        latents[start:] = torch.cat([latent, rope], dim=1)
        if index is None:
            if keys.numel():  # other layers have an indexer
                keys[start:] = 0
            return self._memory.backend.latent_attention(q, kv_b, latents.contiguous(), scale)
        keys[start:] = index.keys
        return sparse_attention(self._memory.backend, q, kv_b, latents, keys, index, scale)

    def state_after(self, tokens: int) -> MlaState:
        return MlaState(self._buffer, self._start + tokens)


LayerCall = KdaCall | MlaCall
