"""What the filesystem under a folder can take, found out before hours are spent on it."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from deltafin.console import size, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.host import ALIGNMENT
from deltafin.install import volumes
from deltafin.install.manifest import MANIFEST_NAME
from deltafin.settings import Settings
from deltafin.storage.reader import F_NOCACHE

ABANDONED_S = 3600.0  # a half-written file of this age belongs to no running process
_UNJOURNALED = {"exfat": "exFAT", "vfat": "FAT", "msdos": "FAT", "fuseblk": "exFAT or NTFS through FUSE"}


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(volumes.nearest_existing(path)).free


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
        volumes.refuse_unmounted_root(settings)
    prepare(settings.meta_dir)
    volumes.remember_root(settings)


def prepare(folder: Path) -> None:
    """Make `folder`, and try in it what an install does: write, sync, rename and read back."""
    volumes.refuse_unmounted(folder)
    probe, content = folder / f".probe-{os.getpid()}", os.urandom(4096)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(probe) as file:
            file.write(content)
        problem = None if probe.read_bytes() == content else "it returns other bytes than were written"
        probe.unlink()
    except OSError as error:
        problem = error.strerror
    if problem:
        raise DeltafinError(f"Cannot write to {folder} ({problem}); free some space, or choose another folder.")
    if kind := _UNJOURNALED.get(filesystem_type(folder.resolve(), _mount_table())):
        warn(
            f"{folder} is on {kind}, which works, but may lose files if it is unplugged while writing; "
            "APFS or ext4 is safer and faster."
        )
    if sys.platform == "darwin":
        (folder / ".metadata_never_index").touch()


def filesystem_type(path: Path, mount_table: str) -> str:
    """The type of the filesystem under `path`, from the output of `mount` on Linux or on a Mac."""
    mounts = re.findall(r"^.+? on (/.*?)(?: type (\S+) \(| \((\w+)[,)])", mount_table, re.MULTILINE)
    above = {Path(point): linux or mac for point, linux, mac in mounts if path.is_relative_to(point)}
    return above[max(above, key=lambda point: len(point.parts))] if above else ""


def _mount_table() -> str:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = "/sbin/mount" if sys.platform == "darwin" else "mount"
        return os.fsdecode(subprocess.run([command], capture_output=True, timeout=10).stdout)
    return ""


def write_uncached(descriptor: int, data: memoryview) -> None:
    """Write past the page cache where that is possible, since 1.4 TB through it would displace everything else."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):  # the plain write below reports whatever is a real failure
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, F_NOCACHE, 1)
        elif len(data) % ALIGNMENT == 0:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            data = data[os.write(descriptor, data) :]
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    while data:
        data = data[os.write(descriptor, data) :]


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
    if path.is_dir() and not path.is_symlink():
        nbytes = bytes_under(path)
        shutil.rmtree(path)
    else:
        nbytes = path.lstat().st_size
        path.unlink()
    return nbytes


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += 0 if name.startswith(".") else os.lstat(os.path.join(parent, name)).st_size
    return total
