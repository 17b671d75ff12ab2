"""One worker as the head sees it. A thread keeps the link to it, and forms a new one whenever that is lost."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from deltafin.console import say, warn
from deltafin.errors import DeltafinError
from deltafin.pool import messages, timing
from deltafin.pool.dealing import Holder
from deltafin.pool.greeting import Channel, Refused, greet
from deltafin.pool.job import Job
from deltafin.pool.link import HEAD, Link
from deltafin.pool.messages import Cancel, Done, Failed, Message, Rows
from deltafin.pool.rates import USUAL_RATES
from deltafin.pool.sealing import LinkLost
from deltafin.pool.survey import Survey, introduce, measure_link, read_rates, unreachable
from deltafin.settings import Address

MEASURING_S = 0.03  # of the link's rate, each time that it forms
CLOSING_S = 2.0


class Peer:
    """`mismatch` gives the sentence on why a worker will not do, or None."""

    def __init__(
        self, address: Address, secret: bytes, has_key: bool, mismatch: Callable[[Survey], str | None]
    ) -> None:
        self.address = address
        self.survey: Survey | None = None  # from when it was last present
        self.problem: DeltafinError | None = None  # why the last attempt to reach it failed
        self.rates = USUAL_RATES
        self.announces = False  # its comings and goings; at start the pool speaks for all
        self._greet = lambda: greet(address, secret, has_key)
        self._mismatch = mismatch
        self._head = secrets.token_hex(16)
        self._cached: dict[int, frozenset[int]] = {}
        self._lock = threading.Lock()  # for the next three
        self._channel: Channel | None = None
        self._link: Link | None = None
        self._job: Job | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_link, name="deltafin-peer", daemon=True)
        self._thread.start()

    @property
    def is_present(self) -> bool:
        return self._link is not None

    def holder(self, layer: int) -> Holder:
        assert self.survey is not None
        return Holder(self.survey.held[layer], self._cached.get(layer, ()), self.rates, self.survey.link)

    def avoid(self, layer: int, expert: int) -> None:
        """It cannot read this expert. Its whole drive may have gone, so until a job succeeds it gets fewer others."""
        self.holder(layer).held[expert] = False
        self.rates = self.rates._replace(read_s=min(10 * self.rates.read_s, timing.SILENCE_S))

    def demote(self) -> None:
        """Until a job succeeds, it gets hardly any expert that another machine has too."""
        self.rates = self.rates._replace(expert_s=timing.SILENCE_S)

    def start(self, job: Job) -> None:
        with self._lock:
            if self._link is None:
                job.end(None)
            else:
                self._job = job
                self._link.post(job.task)

    def feed(self, job: Job, x: np.ndarray) -> None:
        with self._lock:
            if self._link is not None and self._job is job:
                self._link.post_lazily(job.inputs(x))

    def cancel(self) -> None:
        with self._lock:
            if self._link is not None and self._job is not None:
                self._link.post(Cancel())
            self._end_job(None)

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            channel, link = self._channel, self._link
        if link is not None:
            link.hang_up()
        if channel is not None:  # otherwise the thread is outside gloo, and will not enter it
            channel.hang_up()
            self._thread.join(CLOSING_S)

    def _keep_link(self) -> None:
        while not self._closing.is_set():
            try:
                self._visit()
            except LinkLost as why:
                self.problem = unreachable(self.address, why)
            except DeltafinError as problem:
                if self.announces and str(problem) != str(self.problem):
                    warn(str(problem))
                self.problem = problem.with_traceback(None)
            self._closing.wait(timing.RETRY_S)

    def _visit(self) -> None:
        with contextlib.ExitStack() as opened:
            channel = opened.enter_context(contextlib.closing(self._greet()))
            with self._lock:
                if self._closing.is_set():
                    return
                self._channel = channel
            opened.callback(setattr, self, "_channel", None)
            survey = introduce(channel, self.address, self._head)
            if sentence := self._mismatch(survey):
                raise Refused(sentence)
            link = opened.enter_context(contextlib.closing(Link(channel, HEAD, timing.SILENCE_S)))
            self._serve(link, replace(survey, link=measure_link(link, MEASURING_S)))

    def _serve(self, link: Link, survey: Survey) -> None:
        if self.announces:
            say(f"The worker at {self.address} {'is back' if self.survey else 'has joined'}.")
        with self._lock:
            if self._closing.is_set():
                return
            self.survey, self.rates, self.problem, self._cached = survey, survey.rates, None, {}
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

    def _handle(self, message: Message) -> None:
        if not isinstance(message, Rows | Failed):
            message = messages.expect(Done, message)
        with self._lock:
            if self._job is None or self._job.task.job != message.job:  # one that was cancelled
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
