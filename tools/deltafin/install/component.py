"""What the components of an install have in common: each is planned, fetched, verified, reported and removed.

The components are the metadata, the spine, the experts, the vision weights and the drafter. `plan.py` lists them.
"""

import contextlib
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, Literal

from tqdm import tqdm

from deltafin import host
from deltafin.checkpoint.two_bit import only_for_k3
from deltafin.checkpoint.weights import Span
from deltafin.console import no_progress, progress, size
from deltafin.errors import DeltafinError
from deltafin.files import WriteBatch
from deltafin.install import filesystem
from deltafin.install.expert_files import CACHED, LOW_DISK_BYTES
from deltafin.install.manifest import FULL, STREAM, Manifest, ShardRecord, digest
from deltafin.install.pipeline import CONNECTIONS, Slot, already_stored, in_order, read_through
from deltafin.install.remote import Remote, gguf_remote, source_address
from deltafin.install.shares import WHOLE, Share
from deltafin.install.spine_file import SpineFile
from deltafin.install.store import Install, Stored, span_of
from deltafin.settings import GB, Settings, SpineKind

DEFAULT_KEEP_FREE = 100 * GB
TIGHT_KEEP_FREE = LOW_DISK_BYTES  # the default where 2-bit experts would not fit otherwise, as on a 1 TB drive
NO_SHA256 = "shards have no published sha256"

Read = Callable[[Slot], memoryview]


@dataclass(frozen=True)
class SetupOptions:
    """What the user asked for."""

    mode: str | None = None  # None: as recorded, or else by the free space
    layers: Collection[int] | None = None  # only the experts of these, in an install that stays streaming
    keep_free: int | None = None  # None: the default, which the plan may lower
    meta_only: bool = False
    release: str | None = None  # None: as installed, or else the default
    share: Share | None = None  # None: as recorded
    worker: bool | None = None  # None: as recorded
    drafter: bool = False
    folder: Path | None = None  # a download to adopt
    shows_plan: bool = True  # False if the caller shows one of its own, to which setup then adds nothing
    two_bit: Collection[int] | Literal["all"] | None = None  # just these layers get 2-bit experts; None: as recorded
    two_bit_from: Path | None = None  # GGUF files to read those from, in place
    confirm: Callable[[int], object] | None = None  # given the bytes that new layers would delete, it may raise

    @property
    def names_two_bit(self) -> bool:
        return (self.two_bit, self.two_bit_from) != (None, None)

    @property
    def names_weights(self) -> bool:
        """Whether any option says which of the model's weights to hold."""
        return (self.mode, self.layers, self.share, self.worker) != (None,) * 4

    def applied_to(self, manifest: Manifest) -> Manifest:
        """A copy of the manifest with these options in it. Its mode is None if that is left to the free space."""
        share, worker = self.share or manifest.share, manifest.worker if self.worker is None else self.worker
        if worker and self.mode == STREAM:
            raise DeltafinError(
                "A worker serves only the experts that it holds; leave out --stream, or add --no-worker."
            )
        if worker and self.drafter:
            raise DeltafinError("A worker has no use for the drafter; install it on the head, or add --no-worker.")
        if (self.two_bit or self.two_bit_from) and self.release and self.release != "k3":
            raise DeltafinError(only_for_k3(self.release))
        # A share streams only if --stream was given for it, or for the share that it replaces.
        keeps_mode = self.share is None or WHOLE not in (share, manifest.share)
        is_full = worker or not keeps_mode or (manifest.mode is None and share != WHOLE)
        return replace(manifest, mode=self.mode or (FULL if is_full else manifest.mode), share=share, worker=worker)


class SetupJob(contextlib.ExitStack):
    """One run of setup, as the components see it. Leaving it closes its connections."""

    def __init__(self, settings: Settings, manifest: Manifest, options: SetupOptions) -> None:
        super().__init__()
        self.options = options
        self.target_manifest = options.applied_to(manifest)
        self.layers: Collection[int] = ()  # whose experts to fetch
        self.keep_free = DEFAULT_KEEP_FREE if options.keep_free is None else options.keep_free
        self.bar = no_progress()  # the progress of the component that is being fetched
        self._settings, self._manifest = settings, manifest

    @cached_property
    def remote(self) -> Remote:
        address = source_address(self._settings, self._manifest, self.options.release)
        return self.enter_context(Remote(self._settings, self._manifest, address))

    @cached_property
    def gguf(self) -> Remote:
        """The source of the 2-bit experts. It is held to the target's files, so use it only once those are chosen."""
        return self.enter_context(gguf_remote(self._settings, self.target_manifest))

    @property
    def changes_layers(self) -> bool:
        """Whether this run makes layers 2-bit or exact. A fetch of some layers leaves an unfinished change as it is."""
        return self.target_manifest.two_bit_next is not None and self.options.layers is None

    def fetch(self, source: Span, slot: Slot) -> memoryview:
        return self.remote.fetch(source, slot, self.bar.update)

    def require_room(self, folder: Path, nbytes: int) -> None:
        filesystem.require_room(folder, nbytes, self.keep_free)


@dataclass
class Need:
    """What one component still takes, in bytes."""

    download: int = 0
    disk: Counter[Path] = field(default_factory=Counter)  # the most that it writes to each drive's folder
    later: Counter[Path] = field(default_factory=Counter)  # for the int8 spine and a working cache, less what it frees
    deleted: int = 0
    name: str | None = None  # if the plan is to list it by itself
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Portion:
    """How much of something is present."""

    count: int
    total: int
    bytes: int
    missing_bytes: int = 0

    @property
    def complete(self) -> bool:
        return self.count == self.total


class Holdings:
    """What an install has on disk. Each component fills in its own fields, and adds its rows for --status."""

    rows: dict[str, str]
    spines: dict[SpineKind, Portion]
    spine_download_bytes: int  # what setup would fetch, which is nothing for a unit that is packed
    experts: Portion
    own_experts: Portion  # those of its share
    vision_bytes = vision_missing_bytes = 0  # both stay 0 if the checkpoint has no tower
    drafter_bytes = 0
    drafter_is_unfinished = False


@dataclass
class Verification:
    """One run of --verify: the components read their files through it, and it collects the findings."""

    install: Install
    bar: tqdm = field(default_factory=no_progress)
    damaged: set[Path] = field(default_factory=set)  # to be set aside at the end
    problems: list[str] = field(default_factory=list)
    bytes_read: int = 0
    shards_matched: int = 0  # against the source's sha256
    unmatched: Counter[str] = field(default_factory=Counter)  # what has only the install's own checksums, by cause
    bytes_unmatched: int = 0
    read_only: bool = False  # damaged files could not be set aside
    notes: list[str] = field(default_factory=list)  # remarks that are not problems

    def summary(self) -> str:
        """For an install with no problems."""
        checked = f"{size(self.bytes_read)} match their checksums, and {self.shards_matched} shards match the source's"
        if not self.unmatched:
            return f"All is well: {checked} sha256."
        because = " and ".join(f"{count} {cause}" for cause, count in self.unmatched.items())
        return (
            f"Nothing has changed since it was stored: {checked} sha256. "
            f"{size(self.bytes_unmatched)} could not be checked against the source, because {because}."
        )

    def count_unmatched(self, cause: str, nbytes: int) -> None:
        self.unmatched[cause] += 1
        self.bytes_unmatched += nbytes

    def report(self, path: Path, problem: str | None = None) -> None:
        self.problems.append(f"{path} {problem or ('is damaged' if path.exists() else 'is missing')}.")

    def report_damage(self, path: Path, problem: str) -> None:
        if path not in self.damaged:
            self.damaged.add(path)
            self.report(path, problem)

    def read(self, items: Sequence[Stored], sha256: str | None = None) -> bool | None:
        """Read them, and say whether together they have that hash. None if one was damaged or had gone."""
        failed: list[Span] = []

        def read(stored: Stored, slot: Slot) -> memoryview:
            span = span_of(stored)
            self.bar.update(span.length if span.crc32c is not None else 0)  # its total leaves out headers
            try:
                return self.install.read(stored, slot)
            except DeltafinError:
                failed.append(span)
                return memoryview(b"")

        found = read_through(read, items, hashes=sha256 is not None)
        self.bytes_read += sum(span_of(stored).length for stored in items)
        for span in sorted(failed, key=lambda span: (span.path, span.offset)):
            if span.path.exists():
                self.report_damage(span.path, f"is damaged in the {span.length:,} bytes from {span.offset:,}")
            elif span.path.suffix != f".{CACHED}":  # a generation may evict those
                self.report(span.path, "vanished before it was read; check the drive, and verify again")
        return None if failed else sha256 in (None, found)

    def check_file(self, path: Path, file: SpineFile | None, read_blocks: bool = True) -> None:
        """Check a file in the spine's format. `file` is None if it could not be opened."""
        if file is None:
            return self.report_damage(path, "is cut short, or its table is damaged")
        if read_blocks:
            self.read([block for tensor in file.tensors for block in tensor.blocks])
        if not file.padding_is_clean():
            self.report_damage(file.path, "is damaged between two tensors")


class Component(ABC):
    """One part of an install. Each method looks at the disk anew, since other processes may change it."""

    title: ClassVar[str]  # of its progress bar
    removable: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # the names that --remove takes, with the locks to hold

    def __init__(self, install: Install) -> None:
        self.install = install

    def tidy(self) -> None:  # noqa: B027
        """Clear up after a killed run. Setup calls this before it plans."""

    @abstractmethod
    def plan(self, job: SetupJob) -> Need:
        """What `fetch` would take. This writes nothing, and raises if the source has something unusable."""

    @abstractmethod
    def fetch(self, job: SetupJob) -> None:
        """Get whatever is missing or was set aside. A kill at any point loses only the files in flight."""

    @abstractmethod
    def verify(self, verification: Verification) -> None:
        """Read everything again, and report what is damaged or missing."""

    @abstractmethod
    def status(self, holdings: Holdings) -> None:
        """Say what is on disk, from listings and tables alone. No weight is read."""

    def remove(self, part: str, layers: Collection[int] | None) -> int:
        """Delete a part named in `removable`, unless a running model reads it. Returns the number of bytes freed."""
        raise KeyError(part)

    def _refuse_adopted(self, what: str, fix: str = "delete that folder yourself if you no longer need it") -> None:
        if folder := self.install.manifest.folder:
            raise DeltafinError(f"{what} in the shards of {folder}, which Deltafin never writes to; {fix}.")

    @contextlib.contextmanager
    def _fetch_pieces(
        self,
        job: SetupJob,
        remote: Remote,
        file: ShardRecord,
        pieces: list[Span],
        folder: Path,
        gap_fillers: Callable[[], Iterable[dict[int, Read]]] = lambda: [{}],
    ) -> Iterator[dict[Span, Span]]:
        """Yield where those pieces of a file are stored, once they match its sha256, and then delete them.

        Each is a file in `folder`, named for its checksum, so nothing is lost by stopping. If the pieces leave gaps,
        `gap_fillers` gives ways to read those by offset, which are tried in turn for the hash.
        """
        install, name = self.install, str(pieces[0].path)
        key = digest([file.size, file.sha256 or file.sample])[:12]  # so that another file's pieces are not taken

        def obtain(piece: Span, slot: Slot) -> Span:
            stem = f"{key}.{piece.offset}+{piece.length}"
            with contextlib.suppress(KeyError, ValueError, DeltafinError):
                span = Span(folder / f"{stem}.{checksums[stem]}", 0, piece.length, int(checksums[stem], 16))
                install.read(span, slot)
                return span
            job.require_room(folder, piece.length)
            checksum = install.crc32c(data := remote.fetch(piece, slot, job.bar.update))
            span = Span(folder / f"{stem}.{checksum:08x}", 0, piece.length, checksum)
            with batch.write(span.path) as output:
                host.write_uncached(output.fileno(), data)
            return span

        def matches(filler: dict[int, Read]) -> bool:
            reads = filler | {piece.offset: partial(install.read, span) for piece, span in stored.items()}
            with progress(f"Checking {name}", file.size, delay=1.0, leave=False) as bar:
                found = read_through(lambda at, slot: reads[at](slot), sorted(reads), bar.update, width=CONNECTIONS)
            return found == file.sha256

        for _ in remote.attempts(name):
            install.drives.make_folder(folder)
            host.exclude_from_backups(folder.parent)
            filesystem.remove_leftovers(folder)
            checksums = dict(each.rpartition(".")[::2] for each in filesystem.names_in(folder))
            with WriteBatch() as batch, in_order(obtain, pieces, CONNECTIONS, already_stored) as results:
                stored = dict(zip(pieces, results, strict=True))
            if file.sha256 is None or any(map(matches, gap_fillers())):
                break
            shutil.rmtree(folder, ignore_errors=True)
        yield stored
        shutil.rmtree(folder, ignore_errors=True)
        remote.discard_whole(name)
