"""What is particular to Metal: the shader source, the emulation's own checks, shared memory and the one thread."""

import contextlib
import gc
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpus
from deltafin.checkpoint.layout import Format
from deltafin.kernels import metal as metal_module
from deltafin.kernels.metal import shader_source
from deltafin.kernels.probe import SeededInputs
from metal_emulation import EmulatedMps, Runner, as_cpp, compile_source

STRICT = "-DCHECK_ADDRESS_SPACES", "-fsyntax-only", "-Wall", "-Wno-unknown-pragmas", "-Wdouble-promotion", "-Werror"


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_shaders_keep_pointers_in_their_address_spaces():
    def check(source):
        return compile_source(as_cpp(source, checking_address_spaces=True), *STRICT, compiler="clang++")

    assert check(shader_source()).stderr == ""
    unqualified = shader_source().replace("device float* results", "float* results")
    assert "cannot initialize a variable of type 'float *'" in check(unqualified).stderr


def test_shaders_use_nothing_that_cpp_allows_and_metal_does_not():
    code = re.sub(r"//.*", "", shader_source())
    assert not re.findall(r"\b(?:double|long long|new|virtual|goto|auto|std)\b|\b\d+\.\d+(?:e-?\d+)?\b(?!f)", code)
    types = "float|half|uchar|ushort|uint|long|packed_\\w+|simdgroup_float8x8"
    pointers = re.findall(rf"(?:\w+ )?(?:const )?\b(?:{types})[*&]", code)
    assert len(pointers) > 50
    assert [p for p in pointers if not p.startswith(("device ", "thread ", "threadgroup ", "constant "))] == []


def test_the_probes_cases_launch_every_kernel_in_the_source():
    mps = EmulatedMps()
    with gpus.opened("emulated-metal", mps) as metal:
        gpus.launch_everything(metal, gpus.SMALL)
    assert set(mps.libraries[0].names) == mps.launched


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((torch.zeros(8), torch.zeros(7), 8), "heap-buffer-overflow"),
        ((torch.zeros(8), torch.zeros(34, dtype=torch.uint8)[2:], 8), "misaligned address"),
        ((torch.zeros(8), torch.zeros(8), 8.0), "wrong scalar type"),
        ((torch.zeros(8), torch.zeros(8), 8, 8), "too many arguments"),
    ],
)
def test_emulation_catches_what_a_gpu_would_get_silently_wrong(metal, arguments, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        metal.launch("sigmoid", (8, 1, 1), *arguments)


FAULTY_TILES = """#include <metal_stdlib>
#define LANES 32u
using namespace metal;
kernel void tile(device float* out, constant long& fault, uint3 at [[thread_position_in_grid]]) {
  threadgroup float memory[128];
  if (fault != 1 || at.x > 0) memory[at.x + (fault == 2)] = float(at.x);
  if (fault == 3 && at.x >= 32) return;
  if (fault == 4 && at.x == 5) return;
  if (fault != 5) threadgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_float8x8 a, b, sums;
  simdgroup_load(a, memory + (fault == 6 && at.x == 9), 8);
  simdgroup_load(b, memory + 64, 8, 0, true);
  sums = make_filled_simdgroup_matrix<float, 8>(1.0f);
  simdgroup_multiply_accumulate(sums, a, b, sums);
  if (fault != 7) threadgroup_barrier(mem_flags::mem_threadgroup);
  if (at.x < 32) simdgroup_store(sums, memory, 8);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (at.x < 64) out[at.x] = memory[at.x];
}
"""


def test_emulation_multiplies_fragments_and_catches_each_misuse_of_threadgroup_memory():
    complaints = [
        "read before it is written",
        "out of the bounds",
        "simdgroups of a threadgroup wait at different barriers",
        "lanes of a simdgroup wait in different places",
        "read with no barrier after its write",
        "lanes of a simdgroup differ in their matrix operations",
        "written with no barrier after its last use",
    ]
    out, grid = torch.zeros(8, 8), {"threads": (128, 1, 1), "group_size": (128, 1, 1)}
    with contextlib.closing(EmulatedMps()) as mps:
        mps.compile_shader(FAULTY_TILES).tile(out, 0, **grid)
        a, b = torch.arange(128.0).view(2, 8, 8)
        assert torch.equal(out, a @ b.T + 1)
        for fault, complaint in enumerate(complaints, 1):
            with pytest.raises(RuntimeError, match=complaint):
                mps.compile_shader(FAULTY_TILES).tile(out, fault, **grid)


def test_new_source_calls_for_a_new_probe_and_keeps_the_saved_states(metal, monkeypatch):
    monkeypatch.setattr(metal_module, "shader_source", lambda: shader_source() + "// another format")
    with gpus.opened("emulated-metal") as updated:
        assert updated.identity != metal.identity
        assert updated.arithmetic == f"metal 2, {metal.identity.partition(', ')[2]}; cpu-1; fp16 from None"


def test_a_second_thread_gets_an_exception_before_it_reaches_mps(metal):
    with ThreadPoolExecutor(1) as other:
        for use in (lambda: metal.sigmoid(torch.ones(2)), lambda: metal.upload(np.ones(2, np.uint8))):
            with pytest.raises(RuntimeError, match="second thread"):
                other.submit(use).result()


def test_a_tensor_of_another_device_is_refused(metal):
    with pytest.raises(ValueError, match="not on"):
        metal.sigmoid(torch.ones(2, device="meta"))


def test_a_runner_that_gives_no_answer_is_an_error_and_not_a_hang():
    runner = Runner(["sleep", "600"], timeout_s=0.1)
    with contextlib.closing(runner), pytest.raises(RuntimeError, match="no answer"):
        runner.run("sigmoid", [torch.zeros(1 << 20)], (32, 1, 1), (32, 1, 1))  # more than a pipe holds


def test_shared_buffers_are_not_copied_are_waited_for_and_go_with_their_last_slice():
    mps = EmulatedMps()
    mps.driver_allocated_memory = lambda: 1 << 20
    with gpus.opened("emulated-metal", mps) as metal:
        metal.sigmoid(torch.ones(2))  # queued work may still use the memory that the allocator hands out next
        buffer = metal.host_buffer(100_000)
        assert (buffer.ctypes.data % 16384, len(buffer)) == (0, 100_000)
        piece = buffer[6:40]
        assert metal.upload(piece).data_ptr() == piece.ctypes.data

        metal.matmul(torch.ones(1, 8), SeededInputs(metal).matrix(Format.BF16, 2, 8))
        assert mps.queued
        metal.finish_reading()
        assert not mps.queued

        del buffer
        gc.collect()
        assert metal.hidden_bytes() <= (1 << 20) - 100_000
        del piece
        assert metal.hidden_bytes() == 1 << 20
