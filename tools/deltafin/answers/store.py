"""Kept answers in the database. Each change is one transaction that checks the status that it starts from.

So any thread of any server may call these, and a kill between two of them leaves a state that can be continued.
"""

import contextlib
import json
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from deltafin import console, memory
from deltafin.answers import items
from deltafin.answers.database import Database
from deltafin.engine.cache.erasure import StoredPrompt
from deltafin.engine.cost import Work
from deltafin.engine.request import ID
from deltafin.protocol.body import Document
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.responses_output import OPEN, KeptAnswer, KeptPiece
from deltafin.settings import GB, Settings, command_line

# Entry n takes a database from version n to n + 1, and a released one never changes.
# An answer's `fields`, `input` and `ids` are lists in `items`. Its `ids` are the `Prompt.data`, of `prompt_bytes`, and
# then the reply's ids. `pieces` has a `KeptPiece` for each token, which is written before it is shown, but synced only
# if it completes a call. A batch's row is an answer with a `batch`, whose `input` is its body. `marks` has a `Mark` for
# each prompt that named an upload. Whoever writes an answer locks the byte of claims.lock at its `number`.
# Users' text is stored as JSON, which can hold a lone surrogate.
MIGRATIONS = [
    [
        """CREATE TABLE items (
            number INTEGER PRIMARY KEY,
            digest BLOB NOT NULL UNIQUE,
            parent INTEGER REFERENCES items,
            item TEXT NOT NULL
        )""",
        "CREATE INDEX items_by_parent ON items (parent)",
        """CREATE TABLE answers (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            status TEXT NOT NULL,
            model TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            fields INTEGER NOT NULL REFERENCES items,
            input INTEGER REFERENCES items,
            seed INTEGER NOT NULL,
            created_at INTEGER NOT NULL,
            ended_at INTEGER,
            prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL DEFAULT 0,
            reasoning_tokens INTEGER NOT NULL DEFAULT 0,
            tokens INTEGER NOT NULL DEFAULT 0,
            error TEXT,
            text TEXT
        )""",
        "CREATE INDEX answers_by_status ON answers (status)",
        "CREATE INDEX answers_by_fields ON answers (fields)",
        "CREATE INDEX answers_by_input ON answers (input)",
        """CREATE TABLE pieces (
            answer INTEGER NOT NULL REFERENCES answers ON DELETE CASCADE,
            position INTEGER NOT NULL,
            piece TEXT NOT NULL,
            PRIMARY KEY (answer, position)
        ) WITHOUT ROWID""",
    ],
    [
        "ALTER TABLE answers ADD COLUMN image_tokens INTEGER",
        "ALTER TABLE answers ADD COLUMN image_upright INTEGER",
        """CREATE INDEX items_with_tools ON items (number) WHERE instr(item, '"additional_tools"')""",
    ],
    [
        "ALTER TABLE answers ADD COLUMN ids INTEGER REFERENCES items",
        "ALTER TABLE answers ADD COLUMN prompt_bytes INTEGER",
        "ALTER TABLE answers ADD COLUMN messages_bytes INTEGER",
        "CREATE INDEX answers_by_ids ON answers (ids)",
        "ALTER TABLE pieces ADD COLUMN checksum INTEGER",
        "DROP INDEX items_with_tools",
        """CREATE INDEX items_with_tools ON items (number)
        WHERE instr(item, '"additional_tools"') OR instr(item, '"tool_search_output"')""",
    ],
    [
        """CREATE TABLE batches (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            status TEXT NOT NULL,
            fingerprint TEXT NOT NULL,
            input_file TEXT NOT NULL,
            fields TEXT NOT NULL,
            created_at INTEGER NOT NULL,
            ended_at INTEGER,
            errors TEXT,
            counts TEXT
        )""",
        "CREATE INDEX batches_by_status ON batches (status)",
        """CREATE TABLE files (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            name TEXT NOT NULL,
            purpose TEXT NOT NULL,
            created_at INTEGER NOT NULL,
            bytes INTEGER NOT NULL DEFAULT 0,
            batch TEXT REFERENCES batches (id) ON DELETE CASCADE
        )""",
        """CREATE TABLE chunks (
            file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
            position INTEGER NOT NULL,
            data BLOB NOT NULL,
            PRIMARY KEY (file, position)
        )""",
        """CREATE TABLE marks (
            file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
            kind TEXT NOT NULL,
            length INTEGER NOT NULL,
            digest BLOB NOT NULL,
            PRIMARY KEY (file, kind, length, digest)
        ) WITHOUT ROWID""",
        "ALTER TABLE answers ADD COLUMN batch TEXT REFERENCES batches (id)",
        "ALTER TABLE answers ADD COLUMN custom_id TEXT",
        "ALTER TABLE answers ADD COLUMN capped_tokens INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX answers_by_status",
        "CREATE INDEX answers_by_status ON answers (batch, status)",
        """CREATE INDEX open_rows ON answers (fingerprint)
        WHERE batch IS NOT NULL AND status IN ('queued', 'in_progress')""",
    ],
]
ROW = "row_"  # starts the id of an answer that is a batch's row, which no client is given
DAMAGED = "answer_damaged"  # the code of an error that is one answer's alone
HISTORY_COPIES = 4  # at the peak of reading one: its rows, its JSON, and a picture's on their way from base64
_COLUMNS = [field.name for field in fields(KeptAnswer) if field.name not in ("error", "reasoning", "content", "calls")]
_NAMES = {  # of a table's row, of the route that lists them, and of the error for a missing one
    "answers": ("kept answer", "/v1/responses", "response_not_found"),
    "batches": ("batch", "/v1/batches", "batch_not_found"),
    "files": ("file", "/v1/files", "file_not_found"),
}


class OpenAnswer(NamedTuple):
    number: int
    id: str
    fingerprint: str
    batch: str | None = None  # if it is a row of one


class Store:
    """A batch's rows are answers too, but only `Batches` lists them. An id that is not here raises a 404."""

    def __init__(self, database: Database, cap_bytes: int) -> None:
        self.database = database
        self._cap_bytes = cap_bytes

    @classmethod
    def of(cls, settings: Settings) -> "Store":
        path = settings.answers_dir / "answers.sqlite" if settings.state_gb else None
        return cls(Database(path, MIGRATIONS), int(settings.answers_gb * GB))

    def require_room(self, coming_bytes: int = 0) -> None:
        """Only new work is refused. An answer or a batch that was accepted may grow past the cap."""
        if (used := self.database.used_bytes()) + coming_bytes >= self._cap_bytes:
            more = f", this needs {console.size(coming_bytes)} more" if coming_bytes else ""
            message = (
                f"Kept answers, batches and files take {console.size(used)}{more}, and K3_ANSWERS_GB allows "
                f"{console.size(self._cap_bytes)}; raise that, or delete some with DELETE /v1/responses/ID, "
                f"/v1/batches/ID or /v1/files/ID (`{command_line('answers')}` lists and deletes them too)."
            )
            raise ApiError(507, message, "answers_full", headers=NO_RETRY)

    @contextlib.contextmanager
    def adding(self, nbytes: int) -> Iterator[None]:
        """A transaction that stores about so much. It may wait for memory first, so it must be the outermost."""
        room = self.database.reserve(nbytes)
        with self.database.write():
            yield
        self.database.settle(room)

    # Reading

    def row(self, key: str, table: str = "answers") -> sqlite3.Row:
        if (row := self.database.find(table, key)) is None:
            noun, route, code = _NAMES[table]
            raise ApiError(404, f"There is no {noun} {key!r:.80}; GET {route} lists those that there are.", code)
        return row

    def newest(self, limit: int, after: str | None = None, table: str = "answers") -> list[str]:
        """Ids, from the one that is older than `after`."""
        listed = "AND batch IS NULL" if table == "answers" else ""
        below = self.row(after, table)["number"] if after else float("inf")
        query = f"SELECT id FROM {table} WHERE number < ? {listed} ORDER BY number DESC LIMIT ?"
        return self.database.column(query, below, limit)

    def unfinished(self) -> list[OpenAnswer]:
        """The oldest first."""
        query = "SELECT number, id, fingerprint FROM answers WHERE batch IS NULL AND status IN (?, ?) ORDER BY number"
        return [OpenAnswer(*row) for row in self.database.rows(query, *OPEN)]

    def work_left(self, fingerprint: str) -> dict[str, Work]:
        """Of this model's unfinished answers, in order. Their tokens count as prompt, since no state may be saved."""
        query = """
            SELECT id, prompt_tokens + tokens,
            CASE WHEN json_valid(item) THEN json_extract(item, '$.max_output_tokens') END, tokens - capped_tokens
            FROM answers JOIN items ON items.number = fields
            WHERE batch IS NULL AND status IN (?, ?) AND fingerprint = ? ORDER BY answers.number
        """
        return {answer_id: Work(*work) for answer_id, *work in self.database.rows(query, *OPEN, fingerprint)}

    def statuses(self, answer_ids: Iterable[str]) -> dict[str, str]:
        """Of those that exist."""
        query = "SELECT id, status FROM answers WHERE id IN (SELECT value FROM json_each(?))"
        return self.database.pairs(query, json.dumps(list(answer_ids)))

    def get(self, answer_id: str) -> KeptAnswer:
        """With its text so far."""
        with self.database.read():
            row = self.row(answer_id)
            return _answer(row, _parsed(row["text"]) or self.pieces(answer_id))

    def whole(self, answer_id: str) -> tuple[KeptAnswer, Document, list[KeptPiece]]:
        """The answer, its request's outline and its pieces, all of one moment."""
        with self.database.read():
            row, request, pieces = self.row(answer_id), self.outline(answer_id), self.pieces(answer_id)
        return _answer(row, pieces), request, pieces

    def pieces(self, answer_id: str, start: int = 0) -> list[KeptPiece]:
        """Up to the first that is damaged. A finished answer then gives their sum, which is stored apart."""
        with self.database.read() as db:
            pieces, is_whole = _sound_pieces(db, row := self.row(answer_id), start)
        has_sum = not is_whole and start == 0 and row["status"] in ("completed", "incomplete")
        return (_parsed(row["text"]) if has_sum else None) or pieces

    def outline(self, answer_id: str) -> Document:
        """As much of the request as it takes to show the answer, whose text is worth showing even without it."""
        with self.database.read() as db, contextlib.suppress(ValueError, IndexError):
            row = self.row(answer_id)
            return items.load(db, row["fields"])[0] | {"input": items.load_with_tools(db, row["input"])}
        return {"input": []}

    def request(self, answer_id: str) -> Document:
        """Call it within `room_for`."""
        with self.database.read() as db, contextlib.suppress(ValueError, IndexError):
            row = self.row(answer_id)
            return items.load(db, row["fields"])[0] | {"input": items.load(db, row["input"])}
        raise ApiError(500, "This answer's stored request is damaged; ask it again.", DAMAGED, headers=NO_RETRY)

    def room_for(self, answer_id: str | None, wait_s: float = memory.WAIT_S) -> memory.Reservation:
        """The memory to read its request in, if it exists. This may wait, so call it outside any transaction."""
        nbytes = 0
        if answer_id and (row := self.database.find("answers", answer_id)):
            with self.database.read() as db:
                nbytes = HISTORY_COPIES * items.length(db, row["input"])
        return memory.reserve(nbytes, "The conversation's history", wait_s=wait_s)

    def prompt(self, answer_id: str) -> StoredPrompt | None:
        """None if it has not begun, if an earlier release stored the answer, or if this is damaged."""
        with self.database.read() as db, contextlib.suppress(ValueError):
            if (row := self.row(answer_id))["ids"] is not None:
                return StoredPrompt(items.load_bytes(db, row["ids"])[: row["prompt_bytes"]], row["messages_bytes"])
        return None

    def has_start(self, data: bytes) -> bool:
        """Whether the prompt of any answer, with its reply if that has ended, starts with this `Prompt.data`."""
        with self.database.read() as db:
            return items.has_start(db, data)

    # Writing

    def add(self, answer: KeptAnswer, request: Document) -> None:
        """`request` is a Responses body whose `input` is the whole conversation, as a list."""
        with self.database.write() as db:
            row = {name: getattr(answer, name) for name in _COLUMNS if name != "number"}
            row["fields"] = items.save(db, [{name: value for name, value in request.items() if name != "input"}])
            self.database.insert("answers", **row, input=items.save(db, request["input"]))

    def set_prompt(self, answer_id: str, prompt: StoredPrompt, reply: Sequence[int] = ()) -> None:
        """Keep its token ids, by which its saved states are known when it or another answer is deleted."""
        with self.database.write() as db:
            before, ids = self.row(answer_id)["ids"], items.save_bytes(db, prompt.data + np.array(reply, ID).tobytes())
            sizes = {"prompt_bytes": len(prompt.data), "messages_bytes": prompt.messages_bytes}
            self.database.update("answers", answer_id, ids=ids, **sizes)
            items.drop(db, before)

    def append(
        self, answer_id: str, start: int, pieces: Sequence[KeptPiece], cached_tokens: int = 0, reasoning_tokens: int = 0
    ) -> bool:
        """Add the pieces from position `start`, or with none just mark the answer as begun.

        Returns False, and adds nothing, if it is no longer open or has another number of tokens.
        """
        if not self.statuses([answer_id]):  # a write would make a folder again that has just been moved away
            return False
        has_calls = any(piece.calls for piece in pieces)  # flush these: a call's random id cannot be computed again
        with self.database.write(durable=has_calls) as db:
            row = self.database.find("answers", answer_id)
            if row is None or row["status"] not in OPEN or row["tokens"] != start:
                return False
            dumps = enumerate(map(KeptPiece.dump, pieces), start)
            rows = [(row["number"], position, dump, zlib.crc32(dump.encode())) for position, dump in dumps]
            db.executemany("INSERT INTO pieces VALUES (?, ?, ?, ?)", rows)
            cached_tokens = row["cached_tokens"] if start else cached_tokens  # keep the count of its first run
            counts = {"cached_tokens": cached_tokens, "reasoning_tokens": reasoning_tokens}
            tokens = start + len(token_ids(pieces))
            self.database.update("answers", row["id"], status="in_progress", tokens=tokens, **counts)
        return True

    def end(self, answer_id: str, status: str, error: str | None = None) -> bool:
        """Returns False if it had ended already, and stays as it is. One with a damaged piece fails in any case."""
        with self.database.write() as db:
            if (row := self.row(answer_id))["status"] not in OPEN:
                return False
            pieces, is_whole = _sound_pieces(db, row)
            if not is_whole:
                problem = f"This answer's stored text is damaged after its first {len(pieces)} tokens"
                status, error = "failed", f"{problem}; continue or resume it to have the rest written again."
            ending = {"status": status, "ended_at": int(time.time()), "error": error and json.dumps(error)}
            self.database.update("answers", row["id"], **ending, text=KeptPiece.join(pieces).dump())
            if prompt := self.prompt(answer_id):
                self.set_prompt(answer_id, prompt, token_ids(pieces))
        return True

    def reopen(self, answer_id: str, past_the_cap: bool = False) -> bool:
        """One that was cancelled or has failed goes on from its last sound token, and with `past_the_cap` so does one
        that was cut off. Returns False if it stays as it is."""
        with self.database.write() as db:
            is_capped = (row := self.row(answer_id))["status"] == "incomplete" and past_the_cap
            if not is_capped and row["status"] not in ("cancelled", "failed"):
                return False
            tokens = len(token_ids(_sound_pieces(db, row)[0]))
            db.execute("DELETE FROM pieces WHERE answer = ? AND position >= ?", (row["number"], tokens))
            counts = {"tokens": tokens, "capped_tokens": tokens if is_capped else min(tokens, row["capped_tokens"])}
            self.database.update("answers", row["id"], status="queued", ended_at=None, error=None, text=None, **counts)
        return True

    def delete(self, answer_id: str, scrub: bool = True) -> None:
        """A scrub reads the whole file, so of several transactions only the last should ask for one."""
        with self.database.write() as db:
            row = self.row(answer_id)
            db.execute("DELETE FROM answers WHERE number = ?", (row["number"],))
            for name in ("input", "fields", "ids"):
                items.drop(db, row[name])
            if scrub:
                self.database.scrub()


def token_ids(pieces: Iterable[KeptPiece]) -> list[int]:
    return [piece.token for piece in pieces if piece.token is not None]


def _sound_pieces(db: sqlite3.Connection, row: sqlite3.Row, start: int = 0) -> tuple[list[KeptPiece], bool]:
    """Those before the first that is damaged or missing, and whether that is all of them."""
    query = "SELECT position, piece, checksum FROM pieces WHERE answer = ? AND position >= ? ORDER BY position"
    rows, dumps = db.execute(query, (row["number"], start)).fetchall(), list[str]()
    for position, dump, checksum in rows:
        is_sound = _parsed(dump) if checksum is None else zlib.crc32(str(dump).encode()) == checksum
        if not is_sound or position != start + len(dumps):
            break
        dumps.append(dump)
    return KeptPiece.load(dumps), len(dumps) == len(rows) and start + len(dumps) >= row["tokens"]


def _parsed(dump: str | None) -> list[KeptPiece]:
    """The piece in a text that has no checksum, or none if it cannot be read."""
    with contextlib.suppress(ValueError, TypeError):
        return KeptPiece.load([dump] if dump else [])
    return []


def _answer(row: sqlite3.Row, pieces: list[KeptPiece]) -> KeptAnswer:
    columns, error = {name: row[name] for name in _COLUMNS}, json.loads(row["error"] or "null")
    text = KeptPiece.join(pieces)
    return KeptAnswer(**columns, error=error, reasoning=text.reasoning, content=text.content, calls=text.calls)
