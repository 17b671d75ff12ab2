"""Which server writes which answer, when several share a root.

A claim is a lock on one byte of an empty file, so it needs no space on the disk and ends with its process.
"""

import errno
import fcntl
import os
from pathlib import Path

from deltafin.console import warn


class Claims:
    """A process may have only one of these for a file: closing any other would end all of its locks."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take(self, number: int) -> bool:
        """Returns False if another server has that answer."""
        if self._path is None:
            return True
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            warn(f"cannot lock {self._path} ({error.strerror}); run only one server on this root.")
            self.close()
        return True

    def release(self, number: int) -> None:
        if self._descriptor is not None:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._path = self._descriptor = None
