"""Decode with every weight in memory, against the time of a token's matmuls alone.

The floor is independent of the engine: one call to the backend for each matrix that a token uses, whole, on
buffers of its own and with nothing between the calls. Each round times the floor and then the engine, once for
each layer class. The ratio is the worse class's.
"""

import contextlib
import statistics
import time

import torch

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import ExpertFormat, Format, Role
from deltafin.checkpoint.weights import Span, StoredTensor, Weights
from deltafin.host import READ_PIECE_BYTES
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.storage.drive import Reader, window_bytes
from deltafin_bench.findings import Findings, by_round, worst
from deltafin_bench.mapped import REPAIR
from deltafin_bench.runner import Run, Runner, decode_figures
from deltafin_bench.workbench import Workbench, model_bytes, require_memory, token_bytes


def measure(bench: Workbench) -> Findings:
    needed = token_bytes(bench.config, bench.spine)
    require_memory(model_bytes(bench.config, bench.spine) + needed)
    figures: dict[str, object] = {"weights_gb_per_token": needed / 1e9}
    ratios = []
    for modeling in bench.layer_classes:
        floors, runs = _rounds(bench, modeling)
        ratios.append(by_round(floors, [run.token_s for run in runs]))
        of_floor = statistics.median(ratios[-1])
        figures[modeling] = {"floor_ms": [1e3 * s for s in floors], **decode_figures(runs), "of_floor": of_floor}
    return Findings(figures, {"resident_decode_of_floor": worst(ratios)})


def _rounds(bench: Workbench, modeling: str) -> tuple[list[float], list[Run]]:
    """The floor is loaded after the engine and freed with it, so that no engine counts it against its budget."""
    floors, runs = [], []
    with contextlib.closing(Runner(bench.installed(modeling=modeling))) as runner:
        bench.require_whole(runner.engine.plan)
        runner.load(bench.prompt(bench.sizes.loading_tokens))
        floor = Floor(runner.engine.weights, runner.engine.model.backend)
        for _ in bench.sizes.rounds(f"Resident decode, {modeling}", 15):
            floors.append(statistics.fmean(floor.seconds() for _ in range(bench.sizes.resident_tokens)))
            runs.append(runner.decode(bench.prompt(1), bench.sizes.resident_tokens))
    return floors, runs


class Floor:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        config, load = weights.config, _Loader(backend)
        self._backend = backend
        self._situ = Situ(config.situ_beta, config.situ_linear_beta)
        self._matrices = [
            matrix
            for unit in layout.units(config)
            for tensor in weights.tensors(unit)
            if tensor.spec.role in (Role.MATRIX, Role.ROUTER)
            for matrix in _matrices(load, tensor)
        ]
        self._experts = [
            _expert(load(span), weights.expert_format(layer))
            for layer in config.moe_layers
            for expert in range(config.experts_per_token)
            if (span := weights.locate_expert(layer, expert))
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


def _matrices(load: "_Loader", tensor: StoredTensor) -> list[Matrix]:
    """The tensor whole or, if it is packed, as its blocks, which cannot be joined."""
    data = load(Span(tensor.path, tensor.offset, tensor.nbytes))
    if tensor.format is not Format.PACKED:
        return [Matrix(tensor.format, tensor.spec.shape[0], tensor.columns, data)]
    parts = data.split([block.span.length for block in tensor.blocks])
    return [Matrix(b.format, b.rows, b.columns, part) for b, part in zip(tensor.blocks, parts, strict=True)]


def _expert(data: torch.Tensor, stored_as: ExpertFormat) -> list[Matrix]:
    """Its gate, down and up matrices."""
    return [
        Matrix(m.format, m.rows, m.columns, data[m.offset : m.scale_offset], data[m.scale_offset : m.end])
        for m in stored_as.matrices
    ]


class _Loader:
    """Through one buffer and past the page cache, because touching fresh memory is slower than the drive."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reader = Reader(lambda data: 0, REPAIR)
        self._buffer = host.aligned_buffer(window_bytes(READ_PIECE_BYTES))

    def __call__(self, span: Span) -> torch.Tensor:
        data = self._backend.device_buffer(span.length)
        for start in range(0, span.length, READ_PIECE_BYTES):
            piece = Span(span.path, span.offset + start, min(READ_PIECE_BYTES, span.length - start))
            data[start : start + piece.length].copy_(torch.from_numpy(self._reader.read(piece, self._buffer)))
        return data
