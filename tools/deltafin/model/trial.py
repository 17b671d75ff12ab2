"""One whole layer at K3's real shapes on seeded weights, for comparing a GPU with the CPU before it is trusted."""

import math
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.synthetic import k3_config
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.model.binding import Template
from deltafin.model.builtin import BuiltinLayers
from deltafin.model.routing import Routes
from deltafin.model.state import SharedCall, StateMemory, begin_call
from deltafin.storage.experts import Expert
from deltafin.storage.meter import Meter

LAYER = 1  # KDA and MoE, like most


class Trial:
    """Call it with a backend for the layer's output on one token. Later calls reuse the weights, so can be timed."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        self._config = config or ModelConfig.parse(k3_config())
        self._weights: weakref.WeakKeyDictionary[Backend, _SeededLayer] = weakref.WeakKeyDictionary()

    def __call__(self, backend: Backend) -> Tensor:
        config = self._config
        if backend not in self._weights:
            self._weights[backend] = _SeededLayer(config, weakref.proxy(backend))
        layer = self._weights[backend]
        call = SharedCall([begin_call(layer.state, [1], backend, layer.memory)], [1])
        with torch.inference_mode():
            return layer.template.run(LAYER, layer, call, layer.hidden, layer.blocks)[0]


class _SeededLayer:
    """To stay small, all matrices are views of one random buffer, and all experts of another."""

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        self._config, self._backend, self._meter = config, backend, Meter()
        self._random = np.random.default_rng(0)
        specs = layout.unit_specs(config, LAYER)
        self._shapes = {spec.key: spec.shape for spec in specs if spec.role is not Role.VECTOR}
        self._vectors = {spec.key: self._normal(*spec.shape) / 2 for spec in specs if spec.role is Role.VECTOR}

        bf16 = self._random.integers(0, 1 << 16, max(math.prod(shape) for shape in self._shapes.values()), np.uint16)
        bf16 &= 0x80FF
        bf16 |= 0x3C00  # either sign, between 1/128 and 1/32
        self._spine = self._on_device(bf16.view(np.uint8))
        packed_bytes = config.expert_width * config.expert_latent // 2
        self._codes = self._on_device(self._random.integers(0, 256, packed_bytes + 16384 * config.experts, np.uint8))
        self._scales = self._on_device(self._random.integers(119, 122, packed_bytes // 16, np.uint8))

        self.hidden, self.blocks = self._normal(1, config.hidden_size), self._normal(1, 2, config.hidden_size)
        self.memory = StateMemory(config, backend)
        self.state = self.memory.empty_states[LAYER]
        self.template = Template(BuiltinLayers(config), config, LAYER, backend, self._meter)

    def vectors(self) -> dict[str, Tensor]:
        return self._vectors

    def matmul(self, x: Tensor, key: str) -> Tensor:
        return self.apply(key, lambda matrix: self._backend.matmul(x, matrix))

    def apply(self, key: str, operation: Callable[[Matrix], Tensor]) -> Tensor:
        rows, columns = self._shapes[key]
        return operation(Matrix(Format.BF16, rows, columns, self._spine[: 2 * rows * columns]))

    def routed(self, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        self._routes = Routes(chosen.cpu().numpy())

    def mix_experts(self, x: Tensor, shares: Tensor) -> Tensor:
        def for_each_expert(use: Callable[[int, Expert], None]) -> None:
            for number in np.unique(self._routes.chosen).tolist():
                use(number, self._expert(number))

        situ = Situ(self._config.situ_beta, self._config.situ_linear_beta)
        return self._routes.mix(self._backend, self._meter, for_each_expert, x, shares, situ)

    def _expert(self, number: int) -> Expert:
        codes = self._codes[16384 * number :][: 16 * len(self._scales)]
        gate, down, up = (
            Matrix(Format.MXFP4, m.rows, m.columns, codes, self._scales) for m in layout.expert_matrices(self._config)
        )
        return Expert(gate, up, down)

    def _normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(self._backend.device)

    def _on_device(self, data: np.ndarray) -> Tensor:
        return self._backend.device_buffer(len(data)).copy_(torch.from_numpy(data))
