"""The fused matmul: right against fp64, and the same bits however it is run."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend, Matrix, Situ
from kernel_cases import (
    FORMATS,
    agreed,
    backend,
    every_backend,
    mxfp4_matrix,
    normal,
    placed,
    random_matrix,
    relative_error,
    same_bits,
    to_bf16,
)
from support import MINI, REAL, golden_tensors, needs_real

MATMUL_BOUND = 1e-6
SITU = Situ(4.0, 25.0)
EVERY_CODE = np.array([code | (15 - code) << 4 for code in range(16)], np.uint8)  # in both nibbles


@pytest.mark.parametrize("stored_as", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(1, 131, 7168), (1, 17, 33792), (3, 50, 96), (8, 97, 1088), (13, 205, 2080), (64, 25, 3584), (197, 31, 160)],
)
def test_matmul_matches_fp64(stored_as, tokens, rows, columns):
    (weights, values), x = random_matrix(stored_as, rows, columns), normal(tokens, columns)
    assert relative_error(agreed(lambda b: b.matmul(x, weights)), x.double() @ values.T) < MATMUL_BOUND


@given(st.sampled_from(FORMATS), st.integers(1, 14), st.integers(1, 40), st.integers(1, 1200), st.integers(0, 63))
def test_ragged_shapes_at_any_address_match_fp64(stored_as, tokens, rows, columns, offset):
    if stored_as is Format.MXFP4:
        columns += -columns % 32
    else:
        offset -= offset % 2
    weights, values = random_matrix(stored_as, rows, columns, offset=offset)
    x = normal(tokens, columns + 3)[:, 1:-2]
    error = agreed(lambda b: b.matmul(x, weights)) - x.double() @ values.T
    # A handful of outputs can all be near zero by chance, so measure against the size of their terms.
    assert error.norm() <= MATMUL_BOUND * (x.double() ** 2 @ values.T**2).sum().sqrt()


@pytest.mark.parametrize("stored_as", FORMATS)
def test_a_token_has_the_same_bits_in_a_pass_of_any_length(stored_as):
    (weights, _), x = random_matrix(stored_as, 29, 1216), normal(200, 1216)
    whole = agreed(lambda b: b.matmul(x, weights))
    for tokens in [*range(1, 18), 96, 97]:
        assert same_bits(agreed(lambda b, n=tokens: b.matmul(x[-n:], weights)), whole[-tokens:]), tokens


@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_blocks_of_rows_fill_their_own_columns_of_a_wider_result(tokens):
    (weights, _), x = random_matrix(Format.INT8, 50, 128), normal(tokens, 128)
    size = Format.INT8.row_bytes(128)
    for each in every_backend():
        out = torch.full((tokens, 52), 7.0)
        for first, end in [(37, 50), (1, 37), (0, 1)]:
            block = dataclasses.replace(weights, rows=end - first, data=weights.data[first * size : end * size])
            each.matmul(x, block, out[:, 1 + first : 1 + end])
        assert same_bits(out[:, 1:-1], each.matmul(x, weights))
        assert (out[:, [0, -1]] == 7).all()


@pytest.mark.parametrize("tokens", [1, 64])
def test_every_code_decodes_exactly_at_scales_0_to_252(tokens):
    scales = np.repeat(np.arange(253, dtype=np.uint8)[:, None], 2, axis=1)
    weights, values = mxfp4_matrix(np.tile(EVERY_CODE, (253, 2)), scales, offset=1)
    decoded = agreed(lambda b: torch.cat([b.matmul(x, weights) for x in torch.eye(64).split(tokens)]))
    assert torch.equal(decoded.T.double(), values)


@pytest.mark.parametrize("scale", [0, 1, 60, 127, 200, 252])
def test_extreme_scales_match_fp64(scale):
    packed = np.random.default_rng(scale).integers(0, 256, (40, 128), np.uint8)
    weights, values = mxfp4_matrix(packed, np.full((40, 8), scale, np.uint8))
    x = normal(2, 256) * 2.0 ** ((127 - scale) // 2)
    assert relative_error(agreed(lambda b: b.matmul(x, weights)), x.double() @ values.T) < MATMUL_BOUND


@pytest.mark.parametrize("tokens", [1, 11])
def test_scale_255_makes_its_row_nan_even_for_zero_codes(tokens):
    scales = np.full((3, 2), 127, np.uint8)
    scales[1, 1] = 255
    weights, _ = mxfp4_matrix(np.zeros((3, 32), np.uint8), scales)
    for each in every_backend():
        assert each.matmul(normal(tokens, 64), weights).isnan().tolist() == [[False, True, False]] * tokens


def test_the_golden_expert_decodes_exactly():
    name = "language_model.model.layers.1.block_sparse_moe.experts.10.w2.weight_"
    with safe_open(MINI / "model-00002-of-000012.safetensors", "np") as shard:
        weights, _ = mxfp4_matrix(shard.get_tensor(name + "packed"), shard.get_tensor(name + "scale"))
    decoded = agreed(lambda b: b.matmul(torch.eye(weights.columns), weights)).T
    assert np.array_equal(decoded.numpy(), golden_tensors()["op.mxfp4.w2"])


@needs_real
def test_real_expert_rows_match_their_recorded_values():
    real = load_file(REAL / "expert-rows.safetensors")
    weights, _ = mxfp4_matrix(real["packed"], real["scales"])
    expected, x = torch.from_numpy(real["expected"]), normal(3, weights.columns)
    assert torch.equal(backend().matmul(torch.eye(weights.columns), weights).T, expected)
    assert relative_error(agreed(lambda b: b.matmul(x, weights)), x.double() @ expected.double().T) < MATMUL_BOUND


@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_an_expert_in_one_call_has_the_bits_of_its_steps(tokens):
    gate, up = (random_matrix(Format.MXFP4, 192, 96, seed)[0] for seed in (1, 2))
    down, x = random_matrix(Format.MXFP4, 96, 192)[0], normal(tokens, 100)[:, 2:-2]

    def run(each, expert):
        out = torch.empty(tokens, 96)
        expert(each, x, gate, up, down, SITU, out)
        return out

    assert same_bits(agreed(lambda b: run(b, type(b).expert)), run(backend(), Backend.expert))


def test_no_tokens_give_an_empty_result():
    assert backend().matmul(torch.empty(0, 64), random_matrix(Format.BF16, 5, 64)[0]).shape == (0, 5)


def test_a_transposed_input_is_read_by_its_strides():
    (weights, _), x = random_matrix(Format.BF16, 5, 64), normal(64, 3).T
    assert same_bits(backend().matmul(x, weights), backend().matmul(x.contiguous(), weights))


def test_wrong_tensors_never_reach_c():
    (weights, _), x = random_matrix(Format.MXFP4, 4, 64), normal(2, 64)
    for arguments in [
        (x.double(), weights),
        (x.to("meta"), weights),
        (x[:, :32], weights),
        (x, dataclasses.replace(weights, rows=5)),
        (x, dataclasses.replace(weights, scales=None)),
        (x, dataclasses.replace(weights, scales=weights.scales[1:])),
        (x, weights, torch.empty(2, 5)),
        (x, weights, torch.empty(4, 2).T),
        (x, weights, torch.empty(1, 4).expand(2, 4)),
    ]:
        with pytest.raises((TypeError, ValueError)):
            backend().matmul(*arguments)


def test_a_multiply_add_rounds_once_even_without_an_fma_instruction():
    # 151 * 7110873 is 2^30 - 1, so the product is just under half an ulp. Summed in fp64 it would round up twice.
    weights = Matrix(Format.BF16, 1, 2, placed(to_bf16([[1, 151]])))
    x = torch.tensor([[1 + 2.0**-23, 7110873 * 2.0**-54]])
    assert agreed(lambda b: b.matmul(x, weights)).item() == 1 + 2.0**-23
