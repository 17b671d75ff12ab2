"""Reads a trace file into a summary, and puts that into words or JSON."""

import os
from pathlib import Path
from typing import Any

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.synthetic import k3_config
from deltafin.console import progress, size, warn
from deltafin.errors import DeltafinError
from deltafin.settings import command_line
from deltafin.trace.reader import TraceReader
from deltafin.trace.usage import Summary, Usage


def summarize(path: Path, run: str | None = None) -> Summary:
    """The demo and K3 append to the same file. They are told apart by `k`, and the one with more choices is taken."""
    if not path.exists():
        raise DeltafinError(f"There is no trace at {path}; `{command_line('run')}` writes one unless K3_TRACE=0.")
    models: dict[int, Usage] = {}
    with open(path, "rb") as file, progress("Reading", os.path.getsize(path), delay=1.0, leave=False) as bar:
        reader = TraceReader(file)
        for routes in reader:
            if run in (None, routes.run):
                k = routes.ids.shape[1]
                models.setdefault(k, Usage(k)).add(routes)
            bar.update(file.tell() - bar.n if file.seekable() else 0)
    if not models:
        if run is not None:
            raise DeltafinError(f'{path} has no run {run!r}; give the "run" of one of its lines.')
        raise DeltafinError(f"{path} holds no routes; give a router_trace.jsonl as Deltafin wrote it.")
    if reader.damaged_lines:
        warn(f"skipped {reader.damaged_lines} cut or damaged line(s) of {path}.")
    usage = max(models.values(), key=lambda model: model.choices)
    if others := sum(len(model.runs) for model in models.values() if model is not usage):
        warn(f"left out {others} run(s) that do not choose {usage.k} experts a token; --run selects one.")
    return usage.summary()


def expert_bytes(summary: Summary) -> int | None:
    """The size of an expert if the trace has K3's shape. The trace itself does not record it."""
    k3 = ModelConfig.parse(k3_config())
    is_k3 = summary.k == k3.experts_per_token or summary.layers == list(k3.moe_layers)  # K3_EXPERTS lowers k
    return layout.expert_bytes(k3) if is_k3 else None


def as_json(summary: Summary) -> dict[str, Any]:
    by_layer = zip(summary.layers, summary.uses, summary.reuse_by_layer, strict=True)
    return {
        "version": 1,
        "runs": summary.runs,
        "tokens": summary.tokens,
        "k": summary.k,
        "expert_bytes": expert_bytes(summary),
        "reuse": summary.reuse,
        "lru_hit_rate": summary.lru_hit_rate.tolist(),
        "fixed_hit_rate": summary.fixed_hit_rate.tolist(),
        "layers": [{"layer": layer, "reuse": reuse, "uses": uses.tolist()} for layer, uses, reuse in by_layer],
    }


def as_text(summary: Summary) -> str:
    used = (summary.uses > 0).sum(axis=1)
    lines = [
        f"{summary.tokens:,} token(s) in {summary.runs:,} run(s); {len(summary.layers)} layers choose "
        f"{summary.k} of at least {summary.experts} experts.",
        f"Use: a layer used {used.min()} to {used.max()} experts ({used.mean():.0f} on average), "
        f"and its busiest tenth took {summary.busiest_share:.0%} of the choices.",
        _reuse_line(summary),
        "",
        "Hit rate with a cache for each layer:",
        f"{'experts':>9}{'size':>12}{'least recently used':>22}{'most used, in hindsight':>26}",
    ]
    one_expert = expert_bytes(summary)
    for count in _cache_sizes(summary):
        total = size(count * len(summary.layers) * one_expert) if one_expert else "-"
        lines.append(f"{count:>9}{total:>12}{summary.lru_hit_rate[count]:>22.1%}{summary.fixed_hit_rate[count]:>26.1%}")
    return "\n".join(lines)


def _reuse_line(summary: Summary) -> str:
    if summary.reuse is None:
        return "Reuse: unknown, because no two tokens follow each other."
    known = [(share, n) for n, share in zip(summary.layers, summary.reuse_by_layer, strict=True) if share is not None]
    (least, low_layer), (most, high_layer) = min(known), max(known)
    return (
        f"Reuse: a token shares {summary.reuse:.1%} of its experts with the one before "
        f"({least:.0%} in layer {low_layer}, {most:.0%} in layer {high_layer})."
    )


def _cache_sizes(summary: Summary) -> list[int]:
    doubling = (max(1, summary.k // 4) << shift for shift in range(summary.experts.bit_length()))
    return [*(count for count in doubling if count < summary.experts), summary.experts]
