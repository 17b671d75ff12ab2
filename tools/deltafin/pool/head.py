"""The head's pool: it reaches the workers at start, and refuses to run with any that would change a bit."""

import atexit
import time
from collections.abc import Callable

import numpy as np

from deltafin.checkpoint.weights import Weights
from deltafin.console import say, size, warn
from deltafin.errors import DeltafinError
from deltafin.kernels.backend import Backend
from deltafin.pool import timing
from deltafin.pool.greeting import Refused
from deltafin.pool.holdings import held_by
from deltafin.pool.peer import Peer
from deltafin.pool.runner import PoolRunner
from deltafin.pool.sealing import stretch
from deltafin.pool.survey import Occupied, Survey, unreachable
from deltafin.settings import Settings, command_line
from deltafin.storage.drive import Drive
from deltafin.storage.experts import Experts

POLL_S = 0.01


def require_poolable(backend: Backend) -> None:
    if getattr(backend, "fp16_from", None) is not None:
        raise DeltafinError(
            "With K3_APPROX=1 a GPU's bits depend on how its work is divided, so it cannot use K3_WORKERS; "
            "unset K3_APPROX, or set K3_DEV=cpu on every machine."
        )


class Pool:
    """While a pass waits for a worker, `on_wait` hears often for whom, and then None. It may raise Cancelled."""

    def __init__(
        self, weights: Weights, settings: Settings, backend: Backend, on_wait: Callable[[str | None], None]
    ) -> None:
        require_poolable(backend)
        self._weights = weights
        self._on_wait = on_wait
        self._own = held_by(weights)
        secret, has_key = stretch(settings.cluster_key), settings.cluster_key is not None

        def mismatch(survey: Survey) -> str | None:
            return survey.mismatch(weights, backend.arithmetic)

        self.peers = [Peer(address, secret, has_key, mismatch) for address in settings.workers]
        atexit.register(self.close)  # a thread that wakes inside gloo while Python shuts down aborts the process
        try:
            self._gather()
        except BaseException:
            self.close()
            raise
        self.holds_all = not self._unheld()
        self.own_experts = weights.config.total_experts if weights.may_download else int(self._own.sum())

    def runner(self, experts: Experts, drive: Drive, backend: Backend) -> PoolRunner:
        return PoolRunner(experts, drive, backend, self._own, self.peers, self._on_wait)

    def notices(self) -> list[str]:
        total = self._weights.config.total_experts
        lines = [f"Pool:    this machine holds {self._own.sum():,} of {total:,} experts"]
        for survey in (peer.survey for peer in self.peers if peer.survey is not None):
            link = f"{size(survey.link.bytes_per_s)}/s, {survey.link.round_trip_s * 1e3:.1f} ms a round trip"
            lines.append(f"Worker:  {survey.address} holds {survey.held.sum():,}; {survey.device}; {link}")
        return lines

    def close(self) -> None:
        atexit.unregister(self.close)
        for peer in self.peers:
            peer.close()

    def _gather(self) -> None:
        """Return once every worker has been tried, and those that are needed are present."""
        deadline, has_said = time.monotonic() + timing.START_S, False
        while True:
            absent = {peer: peer.problem for peer in self.peers if not peer.is_present}
            if refusal := next((problem for problem in absent.values() if isinstance(problem, Refused)), None):
                raise refusal
            is_late = time.monotonic() > deadline
            if is_late or all(absent.values()):
                problems = [problem or unreachable(p.address, "it does not answer") for p, problem in absent.items()]
                if self._weights.may_download or not (unheld := self._unheld()):
                    break
                if not absent:
                    raise self._nobody_holds(unheld)
                if is_late or all(isinstance(problem, Occupied) for problem in problems):
                    raise DeltafinError(" ".join(map(str, problems)))
                if not has_said:
                    say(f"Trying for {timing.START_S:g} s to reach {', '.join(str(p.address) for p in absent)}.")
                    has_said = True
                time.sleep(timing.RETRY_S / 10)
            time.sleep(POLL_S)
        for peer in self.peers:
            peer.announces = True
        for problem in problems:
            warn(f"going on without a worker for now. {problem}")

    def _unheld(self) -> list[tuple[int, int]]:
        """The layer and number of each expert that is on no machine that has answered."""
        config = self._weights.config
        held = np.logical_or.reduce([self._own, *(peer.survey.held for peer in self.peers if peer.survey)])
        exists = np.arange(config.experts) < np.array(config.expert_counts)[:, None]
        return [(layer, expert) for layer, expert in np.argwhere(exists & ~held).tolist()]

    def _nobody_holds(self, unheld: list[tuple[int, int]]) -> DeltafinError:
        (layer, expert), total = unheld[0], self._weights.config.total_experts
        holdings = ", ".join(f"{peer.address} has {peer.survey.held.sum():,}" for peer in self.peers if peer.survey)
        return DeltafinError(
            f"No machine holds {len(unheld):,} of the {total:,} experts, such as expert {expert} of layer {layer} "
            f"(this one has {self._own.sum():,}, {holdings}); add the worker with the missing share to K3_WORKERS, "
            f"or install that share with `{command_line('setup')} --share`."
        )
