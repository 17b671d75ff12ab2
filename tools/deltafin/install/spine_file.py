"""The spine on disk: a file for each unit, with its tensors in the order of use and then a table of their blocks.

The table comes last, so a file is written from start to end with no holes, and it describes the file fully, so
files stay readable when a later release chooses other block sizes.

    tensors  each from a multiple of 16,384 bytes, with zeros between; the top of fused_gemv.c draws their rows
    table    JSON: version, made_from, and under tensors each name's format, offset, block_rows and crc32c
    trailer  `_TRAILER`

A block is block_rows whole rows, and crc32c has a value for each. A packed tensor also has each block's lengths, where
that of bf16 means plain bf16, and unpacked_crc32c, by which the file can stand for the bf16 one. A drafter's table also
has its config. Version 1 of the int4 spine has 4 bits throughout.
"""

import contextlib
import functools
import itertools
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Self

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format, TensorSpec
from deltafin.checkpoint.weights import StoredTensor, planned_tensors
from deltafin.files import atomic_write, spare_from_git_clean
from deltafin.host import ALIGNMENT
from deltafin.install.drives import DAMAGED, FileSet
from deltafin.install.manifest import VERSION, digest, refuse_newer
from deltafin.settings import SpineKind

INT4_VERSION = 2  # of the int4 spine's files since it keeps some matrices wider. All others have VERSION
_TRAILER = struct.Struct("<II8s")  # the table's length, its zlib CRC-32, and _MAGIC
_MAGIC = b"K3SPINE\n"

Crc = Callable[..., int]


@dataclass(frozen=True)
class SpineFile:
    path: Path
    tensors: list[StoredTensor]
    table: dict[str, Any]  # its "made_from" is the `checksum_digest` of the bf16 unit, for any other kind

    @classmethod
    def open(cls, path: Path, specs_of: Callable[[dict[str, Any]], Iterable[TensorSpec]]) -> Self | None:
        """None if the file is missing, cut short or has a damaged table. `specs_of` is given that table."""
        if not (table := _read_table(path)):
            return None
        tensors = []
        for spec in specs_of(table):
            entry = table["tensors"][spec.name]
            place = Format(entry["format"]), path, entry["offset"], entry["block_rows"]
            packing = entry.get("lengths"), entry.get("unpacked_crc32c")
            tensors.append(StoredTensor(spec, *place, entry["crc32c"], *packing))
        return cls(path, tensors, table)

    def padding_is_clean(self) -> bool:
        """Whether the bytes between tensors, which no checksum covers, are still zero."""
        with open(self.path, "rb") as file:
            for before, after in itertools.pairwise(self.tensors):
                end = before.offset + before.nbytes
                if os.pread(file.fileno(), after.offset - end, end).strip(b"\0"):
                    return False
        return True


def checksum_digest(tensors: list[StoredTensor]) -> str:
    """A digest of a unit's values. It is the same for the bf16 unit and its packed copy."""
    return digest([tensor.released_checksums for tensor in tensors])


@functools.lru_cache(1024)  # the doctor's plans ask for each unit several times
def file_bytes(config: ModelConfig, unit: int, spine: SpineKind) -> int:
    """A little more than the unit's file takes."""
    return bytes_for(planned_tensors(config, unit, spine))


def bytes_for(tensors: list[StoredTensor]) -> int:
    table = sum(256 + (36 if tensor.lengths else 12) * tensor.block_count for tensor in tensors)
    return sum(tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors) + table


class SpineStore(FileSet):
    """The files of one kind of spine, by unit."""

    def __init__(self, config: ModelConfig, tag: str, folders: list[Path]) -> None:
        super().__init__(folders, f"*.{tag}.spine")
        self._config = config

    def name(self, key: int) -> str:
        special = {layout.head_unit(self._config): "head", layout.embedding_unit(self._config): "embedding"}
        return self.pattern.replace("*", special.get(key, f"layer-{key:02d}"))

    def has_file(self, unit: int) -> bool:
        """Whether the unit has a file, even a damaged one."""
        return bool(self.paths(unit) or self.paths(unit, DAMAGED))

    def open(self, unit: int, suffix: str = "") -> SpineFile | None:
        specs = layout.unit_specs(self._config, unit)
        files = (SpineFile.open(path, lambda _: specs) for path in self.paths(unit, suffix))
        return next(filter(None, files), None)

    def versions(self) -> dict[int, int]:
        """That of each unit that has a readable file."""
        return {unit: file.table["version"] for unit in layout.units(self._config) if (file := self.open(unit))}

    @contextlib.contextmanager
    def write(
        self, unit: int, crc32c: Crc, made_from: str | None = None, version: int = VERSION
    ) -> Iterator["SpineWriter"]:
        self.folders[0].mkdir(exist_ok=True)
        spare_from_git_clean(self.folders[0])
        with atomic_write(self.folders[0] / self.name(unit)) as file:
            writer = SpineWriter(file, crc32c)
            yield writer
            writer.finish(made_from, version)
        new, *others = self.paths(unit) + self.paths(unit, DAMAGED)
        for path in others:
            if path.exists() and not path.samefile(new):  # two of the folders may be one, under two names
                path.unlink()


@dataclass
class SpineWriter:
    file: IO[bytes]
    crc32c: Crc
    _table: dict[str, Any] = field(default_factory=dict)

    def add(self, tensor: StoredTensor, pieces: Iterator[Any]) -> StoredTensor:
        """Append a tensor in its format and blocks, taking as many `pieces` (buffers of bytes) as it holds.

        A packed tensor takes one piece for each block. Returns the tensor with its offset and checksums.
        """
        self.file.write(bytes(-self.file.tell() % ALIGNMENT))
        offset, is_packed = self.file.tell(), tensor.format is Format.PACKED
        checksums, lengths, piece = [], [], memoryview(b"")
        for index in range(tensor.block_count):
            piece = piece or memoryview(next(pieces)).cast("B")
            crc, left = 0, len(piece) if is_packed else tensor.block(index).span.length
            lengths.append(left)
            while left:
                piece = piece or memoryview(next(pieces)).cast("B")
                head, piece = piece[:left], piece[left:]
                crc = self.crc32c(head, crc)
                left -= self.file.write(head)
            checksums.append(crc)
        entry = {"format": tensor.format.value, "offset": offset, "block_rows": tensor.block_rows, "crc32c": checksums}
        packing = {"lengths": lengths, "unpacked_crc32c": tensor.unpacked_checksums} if is_packed else {}
        self._table[tensor.spec.name] = entry | packing
        return replace(tensor, offset=offset, checksums=checksums, lengths=lengths if is_packed else None)

    def finish(self, made_from: str | None, version: int = VERSION, **more: object) -> None:
        table = json.dumps({"version": version, "made_from": made_from, "tensors": self._table, **more}).encode()
        self.file.write(table + _TRAILER.pack(len(table), zlib.crc32(table), _MAGIC))


def _read_table(path: Path) -> dict[str, Any] | None:
    try:
        with open(path, "rb") as file:
            file.seek(-_TRAILER.size, os.SEEK_END)
            length, crc, magic = _TRAILER.unpack(file.read(_TRAILER.size))
            if magic != _MAGIC or length > 64 << 20:
                return None
            file.seek(-_TRAILER.size - length, os.SEEK_END)
            text = file.read(length)
    except PermissionError:
        raise
    except OSError:
        return None
    if zlib.crc32(text) != crc:
        return None
    table = json.loads(text)
    refuse_newer(table, path, INT4_VERSION)
    return table
