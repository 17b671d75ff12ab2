"""Reading everything again. A damaged file is set aside under another name, which makes the next setup fetch it."""

import contextlib
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.weights import Span
from deltafin.console import progress, size
from deltafin.errors import DeltafinError
from deltafin.install import experts, locks, pieces, records, spine
from deltafin.install.manifest import FULL
from deltafin.install.pipeline import DISK_READERS, Slot, in_order
from deltafin.install.shards import Part
from deltafin.install.status import install_status
from deltafin.install.store import LAYOUT_NAME, AdoptedInstall, Install, locked_install, rerun_setup
from deltafin.settings import Settings
from deltafin.spines import SpineKind


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    bytes_read: int = 0
    shards_matched: int = 0  # against the source's sha256
    shards_without_sha256: int = 0
    shards_in_part: int = 0  # not all here, as in a streaming install, so their sha256 cannot be computed
    bytes_unmatched: int = 0  # of those two kinds of shard: checked only against the install's own checksums
    adopted: bool = False
    read_only: bool = False  # damaged files could not be set aside
    notes: list[str] = field(default_factory=list)  # what is worth knowing, and no problem

    def summary(self) -> str:
        """For an install with no problems."""
        checked = f"{size(self.bytes_read)} match their checksums"
        matched = f"{self.shards_matched} shards match the source's sha256"
        causes = {"have no published sha256": self.shards_without_sha256, "are not all here": self.shards_in_part}
        if not any(causes.values()):
            return f"All is well: {checked}, and {matched}."
        because = " and ".join(f"{count} shards {cause}" for cause, count in causes.items() if count)
        return (
            f"Nothing has changed since it was stored: {checked}, and {matched}. "
            f"{size(self.bytes_unmatched)} could not be checked against the source, because {because}."
        )


def seal(parts: list[Part]) -> str:
    """A digest of the parts' checksums. While it stays the same, a shard need not be hashed again."""
    return records.digest([part.crc32c for part in parts])


def set_aside(install: Install, path: Path) -> None:
    """Rename a damaged file of weights, so that it counts as missing.

    Other files are left as they are: setup always hashes the metadata, and an adopted folder is never written to.
    """
    with contextlib.suppress(FileNotFoundError):
        spines = [folder for store in install.spines.values() for folder in store.folders]
        if path.parent in (*spines, *install.vision.folders, *install.drafter.folders):
            path.replace(path.with_name(path.name + spine.DAMAGED))
        elif path.parent.parent in install.drives.expert_folders():
            path.replace(path.with_suffix(f".{experts.DAMAGED}"))


def verify(settings: Settings) -> Findings:
    with locked_install(settings, locks.DOWNLOAD, locks.CONVERT, reading=True) as install:
        return _Verification(install).run()


class _Verification:
    def __init__(self, install: Install) -> None:
        self._install = install
        self._findings = Findings(adopted=isinstance(install, AdoptedInstall))
        self._damaged: set[Path] = set()
        self._bar = tqdm(disable=True)

    def run(self) -> Findings:
        install, folder = self._install, self._install.settings.meta_dir
        if isinstance(install, AdoptedInstall):
            install.check_folder()
        broken = [name for name, sha in install.manifest.files.items() if records.file_digest(folder / name) != sha]
        for name in broken:
            self._report(folder / name, "is damaged" if (folder / name).exists() else "is missing")
        if LAYOUT_NAME in broken or (broken and self._findings.adopted):
            self._findings.problems.append("The weights cannot be checked until that is mended.")
            return self._findings
        self._report_absent()
        with progress("Verifying", install_status(install).weight_bytes) as self._bar:
            for shard in install.shards:
                self._check_shard(shard)
            for unit in install.units:
                self._check_spine_files(unit)
            self._check_vision()
            self._check_drafter()
        install.drives.check()  # if a drive has gone, say that, and do not mark its files as damaged
        for path in self._damaged:
            try:
                set_aside(install, path)
            except OSError as error:
                if error.errno not in locks.READ_ONLY:
                    raise
                self._findings.read_only = True
        return self._findings

    def _report_absent(self) -> None:
        install = self._install
        needs_spine = install.manifest.mode and not (self._findings.adopted or install.manifest.worker)
        exact = install.spines[SpineKind.PACKED if install.does_without_bf16 else SpineKind.BF16]
        for unit in install.units:
            for store in install.spines.values():
                for path in store.paths(unit, spine.DAMAGED):
                    self._report(path, "was found damaged before")
            if needs_spine and not exact.has_file(unit):
                self._report(exact.folders[0] / exact.name(unit), "is missing")
        for layer in install.config.moe_layers:
            files, usable = install.experts.files(layer), install.experts.listing(layer)
            for file in files:
                if file.expert not in usable:
                    self._report(file.path, f"(expert {file.expert} of layer {layer}) was found damaged before")
            lacking = sorted(install.manifest.share.experts(install.config, layer) - {file.expert for file in files})
            if lacking and install.manifest.mode == FULL:
                named = ", ".join(map(str, lacking[:8])) + (f" and {len(lacking) - 8} more" if lacking[8:] else "")
                self._report(install.experts.home(layer, lacking[0]), f"lacks experts of layer {layer}: {named}")

    def _check_shard(self, shard: ShardMap) -> None:
        install, record = self._install, self._install.manifest.shards[shard.name]
        parts = install.parts(shard)
        for part in parts:
            if part.expert and part.span and not self._findings.adopted:
                with contextlib.suppress(FileNotFoundError):
                    if part.span.path.stat().st_size != part.length:
                        self._report_damage(part.span.path, "has the wrong size")
        stored = [part for part in parts if part.span]
        spans = [part.span for part in parts if part.span]
        can_match = record.sha256 is not None and len(spans) == len(parts)
        if not can_match:
            self._findings.shards_without_sha256 += record.sha256 is None
            self._findings.shards_in_part += record.sha256 is not None
            self._findings.bytes_unmatched += sum(span.length for span in spans)
        sha256 = self._read(stored, hashing=can_match)
        rest_is_suspect = any(str(spans[0].path) in problem for problem in self._findings.problems)
        if sha256 is not None and not rest_is_suspect:
            record.failed = sha256 != record.sha256
            record.seal = None if record.failed else seal(parts)
            self._findings.shards_matched += not record.failed
            with contextlib.suppress(OSError):  # a read-only drive can still be verified
                install.manifest.save(install.settings)
        if record.failed:
            self._findings.problems.append(f"{shard.name} does not match the source's sha256.")

    def _check_spine_files(self, unit: int) -> None:
        read_with_shards = {tensor.path for tensor in self._install.exact_tensors(unit) or []}
        for store in self._install.spines.values():
            file = store.open(unit)
            if file is None:
                for path in store.paths(unit):
                    self._report_damage(path, "is cut short, or its table is damaged")
                continue
            self._check_file(file, is_read=file.path in read_with_shards)

    def _check_file(self, file: spine.SpineFile, is_read: bool = False) -> None:
        if not is_read:
            blocks = [block for tensor in file.tensors for block in tensor.blocks]
            self._read([Part(0, block.released_bytes, block.span, block=block) for block in blocks], hashing=False)
        if not spine.padding_is_clean(file):
            self._report_damage(file.path, "is damaged between two tensors")

    def _check_vision(self) -> None:
        """An install that never had the vision weights is intact without them."""
        store, findings = self._install.vision, self._findings
        record = store.record(on_damage=lambda: self._report(store.record_path, "is damaged"))
        if record is None:
            if store.missing_bytes() and not self._install.manifest.worker:
                findings.notes.append(f"It has no vision weights yet; to use pictures, {rerun_setup()}.")
            return
        if not store.has_preprocessor(record):
            self._report(store.preprocessor_path, "is damaged" if store.preprocessor_path.exists() else "is missing")
        for name, shard in record.shards.items():
            path = store.path(name)
            if not path.exists():
                self._report(
                    path, "was found damaged before" if store.path(name, spine.DAMAGED).exists() else "is missing"
                )
                continue
            parts = [Part(*run, Span(path, *run)) for run in pieces.cut(0, shard.size)]
            if not store.has_shard(name, shard) or self._read(parts, hashing=True) != shard.sha256:
                self._report_damage(path, "is damaged")
            self._bar.update(shard.size)
            findings.shards_matched += shard.is_published
            findings.shards_without_sha256 += not shard.is_published
            findings.bytes_unmatched += 0 if shard.is_published else shard.size

    def _check_drafter(self) -> None:
        store = self._install.drafter
        if file := store.open():
            self._check_file(file)
            origin = "matched the source's sha256" if file.made_from else "had no sha256 to match"
            self._findings.notes.append(f"The drafter is stored in int8, and its download {origin}.")
        elif store.path().exists():
            self._report_damage(store.path(), "is cut short, or its table is damaged")
        elif store.is_unfinished:
            was_damaged = store.path(spine.DAMAGED).exists()
            self._report(store.path(), "was found damaged before" if was_damaged else "is unfinished")

    def _read(self, parts: list[Part], hashing: bool) -> str | None:
        """The sha256 of those stored parts, if it is wanted and all are good."""

        def read(part: Part, slot: Slot) -> memoryview | None:
            try:
                return self._install.read_part(part, slot)
            except DeltafinError:
                return None

        digest, spans = hashlib.sha256(), [part.span for part in parts if part.span]
        with in_order(read, parts, DISK_READERS) as results:
            for span, data in zip(spans, results, strict=True):
                hashing = hashing and data is not None
                if data is None and span.path.exists():
                    self._report_damage(span.path, f"is damaged in the {span.length:,} bytes from {span.offset:,}")
                elif data is None and span.path.suffix != f".{experts.CACHED}":  # a generation may evict those
                    self._report(span.path, "vanished before it was read; check the drive, and verify again")
                elif data is not None and hashing:
                    digest.update(data)
                self._findings.bytes_read += span.length
                self._bar.update(span.length if span.crc32c is not None else 0)  # the total leaves out headers
        return digest.hexdigest() if hashing else None

    def _report_damage(self, path: Path, problem: str) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self._report(path, problem)

    def _report(self, path: Path, problem: str) -> None:
        self._findings.problems.append(f"{path} {problem}.")
