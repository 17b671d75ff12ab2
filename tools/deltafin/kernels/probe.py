"""The first-use check of a GPU: each operation is compared with the CPU's, and matmuls and a layer are timed.

The inputs are seeded, have K3's shapes, and are built alike on any backend. The benchmark uses them too.
"""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import BLOCK_BYTES, ESCAPE_BYTES, GROUP, Format, matrix_format
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.kernels.gpu import NARROW_TOKENS, GpuBackend
from deltafin.kernels.native import Library
from deltafin.settings import SpineKind

FASTER = 1.15  # a smaller difference between two timings may be noise
# Largest differences from the CPU, as a share of the largest value.
OPERATION_BOUND = 2e-5
LAYER_BOUND = 1e-3
FP16_BOUND = 5e-3
DECODE_ROUNDS = 3
IDLE_S = 1.5  # a GPU that has waited for a second has slowed its clock, and macOS has unwired its memory
SITU = Situ(4.0, 25.0)
SPINE_FORMATS = [matrix_format(kind) for kind in SpineKind]
MATMULS = {each: f"{each.name.lower()} matmul" for each in SPINE_FORMATS} | {Format.MXFP4: "MXFP4 matmul"}

CheckLayer = Callable[[Backend, int], Tensor]  # runs one whole streamed layer on so many tokens
Step = Callable[[int], list[Tensor]]  # runs an operation on its first n tokens; its first result has a row for each


@dataclass(frozen=True)
class Shapes:
    tokens: int = 7
    hidden: int = 7168
    dense_width: int = 33792
    block_bytes: int = BLOCK_BYTES
    expert_latent: int = 3584
    expert_width: int = 3072
    experts: int = 896
    mixed: int = 9  # vectors in an AttnRes mix
    heads: int = 96
    head_dim: int = 128
    rope_dim: int = 64
    kv_rank: int = 512
    context: int = 1100
    prefill_tokens: int = 256  # of the layer's trial
    race_tokens: int = 256  # of the matmuls' race


class SeededInputs:
    """A stream of seeded tensors on a backend's device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int, spread: float = 1.0) -> Tensor:
        return self.backend.from_numpy(self._random.standard_normal(shape, dtype=np.float32) * np.float32(spread))

    def matrix(self, stored_as: Format, rows: int, columns: int, offset: int = 0) -> Matrix:
        """Weights of about 0.03."""
        data = self._random.integers(0, 256, (rows, stored_as.row_bytes(columns)), np.uint8)
        return self.uploaded(stored_as, rows, columns, _modest_block(stored_as, data, columns), offset)

    def uploaded(self, stored_as: Format, rows: int, columns: int, block: np.ndarray, offset: int = 0) -> Matrix:
        """A block's bytes, from `offset` in a host buffer as when it is streamed. MXFP4's scales follow its rows."""
        stored = self.backend.host_buffer(offset + block.size)[offset:]
        stored[:] = block
        data = self.backend.upload(stored)
        self.backend.finish_reading()
        if stored_as is not Format.MXFP4:
            return Matrix(stored_as, rows, columns, data)
        return Matrix(stored_as, rows, columns, data[: rows * columns // 2], data[rows * columns // 2 :])


def _modest_block(stored_as: Format, data: np.ndarray, columns: int) -> np.ndarray:
    """A block of small, finite weights, made by overwriting the exponents in rows of random bytes."""
    groups, after_rows = math.ceil(columns / GROUP), np.empty(0, np.uint8)
    if stored_as is Format.BF16:
        data[:, 1::2] = data[:, 1::2] & 0x81 | 0x3C
    elif stored_as is Format.PACKED:
        tops, escaping = 96 * groups, data[::4]  # the first group of every fourth row escapes
        data[:, tops:] = 0x3D
        escaping[:, tops] = 128
        after_rows = _modest_block(Format.BF16, np.resize(data, (len(escaping), ESCAPE_BYTES)), GROUP)
        escaping[:, :4] = np.arange(len(escaping), dtype="<u4")[:, None].view(np.uint8)
    elif stored_as is Format.MXFP4:
        after_rows = 118 + data[:, : columns // MXFP4_GROUP].ravel() % 5
    else:
        data[:, 1 - 2 * groups :: 2] = 0x39  # each scale's high byte
    return np.concatenate([data.ravel(), after_rows])


def matmul(stored_as: Format, inputs: SeededInputs, s: Shapes) -> Step:
    """A block of the commonest width, and some of the longest rows, at the worst alignment that a file can give."""
    rows = s.block_bytes // stored_as.row_bytes(s.hidden)
    block, long = inputs.matrix(stored_as, rows, s.hidden), inputs.matrix(stored_as, 37, s.dense_width, offset=2)
    x, y = inputs.floats(s.tokens, s.hidden), inputs.floats(s.tokens, s.dense_width)
    return lambda n: [inputs.backend.matmul(x[:n], block), inputs.backend.matmul(y[:n], long)]


def expert_matmuls(inputs: SeededInputs, s: Shapes) -> Step:
    up = inputs.matrix(Format.MXFP4, s.expert_width, s.expert_latent)
    down = inputs.matrix(Format.MXFP4, s.expert_latent, s.expert_width, offset=2)
    x = inputs.floats(s.tokens, s.expert_latent)
    return lambda n: [inputs.backend.matmul(inputs.backend.matmul(x[:n], up), down)]


def situ(inputs: SeededInputs, s: Shapes) -> Step:
    gate, up = inputs.floats(s.tokens, s.expert_width, spread=30), inputs.floats(s.tokens, s.expert_width, spread=300)
    return lambda n: [inputs.backend.situ(gate[:n], up[:n], SITU)]


def rowwise(operation: str, inputs: SeededInputs, s: Shapes) -> Step:
    x = inputs.floats(s.tokens, s.mixed, s.hidden if operation == "row_sum" else s.experts, spread=30)
    return lambda n: [getattr(inputs.backend, operation)(x[:n])]


def rms_norm(inputs: SeededInputs, s: Shapes) -> Step:
    x, weight = inputs.floats(s.tokens, s.hidden), inputs.floats(s.hidden)
    return lambda n: [inputs.backend.rms_norm(x[:n], weight, 1e-5)]


def weighted_sum(inputs: SeededInputs, s: Shapes) -> Step:
    weights, vectors = inputs.floats(s.tokens, s.mixed), inputs.floats(s.tokens, s.mixed, s.hidden)
    return lambda n: [inputs.backend.weighted_sum(weights[:n], vectors[:n])]


def conv(inputs: SeededInputs, s: Shapes) -> Step:
    x, weight = inputs.floats(3 + s.tokens, s.heads * s.head_dim), inputs.floats(s.heads * s.head_dim, 4)
    return lambda n: [inputs.backend.conv(x[: 3 + n], weight)]


def kda(inputs: SeededInputs, s: Shapes) -> Step:
    raw = [inputs.floats(s.tokens, s.heads, s.head_dim) for _ in "qkvg"] + [inputs.floats(s.tokens, s.heads)]
    gate = inputs.floats(s.heads), inputs.floats(s.heads * s.head_dim), -5.0
    state, after = (inputs.floats(s.heads, s.head_dim, s.head_dim) for _ in range(2))
    return lambda n: [inputs.backend.kda([x[:n] for x in raw], gate, state, after), after]


def attention(inputs: SeededInputs, s: Shapes) -> Step:
    every = [inputs.matrix(stored_as, s.heads * 2 * s.head_dim, s.kv_rank) for stored_as in SPINE_FORMATS]
    q = inputs.floats(s.tokens, s.heads, s.head_dim + s.rope_dim)
    latents, scale = inputs.floats(s.context + s.tokens, s.kv_rank + s.rope_dim), q.shape[2] ** -0.5
    return lambda n: [inputs.backend.latent_attention(q[:n], kv_b, latents[: s.context + n], scale) for kv_b in every]


# The names are those of the trials in the probe's record.
CASES: dict[str, Callable[[SeededInputs, Shapes], Step]] = {
    **{MATMULS[stored_as]: partial(matmul, stored_as) for stored_as in SPINE_FORMATS},
    MATMULS[Format.MXFP4]: expert_matmuls,
    "situ": situ,
    **{operation: partial(rowwise, operation) for operation in ("sigmoid", "row_sum", "softmax")},
    "rms_norm": rms_norm,
    "weighted_sum": weighted_sum,
    "conv": conv,
    "kda": kda,
    "attention": attention,
}


@dataclass(frozen=True)
class ProbeResult:
    fault: str | None = None  # as a clause: "differs from ..."
    seconds: float = 0.0
    rival_seconds: float = 0.0  # of the other way to do the same

    @property
    def faster(self) -> bool:
        return FASTER * self.seconds < self.rival_seconds

    @property
    def share_of_rival(self) -> float:
        """The speed as a share of the rival's, or 0 if no time is on record."""
        return self.rival_seconds / self.seconds if self.seconds else 0.0


def best_seconds(backend: Backend, work: Callable[[], object], calls: int = 4, rounds: int = 3) -> float:
    """The best time of one call. Several are queued together, as in a layer, so that they share one wait."""
    best = math.inf
    for _ in range(rounds):
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        backend.confirm()
        best = min(best, (time.perf_counter() - start) / calls)
    return best


def stored_bytes(weights: Matrix) -> int:
    return len(weights.data) + (0 if weights.scales is None else len(weights.scales))


def _layer_seconds(backend: Backend, work: Callable[[], object], from_idle: bool) -> float:
    if not from_idle:
        return best_seconds(backend, work, calls=1, rounds=1)
    times = []
    for _ in range(DECODE_ROUNDS):
        time.sleep(IDLE_S)
        times.append(best_seconds(backend, work, calls=1, rounds=1))
    return statistics.median(times)


@dataclass(frozen=True)
class GpuProbe:
    """Each method runs one trial."""

    gpu: GpuBackend
    shapes: Shapes

    def shared_memory(self) -> ProbeResult:
        """Read a file into one buffer again and again, as the ring does, and see that the GPU sees each version."""
        gpu, nbytes = self.gpu, self.shapes.block_bytes
        block, random = gpu.host_buffer(nbytes + 2)[2:], np.random.default_rng(0)
        with tempfile.TemporaryFile(buffering=0) as file:
            for _ in range(3):
                written = random.integers(0, 256, nbytes, np.uint8)
                file.seek(0)
                file.write(written.data)
                file.seek(0)
                file.readinto(block.data)
                seen = torch.bitwise_not(gpu.upload(block))
                gpu.finish_reading()
                block[:] = 0
                if not np.array_equal(gpu.to_host(seen).numpy(), ~written):
                    return ProbeResult("showed the GPU other bytes than were read")
        return ProbeResult()

    def operation(self, name: str) -> ProbeResult:
        gpu, tokens = self.gpu, self.shapes.tokens
        references = CASES[name](SeededInputs(gpu.cpu), self.shapes)(tokens)
        step = CASES[name](SeededInputs(gpu), self.shapes)
        results = step(tokens)
        if fault := self._difference(results, references, OPERATION_BOUND):
            return ProbeResult(fault)
        if not torch.equal(gpu.to_host(step(1)[0]), gpu.to_host(results[0][:1])):
            return ProbeResult("gives a token other bits alone than among others")
        return ProbeResult()

    def race(self, stored_as: Format) -> ProbeResult:
        """A prompt's matmul, whose tokens must keep their bits in every tile and at every place in one.

        Its rival is torch's own matmul, on weights that are fp32 already. The times are for each stored byte and token.
        """
        gpu, tokens, inputs = self.gpu, self.shapes.race_tokens, SeededInputs(self.gpu)
        x, weights = self._block(inputs, stored_as, tokens)
        product = gpu.matmul(x, weights)
        reference = gpu.cpu.matmul(*self._block(SeededInputs(gpu.cpu), stored_as, tokens))
        if fault := self._difference([product], [reference], OPERATION_BOUND):
            return ProbeResult(fault)
        for part in (slice(-1, None), slice(1, 1 + NARROW_TOKENS), slice(2, 3 + NARROW_TOKENS), slice(3, None)):
            if not torch.equal(gpu.to_host(gpu.matmul(x[part], weights)), gpu.to_host(product[part])):
                return ProbeResult("gives a token other bits in a shorter pass")
        dense = inputs.floats(weights.rows, weights.columns)
        rivals = partial(gpu.matmul, x, weights), partial(torch.mm, x, dense.T)
        return ProbeResult(None, *(best_seconds(gpu, work) / (tokens * stored_bytes(weights)) for work in rivals))

    def streamed(self, stored_as: Format) -> ProbeResult:
        """One token's matmul, with the upload and the wait that each streamed block has. The time is for each byte."""
        gpu = self.gpu
        x, weights = self._block(SeededInputs(gpu), stored_as, 1)
        slot = gpu.host_buffer(stored_bytes(weights))

        def multiply() -> None:
            gpu.upload(slot)
            gpu.matmul(x, weights)
            gpu.finish_reading()

        return ProbeResult(None, best_seconds(gpu, multiply) / len(slot))

    def packing(self, library: Library) -> ProbeResult:
        """The packed spine shares the bf16 one's saved states, so it must give that one's very bits."""
        gpu, s, inputs = self.gpu, self.shapes, SeededInputs(self.gpu)
        shape = s.heads * 2 * s.head_dim, s.kv_rank
        bits = (np.random.default_rng(0).normal(0, 0.03, shape).astype(np.float32).view(np.uint32) >> 16).astype("<u2")
        bits[::5, -1] = 0  # which makes its group escape
        x, q = inputs.floats(s.tokens, s.kv_rank), inputs.floats(s.tokens, s.heads, s.head_dim + s.rope_dim)
        latents = inputs.floats(s.context + s.tokens, s.kv_rank + s.rope_dim)

        def results(stored_as: Format, block: np.ndarray) -> list[Tensor]:
            weights = inputs.uploaded(stored_as, *shape, block)
            products = gpu.matmul(x[:1], weights), gpu.matmul(x, weights)
            return [gpu.to_host(each) for each in (*products, gpu.latent_attention(q, weights, latents, 0.1))]

        plain = results(Format.BF16, bits.ravel().view(np.uint8))
        packed = results(Format.PACKED, library.encode(Format.PACKED, bits))
        if not all(map(torch.equal, plain, packed)):
            return ProbeResult("gives other bits than its bf16 arithmetic")
        return ProbeResult()

    def layer(self, check_layer: CheckLayer, tokens: int) -> ProbeResult:
        """Its rival is the CPU. One token is timed from idle, since decoding waits for the drive in each layer."""
        gpu, from_idle = self.gpu, tokens == 1
        on_gpu, on_cpu = partial(check_layer, gpu, tokens), partial(check_layer, gpu.cpu, tokens)
        if fault := self._difference([on_gpu()], [on_cpu()], LAYER_BOUND):
            return ProbeResult(fault)
        return ProbeResult(None, _layer_seconds(gpu, on_gpu, from_idle), _layer_seconds(gpu.cpu, on_cpu, from_idle))

    def fp16(self, tokens: int) -> ProbeResult:
        """Its rivals are the exact matmuls."""
        gpu, shapes = self.gpu, replace(self.shapes, tokens=tokens)
        seconds = exact_seconds = 0.0
        for name in MATMULS.values():
            references = CASES[name](SeededInputs(gpu.cpu), shapes)(tokens)
            step = partial(CASES[name](SeededInputs(gpu), shapes), tokens)
            gpu.use_fp16_from(1)
            if fault := self._difference(step(), references, FP16_BOUND):
                return ProbeResult(fault)
            seconds += best_seconds(gpu, step)
            gpu.use_fp16_from(None)
            exact_seconds += best_seconds(gpu, step)
        return ProbeResult(None, seconds, exact_seconds)

    def _block(self, inputs: SeededInputs, stored_as: Format, tokens: int) -> tuple[Tensor, Matrix]:
        """Inputs, and one matrix of an expert or about one block of the spine."""
        columns = self.shapes.expert_latent if stored_as is Format.MXFP4 else self.shapes.hidden
        return inputs.floats(tokens, columns), inputs.matrix(stored_as, self.shapes.expert_width, columns)

    def _difference(self, results: list[Tensor], references: list[Tensor], bound: float) -> str | None:
        for result, reference in zip(results, references, strict=True):
            error = float((self.gpu.to_host(result) - reference).abs().max() / reference.abs().max())
            if not error <= bound:
                return f"differs from the CPU by {error:.1e} (the bound is {bound:.0e})"
        return None
