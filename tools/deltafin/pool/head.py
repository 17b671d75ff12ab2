"""The head's side of a pool.

`Pool` reaches the workers at start, and refuses to run with any that would change a bit. `PoolRunner` deals each
layer's experts to the machines, runs its own, and deals again if a machine fails.
"""

import atexit
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin import pool
from deltafin.checkpoint.weights import Weights
from deltafin.console import say, size, warn, warn_once
from deltafin.errors import Cancelled, DeltafinError
from deltafin.kernels.backend import Backend, Situ
from deltafin.model.routing import Mixture, Routes
from deltafin.pool import messages
from deltafin.pool.dealing import NO_LINK, USUAL_RATES, Dealer, Gauge, Holder, held_by
from deltafin.pool.greeting import Refused, stretch
from deltafin.pool.messages import Done, Failed
from deltafin.pool.peer import Job, Occupied, Peer, unreachable
from deltafin.settings import Settings, command_line
from deltafin.storage.drive import POLL_S, Drive
from deltafin.storage.experts import Experts

GATHER_POLL_S = 0.01
MOST_LOSSES = 3  # of one worker in one layer; after that, the job itself is taken to crash it


def require_poolable(backend: Backend) -> None:
    if getattr(backend, "fp16_from", None) is not None:
        raise DeltafinError(
            "With K3_APPROX=1 a GPU's bits depend on how its work is divided, so it cannot use K3_WORKERS; "
            "unset K3_APPROX, or set K3_DEV=cpu on every machine."
        )


class Pool:
    """`on_wait` is called often with the worker that a pass waits for, then with None. It may raise Cancelled."""

    def __init__(
        self, weights: Weights, settings: Settings, backend: Backend, on_wait: Callable[[str | None], None]
    ) -> None:
        require_poolable(backend)
        self._weights = weights
        self.on_wait = on_wait
        self.own = held_by(weights)  # [layers, experts]
        self.peers = [Peer(address, settings.cluster_key, weights, backend.arithmetic) for address in settings.workers]
        atexit.register(self.close)  # so that no thread starts another child while Python shuts down
        try:
            for peer in self.peers:
                peer.gloo.start()
            # These two are slow and cached, so do them while the children load, before the peers' threads want them.
            stretch(settings.cluster_key)
            _ = weights.checkpoint_hash
            for peer in self.peers:
                peer.gloo.wait_until_ready()
                peer.thread.start()
            self._gather()
        except BaseException:
            self.close()
            raise
        self.child_bytes = sum(peer.gloo.nbytes for peer in self.peers)  # for the memory plan
        self.holds_all = not self._unheld()
        self.own_experts = weights.config.total_experts if weights.may_download else int(self.own.sum())

    def runner(self, experts: Experts, drive: Drive, backend: Backend) -> "PoolRunner":
        return PoolRunner(self, experts, drive, backend)

    def notices(self) -> list[str]:
        total = self._weights.config.total_experts
        lines = [f"Pool:    this machine holds {self.own.sum():,} of {total:,} experts"]
        for info in (peer.info for peer in self.peers if peer.info is not None):
            link = f"{size(info.link.bytes_per_s)}/s, {info.link.round_trip_s * 1e3:.1f} ms a round trip"
            lines.append(f"Worker:  {info.address} holds {info.held.sum():,}; {info.device}; {link}")
        return lines

    def close(self) -> None:
        atexit.unregister(self.close)
        for peer in self.peers:
            peer.close()

    def _gather(self) -> None:
        """Return once every worker has been tried, and those that are needed are present."""
        deadline, has_said = time.monotonic() + pool.START_S, False
        while True:
            absent = {peer: peer.problem for peer in self.peers if not peer.is_present}
            if refusal := next((problem for problem in absent.values() if isinstance(problem, Refused)), None):
                raise refusal
            is_late = time.monotonic() > deadline
            if is_late or all(absent.values()):
                problems = [problem or unreachable(p.address, TimeoutError()) for p, problem in absent.items()]
                if self._weights.may_download or not (unheld := self._unheld()):
                    break
                if not absent:
                    raise self._nobody_holds(unheld)
                if is_late or all(isinstance(problem, Occupied) for problem in problems):
                    raise DeltafinError(" ".join(map(str, problems)))
                if not has_said:
                    say(f"Trying for {pool.START_S:g} s to reach {', '.join(str(p.address) for p in absent)}.")
                    has_said = True
                time.sleep(pool.RETRY_S / 10)
            time.sleep(GATHER_POLL_S)
        for peer in self.peers:
            peer.announces = True
        for problem in problems:
            warn(f"going on without a worker for now. {problem}")

    def _unheld(self) -> list[tuple[int, int]]:
        """The layer and number of each expert that is on no machine that has answered."""
        config = self._weights.config
        held = np.logical_or.reduce([self.own, *(peer.info.held for peer in self.peers if peer.info)])
        exists = np.arange(config.experts) < np.array(config.expert_counts)[:, None]
        return [(layer, expert) for layer, expert in np.argwhere(exists & ~held).tolist()]

    def _nobody_holds(self, unheld: list[tuple[int, int]]) -> DeltafinError:
        (layer, expert), total = unheld[0], self._weights.config.total_experts
        holdings = ", ".join(f"{peer.address} has {peer.info.held.sum():,}" for peer in self.peers if peer.info)
        return DeltafinError(
            f"No machine holds {len(unheld):,} of the {total:,} experts, such as expert {expert} of layer {layer} "
            f"(this one has {self.own.sum():,}, {holdings}); add the worker with the missing share to K3_WORKERS, "
            f"or install that share with `{command_line('setup')} --share`."
        )


class PoolRunner:
    """An `ExpertRunner`, for the model's thread."""

    def __init__(self, machines: Pool, experts: Experts, drive: Drive, backend: Backend) -> None:
        config = drive.weights.config
        self._experts = experts
        self._drive = drive
        self._backend = backend
        self._own, self._peers, self._on_wait = machines.own, machines.peers, machines.on_wait
        self._situ = Situ(config.situ_beta, config.situ_linear_beta)
        self._latent = config.expert_latent
        self._expert_bytes = drive.weights.mean_expert_bytes
        self._dealer: Dealer[Peer | None] = Dealer(4 * self._latent)  # None is the head
        rates = next((peer.rates for peer in self._peers if peer.is_present), USUAL_RATES)  # a first guess
        self._gauge = Gauge(rates, drive.reader, self._expert_bytes)
        self._spine_bytes = 0  # read so far
        self._job_numbers = itertools.count()
        self._x: Tensor | None = None  # the inputs, from `submit` until `collect`
        self._jobs: dict[Peer, Job] = {}
        self._left: dict[int, int] = {}  # the experts whose results the part still lacks, with their numbers of rows
        self._losses: Counter[Peer] = Counter()  # in this part
        self._passed_over: set[Peer] = set()  # for this part

    def request(self, layer: int, routes: Routes, certain_rows: Sequence[int]) -> None:
        self._layer, self._whole, self._certain_rows = layer, routes, certain_rows
        self._begin_part(0)

    def submit(self, x: Tensor) -> None:
        """Send the workers their inputs, so that they run while the head does other work."""
        self._x = x
        self._feed(x[: messages.MOST_JOB_TOKENS])

    def collect(self) -> Tensor:
        x, self._x, step = self._x, None, messages.MOST_JOB_TOKENS
        assert x is not None
        sums = [self._finish_part(x[:step])]  # `request` began the first part, and `submit` fed it
        for start in range(step, len(x), step):
            self._begin_part(start)
            self._feed(x[start : start + step])
            sums.append(self._finish_part(x[start : start + step]))
        return sums[0] if len(sums) == 1 else torch.cat(sums)

    def reset(self) -> None:
        for peer in self._jobs:
            peer.cancel()
        self._jobs, self._x = {}, None
        self._experts.reset()

    def _begin_part(self, start: int) -> None:
        """A part is as many of the pass's tokens as one job may have. Nearly always that is all of them."""
        routes, rows, stop = self._whole, self._certain_rows, start + messages.MOST_JOB_TOKENS
        if start or stop < len(routes.chosen):
            routes = Routes(routes.chosen[start:stop], routes.shares[start:stop])
            rows = [row - start for row in rows if start <= row < stop]
        recent, tentative = routes.by_recency(rows)
        self._routes, self._certain = routes, set(recent)
        self._left = {expert: routes.rows[expert].stop - routes.rows[expert].start for expert in recent + tentative}
        self._losses.clear()
        self._passed_over.clear()
        self._deal()

    def _finish_part(self, x: Tensor) -> Tensor:
        mixture = Mixture(self._routes, self._backend, x, self._situ)
        while True:
            self._run_here(mixture)
            with self._drive.meter("waiting for experts"):
                for peer in list(self._jobs):
                    self._collect_job(peer, mixture)
                if not self._left:
                    return mixture.weighted_sum()
                self._wait_for_a_holder()
            self._deal()
            self._feed(x)

    def _deal(self) -> None:
        """Start all that can be started of what is left."""
        layer, present = self._layer, self._usable()
        head = Holder(self._own[layer], self._experts.cached(layer), self._gauge.rates, NO_LINK, self._spine_s())
        dealt = self._dealer.deal(self._left, {None: head} | {peer: peer.holder(layer) for peer in present})
        if len(dealt) < len(self._left) and self._drive.weights.may_download:
            if len(present) < len(self._peers):
                warn_once("experts that only an absent worker holds are downloaded until it is back.")
            dealt = dict.fromkeys(self._left) | dealt  # the head takes those that nobody holds
        hands: dict[Peer | None, list[int]] = {}
        for expert in self._left:  # in the order of recency, which decides what is cached
            if expert in dealt:
                hands.setdefault(dealt[expert], []).append(expert)
        for peer, hand in hands.items():
            if peer is not None:
                certain = len(self._certain.intersection(hand))
                self._jobs[peer] = Job(next(self._job_numbers), layer, self._routes, hand, certain, self._latent)
                peer.start(self._jobs[peer])
        own = hands.get(None, [])
        certain = len(self._certain.intersection(own))
        self._experts.request(layer, own[:certain], own[certain:])

    def _usable(self) -> list[Peer]:
        return [peer for peer in self._peers if peer.is_present and peer not in self._passed_over]

    def _spine_s(self) -> float:
        """The time that the head's drive has given to the spine since the last deal, and will likely give again."""
        before = self._spine_bytes
        self._spine_bytes = self._drive.reader.bytes_read - self._experts.bytes_read
        return max(0, self._spine_bytes - before) / self._expert_bytes * self._gauge.rates.read_s

    def _feed(self, x: Tensor) -> None:
        if self._jobs:  # or the copy from the device is not needed
            inputs = self._backend.to_host(x).numpy()
            for peer, job in self._jobs.items():
                peer.feed(job, inputs)

    def _run_here(self, mixture: Mixture) -> None:
        running_s, row_counts = 0.0, []
        try:
            with self._drive.meter("expert matmuls"):
                for number, matrices in self._experts.ready():
                    began = time.perf_counter()
                    mixture.run(number, matrices)
                    running_s += time.perf_counter() - began
                    row_counts.append(self._left.pop(number))
        except (DeltafinError, OSError) as error:
            expert = self._experts.unreadable
            if expert is None or not self._is_on_a_worker(expert):
                raise
            warn(f"a worker runs expert {expert} of layer {self._layer}. On this machine: {error}")
            self._own[self._layer, expert] = False
            self._experts.reset()
        else:
            self._gauge.observe(len(row_counts), sum(row_counts), running_s)

    def _collect_job(self, peer: Peer, mixture: Mixture) -> None:
        """Wait for a job. Unless it is done, its experts stay among those that are left."""
        job = self._jobs[peer]
        with self._waiting() as wait_for:
            while not job.ended.wait(POLL_S):
                is_slow = time.monotonic() - job.heard_at > 1.5 * pool.SILENCE_S
                if is_slow and self._can_spare(peer, job):
                    peer.cancel()
                    del self._jobs[peer]
                    self._pass_over(peer, f"The worker at {peer.address} answers, but its work has stalled.")
                    return
                wait_for(f"the worker at {peer.address}" if is_slow else None, "it answers, but its work is slow")
        del self._jobs[peer]
        if isinstance(job.outcome, Done):
            for expert, results in job.results.items():
                mixture.put(expert, results)
                del self._left[expert]
        elif isinstance(job.outcome, Failed):
            self._do_without(peer, job, job.outcome.sentence, job.outcome.expert)
        else:
            self._losses[peer] += 1
            if self._losses[peer] >= MOST_LOSSES:
                sentence = (
                    f"It was lost {MOST_LOSSES} times in layer {self._layer}; see its messages and its link, and if "
                    "its memory ran out, lower K3_RAM_GB there."
                )
                self._do_without(peer, job, sentence)

    def _do_without(self, peer: Peer, job: Job, why: str, expert: int = -1) -> None:
        """Stop asking this worker for the expert, or the job, that it failed on. Raise if no other can take that."""
        sentence = f"On the worker at {peer.address}: {why}"
        if expert in job.results and self._can_run(expert, without=peer):
            warn(f"another machine runs expert {expert} of layer {self._layer}. {sentence}")
            peer.avoid(self._layer, expert)
        elif self._can_spare(peer, job):
            self._pass_over(peer, sentence)
        else:
            raise DeltafinError(sentence)

    def _pass_over(self, peer: Peer, why: str) -> None:
        warn(f"other machines take over a worker's experts of layer {self._layer}. {why}")
        self._passed_over.add(peer)
        peer.demote()

    def _can_spare(self, peer: Peer, job: Job) -> bool:
        return all(self._can_run(expert, without=peer) for expert in job.results)

    def _can_run(self, expert: int, without: Peer | None = None) -> bool:
        is_here = self._own[self._layer, expert] or self._drive.weights.may_download
        return is_here or self._is_on_a_worker(expert, without)

    def _is_on_a_worker(self, expert: int, without: Peer | None = None) -> bool:
        return any(peer is not without and peer.holder(self._layer).held[expert] for peer in self._usable())

    def _wait_for_a_holder(self) -> None:
        """Return once some expert that is left can be run."""
        with self._waiting() as wait_for:
            wait_for(None, "")  # only to check for a cancel
            while True:
                absent = [peer for peer in self._peers if not peer.is_present]
                if any(map(self._can_run, self._left)):
                    return
                if self._passed_over:  # whoever was to take over cannot after all
                    self._passed_over.clear()
                    continue
                if not absent:
                    raise DeltafinError(
                        f"No machine holds expert {next(iter(self._left))} of layer {self._layer} any more; "
                        "start each worker with the share that it had."
                    )
                holders = [p for p in absent if p.info and p.info.held[self._layer, list(self._left)].any()]
                whom = " or ".join(f"the worker at {peer.address}" for peer in holders or absent)
                wait_for(whom, "no other machine has the experts that are needed, and the work goes on when it is back")
                time.sleep(POLL_S)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[Callable[[str | None, str], None]]:
        """Yields `wait_for(whom, why)`, to call at each poll. It checks for a cancel, and reports any `whom`."""
        said = None

        def wait_for(whom: str | None, why: str) -> None:
            nonlocal said
            if self._drive.abandoned():
                raise Cancelled
            if whom is not None and whom != said:
                say(f"Waiting for {whom}: {why}.")
                said = whom
            if said is not None:
                self._on_wait(whom)

        try:
            yield wait_for
        finally:
            if said is not None:
                with contextlib.suppress(Cancelled):
                    self._on_wait(None)
