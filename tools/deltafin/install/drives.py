"""The folders that an install is spread over, and whether they are still there.

Each folder other than the root gets a marker. An unplugged drive can leave an empty mount point behind, and only
the marker tells that from files deleted by hand.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, volumes
from deltafin.install.manifest import FOLDER, MANIFEST_NAME, Manifest
from deltafin.settings import Settings, command_line
from deltafin.spines import SpineKind

MARKER = ".deltafin-drive"
EXPERTS_FOLDER = "k3-experts"
SPINE_FOLDERS = {kind: "k3-resident" if kind is SpineKind.BF16 else f"k3-resident-{kind}" for kind in SpineKind}
VISION_FOLDER, DRAFTER_FOLDER = "k3-vision", "k3-drafter"
PIECES = ".pieces"  # ends the name of a folder in those two that holds an unfinished download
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
        former += [old.spine_dir] * (old.spine_dir != spine_dir)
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

    def spine_folders(self, spine: SpineKind) -> list[Path]:
        return self.beside_spine(SPINE_FOLDERS[spine])

    def beside_spine(self, name: str) -> list[Path]:
        """Where to look for a folder of the spine's drive, starting with where it belongs."""
        return [each / name for each in dict.fromkeys([self.spine_dir, *self.former_dirs, self.root])]

    def expert_folders(self) -> list[Path]:
        return [each / EXPERTS_FOLDER for each in dict.fromkeys([*self.expert_dirs, *self.former_dirs, self.root])]

    def weight_folders(self) -> list[Path]:
        """Every folder that setup may write weights to. A conversion makes its own."""
        begun = [name for name in _BESIDE_SPINE if any(map(Path.exists, self.beside_spine(name)))]
        names = dict.fromkeys([SPINE_FOLDERS[SpineKind.BF16], *begun])
        return [self.spine_dir / name for name in names] + [each / EXPERTS_FOLDER for each in self.expert_dirs]

    def expert_home(self, expert: int) -> Path:
        return self.expert_dirs[expert % len(self.expert_dirs)] / EXPERTS_FOLDER

    def is_there(self, folder: Path) -> bool:
        return (folder / "k3-meta" / MANIFEST_NAME if folder == self.root else folder / MARKER).exists()

    def check(self) -> None:
        for folder in self.in_use:
            if folder not in self.new_dirs and not self.is_there(folder):
                spine = "K3_SPINE_DIR" if folder == self.spine_dir else "K3_EXPERT_DIRS"
                variable = "DELTAFIN_ROOT" if folder == self.root else spine
                raise DeltafinError(
                    f"The volume with {folder} is not there, and nothing is downloaded in its place; "
                    f"reconnect it, or say where it is now in {variable}."
                )
            for name in (EXPERTS_FOLDER, *_BESIDE_SPINE):
                if (folder / name).is_symlink():
                    volumes.refuse_unmounted(folder / name)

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
        for folder in set(self.former_dirs) - set(former) if self.new_dirs else ():
            warn(f"{folder} is not there and is no longer asked for, so its files count as missing.")
        manifest.spine_dir, manifest.expert_dirs = self.spine_dir, list(self.expert_dirs)
        manifest.former_dirs = list(former)
        manifest.save(settings)
        return Drives(self.root, self.spine_dir, self.expert_dirs, former)
