"""The folders that an install is spread over, whether they are still there, and moving files between them.

Each folder other than the root gets a marker. An unplugged drive can leave an empty mount point behind, and only
the marker tells that from files deleted by hand.
"""

import contextlib
import errno
import fnmatch
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin import host
from deltafin.console import progress, warn
from deltafin.errors import DeltafinError
from deltafin.files import WriteBatch, spare_from_git_clean
from deltafin.install import filesystem
from deltafin.install.manifest import FOLDER, MANIFEST_NAME, Manifest
from deltafin.settings import ROOT, Settings, SpineKind, command_line, config_command

MARKER = ".deltafin-drive"
EXPERTS_FOLDER = "k3-experts"
SPINE_FOLDERS = {kind: "k3-resident" if kind is SpineKind.BF16 else f"k3-resident-{kind}" for kind in SpineKind}
VISION_FOLDER, DRAFTER_FOLDER = "k3-vision", "k3-drafter"
PIECES = ".pieces"  # ends the name of the folder that holds an unfinished vision shard or drafter
DAMAGED = ".damaged"  # ends the name of a file that failed a check, which then counts as missing
_BESIDE_SPINE = (*SPINE_FOLDERS.values(), VISION_FOLDER, DRAFTER_FOLDER)


@dataclass(frozen=True)
class Drives:
    root: Path
    spine_dir: Path
    expert_dirs: tuple[Path, ...]
    former_dirs: tuple[Path, ...] = ()
    new_dirs: tuple[Path, ...] = ()  # asked for in the settings, and not yet part of the install

    @classmethod
    def wanted(cls, settings: Settings, manifest: Manifest) -> "Drives":
        """The settings' folders, or else the remembered ones."""
        old = cls.recorded(settings, manifest)
        spine_dir = settings.spine_dir or old.spine_dir
        expert_dirs = old.expert_dirs if manifest.mode == FOLDER else settings.expert_dirs or old.expert_dirs
        former = [*old.former_dirs, *(each for each in old.expert_dirs if each not in expert_dirs)]
        if old.spine_dir != spine_dir:
            former.append(old.spine_dir)
        new = [each for each in (spine_dir, *expert_dirs) if each not in old.in_use and not old.is_there(each)]
        return cls(settings.root, spine_dir, expert_dirs, tuple(dict.fromkeys(former)), tuple(dict.fromkeys(new)))

    @classmethod
    def recorded(cls, settings: Settings, manifest: Manifest) -> "Drives":
        root = settings.root
        return cls(root, manifest.spine_dir or root, tuple(manifest.expert_dirs or [root]), tuple(manifest.former_dirs))

    @classmethod
    def for_reading(cls, settings: Settings, manifest: Manifest) -> "Drives":
        """The settings' folders if they hold this install, as after a remount. Only setup may add a new folder."""
        drives = cls.wanted(settings, manifest)
        if not drives.new_dirs:
            return drives
        warn(f"{drives.new_dirs[0]} holds none of this install yet; `{command_line('setup')}` moves files there.")
        return cls.recorded(settings, manifest)

    @property
    def in_use(self) -> list[Path]:
        return list(dict.fromkeys([self.root, self.spine_dir, *self.expert_dirs]))

    def beside_spine(self, name: str) -> list[Path]:
        """Where to look for a folder of the spine's drive, starting with where it belongs."""
        return [each / name for each in dict.fromkeys([self.spine_dir, *self.former_dirs, self.root])]

    def expert_folders(self) -> list[Path]:
        return [each / EXPERTS_FOLDER for each in dict.fromkeys([*self.expert_dirs, *self.former_dirs, self.root])]

    def held_bytes(self) -> tuple[Counter[Path], Counter[Path]]:
        """The bytes of the spines and the vision weights, and those of the experts, in each folder that has any."""

        def held(*names: str) -> Counter[Path]:
            folders = dict.fromkeys([*self.in_use, *self.former_dirs])
            return +Counter({each: sum(filesystem.bytes_under(each / name) for name in names) for each in folders})

        return held(*SPINE_FOLDERS.values(), VISION_FOLDER), held(EXPERTS_FOLDER)

    def exclude_from_backups(self) -> None:
        """Mark every folder that setup may write weights to. Never the root itself, which may be a checkout."""
        begun = [name for name in _BESIDE_SPINE if any(map(Path.exists, self.beside_spine(name)))]
        names = dict.fromkeys([SPINE_FOLDERS[SpineKind.BF16], *begun])
        for folder in [self.spine_dir / name for name in names] + [each / EXPERTS_FOLDER for each in self.expert_dirs]:
            host.exclude_from_backups(folder)

    def make_folder(self, folder: Path) -> None:
        """Make a folder at most two levels below a drive's. `parents=True` could recreate an unplugged drive's path."""
        self.check()
        folder.parent.mkdir(exist_ok=True)
        folder.mkdir(exist_ok=True)
        spare_from_git_clean(folder if folder.name.startswith("k3-") else folder.parent)

    def set_aside(self, path: Path) -> None:
        """Rename a damaged file of weights, so that it counts as missing.

        Other files are left as they are: setup always hashes the metadata, and an adopted folder is never written to.
        """
        with contextlib.suppress(FileNotFoundError):
            if any(path.parent in self.beside_spine(name) for name in _BESIDE_SPINE):
                path.replace(path.with_name(path.name + DAMAGED))
            elif path.parent.parent in self.expert_folders():
                path.replace(path.with_suffix(DAMAGED))

    def move(self, moves: list[tuple[Path, Path]]) -> None:
        """Move each file into the folder given with it. None is deleted before its copy is synced."""
        _require_room(moves)
        if moves:
            self.exclude_from_backups()
        with WriteBatch() as batch:
            for path, folder in progress("Moving files", len(moves), "file", iterable=moves, disable=not moves):
                self.make_folder(folder)
                with contextlib.suppress(FileNotFoundError):  # a generation has just evicted it
                    _move(batch, path, folder / path.name)
        self.check()

    def is_there(self, folder: Path) -> bool:
        return (folder / "k3-meta" / MANIFEST_NAME if folder == self.root else folder / MARKER).exists()

    def check(self) -> None:
        """Raise if a drive has gone."""
        for folder in self.in_use:
            if folder not in self.new_dirs and not self.is_there(folder):
                other = "K3_SPINE_DIR" if folder == self.spine_dir else "K3_EXPERT_DIRS"
                variable = ROOT if folder == self.root else other
                raise DeltafinError(
                    f"The volume with {folder} is not there, and nothing is downloaded in its place; "
                    f"reconnect it, or name its new place with `{config_command(variable, 'FOLDER')}`."
                )
            for name in (EXPERTS_FOLDER, *_BESIDE_SPINE):
                if (folder / name).is_symlink():
                    filesystem.refuse_unmounted(folder / name)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """If the block fails and a volume has gone, report the volume in place of the error that it caused."""
        try:
            yield
        except (OSError, DeltafinError):
            self.check()
            raise

    def claim(self, settings: Settings, manifest: Manifest) -> "Drives":
        """Mark the new folders as this install's, and record every folder in the manifest."""
        self.check()
        for folder in self.in_use[1:]:
            filesystem.prepare(folder)
            (folder / MARKER).touch()
        former = tuple(each for each in self.former_dirs if self.is_there(each))
        if not self.new_dirs and (unplugged := set(manifest.former_dirs) - set(former)):
            raise DeltafinError(
                f"The volume with {min(unplugged)} is not there, and files were still being moved off it; reconnect "
                f"it or, to download them again, make that folder with an empty file {MARKER} in it."
            )
        if self.new_dirs:
            for folder in set(self.former_dirs) - set(former):
                warn(f"{folder} is not there and is no longer asked for, so its files count as missing.")
        manifest.spine_dir, manifest.expert_dirs = self.spine_dir, list(self.expert_dirs)
        manifest.former_dirs = list(former)
        manifest.save(settings)
        return Drives(self.root, self.spine_dir, self.expert_dirs, former)


@dataclass
class FileSet:
    """Files of one kind on the spine's drive. `folders` are searched in order, and new files go to the first."""

    folders: list[Path]
    pattern: str  # of their names, with * for a file's key if there are several

    def name(self, key: Any) -> str:
        return self.pattern.replace("*", str(key))

    def paths(self, key: object = None, suffix: str = "") -> list[Path]:
        return [path for folder in self.folders if (path := folder / (self.name(key) + suffix)).exists()]

    def path(self, key: object = None, suffix: str = "") -> Path:
        """Where the file is, or else where it belongs."""
        return next(iter(self.paths(key, suffix)), self.folders[0] / (self.name(key) + suffix))

    def find(self, suffix: str = "") -> Iterator[Path]:
        """Leaves out hidden files, such as the `._NAME` that macOS keeps on exFAT and deletes along with NAME."""
        for folder in self.folders:
            names = fnmatch.filter(filesystem.names_in(folder), self.pattern + suffix)
            yield from (folder / name for name in names if not name.startswith("."))

    def tidy(self) -> None:
        for folder in self.folders:
            filesystem.remove_leftovers(folder)

    def drop_unfinished(self, keep_at_home: bool = False) -> None:
        """Delete damaged files and the pieces of downloads, except perhaps those in the first folder."""
        for path in (*self.find(DAMAGED), *self.find(PIECES)):
            if not (keep_at_home and path.parent.resolve() == self.folders[0].resolve()):
                filesystem.delete(path)

    def remove(self) -> int:
        """Delete them all, and return how many bytes they held."""
        self.tidy()
        return sum(map(filesystem.delete, self.find("*")))


def _require_room(moves: list[tuple[Path, Path]]) -> None:
    """Refuse at once a move that would fill a drive hours later. Files that leave a drive count as room on it."""
    growth: Counter[int] = Counter()
    folders: dict[int, Path] = {}
    for path, folder in moves:
        with contextlib.suppress(FileNotFoundError):
            stat, drive = path.stat(), filesystem.drive_of(folder)
            growth.update({drive: stat.st_size})
            growth.subtract({stat.st_dev: stat.st_size})
            folders[drive] = filesystem.nearest_existing(folder)
    for drive, folder in folders.items():
        filesystem.require_room(folder, growth[drive])


def _move(batch: WriteBatch, path: Path, target: Path) -> None:
    """Rename the file or, between two drives, copy it and delete it once the batch has synced the copy."""

    def delete_original(is_copied: bool) -> None:
        if is_copied:
            path.unlink(missing_ok=True)

    if target.exists() and path.samefile(target):  # the two folders are one, mounted in two places
        return
    try:
        return os.replace(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    nbytes = path.stat().st_size
    if filesystem.free_bytes(target.parent) < nbytes:
        batch.commit()  # deletes the originals of earlier copies, some of which may be on this drive
    filesystem.require_room(target.parent, nbytes)
    with open(path, "rb") as original, batch.write(target, delete_original) as copy:
        shutil.copyfileobj(original, copy, 8 << 20)
