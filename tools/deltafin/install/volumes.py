"""Telling a root on an unplugged drive from one that is merely new, so that nothing is made in the drive's place.

An unplugged root leaves no file to look at, so each mount point that has held one is noted in the user's cache folder.
"""

import contextlib
import os
import re
from pathlib import Path

from deltafin.errors import DeltafinError
from deltafin.install import records
from deltafin.settings import Settings

_MOUNT_PARENTS = re.compile(r"/(Volumes|mnt|media(/[^/]+)?|run/media(/[^/]+)?)")


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def refuse_unmounted(path: Path) -> None:
    """Refuse a path behind a dangling link, or in a missing folder where the system mounts drives."""
    found = nearest_existing(path)
    among_volumes = found != path and _MOUNT_PARENTS.fullmatch(str(found)) and not os.path.ismount(found)
    if among_volumes or not found.exists():
        volume = found / path.relative_to(found).parts[0] if among_volumes else found
        raise DeltafinError(f"The volume {volume} is not there; connect it, or create that folder, and try again.")


def refuse_unmounted_root(settings: Settings) -> None:
    """Refuse a root that shows no install if that may be because its drive is not mounted."""
    refuse_unmounted(settings.root)
    root = settings.root.resolve()
    for folder in (root, *root.parents):
        if os.path.ismount(folder):
            return
        if (note := _note(settings, folder)).exists():
            raise DeltafinError(
                f"The volume {folder} is not there, and nothing is downloaded in its place; reconnect it, say where "
                f"it is now in DELTAFIN_ROOT, or, if that folder is no mount point any more, delete {note}."
            )


def remember_root(settings: Settings) -> None:
    root = settings.root.resolve()
    mount_point = next(folder for folder in (root, *root.parents) if os.path.ismount(folder))
    if mount_point != mount_point.parent:
        with contextlib.suppress(OSError):
            _note(settings, mount_point).parent.mkdir(parents=True, exist_ok=True)
            _note(settings, mount_point).touch()


def _note(settings: Settings, mount_point: Path) -> Path:
    return settings.user_cache_dir / "volumes" / records.digest(str(mount_point))[:16]
