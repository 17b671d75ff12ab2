"""K3 at its real size, on random weights that `mapped` spreads over a few files.

Each budget runs in a fresh process, so that its peak memory is its own. The prompt runs cold, and pins layers on its
way. One token after it goes untimed, since it finds the ring full.

Sharing is measured in the small budget. Eight unrelated replies decode together between two runs of one reply, in
one process. Prompts are scored one by one, and then together in a fresh process, which has nothing pinned yet.
"""

import statistics
from dataclasses import replace
from pathlib import Path

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import k3_config
from deltafin.console import duration, memory_size, progress, say, size
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.settings import GIB, Settings, SpineKind
from deltafin_bench import disk, mapped
from deltafin_bench.findings import Findings
from deltafin_bench.runner import UNTIMED_TOKENS, Run, Runner
from deltafin_bench.sizes import Sizes
from deltafin_bench.workbench import Workbench, model_bytes, token_bytes
from deltafin_bench.worker import Worker

BATCH = 8
SCORED_PROMPTS, SCORED_TOKENS = 16, 8


def config_of(sizes: Sizes) -> ModelConfig:
    return ModelConfig.parse(k3_config(**sizes.full))


def disk_bytes(sizes: Sizes, spine: SpineKind) -> int:
    config = config_of(sizes)
    return mapped.spine_bytes(config, spine, sizes.distinct_layers) + mapped.experts_bytes(
        config, sizes.distinct_experts
    )


def mapping_note(sizes: Sizes, spine: SpineKind) -> str:
    config = config_of(sizes)
    return (
        f"{config.layers} layers with {config.experts} experts each ({size(model_bytes(config, spine))} with the "
        f"{spine} spine) are mapped onto {size(disk_bytes(sizes, spine))} of generated files, which are deleted "
        "afterwards. No cache of the engine's profits from that; one inside the drive, or under a virtual disk, may."
    )


def generate(bench: Workbench, folder: Path) -> tuple[mapped.MappedWeights, str]:
    """The model, in place of the slice, and the note on its mapping."""
    bench.remove_slice()
    sizes, spine, config = bench.sizes, bench.spine, config_of(bench.sizes)
    say(note := mapping_note(sizes, spine))
    library = native.load(bench.settings)
    experts = mapped.generate_experts(config, sizes.distinct_experts, folder / "experts", library)
    disk.require_direct_reads(experts[0].path)
    weights = mapped.generate(config, spine, sizes.distinct_layers, experts, folder / spine, library)
    disk.evict(folder)
    return weights, note


def measure(bench: Workbench) -> Findings:
    sizes, spine, config, folder = bench.sizes, bench.spine, config_of(bench.sizes), bench.folder / "full-size"
    weights, note = generate(bench, folder)
    figures: dict[str, object] = {"weights_gb_per_token": token_bytes(config, spine) / 1e9}
    small = replace(bench.settings, root=folder / "small", ram_gb=sizes.small_budget_gb)
    figures["scoring"], scoring_ratio = _scoring(bench, small, weights)
    with Worker(Runner, small, weights) as engine:
        figures[f"{sizes.small_budget_gb:g}gb"], single = _one_reply(bench, engine, config)
        figures["batch"], batch_ratio = _replies_together(bench, engine, single)
    with Worker(Runner, replace(bench.settings, root=folder / "default"), weights) as engine:
        figures["default"], _ = _one_reply(bench, engine, config)
    filesystem.delete(folder)
    return Findings(figures, {"batch8_of_single": [batch_ratio], "batch_scoring_of_single": [scoring_ratio]}, [note])


def measure_batch(bench: Workbench) -> Findings:
    """Only the shared passes of `measure`, without the prompts and the scoring that take most of its hour."""
    folder = bench.folder / "full-size"
    weights, note = generate(bench, folder)
    settings = replace(bench.settings, root=folder / "root", ram_gb=bench.sizes.small_budget_gb)
    with Worker(Runner, settings, weights) as engine:
        single = engine.call("decode", bench.prompt(1), bench.sizes.full_tokens)
        figures, ratio = _replies_together(bench, engine, single)
    filesystem.delete(folder)
    return Findings(figures, {"batch8_of_single": [ratio]}, [note])


def measure_prompts(bench: Workbench) -> Findings:
    """The wait for the first token in the small budget. Each prompt has a fresh process, with nothing in memory."""
    folder = bench.folder / "full-size"
    weights, note = generate(bench, folder)
    figures: dict[str, object] = {"budget_gib": bench.sizes.small_budget_gb}
    for tokens in bench.sizes.full_prompts:
        settings = replace(bench.settings, root=folder / str(tokens), ram_gb=bench.sizes.small_budget_gb)
        with Worker(Runner, settings, weights) as engine:
            setup, plan = engine.call("choices")
            run = engine.call("run", bench.prompt(tokens), 1)
        seconds, nbytes, peak_bytes = run.seconds[0], run.bytes_read[0], run.stats.peak_rss_bytes
        say(f"{tokens:,} tokens took {duration(seconds)} and read {size(nbytes)}, in {memory_size(peak_bytes)}.")
        figures |= {"modeling": setup.modeling, "longest_pass_tokens": plan.pass_tokens}
        figures[f"{tokens}_tokens"] = {
            "prefill_s": seconds,
            "read_gb": nbytes / 1e9,
            "peak_rss_gib": peak_bytes / GIB,
            "passes": run.stats.passes,
            "expert_reads_per_layer": run.expert_reads[0] / len(weights.config.moe_layers),
            "phases_s": run.profile,
        }
    filesystem.delete(folder)
    return Findings(figures, notes=[note])


def _scoring(bench: Workbench, settings: Settings, weights: mapped.MappedWeights) -> tuple[dict[str, object], float]:
    prompts = [bench.prompt(SCORED_TOKENS) for _ in range(SCORED_PROMPTS)]
    with Worker(Runner, settings, weights) as engine, progress("Scoring one by one", len(prompts), "prompt") as bar:
        one_by_one = 0
        for prompt in prompts:
            one_by_one += engine.call("scoring_bytes", [prompt])[0]
            bar.update()
    with Worker(Runner, settings, weights) as engine:
        together, peak_bytes = engine.call("scoring_bytes", prompts)
    say(f"Scoring read {size(one_by_one)} one by one, and {size(together)} together.")
    figures = {"one_by_one_gb": one_by_one / 1e9, "together_gb": together / 1e9, "peak_rss_gib": peak_bytes / GIB}
    return figures, one_by_one / together


def _replies_together(bench: Workbench, engine: Worker, before: Run) -> tuple[dict[str, object], float]:
    shared = engine.call("decode_together", [bench.prompt(1) for _ in range(BATCH)], bench.sizes.full_tokens)
    single_s = [before.token_s, engine.call("decode", bench.prompt(1), bench.sizes.full_tokens).token_s]
    say(f"{duration(1 / shared.tokens_per_s)} a token for {BATCH} replies, in {memory_size(shared.peak_rss_bytes)}.")
    figures = {
        "single_token_s": single_s,
        "token_s": 1 / shared.tokens_per_s,
        "timed_passes": shared.passes,
        "read_gb_per_pass": shared.bytes_per_pass / 1e9,
        "peak_rss_gib": shared.peak_rss_bytes / GIB,
    }
    return figures, statistics.fmean(single_s) * shared.tokens_per_s


def _one_reply(bench: Workbench, engine: Worker, config: ModelConfig) -> tuple[dict[str, object], Run]:
    run = engine.call("decode", bench.prompt(bench.sizes.prefill_tokens), bench.sizes.full_tokens)
    setup, plan = engine.call("choices")
    peak = memory_size(run.stats.peak_rss_bytes)
    say(f"{duration(run.seconds[0])} for the prompt and {duration(run.token_s)} a token, in {peak}.")
    moe_layers = len(config.moe_layers)
    figures = {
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
    return figures, run
