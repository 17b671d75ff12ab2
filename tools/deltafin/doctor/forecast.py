"""From the measured rates and the engine's memory plan to the cost of a pass, and so to what people wait for."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import BLOCK, PUBLISHED_TOKENS, DrafterConfig
from deltafin.checkpoint.layout import ExpertFormat, Format, Role
from deltafin.checkpoint.weights import planned_tensors
from deltafin.doctor.rates import DriveRate, Machine
from deltafin.engine.cost import PassCost, experts_touched, hit_rate
from deltafin.errors import DeltafinError
from deltafin.install.plan import LINK_BYTES_PER_S
from deltafin.pool.dealing import NO_LINK, Dealer, Holder, LinkSpeed, Rates
from deltafin.settings import Settings, SpineKind
from deltafin.storage.plan import MAX_DRAFT_PASS, USUAL_PROCESS_BYTES, MemoryPlan, Planner, make_plan
from deltafin.storage.sizes import DrafterSizes

PROMPT_TOKENS = (64, 2000)
# The tokens of the prompt, and of thinking and answer. These lengths are assumptions, and the report states them.
TASKS = {"chat_low": (100, 300), "chat_max": (100, 2000), "agent_first_prompt": (7000, 1)}
WORTH_DOING = 1.15  # a change is advised if it is at least this much faster
DRAWS = 1024  # experts that are dealt to a pool's machines, over all the sampled layers


class Member(NamedTuple):
    """A machine of a pool."""

    held: np.ndarray  # bool [layers, experts]
    cache_experts: int
    rates: Rates
    link: LinkSpeed = NO_LINK


@dataclass(frozen=True, eq=False)
class Case:
    """One way to run a model on a machine. Using it raises DeltafinError if the memory budget is too small."""

    config: ModelConfig
    expert_formats: list[ExpertFormat]  # of the layers that have experts
    settings: Settings
    spine: SpineKind
    machine: Machine
    local_share: float = 1.0  # of the experts: those that some machine holds. The others are downloaded
    workers: tuple[Member, ...] = ()
    own_experts: np.ndarray | None = None  # with workers: the head's, and those that it would download
    drafter: DrafterSizes | None = None  # only its memory counts here
    child_bytes: int = 0  # with workers: the memory of the processes that carry the head's links

    @cached_property
    def plan(self) -> MemoryPlan:
        """The memory plan while decoding."""
        config, spine, drafter, formats = self.config, self.spine, self.drafter, tuple(self.expert_formats)
        plan = make_plan(config, spine, self.settings, drafter=drafter, expert_formats=formats)
        compute = self.machine.compute
        on_gpu, card_bytes = (compute.is_gpu, compute.card_bytes) if compute else (False, None)
        if not (self.child_bytes or on_gpu):
            return plan
        memory = plan.budget_bytes, USUAL_PROCESS_BYTES + self.child_bytes, card_bytes
        planner = Planner(config, spine, self.settings, *memory, drafter=drafter, on_gpu=on_gpu, expert_formats=formats)
        planner.check()
        return planner.plan()

    @cached_property
    def cost(self) -> PassCost:
        """Solve for the three terms, so that one token and a long pass take as long as `_overlap` predicts."""
        cost = PassCost(self.config.routed_to(self.settings.experts), self.plan, sum(self.expert_bytes.values()))
        long = max(MAX_DRAFT_PASS, math.ceil(PROMPT_TOKENS[-1] / math.ceil(PROMPT_TOKENS[-1] / cost.pass_tokens)))
        (one_s, few_s), (long_s, many_s) = _overlap(self, 1, decoding=True), _overlap(self, long, decoding=False)
        few, many = cost.experts(1, decoding=True), cost.experts(long, decoding=False)
        expert_s = min(few_s / few, many_s / many) if self.config.moe_layers else 0.0
        if long * few > many:  # with more, the spine's term would be negative
            expert_s = max(0.0, min(expert_s, (long * one_s - long_s) / (long * few - many)))
        token_s = max(0.0, (long_s - one_s - expert_s * (many - few)) / (long - 1))
        cost.seed(max(0.0, one_s - expert_s * few - token_s), expert_s, token_s)
        return cost

    @cached_property
    def expert_bytes(self) -> dict[Format, float]:
        """The bytes of an average expert, by format."""
        by_format: defaultdict[Format, float] = defaultdict(float)
        for matrix in (matrix for expert in self.expert_formats for matrix in expert.matrices):
            by_format[matrix.format] += (matrix.end - matrix.offset) / len(self.expert_formats)
        return by_format

    @property
    def fits(self) -> bool:
        """Whether a memory plan exists. With K3_PIN_LAYERS, for example, only the smaller spines may have one."""
        try:
            return bool(self.plan)
        except DeltafinError:
            return False

    @property
    def token_s(self) -> float:
        return self.cost.seconds()

    def first_token_s(self, prompt_tokens: int) -> float:
        """In a new process, whose first pass also reads the pinned layers and copies them into fresh memory."""
        drive, compute = self.machine.spine_drives[self.spine], self.machine.compute
        pinning_s = self.plan.pinned_bytes * (1 / drive.bytes_per_s + (compute.first_touch_s if compute else 0))
        return pinning_s + self.cost.prompt_seconds(prompt_tokens)

    def task_s(self, name: str) -> float | None:
        """None if it is longer than the memory allows."""
        prompt, output = TASKS[name]
        fits = prompt + output <= self.plan.max_context
        return self.first_token_s(prompt) + (output - 1) * self.token_s if fits else None

    def token_s_with_spine_in_memory(self) -> float:
        return _overlap(self, 1, decoding=True, streams_spine=False)[0]

    def store_cost(self, settings: Settings) -> None:
        """Save the cost of a pass, so that an engine with those settings can estimate before it has measured any."""
        self.cost.use_store(settings, self.spine)
        self.cost.save()


def _overlap(case: Case, tokens: int, decoding: bool, streams_spine: bool = True) -> tuple[float, float]:
    """The seconds of a pass at the measured rates, and those that its experts alone would take.

    Reads overlap arithmetic, so a pass is as slow as the slowest of three things: the busiest drive; the processor,
    which also checks every byte read; and the chain in which a layer's experts are read only after its attention.
    """
    config, machine, plan = case.config.routed_to(case.settings.experts), case.machine, case.plan
    touched = experts_touched(config.experts, config.experts_per_token, tokens)
    rows, experts = tokens * config.experts_per_token / touched, touched * len(config.moe_layers)

    def hits(cached_share: float) -> float:
        """A cache holds the experts of recent tokens, and none of a prompt's."""
        return hit_rate(cached_share) if decoding else 0.0

    run_share, read_share, pool_s = 1.0, 1 - hits(plan.cache_slots / max(1, config.total_experts)), 0.0
    downloaded = 1 - case.local_share  # of the experts that fall to this machine
    if case.own_experts is not None:
        members = [Member(case.own_experts, plan.cache_slots, _own_rates(case)), *case.workers]
        hit_rates = [hits(member.cache_experts / max(1, int(member.held.sum()))) for member in members]
        run_share, read_share, pool_s = _divide(config, members, hit_rates, tokens, touched)
        downloaded *= config.total_experts / max(1, int(case.own_experts.sum()))
    missed_bytes = experts * read_share * sum(case.expert_bytes.values())

    read_by_drive: defaultdict[DriveRate, float] = defaultdict(float)
    local_bytes, spread_share = missed_bytes * (1 - downloaded), 1 - sum(share for _, share in machine.two_bit_drives)
    for drive in machine.expert_drives:
        read_by_drive[drive] += local_bytes * spread_share / len(machine.expert_drives)
    local_s = _reading_s(read_by_drive)
    for drive, share in machine.two_bit_drives:  # they hold other layers, so they read at other times
        read_by_drive[drive] += local_bytes * share
        local_s += local_bytes * share / drive.bytes_per_s
    arrival_s = max(missed_bytes * downloaded / LINK_BYTES_PER_S, pool_s, local_s)
    read_by_drive[machine.spine_drives[case.spine]] += plan.streamed_bytes if streams_spine else 0
    drives_s = _reading_s(read_by_drive)

    spine_s = machine.compute_s(_spine_bytes(case.config, case.spine), tokens)
    one_row_s, all_rows_s = (experts * run_share * machine.compute_s(case.expert_bytes, n) for n in (1, rows))
    cores = max(machine.compute.threads, host.default_threads()) if machine.compute else math.inf
    checking_s = sum(nbytes * drive.cpu_s_per_byte for drive, nbytes in read_by_drive.items()) / cores
    return max(drives_s, spine_s + all_rows_s + checking_s, spine_s + arrival_s), max(arrival_s, one_row_s)


@functools.lru_cache(16)
def _spine_bytes(config: ModelConfig, spine: SpineKind) -> Mapping[Format, int]:
    """Of the matrices that a token multiplies by, by format."""
    by_format = Counter[Format]()
    for unit in range(layout.head_unit(config) + 1):
        for tensor in planned_tensors(config, unit, spine):
            if tensor.spec.role is not Role.VECTOR:
                by_format[tensor.format] += tensor.nbytes
    return by_format


def _reading_s(read_by_drive: Mapping[DriveRate, float]) -> float:
    """The seconds of the busiest physical drive."""
    seconds: defaultdict[object, float] = defaultdict(float)
    for drive, nbytes in read_by_drive.items():
        seconds[drive.device or drive] += nbytes / drive.bytes_per_s
    return max(seconds.values(), default=0.0)


def _own_rates(case: Case) -> Rates:
    drives, nbytes = Counter(case.machine.expert_drives), sum(case.expert_bytes.values())
    read_s = _reading_s({drive: count / drives.total() * nbytes for drive, count in drives.items()})
    one_s, two_s = (case.machine.compute_s(case.expert_bytes, rows) for rows in (1, 2))
    return Rates(read_s, 2 * one_s - two_s, two_s - one_s)


def _divide(
    config: ModelConfig, members: list[Member], hit_rates: list[float], tokens: int, touched: float
) -> tuple[float, float, float]:
    """The shares of a pass's experts that the head (the first member) runs and reads, and how long it waits for all.

    A layer is as slow as its slowest machine, so averages will not do. Experts are drawn at random for some layers,
    and are dealt by the pool's own dealer.
    """
    random, row_bytes = np.random.default_rng(0), 4 * config.expert_latent
    layers = [int(layer) for layer in np.resize(config.moe_layers, math.ceil(DRAWS / touched))]
    rows = max(1, round(tokens * config.experts_per_token / touched))
    run = read = drawn = seconds = 0.0
    for turn, layer in enumerate(layers):
        count = min(config.experts_in(layer), round(touched * (turn + 1)) - round(touched * turn))
        experts = random.choice(config.experts_in(layer), count, replace=False)
        holders = {
            n: Holder(m.held[layer], set(experts[random.random(count) < hit_rates[n]].tolist()), m.rates, m.link)
            for n, m in enumerate(members)
        }
        dealt = Dealer[int](row_bytes).deal(dict.fromkeys(experts.tolist(), rows), holders)
        own = [expert for expert, holder in dealt.items() if holder == 0]
        drawn, run, read = drawn + count, run + len(own), read + sum(e not in holders[0].cached for e in own)
        seconds += _layer_seconds(list(holders.values()), tokens * row_bytes)
    return run / drawn, read / drawn, seconds * len(config.moe_layers) / len(layers)


def _layer_seconds(holders: list[Holder], input_bytes: int) -> float:
    """A worker gets each token that it serves, and sends a row back for each choice. All share the head's one port."""
    head, *workers = holders
    waits, wire_bytes = [head.reading_s, head.running_s], 0.0
    for worker in (worker for worker in workers if worker.running_s):
        rate = worker.link.bytes_per_s
        inputs_s = min(input_bytes / rate, worker.sending_s)
        wire_bytes += (inputs_s + worker.sending_s) * rate
        own_s = max(worker.reading_s, inputs_s + max(worker.running_s, worker.sending_s))
        waits.append(own_s + worker.link.round_trip_s)
    return max(*waits, wire_bytes / max((worker.link.bytes_per_s for worker in workers), default=math.inf))


class DraftForecast(NamedTuple):
    guesses: int  # in each pass: the best number
    token_s: float
    plain_token_s: float
    is_pinned: bool

    @property
    def pays(self) -> bool:
        """A small gain does not count, because the published acceptance is for code, and is lower for other text."""
        return self.plain_token_s >= WORTH_DOING * self.token_s


def forecast_drafter(case: Case, config: DrafterConfig) -> DraftForecast | None:
    """At the acceptance that others have published. None if the memory has no room for the drafter.

    A draft multiplies BLOCK rows by the drafter's matrices and by K3's head, and reads those that are not pinned.
    """
    sizes, machine, head_unit = DrafterSizes(config), case.machine, layout.head_unit(case.config)
    if not (drafting := replace(case, drafter=sizes)).fits:
        return None
    head = planned_tensors(case.config, head_unit, case.spine)[-1]
    read_bytes = 0 if drafting.plan.drafter_bytes else sizes.pinned_bytes
    read_bytes += 0 if head_unit in drafting.plan.pinned_units else head.nbytes
    multiplied = Counter({Format.INT8: sizes.pinned_bytes}) + Counter({head.format: head.nbytes})
    draft_s = max(read_bytes / machine.spine_drives[SpineKind.INT8].bytes_per_s, machine.compute_s(multiplied, BLOCK))
    token_s, guesses = min(
        ((draft_s + drafting.cost.seconds(1 + guesses)) / tokens, guesses)
        for guesses, tokens in enumerate(PUBLISHED_TOKENS, start=1)
    )
    return DraftForecast(guesses, token_s, case.token_s, drafting.plan.drafter_bytes > 0)
