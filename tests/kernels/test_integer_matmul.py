"""K3_APPROX on the CPU: as accurate as ggml, and still one answer however it is run."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend, Matrix, Situ
from kernel_cases import agreed, backend, every_backend, normal, random_matrix, relative_error, rounded, same_bits

INTEGER_FORMATS = [Format.INT8, Format.INT6, Format.INT4, Format.MXFP4]
GGML_ERROR = 6e-3


@pytest.mark.parametrize("stored_as", INTEGER_FORMATS)
def test_the_error_is_no_worse_than_ggmls(stored_as):
    (weights, values), x = random_matrix(stored_as, 100, 3584), normal(10, 3584)
    error = relative_error(agreed(lambda b: b.matmul(x, weights), approx=True), x.double() @ values.T)
    assert 1e-3 < error < GGML_ERROR


@given(
    st.sampled_from(INTEGER_FORMATS), st.integers(1, 14), st.integers(1, 40), st.integers(1, 1200), st.integers(0, 9)
)
def test_only_the_activations_are_rounded_at_any_shape(stored_as, tokens, rows, columns, offset):
    columns += -columns % 32 if stored_as is Format.MXFP4 else 0
    weights, values = random_matrix(stored_as, rows, columns, offset=2 * offset)
    x = normal(tokens, columns + 3)[:, 1:-2]
    error = agreed(lambda b: b.matmul(x, weights), approx=True) - rounded(x) @ values.T
    assert error.norm() <= 1e-6 * (x.double() ** 2 @ values.T**2).sum().sqrt()


@pytest.mark.parametrize("stored_as", INTEGER_FORMATS)
def test_the_largest_activations_overflow_no_sum(stored_as):
    weights, values = random_matrix(stored_as, 200, 64)
    x = torch.cat([values.sign().float().where(values != 0, 1), torch.ones(1, 64), -torch.ones(1, 64)])
    assert relative_error(agreed(lambda b: b.matmul(x, weights), approx=True), x.double() @ values.T) < 1e-6


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("signs", [[1] * 8, [-1] * 8, [1] * 4 + [-1] * 4, [-1] * 4 + [1] * 4])
def test_mxfp4s_largest_weights_fit_the_sums_of_16_bits(tokens, signs):
    """Rows of 6 and of -6, by activations that drive each half of a sum to either of its ends."""
    codes = torch.tensor([0x77, 0xFF] * 4, dtype=torch.uint8).repeat_interleave(256)
    weights = Matrix(Format.MXFP4, 8, 512, codes, torch.full((8 * 16,), 127, dtype=torch.uint8))
    x = 127 * torch.tensor(signs, dtype=torch.float32).repeat(tokens, 64)
    expected = x.sum(1, keepdim=True) * torch.tensor([6.0, -6.0] * 4)
    assert torch.equal(agreed(lambda b: b.matmul(x, weights), approx=True), expected)


@pytest.mark.parametrize("stored_as", INTEGER_FORMATS)
def test_one_tokens_rows_come_back_in_order_however_threads_share_them(stored_as):
    (weights, _), x = random_matrix(stored_as, 403, 1088), normal(2, 1088)
    alone = agreed(lambda b: b.matmul(x[:1], weights), approx=True)
    assert same_bits(alone, backend(approx=True).matmul(x, weights)[:1])


@pytest.mark.parametrize("stored_as", INTEGER_FORMATS)
def test_a_token_has_the_same_bits_in_a_pass_of_any_length(stored_as):
    (weights, _), x = random_matrix(stored_as, 19, 2112), normal(101, 2112)
    whole = agreed(lambda b: b.matmul(x, weights), approx=True)
    for tokens in (1, 2, 4, 5, 9, 96):
        assert same_bits(agreed(lambda b, n=tokens: b.matmul(x[-n:], weights), approx=True), whole[-tokens:]), tokens


@pytest.mark.parametrize("stored_as", [Format.BF16, Format.PACKED])
def test_formats_that_are_not_integers_stay_exact(stored_as):
    (weights, _), x = random_matrix(stored_as, 9, 128), normal(3, 128)
    assert same_bits(backend(approx=True).matmul(x, weights), backend().matmul(x, weights))


def test_zeros_give_zero_and_an_activation_that_is_not_finite_spoils_its_own_token():
    weights, _ = random_matrix(Format.INT8, 5, 64)
    x = torch.zeros(3, 64)
    x[1, 7], x[2, 40] = torch.nan, torch.inf
    for each in every_backend(approx=True):
        out = each.matmul(x, weights)
        assert not out[0].any() and not out[1:].isfinite().any()


def test_an_expert_uses_integers_too_and_the_backend_says_that_its_bits_differ():
    gate, up, down = (random_matrix(Format.MXFP4, 96, 96, seed)[0] for seed in range(3))
    approx, outs = backend(approx=True), torch.empty(3, 2, 96)
    inputs = normal(2, 96), gate, up, down, Situ(4.0, 25.0)
    approx.expert(*inputs, outs[0])
    Backend.expert(approx, *inputs, outs[1])
    backend().expert(*inputs, outs[2])
    assert same_bits(outs[0], outs[1]) and not same_bits(outs[0], outs[2])
    assert approx.arithmetic != backend().arithmetic and "K3_APPROX" in approx.description
