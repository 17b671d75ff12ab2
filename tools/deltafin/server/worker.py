"""The requests that the server has accepted, the limit on them, and the loop that steps the engine."""

import contextlib
import math
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from deltafin import console
from deltafin.engine.pace import Speeds
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled, DeltafinError, InputError
from deltafin.server.answers import Answer
from deltafin.server.errors import NO_RETRY, ApiError
from deltafin.server.events import Event

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

_STOP_CHECK_S = 0.2  # a signal handler cannot wake the loop

Output = Event | ApiError  # the last is `Finished`, or an error


class Worker:
    """`run` is for the model's thread, and the rest for any. Setting `stopping` interrupts every request."""

    def __init__(self, engine: "Engine", queue_length: int, stopping: threading.Event) -> None:
        self.stopping = stopping
        self._engine = engine
        self._queue_length = queue_length
        self._lock = threading.Lock()
        self._accepted: dict[Answer, float] = {}  # with the time of arrival, in that order

    @property
    def parallel(self) -> int:
        return self._engine.scheduler.parallel

    def has_room(self) -> bool:
        with self._lock:
            return self._has_room(self._requests())

    def submit(self, answer: Answer, post: Callable[[Output], None]) -> None:
        """`post` is called from the model's thread, and must not block."""
        answer.send, answer.on_end = post, lambda _: self._finish(answer, post)
        with self._lock:
            if self.stopping.is_set():
                raise _shutting_down()
            self._require_room()
            self._engine.submit(*answer.sequences)
            self._accepted[answer] = time.monotonic()

    def status(self) -> dict[str, Any]:
        with self._lock:
            requests, busy = self._requests(), bool(self._accepted)
        running = [request for request in requests if request["state"] == "running"]
        return {
            "busy": busy,
            "waiting": len(requests) - len(running),
            "running": running[0] if running else None,
            "parallel": self._engine.scheduler.parallel,
            "requests": requests,
        }

    def speeds(self) -> Speeds:
        return self._engine.pace.speeds

    def expected_wait_s(self, prompt_tokens: int) -> float | None:
        """Until the first token of a request that came now, with so many tokens to compute."""
        scheduler = self._engine.scheduler
        line = [sequence for sequence in scheduler.line() if not sequence.cancelled]
        return self._engine.pace.wait_of_next(line, scheduler.parallel, prompt_tokens)

    def run(self) -> None:
        """Until `stopping` is set. Whatever goes wrong in a pass, its requests hear of it and the server lives on."""
        while not self.stopping.is_set():
            if self._engine.scheduler.wait(_STOP_CHECK_S):
                with contextlib.suppress(Exception):
                    self._engine.step()
        with self._lock:  # whoever was submitting has now done so, and nobody else will
            pass
        self._engine.end_stopped()

    def _has_room(self, requests: list[dict[str, Any]]) -> bool:
        """A request whose client has left does not count, since its retry may well be this one."""
        waiting = sum(request["state"] == "waiting" for request in requests)
        return sum(request["sequences"] for request in requests) < self.parallel or waiting < self._queue_length

    def _require_room(self) -> None:
        if len(self._accepted) < self._queue_length:  # spares a burst of requests the estimates for each one ahead
            return
        parallel, requests = self.parallel, self._requests()
        if self._has_room(requests):
            return
        waiting = [request for request in requests if request["state"] == "waiting"]
        line = [sequence for sequence in self._engine.scheduler.line() if not sequence.cancelled]
        retry_s = max(1, math.ceil(self._engine.pace.next_place_s(line, parallel) or 1))
        fix = "a longer --queue" if self._queue_length else "--queue N to let requests wait"
        console.say(f"Refused a request with 429: {len(requests) - len(waiting)} running and {len(waiting)} waiting.")
        message = f"The model is busy with other requests; try again later, or start the server with {fix}."
        raise ApiError(429, message, "model_busy", headers={"retry-after": str(retry_s)})

    def _requests(self) -> list[dict[str, Any]]:
        scheduler, now = self._engine.scheduler, time.monotonic()
        line = [sequence for sequence in scheduler.line() if not sequence.cancelled]
        waits = dict(zip(line, self._engine.pace.waits(line, scheduler.parallel), strict=True))
        in_front, requests = set(line[: scheduler.parallel]), []
        for answer, arrived_at in self._accepted.items():
            if live := [sequence for sequence in answer.sequences if sequence in waits]:
                first = live[0]
                progress = first.progress or Progress("prefill", 0, 0, 0, 0, len(first.request.prompt), 0, None)
                entry = {"id": answer.id, "state": "running" if first in in_front else "waiting"}
                wait_s = waits[first] and math.ceil(10 * (waits[first] or 0)) / 10  # 0 means that it has begun
                times = {"seconds": round(now - arrived_at, 1), "wait_seconds": wait_s}
                requests.append(entry | times | {"sequences": len(live)} | asdict(progress))
        return requests

    def _finish(self, answer: Answer, post: Callable[[Output], None]) -> None:
        with self._lock:  # before the last bytes go, so that the client's next request finds the place free
            seconds = time.monotonic() - self._accepted.pop(answer)
        try:
            last, verdict = self._last_output(answer, answer.error)
        except Exception as error:
            last, verdict = self._last_output(answer, error)
        console.say(f"{answer.id[:16]}: {verdict} after {console.duration(seconds)}")
        post(last)

    def _last_output(self, answer: Answer, error: BaseException | None) -> tuple[Output, str]:
        """With a few words for the log."""
        if error is None:
            finished = answer.finished()
            usage = finished.usage
            return finished, f"{usage.prompt} tokens in ({usage.cached} reused), {usage.new} out"
        if isinstance(error, Cancelled):
            has_client = answer.parsed.requests[0].kept_reply is None
            stopped = "stopped for a client that left" if has_client else "stopped"
            return _shutting_down(), "interrupted" if self.stopping.is_set() else stopped
        if isinstance(error, InputError):
            return ApiError.of_input(error), "refused"
        expected = isinstance(error, DeltafinError | OSError)
        message = str(error) if expected else f"The engine failed with {error!r:.300}; see the server's log."
        console.say(f"error: {message}" if expected else "".join(traceback.format_exception(error)))
        return ApiError(500, message, "engine_error", headers=NO_RETRY), "failed"


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is stopping; send the request again once it is back.", "shutting_down")
