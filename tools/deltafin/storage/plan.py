"""The memory plan: what a budget buys, from a config alone.

Working buffers and the sequences' states come first, then pinned spine layers, then the model drafter, then the expert
cache. The engine plans again before each pass, so a long prefill, a picture, a growing context, another sequence or a
large request takes its room from the caches.
"""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.weights import Weights
from deltafin.errors import DeltafinError
from deltafin.settings import GIB, Settings, SpineKind
from deltafin.storage.sizes import DrafterSizes, Sizes

LATENT_STEP = 256  # latents grow by at least this many positions
MAX_DRAFT_PASS = 8  # positions in the widest pass that checks a draft
USUAL_PROCESS_BYTES = 450 << 20  # Python, torch, transformers and the tokenizer, where they cannot be measured
SLACK_BYTES = 64 << 20  # Python objects, stacks, and code that is paged in later
LEAST_REQUEST_BYTES = 16 << 20  # of the slack, for what requests hold, which `deltafin.memory` accounts for
MOST_REQUEST_BYTES = 512 << 20
LEAST_SLOTS = 3
LEAST_SAVED_STATES = 3  # two that a pass takes on its way, and one that is being written
LONG_PASS = 512  # tokens, which need over half of a layer's experts
TOKENS_PER_SLOT = 4  # at 2 TFLOP/s, their attention lasts about as long as an SSD takes to read an expert
USEFUL_PASS = 256  # prompt tokens that a pass should still have room for when another sequence joins


@dataclass(frozen=True)
class Demand:
    """What the running sequences and one pass over them need."""

    contexts: tuple[int, ...] = (LATENT_STEP,)  # the positions of each sequence that holds a state
    tokens: int = 1  # in the pass
    draft_tokens: int = 0  # those of them in segments that have a draft, and one more each for the filters' history
    logit_tokens: int = 1  # those whose logits are wanted
    stateless: int = 0  # further sequences, which end with this pass and keep no layer's state
    feature_tokens: int = 0  # of the pictures whose features are held
    tower_bytes: int = 0  # the vision tower's peak, if it may run just before the pass
    paused_tokens: int = 0  # the rows of a paused pass, which hold only their residual stream and their taps
    borrowed_bytes: int = 0  # of the saved states' share, for the sequences that take turns with a long pass


class UnitStart(NamedTuple):
    """The first so many matrices of a layer, or of the head."""

    unit: int = 0
    matrices: int = 0


@dataclass(frozen=True)
class MemoryPlan:
    budget_bytes: int
    working_bytes: int  # the process, requests, read buffers and activations
    state_bytes: int  # the sequences, and saved states kept in memory
    ring_slots: int
    loading_slots: int  # for experts on their way
    pinned_units: tuple[int, ...]  # layers, and perhaps the head, that stay where the device computes
    host_units: tuple[int, ...]  # those that stay in RAM, when the device has memory of its own
    pinned_start: UnitStart  # what fits of the next unit, where the device computes in RAM
    pinned_bytes: int  # of all three kinds
    streamed_bytes: int  # of the spine, in every pass
    cache_slots: int  # experts, over all layers
    cache_bytes: int  # with the experts that a long pass reads ahead
    pass_tokens: int  # the longest pass at this context
    max_context: int
    drafter_bytes: int = 0  # the model drafter's matrices, if they are pinned

    @property
    def total_bytes(self) -> int:
        return self.working_bytes + self.state_bytes + self.pinned_bytes + self.drafter_bytes + self.cache_bytes

    def layers_pinned(self, config: ModelConfig) -> int:
        """Whole ones, in either memory. The head is no layer."""
        return sum(unit < config.layers for unit in self.pinned_units + self.host_units)


_planned_sizes = functools.lru_cache(maxsize=16)(Sizes)  # the doctor makes dozens of plans for one model


@dataclass(eq=False)
class Planner:
    """Plans for one budget.

    A device with memory of its own holds the state, the activations and the caches there, and the budget then covers
    what stays in RAM.
    """

    config: ModelConfig
    spine: SpineKind
    settings: Settings
    budget_bytes: int
    process_bytes: int = USUAL_PROCESS_BYTES
    device_bytes: int | None = None  # the size of a device's own memory
    cache_experts: bool = True
    weights: Weights | None = None
    drafter: DrafterSizes | None = None
    own_experts: int | None = None  # how many this machine may ever run, if it is the head of a pool
    on_gpu: bool = False  # for one that computes in RAM
    expert_formats: tuple[ExpertFormat, ...] = ()  # without `weights`, they stand in for theirs

    def __post_init__(self) -> None:
        config, spine, weights = self.config.routed_to(self.settings.experts), self.spine, self.weights
        sizes = Sizes(config, spine, weights) if weights else _planned_sizes(config, spine, None, self.expert_formats)
        self.sizes = sizes
        # A GPU's allocator keeps freed tensors by size, where the CPU's arena reuses their memory for any other.
        self._token_bytes = sizes.token * (2 if self.on_gpu or self.device_bytes else 1)
        self._own_experts = config.total_experts if self.own_experts is None else self.own_experts
        cacheable = sizes.experts.most_on_card if self.device_bytes else config.total_experts
        self._most_cached = min(self._own_experts, cacheable) if self.cache_experts else 0
        self._pin_order = _spread(config.layers) + [layout.head_unit(config)]

        self.request_bytes = LEAST_REQUEST_BYTES
        self.lent_bytes = 0  # to requests, beyond that share. A running engine's budget sets this and the next.
        self.withheld_bytes = 0  # of RAM, left to other programs since the machine ran short
        self.ring_slots = self.loading_slots = LEAST_SLOTS
        self.saved_bytes = LEAST_SAVED_STATES * sizes.recurrent_state
        self.least_bytes = self._host_bytes() + (0 if self.device_bytes else self.demand_bytes(Demand()))
        self._widen(max(0, self.budget_bytes - self.least_bytes), config.experts_per_token)
        self.most_snapshots = self.saved_bytes // sizes.recurrent_state - 1  # inside one pass

        positions = range(1, config.max_positions + 1)
        self.max_context = bisect.bisect(positions, 0, key=lambda context: -self.room(Demand((context,))))

    def check(self) -> None:
        """Refuse a budget that cannot hold the least that works, or the layers that were asked for."""
        if self.budget_bytes < self.least_bytes:
            raise too_little_memory(self.settings, self.budget_bytes, self.least_bytes, "this model")
        if self.max_context < min(LATENT_STEP, self.config.max_positions):
            raise DeltafinError("The GPU has too little free memory for this model; free some, or set K3_DEV=cpu.")
        asked, fit = self.settings.pin_layers, self.plan().layers_pinned(self.config)
        if asked is not None and fit < min(asked, self.config.layers):
            raise DeltafinError(
                f"K3_PIN_LAYERS={asked} does not fit in {self.budget_bytes / GIB:.2f} GB; "
                f"set it to {fit} or less, or raise K3_RAM_GB."
            )

    @property
    def spared_bytes(self) -> int:
        """What the `longest` pass leaves free."""
        return self.budget_bytes // 50

    def longest(self, limit: int, demand_of: Callable[[int], Demand], withheld_bytes: int = 0) -> int:
        """The most tokens, up to `limit`, whose demand fits.

        A little of the budget is spared, so that a later run, whose budget will differ slightly, can resume the pass.
        Memory pressure shortens it, down to a quarter: below that, reading the spine so often costs more than paging.
        """

        def fitting(spare_bytes: int) -> int:
            return bisect.bisect(range(1, limit + 1), 0, key=lambda tokens: spare_bytes - self.room(demand_of(tokens)))

        usual = fitting(self.spared_bytes)
        return max(usual // 4, min(usual, fitting(withheld_bytes))) if withheld_bytes else usual

    def pass_tokens(self, start: int) -> int:
        """The longest pass of one sequence after `start` positions."""
        limit = min(self.settings.pass_tokens or self.max_context, self.max_context - start)
        fitting = self.longest(limit, lambda tokens: Demand((start + tokens,), tokens))
        return max(fitting, min(limit, MAX_DRAFT_PASS), 1)

    def allows_pass(self, demand: Demand) -> bool:
        return demand.tokens <= (self.settings.pass_tokens or demand.tokens) and self.room(demand) >= 0

    def most_sequences(self, limit: int) -> int:
        """How many short sequences, up to `limit`, fit beside a useful pass."""
        counts = range(2, limit + 1)
        return 1 + bisect.bisect(counts, 0, key=lambda n: -self.room(Demand((2 * LATENT_STEP,) * n, USEFUL_PASS)))

    def plan(self, demand: Demand = Demand()) -> MemoryPlan:
        sizes = self.sizes
        ram = self.lendable_bytes(demand) - self.lent_bytes - self.withheld_bytes  # what is left of it for the caches
        ahead_slots = self._slots_ahead(demand, ram)
        ram -= ahead_slots * sizes.expert_slot
        room = self.room(demand) if self.device_bytes else ram
        unit_bytes = sizes.card_units if self.device_bytes else sizes.units
        expert_bytes = sizes.experts.on_card if self.device_bytes else sizes.experts.cached
        wanted = self._units_to_pin(head_fits=unit_bytes[-1] <= room)
        pinned = _first_units(wanted, unit_bytes, room)
        room -= sum(unit_bytes[unit] for unit in pinned)
        others = wanted[len(pinned) :]
        in_host = _first_units(others, sizes.units, ram) if self.device_bytes else ()
        start = UnitStart()
        if others and not self.device_bytes:
            start = UnitStart(others[0], _fitting(sizes.matrices[others[0]], room))
        start_bytes = sum(sizes.matrices[start.unit][: start.matrices])
        room -= start_bytes
        # A byte of the spine saves a read in every pass, one of the drafter in every pass that it drafts for, and a
        # cached expert only now and then.
        drafter_bytes = self.drafter.pinned_bytes if self.drafter and self.drafter.pinned_bytes <= room else 0
        room -= drafter_bytes
        cache_slots = min(self._most_cached, max(0, room) // expert_bytes)
        pinned_bytes = sum(sizes.units[unit] for unit in pinned + in_host) + start_bytes
        state_bytes = self._state_bytes(demand)
        return MemoryPlan(
            budget_bytes=self.budget_bytes,
            working_bytes=self._host_bytes() + self.lent_bytes + self.demand_bytes(demand) - state_bytes,
            state_bytes=state_bytes,
            ring_slots=self.ring_slots,
            loading_slots=self.loading_slots + ahead_slots,
            pinned_units=pinned,
            host_units=in_host,
            pinned_start=start,
            pinned_bytes=pinned_bytes,
            streamed_bytes=sum(sizes.units) - pinned_bytes,
            cache_slots=cache_slots,
            cache_bytes=cache_slots * expert_bytes + ahead_slots * sizes.expert_slot,
            pass_tokens=self.pass_tokens(max(0, max(demand.contexts, default=0) - demand.tokens)),
            max_context=self.max_context,
            drafter_bytes=drafter_bytes,
        )

    def room(self, demand: Demand, alone: bool = False) -> int:
        """What is left for the caches, in the memory where the device computes. Negative if the demand does not fit.

        `alone` is for a time when nothing is lent to requests.
        """
        lent_bytes = 0 if alone else self.lent_bytes
        if not self.device_bytes:
            return self.budget_bytes - self._host_bytes() - lent_bytes - self.demand_bytes(demand)
        room, host_room = self.device_bytes - self.demand_bytes(demand), self._host_room(demand) - lent_bytes
        return host_room if self._ram_only_bytes(demand) and host_room < 0 else room

    def lendable_bytes(self, demand: Demand) -> int:
        """The RAM that the caches would have beside the demand, and that requests can have in their place."""
        return self._host_room(demand) - self.saved_bytes if self.device_bytes else self.room(demand, alone=True)

    def demand_bytes(self, demand: Demand) -> int:
        """This always includes one whole draft, so that one sequence's plan stays the same from pass to pass."""
        sizes = self.sizes
        tokens, scored = max(demand.tokens, MAX_DRAFT_PASS), max(demand.logit_tokens, MAX_DRAFT_PASS)
        drafted = max(demand.draft_tokens, MAX_DRAFT_PASS + 1)
        activations = tokens * self._token_bytes + scored * sizes.logit_token * 5 // 4  # with the allocator's gaps
        longest = latent_capacity(max((tokens, *demand.contexts)))
        scratch = min(256 << 20, tokens * (sizes.attention_scratch + 4 * self.config.mla_heads * longest))
        in_transit = 3 * sizes.ring_slot  # blocks on their way to a device, or the kernel's panels
        in_pass = drafted * sizes.draft_token + activations + scratch
        if self.drafter is not None:
            in_pass += len(demand.contexts) * self.drafter.sequence_bytes + longest * self.drafter.scratch_token_bytes
        held = self._state_bytes(demand) + demand.paused_tokens * sizes.residual_token
        if self.device_bytes:
            return held + in_pass + in_transit + (self.drafter.fixed_bytes if self.drafter else 0)
        # The tower ends before the pass begins, but a pass that is resumed has its rows by then.
        tower = demand.tower_bytes + tokens * sizes.residual_token if demand.tower_bytes else 0
        return held + max(in_pass, tower) + in_transit + self._ram_only_bytes(demand)

    def _slots_ahead(self, demand: Demand, ram_bytes: int) -> int:
        """Further slots, for the experts that a long pass reads during attention. They come before the caches: a
        pinned byte saves one read in a pass, and one of these gives the idle drive work in every layer."""
        if demand.tokens < LONG_PASS or not self.config.moe_layers:
            return 0
        sizes = self.sizes
        cached = min(self._most_cached, max(0, self.room(demand) - sum(sizes.units)) // sizes.experts.cached)
        useful = min(demand.tokens // TOKENS_PER_SLOT, (self._own_experts - cached) // len(self.config.moe_layers))
        return max(0, min(useful - self.loading_slots, ram_bytes // sizes.expert_slot))

    def _units_to_pin(self, head_fits: bool) -> list[int]:
        """In order of benefit. A model drafter uses the head too, which is then read twice as often as a layer."""
        *layers, head = self._pin_order
        if (asked := self.settings.pin_layers) is not None:
            return layers[:asked] if asked < len(layers) else self._pin_order
        return [head, *layers] if self.drafter and head_fits else self._pin_order

    def _widen(self, spare: int, per_token: int) -> None:
        """Give the read buffers and the saved states up to a tenth each of what is spare, and requests an eightieth.
        Where the whole spine fits, they take only halves of what it leaves, so that they do not push its last layers
        out."""
        sizes = self.sizes
        left = spare - sum(sizes.units)
        if self.drafter and left - self.drafter.pinned_bytes >= per_token * sizes.expert_slot:
            left -= self.drafter.pinned_bytes
        if self.device_bytes or self.settings.pin_layers is not None or left < per_token * sizes.expert_slot:
            left = sys.maxsize
        loading = min(2 * per_token, self._own_experts, min(spare // 10, left // 2) // sizes.expert_slot)
        left -= loading * sizes.expert_slot
        ring = min(sizes.layer_blocks, min(spare // 10, left // 2) // sizes.ring_slot)
        left -= ring * sizes.ring_slot
        requests = min(MOST_REQUEST_BYTES - self.request_bytes, spare // 80, left // 8)
        left -= requests
        conversations = 16 * (sizes.recurrent_state + self._latent_bytes((4096,)))
        tenth = (self.device_bytes or min(self.budget_bytes, 5 * spare)) // 10
        self.loading_slots += loading
        self.ring_slots += ring
        self.request_bytes += requests
        self.saved_bytes = max(self.saved_bytes, min(conversations, tenth, self.saved_bytes + left // 2))

    def _host_bytes(self) -> int:
        sizes = self.sizes
        buffers = self.ring_slots * sizes.ring_slot + self.loading_slots * sizes.expert_slot
        process = self.process_bytes + SLACK_BYTES - LEAST_REQUEST_BYTES + sizes.vectors
        return process + self.request_bytes + buffers + (self.drafter.fixed_bytes if self.drafter else 0)

    def _host_room(self, demand: Demand) -> int:
        """What is left of the RAM beside a device with memory of its own. The tower always runs on the CPU."""
        return self.budget_bytes - self._host_bytes() - demand.tower_bytes - self._ram_only_bytes(demand)

    def _ram_only_bytes(self, demand: Demand) -> int:
        """Pictures' features, and the drafter's sessions and taps, which are in RAM whatever the device."""
        nbytes = demand.feature_tokens * self.sizes.feature_token
        if self.drafter is not None:
            nbytes += sum(map(latent_capacity, demand.contexts)) * self.drafter.token_bytes
            # The taps are joined by layer and then by sequence. Only in RAM do freed activations make room for that.
            copies = 3 if self.device_bytes else 1
            nbytes += (copies * max(demand.tokens, MAX_DRAFT_PASS) + demand.paused_tokens) * self.drafter.tap_bytes
        return nbytes

    def _latent_bytes(self, contexts: tuple[int, ...]) -> int:
        """With one more layer of the longest, for the copy while a layer's buffer grows."""
        rows = [latent_capacity(context) for context in contexts]
        return (len(self.config.mla_layers) * sum(rows) + max(rows, default=0)) * self.sizes.latent_row

    def _state_bytes(self, demand: Demand) -> int:
        sizes, holders = self.sizes, len(demand.contexts)
        in_a_layer = (2 + 2 * (holders + demand.stateless)) * sizes.kda_layer  # each one's next state, and spares
        saved = self.saved_bytes - demand.borrowed_bytes
        return holders * sizes.recurrent_state + in_a_layer + self._latent_bytes(demand.contexts) + saved


def latent_capacity(positions: int) -> int:
    """Rows to allocate for a context: steps of at most a sixteenth, so that copies stay rare and waste small."""
    step = max(LATENT_STEP, 1 << max(0, positions.bit_length() - 5))
    return math.ceil(positions / step) * step


def _fitting(sizes: Iterable[int], room: int) -> int:
    """How many of the first fit together."""
    return bisect.bisect(list(itertools.accumulate(sizes)), room)


def _first_units(units: list[int], unit_bytes: list[int], room: int) -> tuple[int, ...]:
    """The longest prefix of `units` that fits. A prefix, so that a new plan moves few layers."""
    return tuple(units[: _fitting((unit_bytes[unit] for unit in units), room)])


def _spread(count: int) -> list[int]:
    """0 to count - 1 in an order whose every prefix is evenly spread, so the drive has work during a pinned layer."""
    bits = max(1, (count - 1).bit_length())
    fractions = (int(f"{n:0{bits}b}"[::-1], 2) for n in range(1 << bits))
    return list(dict.fromkeys(count - 1 - (fraction * count >> bits) for fraction in fractions))


def too_little_memory(settings: Settings, budget_bytes: int, least_bytes: int, for_what: str) -> DeltafinError:
    source = "K3_RAM_GB allows" if settings.ram_gb else "This machine can spare"
    action = "set" if settings.ram_gb else "close other programs, or set"
    return DeltafinError(
        f"{source} {budget_bytes / GIB:.2f} GB, too little for {for_what}; "
        f"{action} K3_RAM_GB={math.ceil((least_bytes + (16 << 20)) / GIB * 20) / 20:g} or more."
    )


def paging_margin_bytes() -> int:
    """Left to the system and to other programs: a cache a little too large pages, and is far worse than none."""
    total = host.total_memory_bytes()
    return max(min(GIB, total // 8), total // 12)


def machine_budget_bytes(process_bytes: int) -> int:
    """What a process that already holds `process_bytes` may grow to."""
    free = host.available_memory_bytes() + process_bytes - paging_margin_bytes()
    return max(0, min(free, host.most_budget_bytes()))


def make_plan(
    config: ModelConfig,
    spine: SpineKind,
    settings: Settings,
    drafter: DrafterSizes | None = None,
    expert_formats: tuple[ExpertFormat, ...] = (),
) -> MemoryPlan:
    """The plan that an engine started now, on the CPU, would make."""
    budget = int(settings.ram_gb * GIB) if settings.ram_gb else machine_budget_bytes(host.resident_bytes())
    planner = Planner(config, spine, settings, budget, drafter=drafter, expert_formats=expert_formats)
    planner.check()
    return planner.plan()
