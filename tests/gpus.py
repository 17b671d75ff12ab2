"""Every way that the tests have to run a GPU backend: in emulation, and on the hardware where there is any."""

import contextlib
import dataclasses
import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.cuda import CudaBackend
from deltafin.kernels.gpu import NARROW_TOKENS
from deltafin.kernels.metal import MetalBackend
from deltafin.kernels.probe import CASES, MATMULS, SeededInputs, Shapes
from deltafin.settings import Settings
from foreign_device import ForeignDevice
from metal_emulation import EmulatedMps

# Awkward where K3's are round, and small enough to emulate.
SMALL = Shapes(
    tokens=5, hidden=547, dense_width=1100, block_bytes=12000, expert_latent=96, expert_width=64, experts=37,
    mixed=3, heads=3, head_dim=40, rope_dim=6, kv_rank=72, context=70, prefill_tokens=3, race_tokens=12,
)  # fmt: skip


def launch_everything(backend, shapes):
    """Each operation for one token and for more than the narrow tile takes, and each matmul in fp16."""
    shapes = dataclasses.replace(shapes, tokens=NARROW_TOKENS + 1)
    for name, case in CASES.items():
        step = case(SeededInputs(backend), shapes)
        for tokens, fp16_from in [(1, None), (shapes.tokens, None)] + [(1, 1)] * (name in MATMULS.values()):
            backend.use_fp16_from(fp16_from)
            step(tokens)


def mps_computes():
    """A virtual Mac may report MPS and then fail to allocate."""
    try:
        return torch.backends.mps.is_available() and torch.ones(2, device="mps").sum().item() == 2
    except RuntimeError:
        return False


needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="the same test runs on the real GPU")
needs_mps = pytest.mark.skipif(not mps_computes(), reason="needs an Apple GPU")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
HARDWARE = [
    pytest.param("mps", marks=needs_mps, id="real-mps"),
    pytest.param("cuda", marks=[needs_cuda, needs_triton], id="real-cuda"),
]
INTERPRETED = pytest.param("interpreted-triton", marks=[needs_triton, without_cuda, pytest.mark.slow])
GPUS = ["emulated-metal", INTERPRETED, *HARDWARE]


class Stream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def record_event(self):
        return Stream(f"event of {self.name}", self.log)

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.log.append(f"host waits for {self.name}")


class EmulatedCuda:
    """`torch.cuda` for CPU tensors. Nothing is asynchronous; `log` has what would have been ordered."""

    def __init__(self, pinnable_bytes=1 << 40):
        self.log, self.pinned, self.pinnable_bytes = [], {}, pinnable_bytes
        self.set_device = self.empty_cache = self.synchronize = lambda *_: None
        self.get_device_name = lambda _: "Triton's interpreter"
        self.current_stream = lambda: Stream("kernels", self.log)
        self.Stream = lambda: Stream("copies", self.log)
        self.mem_get_info = lambda: (7 << 30, 8 << 30)
        self.memory_reserved = lambda: 0
        self.cudart = lambda: SimpleNamespace(cudaHostRegister=self.register, cudaHostUnregister=self.pinned.pop)

    def register(self, address, nbytes, flags):
        if sum(self.pinned.values()) + nbytes > self.pinnable_bytes:
            return 2
        self.pinned[address] = nbytes
        return 0

    @contextlib.contextmanager
    def stream(self, stream):
        self.log.append(f"queued on {stream.name}")
        yield


def require_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("Triton was imported before its interpreter could be chosen; run tests/gpu alone")


def compiled_dot(builder, left, right, sums, precision, *_):
    """`tl.dot` as Triton compiles it. The interpreter's ignores the precision, and sums in BLAS's changing order."""
    assert precision.name == "IEEE"
    chain, a, b = sums.data, left.data.astype(np.float64), right.data.astype(np.float64)
    for k in range(len(b)):
        chain = (a[:, k, None] * b[k] + chain).astype(np.float32)  # the product is exact in fp64
    return type(sums)(chain, sums.dtype)


@contextlib.contextmanager
def opened(kind, mps=None):
    with contextlib.ExitStack() as stack:
        cpu = CpuBackend(Settings.from_env())
        stack.callback(cpu.close)
        if kind == "emulated-metal":
            mps = stack.enter_context(contextlib.closing(mps or EmulatedMps()))
            yield MetalBackend(cpu, mps, "cpu")
        elif kind == "foreign-metal":  # also with tensors of its own, and with torch's operations in its batches
            mps = stack.enter_context(contextlib.closing(mps or EmulatedMps()))
            stack.enter_context(ForeignDevice(mps))
            yield MetalBackend(cpu, mps, "meta")
        elif kind == "interpreted-triton":
            require_interpreter()
            stack.enter_context(mock.patch("triton.runtime.interpreter.InterpreterBuilder.create_dot", compiled_dot))
            yield CudaBackend(cpu, 0, EmulatedCuda(), "cpu")
        else:
            yield MetalBackend(cpu) if kind == "mps" else CudaBackend(cpu, 0)
