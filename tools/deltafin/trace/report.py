"""Counts over the router's trace, in words or JSON: how often each expert runs, runs again, and would be in a cache.

The trace is read in constant memory. A line holds one layer's choices for one pass. A pass may end in drafted tokens
that were rejected; the next pass then starts before its end. So each line is held back until its successor says how
much of it to keep.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import k3_config
from deltafin.console import progress, size, warn
from deltafin.errors import DeltafinError
from deltafin.settings import command_line

OLD_FORMAT_K = 16  # the earlier Deltafin wrote no `k`, `run` or `position`
MAX_LINE_BYTES = 64 << 20
MAX_LAYERS, MAX_EXPERTS, MAX_EXPERT_BYTES = 1024, 16384, 1 << 40  # beyond these a line is damaged
OPEN_RUNS = 256  # sequences that may have been running at the same time
BUSIEST_SHARE = 0.1


@dataclass
class LayerRoutes:
    """One layer's choices for consecutive tokens."""

    run: str
    step: int
    layer: int
    position: int | None  # of the first token
    ids: np.ndarray  # [tokens, k]
    expert_bytes: int | None  # of one expert; recorded only for a 2-bit layer
    previous: np.ndarray | None = None  # [k]: the choices for the token before the first, if the trace has them

    @classmethod
    def parse(cls, line: bytes) -> "LayerRoutes | None":
        try:
            record = json.loads(line)
            step, layer, position = record["step"], record["layer"], record.get("position")
            k, nbytes = record.get("k", OLD_FORMAT_K), record.get("expert_bytes", 0)
            if any(type(number) is not int or number < 0 for number in (step, layer, k, position or 0, nbytes)):
                return None
            ids = np.array(record["ids"]).reshape(-1, k)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        is_sound = ids.dtype.kind == "i" and 0 <= ids.min() <= ids.max() < MAX_EXPERTS
        if not is_sound or layer >= MAX_LAYERS or nbytes >= MAX_EXPERT_BYTES:
            return None
        return cls(str(record.get("run", "")), step, layer, position, ids, nbytes or None)

    def follow(self, earlier: "LayerRoutes") -> None:
        """Unless these start another sequence, cut the rejected drafts off the `earlier` line of the run and layer."""
        kept = len(earlier.ids)
        if self.position is not None and earlier.position is not None:
            kept = self.position - earlier.position
        if 0 < kept <= len(earlier.ids) and earlier.ids.shape[1] == self.ids.shape[1]:
            earlier.ids, self.previous = earlier.ids[:kept], earlier.ids[kept - 1]


class TraceReader:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.damaged_lines = 0

    def __iter__(self) -> Iterator[LayerRoutes]:
        held: dict[str, dict[int, LayerRoutes]] = {}  # by run, the one written to longest ago first; then by layer
        for routes in self._lines():
            layers = held[routes.run] = held.pop(routes.run, {})
            if earlier := layers.get(routes.layer):
                routes.follow(earlier)
                yield earlier
            layers[routes.layer] = routes
            if len(held) > OPEN_RUNS:
                yield from held.pop(next(iter(held))).values()
        for layers in held.values():
            yield from layers.values()

    def _lines(self) -> Iterator[LayerRoutes]:
        old_runs, last_place = 0, None
        while line := self._file.readline(MAX_LINE_BYTES):
            if (routes := LayerRoutes.parse(line)) is None:
                self.damaged_lines += 1 if line.strip() else 0
                continue
            if not routes.run:  # nothing marks an old run's start, except that steps and layers count up within one
                place = (routes.step, routes.layer)
                if last_place is None or place <= last_place:
                    old_runs += 1
                last_place, routes.run = place, f"old-{old_runs}"
            yield routes


class LayerUsage:
    """One layer. Tokens are taken one at a time, as in decoding, and a cache lives on from run to run."""

    def __init__(self) -> None:
        self.runs: set[str] = set()
        self.tokens = 0
        self.expert_bytes: int | None = None  # as in the latest run
        self.followers = 0  # choices of tokens whose predecessor is in the trace
        self.repeats = 0  # those that the predecessor had made too
        self.uses = np.zeros(0, np.int64)  # by expert
        self.hits_at_depth = np.zeros(0, np.int64)  # [d]: choices of the expert that had d more recently used ones
        self._last_used = np.zeros(0, np.int64)  # by expert; 0 is never
        self._clock = 0

    def add(self, routes: LayerRoutes) -> None:
        self.runs.add(routes.run)
        self.expert_bytes = routes.expert_bytes
        self.widen(int(routes.ids.max()) + 1)
        previous = routes.previous
        for chosen in routes.ids:
            self._add_token(chosen)
            if previous is not None:
                self.followers += len(chosen)
                self.repeats += len(set(chosen.tolist()).intersection(previous.tolist()))
            previous = chosen

    def widen(self, experts: int) -> None:
        if experts > len(self.uses):
            self.uses, self.hits_at_depth, self._last_used = (
                np.pad(array, (0, experts - len(array))) for array in (self.uses, self.hits_at_depth, self._last_used)
            )

    def _add_token(self, chosen: np.ndarray) -> None:
        # A least-recently-used cache of n experts holds exactly those at depths below n, so one count serves every n.
        times = self._last_used[chosen]
        depths = len(self.uses) - np.searchsorted(np.sort(self._last_used), times[times > 0], side="right")
        self.hits_at_depth[depths] += 1
        self._last_used[chosen] = np.arange(self._clock + 1, self._clock + 1 + len(chosen))
        self._clock += len(chosen)
        self.uses[chosen] += 1
        self.tokens += 1


class TraceSummary:
    """The runs of one model, which chooses `k` experts a token."""

    def __init__(self, k: int, by_layer: dict[int, LayerUsage]) -> None:
        self.k, self.layers = k, sorted(by_layer)
        layers = [by_layer[number] for number in self.layers]
        self.experts = max(len(layer.uses) for layer in layers)  # the highest id plus one: no line records the count
        for layer in layers:
            layer.widen(self.experts)
        self.runs = len({run for layer in layers for run in layer.runs})
        self.tokens = max(layer.tokens for layer in layers)
        self.choices = k * sum(layer.tokens for layer in layers)
        self.recorded_bytes = [layer.expert_bytes for layer in layers]
        self.uses = np.stack([layer.uses for layer in layers])  # [layers, experts]
        self.reuse = _reuse(layers)  # the share of a token's experts that the token before it used
        self.reuse_by_layer = [_reuse([layer]) for layer in layers]
        # [n]: with a least-recently-used cache of n experts in each layer; and with each layer's n most used experts
        self.lru_hit_rate = self._rate_by_size(np.stack([layer.hits_at_depth for layer in layers]))
        self.fixed_hit_rate = self._rate_by_size(-np.sort(-self.uses))

    def _rate_by_size(self, hits_by_place: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], hits_by_place.sum(axis=0).cumsum()]) / self.choices


def _reuse(layers: list[LayerUsage]) -> float | None:
    followers = sum(layer.followers for layer in layers)
    return sum(layer.repeats for layer in layers) / followers if followers else None


def summarize(path: Path, run: str | None = None) -> TraceSummary:
    """The demo and K3 append to the same file. They are told apart by `k`, and the one with more choices is taken."""
    if not path.exists():
        raise DeltafinError(f"There is no trace at {path}; `{command_line('run')}` writes one, as does K3_TRACE=1.")
    models: defaultdict[int, dict[int, LayerUsage]] = defaultdict(lambda: defaultdict(LayerUsage))  # by k, then layer
    with open(path, "rb") as file, progress("Reading", os.path.getsize(path), delay=1.0, leave=False) as bar:
        reader = TraceReader(file)
        for routes in reader:
            if run in (None, routes.run):
                models[routes.ids.shape[1]][routes.layer].add(routes)
            bar.update(file.tell() - bar.n if file.seekable() else 0)
    if not models:
        if run is not None:
            raise DeltafinError(f'{path} has no run {run!r}; give the "run" of one of its lines.')
        raise DeltafinError(f"{path} holds no routes; give a router_trace.jsonl as Deltafin wrote it.")
    if reader.damaged_lines:
        warn(f"skipped {reader.damaged_lines} cut or damaged line(s) of {path}.")
    summaries = [TraceSummary(k, by_layer) for k, by_layer in models.items()]
    largest = max(summaries, key=lambda summary: summary.choices)
    if others := sum(summary.runs for summary in summaries) - largest.runs:
        warn(f"left out {others} run(s) that do not choose {largest.k} experts a token; --run selects one.")
    return largest


def expert_bytes(summary: TraceSummary) -> int | None:
    """An expert's mean size over the layers. Only 2-bit layers record theirs, so the rest is known only for K3."""
    k3 = ModelConfig.parse(k3_config())
    is_k3 = summary.k == k3.experts_per_token or summary.layers == list(k3.moe_layers)  # K3_EXPERTS lowers k
    released = layout.released_expert_format(k3).nbytes if is_k3 else 0
    sizes = [nbytes or released for nbytes in summary.recorded_bytes]
    return sum(sizes) // len(sizes) if all(sizes) else None


def as_json(summary: TraceSummary) -> dict[str, Any]:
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


def as_text(summary: TraceSummary) -> str:
    used = (summary.uses > 0).sum(axis=1)
    busiest_share = summary.fixed_hit_rate[max(1, round(summary.experts * BUSIEST_SHARE))]
    lines = [
        f"{summary.tokens:,} token(s) in {summary.runs:,} run(s); {len(summary.layers)} layers choose "
        f"{summary.k} of at least {summary.experts} experts.",
        f"Use: a layer used {used.min()} to {used.max()} experts ({used.mean():.0f} on average), "
        f"and its busiest tenth took {busiest_share:.0%} of the choices.",
        _reuse_line(summary),
        "",
        "Hit rate with a cache for each layer:",
        f"{'experts':>9}{'size':>12}{'least recently used':>22}{'most used, in hindsight':>26}",
    ]
    one_expert = expert_bytes(summary)
    doubling = (max(1, summary.k // 4) << shift for shift in range(summary.experts.bit_length()))
    for count in [*(count for count in doubling if count < summary.experts), summary.experts]:
        total = size(count * len(summary.layers) * one_expert) if one_expert else "-"
        lines.append(f"{count:>9}{total:>12}{summary.lru_hit_rate[count]:>22.1%}{summary.fixed_hit_rate[count]:>26.1%}")
    return "\n".join(lines)


def _reuse_line(summary: TraceSummary) -> str:
    if summary.reuse is None:
        return "Reuse: unknown, because no two tokens follow each other."
    known = [(share, n) for n, share in zip(summary.layers, summary.reuse_by_layer, strict=True) if share is not None]
    (least, low_layer), (most, high_layer) = min(known), max(known)
    return (
        f"Reuse: a token shares {summary.reuse:.1%} of its experts with the one before "
        f"({least:.0%} in layer {low_layer}, {most:.0%} in layer {high_layer})."
    )
