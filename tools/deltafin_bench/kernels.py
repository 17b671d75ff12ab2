"""The CPU kernels against this machine's ceilings: its memory read rate and its fp32 FMA peak.

Each timing of a kernel is paired with one of its ceiling, taken just before on the same threads, and a ratio is the
median over those pairs. Weights have K3's shapes, go through the backend block by block as the engine sends them, and
are far larger than the CPU's caches. The integer kernels of K3_APPROX are set against the same fp32 peak, which they
can exceed. Attention and KDA run on inputs of K3's width, and their exponentials count for nothing.
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import Format, Role, TensorSpec
from deltafin.kernels import native
from deltafin.kernels.backend import Matrix, Situ
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings
from deltafin_bench.findings import Findings
from deltafin_bench.mapped import RandomBlocks

SPINE_MATRIX = TensorSpec("", "q_proj.weight", (12288, 7168), Role.MATRIX)
EXPERT_SHAPE = (3072, 3584)
ROUNDED = (Format.MXFP4, Format.INT8, Format.INT6, Format.INT4)  # which K3_APPROX multiplies as integers
FORMATS = (*ROUNDED, Format.BF16, Format.PACKED)
TOKENS = (1, 8, 64)
USUAL_FORMATS, MORE_TOKENS = (Format.MXFP4, Format.INT8), (2, 4, 16)
LONG_TOKENS = 384  # a longer pass is cut into the same blocks of tokens
EXPERT_TOKENS = 36  # an expert's share of 2,048
HEADS, HEAD_DIM, ROPE, RANK = 96, 128, 64, 512
SAMPLES = 1250  # that would fill the section's time
ENCODED_ROWS = 256
READ_PATTERNS = list(itertools.product((1, 2, 4, 8), (0, 1024, 4096)))  # streams a thread; bytes prefetched ahead

Work = Callable[[], float]  # does a piece of work, and returns its bytes or floating-point operations
Rate = Callable[[Work], float]


def measure(settings: Settings, seconds: float, bytes_per_format: int) -> Findings:
    """Rates in GB/s of stored bytes (`*_gb_s`) and in GFLOP/s (`*_gflop_s`), and each kernel's share of its ceiling."""
    library, rate = native.load(settings), functools.partial(_rate, seconds / SAMPLES)
    with contextlib.ExitStack() as stack:
        exact = stack.enter_context(contextlib.closing(CpuBackend(replace(settings, approx=False))))
        approx = stack.enter_context(contextlib.closing(CpuBackend(replace(settings, approx=True))))
        # Memory is read with the best instruction set, whatever K3_KERNEL says. The FMA peak is the chosen kernel's.
        machine = stack.enter_context(contextlib.closing(native.Context(library, "auto", exact.threads)))
        weights = {stored_as: _weights(exact, library, stored_as, bytes_per_format) for stored_as in FORMATS}
        read = _fastest_read(library, machine, [buffer for buffer, _ in weights.values()], rate)
        burn = functools.partial(library.functions.df_burn_fma, exact.context.handle, 64 * exact.threads)
        pairs = {
            f"{prefix}{stored_as.name.lower()}_t{tokens}": (
                read if tokens == 1 else burn,
                _product(backend, weights[stored_as][1], tokens),
            )
            for prefix, backend, formats in (("", exact, FORMATS), ("approx_", approx, ROUNDED))
            for tokens in TOKENS
            for stored_as in formats
        }
        for prefix, backend in (("", exact), ("approx_", approx)):
            for stored_as, tokens in itertools.product(USUAL_FORMATS, MORE_TOKENS):
                product = _product(backend, weights[stored_as][1], tokens)
                pairs[f"{prefix}{stored_as.name.lower()}_t{tokens}"] = burn, product
            pairs[f"{prefix}int8_t{LONG_TOKENS}"] = burn, _product(backend, weights[Format.INT8][1], LONG_TOKENS)
            pairs[f"{prefix}expert_t{EXPERT_TOKENS}"] = burn, _expert(backend, weights[Format.MXFP4][1])
        heads = min(HEADS, math.ceil(bytes_per_format / (4 * HEAD_DIM * RANK)))
        pairs["attention"], pairs["kda"] = (burn, _attention(exact, library, heads)), (burn, _kda(exact, heads))
        findings = _summary(_interleaved(pairs, seconds, rate))
    single = _single_thread_rates(library, weights[Format.BF16][1], rate)
    findings.figures = {"kernel": exact.kernel, "threads": exact.threads, **single, **findings.figures}
    return findings


def has_vnni(settings: Settings) -> bool:
    with contextlib.closing(native.Context(native.load(settings), settings.kernel, 1)) as context:
        return context.kernel == "avx512" and context.approximate()


def _random_block(library: native.Library, stored_as: Format, most_bytes: int) -> tuple[int, int, np.ndarray]:
    """Rows, columns and stored bytes. MXFP4's scales follow its codes."""
    is_expert = stored_as is Format.MXFP4
    rows, columns = EXPERT_SHAPE if is_expert else (SPINE_MATRIX.block_rows(stored_as), SPINE_MATRIX.shape[1])
    rows = min(rows, math.ceil(most_bytes / stored_as.row_bytes(columns)))
    if not is_expert:
        spec = replace(SPINE_MATRIX, shape=(rows, columns))
        return rows, columns, RandomBlocks(library).block(spec, stored_as, rows)
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, rows * columns // 2, np.uint8)
    return rows, columns, np.concatenate([codes, rng.integers(119, 123, rows * columns // MXFP4_GROUP, np.uint8)])


def _weights(
    backend: CpuBackend, library: native.Library, stored_as: Format, nbytes: int
) -> tuple[np.ndarray, list[Matrix]]:
    rows, columns, block = _random_block(library, stored_as, nbytes)
    copies = backend.host_buffer(math.ceil(nbytes / block.size) * block.size).reshape(-1, block.size)
    copies[:] = block
    split = rows * stored_as.row_bytes(columns) if stored_as is Format.MXFP4 else block.size
    blocks = [
        Matrix(stored_as, rows, columns, data[:split], data[split:] if stored_as is Format.MXFP4 else None)
        for data in map(backend.upload, copies)
    ]
    return copies.ravel(), blocks


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _product(backend: CpuBackend, blocks: list[Matrix], tokens: int) -> Work:
    first, endless = blocks[0], itertools.cycle(blocks)
    x, out = _normal(tokens, first.columns), torch.empty(tokens, first.rows)
    stored_bytes = first.data.numel() + (0 if first.scales is None else first.scales.numel())
    amount = stored_bytes if tokens == 1 else 2 * tokens * first.rows * first.columns

    def work() -> float:
        backend.matmul(x, next(endless), out)
        return amount

    return work


def _expert(backend: CpuBackend, blocks: list[Matrix]) -> Work:
    """Any block can stand for the down projection, which has as many bytes."""
    width, latent = blocks[0].rows // MXFP4_GROUP * MXFP4_GROUP, blocks[0].columns
    x, out = _normal(EXPERT_TOKENS, latent), torch.empty(EXPERT_TOKENS, latent)

    def shaped(rows: int, columns: int, block: Matrix) -> Matrix:
        assert block.scales is not None
        scales = block.scales[: rows * columns // MXFP4_GROUP]
        return Matrix(Format.MXFP4, rows, columns, block.data[: rows * columns // 2], scales)

    endless = itertools.cycle([(shaped(width, latent, block), shaped(latent, width, block)) for block in blocks])

    def work() -> float:
        backend.expert(x, next(endless)[0], next(endless)[0], next(endless)[1], Situ(4.0, 25.0), out)
        return 6 * EXPERT_TOKENS * width * latent

    return work


def _attention(backend: CpuBackend, library: native.Library, heads: int) -> Work:
    """16 tokens in the middle of a prompt of 2,048."""
    tokens, positions, rows = 16, 1024, 2 * heads * HEAD_DIM
    block = RandomBlocks(library).block(replace(SPINE_MATRIX, shape=(rows, RANK)), Format.INT8, rows)
    kv_b = Matrix(Format.INT8, rows, RANK, torch.tensor(block))
    q, latents = _normal(tokens, heads, HEAD_DIM + ROPE), _normal(positions, RANK + ROPE)

    def work() -> float:
        backend.latent_attention(q, kv_b, latents, (HEAD_DIM + ROPE) ** -0.5)
        return 2 * tokens * (rows * RANK + heads * (positions - (tokens - 1) / 2) * (2 * RANK + ROPE))

    return work


def _kda(backend: CpuBackend, heads: int) -> Work:
    """Each token takes an element of the state through a product and three multiply-adds."""
    tokens, state = 64, _normal(heads, HEAD_DIM, HEAD_DIM)
    inputs = [*_normal(4, tokens, heads, HEAD_DIM), _normal(tokens, heads)]
    gate, new_state = (_normal(heads), _normal(heads * HEAD_DIM), -5.0), torch.empty_like(state)

    def work() -> float:
        backend.kda(inputs, gate, state, new_state)
        return 7 * tokens * state.numel()

    return work


def _fastest_read(library: native.Library, machine: native.Context, buffers: list[np.ndarray], rate: Rate) -> Work:
    """The access pattern that suits this machine best."""
    endless = itertools.cycle(buffers)

    def read(streams: int, ahead: int) -> float:
        buffer = next(endless)
        return library.functions.df_read_memory(machine.handle, buffer.ctypes.data, buffer.size, streams, ahead)

    patterns: list[Work] = [functools.partial(read, *pattern) for pattern in READ_PATTERNS]
    rates = np.median([[rate(pattern) for pattern in patterns] for _ in range(5)], axis=0)
    return patterns[int(rates.argmax())]


def _rate(sample_s: float, work: Work) -> float:
    """Thousands of millions a second."""
    start, amount = time.perf_counter(), 0.0
    while (elapsed := time.perf_counter() - start) < sample_s or not amount:
        amount += work()
    return amount / elapsed / 1e9


def _interleaved(
    pairs: dict[str, tuple[Work, Work]], seconds: float, rate: Rate
) -> dict[str, list[tuple[float, float]]]:
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in pairs}
    deadline = time.perf_counter() + seconds
    while True:
        for name, (ceiling, product) in pairs.items():
            samples[name].append((rate(ceiling), rate(product)))
        if time.perf_counter() > deadline:
            return samples


def _summary(samples: dict[str, list[tuple[float, float]]]) -> Findings:
    figures, ratios = {}, {}
    ceilings: dict[str, list[float]] = {}
    for name, pairs in samples.items():
        ceiling, unit = ("read", "gb_s") if name.endswith("_t1") else ("fma", "gflop_s")
        ceilings.setdefault(f"{ceiling}_{unit}", []).extend(best for best, _ in pairs)
        figures[f"{name}_{unit}"] = statistics.median(rate for _, rate in pairs)
        ratios[f"{name}_of_{ceiling}"] = [rate / best for best, rate in pairs]
    return Findings({name: statistics.median(rates) for name, rates in ceilings.items()} | figures, ratios)


def _single_thread_rates(library: native.Library, bf16_blocks: list[Matrix], rate: Rate) -> dict[str, float]:
    """The checksum and the encoders, which run on their callers' threads. Rates count the bytes read."""
    endless = itertools.cycle(block.data.numpy().view(np.uint16).reshape(block.rows, -1) for block in bf16_blocks)

    def work(function: Callable[[np.ndarray], object], most_rows: int | None) -> float:
        function(rows := next(endless)[:most_rows])
        return rows.nbytes

    works = {"crc32c_gb_s": functools.partial(work, library.crc32c, None)}
    for stored_as in (Format.INT8, Format.INT6, Format.INT4, Format.PACKED):
        name = "pack" if stored_as is Format.PACKED else f"quantize_{stored_as.name.lower()}"
        works[f"{name}_gb_s"] = functools.partial(work, functools.partial(library.encode, stored_as), ENCODED_ROWS)
    return {name: statistics.median(rate(each) for _ in range(9)) for name, each in works.items()}
