"""One writer at a time. Generation takes no lock: it only adds and evicts whole cache files."""

import contextlib
import errno
from collections.abc import Iterator

from filelock import FileLock, Timeout

from deltafin import host
from deltafin.console import say
from deltafin.settings import Settings

DOWNLOAD, CONVERT = "download", "convert"  # whoever takes both takes them in this order
READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


@contextlib.contextmanager
def working_on(settings: Settings, *jobs: str, reading: bool = False) -> Iterator[None]:
    """Wait for the jobs' locks, which the system frees when a process dies, and keep the machine awake.

    Work that is only `reading` goes ahead without the locks where it may not write them.
    """
    host.raise_open_file_limit()
    with contextlib.ExitStack() as stack:
        stack.enter_context(host.keep_awake())
        try:
            for job in jobs:
                stack.callback(_acquire(settings, job).release)
        except OSError as error:
            if not reading or error.errno not in READ_ONLY:
                raise
            say(f"{settings.root} cannot be written to, so nothing that is found will be recorded there.")
        yield


def _acquire(settings: Settings, job: str) -> FileLock:
    lock = FileLock(settings.meta_dir / f".{job}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Another command is at work in {settings.root}; waiting for it to finish.")
        lock.acquire(poll_interval=0.2)
    return lock
