"""Making one spine from another: each block is read, checked, encoded and written in one stream.

The source of each unit is its bf16 file or, where that is gone, its packed one, which holds the same values.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from deltafin import host
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Block, StoredTensor
from deltafin.console import progress, size
from deltafin.errors import DeltafinError
from deltafin.install import backups, filesystem, locks, spine
from deltafin.install.pipeline import Slot, in_order
from deltafin.install.store import AdoptedInstall, Install, locked_install, rerun_setup
from deltafin.settings import Settings
from deltafin.spines import SpineKind
from deltafin.storage.blocks import decode_block, encode_block

_MOST_BLOCKS_IN_FLIGHT = 16  # about 50 MB each


@dataclass(frozen=True)
class Conversion:
    bytes_read: int  # as released; 0 if the spine was complete already
    seconds: float


def convert(settings: Settings, kind: SpineKind = SpineKind.INT8) -> Conversion:
    is_restoring = kind is SpineKind.BF16
    jobs = [locks.DOWNLOAD, locks.CONVERT] if is_restoring else [locks.CONVERT]  # a download writes bf16 files too
    with locked_install(settings, *jobs) as install:
        if is_restoring and install.manifest.bf16_removed:
            install.manifest.bf16_removed = False
            install.manifest.save(settings)
        return convert_units(install, kind, install.missing_units(kind))


def convert_units(install: Install, kind: SpineKind, units: list[int]) -> Conversion:
    """The caller holds the lock for converting."""
    if isinstance(install, AdoptedInstall):
        install.check_folder()
    sources = {unit: install.exact_tensors(unit) or [] for unit in units}
    if not all(sources.values()):
        raise DeltafinError(
            f"The released spine is incomplete, so the {kind} spine cannot be made from it yet; {rerun_setup()} first."
        )
    store, started = install.spines[kind], time.monotonic()
    store.tidy()
    _require_room(install, kind, units)
    backups.exclude(store.folders[:1])

    def convert_block(job: tuple[StoredTensor, Block], slot: Slot) -> np.ndarray:
        tensor, block = job
        data = _encoded(install, _converted(tensor, kind), block, install.read_released(block, slot))
        bar.update(block.released_bytes)
        return data

    jobs = [(tensor, block) for tensors in sources.values() for tensor in tensors for block in tensor.blocks]
    total = sum(block.released_bytes for _, block in jobs)
    width = min(_MOST_BLOCKS_IN_FLIGHT, (install.settings.threads or host.default_threads()) + 3)
    with progress("Converting", total, disable=not total) as bar, in_order(convert_block, jobs, width) as blocks:
        for unit, tensors in sources.items():
            _write_unit(install, kind, unit, tensors, blocks)
    return Conversion(total, time.monotonic() - started)


def _write_unit(
    install: Install, kind: SpineKind, unit: int, sources: list[StoredTensor], blocks: Iterator[np.ndarray]
) -> None:
    install.drives.check()
    made_from = None if kind is SpineKind.BF16 else spine.checksum_digest(sources)
    with install.spines[kind].write(unit, install.crc32c, made_from) as writer:
        for source in sources:
            writer.add(_converted(source, kind), blocks)


def _converted(source: StoredTensor, kind: SpineKind) -> StoredTensor:
    """How the tensor is to be stored. Lossless formats keep its blocks, and with them the use of its checksums."""
    spec, stored_as = source.spec, source.spec.format_in(kind)
    if stored_as is Format.PACKED:
        return replace(source, format=stored_as, unpacked_checksums=source.released_checksums)
    if stored_as is spec.format:
        return source.as_released()
    return replace(source.as_released(), format=stored_as, block_rows=spec.block_rows(stored_as))


def _encoded(install: Install, target: StoredTensor, block: Block, released: memoryview) -> np.ndarray:
    """A packed block is unpacked again here, because it may become the only copy."""
    name, library = target.spec.name, install.library
    try:
        data = encode_block(library, target.format, released, block.rows)
    except ValueError:
        problem = f"{name} holds a weight that is not a finite number"
        raise DeltafinError(f"{problem}, so it cannot be converted; {install.repair}.") from None
    if target.format is Format.PACKED and len(data) < len(released):
        unpacked = decode_block(library, replace(block, format=Format.PACKED), data)
        if library.crc32c(unpacked) != block.released_crc32c:
            raise DeltafinError(f"{name} changed while it was being packed; test this machine's memory, and try again.")
    return data


def _require_room(install: Install, kind: SpineKind, units: list[int]) -> None:
    folder = install.spines[kind].folders[0]
    needed = sum(spine.file_bytes(install.config, unit, kind) for unit in units)
    lacking = needed - filesystem.free_bytes(folder)
    if lacking > 0:
        raise DeltafinError(
            f"The {kind} spine needs {size(needed)} of space in {folder}; free {size(lacking)} ({lacking:,} bytes), "
            f"or set K3_SPINE_DIR to a larger drive and {rerun_setup()}."
        )
