"""The model drafter at K3's full size in the small budget, against an engine that has none.

The drafter has the real one's size and random weights. It does all its work, and then its guesses are replaced: in one
run by guesses that are right as often as was published, and in another by guesses that are all wrong. Its confidences
are the published rates in every pass of both, so they say nothing about which guesses are right. The engine's draft
policy chooses what to check. Each run is a fresh process, and is timed from its first guess, so learning is counted.

To know the right guesses, the reply is fixed beforehand, as random tokens that a constraint allows one by one. Equal
tokens would then prove nothing, so the runs' logits are compared instead, bit for bit, wherever two reach a position.

The plain engine lives beside the other, and takes its turns spread between that one's passes. No engine caches experts.
Each waits for the other to be idle, so every pass on both sides begins with its read-ahead done.
"""

import hashlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltafin import host
from deltafin.checkpoint.drafter import BLOCK, DrafterConfig, drafter_specs
from deltafin.checkpoint.releases import dspark_config
from deltafin.checkpoint.weights import DrafterWeights, StoredTensor, Weights
from deltafin.console import duration, say
from deltafin.drafter.session import Ask, Proposal, Session
from deltafin.engine.request import Request
from deltafin.engine.speculation import ModelDrafter
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.settings import GB, GIB, Settings, SpineKind
from deltafin_bench import acceptance, disk, full_size, mapped
from deltafin_bench.findings import Findings
from deltafin_bench.generation import Tokens
from deltafin_bench.runner import SAMPLING, Runner
from deltafin_bench.sizes import Sizes
from deltafin_bench.workbench import Workbench, model_bytes, require_memory
from deltafin_bench.worker import Worker

NOTE = (
    "The drafter's weights are random, and its guesses are replayed at the acceptance that others published for code. "
    "Chat and prose are reported to accept less."
)


class Step(NamedTuple):
    """One pass, with whatever drafting came before it."""

    seconds: float
    logits: list[bytes]  # a digest for each token that it gave
    checked: int  # guesses
    proposing_s: float
    bytes_read: int
    expert_reads: int


def disk_bytes(sizes: Sizes, spine: SpineKind) -> int:
    return full_size.disk_bytes(sizes, spine) + sum(tensor.nbytes for tensor in _planned(_drafter_config(sizes)))


def measure(bench: Workbench) -> Findings:
    sizes, config, folder = bench.sizes, full_size.config_of(bench.sizes), bench.folder / "full-drafts"
    require_memory(2 * min(int(sizes.small_budget_gb * GIB), model_bytes(config, bench.spine)))
    weights, mapping_note = full_size.generate(bench, folder)
    drafter = _generate_drafter(_drafter_config(sizes), folder / "drafter", native.load(bench.settings))
    disk.evict(folder)
    settings = replace(bench.settings, root=folder / "root", ram_gb=sizes.small_budget_gb, state_gb=0)
    drafting = replace(settings, spec=True, draft_tokens=settings.draft_tokens or None)
    series = {"model": acceptance.right_guesses(), "wrong_model": [0] * sizes.wrong_passes}
    text = bench.prompt(2 + (BLOCK + 1) * (1 + max(map(len, series.values()))))  # any pass may check all its guesses

    findings, replies = Findings(notes=[mapping_note, NOTE]), []
    with Worker(Replier, replace(settings, spec=False), weights, None, text) as plain:
        replies.append(plain_reply := plain.call("step").logits)
        for (name, right), turns in zip(series.items(), sizes.plain_turns, strict=True):
            # A root of its own, or it would start with the costs that the last engine measured and stored.
            with Worker(Replier, replace(drafting, root=folder / name), weights, drafter, text) as engine:
                first = engine.call("step")
                steps, plain_steps = _take_turns(engine, right, plain, turns)
                findings.figures[name] = _figures(steps, plain_steps, len(config.moe_layers)) | engine.call("memory")
            replies.append([logits for step in (first, *steps) for logits in step.logits])
            plain_reply += [logits for step in plain_steps for logits in step.logits]
            findings.ratios[f"{name}_drafts_of_plain"] = [_token_s(plain_steps) / _token_s(steps)]
        findings.figures["plain"] = plain.call("memory")
    filesystem.delete(folder)
    findings.figures["positions_compared"] = _compare(replies)
    return findings


def _take_turns(engine: Worker, right: Sequence[int], plain: Worker, turns: int) -> tuple[list[Step], list[Step]]:
    """The plain engine's turns lie in the middles of equal stretches of the other's passes."""
    steps: list[Step] = []
    plain_steps: list[Step] = []
    for done, count in enumerate(right, start=1):
        steps.append(step := engine.call("step", count))
        say(f"Pass {done} of {len(right)}: {step.checked} checked, {len(step.logits)} new, {duration(step.seconds)}.")
        while len(plain_steps) + 0.5 <= turns * done / len(right):
            plain_steps.append(plain.call("step"))
            say(f"Without the drafter: {duration(plain_steps[-1].seconds)}.")
    return steps, plain_steps


def _compare(replies: list[list[bytes]]) -> int:
    """How many positions more than one run reached."""
    *shorter, longest = sorted(replies, key=len)
    if any(reply != longest[: len(reply)] for reply in shorter):
        raise AssertionError("drafts changed the logits")
    return len(shorter[-1])


def _token_s(steps: list[Step]) -> float:
    return sum(step.seconds for step in steps) / sum(len(step.logits) for step in steps)


def _figures(steps: list[Step], plain_steps: list[Step], moe_layers: int) -> dict[str, object]:
    tokens = sum(len(step.logits) for step in steps)
    return {
        "token_s": _token_s(steps),
        "plain_token_s": [step.seconds for step in plain_steps],
        "tokens_per_pass": tokens / len(steps),
        "read_gb_per_token": sum(step.bytes_read for step in steps) / tokens / GB,
        "plain_read_gb_per_token": statistics.fmean(step.bytes_read for step in plain_steps) / GB,
        "passes": {
            "seconds": [step.seconds for step in steps],
            "proposing_s": [step.proposing_s for step in steps],
            "guesses_checked": [step.checked for step in steps],
            "tokens": [len(step.logits) for step in steps],
            "expert_reads_per_layer": [step.expert_reads / moe_layers for step in steps],
        },
    }


def _drafter_config(sizes: Sizes) -> DrafterConfig:
    return DrafterConfig.parse(dspark_config(full_size.config_of(sizes), **sizes.drafter))


def _planned(config: DrafterConfig) -> list[StoredTensor]:
    formats = {spec: spec.format_in(SpineKind.INT8) for spec in drafter_specs(config)}
    return [StoredTensor(spec, stored_as, Path(), 0, spec.block_rows(stored_as)) for spec, stored_as in formats.items()]


def _generate_drafter(config: DrafterConfig, path: Path, library: native.Library) -> DrafterWeights:
    say("Generating the drafter.")
    tensors = {t.spec.name: t for t in mapped.write_tensors(_planned(config), path, mapped.RandomBlocks(library))}
    return DrafterWeights(config, tensors, str(path), "random weights", mapped.REPAIR)


class Replier(Runner):
    """An engine that continues `text` from its first token, a pass at a time. It lives in a Worker."""

    def __init__(self, settings: Settings, weights: Weights, drafter: DrafterWeights | None, text: list[int]) -> None:
        super().__init__(settings, weights, cache_experts=False, drafter=drafter)
        self._replayed = None
        if (real := self.engine.drafters.model) is not None:
            self.engine.drafters.model = self._replayed = Replayed(real, text, weights.config.vocab_size)
        dictated = Dictated(text[1:], weights.config.vocab_size)
        self._reply = Tokens(
            self.engine, Request(text[:1], len(text) - 1, SAMPLING, constraint=dictated, keep_logits=True)
        )

    def step(self, right: int = 0) -> Step:
        """One pass, in which so many of the first guesses are `right`."""
        stats, replayed = self._reply.stats, self._replayed
        if replayed is not None:
            replayed.right, replayed.seconds = right, 0.0
        drafted, expert_reads, bytes_read = stats.drafted, stats.expert_reads, self.engine.bytes_read
        started, tokens = time.perf_counter(), [next(self._reply)]
        seconds = time.perf_counter() - started
        while self._reply.has_unread:
            tokens.append(next(self._reply))
        self.settle()
        if self.engine.drafters.model is not replayed:
            raise AssertionError("the drafter failed")
        return Step(
            seconds,
            [hashlib.sha256(np.asarray(token.logits).data).digest() for token in tokens],
            stats.drafted - drafted,
            0.0 if replayed is None else replayed.seconds,
            self.engine.bytes_read - bytes_read,
            stats.expert_reads - expert_reads,
        )

    def memory(self) -> dict[str, float]:
        plan = self.engine.plan
        sizes = {"budget": plan.budget_bytes, "pinned": plan.pinned_bytes, "peak_rss": host.peak_resident_bytes()}
        return {f"{name}_gib": nbytes / GIB for name, nbytes in sizes.items()}


@dataclass
class Replayed:
    """The real drafter at work, but its first `right` guesses are those of `text` and the others are not."""

    real: ModelDrafter
    text: Sequence[int]
    vocab_size: int
    right: int = 0
    seconds: float = 0.0  # spent in the real drafter

    @property
    def taps(self) -> tuple[int, ...]:
        return self.real.taps

    def settle(self, sessions: Sequence[Session]) -> list[Session]:
        return self.real.settle(sessions)

    def propose(self, asks: Sequence[Ask]) -> list[Proposal]:
        started = time.perf_counter()
        proposals = self.real.propose(asks)
        self.seconds += time.perf_counter() - started
        return [
            proposal._replace(tokens=self._guesses(len(ask.ids)), confidences=acceptance.PUBLISHED_CHANCES)
            for ask, proposal in zip(asks, proposals, strict=True)
        ]

    def _guesses(self, position: int) -> list[int]:
        coming = self.text[position : position + BLOCK]
        return [token if place < self.right else (token + 1) % self.vocab_size for place, token in enumerate(coming)]


@dataclass
class Dictated:
    """A constraint that allows one reply."""

    reply: Sequence[int]
    vocab_size: int
    done: int = 0
    key: str = "dictated"

    def allowed(self) -> np.ndarray:
        return np.arange(self.vocab_size) == self.reply[self.done]

    def advance(self, token_id: int) -> None:
        self.done += 1

    def fresh(self) -> "Dictated":
        return replace(self, done=0)
