"""An install as it lies on disk, whether it was downloaded or adopted, and the locks for changing it.

There is one writer at a time. Generation does not wait for it: it only adds and evicts whole cache files.
A `Span` of the source has the file's bare name for its path.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from deltafin import host
from deltafin.checkpoint import downloads, layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Block, Span, StoredTensor, sample_file
from deltafin.console import say
from deltafin.errors import DeltafinError
from deltafin.files import ignore, spare_folders_in
from deltafin.install import filesystem
from deltafin.install.drives import DRAFTER_FOLDER, PIECES, SPINE_FOLDERS, VISION_FOLDER, Drives, FileSet
from deltafin.install.expert_files import ExpertStore
from deltafin.install.manifest import FOLDER, Manifest, TwoBitLayer, digest, file_digest, read_record, rerun_setup
from deltafin.install.pipeline import Slot, read_through
from deltafin.install.spine_file import SpineStore, checksum_digest
from deltafin.kernels import native
from deltafin.settings import ROOT, Settings, SpineKind, command_line, config_command
from deltafin.storage.drive import Reader
from deltafin.storage.spine import decode_block

LAYOUT_NAME = "layout.json"
TEXT_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "tiktoken.model")
CODE_FILES = ("modeling_kimi_linear.py", "configuration_kimi_k3.py")
SMALL_FILES = (*TEXT_FILES, *CODE_FILES, "LICENSE")
PIECE_BYTES = 16 << 20  # part of the stored format, so it must not change
DOWNLOAD, CONVERT = "download", "convert"  # whoever takes both takes them in this order

Stored = Span | Block  # bytes on disk; a block may be packed


def open_install(settings: Settings) -> "Install | None":
    """None if there is no install, or its metadata is unfinished. Raises if one of its volumes is not there."""
    manifest = Manifest.load(settings)
    if manifest is None or manifest.checkpoint is None:
        return None
    drives = Drives.for_reading(settings, manifest)
    drives.check()
    for folder in drives.in_use:
        spare_folders_in(folder)
    return (AdoptedInstall if manifest.mode == FOLDER else Install)(settings, manifest, drives)


def require_manifest(settings: Settings) -> Manifest:
    if manifest := Manifest.load(settings):
        return manifest
    filesystem.refuse_unmounted_root(settings)
    raise DeltafinError(
        f"No model is installed in {settings.root}; {rerun_setup()}, "
        f"or name the root of one with `{config_command(ROOT, 'FOLDER')}`."
    )


@contextlib.contextmanager
def locked_install(settings: Settings, *jobs: str, reading: bool = False) -> Iterator["Install"]:
    """The install as it is once the jobs' locks are held."""
    require_manifest(settings)
    with working_on(settings, *jobs, reading=reading):
        install = open_install(settings)
        if install is None:
            raise DeltafinError(f"The install in {settings.root} has barely begun; {rerun_setup()} first.")
        with install.drives.watching():
            yield install


@contextlib.contextmanager
def working_on(settings: Settings, *jobs: str, reading: bool = False) -> Iterator[None]:
    """Wait for the jobs' locks, which the system frees when a process dies, and keep the machine awake.

    Work that is only `reading` goes ahead without the locks where it may not write them.
    """
    host.raise_open_file_limit()
    with host.keep_awake(), contextlib.ExitStack() as held:
        try:
            for lock in (FileLock(settings.meta_dir / f".{job}.lock") for job in jobs):
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    say(f"Another command is at work in {settings.root}; waiting for it to finish.")
                    held.enter_context(lock.acquire(poll_interval=0.2))
        except OSError as error:
            if not reading or error.errno not in filesystem.READ_ONLY:
                raise
            say(f"{settings.root} cannot be written to, so nothing that is found will be recorded there.")
        yield


def rest_name(shard: str) -> str:
    return f"shards/{shard}.rest"


def sums_name(shard: str) -> str:
    return f"shards/{shard}.sums"


def cut(path: Path, start: int, stop: int, most_bytes: int = PIECE_BYTES) -> list[Span]:
    return [Span(path, offset, min(most_bytes, stop - offset)) for offset in range(start, stop, most_bytes)]


def gaps(path: Path, size: int, spans: Iterable[Span]) -> list[Span]:
    """The bytes of a file that those spans leave out, in pieces."""
    pieces, end = [], 0
    for span in sorted(spans, key=lambda span: span.offset):
        pieces += cut(path, end, span.offset)
        end = span.offset + span.length
    return pieces + cut(path, end, size)


def span_of(stored: Stored) -> Span:
    return stored.span if isinstance(stored, Block) else stored


def adoption_stamp(path: Path) -> list[Any]:
    """The size, the time and a sample. Moving a file changes none of them, so it need not be read again."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, sample_file(path)]


class Part(NamedTuple):
    """A span of a shard: a block of a spine tensor, an expert, or some of the rest, which only its sha256 needs."""

    source: Span
    stored: Stored | None
    unit: int | None = None  # for a spine block
    expert: tuple[int, int] | None = None  # layer and expert

    @property
    def crc32c(self) -> int | None:
        """The checksum of the stored bytes as the shard has them, that is, unpacked."""
        if isinstance(self.stored, Block):
            return self.stored.released_crc32c
        return self.stored.crc32c if self.stored else None


def parts_digest(parts: list[Part]) -> str:
    """A digest of the parts' checksums. While it stays the same, a shard need not be hashed again."""
    return digest([part.crc32c for part in parts])


class Install:
    """The files of an install. Pass `config` while the metadata is unfinished, since it cannot be loaded yet."""

    def __init__(
        self, settings: Settings, manifest: Manifest, drives: Drives, config: ModelConfig | None = None
    ) -> None:
        self.settings = settings
        self.manifest = manifest
        self.drives = drives
        self.meta_dir = settings.meta_dir
        self.repair = f"run `{command_line('setup')} --verify`, then the same without --verify"
        if config is None:
            self.require_intact("config.json")
        self.config = config = config or ModelConfig.load(self.meta_dir)
        self.units = layout.units(config)
        self.spines = {
            kind: SpineStore(config, manifest.tag, drives.beside_spine(name)) for kind, name in SPINE_FOLDERS.items()
        }
        self.experts = ExpertStore(settings, config, manifest, drives, manifest.two_bit)
        self.layers_lock = self.meta_dir / "shards"  # a folder that every running model has a lock on
        self.vision_files = FileSet(drives.beside_spine(VISION_FOLDER), f"*.{manifest.tag}.safetensors")
        # The drafter has no tag, since it fits any K3 of its sizes.
        self.drafter_files = FileSet(drives.beside_spine(DRAFTER_FOLDER), "dspark.spine")

    def check_folder(self) -> None:
        """Raise if a folder that is read in place is no longer whole."""
        self.experts.check_gguf_files()

    # Reading

    @cached_property
    def library(self) -> native.Library:
        return native.load(self.settings)

    def crc32c(self, data: Any, start: int = 0) -> int:
        return self.library.crc32c(data, start)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.library.crc32c, self.repair)

    def read(self, stored: Stored, slot: Slot) -> memoryview:
        """The bytes, checked. Those of a packed block are unpacked, and so are as the source has them."""
        span = span_of(stored)
        data = slot.read(self.reader, span)
        if not (isinstance(stored, Block) and stored.format is Format.PACKED):
            return data
        unpacked = decode_block(self.library, stored, data)
        if self.crc32c(unpacked) != stored.released_crc32c:
            raise DeltafinError(f"{span.path} is damaged (wrong weights at byte {span.offset:,}); {self.repair}.")
        return unpacked.data

    def sum_file(
        self, path: Path, spans: list[Span], on_bytes: Callable[[int], object] = ignore, hashes: bool = True
    ) -> tuple[str, dict[int, int]]:
        """Read a file once, in order. Returns its sha256, and the checksum of each of those spans by its offset."""
        checksums = {}

        def read(span: Span, slot: Slot) -> memoryview:
            data = self.read(Span(path, span.offset, span.length), slot)
            checksums[span.offset] = self.crc32c(data)
            return data

        every = sorted(spans + gaps(path, path.stat().st_size, spans), key=lambda span: span.offset)
        return read_through(read, every, on_bytes, hashes), checksums

    # The metadata

    def save(self) -> None:
        self.manifest.save(self.settings)

    @contextlib.contextmanager
    def freeing_space(self) -> Iterator[None]:
        """Save the manifest before the block deletes files, and again afterwards in case the drive was too full."""
        with contextlib.suppress(OSError):
            self.save()
        yield
        self.save()

    def record_file(self, name: str) -> None:
        """Put the hash of a file under k3-meta in the manifest."""
        self.manifest.files[name] = file_digest(self.meta_dir / name) or ""

    def is_intact(self, name: str) -> bool:
        return name in self.manifest.files and file_digest(self.meta_dir / name) == self.manifest.files[name]

    def require_intact(self, name: str) -> None:
        path = self.meta_dir / name
        if name in self.manifest.files and not self.is_intact(name):
            raise DeltafinError(f"{path} is {'damaged' if path.exists() else 'missing'}; {rerun_setup()}.")

    @cached_property
    def shards(self) -> list[ShardMap]:
        self.require_intact(LAYOUT_NAME)
        return list(map(ShardMap.from_json, read_record(self.meta_dir / LAYOUT_NAME, rerun_setup())["shards"]))

    @cached_property
    def shard_of_layer(self) -> dict[int, ShardMap]:
        return {layer: shard for shard in self.shards for layer in shard.experts}

    # The spine

    def source_tensors(self, unit: int) -> list[StoredTensor]:
        """The unit's tensors as they lie in the shards."""
        return [self._source_tensors[spec.name] for spec in layout.unit_specs(self.config, unit)]

    @cached_property
    def _source_tensors(self) -> dict[str, StoredTensor]:
        return {tensor.spec.name: tensor for shard in self.shards for _, tensor in shard.spine_tensors(self.config)}

    def tensors(self, kind: SpineKind, unit: int) -> list[StoredTensor] | None:
        """None if the unit is missing, or was converted from bytes that have been repaired since."""
        if kind is SpineKind.BF16:
            return self._bf16_tensors(unit)
        if (file := self.spines[kind].open(unit)) is None:
            return None
        source = self.exact_tensors(unit) if kind.is_lossy else self._bf16_tensors(unit)
        return None if source and file.table["made_from"] != checksum_digest(source) else file.tensors

    def exact_tensors(self, unit: int) -> list[StoredTensor] | None:
        """The unit with its released values: in bf16, or else packed."""
        return self._bf16_tensors(unit) or self.tensors(SpineKind.PACKED, unit)

    def _bf16_tensors(self, unit: int) -> list[StoredTensor] | None:
        file = self.spines[SpineKind.BF16].open(unit)
        return file.tensors if file else None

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

    @property
    def exact_spine(self) -> SpineKind:
        """The kind of spine that is meant to hold the released values."""
        return SpineKind.PACKED if self.does_without_bf16 else SpineKind.BF16

    # The experts

    def with_layers(self, two_bit: Mapping[int, TwoBitLayer]) -> Self:
        """The same install, seen as if just those layers had 2-bit experts."""
        seen = copy.copy(self)
        seen.experts = ExpertStore(self.settings, self.config, self.manifest, self.drives, two_bit)
        return seen

    @property
    def next_experts(self) -> ExpertStore:
        """The experts as they will be once a change of 2-bit layers is finished."""
        return self.with_layers(self.manifest.two_bit_wanted).experts

    def stored_layers(self) -> list[tuple[ExpertStore, int]]:
        """Each layer with its store, and again with that of its new experts if it is being changed."""
        now, later, layers = self.experts, self.next_experts, self.config.moe_layers
        return [(now, n) for n in layers] + [(later, n) for n in layers if later.folder_name(n) != now.folder_name(n)]

    def own_experts(self, layer: int) -> frozenset[int]:
        """The experts of the install's share, whether or not they are on disk."""
        return self.manifest.share.experts(self.config, layer)

    def locate_expert(self, layer: int, expert: int) -> Span | None:
        return (self.experts.locate if layer in self.experts.two_bit else self.locate_released)(layer, expert)

    def locate_released(self, layer: int, expert: int) -> Span | None:
        """The expert as its shard has it, which a layer of 2-bit experts does not keep."""
        return None if layer in self.experts.two_bit else self.experts.locate(layer, expert)

    def released_source(self, layer: int, expert: int) -> Span:
        shard = self.shard_of_layer[layer]
        return Span(Path(shard.name), shard.experts[layer][expert], self.experts.released.nbytes)

    def expert_source(self, layer: int, expert: int) -> Span:
        """Where the expert is downloaded from: its shard, or three runs of the GGUF files."""
        two_bit = self.experts.two_bit.get(layer)
        return Span.joining(two_bit.spans(self.config, expert)) if two_bit else self.released_source(layer, expert)

    # The shards

    def rest_of(self, shard: ShardMap) -> list[Span]:
        """What no loader reads: first the header, and then A_log's padding and unused tensors."""
        start = Span(path := Path(shard.name), 0, shard.data_offset)
        tensors = [Span(path, tensor.offset, tensor.nbytes) for _, tensor in shard.spine_tensors(self.config)]
        experts = [Span(path, *run) for run in shard.expert_runs(self.config).values()]
        return [start, *gaps(path, shard.size, [start, *tensors, *experts])]

    def _stored_rest(self, shard: ShardMap, rest: list[Span]) -> list[Span]:
        starts = accumulate((span.length for span in rest), initial=0)
        path = self.meta_dir / rest_name(shard.name)
        return [Span(path, start, span.length) for start, span in zip(starts, rest, strict=False)]

    def parts(self, shard: ShardMap) -> list[Part]:
        """Every byte of the shard once, in order."""
        for layer in shard.experts:
            self.experts.held(layer)  # refreshes the listing that `locate_released` uses
        path, rest, sources = Path(shard.name), self.rest_of(shard), list(shard.spine_tensors(self.config))
        parts = [Part(*pair) for pair in zip(rest, self._stored_rest(shard, rest), strict=True)]
        stored = {t.spec.name: t for unit in dict(sources) for t in self.exact_tensors(unit) or []}
        for unit, source in sources:
            for block in stored.get(source.spec.name, source).blocks:
                span = Span(path, source.offset + block.first_row * source.row_bytes, block.released_bytes)
                parts.append(Part(span, block if source.spec.name in stored else None, unit))
        for expert, run in shard.expert_runs(self.config).items():
            parts.append(Part(Span(path, *run), self.locate_released(*expert), expert=expert))
        return sorted(parts, key=lambda part: part.source.offset)

    # Moving

    def misplaced(self) -> list[tuple[Path, Path]]:
        """Each file that is not where K3_SPINE_DIR and K3_EXPERT_DIRS now want it, with its right folder."""
        file_sets = *self.spines.values(), self.vision_files, self.drafter_files
        moves = [(path, home) for each in file_sets for path in each.find() if path.parent != (home := each.folders[0])]
        for store, layer in self.stored_layers():
            homes = [store.home(layer, index) for index in range(len(self.drives.expert_dirs))]
            files = [(file, homes[file.expert % len(homes)]) for file in store.files(layer)]
            moves += [(file.path, home) for file, home in files if file.folder != home]
        return moves

    def move_into_place(self) -> None:
        """Damaged files and the pieces of downloads are not worth moving, and are deleted."""
        moves = self.misplaced()
        sources = {path.parent for path, _ in moves}  # an expert's is its layer's, and the lock is on the one above
        # A model that starts from here on knows the new folders, so only those that run already stand in the way.
        filesystem.exclude_users(each if each.name.startswith("k3-") else each.parent for each in sources).close()
        self.drives.move(moves)
        drafter = self.drafter_files
        if not drafter.paths() and any(drafter.find(".*")):
            # It is unfinished or damaged. An empty folder of pieces tells the next setup that it is still wanted.
            self.drives.make_folder(drafter.folders[0] / (drafter.pattern + PIECES))
        for files in (self.vision_files, drafter):
            files.drop_unfinished(keep_at_home=True)
        if self.manifest.former_dirs and all(map(self.drives.is_there, self.manifest.former_dirs)):
            self.manifest.former_dirs = []
            self.save()


class AdoptedInstall(Install):
    """The weights stay in the user's folder; their checksums, and any converted spine, are under the root."""

    does_without_bf16 = False

    def __init__(
        self, settings: Settings, manifest: Manifest, drives: Drives, config: ModelConfig | None = None
    ) -> None:
        super().__init__(settings, manifest, drives, config)
        assert manifest.folder is not None
        self.folder = manifest.folder
        if not manifest.has_two_bit:  # with 2-bit layers, a damaged file may lie elsewhere
            self.repair = f"check the drive, or download that file into {self.folder} again"
        self._shard_sums: dict[str, dict[str, Any]] = {}

    def check_folder(self) -> None:
        super().check_folder()
        adopted = self.manifest.shards
        if not any((self.folder / name).exists() for name in adopted):
            raise DeltafinError(
                f"The volume with {self.folder} is not there; reconnect it, or, if the folder has moved, "
                f"run `{command_line('setup')} --from` with its new place."
            )
        downloads.require_files(self.config, self.folder, adopted)
        if resized := [name for name in adopted if (self.folder / name).stat().st_size != adopted[name].size]:
            raise downloads.incomplete(self.config, self.folder, resized, "of another size than when adopted")

    def locate_released(self, layer: int, expert: int) -> Span:
        shard = self.shard_of_layer[layer]
        checksum = self._sums(shard.name)["experts"][str(layer)][expert]
        return Span(self.folder / shard.name, shard.experts[layer][expert], self.experts.released.nbytes, checksum)

    def _bf16_tensors(self, unit: int) -> list[StoredTensor]:
        tensors = []
        for source in self.source_tensors(unit):
            block_rows, checksums = self._sums(source.path.name)["tensors"][source.spec.name]
            tensors.append(replace(source, path=self.folder / source.path, block_rows=block_rows, checksums=checksums))
        return tensors

    def _stored_rest(self, shard: ShardMap, rest: list[Span]) -> list[Span]:
        pairs = zip(rest, self._sums(shard.name)["rest"], strict=True)
        return [replace(span, path=self.folder / shard.name, crc32c=checksum) for span, checksum in pairs]

    def _sums(self, shard: str) -> dict[str, Any]:
        if shard not in self._shard_sums:
            self.require_intact(sums_name(shard))
            self._shard_sums[shard] = read_record(self.meta_dir / sums_name(shard), rerun_setup())["sums"]
        return self._shard_sums[shard]
