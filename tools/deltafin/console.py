"""Messages and progress bars. Everything here goes to stderr, so that stdout holds results only."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


class _Bar(tqdm):
    # tqdm's own lock is one of multiprocessing's, and on macOS making that forks a process to keep track of it.
    _lock = threading.RLock()


def say(message: str) -> None:
    """Print a line without breaking a progress bar that is on screen. A line that cannot be written is dropped."""
    with contextlib.suppress(OSError):
        _Bar.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """Print each distinct message once, for warnings that every turn or every row of a batch would repeat."""
    warn(message)


def progress(description: str, total: float | None, unit: str = "B", **options: Any) -> tqdm:
    """A bar with rate and time left. Off a terminal it redraws rarely, to keep logs short."""
    interval_s = 0.2 if sys.stderr.isatty() else 10.0
    defaults: dict[str, Any] = {"unit_scale": unit == "B", "mininterval": interval_s, "dynamic_ncols": True}
    return _Bar(desc=description, total=total, unit=unit, file=sys.stderr, **(defaults | options))


def no_progress() -> tqdm:
    """A bar that shows nothing."""
    return _Bar(disable=True)


def size(n_bytes: float) -> str:
    """A size on disk or on the wire, in decimal units as drives are sold."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:.{2 if unit == 'TB' else 1}f} {unit}"
    return f"{n_bytes:.0f} B"


def memory_size(n_bytes: float) -> str:
    """A size in RAM, in binary units as memory is sold."""
    return f"{n_bytes / 2**30:.2f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"


def ranges(numbers: Iterable[int]) -> str:
    """As an option takes them: 1-4,9."""
    numbers = set(numbers)
    firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.1f} s"
