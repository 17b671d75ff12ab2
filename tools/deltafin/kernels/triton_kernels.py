"""The Triton kernels, for weights as they are stored and for fp32 activations. shaders/ has the same ones for Metal.

`tl.sum` adds in an order that follows the layout the compiler picks, and that follows the tile and the arguments'
alignment. So sums here are fma chains, ended in a fixed order, and launches turn implicit fusion off.
A program takes ACROSS results along its grid's x and DOWN along y. Importing this needs Triton.
"""

# Triton reads an annotation as a kernel's signature, so only compile-time parameters have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from deltafin.checkpoint.layout import INT4_VALUES, Format

GROUP = tl.constexpr(16)  # columns that share a scale in every format
CHAINS = tl.constexpr(32)  # of a matmul's sum, one for each thread of a warp: group g is in chain g % CHAINS
SLAB = tl.constexpr(256)  # rows of `combine` that are summed as one chain
SPAN = tl.constexpr(512)  # chains of a row-wise sum of activations: column c is in chain c % SPAN
# Four bits for each code: how far its value lies above the line 8 * code - 70.
INT4_BENDS = tl.constexpr(sum((value - 8 * code + 70) << 4 * code for code, value in enumerate(INT4_VALUES)))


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


# These work along the last of three axes. No load there is wider than 16 bytes, so it stays in one thread's registers
# and they cost no instruction.


@triton.jit
def within(WIDTH: tl.constexpr):
    return tl.arange(0, WIDTH)[None, None, :]


@triton.jit
def halves(x):
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], x.shape[1], 2, x.shape[2] // 2]), (0, 1, 3, 2)))


@triton.jit
def concatenate(a, b):
    return tl.reshape(tl.permute(tl.join(a, b), (0, 1, 3, 2)), [a.shape[0], a.shape[1], 2 * a.shape[2]])


@triton.jit
def interleave(a, b, c, d):
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def words(address, live, COUNT: tl.constexpr):
    """uint32s from any even address. Where it is known to be aligned, they are one load."""
    pairs = tl.load(address.to(tl.pointer_type(tl.uint16)) + within(2 * COUNT), live, 0)
    low, high = tl.split(tl.reshape(pairs, [pairs.shape[0], pairs.shape[1], COUNT, 2]))
    return low.to(tl.uint32) | high.to(tl.uint32) << 16


@triton.jit
def from_bf16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def from_fp16(word):
    return tl.interleave(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_fp4(word):
    """The top four bits of each half. Moved into an fp16, an MXFP4 code's bits are its value times 2^-14."""
    return from_fp16(word & 0x80008000 | word >> 3 & 0x0E000E00)


@triton.jit
def from_int8(word, scale):
    """A card converts integers slowly, so each byte is moved into the fp16 1,152 + q. The product is still exact."""
    even, odd = from_fp16(word & 0x00FF00FF ^ 0x64806480), from_fp16(word >> 8 & 0x00FF00FF ^ 0x64806480)
    return tl.fma(tl.interleave(even, odd), scale, -1152.0 * scale)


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
    column, values = group * GROUP + within(8), codes.to(tl.pointer_type(tl.uint16))
    first = tl.load(values + column, live & (column < columns), 0)
    return from_bf16(concatenate(first, tl.load(values + column + 8, live & (column + 8 < columns), 0)))


@triton.jit
def unpack(stored, plain, group, top, live):
    """Eight packed weights, or those at `plain` if they have escaped."""
    stored += group % 4 // 2 * 8
    low, nibbles = words(stored + group % 2 * 32, live, 2), words(stored + 64, live, 2) >> (group % 2 * 4).to(tl.uint32)
    high = (nibbles & 0x08080808) << 4 | ((top | 128) * 0x01010101 - (nibbles & 0x07070707)) & 0x7F7F7F7F
    even, odd = (high & 0x00FF00FF) << 8 | low & 0x00FF00FF, high & 0xFF00FF00 | low >> 8 & 0x00FF00FF
    weights = interleave(even << 16, odd << 16, even & 0xFFFF0000, odd & 0xFFFF0000).to(tl.float32, bitcast=True)
    return tl.where(top == 128, from_bf16(tl.load(plain + within(8), top == 128, 0)), weights)


@triton.jit
def decode_packed(codes, apart, columns, row, group, live):
    """The very values of `decode_bf16`, so every product has its bits."""
    stored = codes + group // 4 * 96
    top = tl.load(codes + (columns + 63) // 64 * 96 + group // 4, live, 0).to(tl.uint32)
    plain = apart.to(tl.pointer_type(tl.uint16)) + words(stored, top == 128, 1).to(tl.int64) * 64 + group % 4 * GROUP
    weights = concatenate(unpack(stored, plain, group, top, live), unpack(stored + 16, plain + 8, group, top, live))
    return tl.where(group * GROUP + within(GROUP) < columns, weights, 0.0)


@triton.jit
def decode_int8(codes, apart, columns, row, group, live):
    stored = words(codes + group * GROUP, live & (group * 8 + within(8) < columns - columns // 2), 4)
    return from_int8(stored, scale_of(codes + columns + columns % 2, group, live))


@triton.jit
def decode_int6(codes, apart, columns, row, group, live):
    stored, last = codes + group // 4 * 48, group % 4 == 3  # the last codes are the two lowest bits of the others
    first = words(stored + group % 4 % 3 * GROUP, live, 4)
    second, third = words(stored + 16, live, 4), words(stored + 32, live, 4)
    gathered = first << 6 & 0xC0C0C0C0 | second << 4 & 0x30303030 | third << 2 & 0x0C0C0C0C
    return from_int8(tl.where(last, gathered, first), scale_of(codes + (columns + 63) // 64 * 48, group, live))


@triton.jit
def decode_int4(codes, apart, columns, row, group, live):
    word = words(codes + group * 8, live, 2)
    even = interleave(word << 2, word >> 6, word >> 14, word >> 22)
    place = tl.interleave(even, interleave(word >> 2, word >> 10, word >> 18, word >> 26)) & 60  # 4 * code
    bend = (tl.full([1, 1, 1], INT4_BENDS, tl.uint64) >> place.to(tl.uint64)).to(tl.uint32) & 15
    value = (0x4B000000 + 2 * place + bend).to(tl.float32, bitcast=True) - (2.0**23 + 70)
    return value * scale_of(codes + (columns + 63) // 64 * 32, group, live)


@triton.jit
def decode_mxfp4(codes, apart, columns, row, group, live):
    exponent = tl.load(apart + row * (columns // 32) + group // 2, live, 0).to(tl.int32)
    # The scale makes up for from_fp4. Bytes above 240 (weights beyond 2^113) are damage, like 255, and give NaN.
    scale = tl.where(exponent > 240, 0x7FC00000, (exponent + 14) << 23).to(tl.float32, bitcast=True)
    word = words(codes + group * 8, live, 2)
    return interleave(from_fp4(word << 12), from_fp4(word << 8), from_fp4(word << 4), from_fp4(word)) * scale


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


# In IEEE precision `tl.dot` is one chain of fma for each result, in rising order and from its accumulator, whatever the
# tile. It keeps its operands in shared memory as they were loaded, so the right one must be contiguous along the
# results: if not, all the threads of a warp read from one bank.


@triton.jit
def accumulate(left, right, chain, total, ends_chain):
    """Each chain is summed from zero, and the chains are added in order."""
    chain = tl.dot(left, right, chain, input_precision="ieee")
    if ends_chain:
        total = tl.fma(chain, 1.0, total)  # the compiler may fold a plain + into the dot, which is another order
        chain = tl.zeros_like(chain)
    return chain, total


@triton.jit(do_not_specialize=["tokens", "outputs", "out_stride", "out_step", "row_step"])
def matmul(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
           row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """out[t, r] = sum over c of x[c, t] * W[r, c], for each product of a batch. x has room for 16 tokens at a time."""
    token, row, batch = tile_indices(tokens, outputs, DOWN, ACROSS)  # neighbouring programs share rows in the cache
    token = token[None, :]
    x += batch * x_step + token
    chain, total = tl.zeros([ACROSS, DOWN], tl.float32), tl.zeros([ACROSS, DOWN], tl.float32)
    group, groups = tl.full([], 0, tl.int32), (inputs + GROUP - 1) // GROUP
    for _ in range(groups):  # one loop through all the chains, so that loads run ahead from each into the next
        start, ends_chain = group * GROUP, group + CHAINS >= groups
        column = start + tl.arange(0, GROUP)[:, None]
        weights = decode(data, apart, columns, row_bytes, batch * row_step + row, row < outputs, start, GROUP, DECODE)
        values = tl.load(x + column * x_stride, (token < (tokens + 15) // 16 * 16) & (column < inputs), 0.0)
        chain, total = accumulate(weights, values, chain, total, ends_chain)
        group = tl.where(ends_chain, group % CHAINS + 1, group + CHAINS)
    out += batch * out_step + token * out_stride
    tl.store(out + row[:, None], total, (token < tokens) & (row[:, None] < outputs))


@triton.jit
def load_inputs(x, column, inputs, WIDTH: tl.constexpr):
    if WIDTH == 4:
        values = tl.load(x + column + within(4), column + within(4) < inputs, 0.0)
    else:
        first = load_inputs(x, column, inputs, WIDTH // 2)
        values = concatenate(first, load_inputs(x, column + WIDTH // 2, inputs, WIDTH // 2))
    return values


@triton.jit
def multiply_add(weights, values, chains):
    """In order: weights [1, rows * CHAINS, n], values [1, tokens * CHAINS, n], chains [tokens, rows, CHAINS]"""
    if weights.shape[2] == 1:
        weight = tl.reshape(weights, [1, chains.shape[1], CHAINS])
        chains = tl.fma(weight, tl.reshape(values, [chains.shape[0], 1, CHAINS]), chains)
    else:
        first, second = halves(weights)
        earlier, later = halves(values)
        chains = multiply_add(second, later, multiply_add(first, earlier, chains))
    return chains


@triton.jit(do_not_specialize=["tokens", "outputs", "out_stride", "out_step", "row_step"])
def matmul_narrow(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart,
                  columns, row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """`matmul` of x[t, c], for one warp. Each thread has a chain, so together they read a row straight through."""
    token, row, batch = tile_indices(tokens, outputs, DOWN, ACROSS)
    # Rows and chains share an axis. Given one each, Triton may deal out the rows to the threads instead.
    weight, value = tl.arange(0, ACROSS * CHAINS)[None, :, None], tl.arange(0, DOWN * CHAINS)[None, :, None]
    x += batch * x_step + tl.minimum(tl.min(token) + value // CHAINS, tokens - 1) * x_stride
    stored_row = batch * row_step + tl.minimum(tl.min(row) + weight // CHAINS, outputs - 1)
    chains = tl.zeros([DOWN, ACROSS, CHAINS], tl.float32)
    for first in range(0, (inputs + GROUP - 1) // GROUP, CHAINS):
        group = first + weight % CHAINS
        weights = DECODE(data + stored_row * row_bytes, apart, columns, stored_row, group, group * GROUP < columns)
        chains = multiply_add(weights, load_inputs(x, (first + value % CHAINS) * GROUP, inputs, GROUP), chains)
    ones = tl.full([CHAINS, 1], 1.0, tl.float32)
    total = tl.reshape(
        tl.dot(tl.reshape(chains, [DOWN * ACROSS, CHAINS]), ones, input_precision="ieee"), [DOWN, ACROSS]
    )
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + row[None, :], total, (token[:, None] < tokens) & (row[None, :] < outputs))


@triton.jit(do_not_specialize=["tokens", "inputs", "x_stride", "x_step", "row_step"])
def combine(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
            row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """out[t, c] = sum over r of x[t, r] * W[r, c], for each product of a batch. Zeros at x's end change no bit."""
    column, token, batch = tile_indices(outputs, tokens, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((outputs + ACROSS - 1) // ACROSS) * ACROSS
    x += batch * x_step + token[:, None] * x_stride
    chain, total = tl.zeros([DOWN, ACROSS], tl.float32), tl.zeros([DOWN, ACROSS], tl.float32)
    for start in range(0, inputs, GROUP):
        row = start + tl.arange(0, GROUP)
        stored_row = batch * row_step + row
        weights = decode(data, apart, columns, row_bytes, stored_row, row < inputs, first_column, ACROSS, DECODE)
        values = tl.load(x + row[None, :], (token[:, None] < tokens) & (row[None, :] < inputs), 0.0)
        chain, total = accumulate(values, weights, chain, total, (start + GROUP) % SLAB.value == 0)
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
