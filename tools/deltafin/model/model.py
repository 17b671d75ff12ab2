"""The loaded model: the embedding, the layers and the head over their storage. It holds no sequence."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.errors import DeltafinError, DeviceAborted
from deltafin.kernels.backend import Backend
from deltafin.model.binding import Calls, LayerClass, LayerContext, LayerResult, Stream, Template
from deltafin.model.routing import LocalRunner, MakeRunner, Predictor
from deltafin.model.state import StateMemory
from deltafin.settings import Settings
from deltafin.storage.drive import Drive
from deltafin.storage.experts import Experts
from deltafin.storage.plan import LONG_PASS, MAX_DRAFT_PASS
from deltafin.storage.sizes import layer_token_bytes
from deltafin.storage.spine import Embedding, Spine, read_vectors

T = TypeVar("T")
MOST_ABORTS = 5  # of one piece of work
ROUTER = "block_sparse_moe.gate.weight"
ROUTER_BIAS = "block_sparse_moe.gate.e_score_correction_bias"


class Model:
    def __init__(
        self,
        drive: Drive,
        backend: Backend,
        layer_class: LayerClass,
        settings: Settings,
        make_runner: MakeRunner = LocalRunner,
    ) -> None:
        self.config = config = drive.weights.config.routed_to(settings.experts)
        self.backend = backend
        self.meter = drive.meter
        self.memory = StateMemory(config, backend)
        self.spine = Spine(drive, backend, settings.preload)
        self.experts = Experts(drive, backend)
        self.runner = make_runner(self.experts, drive, backend)
        self.predictor = Predictor(backend, config.experts_per_token) if settings.prefetch else None
        self._token_bytes = layer_token_bytes(config)
        self._head_unit = layout.head_unit(config)
        units = (read_vectors(drive.reader, drive.weights.tensors(unit)) for unit in range(self._head_unit + 1))
        self.vectors = [{t.spec.key: backend.from_numpy(values) for t, values in unit.items()} for unit in units]
        (table,) = drive.weights.tensors(layout.embedding_unit(config))
        self._embedding = Embedding(table, drive.reader, drive.library)
        self.empty_states = self.retry_on_gpu_abort(self.memory.empty_states)  # all sequences start from these
        context = LayerContext(config, backend, self.meter, self.spine, self.runner, self.predictor)
        by_shape: dict[object, Template] = {}
        self.templates = []
        for layer in range(config.layers):
            kind = (layer in config.mla_layers, layer in config.moe_layers, config.is_indexed(layer))
            shape = kind if settings.templates else layer
            if shape not in by_shape:
                by_shape[shape] = layer_class.template(context, layer)
            self.templates.append(by_shape[shape])

    def embed(self, token_ids: Sequence[int], features: Mapping[int, Tensor] = {}) -> Stream:
        """The residual stream before layer 0, which has no blocks yet.

        `features` are pictures' rows in RAM, by the first row that each replaces.
        """
        rows = torch.from_numpy(self._embedding.rows(token_ids))
        for first, replacement in features.items():
            rows[first : first + len(replacement)] = replacement
        hidden = self.backend.to_device(rows)
        return hidden, hidden.new_empty(len(token_ids), 0, self.config.hidden_size)

    def run_layer(self, layer: int, calls: Calls, stream: Stream, certain_rows: list[int]) -> LayerResult:
        """`certain_rows` are those that are no draft, the latest first: their experts are the ones to cache."""
        tokens = stream[0].shape[0]
        self.backend.reuse_memory(tokens * self._token_bytes)
        if self.predictor is not None and tokens <= MAX_DRAFT_PASS:
            self._prefetch(layer, self.predictor)
        elif tokens >= LONG_PASS and layer in self.config.moe_layers:  # it will need most of them
            self.experts.prefetch(layer, range(self.config.experts_in(layer)))
        vectors, matrices = self.vectors[layer], self.spine.matrices[layer]
        return self.templates[layer].run(layer, vectors, matrices, calls, stream, certain_rows)

    def logits(self, stream: Stream, rows: list[int]) -> np.ndarray:
        self.backend.reuse_memory(0)
        hidden, blocks = stream
        if rows != list(range(len(hidden))):
            index = self.backend.to_device(torch.tensor(rows))
            hidden, blocks = hidden.index_select(0, index), blocks.index_select(0, index)
        unit, eps = self._head_unit, self.config.norm_eps
        vectors = self.vectors[unit]
        score_weight = vectors["model.output_attn_res_norm.weight"] * vectors["model.output_attn_res_proj.weight"][0]
        x = self.backend.mix([blocks, hidden[:, None]], score_weight, eps)
        x = self.backend.rms_norm(x, vectors["model.norm.weight"], eps)
        return self.backend.to_host(self.spine.matmul(x, self.spine.matrices[unit]["lm_head.weight"])).numpy()

    def retry_on_gpu_abort(self, work: Callable[..., T], *arguments: object) -> T:
        """The result of `work`, once the device has proved that all of it ran. See `attempts`."""
        for attempt in self.attempts():
            with attempt:
                result = work(*arguments)
        return result

    def attempts(self) -> Iterator[contextlib.AbstractContextManager[None]]:
        """`for attempt in model.attempts(): with attempt: ...` runs the block again if macOS aborts the GPU's work.

        So the block must not change what it starts from. All that the engine asks of the device goes through here.
        """
        succeeded = False

        @contextlib.contextmanager
        def attempt() -> Iterator[None]:
            nonlocal succeeded
            try:
                try:
                    yield
                finally:  # also after an error, which the stale values of an abort may have caused
                    self.backend.confirm()
                self.spine.confirm_pins()
                succeeded = True
            except DeviceAborted:
                self.abandon_reads()
                self.spine.drop_unconfirmed_pins()
                self.experts.clear()
                self.backend.recover()

        for _ in range(MOST_ABORTS):
            yield attempt()
            if succeeded:
                return
        raise DeltafinError(
            "macOS keeps aborting the GPU's work, even in the smallest pieces; "
            "close other programs that use the GPU, or set K3_DEV=cpu."
        )

    def abandon_reads(self) -> None:
        """After a layer that did not finish."""
        self.backend.reuse_memory(0)
        self.runner.reset()
        self.spine.reset()

    def _prefetch(self, layer: int, predictor: Predictor) -> None:
        """Only a pinned layer leaves the drive idle, and only its router is at hand this early."""
        if layer not in self.config.moe_layers or self.experts.holds_all(layer):
            return
        if self.spine.is_pinned(router := self.spine.matrices[layer][ROUTER]):
            bias = self.vectors[layer][ROUTER_BIAS]
            self.experts.prefetch(layer, predictor.guess(layer, lambda x: self.spine.matmul(x, router), bias))
