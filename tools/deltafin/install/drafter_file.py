"""A drafter as it is stored: one file in the spine's format, in int8, with its config in the table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from deltafin import host
from deltafin.checkpoint.drafter import DrafterConfig, drafter_specs
from deltafin.checkpoint.weights import DrafterWeights, Span, StoredTensor
from deltafin.console import progress
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.install import backups, filesystem, records, spine
from deltafin.install.drives import DRAFTER_FOLDER, PIECES, Drives
from deltafin.install.pipeline import Slot, in_order
from deltafin.kernels.native import Library
from deltafin.spines import SpineKind
from deltafin.storage.blocks import encode_block
from deltafin.storage.reader import Reader

INSTALLED_NAME = "dspark.spine"
_MOST_BLOCKS_IN_FLIGHT = 8  # about 40 MB each


@dataclass(frozen=True)
class DrafterFile(spine.SpineFile):
    """`made_from` is the sha256 that the download matched, if any, or names the folder's files that were converted."""

    config: DrafterConfig

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def weights(self, label: str, repair: str) -> DrafterWeights:
        identity = records.digest([repr(self.config), spine.checksum_digest(self.tensors)])
        return DrafterWeights(self.config, {t.spec.name: t for t in self.tensors}, identity, label, repair)


class DrafterStore:
    """The drafter that setup downloads. It depends on no checkpoint's tag, since it fits any K3 of its sizes."""

    def __init__(self, drives: Drives) -> None:
        self.folders = drives.beside_spine(DRAFTER_FOLDER)

    def path(self, suffix: str = "") -> Path:
        """Where the file is, or else where it belongs."""
        paths = [folder / (INSTALLED_NAME + suffix) for folder in self.folders]
        return next(filter(Path.exists, paths), paths[0])

    def open(self) -> DrafterFile | None:
        return open_file(self.path())

    @property
    def is_unfinished(self) -> bool:
        """Whether one was asked for, and has not arrived whole or has been damaged since."""
        return any(self.path(suffix).exists() for suffix in ("", spine.DAMAGED, PIECES)) and self.open() is None

    def tidy(self) -> None:
        """Drop what a finished download has no more use for."""
        if self.open():
            filesystem.remove_leftovers(self.folders[0], filesystem.ABANDONED_S)
            for path in filter(Path.exists, map(self.path, (spine.DAMAGED, PIECES))):
                filesystem.delete(path)

    def remove(self) -> int:
        """Delete it, and the int8 copies of any folders. Returns the number of bytes freed."""
        return sum(filesystem.delete(path) for folder in self.folders for path in folder.glob("*.spine*"))


def open_file(path: Path) -> DrafterFile | None:
    """None if the file is missing, cut short or has a damaged table."""
    table = spine.read_table(path)
    if table is None:
        return None
    config = DrafterConfig.parse(table["config"], f"The config in {path}")
    return DrafterFile(path, spine.tensors_of(path, table, drafter_specs(config)), table["made_from"], config)


def stored_bytes(config: DrafterConfig) -> int:
    """A little more than the file takes."""
    return spine.bytes_for([_in_int8(StoredTensor.at(spec, Path(), 0)) for spec in drafter_specs(config)]) + 4096


def write_file(
    path: Path,
    document: dict[str, Any],
    sources: Sequence[tuple[StoredTensor, Sequence[Span]]],
    made_from: str | None,
    library: Library,
    reader: Reader,
) -> None:
    """`document` is the config. Each source is a tensor as released, with the place of each of its blocks."""

    def encode(job: tuple[StoredTensor, Span], slot: Slot) -> np.ndarray:
        tensor, span = job
        try:
            data = encode_block(
                library, _in_int8(tensor).format, slot.read(reader, span), span.length // tensor.row_bytes
            )
        except ValueError:
            problem = f"The drafter's {tensor.spec.name} holds a weight that is not a finite number"
            raise DeltafinError(f"{problem}; use an undamaged drafter, or set K3_DRAFTER=off.") from None
        bar.update(span.length)
        return data

    jobs = [(tensor, span) for tensor, spans in sources for span in spans]
    path.parent.mkdir(exist_ok=True)
    backups.exclude([path.parent])
    filesystem.require_room(path.parent, stored_bytes(DrafterConfig.parse(document)))
    with (
        progress("Converting the drafter", sum(span.length for _, span in jobs), delay=1.0) as bar,
        in_order(encode, jobs, min(_MOST_BLOCKS_IN_FLIGHT, host.default_threads() + 2)) as blocks,
        atomic_write(path) as file,
    ):
        writer = spine.SpineWriter(file, library.crc32c)
        for tensor, _ in sources:
            writer.add(_in_int8(tensor), blocks)
        writer.finish(made_from, config=document)


def _in_int8(tensor: StoredTensor) -> StoredTensor:
    stored_as = tensor.spec.format_in(SpineKind.INT8)
    return replace(tensor, format=stored_as, block_rows=tensor.spec.block_rows(stored_as))
