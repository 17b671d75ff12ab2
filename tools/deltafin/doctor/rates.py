"""How fast this machine reads and multiplies, measured with the engine's own reader and kernel."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from deltafin import host
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.weights import Span
from deltafin.doctor.checks import GpuCheck
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.settings import Settings, SpineKind
from deltafin.storage.drive import READER_THREADS, Reader, window_bytes

SPAN_BYTES = 1071 * host.ALIGNMENT  # one of K3's experts
MOST_SPANS = 32
MOST_WRITING_S = 5.0
READING_S = 1.5
SCRATCH_PREFIX = ".deltafin-doctor-"

MANY_TOKENS = 64
ROWS, COLUMNS = 3072, 7168  # about one block of the spine
WEIGHT_BYTES = 512 << 20  # more than a CPU's caches hold
TIMING_S = 0.15


@dataclass(frozen=True)
class DriveRate:
    """Of folders that share their free space."""

    folder: Path
    bytes_per_s: float
    cpu_s_per_byte: float  # for the system calls and the checksum
    device: str = ""  # the physical drive, if it is known. Its partitions do not read at once


@dataclass(frozen=True)
class ComputeRate:
    threads: int
    one_token_s: dict[str, float]  # for each byte of weights, by format
    many_tokens_s: dict[str, float]  # the same for MANY_TOKENS at once
    first_touch_s: float = 0.0  # for each byte of fresh memory, which a virtual machine is slow to hand over
    is_gpu: bool = False
    card_bytes: int | None = None  # of a GPU that has memory of its own

    def with_gpu(self, gpu: GpuCheck | None) -> "ComputeRate":
        """With the matmuls at the rates of the GPU's first-use check, if there are any."""
        if gpu is None or not (speeds := gpu.speeds):
            return self
        one = {name: speed["one_token_s"] for name, speed in speeds.items()}
        many = {name: one[name] + (MANY_TOKENS - 1) * speed["further_token_s"] for name, speed in speeds.items()}
        one, many = self.one_token_s | one, self.many_tokens_s | many
        return replace(self, one_token_s=one, many_tokens_s=many, is_gpu=True, card_bytes=gpu.card_bytes)


@dataclass(frozen=True)
class Machine:
    spine_drives: dict[SpineKind, DriveRate]
    expert_drives: tuple[DriveRate, ...]  # a layer's experts are spread evenly over them
    compute: ComputeRate | None  # None without a kernel: the forecast then counts the drives alone
    two_bit_drives: tuple[tuple[DriveRate, float], ...] = ()  # of layers that lie apart, with their share of the bytes

    def compute_s(self, bytes_by_format: Mapping[Format, float], tokens: float) -> float:
        if self.compute is None:
            return 0.0
        one, many = (
            sum(nbytes * rates[stored_as.value] for stored_as, nbytes in bytes_by_format.items())
            for rates in (self.compute.one_token_s, self.compute.many_tokens_s)
        )
        return one + max(0.0, many - one) * (tokens - 1) / (MANY_TOKENS - 1)


def read_rate(folder: Path, spans: Sequence[Span], library: native.Library | None) -> DriveRate:
    """Direct reads of `spans`, over and over, on as many threads as the engine has. No library means no checksums."""
    reader = Reader(library.crc32c if library else lambda data: 0, "check the drive")
    turns = itertools.cycle(spans)
    buffers = [host.aligned_buffer(window_bytes(max(span.length for span in spans))) for _ in range(READER_THREADS)]
    for buffer in buffers:
        buffer.fill(0)  # touch it before the timing, because the engine reads into buffers that it reuses

    def read_until_the_end(buffer: np.ndarray) -> None:
        reader.read(next(turns), buffer)
        while time.perf_counter() - start < READING_S:
            reader.read(next(turns), buffer)

    start, cpu_start = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(READER_THREADS) as pool:
        list(pool.map(read_until_the_end, buffers))
    seconds, cpu_s = time.perf_counter() - start, time.process_time() - cpu_start
    return DriveRate(folder, reader.bytes_read / seconds, cpu_s / reader.bytes_read)


@contextlib.contextmanager
def scratch_spans(folder: Path, library: native.Library | None) -> Iterator[list[Span]]:
    """A temporary file of random bytes in `folder`, on the drive and not in the page cache."""
    for leftover in folder.glob(f"{SCRATCH_PREFIX}*"):  # remove what a doctor that was killed left behind
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > 3600:
                leftover.unlink()
    room = filesystem.free_bytes(folder) // 4
    length = min(SPAN_BYTES, room - room % host.ALIGNMENT)
    if length == 0:
        raise DeltafinError("it is full")
    count, data = min(MOST_SPANS, room // length), host.aligned_buffer(length)
    data[:] = np.random.default_rng().integers(0, 1 << 64, length // 8, np.uint64).view(np.uint8)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=SCRATCH_PREFIX) as file:
        spans: list[Span] = []
        start = time.perf_counter()
        while len(spans) < count and (not spans or time.perf_counter() - start < MOST_WRITING_S):
            data += 1  # make each span differ, because some filesystems store equal blocks once
            span = Span(Path(file.name), len(spans) * length, length)
            spans.append(replace(span, crc32c=library.crc32c(data)) if library else span)
            host.write_uncached(file.fileno(), data.data)  # macOS would serve even direct reads from the cache
            os.fsync(file.fileno())  # wait for each write, so that the time limit holds on a slow drive
        host.sync(file.fileno())
        yield spans


def compute_rate(library: native.Library, settings: Settings) -> ComputeRate:
    weights = host.aligned_buffer(WEIGHT_BYTES)
    start = time.perf_counter()
    weights.fill(0x3C)  # an ordinary number in every format
    first_touch_s = (time.perf_counter() - start) / WEIGHT_BYTES
    scales = np.full(ROWS * max(f.scale_bytes(COLUMNS) for f in native.FORMAT_CODES), 0x7C, np.uint8)
    x, out = np.ones((MANY_TOKENS, COLUMNS), np.float32), np.zeros((MANY_TOKENS, ROWS), np.float32)

    def seconds_per_byte(stored_as: Format, tokens: int) -> float:
        block_bytes, scale_bytes = ROWS * stored_as.row_bytes(COLUMNS), ROWS * stored_as.scale_bytes(COLUMNS)
        addresses = itertools.cycle(weights.ctypes.data + n * block_bytes for n in range(WEIGHT_BYTES // block_bytes))

        def multiply() -> None:
            address = next(addresses)
            scales_or_end = scales.ctypes.data if scale_bytes else address + block_bytes
            matrix = native.FORMAT_CODES[stored_as], address, scales_or_end, ROWS, COLUMNS
            if library.functions.df_matmul(
                context.handle, *matrix, x.ctypes.data, COLUMNS, tokens, out.ctypes.data, ROWS
            ):
                raise MemoryError

        return _median_seconds(multiply) / (block_bytes + scale_bytes)

    threads = settings.threads or host.default_threads()
    with contextlib.closing(native.Context(library, settings.kernel, threads)) as context:
        if settings.approx:
            context.approximate()
        one, many = ({f.value: seconds_per_byte(f, tokens) for f in native.FORMAT_CODES} for tokens in (1, MANY_TOKENS))
        return ComputeRate(context.threads, one, many, first_touch_s)


def _median_seconds(work: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < TIMING_S:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))
