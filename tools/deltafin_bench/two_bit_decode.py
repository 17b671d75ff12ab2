"""Decode with 2-bit experts: on the slice against the released ones, and at K3's full size in the small budget.

On the slice, two engines take turns. Both pin the same spine, cache no expert, and have their reads held to one rate.
One matrix of its nine is IQ3_XXS, so an expert is on average 2% larger than in K3. At full size every layer has its
published types, and the drive runs freely. The weights are random blocks.
"""

import contextlib
import functools
import importlib.util
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import IQ_BLOCK, ExpertFormat, Format
from deltafin.checkpoint.releases import k3_config
from deltafin.checkpoint.two_bit import published_format
from deltafin.checkpoint.weights import Span, Weights
from deltafin.console import duration, memory_size, progress, say
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.packages import declared, pip_command
from deltafin.settings import GB, GIB, SpineKind
from deltafin_bench import disk, mapped
from deltafin_bench.findings import Findings, Unmeasurable
from deltafin_bench.runner import Runner, decode_figures, speedup
from deltafin_bench.sizes import Sizes
from deltafin_bench.streamed import streaming
from deltafin_bench.synthetic import random_rows
from deltafin_bench.workbench import Workbench, model_bytes, require_memory
from deltafin_bench.worker import Worker

DRIVE_BYTES_PER_S = 1e9


class TwoBitWeights(mapped.MappedWeights):
    """The spine of `weights`, with so many generated 2-bit experts, which the formats share as their layers do."""

    def __init__(
        self, weights: mapped.MappedWeights, formats: Mapping[int, ExpertFormat], count: int, library: native.Library
    ) -> None:
        super().__init__(weights.config, weights.spine, weights.folder, weights._units, [])
        self.identity = f"{weights.identity} with 2-bit experts"
        self._formats, self._files = formats, dict[ExpertFormat, list[Span]]()
        random = np.random.default_rng(0)
        for kind, (stored_as, layers) in enumerate(Counter(formats.values()).items()):
            numbers = range(max(1, count * layers // len(formats)))
            self._files[stored_as] = [
                _write_expert(stored_as, self.folder / f"two-bit-{kind}-{number}", random, library)
                for number in progress(
                    "Generating 2-bit experts", len(numbers), "expert", iterable=numbers, leave=False
                )
            ]
        disk.require_direct_reads(self._files[stored_as][0].path)

    def expert_format(self, layer: int) -> ExpertFormat:
        return self._formats[layer]

    def locate_expert(self, layer: int, expert: int) -> Span:
        files = self._files[self._formats[layer]]
        return files[(layer * (self.config.experts + 1) + expert) % len(files)]


def disk_bytes(sizes: Sizes, spine: SpineKind) -> int:
    config = _config(sizes.slice)
    return mapped.spine_bytes(config, spine, config.layers) + 2 * mapped.experts_bytes(config, config.experts)


def measure(bench: Workbench) -> Findings:
    config, folder = _config(bench.sizes.slice), bench.folder / "two-bit"
    if importlib.util.find_spec("gguf") is None:
        raise Unmeasurable(f"2-bit experts need another package; run `{pip_command(declared('gguf'))}`")
    require_memory(2 * model_bytes(config, bench.spine, experts_per_layer=0))
    bench.remove_slice()
    library = native.load(bench.settings)
    experts = mapped.generate_experts(config, config.experts, folder / "experts", library)
    released = mapped.generate(config, bench.spine, config.layers, experts, folder / "spine", library)
    formats = {layer: published_format(config, layer) for layer in config.moe_layers}
    formats[config.layers - 1] = layout.expert_format(config, Format.IQ2_XS, Format.IQ3_XXS, Format.IQ2_XS)
    models = {"mxfp4": released, "two_bit": TwoBitWeights(released, formats, config.experts, library)}
    disk.evict(folder)
    sides = {}
    with contextlib.ExitStack() as engines:
        for name, weights in models.items():
            plain = {"root": folder / "root", "spec": False, "prefetch": False, "state_gb": 0}
            runner = engines.enter_context(streaming(bench, weights, pin_layers=None, **plain))
            if (plan := runner.engine.plan).streamed_bytes:
                raise Unmeasurable(f"the engine's budget of {memory_size(plan.budget_bytes)} does not hold the spine")
            runner.run(bench.prompt(1), 1)  # pins the spine
            runner.engine.drive.reader.held_to = DRIVE_BYTES_PER_S
            sides[name] = functools.partial(runner.decode_uncached, timed_tokens=bench.sizes.streamed_tokens)
        runs = bench.race("2-bit experts", 40, sides, 1)
    filesystem.delete(folder)
    figures = {"drive_gb_s": DRIVE_BYTES_PER_S / GB, **{name: decode_figures(done) for name, done in runs.items()}}
    return Findings(figures, {"two_bit_decode_of_mxfp4": speedup(runs["two_bit"], runs["mxfp4"])})


def measure_full(bench: Workbench) -> Findings:
    sizes, config, folder = bench.sizes, _config(bench.sizes.full), bench.folder / "full-two-bit"
    bench.remove_slice()
    library = native.load(bench.settings)
    spine = mapped.generate(config, bench.spine, sizes.distinct_layers, [], folder / "spine", library)
    formats = {layer: published_format(config, layer) for layer in config.moe_layers}
    weights = TwoBitWeights(spine, formats, sizes.distinct_experts, library)
    disk.evict(folder)
    settings = replace(bench.settings, root=folder / "root", ram_gb=sizes.small_budget_gb, spec=False, state_gb=0)
    with Worker(Runner, settings, weights) as engine:
        run = engine.call("decode", bench.prompt(1), sizes.streamed_tokens)
        setup, plan = engine.call("choices")
    filesystem.delete(folder)
    say(f"{duration(run.token_s)} a token with 2-bit experts, in {memory_size(run.stats.peak_rss_bytes)}.")
    figures = {
        "modeling": setup.modeling,
        "token_s": run.seconds[run.untimed :],
        "peak_rss_gib": run.stats.peak_rss_bytes / GIB,
        "budget_gib": plan.budget_bytes / GIB,
        "pinned_gib": plan.pinned_bytes / GIB,
        "experts_gb_per_token": _token_bytes(weights) / GB,
        "read_gb_per_token": run.token_bytes_read / GB,
        "phases_s": run.profile,
    }
    note = f"The 2-bit experts of {len(formats)} layers are mapped onto about {sizes.distinct_experts} generated files."
    return Findings(figures, notes=[note])


def _config(sizes: Mapping[str, Any]) -> ModelConfig:
    """These types need whole blocks, which the tiny shapes lack."""
    text = k3_config(**sizes)["text_config"]
    widths = {key: max(IQ_BLOCK, text[key]) for key in ("routed_expert_hidden_size", "moe_intermediate_size")}
    return ModelConfig.parse(k3_config(**{**sizes, **widths}))


def _token_bytes(weights: Weights) -> int:
    return weights.config.experts_per_token * sum(each.nbytes for each in weights.expert_formats)


def _write_expert(stored_as: ExpertFormat, path: Path, random: np.random.Generator, library: native.Library) -> Span:
    data = np.concatenate([random_rows(m.format, m.rows, m.columns, random).ravel() for m in stored_as.matrices])
    path.write_bytes(data.data)
    return Span(path, 0, data.size, library.crc32c(data))
