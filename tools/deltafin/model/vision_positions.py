"""Where a patch lies, as the tower is told it: a learned table, and a rotation of each head's queries and keys.

Only additions, multiplications and divisions are used, one at a time, so the bits are the same on every machine. A
library's interpolation, power, sine or cosine would not promise that.
"""

import decimal

import numpy as np
import torch
from torch import Tensor

from deltafin.checkpoint.vision import ROPE_BASE

SERIES_TERMS = 24  # enough for doubles, since no step turns by more than one radian


def add_table(grid: Tensor, table: Tensor) -> None:
    """Add `table` [table rows, table columns, width], resampled bilinearly, to `grid` [rows, columns, width]."""
    left, right, across = _neighbours(grid.shape[1], table.shape[1])
    for row, above, below, down in zip(grid, *_neighbours(len(grid), len(table)), strict=True):
        line = table[above] * (1 - down) + table[below] * down
        row += line[left] * (1 - across) + line[right] * across


def _neighbours(length: int, table_length: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each place along a side: the table's entries on both sides of its centre, and the second one's share."""
    places = np.clip((np.arange(length) + 0.5) * table_length / length - 0.5, 0, table_length - 1)
    before = places.astype(np.int64)
    after, share = np.minimum(before + 1, table_length - 1), (places - before).astype(np.float32)
    return torch.from_numpy(before), torch.from_numpy(after), torch.from_numpy(share)[:, None]


class Rope:
    """A head's values are pairs of neighbours. The even pairs turn with the patch's column, the odd with its row."""

    def __init__(self, rows: int, columns: int, head_dim: int) -> None:
        steps = _turns(max(rows, columns), head_dim // 4)
        turns = np.empty((2, rows, columns, head_dim // 4, 2), np.float32)
        turns[..., 0], turns[..., 1] = steps[:, None, :columns], steps[:, :rows, None]
        self._cos, self._sin = torch.from_numpy(turns).flatten(3).flatten(1, 2)

    def turn(self, x: Tensor, out: Tensor) -> Tensor:
        """One head's x [patches, head_dim], into `out`."""
        a, b = x[:, 0::2], x[:, 1::2]
        torch.sub(a * self._cos, b * self._sin, out=out[:, 0::2])
        torch.add(a * self._sin, b * self._cos, out=out[:, 1::2])
        return out


def _turns(places: int, frequencies: int) -> np.ndarray:
    """The cosines and sines of place * ROPE_BASE^(-m / frequencies), as float64 [2, places, frequencies]."""
    context = decimal.Context(prec=30)
    step = np.array([float(context.power(ROPE_BASE, context.divide(-m, frequencies))) for m in range(frequencies)])
    series, term = np.zeros((2, frequencies)), np.ones(frequencies)
    for n in range(SERIES_TERMS):
        series[n % 2] += term if n % 4 < 2 else -term
        term = term * step / (n + 1)
    (step_cos, step_sin), turns = series, np.zeros((2, places, frequencies))
    turns[0, 0] = 1
    for place in range(1, places):
        cos, sin = turns[:, place - 1]
        turns[:, place] = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
    return turns
