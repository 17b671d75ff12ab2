"""The packed, int6 and int4 row formats in plain NumPy, written from their definitions and not from the kernels.

A block is flat uint8: its rows and then, if it is packed, its escaped groups.
"""

import math

import numpy as np

from deltafin.checkpoint.layout import ESCAPE_BYTES, GROUP, INT4_VALUES, Format

GROUP_BYTES = {Format.PACKED: 96, Format.INT6: 48, Format.INT4: 32}
ESCAPED = 128  # in place of a packed group's top exponent
_COLUMN = np.arange(GROUP)
PLACE = _COLUMN % 32 // 8 * 16 + _COLUMN // 32 * 8 + _COLUMN % 8  # of each column among a packed group's low bytes


def to_bf16(values):
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def from_bf16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def _parts(stored_as, block, rows, columns):
    """The groups [rows, groups, bytes], what follows them in each row, and what follows the last row."""
    groups, size, end = math.ceil(columns / GROUP), GROUP_BYTES[stored_as], rows * stored_as.row_bytes(columns)
    block = np.asarray(block).reshape(-1)
    table = block[:end].reshape(rows, -1)
    return table[:, : groups * size].reshape(rows, groups, size), table[:, groups * size :], block[end:]


def unpack(block, rows, columns):
    """The bits of a packed block's weights: uint16 [rows, columns]."""
    groups, tops, escapes = _parts(Format.PACKED, block, rows, columns)
    top = tops[:, : groups.shape[1], None].astype(np.int64)
    nibble = groups[..., 64 + PLACE % 32] >> (4 * (PLACE // 32)) & 15
    high = (top - (nibble & 7)) & 127 | (nibble & 8) << 4
    bits = (high << 8 | groups[..., PLACE]).astype(np.uint16)
    escaped = top[..., 0] == ESCAPED
    numbers = groups[escaped][:, :4].copy().view("<u4")[:, 0]
    bits[escaped] = escapes.copy().view("<u2").reshape(-1, GROUP)[numbers]
    return np.ascontiguousarray(bits.reshape(rows, -1)[:, :columns])


def pack(bits):
    """uint16 [rows, columns] as a packed block. A short last group is padded with copies of its last weight."""
    rows, columns = bits.shape
    groups = np.pad(bits, [(0, 0), (0, -columns % GROUP)], "edge").reshape(rows, -1, GROUP)
    exponents = groups >> 8 & 127
    tops = exponents.max(-1)
    distances = tops[..., None] - exponents
    escaped = distances.max(-1) > 7
    by_place = np.argsort(PLACE)
    nibbles = (distances & 7 | groups >> 12 & 8)[..., by_place]
    stored = np.concatenate([groups[..., by_place] & 255, nibbles[..., :32] | nibbles[..., 32:] << 4], -1)
    stored = stored.astype(np.uint8)
    stored[escaped] = 0
    stored[escaped, :4] = np.arange(escaped.sum(), dtype="<u4")[:, None].view(np.uint8)
    tops = np.pad(np.where(escaped, ESCAPED, tops).astype(np.uint8), [(0, 0), (0, tops.shape[1] % 2)])
    table = np.concatenate([stored.reshape(rows, -1), tops], axis=1)
    return np.concatenate([table.reshape(-1), groups[escaped].astype("<u2").reshape(-1).view(np.uint8)])


def escapes(block, rows, columns):
    """How many of a packed block's groups are stored as plain bf16."""
    return (len(block) - rows * Format.PACKED.row_bytes(columns)) // ESCAPE_BYTES


def codes_and_scales(stored_as, block, rows, columns):
    """An int6 or int4 block's integers [rows, groups, GROUP], padding included, and their scales [rows, groups]."""
    groups, scales, _ = _parts(stored_as, block, rows, columns)
    if stored_as is Format.INT6:
        low = groups.reshape(rows, -1, 3, 16) & 3
        last = low[:, :, 0] << 6 | low[:, :, 1] << 4 | low[:, :, 2] << 2
        codes = np.concatenate([groups, last], -1).view(np.int8)
    else:
        codes = np.array(INT4_VALUES)[np.stack([groups & 15, groups >> 4], -1).reshape(rows, -1, GROUP)]
    return codes.astype(np.int64), from_bf16(scales.copy().view("<u2"))


def decode(stored_as, block, rows, columns):
    """A packed, int6 or int4 block's weights: fp64 [rows, columns]."""
    if stored_as is Format.PACKED:
        return from_bf16(unpack(block, rows, columns))
    codes, scales = codes_and_scales(stored_as, block, rows, columns)
    return np.ascontiguousarray((codes * scales[..., None]).reshape(rows, -1)[:, :columns])


def random_block(stored_as, rows, columns, rng):
    """Weights of about 0.05. Their padding is not zero, scales have both signs, and a tenth of packed groups escape."""
    if stored_as is Format.PACKED:
        return pack(to_bf16(rng.normal(0, 0.05, (rows, columns)) * (rng.random((rows, columns)) > 0.1 / GROUP)))
    groups = math.ceil(columns / GROUP)
    codes = rng.integers(0, 256, (rows, groups * GROUP_BYTES[stored_as]), np.uint8)
    scales = to_bf16(rng.uniform(2e-4, 1e-3, (rows, groups)) * rng.choice([-1, 1], (rows, groups)))
    return np.concatenate([codes, scales.view(np.uint8)], axis=1).reshape(-1)
