"""From a block of weights as released to the block that a spine stores, and back where nothing was lost."""

from typing import Any

import numpy as np

from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Block
from deltafin.kernels.native import Library


def encode_block(library: Library, stored_as: Format, released: Any, rows: int) -> np.ndarray:
    """The buffer `released`, which holds so many whole rows, as the flat bytes of a tensor in that format.

    A block that packing does not shrink stays as it is, and readers tell that from its length. Raises ValueError if
    a lossy format meets a weight that is not finite.
    """
    data = np.frombuffer(released, np.uint8)
    if stored_as in (Format.F32, Format.BF16):
        return data
    encoded = library.encode(stored_as, data.view(np.uint16).reshape(rows, -1))
    return data if stored_as is Format.PACKED and len(encoded) >= len(data) else encoded


def decode_block(library: Library, block: Block, stored: Any) -> np.ndarray:
    """The flat bytes as released, from the buffer `stored`, which holds a block of a lossless format."""
    data = np.frombuffer(stored, np.uint8)
    if block.format is not Format.PACKED:
        return data
    return library.unpack(data, block.rows, block.columns).ravel().view(np.uint8)
