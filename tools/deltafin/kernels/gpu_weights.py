"""Stored weights on their way to a GPU kernel, which checks nothing itself."""

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import ESCAPE_BYTES, Format
from deltafin.kernels.backend import Matrix


def check_matrix(weights: Matrix, columns: int) -> None:
    """Raise ValueError unless a kernel can read all of `weights`, as rows of `columns`."""
    nbytes = weights.rows * weights.format.row_bytes(columns)
    if weights.format is Format.PACKED:
        nbytes += max(0, weights.data.numel() - nbytes) // ESCAPE_BYTES * ESCAPE_BYTES
    sizes = [(weights.data, nbytes)]
    if weights.format is Format.MXFP4:
        if weights.scales is None or columns % MXFP4_GROUP:
            raise ValueError(f"MXFP4 needs scales, and a multiple of {MXFP4_GROUP} columns")
        sizes.append((weights.scales, weights.rows * columns // MXFP4_GROUP))
    fits = all(part.dtype == torch.uint8 and part.shape == (size,) and part.is_contiguous() for part, size in sizes)
    if weights.columns != columns or not fits or weights.data.storage_offset() % 2:
        raise ValueError(f"these are not {weights.rows} {weights.format.name} rows of {columns} at an even address")


def kept_apart(weights: Matrix) -> Tensor | None:
    """What is not in the rows, if anything: MXFP4's scales, or the escaped groups that end a packed block."""
    end = weights.rows * weights.format.row_bytes(weights.columns)
    return weights.data[end:] if len(weights.data) > end else weights.scales


def row_slice(weights: Matrix, start: int, stop: int) -> Matrix:
    """For a GPU only: a slice of a packed block has all the block's escaped groups in the place of scales."""
    row_bytes, apart = weights.format.row_bytes(weights.columns), kept_apart(weights)
    if weights.format is Format.MXFP4 and apart is not None:
        groups = weights.columns // MXFP4_GROUP
        apart = apart[start * groups : stop * groups]
    return Matrix(
        weights.format, stop - start, weights.columns, weights.data[start * row_bytes : stop * row_bytes], apart
    )


def owner(array: np.ndarray) -> np.ndarray:
    """The array that every slice of `array` keeps alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def host_tensor(array: np.ndarray) -> Tensor:
    """The same bytes as a tensor, or a copy if they are read-only, which torch cannot express."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())
