"""A worker's side of its link: one head at a time, and that head's latest job."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

import numpy as np

from deltafin.checkpoint.config import ModelConfig
from deltafin.console import say
from deltafin.pool import messages
from deltafin.pool.greeting import Channel
from deltafin.pool.link import WORKER, Link
from deltafin.pool.messages import Busy, Cancel, Echo, Hello, Inputs, Probe, Task, Welcome
from deltafin.pool.sealing import KEY_BYTES, LinkLost, Seal
from deltafin.pool.worker import READY, TAKEN

MOST_SILENCE_S = 600.0


class Work:
    """A task that has been checked, and its inputs as they arrive."""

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
        self.is_dropped = False
        self.has_inputs = threading.Event()  # or is dropped
        self._filled = 0

    def take(self, inputs: Inputs) -> None:
        messages.require(inputs.job == self.task.job and self._filled + len(inputs.values) <= self.inputs.size)
        self.inputs.reshape(-1)[self._filled :][: len(inputs.values)] = inputs.values
        self._filled += len(inputs.values)
        if self._filled == self.inputs.size:
            self.has_inputs.set()

    def drop(self) -> None:
        self.is_dropped = True
        self.has_inputs.set()


class _Session:
    def __init__(self, head: str, host: str, channel: Channel) -> None:
        self.head = head
        self.host = host
        self.channel = channel
        self.link: Link | None = None
        self.work: Work | None = None

    def drop_work(self) -> None:
        work, self.work = self.work, None
        if work is not None:
            work.drop()

    def hang_up(self) -> None:
        self.channel.hang_up()
        if self.link is not None:
            self.link.hang_up()


class Sessions:
    """Takes the heads that the first process has greeted, each on a thread. The process ends when that one does."""

    def __init__(self, control: socket.socket, config: ModelConfig, welcome: Callable[[], Welcome]) -> None:
        self._control = control
        self._config = config
        self._welcome = welcome
        self._changed = threading.Condition()  # guards the next two
        self._session: _Session | None = None
        self._next: Work | None = None
        threading.Thread(target=self._take_offers, name="deltafin-offers", daemon=True).start()

    def next_work(self, timeout_s: float) -> Work | None:
        with self._changed:
            self._changed.wait_for(lambda: self._next is not None, timeout_s)
            work, self._next = self._next, None
            return work

    def _take_offers(self) -> None:
        try:
            self._control.sendall(READY)
            while (offer := socket.recv_fds(self._control, 2 * KEY_BYTES, 1))[0]:
                keys, (descriptor,) = offer[:2]
                arguments = socket.socket(fileno=descriptor), Seal(keys[:KEY_BYTES], keys[KEY_BYTES:])
                threading.Thread(target=self._host, args=arguments, name="deltafin-session", daemon=True).start()
                self._control.sendall(TAKEN)
        finally:
            os._exit(0)

    def _host(self, connection: socket.socket, seal: Seal) -> None:
        with connection, contextlib.suppress(LinkLost, OSError):
            host, channel = connection.getpeername()[0], Channel(connection, seal)
            hello = messages.expect(Hello, messages.decode(channel.receive()))
            messages.require(0.1 <= hello.silence_s <= MOST_SILENCE_S)
            session = _Session(hello.head, host, channel)
            if (other := self._admit(session)) is not None:
                channel.send(messages.encode(Busy(other.host)))
                return
            try:
                channel.send(messages.encode(self._welcome()))
                with contextlib.closing(Link(channel, WORKER, hello.silence_s)) as session.link:
                    say(f"Serving the head at {host}.")
                    self._serve(session, session.link)
            except LinkLost as why:
                say(f"The head at {host} has gone ({why}).")
            finally:
                with self._changed:
                    self._session = None if self._session is session else self._session

    def _admit(self, session: _Session) -> _Session | None:
        """Returns the session that keeps this one out. A head that comes back replaces its own."""
        with self._changed:
            before = self._session
            if before is not None and before.head != session.head and not before.channel.is_closed():
                return before
            self._session = session
        if before is not None:
            before.hang_up()
        return None

    def _serve(self, session: _Session, link: Link) -> None:
        try:
            while True:
                message = link.receive()
                if isinstance(message, Probe):
                    messages.require(0 <= message.nbytes <= messages.MOST_MESSAGE_BYTES // 2)
                    link.wait_for_room()
                    link.post(Echo(np.zeros(message.nbytes, np.uint8)))
                elif isinstance(message, Cancel):
                    session.drop_work()
                elif isinstance(message, Inputs) and session.work is not None:
                    session.work.take(message)
                else:
                    session.drop_work()
                    session.work = Work(messages.expect(Task, message), link, self._config)
                    with self._changed:
                        if self._session is session:
                            self._next = session.work
                            self._changed.notify()
        finally:
            session.drop_work()
