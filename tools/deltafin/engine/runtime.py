"""Start-up: choosing the device, the layer class and the memory plan, and building what every request shares."""

import contextlib
import hashlib

from deltafin import host
from deltafin.checkpoint.weights import Weights
from deltafin.console import memory_size, say
from deltafin.engine.draft import PassCosts
from deltafin.engine.journal import Journals
from deltafin.engine.request import Setup
from deltafin.engine.saved import SavedStates
from deltafin.engine.state_folder import StateFolder
from deltafin.engine.trace import Trace
from deltafin.kernels import native
from deltafin.kernels.backend import Backend
from deltafin.kernels.select import open_backend
from deltafin.model.binding import choose_layer_class
from deltafin.model.model import Model
from deltafin.model.trial import Trial
from deltafin.settings import GB, Settings
from deltafin.storage.budget import Budget, Claim, choose_planner, held_bytes, release_memory
from deltafin.storage.drive import Drive
from deltafin.storage.meter import Meter
from deltafin.storage.plan import Planner

ARITHMETIC_VERSION = 1  # raise it with any change outside the kernels that alters a bit of the logits


class Runtime:
    """Everything that it opens, and `weights`, is closed through `resources`, also when start-up fails."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        resources: contextlib.ExitStack,
        trust_remote_code: bool,
        backend: Backend | None,
        cache_experts: bool,
    ) -> None:
        resources.callback(weights.close)
        host.raise_open_file_limit()
        self.weights, self.settings = weights, settings
        self.layer_class = choose_layer_class(weights, settings, trust_remote_code)
        library = native.load(settings)
        if backend is None:
            backend = resources.enter_context(contextlib.closing(open_backend(settings, Trial())))
        self.backend = backend
        self.setup = Setup(backend.name, self.layer_class.name, weights.spine, backend.kernel)

        claim = resources.enter_context(contextlib.closing(Claim(settings.user_cache_dir / "engines")))
        planner = self._plan(claim, cache_experts)
        meter = Meter(backend.synchronize if settings.profile else None)
        self.drive = resources.enter_context(contextlib.closing(Drive(weights, library, meter)))
        self.model = Model(self.drive, backend, self.layer_class, settings)
        resources.callback(self.model.experts.close)
        self.budget = Budget(planner, claim, self.model.spine, self.model.experts, backend)

        folder = StateFolder(settings.state_dir, int(settings.state_gb * GB))
        resources.callback(folder.close)
        model_identity = _digest(
            weights.identity, weights.spine, self.layer_class.identity, backend.name, settings.approx
        )
        self.journals = Journals(model_identity, folder)
        state_identity = _digest(model_identity, backend.arithmetic, ARITHMETIC_VERSION)
        self.saved = SavedStates(self.model, state_identity, folder, library.crc32c)
        self.trace = Trace(settings.trace_path if settings.trace else None)
        resources.callback(self.trace.close)
        self.pass_costs = PassCosts()
        self.profile: dict[str, float] = {}  # the last pass's seconds by phase

    def record_pass(self, width: int, seconds: float) -> None:
        """Drafts and prefetching each go by what decode passes really cost."""
        self.pass_costs.record(width, seconds)
        if width == 1 and self.model.predictor is not None:
            self.model.predictor.timed(seconds)

    def announce(self) -> None:
        config, plan = self.weights.config, self.budget.plan
        pinned = sum(unit < config.layers for unit in plan.pinned_units + plan.host_units)
        say(f"Model:   {self.weights.label} ({config.layers} layers, {self.weights.spine} spine)")
        say(f"Layers:  {self.layer_class.description}")
        say(f"Device:  {self.backend.description}")
        say(
            f"Memory:  budget {memory_size(plan.budget_bytes)}: {memory_size(plan.working_bytes)} working, "
            f"{memory_size(plan.state_bytes)} state, {pinned} of {config.layers} layers pinned "
            f"({memory_size(plan.pinned_bytes)}), expert cache {memory_size(plan.cache_bytes)}"
        )
        say(f"Limits:  longest context {plan.max_context:,} tokens, longest pass {plan.pass_tokens:,}")
        for line in self.weights.notices():
            say(line)

    def _plan(self, claim: Claim, cache_experts: bool) -> Planner:
        release_memory(self.backend)
        config, spine, settings = self.weights.config, self.weights.spine, self.settings
        process_bytes = held_bytes(self.backend)
        device_bytes = None if self.backend.shares_host_memory else self.backend.device_memory_bytes()
        working_set = self.backend.device_memory_bytes() if device_bytes is None else None

        def plan_for(budget_bytes: int) -> Planner:
            if working_set and not settings.ram_gb:  # beyond it a Mac pages long before an allocation fails
                budget_bytes = min(budget_bytes, process_bytes + working_set)
            return Planner(config, spine, settings, budget_bytes, process_bytes, device_bytes, cache_experts)

        planner = choose_planner(settings, claim, process_bytes, plan_for)
        planner.check()
        return planner


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
