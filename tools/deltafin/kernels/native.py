"""The C library through ctypes, without torch. Every call releases the GIL."""

import functools
import math
import re
import threading
import weakref
from ctypes import CDLL, c_double, c_float, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from deltafin.checkpoint.layout import ESCAPE_BYTES, GROUP, Format
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.kernels import build
from deltafin.settings import Settings

KERNELS = ("avx512", "avx2", "neon", "scalar")  # the fastest first
FORMAT_CODES = {Format.BF16: 0, Format.INT8: 1, Format.MXFP4: 2, Format.PACKED: 3, Format.INT6: 4, Format.INT4: 5}
FORMAT_CODES |= {Format.IQ2_XS: 6, Format.IQ3_XXS: 7}

_PROTOTYPE = re.compile(r"^EXPORT ([^(]+)\b(df_\w+)\(([^)]*)\)", re.MULTILINE)  # the result, the name, the arguments
_C_TYPES = {"int": c_int, "size_t": c_size_t, "uint32_t": c_uint32, "float": c_float, "double": c_double, "void": None}
_INT_IS_VALUE = ("df_version", "df_approximate", "df_threads")  # any other int result is nonzero for lack of memory


class Library:
    """Safe on any thread. `functions` are typed from their C prototypes. They check no argument, and raise
    MemoryError if they get no scratch space."""

    def __init__(self, functions: CDLL) -> None:
        source = "".join(path.read_text(encoding="utf-8") for path in build.source_files(build.source_path()))
        for result, name, arguments in _PROTOTYPE.findall(source):
            function = getattr(functions, name)
            function.restype = _c_type(result)
            function.argtypes = [_c_type(argument) for argument in arguments.split(",") if argument != "void"]
            if function.restype is c_int and name not in _INT_IS_VALUE:
                function.errcheck = _check_scratch
        self.functions = functions
        self._tables = {name: table for name in KERNELS if (table := functions.df_kernel(name.encode()))}
        self.kernels = tuple(self._tables)  # those that this CPU runs, the fastest first
        self._has_grids = False

    def choose(self, kernel: str) -> str:
        if kernel == "auto":
            return self.kernels[0]
        if kernel in self.kernels:
            return kernel
        choices = ", ".join(("auto", *self.kernels))
        raise DeltafinError(f"K3_KERNEL={kernel} needs instructions that this CPU lacks; set it to one of {choices}.")

    def table(self, kernel: str) -> int:
        return self._tables[self.choose(kernel)]

    def load_grids(self) -> None:
        """Give the library the tables of the 2-bit formats, which it needs before it multiplies by either."""
        with _lock:
            if not self._has_grids:
                from gguf.quants import IQ2_XS, IQ3_XXS

                IQ2_XS.init_grid()
                IQ3_XXS.init_grid()
                self.functions.df_set_grids(*(np.asarray(each.grid, np.uint8).tobytes() for each in (IQ2_XS, IQ3_XXS)))
                self._has_grids = True

    def crc32c(self, data: Any, crc: int = 0, kernel: str = "auto") -> int:
        """The CRC32C of any contiguous buffer. Pass an earlier result as `crc` to continue it."""
        view = np.frombuffer(data, np.uint8)
        return self.functions.df_crc32c(self.table(kernel), crc, view.ctypes.data, view.size)

    def encode(self, stored_as: Format, bf16_rows: np.ndarray, kernel: str = "auto") -> np.ndarray:
        """The bits of bf16 weights, uint16 [rows, columns], as the bytes of a block of PACKED, INT8, INT6 or INT4."""
        if bf16_rows.dtype != np.uint16 or bf16_rows.ndim != 2:
            raise TypeError(f"expected a uint16 matrix, not {bf16_rows.dtype} {bf16_rows.shape}")
        if stored_as not in (Format.PACKED, Format.INT8, Format.INT6, Format.INT4):
            raise TypeError(f"there is no encoder for {stored_as.value}")
        source = np.ascontiguousarray(bf16_rows)
        rows, columns = source.shape
        most_escapes = math.ceil(columns / GROUP) if stored_as is Format.PACKED else 0
        out = np.empty(rows * (stored_as.row_bytes(columns) + most_escapes * ESCAPE_BYTES), np.uint8)
        matrix = FORMAT_CODES[stored_as], source.ctypes.data, rows, columns
        size = self.functions.df_encode(self.table(kernel), *matrix, out.ctypes.data)
        if size > out.size:
            raise ValueError("a weight is not finite")
        return out[:size]

    def unpack(self, data: Any, rows: int, columns: int, kernel: str = "auto") -> np.ndarray:
        """The bf16 bits, uint16 [rows, columns], of a PACKED block in any contiguous buffer."""
        view, out = np.frombuffer(data, np.uint8), np.empty((rows, columns), np.uint16)
        check_size(Format.PACKED, rows, columns, view.size)
        self.functions.df_unpack(self.table(kernel), view.ctypes.data, view.size, rows, columns, out.ctypes.data)
        return out


def _c_type(declaration: str) -> Any:
    return c_void_p if "*" in declaration else _C_TYPES[declaration.split()[0]]


def _check_scratch(failed: int, *call: object) -> None:
    if failed:
        raise MemoryError("no memory for the kernel's scratch space")


@functools.lru_cache(maxsize=1 << 14)  # it runs for every streamed block
def check_size(stored_as: Format, rows: int, columns: int, nbytes: int) -> None:
    beyond_rows = nbytes - rows * stored_as.row_bytes(columns)
    if beyond_rows < 0 or (beyond_rows % ESCAPE_BYTES if stored_as is Format.PACKED else beyond_rows):
        raise ValueError(f"{nbytes} bytes are not {rows} rows of {columns} weights in {stored_as.value}")


class Context:
    """An instruction set, a pool of threads and scratch memory, for one thread at a time."""

    def __init__(self, library: Library, kernel: str, threads: int) -> None:
        self.kernel = library.choose(kernel)
        self._functions = library.functions
        self.handle: int = self._functions.df_open(library.table(kernel), threads)
        if not self.handle:
            raise MemoryError("no memory for the kernel's threads")
        self._finalizer = weakref.finalize(self, self._functions.df_close, self.handle)
        self._finalizer.atexit = False  # a daemon thread may still be inside a call
        self.threads: int = self._functions.df_threads(self.handle)
        if self.threads < threads:
            warn(f"The system allowed only {self.threads} of {threads} threads; set K3_THREADS to silence this.")

    def approximate(self) -> bool:
        """Multiply by integer dot products from now on. Returns whether the CPU has an instruction for them."""
        return bool(self._functions.df_approximate(self.handle))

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
