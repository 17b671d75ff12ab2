"""A model's weights as the loaders see them: a path, an offset and a length, wherever they are stored."""

import hashlib
import json
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import REFETCH, ModelConfig
from deltafin.checkpoint.drafter import DrafterConfig
from deltafin.checkpoint.layout import ExpertFormat, Format, TensorSpec
from deltafin.checkpoint.vision import Preprocessor, TowerConfig
from deltafin.errors import DeltafinError, InputError
from deltafin.files import read_json_object
from deltafin.settings import SpineKind

ESCAPED_SHARE = 0.01  # of a packed spine's groups, for plans; real weights have about 0.003
SAMPLE_BYTES = 1024  # part of the stored format, so it must not change
_NOWHERE = Path()


@dataclass(frozen=True)
class Span:
    path: Path
    offset: int
    length: int
    crc32c: int | None = None  # where one is recorded, every read checks it
    runs: tuple["Span", ...] = ()  # if the bytes lie in several places: each of those, in order, with its checksum

    @classmethod
    def joining(cls, runs: Sequence["Span"]) -> "Span":
        return cls(runs[0].path, runs[0].offset, sum(run.length for run in runs), None, tuple(runs))


@dataclass(frozen=True)
class Block:
    """Whole rows of one tensor."""

    first_row: int
    rows: int
    columns: int
    format: Format  # the tensor's, except that a block which packing does not shrink is BF16
    span: Span
    released_crc32c: int | None  # the span's checksum or, in a packed tensor, that of its bytes once unpacked

    @property
    def released_bytes(self) -> int:
        return self.rows * Format.BF16.row_bytes(self.columns) if self.format is Format.PACKED else self.span.length


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor: `spec.shape` values, block after block without gaps, from `offset` in `path`."""

    spec: TensorSpec
    format: Format
    path: Path
    offset: int
    block_rows: int
    checksums: Sequence[int] | None = None  # one for each block
    lengths: Sequence[int] | None = None  # PACKED only, since its blocks vary
    unpacked_checksums: Sequence[int] | None = None  # PACKED only

    @classmethod
    def at(cls, spec: TensorSpec, path: Path, offset: int, stored_as: Format | None = None) -> "StoredTensor":
        """With no checksums, and by default in its released format."""
        return cls(spec, stored_as or spec.format, path, offset, spec.block_rows(stored_as or spec.format))

    @property
    def columns(self) -> int:
        return math.prod(self.spec.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.spec.shape[0] * self.row_bytes if self.lengths is None else self._starts[-1]

    @property
    def block_count(self) -> int:
        return math.ceil(self.spec.shape[0] / self.block_rows)

    @property
    def longest_block(self) -> int:
        return self.block(0).span.length if self.lengths is None else max(self.lengths)

    @property
    def released_checksums(self) -> Sequence[int] | None:
        """The checksums of the blocks' values, which packing does not change."""
        return self.unpacked_checksums or self.checksums

    def as_released(self) -> "StoredTensor":
        """A lossless tensor's format and blocks once it is unpacked."""
        return StoredTensor(self.spec, self.spec.format, _NOWHERE, 0, self.block_rows, self.released_checksums)

    def block(self, index: int) -> Block:
        first_row, stored_as = index * self.block_rows, self.format
        rows = min(self.block_rows, self.spec.shape[0] - first_row)
        if self.lengths is None:
            start, length = first_row * self.row_bytes, rows * self.row_bytes
        else:
            start, length = self._starts[index], self.lengths[index]
            if length == rows * Format.BF16.row_bytes(self.columns):
                stored_as = Format.BF16
        span = Span(self.path, self.offset + start, length, self.checksums[index] if self.checksums else None)
        released = self.released_checksums[index] if self.released_checksums else None
        return Block(first_row, rows, self.columns, stored_as, span, released)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(map(self.block, range(self.block_count)))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.lengths or (), initial=0))


def planned_tensors(config: ModelConfig, unit: int, spine: SpineKind) -> list[StoredTensor]:
    """The unit as the config implies it, placed nowhere. The lengths of packed blocks are estimates."""
    return [_planned(spec, spec.format_in(spine)) for spec in layout.unit_specs(config, unit)]


def _planned(spec: TensorSpec, stored_as: Format) -> StoredTensor:
    tensor = StoredTensor.at(spec, _NOWHERE, 0, stored_as)
    if stored_as is not Format.PACKED:
        return tensor
    plain = Format.BF16.row_bytes(tensor.columns)
    row_bytes = min(plain, tensor.row_bytes + math.ceil(ESCAPED_SHARE * plain))
    firsts = range(0, spec.shape[0], tensor.block_rows)
    return replace(tensor, lengths=[min(tensor.block_rows, spec.shape[0] - first) * row_bytes for first in firsts])


@dataclass(frozen=True, eq=False)
class VisionWeights:
    tower: TowerConfig
    preprocessor: Preprocessor
    tensors: list[StoredTensor]  # in the order of `tower_specs`
    identity: str  # covers the three fields above; not in `Weights.identity`, so text's saved states ignore it


@dataclass(frozen=True, eq=False)
class DrafterWeights:
    config: DrafterConfig
    tensors: dict[str, StoredTensor]  # by name, in the order of use
    identity: str
    label: str
    repair: str


def hash_checkpoint(folder: Path, shard_hashes: dict[str, str]) -> str:
    """Covers the config in `folder` and, given each shard's sha256 by its name, every byte of the weights."""
    config = read_json_object(folder / "config.json", REFETCH)
    return hashlib.sha256(json.dumps([config, shard_hashes], sort_keys=True).encode()).hexdigest()


def sample_run(size: int) -> tuple[int, int]:
    """The offset and length of a file's sample. In a shard with experts, the middle lies among them."""
    return size // 2, min(SAMPLE_BYTES, size - size // 2)


def sample_file(path: Path) -> str:
    with open(path, "rb") as file:
        offset, length = sample_run(os.fstat(file.fileno()).st_size)
        return hashlib.sha256(os.pread(file.fileno(), length, offset)).hexdigest()


def no_tower(label: str) -> InputError:
    return InputError(
        f"There is no vision tower in {label}, so it cannot read pictures; "
        "send text only, or use a checkpoint that has one."
    )


class Weights(ABC):
    """One checkpoint with one spine. Every method may be called from any thread."""

    config: ModelConfig
    folder: Path  # holds config.json, the tokenizer's files and perhaps Moonshot's code
    spine: SpineKind
    spine_is_older = False  # an int4 spine with 4 bits throughout, or in some of its layers
    identity: str  # changes whenever the weights may have; a saved state belongs to one identity
    label: str  # what start-up calls this model
    repair: str  # what to do about an unreadable or damaged file, as a clause: "run ..."
    may_download = False  # whether `fetch_expert` can get any expert that is not on disk
    _vision: VisionWeights | None = None

    @abstractmethod
    def tensors(self, unit: int) -> list[StoredTensor]:
        """The unit's tensors, in the order of `layout.unit_specs`."""

    def expert_format(self, layer: int) -> ExpertFormat:
        """The format of that layer's experts. Callers must allow for it to differ by layer and by matrix."""
        return self._released_expert_format

    @property
    def expert_formats(self) -> tuple[ExpertFormat, ...]:
        """For each layer that has experts."""
        return tuple(map(self.expert_format, self.config.moe_layers))

    @property
    def mean_expert_bytes(self) -> int:
        formats = self.expert_formats or (self._released_expert_format,)
        return sum(each.nbytes for each in formats) // len(formats)

    @property
    def two_bit_layers(self) -> list[int]:
        return [layer for layer in self.config.moe_layers if self.expert_format(layer).is_two_bit]

    @cached_property
    def _released_expert_format(self) -> ExpertFormat:
        return layout.released_expert_format(self.config)

    @abstractmethod
    def locate_expert(self, layer: int, expert: int) -> Span | None:
        """Where the expert's raw span lies on disk, or None if it must be fetched. This never waits for the network."""

    def fetch_expert(self, layer: int, expert: int, into: memoryview, cancel: threading.Event) -> None:
        """Fill `into` with an expert that is not on disk, or whose file has just gone.

        The loader calls this from several threads at once. Once `cancel` is set it raises Cancelled, at the latest
        when a silent connection times out.
        """
        raise DeltafinError(f"The file with expert {expert} of layer {layer} has gone; {self.repair}.")

    def held_experts(self, layer: int) -> frozenset[int]:
        """The layer's experts that are on disk now."""
        return frozenset(n for n in range(self.config.experts_in(layer)) if self.locate_expert(layer, n))

    @cached_property
    def checkpoint_hash(self) -> str:
        """Equal on two machines that have the same checkpoint, whatever part of it each holds, and in whatever form.

        The first time on a machine, this may read the whole checkpoint.
        """
        return self.identity

    def changed_since_hashed(self, layer: int | None = None) -> Path | None:
        """A file, of that layer's experts or of any, that reads would trust and `checkpoint_hash` no longer covers."""
        return None

    def vision(self) -> VisionWeights:
        """Raises InputError with what to do. A failure is not remembered, so a server need not restart after setup."""
        if self._vision is None:
            try:
                self._vision = self._open_vision()
            except DeltafinError as error:
                raise InputError(str(error)) from None
        return self._vision

    def _open_vision(self) -> VisionWeights:
        raise no_tower(self.label)

    def notices(self) -> list[str]:
        """Lines for start-up to print, such as how much of a streaming install is local."""
        return []

    def download_notice(self, tokens: int) -> str | None:
        """A sentence on what a prefill of so many tokens will download, or None if nothing."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release connections and locks."""
