"""Triton kernels for products with weights as they are stored. shaders/weights.metal has the same ones.

`tl.sum` adds in an order that follows the layout the compiler picks, and that follows the tile and the arguments'
alignment. So sums here are elementwise fma chains, ended by `tree_sum`, and launches turn implicit fusion off.
A program takes ACROSS results along its grid's x and DOWN along y. Importing this needs Triton.
"""

# Triton reads an annotation as a kernel's signature, so only compile-time parameters have one.
# mypy: allow-untyped-defs

import struct

import triton
import triton.language as tl

from deltafin.checkpoint.layout import INT4_VALUES, Format

GROUP = tl.constexpr(32)  # columns that share a scale in every format
CHAINS = tl.constexpr(512)  # of a matmul's sum: column c is in chain c % CHAINS
ROW_CHAINS = tl.constexpr(16)  # likewise for `combine`, which sums over rows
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
    return tl.arange(0, WIDTH)[None, None, None, :]


@triton.jit
def scale_of(scales, group, live):
    """The integer formats have a bf16 scale for every two groups."""
    return from_bf16(tl.load(scales.to(tl.pointer_type(tl.uint16)) + group // 2, live, 0))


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
    stored, column = codes + group // 2 * 96, within(GROUP)
    top = tl.load(codes + (columns + 63) // 64 * 96 + group // 2, live, 0).to(tl.int32)
    low = tl.load(stored + group % 2 * 8 + column // 8 * 16 + column % 8, live, 0).to(tl.int32)
    nibble = tl.load(stored + 64 + group % 2 * 8 + column // 8 % 2 * 16 + column % 8, live, 0).to(tl.int32)
    nibble >>= column // 16 * 4
    bits = (nibble & 8) << 12 | ((top - (nibble & 7)) & 127) << 8 | low
    escaped, halves = top == 128, stored.to(tl.pointer_type(tl.uint16))
    number = tl.load(halves, escaped, 0).to(tl.int64) | tl.load(halves + 1, escaped, 0).to(tl.int64) << 16
    plain = tl.load(apart.to(tl.pointer_type(tl.uint16)) + number * 64 + group % 2 * GROUP + column, escaped, 0)
    return from_bf16(tl.where(group * GROUP + column < columns, tl.where(escaped, plain.to(tl.int32), bits), 0))


@triton.jit
def decode_int8(codes, apart, columns, row, group, live):
    column = group * GROUP + within(GROUP)
    scale = scale_of(codes + columns + columns % 2, group, live)
    return from_int8(tl.load(codes + column, live & (column < columns), 0)) * scale


@triton.jit
def decode_int6(codes, apart, columns, row, group, live):
    stored, place = codes + group // 2 * 48, group % 2 * GROUP + within(GROUP)
    last = place >= 48  # these codes are made of the two lowest bits of the others
    first = tl.load(stored + tl.where(last, within(GROUP) % 16, place), live, 0).to(tl.int32)
    second = tl.load(stored + 16 + within(GROUP) % 16, live, 0).to(tl.int32)
    third = tl.load(stored + 32 + within(GROUP) % 16, live, 0).to(tl.int32)
    code = tl.where(last, (first & 3) << 6 | (second & 3) << 4 | (third & 3) << 2, first)
    return from_int8(code) * scale_of(codes + (columns + 63) // 64 * 48, group, live)


@triton.jit
def decode_int4(codes, apart, columns, row, group, live):
    pairs = tl.load(codes + group * (GROUP // 2) + within(GROUP // 2), live, 0)
    scale = scale_of(codes + (columns + 63) // 64 * 32, group, live)
    return tl.interleave(from_int4(pairs & 15), from_int4(pairs >> 4)) * scale


@triton.jit
def decode_mxfp4(codes, apart, columns, row, group, live):
    exponent = tl.load(apart + row * (columns // GROUP) + group, live, 0).to(tl.int32)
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
    """WIDTH columns from `start` of each `row`: fp32 [1, rows, groups, GROUP], 0 if not `live`, finite past the end."""
    row, live = row[None, :, None, None], live[None, :, None, None]
    group = (tl.arange(0, WIDTH // GROUP) + start // GROUP)[None, None, :, None]
    return DECODE(data + row * row_bytes, apart, columns, row, group, live & (group * GROUP < columns))


@triton.jit(do_not_specialize=["tokens", "outputs", "out_stride"])
def matmul(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
           row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """out[t, r] = sum over c of x[t, c] * W[r, c], for each product of a batch. Tokens share each decoded weight."""
    token, row, batch = tile_indices(tokens, outputs, DOWN, ACROSS)  # neighbouring programs share rows in the cache
    # Both loads have the sums' rank, and one token's has their very shape. The compiler then keeps the weights in the
    # layout that they were loaded in, and does not pass them through shared memory.
    chain = tl.arange(0, CHAINS // GROUP)[None, None, :, None] * GROUP + tl.arange(0, GROUP)[None, None, None, :]
    if DOWN == 1:
        chain = tl.broadcast_to(chain, [1, ACROSS, CHAINS // GROUP, GROUP])
    x += batch * x_step + token[:, None, None, None] * x_stride
    sums = tl.zeros([DOWN, ACROSS, CHAINS // GROUP, GROUP], tl.float32)
    for start in range(0, inputs, CHAINS):
        weights = decode(data, apart, columns, row_bytes, batch * row_step + row, row < outputs, start, CHAINS, DECODE)
        values = tl.load(x + chain + start, (token[:, None, None, None] < tokens) & (chain + start < inputs), 0.0)
        sums = tl.fma(*tl.broadcast(values, weights), sums)
    totals = tl.reshape(tree_sum(tl.reshape(sums, [DOWN * ACROSS, CHAINS])), [DOWN, ACROSS])
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + row[None, :], totals, (token[:, None] < tokens) & (row[None, :] < outputs))


@triton.jit(do_not_specialize=["tokens", "inputs", "x_stride"])
def combine(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, apart, columns,
            row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):  # fmt: skip
    """out[t, c] = sum over r of x[t, r] * W[r, c], for each product of a batch. Zeros at x's end change no bit."""
    column, token, batch = tile_indices(outputs, tokens, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((outputs + ACROSS - 1) // ACROSS) * ACROSS
    x += batch * x_step + token[:, None] * x_stride
    sums = tl.zeros([DOWN, ACROSS, ROW_CHAINS], tl.float32)
    for start in range(0, inputs, ROW_CHAINS):
        row = start + tl.arange(0, ROW_CHAINS)
        stored_row = batch * row_step + row
        weights = decode(data, apart, columns, row_bytes, stored_row, row < inputs, first_column, ACROSS, DECODE)
        values = tl.load(x + row[None, :], (token[:, None] < tokens) & (row[None, :] < inputs), 0.0)
        by_column = tl.trans(tl.reshape(weights, [ROW_CHAINS, ACROSS]))
        sums = tl.fma(*tl.broadcast(values[:, None, :], by_column[None, :, :]), sums)
    totals = tl.reshape(tree_sum(tl.reshape(sums, [DOWN * ACROSS, ROW_CHAINS])), [DOWN, ACROSS])
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + column[None, :], totals, (token[:, None] < tokens) & (column[None, :] < outputs))


@triton.jit(do_not_specialize=["rows"])
def expand(out, rows, data, apart, columns, row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, DECODE: tl.constexpr):
    """Rows of weights as fp16, for K3_APPROX."""
    column, row, _ = tile_indices(columns, rows, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((columns + ACROSS - 1) // ACROSS) * ACROSS
    weights = decode(data, apart, columns, row_bytes, row, row < rows, first_column, ACROSS, DECODE)
    live = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(out + row[:, None] * columns + column[None, :], tl.reshape(weights, [DOWN, ACROSS]).to(tl.float16), live)
