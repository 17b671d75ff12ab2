"""The budget of a running engine: chosen from the machine, shared with other engines, and cut under pressure."""

import contextlib
import math
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from deltafin import host
from deltafin.checkpoint.weights import Weights
from deltafin.console import memory_size, say, warn
from deltafin.errors import DeltafinError
from deltafin.kernels.backend import Backend
from deltafin.memory import account
from deltafin.settings import GIB, Settings
from deltafin.storage.experts import Experts
from deltafin.storage.plan import (
    MAX_DRAFT_PASS,
    Demand,
    MemoryPlan,
    Planner,
    UnitStart,
    machine_budget_bytes,
    paging_margin_bytes,
)
from deltafin.storage.sizes import DrafterSizes
from deltafin.storage.spine import Spine

PRESSURE_CHECK_S = 1.0
MOST_STRANDED_BYTES = 512 << 20
CALM_S = 120.0  # without pressure, before memory that was given back is taken again


def held_bytes(backend: Backend) -> int:
    """The RAM that this process takes, with what a GPU's driver holds for it."""
    return host.resident_bytes() + backend.hidden_bytes()


def release_memory(backend: Backend) -> None:
    """Hand what has been freed back to the system."""
    backend.release_cached()
    host.release_free_memory()


class Claim:
    """This process's share of the machine's memory, beside other engines and other programs.

    The system counts memory as free until it is touched. So an engine publishes what it still plans to take, as a
    number in a file that stays locked for as long as the process lives.
    """

    def __init__(self, folder: Path) -> None:
        self.others = [n for path in folder.glob("*.claim") if (n := self._read(path)) is not None]
        self._path = folder / f"{uuid.uuid4().hex}.claim"
        self._descriptor: int | None = None
        self._checked_at = self._pressed_at = time.monotonic()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path.with_suffix(".new"), os.O_WRONLY | os.O_CREAT, 0o600)
            host.try_lock(self._descriptor)
            self._path.with_suffix(".new").rename(self._path)
        except OSError as error:
            warn(f"cannot write in {folder} ({error.strerror}), so a second engine will not know of this one.")

    def update(self, nbytes: int) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, b"%020d" % max(0, nbytes), 0)

    def spare_bytes(self, backend: Backend, process_bytes: int) -> int:
        """The budget that the machine can give a process that holds `process_bytes` already."""
        budget_bytes = max(0, machine_budget_bytes(process_bytes) - sum(self.others))
        if backend.shares_host_memory and (working_set := backend.device_memory_bytes()):
            return min(budget_bytes, process_bytes + working_set)  # beyond it a Mac pages before an allocation fails
        return budget_bytes

    def shortage(self) -> int | None:
        """The bytes to give back if the machine has run short, or minus those that may be taken again after a long
        calm. None if the last check was under a second ago."""
        now = time.monotonic()
        if now - self._checked_at < PRESSURE_CHECK_S:
            return None
        self._checked_at = now
        margin, available = paging_margin_bytes(), host.available_memory_bytes()
        if available < margin // 2 or host.system_reports_pressure():
            self._pressed_at = now
            return max(margin - available, margin // 2)
        if now - self._pressed_at > CALM_S and available > 2 * margin:
            self._pressed_at = now
            return 2 * margin - available
        return 0

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()
            os.close(self._descriptor)
            self._descriptor = None

    @staticmethod
    def _read(path: Path) -> int | None:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            if not host.try_lock(file, shared=True):
                return int(file.read(20) or 0)
            path.unlink()  # its engine was killed
        return None


def asked_bytes(settings: Settings) -> int | None:
    """K3_RAM_GB, if it is set and the machine has that much."""
    asked = int((settings.ram_gb or 0) * GIB)
    if asked > host.total_memory_bytes():
        warn(f"K3_RAM_GB={settings.ram_gb:g} is more than this machine has, so the budget comes from the machine.")
        return None
    return asked if settings.ram_gb else None


def choose_planner(
    weights: Weights,
    settings: Settings,
    backend: Backend,
    claim: Claim,
    cache_experts: bool = True,
    drafter: DrafterSizes | None = None,
    own_experts: int | None = None,
    child_bytes: int = 0,
) -> Planner:
    """The planner of an engine that is starting. Refuses a budget that is too small, and leaves out a drafter
    that would make it so. `child_bytes` is for child processes that live as long as the engine."""
    release_memory(backend)
    process_bytes, asked = held_bytes(backend) + child_bytes, asked_bytes(settings)
    planner = Planner(
        weights.config,
        weights.spine,
        settings,
        budget_bytes=claim.spare_bytes(backend, process_bytes) if asked is None else asked,
        process_bytes=process_bytes,
        device_bytes=None if backend.shares_host_memory else backend.device_memory_bytes(),
        cache_experts=cache_experts,
        weights=weights,
        own_experts=own_experts,
        on_gpu=backend is not backend.cpu,
    )
    if asked is None:
        if claim.others:
            say(f"Planning around another Deltafin engine, which may take {memory_size(sum(claim.others))} more.")
        # Another engine gives way under pressure, so beside one the whole machine counts.
        can_be_had = host.total_memory_bytes() if claim.others else host.available_memory_bytes() + process_bytes
        if planner.budget_bytes < planner.least_bytes <= can_be_had:
            warn(f"memory is short, so this runs in the least that works, {memory_size(planner.least_bytes)}.")
            planner = replace(planner, budget_bytes=planner.least_bytes)
    planner.check()
    if drafter is not None:
        try:
            with_drafter = replace(planner, drafter=drafter)
            with_drafter.check()
            return with_drafter
        except DeltafinError:
            warn("the memory budget has no room for the drafter, so it is not used; raise K3_RAM_GB to use it.")
    return planner


@dataclass(eq=False)
class Budget:
    """Keeps the spine, the model drafter and the expert cache to the plan, and lends their memory to requests.

    Call it between layers only, with `lock` held. `lend` is for any thread.
    """

    planner: Planner
    _claim: Claim
    _spine: Spine
    _experts: Experts
    _backend: Backend
    _pin_drafter: Callable[[bool], None]

    def __post_init__(self) -> None:
        planner = self.planner
        spare_bytes = 0 if planner.settings.ram_gb else paging_margin_bytes() // 4  # for requests, outside the budget
        self.lock = threading.RLock()
        self.least: Demand | None = None  # what the running sequences cannot do without; None while there are none
        self.allowed_bytes = self._share_bytes = planner.request_bytes + spare_bytes
        self.most_bytes = self._share_bytes + max(0, planner.lendable_bytes(Demand()))
        self._model_thread = threading.get_ident()
        self._demand = Demand()  # what `plan` is for
        self.plan: MemoryPlan
        self._replan()
        account.lenders.append(weakref.ref(self))

    def close(self) -> None:
        account.lenders.remove(weakref.ref(self))

    def admit(self, least: Demand | None) -> bool:
        """Between passes. Returns False if requests hold memory that the running sequences need."""
        self.least = least
        if not self.planner.lent_bytes and account.wanted_bytes <= self._share_bytes:
            return True
        self._settle(least or Demand())
        return self.planner.lent_bytes <= max(0, self.planner.lendable_bytes(least or Demand()))

    def context_bytes(self, tokens: int) -> int:
        """What a sequence of this length takes from `most_bytes`."""
        return self.most_bytes - self._share_bytes - max(0, self.planner.lendable_bytes(Demand((tokens,))))

    def lend(self) -> None:
        """A GPU's memory may be touched only by the model's thread, which then lends between layers or while idle."""
        may_touch = self._backend.device.type == "cpu" or threading.get_ident() == self._model_thread
        if may_touch and self.lock.acquire(blocking=False):
            try:
                self._settle(self._demand if self.least else Demand())
            finally:
                self.lock.release()

    def _settle(self, demand: Demand) -> None:
        """Lend requests what they want beyond their share, as far as `demand` allows, and take back the rest."""
        planner, step = self.planner, self._share_bytes // 4
        if account.lender is not self:
            return
        wanted = math.ceil((account.wanted_bytes - self._share_bytes) / step) * step
        loan = min(wanted, planner.lendable_bytes(demand), planner.lendable_bytes(self.least or demand))
        with account.lock:
            loan = max(0, loan, account.held_bytes - self._share_bytes)
            if loan < planner.lent_bytes:
                self.allowed_bytes = self._share_bytes + loan
                account.sweep()
        if loan != planner.lent_bytes:
            planner.lent_bytes, self._demand = loan, demand
            self._replan(release=True)
            self.allowed_bytes = self._share_bytes + loan

    def fit(self, demand: Demand) -> None:
        """Make room for a pass. Room that drafts took is kept, or layers would be pinned and dropped by turns."""
        surplus = self.planner.demand_bytes(self._demand) - self.planner.demand_bytes(demand)
        kept = max(0, len(demand.contexts) - 1) * MAX_DRAFT_PASS * self.planner.sizes.draft_token
        if 0 <= surplus <= kept and not (demand.feature_tokens or self._demand.feature_tokens):
            return
        before, self._demand = self.plan, demand
        self._replan()
        parts = ("working_bytes", "state_bytes", "pinned_bytes", "drafter_bytes", "cache_bytes")
        if any(getattr(self.plan, part) < getattr(before, part) for part in parts):
            release_memory(self._backend)

    def drop_drafter(self) -> None:
        """It is not used any more, so the caches get its memory."""
        self.planner.drafter = None
        self._replan(release=True)

    def after_layer(self) -> None:
        """Give memory back if the machine has run short, and take it again once it has long been plentiful."""
        if account.wanted_bytes > self.allowed_bytes:
            self._settle(self._demand)
        if (shortage := self._claim.shortage()) is None:
            return
        self._claim.update(self.plan.total_bytes - held_bytes(self._backend))
        if shortage > 0:
            self._give_back(shortage)
        elif shortage and self.planner.withheld_bytes:
            self.planner.withheld_bytes = max(0, self.planner.withheld_bytes + shortage)
            self._replan()

    def _give_back(self, nbytes: int) -> None:
        before, planner = self.plan, self.planner
        if before.cache_bytes + before.drafter_bytes + before.pinned_bytes == 0:
            return
        # Room that was planned and never filled frees nothing, so count from what the process really holds.
        untouched = max(0, min(before.cache_bytes, before.total_bytes - held_bytes(self._backend)))
        unplanned = max(planner.withheld_bytes, before.budget_bytes - before.total_bytes)
        planner.withheld_bytes = unplanned + untouched + nbytes
        self._replan(release=True)
        unpinned = before.pinned_bytes + before.drafter_bytes - self.plan.pinned_bytes - self.plan.drafter_bytes
        warn(
            f"the machine is short of memory: gave back {memory_size(before.cache_bytes - self.plan.cache_bytes)} of "
            f"expert cache and {memory_size(unpinned)} of pinned layers."
        )

    def _replan(self, release: bool = False) -> None:
        """With `release`, what the caches give up goes back to the system."""
        self.plan = plan = self.planner.plan(self._demand)
        self._resize(plan)
        if self._backend.stranded_bytes() > MOST_STRANDED_BYTES:
            self._repack(plan)
        self._claim.update(plan.total_bytes - held_bytes(self._backend))
        if release:
            release_memory(self._backend)

    def _repack(self, plan: MemoryPlan) -> None:
        """Drop the weights that keep freed memory from the system. The next pass reads them into fewer slabs."""
        say("To free the GPU's memory, more of the cached weights are dropped; those that fit will be read again.")
        self._experts.resize(0, 0)
        if self._backend.stranded_bytes() > MOST_STRANDED_BYTES:
            unpinned = replace(plan, pinned_units=(), host_units=(), pinned_start=UnitStart(), drafter_bytes=0)
            self._resize(replace(unpinned, loading_slots=0, cache_slots=0))
        release_memory(self._backend)
        self._resize(plan)

    def _resize(self, plan: MemoryPlan) -> None:
        self._experts.resize(plan.loading_slots, plan.cache_slots)
        self._spine.resize(plan)
        self._pin_drafter(plan.drafter_bytes > 0)
