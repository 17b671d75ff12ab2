"""The 2-bit experts' formats: the values of `gguf.dequantize`, and one answer however they are multiplied."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.checkpoint.layout import IQ_BLOCK, TWO_BIT_FORMATS, Format
from deltafin.kernels.backend import Backend, Situ
from kernel_cases import (
    agreed,
    backend,
    every_backend,
    normal,
    random_matrix,
    relative_error,
    rounded,
    same_bits,
    two_bit_matrix,
)
from support import TOOLS

each_format = pytest.mark.parametrize("stored_as", TWO_BIT_FORMATS)
both_ways = pytest.mark.parametrize("approx", [False, True])


def every_code(stored_as):
    """Rows of one block, which between them have every entry of the grid with every pattern of signs."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (2048, stored_as.row_bytes(IQ_BLOCK)), np.uint8)
    codes = rng.permutation(1 << 16).astype(np.uint16).reshape(2048, 32)
    if stored_as is Format.IQ2_XS:
        blocks[:, 2:66] = codes.view(np.uint8)
    else:
        blocks[:, 2:66] = np.repeat(codes & 255, 2, axis=1)
        signs = ((codes >> 9).reshape(2048, 8, 4).astype(np.uint32) << np.arange(0, 28, 7, dtype=np.uint32)).sum(2)
        blocks[:, 66:] = blocks[:, 66:] & np.tile([0, 0, 0, 0xF0], 8) | signs.astype(np.uint32).view(np.uint8)
    blocks[:, 1] &= np.where(blocks[:, 1] & 0x7C == 0x7C, 0x83, 0xFF).astype(np.uint8)  # any scale that is finite
    return blocks


@each_format
def test_every_code_has_the_value_that_gguf_gives_it(stored_as):
    weights, values = two_bit_matrix(stored_as, every_code(stored_as))
    for tokens in (1, 2, IQ_BLOCK):
        decoded = torch.cat([backend().matmul(x, weights) for x in torch.eye(IQ_BLOCK).split(tokens)])
        assert torch.equal(decoded.T.double(), values)
    assert torch.equal(backend(approx=True).matmul(127 * torch.eye(IQ_BLOCK), weights).T, 127 * values.float())
    for approx in (False, True):
        agreed(lambda b: b.matmul(normal(1, IQ_BLOCK), weights), approx)


@settings(max_examples=20)
@given(st.sampled_from(TWO_BIT_FORMATS), st.integers(1, 18), st.integers(1, 30), st.integers(1, 14), st.integers(0, 31))
def test_any_shape_at_any_even_address_matches_fp64(stored_as, tokens, rows, blocks, offset):
    weights, values = random_matrix(stored_as, rows, blocks * IQ_BLOCK, offset=2 * offset)
    x = normal(tokens, weights.columns + 3)[:, 1:-2]
    for approx, meant in ((False, x.double()), (True, rounded(x))):
        error = agreed(lambda b: b.matmul(x, weights), approx) - meant @ values.T
        assert error.norm() <= 1e-6 * (x.double() ** 2 @ values.T**2).sum().sqrt()


@each_format
@both_ways
def test_a_token_has_the_same_bits_in_a_pass_of_any_length(stored_as, approx):
    (weights, _), x = random_matrix(stored_as, 163, 1280), normal(101, 1280)
    whole = backend(approx=approx).matmul(x, weights)
    for tokens in [*range(1, 18), 48, 49]:
        assert same_bits(backend(threads=5, approx=approx).matmul(x[-tokens:], weights), whole[-tokens:]), tokens
    assert same_bits(agreed(lambda b: b.matmul(x[:1], weights), approx), whole[:1])


@each_format
def test_the_largest_activations_overflow_no_sum(stored_as):
    weights, values = two_bit_matrix(stored_as, every_code(stored_as)[:64])
    x = torch.cat([values.sign().float(), torch.ones(1, IQ_BLOCK), -torch.ones(1, IQ_BLOCK)])
    assert relative_error(agreed(lambda b: b.matmul(x, weights), approx=True), x.double() @ values.T) < 1e-6


@each_format
@both_ways
def test_a_scale_or_an_activation_that_is_not_finite_spoils_only_its_own_results(stored_as, approx):
    weights, _ = random_matrix(stored_as, 3, IQ_BLOCK)
    weights.data.view(3, -1)[1, :2] = torch.tensor([np.inf], dtype=torch.float16).view(torch.uint8)
    x = torch.zeros(2, IQ_BLOCK)
    x[1, 40] = torch.nan
    for each in every_backend(approx):
        assert each.matmul(x, weights).nan_to_num(7).tolist() == [[0, 7, 0], [7, 7, 7]]


@both_ways
def test_an_expert_of_both_formats_has_the_bits_of_its_steps(approx):
    gate, up = (random_matrix(stored_as, 512, 256)[0] for stored_as in TWO_BIT_FORMATS)
    down, outs = random_matrix(Format.IQ3_XXS, 256, 512)[0], torch.empty(2, 3, 256)
    inputs = normal(3, 256), gate, up, down, Situ(4.0, 25.0)
    backend(approx=approx).expert(*inputs, outs[0])
    Backend.expert(backend(approx=approx), *inputs, outs[1])
    assert same_bits(*outs) and outs.all()


def test_rows_that_are_not_whole_blocks_never_reach_c():
    weights, _ = random_matrix(Format.IQ2_XS, 4, IQ_BLOCK)
    with pytest.raises(ValueError, match="whole blocks"):
        backend().matmul(normal(1, 320), dataclasses.replace(weights, columns=320))


def test_gguf_is_imported_only_for_the_tables():
    program = (
        "import sys; from deltafin.kernels import native; from deltafin.settings import Settings;"
        "library = native.load(Settings.from_env()); print('gguf' in sys.modules);"
        "library.load_grids(); print('gguf' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=TOOLS, capture_output=True, text=True, timeout=300)
    assert result.stdout.split() == ["False", "True"], result.stderr
