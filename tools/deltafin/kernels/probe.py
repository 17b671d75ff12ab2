"""A GPU proves itself before it is trusted: each operation is compared with the CPU's, and a layer is timed too."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend
from deltafin.kernels.gpu import GpuBackend
from deltafin.kernels.native import Library
from deltafin.kernels.probe_cases import CASES, MATMULS, Inputs, Shapes
from deltafin.kernels.probe_record import DECODE, PACKING, PREFILL, Record, Trial

# Largest differences from the CPU, as a share of the largest value.
OPERATION_BOUND = 2e-5
LAYER_BOUND = 1e-3
FP16_BOUND = 5e-3
FP16_TOKENS = (1, 8, 64)
DECODE_ROUNDS = 3
IDLE_S = 1.5  # a GPU that has waited for a second has slowed its clock, and macOS has unwired its memory

CheckLayer = Callable[[Backend, int], Tensor]  # runs one whole streamed layer on so many tokens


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


def _cold_seconds(backend: Backend, work: Callable[[], object]) -> float:
    """The usual time of one call that follows a wait for the drive."""
    times = []
    for _ in range(DECODE_ROUNDS):
        time.sleep(IDLE_S)
        times.append(_warm_seconds(backend, work))
    return statistics.median(times)


def _warm_seconds(backend: Backend, work: Callable[[], object]) -> float:
    return best_seconds(backend, work, calls=1, rounds=1)


class Probe:
    """Each method gives the recorded result of a trial, or runs the trial."""

    def __init__(self, gpu: GpuBackend, record: Record, shapes: Shapes) -> None:
        self._gpu = gpu
        self._record = record
        self._shapes = shapes

    def shared_memory(self) -> Trial:
        return self._record.trial("shared memory", self._try_shared_memory)

    def operation(self, name: str) -> Trial:
        return self._record.trial(name, partial(self._try_operation, name))

    def packing(self, library: Library) -> Trial:
        """The packed spine shares the bf16 one's saved states, so it must give that one's very bits."""
        return self._record.trial(PACKING, partial(self._try_packing, library))

    def decode(self, check_layer: CheckLayer) -> Trial:
        """One token through a layer. Its rival is the CPU."""
        return self._record.trial(DECODE, partial(self._try_layer, check_layer, 1, _cold_seconds))

    def prefill(self, check_layer: CheckLayer) -> Trial:
        """A short prompt through a layer. Its rival is the CPU."""
        tokens = self._shapes.prefill_tokens
        return self._record.trial(PREFILL, partial(self._try_layer, check_layer, tokens, _warm_seconds))

    def fp16(self) -> dict[int, Trial]:
        """The matmuls by token count. Their rivals are the exact ones."""
        return {n: self._record.trial(f"fp16 for {n} tokens", partial(self._try_fp16, n)) for n in FP16_TOKENS}

    def _try_shared_memory(self) -> Trial:
        """Read a file into one buffer again and again, as the ring does, and see that the GPU sees each version."""
        gpu, nbytes = self._gpu, self._shapes.block_bytes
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
                    return Trial("showed the GPU other bytes than were read")
        return Trial()

    def _try_operation(self, name: str) -> Trial:
        gpu, tokens = self._gpu, self._shapes.tokens
        references = CASES[name](Inputs(gpu.cpu), self._shapes)(tokens)
        step = CASES[name](Inputs(gpu), self._shapes)
        results = step(tokens)
        if fault := self._difference(results, references, OPERATION_BOUND):
            return Trial(fault)
        if not torch.equal(gpu.to_host(step(1)[0]), gpu.to_host(results[0][:1])):
            return Trial("gives a token other bits alone than among others")
        return Trial()

    def _try_packing(self, library: Library) -> Trial:
        gpu, s, inputs = self._gpu, self._shapes, Inputs(self._gpu)
        shape = s.heads * 2 * s.head_dim, s.kv_rank
        bits = (np.random.default_rng(0).normal(0, 0.03, shape).astype(np.float32).view(np.uint32) >> 16).astype("<u2")
        bits[::5, -1] = 0  # which makes its group escape
        x, q = inputs.floats(s.tokens, s.kv_rank), inputs.floats(s.tokens, s.heads, s.head_dim + s.rope_dim)
        latents = inputs.floats(s.context + s.tokens, s.kv_rank + s.rope_dim)

        def results(stored_as: Format, block: np.ndarray) -> list[Tensor]:
            weights = inputs.uploaded(stored_as, *shape, block)
            products = (
                gpu.matmul(x[:1], weights),
                gpu.matmul(x, weights),
                gpu.latent_attention(q, weights, latents, 0.1),
            )
            return [gpu.to_host(product) for product in products]

        plain = results(Format.BF16, bits.ravel().view(np.uint8))
        packed = results(Format.PACKED, library.encode(Format.PACKED, bits))
        return Trial(None if all(map(torch.equal, plain, packed)) else "gives other bits than its bf16 arithmetic")

    def _try_layer(self, check_layer: CheckLayer, tokens: int, seconds: Callable[..., float]) -> Trial:
        gpu = self._gpu
        on_gpu, on_cpu = partial(check_layer, gpu, tokens), partial(check_layer, gpu.cpu, tokens)
        if fault := self._difference([on_gpu()], [on_cpu()], LAYER_BOUND):
            return Trial(fault)
        return Trial(None, seconds(gpu, on_gpu), seconds(gpu.cpu, on_cpu))

    def _try_fp16(self, tokens: int) -> Trial:
        gpu, shapes = self._gpu, replace(self._shapes, tokens=tokens)
        seconds = exact_seconds = 0.0
        for name in MATMULS.values():
            references = CASES[name](Inputs(gpu.cpu), shapes)(tokens)
            step = partial(CASES[name](Inputs(gpu), shapes), tokens)
            gpu.use_fp16_from(1)
            if fault := self._difference(step(), references, FP16_BOUND):
                return Trial(fault)
            seconds += best_seconds(gpu, step)
            gpu.use_fp16_from(None)
            exact_seconds += best_seconds(gpu, step)
        return Trial(None, seconds, exact_seconds)

    def _difference(self, results: list[Tensor], references: list[Tensor], bound: float) -> str | None:
        for result, reference in zip(results, references, strict=True):
            error = float((self._gpu.to_host(result) - reference).abs().max() / reference.abs().max())
            if not error <= bound:
                return f"differs from the CPU by {error:.1e} (the bound is {bound:.0e})"
        return None
