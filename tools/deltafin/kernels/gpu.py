"""The backend's operations as kernel launches. Metal and Triton have the same kernels, with the same arguments.

A subclass owns the memory and turns a launch's extent into its own grid. Operations named in `on_cpu` are handed
to the CPU backend instead; the probe decides which, before the model loads.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.kernels.gpu_weights import check_matrix, row_slice

Extent = tuple[int, int, int]  # how many results there are along each axis of a kernel's grid
Argument = Tensor | int | float

MATMULS = {Format.BF16: "bf16 matmul", Format.INT8: "int8 matmul", Format.MXFP4: "MXFP4 matmul"}
MAX_KDA_DIM = 256  # a row of the state stays in registers
ATTENTION_TOKENS = 128  # queries that are absorbed at once
ATTENTION_SCORE_BYTES = 48 << 20  # held twice: as scores and as weights
FP16_WEIGHTS = 32 << 20  # weights that are expanded at once
FP16_COLUMNS = 16384  # MPS on M1 and M2 multiplies wrongly from 32,767 columns on


class GpuBackend(Backend):
    model: str  # the chip or card
    identity: str  # everything but placement that the bits and the probe's results depend on
    can_share_memory = False  # if so, setting `shares_host_memory` makes later host buffers the device's own

    def __init__(self, cpu: Backend, device: torch.device) -> None:
        self.cpu = cpu
        self.device = device
        self.on_cpu: frozenset[str] = frozenset()
        self.fp16_from: int | None = None

    def place(self, on_cpu: Iterable[str] = (), fp16_from: int | None = None) -> None:
        """Fix which operations run on the CPU, and from how many tokens on a matmul runs in fp16."""
        self.on_cpu, self.fp16_from = frozenset(on_cpu), fp16_from
        moved = ", ".join(sorted(self.on_cpu))
        self.description = f"{self.name} ({self.model}): {self.kernel} kernels"
        self.description += f", except {moved} on the CPU ({self.cpu.kernel})" if moved else " for every operation"
        self.arithmetic = f"{self.identity}; {self.cpu.arithmetic} for [{moved}]; fp16 from {fp16_from}"

    def close(self) -> None:
        self.cpu.close()

    @abstractmethod
    def launch(self, kernel: str, extent: Extent, *arguments: Argument, stored_as: Format | None = None) -> None:
        """Start a kernel, in its version for weights of the format `stored_as`."""

    def weights_on_host(self, data: Tensor) -> Tensor:
        return data.cpu()

    # Operations

    def matmul(self, x: Tensor, weights: Matrix, out: Tensor | None = None) -> Tensor:
        check_matrix(weights, x.shape[1])
        out = self._empty(len(x), weights.rows) if out is None else out
        if out.shape != (len(x), weights.rows) or (weights.rows > 1 and out.stride(1) != 1):
            raise ValueError(f"out must be [{len(x)}, {weights.rows}] with contiguous rows")
        if MATMULS[weights.format] in self.on_cpu:
            out.copy_(self._borrow(self.cpu.matmul, x, weights))
        elif self.fp16_from is not None and len(x) >= self.fp16_from:
            self._matmul_fp16(x, weights, out)
        else:
            self._product("matmul", out, x.contiguous(), weights)
        return out

    def situ(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        if "situ" in self.on_cpu:
            return self._borrow(self.cpu.situ, gate, up, situ)
        out, count = self._empty(*gate.shape), gate.numel()
        self._run("situ", (count, 1, 1), out, gate, up.view_as(gate), count, float(situ.beta), float(situ.linear_beta))
        return out

    def sigmoid(self, x: Tensor) -> Tensor:
        if "sigmoid" in self.on_cpu:
            return self._borrow(self.cpu.sigmoid, x)
        out = self._empty(*x.shape)
        self._run("sigmoid", (x.numel(), 1, 1), out, x, x.numel())
        return out

    def row_sum(self, x: Tensor) -> Tensor:
        if "row_sum" in self.on_cpu:
            return self._borrow(self.cpu.row_sum, x)
        out = self._empty(*x.shape[:-1])
        self._run("row_sum", (out.numel(), 1, 1), out, x, out.numel(), x.shape[-1])
        return out

    def softmax(self, x: Tensor) -> Tensor:
        if "softmax" in self.on_cpu:
            return self._borrow(self.cpu.softmax, x)
        return self._softmax(x, seen=x.shape[-1], first_row=0, heads=1, scale=1.0)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if "rms_norm" in self.on_cpu:
            return self._borrow(self.cpu.rms_norm, x, weight, eps)
        out, rows, n = self._empty(*x.shape), x.shape[:-1].numel(), x.shape[-1]
        self._run("rms_norm", (rows, 1, 1), out, x, weight.view(n), rows, n, float(eps))
        return out

    def weighted_sum(self, weights: Tensor, vectors: Tensor) -> Tensor:
        if "weighted_sum" in self.on_cpu:
            return self._borrow(self.cpu.weighted_sum, weights, vectors)
        tokens, n, dim = vectors.shape
        out = self._empty(tokens, dim)
        self._run("weighted_sum", (dim, tokens, 1), out, weights.view(tokens, n), vectors, n, dim)
        return out

    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        if "conv" in self.on_cpu:
            return self._borrow(self.cpu.conv, x, weight)
        channels, width = weight.shape
        out = self._empty(len(x) - width + 1, channels)
        self._run("conv", (channels, len(out), 1), out, x.view(len(x), channels), weight, width, channels)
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
        tokens, heads, dim = q.shape
        if not (state.shape == new_state.shape == (heads, dim, dim) and new_state.is_contiguous()):
            raise ValueError(f"both states must be [{heads}, {dim}, {dim}], and the new one contiguous")
        if "kda" in self.on_cpu or dim > MAX_KDA_DIM:
            on_host = torch.empty(state.shape, device="cpu")
            out = self._borrow(self.cpu.kda, q, k, v, g, beta, a_log, dt_bias, lower_bound, state, on_host)
            new_state.copy_(on_host)
            return out
        out, prepared, rows = self._empty(tokens, heads, dim), self._empty(tokens, heads, 3, dim), tokens * heads
        raw = q, k.view_as(q), g.view_as(q), a_log[:heads].view(heads), dt_bias.view(heads * dim)
        self._run("kda_inputs", (rows, 1, 1), prepared, *raw, rows, heads, dim, float(lower_bound))
        steps = prepared, v.view_as(q), beta.view(tokens, heads)
        self._run("kda", (dim, heads, 1), out, new_state, state, *steps, tokens, heads, dim)
        return out

    def latent_attention(self, q: Tensor, kv_b: Matrix, latents: Tensor, scale: float) -> Tensor:
        if "attention" in self.on_cpu:
            return self._borrow(self.cpu.latent_attention, q, kv_b, latents, scale)
        check_matrix(kv_b, kv_b.columns)
        q, (tokens, heads, key_dim), (positions, width) = q.contiguous(), q.shape, latents.shape
        rank, head_rows = kv_b.columns, kv_b.rows // heads
        nope_dim = key_dim - (width - rank)
        if positions < tokens:
            raise ValueError("the latents must end with the queries' own")
        out = self._empty(tokens, heads, head_rows - nope_dim)
        for start in range(0, tokens, ATTENTION_TOKENS):
            batch = slice(start, start + ATTENTION_TOKENS)
            queries = self._empty(len(q[batch]), heads, width)
            self._product("combine", queries[..., :rank], q[batch, :, :nope_dim], kv_b, head_rows)
            queries[..., rank:] = q[batch, :, nope_dim:]
            mixed = self._attend(queries, latents, rank, positions - tokens + start + 1, scale)
            self._product("matmul", out[batch], mixed, row_slice(kv_b, nope_dim, kv_b.rows), head_rows)
        return out

    # Their parts

    def _attend(self, queries: Tensor, latents: Tensor, rank: int, seen: int, scale: float) -> Tensor:
        """Each head's mean of the latents, weighted by attention. The first token sees `seen` positions."""
        tokens, heads, width = queries.shape
        queries, mixed = queries.view(-1, width), self._empty(tokens * heads, rank)
        stored = Matrix(Format.F32, len(latents), width, latents.contiguous().view(-1).view(torch.uint8))
        step = max(1, ATTENTION_SCORE_BYTES // (4 * len(latents)))
        for start in range(0, len(queries), step):
            stop = min(start + step, len(queries))
            scores = self._empty(stop - start, seen + (stop - 1) // heads)
            self._product("matmul", scores, queries[start:stop], stored)
            self._product("combine", mixed[start:stop], self._softmax(scores, seen, start, heads, scale), stored)
        return mixed.view(tokens, heads, rank)

    def _softmax(self, x: Tensor, seen: int, first_row: int, heads: int, scale: float) -> Tensor:
        out, rows = self._empty(*x.shape), x.shape[:-1].numel()
        self._run("softmax", (rows, 1, 1), out, x, rows, x.shape[-1], seen, first_row, heads, float(scale))
        return out

    def _product(self, kernel: str, out: Tensor, x: Tensor, weights: Matrix, head_rows: int = 0) -> None:
        """x times the weights ("combine") or their transpose ("matmul").

        With `head_rows`, x and out are [tokens, heads, n], and each head has so many rows of the weights.
        """
        tokens, inputs, outputs = len(x), x.shape[-1], out.shape[-1]
        heads, out_step, x_step = (x.shape[1], out.stride(1), x.stride(1)) if head_rows else (1, 0, 0)
        if tokens:
            _check_fp32(out, x)
            sizes = tokens, inputs, outputs, out.stride(0), x.stride(0), out_step, x_step, head_rows
            kernel = "matvec" if kernel == "matmul" and tokens == 1 else kernel
            self.launch(kernel, (outputs, tokens, heads), out, x, *sizes, *_stored(weights), stored_as=weights.format)

    def _matmul_fp16(self, x: Tensor, weights: Matrix, out: Tensor) -> None:
        peak = x.abs().amax(1, keepdim=True).clamp_min(1e-30)  # fp16 ends at 65,504, and activations need not
        parts = [part.contiguous() for part in (x / peak).half().split(FP16_COLUMNS, 1)]
        step = max(1, FP16_WEIGHTS // weights.columns)
        for start in range(0, weights.rows, step):
            block = row_slice(weights, start, min(start + step, weights.rows))
            expanded = torch.empty((block.rows, block.columns), dtype=torch.float16, device=self.device)
            extent = block.columns, block.rows, 1
            self.launch("expand", extent, expanded, block.rows, *_stored(block), stored_as=block.format)
            pairs = zip(parts, expanded.split(FP16_COLUMNS, 1), strict=True)
            out[:, start : start + step] = peak * sum(torch.mm(a, b.contiguous().T).float() for a, b in pairs)

    def _run(self, kernel: str, extent: Extent, *arguments: Argument) -> None:
        """Launch a kernel on activations. Callers `view` a tensor that must match another, which checks its size."""
        if all(extent):
            _check_fp32(*arguments)
            self.launch(kernel, extent, *(a.contiguous() if isinstance(a, Tensor) else a for a in arguments))

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _borrow(self, operation: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Run one of the CPU backend's operations on this device's tensors."""
        return operation(*map(self._on_host, arguments)).to(self.device)

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Matrix):
            scales = None if value.scales is None else self.weights_on_host(value.scales)
            return replace(value, data=self.weights_on_host(value.data), scales=scales)
        return value.cpu() if isinstance(value, Tensor) else value


def _stored(weights: Matrix) -> tuple[Tensor, Tensor, int, int]:
    """A kernel's last arguments. Every one must be bound, so a format without scales of its own repeats its data."""
    scales = weights.data if weights.scales is None else weights.scales
    return weights.data, scales, weights.columns, weights.format.row_bytes(weights.columns)


def _check_fp32(*arguments: Argument) -> None:
    if any(isinstance(a, Tensor) and a.dtype != torch.float32 for a in arguments):
        raise TypeError("activations must be fp32")
