"""One writer at a time. Generation takes no lock: it only adds and evicts whole cache files."""

import contextlib
from collections.abc import Iterator

from filelock import FileLock, Timeout

from deltafin import host
from deltafin.console import say
from deltafin.settings import Settings

DOWNLOAD, CONVERT = "download", "convert"  # whoever takes both takes them in this order


@contextlib.contextmanager
def working_on(settings: Settings, *jobs: str) -> Iterator[None]:
    """Wait for the jobs' locks, which the system frees when a process dies, and keep the machine awake."""
    host.raise_open_file_limit()
    with contextlib.ExitStack() as stack:
        stack.enter_context(host.keep_awake())
        for job in jobs:
            lock = FileLock(settings.meta_dir / f".{job}.lock")
            try:
                lock.acquire(timeout=0)
            except Timeout:
                say(f"Another command is at work in {settings.root}; waiting for it to finish.")
                lock.acquire(poll_interval=0.2)
            stack.callback(lock.release)
        yield
