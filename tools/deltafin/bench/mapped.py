"""A model of any size on a few generated files: many layers, and many experts, read the same bytes.

The engine cannot profit from that. It pins by layer and caches by layer and expert, never by file, and direct reads
pass by the page cache. The files are laid out as in an install: aligned blocks with checksums, a file for each expert.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from deltafin.checkpoint import layout, writer
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import TensorSpec
from deltafin.checkpoint.synthetic import RandomValues
from deltafin.checkpoint.weights import Span, StoredTensor, Weights
from deltafin.console import progress
from deltafin.host import ALIGNMENT
from deltafin.install.spine import SpineWriter, file_bytes
from deltafin.kernels.native import Library
from deltafin.spines import SpineKind
from deltafin.storage.blocks import encode_block

# An even router would send 64 tokens to 610 of 896 experts. K3's tokens share far more: 32 of them are reported to
# touch about 190 in a layer. A router bias of this spread gives about that number.
ROUTER_BIAS_DEVIATION = 0.11


class MappedWeights(Weights):
    def __init__(
        self,
        config: ModelConfig,
        spine: SpineKind,
        folder: Path,
        units: dict[int, list[StoredTensor]],
        experts: list[Span],
    ) -> None:
        self.config, self.spine, self.folder = config, spine, folder
        self.identity = str(folder)
        self.label = "random weights, mapped onto fewer files"
        self.repair = "check the drive, and run the benchmark again"
        self._units = units
        self._experts = experts

    def tensors(self, unit: int) -> list[StoredTensor]:
        alike = [other for other in self._units if _kind(self.config, other) == _kind(self.config, unit)]
        turn = sum(_kind(self.config, earlier) == _kind(self.config, unit) for earlier in range(unit))
        stored = self._units[alike[turn % len(alike)]]
        return [replace(t, spec=spec) for t, spec in zip(stored, layout.unit_specs(self.config, unit), strict=True)]

    def locate_expert(self, layer: int, expert: int) -> Span:
        # An odd step, so that layers with one router do not favour the same files.
        return self._experts[(layer * (self.config.experts + 1) + expert) % len(self._experts)]


def generated_bytes(config: ModelConfig, spine: SpineKind, layers: int, experts: int) -> int:
    spine_bytes = sum(file_bytes(config, unit, spine) for unit in _distinct_units(config, layers))
    return spine_bytes + experts * layout.expert_bytes(config)


def generate(
    config: ModelConfig, spine: SpineKind, layers: int, experts: int, folder: Path, library: Library
) -> MappedWeights:
    """Write the first `layers` layers, the head, the embedding and so many `experts`."""
    folder.mkdir()
    values, units, spans = RandomValues(0), {}, []
    with progress("Generating", generated_bytes(config, spine, layers, experts)) as bar:
        for unit in _distinct_units(config, layers):
            path = folder / f"unit-{unit}"
            units[unit] = [_append_tensor(path, s, spine, values, library) for s in layout.unit_specs(config, unit)]
            bar.update(file_bytes(config, unit, spine))
        for expert in range(experts):
            pieces = itertools.chain.from_iterable(map(values, writer.expert_entries(config, 0, expert)))
            path, data = folder / f"expert-{expert}", np.concatenate(list(pieces))
            offset, (checksum,) = _append(path, [data], library)
            spans.append(Span(path, offset, data.size, checksum))
            bar.update(data.size)
    return MappedWeights(config, spine, folder, units, spans)


def _kind(config: ModelConfig, unit: int) -> object:
    return unit if unit >= config.layers else (unit in config.mla_layers, unit in config.moe_layers)


def _distinct_units(config: ModelConfig, layers: int) -> list[int]:
    return [*range(layers), layout.head_unit(config), layout.embedding_unit(config)]


def _append_tensor(
    path: Path, spec: TensorSpec, spine: SpineKind, values: RandomValues, library: Library
) -> StoredTensor:
    stored_as = spec.format_in(spine)
    block_rows = spec.block_rows(stored_as)

    def blocks() -> Iterator[np.ndarray]:
        for first in range(0, spec.shape[0], block_rows):
            entry = writer.Entry(
                spec.name, spec.format.value, (min(block_rows, spec.shape[0] - first), *spec.shape[1:])
            )
            block = np.concatenate(list(values(entry))).astype(writer.numpy_dtype(entry.dtype), copy=False)
            if spec.key.endswith("e_score_correction_bias"):
                block *= ROUTER_BIAS_DEVIATION / block.std()
            yield encode_block(library, stored_as, block, entry.shape[0])

    with open(path, "ab") as file:
        return SpineWriter(file, library.crc32c).add(StoredTensor(spec, stored_as, path, 0, block_rows), blocks())


def _append(path: Path, blocks: Iterable[np.ndarray], library: Library) -> tuple[int, list[int]]:
    """Returns where the first block starts, and each one's checksum."""
    with open(path, "ab") as file:
        file.write(bytes(-file.tell() % ALIGNMENT))
        offset, checksums = file.tell(), []
        for block in blocks:
            file.write(block.data)
            checksums.append(library.crc32c(block))
    return offset, checksums
