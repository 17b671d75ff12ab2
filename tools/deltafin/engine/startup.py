"""Start-up: opening the parts that an engine computes with, and saying what was chosen."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from deltafin import host
from deltafin.checkpoint.weights import Weights
from deltafin.console import memory_size, say
from deltafin.engine.lossy import lossy_choices
from deltafin.engine.request import Setup
from deltafin.kernels import native
from deltafin.kernels.backend import Backend
from deltafin.kernels.select import open_backend
from deltafin.model.binding import LayerClass, choose_layer_class
from deltafin.model.model import Model
from deltafin.model.trial import Trial
from deltafin.settings import Settings
from deltafin.storage.budget import Budget, Claim, choose_planner
from deltafin.storage.drive import Drive
from deltafin.storage.meter import Meter


class Parts(NamedTuple):
    setup: Setup
    layer_class: LayerClass
    drive: Drive
    model: Model
    budget: Budget


def open_parts(
    resources: contextlib.ExitStack,
    weights: Weights,
    settings: Settings,
    *,
    trust_remote_code: bool,
    backend: Backend | None,
    cache_experts: bool,
    abandoned: Callable[[], bool],
) -> Parts:
    """Closing `resources` closes them. `abandoned` says that nobody wants the running pass any more."""
    host.raise_open_file_limit()
    layer_class = choose_layer_class(weights, settings, trust_remote_code)
    library = native.load(settings)
    if backend is None:
        backend = resources.enter_context(contextlib.closing(open_backend(settings, Trial())))
    setup = Setup(backend.name, layer_class.name, weights.spine.value, backend.kernel)

    claim = resources.enter_context(contextlib.closing(Claim(settings.user_cache_dir / "engines")))
    planner = choose_planner(weights, settings, backend, claim, cache_experts)
    meter = Meter(backend.synchronize if settings.profile else None)
    drive = resources.enter_context(contextlib.closing(Drive(weights, library, meter, abandoned)))
    model = Model(drive, backend, layer_class, settings)
    resources.callback(model.abandon_reads)
    budget = Budget(planner, claim, model.spine, model.experts, backend)
    return Parts(setup, layer_class, drive, model, budget)


def announce(parts: Parts, weights: Weights, settings: Settings) -> None:
    layers, plan = weights.config.layers, parts.budget.plan
    pinned = sum(unit < layers for unit in plan.pinned_units + plan.host_units)
    say(f"Model:   {weights.label} ({layers} layers, {weights.spine} spine)")
    if lossy := lossy_choices(weights, settings):
        say(f"Lossy:   {', '.join(lossy)}")
    say(f"Layers:  {parts.layer_class.description}")
    say(f"Device:  {parts.model.backend.description}")
    say(
        f"Memory:  budget {memory_size(plan.budget_bytes)}: {memory_size(plan.working_bytes)} working, "
        f"{memory_size(plan.state_bytes)} state, {pinned} of {layers} layers pinned "
        f"({memory_size(plan.pinned_bytes)}), expert cache {memory_size(plan.cache_bytes)}"
    )
    say(f"Limits:  longest context {plan.max_context:,} tokens, longest pass {plan.pass_tokens:,}")
    for line in weights.notices():
        say(line)
