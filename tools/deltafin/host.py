"""What this computer offers, on macOS and Linux: memory, cores, descriptors and staying awake."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import resource
import subprocess
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deltafin.console import warn

ALIGNMENT = 16384  # Apple Silicon's page, and a multiple of every drive's sector
HUGE_PAGE = 2 << 20
ON_MAC = sys.platform == "darwin"
MAC_BUDGET_SHARE = 0.7  # of RAM; others report heavy swapping from about 0.75 on


def aligned_buffer(nbytes: int) -> np.ndarray:
    """Zeroed uint8 memory of its own mapping, which goes back to the system with its last view.

    Huge pages make direct reads about three times as fast. Only those wholly inside the buffer are asked for,
    so it never costs more than its size.
    """
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else ALIGNMENT
    mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % alignment
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # Advise the whole mapping where the size allows it. Advice for a part splits the mapping, and Linux limits a
        # process's mappings, whereas wholly advised neighbours merge into one.
        part = (start, nbytes - nbytes % HUGE_PAGE) if nbytes % HUGE_PAGE else ()
        with contextlib.suppress(OSError):  # a kernel built without them
            mapping.madvise(mmap.MADV_HUGEPAGE, *part)
    return whole[start : start + nbytes]


def most_mappings() -> int:
    """How many mappings the system allows a process. At the limit not even a thread can start."""
    return int(_read(Path("/proc/sys/vm/max_map_count")) or sys.maxsize)


def release_pages(buffer: np.ndarray) -> None:
    """Give an aligned part of a buffer back to the system while the rest of its mapping stays in use."""
    _libc().madvise(ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes), mmap.MADV_DONTNEED)


def lock_in_ram(buffer: np.ndarray, until_dropped: object = None) -> None:
    """Keep macOS from compressing or paging `buffer`, as it does to weights that lie idle for the length of a token.

    The lock ends with the buffer's mapping. If that outlives the buffer, name an object whose end is to unlock it.
    Linux is left alone: it pages only when memory is short, and by default allows a process to lock a few megabytes.
    """
    if not ON_MAC:
        return
    pages = ctypes.c_void_p(buffer.ctypes.data), ctypes.c_size_t(buffer.nbytes)
    if _libc().mlock(*pages):
        _warn_of_refused_lock()
    elif until_dropped is not None:
        weakref.finalize(until_dropped, _libc().munlock, *pages).atexit = False


def default_threads() -> int:
    """The fast cores that this process may use."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu") or 1
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(Path(topology.format(cpu))) or str(cpu) for cpu in os.sched_getaffinity(0)})]
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        match words.split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def cpu_name() -> str:
    """The processor's name, or its architecture where the system gives none."""
    if ON_MAC:
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
        _libc().sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
        return name.value.decode(errors="replace") or os.uname().machine
    rows = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    return next((value.strip() for key, _, value in rows if key.strip() == "model name"), os.uname().machine)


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
    if ON_MAC:
        task_info = (ctypes.c_uint64 * 12)()  # struct proc_taskinfo, whose second field is the resident size
        filled = _libc().proc_pidinfo(os.getpid(), 4, ctypes.c_uint64(0), task_info, ctypes.sizeof(task_info))
        return task_info[1] if filled > 0 else peak_resident_bytes()
    return _fields(Path("/proc/self/status")).get("VmRSS:", 0) * 1024 or peak_resident_bytes()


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


def raise_open_file_limit() -> None:
    """macOS starts at 256. Deltafin works within that, but a server's clients need descriptors too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10240 if hard == resource.RLIM_INFINITY else min(10240, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextlib.contextmanager
def keep_awake() -> Iterator[None]:
    """On a Mac, hold off idle sleep. A closed lid still sleeps."""
    guard = None
    if ON_MAC:
        with contextlib.suppress(OSError):
            guard = subprocess.Popen(["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL)
    try:
        yield
    finally:
        if guard is not None:
            guard.terminate()
            guard.wait()


@functools.cache
def _warn_of_refused_lock() -> None:
    warn("macOS refused to lock more weights in RAM, so it may compress them; if tokens slow down, lower K3_RAM_GB.")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _sysctl(name: str) -> int:
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    failed = _libc().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return 0 if failed else value.value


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
