"""The backend's operations as kernel launches. Metal and Triton have the same kernels, with the same arguments.

A subclass owns the memory and turns a launch's extent into its own grid. Where it limits the work of a launch, an
operation is cut along tokens or rows, which never cuts a sum and so changes no bit.
"""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.layout import TWO_BIT_FORMATS, Format
from deltafin.kernels.backend import Backend, KdaGate, Matrix, Situ
from deltafin.kernels.cpu import CpuBackend, check_matrix

Extent = tuple[int, int, int]  # how many results there are along each axis of a kernel's grid
Argument = Tensor | int | float

NARROW_TOKENS = 8  # a matmul of up to so many takes the narrow tile, which has the wide one's bits
WHOLE_TILES = 64  # so many tokens or rows are a whole number of any tile
MAX_KDA_DIM = 256  # a row of the state stays in registers
ATTENTION_TOKENS = 128  # queries that are absorbed at once
ATTENTION_SCORE_BYTES = 48 << 20  # held twice: as scores and as weights
TRANSPOSED_BYTES = 64 << 20  # of a matmul's inputs at once
FP16_WEIGHTS = 32 << 20  # weights that are expanded at once
FP16_COLUMNS = 16384  # MPS on M1 and M2 multiplies wrongly from 32,767 columns on

# Work is counted in a wide matmul's multiply-adds. These are estimates of what other things cost in that unit.
WEIGHT_WORK = 48  # decoding a weight for the narrow tile, which is the least that a matmul pays for it
VALUE_WORK = 192  # reading and writing an activation, and as much again for torch's own operations on it
STATE_WORK = 48  # taking one value of a KDA state through one token


class MatmulSpeed(NamedTuple):
    """As the probe measured it. The times are for each byte of stored weights."""

    one_token_s: float  # streamed: with the wait after each block, and any copy to a card
    further_token_s: float  # for each token of a prompt
    share_of_torch: float  # of the speed of torch's own fp32 matmul on that prompt


class GpuBackend(Backend):
    model: str  # the chip or card
    identity: str  # all that the probe's results depend on
    card_bytes: int | None = None  # what an engine could keep in a card's own memory, if nothing else used it
    batch_work = math.inf  # the most that may be queued between two waits
    transposes_inputs = False  # whether the matmul kernels take x with its tokens last

    def __init__(self, cpu: CpuBackend, device: torch.device) -> None:
        self._cpu = cpu
        self.device = device
        self.fp16_from: int | None = None
        self.speeds: dict[Format, MatmulSpeed] = {}

    @property
    def cpu(self) -> CpuBackend:
        return self._cpu

    def _identify(self, source: bytes, arithmetic: str, versions: str) -> None:
        """Any change of the kernels' source calls for a new probe, but only a change of bits outdates saved states."""
        machine = f"{self.model}, {versions}, {host.system_name()}"
        self.identity = f"{self.kernel} {hashlib.sha256(source).hexdigest()[:12]}, {machine}"
        self._exact_arithmetic = f"{self.kernel} {arithmetic}, {machine}; {self.cpu.arithmetic}"
        self.use_fp16_from(None)

    def use_fp16_from(self, tokens: int | None) -> None:
        """Run the matmuls of at least so many tokens in fp16, or none of them."""
        self.fp16_from = tokens
        self.description = f"{self.name} ({self.model}), {self.kernel} kernels"
        self.arithmetic = f"{self._exact_arithmetic}; fp16 from {tokens}"

    def close(self) -> None:
        self.cpu.close()

    @abstractmethod
    def launch(self, kernel: str, extent: Extent, *arguments: Argument, stored_as: Format | None = None) -> None:
        """Start a kernel, in its version for weights of the format `stored_as`."""

    def make_room(self, work: int) -> None:
        """Called before so much work is queued."""

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def concatenate(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        return torch.cat(list(parts), dim)

    # Operations

    def matmul(self, x: Tensor, weights: Matrix, out: Tensor | None = None) -> Tensor:
        _check_weights(weights, x.shape[1])
        out = self.empty(len(x), weights.rows) if out is None else out
        if out.shape != (len(x), weights.rows) or (weights.rows > 1 and out.stride(1) != 1):
            raise ValueError(f"out must be [{len(x)}, {weights.rows}] with contiguous rows")
        if self.fp16_from is not None and len(x) >= self.fp16_from:
            self._matmul_fp16(x, weights, out)
            return out
        x = x.contiguous()
        tokens = max(WEIGHT_WORK, min(len(x), 4 * WHOLE_TILES))  # a batch has room for several tiles of tokens
        for rows in self._split(weights.rows, tokens * weights.columns):
            self._product("matmul", out[:, rows], x, row_slice(weights, rows.start, rows.stop))
        return out

    def expert(self, x: Tensor, gate: Matrix, up: Matrix, down: Matrix, situ: Situ, out: Tensor) -> None:
        """A 2-bit expert lies in host memory, and runs on the CPU in every pass, so that it has one answer."""
        if gate.format not in TWO_BIT_FORMATS:
            return super().expert(x, gate, up, down, situ, out)
        on_host = torch.empty(out.shape, dtype=torch.float32, device="cpu")
        self.cpu.expert(self.to_host(x), gate, up, down, situ, on_host)
        out.copy_(self.to_device(on_host))

    def situ(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        out = self.empty(*gate.shape)
        for parts in self._by_rows(out.view(-1), gate.reshape(-1), up.view_as(gate).reshape(-1)):
            count = len(parts[0])
            self._run("situ", (count, 1, 1), *parts, count, float(situ.beta), float(situ.linear_beta))
        return out

    def sigmoid(self, x: Tensor) -> Tensor:
        out = self.empty(*x.shape)
        for results, values in self._by_rows(out.view(-1), x.reshape(-1)):
            self._run("sigmoid", (len(values), 1, 1), results, values, len(values))
        return out

    def row_sum(self, x: Tensor) -> Tensor:
        out = self.empty(*x.shape[:-1])
        for sums, rows in self._by_rows(out.view(-1), _as_rows(x)):
            self._run("row_sum", (len(rows), 1, 1), sums, rows, *rows.shape)
        return out

    def softmax(self, x: Tensor) -> Tensor:
        return self._softmax(x, seen=x.shape[-1], first_row=0, heads=1, scale=1.0)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, weight = self.empty(*x.shape), weight.view(x.shape[-1])
        for results, rows in self._by_rows(_as_rows(out), _as_rows(x)):
            self._run("rms_norm", (len(rows), 1, 1), results, rows, weight, *rows.shape, float(eps))
        return out

    def weighted_sum(self, weights: Tensor, vectors: Tensor) -> Tensor:
        tokens, n, dim = vectors.shape
        out = self.empty(tokens, dim)
        for parts in self._by_rows(out, weights.view(tokens, n), vectors):
            self._run("weighted_sum", (dim, len(parts[0]), 1), *parts, n, dim)
        return out

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        channels, width = weight.shape
        x, out = x.view(len(x), channels), self.empty(len(x) - width + 1, channels)
        for part in self._pieces(len(out), VALUE_WORK * channels):
            inputs = x[part.start : part.stop + width - 1]
            self._run("conv", (channels, part.stop - part.start, 1), out[part], inputs, weight, width, channels)
        return out

    def kda(self, inputs: Sequence[Tensor], gate: KdaGate, state: Tensor, new_state: Tensor) -> Tensor:
        (q, k, v, g, beta), (a_log, dt_bias, lower_bound) = inputs, gate
        tokens, heads, dim = q.shape
        if not (state.shape == new_state.shape == (heads, dim, dim) and new_state.is_contiguous()):
            raise ValueError(f"both states must be [{heads}, {dim}, {dim}], and the new one contiguous")
        if dim > MAX_KDA_DIM:
            *inputs, a_log, dt_bias, state = map(self.to_host, (*inputs, a_log, dt_bias, state))
            on_host = torch.empty(state.shape, device="cpu")
            out = self.cpu.kda(inputs, (a_log, dt_bias, lower_bound), state, on_host)
            new_state.copy_(self.to_device(on_host))
            return self.to_device(out)
        if tokens == 0:
            new_state.copy_(state)
        out, a_log, dt_bias = self.empty(tokens, heads, dim), a_log[:heads].view(heads), dt_bias.view(heads * dim)
        k, v, g, beta = k.view_as(q), v.view_as(q), g.view_as(q), beta.view(tokens, heads)
        for part in self._pieces(tokens, heads * dim * (STATE_WORK * dim + 4 * VALUE_WORK)):
            count = part.stop - part.start
            prepared, rows = self.empty(count, heads, 3, dim), count * heads
            raw = q[part], k[part], g[part], a_log, dt_bias
            self._run("kda_inputs", (rows, 1, 1), prepared, *raw, rows, heads, dim, float(lower_bound))
            after = new_state if part.stop == tokens else self.empty(heads, dim, dim)
            self._run("kda", (dim, heads, 1), out[part], after, state, prepared, v[part], beta[part], count, heads, dim)
            state = after
        return out

    def latent_attention(self, q: Tensor, kv_b: Matrix, latents: Tensor, scale: float) -> Tensor:
        _check_weights(kv_b, kv_b.columns)
        q, (tokens, heads, key_dim), (positions, width) = q.contiguous(), q.shape, latents.shape
        rank, head_rows = kv_b.columns, kv_b.rows // heads
        nope_dim = key_dim - (width - rank)
        if positions < tokens:
            raise ValueError("the latents must end with the queries' own")
        out = self.empty(tokens, heads, head_rows - nope_dim)
        for start in range(0, tokens, ATTENTION_TOKENS):
            batch = slice(start, start + ATTENTION_TOKENS)
            queries = self.empty(len(q[batch]), heads, width)
            self._product("combine", queries[..., :rank], q[batch, :, :nope_dim], kv_b, head_rows)
            queries[..., rank:] = q[batch, :, nope_dim:]
            mixed = self._attend(queries, latents, rank, positions - tokens + start + 1, scale)
            self._product("matmul", out[batch], mixed, row_slice(kv_b, nope_dim, kv_b.rows), head_rows)
        return out

    def index_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        return self.cpu.index_scores(self.to_host(q), self.to_host(weights), self.to_host(keys))

    # Their parts

    def _attend(self, queries: Tensor, latents: Tensor, rank: int, seen: int, scale: float) -> Tensor:
        """Each head's mean of the latents, weighted by attention. The first token sees `seen` positions."""
        tokens, heads, width = queries.shape
        queries, mixed = queries.view(-1, width), self.empty(tokens * heads, rank)
        stored = Matrix(Format.F32, len(latents), width, latents.contiguous().view(-1).view(torch.uint8))
        step = max(1, ATTENTION_SCORE_BYTES // (4 * len(latents)))
        for start in range(0, len(queries), step):
            stop = min(start + step, len(queries))
            scores = self.empty(stop - start, seen + (stop - 1) // heads)
            self._product("matmul", scores, queries[start:stop], stored)
            self._product("combine", mixed[start:stop], self._softmax(scores, seen, start, heads, scale), stored)
        return mixed.view(tokens, heads, rank)

    def _softmax(self, x: Tensor, seen: int, first_row: int, heads: int, scale: float) -> Tensor:
        out = self.empty(*x.shape)
        for results, rows in self._by_rows(_as_rows(out), _as_rows(x)):
            self._run("softmax", (len(rows), 1, 1), results, rows, *rows.shape, seen, first_row, heads, float(scale))
            first_row += len(rows)
        return out

    def _product(self, kernel: str, out: Tensor, x: Tensor, weights: Matrix, head_rows: int = 0) -> None:
        """x times the weights ("combine") or their transpose ("matmul").

        With `head_rows`, x and out are [tokens, heads, n], and each head has so many rows of the weights.
        """
        _check_fp32(out, x)
        inputs, outputs = x.shape[-1], out.shape[-1]
        heads, transposing = x.shape[1] if head_rows else 1, self.transposes_inputs and kernel == "matmul"
        most = TRANSPOSED_BYTES / (4 * heads * inputs) if transposing else math.inf
        for part in self._pieces(len(x), heads * inputs * outputs, WEIGHT_WORK, most):
            tokens, values = part.stop - part.start, x[part].transpose(0, -1).contiguous() if transposing else x[part]
            name = "matmul_narrow" if kernel == "matmul" and tokens <= NARROW_TOKENS else kernel
            steps = (out.stride(1), values.stride(1), head_rows) if head_rows else (0, 0, 0)
            sizes = tokens, inputs, outputs, out.stride(0), values.stride(0), *steps
            arguments = out[part], values, *sizes, *_stored(weights)
            self.launch(name, (outputs, tokens, heads), *arguments, stored_as=weights.format)

    def _matmul_fp16(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        peak = x.abs().amax(1, keepdim=True).clamp_min(1e-30)  # fp16 ends at 65,504, and activations need not
        parts = [part.contiguous() for part in (x / peak).half().split(FP16_COLUMNS, 1)]
        row_work, most_rows = (len(x) + WEIGHT_WORK) * weights.columns, FP16_WEIGHTS // weights.columns
        for rows in self._pieces(weights.rows, row_work, most=most_rows):
            block = row_slice(weights, rows.start, rows.stop)
            expanded = torch.empty((block.rows, block.columns), dtype=torch.float16, device=self.device)
            extent = block.columns, block.rows, 1
            self.launch("expand", extent, expanded, block.rows, *_stored(block), stored_as=block.format)
            pairs = zip(parts, expanded.split(FP16_COLUMNS, 1), strict=True)
            out[:, rows] = peak * sum(torch.mm(a, b.contiguous().T).float() for a, b in pairs)

    def _run(self, kernel: str, extent: Extent, *arguments: Argument) -> None:
        """Launch a kernel on activations. Callers `view` a tensor that must match another, which checks its size."""
        if all(extent):
            _check_fp32(*arguments)
            self.launch(kernel, extent, *(a.contiguous() if isinstance(a, Tensor) else a for a in arguments))

    # Cutting work into pieces

    def _split(self, count: int, work_each: int, most: float = math.inf) -> list[slice]:
        """`count` items in runs that each fit a batch, or in single items if not even one does."""
        step = max(1, int(min(count, most, self.batch_work / max(1, work_each))))
        if WHOLE_TILES < step < count:
            step -= step % WHOLE_TILES
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def _pieces(self, count: int, work_each: int, least: int = 1, most: float = math.inf) -> Iterator[slice]:
        """The runs of `_split`, each once there is room for it. A run costs as much as `least` items or more."""
        for part in self._split(count, work_each, most):
            self.make_room(max(least, part.stop - part.start) * work_each)
            yield part

    def _by_rows(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """The tensors cut alike along their first dimension."""
        for part in self._pieces(len(tensors[0]), VALUE_WORK * max(x.shape[1:].numel() for x in tensors)):
            yield [x[part] for x in tensors]


def _kept_apart(weights: Matrix) -> Tensor | None:
    """What is not in the rows, if anything: MXFP4's scales, or the escaped groups that end a packed block."""
    end = weights.rows * weights.format.row_bytes(weights.columns)
    return weights.data[end:] if len(weights.data) > end else weights.scales


def row_slice(weights: Matrix, start: int, stop: int) -> Matrix:
    """For a GPU only: a slice of a packed block has all the block's escaped groups in the place of scales."""
    row_bytes, apart = weights.format.row_bytes(weights.columns), _kept_apart(weights)
    if apart is not None and (scale_bytes := weights.format.scale_bytes(weights.columns)):
        apart = apart[start * scale_bytes : stop * scale_bytes]
    data = weights.data[start * row_bytes : stop * row_bytes]
    return Matrix(weights.format, stop - start, weights.columns, data, apart)


def owner(array: np.ndarray) -> np.ndarray:
    """The array that every slice of `array` keeps alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def host_tensor(array: np.ndarray) -> Tensor:
    """The same bytes as a tensor, or a copy if they are read-only, which torch cannot express."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _stored(weights: Matrix) -> tuple[Tensor, Tensor, int, int]:
    """A kernel's last arguments. Every one must be bound, so a matrix that is all rows repeats its data."""
    apart = _kept_apart(weights)
    row_bytes = weights.format.row_bytes(weights.columns)
    return weights.data, weights.data if apart is None else apart, weights.columns, row_bytes


def _check_weights(weights: Matrix, columns: int) -> None:
    check_matrix(weights)
    if weights.columns != columns or weights.data.dim() != 1 or weights.data.storage_offset() % 2:
        raise ValueError(f"these are not flat rows of {columns} weights at an even address")


def _check_fp32(*arguments: Argument) -> None:
    if any(isinstance(a, Tensor) and a.dtype != torch.float32 for a in arguments):
        raise TypeError("activations must be fp32")
