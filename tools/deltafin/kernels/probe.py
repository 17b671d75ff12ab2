"""A GPU proves itself before it is trusted: each operation and one whole layer, compared with the CPU and timed."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deltafin.kernels.backend import Backend
from deltafin.kernels.gpu import MATMULS, GpuBackend
from deltafin.kernels.probe_cases import CASES, Inputs, Shapes, Step
from deltafin.kernels.probe_record import Record, Trial

# Largest differences from the CPU, as a share of the largest value.
OPERATION_BOUND = 2e-5
LAYER_BOUND = 1e-3
FP16_BOUND = 5e-3
FP16_TOKENS = (1, 8, 64)


def best_seconds(backend: Backend, work: Callable[[], object], calls: int = 4, rounds: int = 3) -> float:
    """For one call, among several that are queued together as a layer's are."""
    best = math.inf
    for _ in range(rounds):
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        backend.synchronize()
        best = min(best, (time.perf_counter() - start) / calls)
    return best


def _difference(results: list[Tensor], references: list[Tensor], bound: float) -> str | None:
    for result, reference in zip(results, references, strict=True):
        error = float((result.cpu() - reference).abs().max() / reference.abs().max())
        if not error <= bound:
            return f"differs from the CPU by {error:.1e} (the bound is {bound:.0e})"
    return None


class Probe:
    """Each method gives a recorded trial or runs it, and may leave any placement on the backend."""

    def __init__(self, gpu: GpuBackend, record: Record, shapes: Shapes) -> None:
        self._gpu = gpu
        self._record = record
        self._shapes = shapes

    def shared_memory(self) -> Trial:
        return self._record.trial("shared memory", self._try_shared_memory)

    def operations(self) -> dict[str, Trial]:
        """Each one's rival is the same call handed to the CPU, with the copies that this takes."""
        return {name: self._record.trial(name, partial(self._try_operation, name)) for name in CASES}

    def layer(self, check_layer: Callable[[Backend], Tensor], on_cpu: list[str]) -> Trial:
        """Its rival is the CPU alone."""
        name = f"layer with {', '.join(on_cpu) or 'nothing'} on the CPU"
        return self._record.trial(name, partial(self._try_layer, check_layer, on_cpu))

    def fp16(self) -> dict[int, Trial]:
        """The matmuls by token count. Their rivals are the exact ones."""
        return {n: self._record.trial(f"fp16 for {n} tokens", partial(self._try_fp16, n)) for n in FP16_TOKENS}

    def _try_shared_memory(self) -> Trial:
        """Read a file into one buffer again and again, as the ring does, and see that the GPU sees each version."""
        gpu, nbytes = self._gpu, self._shapes.block_bytes
        gpu.shares_host_memory = True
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
                if not np.array_equal(seen.cpu().numpy(), ~written):
                    return Trial("showed the GPU other bytes than were read")
        return Trial()

    def _try_operation(self, name: str) -> Trial:
        gpu, tokens = self._gpu, self._shapes.tokens
        references = CASES[name](Inputs(gpu.cpu), self._shapes)(tokens)
        gpu.place()
        step = CASES[name](Inputs(gpu), self._shapes)
        results = step(tokens)
        if fault := _difference(results, references, OPERATION_BOUND):
            return Trial(fault)
        if not torch.equal(step(1)[0].cpu(), results[0][:1].cpu()):
            return Trial("gives a token other bits alone than among others")
        seconds = self._time(step, 1, tokens)
        gpu.place([name])
        return Trial(None, seconds, self._time(step, 1, tokens))

    def _try_layer(self, check_layer: Callable[[Backend], Tensor], on_cpu: list[str]) -> Trial:
        gpu = self._gpu
        gpu.place(on_cpu)
        reference = check_layer(gpu.cpu)
        cpu_seconds = best_seconds(gpu.cpu, partial(check_layer, gpu.cpu), calls=1)
        if fault := _difference([check_layer(gpu)], [reference], LAYER_BOUND):
            return Trial(fault)
        return Trial(None, best_seconds(gpu, partial(check_layer, gpu), calls=1), cpu_seconds)

    def _try_fp16(self, tokens: int) -> Trial:
        gpu, shapes = self._gpu, replace(self._shapes, tokens=tokens)
        seconds = exact_seconds = 0.0
        for name in MATMULS.values():
            references = CASES[name](Inputs(gpu.cpu), shapes)(tokens)
            step = CASES[name](Inputs(gpu), shapes)
            gpu.place(fp16_from=1)
            if fault := _difference(step(tokens), references, FP16_BOUND):
                return Trial(fault)
            seconds += self._time(step, tokens)
            gpu.place()
            exact_seconds += self._time(step, tokens)
        return Trial(None, seconds, exact_seconds)

    def _time(self, step: Step, *token_counts: int) -> float:
        return best_seconds(self._gpu, lambda: [step(tokens) for tokens in token_counts])
