"""The GPU of an Apple Silicon Mac: the kernels in shaders/, compiled and launched by PyTorch's MPS backend.

The CPU reads and writes the Metal buffers directly, so weights are never copied. Work goes to the GPU in short
batches, because macOS aborts a long one while the display is on. torch does not report an abort, so a kernel that adds
one to a counter follows each of our launches and ends each batch. If the counter falls short, work was lost.
"""

import functools
import math
import threading
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.layout import INT4_VALUES, Format
from deltafin.console import warn
from deltafin.errors import DeviceAborted
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.gpu import MAX_KDA_DIM, NARROW_TOKENS, Argument, Extent, GpuBackend, host_tensor, owner

# Saved states carry this. Change it when any bit of a kernel's result changes, so that they are computed again.
ARITHMETIC = "2"

# The work of a batch, at first and after each abort. The first is 50 ms at 600 billion multiply-adds a second, which
# is about half the peak of the slowest M1.
BATCH_WORK = (30e9, 5e9, 0.8e9)
COUNTER_MODULUS = 1 << 32

LANES = 32  # threads in a simdgroup
GROUP_THREADS = 128  # four simdgroups

# Results for each threadgroup along a grid's x and y, as the shaders assume. Other kernels have a thread for each.
TILES = {
    "matmul_narrow": (16, NARROW_TOKENS),
    **dict.fromkeys(("matmul", "combine"), (64, 32)),
    **dict.fromkeys(("row_sum", "rms_norm", "softmax", "kda_inputs", "kda"), (GROUP_THREADS // LANES, 1)),
}

SLAB_BYTES = 512 << 20  # at least
SMALL_BYTES = 1 << 20  # torch keeps buffers up to this size apart, in small heaps


def shader_source() -> str:
    sizes = {"LANES": LANES, "KEY_SLOTS": MAX_KDA_DIM // LANES}
    files = [Path(__file__).with_name("shaders") / name for name in ("weights.metal", "activations.metal")]
    defines = "".join(f"#define {name} {value}u\n" for name, value in sizes.items())
    defines += f"#define INT4_VALUES {', '.join(f'{value}.0f' for value in INT4_VALUES)}\n"
    return "#include <metal_stdlib>\n" + defines + "\n".join(file.read_text(encoding="utf-8") for file in files)


class MetalBackend(GpuBackend):
    name = "mps"
    kernel = "metal"
    shares_host_memory = True

    def __init__(self, cpu: CpuBackend, mps: Any = torch.mps, device: str = "mps") -> None:
        """Only an emulation passes `mps` and `device`."""
        super().__init__(cpu, torch.device(device))
        self.batch_work = BATCH_WORK[0]
        self._mps = mps
        self._thread = threading.get_ident()
        self._kernels: dict[str, Any] = {}
        self._slabs = Slabs(self.device)
        self._shared: dict[int, Tensor] = {}  # a host buffer's address -> the same bytes on the device
        self._queued_work = 0
        self._reading = False  # whether anything since the last `finish_reading` may read a host buffer
        self._aborted = False

        mps.synchronize()
        self._counter = torch.empty(1, dtype=torch.int32, device=self.device)
        self._counted = self._seen_from_host(self._counter).numpy().view(np.uint32)
        self._counted[0] = self._expected = 0

        self.model = getattr(torch._C, "_mps_get_name", lambda: "Apple GPU")()
        self._identify(shader_source().encode(), ARITHMETIC, f"torch {torch.__version__}")

    def launch(self, kernel: str, extent: Extent, *arguments: Argument, stored_as: Format | None = None) -> None:
        self._check_thread()
        self._check_nothing_lost()
        if any(isinstance(a, Tensor) and a.device.type != self.device.type for a in arguments):
            raise ValueError(f"{kernel} was given a tensor that is not on {self.device}")
        across, down = TILES.get(kernel, (GROUP_THREADS, 1))
        groups = math.ceil(extent[0] / across)
        threads = groups * GROUP_THREADS, math.ceil(extent[1] / down), extent[2]  # torch counts threads, not groups
        name = kernel if stored_as is None else f"{kernel}_{stored_as.name.lower()}"
        self._compiled(name)(*arguments, threads=threads, group_size=(GROUP_THREADS, 1, 1))
        self._reading = True
        self._count()  # here too, because torch may commit what is queued before we end the batch

    @functools.cached_property
    def _library(self) -> Any:
        """Compiled at the first launch, so that a compiler's error or crash falls in one of the probe's trials."""
        return self._mps.compile_shader(shader_source())

    def _compiled(self, name: str) -> Any:
        if name not in self._kernels:
            self._kernels[name] = getattr(self._library, name)
        return self._kernels[name]

    def _check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise RuntimeError("MPS was used from a second thread, which would kill the process")

    # Batches

    def make_room(self, work: int) -> None:
        if self._queued_work and self._queued_work + work > self.batch_work:
            self.synchronize()
        self._queued_work += work

    def synchronize(self) -> None:
        """End the batch, and note whether all of it ran. torch's own operations lie before the last count too."""
        self._check_thread()
        self._count()
        self._queued_work = 0
        try:
            self._mps.synchronize()
        except RuntimeError:  # an abort can surface here, as an index out of range among its stale values
            if self._counted[0] == self._expected:
                raise
        self._aborted |= bool(self._counted[0] != self._expected)

    def confirm(self) -> None:
        self.synchronize()
        self._check_nothing_lost()

    def recover(self) -> None:
        self.synchronize()
        self._counted[0], self._aborted = self._expected, False
        self.batch_work = next((work for work in BATCH_WORK if work < self.batch_work), BATCH_WORK[-1])
        warn("macOS aborted some of the GPU's work, so it is done again in smaller pieces; the result is the same.")

    def _count(self) -> None:
        self._compiled("count_one")(self._counter, threads=(LANES, 1, 1), group_size=(LANES, 1, 1))
        self._expected = (self._expected + 1) % COUNTER_MODULUS

    def _check_nothing_lost(self) -> None:
        if self._aborted:
            raise DeviceAborted("macOS aborted some of the GPU's work; try again, or set K3_DEV=cpu.")

    # Crossing between the host and the device. The CPU does the copying, because torch commits each copy of its own
    # at once, which leaves no place for a count after it.

    def to_device(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape, dtype=x.dtype, device=self.device)
        if x.numel():
            self.synchronize()  # kernels that are still queued may use this memory through a tensor that was freed
            self._seen_from_host(out).copy_(x)
        return out

    def to_host(self, x: Tensor) -> Tensor:
        self.confirm()
        out = torch.empty(x.shape, dtype=x.dtype, device="cpu")
        return out.copy_(self._seen_from_host(x)) if x.numel() else out

    def _seen_from_host(self, x: Tensor) -> Tensor:
        """The same memory as a CPU tensor. Touch it only while no queued work uses it."""
        storage = self._mps._host_alias_storage(x.untyped_storage())
        return torch.empty(0, dtype=x.dtype, device="cpu").set_(storage, x.storage_offset(), x.shape, x.stride())

    # Memory

    def host_buffer(self, nbytes: int) -> np.ndarray:
        on_device = self._locked_buffer(nbytes + host.ALIGNMENT, kind=nbytes)
        whole = self._seen_from_host(on_device).numpy()
        address = whole.ctypes.data
        self._shared[address] = on_device
        weakref.finalize(whole, self._shared.pop, address, None)
        return whole[-address % host.ALIGNMENT :][:nbytes]

    def upload(self, host: np.ndarray) -> Tensor:
        self._check_thread()
        address = owner(host).ctypes.data
        if address not in self._shared:
            return self.to_device(host_tensor(host))
        self._reading = True
        start = host.ctypes.data - address
        return self._shared[address][start : start + host.nbytes]

    def device_buffer(self, nbytes: int) -> Tensor:
        return self._locked_buffer(nbytes, kind="pinned")

    def _locked_buffer(self, nbytes: int, kind: object) -> Tensor:
        self.synchronize()  # as in `to_device`
        buffer = self._slabs.take(nbytes, kind)
        host.lock_in_ram(self._seen_from_host(buffer).numpy(), until_dropped=buffer)
        return buffer

    def finish_reading(self) -> None:
        if self._reading:
            self.synchronize()
            self._reading = False

    def device_memory_bytes(self) -> int:
        return self._mps.recommended_max_memory()

    def hidden_bytes(self) -> int:
        touched_by_host = sum(len(buffer) for buffer in list(self._shared.values()))
        return max(0, self._mps.driver_allocated_memory() - touched_by_host)

    def stranded_bytes(self) -> int:
        return self._slabs.stranded_bytes()

    def release_cached(self) -> None:
        self.synchronize()
        self._mps.empty_cache()


@dataclass
class _Slab:
    storage: weakref.ref[torch.UntypedStorage]  # only its buffers keep it alive
    kind: object
    free_bytes: int
    buffers: list[tuple[weakref.ref[Tensor], int]] = field(default_factory=list)  # with their sizes


class Slabs:
    """Metal memory for weights, cut from slabs that hold nothing else.

    torch packs buffers under 512 MiB into heaps of 1 GiB, and frees only an empty heap. Left to torch, weights would
    share their heaps with a sequence's state, and dropping them would free nothing. A slab is large enough to get a
    heap of its own, so it goes back to the system with its last buffer. The place of a dropped buffer is never handed
    out again, because views of it may remain. Instead the budget watches `stranded_bytes`, and drops every weight if
    that grows.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[_Slab] = []

    def take(self, nbytes: int, kind: object) -> Tensor:
        """uint8 memory. Only buffers of one `kind` share a slab, so give one to those that are dropped together."""
        if nbytes <= SMALL_BYTES:
            return self._empty(nbytes)
        size = math.ceil(nbytes / host.ALIGNMENT) * host.ALIGNMENT
        slab, storage = self._with_room(size, kind)
        buffer = self._empty(0).set_(storage, storage.nbytes() - slab.free_bytes, (nbytes,), (1,))
        slab.free_bytes -= size
        slab.buffers.append((weakref.ref(buffer), size))
        return buffer

    def stranded_bytes(self) -> int:
        """The dropped buffers of slabs that are still in use."""
        in_use = (slab for slab in self._slabs if slab.storage() is not None)
        return sum(size for slab in in_use for buffer, size in slab.buffers if buffer() is None)

    def _with_room(self, size: int, kind: object) -> tuple[_Slab, torch.UntypedStorage]:
        self._slabs = [slab for slab in self._slabs if slab.storage() is not None]
        for slab in self._slabs:
            if slab.kind == kind and slab.free_bytes >= size and (storage := slab.storage()) is not None:
                return slab, storage
        storage = self._empty(math.ceil(SLAB_BYTES / size) * size).untyped_storage()  # equal buffers leave no gap
        self._slabs.append(_Slab(weakref.ref(storage), kind, storage.nbytes()))
        return self._slabs[-1], storage

    def _empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
