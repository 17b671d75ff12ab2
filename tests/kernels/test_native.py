"""The checksum and the int8 quantiser, which run on their callers' threads."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltafin.checkpoint.layout import GROUP, Format
from deltafin.kernels.backend import Matrix
from kernel_cases import backend, from_bf16, int8_rows, library, placed, relative_error, to_bf16
from support import TOOLS


def crc_bit_by_bit(data):
    crc = 0xFFFFFFFF
    for bit in np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tolist():
        crc = crc >> 1 ^ 0x82F63B78 * ((crc ^ bit) & 1)
    return crc ^ 0xFFFFFFFF


def test_crc32c_gives_the_standard_check_value():
    assert [library().crc32c(b"123456789", kernel=kernel) for kernel in ("auto", "scalar")] == [0xE3069283] * 2
    assert library().crc32c(b"") == 0


@given(st.integers(0, 7000), st.integers(0, 9))
def test_crc32c_follows_its_definition_at_any_length_and_address(size, offset):
    data = memoryview(np.random.default_rng(size).bytes(size + offset))[offset:]
    assert library().crc32c(data) == library().crc32c(data, kernel="scalar") == crc_bit_by_bit(data)


@given(st.integers(0, 3_000_000), st.floats(0, 1))
def test_crc32c_continues_from_an_earlier_result(size, share):
    data, cut = np.random.default_rng(size).bytes(size), int(size * share)
    assert library().crc32c(data[cut:], library().crc32c(data[:cut])) == library().crc32c(data, kernel="scalar")


def test_crc32c_takes_any_contiguous_buffer_and_no_other():
    array = np.arange(600, dtype=np.float32).reshape(20, 30)
    assert library().crc32c(array) == library().crc32c(bytearray(array.tobytes())) == crc_bit_by_bit(array.tobytes())
    with pytest.raises((ValueError, BufferError)):
        library().crc32c(array[:, ::2])


def quantized_by_definition(bits):
    rows, columns = bits.shape
    groups = np.pad(from_bf16(bits), [(0, 0), (0, -columns % GROUP)]).reshape(rows, -1, GROUP)
    wanted = np.abs(groups).max(-1) / 127
    scales = to_bf16(wanted)
    scales += from_bf16(scales) < wanted
    codes = np.rint(groups / np.where(scales, from_bf16(scales), 1)[..., None]).astype(np.int8)
    return int8_rows(np.ascontiguousarray(codes.reshape(rows, -1)[:, :columns]), scales)


def assert_quantized_by_definition(bits):
    expected = quantized_by_definition(bits)
    for kernel in library().kernels:
        assert np.array_equal(library().quantize_int8(bits, kernel), expected), kernel


@given(st.integers(1, 9), st.integers(1, 400))
def test_quantize_follows_its_definition_at_any_width(rows, columns):
    assert_quantized_by_definition(to_bf16(np.random.default_rng(columns).standard_t(3, (rows, columns))))


def test_quantize_takes_every_finite_value_and_zero_groups():
    finite = np.arange(0x7F80, dtype=np.uint16)
    assert_quantized_by_definition(np.stack([finite, finite | 0x8000, finite * 0]))
    assert_quantized_by_definition(finite[:, None])


@pytest.mark.parametrize("bad", [0x7F80, 0xFF80, 0x7FC0, 0xFFFF])
@pytest.mark.parametrize("column", [0, 69])
def test_quantize_refuses_a_weight_that_is_not_finite(bad, column):
    bits = np.zeros((3, 70), np.uint16)
    bits[1, column] = bad
    for kernel in library().kernels:
        with pytest.raises(ValueError, match="not finite"):
            library().quantize_int8(bits, kernel)


def test_the_int8_kernel_reads_what_the_quantiser_writes():
    bits = to_bf16(np.random.default_rng(0).normal(0, 0.02, (40, 257)))
    weights = Matrix(Format.INT8, 40, 257, placed(library().quantize_int8(bits)))
    assert relative_error(backend().matmul(torch.eye(257), weights).T, torch.from_numpy(from_bf16(bits))) < 0.007


def test_the_binding_works_without_torch():
    program = (
        "import sys; from deltafin.kernels import native; from deltafin.settings import Settings;"
        "print(native.load(Settings.from_env()).crc32c(b'123456789'), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=TOOLS, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == [str(0xE3069283), "False"], result.stderr
