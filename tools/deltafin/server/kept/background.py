"""Has the engine write the unfinished answers, and after them the rows of batches, with no client.

The store is the queue. A thread of its own reads it, so an answer from before a restart, one that another server left
behind and a new one all start in the same way.
"""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from deltafin import console, host, memory
from deltafin.answers.batches import Batches
from deltafin.answers.store import DAMAGED, ROW, OpenAnswer, Store
from deltafin.engine.cost import Work
from deltafin.engine.identity import TWO_BIT_MARK
from deltafin.errors import InputError
from deltafin.notify import Notice
from deltafin.pictures.reader import NOT_NOW
from deltafin.protocol.answer import Answer
from deltafin.protocol.body import Document
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import activity
from deltafin.server.dispatcher import Dispatcher, rounded_wait
from deltafin.server.kept.eraser import Eraser
from deltafin.server.kept.storing import StoringRow, StoringRun, parse_again

LOOK_EVERY_S = 0.5  # for what other servers have changed, and for a free place
RETRY_S = 3.0  # after the store has failed, or a picture could not be read
BACKOFF_FACTOR = 20  # a failed try that read many pictures is repeated only after this many times its duration
WARN_EVERY_S = 600.0
_OTHER_MODEL = "It was asked of another model; start the server with that one."
_OTHER_LAYERS = "It was asked with other 2-bit layers; go back to those with setup's `--two-bit {}`, or cancel it."


class _Postponed(NamedTuple):
    problem: str
    until: float


class Background:
    """The model's thread enters `running`, and any thread may call the other methods."""

    def __init__(self, store: Store, dispatcher: Dispatcher, eraser: Eraser) -> None:
        self.store, self.dispatcher, self.eraser = store, dispatcher, eraser
        self.batches, path = Batches(store), store.database.path
        self._claims = _Claims(path and path.with_name("claims.lock"))
        self._runs: dict[OpenAnswer, StoringRun] = {}  # only the watching thread changes this and the next two
        self._elsewhere: set[str] = set()  # the ids that another server has claimed
        self._postponed: dict[OpenAnswer, _Postponed] = {}
        self._resumed_at: dict[str, float] = {}  # by the id of an answer or a batch
        self._problem: str | None = None  # why the last write to the store failed, if it did
        self._retry_at = self._warn_at = 0.0
        self._changed, self._closing = threading.Event(), False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._announce()
        thread = threading.Thread(target=self._watch, name="kept answers", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self.wake()
            thread.join()
            self._claims.close()

    def wake(self) -> None:
        self._changed.set()

    # What is happening to the work

    def answers(self, answer_ids: Collection[str]) -> list[Answer]:
        """Those of them that this server's engine has. This does not wait for the disk."""
        return [run.answer for answer, run in self._runs.copy().items() if answer.id in answer_ids]

    def progress(self, answer_id: str) -> Document | None:
        """None unless it is unfinished.

        `place` is 0 while it runs, n for the n-th that waits, and None if this server cannot write it now. `problem`
        says what holds it up, if anything does. While this server's engine has it, its entry in /health is there too.
        """
        line = self.store.unfinished()
        if (answer := next((each for each in line if each.id == answer_id), None)) is None:
            return None
        if self.dispatcher.loaded is None:
            return {"place": line.index(answer) + 1, "problem": None}
        if not self._is_ours(answer):
            return {"place": None, "problem": _OTHER_MODEL}
        if postponed := self._postponed.get(answer):
            return {"place": None, "problem": postponed.problem}
        accepted = {each["id"]: each for each in self.dispatcher.status()["requests"] if not each["id"].startswith(ROW)}
        backlog, entry = self._backlog(accepted), accepted.get(answer_id, {})
        if answer_id in backlog:
            waits = dict(zip(backlog, self.dispatcher.waits_behind(backlog.values()), strict=True))
            entry = {"wait_seconds": rounded_wait(waits[answer_id])}
        waiting = [*(key for key, each in accepted.items() if each["state"] == "waiting"), *backlog]
        place = waiting.index(answer_id) + 1 if answer_id in waiting else 0
        absent = f"It is {activity(entry)}." if entry.get("waiting_for") else None
        return entry | {"place": place, "problem": self._problem or absent}

    def holdup(self, batch_id: str) -> str | None:
        """What keeps an unfinished batch from going on, if anything but other requests does."""
        if (loaded := self.dispatcher.loaded) is None:
            return None
        if (key := self.batches.unfinished().get(batch_id)) and key != loaded.identity.batch_key:
            shape, _, layers = key.partition(TWO_BIT_MARK)
            return _OTHER_LAYERS.format(layers or "none") if shape == loaded.identity.shape_key else _OTHER_MODEL
        return next((why.problem for row, why in self._postponed.copy().items() if row.batch), self._problem)

    def wait_of_next(self, prompt_tokens: int) -> float | None:
        """The seconds until the first token of an answer that is started now, with so many tokens to compute."""
        backlog = self._backlog([each["id"] for each in self.dispatcher.status()["requests"]])
        return self.dispatcher.waits_behind([*backlog.values(), Work(prompt_tokens)])[-1]

    def _backlog(self, accepted: Collection[str]) -> dict[str, Work]:
        """The answers that this server will write but has not given to the engine yet, by id and in order."""
        model, others = self.dispatcher.model, {*accepted, *self._elsewhere, *(a.id for a in self._postponed.copy())}
        left, most_new = self.store.work_left(model.identity.shape_key), model.parser.limits.most_new
        return {key: work._replace(max_new=most_new(work.max_new)) for key, work in left.items() if key not in others}

    # Ending it, and telling the user

    def fail(self, answer_id: str, error: str) -> None:
        if self.store.end(answer_id, "failed", error) and not answer_id.startswith(ROW):
            self.notify(answer_id)

    def notify(self, answer_id: str) -> None:
        """Only the caller whose transaction has ended it calls this, so that it is posted once, by one server."""
        kept = self.store.get(answer_id)
        self._post("answer", answer_id, kept.created_at, kept.status, f"{kept.tokens:,} tokens")

    def end_batch(self, batch_id: str, status: str, errors: Document | None = None) -> None:
        if self.batches.end(batch_id, status, errors):
            batch = self.batches.get(batch_id)
            counts = "{completed:,} rows answered, {failed:,} failed".format(**batch["request_counts"])
            console.say(f"{batch_id[:16]}: {status}; {counts}")
            self._post("batch", batch_id, batch["created_at"], status, counts)

    def resumed(self, key: str) -> None:
        """An answer or a batch goes on, and the line for K3_NOTIFY times it from now."""
        self._resumed_at[key] = time.time()
        self.wake()

    def report(self, error: Exception | None) -> None:
        """Record how the last write to the store went. After a failure, no answer is started for a while."""
        self._problem = str(error) if error else None
        if error:
            self._retry_at = time.monotonic() + RETRY_S
            if time.monotonic() >= self._warn_at:
                self._warn_at = time.monotonic() + WARN_EVERY_S
                console.warn(f"{error} Answers in the background wait until then.")

    def _post(self, kind: str, key: str, created_at: float, status: str, counts: str) -> None:
        began_at = self._resumed_at.pop(key, created_at)
        Notice(self.dispatcher.model.settings, f"the {kind} {key[:16]}", began_at).post(status == "failed", counts)

    def _announce(self) -> None:
        if (path := self.store.database.path) is None:
            console.say("Answers: kept in memory only, since K3_STATE_GB=0; they are gone when the server stops")
            return
        with contextlib.suppress(ApiError):  # the first look at the store reports it
            is_ours = [key == self.dispatcher.model.identity.batch_key for key in self.batches.unfinished().values()]
            is_ours += map(self._is_ours, self.store.unfinished())
            carried_on = f"; {is_ours.count(True)} unfinished, carrying on" if any(is_ours) else ""
            foreign = "" if all(is_ours) else f"; {is_ours.count(False)} waiting for another model"
            console.say(f"Answers: kept in {path}{carried_on}{foreign}")

    # The watching thread

    def _watch(self) -> None:
        while not self._closing:
            self._changed.clear()
            try:
                self._look()
            except (ApiError, OSError) as error:
                if not self.dispatcher.stopping.is_set():
                    self.report(error)
            except Exception as error:  # no answer is written without this thread
                self.report(RuntimeError(f"Kept answers cannot be read ({error!r:.200}); the server keeps trying."))
            self._changed.wait(LOOK_EVERY_S)

    def _look(self) -> None:
        """Make the engine's work agree with the store: cancel what is no longer open there, and begin what fits."""
        for answer in [answer for answer, run in self._runs.items() if run.ended]:
            del self._runs[answer]
            self._claims.release(answer.number)
        line = self.store.unfinished() + self.batches.open_rows(self.dispatcher.model.identity.batch_key)
        for answer in self._runs.keys() - line:
            self._runs[answer].answer.cancel()
        self._elsewhere &= {answer.id for answer in line}
        self._postponed = {answer: self._postponed[answer] for answer in self._postponed.keys() & line}
        running = {answer.number for answer in self._runs}  # not their ids, since a new file numbers afresh
        for answer in (each for each in line if each.number not in running and self._is_ours(each)):
            if answer not in self._postponed or time.monotonic() >= self._postponed[answer].until:
                if not self._has_room(answer):
                    break
                self._claim(answer)
            if answer.batch and (answer in self._postponed or self._changed.is_set()):
                break  # the next row would wait for the same, or a question may have come
        for batch_id in self.batches.answered():
            self.end_batch(batch_id, "completed")
        self.eraser.catch_up([answer.id for answer in self._runs])

    def _is_ours(self, answer: OpenAnswer) -> bool:
        """Whether it was asked of the loaded model. No other may continue it."""
        identity = self.dispatcher.model.identity
        return answer.fingerprint == (identity.batch_key if answer.batch else identity.shape_key)

    def _has_room(self, answer: OpenAnswer) -> bool:
        """Only a few go to the engine at a time, so that they cannot fill the queue that waiting clients need.

        Rows take no place in that queue, but they leave those clients half of the memory for requests.
        """
        rows = [len(run.answer.sequences) for other, run in self._runs.items() if other.batch]
        if answer.batch:
            has_memory = memory.account.held_bytes < memory.most_bytes() // 2
            has_place = not rows or (has_memory and sum(rows) < self.dispatcher.batch_places)
        else:
            has_place = len(self._runs) - len(rows) < 2 * self.dispatcher.parallel
        resting = self.dispatcher.stopping.is_set() or time.monotonic() < self._retry_at
        return not resting and has_place and self.dispatcher.has_room()

    def _claim(self, answer: OpenAnswer) -> None:
        """Begin it, unless another server has it. One that cannot begin fails or is postponed."""
        if not self._claims.take(answer.number):
            self._elsewhere.add(answer.id)
            self._postponed.pop(answer, None)
            return
        self._elsewhere.discard(answer.id)
        started = time.monotonic()
        try:
            self._begin_or_fail(answer)
            self._postponed.pop(answer, None)
        except Exception as error:  # whatever holds this one up, the others go ahead
            is_gone_or_queue_is_full = getattr(error, "status", None) in (404, 429)
            if not is_gone_or_queue_is_full and not self.dispatcher.stopping.is_set():
                self._postpone(answer, error, time.monotonic() - started)
        finally:
            if answer not in self._runs:
                self._claims.release(answer.number)

    def _begin_or_fail(self, answer: OpenAnswer) -> None:
        """Raises a temporary error. A lasting one, such as a context that is now shorter, fails the answer."""
        try:
            with self.store.room_for(answer.id, RETRY_S):
                self._begin(answer)
        except (InputError, ApiError) as error:
            if isinstance(error, ApiError):
                is_temporary = error.code != DAMAGED
            elif answer.batch:  # one row must not keep a batch from ending, so it waits only for what passes by itself
                is_temporary = error.code == memory.BUSY or self.dispatcher.stopping.is_set()
            else:
                is_temporary = error.code == NOT_NOW or isinstance(error, memory.NoMemory)
            if is_temporary:
                raise
            self.fail(answer.id, str(error))
        except Exception as error:
            console.say(traceback.format_exc())
            self.fail(answer.id, f"The server failed with {type(error).__name__}; see its log.")

    def _postpone(self, answer: OpenAnswer, error: Exception, tried_s: float) -> None:
        code = getattr(error, "code", None)
        if answer not in self._postponed:
            until = "its pictures can be read" if code == NOT_NOW else "it can go on"
            console.warn(f"{answer.id[:16]} waits until {until}. {error}")
        pause_s = max(RETRY_S, 0 if code == memory.BUSY else BACKOFF_FACTOR * tried_s)
        self._postponed[answer] = _Postponed(str(error), time.monotonic() + pause_s)

    def _begin(self, answer: OpenAnswer) -> None:
        kept, _, pieces = self.store.whole(answer.id)
        if not kept.is_open:  # the server that held the claim has just finished it
            return
        if len(pieces) < kept.tokens:
            self.fail(answer.id, "")  # a piece is damaged, and `Store.end` writes the error that says so
            return
        parsed = parse_again(kept, self.store, self.dispatcher.model)
        prompt, before = self.eraser.prompt_of(parsed), self.store.prompt(kept.id)
        if prompt != before:  # a row has none yet, and an update may change one
            with self.store.database.write():
                self.store.set_prompt(kept.id, prompt)
                if before:
                    self.eraser.erase(self.eraser.erasure([before]))
        stored = self, kept, pieces, parsed
        run = StoringRow(*stored, answer.batch) if answer.batch else StoringRun(*stored)
        self.dispatcher.submit(run.parsed, run)
        self._runs[answer] = run
        self.eraser.watch(kept.id, prompt)  # last, so that a deletion that has missed the run is caught up with


class _Claims:
    """Which server writes which answer, when several share a root.

    A claim is a lock on one byte of an empty file, so it needs no space on the disk and ends with its process. A
    process may open that file only once: closing any other descriptor would end all of its locks.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take(self, number: int) -> bool:
        """Returns False if another server has that answer."""
        if self._path is None:
            return True
        if self._descriptor is not None and not _is_at(self._descriptor, self._path):  # its folder was moved
            os.close(self._descriptor)
            self._descriptor = None
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            return host.try_lock_byte(self._descriptor, number)
        except OSError as error:
            console.warn(f"cannot lock {self._path} ({error.strerror}); run only one server on this root.")
            self.close()
        return True

    def release(self, number: int) -> None:
        if self._descriptor is not None:
            host.unlock_byte(self._descriptor, number)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._path = self._descriptor = None


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())
