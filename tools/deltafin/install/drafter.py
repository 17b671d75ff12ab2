"""The drafter of an install, or of a folder. Either is stored in int8, as one file in the spine's format.

Its download leaves out its copy of K3's embedding. The source has a sha256 only for the whole file, so the install's
own embedding takes the copy's place in that hash.
"""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from deltafin import host
from deltafin.checkpoint import downloads, header, layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import (
    CONFIG_NAME,
    DRAFTER_RELEASE,
    SHA256,
    WEIGHTS_NAME,
    DrafterConfig,
    check_names,
    drafter_specs,
)
from deltafin.checkpoint.header import Header
from deltafin.checkpoint.releases import RELEASES
from deltafin.checkpoint.weights import DrafterWeights, Span, StoredTensor, sample_file
from deltafin.console import progress, say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, make_folder, parse_json_object, read_json_object
from deltafin.hub.client import RangesIgnored, Unavailable
from deltafin.install import filesystem
from deltafin.install.component import Component, Holdings, Need, Read, SetupJob, Verification
from deltafin.install.drives import DAMAGED, DRAFTER_FOLDER, PIECES, Drives, FileSet
from deltafin.install.manifest import Manifest, ShardRecord, digest
from deltafin.install.pipeline import Slot
from deltafin.install.remote import Remote, source_address
from deltafin.install.spine import converted, encoded_blocks
from deltafin.install.spine_file import SpineFile, SpineWriter, bytes_for, checksum_digest
from deltafin.install.store import CONVERT, DOWNLOAD, Install, gaps, working_on
from deltafin.settings import SpineKind, command_line

_WEIGHTS = Path(WEIGHTS_NAME)
_MOST_BLOCKS_IN_FLIGHT = 8  # about 40 MB each


class DrafterFile(SpineFile):
    """Its table has the config, and as "made_from" the sha256 that the download matched or the folder's identity."""

    @classmethod
    def load(cls, path: Path) -> Self | None:
        return cls.open(path, lambda table: drafter_specs(cls(path, [], table).config))

    @property
    def config(self) -> DrafterConfig:
        return DrafterConfig.parse(self.table["config"], f"The config in {self.path}")

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def weights(self, label: str, repair: str) -> DrafterWeights:
        identity = digest([repr(self.config), checksum_digest(self.tensors)])
        return DrafterWeights(self.config, {t.spec.name: t for t in self.tensors}, identity, label, repair)


class _Source:
    """The drafter at the model's host. Making this fetches its config and header, and refuses an unusable one."""

    def __init__(self, install: Install, job: SetupJob) -> None:
        settings, model = install.settings, install.config
        if model.release != "k3":
            raise DeltafinError(f"There is no drafter for {RELEASES[model.release].title} yet; leave --drafter out.")
        address = replace(source_address(settings, job.target_manifest), path=DRAFTER_RELEASE.path)
        self.remote = job.enter_context(Remote(settings, Manifest(), address))
        try:
            text, origin = self.remote.fetch_small(CONFIG_NAME), address.url(CONFIG_NAME)
        except Unavailable as refusal:
            raise DeltafinError(
                f"{address} does not serve the drafter ({refusal.status}); point K3_HF_HOST at a host that has "
                f"{DRAFTER_RELEASE.repository}, or download it yourself and name its folder in K3_DRAFTER."
            ) from None
        self._is_pinned = hashlib.sha256(text).hexdigest() == SHA256[CONFIG_NAME]
        self.document = parse_json_object(text, origin, "use another source")
        self.config = DrafterConfig.parse(self.document, origin)
        self.config.check_fits(model, address)
        with contextlib.suppress(RangesIgnored):  # then the header comes only with the whole file
            self.describe_weights()

    def describe_weights(self) -> tuple[ShardRecord, Span, list[StoredTensor]]:
        """The file, its header and its tensors."""
        remote, record = self.remote, self.remote.describe_shard(WEIGHTS_NAME)
        if self._is_pinned:  # the pinned config goes with the pinned weights, so their hash is known from any source
            if record.sha256 not in (None, SHA256[WEIGHTS_NAME]):
                raise DeltafinError(f"{remote.address} has other weights than the pinned drafter; use another source.")
            record.sha256 = SHA256[WEIGHTS_NAME]
        start, tensors = remote.fetch_header(WEIGHTS_NAME, record.size, partial(self.tensors, record.size), Slot())
        return record, Span(_WEIGHTS, 0, len(start)), tensors

    def tensors(self, file_size: int, header_json: bytes) -> list[StoredTensor]:
        return _released_tensors(self.config, Header(self.remote.address.url(WEIGHTS_NAME), header_json, file_size))


class DrafterComponent(Component):
    title = "Drafter"
    removable: ClassVar = {"drafter": (DOWNLOAD,)}

    def __init__(self, install: Install) -> None:
        super().__init__(install)
        self._files = install.drafter_files
        self._source: _Source | None = None  # set by `plan` if there is anything to fetch

    def open(self) -> DrafterFile | None:
        return DrafterFile.load(self._files.path())

    @property
    def is_unfinished(self) -> bool:
        """Whether a drafter was asked for, and has not arrived whole or has been damaged since."""
        return any(self._files.find("*")) and self.open() is None

    @property
    def source_config(self) -> DrafterConfig | None:
        """Of the drafter that `plan` found to fetch."""
        return self._source.config if self._source else None

    def tidy(self) -> None:
        if self.open():
            filesystem.remove_leftovers(self._files.folders[0], filesystem.ABANDONED_S)
            self._files.drop_unfinished()

    def plan(self, job: SetupJob) -> Need:
        """Plan the download if --drafter asks for it, or if an earlier one is unfinished or was found damaged."""
        is_resumed = self.is_unfinished and job.options.layers is None and job.options.folder is None
        if not (is_resumed or (job.options.drafter and not self.open())):
            return Need()
        self._source = self._source or _Source(self.install, job)
        return self.need(self._source.config)

    def need(self, config: DrafterConfig) -> Need:
        """What is left to fetch of a drafter with that config, and the room to convert it."""
        total = sum(StoredTensor.at(spec, Path(), 0).nbytes for spec in drafter_specs(config))
        left = max(0, total - filesystem.bytes_under(self._files.path(suffix=PIECES)))
        return Need(left, Counter({self.install.drives.spine_dir: left + stored_bytes(config)}), name="the drafter")

    def fetch(self, job: SetupJob) -> None:
        if (source := self._source) is None:
            return
        source.remote.whole_keep_free = job.keep_free
        record, start, tensors = source.describe_weights()
        if record.sha256 is None:
            warn(f"{source.remote.address.host} gives no sha256, so the drafter cannot be checked against it.")
        pieces = sorted([start, *(b.span for t in tensors for b in t.blocks)], key=lambda span: span.offset)
        fillers = partial(self._embeddings, source.remote, gaps(_WEIGHTS, record.size, pieces))
        with (
            self._fetch_pieces(job, source.remote, record, pieces, self._files.path(suffix=PIECES), fillers) as stored,
            working_on(self.install.settings, CONVERT),
        ):
            if record.sha256:  # place the tensors by the copy of the header that the hash covered
                text = bytes(self.install.read(stored[start], Slot()))[header.LENGTH_BYTES :]
                tensors = source.tensors(record.size, text)
            for leftover in self._files.folders[0].glob(f".{self._files.pattern}.*.tmp"):  # not a folder's conversion
                leftover.unlink()
            self._write(self._files.path(), source.document, tensors, record.sha256, stored)
        self.tidy()

    def verify(self, verification: Verification) -> None:
        path, file = self._files.path(), self.open()
        if path.exists():
            verification.check_file(path, file)
        elif self.is_unfinished:
            was_damaged = self._files.paths(suffix=DAMAGED)
            verification.report(path, "was found damaged before" if was_damaged else "is unfinished")
        if file:
            origin = "matched the source's sha256" if file.table["made_from"] else "had no sha256 to match"
            verification.notes.append(f"The drafter is stored in int8, and its download {origin}.")

    def status(self, holdings: Holdings) -> None:
        if file := self.open():
            holdings.drafter_bytes = file.nbytes
            holdings.rows["drafter"] = size(file.nbytes)
        elif self.is_unfinished:
            holdings.drafter_is_unfinished = True
            holdings.rows["drafter"] = f"unfinished: {command_line('setup')} --drafter"

    def remove(self, part: str, layers: Collection[int] | None) -> int:
        return remove_drafters(self.install.drives)

    def installed(self, user: object) -> DrafterWeights | None:
        """The installed drafter, kept for `user`, or None if there is none. Raises if it cannot be used."""
        if self.is_unfinished:
            raise DeltafinError(f"It is unfinished or damaged; run `{command_line('setup')} --drafter`.")
        if (file := self.open()) is None:
            return None
        file.config.check_fits(self.install.config, file.path)
        filesystem.hold_folders(user, [file.path.parent])
        repair = f"run `{command_line('setup')} --verify`, then with --drafter instead"
        return file.weights("the installed drafter", repair)

    def from_folder(self, folder: Path, user: object) -> DrafterWeights:
        """The folder's copy in int8, made again whenever the folder's files have changed, and kept for `user`."""
        released, root = open_drafter_folder(folder, self.install.config), self.install.settings.root
        folder = Path(released.label)
        path = root / DRAFTER_FOLDER / f"folder-{digest(str(folder.resolve()))[:16]}.spine"
        filesystem.hold_folders(user, [path.parent])
        file = DrafterFile.load(path)
        if file is None or file.table["made_from"] != released.identity:
            filesystem.refuse_unmounted(root)
            nbytes = stored_bytes(released.config)
            say(f"Storing the drafter of {folder} in int8, once: {size(nbytes)} in {path.parent}.")
            document = read_json_object(folder / CONFIG_NAME, header.REFETCH)
            self.install.repair = released.repair  # only the folder's file is read through this install
            try:
                make_folder(path.parent)
                filesystem.hold_folders(user, [path.parent])  # it may be new
                filesystem.remove_leftovers(path.parent, filesystem.ABANDONED_S)
                self._write(path, document, list(released.tensors.values()), released.identity, {})
            except OSError as error:
                raise DeltafinError(
                    f"Cannot write {path} ({error.strerror}); make DELTAFIN_ROOT writable, or set K3_DRAFTER=off."
                ) from None
            file = DrafterFile.load(path)
        assert file is not None
        return file.weights(released.label, f"delete {path}, which is then made again")

    def _embeddings(self, remote: Remote, left_out: list[Span]) -> Iterator[dict[int, Read]]:
        """Ways to read what the download left out: our embedding, and then the source's, since ours may be edited."""
        install, nbytes = self.install, sum(span.length for span in left_out)
        for ours in install.exact_tensors(layout.embedding_unit(install.config)) or []:
            released = ours.as_released()
            if nbytes == released.nbytes:
                start = left_out[0].offset
                yield {start + b.first_row * released.row_bytes: partial(install.read, b) for b in ours.blocks}
        if left_out:
            say(f"Fetching the drafter's embedding ({size(nbytes)}) only to check the rest, since ours did not match.")
        yield {span.offset: partial(remote.fetch, span) for span in left_out}

    def _write(
        self,
        path: Path,
        document: dict[str, Any],
        tensors: list[StoredTensor],
        made_from: str | None,
        pieces: dict[Span, Span],
    ) -> None:
        """Convert the released `tensors`. Their blocks are read from `pieces` or else from where they lie."""
        blocks = [(t, replace(block, span=pieces.get(block.span, block.span))) for t in tensors for block in t.blocks]
        host.exclude_from_backups(path.parent)
        filesystem.require_room(path.parent, stored_bytes(DrafterConfig.parse(document)))
        fix = "use an undamaged drafter, or set K3_DRAFTER=off"
        with (
            progress("Converting the drafter", sum(tensor.nbytes for tensor in tensors), delay=1.0) as bar,
            encoded_blocks(self.install, SpineKind.INT8, blocks, bar, fix, _MOST_BLOCKS_IN_FLIGHT) as results,
            atomic_write(path) as file,
        ):
            writer = SpineWriter(file, self.install.crc32c)
            for tensor in tensors:
                writer.add(converted(tensor, SpineKind.INT8), results)
            writer.finish(made_from, config=document)


def remove_drafters(drives: Drives) -> int:
    """Delete the installed drafter and the copies of folders, which a root with no install can have too."""
    folders = drives.beside_spine(DRAFTER_FOLDER)
    with filesystem.exclude_users(folders):
        return FileSet(folders, "*.spine").remove()


def stored_bytes(config: DrafterConfig) -> int:
    """A little more than the drafter's file takes."""
    return bytes_for([converted(StoredTensor.at(s, Path(), 0), SpineKind.INT8) for s in drafter_specs(config)]) + 4096


def open_drafter_folder(folder: Path, model: ModelConfig) -> DrafterWeights:
    """Open a folder's drafter as it was released, in bf16. It is read in place."""
    folder = downloads.find_snapshot(folder)
    path = folder / WEIGHTS_NAME
    if absent := [name for name in (CONFIG_NAME, WEIGHTS_NAME) if not (folder / name).is_file()]:
        raise DeltafinError(
            f"There is no drafter in {folder}, which has no {absent[0]}; "
            f"set K3_DRAFTER to auto, to off, or to a folder with {CONFIG_NAME} and {WEIGHTS_NAME}."
        )
    config = DrafterConfig.load(folder)
    config.check_fits(model, folder)
    downloads.require_files(model, folder, [WEIGHTS_NAME])
    tensors = {tensor.spec.name: tensor for tensor in _released_tensors(config, header.read_header(path), path)}
    identity = digest([repr(config), downloads.stamps(folder, [WEIGHTS_NAME]), sample_file(path)])
    return DrafterWeights(config, tensors, identity, str(folder), f"download {WEIGHTS_NAME} into {folder} again")


def _released_tensors(config: DrafterConfig, found: Header, path: Path = _WEIGHTS) -> list[StoredTensor]:
    check_names(config, found.entries, found.shard)
    return found.tensors(drafter_specs(config), path)
