"""The vision tower's own operations, against fp64, on every instruction set."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from kernel_cases import agreed, backend, normal, relative_error, same_bits


@pytest.mark.parametrize(("by_erf", "approximate"), [(True, "none"), (False, "tanh")])
def test_each_gelu_is_close_to_its_formula_and_saturates(by_erf, approximate):
    x = torch.linspace(-15, 15, 30_001) + 1e-4
    error = agreed(lambda b: b.gelu(x, by_erf)) - F.gelu(x.double(), approximate=approximate)
    assert (error / x).abs().max() < 4e-7
    far = backend().gelu(torch.tensor([-1e30, 0.0, 1e30, math.nan]), by_erf)
    assert far[:3].tolist() == [0, 0, pytest.approx(1e30)] and far[3].isnan()


@settings(max_examples=20)
@given(queries=st.integers(1, 110), positions=st.integers(1, 200), dim=st.integers(1, 40), spread=st.floats(0.1, 3))
def test_full_attention_is_softmax_over_every_position(queries, positions, dim, spread):
    q, kv = normal(queries, dim) * spread, normal(positions, 2 * dim + 1, seed=1)
    k, v, scale = kv[:, :dim], kv[:, -dim:], dim**-0.5
    result = agreed(lambda b: b.full_attention(q, k, v, scale))
    assert (result - (q.double() @ k.double().T * scale).softmax(-1) @ v.double()).abs().max() < 1e-5


def test_a_query_does_not_depend_on_the_others():
    q, k, v = (normal(150, 128, seed=seed) for seed in range(3))
    whole = backend().full_attention(q, k, v, 0.1)
    assert same_bits(torch.cat([backend().full_attention(part, k, v, 0.1) for part in q.split([1, 50, 99])]), whole)


def test_huge_scores_pick_one_value_wherever_it_lies():
    k, v = torch.eye(130), normal(130, 130)
    assert relative_error(backend().full_attention(k * 1e4, k, v, 1.0), v.double()) == 0


def test_shapes_that_do_not_fit_never_reach_the_library():
    for k, v in ((normal(5, 8), normal(4, 8)), (normal(5, 7), normal(5, 8)), (normal(0, 8), normal(0, 8))):
        with pytest.raises(ValueError, match=r"shape|position"):
            backend().full_attention(normal(2, 8), k, v, 1.0)
