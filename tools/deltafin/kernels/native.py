"""The C library through ctypes, without torch. Every call releases the GIL."""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np

from deltafin.checkpoint.layout import Format
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.kernels import build
from deltafin.settings import Settings

KERNELS = ("avx512", "avx2", "neon", "scalar")  # the fastest first
FORMAT_CODES = {Format.BF16: 0, Format.INT8: 1, Format.MXFP4: 2}

_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "s": ctypes.c_char_p,
    "n": ctypes.c_size_t,
    "i": ctypes.c_int,
    "u": ctypes.c_uint32,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
    "-": None,
}
# The result's type, then the arguments', as in fused_gemv.c.
_SIGNATURES = {
    "df_kernel": "p s",
    "df_crc32c": "u pupn",
    "df_quantize_int8": "i ppnnp",
    "df_open": "p pi",
    "df_threads": "i p",
    "df_release_scratch": "- p",
    "df_close": "- p",
    "df_matmul": "i pippnnpnnpn",
    "df_situ": "- pppnffp",
    "df_expert": "i pppppppnnpnnffp",
    "df_sigmoid": "- ppnp",
    "df_row_sum": "- ppnnp",
    "df_softmax": "- ppnnp",
    "df_rms_norm": "- pppnnfp",
    "df_weighted_sum": "- pppnnnp",
    "df_conv": "i pppnnnp",
    "df_kda": "i ppppppppfppnnnp",
    "df_latent_attention": "i ppippnnnnnnnfp",
    "df_index_scores": "i ppppnnnnnp",
    "df_read_memory": "n ppnin",
    "df_burn_fma": "d pn",
}


class Library:
    """Safe on any thread. `functions` holds the raw entry points, which check nothing."""

    def __init__(self, functions: ctypes.CDLL) -> None:
        for name, signature in _SIGNATURES.items():
            result, arguments = signature.split()
            function = getattr(functions, name)
            function.restype, function.argtypes = _TYPES[result], [_TYPES[code] for code in arguments]
        self.functions = functions
        self._tables = {name: table for name in KERNELS if (table := functions.df_kernel(name.encode()))}
        self.kernels = tuple(self._tables)  # those that this CPU runs, the fastest first

    def choose(self, kernel: str) -> str:
        if kernel == "auto":
            return self.kernels[0]
        if kernel not in self.kernels:
            choices = ", ".join(("auto", *self.kernels))
            raise DeltafinError(
                f"K3_KERNEL={kernel} needs instructions that this CPU lacks; set it to one of {choices}."
            )
        return kernel

    def table(self, kernel: str) -> int:
        return self._tables[self.choose(kernel)]

    def crc32c(self, data: Any, crc: int = 0, kernel: str = "auto") -> int:
        """The CRC32C of any contiguous buffer. Pass an earlier result as `crc` to continue it."""
        view = np.frombuffer(data, np.uint8)
        return self.functions.df_crc32c(self.table(kernel), crc, view.ctypes.data, view.size)

    def quantize_int8(self, bf16_rows: np.ndarray, kernel: str = "auto") -> np.ndarray:
        """The bits of bf16 weights, uint16 [rows, columns], as Format.INT8 rows."""
        if bf16_rows.dtype != np.uint16 or bf16_rows.ndim != 2:
            raise TypeError(f"expected a uint16 matrix, not {bf16_rows.dtype} {bf16_rows.shape}")
        source = np.ascontiguousarray(bf16_rows)
        rows, columns = source.shape
        out = np.empty((rows, Format.INT8.row_bytes(columns)), np.uint8)
        if self.functions.df_quantize_int8(self.table(kernel), source.ctypes.data, rows, columns, out.ctypes.data):
            raise ValueError("a weight is not finite")
        return out


class Context:
    """An instruction set, a pool of threads and scratch memory, for one thread at a time."""

    def __init__(self, library: Library, kernel: str, threads: int) -> None:
        self.kernel = library.choose(kernel)
        handle = library.functions.df_open(library.table(kernel), threads)
        if not handle:
            raise MemoryError("no memory for the kernel's threads")
        self.handle: int = handle
        self._functions = library.functions
        self._finalizer = weakref.finalize(self, library.functions.df_close, handle)
        self._finalizer.atexit = False  # a daemon thread may still be inside a call
        self.threads: int = library.functions.df_threads(handle)
        if self.threads < threads:
            warn(f"The system allowed only {self.threads} of {threads} threads; set K3_THREADS to silence this.")

    def release_scratch(self) -> None:
        if self._finalizer.alive:
            self._functions.df_release_scratch(self.handle)

    def close(self) -> None:
        if self._finalizer.alive:
            self._finalizer()
            del self.handle  # so that a later call is an exception, not a stale pointer


_lock = threading.Lock()
_library: Library | None = None


def load(settings: Settings) -> Library:
    """The process's one library, built first if need be."""
    global _library
    with _lock:
        if _library is None:
            _library = Library(build.open_library(settings, build.source_path()))
        return _library
