"""Moving files to where K3_SPINE_DIR and K3_EXPERT_DIRS now want them. None is deleted before its copy is synced."""

import contextlib
import errno
import shutil
from collections import Counter
from pathlib import Path

from deltafin.console import progress
from deltafin.files import WriteBatch
from deltafin.install import backups, filesystem, volumes
from deltafin.install.drives import PIECES
from deltafin.install.spine import DAMAGED
from deltafin.install.store import Install


def misplaced(install: Install) -> list[tuple[Path, Path]]:
    """Each file that is not where it belongs, with the folder that it belongs in."""
    moves = [
        (path, store.folders[0])
        for store in install.spines.values()
        for unit in install.units
        for path in store.paths(unit)
        if path.parent != store.folders[0]
    ]
    extras = [(path, install.vision.folders[0]) for path in install.vision.files()]
    extras += [(install.drafter.path(), install.drafter.folders[0])]
    moves += [(path, folder) for path, folder in extras if path.parent != folder]
    for layer in install.config.moe_layers:
        homes = [install.experts.home(layer, index) for index in range(len(install.drives.expert_dirs))]
        files = [(file, homes[file.expert % len(homes)]) for file in install.experts.files(layer)]
        moves += [(file.path, home) for file, home in files if file.folder != home]
    return moves


def move_into_place(install: Install) -> None:
    moves = misplaced(install)
    _require_room(moves)
    if moves:
        backups.exclude(install.drives.weight_folders())
    with WriteBatch() as batch:
        for path, folder in progress("Moving files", len(moves), "file", iterable=moves, disable=not moves):
            install.drives.check()
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # a generation has just evicted it
                _move(batch, path, folder / path.name)
    install.drives.check()
    _leave_nothing_begun(install)
    if install.manifest.former_dirs and all(map(install.drives.is_there, install.manifest.former_dirs)):
        install.manifest.former_dirs = []
        install.manifest.save(install.settings)


def _leave_nothing_begun(install: Install) -> None:
    """Pieces of a download, and damaged files, are not worth moving. An empty folder keeps the wish for a drafter."""
    wants_drafter = install.drafter.is_unfinished
    for home, *others in (install.vision.folders, install.drafter.folders):
        for folder in others:
            if folder.resolve() != home.resolve():
                for path in [*folder.glob(f"*{PIECES}"), *folder.glob(f"*{DAMAGED}")]:
                    filesystem.delete(path)
    if wants_drafter:
        install.drafter.folders[0].mkdir(exist_ok=True)
        install.drafter.path(PIECES).mkdir(exist_ok=True)


def _require_room(moves: list[tuple[Path, Path]]) -> None:
    """Refuse at once a move that would fill a drive hours later. What leaves a drive makes room on it."""
    growth: Counter[int] = Counter()
    folders: dict[int, Path] = {}
    for path, folder in moves:
        with contextlib.suppress(FileNotFoundError):
            stat, drive = path.stat(), volumes.nearest_existing(folder).stat().st_dev
            growth.update({drive: stat.st_size})
            growth.subtract({stat.st_dev: stat.st_size})
            folders[drive] = volumes.nearest_existing(folder)
    for drive, folder in folders.items():
        filesystem.require_room(folder, growth[drive])


def _move(batch: WriteBatch, path: Path, target: Path) -> None:
    if target.exists() and path.samefile(target):  # the two folders are one, mounted in two places
        return
    try:
        path.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy_then_delete(batch, path, target)


def _copy_then_delete(batch: WriteBatch, path: Path, target: Path) -> None:
    def delete_original(is_copied: bool) -> None:
        if is_copied:
            path.unlink(missing_ok=True)

    nbytes = path.stat().st_size
    if filesystem.free_bytes(target.parent) < nbytes:
        batch.commit()  # deletes the originals of earlier copies, some of which may be on this drive
    filesystem.require_room(target.parent, nbytes)
    with open(path, "rb") as original, batch.write(target, delete_original) as copy:
        shutil.copyfileobj(original, copy, 8 << 20)
