"""The weights that are used as fp32 values and not multiplied as stored: small vectors, and embedding rows."""

from collections.abc import Sequence

import numpy as np

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.weights import StoredTensor
from deltafin.kernels.native import Library
from deltafin.storage.blocks import decode_block
from deltafin.storage.drive import Drive
from deltafin.storage.reader import Reader, window_bytes


def read_vectors(drive: Drive) -> list[dict[str, np.ndarray]]:
    """For each layer and then the head, its vectors by key."""
    weights = drive.weights
    units = [
        [tensor for tensor in weights.tensors(unit) if tensor.spec.role is Role.VECTOR]
        for unit in range(layout.head_unit(weights.config) + 1)
    ]
    buffer = host.aligned_buffer(window_bytes(max(tensor.nbytes for unit in units for tensor in unit)))
    return [{tensor.spec.key: read_vector(drive.reader, tensor, buffer) for tensor in unit} for unit in units]


def read_vector(reader: Reader, tensor: StoredTensor, buffer: np.ndarray) -> np.ndarray:
    return _widen(reader.read(tensor.block(0).span, buffer), tensor.format).reshape(tensor.spec.shape)


class Table:
    """Rows come from the drive when asked for."""

    def __init__(self, table: StoredTensor, reader: Reader, library: Library) -> None:
        self._table = table
        self._reader = reader
        self._library = library
        self._buffer = host.aligned_buffer(window_bytes(table.longest_block))

    def rows(self, token_ids: Sequence[int]) -> np.ndarray:
        """fp32 [tokens, columns]"""
        table = self._table
        block_of, row_of = np.divmod(np.asarray(token_ids), table.block_rows)
        out = np.empty((len(token_ids), table.spec.shape[1]), np.float32)
        for index in set(block_of.tolist()):
            block = table.block(index)
            data = decode_block(self._library, block, self._reader.read(block.span, self._buffer))
            out[block_of == index] = _widen(data.reshape(block.rows, -1)[row_of[block_of == index]], table.spec.format)
        return out


class Embedding(Table):
    """K3's, which is as large as two layers."""

    def __init__(self, drive: Drive) -> None:
        (table,) = drive.weights.tensors(layout.embedding_unit(drive.weights.config))
        super().__init__(table, drive.reader, drive.library)


def _widen(data: np.ndarray, stored_as: Format) -> np.ndarray:
    if stored_as is Format.F32:
        return data.view(np.float32).copy()
    return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
