"""Uploads and batches' results. They lie in the database of kept answers, so its cap and its erasing cover them."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence

from deltafin.answers.database import Database
from deltafin.engine.cache.erasure import Mark
from deltafin.protocol.body import Document
from deltafin.protocol.errors import ApiError

CHUNK_BYTES = 256 << 10
_LISTED = """
    SELECT files.* FROM files LEFT JOIN batches ON batches.id = batch
    WHERE status IS NOT 'in_progress' AND purpose = coalesce(?, purpose) AND files.number * ? > ?
    ORDER BY files.number * ? LIMIT ?
"""


class Files:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, name: str, purpose: str, data: bytes, file_id: str | None = None, batch: str | None = None) -> str:
        file_id = file_id or f"file-{secrets.token_hex(16)}"
        with self._database.write():
            details = {"name": json.dumps(name), "purpose": purpose, "created_at": int(time.time()), "batch": batch}
            self._database.insert("files", id=file_id, **details)
            for start in range(0, len(data), CHUNK_BYTES):
                self.put(file_id, start, data[start : start + CHUNK_BYTES])
        return file_id

    def put(self, file_id: str, position: int, data: bytes) -> None:
        """A file is its chunks in the order of their positions, whichever came first."""
        with self._database.write():
            row = self.row(file_id)
            self._database.insert("chunks", file=row["number"], position=position, data=data)
            self._database.update("files", file_id, bytes=row["bytes"] + len(data))

    def has(self, file_id: str) -> bool:
        return self._database.find("files", file_id) is not None

    def row(self, file_id: str) -> sqlite3.Row:
        if (row := self._database.find("files", file_id)) is None:
            message = f"There is no file {file_id!r:.80}; GET /v1/files lists those that there are."
            raise ApiError(404, message, "file_not_found")
        return row

    def get(self, file_id: str) -> Document:
        return _shown(self.row(file_id))

    def listed(
        self, limit: int, after: str | None = None, purpose: str | None = None, oldest_first: bool = False
    ) -> list[Document]:
        """Without the results of a batch that has not ended, which a client would take to be whole."""
        sign = 1 if oldest_first else -1
        start = sign * self.row(after)["number"] if after else float("-inf")
        return list(map(_shown, self._database.rows(_LISTED, purpose, sign, start, sign, limit)))

    def content(self, file_id: str) -> Iterator[bytes]:
        """A part at a time, with no lock held in between. Raises ApiError if the file is deleted meanwhile."""
        query, position = "SELECT position, data FROM chunks WHERE file = ? AND position > ? ORDER BY position", -1
        while True:
            part = bytearray()
            with self._database.read() as db:
                for chunk in (cursor := db.execute(query, (self.row(file_id)["number"], position))):
                    position, part = chunk["position"], part + chunk["data"]
                    if len(part) >= CHUNK_BYTES:
                        break
                cursor.close()
            if not part:
                return
            yield bytes(part)

    def add_marks(self, file_ids: Iterable[str], marks: Sequence[Mark]) -> None:
        """Of a prompt that holds these files, so that its saved states go with any of them."""
        with self._database.write() as db:
            for number in [self.row(file_id)["number"] for file_id in file_ids]:
                db.executemany("INSERT OR IGNORE INTO marks VALUES (?, ?, ?, ?)", ((number, *mark) for mark in marks))

    def marks(self, file_id: str) -> list[Mark]:
        query = "SELECT kind, length, digest FROM marks WHERE file = ?"
        return [Mark(*row) for row in self._database.rows(query, self.row(file_id)["number"])]

    def delete(self, file_id: str) -> None:
        with self._database.write() as db:
            db.execute("DELETE FROM files WHERE id = ?", (file_id,))
            self._database.scrub()


def _shown(row: sqlite3.Row) -> Document:
    """As OpenAI's API shows it."""
    plain = {name: row[name] for name in ("id", "bytes", "created_at", "purpose")}
    return plain | {"object": "file", "filename": json.loads(row["name"]), "status": "processed", "expires_at": None}
