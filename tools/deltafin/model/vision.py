"""The vision tower and its projector: from one picture's patches to the rows that replace its placeholders.

It runs on the CPU's kernels whatever the engine's device is, and on bf16 weights, which K3_APPROX leaves exact. So a
picture has one set of features on every machine. Each block of weights is read, checked, used on all the patches and
then overwritten by the next.
"""

import decimal
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deltafin import host
from deltafin.checkpoint.layout import BLOCK_BYTES, Format
from deltafin.checkpoint.vision import ROPE_BASE, TOWER_NORM_EPS, TowerConfig, tower_specs
from deltafin.checkpoint.weights import StoredTensor
from deltafin.kernels.backend import Backend, Matrix
from deltafin.kernels.cpu import ARITHMETIC
from deltafin.pictures.picture import Picture
from deltafin.storage.drive import Reader, window_bytes

TOWER_ARITHMETIC = f"tower-1, cpu-{ARITHMETIC}"  # raise the first number when any bit of a feature changes
STEP_ROWS = 384  # multiplied between two reports of progress
STEP_QUERIES = 1536  # attended between two reports: enough to occupy 32 threads
SERIES_TERMS = 24  # for a sine or cosine; enough for doubles, since no step turns by more than one radian
_PADDING = 16  # floats after a row, or the rows of a column would compete for a few sets of the CPU's caches

Progress = Callable[[float], None]
_Rowwise = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Tower:
    """It holds no weights and no activations between pictures. Use it on the thread that owns `backend`."""

    config: TowerConfig
    tensors: Sequence[StoredTensor]
    reader: Reader
    backend: Backend

    def features(self, picture: Picture, progress: Progress = lambda done: None) -> Tensor:
        """fp32 [tokens, out_width] on the CPU. `progress` gets the share that is done, and may raise to stop."""
        run = _Run(self, picture, progress)
        return run.project(run.encode(run.embed()))


def multiply_adds(c: TowerConfig, patches: int) -> int:
    block = 4 * c.attention_width * c.width + 2 * c.mlp_width * c.width + 2 * patches * c.attention_width
    projector = c.merged_width * (c.merged_width + c.out_width)
    return patches * (c.patch_values * c.width + c.layers * block) + patches // c.merge**2 * projector


def tower_bytes(config: TowerConfig, picture: Picture) -> int:
    """The most memory that `Tower.features` takes, its result included."""
    c, patches = config, picture.rows * picture.columns
    wide, table = max(3 * c.attention_width, c.mlp_width), c.table_rows * c.table_columns * c.width
    floats_in_each_phase = (
        patches * (2 * c.patch_values + c.width) + table,
        patches * (c.width + wide + 8 * (c.head_dim + _PADDING)),
        patches * 3 * c.width + picture.tokens * c.out_width,
    )
    # Two copies of a step, the kernel's scratch, and two freed copies that malloc may keep.
    steps = 5 * STEP_ROWS * max(wide, c.merged_width, c.out_width)
    longest = max(Format.BF16.row_bytes(math.prod(spec.shape)) for spec in tower_specs(c))
    return 4 * (max(floats_in_each_phase) + steps) + window_bytes(min(longest, BLOCK_BYTES))


class _Run:
    """One picture on its way through the tower."""

    def __init__(self, tower: Tower, picture: Picture, progress: Progress) -> None:
        self._config, self._reader, self._cpu = tower.config, tower.reader, tower.backend.cpu
        self._tensors = {tensor.spec.key.removesuffix(".weight"): tensor for tensor in tower.tensors}
        self._picture, self._patches = picture, picture.rows * picture.columns
        self._buffer = host.aligned_buffer(window_bytes(max(tensor.longest_block for tensor in tower.tensors)))
        self._progress, self._done, self._total = progress, 0, multiply_adds(tower.config, self._patches)

    def embed(self) -> Tensor:
        """The input of the first block: [patches, width]."""
        picture, x = self._picture, _floats(self._patches, self._config.width)
        self._multiply("patch_embed.proj", torch.from_numpy(picture.patches()), x)
        add_table(x.view(picture.rows, picture.columns, -1), self._values("patch_embed.pos_emb"))
        return x

    def encode(self, x: Tensor) -> Tensor:
        """The blocks and the last norm, in place."""
        c, gelu = self._config, functools.partial(self._cpu.gelu, by_erf=False)
        rope = Rope(self._picture.rows, self._picture.columns, c.head_dim)
        wide = _floats(len(x), max(3 * c.attention_width, c.mlp_width) + _PADDING)
        qkv, hidden = wide[:, : 3 * c.attention_width], wide[:, : c.mlp_width]
        for block in (f"encoder.blocks.{n}" for n in range(c.layers)):
            self._multiply(f"{block}.wqkv", x, qkv, before=self._norm(f"{block}.norm0"))
            self._multiply(f"{block}.wo", self._attend(qkv, rope), x, add=True)
            self._multiply(f"{block}.mlp.fc0", x, hidden, before=self._norm(f"{block}.norm1"))
            self._multiply(f"{block}.mlp.fc1", hidden, x, before=gelu, add=True)
        return _in_place(self._norm("encoder.final_layernorm"), x)

    def project(self, x: Tensor) -> Tensor:
        """Each square of patches, row by row, becomes one token: [tokens, out_width]."""
        c, tokens = self._config, self._picture.tokens
        squares = x.view(-1, c.merge, self._picture.columns // c.merge, c.merge, c.width).transpose(1, 2)
        hidden, features = _floats(tokens, c.merged_width), _floats(tokens, c.out_width)
        self._multiply("proj.0", squares.reshape(tokens, c.merged_width), hidden)
        self._multiply("proj.2", hidden, features, before=functools.partial(self._cpu.gelu, by_erf=True))
        return _in_place(self._norm("post_norm", c.projector_eps), features)

    def _attend(self, qkv: Tensor, rope: "Rope") -> Tensor:
        """Each head's result takes the place of its queries, and those columns are returned."""
        c, patches = self._config, self._patches
        scale, by_head = 1 / math.sqrt(c.head_dim), qkv.unflatten(1, (3, c.heads, c.head_dim))
        queries, keys, values = torch.empty(3, patches, c.head_dim + _PADDING, dtype=torch.float32)[..., : c.head_dim]
        for head in range(c.heads):
            q, k, v = by_head[:, :, head].unbind(1)
            rope.turn(q, queries)
            rope.turn(k, keys)
            values.copy_(v)
            for some, out in zip(queries.split(STEP_QUERIES), q.split(STEP_QUERIES), strict=True):
                out.copy_(self._cpu.full_attention(some, keys, values, scale))
                self._advance(2 * some.numel() * patches)
        return qkv[:, : c.attention_width]

    def _multiply(self, name: str, x: Tensor, out: Tensor, before: _Rowwise | None = None, add: bool = False) -> None:
        """`before(x)` times the named matrix, into `out` or added to it. Only a step's rows are ever copied."""
        for first, weights in self._blocks(name):
            columns = out[:, first : first + weights.rows]
            for rows, target in zip(x.split(STEP_ROWS), columns.split(STEP_ROWS), strict=True):
                product = self._cpu.matmul(before(rows) if before else rows, weights, None if add else target)
                if add:
                    target.add_(product)
                self._advance(rows.numel() * weights.rows)

    def _norm(self, name: str, eps: float = TOWER_NORM_EPS) -> _Rowwise:
        return functools.partial(self._cpu.rms_norm, weight=self._values(name), eps=eps)

    def _values(self, name: str) -> Tensor:
        """A whole tensor, in fp32."""
        tensor = self._tensors[name]
        values = _floats(tensor.spec.shape[0], tensor.columns)
        for first, weights in self._blocks(name):
            values[first : first + weights.rows] = weights.data.view(torch.bfloat16).view(weights.rows, -1)
        return values.view(tensor.spec.shape)

    def _blocks(self, name: str) -> Iterator[tuple[int, Matrix]]:
        """Each block's first row and its weights, which last until the next block of any tensor is read."""
        for block in self._tensors[name].blocks:
            data = torch.from_numpy(self._reader.read(block.span, self._buffer))
            yield block.first_row, Matrix(block.format, block.rows, block.columns, data)

    def _advance(self, work: int) -> None:
        self._done += work
        self._progress(self._done / self._total)


def _floats(rows: int, columns: int) -> Tensor:
    """Memory of its own mapping, which goes back to the system as soon as it is dropped."""
    return torch.from_numpy(host.aligned_buffer(4 * rows * columns)).view(torch.float32).view(rows, columns)


def _in_place(operation: _Rowwise, x: Tensor) -> Tensor:
    for rows in x.split(STEP_ROWS):
        rows.copy_(operation(rows))
    return x


# Where a patch lies, as the tower is told it: a learned table, and a rotation of each head's queries and keys. Only
# additions, multiplications and divisions are used, one at a time, so the bits are the same on every machine. A
# library's interpolation, power, sine or cosine would not promise that.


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
