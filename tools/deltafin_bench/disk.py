"""The drive's ceiling: the best rate of bare direct reads, with no checksum and no compute.

A search over thread counts and read sizes picks two finalists. Both then run in each round beside the engine, on
the engine's own files, and the one with the better median is the ceiling.
"""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deltafin import host
from deltafin_bench.findings import Unmeasurable

THREADS = (1, 2, 4, 8, 16)
READ_BYTES = (1 << 20, 8 << 20, 24 << 20)
MS_INVALIDATE = 2  # macOS's


class Way(NamedTuple):
    threads: int
    read_bytes: int

    def __str__(self) -> str:
        return f"{self.threads} x {self.read_bytes >> 20} MiB"


class DiskCeiling:
    def __init__(self, paths: Sequence[Path], probe_bytes: int) -> None:
        require_direct_reads(paths[0])
        self._sizes = {path: path.stat().st_size for path in paths}
        self._position = 0  # goes on through the files, so that no try reads what the last one left in a drive's cache
        self._buffers = [host.aligned_buffer(max(READ_BYTES)) for _ in range(max(THREADS))]
        for buffer in self._buffers:
            buffer.fill(1)
        ways = [Way(*pair) for pair in itertools.product(THREADS, READ_BYTES)]
        self._search = {way: self._rate(way, probe_bytes) for way in ways}
        self._finalists = sorted(ways, key=self._search.__getitem__)[-2:]

    def measure(self, nbytes: int) -> dict[Way, float]:
        """One round: bytes a second for each finalist."""
        return {way: self._rate(way, nbytes) for way in self._finalists}

    def best(self, rounds: Sequence[dict[Way, float]]) -> tuple[Way, list[float]]:
        way = max(self._finalists, key=lambda way: statistics.median(rates[way] for rates in rounds))
        return way, [rates[way] for rates in rounds]

    def figures(self) -> dict[str, Any]:
        return {str(way): rate / 1e9 for way, rate in self._search.items()}

    def _rate(self, way: Way, nbytes: int) -> float:
        with contextlib.ExitStack() as stack:
            reads = []
            for path, size in self._sizes.items():
                descriptor = host.open_direct(path)
                stack.callback(os.close, descriptor)
                reads += [(descriptor, offset) for offset in range(0, size, way.read_bytes)]
            first, count = self._position // way.read_bytes, math.ceil(nbytes / way.read_bytes)
            pending = iter([reads[n % len(reads)] for n in range(first, first + count)])
            self._position += nbytes

            def drain(buffer: np.ndarray) -> int:
                return sum(os.preadv(file, [buffer[: way.read_bytes].data], offset) for file, offset in pending)

            pool = stack.enter_context(ThreadPoolExecutor(way.threads))
            started = time.perf_counter()
            return sum(pool.map(drain, self._buffers[: way.threads])) / (time.perf_counter() - started)


def require_direct_reads(path: Path) -> None:
    """Without them, a generated file would be served from the page cache, which the real model never fits in."""
    try:
        descriptor = host.open_direct(path)
        try:
            os.preadv(descriptor, [host.aligned_buffer(host.ALIGNMENT).data], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise Unmeasurable(f"the folder refuses direct reads ({error.strerror}); give --dir another") from None


def evict(folder: Path) -> None:
    """Write out the files under `folder` and drop them from the page cache.

    Otherwise their writing would overlap a measurement, and macOS would serve even uncached reads from memory.
    """
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            evict_file(path)


def evict_file(path: Path) -> None:
    """Have the page cache forget a file that is not empty."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if sys.platform == "darwin":
            mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            ctypes.CDLL(None).msync(ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(mapped.nbytes), MS_INVALIDATE)
        else:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
