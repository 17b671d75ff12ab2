"""One whole layer at K3's real shapes on seeded weights, for comparing a GPU with the CPU before it is trusted.

The weights stream as a real run's do, but without the drive: each block and each expert is uploaded from the next of
several host buffers, and the device is waited for before that buffer could be filled again.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.releases import k3_config
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.model.binding import LayerContext
from deltafin.model.builtin import BuiltinLayers
from deltafin.model.routing import Mixture, Routes
from deltafin.model.state import StateMemory
from deltafin.storage.drive import Meter
from deltafin.storage.experts import expert_viewer

LAYER = 1  # KDA and MoE, like most
SLOTS = 12  # for blocks, and as many for experts: 0.5 GB in all, which no processor's cache holds


class TrialLayer:
    """Call it with a backend for the layer's output. Later calls reuse the weights, so they can be timed."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        self._config = config or ModelConfig.parse(k3_config())
        self._weights: weakref.WeakKeyDictionary[Backend, _SeededLayer] = weakref.WeakKeyDictionary()

    def __call__(self, backend: Backend, tokens: int = 1) -> Tensor:
        if backend not in self._weights:
            self._weights[backend] = _SeededLayer(self._config, weakref.proxy(backend))
        return self._weights[backend].run(tokens)


class _SeededLayer:
    """It stands in for both the spine and the runner of experts."""

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        self._config, self._backend = config, backend
        self._expert_format = layout.released_expert_format(config)
        self._view_expert = expert_viewer(self._expert_format)
        self._random = np.random.default_rng(0)
        specs = layout.unit_specs(config, LAYER)
        self._matrices = {spec.key: spec for spec in specs if spec.role is not Role.VECTOR}
        self._vectors = {s.key: backend.from_numpy(self._random_vector(s)) for s in specs if s.role is Role.VECTOR}
        self._block_slots = self._slots_like(self._random_block())
        self._expert_slots = self._slots_like(self._random_expert())
        self._inputs: dict[int, tuple[Tensor, Tensor]] = {}  # hidden and blocks, by the number of tokens
        self._memory = StateMemory(config, backend)
        self._state = self._memory.empty_states()[LAYER]
        proxy = weakref.proxy(self)  # so that the buffers are freed as soon as the trial is
        self._template = BuiltinLayers(config).template(LayerContext(config, backend, Meter(), proxy, proxy), LAYER)

    def run(self, tokens: int) -> Tensor:
        if tokens not in self._inputs:
            values = np.random.default_rng(tokens).standard_normal((tokens, 3, self._config.hidden_size), np.float32)
            hidden, blocks = (self._backend.from_numpy(part.copy()) for part in (values[:, 0], values[:, 1:]))
            self._inputs[tokens] = hidden, blocks
        self._next_blocks = itertools.cycle(self._block_slots)
        calls = [(self._memory.begin_call(self._state, [tokens]), slice(0, tokens))]
        with torch.inference_mode():
            (hidden, _), _ = self._template.run(LAYER, self._vectors, self._matrices, calls, self._inputs[tokens], ())
        return hidden

    # As the spine

    def matmul(self, x: Tensor, spec: layout.TensorSpec) -> Tensor:
        rows = x.flatten(0, -2)
        out = x.new_empty(len(rows), spec.shape[0])
        for first_row, block in self.blocks(spec):
            self._backend.matmul(rows, block, out[:, first_row : first_row + block.rows])
        return out.view(*x.shape[:-1], -1)

    def blocks(self, spec: layout.TensorSpec) -> Iterator[tuple[int, Matrix]]:
        (rows, columns), step = spec.shape, spec.block_rows(Format.INT8)
        for first_row in range(0, rows, step):
            count = min(step, rows - first_row)
            stored = next(self._next_blocks)[: count * Format.INT8.row_bytes(columns)]
            yield first_row, Matrix(Format.INT8, count, columns, self._backend.upload(stored))
            self._backend.finish_reading()

    # As the runner of experts

    def request(self, layer: int, routes: Routes, certain_rows: Sequence[int]) -> None:
        """The bias makes every token choose alike, so each token's choices are shifted to spread them."""
        shifts = np.arange(len(routes.chosen))[:, None]
        self._routes = Routes((routes.chosen + shifts) % self._config.experts, routes.shares)

    def submit(self, x: Tensor) -> None:
        situ = Situ(self._config.situ_beta, self._config.situ_linear_beta)
        self._mixture = Mixture(self._routes, self._backend, x, situ)

    def collect(self) -> Tensor:
        for number in self._routes.rows:
            stored = self._backend.upload(self._expert_slots[number % SLOTS])
            self._mixture.run(number, self._view_expert(stored))
            self._backend.finish_reading()
        return self._mixture.weighted_sum()

    # Seeded values

    def _random_vector(self, spec: layout.TensorSpec) -> np.ndarray:
        if spec.key.endswith("e_score_correction_bias"):  # far apart, so that rounding cannot change a choice
            return 2 * self._random.permutation(spec.shape[0]).astype(np.float32)
        return self._random.standard_normal(spec.shape, np.float32) / 2

    def _random_block(self) -> np.ndarray:
        """Int8 rows of any width: each pair of bytes can be two codes, or a scale of about 0.0003 and either sign."""
        nbytes = max(s.block_rows(Format.INT8) * Format.INT8.row_bytes(s.shape[1]) for s in self._matrices.values())
        return (self._random.integers(0, 1 << 16, nbytes // 2, np.uint16) & 0x80FF | 0x3900).view(np.uint8)

    def _random_expert(self) -> np.ndarray:
        data = self._random.integers(0, 256, self._expert_format.nbytes, np.uint8)
        for m in self._expert_format.matrices:
            data[m.scale_offset : m.end] = self._random.integers(119, 122, m.end - m.scale_offset, np.uint8)
        return data

    def _slots_like(self, data: np.ndarray) -> list[np.ndarray]:
        """Copies of `data`. Every other one has its bytes' low bits flipped, so that reading a wrong slot shows."""
        slots = [self._backend.host_buffer(len(data)) for _ in range(SLOTS)]
        for number, slot in enumerate(slots):
            np.bitwise_xor(data, number % 2, out=slot)
        return slots
