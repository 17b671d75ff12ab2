"""The CPU backend. Every dtype, shape and stride is checked here before a pointer crosses into C."""

import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import IQ_BLOCK, TWO_BIT_FORMATS, Format
from deltafin.kernels import native
from deltafin.kernels.arena import Arena
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.settings import Settings

ARITHMETIC = 1  # raise it when any bit of a kernel's result changes, so that saved states are computed again
_DOT_INSTRUCTIONS = {"avx512": " by VNNI", "neon": " by sdot"}
_CPU = torch.device("cpu")
SHARED_FLOATS = 1 << 16  # torch adds or copies fewer before our threads could start
LEAST_ARENA_BYTES = 8 << 20
_STACK_PART = struct.Struct("PN")  # as in kernel/rows.h


class CpuBackend(Backend):
    device = _CPU
    name = "cpu"
    arithmetic = f"cpu-{ARITHMETIC}"  # every instruction set gives the same bits, with K3_APPROX too
    shares_host_memory = True

    def __init__(self, settings: Settings) -> None:
        torch.set_num_threads(1)  # two spinning pools would double the time
        self._library = library = native.load(settings)
        self._c = library.functions
        self._arena: Arena | None = None
        self.context = native.Context(library, settings.kernel, settings.threads or host.default_threads())
        self.kernel, self.threads = self.context.kernel, self.context.threads
        self.description = f"CPU, {self.kernel} kernel, {self.threads} thread{'s' if self.threads > 1 else ''}"
        if settings.approx:
            instruction = _DOT_INSTRUCTIONS[self.kernel] if self.context.approximate() else ""
            self.arithmetic += "-integer"
            self.description += f", integer dot products{instruction} (K3_APPROX, lossy)"

    @property
    def cpu(self) -> "CpuBackend":
        return self

    def host_buffer(self, nbytes: int) -> np.ndarray:
        buffer = host.aligned_buffer(nbytes)
        host.lock_in_ram(buffer)
        return buffer

    def upload(self, host: np.ndarray) -> Tensor:
        return torch.from_numpy(host)

    def device_buffer(self, nbytes: int) -> Tensor:
        return torch.from_numpy(self.host_buffer(nbytes))

    def release_cached(self) -> None:
        self.context.release_scratch()
        if self._arena is not None:
            self._arena.trim()

    def close(self) -> None:
        self.reuse_memory(0)
        self.context.close()

    def to_device(self, x: Tensor) -> Tensor:
        return x

    to_host = to_device

    def confirm(self) -> None:
        """A result is there once its call has returned."""

    def reuse_memory(self, nbytes: int) -> None:
        if self._arena is not None and self._arena.nbytes != nbytes:
            self._arena.trim()  # a tensor that is still in use keeps its mapping alive
            self._arena = None
        if self._arena is None and nbytes >= LEAST_ARENA_BYTES:
            self._arena = Arena(nbytes)

    def empty(self, *shape: int) -> Tensor:
        if math.prod(shape) < SHARED_FLOATS:  # a matmul flushes the caches, and this needs half the time of torch's
            return torch.from_numpy(np.empty(shape, np.float32))
        reused = None if self._arena is None else self._arena.take(shape)
        return torch.empty(shape, dtype=torch.float32, device=_CPU) if reused is None else reused

    def add(self, a: Tensor, b: Tensor | float) -> Tensor:
        return a + b if (out := self._pairwise(False, a, b)) is None else out

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        return a * b if (out := self._pairwise(True, a, b)) is None else out

    def _pairwise(self, multiplies: bool, a: Tensor, b: Tensor | float) -> Tensor | None:
        """None unless `a` is large, and `b` has its shape or is one row of it."""
        if not (_is_worth_sharing(a) and isinstance(b, Tensor) and b.dtype is a.dtype):
            return None
        rows, n = _as_rows(a)
        if b.shape not in (a.shape, (n,), (1, n)[-a.dim() :]):
            return None
        a, b, out = _dense(a), _dense(b), self.empty(*a.shape)
        inputs = a.data_ptr(), rows, n, b.data_ptr(), n if b.shape == a.shape else 0
        self._c.df_pairwise(self.context.handle, multiplies, *inputs, out.data_ptr())
        return out

    def copy(self, x: Tensor, out: Tensor) -> None:
        if not _is_worth_sharing(x):
            out.copy_(x)
            return
        rows, n = _as_rows(x)
        _check(out, x.shape)
        if x.dim() == 3 and out.stride(0) != out.shape[1] * out.stride(1):  # only whole matrices lie evenly apart
            rows, n = len(x), x.shape[1] * n
        (x, stride), out = _rows(x.reshape(rows, n), rows, n), out.view(rows, n)
        if n > 1 and out.stride(1) != 1:
            raise ValueError("the rows to be written must be contiguous")
        self._c.df_copy_rows(self.context.handle, x.data_ptr(), stride, None, rows, n, out.data_ptr(), out.stride(0))

    def concatenate(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        if not any(map(_is_worth_sharing, parts)):
            return torch.cat(list(parts), dim)
        shape, widths = list(parts[0].shape), [part.shape[dim] for part in parts]
        shape[dim] = sum(widths)
        out = self.empty(*shape)
        for part, place in zip(parts, out.split(widths, dim), strict=True):
            self.copy(part, place)
        return out

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        (x, stride), n, index = _rows(x, *x.shape), x.shape[1], _index(rows.numpy(), rows.shape[:1], len(x))
        out = self.empty(len(index), n)
        inputs = x.data_ptr(), stride, index.ctypes.data, len(index), n
        self._c.df_copy_rows(self.context.handle, *inputs, out.data_ptr(), n)
        return out

    def top(self, scores: Tensor, count: int) -> Tensor:
        scores, count = _dense(scores), min(count, scores.shape[-1])
        out = torch.empty((*scores.shape[:-1], count), dtype=torch.int64, device=_CPU)
        self._c.df_top(self.context.handle, scores.data_ptr(), *_as_rows(scores), count, out.data_ptr())
        return out

    def matmul(self, x: Tensor, weights: Matrix, out: Tensor | None = None) -> Tensor:
        rows, tokens = weights.rows, x.shape[0]
        x, x_stride = _rows(x, tokens, weights.columns)
        if out is None:
            out, out_stride = self.empty(tokens, rows), rows
        else:
            _check(out, (tokens, rows))
            out_stride, step = out.stride()
            if tokens and ((rows > 1 and step != 1) or (tokens > 1 and out_stride < rows)):
                raise ValueError("`out` must be a slice of the columns of a contiguous tensor")
        activations = x.data_ptr(), x_stride, tokens, out.data_ptr(), out_stride
        _scratch(self._c.df_matmul(self.context.handle, *self._described(weights), *activations))
        return out

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        leading, rows, columns = x.shape[:-1], weights.rows, weights.columns
        x, out = _dense(x, (*leading, columns)), self.empty(*leading, rows)
        activations = x.data_ptr(), columns, leading.numel(), out.data_ptr(), rows
        _scratch(self._c.df_matmul(self.context.handle, *self._described(weights), *activations))
        return out

    def expert(self, x: Tensor, gate: Matrix, up: Matrix, down: Matrix, situ: Situ, out: Tensor) -> None:
        width, latent = gate.rows, gate.columns
        if (up.rows, up.columns, down.columns, down.rows) != (width, latent, width, latent):
            raise ValueError("the expert's three matrices do not fit together")
        tokens = x.shape[0]
        x, x_stride = _rows(x, tokens, latent)
        matrices = *self._described(gate)[:3], *self._described(up)[:3], *self._described(down)[:3], width, latent
        activations = x.data_ptr(), x_stride, tokens
        target = _target(out, (tokens, latent))
        _scratch(self._c.df_expert(self.context.handle, *matrices, *activations, situ.beta, situ.linear_beta, target))

    def situ(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        gate, up = _dense(gate), _dense(up, gate.shape)
        out = self.empty(*gate.shape)
        inputs = gate.data_ptr(), up.data_ptr(), gate.numel()
        self._c.df_situ(self.context.handle, *inputs, situ.beta, situ.linear_beta, out.data_ptr())
        return out

    def sigmoid(self, x: Tensor) -> Tensor:
        x = _dense(x)
        out = self.empty(*x.shape)
        self._c.df_sigmoid(self.context.handle, x.data_ptr(), x.numel(), out.data_ptr())
        return out

    def row_sum(self, x: Tensor) -> Tensor:
        x = _dense(x)
        out = self.empty(*x.shape[:-1])
        self._c.df_row_sum(self.context.handle, x.data_ptr(), *_as_rows(x), out.data_ptr())
        return out

    def softmax(self, x: Tensor) -> Tensor:
        x = _dense(x)
        out = self.empty(*x.shape)
        self._c.df_softmax(self.context.handle, x.data_ptr(), *_as_rows(x), out.data_ptr())
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight = _dense(x), _dense(weight, (x.shape[-1],))
        out = self.empty(*x.shape)
        self._c.df_rms_norm(self.context.handle, x.data_ptr(), weight.data_ptr(), *_as_rows(x), eps, out.data_ptr())
        return out

    def weighted_sum(self, weights: Tensor, vectors: Tensor) -> Tensor:
        tokens, terms, dim = vectors.shape
        weights, vectors, out = _dense(weights, (tokens, terms)), _dense(vectors), self.empty(tokens, dim)
        inputs = weights.data_ptr(), vectors.data_ptr()
        self._c.df_weighted_sum(self.context.handle, *inputs, tokens, terms, dim, out.data_ptr())
        return out

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        channels, width = weight.shape
        tokens = x.shape[0] - (width - 1)
        if tokens < 0 or width < 1:
            raise ValueError(f"a filter of width {width} cannot run on {x.shape[0]} inputs")
        x, weight, out = _dense(x, (x.shape[0], channels)), _dense(weight), self.empty(tokens, channels)
        inputs = x.data_ptr(), weight.data_ptr()
        _scratch(self._c.df_conv(self.context.handle, *inputs, tokens, channels, width, out.data_ptr()))
        return out

    def kda(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float,
        state: Tensor,
        new_state: Tensor,
    ) -> Tensor:
        tokens, heads, dim = shape = q.shape
        inputs = [_dense(x, shape) for x in (q, k, v, g)]
        inputs += _dense(beta, (tokens, heads)), _dense(a_log, (heads,)), _dense(dt_bias, (heads * dim,))
        state, out = _dense(state, (heads, dim, dim)), self.empty(*shape)
        states = state.data_ptr(), _target(new_state, state.shape)
        pointers = [x.data_ptr() for x in inputs]
        _scratch(self._c.df_kda(self.context.handle, *pointers, lower_bound, *states, *shape, out.data_ptr()))
        return out

    def latent_attention(self, q: Tensor, kv_b: Matrix, latents: Tensor, scale: float) -> Tensor:
        q, latents = _dense(q), _dense(latents)
        (tokens, heads, query_dim), (positions, width), rank = q.shape, latents.shape, kv_b.columns
        rope = width - rank
        nope = query_dim - rope
        value = kv_b.rows // heads - nope
        is_expert = kv_b.format in (Format.MXFP4, *TWO_BIT_FORMATS)
        if is_expert or kv_b.rows % heads or min(rope, nope, value, positions - tokens) < 0:
            raise ValueError(f"queries {tuple(q.shape)} and latents {tuple(latents.shape)} do not fit kv_b")
        out = self.empty(tokens, heads, value)
        inputs = q.data_ptr(), *self._described(kv_b)[:3], latents.data_ptr()
        sizes = tokens, positions, heads, nope, rope, value, rank
        _scratch(self._c.df_latent_attention(self.context.handle, *inputs, *sizes, scale, out.data_ptr()))
        return out

    def index_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        q, (tokens, heads, dim), positions = _dense(q), q.shape, len(keys)
        weights, (keys, stride) = _dense(weights, (tokens, heads)), _rows(keys, positions, dim)
        out, inputs = self.empty(tokens, positions), (q.data_ptr(), weights.data_ptr(), keys.data_ptr(), stride)
        _scratch(self._c.df_index_scores(self.context.handle, *inputs, tokens, positions, heads, dim, out.data_ptr()))
        return out

    # Chains of operations, each as one job of the threads

    def situ_in_place(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        gate, up = _dense(gate), _dense(up, gate.shape)
        inputs = gate.data_ptr(), up.data_ptr(), gate.numel()
        self._c.df_situ(self.context.handle, *inputs, situ.beta, situ.linear_beta, gate.data_ptr())
        return gate

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, heads, dim = shape = x.shape
        x, gate, weight = _dense(x), _dense(gate, shape), _dense(weight, (dim,))
        inputs = x.data_ptr(), gate.data_ptr(), weight.data_ptr()
        _scratch(self._c.df_gated_norm(self.context.handle, *inputs, tokens, heads, dim, eps))
        return x

    def stepwise_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, weight, out = _dense(x), _dense(weight, (x.shape[-1],)), self.empty(*x.shape)
        inputs = x.data_ptr(), weight.data_ptr(), *_as_rows(x)
        _scratch(self._c.df_stepwise_norm(self.context.handle, *inputs, eps, out.data_ptr()))
        return out

    def convolve(self, x: Tensor, weight: Tensor, history: Tensor, new_history: Tensor) -> None:
        (tokens, channels), width = x.shape, weight.shape[2]
        weight, history = _dense(weight, (channels, 1, width)), _dense(history, (width - 1, channels))
        inputs = _target(x, (tokens, channels)), weight.data_ptr(), history.data_ptr(), tokens, channels, width
        _scratch(self._c.df_convolve(self.context.handle, *inputs, _target(new_history, (width - 1, channels))))

    def mix(self, stack: Sequence[Tensor], score_weight: Tensor, eps: float) -> Tensor:
        parts = _Stack(stack)
        weight, out = _dense(score_weight, (parts.dim,)), self.empty(parts.tokens, parts.dim)
        _scratch(self._c.df_mix(self.context.handle, *parts.arguments, weight.data_ptr(), eps, out.data_ptr()))
        return out

    def product_sums(self, stack: Sequence[Tensor], factors: tuple[Tensor, Tensor] | None) -> Tensor:
        parts = _Stack(stack)
        out, pointers = self.empty(parts.tokens, parts.terms), (0, 0)
        if factors is not None:
            by_term, by_column = _dense(factors[0], (parts.tokens, parts.terms, 1)), _dense(factors[1], (parts.dim,))
            pointers = by_term.data_ptr(), by_column.data_ptr()
        _scratch(self._c.df_product_sums(self.context.handle, *parts.arguments, *pointers, out.data_ptr()))
        return out

    def weigh_stack(self, weights: Tensor, stack: Sequence[Tensor]) -> Tensor:
        parts = _Stack(stack)
        weights, out = _dense(weights, (parts.tokens, parts.terms)), self.empty(parts.tokens, parts.dim)
        _scratch(self._c.df_weigh(self.context.handle, *parts.arguments, None, weights.data_ptr(), out.data_ptr()))
        return out

    def weigh_rows(self, weights: Tensor, x: Tensor, rows: np.ndarray) -> Tensor:
        (tokens, terms), (count, dim) = weights.shape, x.shape
        weights, x, out = _dense(weights), _dense(x), self.empty(tokens, dim)
        index = _index(rows, (tokens, terms), count)
        inputs = _STACK_PART.pack(x.data_ptr(), 1), tokens, terms, dim, index.tobytes(), weights.data_ptr()
        _scratch(self._c.df_weigh(self.context.handle, *inputs, out.data_ptr()))
        return out

    # The vision tower's own operations. It runs here whatever the device is, so no other backend has them.

    def gelu(self, x: Tensor, by_erf: bool) -> Tensor:
        """Elementwise, by the error function or else by its usual approximation through tanh."""
        x = _dense(x)
        out = self.empty(*x.shape)
        self._c.df_gelu(self.context.handle, x.data_ptr(), x.numel(), by_erf, out.data_ptr())
        return out

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """softmax(scale * q kᵀ) v for one head, with no mask: q [queries, dim], k and v [positions, dim].

        Scratch memory is about 60 kB a thread at any length.
        """
        q, (queries, dim), positions = _dense(q), q.shape, len(k)
        if not positions:
            raise ValueError("attention needs at least one position")
        (k, k_stride), (v, v_stride), out = _rows(k, positions, dim), _rows(v, positions, dim), self.empty(queries, dim)
        inputs = q.data_ptr(), k.data_ptr(), k_stride, v.data_ptr(), v_stride, queries, positions, dim
        _scratch(self._c.df_full_attention(self.context.handle, *inputs, scale, out.data_ptr()))
        return out

    def _described(self, weights: Matrix) -> tuple[int, ...]:
        """The format's code, where the rows start, where the scales start or else the data ends, rows and columns.

        They are checked once and kept, since a matmul flushes the CPU's caches and so makes the Python after it slow.
        """
        if "cpu" not in weights.memo:
            check_matrix(weights)
            data, scales = weights.data, weights.scales
            if not data.is_cpu or (scales is not None and not scales.is_cpu):
                raise TypeError("weights must be on the CPU")
            if weights.format in TWO_BIT_FORMATS:
                self._library.load_grids()
            start, is_apart = data.data_ptr(), weights.format is Format.MXFP4
            second = scales.data_ptr() if scales is not None and is_apart else start + data.numel()
            weights.memo["cpu"] = native.FORMAT_CODES[weights.format], start, second, weights.rows, weights.columns
        return weights.memo["cpu"]


def check_matrix(weights: Matrix) -> None:
    """Raise ValueError unless a kernel, which checks nothing itself, can read all of `weights`."""
    stored_as, rows, columns, data, scales = weights.format, weights.rows, weights.columns, weights.data, weights.scales
    if any(part is not None and (part.dtype is not torch.uint8 or not part.is_contiguous()) for part in (data, scales)):
        raise ValueError("weights must be contiguous uint8")
    if stored_as in TWO_BIT_FORMATS and columns % IQ_BLOCK:
        raise ValueError(f"{columns} columns are not whole blocks of {stored_as.value}")
    native.check_size(stored_as, rows, columns, data.numel())
    count = 0 if scales is None else scales.numel()
    if stored_as is Format.MXFP4 and (columns % MXFP4_GROUP or count != rows * stored_as.scale_bytes(columns)):
        raise ValueError(f"{rows} MXFP4 rows of {columns} columns cannot have {count} scales")


class _Stack:
    """Holds a stack's parts, each dense, for as long as its `arguments` point to them."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.tokens, _, self.dim = parts[0].shape
        self._parts, self.terms, table = [], 0, b""
        for part in parts:
            vectors = part.shape[1]
            self._parts.append(dense := _dense(part, (self.tokens, vectors, self.dim)))
            self.terms += vectors
            table += _STACK_PART.pack(dense.data_ptr(), vectors)
        self.arguments = table, self.tokens, self.terms, self.dim


def _index(rows: np.ndarray, shape: tuple[int, ...], count: int) -> np.ndarray:
    index = np.ascontiguousarray(rows, np.int64)
    if index.shape != shape or index.view(np.uint64).max(initial=0) >= count:  # a negative row becomes a huge one
        raise IndexError(f"expected {tuple(shape)} rows below {count}")
    return index


def _is_worth_sharing(x: Tensor) -> bool:
    return x.numel() >= SHARED_FLOATS and x.dtype is torch.float32


def _check(x: Tensor, shape: tuple[int, ...] | None) -> None:
    if x.dtype is not torch.float32 or not x.is_cpu:
        raise TypeError(f"expected float32 on the CPU, not {x.dtype} on {x.device}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"expected the shape {tuple(shape)}, not {tuple(x.shape)}")


def _dense(x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """`x` or a contiguous copy. Keep the result in a variable for as long as its pointer is in use."""
    _check(x, shape)
    return x.contiguous()


def _rows(x: Tensor, tokens: int, columns: int) -> tuple[Tensor, int]:
    """Like `_dense`, but the rows may lie apart. Also gives how far."""
    _check(x, (tokens, columns))
    stride, step = x.stride()
    return (x, stride) if step == 1 else (x.contiguous(), columns)


def _as_rows(x: Tensor) -> tuple[int, int]:
    *leading, n = x.shape
    return math.prod(leading), n


def _target(out: Tensor, shape: tuple[int, ...]) -> int:
    _check(out, shape)
    if not out.is_contiguous():
        raise ValueError("the tensor to be written must be contiguous")
    return out.data_ptr()


def _scratch(failed: int) -> None:
    if failed:
        raise MemoryError("no memory for the kernel's scratch space")
