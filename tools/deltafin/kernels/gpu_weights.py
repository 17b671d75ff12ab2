"""Stored weights on their way to a GPU kernel, which checks nothing itself."""

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.config import MXFP4_GROUP
from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Matrix


def check_matrix(weights: Matrix, columns: int) -> None:
    """Raise ValueError unless a kernel can read all of `weights`, as rows of `columns`."""
    sizes = [(weights.data, weights.rows * weights.format.row_bytes(columns))]
    if weights.format is Format.MXFP4:
        if weights.scales is None or columns % MXFP4_GROUP:
            raise ValueError(f"MXFP4 needs scales, and a multiple of {MXFP4_GROUP} columns")
        sizes.append((weights.scales, weights.rows * columns // MXFP4_GROUP))
    fits = all(part.dtype == torch.uint8 and part.shape == (size,) and part.is_contiguous() for part, size in sizes)
    if weights.columns != columns or not fits or weights.data.storage_offset() % 2:
        raise ValueError(f"these are not {weights.rows} {weights.format.name} rows of {columns} at an even address")


def row_slice(weights: Matrix, start: int, stop: int) -> Matrix:
    row_bytes, groups = weights.format.row_bytes(weights.columns), weights.columns // MXFP4_GROUP
    scales = None if weights.scales is None else weights.scales[start * groups : stop * groups]
    data = weights.data[start * row_bytes : stop * row_bytes]
    return Matrix(weights.format, stop - start, weights.columns, data, scales)


def owner(array: np.ndarray) -> np.ndarray:
    """The array that every slice of `array` keeps alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def host_tensor(array: np.ndarray) -> Tensor:
    """The same bytes as a tensor, or a copy if they are read-only, which torch cannot express."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())
