"""The checksum and the int8 quantiser, which run on their callers' threads."""

import contextlib
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.kernels import build, native
from kernel_cases import library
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


def test_every_exported_function_has_its_types():
    """ctypes would otherwise pass an address as a 32-bit int."""
    source = "".join(path.read_text() for path in build.source_files(build.source_path()))
    names = set(re.findall(r"\bdf_\w+(?=\()", source))
    assert "df_matmul" in names and all(getattr(library().functions, name).argtypes is not None for name in names)


def test_scratch_memory_that_cannot_be_had_is_a_memory_error():
    with contextlib.closing(native.Context(library(), "auto", 1)) as context, pytest.raises(MemoryError):
        library().functions.df_conv(context.handle, None, None, 0, 0, 1 << 45, None)


def test_the_binding_works_without_torch():
    program = (
        "import sys; from deltafin.kernels import native; from deltafin.settings import Settings;"
        "print(native.load(Settings.from_env()).crc32c(b'123456789'), 'torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=TOOLS, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == [str(0xE3069283), "False"], result.stderr
