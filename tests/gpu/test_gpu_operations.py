"""Every kernel, launched by the real dispatch code, against the C kernels."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import formats
import gpus
from deltafin.checkpoint.layout import Format
from deltafin.kernels import gpu as dispatch
from deltafin.kernels.backend import Matrix
from deltafin.kernels.probe import CASES, SITU, SeededInputs
from kernel_cases import FORMATS, mxfp4_matrix, normal, placed, random_matrix, relative_error, same_bits
from support import OP_TOLERANCE, golden_tensors


def moved(gpu, matrix):
    """The matrix on the device, at the same misalignment."""

    def move(data):
        offset = data.storage_offset()
        return gpu.device_buffer(offset + len(data))[offset:].copy_(data)

    scales = None if matrix.scales is None else move(matrix.scales)
    return dataclasses.replace(matrix, data=move(matrix.data), scales=scales)


def on_both(gpu, operation, *arguments):
    """The GPU's result, once it has matched the CPU's."""
    expected = getattr(gpu.cpu, operation)(*arguments)
    result = getattr(gpu, operation)(*(a.to(gpu.device) if isinstance(a, torch.Tensor) else a for a in arguments)).cpu()
    torch.testing.assert_close(result, expected, rtol=OP_TOLERANCE, atol=OP_TOLERANCE, equal_nan=True)
    return result


@pytest.mark.parametrize("name", CASES)
def test_operation_matches_the_cpu_and_a_token_has_the_same_bits_in_any_pass(gpu, name):
    tokens = gpus.SMALL.tokens
    step = CASES[name](SeededInputs(gpu), gpus.SMALL)
    results = [result.cpu().clone() for result in step(tokens)]
    for result, expected in zip(results, CASES[name](SeededInputs(gpu.cpu), gpus.SMALL)(tokens), strict=True):
        assert relative_error(result, expected) < 2e-6
    for fewer in (1, 2):
        assert same_bits(step(fewer)[0].cpu(), results[0][:fewer])


@pytest.mark.parametrize("name", CASES)
def test_an_operation_cut_into_the_smallest_pieces_keeps_its_bits(gpu, name, monkeypatch):
    shapes = dataclasses.replace(gpus.SMALL, tokens=3, hidden=40, block_bytes=400, dense_width=33, mixed=2, experts=5)
    shapes = dataclasses.replace(shapes, expert_latent=32, expert_width=32, heads=2, head_dim=8, kv_rank=8, context=4)
    step = CASES[name](SeededInputs(gpu), shapes)
    whole = [result.cpu().clone() for result in step(3)]
    monkeypatch.setattr(gpu, "batch_work", 700)
    assert all(same_bits(a.cpu(), b) for a, b in zip(step(3), whole, strict=True))


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_two_bit_expert_runs_on_the_cpu_in_a_pass_of_any_length(gpu, tokens):
    gpu.use_fp16_from(8)
    matrices = [random_matrix(each, 256, 256)[0] for each in (Format.IQ2_XS, Format.IQ3_XXS, Format.IQ2_XS)]
    x, expected, out = normal(tokens, 256), torch.empty(tokens, 256), gpu.empty(tokens + 1, 256)
    gpu.cpu.expert(x, *matrices, SITU, expected)
    gpu.expert(gpu.to_device(x), *matrices, SITU, out[1:])
    assert same_bits(gpu.to_host(out[1:]), expected)


@pytest.mark.parametrize("stored_as", FORMATS)
@settings(max_examples=8)
@given(rows=st.integers(1, 21), columns=st.integers(1, 1100), tokens=st.integers(1, 12), offset=st.integers(0, 7))
@example(rows=1, columns=1, tokens=1, offset=1)
@example(rows=17, columns=1024, tokens=5, offset=0)
@example(rows=3, columns=1187, tokens=9, offset=3)  # both tiles, and a last slab and step that are not whole
def test_matmul_is_right_at_any_size_and_ignores_address_and_neighbours(gpu, stored_as, rows, columns, tokens, offset):
    columns = math.ceil(columns / 32) * 32 if stored_as is Format.MXFP4 else columns
    matrix, values = random_matrix(stored_as, rows, columns, offset=2 * offset)
    x = normal(tokens, 2 * columns + 1)[:, 1::2]
    wide = torch.full((tokens, rows + 5), 7.0, device=gpu.device)
    gpu.matmul(x.to(gpu.device), moved(gpu, matrix), wide[:, 3:-2])
    result = wide[:, 3:-2].cpu()
    assert ((result - x.double() @ values.T).abs() <= 1e-6 * (x.double().abs() @ values.abs().T)).all()
    assert (wide[:, :3] == 7).all() and (wide[:, -2:] == 7).all()
    aligned = moved(gpu, random_matrix(stored_as, rows, columns)[0])
    assert same_bits(gpu.matmul(x[-1:].to(gpu.device), aligned).cpu(), result[-1:])


@pytest.mark.parametrize("stored_as", FORMATS)
def test_a_token_has_the_same_bits_in_either_tile_and_at_any_place(gpu, stored_as, monkeypatch):
    """The product overhangs whole tiles in its tokens, its rows and its columns."""
    matrix, values = random_matrix(stored_as, 67, 288 if stored_as is Format.MXFP4 else 299, offset=2)
    matrix, x = moved(gpu, matrix), normal(70, matrix.columns).to(gpu.device)
    whole = gpu.matmul(x, matrix).cpu()
    assert relative_error(whole, x.cpu().double() @ values.T) < 1e-6
    for part in (slice(69, 70), slice(3, 11), slice(28, 37)):
        assert same_bits(gpu.matmul(x[part], matrix).cpu(), whole[part])
    monkeypatch.setattr(dispatch, "TRANSPOSED_BYTES", 4 * 65 * matrix.columns)
    monkeypatch.setattr(gpu, "batch_work", 69 * 64 * matrix.columns)
    assert same_bits(gpu.matmul(x[1:], matrix).cpu(), whole[1:])


def test_attention_has_the_same_bits_in_either_tile(gpu):
    inputs, s = SeededInputs(gpu), gpus.SMALL
    kv_b = inputs.matrix(Format.INT8, 2 * 2 * s.head_dim, s.kv_rank)
    q, latents = inputs.floats(35, 2, s.head_dim + s.rope_dim), inputs.floats(280, s.kv_rank + s.rope_dim)
    whole = gpu.latent_attention(q, kv_b, latents, 0.1).cpu()
    for start, stop in ((0, 1), (10, 12), (34, 35)):  # the second ends just past 256 positions
        assert same_bits(gpu.latent_attention(q[start:stop], kv_b, latents[: 245 + stop], 0.1).cpu(), whole[start:stop])


def test_mxfp4_decodes_every_code_exactly_at_every_scale_and_damage_gives_nan(gpu):
    scales = np.array([[2], [111], [123], [127], [240], [255]], np.uint8)
    packed = np.tile(np.arange(16, dtype=np.uint8) * 16 + np.arange(16, dtype=np.uint8)[::-1], (len(scales), 1))
    matrix, values = mxfp4_matrix(packed, scales)
    decoded = gpu.matmul(torch.eye(32, device=gpu.device), moved(gpu, matrix)).cpu().T
    assert torch.equal(decoded[:-1].double(), values[:-1])
    assert decoded[-1].isnan().all()


@pytest.mark.parametrize("stored_as", formats.GROUP_BYTES)
def test_every_column_of_a_grouped_format_decodes_exactly(gpu, stored_as):
    matrix, values = random_matrix(stored_as, 9, 127, offset=2)  # the last 15 columns are decoded one by one
    assert torch.equal(gpu.matmul(torch.eye(127, device=gpu.device), moved(gpu, matrix)).cpu().T.double(), values)


def bf16_and_packed(gpu, bits):
    blocks = {Format.BF16: bits, Format.PACKED: formats.pack(bits)}
    return [moved(gpu, Matrix(stored_as, *bits.shape, placed(block, 2))) for stored_as, block in blocks.items()]


def test_every_finite_bf16_value_gives_the_same_product_packed(gpu):
    bits = np.arange(1 << 16, dtype=np.uint16).reshape(-1, 64)
    bits = bits[bits[:, 0] & 0x7F80 != 0x7F80]
    bits = np.concatenate([bits, bits[::7] * (np.arange(64) != 9)])  # a zero makes most of these escape
    x = normal(1, 64).to(gpu.device) / 1024
    assert same_bits(*(gpu.matmul(x, matrix).cpu() for matrix in bf16_and_packed(gpu, bits)))


@pytest.mark.parametrize("zeros", [0, 0.005])
def test_packed_weights_have_bf16s_bits_with_and_without_escapes_and_in_pieces(gpu, zeros, monkeypatch):
    rng = np.random.default_rng(0)
    bits = formats.to_bf16(
        rng.uniform(0.01, 1, (24, 150)) * rng.choice([-1, 1, 0], (24, 150), p=[0.5, 0.5 - zeros, zeros])
    )
    assert bool(formats.escapes(formats.pack(bits), 24, 150)) == bool(zeros)
    x, q, latents = (normal(*shape).to(gpu.device) for shape in ((3, 150), (2, 2, 9), (5, 154)))
    monkeypatch.setattr(gpu, "batch_work", 10 * 150 * dispatch.WEIGHT_WORK)
    for fp16_from in (None, 1):
        gpu.use_fp16_from(fp16_from)
        plain, packed = (
            [gpu.matmul(x, matrix).cpu(), gpu.latent_attention(q, matrix, latents, 0.01).cpu()]
            for matrix in bf16_and_packed(gpu, bits)
        )
        assert all(map(same_bits, plain, packed))


def test_activations_survive_extremes(gpu):
    x = torch.tensor([[0.0, -0.0, 1e-30, 1e-3, 0.99, 6.2, 88.0, -88.0, 200.0, -200.0, 1e30, -1e30, torch.nan]])
    on_both(gpu, "sigmoid", x)
    on_both(gpu, "situ", x, torch.ones_like(x), SITU)
    on_both(gpu, "situ", torch.ones_like(x), x, SITU)
    on_both(gpu, "softmax", x[:, :10] * 100)
    on_both(gpu, "rms_norm", torch.zeros(2, 5), torch.ones(5), 1e-5)


def test_views_and_empty_tensors_are_taken_as_they_are(gpu):
    x = normal(3, 70, 4).transpose(1, 2)[..., 3:]
    for operation in ("sigmoid", "row_sum", "softmax"):
        on_both(gpu, operation, x)
        on_both(gpu, operation, x[:0])
    on_both(gpu, "rms_norm", x, normal(134)[::2], 1e-5)
    on_both(gpu, "situ", x[0], x[1], SITU)
    on_both(gpu, "weighted_sum", normal(4, 3).T, x)


def kda_in_pieces(gpu, inputs, gate, state, cuts):
    outputs = []
    for start, stop in zip([0, *cuts], cuts, strict=False):
        before, state = state, torch.empty_like(state)
        outputs.append(gpu.kda([x[start:stop] for x in inputs], (*gate, -5.0), before, state))
    return torch.cat(outputs).cpu(), state.cpu()


def test_kda_matches_flas_kernels_and_may_stop_at_any_token(gpu):
    golden = {k[7:]: torch.from_numpy(v).to(gpu.device) for k, v in golden_tensors().items() if k.startswith("op.kda.")}
    inputs = [golden[name][0] for name in ("q", "k", "v", "g", "beta")]
    arguments = inputs, (golden["A_log"], golden["dt_bias"]), golden["initial_state"][0]
    out, state = kda_in_pieces(gpu, *arguments, [70])
    assert (out - golden["recurrent.out"][0].cpu()).abs().max() < OP_TOLERANCE
    assert (state - golden["recurrent.state"][0].cpu()).abs().max() < OP_TOLERANCE
    assert all(map(same_bits, kda_in_pieces(gpu, *arguments, [1, 8, 8, 70]), (out, state)))


def test_kda_heads_too_wide_for_registers_run_on_the_cpu(gpu):
    shapes = dataclasses.replace(gpus.SMALL, heads=1, head_dim=dispatch.MAX_KDA_DIM + 1)
    results, expected = (CASES["kda"](SeededInputs(backend), shapes)(2) for backend in (gpu, gpu.cpu))
    assert all(same_bits(a.cpu(), b) for a, b in zip(results, expected, strict=True))


def test_attention_keeps_its_bits_when_scratch_memory_forces_batches(gpu, monkeypatch):
    step = CASES["attention"](SeededInputs(gpu), dataclasses.replace(gpus.SMALL, context=126))
    whole = step(5)[0].cpu()
    monkeypatch.setattr(dispatch, "ATTENTION_TOKENS", 3)
    monkeypatch.setattr(dispatch, "ATTENTION_SCORE_BYTES", 4 * 131 * 4)  # four rows, which splits a token's heads
    assert same_bits(step(5)[0].cpu(), whole)


@pytest.mark.parametrize("stored_as", FORMATS)
def test_fp16_matmul_takes_activations_beyond_fp16s_range_in_pieces(gpu, stored_as, monkeypatch):
    monkeypatch.setattr(dispatch, "FP16_WEIGHTS", 4 * 160)
    monkeypatch.setattr(dispatch, "FP16_COLUMNS", 64)
    matrix, values = random_matrix(stored_as, 11, 160, offset=2)
    x = normal(3, 160) * torch.tensor([[1e-9], [0], [1e9]])
    exact = gpu.matmul(x.to(gpu.device), moved(gpu, matrix)).cpu()
    gpu.use_fp16_from(3)
    result = gpu.matmul(x.to(gpu.device), moved(gpu, matrix)).cpu()
    assert all(1e-6 < relative_error(result[row], x[row].double() @ values.T) < 2e-3 for row in (0, 2))
    assert not result[1].any()
    assert same_bits(gpu.matmul(x[:2].to(gpu.device), moved(gpu, matrix)).cpu(), exact[:2])


def test_arguments_that_a_kernel_would_misread_are_refused(gpu):
    matrix, x = moved(gpu, random_matrix(Format.BF16, 4, 32)[0]), normal(2, 32).to(gpu.device)
    for misuse in (
        lambda: gpu.matmul(x[:, :31], matrix),
        lambda: gpu.matmul(x, dataclasses.replace(matrix, rows=5)),
        lambda: gpu.matmul(x, dataclasses.replace(matrix, data=gpu.device_buffer(257)[1:])),
        lambda: gpu.matmul(x, dataclasses.replace(matrix, format=Format.MXFP4, rows=16)),
        lambda: gpu.matmul(x, dataclasses.replace(matrix, format=Format.PACKED, rows=2)),  # part of an escape
        lambda: gpu.matmul(x, matrix, x.new_empty(4, 2).T),
    ):
        with pytest.raises(ValueError):
            misuse()
    with pytest.raises(TypeError, match="fp32"):
        gpu.sigmoid(x.half())
    with pytest.raises(RuntimeError, match="shape"):
        gpu.rms_norm(x, x[0, :31], 1e-5)
