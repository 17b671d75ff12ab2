"""What the machine has, and how macOS or Linux gives it: memory, cores, files and drives.

With `processes`, this is all that knows the operating system.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import math
import mmap
import os
import platform
import plistlib
import re
import resource
import signal
import sys
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING
from xml.parsers.expat import ExpatError

from deltafin.console import warn, warn_once
from deltafin.processes import Process, TimeoutExpired, python_command, run, start

if TYPE_CHECKING:
    import numpy as np

ON_MAC = sys.platform == "darwin"
ALIGNMENT = 16384  # Apple Silicon's page, and a multiple of every drive's sector
HUGE_PAGE = 2 << 20
MAC_BUDGET_SHARE = 0.7  # of RAM; others report heavy swapping from about 0.75 on
# The most that one system call reads. macOS is fastest at 1 to 8 MB, and Linux takes a whole block.
READ_PIECE_BYTES = 8 << 20 if ON_MAC else 32 << 20
F_RDAHEAD, F_NOCACHE, F_FULLFSYNC, VM_INHERIT_NONE = 45, 48, 51, 2  # macOS only


def aligned_buffer(nbytes: int) -> "np.ndarray":
    """Zeroed uint8 memory of its own mapping, which goes back to the system with its last view.

    Huge pages make direct reads about three times as fast. Only those wholly inside the buffer are asked for,
    so it never costs more than its size.
    """
    import numpy as np  # here, because --help and small child processes load this module too

    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else ALIGNMENT
    mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(mapping, np.uint8)
    skip = -whole.ctypes.data % alignment
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Advise the whole mapping where the size allows it. Advice for a part splits the mapping, and Linux limits a
        # process's mappings, whereas wholly advised neighbours merge into one.
        part = (skip, nbytes - nbytes % HUGE_PAGE) if nbytes % HUGE_PAGE else ()
        with contextlib.suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE, *part)
    return whole[skip : skip + nbytes]


def most_mappings() -> int:
    """How many mappings the system allows a process. At the limit not even a thread can start."""
    return int(_read(Path("/proc/sys/vm/max_map_count")) or sys.maxsize)


def release_pages(buffer: "np.ndarray") -> None:
    """Give an aligned part of a buffer back to the system while the rest of its mapping stays in use."""
    _libc().madvise(*_pages(buffer), mmap.MADV_DONTNEED)


def lock_in_ram(buffer: "np.ndarray", until_dropped: object = None) -> None:
    """Keep macOS from compressing or paging `buffer`, as it does to weights that lie idle for the length of a token.

    The lock ends with the buffer's mapping. If that outlives the buffer, name an object whose end is to unlock it.
    Linux is left alone: it pages only when memory is short, and by default allows a process to lock a few megabytes.
    """
    if not ON_MAC:
        return
    # A fork copies all locked memory at once, unless the child is not to have it. We never fork, but a caller may.
    if _libc().minherit(*_pages(buffer), VM_INHERIT_NONE) or _libc().mlock(*_pages(buffer)):
        warn_once("macOS refused to lock more weights in RAM and may compress them; if tokens slow, lower K3_RAM_GB.")
    elif until_dropped is not None:
        weakref.finalize(until_dropped, _libc().munlock, *_pages(buffer)).atexit = False


def default_threads() -> int:
    """The fast cores that this process may use."""
    if sys.platform == "darwin":  # not ON_MAC, which mypy cannot follow
        # From the M5 Pro on, "Super" is the first level and "Performance" the second. Older systems name no level.
        levels = (f"hw.perflevel{number}" for number in range(1, _sysctl("hw.nperflevels")))
        others = (level for level in levels if _sysctl_bytes(f"{level}.name") not in (b"Efficiency", b""))
        cores = sum(_sysctl(f"{level}.physicalcpu") for level in ("hw.perflevel0", *others))
        return cores or _sysctl("hw.physicalcpu") or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(Path(topology.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0)})]
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        match words.split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


@functools.cache
def system_name() -> str:
    """`platform.platform()`. On a Mac that forks to run `uname` and `file`, so there another process is asked."""
    if ON_MAC:
        return run(python_command("import platform; print(platform.platform())")).stdout.strip()
    return platform.platform()


def total_memory_bytes() -> int:
    """Physical memory, or the tightest cgroup limit above this process."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _cgroup_memory())])


def available_memory_bytes() -> int:
    """What could be taken now without paging: free memory and file cache."""
    if ON_MAC:
        kinds = ("page_free_count", "page_purgeable_count", "page_pageable_external_count")
        pages = sum(_sysctl(f"vm.{kind}") for kind in kinds)
        return pages * os.sysconf("SC_PAGE_SIZE") or total_memory_bytes() // 2
    free = _fields(Path("/proc/meminfo")).get("MemAvailable:", 0) * 1024 or total_memory_bytes() // 2
    return max(0, min([free, *(limit - used for limit, used in _cgroup_memory())]))


def most_budget_bytes() -> int:
    """The ceiling of a default budget. A Mac counts memory as available long after it has begun to compress it."""
    return int(total_memory_bytes() * (MAC_BUDGET_SHARE if ON_MAC else 1))


def system_reports_pressure() -> bool:
    """Whether macOS says that memory is short. It compresses and pages before its count of free memory shows that."""
    return ON_MAC and _sysctl("kern.memorystatus_vm_pressure_level") > 1


def resident_bytes() -> int:
    return _resident_bytes_of(os.getpid()) or peak_resident_bytes()


def child_bytes(process: Process) -> int:
    """Its resident memory, or 0 once it has ended."""
    return _resident_bytes_of(process.pid) if process.returncode is None else 0


def peak_resident_bytes() -> int:
    # On Linux getrusage starts from the parent's peak, so it is only the fallback there.
    own_peak = _fields(Path("/proc/self/status")).get("VmHWM:", 0) * 1024
    return own_peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if ON_MAC else 1024)


def release_free_memory() -> None:
    """Have the C allocator return what it holds unused."""
    if ON_MAC:
        _libc().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))


def user_dir(kind: str, environ: Mapping[str, str]) -> Path:
    """Deltafin's folder for this user's "data", "cache" or "config"."""
    on_mac = {"data": "~/Library/Application Support", "cache": "~/Library/Caches", "config": "~/.config"}[kind]
    on_linux = {"data": "~/.local/share", "cache": "~/.cache", "config": "~/.config"}[kind]
    chosen = environ.get(f"XDG_{kind.upper()}_HOME", "")
    parent = chosen if os.path.isabs(chosen) else on_mac if ON_MAC else on_linux
    return Path(os.path.abspath(os.path.expanduser(parent)), "deltafin")


def sync(descriptor: int) -> None:
    """Return once the file's data would survive a power cut. On macOS fsync leaves it in the drive's own cache."""
    if ON_MAC:
        with contextlib.suppress(OSError):  # some filesystems, such as SMB, only have fsync
            fcntl.fcntl(descriptor, F_FULLFSYNC)
            return
    os.fsync(descriptor)


def open_direct(path: Path) -> int:
    """A descriptor whose reads bypass the page cache. Their offsets, lengths and buffers must be aligned."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    if ON_MAC:
        try:
            fcntl.fcntl(descriptor, F_NOCACHE, 1)
            fcntl.fcntl(descriptor, F_RDAHEAD, 0)
        except OSError:
            os.close(descriptor)
            raise
    return descriptor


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


def try_lock(file: IO[bytes] | int, shared: bool = False) -> bool:
    """Lock a data file until it is closed. False if another holds it; True also on a filesystem without locks.

    A lock that has a file to itself is a `filelock.FileLock`.
    """
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def try_lock_byte(descriptor: int, offset: int) -> bool:
    """False if another process holds that byte. Raises OSError on a filesystem without locks."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def unlock_byte(descriptor: int, offset: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def exclude_from_backups(folder: Path) -> None:
    """On a Mac, make the folder and mark it as `tmutil addexclusion` does, so that Time Machine skips it."""
    if ON_MAC:
        folder.mkdir(exist_ok=True)
        name = b"com.apple.metadata:com_apple_backup_excludeItem"
        value = plistlib.dumps("com.apple.backupd", fmt=plistlib.FMT_BINARY)
        if _libc().setxattr(os.fsencode(folder), name, value, ctypes.c_size_t(len(value)), 0, 0):
            cause = os.strerror(ctypes.get_errno())
            warn(f"cannot exclude {folder} from Time Machine ({cause}); exclude it in Time Machine's options.")


def mount_table() -> str:
    """The output of `mount`, or nothing if that fails."""
    with contextlib.suppress(OSError, TimeoutExpired):
        return run(["/sbin/mount" if ON_MAC else "mount"], timeout_s=10).stdout
    return ""


def mounted_drives() -> list[Path]:
    """The drives that are mounted in the system's usual places for that, and that this user may write to."""
    patterns = ("Volumes/*",) if ON_MAC else ("mnt", "mnt/*", "media/*", "media/*/*", "run/media/*/*")
    found = (path for pattern in patterns for path in Path("/").glob(pattern))
    return sorted(path for path in found if os.path.ismount(path) and os.access(path, os.W_OK))


def storage_of(folder: Path) -> tuple[str, str]:
    """Names for the free space that a folder draws on, and for the physical drive under it. Empty where unknown.

    APFS volumes of one container share both, as btrfs subvolumes do. Partitions share only the drive.
    """
    space = drive = ""
    with contextlib.suppress(OSError, TimeoutExpired, LookupError, ValueError, ExpatError):
        source = run(["df", "-P", str(folder)], timeout_s=10).stdout.splitlines()[1].split()[0]
        if not source.startswith("/dev/") or source == "/dev/fuse":
            return "", ""
        space = source
        if ON_MAC:
            info = plistlib.loads(run(["/usr/sbin/diskutil", "info", "-plist", source], timeout_s=10).stdout.encode())
            space = info.get("APFSContainerReference", source)
            stores = [store["APFSPhysicalStore"] for store in info.get("APFSPhysicalStores", ())]
            disks = [re.sub(r"(s[0-9]+)+$", "", name) for name in stores or [info["ParentWholeDisk"]]]
        else:  # this lists what lies under the device, through LVM and encryption
            below = run(["lsblk", "-nsro", "TYPE,NAME", source], timeout_s=10).stdout
            disks = re.findall(r"^disk (\S+)", below, re.MULTILINE)
        drive = " ".join(sorted(set(disks)))
    return space, drive


def raise_open_file_limit() -> None:
    """macOS starts at 256. Deltafin works within that, but a server's clients need descriptors too."""
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 10240:
        with contextlib.suppress(OSError, ValueError):
            _set_limit(resource.RLIMIT_NOFILE, 10240)


def limit_this_process(most_bytes: int, most_cpu_s: int) -> None:
    """Also forbids a core dump. macOS enforces no limit on memory, so there the parent must watch `child_bytes`."""
    _set_limit(resource.RLIMIT_CORE, 0)
    _set_limit(resource.RLIMIT_CPU, most_cpu_s)
    if not ON_MAC:
        _set_limit(resource.RLIMIT_DATA, most_bytes)


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a command to save its work and stop. Under `nohup` a closed terminal is not one of them."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


def open_browser(url: str) -> bool:
    """Whether one opened. It may wait for the browser. Another process asks, because `webbrowser` forks."""
    program = "import webbrowser; sys.exit(not webbrowser.open(sys.argv[1]))"
    return start(python_command(program, url), stdout=2).wait() == 0


@contextlib.contextmanager
def keep_awake(on_mains: bool = False) -> Iterator[None]:
    """On a Mac, hold off idle sleep, or with `on_mains` sleep on mains power only. A closed lid may still sleep."""
    with contextlib.ExitStack() as undo:
        if ON_MAC:
            with contextlib.suppress(OSError):
                command = ["/usr/bin/caffeinate", "-s" if on_mains else "-i", "-w", str(os.getpid())]
                guard = undo.enter_context(start(command))
                undo.callback(guard.terminate)
        yield


@contextlib.contextmanager
def batch_scheduling() -> Iterator[None]:
    """On Linux, a thread that is started in this block never takes a core from a running one when it wakes."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _resident_bytes_of(pid: int) -> int:
    if ON_MAC:
        task_info = (ctypes.c_uint64 * 12)()  # struct proc_taskinfo, whose second field is the resident size
        filled = _libc().proc_pidinfo(pid, 4, ctypes.c_uint64(0), task_info, ctypes.sizeof(task_info))
        return task_info[1] if filled > 0 else 0
    return _fields(Path(f"/proc/{pid}/status")).get("VmRSS:", 0) * 1024


def _set_limit(kind: int, wanted: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _pages(buffer: "np.ndarray") -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes)


def _sysctl_bytes(name: str) -> bytes:
    """The value of a macOS kernel variable, without trailing zero bytes. Empty if there is no such variable."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
    _libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.raw.rstrip(b"\0")


def _sysctl(name: str) -> int:
    return int.from_bytes(_sysctl_bytes(name), "little")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _cgroups(controller: str, system: Path = Path("/")) -> list[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2."""
    groups = []
    for line in _read(system / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = system / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            groups += [mount / part for part in (own, *own.parents)]
    return groups


def _cgroup_memory(system: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """Each limit, with the bytes charged against it that are not file cache."""
    for group in _cgroups("memory", system):
        texts = (_read(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        if limits := [int(text) for text in texts if text.isdigit() and int(text) < 1 << 60]:
            charged = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            stat = _fields(group / "memory.stat")
            cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            yield min(limits), max(0, charged - cache)
