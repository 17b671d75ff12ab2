"""Making the int8 spine: each block is read, checked, quantized and written in one stream."""

import time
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
from deltafin.kernels import native
from deltafin.settings import Settings

_MOST_BLOCKS_IN_FLIGHT = 16  # about 40 MB each


@dataclass(frozen=True)
class Conversion:
    bytes_read: int  # 0 if the int8 spine was complete already
    seconds: float


def convert(settings: Settings) -> Conversion:
    with locked_install(settings, locks.CONVERT) as install:
        return convert_units(install, [unit for unit in install.units if install.int8_file(unit) is None])


def convert_units(install: Install, units: list[int]) -> Conversion:
    """The caller holds the lock for converting."""
    if isinstance(install, AdoptedInstall):
        install.check_folder()
    sources = {unit: install.bf16_tensors(unit) or [] for unit in units}
    if not all(sources.values()):
        raise DeltafinError(f"The bf16 spine is incomplete, so it cannot be converted yet; {rerun_setup()} first.")
    install.int8.tidy()
    _require_room(install, units)
    backups.exclude(install.int8.folders[:1])
    library, started = native.load(install.settings), time.monotonic()

    def convert_block(job: tuple[StoredTensor, Block], slot: Slot) -> memoryview:
        tensor, block = job
        data = slot.read(install.reader, block.span)
        if _is_quantized(tensor):
            try:
                data = library.quantize_int8(np.frombuffer(data, np.uint16).reshape(block.rows, -1)).data
            except ValueError:
                problem = f"{tensor.spec.name} holds a weight that is not a finite number"
                raise DeltafinError(f"{problem}, so it cannot be converted; {install.repair}.") from None
        bar.update(block.span.length)
        return data

    jobs = [(tensor, block) for tensors in sources.values() for tensor in tensors for block in tensor.blocks]
    total = sum(block.span.length for _, block in jobs)
    width = min(_MOST_BLOCKS_IN_FLIGHT, (install.settings.threads or host.default_threads()) + 3)
    with progress("Converting", total, disable=not total) as bar, in_order(convert_block, jobs, width) as blocks:
        for unit, tensors in sources.items():
            install.drives.check()
            with install.int8.write(unit, library.crc32c, spine.checksum_digest(tensors)) as writer:
                for tensor in tensors:
                    writer.add(_as_converted(tensor), blocks)
    return Conversion(total, time.monotonic() - started)


def _is_quantized(tensor: StoredTensor) -> bool:
    return tensor.spec.format_in("int8") is Format.INT8


def _as_converted(tensor: StoredTensor) -> StoredTensor:
    if not _is_quantized(tensor):
        return tensor
    return replace(tensor, format=Format.INT8, block_rows=tensor.spec.block_rows(Format.INT8))


def _require_room(install: Install, units: list[int]) -> None:
    folder = install.int8.folders[0]
    needed = sum(spine.file_bytes(install.config, unit, "int8") for unit in units)
    lacking = needed - filesystem.free_bytes(folder)
    if lacking > 0:
        raise DeltafinError(
            f"The int8 spine needs {size(needed)} of space in {folder}; free {size(lacking)} ({lacking:,} bytes), "
            f"or set K3_SPINE_DIR to a larger drive and {rerun_setup()}."
        )
