"""One worker as the head sees it: what it has, whether the two may work together, its link and its current job."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from deltafin import pool
from deltafin.checkpoint.weights import Weights
from deltafin.console import ranges, say, warn
from deltafin.errors import DeltafinError
from deltafin.model.routing import Routes
from deltafin.pool import messages
from deltafin.pool.dealing import NO_LINK, USUAL_RATES, Holder, LinkSpeed, Rates
from deltafin.pool.greeting import LinkLost, Refused, clause, greet
from deltafin.pool.link import HEAD, GlooProcess, Link
from deltafin.pool.messages import Busy, Cancel, Channel, Done, Echo, Failed, Hello, Inputs, Probe, Rows, Task, Welcome
from deltafin.settings import Address, Settings, command_line

PINGS = 5
INSPECTION_S = 0.5  # of measuring the link's rate
MEASURING_S = 0.03  # of the link's rate, each time that it forms
CLOSING_S = 2.0


class Occupied(DeltafinError):
    """The worker serves another head."""


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker says of itself, and the measured speed of its link."""

    address: Address
    device: str
    arithmetic: str
    checkpoint_hash: str
    held: np.ndarray  # bool [layers, experts]
    cache_experts: int  # how many its memory has room for
    rates: Rates
    link: LinkSpeed = NO_LINK
    child_bytes: int = 0  # from `inspect_worker`: the memory of the process that carried the link on this machine

    def mismatch(self, weights: Weights, arithmetic: str | None = None) -> str | None:
        """The sentence on why a head with these weights, and this arithmetic, cannot use the worker.

        This compares hashes and no `ModelIdentity`. An identity names one machine's files, its spine and its
        layer class, whereas a worker has another part of the checkpoint, no spine and no layers.
        """
        config = weights.config
        if self.checkpoint_hash != weights.checkpoint_hash or self.held.shape != (config.layers, config.experts):
            return (
                f"The worker at {self.address} has other weights than this machine; install the same checkpoint on "
                f"both, with the same --two-bit layers (here {ranges(weights.two_bit_layers) or 'none'}), "
                "or take it out of K3_WORKERS."
            )
        if arithmetic in (None, self.arithmetic):
            return None
        return (
            f"The worker at {self.address} has another arithmetic ({self.arithmetic}) than this machine "
            f"({arithmetic}), which would change the logits; give both the same K3_APPROX and the same release of "
            "Deltafin, and set K3_DEV=cpu on both unless their GPUs and systems are the same."
        )


def inspect_worker(address: Address, settings: Settings) -> WorkerInfo:
    """Call on a worker, measure the link, and leave. Raises DeltafinError."""
    try:
        with closing(GlooProcess()) as gloo:
            gloo.wait_until_ready()
            with closing(Channel(*greet(address, settings.cluster_key))) as channel:
                info = introduce(channel, address, secrets.token_hex(16))
                with closing(Link(channel, gloo, HEAD, pool.SILENCE_S)) as link:
                    return replace(info, link=measure_link(link, INSPECTION_S), child_bytes=gloo.nbytes)
    except OSError as error:
        raise unreachable(address, error) from None


def unreachable(address: Address, error: OSError) -> DeltafinError:
    return DeltafinError(
        f"The worker at {address} cannot be reached ({clause(error)}); start it there with "
        f"`{command_line('worker')} --listen`, and check K3_WORKERS and the network."
    )


def introduce(channel: Channel, address: Address, head_id: str) -> WorkerInfo:
    """Reserve the worker for this head until the channel closes. The result lacks the link's speed."""
    channel.send(Hello(head_id, pool.SILENCE_S))
    answer = channel.receive()
    if isinstance(answer, Busy):
        raise Occupied(
            f"The worker at {address} is serving another head, at {answer.head_host}; stop that one first, or if its "
            f"machine has gone down, wait {pool.SILENCE_S:g} s."
        )
    welcome, system = messages.expect(Welcome, answer), messages.this_system()
    if welcome.system != system:
        raise Refused(
            f"The worker at {address} runs {welcome.system} and this machine {system}, whose builds of gloo "
            "cannot talk to each other; pool only Macs, or only Linux machines."
        )
    messages.require(0 < welcome.layers <= len(welcome.held) and len(welcome.held) % welcome.layers == 0)
    held = welcome.held.reshape(welcome.layers, -1).astype(bool)
    checkpoint_hash, rates = welcome.checkpoint_hash, read_rates(welcome.rates)
    return WorkerInfo(address, welcome.device, welcome.arithmetic, checkpoint_hash, held, welcome.cache_experts, rates)


def read_rates(values: np.ndarray) -> Rates:
    messages.require(len(values) == len(Rates._fields) and np.isfinite(values).all() and (values > 0).all())
    return Rates(*values.tolist())


def measure_link(link: Link, seconds: float) -> LinkSpeed:
    """Times encrypted messages through gloo, as in real work. The best try counts, since other work only delays."""

    def fetch_s(nbytes: int) -> float:
        began = time.perf_counter()
        link.post([Probe(nbytes)])
        messages.require(len(messages.expect(Echo, link.receive()).data) == nbytes)
        return time.perf_counter() - began

    round_trip_s = min(fetch_s(0) for _ in range(PINGS))
    deadline, nbytes, best = time.perf_counter() + seconds, 1 << 18, 0.0
    while not best or time.perf_counter() < deadline:
        spent_s = fetch_s(nbytes)
        best = max(best, nbytes / max(spent_s - round_trip_s, spent_s / 2))
        nbytes = min(4 * nbytes, messages.MOST_MESSAGE_BYTES // 2)
    return LinkSpeed(round_trip_s, best)


class Job:
    """The experts of one layer that the head has given to one worker, and their results as they arrive.

    The link's thread fills it. The model's thread may read `results` and `outcome` once `ended` is set.
    """

    def __init__(self, number: int, layer: int, routes: Routes, experts: Sequence[int], certain: int, latent: int):
        tokens = [routes.token_of_row[routes.rows[expert]] for expert in experts]
        counts = np.array([len(rows) for rows in tokens])
        self._tokens, places = np.unique(np.concatenate(tokens), return_inverse=True)  # only these inputs are sent
        self.task = Task(number, layer, np.array(experts), certain, counts, places, len(self._tokens))
        self.results = {e: np.empty((len(rows), latent), np.float32) for e, rows in zip(experts, tokens, strict=True)}
        self.outcome: Done | Failed | None = None  # None if the link was lost, or the job was given up
        self.ended = threading.Event()
        self.heard_at = time.monotonic()
        self._latent = latent
        self._filled = dict.fromkeys(experts, 0)

    def inputs(self, x: np.ndarray) -> Iterator[Inputs]:
        step = messages.piece_rows(self._latent)
        for start in range(0, len(self._tokens), step):
            if not self.ended.is_set():
                yield Inputs(self.task.job, x[self._tokens[start : start + step]])

    def take(self, rows: Rows) -> None:
        counts = rows.counts.tolist()
        messages.require(len(rows.experts) == len(counts) and sum(counts) * self._latent == len(rows.values))
        values, start = rows.values.reshape(-1, self._latent), 0
        for expert, count in zip(rows.experts.tolist(), counts, strict=True):
            messages.require(expert in self.results and 0 < count <= len(self.results[expert]) - self._filled[expert])
            self.results[expert][self._filled[expert] :][:count] = values[start : start + count]
            self._filled[expert] += count
            start += count
        self.heard_at = time.monotonic()

    def end(self, outcome: Done | Failed | None) -> None:
        if isinstance(outcome, Done):
            messages.require(all(self._filled[expert] == len(rows) for expert, rows in self.results.items()))
        self.outcome = outcome
        self.ended.set()


class Peer:
    """Its `thread`, once started, keeps the link, and forms a new one whenever that is lost."""

    def __init__(self, address: Address, cluster_key: str | None, weights: Weights, arithmetic: str) -> None:
        """The weights and the arithmetic are the head's."""
        self.address = address
        self.gloo = GlooProcess()
        self.info: WorkerInfo | None = None  # from when it was last present
        self.problem: DeltafinError | None = None  # why the last attempt to reach it failed
        self.rates = USUAL_RATES
        self.announces = False  # whether to say when it joins or is refused; during start-up `Pool` says that
        self._cluster_key = cluster_key
        self._weights = weights
        self._arithmetic = arithmetic
        self._head_id = secrets.token_hex(16)
        self._cached: dict[int, frozenset[int]] = {}
        self._lock = threading.Lock()  # for the next three
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._job: Job | None = None
        self._closing = threading.Event()
        self.thread = threading.Thread(target=self._keep_link, name="deltafin-peer", daemon=True)

    @property
    def is_present(self) -> bool:
        return self._link is not None

    def holder(self, layer: int) -> Holder:
        assert self.info is not None
        return Holder(self.info.held[layer], self._cached.get(layer, ()), self.rates, self.info.link)

    def avoid(self, layer: int, expert: int) -> None:
        """Deal it this unreadable expert no more. Its drive may have gone, so until a job succeeds it gets fewer."""
        self.holder(layer).held[expert] = False
        self.rates = self.rates._replace(read_s=min(10 * self.rates.read_s, pool.SILENCE_S))

    def demote(self) -> None:
        """Until a job succeeds, it gets hardly any expert that another machine has too."""
        self.rates = self.rates._replace(expert_s=pool.SILENCE_S)

    def start(self, job: Job) -> None:
        with self._lock:
            if self._link is None:
                job.end(None)
            else:
                self._job = job
                self._link.post([job.task])

    def feed(self, job: Job, x: np.ndarray) -> None:
        with self._lock:
            if self._link is not None and self._job is job:
                self._link.post(job.inputs(x))

    def cancel(self) -> None:
        with self._lock:
            if self._link is not None and self._job is not None:
                self._link.post([Cancel()])
            self._end_job(None)

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            channel = self._channel
        if channel is not None:  # otherwise the thread has no link, and will form none
            channel.hang_up()
            self.thread.join(CLOSING_S)
        self.gloo.close()

    def _keep_link(self) -> None:
        while not self._closing.is_set():
            try:
                self.gloo.wait_until_ready()
                with closing(Channel(*greet(self.address, self._cluster_key))) as channel:
                    self._link_and_serve(channel)
            except OSError as error:
                self.problem = unreachable(self.address, error)
            except DeltafinError as problem:
                if self.announces and not self._closing.is_set() and str(problem) != str(self.problem):
                    warn(str(problem))
                self.problem = problem.with_traceback(None)
            self._channel = None
            self._closing.wait(pool.RETRY_S)

    def _link_and_serve(self, channel: Channel) -> None:
        with self._lock:
            if self._closing.is_set():
                return
            self._channel = channel
        info = introduce(channel, self.address, self._head_id)
        if sentence := info.mismatch(self._weights, self._arithmetic):
            raise Refused(sentence)
        with closing(Link(channel, self.gloo, HEAD, pool.SILENCE_S)) as link:
            self._serve(link, replace(info, link=measure_link(link, MEASURING_S)))

    def _serve(self, link: Link, info: WorkerInfo) -> None:
        if self.announces:
            say(f"The worker at {self.address} {'is back' if self.info else 'has joined'}.")
        with self._lock:
            if self._closing.is_set():
                return
            self.info, self.rates, self.problem, self._cached = info, info.rates, None, {}
            self._link = link
        try:
            while True:
                self._handle(link.receive())
        except LinkLost as why:
            if not self._closing.is_set():
                warn(f"lost the worker at {self.address} ({why}); it is used again as soon as it is back.")
            raise
        finally:
            with self._lock:
                self._link = None
                self._end_job(None)

    def _handle(self, message: messages.Message) -> None:
        if not isinstance(message, Rows | Failed):
            message = messages.expect(Done, message)
        with self._lock:
            if self._job is None or self._job.task.job != message.job:  # a late message of a cancelled job
                return
            if isinstance(message, Rows):
                self._job.take(message)
                return
            if isinstance(message, Done):
                self.rates = read_rates(message.rates)
                self._cached[self._job.task.layer] = frozenset(message.cached.tolist())
            self._end_job(message)

    def _end_job(self, outcome: Done | Failed | None) -> None:
        if self._job is not None:
            self._job.end(outcome)
            self._job = None
