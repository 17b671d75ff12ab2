"""A worker's second process: it serves one head at a time, and turns each of its jobs into rows.

It keeps no state but its expert cache.
"""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from deltafin import host, pool
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import Weights
from deltafin.console import memory_size, say, warn
from deltafin.errors import Cancelled, DeltafinError, DeviceAborted, is_out_of_memory
from deltafin.kernels import native
from deltafin.kernels.backend import Backend, Situ
from deltafin.kernels.select import open_backend
from deltafin.model.trial import TrialLayer
from deltafin.pool import messages
from deltafin.pool.dealing import USUAL_RATES, Gauge, Rates, held_by
from deltafin.pool.greeting import KEY_BYTES, Cipher, clause
from deltafin.pool.link import WORKER, GlooProcess, Link
from deltafin.pool.messages import Busy, Cancel, Channel, Done, Echo, Failed, Hello, Inputs, Probe, Rows, Task, Welcome
from deltafin.pool.worker import READY, TAKEN
from deltafin.settings import Settings, command_line
from deltafin.storage.budget import Claim, asked_bytes, held_bytes, release_memory
from deltafin.storage.drive import Drive, Meter
from deltafin.storage.experts import Expert, Experts
from deltafin.storage.plan import LEAST_SLOTS, SLACK_BYTES, too_little_memory
from deltafin.storage.sizes import ExpertSizes

IDLE_S = 5.0  # between two looks at the machine's memory
TIMED_EXPERTS = 4  # at start
TIMED_ROWS = 33
MOST_SILENCE_S = 600.0
PIECES = 12  # of activations that may exist at once, in the kernel, in the link's queue and while they are encrypted


class Assignment:
    """A task that has been checked. The session's thread gives it inputs, and the main thread results."""

    def __init__(self, task: Task, link: Link, config: ModelConfig) -> None:
        experts, counts, tokens = task.experts.tolist(), task.counts.tolist(), task.tokens
        messages.require(task.layer in config.moe_layers and 0 < task.inputs <= messages.MOST_JOB_TOKENS)
        messages.require(0 < len(experts) == len(set(experts)) == len(counts) and 0 <= task.certain <= len(experts))
        messages.require(min(experts) >= 0 and max(experts) < config.experts_in(task.layer))
        messages.require(min(counts) > 0 and sum(counts) == len(tokens) <= task.inputs * config.experts_per_token)
        messages.require(tokens.min() >= 0 and tokens.max() < task.inputs)
        self.task = task
        self.link = link
        self.experts = experts
        self.inputs = np.empty((task.inputs, config.expert_latent), np.float32)
        self.piece_rows = messages.piece_rows(config.expert_latent)
        self.is_dropped = False
        self.has_inputs = threading.Event()  # also set by `drop`, to wake the main thread
        self._filled = 0
        self._results: list[tuple[int, np.ndarray]] = []  # (expert, rows), until they are posted
        self._result_rows = 0

    def take(self, inputs: Inputs) -> None:
        messages.require(inputs.job == self.task.job and self._filled + len(inputs.values) <= self.inputs.size)
        self.inputs.reshape(-1)[self._filled :][: len(inputs.values)] = inputs.values
        self._filled += len(inputs.values)
        if self._filled == self.inputs.size:
            self.has_inputs.set()

    def drop(self) -> None:
        self.is_dropped = True
        self.has_inputs.set()

    def add_results(self, expert: int, values: np.ndarray) -> None:
        """Gathers them into pieces, and holds the work back while the link is behind."""
        if self._result_rows + len(values) > self.piece_rows:
            self.link.wait_for_room()
            self.link.post([self.next_piece()])
        self._results.append((expert, values))
        self._result_rows += len(values)

    def next_piece(self) -> Rows:
        experts, values = zip(*self._results, strict=True)
        self._results, self._result_rows = [], 0
        return Rows(self.task.job, np.array(experts), np.array(list(map(len, values))), np.concatenate(values))


class _Session(NamedTuple):
    hello: Hello
    host: str
    channel: Channel


class HeadSessions:
    """Serves the heads that the first process has greeted, each on a thread, and passes on their tasks."""

    def __init__(self, gloo: GlooProcess, config: ModelConfig, welcome: Callable[[], Welcome]) -> None:
        self._gloo = gloo
        self._gloo_lock = threading.Lock()  # a new session waits here until the one that it replaced has ended
        self._config = config
        self._welcome = welcome
        self._changed = threading.Condition()  # guards the next two
        self._session: _Session | None = None
        self._next: Assignment | None = None

    def next_work(self, timeout_s: float) -> Assignment | None:
        with self._changed:
            self._changed.wait_for(lambda: self._next is not None, timeout_s)
            work, self._next = self._next, None
            return work

    def take_offers(self, parent: socket.socket) -> NoReturn:
        """Start a session for each connection that the parent sends with its two keys. Exits when the parent ends."""
        try:
            parent.sendall(READY)
            while (offer := socket.recv_fds(parent, 2 * KEY_BYTES, 1))[0]:
                keys, (descriptor,) = offer[:2]
                arguments = socket.socket(fileno=descriptor), Cipher(keys[:KEY_BYTES], keys[KEY_BYTES:])
                threading.Thread(target=self._run_session, args=arguments, name="deltafin-session", daemon=True).start()
                parent.sendall(TAKEN)
        finally:
            os._exit(0)

    def _run_session(self, connection: socket.socket, cipher: Cipher) -> None:
        with connection, contextlib.suppress(OSError):
            connection.set_inheritable(False)
            head_host, channel = connection.getpeername()[0], Channel(connection, cipher)
            session = _Session(messages.expect(Hello, channel.receive()), head_host, channel)
            messages.require(0.1 <= session.hello.silence_s <= MOST_SILENCE_S)
            if (other := self._admit(session)) is not None:
                channel.send(Busy(other.host))
                return
            try:
                with self._gloo_lock:
                    self._link_and_serve(session)
            except DeltafinError as error:
                warn(str(error))
            finally:
                with self._changed:
                    self._session = None if self._session is session else self._session

    def _admit(self, session: _Session) -> _Session | None:
        """Returns the session that keeps this one out. A head that comes back replaces its own."""
        with self._changed:
            before = self._session
            if before is not None and before.hello.head != session.hello.head and not before.channel.is_closed():
                return before
            self._session = session
        if before is not None:
            before.channel.hang_up()
        return None

    def _link_and_serve(self, session: _Session) -> None:
        self._gloo.wait_until_ready()
        try:
            session.channel.send(self._welcome())
            with contextlib.closing(Link(session.channel, self._gloo, WORKER, session.hello.silence_s)) as link:
                say(f"Serving the head at {session.host}.")
                self._serve(session, link)
        except OSError as error:
            session.channel.hang_up()
            say(f"The head at {session.host} has gone ({clause(error)}).")
        self._gloo.start()  # for the next head

    def _serve(self, session: _Session, link: Link) -> None:
        work: Assignment | None = None
        try:
            while True:
                message = link.receive()
                if isinstance(message, Probe):
                    messages.require(0 <= message.nbytes <= messages.MOST_MESSAGE_BYTES // 2)
                    link.wait_for_room()
                    link.post([Echo(np.zeros(message.nbytes, np.uint8))])
                elif isinstance(message, Inputs) and work is not None:
                    work.take(message)
                else:  # a cancel, or a new task, which ends the one before it too
                    if work is not None:
                        work.drop()
                        work = None
                    if not isinstance(message, Cancel):
                        work = Assignment(messages.expect(Task, message), link, self._config)
                        with self._changed:
                            if self._session is session:
                                self._next = work
                                self._changed.notify()
        finally:
            if work is not None:
                work.drop()


class WorkerMemory:
    """What the process, its child and one job need, and the rest as a cache of up to `most_cached` experts.

    Call it between jobs only.
    """

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        backend: Backend,
        experts: Experts,
        most_cached: int,
        child_bytes: int,
    ) -> None:
        config, sizes = weights.config, ExpertSizes(weights.config, weights.expert_formats)
        self._backend = backend
        self._experts = experts
        self._child_bytes = child_bytes
        self._claim = Claim(settings.user_cache_dir / "engines")
        release_memory(backend)
        process_bytes, slot_bytes = held_bytes(backend) + child_bytes, sizes.loading
        job_bytes = 4 * config.expert_latent * messages.MOST_JOB_TOKENS + PIECES * messages.PIECE_BYTES
        least_bytes = process_bytes + SLACK_BYTES + job_bytes + LEAST_SLOTS * slot_bytes
        asked = asked_bytes(settings)
        if asked is not None and asked < least_bytes:
            raise too_little_memory(settings, asked, least_bytes, "a worker")
        self.budget_bytes = asked or max(self._claim.spare_bytes(backend, process_bytes), least_bytes)
        spare = self.budget_bytes - least_bytes
        more_slots = min(2 * config.experts_per_token, spare // 4 // slot_bytes)
        self._loading_slots = LEAST_SLOTS + more_slots
        self._working_bytes = least_bytes + more_slots * slot_bytes
        room, self._expert_bytes = self.budget_bytes - self._working_bytes, sizes.cached
        if not backend.shares_host_memory:
            room = (backend.device_memory_bytes() or 0) - job_bytes - LEAST_SLOTS * slot_bytes
            self._expert_bytes, most_cached = sizes.on_card, min(most_cached, sizes.most_on_card)
        self.cache_experts = self._most_cached = min(most_cached, max(0, room) // self._expert_bytes)
        self._apply()

    @property
    def cache_bytes(self) -> int:
        return self.cache_experts * self._expert_bytes

    def check(self) -> None:
        """Give cache back if the machine has run short, and take it again once memory has long been plentiful."""
        if not self._backend.shares_host_memory or (shortage := self._claim.shortage()) is None:
            return
        if shortage <= 0:  # so much is to spare
            self.cache_experts = min(self._most_cached, self.cache_experts + abs(shortage) // self._expert_bytes)
            self._apply()
        elif filled := min(self.cache_experts, self._experts.lent):  # room that was never filled frees nothing
            self.cache_experts = max(0, filled - math.ceil(shortage / self._expert_bytes))
            self._apply()
            release_memory(self._backend)
            warn(f"the machine is short of memory: the expert cache is cut to {memory_size(self.cache_bytes)}.")

    def _apply(self) -> None:
        self._experts.resize(self._loading_slots, self.cache_experts)
        cache_bytes = self.cache_bytes if self._backend.shares_host_memory else 0
        self._claim.update(self._working_bytes + cache_bytes - held_bytes(self._backend) - self._child_bytes)


class Service:
    """Runs jobs on the main thread, for as long as the process lives."""

    def __init__(self, weights: Weights, settings: Settings, read_rate: float | None, cache_experts: bool) -> None:
        host.raise_open_file_limit()
        self._weights = weights
        self._config = config = weights.config
        held = held_by(weights)
        if not held.any():
            raise DeltafinError(f"There is no expert in {weights.label}; run `{command_line('setup')} --share`.")
        gloo = GlooProcess()
        gloo.start()
        self._checkpoint_hash = weights.checkpoint_hash
        self._backend = backend = open_backend(settings, TrialLayer())
        self._situ = Situ(config.situ_beta, config.situ_linear_beta)
        self._work: Assignment | None = None
        self._drive = Drive(weights, native.load(settings), Meter(), self._is_abandoned)
        self._drive.reader.held_to = read_rate
        self._experts = Experts(self._drive, backend)
        # Every layer gets the same room, so the fullest decides what a cache of everything takes.
        most_cached = int(held.sum(axis=1).max()) * len(config.moe_layers) if cache_experts else 0
        gloo.wait_until_ready()
        self._memory = WorkerMemory(weights, settings, backend, self._experts, most_cached, gloo.nbytes)
        self._gauge = Gauge(self._first_rates(held), self._drive.reader, weights.mean_expert_bytes)
        say(f"Model:   {weights.label} ({held.sum():,} of {config.total_experts:,} experts)")
        say(f"Device:  {backend.description}")
        budget, cache = map(memory_size, (self._memory.budget_bytes, self._memory.cache_bytes))
        say(f"Memory:  budget {budget}: expert cache {cache}")
        self._sessions = HeadSessions(gloo, config, self._welcome)

    def run(self, parent: socket.socket) -> NoReturn:
        threading.Thread(target=self._sessions.take_offers, args=(parent,), name="deltafin-offers", daemon=True).start()
        threading.Thread(target=self._end_if_hung, name="deltafin-watch", daemon=True).start()
        with host.keep_awake():  # a Mac that sleeps cannot be called
            while True:
                self._work = self._sessions.next_work(IDLE_S)
                if self._work is not None:
                    self._attempt(self._work)
                    self._work = None
                self._memory.check()

    def _end_if_hung(self) -> NoReturn:
        """A job that is given up returns within one expert, unless a call hangs. The first process then starts anew."""
        before = None
        while True:
            time.sleep(pool.SILENCE_S)
            work = self._work
            if work is not None and work is before:
                warn("a job that the head has given up does not end.")
                os._exit(1)
            before = work if work is not None and work.is_dropped else None

    def _is_abandoned(self) -> bool:
        return self._work is not None and self._work.is_dropped

    def _end_if_changed(self, layer: int | None = None) -> None:
        """The process that takes over hashes the file again, so the head learns whether it still has these weights."""
        if path := self._weights.changed_since_hashed(layer):
            warn(f"{path} has changed since it was hashed.")
            os._exit(1)

    def _welcome(self) -> Welcome:
        self._end_if_changed()
        return Welcome(
            system=messages.this_system(),
            checkpoint_hash=self._checkpoint_hash,
            arithmetic=self._backend.arithmetic,
            device=self._backend.description,
            layers=self._config.layers,
            held=held_by(self._weights),
            cache_experts=self._memory.cache_experts,
            rates=np.array(self._gauge.rates),
        )

    def _attempt(self, work: Assignment) -> None:
        try:
            self._do(work)
        except Cancelled:
            pass
        except DeviceAborted:  # the head forms a new link, and deals these experts again
            self._recover()
            work.link.hang_up()
        except (DeltafinError, OSError) as error:
            warn(str(error))
            unreadable = self._experts.unreadable
            work.link.post([Failed(work.task.job, -1 if unreadable is None else unreadable, str(error))])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise  # the device may be unusable, which only a new process puts right
            work.link.post([Failed(work.task.job, -1, "Out of memory; close other programs, or lower K3_RAM_GB.")])
        finally:
            self._experts.reset()

    def _do(self, work: Assignment) -> None:
        task, backend = work.task, self._backend
        self._experts.request(task.layer, work.experts[: task.certain], work.experts[task.certain :])
        ends = list(accumulate(task.counts.tolist()))
        rows = dict(zip(work.experts, map(range, [0, *ends], ends), strict=True))
        tokens = backend.to_device(torch.from_numpy(task.tokens.astype(np.int64)))
        work.has_inputs.wait()
        x = backend.to_device(torch.from_numpy(work.inputs))
        running_s = 0.0
        for number, expert in self._experts.ready():
            for start in rows[number][:: work.piece_rows]:
                if work.is_dropped:
                    raise Cancelled
                began, stop = time.perf_counter(), min(start + work.piece_rows, rows[number].stop)
                values = self._run_expert(expert, x.index_select(0, tokens[start:stop]))
                running_s += time.perf_counter() - began
                work.add_results(number, values)
        self._end_if_changed(task.layer)  # the head uses no row of a job before it is done
        self._gauge.observe(len(rows), len(task.tokens), running_s)
        cached = np.array(list(self._experts.cached(task.layer)))
        work.link.post([work.next_piece(), Done(task.job, cached, np.array(self._gauge.rates))])

    def _run_expert(self, expert: Expert, x: torch.Tensor) -> np.ndarray:
        out = torch.empty_like(x)
        self._backend.expert(x, *expert, self._situ, out)
        return self._backend.to_host(out).numpy()

    def _recover(self) -> None:
        self._experts.reset()
        self._experts.clear()
        self._backend.recover()

    def _first_rates(self, held: np.ndarray) -> Rates:
        """From a few of its own experts, so that the very first deal is a fair one."""
        layer = int(held.sum(axis=1).argmax())
        numbers = np.flatnonzero(held[layer])[:TIMED_EXPERTS].tolist()
        x = self._backend.to_device(torch.ones(TIMED_ROWS, self._config.expert_latent))
        seconds: dict[int, list[float]] = {1: [], TIMED_ROWS: []}
        try:
            self._experts.request(layer, numbers, ())
            for _, expert in self._experts.ready():
                for rows, timings in seconds.items():
                    began = time.perf_counter()
                    self._run_expert(expert, x[:rows])
                    timings.append(time.perf_counter() - began)
        except DeltafinError as error:  # one damaged expert must not keep the others from being served
            warn(str(error))
            self._recover()
            return USUAL_RATES
        one_s, many_s = map(min, seconds.values())
        row_s = max(many_s - one_s, one_s / 100) / (TIMED_ROWS - 1)
        return Rates(self._drive.reader.busy_s / len(numbers), max(one_s - row_s, one_s / 100), row_s)
