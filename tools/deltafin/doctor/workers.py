"""The machines that K3_WORKERS names: a call on each, and what their pool would gain."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from deltafin.checkpoint.weights import Weights
from deltafin.console import duration, memory_size, size
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import PROMPT_TOKENS, Case, Member
from deltafin.doctor.location import InstallLocation
from deltafin.errors import DeltafinError
from deltafin.install.source import open_experts
from deltafin.packages import import_problem
from deltafin.pool.dealing import held_by
from deltafin.settings import Settings, command_line

if TYPE_CHECKING:
    from deltafin.pool.peer import WorkerInfo

GIGABIT_BYTES_PER_S = 117e6  # what TCP carries over gigabit Ethernet
LIMITING = 1.15  # a link or a streamed spine is named as a limit if it costs at least this factor


@dataclass
class PoolCheck:
    checks: list[Check]
    workers: list["WorkerInfo"] = field(default_factory=list)  # those that this head could use
    case: Case | None = None  # if the model could run with those workers


def check_pool(location: InstallLocation, alone: Case | None = None) -> PoolCheck:
    """`alone` is how the model runs without workers, if it can. This imports torch, for gloo."""
    try:
        if not location.spines:
            return _check_pool(location, None, alone)
        with contextlib.closing(open_experts(location.settings)) as weights:
            return _check_pool(location, weights, alone)
    except ImportError as error:
        return PoolCheck([Check("pool", PROBLEM, import_problem(error) or str(error))])
    except DeltafinError as error:
        return PoolCheck([Check("pool", PROBLEM, str(error))])


def _check_pool(location: InstallLocation, weights: Weights | None, alone: Case | None) -> PoolCheck:
    from deltafin.pool.greeting import Refused
    from deltafin.pool.peer import Occupied, inspect_worker

    settings, config, found = location.settings, location.config, PoolCheck([])
    arithmetic, absent = _arithmetic(settings), []
    formats = location.expert_formats.values()
    expert_bytes = sum(each.nbytes for each in formats) // max(1, len(formats))
    for address in settings.workers:
        try:
            answer = inspect_worker(address, settings)
            if weights is not None and (refusal := answer.mismatch(weights, arithmetic)):
                raise Refused(refusal)
        except DeltafinError as error:
            absent.append(error)
            found.checks.append(Check("worker", PROBLEM if isinstance(error, Refused) else WARNING, str(error)))
        else:
            found.workers.append(answer)
            found.checks.append(Check("worker", OK, _describe(answer, expert_bytes)))
    if weights is None:
        found.checks.append(Check("pool", WARNING, "It is not forecast until this machine has its install."))
        return found

    own, exists = held_by(weights), np.arange(config.experts) < np.array(config.expert_counts)[:, None]
    unheld = exists & ~np.logical_or.reduce([own, *(answer.held for answer in found.workers)])
    lacking = f"{unheld.sum():,} of the {config.total_experts:,} experts"
    if unheld.any() and not location.manifest.may_download(settings):
        if absent and all(isinstance(error, Occupied) for error in absent):
            check = Check("pool", WARNING, "It is not forecast while a worker that it needs serves another head.")
        else:
            fix = "bring back the workers above" if absent else f"install them with `{command_line('setup')} --share`"
            check = Check("pool", PROBLEM, f"No machine that can be used holds {lacking}; {fix}.")
        found.checks.append(check)
    elif found.workers:
        rest = f"No machine holds {lacking}, so this one downloads them." if unheld.any() else "Every expert is held."
        found.checks.append(Check("pool", OK, f"This machine holds {own.sum():,} experts. {rest}"))
        found.case = alone and replace(
            alone,
            local_share=1 - unheld.sum() / config.total_experts,
            workers=tuple(Member(each.held, each.cache_experts, each.rates, each.link) for each in found.workers),
            own_experts=own | unheld,
            child_bytes=len(settings.workers) * max(each.child_bytes for each in found.workers),  # absent ones too
        )
    return found


def _arithmetic(settings: Settings) -> str:
    from deltafin.kernels.select import open_backend
    from deltafin.model.trial import TrialLayer
    from deltafin.pool.head import require_poolable

    with contextlib.closing(open_backend(settings, TrialLayer())) as backend:
        require_poolable(backend)
        return backend.arithmetic


def _describe(answer: "WorkerInfo", expert_bytes: int) -> str:
    return (
        f"{answer.address} holds {answer.held.sum():,} experts, reads {size(expert_bytes / answer.rates.read_s)}/s "
        f"and caches {memory_size(answer.cache_experts * expert_bytes)}. Its link carries "
        f"{size(answer.link.bytes_per_s)}/s, with {answer.link.round_trip_s * 1e3:.1f} ms a round trip."
    )


def forecast_pool(case: Case) -> dict[str, Any]:
    """The figures for the report's JSON, with the advice in lines. `alone` has every expert on the head's drives."""

    def prompt_s_over(rate: float) -> float:
        workers = tuple(each._replace(link=each.link._replace(bytes_per_s=rate)) for each in case.workers)
        return replace(case, workers=workers).first_token_s(tokens)

    alone, tokens = replace(case, workers=(), own_experts=None, local_share=1.0, child_bytes=0), PROMPT_TOKENS[-1]
    prompt_s, alone_prompt_s = case.first_token_s(tokens), alone.first_token_s(tokens)
    gigabit_s, ten_gigabit_s = prompt_s_over(GIGABIT_BYTES_PER_S), prompt_s_over(10 * GIGABIT_BYTES_PER_S)
    slowest = min(worker.link.bytes_per_s for worker in case.workers)
    gain = alone.token_s / case.token_s
    gain_in_memory = alone.token_s_with_spine_in_memory() / case.token_s_with_spine_in_memory()
    said = [
        f"{duration(case.token_s)} a token instead of {duration(alone.token_s)} with every expert on this machine, "
        f"and {duration(prompt_s)} instead of {duration(alone_prompt_s)} for a prompt of {tokens:,} tokens.",
        _on_the_link(slowest, prompt_s, gigabit_s, ten_gigabit_s),
    ]
    if gain_in_memory >= LIMITING * gain:
        said.append(
            f"This machine streams {size(case.plan.streamed_bytes)} of the spine for every token, which no worker "
            f"can take over, so the pool gains far less than it could: {gain:.1f} times, against "
            f"{gain_in_memory:.1f} with the spine in memory."
        )
    return {
        "token_s": case.token_s,
        "alone_token_s": alone.token_s,
        "prompt_s": prompt_s,
        "alone_prompt_s": alone_prompt_s,
        "gigabit_prompt_s": gigabit_s,
        "ten_gigabit_prompt_s": ten_gigabit_s,
        "slowest_link_bytes_per_s": slowest,
        "streamed_spine_bytes": case.plan.streamed_bytes,
        "gain_with_spine_in_memory": gain_in_memory,
        "advice": "\n".join(said),
    }


def _on_the_link(slowest_bytes_per_s: float, prompt_s: float, gigabit_s: float, ten_gigabit_s: float) -> str:
    if slowest_bytes_per_s < 2 * GIGABIT_BYTES_PER_S:
        if prompt_s < LIMITING * ten_gigabit_s:
            return "The links do not limit that prompt."
        link = f"A link of {size(slowest_bytes_per_s)}/s, like gigabit Ethernet or slower,"
        return f"{link} limits that prompt: over 10-gigabit Ethernet it would take {duration(ten_gigabit_s)}."
    if gigabit_s >= LIMITING * ten_gigabit_s:
        return f"Gigabit Ethernet would limit that prompt, to {duration(gigabit_s)}."
    return "Gigabit Ethernet would not limit that prompt."
