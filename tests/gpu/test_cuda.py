"""What is particular to CUDA: compiling for real cards, pinned buffers and the order of copies and kernels."""

import json
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import gpus
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.cuda import DEPTHS, TILES, UPLOADS_AHEAD, CudaBackend
from deltafin.settings import Settings
from support import REPO, TOOLS

pytestmark = [gpus.needs_triton, pytest.mark.slow]


@pytest.fixture
def cuda():
    return gpus.EmulatedCuda(pinnable_bytes=100_000)


@pytest.fixture
def backend(cuda):
    gpus.require_interpreter()
    backend = CudaBackend(CpuBackend(Settings.from_env()), 0, cuda, "cpu")
    yield backend
    backend.close()


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_in_fp32_and_fits_in_registers(architecture, tmp_path):
    changes = {"PYTHONPATH": os.pathsep.join([str(TOOLS), *sys.path]), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, REPO / "tests" / "triton_compile.py", str(architecture)]
    environment = os.environ | changes | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == set(TILES) - {"matmul_narrow"}
    assert [(k["name"], k["format"], k["tile"], k["spilled_bytes"]) for k in kernels if k["spilled_bytes"]] == []
    for kernel in kernels:
        assert f".target sm_{architecture}" in kernel["ptx"]
        assert not re.findall(r"tf32|\.f64|\batom\.|mma\.", kernel["ptx"]), kernel["name"]
        if kernel["name"] in DEPTHS:  # each of 128 threads does its share of a step as fma, as `compiled_dot` assumes
            assert 1 <= kernel["ptx"].count("fma.rn.f32") / (math.prod(kernel["tile"]) / 128) < 1.1
    for stored_as in ("BF16", "INT8", "INT6", "INT4", "MXFP4"):  # decoding reads its weights with vector loads
        narrow = [k["ptx"] for k in kernels if (k["format"], k["tile"][2]) == (stored_as, DEPTHS["matmul_narrow"])]
        assert any(re.search(r"ld\.global\.v[24]|cp\.async\S* .*, (0x10|0x8)\b", ptx) for ptx in narrow), stored_as


@gpus.without_cuda
def test_a_slot_is_free_when_its_copy_ends_and_the_host_stays_near_the_kernels(backend, cuda):
    slot = backend.host_buffer(64)
    slot[:] = np.arange(64)
    uploaded = backend.upload(slot[2:5])
    backend.finish_reading()
    slot[:] = 0
    assert uploaded.tolist() == [2, 3, 4]
    assert cuda.log == ["queued on copies", "kernels waits for copies", "host waits for copies"]
    for _ in range(UPLOADS_AHEAD + 1):
        backend.upload(slot)
    assert cuda.log.count("host waits for event of kernels") == 2


@gpus.without_cuda
def test_buffers_stay_pinned_until_their_last_slice_goes(backend, cuda):
    buffer = backend.host_buffer(50_000)
    assert cuda.pinned == {buffer.ctypes.data: 50_000}
    piece = buffer[10:20]
    del buffer
    assert cuda.pinned
    del piece
    assert not cuda.pinned


@gpus.without_cuda
def test_refusal_to_pin_is_reported_once_and_uploads_still_work(backend, capsys):
    buffers = [backend.host_buffer(200_000) for _ in range(2)]
    assert capsys.readouterr().err.count("refused to pin") == 1
    buffers[1][:] = 9
    assert backend.upload(buffers[1][:2]).tolist() == [9, 9]
