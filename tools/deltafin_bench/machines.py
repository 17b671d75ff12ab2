"""Decode on two and on four machines against one, where a machine is a process with a slow drive of its own.

The model is the slice with K3's 896 experts in each layer, mapped onto fewer files, so that a token's experts fall
into the shares as unevenly as K3's would. The head pins the spine and holds the first share. Each other share is a real
worker on loopback, with encrypted messages. Nobody caches an expert, and every process's reads are held to one rate.

That rate sets the time, and not the machine's mood, so the three take no turns. One machine reads the same number of
experts for every token, so it is timed on the start of each reply only. A pool waits for its fullest share, which
varies from layer to layer, and so it needs more tokens.
"""

import contextlib
import functools
import importlib.util
import secrets
import socket
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import k3_config
from deltafin.console import memory_size, size
from deltafin.install import filesystem
from deltafin.install.shares import Share
from deltafin.kernels import native
from deltafin.packages import declared, pip_command
from deltafin.settings import Address, Settings, SpineKind
from deltafin.storage.plan import USUAL_PROCESS_BYTES
from deltafin_bench import disk, mapped
from deltafin_bench.findings import Findings, Unmeasurable
from deltafin_bench.runner import Run, Runner, speedup
from deltafin_bench.sizes import Sizes
from deltafin_bench.workbench import Workbench, model_bytes, require_memory, slice_config

POOLS = {"two": 2, "four": 4}
ROUNDS = 2


def config_of(sizes: Sizes) -> ModelConfig:
    return ModelConfig.parse(k3_config(**{**sizes.slice, "num_experts": sizes.pooled_experts}))


def disk_bytes(sizes: Sizes, spine: SpineKind) -> int:
    config = config_of(sizes)
    return mapped.spine_bytes(config, spine, config.layers) + mapped.experts_bytes(config, slice_config(sizes).experts)


def measure(bench: Workbench) -> Findings:
    sizes, config, folder = bench.sizes, config_of(bench.sizes), bench.folder / "machines"
    if importlib.util.find_spec("cryptography") is None:
        raise Unmeasurable(f"a pool needs another package; run `{pip_command(declared('pool'))}`")
    require_memory(model_bytes(config, bench.spine, experts_per_layer=0) + max(POOLS.values()) * USUAL_PROCESS_BYTES)
    bench.remove_slice()
    library = native.load(bench.settings)
    experts = mapped.generate_experts(config, bench.config.experts, folder / "experts", library)
    disk.require_direct_reads(experts[0].path)
    # With favourite experts, the few layers' luck in how those fall into the shares would decide every token.
    weights = mapped.generate(config, bench.spine, config.layers, experts, folder / "spine", library, skewed=False)
    disk.evict(folder)
    settings = replace(bench.settings, root=folder / "root", device="cpu", pin_layers=None, spec=False, state_gb=0)
    settings = replace(settings, cluster_key=secrets.token_hex(16))
    prompts = [bench.prompt(1) for _ in range(ROUNDS)]
    runs = {"one": _decode(bench, settings, weights, 1, prompts)}
    runs |= {name: _decode(bench, settings, weights, count, prompts) for name, count in POOLS.items()}
    filesystem.delete(folder)
    for alone, two, four in zip(*runs.values(), strict=True):
        if two.ids != four.ids or two.ids[: len(alone.ids)] != alone.ids:
            raise AssertionError("a pool changed the reply")

    figures = {name: _figures(done, config) for name, done in runs.items()}
    ratios = {f"{name}_machines_of_one": speedup(runs[name], runs["one"]) for name in POOLS}
    note = (
        f"The machines are processes on this one, and each reads at {size(sizes.slow_drive_bytes_per_s)}/s. "
        "The spine is in memory; a head that streams it gains far less."
    )
    return Findings({"drive_mb_s": sizes.slow_drive_bytes_per_s / 1e6, **figures}, ratios, [note])


def _decode(
    bench: Workbench, settings: Settings, weights: mapped.MappedWeights, machines: int, prompts: list[list[int]]
) -> list[Run]:
    """A prompt of one token is a pass like any other here, so every pass is timed once the spine is pinned."""
    rate = bench.sizes.slow_drive_bytes_per_s
    tokens = bench.sizes.pooled_tokens if machines > 1 else bench.sizes.unpooled_tokens
    own, *others = (weights.holding(Share.parse(f"{n}/{machines}")) for n in range(1, machines + 1))
    with contextlib.ExitStack() as stack:
        settings = replace(settings, workers=_start_workers(stack, settings, others, rate))
        head = stack.enter_context(contextlib.closing(Runner(settings, own, cache_experts=False)))
        if (plan := head.engine.plan).streamed_bytes:
            raise Unmeasurable(f"the engine's budget of {memory_size(plan.budget_bytes)} does not hold the spine")
        head.run(bench.prompt(1), 1)
        head.engine.drive.reader.held_to = rate
        runs = [replace(head.run(prompt, tokens), untimed=0) for prompt in prompts]
    host.release_free_memory()
    return runs


def _start_workers(
    stack: contextlib.ExitStack, settings: Settings, shares: list[mapped.MappedWeights], rate: float
) -> tuple[Address, ...]:
    """All at once, since each imports torch. Each gets one thread, because they share this machine's cores."""
    from deltafin.pool.worker import Worker

    def start(weights: mapped.MappedWeights) -> Address:
        opener = functools.partial(weights.holding, weights.share)
        worker = Worker(
            Address("127.0.0.1", 0), replace(settings, threads=1), opener, read_rate=rate, cache_experts=False
        )
        stack.callback(worker.close)
        stop, ours = map(stack.enter_context, socket.socketpair())
        serving = threading.Thread(target=worker.serve_forever, args=(stop,), daemon=True)
        serving.start()
        stack.callback(serving.join)
        stack.callback(ours.close)
        return worker.address

    with ThreadPoolExecutor(max(POOLS.values())) as pool:
        return tuple(pool.map(start, shares))


def _figures(runs: list[Run], config: ModelConfig) -> dict[str, object]:
    return {
        "token_ms": [1e3 * run.token_s for run in runs],
        "timed_tokens": sum(len(run.ids) for run in runs),
        "heads_expert_reads_per_layer": [statistics.fmean(run.expert_reads) / len(config.moe_layers) for run in runs],
    }
