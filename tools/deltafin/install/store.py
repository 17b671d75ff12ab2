"""An install as it lies on disk, whether it was downloaded or adopted."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from deltafin.checkpoint import downloads, layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.weights import Block, Span, StoredTensor
from deltafin.errors import DeltafinError
from deltafin.install import locks, records, shards, volumes
from deltafin.install.drafter_file import DrafterStore
from deltafin.install.drives import Drives
from deltafin.install.experts import ExpertStore
from deltafin.install.manifest import FOLDER, Manifest
from deltafin.install.pipeline import Slot
from deltafin.install.shards import Part
from deltafin.install.spine import SpineStore, checksum_digest
from deltafin.install.vision import VisionStore
from deltafin.kernels import native
from deltafin.settings import Settings, command_line
from deltafin.spines import SpineKind
from deltafin.storage.blocks import decode_block
from deltafin.storage.reader import Reader

LAYOUT_NAME = "layout.json"
TEXT_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tiktoken.model")
CODE_FILES = ("modeling_kimi_linear.py", "configuration_kimi_k3.py")
SMALL_FILES = (*TEXT_FILES, *CODE_FILES, "LICENSE")


def rerun_setup() -> str:
    return f"run `{command_line('setup')}`"


def rest_name(shard: str) -> str:
    return f"shards/{shard}.rest"


def sums_name(shard: str) -> str:
    return f"shards/{shard}.sums"


def open_install(settings: Settings) -> "Install | None":
    """None if there is no install, or its metadata is unfinished. Raises if one of its volumes is not there."""
    manifest = Manifest.load(settings)
    if manifest is None or manifest.checkpoint is None:
        return None
    drives = Drives.for_reading(settings, manifest)
    drives.check()
    return (AdoptedInstall if manifest.mode == FOLDER else Install)(settings, manifest, drives)


def require_manifest(settings: Settings) -> Manifest:
    manifest = Manifest.load(settings)
    if manifest is None:
        volumes.refuse_unmounted_root(settings)
        raise DeltafinError(f"No model is installed in {settings.root}; {rerun_setup()}, or set DELTAFIN_ROOT to one.")
    return manifest


@contextlib.contextmanager
def locked_install(settings: Settings, *jobs: str, reading: bool = False) -> Iterator["Install"]:
    """The install as it is once the jobs' locks are held."""
    require_manifest(settings)
    with locks.working_on(settings, *jobs, reading=reading):
        install = open_install(settings)
        if install is None:
            raise DeltafinError(f"The install in {settings.root} has barely begun; {rerun_setup()} first.")
        with install.drives.watching():
            yield install


class Install:
    def __init__(self, settings: Settings, manifest: Manifest, drives: Drives) -> None:
        assert manifest.checkpoint is not None
        self.settings = settings
        self.manifest = manifest
        self.drives = drives
        self.repair = f"run `{command_line('setup')} --verify`, then the same without --verify"
        self.require_intact("config.json")
        self.config = ModelConfig.load(settings.meta_dir)
        self.tag = manifest.checkpoint[:12]
        self.spines = {kind: SpineStore(self.config, self.tag, drives.spine_folders(kind)) for kind in SpineKind}
        self.experts = ExpertStore(self.config, self.tag, drives)
        self.vision = VisionStore(settings, manifest, drives, self.tag)
        self.drafter = DrafterStore(drives)

    @property
    def units(self) -> range:
        return layout.units(self.config)

    @cached_property
    def library(self) -> native.Library:
        return native.load(self.settings)

    @cached_property
    def crc32c(self) -> Callable[..., int]:
        return self.library.crc32c

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.crc32c, self.repair)

    def require_intact(self, name: str) -> None:
        path = self.settings.meta_dir / name
        if name in self.manifest.files and records.file_digest(path) != self.manifest.files[name]:
            raise DeltafinError(f"{path} is {'damaged' if path.exists() else 'missing'}; {rerun_setup()}.")

    @cached_property
    def shards(self) -> list[ShardMap]:
        self.require_intact(LAYOUT_NAME)
        record = records.read_record(self.settings.meta_dir / LAYOUT_NAME, rerun_setup())
        return [ShardMap.from_json(shard) for shard in record["shards"]]

    @cached_property
    def shard_of_layer(self) -> dict[int, ShardMap]:
        return {layer: shard for shard in self.shards for layer in shard.experts}

    def source_tensors(self, unit: int) -> list[StoredTensor]:
        """The unit's tensors as they lie in the shards. Each path is a shard's bare name."""
        return [self._source_tensors[spec.name] for spec in layout.unit_specs(self.config, unit)]

    @cached_property
    def _source_tensors(self) -> dict[str, StoredTensor]:
        found = (shards.spine_tensors(self.config, shard, Path()) for shard in self.shards)
        return {tensor.spec.name: tensor for tensors in found for _, tensor in tensors}

    def tensors(self, kind: SpineKind, unit: int) -> list[StoredTensor] | None:
        """None if the unit is missing, or was converted from bytes that have been repaired since."""
        if kind is SpineKind.BF16:
            return self._bf16_tensors(unit)
        if (file := self.spines[kind].open(unit)) is None:
            return None
        source = self.exact_tensors(unit) if kind.is_lossy else self._bf16_tensors(unit)
        return None if source and file.made_from != checksum_digest(source) else file.tensors

    def exact_tensors(self, unit: int) -> list[StoredTensor] | None:
        """The unit with its released values: in bf16, or else packed."""
        return self._bf16_tensors(unit) or self.tensors(SpineKind.PACKED, unit)

    def units_to_fetch(self, worker: bool) -> list[int]:
        """Those that lack their released values. A worker needs none, except to mend what it has kept of a spine."""
        missing = [unit for unit in self.units if self.exact_tensors(unit) is None]
        if not worker:
            return missing
        failed = [shard for shard in self.shards if self.manifest.shards[shard.name].failed]
        in_repair = {unit for shard in failed for unit, _ in shards.spine_tensors(self.config, shard, Path())}
        return [unit for unit in missing if unit in in_repair or any(s.has_file(unit) for s in self.spines.values())]

    def units_to_unpack(self) -> list[int]:
        """Those whose bf16 file setup makes again from the packed one."""
        return [] if self.does_without_bf16 else list(filter(self.exact_tensors, self.missing_units(SpineKind.BF16)))

    def missing_units(self, kind: SpineKind) -> list[int]:
        return [unit for unit in self.units if self.tensors(kind, unit) is None]

    def has_files(self, kind: SpineKind) -> bool:
        return any(map(self.spines[kind].has_file, self.units))

    @property
    def does_without_bf16(self) -> bool:
        """Whether the packed spine has replaced the bf16 one, which may also have been deleted by hand."""
        if self.manifest.bf16_removed:
            return self.has_files(SpineKind.PACKED) and bool(self.missing_units(SpineKind.BF16))
        return not self.has_files(SpineKind.BF16) and all(map(self.spines[SpineKind.PACKED].has_file, self.units))

    def read_released(self, block: Block, slot: Slot) -> memoryview:
        """A block of `exact_tensors` as the source has it, checked."""
        data = slot.read(self.reader, block.span)
        if block.format is not layout.Format.PACKED:
            return data
        unpacked = decode_block(self.library, block, data)
        if self.crc32c(unpacked) != block.released_crc32c:
            raise DeltafinError(
                f"{block.span.path} is damaged (wrong weights at byte {block.span.offset:,}); {self.repair}."
            )
        return unpacked.data

    def read_part(self, part: Part, slot: Slot) -> memoryview:
        """A stored part as its shard has it, checked."""
        assert part.span is not None
        return self.read_released(part.block, slot) if part.block else slot.read(self.reader, part.span)

    def _bf16_tensors(self, unit: int) -> list[StoredTensor] | None:
        file = self.spines[SpineKind.BF16].open(unit)
        return file.tensors if file else None

    def locate_expert(self, layer: int, expert: int) -> Span | None:
        file = self.experts.find(layer, expert)
        return self.experts.span(file) if file else None

    def count_experts(self, layer: int) -> int:
        return len(self.experts.listing(layer))

    def parts(self, shard: ShardMap) -> list[Part]:
        for layer in shard.experts:
            self.count_experts(layer)  # refreshes the listing that locate_expert uses
        units = {unit for unit, _ in shards.spine_tensors(self.config, shard, Path())}
        stored = {tensor.spec.name: tensor for unit in units for tensor in self.exact_tensors(unit) or []}
        rest = self._rest_spans(shard, shards.rest_runs(self.config, shard))
        return shards.shard_parts(self.config, shard, stored, self.locate_expert, rest)

    def _rest_spans(self, shard: ShardMap, runs: list[tuple[int, int]]) -> list[Span]:
        starts = accumulate((length for _, length in runs), initial=0)
        path = self.settings.meta_dir / rest_name(shard.name)
        return [Span(path, start, length) for start, (_, length) in zip(starts, runs, strict=False)]


class AdoptedInstall(Install):
    """The weights stay in the user's folder; their checksums, and any converted spine, are under the root."""

    def __init__(self, settings: Settings, manifest: Manifest, drives: Drives) -> None:
        super().__init__(settings, manifest, drives)
        assert manifest.folder is not None
        self.folder = manifest.folder
        self.repair = f"check the drive, or download that file into {self.folder} again"
        self._sums: dict[str, dict[str, Any]] = {}

    def check_folder(self) -> None:
        adopted = self.manifest.shards
        if not any((self.folder / name).exists() for name in adopted):
            raise DeltafinError(
                f"The volume with {self.folder} is not there; reconnect it, or, if the folder has moved, "
                f"run `{command_line('setup')} --from` with its new place."
            )
        downloads.require_files(self.config, self.folder, adopted)
        if resized := [name for name in adopted if (self.folder / name).stat().st_size != adopted[name].size]:
            raise downloads.incomplete(self.config, self.folder, resized, "of another size than when adopted")

    def sums(self, shard: str) -> dict[str, Any]:
        if shard not in self._sums:
            self.require_intact(sums_name(shard))
            self._sums[shard] = records.read_record(self.settings.meta_dir / sums_name(shard), rerun_setup())["sums"]
        return self._sums[shard]

    @property
    def does_without_bf16(self) -> bool:
        return False

    def _bf16_tensors(self, unit: int) -> list[StoredTensor]:
        tensors = []
        for source in self.source_tensors(unit):
            block_rows, checksums = self.sums(source.path.name)["tensors"][source.spec.name]
            tensors.append(replace(source, path=self.folder / source.path, block_rows=block_rows, checksums=checksums))
        return tensors

    def locate_expert(self, layer: int, expert: int) -> Span:
        shard = self.shard_of_layer[layer]
        checksum = self.sums(shard.name)["experts"][str(layer)][expert]
        return Span(self.folder / shard.name, shard.experts[layer][expert], self.experts.expert_bytes, checksum)

    def count_experts(self, layer: int) -> int:
        return self.config.experts_in(layer)

    def _rest_spans(self, shard: ShardMap, runs: list[tuple[int, int]]) -> list[Span]:
        checksums = self.sums(shard.name)["rest"]
        return [Span(self.folder / shard.name, *run, crc) for run, crc in zip(runs, checksums, strict=True)]
