"""The CPU's threaded work on rows gives the bits of the steps that it stands for, in memory that is reused."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deltafin.checkpoint.layout import Format
from deltafin.host import ALIGNMENT
from deltafin.kernels import cpu
from deltafin.kernels.backend import Backend, Situ
from deltafin.kernels.cpu import Arena
from kernel_cases import agreed, backend, normal, random_matrix, same_bits

ROWS = cpu.SHARED_FLOATS // 100


@pytest.mark.parametrize("shape", [(ROWS, 3, 37), (37,), (1, 37), (ROWS, 3, 1), (3, 37), ()])
def test_sums_and_products_broadcast_as_torch_does(shape):
    a, b = normal(ROWS, 3, 37), torch.randn(shape)
    for x, y in ((a, b), (b, a), (a, 0.3), (a.transpose(0, 1).contiguous().transpose(0, 1), b)):
        assert same_bits(backend().add(x, y), x + y) and same_bits(backend().multiply(x, y), x * y)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_concatenating_takes_views_and_empty_parts(dim):
    wide = normal(ROWS, 5, 41)
    parts = [wide[:, :3, 2:39], normal(ROWS, 3, 37), normal(ROWS, 3, 37).narrow(dim, 0, 0), normal(3, ROWS, 37)]
    parts[-1] = parts[-1].transpose(0, 1)
    assert same_bits(backend().concatenate(parts, dim), torch.cat(parts, dim))


def test_gathering_takes_any_rows_and_refuses_those_that_do_not_exist():
    x, rows = normal(50, 400)[:, :390], torch.randint(50, (600,))[::2]
    assert same_bits(backend().gather(x, rows), x[rows])
    for row in (-1, 50):
        with pytest.raises(IndexError):
            backend().gather(x, torch.tensor([0, row]))


def chains(tokens, terms, dim):
    """Each takes the class whose method is to run, and a backend."""
    vectors, other = (normal(tokens, terms, dim, seed=seed) for seed in range(2))
    weights, column, taps = normal(tokens, terms), normal(dim), normal(dim, 1, terms)
    stack = [vectors[:, :0], vectors[:, :1], vectors[:, 1:].contiguous()]
    rows = np.random.default_rng(0).integers(tokens * terms, size=(tokens, terms))

    matrix, _ = random_matrix(Format.INT8, 5, dim)

    def convolve(kind, b):
        x, history = vectors[:, 0].contiguous().clone(), torch.empty(terms - 1, dim)
        kind.convolve(b, x, taps, other[0, 1:], history)
        return torch.cat([x, history])

    return {
        "convolve": convolve,
        "linear": lambda kind, b: kind.linear(b, vectors[:, :2], matrix),
        "situ": lambda kind, b: kind.situ_in_place(b, vectors.clone(), other, Situ(4, 25)),
        "gated norm": lambda kind, b: kind.gated_norm(b, vectors.clone(), other, column, 1e-5),
        "stepwise norm": lambda kind, b: kind.stepwise_norm(b, vectors, column, 1e-5),
        "mix": lambda kind, b: kind.mix(b, stack, column, 1e-5),
        "squares": lambda kind, b: kind.product_sums(b, stack, None),
        "products": lambda kind, b: kind.product_sums(b, stack, (weights[..., None], column)),
        "weighed stack": lambda kind, b: kind.weigh_stack(b, weights, stack),
        "weighed rows": lambda kind, b: kind.weigh_rows(b, weights, vectors.view(-1, dim), rows),
    }


@settings(max_examples=12)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 600), st.sampled_from([1 << 12, 1 << 25]))
@example(70, 4, 1100, 1 << 16)
def test_a_chain_in_one_step_has_the_bits_of_its_operations_in_any_chunks(tokens, terms, dim, chunk_bytes):
    with mock.patch("deltafin.kernels.backend.CHUNK_BYTES", chunk_bytes):
        for name, chain in chains(tokens, terms, dim).items():
            assert same_bits(agreed(functools.partial(chain, cpu.CpuBackend)), chain(Backend, backend())), name


def test_chains_refuse_shapes_and_rows_that_do_not_fit():
    each, x = backend(), normal(4, 2, 8)
    for call in (
        lambda: each.mix([x, normal(3, 1, 8)], normal(8), 1e-5),
        lambda: each.weigh_stack(normal(4, 3), [x]),
        lambda: each.product_sums([x], (normal(4, 1, 1), normal(8))),
        lambda: each.gated_norm(x, x[:3], normal(8), 1e-5),
        lambda: each.convolve(x[0], normal(8, 1, 4), normal(2, 8), normal(3, 8)),
        lambda: each.convolve(x[:, 0], normal(8, 1, 4), normal(3, 8), normal(3, 8)),
        lambda: each.weigh_rows(normal(1, 2), x[0], np.array([[0, 2]])),
    ):
        with pytest.raises((ValueError, IndexError)):
            call()


@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.0, 2.5, -3.0, torch.inf, -torch.inf, torch.nan]), min_size=1, max_size=40),
    st.integers(1, 45),
)
def test_the_top_places_are_those_of_a_stable_sort(values, count):
    scores = torch.tensor([values, values[::-1]])
    assert torch.equal(backend().top(scores, count), Backend.top(backend(), scores, count))


@given(st.lists(st.tuples(st.integers(1 << 14, 1 << 16), st.integers(0, 7)), max_size=30))
def test_an_arena_never_lends_or_trims_what_a_view_still_uses(steps):
    arena, views, most = Arena(1 << 19), {}, 1 << 19
    for number, (floats, slot) in enumerate(steps):
        views.pop(slot, None)
        if (tensor := arena.take((floats,))) is not None:
            views[slot] = number + 1, tensor.fill_(number + 1)[1:].numpy()
            most = max(most, sum(view.nbytes + ALIGNMENT + 4 for _, view in views.values()))
            assert arena.touched_bytes <= most
        del tensor
        if slot == 0:
            arena.trim()
        assert all((view == value).all() for value, view in views.values())
    views.clear()
    assert arena.take((1 << 18,)) is not None and arena.take(((1 << 18) + 1,)) is None
