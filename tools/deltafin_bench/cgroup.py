"""Holds a child process to so much memory, the page cache included. Linux only."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deltafin import processes

V1_ROOT = Path("/sys/fs/cgroup/memory")
MEMBERSHIP = Path("/proc/self/cgroup")
_SHOW_V2_LIMIT = 'cat "/sys/fs/cgroup$(sed -n s/^0:://p /proc/self/cgroup)/memory.max"'


@contextlib.contextmanager
def memory_limit(limit_bytes: int) -> Iterator[list[str] | None]:
    """Yield the words that, put before a command, run it under the limit; or None if no cgroup can be made."""
    limit_bytes -= limit_bytes % (1 << 20)  # the kernel rounds a limit to whole pages
    with contextlib.ExitStack() as cleanup:
        try:
            prefix: list[str] | None = _v1_prefix(limit_bytes, cleanup)
        except OSError:
            prefix = _systemd_prefix(limit_bytes)
        yield prefix


def _v1_prefix(limit_bytes: int, cleanup: contextlib.ExitStack) -> list[str]:
    """A new group inside this process's own, so that every limit on this process binds the child too."""
    memberships = [line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()]
    paths = [path for _, controllers, path in memberships if "memory" in controllers.split(",")]
    if not paths:
        raise FileNotFoundError("no version 1 memory controller")
    group = Path(tempfile.mkdtemp(prefix="deltafin-bench-", dir=V1_ROOT / paths[0].lstrip("/")))
    cleanup.callback(group.rmdir)
    (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
    (group / "memory.swappiness").write_text("0")
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]


def _systemd_prefix(limit_bytes: int) -> list[str] | None:
    """Under cgroup v2 the tree is systemd's. It ignores a limit that it may not set, so read the limit back."""
    for manager in ("--user", "--system"):
        prefix = ["systemd-run", manager, "--scope", "--quiet", "--no-ask-password"]
        prefix += ["-p", f"MemoryMax={limit_bytes}", "-p", "MemorySwapMax=0"]
        with contextlib.suppress(OSError, processes.TimeoutExpired):
            shown = processes.run([*prefix, "sh", "-c", _SHOW_V2_LIMIT], timeout_s=20)
            if shown.stdout.strip() == str(limit_bytes):
                return prefix
    return None
