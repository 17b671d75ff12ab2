"""The one slot, the line of jobs that wait for it, and the loop that runs them on the model's thread."""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from deltafin import console
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled, DeltafinError, InputError
from deltafin.server.answers import Answer
from deltafin.server.problems import NO_RETRY, Problem

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

_STOP_CHECK_S = 0.2  # a signal handler may not take a lock, so it cannot wake the loop


@dataclass(frozen=True)
class Ending:
    data: bytes


Output = bytes | Ending | Problem  # chunks of a stream, then one of the other two


@dataclass(eq=False)
class Job:
    answer: Answer
    post: Callable[[Output], None]  # called from the model's thread; never blocks
    cancel: threading.Event = field(default_factory=threading.Event)
    progress: Progress | None = None
    started_at: float = 0.0

    def note_progress(self, progress: Progress) -> None:
        self.progress = progress


class Worker:
    """`run` is for the model's thread, `stop` is safe in a signal handler, and the rest is for any thread."""

    def __init__(self, queue_length: int) -> None:
        self.stopping = False
        self._queue_length = queue_length
        self._changed = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None

    def submit(self, job: Job) -> None:
        with self._changed:
            if self.stopping:
                raise _shutting_down()
            # A job whose client has left is stopping, and its retry may well be this one: let it wait.
            ahead = len(self._waiting) + (self._running is not None and not self._running.cancel.is_set())
            if ahead > self._queue_length:
                fix = "a longer --queue" if self._queue_length else "--queue N to let requests wait"
                message = f"The model is busy with another request; try again later, or start the server with {fix}."
                raise Problem(429, message, "model_busy")
            self._waiting.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        with self._changed:
            if job is self._running:
                job.cancel.set()
            elif job in self._waiting:
                self._waiting.remove(job)

    def stop(self) -> None:
        self.stopping = True
        if job := self._running:
            job.cancel.set()

    def status(self) -> dict[str, Any]:
        with self._changed:
            job, waiting = self._running, len(self._waiting)
        if job is None:
            return {"busy": waiting > 0, "waiting": waiting, "running": None}
        progress = job.progress or Progress("prefill", 0, 0, 0, 0, job.answer.prompt_tokens, 0, None)
        running = {"id": job.answer.id, "seconds": round(time.monotonic() - job.started_at, 1), **asdict(progress)}
        return {"busy": True, "waiting": waiting, "running": running}

    def run(self, engine: "Engine") -> None:
        """Serve jobs until `stop`."""
        while not self.stopping:
            self._serve_next(engine)
        with self._changed:
            for job in self._waiting:
                job.post(_shutting_down())

    def _serve_next(self, engine: "Engine") -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, _STOP_CHECK_S):
                return
            job = self._running = self._waiting.popleft()
            job.started_at = time.monotonic()
        if self.stopping:
            job.cancel.set()
        last, verdict = self._attempt(job, engine)
        self._running = None  # before the last bytes go, so that the client's next request finds the slot free
        job.post(last)
        console.say(f"{job.answer.id[:16]}: {verdict} after {console.duration(time.monotonic() - job.started_at)}")

    def _attempt(self, job: Job, engine: "Engine") -> tuple[Output, str]:
        """The job's last output, and a few words for the log. Whatever goes wrong, the server lives on."""
        answer = job.answer
        try:
            ending = Ending(answer.write(engine, job.cancel, job.note_progress, job.post))
        except Cancelled:
            return _shutting_down(), "interrupted" if self.stopping else "stopped for a client that left"
        except InputError as error:
            return Problem.of_input(error), "refused"
        except Exception as error:
            expected = isinstance(error, (DeltafinError, OSError))
            message = str(error) if expected else f"The engine failed with {error!r:.300}; see the server's log."
            console.say(f"error: {message}" if expected else traceback.format_exc())
            return Problem(500, message, "engine_error", headers=NO_RETRY), "failed"
        return ending, f"{answer.prompt_tokens} tokens in ({answer.cached_tokens} reused), {answer.new_tokens} out"


def _shutting_down() -> Problem:
    return Problem(503, "The server is stopping; send the request again once it is back.", "shutting_down")
