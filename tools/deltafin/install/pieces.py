"""Downloading parts of one file so that nothing is lost by stopping: each piece is a file, named for its checksum."""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from deltafin.checkpoint.weights import Span
from deltafin.console import progress
from deltafin.errors import Cancelled, DeltafinError
from deltafin.files import WriteBatch
from deltafin.install import backups, filesystem, records
from deltafin.install.manifest import ShardRecord
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order
from deltafin.install.remote import Remote
from deltafin.install.store import Install

PIECE_BYTES = 16 << 20
ROUNDS = 3  # of downloading a file that does not match its sha256

Run = tuple[int, int]  # an offset and a length


def cut(start: int, stop: int) -> list[Run]:
    return [(offset, min(PIECE_BYTES, stop - offset)) for offset in range(start, stop, PIECE_BYTES)]


class Pieces:
    """Of the file `name` at `remote`, which `source` describes. They are kept in `folder`."""

    def __init__(self, install: Install, remote: Remote, name: str, source: ShardRecord, folder: Path) -> None:
        self._install = install
        self._remote = remote
        self._name = name
        self._folder = folder
        self._key = records.digest([source.size, source.sha256 or source.sample])[:12]  # another file's are not taken

    def fetch(self, runs: Iterable[Run], description: str, keep_free: int) -> dict[Run, Span]:
        """Where each run is stored, having fetched those that were missing or damaged."""
        install, runs = self._install, list(runs)
        install.drives.check()
        self._folder.parent.mkdir(exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        backups.exclude([self._folder.parent])
        filesystem.remove_leftovers(self._folder)
        checksums = dict(name.rpartition(".")[::2] for name in filesystem.names_in(self._folder))

        def obtain(run: Run, slot: Slot) -> Span:
            stem = f"{self._key}.{run[0]}+{run[1]}"
            with contextlib.suppress(KeyError, ValueError, DeltafinError):
                span = Span(self._folder / f"{stem}.{checksums[stem]}", 0, run[1], int(checksums[stem], 16))
                bar.update(len(slot.read(install.reader, span)))
                return span
            filesystem.require_room(self._folder, run[1], keep_free)
            self._remote.read(self._name, run[0], data := slot.take(run[1]), slot.cancel, bar.update)
            if slot.cancel.is_set():
                raise Cancelled
            checksum = install.crc32c(data)
            span = Span(self._folder / f"{stem}.{checksum:08x}", 0, run[1], checksum)
            with batch.write(span.path) as file:
                filesystem.write_uncached(file.fileno(), data)
            return span

        with (
            progress(description, sum(length for _, length in runs), smoothing=0.02) as bar,
            WriteBatch() as batch,
            in_order(obtain, runs, CONNECTIONS, lambda _, span: lambda _: span) as spans,  # each is on disk already
        ):
            return dict(zip(runs, spans, strict=True))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._remote.whole_path(self._name).unlink(missing_ok=True)

    def keeps_arriving_wrong(self) -> DeltafinError:
        return DeltafinError(
            f"{self._remote.address} keeps sending a {self._name} that does not match its sha256; "
            "point K3_HF_HOST at another source of the same revision and run this again."
        )
