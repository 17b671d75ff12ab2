"""The API's batches. Each row is a kept answer, and its result becomes a line of the batch's output file.

As in the store, each change is one transaction that checks the status that it starts from.
"""

import contextlib
import json
import secrets
import sqlite3
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from deltafin.answers.files import Files
from deltafin.answers.store import OpenAnswer, Store
from deltafin.batch.results import result_line
from deltafin.protocol.body import Document
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.events import Usage
from deltafin.protocol.responses_output import OPEN, KeptAnswer

ROW = "row_"  # starts the id of a row's answer, which no client is given
RUNNING = "in_progress"
_ENDS = ("completed", "cancelled", "failed")
MOST_OPEN_ROWS = 512  # that are looked at together: more than two servers write at once
_OPEN_ROWS = """
    SELECT number, id, fingerprint, batch FROM answers INDEXED BY open_rows
    WHERE batch IS NOT NULL AND status IN ('queued', 'in_progress') AND fingerprint = ? ORDER BY number LIMIT ?
"""
_ANSWERED = """
    SELECT id FROM batches WHERE status = ?
    AND NOT EXISTS (SELECT 1 FROM answers WHERE batch = batches.id AND answers.status IN (?, ?))
"""
_SUMS = """
    SELECT total(prompt_tokens), total(cached_tokens), total(tokens), total(reasoning_tokens)
    FROM answers WHERE batch = ? AND status = 'completed'
"""


def result_files(batch_id: str) -> tuple[str, str]:
    """The ids of its output and its errors. Each file exists once it has a line."""
    start = batch_id.replace("batch_", "file-")
    return f"{start}-output", f"{start}-errors"


def listed_errors(faults: Iterable[tuple[int | None, str]], code: str) -> Document:
    """`faults` are lines of the input, if any is to blame, and what is wrong."""
    data = [{"code": code, "message": message, "line": line, "param": None} for line, message in faults]
    return {"object": "list", "data": data}


class Batches:
    def __init__(self, store: Store) -> None:
        self._store, self._database, self.files = store, store.database, Files(store.database)

    def add(self, input_file: str, fields: Document, fingerprint: str) -> str:
        """Add its rows in the same transaction. `fields` are those that its object repeats."""
        batch_id = f"batch_{secrets.token_hex(16)}"
        details = {"fingerprint": fingerprint, "input_file": input_file, "fields": json.dumps(fields)}
        self._database.insert("batches", id=batch_id, status=RUNNING, created_at=int(time.time()), **details)
        return batch_id

    def add_row(self, batch_id: str, like: KeptAnswer, effort: str | None, custom_id: str, url: str, body: str) -> None:
        """`body` is JSON that nobody has checked yet. `effort` is the server's default, which the row keeps."""
        answer = replace(like, id=ROW + secrets.token_hex(16), seed=secrets.randbits(31))
        request = {"url": url, "effort": effort, "input": [body]}
        self._store.add(answer, request, batch=batch_id, custom_id=json.dumps(custom_id))

    def get(self, batch_id: str) -> Document:
        """As OpenAI's API shows it."""
        with self._database.read():
            row = self._row(batch_id)
            counts = json.loads(row["counts"]) if row["counts"] else self._counts(batch_id)
        has_ended, (output, errors) = row["status"] != RUNNING, result_files(batch_id)
        ends = {f"{each}_at": row["ended_at"] if each == row["status"] else None for each in _ENDS}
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
            **ends,
            **counts,
        }

    def listed(self, limit: int, after: str | None = None) -> list[Document]:
        """The newest first, from the one that is older than `after`."""
        with self._database.read():
            below = self._row(after)["number"] if after else float("inf")
            query = "SELECT id FROM batches WHERE number < ? ORDER BY number DESC LIMIT ?"
            return [self.get(row["id"]) for row in self._database.rows(query, below, limit)]

    def unfinished(self) -> dict[str, str]:
        """The fingerprint of each, by its id."""
        query = "SELECT id, fingerprint FROM batches WHERE status = ?"
        return {row["id"]: row["fingerprint"] for row in self._database.rows(query, RUNNING)}

    def answered(self) -> list[str]:
        """Those that have not ended, though all their rows have."""
        return [row["id"] for row in self._database.rows(_ANSWERED, RUNNING, *OPEN)]

    def open_rows(self, fingerprint: str) -> list[OpenAnswer]:
        """The next that this model must answer, of the oldest batch first."""
        return [OpenAnswer(*row) for row in self._database.rows(_OPEN_ROWS, fingerprint, MOST_OPEN_ROWS)]

    def row_ids(self, batch_id: str, limit: int = -1) -> list[str]:
        query = "SELECT id FROM answers WHERE batch = ? LIMIT ?"
        return [row["id"] for row in self._database.rows(query, batch_id, limit)]

    def ended_with_input(self, file_id: str) -> list[str]:
        query = "SELECT id FROM batches WHERE input_file = ? AND status != ?"
        return [row["id"] for row in self._database.rows(query, file_id, RUNNING)]

    def finish_row(self, answer_id: str, body: Document, usage: Usage) -> None:
        """Its line takes the place of its pieces."""
        with self._database.write() as db:
            if self._store.end(answer_id, "completed"):
                row = db.execute("SELECT * FROM answers WHERE id = ?", (answer_id,)).fetchone()
                if row["status"] == "completed":  # and not damaged
                    self._add_line(result_files(row["batch"])[0], row, body)
                    db.execute("DELETE FROM pieces WHERE answer = ?", (row["number"],))
                    counts = {"prompt_tokens": usage.prompt, "tokens": usage.new, "cached_tokens": usage.cached}
                    self._database.update("answers", answer_id, text=None, **counts)

    def end(self, batch_id: str, status: str, errors: Document | None = None) -> bool:
        """Each row with no result gets a line in the error file. Returns False if the batch had ended already."""
        with self._database.write() as db:
            if self._row(batch_id)["status"] != RUNNING:
                return False
            db.execute(
                "UPDATE answers SET status = 'cancelled' WHERE batch = ? AND status IN (?, ?)", (batch_id, *OPEN)
            )
            unanswered = (
                f"The batch {'was cancelled' if status == 'cancelled' else 'failed'} before this row was answered."
            )
            for row in db.execute("SELECT * FROM answers WHERE batch = ? AND status != 'completed'", (batch_id,)):
                if row["status"] == "failed":
                    error = _text(row["error"]), "invalid_request" if row["ids"] is None else "engine_error"
                else:
                    error = unanswered, f"batch_{status}"
                self._add_line(result_files(batch_id)[1], row, None, error)
            ending = {"errors": errors and json.dumps(errors), "counts": json.dumps(self._counts(batch_id))}
            self._database.update("batches", batch_id, status=status, ended_at=int(time.time()), **ending)
        return True

    def reopen(self, batch_id: str) -> bool:
        """The rows of its error file are tried again, each from its last token. Returns False if it stays as it is."""
        with self._database.write() as db:
            batch = self.get(batch_id)
            if batch["status"] == RUNNING or (batch["status"] == "completed" and not batch["error_file_id"]):
                return False
            query = "SELECT id FROM answers WHERE batch = ? AND status != 'completed'"
            rows = db.execute(query, (batch_id,)).fetchall()
            if not rows or len(self.row_ids(batch_id)) < batch["request_counts"]["total"]:
                problem = "This batch has no rows left, since its input was bad or one of its files was deleted"
                raise ApiError(409, f"{problem}; create a new one.", "conflict", headers=NO_RETRY)
            for row in rows:
                self._store.reopen(row["id"])
            self.files.delete(result_files(batch_id)[1])
            self._database.update("batches", batch_id, status=RUNNING, ended_at=None, errors=None, counts=None)
        return True

    def delete(self, batch_id: str) -> None:
        """With its output and error files, once its rows are gone."""
        with self._database.write() as db:
            db.execute("DELETE FROM batches WHERE number = ?", (self._row(batch_id)["number"],))
            self._database.scrub()

    def _add_line(self, file_id: str, row: sqlite3.Row, body: Document | None, error: Sequence[str] = ()) -> None:
        """`error` is a message and its code."""
        if not self.files.has(file_id):
            name = f"{row['batch']}_{file_id.rpartition('-')[2]}.jsonl"
            self.files.add(name, "batch_output", b"", file_id, row["batch"])
        line_id = f"batch_req_{row['id'].removeprefix(ROW)[:24]}"
        self.files.put(file_id, row["number"], result_line(line_id, _text(row["custom_id"]), body, *error))

    def _counts(self, batch_id: str) -> Document:
        query = "SELECT status, count(*) AS n FROM answers WHERE batch = ? GROUP BY status"
        rows = {row["status"]: row["n"] for row in self._database.rows(query, batch_id)}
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

    def _row(self, batch_id: str) -> sqlite3.Row:
        if (row := self._database.find("batches", batch_id)) is None:
            message = f"There is no batch {batch_id!r:.80}; GET /v1/batches lists those that there are."
            raise ApiError(404, message, "batch_not_found")
        return row


def _text(stored: str) -> str:
    """One that is damaged is given as it is, or its batch could never end."""
    with contextlib.suppress(ValueError):
        return json.loads(stored)
    return stored
