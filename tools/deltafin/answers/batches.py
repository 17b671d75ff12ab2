"""The API's files and batches. They lie in the database of kept answers, so its cap and its erasing cover them.

Each row of a batch is a kept answer, and its result becomes a line of the batch's output file. As in the store, each
change is one transaction that checks the status that it starts from.
"""

import contextlib
import json
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from deltafin import memory
from deltafin.answers import items
from deltafin.answers.store import ROW, OpenAnswer, Store
from deltafin.batch.results import result_line
from deltafin.batch.tasks import MOST_NAMED, Defaults, Row, Say, request_of, rows_in
from deltafin.engine.cache.erasure import Mark
from deltafin.errors import DeltafinError, InputError
from deltafin.protocol import COMPLETIONS
from deltafin.protocol.body import VALUE_BYTES, Document
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.events import Usage
from deltafin.protocol.responses_output import OPEN
from deltafin.text.files import text_of

RUNNING = "in_progress"
CHUNK_BYTES = 256 << 10
MOST_ROWS = 50_000  # as at OpenAI
ROW_BYTES = 1 << 10  # beside its text: in memory while the file is read, and in the database
MOST_OPEN_ROWS = 512  # that are looked at together: more than two servers write at once
_ENDS = ("completed", "cancelled", "failed")
_LISTED_FILES = """
    SELECT files.* FROM files LEFT JOIN batches ON batches.id = batch
    WHERE status IS NOT 'in_progress' AND purpose = coalesce(?, purpose) AND files.number * ? > ?
    ORDER BY files.number * ? LIMIT ?
"""
_ADD_ROW = """
    INSERT INTO answers (
        id, seed, custom_id, fields, input, batch, model, fingerprint, created_at, image_tokens, image_upright,
        status, prompt_tokens
    ) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'queued', 0)
"""
_OPEN_ROWS = """
    SELECT number, id, fingerprint, batch FROM answers INDEXED BY open_rows
    WHERE batch IS NOT NULL AND status IN ('queued', 'in_progress') AND fingerprint = ? ORDER BY number LIMIT ?
"""
_ANSWERED = """
    SELECT id FROM batches WHERE status = ?
    AND NOT EXISTS (SELECT 1 FROM answers WHERE batch = batches.id AND answers.status IN (?, ?))
"""
_REQUEUE_UNBEGUN = """
    UPDATE answers SET status = 'queued', ended_at = NULL, error = NULL, text = NULL
    WHERE batch = ? AND status IN ('cancelled', 'failed') AND tokens = 0
"""
_SUMS = """
    SELECT total(prompt_tokens), total(cached_tokens), total(tokens), total(reasoning_tokens)
    FROM answers WHERE batch = ? AND status = 'completed'
"""

BatchRow = tuple[str, str, str]  # its custom_id, its URL, and its body as JSON that nobody has checked yet
Fault = tuple[int | None, str]  # the line of the input, if one is to blame, and what is wrong


class Files:
    """Uploads, and the results of batches. A file is its chunks in the order of their positions."""

    def __init__(self, store: Store) -> None:
        self._store, self._database = store, store.database

    def add(self, name: str, purpose: str, data: bytes, file_id: str | None = None, batch: str | None = None) -> str:
        file_id = file_id or f"file-{secrets.token_hex(16)}"
        details = {"name": json.dumps(name), "purpose": purpose, "created_at": int(time.time()), "batch": batch}
        with self._database.write():
            self._database.insert("files", id=file_id, **details)
            self.extend(file_id, ((at, data[at : at + CHUNK_BYTES]) for at in range(0, len(data), CHUNK_BYTES)))
        return file_id

    def extend(self, file_id: str, chunks: Iterable[tuple[int, bytes]]) -> None:
        with self._database.write() as db:
            number, nbytes = (row := self.row(file_id))["number"], row["bytes"]
            for position, data in chunks:
                db.execute("INSERT INTO chunks VALUES (?, ?, ?)", (number, position, data))
                nbytes += len(data)
            self._database.update("files", file_id, bytes=nbytes)

    def row(self, file_id: str) -> sqlite3.Row:
        return self._store.row(file_id, "files")

    def find(self, file_id: str) -> Document | None:
        row = self._database.find("files", file_id)
        return _shown(row) if row else None

    def get(self, file_id: str) -> Document:
        return _shown(self.row(file_id))

    def listed(
        self, limit: int, after: str | None = None, purpose: str | None = None, oldest_first: bool = False
    ) -> list[Document]:
        """Without the results of a batch that has not ended, which a client would take to be whole."""
        sign = 1 if oldest_first else -1
        start = sign * self.row(after)["number"] if after else float("-inf")
        return list(map(_shown, self._database.rows(_LISTED_FILES, purpose, sign, start, sign, limit)))

    def content(self, file_id: str) -> Iterator[bytes]:
        """A part at a time, with no lock held in between. Raises ApiError if the file is deleted meanwhile."""
        query, position = "SELECT position, data FROM chunks WHERE file = ? AND position > ? ORDER BY position", -1
        while True:
            part = bytearray()
            with self._database.read() as db, contextlib.closing(db.cursor()) as chunks:
                chunks.execute(query, (self.row(file_id)["number"], position))
                while len(part) < CHUNK_BYTES and (chunk := chunks.fetchone()):
                    position = chunk["position"]
                    part += chunk["data"]
            if not part:
                return
            yield bytes(part)

    def add_marks(self, file_ids: Iterable[str], marks: Sequence[Mark]) -> None:
        """Note the digests of a prompt that holds these files, so that its saved states go with any of them."""
        with self._database.write() as db:
            for number in [self.row(file_id)["number"] for file_id in file_ids]:
                db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)", ((number, *mark) for mark in marks))

    def marks(self, file_id: str) -> list[Mark]:
        query = "SELECT kind, length, digest FROM marks WHERE file = ?"
        return [Mark(*row) for row in self._database.rows(query, self.row(file_id)["number"])]

    def delete(self, file_id: str) -> None:
        self._database.erase("files", file_id)


class Batches:
    def __init__(self, store: Store) -> None:
        self._store, self._database, self.files = store, store.database, Files(store)

    def add(
        self,
        input_file: str,
        fields: Document,
        rows: Sequence[BatchRow],
        fingerprint: str,
        effort: str | None,
        image_settings: tuple[int, bool],
    ) -> str:
        """`fields` are those that its object repeats. Its rows keep the server's default `effort` and its settings
        for pictures, whatever those are when their turn comes."""
        batch_id, now = f"batch_{secrets.token_hex(16)}", int(time.time())
        details = {"fingerprint": fingerprint, "input_file": input_file, "fields": json.dumps(fields)}
        common = batch_id, fields["model"], fingerprint, now, *image_settings
        ids = sorted(ROW + secrets.token_hex(16) for _ in rows)  # their index then grows at one place
        with self._database.write() as db:
            self._database.insert("batches", id=batch_id, status=RUNNING, created_at=now, **details)
            heads = {url: items.save(db, [{"url": url, "effort": effort}]) for url in {url for _, url, _ in rows}}
            values = (
                (row_id, secrets.randbits(31), json.dumps(custom_id), heads[url], items.save(db, [body]), *common)
                for row_id, (custom_id, url, body) in zip(ids, rows, strict=True)
            )
            db.executemany(_ADD_ROW, list(values))
        return batch_id

    def get(self, batch_id: str) -> Document:
        """As OpenAI's API shows it."""
        with self._database.read():
            row = self._store.row(batch_id, "batches")
            counts = json.loads(row["counts"]) if row["counts"] else self._counts(batch_id)
        has_ended, (output, errors) = row["status"] != RUNNING, result_files(batch_id)
        return {
            "id": batch_id,
            "object": "batch",
            "status": row["status"],
            **json.loads(row["fields"]),
            "input_file_id": row["input_file"],
            "output_file_id": output if has_ended and counts["request_counts"]["completed"] else None,
            "error_file_id": errors if has_ended and counts["request_counts"]["failed"] else None,
            "errors": json.loads(row["errors"] or "null"),
            "created_at": row["created_at"],
            "in_progress_at": row["created_at"] if counts["request_counts"]["total"] else None,
            "expires_at": None,
            **{f"{end}_at": row["ended_at"] if end == row["status"] else None for end in _ENDS},
            **counts,
        }

    def is_running(self, batch_id: str) -> bool:
        return self._store.row(batch_id, "batches")["status"] == RUNNING

    def listed(self, limit: int, after: str | None = None) -> list[Document]:
        """The newest first, from the one that is older than `after`."""
        with self._database.read():
            return list(map(self.get, self._store.newest(limit, after, "batches")))

    def unfinished(self) -> dict[str, str]:
        """The fingerprint of each, by its id."""
        return self._database.pairs("SELECT id, fingerprint FROM batches WHERE status = ?", RUNNING)

    def answered(self) -> list[str]:
        """Those that have not ended, though all their rows have."""
        return self._database.column(_ANSWERED, RUNNING, *OPEN)

    def ended_with_input(self, file_id: str) -> list[str]:
        return self._database.column("SELECT id FROM batches WHERE input_file = ? AND status != ?", file_id, RUNNING)

    def open_rows(self, fingerprint: str) -> list[OpenAnswer]:
        """The next that this model must answer, of the oldest batch first."""
        return [OpenAnswer(*row) for row in self._database.rows(_OPEN_ROWS, fingerprint, MOST_OPEN_ROWS)]

    def row_ids(self, batch_id: str, limit: int = -1) -> list[str]:
        return self._database.column("SELECT id FROM answers WHERE batch = ? LIMIT ?", batch_id, limit)

    def finish_row(self, answer_id: str, body: Document, usage: Usage) -> None:
        """Its line in the output takes the place of its pieces, unless a damaged piece makes it fail."""
        with self._database.write() as db:
            if self._store.end(answer_id, "completed") and (row := self._store.row(answer_id))["status"] == "completed":
                self._add_lines(row["batch"], result_files(row["batch"])[0], [_line(row, body)])
                db.execute("DELETE FROM pieces WHERE answer = ?", (row["number"],))
                counts = {"prompt_tokens": usage.prompt, "tokens": usage.new, "cached_tokens": usage.cached}
                self._database.update("answers", answer_id, text=None, **counts)

    def end(self, batch_id: str, status: str, errors: Document | None = None) -> bool:
        """Each row with no result gets a line in the error file. Returns False if the batch had ended already."""
        with self._database.write() as db:
            if not self.is_running(batch_id):
                return False
            cancel = "UPDATE answers SET status = 'cancelled' WHERE batch = ? AND status IN (?, ?)"
            db.execute(cancel, (batch_id, *OPEN))
            if (counts := self._counts(batch_id))["request_counts"]["failed"]:
                rows = db.execute("SELECT * FROM answers WHERE batch = ? AND status != 'completed'", (batch_id,))
                self._add_lines(batch_id, result_files(batch_id)[1], (_error_line(row, status) for row in rows))
            ending = {"ended_at": int(time.time()), "errors": errors and json.dumps(errors)}
            self._database.update("batches", batch_id, status=status, counts=json.dumps(counts), **ending)
        return True

    def reopen(self, batch_id: str) -> bool:
        """The rows of its error file are tried again, each from its last token. Returns False if it stays as it is."""
        with self._database.write() as db:
            batch = self.get(batch_id)
            total, failed = batch["request_counts"]["total"], batch["request_counts"]["failed"]
            if batch["status"] == RUNNING or (batch["status"] == "completed" and not failed):
                return False
            if not failed or len(self.row_ids(batch_id)) < total:
                problem = "This batch has no rows left, since its input was bad or one of its files was deleted"
                raise ApiError(409, f"{problem}; create a new one.", "conflict", headers=NO_RETRY)
            db.execute(_REQUEUE_UNBEGUN, (batch_id,))  # these may be thousands, and have no pieces to check
            begun = "SELECT id FROM answers WHERE batch = ? AND status IN ('cancelled', 'failed')"
            for row_id in self._database.column(begun, batch_id):
                self._store.reopen(row_id)
            self.files.delete(result_files(batch_id)[1])
            self._database.update("batches", batch_id, status=RUNNING, ended_at=None, errors=None, counts=None)
        return True

    def delete(self, batch_id: str) -> None:
        """With its output and error files, once its rows are gone."""
        self._database.erase("batches", batch_id)

    def _add_lines(self, batch_id: str, file_id: str, lines: Iterable[tuple[int, bytes]]) -> None:
        if not self.files.find(file_id):
            self.files.add(f"{batch_id}_{file_id.rpartition('-')[2]}.jsonl", "batch_output", b"", file_id, batch_id)
        self.files.extend(file_id, lines)

    def _counts(self, batch_id: str) -> Document:
        rows = self._database.pairs("SELECT status, count(*) FROM answers WHERE batch = ? GROUP BY status", batch_id)
        prompt, cached, new, reasoning = map(int, self._database.rows(_SUMS, batch_id)[0])
        failed = rows.get("failed", 0) + rows.get("cancelled", 0)
        return {
            "request_counts": {"total": sum(rows.values()), "completed": rows.get("completed", 0), "failed": failed},
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + new,
            },
        }


def read_input(
    data: bytes, name: str, endpoint: str, held: memory.Reservation, say: Say
) -> tuple[list[BatchRow], list[Fault]]:
    """A file as the batch command reads it, in the memory that `held` grows to. With any fault there are no rows."""
    copies = 6 if data.isascii() else 18  # its bytes, its text, its lines, their values and their JSON again
    values = data.count(b",") + 3 * (data.count(b"[") + data.count(b"{"))
    held.resize(copies * len(data) + VALUE_BYTES * values + ROW_BYTES * max(map(data.count, (b"\n", b"\r"))))
    rows, faults, what = list[BatchRow](), list[Fault](), "The batch's file"
    try:
        for row in rows_in(text_of(data, what, say), what, PurePosixPath(name).suffix.lower(), say):
            if len(rows) == MOST_ROWS:
                raise DeltafinError(f"{what} has more rows than the limit of {MOST_ROWS:,}; split it.")
            try:
                rows.append(_batch_row(row, endpoint))
            except InputError as error:
                faults.append((row.line, str(error)))
            if len(faults) == MOST_NAMED:
                break
    except DeltafinError as error:
        faults.append((None, str(error)))
    return [] if faults else rows, faults


def _batch_row(row: Row, endpoint: str) -> BatchRow:
    """A bare prompt is a user's message, unless the batch is one of raw completions."""
    if row.url is None and "prompt" not in row.body:
        row.url = endpoint
    url, body = request_of(row, Defaults(endpoint != COMPLETIONS, [], {}))
    try:
        return row.name, url, json.dumps(body)
    except RecursionError:
        raise InputError("It is nested too deeply; flatten it.") from None


def result_files(batch_id: str) -> tuple[str, str]:
    """The ids of its output and its errors. Each file exists once it has a line."""
    start = batch_id.replace("batch_", "file-")
    return f"{start}-output", f"{start}-errors"


def listed_errors(faults: Iterable[Fault], code: str) -> Document:
    data = [{"code": code, "message": message, "line": line, "param": None} for line, message in faults]
    return {"object": "list", "data": data}


def _shown(file: sqlite3.Row) -> Document:
    """As OpenAI's API shows it."""
    plain = {name: file[name] for name in ("id", "bytes", "created_at", "purpose")}
    return plain | {"object": "file", "filename": json.loads(file["name"]), "status": "processed", "expires_at": None}


def _line(row: sqlite3.Row, body: Document | None, *error: str) -> tuple[int, bytes]:
    """With its position, which is the row's, so that a file has the input's order. `error` is a message and a code."""
    line_id = f"batch_req_{row['id'].removeprefix(ROW)[:24]}"
    return row["number"], result_line(line_id, _text(row["custom_id"]), body, *error)


def _error_line(row: sqlite3.Row, batch_status: str) -> tuple[int, bytes]:
    if row["status"] == "failed":  # only a row that the parser took has token ids
        return _line(row, None, _text(row["error"]), "invalid_request" if row["ids"] is None else "engine_error")
    fate = "was cancelled" if batch_status == "cancelled" else "failed"
    return _line(row, None, f"The batch {fate} before this row was answered.", f"batch_{batch_status}")


def _text(stored: str) -> str:
    """One that is damaged is given as it is, or its batch could never end."""
    with contextlib.suppress(ValueError):
        return json.loads(stored)
    return stored
