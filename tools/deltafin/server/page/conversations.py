"""Conversations and their files in a database. Users' text is stored as JSON, which can hold a lone surrogate.

A conversation is a tree of turns: editing or regenerating adds a version beside a turn and replaces nothing, since an
answer may have taken hours. The branch that every device shows is the one that ends at the conversation's `last` turn.
"""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deltafin.answers.database import Database
from deltafin.protocol.errors import ApiError

# Entry n takes a database from version n to n + 1, and a released one never changes.
# Turns with the same `parent` are versions of each other. `pictures` holds documents too.
MIGRATIONS = [
    [
        """CREATE TABLE conversations (
            id TEXT PRIMARY KEY,
            title TEXT NOT NULL,
            last TEXT NOT NULL,
            unread INTEGER NOT NULL,
            updated_at REAL NOT NULL
        )""",
        """CREATE TABLE turns (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
            parent TEXT,
            answer TEXT NOT NULL,
            settings TEXT NOT NULL,
            text TEXT NOT NULL
        )""",
        "CREATE INDEX turns_by_conversation ON turns (conversation, number, id, parent, answer)",
        # Nothing reads or writes `speeds`. Dropping it would need a new version, which earlier releases refuse to open.
        "CREATE TABLE speeds (model TEXT PRIMARY KEY, prompt_token_s REAL, token_s REAL)",
    ],
    [
        """CREATE TABLE pictures (
            id TEXT PRIMARY KEY,
            name TEXT NOT NULL,
            added_at REAL NOT NULL,
            preview BLOB NOT NULL,
            file BLOB NOT NULL
        )""",
        """CREATE TABLE attachments (
            turn TEXT NOT NULL REFERENCES turns (id) ON DELETE CASCADE,
            place INTEGER NOT NULL,
            picture TEXT NOT NULL REFERENCES pictures,
            width INTEGER NOT NULL,
            height INTEGER NOT NULL,
            tokens INTEGER NOT NULL,
            shrunk TEXT,
            PRIMARY KEY (turn, place)
        ) WITHOUT ROWID""",
        "CREATE INDEX attachments_by_picture ON attachments (picture)",
    ],
    [
        "CREATE INDEX conversations_by_time ON conversations (updated_at)",
        "ALTER TABLE attachments ADD COLUMN document TEXT",
        "CREATE TABLE search (turn INTEGER PRIMARY KEY REFERENCES turns ON DELETE CASCADE, words BLOB NOT NULL)",
        "CREATE TABLE search_queue (turn INTEGER PRIMARY KEY REFERENCES turns ON DELETE CASCADE, tokens INTEGER)",
        "INSERT INTO search_queue SELECT number, NULL FROM turns",
    ],
]
TITLE_CHARACTERS = 60
UNSENT_DAYS = 30  # a file that no message has is kept for so long, since a draft may have it
_UNSENT = "NOT EXISTS (SELECT 1 FROM attachments WHERE picture = pictures.id)"
_QUEUE = "REPLACE INTO search_queue SELECT number, NULL FROM turns WHERE id = ?"
_TURNS = "SELECT id, conversation, parent, answer FROM turns"
_LISTING = """
    SELECT conversations.id, title, last, answer, unread, updated_at FROM conversations JOIN turns ON turns.id = last
"""
_ATTACHMENTS = """
    SELECT id, name, width, height, tokens, shrunk, document FROM attachments JOIN pictures ON id = picture
    WHERE turn = ? ORDER BY place
"""


class TurnSettings(NamedTuple):
    system: str
    effort: str
    temperature: float | None  # None: the usual one for the model


class Question(NamedTuple):
    conversation: str | None  # None: the first of a new one
    parent: str | None
    text: str
    settings: TurnSettings
    files: tuple[str, ...] = ()  # the ids of its pictures and documents, which stand before the text


class StoredFile(NamedTuple):
    """A file is stored as soon as it is put in the message box, so that a draft needs only its id."""

    id: str
    name: str
    preview: bytes  # a JPEG that the server made, which is all that a browser sees of a picture; empty for a document


class Attachment(NamedTuple):
    """A picture or a document of a turn, as the model took it."""

    id: str
    name: str
    width: int  # 0 for a document, as is its height
    height: int
    tokens: int  # with the markup around it
    shrunk: dict[str, Any] | None  # the `width` and `height` that it was given, and the `limit` that asked for it
    document: dict[str, Any] | None = None  # its `pages`, how many of them are `pictures`, and a `notice` for the user


class Turn(NamedTuple):
    """A question's place in its tree, and the id of the kept answer to it."""

    id: str
    conversation: str
    parent: str | None
    answer: str


class ConversationSummary(NamedTuple):
    id: str
    title: str
    last: str
    answer: str  # to the last turn
    unread: bool  # nobody has looked at that answer since it ended
    updated_at: float


class Tree:
    def __init__(self, turns: list[Turn]) -> None:
        self.turns = {turn.id: turn for turn in turns}
        self.children: defaultdict[str | None, list[str]] = defaultdict(list)  # the oldest first
        for turn in turns:
            self.children[turn.parent].append(turn.id)

    def branch(self, last: str | None) -> list[Turn]:
        """From the first turn to `last`. Empty if that is not one of its turns."""
        turns = []
        while last in self.turns:
            turns.append(self.turns[last])
            last = turns[-1].parent
        return turns[::-1]

    def newest_end(self, turn_id: str) -> str:
        """The last turn of the branch through this one that was last asked in."""
        below = {turn_id}
        for turn in self.turns.values():  # the oldest first, so each after its parent
            if turn.parent in below:
                below.add(turn_id := turn.id)
        return turn_id


class Conversations:
    def __init__(self, folder: Path | None) -> None:
        """With no folder they live in memory."""
        self.database = Database(folder and folder / "conversations.sqlite", MIGRATIONS)

    def listing(self, limit: int = -1) -> list[ConversationSummary]:
        """The most recently asked first."""
        return list(map(_summary, self.database.rows(f"{_LISTING} ORDER BY updated_at DESC LIMIT ?", limit)))

    def missing(self, ids: list[str]) -> list[str]:
        query = "SELECT id FROM conversations WHERE id IN (SELECT value FROM json_each(?))"
        return sorted(set(ids) - {row["id"] for row in self.database.rows(query, json.dumps(ids))})

    def get(self, conversation: str) -> ConversationSummary:
        if rows := self.database.rows(f"{_LISTING} WHERE conversations.id = ?", conversation):
            return _summary(rows[0])
        raise ApiError(404, "That conversation has been deleted; start a new one.", "conversation_not_found")

    def settings(self, conversation: str) -> TurnSettings:
        """Those that it was last asked with, whichever branch is shown."""
        with self.database.read():
            query = "SELECT settings FROM turns WHERE conversation = ? ORDER BY number DESC LIMIT 1"
            return TurnSettings(**json.loads(self.database.rows(query, self.get(conversation).id)[0][0]))

    def tree(self, conversation: str | None) -> Tree:
        rows = self.database.rows(f"{_TURNS} WHERE conversation = ? ORDER BY number", conversation)
        return Tree([Turn(*row) for row in rows])

    def find_turn(self, turn_id: str) -> Turn | None:
        return next((Turn(*row) for row in self.database.rows(f"{_TURNS} WHERE id = ?", turn_id)), None)

    def question(self, turn: Turn) -> Question:
        with self.database.read() as db:
            text, settings = db.execute("SELECT text, settings FROM turns WHERE id = ?", (turn.id,)).fetchone()
            files = tuple(attachment.id for attachment in self.attachments(turn))
        return Question(turn.conversation, turn.parent, json.loads(text), TurnSettings(**json.loads(settings)), files)

    def attachments_up_to(self, conversation: str | None, last: str | None) -> list[Attachment]:
        """Those of the branch that ends at `last`."""
        return self.attachments(*self.tree(conversation).branch(last))

    def attachments(self, *turns: Turn) -> list[Attachment]:
        with self.database.read() as db:
            rows = [row for turn in turns for row in db.execute(_ATTACHMENTS, (turn.id,))]
        return [
            Attachment(file, json.loads(name), width, height, tokens, *(each and json.loads(each) for each in details))
            for file, name, width, height, tokens, *details in rows
        ]

    def add(self, turn_id: str, question: Question, answer: str, attachments: Sequence[Attachment] = ()) -> Turn:
        """A new conversation takes the id of its first turn."""
        turn = Turn(turn_id, question.conversation or turn_id, question.parent, answer)
        with self.database.write() as db:
            if question.conversation is None:
                title = json.dumps(_first_words(question.text) or _first_words(attachments[0].name))
                db.execute("INSERT INTO conversations VALUES (?, ?, ?, 0, 0)", (turn_id, title, turn_id))
            row = (*turn, json.dumps(question.settings._asdict()), json.dumps(question.text))
            db.execute("INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            db.execute(_QUEUE, (turn_id,))
            for place, each in enumerate(attachments):
                details = (detail and json.dumps(detail) for detail in (each.shrunk, each.document))
                taken = turn_id, place, each.id, each.width, each.height, each.tokens, *details
                db.execute("INSERT INTO attachments VALUES (?, ?, ?, ?, ?, ?, ?, ?)", taken)
            self.mark_asked(turn)
        return turn

    def mark_asked(self, turn: Turn) -> None:
        self.database.update("conversations", turn.conversation, last=turn.id, unread=True, updated_at=time.time())

    def mark_read(self, conversation: str) -> None:
        self.database.update("conversations", conversation, unread=False)

    def show(self, conversation: str, last: str) -> None:
        self.database.update("conversations", conversation, last=last, unread=False)

    def rename(self, conversation: str, title: str) -> None:
        with self.database.write() as db:
            self.database.update("conversations", self.get(conversation).id, title=json.dumps(" ".join(title.split())))
            db.execute(_QUEUE, (conversation,))  # the title is searched as a part of the first turn

    def delete(self, conversation: str) -> None:
        """With the files that no other conversation has."""
        with self.database.write() as db:
            files = self.attachments(*self.tree(conversation).turns.values())
            db.execute("DELETE FROM conversations WHERE id = ?", (conversation,))
            self.discard_files(file.id for file in files)
            self.database.scrub()

    # The table `pictures` holds the documents too.

    def add_file(self, file: StoredFile, data: bytes) -> None:
        """An id that exists stays as it is, since a browser repeats a request whose reply was lost."""
        room = self.database.reserve(len(data))
        with self.database.write() as db:
            row = file.id, json.dumps(file.name), time.time(), file.preview, data
            db.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?, ?)", row)
            query = f"SELECT id FROM pictures WHERE added_at < ? AND {_UNSENT}"
            self.discard_files([old for (old,) in db.execute(query, (time.time() - UNSENT_DAYS * 86400,))])
        self.database.settle(room)

    def file(self, file_id: str) -> StoredFile:
        name, preview = self._file_row("name, preview", file_id)
        return StoredFile(file_id, json.loads(name), preview)

    def file_data(self, file_id: str) -> bytes:
        return self._file_row("file", file_id)[0]

    def total_bytes(self, file_ids: Sequence[str]) -> int:
        query = "SELECT total(length(file)) FROM json_each(?) AS wanted JOIN pictures ON pictures.id = wanted.value"
        return int(self.database.rows(query, json.dumps(file_ids))[0][0])

    def discard_files(self, file_ids: Iterable[str]) -> None:
        """Delete those that no message has."""
        with self.database.write() as db:
            for file_id in file_ids:
                if db.execute(f"DELETE FROM pictures WHERE id = ? AND {_UNSENT}", (file_id,)).rowcount:
                    self.database.scrub()

    def _file_row(self, columns: str, file_id: str) -> sqlite3.Row:
        if rows := self.database.rows(f"SELECT {columns} FROM pictures WHERE id = ?", file_id):
            return rows[0]
        raise ApiError(404, "A file of this message is not on the server; remove it, and add it again.", "no_file")


def _summary(row: sqlite3.Row) -> ConversationSummary:
    conversation, title, last, answer, unread, updated_at = row
    return ConversationSummary(conversation, json.loads(title), last, answer, bool(unread), updated_at)


def _first_words(text: str) -> str:
    """The title, since asking the model for one would take minutes."""
    words = " ".join(text.split(maxsplit=TITLE_CHARACTERS))
    if len(words) <= TITLE_CHARACTERS:
        return words
    cut = words.rfind(" ", TITLE_CHARACTERS // 2, TITLE_CHARACTERS)
    return f"{words[: cut if cut > 0 else TITLE_CHARACTERS - 1]}…"
