"""Which parts of an install running models read, so that no command deletes or moves those under them.

A model holds a shared lock on each folder that it reads. The system frees it when the process dies, and it needs no
file, so it works on a read-only drive too.
"""

import contextlib
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from deltafin import host
from deltafin.errors import DeltafinError

_held: weakref.WeakKeyDictionary[object, list[weakref.finalize]] = weakref.WeakKeyDictionary()


def use(user: object, folders: Iterable[Path]) -> None:
    """Keep the folders as they are until `release(user)`, or until `user` is dropped."""
    locks = _lock(folders, True, "{} is being removed or replaced; wait for that command, and try again.")
    _held.setdefault(user, []).append(weakref.finalize(user, locks.close))


def release(user: object) -> None:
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
