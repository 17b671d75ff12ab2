"""K3 at its real size, on random weights that `mapped` spreads over a few files.

Each budget runs in a fresh process, so that its peak memory is its own. The prompt runs cold, and pins layers on its
way. One token after it goes untimed, since it finds the ring full.
"""

import shutil
import statistics
from dataclasses import replace

from deltafin.bench import disk, mapped
from deltafin.bench.findings import Findings
from deltafin.bench.runner import UNTIMED_TOKENS, Runner
from deltafin.bench.sizes import Sizes
from deltafin.bench.workbench import Workbench, model_bytes, token_bytes
from deltafin.bench.worker import Worker
from deltafin.checkpoint import synthetic
from deltafin.checkpoint.config import ModelConfig
from deltafin.console import duration, memory_size, say, size
from deltafin.kernels import native
from deltafin.settings import GIB, Settings


def disk_bytes(sizes: Sizes, spine: str) -> int:
    return mapped.generated_bytes(_config(sizes), spine, sizes.distinct_layers, sizes.distinct_experts)


def measure(bench: Workbench) -> Findings:
    bench.remove_slice()
    sizes, spine, config, folder = bench.sizes, bench.settings.spine, _config(bench.sizes), bench.folder / "full-size"
    note = (
        f"{config.layers} layers with {config.experts} experts each ({size(model_bytes(config, spine))}) are mapped "
        f"onto {size(disk_bytes(sizes, spine))} of generated files, which are deleted afterwards. No cache of the "
        "engine's profits from that; one inside the drive, or under a virtual disk, may."
    )
    say(note)
    library = native.load(bench.settings)
    weights = mapped.generate(config, spine, sizes.distinct_layers, sizes.distinct_experts, folder, library)
    disk.require_direct_reads(weights.locate_expert(0, 0).path)
    disk.evict(folder)
    figures: dict[str, object] = {"weights_gb_per_token": token_bytes(config, spine) / 1e9}
    for name, ram_gb in ((f"{sizes.small_budget_gb:g}gb", sizes.small_budget_gb), ("default", bench.settings.ram_gb)):
        figures[name] = _at_budget(bench, replace(bench.settings, root=folder / name, ram_gb=ram_gb), weights)
    shutil.rmtree(folder)
    return Findings(figures, notes=[note])


def _config(sizes: Sizes) -> ModelConfig:
    return ModelConfig.parse(synthetic.k3_config(**sizes.full))


def _at_budget(bench: Workbench, settings: Settings, weights: mapped.MappedWeights) -> dict[str, object]:
    with Worker(Runner, settings, weights) as engine:
        run = engine.call("decode", bench.prompt(bench.sizes.prefill_tokens), bench.sizes.full_tokens)
        setup, plan = engine.call("choices")
    peak = memory_size(run.stats.peak_rss_bytes)
    say(f"{duration(run.seconds[0])} for the prompt and {duration(run.token_s)} a token, in {peak}.")
    moe_layers = len(weights.config.moe_layers)
    return {
        "modeling": setup.modeling,
        "token_s": run.token_s,
        "prefill_tokens": bench.sizes.prefill_tokens,
        "prefill_s": run.seconds[0],
        "peak_rss_gib": run.stats.peak_rss_bytes / GIB,
        "budget_gib": plan.budget_bytes / GIB,
        "pinned_gib": plan.pinned_bytes / GIB,
        "read_gb_per_token": run.token_bytes_read / 1e9,
        "expert_reads_per_layer": {
            "prefill": run.expert_reads[0] / moe_layers,
            "token": statistics.fmean(run.expert_reads[UNTIMED_TOKENS:]) / moe_layers,
        },
        "phases_s": run.profile,
    }
