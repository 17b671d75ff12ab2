"""Runs a batch's tasks together, writes each result as it finishes, and shows the progress."""

import functools
import threading
import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from deltafin import console
from deltafin.batch.results import Result, Results
from deltafin.batch.tasks import Task
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled
from deltafin.server.answers import Answer
from deltafin.server.events import Event, Finished
from deltafin.server.progress import activity
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

_REDRAW_S = 1.0


class BatchRun:
    """`counts` holds what this run has done, also after an error or an interruption."""

    def __init__(self, engine: "Engine", tokenizer: Tokenizer, results: Results, cancel: threading.Event) -> None:
        self.counts: Counter[str] = Counter()
        self._engine, self._tokenizer, self._results, self._cancel = engine, tokenizer, results, cancel
        self._failures: list[tuple[Task, BaseException]] = []
        self._write_error: Exception | None = None
        self._drawn_at = 0.0

    def run(self, tasks: list[Task]) -> None:
        """A row that fails by itself gets an error in its place. A failure of the engine or the output ends the run."""
        layout = "{desc}: {n}/{total} rows |{bar}| {elapsed}{postfix}"
        with console.progress("Batch", len(tasks), "row", bar_format=layout, miniters=0) as self._bar:
            for task in tasks:
                answer = Answer(task.parsed, self._tokenizer, self._cancel)
                events: list[Event] = []
                answer.send, answer.on_progress = events.append, self._show
                answer.on_end = functools.partial(self._record, task, events)
                self._engine.submit(*answer.sequences)
            while self._engine.scheduler.candidates():
                self._engine.step()
                if self._write_error is not None:
                    raise self._write_error
                while self._failures:
                    task, error = self._failures.pop(0)
                    console.warn(f"line {task.line} failed: {error}")
                    self._results.add(task, None, str(error) or repr(error))
                    self.counts["failed"] += 1
                    self._bar.update()
            self._bar.set_postfix_str("", refresh=False)

    def _record(self, task: Task, events: list[Event], answer: Answer) -> None:
        if answer.error is not None:  # whether it was the row's own fault is known once the step has returned
            self._failures += [] if isinstance(answer.error, Cancelled) else [(task, answer.error)]
            return
        encoder, finished = task.parsed.encoder(), answer.finished()
        for event in (*events, finished):
            encoder.take(event)
        endings = [event for event in (*events, finished) if isinstance(event, Finished)]
        try:
            self._results.add(task, Result(encoder.whole(), endings))
        except Exception as error:
            self._write_error = error
            raise  # so that the engine keeps the reply's journal
        usage = finished.usage
        self.counts.update(finished=1, prompt_tokens=usage.prompt, cached_tokens=usage.cached)
        self.counts.update(completion_tokens=usage.new)
        self._bar.update()

    def _show(self, progress: Progress) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_S:
            return
        scheduler, self._drawn_at = self._engine.scheduler, time.monotonic()
        left_s = self._engine.pace.time_left(scheduler.line(), max(1, len(scheduler.running)))
        doing = activity(asdict(progress)) or f"layer {progress.layer}/{progress.layers}"
        state = f"{len(scheduler.running)} running, {doing}"
        self._bar.set_postfix_str(state if left_s is None else f"about {console.duration(left_s)} left, {state}", False)
        self._bar.update(0)
