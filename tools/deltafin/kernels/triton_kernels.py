"""The Triton kernels, for weights as they are stored and for fp32 activations. shaders/ has the same ones for Metal.

`tl.sum` adds in an order that follows the layout the compiler picks, and that follows the tile and the arguments'
alignment. So sums here are fma chains, ended in a fixed order, and launches turn implicit fusion off.
A program takes ACROSS results along its grid's x and DOWN along y. Importing this needs Triton.
"""

# Triton reads an annotation as a kernel's signature, so only compile-time parameters have one.
# mypy: allow-untyped-defs

import struct

import triton
import triton.language as tl

from deltafin.checkpoint.layout import INT4_VALUES, Format

GROUP = tl.constexpr(16)  # columns that share a scale in every format
SLAB = tl.constexpr(256)  # inputs of a product that are summed as one chain
SPAN = tl.constexpr(512)  # chains of a row-wise sum of activations: column c is in chain c % SPAN
INT4_A, INT4_B, INT4_C, INT4_D = map(tl.constexpr, struct.unpack("<4i", struct.pack("16b", *INT4_VALUES)))  # 4 in each


@triton.jit
def tree_sum(x):
    """[rows, n] -> [rows], neighbours first. n is a power of two up to 1,024. A sum of two has only one order."""
    for _ in tl.static_range(10):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return tl.reshape(x, [x.shape[0]])


@triton.jit
def tile_indices(inner, outer, INNER: tl.constexpr, OUTER: tl.constexpr):
    """This program's indices along two axes, and its number along the third. The inner axis changes fastest."""
    inner_tiles, outer_tiles = (inner + INNER - 1) // INNER, (outer + OUTER - 1) // OUTER
    program = tl.program_id(0)
    inners = program % inner_tiles * INNER + tl.arange(0, INNER)
    outers = program // inner_tiles % outer_tiles * OUTER + tl.arange(0, OUTER)
    return inners.to(tl.int64), outers.to(tl.int64), (program // (inner_tiles * outer_tiles)).to(tl.int64)


@triton.jit
def from_bf16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def from_fp4(code):
    """An MXFP4 code's bits, moved into an fp16, are its value times 2^-14."""
    bits = code.to(tl.uint16)
    return (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_int8(bits):
    return bits.to(tl.uint8).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def from_int4(code):
    code = code.to(tl.int32)
    four = tl.where(code < 8, tl.where(code < 4, INT4_A, INT4_B), tl.where(code < 12, INT4_C, INT4_D))
    return from_int8(four >> (code % 4 * 8))


@triton.jit
def within(WIDTH: tl.constexpr):
    return tl.arange(0, WIDTH)[None, None, :]


@triton.jit
def scale_of(scales, group, live):
    """The integer formats have a bf16 scale for every four groups."""
    return from_bf16(tl.load(scales.to(tl.pointer_type(tl.uint16)) + group // 4, live, 0))


# A decoder for each format; the top of fused_gemv.c draws them. `codes` points at each `row`, and `apart` at what is
# not in the rows. It gives GROUP weights for each row and `group`, and zeros where that is not `live`.


@triton.jit
def decode_f32(codes, apart, columns, row, group, live):
    column = group * GROUP + within(GROUP)
    return tl.load(codes.to(tl.pointer_type(tl.float32)) + column, live & (column < columns), 0.0)


@triton.jit
def decode_bf16(codes, apart, columns, row, group, live):
    column = group * GROUP + within(GROUP)
    return from_bf16(tl.load(codes.to(tl.pointer_type(tl.uint16)) + column, live & (column < columns), 0))


@triton.jit
def decode_packed(codes, apart, columns, row, group, live):
    """The very values of `decode_bf16`, so every product has its bits."""
    stored, column = codes + group // 4 * 96, within(GROUP)
    top = tl.load(codes + (columns + 63) // 64 * 96 + group // 4, live, 0).to(tl.int32)
    place = group % 4 // 2 * 8 + column // 8 * 16 + column % 8
    low = tl.load(stored + group % 2 * 32 + place, live, 0).to(tl.int32)
    nibble = tl.load(stored + 64 + place, live, 0).to(tl.int32) >> (group % 2 * 4)
    bits = (nibble & 8) << 12 | ((top - (nibble & 7)) & 127) << 8 | low
    escaped, halves = top == 128, stored.to(tl.pointer_type(tl.uint16))
    number = tl.load(halves, escaped, 0).to(tl.int64) | tl.load(halves + 1, escaped, 0).to(tl.int64) << 16
    plain = apart.to(tl.pointer_type(tl.uint16)) + number * 64 + group % 4 * GROUP + column
    return from_bf16(tl.where(group * GROUP + column < columns, tl.load(plain, escaped, bits.to(tl.uint16)), 0))


@triton.jit
def decode_int8(codes, apart, columns, row, group, live):
    column = group * GROUP + within(GROUP)
    scale = scale_of(codes + columns + columns % 2, group, live)
    return from_int8(tl.load(codes + column, live & (column < columns), 0)) * scale


@triton.jit
def decode_int6(codes, apart, columns, row, group, live):
    stored = codes + group // 4 * 48 + within(GROUP)
    last = group % 4 == 3  # these codes are made of the two lowest bits of the others
    first = tl.load(stored + group % 4 % 3 * GROUP, live, 0).to(tl.int32)
    second, third = tl.load(stored + 16, live & last, 0).to(tl.int32), tl.load(stored + 32, live & last, 0).to(tl.int32)
    code = tl.where(last, (first & 3) << 6 | (second & 3) << 4 | (third & 3) << 2, first)
    return from_int8(code) * scale_of(codes + (columns + 63) // 64 * 48, group, live)


@triton.jit
def decode_int4(codes, apart, columns, row, group, live):
    pairs = tl.load(codes + group * (GROUP // 2) + within(GROUP // 2), live, 0)
    scale = scale_of(codes + (columns + 63) // 64 * 32, group, live)
    return tl.interleave(from_int4(pairs & 15), from_int4(pairs >> 4)) * scale


@triton.jit
def decode_mxfp4(codes, apart, columns, row, group, live):
    exponent = tl.load(apart + row * (columns // 32) + group // 2, live, 0).to(tl.int32)
    # The scale makes up for from_fp4. Bytes above 240 (weights beyond 2^113) are damage, like 255, and give NaN.
    scale = tl.where(exponent > 240, 0x7FC00000, (exponent + 14) << 23).to(tl.float32, bitcast=True)
    pairs = tl.load(codes + group * (GROUP // 2) + within(GROUP // 2), live, 0)
    return tl.interleave(from_fp4(pairs), from_fp4(pairs >> 4)) * scale


DECODERS = {
    Format.F32: decode_f32,
    Format.BF16: decode_bf16,
    Format.PACKED: decode_packed,
    Format.INT8: decode_int8,
    Format.INT6: decode_int6,
    Format.INT4: decode_int4,
    Format.MXFP4: decode_mxfp4,
}


@triton.jit
def decode(data, apart, columns, row_bytes, row, live, start, WIDTH: tl.constexpr, DECODE: tl.constexpr):
    """WIDTH columns from `start` of each `row`: fp32 [rows, WIDTH], 0 if not `live`, and finite past the end."""
    row, live = row[:, None, None], live[:, None, None]
    group = (tl.arange(0, WIDTH // GROUP) + start // GROUP)[None, :, None]
    weights = DECODE(data + row * row_bytes, apart, columns, row, group, live & (group * GROUP < columns))
    return tl.reshape(weights, [row.shape[0], WIDTH])


# The products are tiled as in Triton's matmul tutorial, and take DEPTH inputs at a step. In IEEE precision `tl.dot` is
# one chain of fma for each result, in rising order and from its accumulator, whatever the tile. It keeps its operands
# in shared memory as they were loaded, so the right one must be contiguous along the results: if not, all the threads
# of a warp read from one bank.


@triton.jit
def accumulate(left, right, chain, total, end):
    """A step that ends before input `end`. Each slab is one chain from zero, and the slabs are added in order."""
    chain = tl.dot(left, right, chain, input_precision="ieee")
    if end % SLAB.value == 0:
        total = tl.fma(chain, 1.0, total)  # the compiler may fold a plain + into the dot, which is another order
        chain = tl.zeros_like(chain)
    return chain, total


@triton.jit(do_not_specialize=["tokens", "outputs", "out_stride", "x_stride", "x_step"])
def matmul(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
           row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DEPTH: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """out[t, r] = sum over c of x[c, t] * W[r, c], for each product of a batch."""
    token, row, batch = tile_indices(tokens, outputs, DOWN, ACROSS)  # neighbouring programs share rows in the cache
    token = token[None, :]
    x += batch * x_step + token
    chain, total = tl.zeros([ACROSS, DOWN], tl.float32), tl.zeros([ACROSS, DOWN], tl.float32)
    for start in range(0, inputs, DEPTH):
        column = start + tl.arange(0, DEPTH)[:, None]
        weights = decode(data, apart, columns, row_bytes, batch * row_step + row, row < outputs, start, DEPTH, DECODE)
        values = tl.load(x + column * x_stride, (token < tokens) & (column < inputs), 0.0)
        chain, total = accumulate(weights, values, chain, total, start + DEPTH)
    out += batch * out_step + token * out_stride
    tl.store(out + row[:, None], total + chain, (token < tokens) & (row[:, None] < outputs))


@triton.jit(do_not_specialize=["tokens", "inputs", "x_stride"])
def combine(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
            row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DEPTH: tl.constexpr,
            DECODE: tl.constexpr):  # fmt: skip
    """out[t, c] = sum over r of x[t, r] * W[r, c], for each product of a batch. Zeros at x's end change no bit."""
    column, token, batch = tile_indices(outputs, tokens, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((outputs + ACROSS - 1) // ACROSS) * ACROSS
    x += batch * x_step + token[:, None] * x_stride
    chain, total = tl.zeros([DOWN, ACROSS], tl.float32), tl.zeros([DOWN, ACROSS], tl.float32)
    for start in range(0, inputs, DEPTH):
        row = start + tl.arange(0, DEPTH)
        stored_row = batch * row_step + row
        weights = decode(data, apart, columns, row_bytes, stored_row, row < inputs, first_column, ACROSS, DECODE)
        values = tl.load(x + row[None, :], (token[:, None] < tokens) & (row[None, :] < inputs), 0.0)
        chain, total = accumulate(values, weights, chain, total, start + DEPTH)
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + column[None, :], total + chain, (token[:, None] < tokens) & (column[None, :] < outputs))


@triton.jit(do_not_specialize=["rows"])
def expand(out, rows, data, apart, columns, row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):
    """Rows of weights as fp16, for K3_APPROX."""
    column, row, _ = tile_indices(columns, rows, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((columns + ACROSS - 1) // ACROSS) * ACROSS
    weights = decode(data, apart, columns, row_bytes, row, row < rows, first_column, ACROSS, DECODE)
    live = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(out + row[:, None] * columns + column[None, :], weights.to(tl.float16), live)


# Kernels on contiguous activations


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
