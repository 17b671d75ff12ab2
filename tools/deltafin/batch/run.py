"""Runs a batch's tasks together, writes each result as it finishes, and shows the progress."""

import threading
import time
from collections import Counter, deque
from dataclasses import asdict

from deltafin import console, memory, notify
from deltafin.batch.results import Copies, Results
from deltafin.batch.tasks import RowTask, refuse_bad_rows
from deltafin.engine.decoding import NonFinite
from deltafin.engine.request import Progress
from deltafin.errors import Cancelled, DeadEnd, InputError
from deltafin.protocol.answer import Answer, AnswerListener
from deltafin.protocol.events import Event, Finished, activity
from deltafin.remote import SharedModel

_REDRAW_S = 1.0
ROW_FAILURES = (DeadEnd, NonFinite, InputError)  # any other failure, a read's say, would recur in every row


def refuse_long_rows(tasks: list[RowTask], file: str, model: SharedModel) -> None:
    """Call it once the model has started, because only an engine knows what fits in memory."""
    too_long = []
    for task in tasks:
        try:
            model.check(task.parsed)
        except InputError as error:
            too_long.append((task.line, str(error)))
    refuse_bad_rows(file, too_long)


class BatchRun:
    """`counts` holds what this run has done, also after an error or an interruption."""

    def __init__(self, model: SharedModel, results: Results, copies: Copies) -> None:
        self.counts: Counter[str] = Counter()
        self._model, self._results, self._copies = model, results, copies
        self._failure: BaseException | None = None
        self._waiting: deque[RowTask] = deque()
        self._submitted, self._drawn_at = 0, 0.0  # rows that have not ended yet
        self._is_full = False  # until one of those ends, memory has no room for another

    def run(self, tasks: list[RowTask], cancel: threading.Event) -> None:
        """A row that fails by itself gets an error in its place. A failure of the engine or the output ends the run."""
        layout, self._waiting = "{desc}: {n}/{total} rows |{bar}| {elapsed}{postfix}", deque(tasks)
        with notify.as_one(self._model.settings, "a batch", cancel) as notice:
            with console.progress("Batch", len(tasks), "row", bar_format=layout, miniters=0) as self._bar:
                self._model.run_until(lambda: self._failure or not self._between_passes(cancel))
                self._bar.set_postfix_str("", refresh=False)
            notice.counts = f"{self.counts['finished']:,} rows answered, {self.counts['failed']:,} failed"
            if self._failure:
                raise self._failure

    def _between_passes(self, cancel: threading.Event) -> bool:
        """Returns whether any row is under way."""
        while self._waiting and not (cancel.is_set() or (self._is_full and self._submitted)):
            task = self._waiting.popleft()
            try:
                self._model.submit(task.parsed, _RowListener(self, task), cancel, checked=True)
                self._submitted += 1
            except memory.NoMemory as error:
                if not self._puts_off(task, error):
                    self._record_failure(task, error)
                    self._bar.update()
        if not cancel.is_set():
            self._copies.hash_some()
        return self._submitted > 0

    def _puts_off(self, task: RowTask, error: BaseException | None) -> bool:
        """A row is not at fault for the memory that other rows hold."""
        self._is_full = isinstance(error, memory.NoMemory) and error.code == memory.BUSY and self._submitted > 0
        if self._is_full:
            self._waiting.appendleft(task)
        return self._is_full

    def _record_failure(self, task: RowTask, error: Exception) -> None:
        console.warn(f"line {task.line} failed: {error}")
        self._results.add(task, None, [], str(error))
        self.counts.update(failed=1)

    def record(self, task: RowTask, answer: Answer, events: list[Event]) -> None:
        self._submitted -= 1
        if self._puts_off(task, answer.error) or isinstance(answer.error, Cancelled):
            return
        try:
            if self._failure:  # the output may end in a cut record, which nothing may follow
                raise self._failure
            if answer.error is None:
                encoder, usage = task.parsed.encoder(), answer.usage()
                for event in events:
                    encoder.take(event)
                self._results.add(task, encoder.whole(), [event for event in events if isinstance(event, Finished)])
                self.counts.update(finished=1, prompt_tokens=usage.prompt)
                self.counts.update(cached_tokens=usage.cached, completion_tokens=usage.new)
            elif isinstance(answer.error, ROW_FAILURES):
                self._record_failure(task, answer.error)
            else:
                raise answer.error
        except Exception as error:
            self._failure = self._failure or error
            raise  # so that the engine keeps the reply's journal
        self._bar.update()

    def show(self, progress: Progress) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_S:
            return
        (running, left_s), self._drawn_at = self._model.outlook(), time.monotonic()
        left_s = left_s and left_s * (1 + len(self._waiting) / max(1, self._submitted))
        doing = activity(asdict(progress)) or f"layer {progress.layer}/{progress.layers}"
        state = f"{running} running, {doing}"
        self._bar.set_postfix_str(state if left_s is None else f"about {console.duration(left_s)} left, {state}", False)
        self._bar.update(0)


class _RowListener(AnswerListener):
    def __init__(self, batch: BatchRun, task: RowTask) -> None:
        self._batch, self._task, self._events = batch, task, list[Event]()

    def on_progress(self, progress: Progress) -> None:
        self._batch.show(progress)

    def on_event(self, event: Event) -> None:
        self._events.append(event)

    def on_end(self, answer: Answer) -> None:
        self._batch.record(self._task, answer, self._events)
