"""Decode with every weight in memory, against the time of a token's matmuls alone.

The floor is independent of the engine: one call to the backend for each matrix that a token uses, whole, on
buffers of its own and with nothing between the calls. Each round times the floor and then the engine, once for
each layer class. The ratio is the worse class's.
"""

import contextlib
import statistics
import time

import numpy as np
import torch

from deltafin.bench.findings import Findings, median_ratio
from deltafin.bench.runner import Run, Runner, decode_figures
from deltafin.bench.workbench import Workbench, model_bytes, require_memory, token_bytes
from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.weights import Span, Weights
from deltafin.kernels.backend import Backend, Matrix, Situ


def measure(bench: Workbench) -> Findings:
    needed = token_bytes(bench.config, bench.settings.spine)
    require_memory(model_bytes(bench.config, bench.settings.spine) + needed)
    figures: dict[str, object] = {"weights_gb_per_token": needed / 1e9}
    ratios = []
    for modeling in bench.layer_classes:
        floors, runs = _rounds(bench, modeling)
        ratios.append(median_ratio(floors, [run.token_s for run in runs]))
        figures[modeling] = {"floor_ms": [1e3 * s for s in floors], **decode_figures(runs), "of_floor": ratios[-1]}
    return Findings(figures, {"resident_decode_of_floor": min(ratios)})


def _rounds(bench: Workbench, modeling: str) -> tuple[list[float], list[Run]]:
    """The floor is loaded after the engine and freed with it, so that no engine counts it against its budget."""
    floors, runs = [], []
    with contextlib.closing(Runner(bench.installed(modeling=modeling))) as runner:
        bench.require_whole(runner.engine.plan)
        runner.decode(bench.prompt(bench.sizes.prefill_tokens), 1)  # pins the spine, and fills the expert cache
        floor = Floor(runner.engine.weights, runner.engine.model.backend)
        for _ in bench.sizes.rounds(f"Resident decode, {modeling}", 15):
            floors.append(statistics.fmean(floor.seconds() for _ in range(bench.sizes.resident_tokens)))
            runs.append(runner.decode(bench.prompt(1), bench.sizes.resident_tokens))
    return floors, runs


class Floor:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        config = weights.config
        self._backend = backend
        self._situ = Situ(config.situ_beta, config.situ_linear_beta)
        self._matrices = [
            Matrix(t.format, t.spec.shape[0], t.spec.shape[1], _load(backend, Span(t.path, t.offset, t.nbytes)))
            for unit in layout.units(config)
            for t in weights.tensors(unit)
            if t.spec.role in (Role.MATRIX, Role.ROUTER)
        ]
        spans = [
            weights.locate_expert(layer, n) for layer in config.moe_layers for n in range(config.experts_per_token)
        ]
        self._experts = [
            [
                Matrix(
                    Format.MXFP4,
                    m.rows,
                    m.columns,
                    data[m.packed_offset : m.scale_offset],
                    data[m.scale_offset : m.end],
                )
                for m in layout.expert_matrices(config)
            ]
            for data in (_load(backend, span) for span in spans if span)
        ]
        every = [*self._matrices, *self._experts[0]]
        self._inputs = {m.columns: torch.randn(1, m.columns).to(backend.device) for m in every}
        self._outputs = {m.rows: torch.empty(1, m.rows, device=backend.device) for m in every}

    def seconds(self) -> float:
        backend = self._backend
        backend.synchronize()
        started = time.perf_counter()
        for matrix in self._matrices:
            backend.matmul(self._inputs[matrix.columns], matrix, self._outputs[matrix.rows])
        for gate, down, up in self._experts:
            backend.expert(self._inputs[gate.columns], gate, up, down, self._situ, self._outputs[down.rows])
        backend.synchronize()
        return time.perf_counter() - started


def _load(backend: Backend, span: Span) -> torch.Tensor:
    stored = np.fromfile(span.path, np.uint8, span.length, offset=span.offset)
    return backend.device_buffer(span.length).copy_(torch.from_numpy(stored))
