"""The GPU's matmuls beside its memory read rate and torch's own matmul, the rate at which weights reach it, and
a long prompt on it beside the CPU.
"""

import contextlib
import functools
from typing import Any

import torch

from deltafin.checkpoint.layout import Format
from deltafin.kernels.gpu import GpuBackend, row_slice
from deltafin.kernels.probe import MATMULS, GpuProbe, SeededInputs, Shapes, best_seconds, stored_bytes
from deltafin.kernels.select import open_backend
from deltafin.settings import GB, Settings
from deltafin_bench.findings import Findings, by_round
from deltafin_bench.runner import Runner
from deltafin_bench.workbench import Workbench, model_bytes, require_memory

WEIGHT_BYTES = 512 << 20  # several times any GPU's cache


def measure(settings: Settings) -> dict[str, Any]:
    with contextlib.closing(open_backend(settings)) as backend:
        if not isinstance(backend, GpuBackend):
            return {"skipped": "no GPU is in use"}
        return measure_backend(backend, Shapes(), WEIGHT_BYTES)


def measure_backend(gpu: GpuBackend, shapes: Shapes, weight_bytes: int) -> dict[str, Any]:
    """Measures the exact kernels, whatever K3_APPROX says."""
    gpu.use_fp16_from(None)
    read_gb_s = _read_rate(gpu, weight_bytes)
    kernels, prompts = {}, {}
    for stored_as in MATMULS:
        alone, by_matrix = _kernel_rates(gpu, stored_as, shapes, weight_bytes)
        kernels[stored_as.name.lower()] = {
            "gb_s": alone,
            "share_of_read": alone / read_gb_s,
            "by_matrix_gb_s": by_matrix,
            "by_matrix_share_of_read": by_matrix / read_gb_s,
        }
        race = GpuProbe(gpu, shapes).race(stored_as)
        prompts[stored_as.name.lower()] = race.fault or race.share_of_rival
    return {
        "device": gpu.name,
        "model": gpu.model,
        "read_gb_s": read_gb_s,
        "one_token": kernels,
        "prompt_share_of_torch": prompts,
        "upload_gb_s": None if gpu.shares_host_memory else _upload_rate(gpu, shapes.block_bytes),  # None: no copy
    }


def measure_prefill(bench: Workbench) -> Findings:
    """Three engines that each hold the whole slice take turns at the same prompts."""
    if not bench.gpu_figures:
        return Findings({"skipped": "no GPU is in use"})
    require_memory(3 * model_bytes(bench.config, bench.spine))
    tokens, sides = bench.sizes.long_tokens, {}
    with contextlib.ExitStack() as engines:
        for name in ("cpu", "gpu", "gpu_approx"):
            device = "cpu" if name == "cpu" else bench.settings.device
            settings = bench.installed(device=device, approx=name == "gpu_approx", state_gb=0)
            runner = engines.enter_context(contextlib.closing(Runner(settings)))
            bench.require_whole(runner.engine.plan)
            runner.load(bench.prompt(bench.sizes.loading_tokens if name == "cpu" else tokens))  # compiles its kernels
            sides[name] = functools.partial(runner.run, tokens=1)
        runs = bench.race("Long prompts, on the CPU and the GPU", 30, sides, tokens)
        figures = {"prompt_tokens": tokens, "modeling": runner.engine.setup.modeling}
    rates = {name: [tokens / run.seconds[0] for run in done] for name, done in runs.items()}
    ratios = {f"{name}_prefill_of_cpu": by_round(rates[name], rates["cpu"]) for name in ("gpu", "gpu_approx")}
    return Findings(figures | {f"{name}_tokens_per_s": rate for name, rate in rates.items()}, ratios)


def _read_rate(gpu: GpuBackend, nbytes: int) -> float:
    """Takes the faster of torch's two ways to add up a buffer, because a slow one would flatter our kernels."""
    values = torch.ones(nbytes // 4096, 1024, device=gpu.device)
    seconds = min(best_seconds(gpu, values.sum), best_seconds(gpu, lambda: values.sum(1)))
    return values.nbytes / seconds / GB


def _kernel_rates(gpu: GpuBackend, stored_as: Format, s: Shapes, nbytes: int) -> tuple[float, float]:
    """GB/s for all the weights in one call, and for calls of one K3 matrix each, which pay Python's overhead."""
    is_expert = stored_as is Format.MXFP4
    step, columns = (s.expert_width, s.expert_latent) if is_expert else (s.heads * s.head_dim, s.hidden)
    inputs, rows = SeededInputs(gpu), nbytes // stored_as.row_bytes(columns)
    weights, x = inputs.matrix(stored_as, rows, columns), inputs.floats(1, columns)
    matrices = [row_slice(weights, start, min(start + step, rows)) for start in range(0, rows, step)]
    stored_gb = stored_bytes(weights) / GB
    gpu.matmul(x, weights)
    alone = best_seconds(gpu, lambda: gpu.matmul(x, weights))
    return stored_gb / alone, stored_gb / best_seconds(gpu, lambda: [gpu.matmul(x, m) for m in matrices])


def _upload_rate(gpu: GpuBackend, block_bytes: int) -> float:
    """GB/s with a wait after each block, as in the ring, which must not refill a slot that is still being copied."""
    slots = [gpu.host_buffer(block_bytes) for _ in range(4)]
    for slot in slots:
        slot[:] = 1

    def send() -> None:
        for slot in slots:
            gpu.upload(slot)
            gpu.finish_reading()

    return len(slots) * block_bytes / best_seconds(gpu, send) / GB
