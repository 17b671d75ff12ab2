"""Every other operation of the CPU backend, against fp64 and the goldens, on every instruction set."""

import dataclasses
import os
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Situ
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings
from kernel_cases import FORMATS, agreed, backend, every_backend, normal, random_matrix, relative_error, same_bits
from support import OP_TOLERANCE, golden_tensors

BOUND = 1e-6
CHAIN_BOUND = 3e-6  # for results that pass through several sums
ULP = 2.0**-23
SITU = Situ(4.0, 25.0)


def golden(name):
    return torch.from_numpy(golden_tensors()[f"op.{name}"])


def assert_golden(result, name):
    assert (result - golden(name)[0]).abs().max() < OP_TOLERANCE


def sweep(limit):
    tiny = torch.logspace(-12, 0, 2000)
    return torch.cat([torch.linspace(-limit, limit, 50_001) + 1e-4, tiny, -tiny])


def test_sigmoid_is_within_a_few_ulp():
    x = sweep(87)
    assert (agreed(lambda b: b.sigmoid(x)) / x.double().sigmoid() - 1).abs().max() < 2 * ULP


def test_situ_is_within_a_few_ulp():
    gate, up = sweep(40), sweep(400).flip(0)
    g, u = gate.double(), up.double()
    expected = 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()
    assert (agreed(lambda b: b.situ(gate, up, SITU)) / expected - 1).abs().max() < 6 * ULP


def test_activations_saturate_and_pass_nan_on():
    x = torch.tensor([-torch.inf, -1e30, -300, 0, 300, 1e30, torch.inf])
    assert agreed(lambda b: b.sigmoid(x)).tolist() == [0, 0, 0, 0.5, 1, 1, 1]
    assert agreed(lambda b: b.situ(x, -x, SITU)).tolist() == [0, 0, 0, 0, -100, -100, -100]
    nan, one = torch.tensor([1, torch.nan]), torch.ones(2)
    for each in every_backend():
        for result in (each.sigmoid(nan), each.situ(nan, one, SITU), each.situ(one, nan, SITU)):
            assert result.isnan().tolist() == [False, True]
        assert each.softmax(nan).isnan().all() and each.rms_norm(nan, one, 1e-5).isnan().all()


@given(st.integers(1, 70), st.integers(1, 2100))
def test_row_operations_match_fp64_and_ignore_other_rows(rows, n):
    x, weight = normal(rows, n + 1)[:, 1:] + 1, normal(n)
    wide = x.double()
    for compute, expected in [
        (lambda b, x: b.row_sum(x.abs()), wide.abs().sum(-1)),
        (lambda b, x: b.softmax(x), wide.softmax(-1)),
        (lambda b, x: b.rms_norm(x, weight, 1e-5), weight * wide / (wide.square().mean(-1, True) + 1e-5).sqrt()),
    ]:
        result = agreed(lambda b, compute=compute: compute(b, x))
        assert relative_error(result, expected) < BOUND
        assert same_bits(compute(backend(), x[-1]), result[-1])


def test_softmax_takes_large_and_masked_scores():
    x = torch.tensor([[1e4, 1e4, -torch.inf], [-1e4, -2e4, -1e4]])
    assert agreed(lambda b: b.softmax(x)).tolist() == [[0.5, 0.5, 0], [0.5, 0, 0.5]]


@pytest.mark.parametrize(("tokens", "terms", "dim"), [(1, 1, 5), (3, 9, 70), (9, 16, 3584)])
def test_weighted_sum_matches_fp64(tokens, terms, dim):
    weights, vectors = normal(tokens, terms), normal(terms, tokens, dim).transpose(0, 1)
    expected = (weights.double()[..., None] * vectors).sum(1)
    assert relative_error(agreed(lambda b: b.weighted_sum(weights, vectors)), expected) < BOUND


def test_weighted_sum_adds_from_the_first_to_the_last():
    vectors = torch.tensor([[[1e8], [1], [-1e8], [1]]])
    assert agreed(lambda b: b.weighted_sum(torch.ones(1, 4), vectors)).item() == 1


@pytest.mark.parametrize(("tokens", "channels", "width"), [(1, 7, 1), (5, 300, 4), (40, 1027, 3)])
def test_conv_matches_fp64(tokens, channels, width):
    x, weight = normal(width - 1 + tokens, channels), normal(channels, width)
    expected = torch.nn.functional.silu((x.double().unfold(0, width, 1) * weight).sum(-1))
    result = agreed(lambda b: b.conv(x, weight))
    assert relative_error(result, expected) < BOUND
    assert same_bits(backend().conv(x[-width:], weight), result[-1:])


def test_conv_meets_the_goldens():
    weight = golden("conv.weight")[:, 0]
    history = torch.zeros(3, len(weight))
    for call in ("prefill", "step", "many", "few"):
        x = torch.cat([history, golden(f"conv.{call}.x")[0]])
        assert_golden(agreed(lambda b, x=x: b.conv(x, weight)), f"conv.{call}.out")
        history = x[-3:]


def test_the_gated_norm_meets_the_golden():
    x, g, weight = golden("norm.x")[0], golden("norm.g")[0], golden("norm.weight")
    assert_golden(agreed(lambda b: b.rms_norm(x, weight, 1e-5) * b.sigmoid(g)), "norm.out")


def run_kda(inputs, a_log, dt_bias, state):
    """The output and the new state, agreed by every backend."""

    def compute(each):
        before, new_state = state.clone(), torch.full_like(state, torch.nan)
        out = each.kda(inputs, (a_log, dt_bias, -5.0), state, new_state)
        assert same_bits(state, before)
        return torch.cat([out.flatten(), new_state.flatten()])

    out, new_state = agreed(compute).split([inputs[0].numel(), state.numel()])
    return out.view(inputs[0].shape), new_state.view(state.shape)


@pytest.mark.parametrize(
    ("name", "tokens", "resumed"),
    [("chunk", 70, 0), ("chunk_resumed", 70, 1), ("recurrent", 70, 1), ("recurrent_step", 1, 1)],
)
def test_kda_meets_the_goldens(name, tokens, resumed):
    inputs = [golden(f"kda.{key}")[0, :tokens] for key in ("q", "k", "v", "g", "beta")]
    state = golden("kda.initial_state")[0] * resumed
    out, new_state = run_kda(inputs, golden("kda.A_log")[:3], golden("kda.dt_bias"), state)
    assert_golden(out, f"kda.{name}.out")
    assert_golden(new_state, f"kda.{name}.state")


def kda_in_fp64(inputs, a_log, dt_bias, state):
    q, k, v, g, beta = (x.double() for x in inputs)
    q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    decay = (-5 * (a_log.double().exp()[:, None] * (g + dt_bias.view(g.shape[1:]))).sigmoid()).exp()
    state, out = state.double(), []
    for t in range(len(q)):
        state = state * decay[t, :, None]
        change = beta[t, :, None].sigmoid() * (v[t] - (state * k[t, :, None]).sum(-1))
        state = state + change[..., None] * k[t, :, None]
        out.append((state * q[t, :, None]).sum(-1) / q.shape[-1] ** 0.5)
    return torch.stack(out), state


@pytest.mark.parametrize(("heads", "dim"), [(2, 5), (3, 24), (2, 48), (7, 128)])
def test_kda_matches_fp64_however_the_tokens_are_split(heads, dim):
    inputs = [*(normal(9, heads, dim, seed=seed) for seed in range(4)), normal(9, heads)]
    fixed, state = (normal(heads), normal(heads * dim) - 2), normal(heads, dim, dim)
    out, last = run_kda(inputs, *fixed, state)
    for result, expected in zip((out, last), kda_in_fp64(inputs, *fixed, state), strict=True):
        assert relative_error(result, expected) < CHAIN_BOUND
    for part in (slice(0, 1), slice(1, 1), slice(1, 9)):
        piece, state = run_kda([x[part] for x in inputs], *fixed, state)
        assert same_bits(piece, out[part])
    assert same_bits(state, last)


def attention_in_fp64(q, kv_b, latents, scale, nope):
    (tokens, heads, _), rank, positions = q.shape, kv_b.shape[1], len(latents)
    expanded = (latents[:, :rank].double() @ kv_b.T).view(positions, heads, -1)
    keys = torch.cat([expanded[..., :nope], latents[:, None, rank:].expand(-1, heads, -1)], dim=-1)
    scores = torch.einsum("thd,shd->hts", q.double(), keys) * scale
    future = torch.arange(positions) > torch.arange(positions - tokens, positions)[:, None]
    return torch.einsum("hts,shd->thd", scores.masked_fill(future, -torch.inf).softmax(-1), expanded[..., nope:])


@pytest.mark.parametrize("stored_as", [each for each in FORMATS if each is not Format.MXFP4])
@pytest.mark.parametrize(
    ("tokens", "positions", "heads", "nope", "rope", "value", "rank"),
    [
        (70, 70, 4, 16, 8, 24, 32),
        (19, 520, 3, 11, 5, 7, 37),
        (2, 4700, 2, 8, 0, 8, 16),
        (3, 67, 50, 16, 8, 16, 128),
        (2, 130, 2, 128, 64, 128, 512),
    ],
)
def test_attention_matches_fp64_however_the_tokens_are_split(
    stored_as, tokens, positions, heads, nope, rope, value, rank
):
    kv_b, values = random_matrix(stored_as, heads * (nope + value), rank, offset=2)
    q, latents, scale = normal(tokens, heads, nope + rope), normal(positions, rank + rope), (nope + rope) ** -0.5
    result = agreed(lambda b: b.latent_attention(q, kv_b, latents, scale))
    assert relative_error(result, attention_in_fp64(q, values, latents, scale, nope)) < CHAIN_BOUND
    for t in range(tokens):
        alone = backend().latent_attention(q[t : t + 1], kv_b, latents[: positions - tokens + t + 1], scale)
        assert same_bits(alone[0], result[t]), t


def test_attention_takes_scores_far_apart_and_never_reads_the_future():
    (kv_b, values), q, latents = random_matrix(Format.BF16, 32, 32), normal(4, 2, 16) * 100, normal(700, 40)
    expected = attention_in_fp64(q, values, latents, 1.0, 8)
    latents[-1] = torch.nan
    assert relative_error(agreed(lambda b: b.latent_attention(q, kv_b, latents, 1.0)[:3]), expected[:3]) < 1e-4
    assert backend().latent_attention(q, kv_b, latents, 1.0)[3].isnan().all()


def test_shapes_that_do_not_fit_never_reach_c():
    each, kv_b = backend(), random_matrix(Format.BF16, 32, 32)[0]
    heads, state = normal(1, 2, 8), normal(2, 8, 8)
    for call in [
        lambda: each.situ(normal(4), normal(5), SITU),
        lambda: each.rms_norm(normal(2, 4), normal(5), 1e-5),
        lambda: each.weighted_sum(normal(2, 3), normal(2, 4, 8)),
        lambda: each.conv(normal(2, 8), normal(8, 4)),
        lambda: each.conv(normal(4, 7), normal(8, 4)),
        lambda: each.kda([heads] * 4 + [normal(1, 2)], (normal(2), normal(16), -5), state, state.mT),
        lambda: each.latent_attention(normal(5, 2, 16), kv_b, normal(4, 40), 1.0),
        lambda: each.latent_attention(normal(1, 2, 16), kv_b, normal(4, 31), 1.0),
    ]:
        with pytest.raises(ValueError):
            call()


def new_backend(threads):
    return CpuBackend(dataclasses.replace(Settings.from_env(), threads=threads))


def test_backends_on_different_threads_do_not_disturb_each_other():
    (weights, _), x = random_matrix(Format.INT8, 300, 1024), normal(2, 1024)
    expected, agreeing = backend().matmul(x, weights), []

    def run(each):
        agreeing.append(all(same_bits(each.matmul(x, weights), expected) for _ in range(200)))
        each.close()

    threads = [threading.Thread(target=run, args=(new_backend(count),)) for count in (2, 3, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreeing == [True] * 3


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's list of a process's threads")
def test_close_stops_the_threads_and_may_be_repeated():
    before = set(os.listdir("/proc/self/task"))
    each = new_backend(4)
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 3
    each.close()
    each.close()
    each.release_cached()
    for _ in range(500):  # a joined thread stays listed for a moment
        if workers.isdisjoint(os.listdir("/proc/self/task")):
            break
        threading.Event().wait(0.01)
    assert workers.isdisjoint(os.listdir("/proc/self/task"))
    with pytest.raises(AttributeError):
        each.sigmoid(normal(3))


def test_scratch_is_made_again_after_it_is_released():
    (weights, _), x = random_matrix(Format.BF16, 9, 100), normal(20, 100)
    before = backend().matmul(x, weights)
    backend().release_cached()
    assert same_bits(backend().matmul(x, weights), before)


def test_weight_buffers_are_aligned_and_shared_without_a_copy():
    buffer = backend().host_buffer(100_000)
    assert buffer.ctypes.data % 16384 == 0
    assert backend().upload(buffer[6:]).data_ptr() == buffer.ctypes.data + 6
    assert backend().device_buffer(12345).shape == (12345,)


@given(st.integers(1, 3), st.integers(1, 1100), st.integers(1, 50), st.integers(1, 40))
def test_index_scores_match_fp64_and_depend_on_their_own_token_and_position_alone(tokens, positions, heads, dim):
    q, weights, keys = normal(tokens, heads, dim), normal(tokens, heads), normal(positions, dim + 5)[:, 5:]
    scores = agreed(lambda b: b.index_scores(q, weights, keys))
    products = torch.einsum("thd,sd->tsh", q.double(), keys.double()).relu()
    assert (scores - torch.einsum("tsh,th->ts", products, weights.double())).abs().max() < BOUND * heads * dim * 8
    assert same_bits(
        backend().index_scores(q[-1:], weights[-1:], keys[positions // 2 :]), scores[-1:, positions // 2 :]
    )
