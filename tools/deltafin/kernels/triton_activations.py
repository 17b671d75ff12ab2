"""Triton kernels on contiguous fp32 activations. shaders/activations.metal has the same ones.

Sums have a fixed order in the way that triton_weights.py describes. Importing this needs Triton.
"""

# Triton reads an annotation as a kernel's signature, so only compile-time parameters have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from deltafin.kernels.triton_weights import tree_sum

SPAN = tl.constexpr(512)  # chains of a row-wise sum


@triton.jit
def flat_indices(ACROSS: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * ACROSS + tl.arange(0, ACROSS)


@triton.jit
def row_and_columns(n, ACROSS: tl.constexpr):
    """For a grid with several programs to a row of `n`."""
    tiles = (n + ACROSS - 1) // ACROSS
    return (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ACROSS + tl.arange(0, ACROSS)


@triton.jit
def logistic(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit
def tanh(x):
    """Near 0 the quotient cancels, so the series takes over. Triton's interpreter has no libdevice to ask."""
    small, square = tl.exp(-2.0 * tl.abs(x)), tl.minimum(x * x, 1.0)
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, small - 1.0, 1.0 - small) / (1.0 + small))


@triton.jit(do_not_specialize=["count"])
def sigmoid(out, x, count, ACROSS: tl.constexpr):
    i = flat_indices(ACROSS)
    tl.store(out + i, logistic(tl.load(x + i, i < count, 0.0)), i < count)


@triton.jit(do_not_specialize=["count"])
def situ(out, gate, up, count, beta, linear_beta, ACROSS: tl.constexpr):
    i = flat_indices(ACROSS)
    g, u = tl.load(gate + i, i < count, 0.0), tl.load(up + i, i < count, 0.0)
    tl.store(out + i, beta * tanh(g / beta) * logistic(g) * (linear_beta * tanh(u / linear_beta)), i < count)


@triton.jit(do_not_specialize=["n"])
def weighted_sum(out, weights, vectors, n, dim, ACROSS: tl.constexpr):
    token, column = row_and_columns(dim, ACROSS)
    total = tl.zeros([ACROSS], tl.float32)
    for j in range(n):
        vector = tl.load(vectors + (token * n + j) * dim + column, column < dim, 0.0)
        total = tl.fma(tl.load(weights + token * n + j), vector, total)
    tl.store(out + token * dim + column, total, column < dim)


@triton.jit
def conv(out, x, weight, width, channels, ACROSS: tl.constexpr):
    token, channel = row_and_columns(channels, ACROSS)
    live = channel < channels
    total = tl.zeros([ACROSS], tl.float32)
    for j in range(width):
        tap = tl.load(weight + channel * width + j, live, 0.0)
        total = tl.fma(tap, tl.load(x + (token + j) * channels + channel, live, 0.0), total)
    tl.store(out + token * channels + channel, total * logistic(total), live)


@triton.jit
def sum_rows(x, row, rows, n, SQUARED: tl.constexpr):
    sums = tl.zeros([row.shape[0], SPAN], tl.float32)
    for start in range(0, n, SPAN):
        column = start + tl.arange(0, SPAN)[None, :]
        values = tl.load(x + row[:, None] * n + column, (row[:, None] < rows) & (column < n), 0.0)
        sums = tl.fma(values, values, sums) if SQUARED else sums + values
    return tree_sum(sums)


@triton.jit(do_not_specialize=["rows"])
def row_sum(out, x, rows, n, ACROSS: tl.constexpr):
    row = flat_indices(ACROSS)
    tl.store(out + row, sum_rows(x, row, rows, n, False), row < rows)


@triton.jit(do_not_specialize=["rows"])
def rms_norm(out, x, weight, rows, n, eps, ACROSS: tl.constexpr):
    row = flat_indices(ACROSS)
    inverse = 1.0 / tl.sqrt_rn(sum_rows(x, row, rows, n, True) / n + eps)
    for start in range(0, n, SPAN):
        column = start + tl.arange(0, SPAN)[None, :]
        here, live = row[:, None] * n + column, (row[:, None] < rows) & (column < n)
        normed = tl.load(x + here, live, 0.0) * inverse[:, None]
        tl.store(out + here, tl.load(weight + column, column < n, 0.0) * normed, live)


@triton.jit
def visible_scores(x, row, n, visible, start, scale):
    column = start + tl.arange(0, SPAN)[None, :]
    return tl.where(column < visible, tl.load(x + row * n + column, column < visible, 0.0) * scale, -float("inf"))


@triton.jit(do_not_specialize=["rows", "n", "seen", "first_row", "heads"])
def softmax(out, x, rows, n, seen, first_row, heads, scale, ACROSS: tl.constexpr):
    """Row r sees its first `seen + (first_row + r) // heads` values, at most n; the rest of its results are 0."""
    wanted = flat_indices(ACROSS)[:, None]
    row = tl.minimum(wanted, rows - 1)
    visible = tl.minimum(seen + (first_row + row) // heads, n)
    tops = tl.full([ACROSS, SPAN], -float("inf"), tl.float32)
    for start in range(0, n, SPAN):
        tops = tl.maximum(tops, visible_scores(x, row, n, visible, start, scale))
    top = tl.max(tops, 1)[:, None]
    sums = tl.zeros([ACROSS, SPAN], tl.float32)
    for start in range(0, n, SPAN):
        sums += tl.exp(visible_scores(x, row, n, visible, start, scale) - top)
    total = tree_sum(sums)[:, None]
    for start in range(0, n, SPAN):
        column = start + tl.arange(0, SPAN)[None, :]
        weights = tl.exp(visible_scores(x, row, n, visible, start, scale) - top) / total
        tl.store(out + row * n + column, weights, (wanted < rows) & (column < n))


@triton.jit
def unit_rows(x):
    return x / tl.sqrt_rn(tree_sum(x * x) + 1e-6)[:, None]


@triton.jit(do_not_specialize=["rows", "dim"])
def kda_inputs(
    prepared, q, k, g, a_log, dt_bias, rows, heads, dim, lower_bound, ACROSS: tl.constexpr, KEYS: tl.constexpr
):
    """For each token and head, `prepared` gets three rows of `dim`: the normalised q and k, and the decay."""
    row, key = flat_indices(ACROSS)[:, None], tl.arange(0, KEYS)[None, :]
    here, live, head = row * dim + key, (row < rows) & (key < dim), row % heads
    prepared += 3 * row * dim + key
    tl.store(prepared, unit_rows(tl.load(q + here, live, 0.0)) / tl.sqrt_rn(dim.to(tl.float32)), live)
    tl.store(prepared + dim, unit_rows(tl.load(k + here, live, 0.0)), live)
    gate = tl.load(g + here, live, 0.0) + tl.load(dt_bias + head * dim + key, live, 0.0)
    tl.store(prepared + 2 * dim, tl.exp(lower_bound * logistic(tl.exp(tl.load(a_log + head)) * gate)), live)


@triton.jit(do_not_specialize=["tokens"])
def kda(out, new_state, state, prepared, v, beta, tokens, heads, dim, ACROSS: tl.constexpr, KEYS: tl.constexpr):
    """A program keeps some rows of one head's state in registers, through all the tokens."""
    head, value = row_and_columns(dim, ACROSS)
    key = tl.arange(0, KEYS)[None, :]
    here, live = (head * dim + value[:, None]) * dim + key, (value[:, None] < dim) & (key < dim)
    s = tl.load(state + here, live, 0.0)
    for token in range(tokens):
        row = token * heads + head
        inputs = prepared + 3 * row * dim + key
        q, k = tl.load(inputs, key < dim, 0.0), tl.load(inputs + dim, key < dim, 0.0)
        s *= tl.load(inputs + 2 * dim, key < dim, 0.0)
        change = logistic(tl.load(beta + row)) * (tl.load(v + row * dim + value, value < dim, 0.0) - tree_sum(s * k))
        s += change[:, None] * k
        tl.store(out + row * dim + value, tree_sum(s * q), value < dim)
    tl.store(new_state + here, s, live)
