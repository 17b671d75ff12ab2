"""The real engine under a stopwatch.

Tokens are sampled at temperature 1 from a fixed seed. Greedy text from random weights falls into loops, which
would flatter both the expert cache and the drafter.
"""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import DrafterWeights, Weights
from deltafin.console import progress
from deltafin.engine.engine import Engine
from deltafin.engine.request import Progress, Request, Sampling, Setup, Stats
from deltafin.install.source import open_weights
from deltafin.settings import Settings
from deltafin.storage.budget import release_memory
from deltafin.storage.plan import MemoryPlan
from deltafin_bench.findings import by_round
from deltafin_bench.generation import Tokens, forced_logits

SAMPLING = Sampling(temperature=1.0, seed=0)
UNTIMED_TOKENS = 2  # the prompt gives one, and the next finds blocks that were read ahead while the drive was free
_IDLE_S = 0.1
_SLOWEST_BYTES_PER_S = 50e6


@dataclass(frozen=True)
class Run:
    ids: list[int]
    seconds: list[float]  # that each token took to come; the first includes the prompt
    bytes_read: list[int]  # in the same intervals
    expert_reads: list[int]
    stats: Stats
    profile: dict[str, float]  # of the last pass
    untimed: int = UNTIMED_TOKENS

    @property
    def token_s(self) -> float:
        return statistics.fmean(self.seconds[self.untimed :])

    @property
    def token_bytes_read(self) -> float:
        return statistics.fmean(self.bytes_read[self.untimed :])


@dataclass(frozen=True)
class SharedRun:
    """The timed passes of sequences that decode together."""

    tokens_per_s: float
    bytes_per_pass: float
    passes: int
    peak_rss_bytes: int


class Runner:
    """Runs `weights`, or else the install. Arguments and results can be pickled, so it may live in a Worker."""

    def __init__(
        self,
        settings: Settings,
        weights: Weights | None = None,
        cache_experts: bool = True,
        drafter: DrafterWeights | None = None,
    ) -> None:
        self.engine = Engine(
            weights or open_weights(settings), settings, cache_experts=cache_experts, drafter_weights=drafter
        )

    def load(self, prompt: Sequence[int]) -> None:
        """Pins the spine with `prompt`, and then caches every expert, since a router seldom chooses some of them."""
        self.run(prompt, 1)
        config, experts = self.engine.weights.config, self.engine.model.experts
        for layer in config.moe_layers:
            experts.request(layer, range(config.experts_in(layer)), ())
            for _ in experts.ready():
                pass

    def decode(self, prompt: Sequence[int], timed_tokens: int) -> Run:
        return self.run(prompt, UNTIMED_TOKENS + timed_tokens)

    def decode_uncached(self, prompt: Sequence[int], timed_tokens: int) -> Run:
        """After a prompt of one token, in an engine that caches no expert. That prompt's pass is like any that follows.
        It uses up what was read ahead and touches the buffers, so it alone goes untimed."""
        return replace(self.run(prompt, 1 + timed_tokens), untimed=1)

    def run(self, prompt: Sequence[int], tokens: int, branch_points: Sequence[int] = ()) -> Run:
        engine, ids = self.engine, []

        def reading() -> tuple[float, int, int]:
            return time.perf_counter(), engine.bytes_read, engine.model.experts.reads

        def show(at: Progress) -> None:
            if at.phase == "prefill":
                bar.update(at.prompt_done + at.pass_tokens * at.layer // at.layers - bar.n)

        request, readings = Request(prompt, tokens, SAMPLING, branch_points=branch_points), [reading()]
        with (
            progress("Prompt", len(prompt), "token", delay=5.0, leave=False) as bar,
            Tokens(self.engine, request, on_progress=show) as generation,
        ):
            for token in generation:
                readings.append(reading())
                ids.append(token.id)
        self.settle()
        seconds, bytes_read, expert_reads = (np.diff(column).tolist() for column in zip(*readings, strict=True))
        return Run(ids, seconds, bytes_read, expert_reads, generation.stats, dict(self.engine.profile))

    def decode_together(self, prompts: Sequence[Sequence[int]], timed_tokens: int) -> SharedRun:
        """Each reply has a seed of its own, so they stay unrelated."""
        engine, tokens = self.engine, UNTIMED_TOKENS + timed_tokens
        with contextlib.ExitStack() as stack:
            requests = (Request(ids, tokens, replace(SAMPLING, seed=seed)) for seed, ids in enumerate(prompts))
            generations = [stack.enter_context(Tokens(engine, request)) for request in requests]

            def reading() -> np.ndarray:
                made = sum(len(generation.sequence.reply) for generation in generations)
                return np.array([time.perf_counter(), made, engine.bytes_read, engine.passes])

            for generation in generations * UNTIMED_TOKENS:
                next(generation)
            before = reading()
            for generation in generations:
                list(generation)
            seconds, made, bytes_read, passes = (reading() - before).tolist()
        self.settle()
        return SharedRun(made / seconds, bytes_read / max(1, passes), int(passes), host.peak_resident_bytes())

    def scoring_bytes(self, prompts: Sequence[Sequence[int]]) -> tuple[int, int]:
        """What is read to score them all at once, and the process's peak size."""
        before = self.engine.bytes_read
        for generation in [Tokens(self.engine, Request(ids, 0, score_prompt=True)) for ids in prompts]:
            list(generation)
        self.settle()
        return self.engine.bytes_read - before, host.peak_resident_bytes()

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        """Of the token after `prompt`."""
        return list(forced_logits(self.engine, prompt, len(prompt) - 1))[-1][-1]

    def decoding_bytes(self, prompt: Sequence[int]) -> int:
        """The process's size while it decodes after `prompt`, without the saved states that it keeps in memory."""
        with Tokens(self.engine, Request(prompt, UNTIMED_TOKENS + 2, SAMPLING)) as generation:
            for _ in range(UNTIMED_TOKENS + 1):
                next(generation)
            self.engine.saves.states.trim(0)
            release_memory(self.engine.model.backend)
            resident_bytes = host.resident_bytes()
            list(generation)
        return resident_bytes

    def choices(self) -> tuple[Setup, MemoryPlan]:
        return self.engine.setup, self.engine.plan

    def close(self) -> None:
        self.engine.close()

    def settle(self) -> None:
        """Wait until the engine has stopped reading ahead, so that it slows nothing that is timed next."""
        reader, seen = self.engine.drive.reader, -1
        streamed_bytes = self.engine.plan.streamed_bytes
        while streamed_bytes and seen != reader.bytes_read:
            seen = reader.bytes_read
            time.sleep(min(_IDLE_S, streamed_bytes / _SLOWEST_BYTES_PER_S))


def speedup(runs: Sequence[Run], rivals: Sequence[Run]) -> list[float]:
    """How many times as fast `runs` decoded as `rivals`, in each round."""
    return by_round([run.token_s for run in rivals], [run.token_s for run in runs])


def decode_figures(runs: Sequence[Run]) -> dict[str, object]:
    phases = {phase: 1e3 * statistics.median(run.profile[phase] for run in runs) for phase in runs[0].profile}
    return {
        "token_ms": [1e3 * run.token_s for run in runs],
        "read_gb_per_token": [run.token_bytes_read / 1e9 for run in runs],
        "phases_ms": phases,
    }
