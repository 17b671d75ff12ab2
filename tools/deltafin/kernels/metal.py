"""The GPU of an Apple Silicon Mac: the kernels in shaders/, compiled and launched by PyTorch's MPS backend.

Copies to the device always block, because MPS reads a non-blocking copy's source whenever it likes. Once the probe
allows it, host buffers are Metal buffers seen from the CPU, and weights are not copied at all.
"""

import hashlib
import platform
import threading
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend
from deltafin.kernels.gpu import MAX_KDA_DIM, Argument, Extent, GpuBackend
from deltafin.kernels.gpu_weights import host_tensor, owner

PAGE_BYTES = 16384
LANES = 32  # threads in a simdgroup
GROUP_THREADS = 128  # four simdgroups, which share a tile's activations in their core's cache
ROWS = TOKENS = 4  # a simdgroup's tile of a matmul

# Results for each simdgroup along a grid's x and y. Any other kernel has a thread for each result.
TILES = {
    "matvec": (ROWS, 1),
    "matmul": (ROWS, TOKENS),
    "combine": (LANES, TOKENS),
    **dict.fromkeys(("row_sum", "rms_norm", "softmax", "kda_inputs", "kda"), (1, 1)),
}


def shader_source() -> str:
    sizes = {"LANES": LANES, "ROWS": ROWS, "TOKENS": TOKENS, "KEY_SLOTS": MAX_KDA_DIM // LANES}
    files = [Path(__file__).with_name("shaders") / name for name in ("weights.metal", "activations.metal")]
    defines = "".join(f"#define {name} {value}u\n" for name, value in sizes.items())
    return "#include <metal_stdlib>\n" + defines + "\n".join(file.read_text(encoding="utf-8") for file in files)


class MetalBackend(GpuBackend):
    name = "mps"
    kernel = "metal"
    can_share_memory = True
    shares_host_memory = False  # until the probe allows it: an upload is a copy, though within the same RAM

    def __init__(self, cpu: Backend, mps: Any = torch.mps, device: str = "mps") -> None:
        """`mps` and `device` are other than these only in emulation."""
        super().__init__(cpu, torch.device(device))
        self._mps = mps
        self._thread = threading.get_ident()
        self._kernels: dict[str, Any] = {}
        self._library: Any = None
        self._shared: dict[int, Tensor] = {}  # a host buffer's address -> the same bytes on the device
        self.model = getattr(torch._C, "_mps_get_name", lambda: "Apple GPU")()
        digest = hashlib.sha256(shader_source().encode()).hexdigest()[:12]
        self.identity = f"metal {digest}, {self.model}, torch {torch.__version__}, {platform.platform()}"
        self.place()

    def launch(self, kernel: str, extent: Extent, *arguments: Argument, stored_as: Format | None = None) -> None:
        self._check_thread()
        if any(isinstance(a, Tensor) and a.device.type != self.device.type for a in arguments):
            raise ValueError(f"{kernel} was given a tensor that is not on {self.device}")
        across, down = TILES.get(kernel, (LANES, 1))
        groups = -(-extent[0] // (across * GROUP_THREADS // LANES))
        threads = groups * GROUP_THREADS, -(-extent[1] // down), extent[2]  # torch counts threads, not groups
        name = kernel if stored_as is None else f"{kernel}_{stored_as.name.lower()}"
        self._compiled(name)(*arguments, threads=threads, group_size=(GROUP_THREADS, 1, 1))

    def _compiled(self, name: str) -> Any:
        if name not in self._kernels:
            if self._library is None:
                self._library = self._mps.compile_shader(shader_source())
            self._kernels[name] = getattr(self._library, name)
        return self._kernels[name]

    def _check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise RuntimeError("MPS was used from a second thread, which would kill the process")

    # Memory

    def host_buffer(self, nbytes: int) -> np.ndarray:
        if not self.shares_host_memory:
            return host.aligned_buffer(nbytes)
        on_device = self.device_buffer(nbytes + PAGE_BYTES)
        whole = self.weights_on_host(on_device).numpy()
        address = whole.ctypes.data
        self._shared[address] = on_device
        weakref.finalize(whole, self._shared.pop, address, None)
        return whole[-address % PAGE_BYTES :][:nbytes]

    def weights_on_host(self, data: Tensor) -> Tensor:
        if not self.shares_host_memory:
            return data.cpu()
        self.synchronize()  # even for new memory: kernels that are still queued may use it under its last name
        storage = self._mps._host_alias_storage(data.untyped_storage())
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, data.storage_offset(), data.shape, (1,))

    def upload(self, host: np.ndarray) -> Tensor:
        self._check_thread()
        address = owner(host).ctypes.data
        if address not in self._shared:
            return host_tensor(host).to(self.device, copy=True)
        self.synchronize()  # torch asks for this between the host's writes and the kernels that read them
        start = host.ctypes.data - address
        return self._shared[address][start : start + host.nbytes]

    def device_buffer(self, nbytes: int) -> Tensor:
        self._check_thread()
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def finish_reading(self) -> None:
        if self._shared:
            self.synchronize()

    def synchronize(self) -> None:
        self._check_thread()
        self._mps.synchronize()

    def device_memory_bytes(self) -> int | None:
        return self._mps.recommended_max_memory() if self.shares_host_memory else None

    def hidden_bytes(self) -> int:
        touched_by_host = sum(len(buffer) for buffer in list(self._shared.values()))
        return max(0, self._mps.driver_allocated_memory() - touched_by_host)

    def release_cached(self) -> None:
        self.synchronize()
        self._mps.empty_cache()
