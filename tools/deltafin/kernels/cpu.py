"""The CPU backend. Every dtype, shape and stride is checked here before a pointer crosses into C."""

import bisect
import math
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import IQ_BLOCK, TWO_BIT_FORMATS, Format
from deltafin.host import ALIGNMENT
from deltafin.kernels import native
from deltafin.kernels.backend import Backend, KdaGate, Matrix, Situ
from deltafin.settings import Settings

ARITHMETIC = 1  # raise it when any bit of a kernel's result changes, so that saved states are computed again
_DOT_INSTRUCTIONS = {"avx512": " by VNNI", "neon": " by sdot"}
_CPU = torch.device("cpu")
SHARED_FLOATS = 1 << 16  # below this, torch has added or copied them before our threads could start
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

    def reuse_memory(self, nbytes: int) -> None:
        if self._arena is not None and self._arena.nbytes != nbytes:
            self._arena.trim()  # dropping it may free nothing, since a tensor in use keeps the whole mapping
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
        if b.shape != a.shape and b.shape != (n,) and (b.shape != (1, n) or a.dim() == 1):
            return None
        b_stride = n if b.shape == a.shape else 0
        return self._result(self._c.df_pairwise, a.shape, multiplies, _dense(a), rows, n, _dense(b), b_stride)

    def copy(self, x: Tensor, out: Tensor) -> None:
        if not _is_worth_sharing(x):
            out.copy_(x)
            return
        rows, n = _as_rows(x)
        _check(out, x.shape)
        if x.dim() == 3 and out.stride(0) != out.shape[1] * out.stride(1):  # only whole matrices lie evenly apart
            rows, n = len(x), x.shape[1] * n
        out = out.view(rows, n)
        if n > 1 and out.stride(1) != 1:
            raise ValueError("the rows to be written must be contiguous")
        self._call(self._c.df_copy_rows, *_rows(x.reshape(rows, n), rows, n), None, rows, n, out, out.stride(0))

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
        (count, n), index = x.shape, _index(rows.numpy(), rows.shape[:1], len(x))
        out = self.empty(len(index), n)
        self._call(self._c.df_copy_rows, *_rows(x, count, n), index.ctypes.data, len(index), n, out, n)
        return out

    def top(self, scores: Tensor, count: int) -> Tensor:
        count = min(count, scores.shape[-1])
        out = torch.empty((*scores.shape[:-1], count), dtype=torch.int64, device=_CPU)
        self._call(self._c.df_top, _dense(scores), *_as_rows(scores), count, out)
        return out

    # The three products with weights are most of a layer's calls, so they take their addresses without `_call`.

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
        self._c.df_matmul(self.context.handle, *self._described(weights), *activations)
        return out

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        leading, rows, columns = x.shape[:-1], weights.rows, weights.columns
        x, out = _dense(x, (*leading, columns)), self.empty(*leading, rows)
        activations = x.data_ptr(), columns, leading.numel(), out.data_ptr(), rows
        self._c.df_matmul(self.context.handle, *self._described(weights), *activations)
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
        self._c.df_expert(self.context.handle, *matrices, *activations, situ.beta, situ.linear_beta, target)

    def situ(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        inputs = _dense(gate), _dense(up, gate.shape), gate.numel()
        return self._result(self._c.df_situ, gate.shape, *inputs, situ.beta, situ.linear_beta)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._result(self._c.df_sigmoid, x.shape, _dense(x), x.numel())

    def row_sum(self, x: Tensor) -> Tensor:
        return self._result(self._c.df_row_sum, x.shape[:-1], _dense(x), *_as_rows(x))

    def softmax(self, x: Tensor) -> Tensor:
        return self._result(self._c.df_softmax, x.shape, _dense(x), *_as_rows(x))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, n = _as_rows(x)
        return self._result(self._c.df_rms_norm, x.shape, _dense(x), _dense(weight, (n,)), rows, n, eps)

    def weighted_sum(self, weights: Tensor, vectors: Tensor) -> Tensor:
        tokens, terms, dim = vectors.shape
        inputs = _dense(weights, (tokens, terms)), _dense(vectors)
        return self._result(self._c.df_weighted_sum, (tokens, dim), *inputs, tokens, terms, dim)

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        channels, width = weight.shape
        tokens = len(x) - (width - 1)
        if tokens < 0 or width < 1:
            raise ValueError(f"a filter of width {width} cannot run on {len(x)} inputs")
        inputs = _dense(x, (len(x), channels)), _dense(weight)
        return self._result(self._c.df_conv, (tokens, channels), *inputs, tokens, channels, width)

    def kda(self, inputs: Sequence[Tensor], gate: KdaGate, state: Tensor, new_state: Tensor) -> Tensor:
        (*qkvg, beta), (a_log, dt_bias, lower_bound) = inputs, gate
        tokens, heads, dim = shape = qkvg[0].shape
        inputs = [_dense(x, shape) for x in qkvg] + [_dense(beta, (tokens, heads))]
        gate = _dense(a_log, (heads,)), _dense(dt_bias, (heads * dim,)), lower_bound
        states = _dense(state, (heads, dim, dim)), _target(new_state, (heads, dim, dim))
        return self._result(self._c.df_kda, shape, *inputs, *gate, *states, *shape)

    def latent_attention(self, q: Tensor, kv_b: Matrix, latents: Tensor, scale: float) -> Tensor:
        (tokens, heads, query_dim), (positions, width), rank = q.shape, latents.shape, kv_b.columns
        rope = width - rank
        nope = query_dim - rope
        value = kv_b.rows // heads - nope
        is_expert = kv_b.format in (Format.MXFP4, *TWO_BIT_FORMATS)
        if is_expert or kv_b.rows % heads or min(rope, nope, value, positions - tokens) < 0:
            raise ValueError(f"queries {tuple(q.shape)} and latents {tuple(latents.shape)} do not fit kv_b")
        inputs = _dense(q), *self._described(kv_b)[:3], _dense(latents)
        sizes = tokens, positions, heads, nope, rope, value, rank
        return self._result(self._c.df_latent_attention, (tokens, heads, value), *inputs, *sizes, scale)

    def index_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        (tokens, heads, dim), positions = q.shape, len(keys)
        inputs = _dense(q), _dense(weights, (tokens, heads)), *_rows(keys, positions, dim)
        return self._result(self._c.df_index_scores, (tokens, positions), *inputs, tokens, positions, heads, dim)

    # Chains of operations, each as one job of the threads

    def situ_in_place(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        gate = _dense(gate)
        self._call(self._c.df_situ, gate, _dense(up, gate.shape), gate.numel(), situ.beta, situ.linear_beta, gate)
        return gate

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, (tokens, heads, dim) = _dense(x), x.shape
        self._call(self._c.df_gated_norm, x, _dense(gate, x.shape), _dense(weight, (dim,)), tokens, heads, dim, eps)
        return x

    def stepwise_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, n = _as_rows(x)
        return self._result(self._c.df_stepwise_norm, x.shape, _dense(x), _dense(weight, (n,)), rows, n, eps)

    def convolve(self, x: Tensor, weight: Tensor, history: Tensor, new_history: Tensor) -> None:
        (tokens, channels), width = x.shape, weight.shape[2]
        inputs = _target(x, None), _dense(weight, (channels, 1, width)), _dense(history, (width - 1, channels))
        self._call(self._c.df_convolve, *inputs, tokens, channels, width, _target(new_history, history.shape))

    def mix(self, stack: Sequence[Tensor], score_weight: Tensor, eps: float) -> Tensor:
        parts = _Stack(stack)
        weight = _dense(score_weight, (parts.dim,))
        return self._result(self._c.df_mix, (parts.tokens, parts.dim), *parts.arguments, weight, eps)

    def product_sums(self, stack: Sequence[Tensor], factors: tuple[Tensor, Tensor] | None) -> Tensor:
        parts, by_term, by_column = _Stack(stack), None, None
        if factors is not None:
            by_term, by_column = _dense(factors[0], (parts.tokens, parts.terms, 1)), _dense(factors[1], (parts.dim,))
        return self._result(self._c.df_product_sums, (parts.tokens, parts.terms), *parts.arguments, by_term, by_column)

    def weigh_stack(self, weights: Tensor, stack: Sequence[Tensor]) -> Tensor:
        parts = _Stack(stack)
        weights = _dense(weights, (parts.tokens, parts.terms))
        return self._result(self._c.df_weigh, (parts.tokens, parts.dim), *parts.arguments, None, weights)

    def weigh_rows(self, weights: Tensor, x: Tensor, rows: np.ndarray) -> Tensor:
        x, (tokens, terms), (count, dim) = _dense(x), weights.shape, x.shape
        stack, index = _STACK_PART.pack(x.data_ptr(), 1), _index(rows, (tokens, terms), count).tobytes()
        return self._result(self._c.df_weigh, (tokens, dim), stack, tokens, terms, dim, index, _dense(weights))

    # The vision tower's own operations. It runs here whatever the device is, so no other backend has them.

    def gelu(self, x: Tensor, by_erf: bool) -> Tensor:
        """Elementwise, by the error function or else by its usual approximation through tanh."""
        return self._result(self._c.df_gelu, x.shape, _dense(x), x.numel(), by_erf)

    def full_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """softmax(scale * q kᵀ) v for one head, with no mask: q [queries, dim], k and v [positions, dim].

        Scratch memory is about 60 kB a thread at any length.
        """
        (queries, dim), positions = q.shape, len(k)
        if not positions:
            raise ValueError("attention needs at least one position")
        inputs = _dense(q), *_rows(k, positions, dim), *_rows(v, positions, dim)
        return self._result(self._c.df_full_attention, q.shape, *inputs, queries, positions, dim, scale)

    # Crossing into C

    def _call(self, function: Callable[..., None], *arguments: object) -> None:
        """A tensor goes as its address. Being an argument keeps it alive until the function has returned."""
        function(self.context.handle, *[a.data_ptr() if type(a) is Tensor else a for a in arguments])

    def _result(self, function: Callable[..., None], shape: tuple[int, ...], *arguments: object) -> Tensor:
        """As `_call`, with a new tensor as the last argument. It repeats that line, since a further call costs time."""
        out = self.empty(*shape)
        function(self.context.handle, *[a.data_ptr() if type(a) is Tensor else a for a in arguments], out.data_ptr())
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


class Arena:
    """Memory for the activations of a long pass, which every layer uses again. The C allocator would give each large
    tensor fresh pages, and touching those costs more than the arithmetic between two matmuls.

    It is one mapping. A tensor takes the lowest gap that holds it, until its last view is dropped, on any thread.
    Gaps may be too narrow to be used, so the mapping is twice as large as `nbytes`. When more than those have been
    touched, the excess goes back to the system. So it costs at most `nbytes`, or what its tensors take if that is more.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._is_touched = np.zeros(2 * nbytes // ALIGNMENT, bool)  # for each page
        self._memory = host.aligned_buffer(len(self._is_touched) * ALIGNMENT)
        self._taken: list[tuple[int, int, weakref.ref[np.ndarray]]] = []  # start, stop and holder, in rising order

    @property
    def touched_bytes(self) -> int:
        return int(np.count_nonzero(self._is_touched)) * ALIGNMENT

    def take(self, shape: tuple[int, ...]) -> Tensor | None:
        """fp32 memory. None if no gap holds it."""
        nbytes = 4 * math.prod(shape)
        for start, stop in self._gaps():
            if nbytes <= stop - start:
                values = np.ndarray(shape, np.float32, self._memory.data, start)
                end = start + nbytes + -nbytes % ALIGNMENT
                bisect.insort(self._taken, (start, end, weakref.ref(values)))
                if not (pages := self._is_touched[start // ALIGNMENT : end // ALIGNMENT]).all():
                    pages[:] = True
                    self.trim(self.nbytes)
                return torch.from_numpy(values)
        return None

    def trim(self, allowed_bytes: int = 0) -> None:
        """Give the gaps' pages back to the system, the highest first, until no more than so much is touched."""
        for start, stop in reversed(list(self._gaps())):
            excess = math.ceil((self.touched_bytes - allowed_bytes) / ALIGNMENT)
            pages = self._is_touched[start // ALIGNMENT : stop // ALIGNMENT]
            if excess > 0 and pages.any():
                first = int(np.flatnonzero(pages)[-excess:][0]) if allowed_bytes else 0
                host.release_pages(self._memory[start + first * ALIGNMENT : stop])
                pages[first:] = False

    def _gaps(self) -> Iterator[tuple[int, int]]:
        self._taken = [piece for piece in self._taken if piece[2]() is not None]
        start = 0
        for stop, end, _ in self._taken:
            if start < stop:
                yield start, stop
            start = end
        if start < len(self._memory):
            yield start, len(self._memory)


class _Stack:
    """A stack as C takes it. `arguments` has only addresses, so keep this object until the call has returned."""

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
    """`x` or a contiguous copy, which must be kept for as long as its address is in use."""
    _check(x, shape)
    return x if x.is_contiguous() else x.contiguous()


def _rows(x: Tensor, tokens: int, columns: int) -> tuple[Tensor, int]:
    """Like `_dense`, but the rows may lie apart. Also gives how far."""
    _check(x, (tokens, columns))
    stride, step = x.stride()
    return (x, stride) if step == 1 else (x.contiguous(), columns)


def _as_rows(x: Tensor) -> tuple[int, int]:
    *leading, n = x.shape
    return math.prod(leading), n


def _target(out: Tensor, shape: tuple[int, ...] | None) -> int:
    _check(out, shape)
    if not out.is_contiguous():
        raise ValueError("the tensor to be written must be contiguous")
    return out.data_ptr()
