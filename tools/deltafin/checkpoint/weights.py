"""A model's weights as the loaders see them: a path, an offset and a length, wherever they are stored."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format, TensorSpec
from deltafin.errors import DeltafinError


@dataclass(frozen=True)
class Span:
    path: Path
    offset: int
    length: int
    crc32c: int | None = None  # where one is recorded, every read checks it


@dataclass(frozen=True)
class Block:
    """Whole rows of one tensor."""

    first_row: int
    rows: int
    span: Span


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A spine tensor: `spec.shape` values, row after row without gaps, from `offset` in `path`."""

    spec: TensorSpec
    format: Format
    path: Path
    offset: int
    block_rows: int
    checksums: Sequence[int] | None = None  # one for each block

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(math.prod(self.spec.shape[1:]))

    @property
    def nbytes(self) -> int:
        return self.spec.shape[0] * self.row_bytes

    def block(self, index: int) -> Block:
        first_row = index * self.block_rows
        rows = min(self.block_rows, self.spec.shape[0] - first_row)
        checksum = None if self.checksums is None else self.checksums[index]
        span = Span(self.path, self.offset + first_row * self.row_bytes, rows * self.row_bytes, checksum)
        return Block(first_row, rows, span)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(self.block(index) for index in range(math.ceil(self.spec.shape[0] / self.block_rows)))


class Weights(ABC):
    """One checkpoint with one spine. Every method may be called from any thread."""

    config: ModelConfig
    folder: Path  # holds config.json, the tokenizer's files and perhaps Moonshot's code
    spine: str  # "bf16" or "int8"
    identity: str  # changes whenever the weights may have; a saved state belongs to one identity
    label: str  # what start-up calls this model
    repair: str  # what to do about an unreadable or damaged file, as a clause: "run ..."

    @abstractmethod
    def tensors(self, unit: int) -> list[StoredTensor]:
        """The unit's tensors, in the order of `layout.unit_specs`."""

    @abstractmethod
    def locate_expert(self, layer: int, expert: int) -> Span | None:
        """Where the expert's raw span lies on disk, or None if it must be fetched. Quick."""

    def fetch_expert(self, layer: int, expert: int, into: memoryview, cancel: threading.Event) -> None:
        """Fill `into` with an expert that is not on disk, or whose file has just gone.

        The loader calls this from several threads at once. Once `cancel` is set it raises Cancelled, at the latest
        when a silent connection times out.
        """
        raise DeltafinError(f"The file with expert {expert} of layer {layer} has gone; {self.repair}.")

    def notices(self) -> list[str]:
        """Lines for start-up to print, such as how much of a streaming install is local."""
        return []

    def download_notice(self, tokens: int) -> str | None:
        """A sentence on what a prefill of so many tokens will download, or None if nothing."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release connections and locks."""
