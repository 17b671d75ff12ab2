"""The model of `kimi_run.py`, the terminal chat and batches: the server's engine if that gives the same tokens, or else
one of their own.

Either way the command parses its requests and holds their `Answer`s. `RemoteEngine` moves those answers' sequences on
as the server's engine moves its copies, so the command cannot tell the two apart.
"""

import contextlib
import itertools
import queue
import threading
import time
from collections import Counter, abc, deque
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any, cast

from deltafin import console, memory
from deltafin.client import Server, ServerError, ServerGone, find_servers, service_file
from deltafin.engine.decoding import NonFinite
from deltafin.engine.estimate import Estimate, Estimator
from deltafin.engine.request import Progress, Setup, Stats, Token
from deltafin.engine.scheduler import MOST_PARALLEL
from deltafin.engine.sequence import Sequence
from deltafin.errors import Cancelled, DeadEnd, DeltafinError, InputError
from deltafin.loaded import LoadedModel
from deltafin.protocol import relay
from deltafin.protocol.answer import Answer
from deltafin.protocol.body import Document
from deltafin.protocol.parsing import Limits, ParsedRequest
from deltafin.settings import command_line

Requests = abc.Sequence[ParsedRequest]

LONG_REPLY_TOKENS = 32768  # the room that a reply without a limit must have in the server's context
GREETING_S = 20.0
SETTLING_S = 300.0  # the longest wait for a server that is loading or stopping
RESTART_S = 60.0  # and for a service to come back
POLL_S = 0.1
BUSY_RETRY_S = 2.0
_ERRORS = {kind.__name__: kind for kind in (Cancelled, DeadEnd, NonFinite, InputError, memory.NoMemory)}


class SharedModel(LoadedModel):
    """Call `start_for` in place of `start`. If the server stops, its unfinished answers go on elsewhere."""

    def __init__(self, *arguments: Any, parallel: int | None = None, **options: Any) -> None:
        """`parallel` limits the replies that are written at once."""
        super().__init__(*arguments, **options)
        self._parallel = parallel
        self._remote: RemoteEngine | None = None
        self._lost: set[int] = set()  # the process ids of servers that stopped while they had work of ours
        self._totals: Counter[str] = Counter()  # of the servers that were used
        self._row_s: float | None = None  # the seconds for each request on the server, by the last estimate

    @property
    def setup(self) -> Setup:
        return self._remote.offer.setup if self._remote else self.engine.setup

    @property
    def totals(self) -> Counter[str]:
        """The passes and the bytes read, so far. On a server, they are those made while it had work of ours."""
        own = {"passes": self.engine.passes, "bytes_read": self.engine.bytes_read} if self._engine else {}
        return self._totals + Counter(own)

    @property
    def server(self) -> Server | None:
        return self._remote.server if self._remote else None

    def start_for(self, work: Requests = ()) -> None:
        """Call it again before later work, which the same server may not suit."""
        if self._engine is None and not self.join_server(work):
            scheduler = self.start().scheduler
            scheduler.parallel = self._parallel or scheduler.parallel

    def join_server(self, work: Requests, dry_run: bool = False) -> bool:
        """Says which server it will use, or why it will use none of those that are running. A dry run never waits."""
        server, offer, reason = self._choose(work, dry_run)
        if server and offer and self._remote and self._remote.server.pid == server.pid:
            return True
        self._leave_server()
        if server and offer:
            marks = {"trace": self.settings.tracing, "in_batch": len(work) > 1}
            self._remote = RemoteEngine(server, offer, self._parallel or offer.parallel, marks, self._totals)
            self.parser.check = lambda request: request.check(self.config, offer.max_context)
            console.say(f"Using {server}, which has {offer.label} loaded.")
            if offer.setup.lossy:
                console.say(f"Lossy:   {', '.join(offer.setup.lossy)}")
            if min(len(work), self._parallel or MOST_PARALLEL) > offer.parallel:
                console.say(f"It writes {offer.parallel} at a time, as its --parallel and its memory allow.")
        elif server:
            outcome = "The figures are for" if dry_run else "This command starts"
            console.say(f"Not using {server}, because {reason}. {outcome} an engine of its own.")
        return self._remote is not None

    def server_for_background(self, parsed: ParsedRequest) -> Server:
        """The server parses a kept answer itself, so its settings for pictures count too."""
        server, offer, reason = self._choose([parsed])
        if offer and parsed.had_images and offer.image_settings != list(self.images.image_settings):
            reason = "its K3_IMAGE_TOKENS or K3_IMAGE_UPRIGHT would change the pictures"
        if server is None:
            fix = f"start one with `{command_line('serve')}` or `{command_line('service')} install`"
            raise DeltafinError(f"--background needs a server on {self.settings.root}, and none is running; {fix}.")
        if reason:
            raise DeltafinError(f"--background cannot use {server}, because {reason}; change that, or leave it out.")
        return server

    def estimate(self, work: Requests) -> Estimate:
        """What it would cost now: on the server that was joined, or else on an engine of our own, started or not."""
        if remote := self._remote:
            body = {"work": [relay.write_request(parsed, remote.marks) for parsed in work], "window": remote.window}
            estimate = Estimate(**remote.server.call("POST", relay.ESTIMATE, body))
            self._row_s = estimate.seconds / len(work)
            return estimate
        if self._engine:
            estimator = Estimator.of_engine(self.engine)
        else:
            estimator = Estimator.of_settings(self.weights, self.settings, self.trust_remote_code, self._parallel)
        return estimator.estimate([request for parsed in work for request in parsed.requests])

    def outlook(self) -> tuple[int, float | None]:
        """How many replies are being written, and the seconds until all that were submitted have ended."""
        if remote := self._remote:
            return len(remote.sent), self._row_s and self._row_s * (len(remote.sent) + len(remote.waiting))
        running = len(self.engine.scheduler.running)
        return running, self.engine.waits.time_left(self.engine.scheduler.line(), max(1, running))

    def run_until(self, condition: Callable[[], object]) -> None:
        while self._remote and not condition():
            if self._remote.is_lost:
                self._hand_over(self._remote)
            else:
                self._remote.step()
        if self._engine:
            self.engine.run_until(condition)

    def close(self) -> None:
        self._leave_server()
        super().close()

    def _enqueue(self, answer: Answer) -> None:
        if self._remote:
            self._remote.waiting.append(answer)
        else:
            super()._enqueue(answer)

    def _hand_over(self, remote: "RemoteEngine") -> None:
        """The journals and the saved states are in the root, so the next engine repeats no work."""
        console.say(f"\nThe server (process {remote.server.pid}) has stopped; carrying on from the saved work.")
        self._lost.add(remote.server.pid)
        self._greet_settled(gives_up=remote.end_cancelled)
        self._wait_for_service(gives_up=remote.end_cancelled)
        if answers := list(remote.waiting):
            try:
                self.start_for([answer.parsed for answer in answers])
                for answer in answers:
                    self.check(answer.parsed)
                    self._enqueue(answer)
            except Exception as error:
                for answer in answers:
                    answer.notify(error)
                raise

    def _wait_for_service(self, gives_up: Callable[[], bool]) -> None:
        """A service is back within seconds, and would find its memory taken if we started an engine."""
        deadline = time.monotonic() + RESTART_S
        if (service := service_file("server")).exists():
            console.say("Waiting for the service to start it again.")
        while service.exists() and not gives_up() and time.monotonic() < deadline:
            if any(server.pid not in self._lost for server in find_servers(self.settings)):
                return
            time.sleep(POLL_S)

    def _leave_server(self) -> None:
        if self._remote:
            self._remote.closed, self._remote = True, None

    # Choosing a server

    def _choose(self, work: Requests, at_once: bool = False) -> tuple[Server | None, relay.Offer | None, str | None]:
        """The first that suits, with its offer. Otherwise the last that is running, if any, with the reason."""
        choice: tuple[Server | None, None, str | None] = None, None, None
        for server, about in self._greet_settled(gives_up=lambda: at_once):
            if server.pid in self._lost or about is None:
                reason: str | None = "it does not answer"
            elif about["source"] != relay.source_digest():
                reason = "it runs another version of Deltafin until it is restarted"
            elif about["status"] != "ready":
                reason = f"it is still {about['status']}"
            elif not (reason := self._objection(offer := relay.Offer.read(about["offer"]), work)):
                return server, offer, None
            choice = server, None, reason
        return choice

    def _greet_settled(self, gives_up: Callable[[], bool]) -> list[tuple[Server, Document | None]]:
        """A server that is loading or stopping holds the memory that another engine needs, so this waits for it."""
        deadline, has_said = time.monotonic() + SETTLING_S, False
        while True:
            found = [(server, _greet(server)) for server in find_servers(self.settings)]
            statuses = {server: about["status"] for server, about in found if about}
            if gives_up() or not statuses or "ready" in statuses.values() or time.monotonic() > deadline:
                return found
            if not has_said:
                has_said, oldest = True, next(iter(statuses))
                console.say(f"Waiting for {oldest}, which is {statuses[oldest]}.")
            time.sleep(POLL_S)

    def _objection(self, offer: relay.Offer, work: Requests) -> str | None:
        """Why this server would not do what an engine of our own does."""
        if offer.model_key != self.identity.model_key:
            lossy = f", with {' and '.join(offer.setup.lossy)}" if offer.setup.lossy else ""
            return f"its model, spine, K3_EXPERTS or K3_APPROX differs (it runs {offer.label}{lossy})"
        if self.settings.profile:
            return "K3_PROFILE times an engine's own passes"
        if offer.saves_state != (self.settings.state_gb > 0):
            return "K3_STATE_GB=0 is set for only one of the two"
        for parsed in work:
            if reason := _broken_limit(offer.limits, parsed) or self._lacking_context(offer, parsed):
                return reason
        return None if offer.choices == self.choices else self._other_arithmetic(offer)

    def _lacking_context(self, offer: relay.Offer, parsed: ParsedRequest) -> str | None:
        """With the same K3_RAM_GB this is no objection, since an engine of our own would have the same context."""
        wanted = max(len(r.prompt) + (LONG_REPLY_TOKENS if r.max_new is None else r.max_new) for r in parsed.requests)
        if offer.ram_gb != self.settings.ram_gb and min(wanted, self.config.max_positions) > offer.max_context:
            return f"its context of {offer.max_context:,} tokens could cut this short"
        return None

    def _other_arithmetic(self, offer: relay.Offer) -> str | None:
        """Other settings may still lead to the same layer class and device. Only torch can tell, so this is last."""
        from deltafin.kernels.select import find_gpu
        from deltafin.model.moonshot import layer_class_identity

        if (find_gpu(self.settings.device) or "cpu") != offer.setup.device:
            return f"its arithmetic differs (it computes on {offer.setup.device}; see K3_DEV)"
        if layer_class_identity(self.weights, self.settings, self.trust_remote_code) != offer.layer_class:
            return f"its arithmetic differs (it has the {offer.setup.modeling} layers; see K3_MODELING and K3_CODE_DIR)"
        return None


def _greet(server: Server) -> Document | None:
    try:
        return server.call("GET", relay.ABOUT, timeout_s=GREETING_S)
    except (ServerError, ServerGone):
        return None


def _broken_limit(limits: Limits, parsed: ParsedRequest) -> str | None:
    request = parsed.requests[0]
    sampling, budget = request.sampling, request.thinking_budget
    if request.keep_logits:
        return "--save-logits needs the logits, which a server does not send"
    if limits.most_new(request.max_new) != request.max_new:
        return f"it ends replies at {limits.max_new} tokens (K3_SERVER_MAX_TOKENS)"
    is_greedy = not any((sampling.temperature, sampling.presence_penalty, sampling.frequency_penalty))
    if limits.greedy and (sampling.logit_bias or not is_greedy):
        return "it does not sample (--greedy)"
    if parsed.thinking and limits.think_tokens is not None and (not budget or budget.tokens > limits.think_tokens):
        return f"it ends the reasoning at {limits.think_tokens} tokens (--think-tokens)"
    return None


class RemoteEngine:
    """Runs answers on a server. It sends `window` replies at a time, so a batch leaves the server's queue to others.

    `marks` are fields for all of its requests, and it adds the server's passes and bytes read to `totals`.
    Each answer's stream has a thread that only reads. Listeners are called by `step`, on the command's thread.
    """

    def __init__(self, server: Server, offer: relay.Offer, window: int, marks: Document, totals: Counter[str]) -> None:
        self.server, self.offer, self.window, self.marks, self.closed = server, offer, window, marks, False
        self.waiting: deque[Answer] = deque()
        self.sent: dict[Answer, bool] = {}  # with whether the server has been asked to cancel it
        self._totals = totals
        self._counted: dict[str, int] = {}  # the server's own totals, as far as they have been added to ours
        self._inbox = queue.SimpleQueue[tuple[Answer, Document | None]]()  # None: the stream broke off
        self._is_gone, self._retry_at, self._said_busy = False, 0.0, False

    @property
    def is_lost(self) -> bool:
        """The server has stopped, all that it sent has been taken, and the rest is `waiting`."""
        return self._is_gone and not self.sent

    def step(self) -> None:
        self.end_cancelled()
        try:
            for answer, is_closed in self.sent.items():
                if not is_closed and _must_stop(answer):  # its stream ends once the server has saved the work
                    self.sent[answer] = True
                    self._close(answer, delivered=False)
            while self.waiting and not self._is_gone and time.monotonic() >= self._retry_at and self._has_place():
                self._send_next()
        except ServerGone:
            self._is_gone = True
        with contextlib.suppress(queue.Empty):
            self._take(*self._inbox.get(timeout=POLL_S))

    def end_cancelled(self) -> bool:
        """End the cancelled answers that have not been sent. Returns whether none is left waiting."""
        while self.waiting and self.waiting[0].sequences[0].must_stop:
            _end(self.waiting.popleft(), Cancelled())
        return not self.waiting

    def _close(self, answer: Answer, delivered: bool) -> None:
        self.server.call("POST", relay.CLOSE, {"id": answer.parsed.id, "delivered": delivered})

    def _has_place(self) -> bool:
        return sum(len(answer.sequences) for answer in self.sent) < self.window

    def _send_next(self) -> None:
        body, pixels = relay.write_request(parsed := self.waiting[0].parsed, self.marks), relay.write_pixels(parsed)
        events = self.server.events("POST", relay.ANSWER, body, pixels)
        try:
            accepted = next(events, None)
        except ServerError as error:
            return self._refused(error)
        if accepted is None:
            raise ServerGone
        if not self.sent:  # what the server did while it had no work of ours does not count
            self._counted = {name: accepted[name] for name in ("passes", "bytes_read")}
        self.sent[answer := self.waiting.popleft()] = False
        threading.Thread(target=self._read, args=(answer, events), name="relay", daemon=True).start()

    def _refused(self, error: ServerError) -> None:
        if error.status == 503:
            raise ServerGone
        if error.status != 429:
            kind = InputError if error.status < 500 else DeltafinError
            _end(self.waiting.popleft(), kind(f"The server refused this. {error}"))
            return
        self._retry_at = time.monotonic() + BUSY_RETRY_S
        if not (self.sent or self._said_busy):
            self._said_busy = True
            console.say("The server is busy with other requests, so this waits for a place.")

    def _read(self, answer: Answer, events: Generator[Document, None, None]) -> None:
        """It reads on after the answer's end, because hanging up would tell the server that the answer was lost."""
        has_ended = False
        with contextlib.closing(events), contextlib.suppress(ServerGone):
            for event in itertools.takewhile(lambda _: not self.closed, events):
                if not has_ended:
                    self._inbox.put((answer, event))
                    has_ended = event["kind"] == "ended"
        if not has_ended:
            self._inbox.put((answer, None))

    def _take(self, answer: Answer, event: Document | None) -> None:
        if event is None or event["kind"] == "ended":
            self._take_end(answer, event)
        elif event["kind"] == "progress":
            _report(answer.sequences[0], Progress(**event["progress"]))
        elif event["kind"] == "started":
            _begin(answer.sequences[event["choice"]], event)
        elif event["kind"] == "token" and (sequence := answer.sequences[event["choice"]]).error is None:
            sequence.reply.append(event["id"])
            try:
                sequence.listener.on_token(Token(event["id"], event["score"] and relay.read_score(event["score"])))
            except Exception as error:
                sequence.fail(error)

    def _take_end(self, answer: Answer, event: Document | None) -> None:
        del self.sent[answer]
        self._retry_at, must_stop = 0.0, _must_stop(answer)  # its place is free, so the next need not wait
        if event is None:
            failure: Document | None = {"type": "Cancelled", "message": "", "code": None}
        else:
            failure = event["error"]
            for name, before in self._counted.items():
                self._counted[name] = max(before, event[name])
                self._totals[name] += self._counted[name] - before
            for sequence, choice in zip(answer.sequences, event["choices"], strict=True):
                sequence.finish_reason, sequence.stats = choice["reason"], Stats(**choice["stats"])
        if failure and not must_stop and (failure["type"] == "Cancelled" or failure["code"] == memory.BUSY):
            self._is_gone |= failure["type"] == "Cancelled"  # we did not cancel it, so the server is stopping
            answer.rewind()
            self.waiting.appendleft(answer)
        elif failure:
            _end(answer, _ERRORS.get(failure["type"], DeltafinError)(failure["message"]))
        else:
            delivered = _end(answer, None)
            with contextlib.suppress(ServerGone):  # the journal then stays, which does no harm
                self._close(answer, delivered)


def _must_stop(answer: Answer) -> bool:
    return any(sequence.must_stop for sequence in answer.sequences)


def _report(sequence: Sequence, progress: Progress) -> None:
    if sequence.progress is None and progress.phase == "prefill" and progress.layer and progress.pass_tokens > 1:
        console.say(f"Resuming an interrupted pass after layer {progress.layer} of {progress.layers}.")
    sequence.report(progress)


def _begin(sequence: Sequence, event: Document) -> None:
    """The journal itself stays with the server."""
    scores = list(map(relay.read_score, event["prompt_scores"]))
    sequence.journal = cast(Any, SimpleNamespace(seed=event["seed"], prompt_scores=scores))
    sequence.began_at, sequence.stats = time.perf_counter(), Stats(reused_tokens=event["reused"])
    if event["replayed"]:
        console.say(f"Carrying on with an unfinished reply: {event['replayed']} tokens were saved.")


def _end(answer: Answer, error: BaseException | None) -> bool:
    """Returns whether its listener has taken all of it."""
    for sequence in answer.sequences:
        sequence.ended = True
        if sequence.finish_reason is None:
            sequence.error = sequence.error or error
        try:
            sequence.listener.on_end(sequence)
        except Exception as failure:
            sequence.fail(failure)
    return all(sequence.error is None for sequence in answer.sequences) and answer.error is None
