"""Folders: whether they are mounted, what they can take, whether a model reads them, and what lies in them.

A root on an unplugged drive leaves no file to look at. To tell it from a root that is merely new, each mount point
that has held one is noted in the user's cache folder.

A running model holds a shared lock on each folder that it reads, so that no command deletes or moves those under it.
The system frees that lock when the process dies, and it needs no file, so it works on a read-only drive too.
"""

import contextlib
import errno
import os
import re
import shutil
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from deltafin import host
from deltafin.console import size, warn_once
from deltafin.errors import DeltafinError
from deltafin.files import GIT_MARKER, atomic_write, make_folder
from deltafin.install.manifest import MANIFEST_NAME, digest
from deltafin.settings import ROOT, Settings, config_command, holds_install

ABANDONED_S = 3600.0  # a half-written file of this age belongs to no running process
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_UNJOURNALED = {"exfat": "exFAT", "vfat": "FAT", "msdos": "FAT", "fuseblk": "exFAT or NTFS through FUSE"}
_MOUNT_PARENTS = re.compile(r"/(Volumes|mnt|media(/[^/]+)?|run/media(/[^/]+)?)")

_held: weakref.WeakKeyDictionary[object, list[weakref.finalize]] = weakref.WeakKeyDictionary()


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def drive_of(path: Path) -> int:
    """A number that is the same for all the folders of one drive, whether they exist yet or not."""
    return nearest_existing(path).stat().st_dev


def refuse_unmounted(path: Path) -> None:
    """Refuse a path behind a dangling link, or in a missing folder where the system mounts drives."""
    found = nearest_existing(path)
    among_volumes = found != path and _MOUNT_PARENTS.fullmatch(str(found)) and not os.path.ismount(found)
    if among_volumes or not found.exists():
        volume = found / path.relative_to(found).parts[0] if among_volumes else found
        raise DeltafinError(f"The volume {volume} is not there; connect it, or create that folder, and try again.")


def refuse_unmounted_root(settings: Settings) -> None:
    """Refuse a root that shows no install if that may be because its drive is not mounted."""
    settings.require_root()
    refuse_unmounted(settings.root)
    root = settings.root.resolve()
    for folder in (root, *root.parents):
        if os.path.ismount(folder):
            return
        if (note := _note(settings, folder)).exists():
            raise DeltafinError(
                f"The volume {folder} is not there, and nothing is downloaded in its place; reconnect it, name its "
                f"new place with `{config_command(ROOT, 'FOLDER')}`, or, if that folder is no mount point any more, "
                f"delete {note}."
            )


def installs_near(folder: Path) -> list[Path]:
    """The roots that someone who names this folder may mean: itself, the folder around it, and those in it."""
    inside: list[Path] = []
    with contextlib.suppress(OSError):
        inside = sorted(folder.iterdir())
    return list(filter(holds_install, [folder, folder.parent, *inside]))


def refuse_unwritable(folder: Path) -> None:
    """For a plan, which makes no folder yet."""
    refuse_unmounted(folder)
    if not ((found := nearest_existing(folder)).is_dir() and os.access(found, os.W_OK | os.X_OK)):
        raise DeltafinError(f"{found} is not a folder that you can write to; choose another.")


def _note(settings: Settings, mount_point: Path) -> Path:
    return settings.user_cache_dir / "volumes" / digest(str(mount_point))[:16]


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def on_disk(nbytes: int, folder: Path) -> int:
    """What a file of that size takes there, in whole clusters."""
    return nbytes + -nbytes % os.statvfs(nearest_existing(folder)).f_frsize


def require_room(path: Path, nbytes: int, keep_free: int = 0) -> None:
    lacking = nbytes + keep_free - free_bytes(path)
    if lacking > 0:
        floor = f" or lower --min-free-gb, which keeps {size(keep_free)} free" if keep_free else ""
        raise DeltafinError(
            f"The drive of {path} has too little space to go on; free at least {size(lacking)}{floor}, "
            "then run the same command, which keeps what is done."
        )


def prepare_root(settings: Settings) -> None:
    if not (settings.meta_dir / MANIFEST_NAME).exists():
        refuse_unmounted_root(settings)
    prepare(settings.meta_dir)
    root = settings.root.resolve()
    mount_point = next(folder for folder in (root, *root.parents) if os.path.ismount(folder))
    if mount_point != mount_point.parent:
        with contextlib.suppress(OSError):
            note = _note(settings, mount_point)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def prepare(folder: Path) -> None:
    """Make `folder`, and try in it what an install does: write, sync, rename and read back."""
    refuse_unmounted(folder)
    probe, content = folder / f".probe-{os.getpid()}", os.urandom(4096)
    try:
        make_folder(folder)
        with atomic_write(probe) as file:
            file.write(content)
        problem = None if probe.read_bytes() == content else "it returns other bytes than were written"
        probe.unlink()
    except OSError as error:
        problem = error.strerror
    if problem:
        raise DeltafinError(f"Cannot write to {folder} ({problem}); free some space, or choose another folder.")
    if caution := filesystem_caution(folder):
        warn_once(caution)
    if host.ON_MAC:
        (folder / ".metadata_never_index").touch()


def filesystem_caution(folder: Path) -> str | None:
    if kind := _UNJOURNALED.get(filesystem_type(folder.resolve(), host.mount_table())):
        return (
            f"{folder} is on {kind}, which works, but may lose files if it is unplugged while writing; "
            "APFS or ext4 is safer and faster."
        )
    return None


def filesystem_type(path: Path, mount_table: str) -> str:
    """The type of the filesystem under `path`, from the output of `mount` on Linux or on a Mac."""
    mounts = re.findall(r"^.+? on (/.*?)(?: type (\S+) \(| \((\w+)[,)])", mount_table, re.MULTILINE)
    above = {Path(point): linux or mac for point, linux, mac in mounts if path.is_relative_to(point)}
    return above[max(above, key=lambda point: len(point.parts))] if above else ""


def hold_folders(user: object, folders: Iterable[Path]) -> None:
    """Keep the folders as they are until `release_folders(user)`, or until `user` is dropped."""
    locks = _lock(folders, True, "{} is being removed or replaced; wait for that command, and try again.")
    _held.setdefault(user, []).append(weakref.finalize(user, locks.close))


def release_folders(user: object) -> None:
    for unlock in _held.pop(user, []):
        unlock()


def exclude_users(paths: Iterable[Path]) -> contextlib.ExitStack:
    """Raise if one of them is in use, and keep new users out until the end of the block."""
    return _lock(paths, False, "{} is in use by a running server, worker or other command; stop that, and try again.")


def is_used(paths: Iterable[Path]) -> bool:
    try:
        exclude_users(paths).close()
    except DeltafinError:
        return True
    return False


def _lock(paths: Iterable[Path], shared: bool, refusal: str) -> contextlib.ExitStack:
    seen = set()  # two of the paths may be one folder
    with contextlib.ExitStack() as locks:
        for path in paths:
            try:
                locks.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            except (FileNotFoundError, NotADirectoryError):
                continue
            stat = os.fstat(descriptor)
            if (stat.st_dev, stat.st_ino) not in seen and not host.try_lock(descriptor, shared):
                raise DeltafinError(refusal.format(path))
            seen.add((stat.st_dev, stat.st_ino))
        return locks.pop_all()


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_leftovers(folder: Path, older_than_s: float | None = None) -> None:
    """Delete what killed writers left half written."""
    for path in (folder / name for name in names_in(folder) if name.startswith(".") and name.endswith(".tmp")):
        with contextlib.suppress(FileNotFoundError):
            if older_than_s is None or time.time() - path.stat().st_mtime > older_than_s:
                path.unlink()


def delete(path: Path) -> int:
    """Delete a file or a folder, and return the number of bytes that it held."""
    nbytes = 0
    with contextlib.suppress(FileNotFoundError):  # a running model may have deleted it, or macOS if it is a `._NAME`
        if path.is_dir() and not path.is_symlink():
            nbytes = sum(delete(path / name) for name in names_in(path))
            path.rmdir()
        else:
            nbytes = path.lstat().st_size
            path.unlink()
    return nbytes


def empty(folder: Path) -> int:
    """Delete what is in a folder, which keeps its mode and its protection from git. Returns the bytes freed."""
    return sum(delete(folder / name) for name in names_in(folder) if name != GIT_MARKER)


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - {GIT_MARKER}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += 0 if name.startswith(".") else os.lstat(os.path.join(parent, name)).st_size
    return total
