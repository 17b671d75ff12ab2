"""One token's matmul by IQ2_XS weights, against ggml's: the same weights and threads, a process each, in turns.

Each side goes through many matrices of an expert's shape, which together are far larger than the CPU's caches, and
rounds the activations anew for each if it rounds them. ggml gets them all as one graph, as llama.cpp would give them,
and Deltafin one by one from Python, as the engine does. The results are compared.
"""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Matrix
from deltafin.kernels.cpu import CpuBackend
from deltafin_bench.findings import Findings, by_round
from deltafin_bench.kernels import EXPERT_SHAPE
from deltafin_bench.llama import Matmuls
from deltafin_bench.synthetic import random_rows
from deltafin_bench.workbench import Workbench, require_memory
from deltafin_bench.worker import Worker

TURNS = 3  # of each side in a round, which counts their median
SETTLING_S = 0.05  # before a turn, so that the other side's threads have stopped spinning
MOST_ERROR = 0.02  # rounding the activations to 8 bits gives about 0.007


def measure(bench: Workbench) -> Findings:
    require_memory(2 * bench.sizes.kernel_bytes)
    columns, rng = EXPERT_SHAPE[1], np.random.default_rng(0)
    row_bytes = Format.IQ2_XS.row_bytes(columns)
    rows = min(EXPERT_SHAPE[0], math.ceil(bench.sizes.kernel_bytes / row_bytes))
    count = math.ceil(bench.sizes.kernel_bytes / (rows * row_bytes))
    x = rng.standard_normal((1, columns), np.float32)
    with contextlib.ExitStack() as stack:
        ours = {
            name: stack.enter_context(contextlib.closing(CpuBackend(replace(bench.settings, approx=name == "approx"))))
            for name in ("exact", "approx")
        }
        exact = ours["exact"]
        theirs = stack.enter_context(Worker(Matmuls, x, rows, row_bytes, count, exact.threads))
        matrices = []
        for stored in exact.host_buffer(count * rows * row_bytes).reshape(count, rows, row_bytes):
            stored[:] = random_rows(Format.IQ2_XS, rows, columns, rng)
            theirs.call("add", stored)
            matrices.append(Matrix(Format.IQ2_XS, rows, columns, exact.upload(stored.ravel())))
        results = {name: torch.empty(count, 1, rows) for name in ours}
        passes: dict[str, Callable[[], float]]
        passes = {name: functools.partial(_our_pass, ours[name], x, matrices, results[name]) for name in ours}
        passes["ggml"] = functools.partial(theirs.call, "run")
        rounds = [_round(passes) for _ in bench.sizes.rounds("Against ggml", 25)]
        others = {"approx": results["approx"][:, 0], "ggml": torch.from_numpy(theirs.call("results"))}
        findings = Findings({"kernel": exact.kernel, "threads": exact.threads, "llama_cpp": theirs.call("describe")})
    seconds = {name: [each[name] for each in rounds] for name in passes}
    for name, each in seconds.items():
        findings.figures[f"{name}_gweights_s"] = [count * rows * columns / s / 1e9 for s in each]
    for name, result in others.items():
        error = float((result - results["exact"][:, 0]).norm() / results["exact"].norm())
        findings.figures[f"{name}_error"] = error
        if not error < MOST_ERROR:
            findings.notes.append(
                f"The 2-bit results of {name} are not the exact ones, so it may not do the same work."
            )
    findings.ratios["two_bit_t1_of_ggml"] = by_round(seconds["ggml"], seconds["approx"])
    findings.ratios["exact_two_bit_t1_of_ggml"] = by_round(seconds["ggml"], seconds["exact"])
    return findings


def _our_pass(backend: CpuBackend, x: np.ndarray, matrices: list[Matrix], results: torch.Tensor) -> float:
    inputs, outs = torch.from_numpy(x), results.unbind()
    started = time.perf_counter()
    for matrix, out in zip(matrices, outs, strict=True):
        backend.matmul(inputs, matrix, out)
    return time.perf_counter() - started


def _round(passes: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The sides alternate often, since a shared machine's speed changes within a second."""
    seconds: dict[str, list[float]] = {name: [] for name in passes}
    for name in TURNS * list(passes):
        time.sleep(SETTLING_S)
        passes[name]()  # wakes its threads
        seconds[name].append(passes[name]())
    return {name: statistics.median(each) for name, each in seconds.items()}
