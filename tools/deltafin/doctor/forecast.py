"""Seconds for a token, a prompt and a whole answer, from the engine's memory plan and the measured rates.

Reads overlap arithmetic, so a pass takes as long as the slowest of three things: the busiest drive; the processor,
which also checks every byte read; and the chain in which a layer's experts cannot be read until its attention has run.
In a pool that chain waits for the slowest machine.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format
from deltafin.doctor.pooling import Division, Member, Pool, divide
from deltafin.doctor.rates import ComputeRate, DriveRate
from deltafin.install.plan import LINK_BYTES_PER_S
from deltafin.pool.rates import Rates
from deltafin.settings import Settings
from deltafin.spines import SpineKind
from deltafin.storage.drafter import DrafterSizes
from deltafin.storage.plan import MemoryPlan, make_plan

PROMPT_TOKENS = (64, 2000)


@dataclass(frozen=True)
class Task:
    """Something that people wait for. Its lengths are assumptions, and the report states them."""

    prompt_tokens: int
    output_tokens: int  # thinking and answer


TASKS = {"chat_low": Task(100, 300), "chat_max": Task(100, 2000), "agent_first_prompt": Task(7000, 1)}

# What other projects have measured on the real model, which chooses 16 of 896 experts and has 1,446 GB of them.
_EXPERTS_BY_PASS_LENGTH = {1: 16, 2: 26.5, 4: 44, 8: 75, 32: 190, 1500: 770}  # in one layer
_HIT_RATE_BY_CACHED_SHARE = {0: 0, 20 / 1446: 0.21, 48 / 1446: 0.35, 77 / 1446: 0.54, 1: 1}


@dataclass(frozen=True)
class Machine:
    spine_drives: dict[SpineKind, DriveRate]
    expert_drives: tuple[DriveRate, ...]  # a layer's experts are spread evenly over them
    compute: ComputeRate | None  # None without a kernel: the forecast then counts the drives alone


@dataclass(frozen=True)
class Case:
    config: ModelConfig
    settings: Settings
    spine: SpineKind
    local_share: float = 1.0  # of the experts; the others are downloaded
    pool: Pool | None = None  # with one, the share above is that on any of its machines
    drafter: DrafterSizes | None = None  # only its memory counts here

    @cached_property
    def plan(self) -> MemoryPlan:
        """While decoding."""
        return make_plan(self.config, self.spine, self.settings, drafter=self.drafter)

    @property
    def downloaded_share(self) -> float:
        """Of the experts that fall to this machine."""
        own_share = 1.0 if self.pool is None else float(self.pool.own.sum()) / self.config.total_experts
        return (1 - self.local_share) / own_share if own_share else 0.0

    @property
    def spine_bytes(self) -> int:
        return self.plan.streamed_bytes + self.plan.pinned_bytes


@dataclass(frozen=True)
class Forecast:
    plan: MemoryPlan
    token_s: float
    first_token_s: dict[int, float]  # by the prompt's length, in a new process
    task_s: dict[str, float | None]  # None for a task that is longer than the memory allows


def forecast(case: Case, machine: Machine) -> Forecast:
    """Raises DeltafinError if the memory budget is too small."""
    first_token_s = {tokens: prompt_seconds(case, machine, tokens) for tokens in PROMPT_TOKENS}
    task_s = {name: _task_seconds(case, machine, task) for name, task in TASKS.items()}
    return Forecast(case.plan, token_seconds(case, machine), first_token_s, task_s)


def token_seconds(case: Case, machine: Machine) -> float:
    return pass_seconds(case, machine, 1, case.plan.streamed_bytes, decoding=True)


def pass_seconds(case: Case, machine: Machine, tokens: int, spine_read: int, decoding: bool = False) -> float:
    """A prompt finds nothing in the expert caches."""
    config = case.config.routed_to(case.settings.experts)
    touched = experts_touched(config, tokens)
    expert_bytes = touched * len(config.moe_layers) * layout.expert_bytes(config)
    division = _divide(case, machine, config, tokens, touched, decoding)
    missed = expert_bytes * division.read_share

    read_by_drive: defaultdict[DriveRate, float] = defaultdict(float)
    for drive in machine.expert_drives:
        read_by_drive[drive] += missed * (1 - case.downloaded_share) / len(machine.expert_drives)
    download_s = missed * case.downloaded_share / LINK_BYTES_PER_S
    own_drives_s = (nbytes / drive.bytes_per_s for drive, nbytes in read_by_drive.items())
    experts_arrive_s = max(download_s, division.seconds, *own_drives_s)
    read_by_drive[machine.spine_drives[case.spine]] += spine_read
    drives_s = max(nbytes / drive.bytes_per_s for drive, nbytes in read_by_drive.items())
    if (compute := machine.compute) is None:
        return max(drives_s, experts_arrive_s)

    spine_s = compute.seconds(layout.matrix_format(case.spine), case.spine_bytes, tokens)
    rows = tokens * config.experts_per_token / touched
    experts_s = compute.seconds(Format.MXFP4, expert_bytes * division.run_share, rows)
    cores = max(compute.threads, host.default_threads())
    reading_s = sum(nbytes * drive.cpu_s_per_byte for drive, nbytes in read_by_drive.items()) / cores
    return max(drives_s, spine_s + experts_s + reading_s, spine_s + experts_arrive_s)


def _divide(case: Case, machine: Machine, config: ModelConfig, tokens: int, touched: float, decoding: bool) -> Division:
    def hit_rate(cached_share: float) -> float:
        """A cache hits the experts of recent tokens, which the tokens of one pass share anyway."""
        of_one = np.interp(cached_share, list(_HIT_RATE_BY_CACHED_SHARE), list(_HIT_RATE_BY_CACHED_SHARE.values()))
        return max(0.0, 1 - (1 - float(of_one)) * tokens * config.experts_per_token / touched) if decoding else 0.0

    if case.pool is None:
        return Division(1.0, 1 - hit_rate(case.plan.cache_slots / max(1, config.total_experts)), 0.0)
    head = Member(case.pool.own, case.plan.cache_slots, _own_rates(machine, layout.expert_bytes(config)))
    return divide(config, [head, *case.pool.workers], tokens, touched, hit_rate)


def _own_rates(machine: Machine, expert_bytes: int) -> Rates:
    drives = Counter(machine.expert_drives)
    read_s = max(count / drives.total() * expert_bytes / drive.bytes_per_s for drive, count in drives.items())
    one_s, two_s = (machine.compute.seconds(Format.MXFP4, expert_bytes, n) if machine.compute else 0 for n in (1, 2))
    return Rates(read_s, 2 * one_s - two_s, two_s - one_s)


def experts_touched(config: ModelConfig, tokens: int) -> float:
    """How many of a layer's experts one pass uses.

    Real tokens favour the same experts. So the measured counts are turned into the number of tokens that would touch
    as many by choosing at random, and that number carries over to other pass lengths and other models.
    """
    at_random = [math.log(1 - n / 896) / math.log(1 - 16 / 896) for n in _EXPERTS_BY_PASS_LENGTH.values()]
    independent = math.exp(np.interp(math.log(tokens), np.log(list(_EXPERTS_BY_PASS_LENGTH)), np.log(at_random)))
    return config.experts * (1 - (1 - config.experts_per_token / config.experts) ** independent)


def _task_seconds(case: Case, machine: Machine, task: Task) -> float | None:
    if task.prompt_tokens + task.output_tokens > case.plan.max_context:
        return None
    return prompt_seconds(case, machine, task.prompt_tokens) + (task.output_tokens - 1) * token_seconds(case, machine)


def prompt_seconds(case: Case, machine: Machine, tokens: int) -> float:
    """In a new process, whose first pass reads the whole spine and copies the pinned layers into fresh memory."""
    passes = math.ceil(tokens / case.plan.pass_tokens)
    length = math.ceil(tokens / passes)
    seconds = pass_seconds(case, machine, length, case.spine_bytes)
    if machine.compute is not None:
        plan = make_plan(case.config, case.spine, case.settings, length, length)
        seconds += plan.pinned_bytes * machine.compute.first_touch_s
    if passes > 1:
        plan = make_plan(case.config, case.spine, case.settings, tokens, length)
        seconds += (passes - 1) * pass_seconds(case, machine, length, plan.streamed_bytes)
    return seconds
