"""Random weights in each stored format, and what they mean in fp64, worked out without the C library.

Also the check that a compiler's programs run at all.
"""

import dataclasses
import functools
import math
import subprocess

import numpy as np
import pytest
import torch

import formats
from builds import BUILD_TIMEOUT_S, built_once
from deltafin.checkpoint.layout import GROUP, TWO_BIT_FORMATS, Format
from deltafin.kernels import native
from deltafin.kernels.backend import Matrix
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings
from deltafin_bench.synthetic import random_rows
from formats import from_bf16, to_bf16

FORMATS = [each for each in native.FORMAT_CODES if each not in TWO_BIT_FORMATS]  # those that every device has
MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
START_TIMEOUT_S = 20


@functools.cache
def _why_it_does_not_run(command, program, timeout_s):
    def build(path):
        words = [*command, "-", "-o", path]
        subprocess.run(words, input=program, capture_output=True, text=True, timeout=BUILD_TIMEOUT_S, check=True)

    try:
        subprocess.run([built_once(command, [program], build)], capture_output=True, timeout=timeout_s, check=True)
    except subprocess.TimeoutExpired:
        return "an empty program hangs"
    except (OSError, subprocess.CalledProcessError):
        return "an empty program does not build and run"
    return None


def skip_unless_it_runs(command, what, program="int main(void) { return 0; }", timeout_s=START_TIMEOUT_S):
    """Building is not enough: on macOS 26.3, a program with the ASan of an Xcode before 26.4 spins before `main`."""
    if why := _why_it_does_not_run(tuple(command), program, timeout_s):
        pytest.skip(f"needs {what}: {why}")


def library():
    return native.load(Settings.from_env())


@functools.cache
def backend(kernel="auto", threads=2, approx=False):
    return CpuBackend(dataclasses.replace(Settings.from_env(), kernel=kernel, threads=threads, approx=approx))


def every_backend(approx=False):
    """Each instruction set that this CPU has, and other thread counts."""
    choices = [*((kernel, 2) for kernel in library().kernels), ("auto", 1), ("auto", 5)]
    return [backend(kernel, threads, approx) for kernel, threads in choices]


def agreed(compute, approx=False):
    """The result of `compute(backend)`, which must have the same bits on every backend."""
    first, *others = every_backend(approx)
    result = compute(first)
    for other in others:
        assert same_bits(compute(other), result), other.description
    return result


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.int32), b.contiguous().view(torch.int32))


def relative_error(result, reference):
    return float((result.double() - reference).norm() / reference.norm().clamp_min(1e-300))


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def rounded(x):
    """The activations that the integers stand for: each block of 32 in steps of its largest over 127."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).reshape(len(x), -1, 32)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks * (1 / scales)).round().double() * scales).flatten(1)[:, : x.shape[1]]


def placed(array, offset=0):
    """The array's bytes, `offset` past an aligned address."""
    data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return torch.empty(offset + len(data), dtype=torch.uint8)[offset:].copy_(data)


def int8_rows(codes, scales):
    padding = np.zeros((len(codes), codes.shape[1] % 2), np.uint8)
    return np.concatenate([codes.view(np.uint8), padding, scales.view(np.uint8)], axis=1)


def mxfp4_matrix(packed, scales, offset=0):
    """The Matrix and its fp64 values."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    values = MXFP4_VALUES[codes] * np.repeat(2.0 ** (scales.astype(np.int64) - 127), 32, axis=1)
    return Matrix(Format.MXFP4, *values.shape, placed(packed, offset), placed(scales, offset)), torch.from_numpy(values)


def two_bit_matrix(stored_as, stored, offset=0):
    """The Matrix of uint8 [rows, row_bytes], and its fp64 values."""
    import gguf

    values = gguf.dequantize(stored, gguf.GGMLQuantizationType[stored_as.value])
    return Matrix(stored_as, *values.shape, placed(stored, offset)), torch.from_numpy(values).double()


def random_matrix(stored_as, rows, columns, seed=0, offset=0):
    """A Matrix of weights of about 0.05, and its fp64 values."""
    rng = np.random.default_rng([seed, rows, columns])
    if stored_as is Format.MXFP4:
        packed = rng.integers(0, 256, (rows, columns // 2), np.uint8)
        return mxfp4_matrix(packed, rng.integers(119, 123, (rows, columns // 32), np.uint8), offset)
    if stored_as in TWO_BIT_FORMATS:
        return two_bit_matrix(stored_as, random_rows(stored_as, rows, columns, rng), offset)
    if stored_as in formats.GROUP_BYTES:
        stored = formats.random_block(stored_as, rows, columns, rng)
        values = formats.decode(stored_as, stored, rows, columns)
    elif stored_as is Format.BF16:
        stored = to_bf16(rng.normal(0, 0.05, (rows, columns)))
        values = from_bf16(stored)
    else:
        codes = rng.integers(-128, 128, (rows, columns), np.int8)
        scales = to_bf16(rng.uniform(2e-4, 1e-3, (rows, math.ceil(columns / GROUP))))
        stored, values = int8_rows(codes, scales), codes * np.repeat(from_bf16(scales), GROUP, axis=1)[:, :columns]
    return Matrix(stored_as, rows, columns, placed(stored, offset)), torch.from_numpy(values)
