"""An NVIDIA GPU: the Triton kernels, pinned host buffers, and a stream of its own for copies.

An upload is queued on the copy stream and the kernels wait for it on theirs, so one block crosses the bus while
the block before it is multiplied. A host buffer is free again when its copy ends, not when its kernels do.
"""

import contextlib
import math
import weakref
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.layout import INT4_VALUES, Format
from deltafin.console import warn
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.gpu import NARROW_TOKENS, Argument, Extent, GpuBackend, host_tensor, owner

# Saved states carry this. Change it when any bit of a kernel's result changes, so that they are computed again.
ARITHMETIC = "2"
UPLOADS_AHEAD = 8  # of the kernels; each holds a block of VRAM until they have run
RESERVED_BYTES = 1 << 30  # of free VRAM: those blocks, the kernels' code and the allocator's slack

# Results for each program along a grid's x and y. A tile changes the speed only, never a bit.
TILES = {
    "matmul_narrow": (16, NARROW_TOKENS),
    "matmul": (64, 64),
    "combine": (64, 32),  # with 64 tokens, some formats spill registers
    "expand": (512, 4),
    "kda": (16, 1),
    "kda_inputs": (4, 1),
    **dict.fromkeys(("row_sum", "rms_norm", "softmax"), (1, 1)),
    **dict.fromkeys(("sigmoid", "situ", "weighted_sum", "conv"), (512, 1)),
}
# The inputs that a product takes at a step: a power of two from 16 to 256. A deeper wide tile spills registers.
DEPTHS = {"matmul_narrow": 128, "matmul": 16, "combine": 16}
PACKED_COMBINE_ACROSS = 32  # at most: its decoder needs the most registers, and a wider tile spills on sm_80


class CudaBackend(GpuBackend):
    kernel = "triton"
    shares_host_memory = False
    transposes_inputs = True

    def __init__(self, cpu: CpuBackend, index: int, cuda: Any = torch.cuda, device: str | None = None) -> None:
        """Only an emulation passes `cuda` and `device`."""
        import triton

        from deltafin.kernels import triton_kernels

        self.name = f"cuda:{index}"
        super().__init__(cpu, torch.device(device or self.name))
        self.tiles, self.depths = dict(TILES), dict(DEPTHS)
        self._kernels = vars(triton_kernels) | {"matmul_narrow": triton_kernels.matmul}
        self._decoders = triton_kernels.DECODERS
        self._cuda = cuda
        cuda.set_device(index)  # Triton launches on the thread's current device
        self._compute, self._copies = cuda.current_stream(), cuda.Stream()
        self._ahead: deque[Any] = deque()  # for each recent upload, an event after the kernels queued before it
        self._pinning = True
        self.model = cuda.get_device_name(index)
        self.card_bytes = cuda.mem_get_info()[1] - RESERVED_BYTES
        source = Path(triton_kernels.__file__).read_bytes() + Path(__file__).read_bytes()  # this file has the tiles
        versions = f"torch {torch.__version__}, triton {triton.__version__}"
        self._identify(source + repr(INT4_VALUES).encode(), ARITHMETIC, versions)

    def launch(self, kernel: str, extent: Extent, *arguments: Argument, stored_as: Format | None = None) -> None:
        across, down = self.tiles[kernel]
        if (kernel, stored_as) == ("combine", Format.PACKED):
            across = min(across, PACKED_COMBINE_ACROSS)
        counts = math.ceil(extent[0] / across), math.ceil(extent[1] / down)
        constants: dict[str, Any] = {"ACROSS": across}
        if stored_as is not None:
            constants |= {"DOWN": down, "DECODE": self._decoders[stored_as]}
        if kernel in self.depths:
            constants["DEPTH"] = self.depths[kernel]
        if kernel.startswith("kda"):  # the head's size is their last integer, and a block is a power of two wide
            dim = next(a for a in reversed(arguments) if isinstance(a, int))
            constants["KEYS"] = 1 << (dim - 1).bit_length()
        grid = (counts[0] * counts[1] * extent[2],)  # flat, because CUDA's other two axes end at 65,535
        self._kernels[kernel][grid](*arguments, **constants, enable_fp_fusion=False)

    # Memory

    def host_buffer(self, nbytes: int) -> np.ndarray:
        """Registers our own mapping with CUDA, because torch rounds pinned memory up to a power of two and keeps it."""
        buffer = host.aligned_buffer(nbytes)
        if self._pinning:
            runtime, address = self._cuda.cudart(), buffer.ctypes.data
            self._pinning = int(runtime.cudaHostRegister(address, nbytes, 0)) == 0
            if self._pinning:
                weakref.finalize(owner(buffer), runtime.cudaHostUnregister, address).atexit = False
            else:
                warn("CUDA refused to pin a read buffer, so copies to the GPU will be slower.")
                with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again at the next launch
                    torch.ones(1, device=self.device)
        return buffer

    def upload(self, host: np.ndarray) -> Tensor:
        self._ahead.append(self._compute.record_event())
        if len(self._ahead) > UPLOADS_AHEAD:
            self._ahead.popleft().synchronize()
        with self._cuda.stream(self._copies):
            uploaded = self.device_buffer(host.nbytes).copy_(host_tensor(host), non_blocking=True)
        self._compute.wait_stream(self._copies)
        if uploaded.is_cuda:
            uploaded.record_stream(self._compute)  # keeps the next copy out of it until the kernels have run
        return uploaded

    def device_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def finish_reading(self) -> None:
        self._copies.synchronize()

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def device_memory_bytes(self) -> int:
        free_bytes, _ = self._cuda.mem_get_info()
        return max(1, free_bytes + self._cuda.memory_reserved() - RESERVED_BYTES)

    def release_cached(self) -> None:
        self._cuda.empty_cache()
