"""The machines that K3_WORKERS names: a call on each, and what their pool would gain."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.weights import Weights
from deltafin.console import duration, memory_size, size
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import PROMPT_TOKENS, Case, Machine, pass_seconds, prompt_seconds, token_seconds
from deltafin.doctor.location import InstallLocation
from deltafin.doctor.pooling import Member, Pool
from deltafin.errors import DeltafinError
from deltafin.install.source import open_experts
from deltafin.packages import import_problem
from deltafin.pool.holdings import held_by
from deltafin.settings import Settings, command_line

if TYPE_CHECKING:
    from deltafin.pool.survey import Survey

GIGABIT_BYTES_PER_S = 117e6  # what TCP carries of it
TEN_GIGABIT_BYTES_PER_S = 10 * GIGABIT_BYTES_PER_S
LIMITING = 1.15  # a link limits a prompt that it makes so many times as long


@dataclass
class Visit:
    checks: list[Check]
    surveys: list["Survey"] = field(default_factory=list)  # of the workers that this head could use
    pool: Pool | None = None  # None unless the model could run on those
    local_share: float = 1.0  # of the experts: those that some machine holds


def visit(location: InstallLocation) -> Visit:
    """Imports torch, for gloo."""
    try:
        with contextlib.ExitStack() as stack:
            weights = None
            if location.has_weights:
                weights = stack.enter_context(contextlib.closing(open_experts(location.settings)))
            return _visit(location, weights)
    except ImportError as error:
        return Visit([Check("pool", PROBLEM, import_problem(error) or str(error))])
    except DeltafinError as error:
        return Visit([Check("pool", PROBLEM, str(error))])


def _visit(location: InstallLocation, weights: Weights | None) -> Visit:
    from deltafin.pool.greeting import Refused
    from deltafin.pool.survey import Occupied, survey

    settings, config, found = location.settings, location.config, Visit([])
    arithmetic, absent = _arithmetic(settings), []
    for address in settings.workers:
        try:
            answer = survey(address, settings)
            if weights is not None and (refusal := answer.mismatch(weights, arithmetic)):
                raise Refused(refusal)
        except DeltafinError as error:
            absent.append(error)
            found.checks.append(Check("worker", PROBLEM if isinstance(error, Refused) else WARNING, str(error)))
        else:
            found.surveys.append(answer)
            found.checks.append(Check("worker", OK, _describe(answer, layout.expert_bytes(config))))
    if weights is None:
        found.checks.append(Check("pool", WARNING, "It is not forecast until this machine has its install."))
        return found

    own, exists = held_by(weights), np.arange(config.experts) < np.array(config.expert_counts)[:, None]
    unheld = exists & ~np.logical_or.reduce([own, *(answer.held for answer in found.surveys)])
    lacking = f"{unheld.sum():,} of the {config.total_experts:,} experts"
    if unheld.any() and not location.may_download:
        if absent and all(isinstance(error, Occupied) for error in absent):
            check = Check("pool", WARNING, "It is not forecast while a worker that it needs serves another head.")
        else:
            fix = "bring back the workers above" if absent else f"install them with `{command_line('setup')} --share`"
            check = Check("pool", PROBLEM, f"No machine that can be used holds {lacking}; {fix}.")
        found.checks.append(check)
    elif found.surveys:
        workers = tuple(Member(each.held, each.cache_experts, each.rates, each.link) for each in found.surveys)
        found.pool, found.local_share = Pool(own | unheld, workers), 1 - unheld.sum() / config.total_experts
        rest = f"No machine holds {lacking}, so this one downloads them." if unheld.any() else "Every expert is held."
        found.checks.append(Check("pool", OK, f"This machine holds {own.sum():,} experts. {rest}"))
    return found


def _arithmetic(settings: Settings) -> str:
    from deltafin.kernels.select import open_backend
    from deltafin.model.trial import Trial
    from deltafin.pool.head import require_poolable

    with contextlib.closing(open_backend(settings, Trial())) as backend:
        require_poolable(backend)
        return backend.arithmetic


def _describe(answer: "Survey", expert_bytes: int) -> str:
    return (
        f"{answer.address} holds {answer.held.sum():,} experts, reads {size(expert_bytes / answer.rates.read_s)}/s "
        f"and caches {memory_size(answer.cache_experts * expert_bytes)}. Its link carries "
        f"{size(answer.link.bytes_per_s)}/s, with {answer.link.round_trip_s * 1e3:.1f} ms a round trip."
    )


@dataclass(frozen=True)
class PoolForecast:
    """`alone` is the head with every expert on its own drives. The prompt is the longer of PROMPT_TOKENS."""

    token_s: float
    alone_token_s: float
    prompt_s: float
    alone_prompt_s: float
    gigabit_prompt_s: float
    ten_gigabit_prompt_s: float
    slowest_link_bytes_per_s: float
    streamed_spine_bytes: int
    gain_with_spine_in_memory: float

    def sentences(self) -> list[str]:
        tokens = f"{PROMPT_TOKENS[-1]:,}"
        said = [
            f"{duration(self.token_s)} a token instead of {duration(self.alone_token_s)} with every expert on this "
            f"machine, and {duration(self.prompt_s)} instead of {duration(self.alone_prompt_s)} for a prompt of "
            f"{tokens} tokens.",
            self._on_the_link(),
        ]
        gain = self.alone_token_s / self.token_s
        if self.gain_with_spine_in_memory >= LIMITING * gain:
            said.append(
                f"This machine streams {size(self.streamed_spine_bytes)} of the spine for every token, which no worker "
                f"can take over, so the pool gains far less than it could: {gain:.1f} times, against "
                f"{self.gain_with_spine_in_memory:.1f} with the spine in memory."
            )
        return said

    def _on_the_link(self) -> str:
        if self.slowest_link_bytes_per_s < 2 * GIGABIT_BYTES_PER_S:
            if self.prompt_s >= LIMITING * self.ten_gigabit_prompt_s:
                return (
                    f"A link of {size(self.slowest_link_bytes_per_s)}/s, like gigabit Ethernet or slower, limits that "
                    f"prompt: over 10-gigabit Ethernet it would take {duration(self.ten_gigabit_prompt_s)}."
                )
            return "The links do not limit that prompt."
        if self.gigabit_prompt_s >= LIMITING * self.ten_gigabit_prompt_s:
            return f"Gigabit Ethernet would limit that prompt, to {duration(self.gigabit_prompt_s)}."
        return "Gigabit Ethernet would not limit that prompt."


def forecast_pool(case: Case, machine: Machine) -> PoolForecast:
    assert case.pool is not None
    pool, alone = case.pool, replace(case, pool=None, local_share=1.0)
    tokens = PROMPT_TOKENS[-1]
    gigabit_s, ten_gigabit_s = (
        prompt_seconds(replace(case, pool=pool.over(rate)), machine, tokens)
        for rate in (GIGABIT_BYTES_PER_S, TEN_GIGABIT_BYTES_PER_S)
    )
    pinned_s, pinned_alone_s = (pass_seconds(each, machine, 1, 0, decoding=True) for each in (case, alone))
    return PoolForecast(
        token_s=token_seconds(case, machine),
        alone_token_s=token_seconds(alone, machine),
        prompt_s=prompt_seconds(case, machine, tokens),
        alone_prompt_s=prompt_seconds(alone, machine, tokens),
        gigabit_prompt_s=gigabit_s,
        ten_gigabit_prompt_s=ten_gigabit_s,
        slowest_link_bytes_per_s=min(worker.link.bytes_per_s for worker in pool.workers),
        streamed_spine_bytes=case.plan.streamed_bytes,
        gain_with_spine_in_memory=pinned_alone_s / pinned_s,
    )
