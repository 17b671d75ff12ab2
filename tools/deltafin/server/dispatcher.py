"""The model as the routes see it: loading or ready, the requests that it has accepted, and the limit on them."""

import contextlib
import math
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from deltafin import console
from deltafin.engine.cost import Work
from deltafin.engine.request import Progress
from deltafin.engine.sequence import Sequence
from deltafin.errors import Cancelled, DeltafinError, InputError
from deltafin.loaded import LoadedModel
from deltafin.protocol.answer import Answer, AnswerListener
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.events import Event, Finished
from deltafin.protocol.parsing import ParsedRequest, model_id

Output = Event | ApiError  # the last is `Finished`, or an error


class AcceptedRequest(AnswerListener, ABC):
    """Listens to a request that a dispatcher has accepted."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher

    @abstractmethod
    def deliver(self, output: Output) -> None:
        """Called on the model's thread, so it must not wait for a client."""

    def on_event(self, event: Event) -> None:
        if not (isinstance(event, Finished) and event.last):
            self.deliver(event)

    def on_end(self, answer: Answer) -> None:
        """The place is freed before the last output goes, so that the client's next request finds it free."""
        self.deliver(self._dispatcher.release(answer))


class Dispatcher:
    """For any thread. Setting `stopping` interrupts every request."""

    def __init__(self, queue_length: int) -> None:
        self.stage, self.model_name, self.started_at = "starting", model_id(), time.time()
        self.loaded: LoadedModel | None = None  # once it has started
        self.stopping = threading.Event()
        self.usual_places = self.most_places = 1  # for replies, without a batch and with one; set before `loaded`
        self._queue_length = queue_length
        self._lock = threading.RLock()
        self._accepted: dict[Answer, float] = {}  # with the time of arrival, in that order

    @property
    def model(self) -> LoadedModel:
        """Refuses the request while the model loads."""
        if self.loaded is None:
            message = f"The model is still loading ({self.stage}); try again when /health answers 200."
            raise ApiError(503, message, "model_loading", headers={"retry-after": "5"})
        return self.loaded

    @property
    def parallel(self) -> int:
        return self.model.engine.scheduler.parallel

    @property
    def batch_places(self) -> int:
        """Where a batch brings places of its own, one is left for somebody's question."""
        return max(self.usual_places, self.most_places - 1)

    def places(self, coming: int = 0) -> int:
        """How many replies may run. A batch's, and `coming` more, add to the usual places, so its passes are wide."""
        with self._lock:
            in_batches = sum(len(each.sequences) for each in self._accepted if each.parsed.requests[0].in_batch)
        return min(self.most_places, self.usual_places + in_batches + coming)

    def run(self) -> None:
        """On the model's thread, until `stopping` is set. A failed pass ends its requests, and not the server."""

        def is_stopping() -> bool:
            with contextlib.suppress(Exception):  # as in a step, no failure may end the server
                self.model.engine.end_stopped()  # even while idle, so that journals that waited to be read are let go
            return self.stopping.is_set()

        self.model.engine.run_until(is_stopping)
        with self._lock:  # wait for a `submit` that is under way; later ones see `stopping`
            pass
        self.model.engine.end_stopped()

    def has_room(self) -> bool:
        """A request whose client has left is not counted, so that its retry is not refused because of it."""
        with self._lock:
            line, parallel = self._line(), self.parallel
        queued = {id(each.group) for each in line[parallel:]} - {id(each.group) for each in line[:parallel]}
        return len(line) < parallel or len(queued) < self._queue_length

    def submit(self, parsed: ParsedRequest, listener: AcceptedRequest) -> None:
        """The HTTP thread's event loop calls it, so it does no work for each token, and waits for no memory."""
        with self._lock:
            if self.stopping.is_set():
                raise shutting_down()
            if len(self._accepted) >= self._queue_length and not self.has_room():  # the count is quicker to check
                raise self._busy()
            self._accepted[self.model.submit(parsed, listener, self.stopping, checked=True)] = time.monotonic()
            self._adjust_places(parsed)

    def release(self, answer: Answer) -> Output:
        """Free the place of an answer that has ended, and log it. Returns its last output."""
        with self._lock:
            seconds = time.monotonic() - self._accepted.pop(answer)
            self._adjust_places(answer.parsed)
        last, verdict = self._last_output(answer)
        console.say(f"{answer.parsed.id[:16]}: {verdict} after {console.duration(seconds)}")
        return last

    def status(self) -> dict[str, Any]:
        with self._lock:
            requests, busy = self._requests(), bool(self._accepted)
        running = [request for request in requests if request["state"] == "running"]
        return {
            "busy": busy,
            "waiting": len(requests) - len(running),
            "running": running[0] if running else None,
            "parallel": self.parallel,
            "requests": requests,
        }

    def sequences(self) -> list[Sequence]:
        """Of every request that has been accepted and has not ended."""
        with self._lock:
            return [sequence for answer in self._accepted for sequence in answer.sequences]

    def waits_behind(self, coming: Iterable[Work]) -> list[float | None]:
        """For requests that will be submitted next, in this order, the seconds until each one's first token."""
        line = self._line()
        return self.model.engine.waits.first_tokens([*line, *coming], self.parallel)[len(line) :]

    def _adjust_places(self, parsed: ParsedRequest) -> None:
        if parsed.requests[0].in_batch:
            self.model.engine.scheduler.parallel = self.places()

    def _line(self) -> list[Sequence]:
        return self.model.engine.scheduler.ahead()

    def _busy(self) -> ApiError:
        status = self.status()
        running = len(status["requests"]) - status["waiting"]
        console.say(f"Refused a request with 429: {running} running and {status['waiting']} waiting.")
        retry_s = max(1, math.ceil(self.model.engine.waits.next_place_s(self._line(), self.parallel) or 1))
        fix = "a longer --queue" if self._queue_length else "--queue N to let requests wait"
        message = f"The model is busy with other requests; try again later, or start the server with {fix}."
        return ApiError(429, message, "model_busy", headers={"retry-after": str(retry_s)})

    def _requests(self) -> list[dict[str, Any]]:
        line, now = self._line(), time.monotonic()
        waits = dict(zip(line, self.model.engine.waits.first_tokens(line, self.parallel), strict=True))
        is_waiting, requests = self.model.engine.scheduler.is_waiting, []
        for answer, arrived_at in self._accepted.items():
            if live := [each for each in answer.sequences if not (each.ended or each.cancelled)]:
                first = min(live, key=is_waiting)
                progress = first.progress or Progress("prefill", 0, 0, 0, 0, len(first.request.prompt), 0, None)
                entry = {"id": answer.parsed.id, "state": "waiting" if is_waiting(first) else "running"}
                times = {"seconds": round(now - arrived_at, 1), "wait_seconds": rounded_wait(waits.get(first))}
                requests.append(entry | times | {"sequences": len(live)} | asdict(progress))
        return requests

    def _last_output(self, answer: Answer) -> tuple[Output, str]:
        """Its `Finished` or its error, and a few words for the log."""
        if (error := answer.error) is None:
            assert answer.finished is not None
            usage = answer.finished.usage
            return answer.finished, f"{usage.prompt} tokens in ({usage.cached} reused), {usage.new} out"
        if isinstance(error, Cancelled):
            if self.stopping.is_set():
                return shutting_down(), "interrupted"
            has_client = answer.parsed.requests[0].kept_reply is None
            return shutting_down(), "stopped for a client that left" if has_client else "stopped"
        if isinstance(error, InputError):
            return ApiError.of_input(error), "refused"
        expected = isinstance(error, DeltafinError | OSError)
        message = str(error) if expected else f"The engine failed with {error!r:.300}; see the server's log."
        console.say(f"error: {message}" if expected else "".join(traceback.format_exception(error)))
        return ApiError(500, message, "engine_error", headers=NO_RETRY), "failed"


def rounded_wait(seconds: float | None) -> float | None:
    """Rounded up to a tenth, since 0 means that the answer has begun."""
    return seconds and math.ceil(10 * seconds) / 10


def shutting_down(fix: str = "send the request again") -> ApiError:
    return ApiError(503, f"The server is stopping; {fix} once it is back.", "shutting_down")
