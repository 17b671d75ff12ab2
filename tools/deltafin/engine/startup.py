"""Start-up: opening the parts that an engine computes with, and saying what was chosen."""

from abc import ABC, abstractmethod
from contextlib import ExitStack, closing

from deltafin import host
from deltafin.checkpoint.weights import DrafterWeights, Weights
from deltafin.console import memory_size, say
from deltafin.drafter.drafter import DSpark
from deltafin.engine.cache.folder import StateFolder
from deltafin.engine.cache.journal import Journals
from deltafin.engine.cache.policy import SavePolicy
from deltafin.engine.cache.store import SavedStates
from deltafin.engine.cost import PassCost, Waits
from deltafin.engine.features import PictureFeatures
from deltafin.engine.identity import ModelIdentity
from deltafin.engine.request import Setup
from deltafin.engine.scheduler import Scheduler
from deltafin.engine.speculation import Drafters, warn_of_drafter
from deltafin.engine.trace import Trace
from deltafin.errors import DeltafinError
from deltafin.files import ignore
from deltafin.install.source import find_drafter
from deltafin.kernels import native
from deltafin.kernels.backend import Backend
from deltafin.kernels.select import open_backend
from deltafin.model.model import Model
from deltafin.model.moonshot import choose_layer_class
from deltafin.model.routing import LocalRunner
from deltafin.model.trial import TrialLayer
from deltafin.settings import GB, Settings
from deltafin.storage.budget import Budget, Claim, choose_planner
from deltafin.storage.drive import Drive, Meter
from deltafin.storage.plan import MemoryPlan
from deltafin.storage.sizes import DrafterSizes


class EngineParts(ABC):
    """All of an `Engine` but its loop. It owns `weights`, and closes its parts in the reverse of their order here.

    `backend` stands in for the one that the settings would choose, and stays the caller's to close. `drafter_weights`
    stand in for those that K3_DRAFTER names.
    """

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        trust_remote_code: bool = False,
        backend: Backend | None = None,
        cache_experts: bool = True,
        drafter_weights: DrafterWeights | None = None,
    ) -> None:
        self.weights, self.config, self.settings = weights, weights.config, settings
        with ExitStack() as opened:
            opened.callback(weights.close)
            host.raise_open_file_limit()
            may_draft = settings.spec and settings.draft_tokens != 0
            drafter_weights = (drafter_weights or find_drafter(settings, weights)) if may_draft else None
            layer_class = choose_layer_class(weights, settings, trust_remote_code)
            library = native.load(settings)
            backend = backend or opened.enter_context(closing(open_backend(settings, TrialLayer())))
            self.identity = ModelIdentity.of(weights, settings).computed_by(layer_class.identity, backend)
            self.setup = Setup(backend.name, layer_class.name, weights.spine.value, backend.kernel, self.identity.lossy)
            pool = None
            if settings.workers:
                from deltafin.pool.head import Pool  # it needs an extra

                pool = opened.enter_context(closing(Pool(weights, settings, backend, self._on_wait)))

            claim = opened.enter_context(closing(Claim(settings.user_cache_dir / "engines")))
            sizes = DrafterSizes(drafter_weights.config) if drafter_weights else None
            own_experts, child_bytes = (pool.own_experts, pool.child_bytes) if pool else (None, 0)
            planner = choose_planner(weights, settings, backend, claim, cache_experts, sizes, own_experts, child_bytes)
            meter = Meter(backend.synchronize if settings.profile else None)
            self.drive = opened.enter_context(closing(Drive(weights, library, meter, self._pass_is_abandoned)))
            self.model = model = Model(self.drive, backend, layer_class, settings, pool.runner if pool else LocalRunner)
            opened.callback(model.abandon_reads)
            drafter = None
            if drafter_weights and planner.drafter:
                try:
                    drafter = opened.enter_context(closing(DSpark(drafter_weights, model, self.drive)))
                except (DeltafinError, OSError) as error:
                    warn_of_drafter(error)
                    planner.drafter = None
            pin_drafter = drafter.pin if drafter else ignore
            self.budget = Budget(planner, claim, model.spine, model.experts, backend, pin_drafter)
            opened.callback(self.budget.close)

            self._open_policies(opened, drafter)
            self._may_download = pool is None or not pool.holds_all
            self._announce(layer_class.description, drafter, pool.notices() if pool else [])
            self._opened = opened.pop_all()

    @property
    def plan(self) -> MemoryPlan:
        return self.budget.plan

    @property
    def bytes_read(self) -> int:
        return sum(reader.bytes_read for reader in self._readers)

    @abstractmethod
    def _on_wait(self, machine: str | None) -> None:
        """The pool says which machine the pass is waiting for, or that it waits no more."""

    @abstractmethod
    def _pass_is_abandoned(self) -> bool:
        """The drive asks whether nobody wants the pass any more that is waiting for it."""

    def _open_policies(self, opened: ExitStack, drafter: DSpark | None) -> None:
        """The parts that decide what a pass computes, and what is kept of it."""
        settings, model, planner, logits_key = self.settings, self.model, self.budget.planner, self.identity.logits_key
        self.max_context = planner.max_context
        self.scheduler = Scheduler(planner)
        self.cost = PassCost(model.config, self.plan, self.weights.mean_expert_bytes)
        self.cost.use_store(settings, self.weights.spine, logits_key)
        opened.callback(self.cost.save)
        self.waits = Waits(self.cost, self.scheduler.turns)
        self.drafters = Drafters(settings, self.cost, drafter, self.budget.drop_drafter)
        folder = opened.enter_context(closing(StateFolder(settings.state_dir, int(settings.state_gb * GB))))
        self.journals = Journals(self.identity.reply_key, folder)
        drafter_key = drafter.weights.identity if drafter else None
        states = SavedStates(model, self.drive.library, folder, logits_key, drafter_key)
        self.saves = opened.enter_context(closing(SavePolicy(states, planner, model)))
        self.trace = opened.enter_context(closing(Trace(settings.trace_path, settings.tracing, self.weights)))
        self._features = PictureFeatures(self.drive, model.backend, planner)
        self._readers = [self.drive.reader, *([drafter.reader] if drafter else [])]
        self._stepping = self.budget.lock  # a Python program may read two streams from two threads

    def _announce(self, layer_class: str, drafter: DSpark | None, pool_notices: list[str]) -> None:
        weights, layers, plan = self.weights, self.config.layers, self.plan
        say(f"Model:   {weights.label} ({layers} layers, {weights.spine} spine)")
        if self.setup.lossy:
            say(f"Lossy:   {', '.join(self.setup.lossy)}")
        say(f"Layers:  {layer_class}")
        say(f"Device:  {self.model.backend.description}")
        if drafter is not None:
            place = f"pinned ({memory_size(plan.drafter_bytes)})" if plan.drafter_bytes else "streamed"
            say(f"Drafter: {drafter.weights.label}, {place}")
        say(
            f"Memory:  budget {memory_size(plan.budget_bytes)}: {memory_size(plan.working_bytes)} working, "
            f"{memory_size(plan.state_bytes)} state, {plan.layers_pinned(self.config)} of {layers} layers pinned "
            f"({memory_size(plan.pinned_bytes)}), expert cache {memory_size(plan.cache_bytes)}"
        )
        say(f"Limits:  longest context {plan.max_context:,} tokens, longest pass {plan.pass_tokens:,}")
        for line in [*pool_notices, *weights.notices()]:
            say(line)
