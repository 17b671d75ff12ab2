"""The loaded model: the embedding, the layers and the head over their storage. It holds no sequence."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.model.binding import LayerClass, Template
from deltafin.model.builtin import mix
from deltafin.model.routing import Predictor, Routes
from deltafin.model.state import SharedCall, StateMemory
from deltafin.settings import Settings
from deltafin.storage.drive import Drive
from deltafin.storage.experts import Experts
from deltafin.storage.plan import MAX_DRAFT_PASS
from deltafin.storage.spine import Spine
from deltafin.storage.vectors import Embedding, read_vectors

ROUTER = "block_sparse_moe.gate.weight"
ROUTER_BIAS = "block_sparse_moe.gate.e_score_correction_bias"
Stream = tuple[Tensor, Tensor]  # the residual stream: hidden [tokens, hidden], AttnRes blocks [tokens, n, hidden]
RouteObserver = Callable[[int, np.ndarray, Tensor], None]  # layer, experts [tokens, k], their weights


class Model:
    def __init__(self, drive: Drive, backend: Backend, layer_class: LayerClass, settings: Settings) -> None:
        self.config = config = drive.weights.config
        self.backend = backend
        self.meter = drive.meter
        self.memory = StateMemory(config, backend)
        self.spine = Spine(drive, backend, settings.preload)
        self.experts = Experts(drive, backend)
        self.predictor = Predictor(backend, config.experts_per_token) if settings.prefetch else None
        self.vectors = [
            {key: torch.from_numpy(values).to(backend.device) for key, values in unit.items()}
            for unit in read_vectors(drive)
        ]
        self._embedding = Embedding(drive)
        by_shape: dict[object, Template] = {}
        self.templates = []
        for layer in range(config.layers):
            shape = (layer in config.mla_layers, layer in config.moe_layers) if settings.templates else layer
            if shape not in by_shape:
                by_shape[shape] = Template(layer_class, config, layer, backend, self.meter)
            self.templates.append(by_shape[shape])

    def embed(self, token_ids: Sequence[int]) -> Stream:
        """The residual stream before layer 0, which has no blocks yet."""
        hidden = torch.from_numpy(self._embedding.rows(token_ids)).to(self.backend.device)
        return hidden, hidden.new_empty(len(token_ids), 0, self.config.hidden_size)

    def run_layer(
        self, layer: int, call: SharedCall, stream: Stream, certain_rows: Sequence[int], observe: RouteObserver
    ) -> Stream:
        """`certain_rows` are those that are no draft, the latest first: their experts are the ones to cache."""
        hidden, blocks = stream
        if len(hidden) <= MAX_DRAFT_PASS:
            self._prefetch(layer)
        return self.templates[layer].run(layer, _StoredLayer(self, layer, certain_rows, observe), call, hidden, blocks)

    def logits(self, hidden: Tensor, blocks: Tensor) -> np.ndarray:
        unit, eps = layout.head_unit(self.config), self.config.norm_eps
        vectors = self.vectors[unit]
        score_weight = vectors["model.output_attn_res_norm.weight"] * vectors["model.output_attn_res_proj.weight"][0]
        x = self.backend.rms_norm(
            mix(self.backend, blocks, hidden, score_weight, eps), vectors["model.norm.weight"], eps
        )
        return self.spine.matmul(x, self.spine.matrices[unit]["lm_head.weight"]).cpu().numpy()

    def abandon_reads(self) -> None:
        """After a layer that did not finish."""
        self.experts.reset()
        self.spine.reset()

    def _prefetch(self, layer: int) -> None:
        """Only a pinned layer leaves the drive idle, and only its router is at hand this early."""
        if self.predictor is None or layer not in self.config.moe_layers or self.experts.holds_all(layer):
            return
        if (router := self.spine.pinned(self.spine.matrices[layer][ROUTER])) is not None:
            self.experts.prefetch(layer, self.predictor.guess(layer, router, self.vectors[layer][ROUTER_BIAS]))


class _StoredLayer:
    """One layer's weights, for one call."""

    def __init__(self, model: Model, layer: int, certain_rows: Sequence[int], observe: RouteObserver) -> None:
        self._model = model
        self._layer = layer
        self._certain_rows = certain_rows
        self._observe = observe
        self._matrices = model.spine.matrices[layer]

    def vectors(self) -> dict[str, Tensor]:
        return self._model.vectors[self._layer]

    def matmul(self, x: Tensor, key: str) -> Tensor:
        return self._model.spine.matmul(x, self._matrices[key])

    def apply(self, key: str, operation: Callable[[Matrix], Tensor]) -> Tensor:
        results: list[Tensor] = []
        self._model.spine.for_each_block(self._matrices[key], lambda _, matrix: results.append(operation(matrix)))
        (result,) = results
        return result

    def routed(self, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        model = self._model
        self._routes = routes = Routes(chosen.cpu().numpy())
        model.experts.request(self._layer, *routes.by_recency(self._certain_rows))
        if model.predictor is not None:
            model.predictor.observe(self._layer, x, routes)
        self._observe(self._layer, routes.chosen, shares)

    def mix_experts(self, x: Tensor, shares: Tensor) -> Tensor:
        model = self._model
        situ = Situ(model.config.situ_beta, model.config.situ_linear_beta)
        return self._routes.mix(model.backend, model.meter, model.experts.for_each, x, shares, situ)
