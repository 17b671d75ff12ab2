"""llama.cpp on the CPU, through the C functions that llama-cpp-python exposes, with nothing around them."""

import ctypes
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deltafin import host
from deltafin.errors import DeltafinError

CONTEXT_TOKENS = 512
GGML_F32, GGML_IQ2_XS = 0, 17  # as GGUF numbers its types
GRAPH_BYTES = 8 << 20  # more than ggml's graph and its records of the tensors take


class Llama:
    """`repack` lets llama.cpp copy weights into its fastest layout. Such copies cannot be paged from the file."""

    def __init__(self, path: Path, threads: int, repack: bool, longest_prompt: int = 0) -> None:
        import llama_cpp._logger  # only in its own process: on a Mac, its OpenMP beside torch's can abort

        self._api = llama_cpp
        llama_cpp._logger.logger.setLevel(logging.CRITICAL)
        self._api.llama_backend_init()
        loading = self._api.llama_model_default_params()
        loading.n_gpu_layers, loading.use_extra_bufts = 0, repack
        self._model = self._api.llama_model_load_from_file(bytes(path), loading)
        running = self._api.llama_context_default_params()
        running.n_ctx = running.n_batch = max(CONTEXT_TOKENS, longest_prompt)
        running.n_threads = running.n_threads_batch = threads
        self._context = self._model and self._api.llama_init_from_model(self._model, running)
        if not self._context:
            raise DeltafinError(
                f"llama-cpp-python {self._api.__version__} cannot load Kimi K3; install version 0.3.38 or later."
            )

    def describe(self) -> str:
        return _describe(self._api)

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        """Of the token after `prompt`, from an empty state."""
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), True)
        return self._feed(prompt).copy()

    def replay(self, prompt: Sequence[int], reply: Sequence[int]) -> list[float]:
        """The time that each token of `reply` takes to come; the first includes the prompt."""
        times = [time.perf_counter()]
        self.logits(prompt)
        times.append(time.perf_counter())
        for token in reply[:-1]:
            self._feed([token])
            times.append(time.perf_counter())
        return np.diff(times).tolist()

    def close(self) -> None:
        self._api.llama_free(self._context)
        self._api.llama_model_free(self._model)

    def _feed(self, ids: Sequence[int]) -> np.ndarray:
        tokens = (self._api.llama_token * len(ids))(*ids)
        if status := self._api.llama_decode(self._context, self._api.llama_batch_get_one(tokens, len(ids))):
            raise DeltafinError(f"llama.cpp failed to decode (status {status}); run the benchmark without --peer.")
        vocabulary = self._api.llama_vocab_n_tokens(self._api.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (vocabulary,))


class _InitParams(ctypes.Structure):
    _fields_ = [("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)]


class Matmuls:
    """One graph of ggml's that multiplies x [1, columns] by `count` matrices in IQ2_XS.

    They lie in the same kind of memory as Deltafin's weights, so both sides have huge pages or neither has.
    """

    def __init__(self, x: np.ndarray, rows: int, row_bytes: int, count: int, threads: int) -> None:
        import llama_cpp  # only in its own process, as above

        self._api, self._rows, self._columns = llama_cpp, rows, x.shape[1]
        llama_cpp.llama_backend_init()
        self._memory = host.aligned_buffer(count * rows * (row_bytes + 4) + GRAPH_BYTES)
        self._context = self._call("ggml_init", _InitParams(self._memory.size, self._memory.ctypes.data, False))
        self._graph = self._call("ggml_new_graph", self._context)
        self._backend = self._call("ggml_backend_cpu_init")
        self._call("ggml_backend_cpu_set_n_threads", self._backend, threads, result=None)
        self._x = self._tensor(GGML_F32, x)
        self._products: list[ctypes.c_void_p] = []

    def describe(self) -> str:
        return _describe(self._api)

    def add(self, stored: np.ndarray) -> None:
        """uint8 [rows, row_bytes]"""
        self._products.append(self._call("ggml_mul_mat", self._context, self._tensor(GGML_IQ2_XS, stored), self._x))
        self._call("ggml_build_forward_expand", self._graph, self._products[-1], result=None)

    def run(self) -> float:
        """The seconds that all of them take."""
        started = time.perf_counter()
        if status := self._call("ggml_backend_graph_compute", self._backend, self._graph, result=ctypes.c_int):
            raise DeltafinError(f"ggml failed to multiply (status {status}); run the benchmark without --peer.")
        return time.perf_counter() - started

    def results(self) -> np.ndarray:
        """[count, rows]"""
        places = (self._call("ggml_get_data", product) for product in self._products)
        return np.stack([np.frombuffer(ctypes.string_at(place, 4 * self._rows), np.float32) for place in places])

    def close(self) -> None:
        self._call("ggml_backend_free", self._backend, result=None)
        self._call("ggml_free", self._context, result=None)

    def _tensor(self, ggml_type: int, values: np.ndarray) -> ctypes.c_void_p:
        shape = ctypes.c_int64(self._columns), ctypes.c_int64(len(values))
        tensor = self._call("ggml_new_tensor_2d", self._context, ggml_type, *shape)
        ctypes.memmove(self._call("ggml_get_data", tensor), values.ctypes.data, values.nbytes)
        return tensor

    def _call(self, name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Any:
        """The package wraps none of these, but its library finds them among those that it is linked to."""
        function = self._api.llama_cpp._lib[name]
        function.restype = result
        answer = function(*arguments)
        return ctypes.c_void_p(answer) if result is ctypes.c_void_p else answer


def _describe(api: Any) -> str:
    return f"llama-cpp-python {api.__version__}: {api.llama_print_system_info().decode().strip(' |')}"
