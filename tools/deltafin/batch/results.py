"""A batch's output file, which also records its progress: a row that it holds is finished, and any other is not.

Each result is appended whole and synced. One that a crash has cut is dropped by the next run, as is a failure.
Nothing else is ever dropped: a file with anything that a batch did not write is refused, and left as it is.
A result's id ends in a digest of the model. Version 1 lacked that, so its results are taken as the running model's.
"""

import contextlib
import csv
import io
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from deltafin import console, host
from deltafin.batch.tasks import RowTask
from deltafin.checkpoint.downloads import stamps
from deltafin.checkpoint.folder import FileHashes, FolderWeights
from deltafin.checkpoint.weights import hash_checkpoint
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, make_folder
from deltafin.loaded import LoadedModel
from deltafin.protocol.body import Document
from deltafin.protocol.events import Finished
from deltafin.text.files import replace_contents, writing

_FIX = "put that right and run the same command again"
_ID = re.compile(r"(?P<request>batch_req_[0-9a-f]{24})(?:_(?P<model>[0-9a-f]{8}))?")
_HASHING_FREE_S, _HASHING_SHARE = 2.0, 0.1  # hashing may take this long, and then this share of the batch's time
_HASHED_BYTES_PER_S = 1e9  # to judge a shard before it is read


class _Record(NamedTuple):
    request_id: str
    model_key: str  # its start, or empty in version 1
    custom_id: str  # as the file spells it
    succeeded: bool
    data: bytes


class Results(ABC):
    """Holds the file, and a lock on it, until `close`. `finished` has the ids of the tasks that it has results for.

    One that is `read_only` takes no lock, and leaves the file as it is, or missing.
    """

    header = b""

    def __init__(self, path: Path, tasks: list[RowTask], is_this_model: Callable[[str], bool], read_only: bool) -> None:
        self.path, self._tasks = Path(os.path.realpath(path)), tasks
        self._is_this_model, self._read_only = cache(is_this_model), read_only
        if self.path.exists() and not self.path.is_file():
            raise DeltafinError(f"{path} is not a plain file; give --output a name such as answers.jsonl.")
        with contextlib.ExitStack() as self._exits, writing(self.path, _FIX):
            if read_only:
                kept = self._finished(self._records()) if self.path.exists() else []
            else:
                self._file = self._locked()
                self._rewrite(kept := self._finished(self._records()))
            self._exits = self._exits.pop_all()
        done = {record.request_id: record for record in kept}
        found = {task.id: done[each] for task in tasks for each in task.request_ids if each in done}
        self.finished = set(found)
        if unlabelled := sum(not record.model_key for record in found.values()):
            console.warn(f"{unlabelled} result(s) in {path} did not record their model, and are taken as this one's.")

    def add(self, task: RowTask, body: Document | None, endings: list[Finished], error: str | None = None) -> None:
        """`body` is the whole reply in the row's API, and `endings` are its choices'. An `error` has neither."""
        data = self._encode(task, body, endings, error)
        with writing(self.path, _FIX):
            now = self.path.stat()
            if now.st_size != self._size or not os.path.samestat(now, os.fstat(self._file.fileno())):
                raise DeltafinError(f"Another program has changed {self.path}; close it, and run this again to go on.")
            self._size += len(data)
            while data:
                data = data[self._file.write(data) :]
            host.sync(self._file.fileno())

    def complete(self) -> None:  # noqa: B027
        """Called once every task has been run."""

    def close(self) -> None:
        self._exits.close()

    @abstractmethod
    def _encode(self, task: RowTask, body: Document | None, endings: list[Finished], error: str | None) -> bytes: ...

    @abstractmethod
    def _parse(self, data: bytes) -> Iterator[_Record]:
        """The whole records of what follows the header. Refuses anything else, except a last record that was cut."""

    def _spelling(self, text: str) -> str:
        """As the file has it."""
        return text

    def _records_for(self, task: RowTask) -> int:
        return 1

    def _records(self) -> list[_Record]:
        data = self.path.read_bytes()
        if not (data.startswith(self.header) or self.header.startswith(data)):
            self._refuse(1)
        return list(self._parse(data[len(self.header) :]))

    def _finished(self, records: list[_Record]) -> list[_Record]:
        """The records to keep: whole successes, including those of rows that the input no longer has."""
        tasks = {self._spelling(task.custom_id): task for task in self._tasks}
        by_id = {each: task for task in self._tasks for each in task.request_ids}
        good = [record for record in records if record.succeeded]
        counts, kept = Counter((record.request_id, record.model_key) for record in good), []
        for record in good:
            if task := by_id.get(record.request_id) or tasks.get(record.custom_id):
                self._require_same_work(record, task)
            if task is None or counts[record.request_id, record.model_key] >= self._records_for(task):
                kept.append(record)
        return kept

    def _require_same_work(self, record: _Record, task: RowTask) -> None:
        if effort := task.other_efforts.get(record.request_id):
            raise DeltafinError(
                f"{self.path} was begun at the effort {effort}, and K3_EFFORT now gives its rows another; "
                f"put K3_EFFORT={effort} before this command to go on, or choose another --output."
            )
        if record.request_id not in task.request_ids:
            other = "another prompt or other options"
        elif not self._is_this_model(record.model_key):
            other = "another model (other weights, 2-bit layers, spine, K3_EXPERTS or K3_APPROX)"
        else:
            return
        problem = f"{self.path} has a result for {task.custom_id!r:.60} (line {task.line}) from {other}"
        raise DeltafinError(f"{problem}; choose another --output, or delete that result.")

    def _rewrite(self, records: list[_Record]) -> None:
        old, new = self.path.read_bytes(), self.header + b"".join(record.data for record in records)
        self._size = len(new)
        if old.startswith(new):
            self._file.truncate(len(new))
            return
        replace_contents(self.path, new)
        self._file = self._locked()

    def _locked(self) -> IO[bytes]:
        file = self._exits.enter_context(open(self.path, "ab", buffering=0))  # noqa: SIM115
        if not host.try_lock(file):
            raise DeltafinError(f"Another batch is writing {self.path}; wait, or choose another --output.")
        return file

    def _refuse(self, line: int) -> NoReturn:
        fix = "move what was added to another file, or choose" if line > 1 else "choose"
        problem = f"{self.path} is not a batch's output as it was left (line {line})"
        raise DeltafinError(f"{problem}; {fix} another --output.")


def result_line(
    task_id: str, custom_id: str, body: Document | None, error: str | None = None, code: str = "engine_error"
) -> bytes:
    """Of OpenAI's batch output."""
    record = {
        "id": task_id,
        "custom_id": custom_id,
        "response": body and {"status_code": 200, "request_id": body["id"], "body": body},
        "error": error and {"code": code, "message": error},
    }
    return json.dumps(record).encode() + b"\n"


class JsonlResults(Results):
    _START = b'{"id": "batch_req_'
    _CUT = re.compile(re.escape(_START) + rb'([0-9a-f_]*|[0-9a-f]{24}(_[0-9a-f]{8})?"[ -~]*)')

    def _encode(self, task: RowTask, body: Document | None, endings: list[Finished], error: str | None) -> bytes:
        return result_line(task.id, task.custom_id, body, error)

    def _parse(self, data: bytes) -> Iterator[_Record]:
        lines = data.split(b"\n")
        for number, line in enumerate(lines, 1):
            if record := self._record(line):
                yield record
            elif line.strip() and not (number == len(lines) and self._is_cut(line.rstrip(b"\0"))):
                self._refuse(number)

    def _record(self, line: bytes) -> _Record | None:
        """A success is kept as it stands, so it may have been edited. A failure is dropped, so it may not."""
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            record = json.loads(line)
            task_id, custom_id, error = record["id"], str(record["custom_id"]), record["error"]
            is_intact = not error or line.strip() + b"\n" == result_line(task_id, custom_id, None, error["message"])
            if is_intact and (parts := _ID.fullmatch(task_id)):
                return _Record(parts["request"], parts["model"] or "", custom_id, not error, line + b"\n")
        return None

    def _is_cut(self, line: bytes) -> bool:
        with contextlib.suppress(ValueError, RecursionError):
            json.JSONDecoder().raw_decode(line.decode(errors="replace"))
            return False  # a whole value, and perhaps a remark after it
        return self._START.startswith(line) or bool(self._CUT.fullmatch(line))


class CsvResults(Results):
    """CSV with a row for each choice. It starts with a byte order mark, without which Excel misreads UTF-8."""

    _COLUMNS = "custom_id,prompt,answer,reasoning,tool_calls,finish_reason,prompt_tokens,completion_tokens,error,id"
    header = f"\ufeff{_COLUMNS}\r\n".encode()
    # Every cell is quoted, so a record's end cannot be mistaken for a line end inside one.
    _CELL = rb'"([^"]*+(?:""[^"]*+)*+)"'
    _RECORD = re.compile(b",".join([_CELL] * len(_COLUMNS.split(","))) + rb"\r\n")
    _CUT = re.compile(rb'(?:%b,){0,9}(?:%b\r?|"[^"]*+(?:""[^"]*+)*+)?' % (_CELL, _CELL))

    def complete(self) -> None:
        """Put the rows in the input's order."""
        order = {self._spelling(task.custom_id): number for number, task in enumerate(self._tasks)}
        with writing(self.path, _FIX):
            self._rewrite(sorted(self._records(), key=lambda record: order.get(record.custom_id, -1)))

    def _encode(self, task: RowTask, body: Document | None, endings: list[Finished], error: str | None) -> bytes:
        text = io.StringIO()
        for reply in self._replies(endings) if endings else [[None] * 6]:
            cells = [task.custom_id, task.prompt, *reply, error, task.id]
            csv.writer(text, quoting=csv.QUOTE_ALL).writerow("" if c is None else self._spelling(str(c)) for c in cells)
        return text.getvalue().encode()

    def _replies(self, endings: list[Finished]) -> Iterator[list[object]]:
        """The cells from `answer` to `completion_tokens`, for each choice."""
        usage = endings[-1].usage
        for ending in sorted(endings, key=lambda ending: ending.choice):
            reply = ending.reply
            calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
            called = json.dumps(calls, ensure_ascii=False) if calls else None
            yield [reply.content, reply.reasoning, called, ending.reason, usage.prompt, usage.new]

    def _parse(self, data: bytes) -> Iterator[_Record]:
        start = 0
        while match := self._RECORD.match(data, start):
            cells = (cell.replace(b'""', b'"').decode(errors="replace") for cell in match.groups())
            custom_id, _, *reply, error, task_id = cells
            if not (parts := _ID.fullmatch(task_id)) or (error and any(reply)):  # our failures have no answer
                break
            yield _Record(parts["request"], parts["model"] or "", custom_id, not error, match[0])
            start = match.end()
        if not (rest := data[start:].rstrip(b"\0")).strip():
            return
        # How each task's record begins: without the eight other cells, which are empty here.
        openings = (self._encode(task, None, [], None).rsplit(b",", 8)[0] for task in self._tasks)
        opening = next((each for each in openings if each.startswith(rest[: len(each)])), None)
        if match or opening is None or not self._CUT.fullmatch(rest):
            self._refuse(2 + data.count(b"\n", 0, start))
        if b"\n" in rest[len(opening) :] and not self._read_only:  # lines of an answer, or notes below it
            with open(aside := f"{self.path}.cut", "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(rest + b"\n")
            console.say(f"The last result in {self.path} was cut short, and is moved to {aside}.")

    def _spelling(self, text: str) -> str:
        """An apostrophe in front keeps a spreadsheet from running a cell as a formula."""
        text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
        return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@＝＋－＠]", text) else text

    def _records_for(self, task: RowTask) -> int:
        return len(task.parsed.requests)


def open_results(
    path: Path, tasks: list[RowTask], is_this_model: Callable[[str], bool], read_only: bool = False
) -> Results:
    return (CsvResults if path.suffix.lower() == ".csv" else JsonlResults)(path, tasks, is_this_model, read_only)


class Copies:
    """Knows a `--model` folder again after it was copied, touched or remounted, which changes its identity.

    Only a hash of every byte proves that, and K3's takes too long to wait for. So a batch hashes a shard now and then,
    and once it has them all, it notes the hash under the identity that the folder has now.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._notes = model, model.settings.meta_dir / "folders"
        self._note = self._notes / f"{model.weights.identity}.checkpoint"
        shards = model.weights.shards if isinstance(model.weights, FolderWeights) else []
        self._names = [] if self._note.exists() else [shard.name for shard in shards]
        self._stamps = stamps(model.weights.folder, self._names)
        self._hashes: dict[str, str] = {}
        self._began, self._spent_s = time.monotonic(), 0.0

    def is_this_model(self, key: str, may_read: bool = True) -> bool:
        """`key` is the start of a `model_key`. If it is that of a folder with a note, this folder is hashed now,
        or is taken to be its copy if no weight may be read."""
        identity, weights = self._model.identity, self._model.weights
        if identity.model_key.startswith(key):
            return True
        for note in self._notes.glob("*.checkpoint") if isinstance(weights, FolderWeights) else ():
            if replace(identity, weights=note.stem).model_key.startswith(key):
                return not may_read or note.read_bytes() == weights.checkpoint_hash.encode()
        return False

    def hash_some(self) -> None:
        """Call it between passes."""
        folder = self._model.weights.folder
        try:
            while (count := len(self._hashes)) < len(self._names):
                now = time.monotonic()
                allowed_s = _HASHING_FREE_S + _HASHING_SHARE * (now - self._began)
                if self._spent_s + self._stamps[count][0] / _HASHED_BYTES_PER_S > allowed_s:
                    return
                make_folder(self._notes.parent)
                self._hashes |= FileHashes(self._notes).of([folder / self._names[count]])
                self._spent_s += time.monotonic() - now
            if self._names and stamps(folder, self._names) == self._stamps:
                self._notes.mkdir(exist_ok=True)
                with atomic_write(self._note) as file:
                    file.write(hash_checkpoint(folder, self._hashes).encode())
        except (OSError, DeltafinError) as error:
            console.warn(f"a copy of {folder} will not be able to go on with this batch: {error}")
        self._names = []
