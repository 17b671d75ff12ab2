"""The CPU kernels against this machine's ceilings: its memory read rate and its fp32 FMA peak.

Each timing of a kernel is paired with one of its ceiling, taken just before on the same threads, and a ratio is the
median over those pairs. Weights have K3's shapes, go through the backend block by block as the engine sends them, and
are far larger than the CPU's caches.
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import Format, Role, TensorSpec
from deltafin.kernels import native
from deltafin.kernels.backend import Matrix
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings

SPINE_MATRIX = TensorSpec("", "q_proj.weight", (12288, 7168), Role.MATRIX)
EXPERT_SHAPE = (3072, 3584)
FORMATS = (Format.MXFP4, Format.INT8, Format.BF16)
TOKENS = (1, 8, 64)
SAMPLE_S = 0.02
READ_PATTERNS = list(itertools.product((1, 2, 4, 8), (0, 1024, 4096)))  # streams a thread; bytes prefetched ahead

Work = Callable[[], float]  # does a piece of work, and returns its bytes or floating-point operations


def measure(settings: Settings, seconds: float = 20.0, bytes_per_format: int = 512 << 20) -> dict[str, Any]:
    """Rates in GB/s (`*_gb_s`) and GFLOP/s (`*_gflop_s`), and under "ratios" each kernel's share of its ceiling."""
    library = native.load(settings)
    with contextlib.closing(CpuBackend(settings)) as backend:
        # The ceilings are the machine's, so they use its best instruction set whatever K3_KERNEL says.
        with contextlib.closing(native.Context(library, "auto", backend.threads)) as machine:
            weights = {stored_as: _weights(backend, library, stored_as, bytes_per_format) for stored_as in FORMATS}
            read = _fastest_read(library, machine, [buffer for buffer, _ in weights.values()])
            burn = functools.partial(library.functions.df_burn_fma, machine.handle, 64 * machine.threads)
            pairs = {
                f"{stored_as.name.lower()}_t{tokens}": (
                    read if tokens == 1 else burn,
                    _product(backend, blocks, tokens),
                )
                for tokens in TOKENS
                for stored_as, (_, blocks) in weights.items()
            }
            figures = _summary(_interleaved(pairs, seconds))
        single = _single_thread_rates(library, weights[Format.BF16][1])
        return {"kernel": backend.kernel, "threads": backend.threads, **single, **figures}


def _random_block(library: native.Library, stored_as: Format) -> tuple[int, int, np.ndarray]:
    """Rows, columns and stored bytes. MXFP4's scales follow its codes."""
    rng = np.random.default_rng(0)
    if stored_as is Format.MXFP4:
        rows, columns = EXPERT_SHAPE
        codes = rng.integers(0, 256, rows * columns // 2, np.uint8)
        scales = rng.integers(119, 123, rows * columns // MXFP4_GROUP, np.uint8)
        return rows, columns, np.concatenate([codes, scales])
    rows, columns = SPINE_MATRIX.block_rows(stored_as), SPINE_MATRIX.shape[1]
    bf16 = ((rng.standard_normal((rows, columns), np.float32) * 0.02).view(np.uint32) >> 16).astype(np.uint16)
    return rows, columns, (library.quantize_int8(bf16) if stored_as is Format.INT8 else bf16.view(np.uint8)).ravel()


def _weights(
    backend: CpuBackend, library: native.Library, stored_as: Format, nbytes: int
) -> tuple[np.ndarray, list[Matrix]]:
    rows, columns, block = _random_block(library, stored_as)
    copies = backend.host_buffer(math.ceil(nbytes / block.size) * block.size).reshape(-1, block.size)
    copies[:] = block
    split = rows * stored_as.row_bytes(columns)
    blocks = [
        Matrix(stored_as, rows, columns, data[:split], data[split:] if stored_as is Format.MXFP4 else None)
        for data in map(backend.upload, copies)
    ]
    return copies.ravel(), blocks


def _product(backend: CpuBackend, blocks: list[Matrix], tokens: int) -> Work:
    first, endless = blocks[0], itertools.cycle(blocks)
    x = torch.randn(tokens, first.columns, generator=torch.Generator().manual_seed(0))
    out = torch.empty(tokens, first.rows)
    stored_bytes = first.data.numel() + (0 if first.scales is None else first.scales.numel())
    amount = stored_bytes if tokens == 1 else 2 * tokens * first.rows * first.columns

    def work() -> float:
        backend.matmul(x, next(endless), out)
        return amount

    return work


def _fastest_read(library: native.Library, machine: native.Context, buffers: list[np.ndarray]) -> Work:
    """The access pattern that suits this machine best."""
    endless = itertools.cycle(buffers)

    def read(streams: int, ahead: int) -> float:
        buffer = next(endless)
        return library.functions.df_read_memory(machine.handle, buffer.ctypes.data, buffer.size, streams, ahead)

    patterns: list[Work] = [functools.partial(read, *pattern) for pattern in READ_PATTERNS]
    rates = np.median([[_rate(pattern) for pattern in patterns] for _ in range(5)], axis=0)
    return patterns[int(rates.argmax())]


def _rate(work: Work) -> float:
    """Thousands of millions a second."""
    start, amount = time.perf_counter(), 0.0
    while (elapsed := time.perf_counter() - start) < SAMPLE_S or not amount:
        amount += work()
    return amount / elapsed / 1e9


def _interleaved(pairs: dict[str, tuple[Work, Work]], seconds: float) -> dict[str, list[tuple[float, float]]]:
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in pairs}
    deadline = time.perf_counter() + seconds
    while True:
        for name, (ceiling, product) in pairs.items():
            samples[name].append((_rate(ceiling), _rate(product)))
        if time.perf_counter() > deadline:
            return samples


def _summary(samples: dict[str, list[tuple[float, float]]]) -> dict[str, Any]:
    figures, ratios = {}, {}
    ceilings: dict[str, list[float]] = {}
    for name, pairs in samples.items():
        ceiling, unit = ("read", "gb_s") if name.endswith("_t1") else ("fma", "gflop_s")
        ceilings.setdefault(f"{ceiling}_{unit}", []).extend(best for best, _ in pairs)
        figures[f"{name}_{unit}"] = statistics.median(rate for _, rate in pairs)
        ratios[f"{name}_of_{ceiling}"] = statistics.median(rate / best for best, rate in pairs)
    return {name: statistics.median(rates) for name, rates in ceilings.items()} | figures | {"ratios": ratios}


def _single_thread_rates(library: native.Library, bf16_blocks: list[Matrix]) -> dict[str, float]:
    """The checksum and the quantiser, which run on their callers' threads. Rates count the bytes read."""
    endless = itertools.cycle(block.data.numpy().view(np.uint16).reshape(block.rows, -1) for block in bf16_blocks)

    def work(function: Callable[[np.ndarray], object]) -> float:
        function(block := next(endless))
        return block.nbytes

    functions: dict[str, Callable[[np.ndarray], object]] = {
        "crc32c_gb_s": library.crc32c,
        "quantize_int8_gb_s": library.quantize_int8,
    }
    return {
        name: statistics.median(_rate(functools.partial(work, function)) for _ in range(9))
        for name, function in functions.items()
    }
