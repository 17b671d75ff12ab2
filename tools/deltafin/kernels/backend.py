"""What the model asks of a device.

Every operation sums in one fixed order, so a row of its result depends on that row's inputs alone: not on how
many other rows or tokens are in the call, nor on threads or alignment. Activations are fp32 tensors on `device`;
they may be strided views, and an operation changes its inputs only where it says so. One thread owns a backend.

macOS may abort work on its GPU without telling torch, which leaves old and plausible values in the results. So nothing
that a device computed or copied may be kept until `confirm` has returned, and tensors cross between the host and the
device only through `to_device` and `to_host`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from deltafin.checkpoint.layout import Format

if TYPE_CHECKING:  # setup and the doctor load this module without torch
    import torch
    from torch import Tensor

    from deltafin.kernels.cpu import CpuBackend

CHUNK_BYTES = 32 << 20  # of the widest temporary in a chain of operations
KdaGate = tuple["Tensor", "Tensor", float]  # a_log [heads], dt_bias [heads * dim], and the least log of a decay


@dataclass(frozen=True, slots=True)
class Matrix:
    """Rows of weights, as stored, in memory that the device can read. They may start at any even address."""

    format: Format
    rows: int
    columns: int
    data: Tensor  # uint8 [rows * format.row_bytes(columns)]
    scales: Tensor | None = None  # where the format keeps them apart: uint8 [rows * format.scale_bytes(columns)]
    memo: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)  # for a backend's use


@dataclass(frozen=True, slots=True)
class Situ:
    """situ(g, u) = beta tanh(g / beta) sigmoid(g) * linear_beta tanh(u / linear_beta)"""

    beta: float
    linear_beta: float


class Backend(ABC):
    device: torch.device
    name: str  # "cpu", "mps" or "cuda:N"
    kernel: str  # "avx512", "avx2", "neon", "scalar", "metal" or "triton"
    description: str  # for start-up: what runs where
    arithmetic: str  # two backends give the same bits if and only if this is equal; saved states carry it
    shares_host_memory: bool  # False where the device has memory of its own

    @property
    @abstractmethod
    def cpu(self) -> CpuBackend:
        """The backend for work that stays on the CPU."""

    # Weight buffers

    @abstractmethod
    def host_buffer(self, nbytes: int) -> np.ndarray:
        """uint8 memory for file reads to land in, aligned to 16 KiB. Dropping it frees it."""

    @abstractmethod
    def upload(self, host: np.ndarray) -> Tensor:
        """A slice of a host buffer as a uint8 tensor on the device.

        Where memory is shared this may be the same bytes, valid until the host buffer is next written.
        """

    @abstractmethod
    def device_buffer(self, nbytes: int) -> Tensor:
        """uint8 memory on the device, for weights that stay. Dropping it frees it."""

    def finish_reading(self) -> None:  # noqa: B027
        """Return once nothing started so far still reads a host buffer, so that one may be written again."""

    def synchronize(self) -> None:  # noqa: B027
        """Return once everything started so far has ended. This is for timing, and proves nothing."""

    def device_memory_bytes(self) -> int | None:
        """The most that this process should keep on the device, or None if only the host's budget limits it."""
        return None

    def hidden_bytes(self) -> int:
        """Host memory that the device's driver holds for us outside the process's resident set."""
        return 0

    def stranded_bytes(self) -> int:
        """Weight buffers that were dropped, but cannot go back to the system until their neighbours are dropped too."""
        return 0

    def release_cached(self) -> None:  # noqa: B027
        """Give memory that was freed, but is kept for reuse, back to the system."""

    def close(self) -> None:  # noqa: B027
        """Stop threads and free buffers."""

    # Results

    def to_device(self, x: Tensor) -> Tensor:
        """A CPU tensor's values on the device. On the CPU this is `x` itself."""
        return x.to(self.device)

    def from_numpy(self, values: np.ndarray) -> Tensor:
        """`to_device` for an array. On the CPU the two share their memory."""
        import torch

        return self.to_device(torch.from_numpy(values))

    def to_host(self, x: Tensor) -> Tensor:
        """A device tensor's values on the CPU, once `confirm` has passed. On the CPU this is `x` itself."""
        return x.cpu()

    def confirm(self) -> None:  # noqa: B027
        """Raise DeviceAborted if any work started so far was silently lost, and go on raising it until `recover`.

        `to_host` and the operations may raise it too. The methods for weight buffers never do, so that cleaning up
        cannot fail. Only Metal has anything to check: CUDA reports a failure itself, before any result is read.
        """

    def recover(self) -> None:  # noqa: B027
        """After DeviceAborted, prepare to redo the work in smaller pieces, which gives the same bits.

        The caller drops whatever it put on the device since the last `confirm`.
        """

    # Activations. Torch does these exactly. On the CPU it has one thread and fresh memory, so that backend has its own.

    def reuse_memory(self, nbytes: int) -> None:  # noqa: B027
        """Until the next call, results take at most about so much between them, and their memory is worth keeping."""

    @abstractmethod
    def empty(self, *shape: int) -> Tensor:
        """fp32 memory on the device."""

    def add(self, a: Tensor, b: Tensor | float) -> Tensor:
        """With torch's broadcasting."""
        return a + b

    def multiply(self, a: Tensor, b: Tensor | float) -> Tensor:
        """With torch's broadcasting."""
        return a * b

    def copy(self, x: Tensor, out: Tensor) -> None:
        """Into a tensor of the same shape, which does not overlap it."""
        out.copy_(x)

    @abstractmethod
    def concatenate(self, parts: Sequence[Tensor], dim: int = 0) -> Tensor: ...

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        """x [n, columns], int64 rows [count] -> [count, columns]"""
        return x.index_select(0, rows)

    def top(self, scores: Tensor, count: int) -> Tensor:
        """The places of each row's largest, largest first. Unlike `topk`, a stable sort has one answer everywhere."""
        return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]

    # Operations

    @abstractmethod
    def matmul(self, x: Tensor, weights: Matrix, out: Tensor | None = None) -> Tensor:
        """x [tokens, columns] times the transpose of `weights`: [tokens, rows].

        `out` may be a slice of the columns of a wider contiguous tensor.
        """

    def linear(self, x: Tensor, weights: Matrix) -> Tensor:
        """`matmul` with any leading dimensions: [..., columns] -> [..., rows]"""
        return self.matmul(x.flatten(0, -2), weights).view(*x.shape[:-1], weights.rows)

    def expert(self, x: Tensor, gate: Matrix, up: Matrix, down: Matrix, situ: Situ, out: Tensor) -> None:
        """One routed expert on x [tokens, latent], into the contiguous `out` [tokens, latent].

        The matrices of a 2-bit expert are the only ones that stay on the CPU whatever the device is.
        """
        self.matmul(self.situ(self.matmul(x, gate), self.matmul(x, up), situ), down, out)

    @abstractmethod
    def situ(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        """Elementwise, on two tensors of one shape."""

    @abstractmethod
    def sigmoid(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def row_sum(self, x: Tensor) -> Tensor:
        """[..., n] -> [...]"""

    @abstractmethod
    def softmax(self, x: Tensor) -> Tensor:
        """Over the last dimension, which is short."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """weight * x / sqrt(mean(x²) + eps) over the last dimension: x [..., n], weight [n]."""

    @abstractmethod
    def weighted_sum(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """weights [tokens, n], vectors [tokens, n, dim] -> [tokens, dim], added from the first to the last."""

    @abstractmethod
    def conv(self, x: Tensor, weight: Tensor) -> Tensor:
        """The causal filter and its SiLU: y[t, c] = silu(sum over j of weight[c, j] * x[t + j, c]).

        x [width - 1 + tokens, channels] starts with the inputs before the first token; weight is [channels, width].
        """

    @abstractmethod
    def kda(self, inputs: Sequence[Tensor], gate: KdaGate, state: Tensor, new_state: Tensor) -> Tensor:
        """The KDA recurrence, one token after another. Returns S q: [tokens, heads, dim].

        The inputs are raw: q, k, v and g, each [tokens, heads, dim], and beta [tokens, heads].
        This normalises q and k, and applies the gate's and beta's sigmoids. `state` [heads, value, key] is left
        as it is; the state after the last token goes into `new_state`, another contiguous tensor of that shape.
        """

    @abstractmethod
    def latent_attention(self, q: Tensor, kv_b: Matrix, latents: Tensor, scale: float) -> Tensor:
        """Causal MLA on latents, with `kv_b_proj` absorbed. Returns [tokens, heads, value_dim].

        q is [tokens, heads, nope_dim + rope_dim]. `latents` [positions, kv_rank + rope_dim] is contiguous, and its
        last `tokens` rows are the queries' own. `kv_b` (in any spine's format) has kv_rank columns and, for each
        head, nope_dim key rows and then value_dim value rows. Scratch memory stays under 256 MiB at any length.
        """

    @abstractmethod
    def index_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """K3.1's indexer: out[t, s] = sum over h of weights[t, h] * max(0, q[t, h] . keys[s]).

        q is [tokens, heads, dim], weights [tokens, heads] and keys [positions, dim]. The result is on the CPU.
        """

    # Chains of those operations. They go a chunk of tokens at a time, so that a long pass holds no temporaries for all
    # of its tokens, and no bit depends on the chunks. The CPU does each chain in one step, with the same bits.
    # A *stack* is a list of parts [tokens, vectors, dim], and stands for their concatenation along the vectors.

    def situ_in_place(self, gate: Tensor, up: Tensor, situ: Situ) -> Tensor:
        """Both are [..., tokens, width]. The result may take the place of the gate."""
        gates, ups = gate.flatten(0, -2), up.flatten(0, -2)
        tokens, width = gates.shape
        return self._by_chunks(lambda at: self.situ(gates[at], ups[at], situ), tokens, width, gates).view_as(gate)

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """rms_norm(x) * sigmoid(gate). Both are [tokens, heads, dim]. The result may take the place of x."""

        def gated(at: slice) -> Tensor:
            return self.rms_norm(x[at], weight, eps) * self.sigmoid(gate[at])

        return self._by_chunks(gated, len(x), x.shape[1] * x.shape[2], x)

    def stepwise_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """`rms_norm` as Moonshot's code writes it, in which each square is rounded before it is added."""
        rows = x.flatten(0, -2)

        def normed(at: slice) -> Tensor:
            mean = self.row_sum(rows[at] * rows[at]).div_(x.shape[-1])
            return weight * (rows[at] * (mean + eps).rsqrt()[:, None])

        return self._by_chunks(normed, len(rows), x.shape[-1]).view(x.shape)

    def convolve(self, x: Tensor, weight: Tensor, history: Tensor, new_history: Tensor) -> None:
        """`conv` on x [tokens, channels] in place, with weight [channels, 1, width].

        `history` [width - 1, channels] has the inputs before x, and `new_history` gets the last ones.
        """
        for rows in x.split(max(1, CHUNK_BYTES // (4 * x.shape[1]))):
            inputs = self.concatenate([history, rows])
            rows.copy_(self.conv(inputs, weight[:, 0]))
            history = inputs[len(rows) :]
        new_history.copy_(history)

    def mix(self, stack: Sequence[Tensor], score_weight: Tensor, eps: float) -> Tensor:
        """AttnRes: each token's vectors, weighted by the softmax of `row_sum(rms_norm(vector))`: [tokens, dim]."""

        def mixed(vectors: Tensor, at: slice) -> Tensor:
            return self.weighted_sum(self.softmax(self.row_sum(self.rms_norm(vectors, score_weight, eps))), vectors)

        return self._over_stack(stack, mixed)

    def product_sums(self, stack: Sequence[Tensor], factors: tuple[Tensor, Tensor] | None) -> Tensor:
        """`row_sum` of the stack times the factors [tokens, vectors, 1] and [dim]. With no factors, of its squares."""

        def summed(vectors: Tensor, at: slice) -> Tensor:
            return self.row_sum(vectors * vectors if factors is None else vectors * factors[0][at] * factors[1])

        return self._over_stack(stack, summed)

    def weigh_stack(self, weights: Tensor, stack: Sequence[Tensor]) -> Tensor:
        """`weighted_sum` of a stack."""
        return self._over_stack(stack, lambda vectors, at: self.weighted_sum(weights[at], vectors))

    def weigh_rows(self, weights: Tensor, x: Tensor, rows: np.ndarray) -> Tensor:
        """`weighted_sum` of x[rows], with x [n, dim], and weights and int64 rows [tokens, terms]."""
        index, (tokens, terms), dim = self.from_numpy(rows), rows.shape, x.shape[1]

        def summed(at: slice) -> Tensor:
            return self.weighted_sum(weights[at], self.gather(x, index[at].view(-1)).view(-1, terms, dim))

        return self._by_chunks(summed, tokens, terms * dim)

    def _over_stack(self, stack: Sequence[Tensor], compute: Callable[[Tensor, slice], Tensor]) -> Tensor:
        def on_joined(at: slice) -> Tensor:
            return compute(self.concatenate([part[at] for part in stack], 1), at)

        return self._by_chunks(on_joined, len(stack[0]), sum(part.shape[1] * part.shape[2] for part in stack))

    def _by_chunks(
        self, compute: Callable[[slice], Tensor], tokens: int, floats: int, out: Tensor | None = None
    ) -> Tensor:
        """`compute` on all tokens. Its widest temporary has `floats` for each. Several chunks are joined in `out`."""
        step = max(1, CHUNK_BYTES // (4 * floats))
        part = compute(slice(step))
        if tokens <= step:
            return part
        out = self.empty(tokens, *part.shape[1:]) if out is None else out
        out[:step] = part
        for start in range(step, tokens, step):
            out[start : start + step] = compute(slice(start, start + step))
        return out
