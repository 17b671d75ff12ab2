"""Triton kernels for products with weights as they are stored. shaders/weights.metal has the same ones.

`tl.sum` adds in an order that follows the layout the compiler picks, and that follows the tile and the arguments'
alignment. So sums here are elementwise fma chains, ended by `tree_sum`, and launches turn implicit fusion off.
A program takes ACROSS results along its grid's x and DOWN along y. Importing this needs Triton.
"""

# Triton reads an annotation as a kernel's signature, so only compile-time parameters have one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

GROUP = tl.constexpr(32)  # columns that share a scale in every format
CHAINS = tl.constexpr(512)  # of a matmul's sum: column c is in chain c % CHAINS
ROW_CHAINS = tl.constexpr(16)  # likewise for `combine`, which sums over rows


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
def decode(data, scales, columns, row_bytes, row, live, start, WIDTH: tl.constexpr, FORMAT: tl.constexpr):
    """WIDTH columns from `start` of each `row`: fp32 [1, rows, groups, GROUP], 0 if not `live` or past the end."""
    row, live = row[None, :, None, None], live[None, :, None, None]
    group = (tl.arange(0, WIDTH // GROUP) + start // GROUP)[None, None, :, None]
    column = group * GROUP + tl.arange(0, GROUP)[None, None, None, :]
    codes = data + row * row_bytes
    if FORMAT == "F32":
        weights = tl.load(codes.to(tl.pointer_type(tl.float32)) + column, live & (column < columns), 0.0)
    elif FORMAT == "BF16":
        weights = from_bf16(tl.load(codes.to(tl.pointer_type(tl.uint16)) + column, live & (column < columns), 0))
    elif FORMAT == "INT8":
        row_scales = (codes + columns + columns % 2).to(tl.pointer_type(tl.uint16))
        scale = from_bf16(tl.load(row_scales + group // 2, live & (group * GROUP < columns), 0))
        weights = tl.load(codes + column, live & (column < columns), 0).to(tl.int8, bitcast=True).to(tl.float32) * scale
    else:
        live &= group * GROUP < columns
        exponent = tl.load(scales + row * (columns // GROUP) + group, live, 0).to(tl.int32)
        # The scale makes up for from_fp4. Bytes above 240 (weights beyond 2^113) are damage, like 255, and give NaN.
        scale = tl.where(exponent > 240, 0x7FC00000, (exponent + 14) << 23).to(tl.float32, bitcast=True)
        pairs = tl.load(codes + group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, None, :], live, 0)
        weights = tl.interleave(from_fp4(pairs), from_fp4(pairs >> 4)) * scale
    return weights


@triton.jit(do_not_specialize=["tokens", "outputs", "out_stride"])
def matmul(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, scales, columns,
           row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, FORMAT: tl.constexpr):  # fmt: skip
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
        weights = decode(data, scales, columns, row_bytes, batch * row_step + row, row < outputs, start, CHAINS, FORMAT)
        values = tl.load(x + chain + start, (token[:, None, None, None] < tokens) & (chain + start < inputs), 0.0)
        sums = tl.fma(*tl.broadcast(values, weights), sums)
    totals = tl.reshape(tree_sum(tl.reshape(sums, [DOWN * ACROSS, CHAINS])), [DOWN, ACROSS])
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + row[None, :], totals, (token[:, None] < tokens) & (row[None, :] < outputs))


@triton.jit(do_not_specialize=["tokens", "inputs", "x_stride"])
def combine(out, x, tokens, inputs, outputs, out_stride, x_stride, out_step, x_step, row_step, data, scales, columns,
            row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, FORMAT: tl.constexpr):  # fmt: skip
    """out[t, c] = sum over r of x[t, r] * W[r, c], for each product of a batch. Zeros at x's end change no bit."""
    column, token, batch = tile_indices(outputs, tokens, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((outputs + ACROSS - 1) // ACROSS) * ACROSS
    x += batch * x_step + token[:, None] * x_stride
    sums = tl.zeros([DOWN, ACROSS, ROW_CHAINS], tl.float32)
    for start in range(0, inputs, ROW_CHAINS):
        row = start + tl.arange(0, ROW_CHAINS)
        stored_row = batch * row_step + row
        weights = decode(data, scales, columns, row_bytes, stored_row, row < inputs, first_column, ACROSS, FORMAT)
        values = tl.load(x + row[None, :], (token[:, None] < tokens) & (row[None, :] < inputs), 0.0)
        by_column = tl.trans(tl.reshape(weights, [ROW_CHAINS, ACROSS]))
        sums = tl.fma(*tl.broadcast(values[:, None, :], by_column[None, :, :]), sums)
    totals = tl.reshape(tree_sum(tl.reshape(sums, [DOWN * ACROSS, ROW_CHAINS])), [DOWN, ACROSS])
    out += batch * out_step + token[:, None] * out_stride
    tl.store(out + column[None, :], totals, (token[:, None] < tokens) & (column[None, :] < outputs))


@triton.jit(do_not_specialize=["rows"])
def expand(out, rows, data, scales, columns, row_bytes, ACROSS: tl.constexpr, DOWN: tl.constexpr, FORMAT: tl.constexpr):
    """Rows of weights as fp16, for K3_APPROX."""
    column, row, _ = tile_indices(columns, rows, ACROSS, DOWN)
    first_column = tl.program_id(0) % ((columns + ACROSS - 1) // ACROSS) * ACROSS
    weights = decode(data, scales, columns, row_bytes, row, row < rows, first_column, ACROSS, FORMAT)
    live = (row[:, None] < rows) & (column[None, :] < columns)
    tl.store(out + row[:, None] * columns + column[None, :], tl.reshape(weights, [DOWN, ACROSS]).to(tl.float16), live)
